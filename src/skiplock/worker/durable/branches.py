"""The branches of a durable function, and the decision to park it once all of them wait.

A branch is the function itself, or an asyncio task that its own code has started. All of this runs
on the function's thread or event loop.
"""

import asyncio
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any

from skiplock.client.waiters import RECHECK_EVERY, Awaited
from skiplock.client.wakeup import Wakeup
from skiplock.errors import UsageError
from skiplock.model.durable.waits import Wait
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.execution.execution import Execution

# Seconds for which all branches wait in memory before the job is parked.
PARK_AFTER = 1
TICK = 0.02
# A busy event loop may let a second pass before a branch that could go on has had its turn.
LEAST_TICKS = 5
# Seconds for which a branch may await something else, such as a socket, and still keep its job.
OTHER_AWAITS = 30
# What a branch awaits when it can go on only after another branch does.
_ON_BRANCHES = {"acquire", "get", "put", "join", "_wait", "wait_for", "__aexit__"}


class Suspended(BaseException):
    """Unwinds a durable function that is parked or must stop. The function will be replayed."""


class _BranchWait:
    __slots__ = ("describe", "is_poked", "task", "wait", "wakeup")

    def __init__(self, wait: Wait | Callable[[], Wait], is_async: bool) -> None:
        self.describe: Callable[[], Wait] = (lambda: wait) if isinstance(wait, Wait) else wait
        self.wait, self.wakeup, self.is_poked = self.describe(), Wakeup(is_async=is_async), False
        self.task = asyncio.current_task() if is_async else None

    def poke(self) -> None:
        self.is_poked = True
        self.wakeup.set()


class Branches:
    def __init__(self, execution: Execution, services: DurableServices) -> None:
        self._execution, self._services = execution, services
        self.is_async = execution.definition.is_async
        self._root: Any = asyncio.current_task() if self.is_async else None
        self._thread = threading.get_ident()
        # For each live task: its parent's path, and then its place among that parent's tasks.
        self._paths: dict[object, str] = {}
        self._spawned: Counter[str] | None = None
        self._waiters: dict[_BranchWait, None] = {}
        # How many steps and statements are in progress.
        self.busy = 0
        # How many branches wait for something that will come soon, and cannot be parked for.
        self._staying = 0
        # How many of those wait for a timeout of their own.
        self.timing_out = 0
        # How many are reading whether their wait is over.
        self.looking = 0
        self.has_spawned = False
        self.began = self.active_at = monotonic()
        self._ticks = 0
        # Set when the job is to be parked.
        self.waits: list[Wait] | None = None
        self.is_closed = False
        self._clock = execution.records[0].started_at or 0, execution.claim.claimed_at

    def now(self) -> float:
        """The time on the database's clock, or a little earlier."""
        return self._clock[0] + monotonic() - self._clock[1]

    def set_clock(self, now: float) -> None:
        self._clock = now, monotonic()

    def note_activity(self) -> None:
        self.active_at, self._ticks = monotonic(), 0

    @property
    def is_waiting(self) -> bool:
        return bool(self.busy or self._staying or self._waiters)

    @property
    def is_unwinding(self) -> bool:
        """Whether the run is ending, so that a cancel is not from the function's own code."""
        return bool(self._execution.interruption or self.is_closed or self.waits)

    @contextmanager
    def staying(self) -> Iterator[None]:
        self._staying += 1
        try:
            yield
        finally:
            self._staying -= 1

    def check(self) -> None:
        """Raise unless the function may go on."""
        if self.is_closed or self.waits is not None or self._execution.notice_interruption():
            raise Suspended

    def begin_call(self) -> None:
        self.check()
        if threading.get_ident() != self._thread:
            raise UsageError(
                "A durable function can make durable calls only on its own thread. For parallel "
                "work use job.join(), or an async def with asyncio.gather()."
            )
        self.active_at, self._ticks = monotonic(), 0

    def path(self) -> str:
        """Which branch is calling. It is the same in a replay, however the branches interleave."""
        task = asyncio.current_task() if self.is_async else None
        return "" if task is self._root else self._paths.get(task, "?")

    def spawned(self, task: asyncio.Task[Any]) -> None:
        if self.is_async and threading.get_ident() == self._thread and not self.is_closed:
            parent, self._spawned = self.path(), self._spawned or Counter()
            self._spawned[parent] += 1
            self.has_spawned = True
            self._paths[task] = f"{parent}/{self._spawned[parent]}"
            task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        del self._paths[task]
        if (self.is_closed or self.waits is not None) and not task.cancelled():
            task.exception()  # Or asyncio would log that nothing has read its `Suspended`.

    def is_alone(self) -> bool:
        return not self._paths and len(self._waiters) <= 1 and not self.path()

    async def wait(
        self,
        wait: Wait | Callable[[], Wait],
        awaited: Awaited | None = None,
        is_over: Callable[[], bool] = bool,
    ) -> None:
        """Return once the wait may be over, or raise `Suspended` once the job is to be parked."""
        waiter, began = _BranchWait(wait, self.is_async), monotonic()
        self._waiters[waiter] = None
        try:
            with ExitStack() as stack:
                due_at, recheck_at = waiter.wait.due_at or math.inf, math.inf
                while True:
                    self.check()
                    left = min(due_at - self.now(), recheck_at - monotonic())
                    if left <= 0 or waiter.is_poked or is_over():
                        return
                    # The oldest waiter decides for all, so that the others need not wake.
                    decides = next(iter(self._waiters)) is waiter
                    if decides and self._should_park():
                        self._park()
                    elif awaited and recheck_at == math.inf:
                        recheck_at = monotonic() + self._poll(stack, awaited, waiter, began)
                    else:
                        await waiter.wakeup.wait(min(left, TICK if decides else RECHECK_EVERY))
                        self._ticks += decides
        finally:
            del self._waiters[waiter]
            if self._waiters:
                next(iter(self._waiters)).wakeup.set()

    def _poll(self, stack: ExitStack, awaited: Awaited, waiter: _BranchWait, since: float) -> float:
        """Share the process's poll, and return the seconds until the waiter's own next check."""
        client = self._services.client
        if not client.connector.features.brief_waits:
            return 5 * TICK
        is_polled = stack.enter_context(client.waiters.waking(awaited, waiter.poke, since))
        return RECHECK_EVERY if is_polled else 10 * TICK

    async def let_receivers_look(self) -> None:
        """A signal that has already been sent wins its race with a sleep."""
        await asyncio.sleep(0)
        for waiter in self._waiters:
            if waiter.wait.kind == "signal":
                waiter.poke()
        while self.looking or any(each.is_poked for each in self._waiters):
            with self.staying():
                await asyncio.sleep(0.002)

    def wake_all(self) -> None:
        for waiter in self._waiters:
            waiter.wakeup.set()

    def _should_park(self) -> bool:
        if self.busy:
            return False
        waits = [waiter.wait for waiter in self._waiters]
        if any(wait.kind == "restart" for wait in waits):
            return True
        if self._staying:
            return False
        may_stay = self._services.client.connector.features.brief_waits
        due_in = min(wait.due_at or math.inf for wait in waits) - self.now()
        if may_stay and due_in <= PARK_AFTER and not self._services.is_stopping():
            return False  # A replay could cost more than the wait.
        # Other branches may be about to make a call, which there is no way to see.
        may_end_soon = may_stay and waits[0].address and not self._services.is_full()
        if self.is_alone() and not may_end_soon:
            return True
        quiet = monotonic() - self.active_at
        if self._ticks < LEAST_TICKS or quiet < PARK_AFTER:
            return False
        return quiet >= OTHER_AWAITS or self._services.is_stopping() or not self._may_go_on()

    def _may_go_on(self) -> bool:
        """Whether a branch awaits something other than a durable call or another branch."""
        waiting = {waiter.task for waiter in self._waiters}
        parents = {path.rpartition("/")[0] for path in self._paths.values()}
        return any(
            _awaits_other(task, is_parent=path in parents)
            for task, path in ({self._root: ""} | self._paths).items()
            if task not in waiting
        )

    def _park(self) -> None:
        self.waits = [waiter.describe() for waiter in self._waiters]
        self.wake_all()
        if self._root and not self.is_alone():
            # The function may be waiting for something that a parked branch would have done.
            self._cancel_root(round(PARK_AFTER / TICK))

    def _cancel_root(self, ticks: int) -> None:
        """Count ticks, since a blocked event loop may have had no chance to unwind the function."""
        if ticks and not self.is_closed:
            self._root.get_loop().call_later(TICK, self._cancel_root, ticks - 1)
        elif not self.is_closed:
            self._root.cancel()

    async def close(self) -> None:
        """Once the function has returned or raised: let running steps end, and stop the rest."""
        self.is_closed = True
        self.wake_all()
        while self.busy:
            try:
                await asyncio.sleep(0.002)
            except asyncio.CancelledError:  # An interruption also reaches the steps.
                if not (self._execution.interruption or self.waits is not None):
                    raise
        for task in list(self._paths):
            task.cancel()  # type: ignore[attr-defined]


def _awaits_other(task: Any, *, is_parent: bool) -> bool:
    innermost = task.get_coro()
    while getattr(getattr(innermost, "cr_await", None), "cr_frame", None):
        innermost = innermost.cr_await
    frame = getattr(innermost, "cr_frame", None)
    if frame and frame.f_globals.get("__name__", "").startswith("asyncio."):
        return frame.f_code.co_name not in _ON_BRANCHES
    return not is_parent  # A parent is taken to await its children.
