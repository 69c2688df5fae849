"""Queues, schedules and workers as values, which any module can make and `install` registers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, Unpack, overload

from skiplock import Batch, Call, InvalidOption, InvalidPayload, Job, Router, Skiplock
from skiplock.client.schedules import ScheduleOptions
from skiplock.model import validation
from skiplock.model.options import (
    DECLARATION_CHECKS,
    CodeOptions,
    PolicyOptions,
    QueueOptions,
    SendOptions,
)
from skiplock.model.validation import Duration
from skiplock.model.workflows.builder import title
from skiplock.worker import WorkerOptions
from skiplock.worker.settings import Settings

Stop = Literal["wait", "hurry", "last"]
_NO_DATA: Any = object()


class _HandlerOptions(PolicyOptions, CodeOptions, total=False):
    pass


class QueueDefinition:
    """A queue's declaration, for the `queues` of `install`.

    Args:
        name: The queue's name.
        enabled: If False, the definition is ignored.
        **options: Job defaults such as `retry`, and limits such as `concurrency`. `QueueOptions`
            lists them all.

    Raises:
        InvalidOption: An argument is invalid.
    """

    def __init__(self, name: str, *, enabled: bool = True, **options: Unpack[QueueOptions]) -> None:
        self.name = validation.name("queue", name)
        self.enabled = validation.flag(f"queue {name!r}: enabled", enabled)
        validation.check_all(f"queue {name!r}", options, DECLARATION_CHECKS)
        self.options = options


class ScheduleDefinition:
    """A schedule's declaration, for the `schedules` of `install` or for a `WorkerDefinition`.

    At each tick it enqueues `call`, or sends `data` to `queue`.

    Args:
        when: A cron expression, an RRULE, or an interval as seconds or a timedelta.
        name: The schedule's name. Defaults to the name of its worker, task or queue. A `Batch`
            needs a name.
        call: What to enqueue, such as `digest.prepare()`.
        queue: The queue to send to. Defaults to the queue of its `WorkerDefinition`.
        data: The data to send. Defaults to None or `{}`, whichever the queue's handler accepts.
        job_options: Options for the jobs that are sent. `SendOptions` lists them all.
        enabled: If False, the definition is ignored.
        **options: `tz`, `missed`, `catch_up` and `overlap`. See `ScheduleOptions`.

    Raises:
        InvalidOption: `call` is invalid, or is given with `queue`, `data` or `job_options`. Most
            other arguments are checked when the application starts.
    """

    def __init__(
        self,
        when: str | Duration,
        *,
        name: str | None = None,
        call: Call[Any] | Batch[Any] | None = None,
        queue: str | None = None,
        data: object = _NO_DATA,
        job_options: SendOptions | None = None,
        enabled: bool = True,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        if isinstance(call, Batch) and not name:
            raise InvalidOption("schedule: a schedule of a Batch needs a name.")
        if call is not None and not isinstance(call, Call | Batch):
            raise validation.refuse("schedule: call", "a call, such as digest.prepare()", call)
        if call and (queue or job_options or data is not _NO_DATA):
            raise InvalidOption("schedule: give either call, or queue, data and job_options.")
        self.when = when
        self.name = name
        self.call = call
        self.queue = queue
        self.data = data
        self.job_options = job_options or {}
        self.enabled = validation.flag("schedule: enabled", enabled)
        self.options = options

    def register(self, jobs: Skiplock, router: Router, worker: "WorkerDefinition | None") -> None:
        if call := self.call:
            name = self.name or (title(call) if isinstance(call, Call) else "")
        elif queue := self.queue or (worker and worker.queue):
            name = self.name or (worker.name if worker else queue)
            call = self._call(jobs, router, name, queue)
        else:
            raise InvalidOption(f"schedule {self.name or self.when!r}: give it a call or a queue.")
        router.schedule(name, self.when, call, **self.options)

    def _call(self, jobs: Skiplock, router: Router, name: str, queue: str) -> Call[Any]:
        """Prepare the call. Without data, use None or {}, whichever the handler accepts."""
        handler = router._registry.handlers.get(queue) or jobs._registry.handlers.get(queue)
        for data in (None, {}) if self.data is _NO_DATA else (self.data,):
            call = jobs.prepare(queue, data, **self.job_options)
            with suppress(InvalidPayload):
                if handler:
                    handler.data.decode(call._job.payload)
                return call
        raise InvalidOption(f"schedule {name!r}: give it data that the handler of {queue!r} takes.")


class WorkerDefinition:
    """A queue's handler and how to run it, for the `workers` of `install`.

    Definitions and tasks share one worker. A definition with `options`, or with a `stop` other than
    "wait", gets a worker of its own.

    Args:
        name: The definition's name, and the name of its worker if it has its own.
        handler: A plain or async function of a `Job` or, with `batch_size`, of a list of jobs.
        queue: The queue whose jobs the handler gets. Defaults to `name`.
        queue_options: That queue's defaults and limits. See `QueueOptions`.
        options: The worker's options, such as `concurrency` and `grace`. They are those of
            `WorkerOptions`, except `name`, `queues`, `except_queues`, `max_jobs` and
            `max_memory_mb`.
        schedule: A schedule for the queue: a cron expression, an RRULE, an interval or a
            `ScheduleDefinition`.
        stop: At shutdown, "wait" lets running jobs end, "hurry" interrupts them at once, and "last"
            keeps working until the other workers have stopped.
        enabled: If False, the definition is ignored.
        **handler_options: `batch_size`, and the options of `HandlerOptions` except `executor`.

    Raises:
        InvalidOption: An argument is invalid.
    """

    @overload
    def __init__(
        self,
        name: str,
        handler: Callable[[Job[Any]], object],
        *,
        queue: str | None = None,
        queue_options: QueueOptions | None = None,
        options: WorkerOptions | None = None,
        schedule: str | Duration | ScheduleDefinition | None = None,
        stop: Stop = "wait",
        enabled: bool = True,
        **handler_options: Unpack[_HandlerOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        handler: Callable[[list[Job[Any]]], object],
        *,
        batch_size: int,
        queue: str | None = None,
        queue_options: QueueOptions | None = None,
        options: WorkerOptions | None = None,
        schedule: str | Duration | ScheduleDefinition | None = None,
        stop: Stop = "wait",
        enabled: bool = True,
        **handler_options: Unpack[_HandlerOptions],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        handler: Callable[[Any], object],
        *,
        queue: str | None = None,
        queue_options: QueueOptions | None = None,
        options: WorkerOptions | None = None,
        schedule: str | Duration | ScheduleDefinition | None = None,
        stop: Stop = "wait",
        enabled: bool = True,
        **handler_options: Any,
    ) -> None:
        self.name = validation.name("worker: name", name)
        owner = f"worker {name!r}"
        self.queue = self.name if queue is None else queue
        self.enabled = validation.flag(f"{owner}: enabled", enabled)
        self.stop: Stop = validation.one_of("wait", "hurry", "last")(f"{owner}: stop", stop)
        self.options = check_embedded(owner, options or {})
        if refused := self.options.keys() & {"name", "queues", "except_queues"}:
            raise InvalidOption(f"{owner}: its name and queue are set, so drop {refused.pop()}.")
        if handler_options.get("executor"):
            raise InvalidOption(
                f"{owner}: a child process runs no lifespan, so it would not know this worker. "
                "Declare it with @jobs.handler(..., executor='process')."
            )
        self.handler = handler
        self.handler_options = handler_options
        self.queue_definition = QueueDefinition(self.queue, **queue_options or {})
        if not (schedule is None or isinstance(schedule, ScheduleDefinition)):
            schedule = ScheduleDefinition(schedule)
        self.schedule = schedule
        self.register(Router())  # Validate now, so that the traceback points at the mistake.

    @property
    def alone(self) -> bool:
        return bool(self.options) or self.stop != "wait"

    def register(self, router: Router) -> None:
        router.handler(self.queue, **self.handler_options)(self.handler)


def check_embedded(owner: str, options: WorkerOptions) -> WorkerOptions:
    if not isinstance(options, Mapping):
        raise validation.refuse(f"{owner}: options", "a dict of a worker's options", options)
    Settings.checked(options)
    if options.get("max_jobs") or options.get("max_memory_mb"):
        raise InvalidOption(
            f"{owner}: nothing in a web process would replace a worker that retires. Give "
            "--max-jobs and --max-memory-mb to `skiplock worker`."
        )
    return options
