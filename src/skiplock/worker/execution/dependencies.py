"""Making the services that handlers ask for with `Inject`, and closing them again."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from time import monotonic
from typing import Any

from skiplock.model.coroutines import finish_now
from skiplock.tasks.inject import Injection, Provider, ProviderCall, Scope
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.execution.cleanups import Cleanups

# Seconds that a stopping worker gives its services to close.
CLOSE_TIMEOUT = 10

Opener = Callable[[Cleanups], Awaitable[Any]]

# The types that these two decorators make of a generator function. They have no public names.
_EMPTY: Any = list
_GENERATOR_MANAGERS = type(contextmanager(_EMPTY)()), type(asynccontextmanager(_EMPTY)())


class _OpenService:
    """Something that one task keeps open on the event loop, for a thread or for many jobs."""

    def __init__(self, loop: asyncio.AbstractEventLoop, opener: Opener) -> None:
        self.opened: Future[Any] = _sure_future()
        self.released: Future[BaseException | None] = _sure_future()
        self.closed: Future[None] = _sure_future()
        self._task = asyncio.run_coroutine_threadsafe(self._keep_open(opener), loop)

    @property
    def cancelled(self) -> bool:
        """Whether it was cancelled as the event loop ended, which is not the fault of any job."""
        return self.closed.done() and isinstance(self.closed.exception(), asyncio.CancelledError)

    async def _keep_open(self, opener: Opener) -> None:
        try:
            async with Cleanups() as stack:
                self.opened.set_result(await opener(stack))
                if error := await asyncio.wrap_future(self.released):
                    raise error
        except BaseException as error:
            (self.closed if self.opened.done() else self.opened).set_exception(error)
        else:
            self.closed.set_result(None)


def _sure_future() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # So that no waiter can cancel it for the rest.
    return future


class _Recipes(dict[tuple[Provider, Scope], ProviderCall]):
    def __missing__(self, key: tuple[Provider, Scope]) -> ProviderCall:
        return self.setdefault(key, ProviderCall(*key))


class Dependencies:
    """On a thread with no event loop, none of these methods suspends."""

    def __init__(
        self,
        registry: Registry,
        loop: asyncio.AbstractEventLoop,
        block: Callable[[Future[Any]], Any] = Future.result,
    ) -> None:
        self._overrides = registry.overrides
        self._loop = loop
        self._block = block
        self._context = contextvars.copy_context()
        self._recipes = _Recipes()
        self._lock = threading.Lock()
        self._lasting: dict[ProviderCall, _OpenService] = {}
        self._needs: dict[ProviderCall, set[ProviderCall]] = {}
        # In the order in which they opened, so each comes after those that it needs.
        self._open: list[tuple[ProviderCall, _OpenService]] = []

    def start(self, injections: Iterable[Injection], within: frozenset[Any] = frozenset()) -> None:
        """Check these providers, and make the services that last, before any job needs them."""
        for injection in injections:
            recipe, inside = self._recipe(injection, within)
            self.start(recipe.needs.values(), inside)
            if injection.scope == "worker":
                finish_now(self._shared(recipe, inside))

    def on_loop(self, work: Coroutine[Any, Any, object]) -> None:
        """From a handler's thread, run a coroutine on the worker's event loop."""
        self._block(asyncio.run_coroutine_threadsafe(work, self._loop))

    def close(self) -> None:
        give_up = monotonic() + CLOSE_TIMEOUT
        while self._open:
            recipe, held = self._open.pop()
            if held.closed.done():
                continue
            held.released.set_result(None)
            try:
                held.closed.result(max(0, give_up - monotonic()))
            except BaseException as error:
                log.error(f"Could not close {recipe.title}", error, trace=True)

    async def provide(
        self,
        stack: Cleanups,
        injection: Injection,
        made: dict[ProviderCall, Any],
        within: frozenset[Any] = frozenset(),
    ) -> Any:
        """`made` has what this job was given so far, and `stack` will close it."""
        recipe, inside = self._recipe(injection, within)
        if recipe.scope == "worker":
            made[recipe] = await self._shared(recipe, inside)
        elif recipe not in made:
            made[recipe] = await self._make(recipe, made, inside, stack)
        return made[recipe]

    async def surround(self, stack: Cleanups, middleware: Provider, made: Any) -> None:
        recipe = self._recipes[middleware, "job"]
        await self._make(recipe, made, frozenset(), stack, any_manager=True)

    def _recipe(
        self, injection: Injection, within: frozenset[Any]
    ) -> tuple[ProviderCall, frozenset[Any]]:
        provider = injection.provider
        # A replacement may ask for the provider that it replaces.
        if provider in self._overrides and provider not in within:
            provider, within = self._overrides[provider], within | {provider}
        return self._recipes[provider, injection.scope], within

    async def _shared(self, recipe: ProviderCall, within: frozenset[Any]) -> Any:
        async def opener(stack: Cleanups) -> Any:
            needs: dict[ProviderCall, Any] = {}
            try:
                value = await self._make(recipe, needs, within, stack)
            except BaseException:
                self._forget(recipe)  # So that the next job tries again.
                raise
            with self._lock:
                self._open.append((recipe, held := self._lasting[recipe]))
                self._needs[recipe] = set(needs)
            held.closed.add_done_callback(lambda _: self._note_end(recipe, held))
            return value

        with self._lock:
            if not (held := self._lasting.get(recipe)):
                # Outside the context of whichever job asked first.
                held = self._context.copy().run(_OpenService, self._loop, opener)
                self._lasting[recipe] = held
        return await self._outcome(held.opened)

    def _note_end(self, recipe: ProviderCall, held: _OpenService) -> None:
        """A service can die by itself, as when a task in its task group raises."""
        if (error := held.closed.exception()) and not (held.released.done() or held.cancelled):
            self._forget(recipe)
            log.error(f"Lost {recipe.title}, which will be called again", error, trace=True)

    def _forget(self, recipe: ProviderCall) -> None:
        with self._lock:
            self._lasting.pop(recipe, None)
            self._needs.pop(recipe, None)
            users = [each for each, needs in self._needs.items() if recipe in needs]
        for each in users:
            self._forget(each)

    async def _make(
        self,
        recipe: ProviderCall,
        made: dict[ProviderCall, Any],
        within: frozenset[Any],
        stack: Cleanups,
        *,
        any_manager: bool = False,
    ) -> Any:
        needs = {}
        for name, need in recipe.needs.items():
            needs[name] = await self.provide(stack, need, made, within)
        value = recipe.call(**needs)
        is_manager = any_manager or isinstance(value, _GENERATOR_MANAGERS)
        if is_manager and hasattr(value, "__enter__"):
            entered = value.__enter__()
            stack.append((value.__exit__, False))
            return entered
        if not (inspect.iscoroutine(value) or (is_manager and hasattr(value, "__aenter__"))):
            return value
        if asyncio._get_running_loop():
            return await _enter(value, stack)
        held = _OpenService(self._loop, partial(_enter, value))
        entered = self._block(held.opened)
        stack.append((partial(self._release, held), False))
        return entered

    def _release(
        self, held: _OpenService, kind: object, error: BaseException | None, _: object
    ) -> None:
        held.released.set_result(error)
        if not held.cancelled:
            self._block(held.closed)

    async def _outcome(self, future: Future[Any]) -> Any:
        if future.done():
            return future.result()
        if asyncio._get_running_loop():
            return await asyncio.wrap_future(future)
        return self._block(future)


async def _enter(value: Any, stack: Cleanups) -> Any:
    if inspect.iscoroutine(value):
        return await value
    entered = await value.__aenter__()
    stack.append((value.__aexit__, True))
    return entered
