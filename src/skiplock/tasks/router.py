"""`Router`: a collection of tasks, handlers, limiters, signals and schedules."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from skiplock.client.client import Client
from skiplock.client.enqueue import Scheduled
from skiplock.client.limiter import Limiter
from skiplock.client.schedules import Schedule, ScheduleOptions, make_plan
from skiplock.client.signal import DEFAULT_LIFETIME, Signal
from skiplock.errors import InvalidOption, UsageError
from skiplock.model import validation
from skiplock.model.call import Batch, Call
from skiplock.model.limiters import LimiterOptions, check_limits, overlaid
from skiplock.model.options import (
    HANDLER_CHECKS,
    LARGEST_BATCH,
    POLICY_CHECKS,
    TASK_CHECKS,
    HandlerOptions,
    TaskDefaults,
    TaskOptions,
)
from skiplock.model.serialization import Shape
from skiplock.model.validation import Duration
from skiplock.tasks.definition import Definition, HandlerDefinition, TaskDefinition
from skiplock.tasks.registry import Registry
from skiplock.tasks.task import AsyncTask, Task

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Secret = Sequence[str] | Literal[True]

_DECLARATION_CHECKS = TASK_CHECKS | {"name": validation.name, "aliases": validation.names}
_HANDLER_CHECKS = HANDLER_CHECKS | {
    "queue": validation.name,
    "durable": validation.flag,  # So that the refusal can give its reason.
    "batch_size": validation.optional(validation.integer(1, LARGEST_BATCH)),
}


class TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class Router:
    """Declares tasks, handlers, limiters and schedules in a module that does not import the app.

    Add the router to the app with `include`.

    Args:
        **defaults: Default options for the router's own tasks and handlers, such as `queue`,
            `retry` and `timeout`. They are those of `TaskOptions`, except `name` and `aliases`.

    Raises:
        InvalidOption: An option is unknown or invalid.
    """

    def __init__(self, **defaults: Unpack[TaskDefaults]) -> None:
        self._defaults = validation.check_all("Router", defaults, TASK_CHECKS)
        self._registry = Registry()
        self._parent: Router | None = None
        self._own_client: Client | None = None

    @overload
    def task(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[TaskOptions]
    ) -> AsyncTask[P, R]: ...
    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> TaskDecorator: ...
    def task(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Declare a function as a task. Use this as a decorator, with or without options.

        Put other decorators below this one, since a worker calls the function that is given here.

        Args:
            function: A plain or async function. A plain function runs on a thread.
            **options: The task's options, such as `queue`, `retry`, `timeout` and `unique`. Jobs
                refer to the task by `name`, which defaults to the function's name. `TaskOptions`
                lists them all.

        Returns:
            A `Task`, an `AsyncTask` for an async function, or a decorator if no function is given.

        Raises:
            InvalidOption: An option is invalid, the function cannot be a task, the name is taken,
                or a handler takes every job of the queue.
        """
        if function is None:
            return lambda function: self.task(function, **options)
        if not callable(function):
            raise InvalidOption(f"task: options go by keyword, as in task(name={function!r}).")
        name = options.get("name", getattr(function, "__name__", None))
        name = validation.name("task: name", name)
        checked = validation.check_all(f"task {name!r}", options, _DECLARATION_CHECKS)
        definition = TaskDefinition(name, function, self._with_defaults(checked))
        self._add([definition])
        return (AsyncTask if definition.is_async else Task)(definition, self._client)

    def handler(
        self, queue: str, *, batch_size: int | None = None, **options: Unpack[HandlerOptions]
    ) -> Callable[[F], F]:
        """Declare the function that gets every job of a queue. Use this as a decorator.

        Args:
            queue: The queue's name.
            batch_size: With None, the function takes a `Job[T]`. With a number, up to 10,000, it
                takes a `list[Job[T]]` of at most that many ready jobs.
            **options: The handler's options, such as `retry`, `timeout` and `executor`.
                `HandlerOptions` lists them all.

        Returns:
            A decorator that returns the function unchanged.

        Raises:
            InvalidOption: An option is invalid. The decorator also raises this if the function does
                not take one argument, or the queue already has a handler or a task.
        """
        if callable(queue):
            raise InvalidOption("handler: name its queue, as in @jobs.handler('thumbnails').")
        given = {"queue": queue, "batch_size": batch_size, **options}
        checked = validation.check_all(f"handler of {queue!r}", given, _HANDLER_CHECKS)

        def declare(function: F) -> F:
            self._add([HandlerDefinition(function, self._with_defaults(checked))])
            return function

        return declare

    def limiter(self, name: str, **options: Unpack[LimiterOptions]) -> Limiter:
        """Declare a limit that any tasks and handlers can share or, with no options, refer to it.

        This does no I/O. The limit is exact across all queues and workers. Give the limiter, or its
        `use(...)`, in the `limiters` option of a task, a handler or a job.

        Args:
            name: The limiter's name, of up to 128 printable characters without spaces.
            **options: `rate`, `concurrency` or both. Each applies to every key separately. See
                `LimiterOptions`.

        Returns:
            The limiter.

        Raises:
            InvalidOption: The name or an option is invalid, or the limiter is already declared with
                other options.
        """
        name = validation.name("limiter", name)
        if checked := check_limits(name, options):
            self._add([], limiters={name: checked})
        known = self._path_to_root()[-1]._registry.limiter_options
        return Limiter(name, known.get(name, {}), self._client)

    @overload
    def signal(
        self, name: str, kind: type[R], *, expires: Duration = ..., secret: Secret = ...
    ) -> Signal[R]: ...
    @overload
    def signal(
        self, name: str, kind: None = None, *, expires: Duration = ..., secret: Secret = ...
    ) -> Signal[None]: ...
    @overload
    def signal(
        self, name: str, kind: object, *, expires: Duration = ..., secret: Secret = ...
    ) -> Signal[Any]: ...
    def signal(
        self,
        name: str,
        kind: object = None,
        *,
        expires: Duration = DEFAULT_LIFETIME,
        secret: Secret = (),
    ) -> Signal[Any]:
        """Declare a typed message that any code can send, and that durable functions wait for.

        This does no I/O.

        Args:
            name: The signal's name, of up to 128 printable characters without spaces.
            kind: The type of its values: any annotation that a task's argument can have. The
                default, None, is for a signal that carries no data.
            expires: How long a value that nothing receives is kept, as seconds or a `timedelta`.
                The default is 30 days.
            secret: The names of values in it to hide from people, or True for all values.

        Returns:
            The signal.

        Raises:
            InvalidOption: An argument is invalid, or the name is taken.
        """
        name = validation.name("signal", name)
        signal: Signal[Any] = Signal(
            name,
            Shape(f"signal {name!r}: the value", kind),
            validation.positive_duration(f"signal {name!r}: expires", expires),
            POLICY_CHECKS["secret"](f"signal {name!r}: secret", secret),
            lambda: self._path_to_root()[-1]._registry.signal_codec(),
            self._client,
        )
        self._add([], signals={name: signal})
        return signal

    def schedule(
        self,
        name: str,
        when: str | Duration,
        call: Call[Any] | Batch[Any],
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """Declare a schedule. Workers enqueue its call once at each tick.

        This does no I/O. The schedule is stored when a worker starts.

        Args:
            name: The schedule's unique name, of up to 128 characters without spaces.
            when: A cron expression, an RRULE, or an interval as seconds or a timedelta.
            call: What to enqueue at each tick, such as `digest.prepare()`. A `Batch`, or a call
                that depends on other calls, starts a workflow.
            **options: `tz`, `missed`, `catch_up` and `overlap`. See `ScheduleOptions`.

        Returns:
            The schedule, whose `preview` shows the next ticks.

        Raises:
            InvalidOption: An argument is invalid, the schedule would never tick, or the name is
                taken.
        """
        scheduled = make_plan(name, when, call, options)
        self._add([], {str.__str__(name): scheduled})
        return Schedule.of(name, scheduled[0])

    def include(self, router: "Router") -> None:
        """Add all that a router declares, including what it declares later.

        Args:
            router: The router to add.

        Raises:
            InvalidOption: `router` is an app, this router or a router that includes this one, or
                one of its declarations conflicts with an existing one.
            UsageError: The router is included elsewhere. To move it, close the other app first.
        """
        if not isinstance(router, Router) or router._own_client or router in self._path_to_root():
            raise InvalidOption(f"include() takes another Router, got {router!r}.")
        if router._parent is self:
            return
        owner = router._path_to_root()[-1]._own_client
        if router._parent and not (owner and owner.closed):
            raise UsageError(
                "This router is already included elsewhere, where its tasks enqueue. "
                "To move it to another app, close() the first."
            )
        part = router._registry
        self._add(part.definitions, part.schedules, part.limiter_options, part.signals)
        router._parent = self

    def exclude(self, router: "Router") -> None:
        """Undo `include`, and remove the router's tasks, handlers and schedules.

        Args:
            router: The router to remove.

        Raises:
            InvalidOption: The router is not included here.
        """
        if not isinstance(router, Router) or router._parent is not self:
            raise InvalidOption(f"exclude() takes a router that is included here, got {router!r}.")
        for each in self._path_to_root():
            each._registry.remove(router._registry)
        router._parent = None

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        middleware = self._defaults.get("middleware", ()) + options.get("middleware", ())
        uses = overlaid(self._defaults.get("limiters", ()), options.get("limiters", ()))
        return self._defaults | options | {"middleware": middleware, "limiters": uses}

    def _path_to_root(self) -> list["Router"]:
        return [self, *(self._parent._path_to_root() if self._parent else ())]

    def _add(
        self,
        definitions: list[Definition],
        plans: Mapping[str, Scheduled] = {},
        limiters: Mapping[str, Mapping[str, Any]] = {},
        signals: Mapping[str, Signal[Any]] = {},
    ) -> None:
        registries = [router._registry for router in self._path_to_root()]
        # A task brings its limiters with it, even those of a router that is not included.
        used = [use._limiter for definition in definitions for use in definition.limiters]
        declared = [*limiters.items(), *((each.name, each._options) for each in used)]
        for name, options in declared:
            if options and name not in registries[-1].limiters:
                self._declare_limiter(name, options)
            elif options:
                registries[-1].check_limiter(name, options)
        for name in plans.keys() & registries[-1].schedules.keys():
            raise InvalidOption(f"schedule {name!r}: another schedule already has that name.")
        for name in signals.keys() & registries[-1].signals.keys():
            raise InvalidOption(
                f"signal {name!r}: it is already declared. Import that declaration."
            )
        for definition in definitions:
            registries[-1].check(definition)
        for registry in registries:
            registry.schedules.update(plans)
            registry.signals.update(signals)
            for definition in definitions:
                registry.add(definition)

    def _declare_limiter(self, name: str, options: Mapping[str, Any]) -> None:
        for router in self._path_to_root():
            router._registry.add_limiter(name, options)
            if router._own_client:
                router._own_client.connector.prepared = False

    def _client(self) -> Client:
        if self._own_client:
            return self._own_client
        if self._parent:
            return self._parent._client()
        raise UsageError("This router is not in an app. Call jobs.include(router) first.")
