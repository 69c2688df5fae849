"""Delivering events to an app's handlers, in order, on a thread that nothing else depends on."""

import asyncio
import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import Context, copy_context
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from skiplock import events
from skiplock.errors import InvalidOption
from skiplock.events import Event, JobEvent
from skiplock.model import validation

E = TypeVar("E", bound=Event)

# The most events that may wait for delivery. An event with a large job counts as several.
BACKLOG = 1_000
BYTES_PER_EVENT = 16 * 1024
# Seconds after which an event handler counts as stuck.
HANDLER_TIMEOUT = 5

log = logging.getLogger("skiplock")

_KINDS = [k for k in vars(events).values() if isinstance(k, type) and issubclass(k, Event)]


def check_kind(kind: type[E]) -> type[E]:
    if kind not in _KINDS:
        raise validation.refuse("on: the event", "a class from skiplock.events", kind)
    return kind


class _Subscription(NamedTuple):
    kind: type[Event]
    handler: Callable[[Any], object]
    loop: asyncio.AbstractEventLoop | None
    # The names of the one task whose events it gets. Empty for all events.
    tasks: tuple[str, ...]

    def wants(self, event: Event) -> bool:
        return not self.tasks or (isinstance(event, JobEvent) and event.job.task in self.tasks)


class EventBus:
    def __init__(self) -> None:
        self.log_errors = True
        # The context that a framework needs around each handler on the delivery thread.
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        self._subscriptions: list[_Subscription] = []
        # Only the kinds that have a handler, so that workers can skip creating other events.
        self.subscribers: dict[type[Event], list[_Subscription]] = {}
        self.reset()

    def reset(self) -> None:
        # The event loops of this process's workers.
        self.loops: list[asyncio.AbstractEventLoop] = []
        # The context in which the latest worker was started.
        self._context = Context()
        self._changed = threading.Condition()
        self._backlog: deque[tuple[Event, list[_Subscription], int]] = deque()
        self._weight = 0
        self._thread: threading.Thread | None = None
        self._progressed_at = 0.0
        self._dropping = False

    def add(
        self, kind: type[Event], handler: Callable[[Any], object], tasks: tuple[str, ...] = ()
    ) -> None:
        check_kind(kind)
        if tasks and not issubclass(kind, JobEvent):
            raise InvalidOption(f"on: {kind.__name__} is not about a job, so leave out task.")
        if not callable(handler):
            raise validation.refuse("on: the handler", "a function", handler)
        with self._changed:
            loop = asyncio._get_running_loop()
            self._subscriptions.append(_Subscription(kind, handler, loop, tasks))
            self._index_by_kind()

    def remove(self, kind: type[Event], handler: Callable[[Any], object]) -> None:
        with self._changed:
            found = [each for each in self._subscriptions if each[:2] == (kind, handler)]
            if not found:
                raise InvalidOption(f"off: {kind!r} has no handler {handler!r}.")
            self._subscriptions.remove(found[-1])
            self._index_by_kind()

    def _index_by_kind(self) -> None:
        self.subscribers = {
            kind: theirs
            for kind in _KINDS
            if (theirs := [each for each in self._subscriptions if issubclass(kind, each.kind)])
        }

    @contextmanager
    def offering(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Make a worker's event loop available for async handlers."""
        self._context = copy_context()
        self.loops.append(loop)
        try:
            yield
        finally:
            self.loops.remove(loop)

    def is_backlogged(self) -> bool:
        """Whether workers should stop claiming jobs, so that slow handlers miss no events."""
        return self._weight >= BACKLOG and not self._stuck()

    def emit(self, *new_events: Event) -> None:
        """Queue events for delivery, without waiting for their handlers."""
        subscribers = self.subscribers
        with self._changed:
            for event in new_events:
                of_kind = subscribers.get(type(event), ())
                if not (subscriptions := [each for each in of_kind if each.wants(event)]):
                    continue
                if self._weight >= BACKLOG and self._stuck():
                    self._drop()
                    continue
                if not self._backlog:
                    self._progressed_at, self._dropping = monotonic(), False
                    self._wake()
                weight = _weight(event)
                self._weight += weight
                self._backlog.append((event, subscriptions, weight))

    def _stuck(self) -> bool:
        return monotonic() - self._progressed_at > HANDLER_TIMEOUT

    def _drop(self) -> None:
        if not self._dropping:
            self._dropping = True
            name = type(self._backlog[0][0]).__name__
            log.warning("A handler of %s hangs. Events are dropped until it returns.", name)

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="skiplock events", daemon=True)
            with suppress(RuntimeError):  # No thread can be started. The next event tries again.
                # Sentry gives a new thread its starter's user and tags, and that may be a job.
                self._context.copy().run(thread.start)
                self._thread = thread

    def flush(self, keep_waiting: Callable[[], bool] = bool) -> None:
        """Wait for delivery, unless a handler is stuck. `keep_waiting` can extend the timeout."""
        # The handlers may be waiting for this thread.
        if threading.current_thread() is self._thread or asyncio._get_running_loop():
            return
        deadline = monotonic() + HANDLER_TIMEOUT
        with self._changed:
            while (
                self._backlog and not self._stuck() and (monotonic() < deadline or keep_waiting())
            ):
                self._changed.wait(0.05)

    def _serve(self) -> None:
        while self._has_more():
            self._deliver(*self._backlog[0][:2])
            with self._changed:
                self._weight -= self._backlog.popleft()[2]
                self._progressed_at = monotonic()
                if not self._backlog:
                    self._changed.notify_all()

    def _has_more(self) -> bool:
        if self._backlog:
            return True
        with self._changed:
            if not self._changed.wait_for(lambda: self._backlog, 1):
                self._thread = None
            return self._thread is not None

    def _deliver(self, event: Event, subscriptions: list[_Subscription]) -> None:
        for _, handler, loop, _ in subscriptions:
            try:
                with self.around():
                    result = handler(event)
                if inspect.iscoroutine(result):
                    self._run_async(_logging_failure(result, event), loop)
            except BaseException:
                _log_failure(event)

    def _run_async(
        self, call: Coroutine[Any, Any, None], own: asyncio.AbstractEventLoop | None
    ) -> None:
        """Run an async handler on the loop that the app's clients and pools most likely use."""
        loop = next((each for each in (own, *self.loops) if each and each.is_running()), None)
        if loop is None:
            asyncio.run(call)
            return
        finished = asyncio.run_coroutine_threadsafe(call, loop)
        while loop.is_running() and not finished.done():
            wait([finished], 0.1)


async def _logging_failure(call: Coroutine[Any, Any, object], event: Event) -> None:
    try:
        await call
    except BaseException:  # SystemExit would stop the loop.
        _log_failure(event)


def _log_failure(event: Event) -> None:
    log.exception("A handler of the event %s raised.", type(event).__name__)


def _weight(event: Event) -> int:
    if not isinstance(event, JobEvent):
        return 1
    record = event.job._record
    size = len(record.payload) + len(record.result or "") + len(record.errors or "")
    return 1 + size // BYTES_PER_EVENT
