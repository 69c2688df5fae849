"""An application's Skiplock and its workers, from the start of a lifespan to its end."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from starlette.applications import Starlette
from starlette.types import ASGIApp

from skiplock import Router, Skiplock, UsageError, Worker
from skiplock.codecs import Codec
from skiplock.db.password import Password
from skiplock.events import Event
from skiplock.integrations.fastapi.definitions import (
    QueueDefinition,
    ScheduleDefinition,
    Stop,
    WorkerDefinition,
)
from skiplock.model import validation
from skiplock.worker import WorkerOptions
from skiplock.worker.settings import Settings

if TYPE_CHECKING:
    from skiplock.integrations.fastapi.standalone import Standalone


class _BeforeServing:
    """A middleware that adds no layer. Starlette makes it once the application is complete.

    It is a class because Sentry sets attributes on each middleware, which a method would refuse.
    """

    def __new__(cls, app: ASGIApp, call: Callable[[], None]) -> Any:
        call()
        return app


class AppArguments(TypedDict, total=False):
    """The arguments of `Skiplock`."""

    url: str | None
    password: Password
    schema: str
    prefix: str
    pool_size: int
    auto_migrate: bool
    notify: bool
    log_errors: bool
    codec: Codec | None
    old_codecs: Sequence[Codec]


Source = Skiplock | AppArguments | str | None


@dataclass(frozen=True)
class Setup:
    """The validated arguments of `install`."""

    source: Any
    routers: list[Router]
    queues: list[QueueDefinition]
    schedules: list[ScheduleDefinition]
    workers: list[Any]
    worker_options: WorkerOptions
    handlers: dict[type[Event], Callable[[Any], object]]
    log_errors: bool | None
    enabled: bool
    start: bool
    work: bool
    stop_on_close: bool
    hurry: bool


class Plugin:
    """Starts and stops an application's `Skiplock` and its workers. `install` returns it."""

    def __init__(self, app: Starlette, setup: Setup) -> None:
        self._app = app
        self._setup = setup
        # True under `skiplock worker`, where the lifespan runs but no request is served.
        self.is_standalone = False
        self._definitions: list[WorkerDefinition] | None = None
        self._running: dict[Worker, Stop] = {}
        self._listening = self._in_lifespan = False
        self._undo = AsyncExitStack()
        self._outermost: object = None
        # The Skiplock that a factory made for `skiplock()`. A test kit may be using it.
        self._made_for_command: Skiplock | None = None
        app.state.skiplock = None
        if setup.enabled:
            if not callable(setup.source):
                self._adopt(setup.source)
            self._enclose_lifespan()
            app.add_middleware(_BeforeServing, call=self._enclose_lifespan)

    @property
    def jobs(self) -> Skiplock:
        """The application's `Skiplock`.

        Raises:
            UsageError: The plugin is disabled, or its factory has not run yet.
        """
        jobs: Skiplock | None = self._app.state.skiplock
        if not self._setup.enabled:
            raise UsageError(
                "This application has no Skiplock: it was installed with enabled=False."
            )
        if jobs is None:
            raise UsageError(
                "This application has no Skiplock yet: its factory is called once the lifespan has "
                "started. In a test, use the client as `with TestClient(app) as client:`."
            )
        return jobs

    @property
    def workers(self) -> list[Worker]:
        """The plugin's workers that are running in this process."""
        return [worker for worker in self._running if not worker.wait(0)]

    async def start(self) -> None:
        """Register the definitions, connect and, unless `work` is False, start the workers.

        The lifespan calls this, unless `install` was given `start=False`.

        Raises:
            UsageError: The plugin is disabled, or its factory returned None.
            InvalidOption: A definition is invalid, or conflicts with another.
            DatabaseError: The database cannot be reached, or its tables cannot be used.
        """
        await self._register()
        await self.jobs.aconnect()
        if self._setup.work and not (self.is_standalone or self.workers):
            self._running = {}
            try:
                for worker, stop in self.make_workers({}).items():
                    self._running[await worker.__aenter__()] = stop
            except BaseException:
                await self._stop_workers()
                raise

    async def stop(self) -> None:
        """Stop the workers, remove the definitions and close the connections.

        The lifespan calls this, unless `install` was given `stop_on_close=False`.
        """
        try:
            await self._stop_workers()
        finally:
            await self._undo.aclose()

    @asynccontextmanager
    async def lifespan(
        self, own: Callable[[Any], AbstractAsyncContextManager[Any]], app: Any
    ) -> AsyncIterator[Any]:
        """Wrap the application's own lifespan, so that jobs run only while its services exist."""
        closes = True  # A startup that fails is undone, whatever stop_on_close says.

        async def closing(step: Callable[[], Awaitable[None]]) -> None:
            if closes:
                await step()

        async with AsyncExitStack() as stack:
            self._in_lifespan = True
            stack.callback(setattr, self, "_in_lifespan", False)
            stack.push_async_callback(closing, self.stop)
            if self._app.state.skiplock:
                self._listen()
            state = await stack.enter_async_context(own(app))
            # Starlette gives the yielded state only to requests. Jobs need it too.
            for name in (state or {}).keys() - self._app.state._state.keys():
                setattr(self._app.state, name, state[name])
                stack.callback(delattr, self._app.state, name)
            stack.push_async_callback(closing, self._stop_workers)
            await (self.start if self._setup.start and not self.is_standalone else self._register)()
            closes = self._setup.stop_on_close or self.is_standalone
            yield state

    def make_workers(self, overrides: WorkerOptions) -> dict[Worker, Stop]:
        """Create a worker for each definition that needs its own, and one for all the rest."""
        jobs, common = self.jobs, self._setup.worker_options.copy()
        if overrides.get("queues") or overrides.get("except_queues"):
            common.pop("queues", None)
            common.pop("except_queues", None)
        common |= overrides
        wanted = Settings.checked(common)
        alone = [each for each in self._definitions or () if each.alone]
        taken = {each.queue for each in alone}
        workers: dict[Worker, Stop] = {}
        for each in alone:
            if wanted.serves(each.queue):
                own = WorkerOptions(name=each.name, queues=[each.queue], except_queues=[])
                workers[jobs.worker(**common | each.options | own)] = each.stop
        registry = jobs._registry
        if wanted.queues:
            common["queues"] = rest = [name for name in wanted.queues if name not in taken]
        else:
            common["except_queues"] = sorted({*wanted.except_queues, *taken})
            rest = [each.queue for each in registry.definitions if each.queue not in taken]
        if rest or (not workers and (registry.schedules or self.is_standalone)):
            workers[jobs.worker(**common)] = "wait"
        return workers

    def standalone(self, options: WorkerOptions) -> "Standalone":
        """Return the runner that `skiplock worker` uses."""
        from skiplock.integrations.fastapi.standalone import Standalone

        if not self._setup.enabled:
            _ = self.jobs
        self.is_standalone = True
        self._enclose_lifespan()
        return Standalone(self._app, self, options, hurry=self._setup.hurry)

    def skiplock(self) -> Skiplock:
        """Return the Skiplock for other commands. For a factory, this briefly runs the lifespan."""

        async def make() -> Skiplock:
            async with self._app.router.lifespan_context(self._app):
                return self.jobs

        if self._app.state.skiplock or not self._setup.enabled:
            return self.jobs
        self.is_standalone = True
        self._enclose_lifespan()
        try:
            self._made_for_command = asyncio.run(make())
            return self._made_for_command
        finally:
            self.is_standalone = False

    def _enclose_lifespan(self) -> None:
        """Make our lifespan the outermost. A router that is included later may wrap it again."""
        router = self._app.router
        own = router.lifespan_context

        def enclosed(app: Any) -> AbstractAsyncContextManager[Any]:
            # When lifespans overlap, as with two test clients, the first runs the workers.
            ours = self._outermost is enclosed and not self._in_lifespan
            return self.lifespan(own, app) if ours else own(app)

        if own is not self._outermost:
            self._outermost = router.lifespan_context = enclosed

    def _adopt(self, source: object) -> None:
        if isinstance(source, Skiplock):
            jobs = source
        elif isinstance(source, Mapping):
            known: Any = dict.fromkeys(AppArguments.__annotations__, lambda option, value: value)
            jobs = Skiplock(**validation.check_all("install", source, known))
        else:
            jobs = Skiplock(source)  # type: ignore[arg-type]
        for router in self._setup.routers:
            if router._parent is not jobs:
                jobs.include(router)
                if callable(self._setup.source):  # The next lifespan may have another Skiplock.
                    self._undo.callback(jobs.exclude, router)
        if self._setup.log_errors is not None:
            jobs.log_errors = self._setup.log_errors
        self._app.state.skiplock = jobs

    def _listen(self) -> None:
        if self._listening:
            return
        jobs, self._listening = self.jobs, True
        self._undo.callback(setattr, self, "_listening", False)
        for kind, handler in self._setup.handlers.items():
            self._undo.callback(jobs.off, kind, jobs.on(kind, handler))
        self._undo.push_async_callback(jobs.aclose)

    async def _register(self) -> None:
        """Declare the queues, then the schedules and workers together. `stop` undoes all this."""
        if self._definitions is not None:
            return
        setup = self._setup
        if setup.enabled and self._app.state.skiplock is None:
            made = self._made_for_command
            in_kit = made and made._database.connector.is_temporary
            source = self._made_for_command if in_kit else await _awaited(setup.source(self._app))
            if source is None:
                raise UsageError("install: the factory returned None, and not a Skiplock.")
            self._adopt(source)
            self._undo.callback(setattr, self._app.state, "skiplock", None)
        self._listen()
        jobs, router = self.jobs, Router()
        for queue in setup.queues:
            if queue.enabled:
                self._declare(queue)
        definitions = [await self._definition(each) for each in setup.workers]
        definitions = [each for each in definitions if each.enabled]
        for worker in definitions:
            self._declare(worker.queue_definition)
            worker.register(router)
        # Only now can a schedule's data be checked against whichever handler gets it.
        for schedule in setup.schedules:
            if schedule.enabled:
                schedule.register(jobs, router, None)
        for worker in definitions:
            if worker.schedule and worker.schedule.enabled:
                worker.schedule.register(jobs, router, worker)
        jobs.include(router)
        self._undo.callback(jobs.exclude, router)
        self._definitions = definitions
        self._undo.callback(setattr, self, "_definitions", None)

    def _declare(self, queue: QueueDefinition) -> None:
        declared = self.jobs._database.declared
        if queue.options and queue.name not in declared:
            self._undo.callback(declared.pop, queue.name, None)
        self.jobs.queue(queue.name, **queue.options)

    async def _definition(self, given: Any) -> WorkerDefinition:
        made = await _awaited(given(self._app)) if callable(given) else given
        if not isinstance(made, WorkerDefinition):
            raise validation.refuse(
                "install: what a worker factory returns", "a WorkerDefinition", made
            )
        return made

    async def _stop_workers(self) -> None:
        try:
            await self._stop_by_mode("wait", "hurry")
        finally:
            await self._stop_by_mode("last")

    async def _stop_by_mode(self, *modes: Stop) -> None:
        group = [worker for worker in self.workers if self._running[worker] in modes]
        for worker in group:
            worker.stop(hurry=self._setup.hurry or self._running[worker] == "hurry")
        await asyncio.gather(*(worker.__aexit__() for worker in group))


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
