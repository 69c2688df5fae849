"""`Skiplock`: the app, through which an application declares, enqueues and manages jobs."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from skiplock.client import by_name, manual_claims
from skiplock.client.client import Client
from skiplock.client.connector import Connector
from skiplock.client.enqueue import Hook
from skiplock.client.event_bus import check_kind
from skiplock.client.handle import Handle, handles, job_id
from skiplock.client.manual_claims import Claim, completions, settle_all
from skiplock.client.queue import Queue, all_stats
from skiplock.client.schedules import Schedules
from skiplock.client.selection import JobFilter, Selection
from skiplock.client.sink import Sink
from skiplock.client.topics import Publication
from skiplock.client.workflow import (
    Workflow,
    WorkflowEnqueue,
    WorkflowFilter,
    WorkflowOptions,
    find_workflows,
)
from skiplock.codecs import Codec
from skiplock.db.dialects import DIALECTS
from skiplock.db.drivers.driver import Target
from skiplock.db.password import Password
from skiplock.db.url import parse_url
from skiplock.errors import InvalidOption, InvalidURL
from skiplock.events import Event
from skiplock.model import validation
from skiplock.model.call import Batch, Call, check_calls, data_call
from skiplock.model.job import Job
from skiplock.model.options import (
    DECLARATION_CHECKS,
    QueueOptions,
    SendOptions,
    check_middleware,
    check_together,
    dump_options,
)
from skiplock.model.serialization import ANY
from skiplock.model.validation import Duration
from skiplock.model.workflows.builder import Calls
from skiplock.store import migrate, workers
from skiplock.store.metrics import limiter_use
from skiplock.store.metrics.limiter_use import LimiterStats
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.workers import WorkerStatus
from skiplock.tasks.definition import TaskDefinition
from skiplock.tasks.router import Router
from skiplock.tasks.task import AsyncTask, Task
from skiplock.worker import Worker, WorkerOptions

if TYPE_CHECKING:
    from skiplock.middleware.propagation import Propagation

R = TypeVar("R")
AnyTask = Task[..., Any] | AsyncTask[..., Any]
E = TypeVar("E", bound=Event)
F = TypeVar("F", bound=Callable[..., Any])


class Skiplock(Router):
    """A job queue in a PostgreSQL, MySQL/MariaDB or SQLite database.

    Nothing connects until first use. One app serves any number of threads and event loops, and
    survives `fork`. Each method that does I/O may raise a `DatabaseError`, and has an async version
    whose name starts with `a`, such as `asend`. An app is also a `Router`, so it declares tasks,
    handlers and schedules.

    Args:
        url: The database's URL. Defaults to the environment variable SKIPLOCK_URL.
        password: The password, or a plain or async function that returns it at each connect.
            Defaults to the password in the URL.
        schema: Tables are named `<schema>.<prefix>job` on PostgreSQL, and `<schema>_<prefix>job`
            elsewhere.
        prefix: The prefix of each table's name.
        pool_size: The most connections for the app's own calls.
        auto_migrate: Whether to create or upgrade the tables at first use. A call with
            `connection=` only upgrades them.
        notify: Whether to wake workers with NOTIFY on PostgreSQL. Turn it off for two-phase commit.
        log_errors: Whether workers log the errors that they report as `events.Error`.
        codec: The default codec for arguments and results. None is JSON.
        old_codecs: Earlier codecs, used only to read what they stored.

    Attributes:
        schedules: The stored schedules, to read and change at run time.
        overrides: Maps a provider to the replacement that `Inject` calls instead.

    Raises:
        InvalidURL: The URL is missing or invalid.
        InvalidOption: Another argument is invalid.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        password: Password = None,
        schema: str = "skiplock",
        prefix: str = "",
        pool_size: int = 10,
        auto_migrate: bool = True,
        notify: bool = True,
        log_errors: bool = True,
        codec: Codec | None = None,
        old_codecs: Sequence[Codec] = (),
    ) -> None:
        super().__init__()
        self._registry.set_codecs(codec, old_codecs)
        if url is None and (url := os.environ.get("SKIPLOCK_URL")) is None:
            raise InvalidURL(
                "No database URL was given, and SKIPLOCK_URL is not set. "
                "To try Skiplock on a file, use sqlite:///jobs.db."
            )
        if not (password is None or isinstance(password, str) or callable(password)):
            raise InvalidOption("password must be a string, or a function that returns one.")
        address = parse_url(url)
        target = Target(address, DIALECTS[address.kind](schema, prefix), password)
        client = Client(
            Connector(target, validation.integer(1, 1000)("pool_size", pool_size)),
            self._registry,
            auto_migrate=validation.flag("auto_migrate", auto_migrate),
            notify=validation.flag("notify", notify),
        )
        self._attach(client)
        self.log_errors = log_errors

    def _attach(self, client: Client) -> None:
        self._own_client = self._database = client
        self.schedules = Schedules(client)
        self.overrides = self._registry.overrides
        self._registry.sources = client.sources.declared
        self._propagated: set[str] = set()

    def __repr__(self) -> str:
        return f"<Skiplock {self.url}>"

    @property
    def url(self) -> str:
        """The database's URL, with its password masked."""
        return self._database.connector.target.address.display

    @property
    def log_errors(self) -> bool:
        """Whether a worker logs what it also reports as `events.Error`."""
        return self._database.event_bus.log_errors

    @log_errors.setter
    def log_errors(self, value: bool) -> None:
        self._database.event_bus.log_errors = validation.flag("log_errors", value)

    @overload
    def on(
        self, event: type[E], *, task: AnyTask | str | None = None
    ) -> Callable[[Callable[[E], R]], Callable[[E], R]]: ...
    @overload
    def on(
        self, event: type[E], handler: Callable[[E], R], *, task: AnyTask | str | None = None
    ) -> Callable[[E], R]: ...
    def on(
        self,
        event: type[E],
        handler: Callable[[E], R] | None = None,
        *,
        task: AnyTask | str | None = None,
    ) -> Any:
        """Call a handler for each event of a kind that happens in this process.

        Handlers run one at a time and in order, on a thread of their own. An async handler runs on
        the event loop that was running when it was added, or else on a worker's loop. A handler's
        exception is logged and has no other effect.

        Args:
            event: A class from `skiplock.events`. Events of its subclasses are included.
            handler: A plain or async function of the event. Leave it out to get a decorator.
            task: A task or its name, to get only the events of that task's jobs.

        Returns:
            The handler, or a decorator if no handler is given.

        Raises:
            InvalidOption: `event` is not an event class, `handler` is not callable, or `task` is
                not a declared task or is given for an event that is not about a job.
        """
        if handler is None:
            return partial(self.on, check_kind(event), task=task)
        self._database.event_bus.add(event, handler, () if task is None else self._names_of(task))
        return handler

    def _names_of(self, task: AnyTask | str) -> tuple[str, ...]:
        found = (
            self._registry.find("", task)
            if isinstance(task, str)
            else getattr(task, "_definition", None)
        )
        if not isinstance(found, TaskDefinition):
            raise validation.refuse("on: task", "a task, or the name of a declared task", task)
        return found.name, *found.aliases

    def off(self, event: type[E], handler: Callable[[E], object]) -> None:
        """Remove an event handler that `on` added.

        Args:
            event: The class that was given to `on`.
            handler: The function that was given to `on`.

        Raises:
            InvalidOption: The function is not a handler of this event.
        """
        self._database.event_bus.remove(event, handler)

    def middleware(self, function: F) -> F:
        """Run every job of this app inside a middleware. Use this as a decorator.

        The app's middleware is outside that of queues and tasks, and the first added is outermost.

        Args:
            function: A plain or async generator that yields once, or a function that returns a
                context manager. It may take `Inject` parameters.

        Returns:
            The function, unchanged.

        Raises:
            InvalidOption: `function` is not callable, or is an `async def` that does not yield.
        """
        self._registry.middleware.append(check_middleware("middleware", function))
        return function

    def on_enqueue(self, hook: Hook) -> Hook:
        """Add a hook that gives headers to each new job. Use this as a decorator.

        The hook runs in the caller's context, and not for schedules. A call's own headers override
        the hook's. If the hook raises, nothing is stored.

        Args:
            hook: A plain function that takes a `Call`, and returns headers or None.

        Returns:
            The hook, unchanged.

        Raises:
            InvalidOption: `hook` is not callable, or is async.
        """
        if not callable(hook) or inspect.iscoroutinefunction(hook):
            raise validation.refuse("on_enqueue", "a plain function of a call", hook)
        self._database.pipeline.hooks.append(hook)
        return hook

    def propagate(
        self,
        name: str | ContextVar[Any],
        get: Callable[[], object] | None = None,
        enter: Callable[[Any], Any] | None = None,
        *,
        kind: object = Any,
        in_batches: bool = True,
    ) -> None:
        """Carry a value of the caller's context, such as a tenant or a language, into its jobs.

        The value is stored in a header at each enqueue, and restored around each attempt. Call this
        where the app is created, before adding middleware that needs the value.

        Args:
            name: A name for the value. Or a `ContextVar`, which needs no `get` and no `enter`.
            get: A plain function that returns the caller's value, or None if there is none.
            enter: A function of the value that returns a context manager, or a generator that
                yields once. It is not called for a job that has no value.
            kind: The value's type: any annotation that a task's argument can have. The default
                allows only JSON's own types.
            in_batches: If True, a batch handler gets only jobs with the same value in one call, and
                `unique=True` compares the value as it does an argument. If False, batches get no
                value and `unique=True` ignores it, which suits a request id.

        Raises:
            InvalidOption: An argument is invalid, or the name is taken.
        """
        propagation = self._propagation(name)(name, get, enter, kind, in_batches)
        if propagation.header in self._propagated:
            raise InvalidOption(f"propagate: {name!r} is already propagated.")
        self._propagated.add(propagation.header)
        if in_batches:
            self._registry.context_headers += (propagation.header,)
        if isinstance(name, ContextVar):
            self._registry.propagated_variables.add(name)
        self.on_enqueue(propagation.capture)
        self.middleware(propagation.around_job)
        self._registry.step_middleware.append(propagation.around_step)

    def _propagation(self, name: object) -> "type[Propagation]":
        from skiplock.middleware.propagation import Propagation  # It imports the worker.

        return Propagation

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """Declare a queue's defaults and limits or, with no options, only refer to the queue.

        This does no I/O. Running workers own a declaration. Any other process stores its own at
        first use, unless a running worker declares that queue.

        Args:
            name: The queue's name, of up to 128 printable characters without spaces.
            **options: Defaults for its jobs, such as `retry` and `timeout`, and limits, such as
                `concurrency` and `rate`. `QueueOptions` lists them all.

        Returns:
            The queue.

        Raises:
            InvalidOption: The name or an option is invalid, or this app has already declared the
                queue with other options.
        """
        name = validation.name("queue", name)
        checked = validation.check_all(f"queue {name!r}", options, DECLARATION_CHECKS)
        codec, middleware = checked.pop("codec", None), checked.pop("middleware", ())
        if source := checked.get("source"):
            checked["source"] = "pgmq"
        if checked:
            check_together(f"queue {name!r}", name, checked)
            tasks = self._registry.options_in(name)
            self._database.declare(name, dump_options(checked), source, tasks)
        self._registry.configure_queue(name, codec, middleware, checked.get("secret", ()))
        return Queue(self._database, name)

    def stats(self) -> list[QueueStats]:
        """Count the jobs of every queue that this app declares, or that has settings or jobs.

        Returns:
            The statistics of each queue, in order of name.
        """
        return all_stats(self._database)

    async def astats(self) -> list[QueueStats]:
        """Count the jobs of every queue that this app declares, or that has settings or jobs.

        Returns:
            The statistics of each queue, in order of name.
        """
        return await self._database.off_loop(self.stats)

    def limiter_stats(self) -> list[LimiterStats]:
        """Read the settings and the use of every limiter that any process has declared.

        Returns:
            The statistics of each limiter, in order of name.
        """
        return self._database.run(limiter_use.read, None, self._registry.limiters)

    async def alimiter_stats(self) -> list[LimiterStats]:
        """Read the settings and the use of every limiter that any process has declared.

        Returns:
            The statistics of each limiter, in order of name.
        """
        return await self._database.off_loop(self.limiter_stats)

    def prepare(
        self, queue: str, data: object, *, task: str | None = None, **options: Unpack[SendOptions]
    ) -> Call[Any]:
        """Make the call that `send` would store, without any I/O.

        Args:
            queue: The queue's name.
            data: The data for the queue's handler, or the task's arguments by name.
            task: The task's name, or None for a job of the queue's handler.
            **options: The job's options, such as `delay`, `priority` and `unique`. `SendOptions`
                lists them all. `connection` is not allowed here.

        Returns:
            A call for `enqueue_many`, a sink, a workflow or a schedule.

        Raises:
            InvalidOption: A name or an option is invalid, or the task declares `unique` or `group`
                and no key is given.
            InvalidPayload: The data cannot be stored, or is too large.
        """
        queue = validation.name("queue", queue)
        task = validation.optional(validation.name)("task", task)
        if info := self._registry.task_info(queue, task):
            by_name.check_keys(queue, info, options)
        else:
            self._database.remote_tasks.in_use = True
        return data_call(f"sending to {queue!r}", queue, task, data, options)

    def send(
        self, queue: str, data: object, *, task: str | None = None, **options: Unpack[SendOptions]
    ) -> Handle[Any]:
        """Store a job by name, without importing its task.

        The job gets its task's `priority`, `expires` and `secret`, even if only another service
        declares that task. It is durable on return or, in a transaction, once that commits.

        Args:
            queue: The queue's name.
            data: The data for the queue's handler, or the task's arguments by name.
            task: The task's name, or None for a job of the queue's handler.
            **options: The job's options, such as `delay`, `priority`, `unique`, `group`, `headers`
                and `connection`. `SendOptions` lists them all.

        Returns:
            The job's handle. For a duplicate, the existing job's handle, with `created` False.

        Raises:
            InvalidOption: A name or an option is invalid, or the job would lack its task's unique
                key, group or encryption.
            InvalidPayload: The data cannot be stored, or is too large.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        connection = options.pop("connection", None)
        client = self._database
        job = client.pipeline.job(self.prepare(queue, data, task=task, **options))
        return Handle.of(client, client.enqueue(job, connection), ANY, job, connection)

    async def asend(
        self, queue: str, data: object, *, task: str | None = None, **options: Unpack[SendOptions]
    ) -> Handle[Any]:
        """Store a job by name, without importing its task.

        The job gets its task's `priority`, `expires` and `secret`, even if only another service
        declares that task. It is durable on return or, in a transaction, once that commits.

        Args:
            queue: The queue's name.
            data: The data for the queue's handler, or the task's arguments by name.
            task: The task's name, or None for a job of the queue's handler.
            **options: The job's options, such as `delay`, `priority`, `unique`, `group`, `headers`
                and `connection`. `SendOptions` lists them all.

        Returns:
            The job's handle. For a duplicate, the existing job's handle, with `created` False.

        Raises:
            InvalidOption: A name or an option is invalid, or the job would lack its task's unique
                key, group or encryption.
            InvalidPayload: The data cannot be stored, or is too large.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        connection = options.pop("connection", None)
        client, call = self._database, self.prepare(queue, data, task=task, **options)
        await client.remote_tasks.refresh()
        job = await client.as_caller(client.pipeline.job, call)
        return Handle.of(client, await client.aenqueue(job, connection), ANY, job, connection)

    def enqueue_many(
        self, calls: Iterable[Call[R]], *, connection: object = None
    ) -> list[Handle[R]]:
        """Store all of the calls, or none of them.

        Args:
            calls: Calls from `prepare`, of any tasks and queues.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            A handle for each call, in order. A duplicate gets the existing job's handle.

        Raises:
            InvalidOption: An item is not a call, depends on other calls, or would lack its task's
                unique key, group or encryption.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        client = self._database
        jobs = client.pipeline.jobs(calls := check_calls(calls))
        return handles(client, calls, jobs, client.write(jobs, connection), connection)

    async def aenqueue_many(
        self, calls: Iterable[Call[R]], *, connection: object = None
    ) -> list[Handle[R]]:
        """Store all of the calls, or none of them.

        Args:
            calls: Calls from `prepare`, of any tasks and queues.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            A handle for each call, in order. A duplicate gets the existing job's handle.

        Raises:
            InvalidOption: An item is not a call, depends on other calls, or would lack its task's
                unique key, group or encryption.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        client, calls = self._database, check_calls(calls)
        await client.remote_tasks.refresh()
        jobs = await client.as_caller(client.pipeline.jobs, calls)
        return handles(client, calls, jobs, await client.awrite(jobs, connection), connection)

    @overload
    def enqueue_workflow(
        self, calls: Call[R], **options: Unpack[WorkflowOptions]
    ) -> Workflow[R]: ...
    @overload
    def enqueue_workflow(
        self, calls: Batch[R] | Iterable[Call[R]], **options: Unpack[WorkflowOptions]
    ) -> Workflow[list[R]]: ...
    def enqueue_workflow(self, calls: Calls, **options: Unpack[WorkflowOptions]) -> Workflow[Any]:
        """Store the calls and every call that they depend on, or nothing.

        Args:
            calls: The workflow's last steps: a call, several calls or a `Batch`.
            **options: `name`, `retention`, `failed_retention` and `connection`. See
                `WorkflowOptions`.

        Returns:
            The workflow. Its result is the call's result, or a list for several calls or a batch.

        Raises:
            InvalidOption: An option is invalid, the workflow has a cycle or is too large, a step
                has a unique key or its own retention, or a workflow on pgmq is not one chain.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        enqueue = WorkflowEnqueue(self._database, calls, options)
        return enqueue.started(self._database.run_on(enqueue.connection, *enqueue.operation))

    @overload
    async def aenqueue_workflow(
        self, calls: Call[R], **options: Unpack[WorkflowOptions]
    ) -> Workflow[R]: ...
    @overload
    async def aenqueue_workflow(
        self, calls: Batch[R] | Iterable[Call[R]], **options: Unpack[WorkflowOptions]
    ) -> Workflow[list[R]]: ...
    async def aenqueue_workflow(
        self, calls: Calls, **options: Unpack[WorkflowOptions]
    ) -> Workflow[Any]:
        """Store the calls and every call that they depend on, or nothing.

        Args:
            calls: The workflow's last steps: a call, several calls or a `Batch`.
            **options: `name`, `retention`, `failed_retention` and `connection`. See
                `WorkflowOptions`.

        Returns:
            The workflow. Its result is the call's result, or a list for several calls or a batch.

        Raises:
            InvalidOption: An option is invalid, the workflow has a cycle or is too large, a step
                has a unique key or its own retention, or a workflow on pgmq is not one chain.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        await self._database.remote_tasks.refresh()
        enqueue = await self._database.as_caller(WorkflowEnqueue, self._database, calls, options)
        return enqueue.started(await self._database.arun_on(enqueue.connection, *enqueue.operation))

    def workflow(self, id: int) -> Workflow[Any]:
        """Make a reference to a workflow from its id, without any I/O.

        Args:
            id: The workflow's id, such as `job.workflow`.

        Returns:
            The workflow. It gives its result as JSON values.

        Raises:
            InvalidOption: `id` is not a positive integer.
        """
        return Workflow(self._database, job_id("id", id))

    def workflows(self, **filter: Unpack[WorkflowFilter]) -> list[Workflow[Any]]:
        """List a page of workflows, newest first.

        Args:
            **filter: `state` and `name` select workflows. `limit` is the page's size: 100 by
                default, and up to 1,000. For the next page, give the last workflow's id as `after`.
                See `WorkflowFilter`.

        Returns:
            The matching workflows.

        Raises:
            InvalidOption: A filter is unknown or invalid.
        """
        return find_workflows(self._database, filter)

    async def aworkflows(self, **filter: Unpack[WorkflowFilter]) -> list[Workflow[Any]]:
        """List a page of workflows, newest first.

        Args:
            **filter: `state` and `name` select workflows. `limit` is the page's size: 100 by
                default, and up to 1,000. For the next page, give the last workflow's id as `after`.
                See `WorkflowFilter`.

        Returns:
            The matching workflows.

        Raises:
            InvalidOption: A filter is unknown or invalid.
        """
        return await self._database.off_loop(find_workflows, self._database, filter)

    def sink(self, *, batch_size: int = 5_000, connection: object = None) -> Sink:
        """Make a writer that stores any number of calls, in batches.

        Args:
            batch_size: The number of calls in a full batch, up to 100,000.
            connection: Your database connection or session, to write in its transaction. Flush the
                sink before you commit.

        Returns:
            The sink, to use in `with` or `async with`.

        Raises:
            InvalidOption: `batch_size` is out of range.
        """
        size = validation.integer(1, 100_000)("batch_size", batch_size)
        return Sink(self._database, size, connection)

    def publish(
        self, topic: str, data: object, **options: Unpack[SendOptions]
    ) -> list[Handle[Any]]:
        """Store a job in every queue that subscribes to a topic, or in none of them.

        Args:
            topic: The topic's name, such as "order.paid". It cannot contain `*`.
            data: The data for each queue's handler.
            **options: The job's options, such as `delay`, `priority`, `unique`, `group`, `headers`
                and `connection`. `SendOptions` lists them all.

        Returns:
            A handle for each job. With no subscriber, the list is empty and the data is not stored.

        Raises:
            InvalidOption: The topic or an option is invalid, or a job would lack its queue's
                encryption.
            InvalidPayload: The data cannot be stored, or is too large.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        publication = Publication(self._database, topic, data, options)
        return publication.stored(
            self._database.run_on(publication.connection, *publication.operation)
        )

    async def apublish(
        self, topic: str, data: object, **options: Unpack[SendOptions]
    ) -> list[Handle[Any]]:
        """Store a job in every queue that subscribes to a topic, or in none of them.

        Args:
            topic: The topic's name, such as "order.paid". It cannot contain `*`.
            data: The data for each queue's handler.
            **options: The job's options, such as `delay`, `priority`, `unique`, `group`, `headers`
                and `connection`. `SendOptions` lists them all.

        Returns:
            A handle for each job. With no subscriber, the list is empty and the data is not stored.

        Raises:
            InvalidOption: The topic or an option is invalid, or a job would lack its queue's
                encryption.
            InvalidPayload: The data cannot be stored, or is too large.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        self._database.remote_tasks.in_use = True
        await self._database.remote_tasks.refresh()
        publication = await self._database.as_caller(
            Publication, self._database, topic, data, options
        )
        return publication.stored(
            await self._database.arun_on(publication.connection, *publication.operation)
        )

    def handle(self, id: int, *, queue: str | None = None) -> Handle[Any]:
        """Make a handle for any job from its id, without any I/O.

        Args:
            id: The job's id.
            queue: The job's queue. Required if the app has a pgmq queue.

        Returns:
            A handle that gives the result as JSON values. For a typed result, use the task's
                `handle`.

        Raises:
            InvalidOption: `id` or `queue` is invalid, or `queue` is required and missing.
        """
        queue = validation.optional(validation.name)("queue", queue)
        source = self._database.sources.for_ids(f"job {job_id('id', id)}", queue)
        return Handle(self._database, int(id), ANY, source, _queue=queue)

    def get(self, id: int, *, queue: str | None = None) -> Job[Any]:
        """Read a job, whether it is waiting, running or has ended.

        Args:
            id: The job's id.
            queue: The job's queue. Required if the app has a pgmq queue.

        Returns:
            A snapshot of the job.

        Raises:
            JobNotFound: The job's enqueue was not committed, or it has been deleted.
            InvalidOption: `id` or `queue` is invalid, or `queue` is required and missing.
        """
        return self.handle(id, queue=queue).get()

    async def aget(self, id: int, *, queue: str | None = None) -> Job[Any]:
        """Read a job, whether it is waiting, running or has ended.

        Args:
            id: The job's id.
            queue: The job's queue. Required if the app has a pgmq queue.

        Returns:
            A snapshot of the job.

        Raises:
            JobNotFound: The job's enqueue was not committed, or it has been deleted.
            InvalidOption: `id` or `queue` is invalid, or `queue` is required and missing.
        """
        return await self.handle(id, queue=queue).aget()

    def cancel(self, id: int, *, queue: str | None = None, connection: object = None) -> bool:
        """Cancel a waiting job, or ask a running job to stop.

        Args:
            id: The job's id.
            queue: The job's queue. Required if the app has a pgmq queue.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job had already ended or does not exist.

        Raises:
            InvalidOption: `id` or `queue` is invalid, or `queue` is required and missing.
        """
        return self.handle(id, queue=queue).cancel(connection=connection)

    async def acancel(
        self, id: int, *, queue: str | None = None, connection: object = None
    ) -> bool:
        """Cancel a waiting job, or ask a running job to stop.

        Args:
            id: The job's id.
            queue: The job's queue. Required if the app has a pgmq queue.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if the job had already ended or does not exist.

        Raises:
            InvalidOption: `id` or `queue` is invalid, or `queue` is required and missing.
        """
        return await self.handle(id, queue=queue).acancel(connection=connection)

    def where(self, **filter: Unpack[JobFilter]) -> Selection:
        """Select the jobs that match a filter, without any I/O.

        Args:
            **filter: Conditions that must all match, such as `queue`, `task`, `state` and `ids`.
                `JobFilter` lists them all. With no filter, every job matches.

        Returns:
            A selection, to find, count, cancel, retry, update, redrive or delete the jobs.

        Raises:
            InvalidOption: A filter is unknown, invalid or None, or needs `queue` as well.
        """
        return Selection(self._database, filter)

    def claim(self, token: str, *, lease: Duration = 60) -> Claim:
        """Rebuild a claim that `Queue.fetch` made, in this process or another.

        Args:
            token: The claim's `token`.
            lease: The default lease for `Claim.touch`, as seconds or a timedelta.

        Returns:
            The claim.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            InvalidOption: `token` or `lease` is invalid.
        """
        lease = validation.positive_duration("lease", lease)
        return manual_claims.rebuild(self._database, token, lease)

    async def aclaim(self, token: str, *, lease: Duration = 60) -> Claim:
        """Rebuild a claim that `Queue.fetch` made, in this process or another.

        Args:
            token: The claim's `token`.
            lease: The default lease for `Claim.touch`, as seconds or a timedelta.

        Returns:
            The claim.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            InvalidOption: `token` or `lease` is invalid.
        """
        return await self._database.off_loop(self.claim, token, lease=lease)

    def complete_many(self, claims: Iterable[Claim], *, connection: object = None) -> None:
        """Complete all of these fetched jobs, or none of them. Each job's result is None.

        Args:
            claims: Claims from `Queue.fetch`.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            ClaimLost: One of the jobs has ended, or has been given to someone else.
            InvalidOption: An item is not a claim.
        """
        self._database.run_on(connection, settle_all, completions(claims))

    async def acomplete_many(self, claims: Iterable[Claim], *, connection: object = None) -> None:
        """Complete all of these fetched jobs, or none of them. Each job's result is None.

        Args:
            claims: Claims from `Queue.fetch`.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            ClaimLost: One of the jobs has ended, or has been given to someone else.
            InvalidOption: An item is not a claim.
        """
        await self._database.arun_on(connection, settle_all, completions(claims))

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        """Make a worker for this app's tasks, handlers and schedules.

        Args:
            **options: The worker's options, such as `queues`, `concurrency` and `grace`.
                `WorkerOptions` lists them all.

        Returns:
            The worker. It does nothing until you call `run`, or enter it with `with` or `async
                with`.

        Raises:
            InvalidOption: An option is unknown or invalid.
        """
        return Worker(self._database, self._registry, options)

    def workers(self) -> list[WorkerStatus]:
        """List the live workers of all processes.

        Returns:
            The status of each worker whose last heartbeat is within its lease.
        """
        return self._database.run(workers.alive)

    async def aworkers(self) -> list[WorkerStatus]:
        """List the live workers of all processes.

        Returns:
            The status of each worker whose last heartbeat is within its lease.
        """
        return await self._database.off_loop(self.workers)

    def connect(self) -> None:
        """Do now what the first use would do: check or create the tables, and store the queues.

        Raises:
            DatabaseUnavailable: The database cannot be reached.
            SchemaError: The tables need a migration and `auto_migrate` is off, or they belong to an
                incompatible release.
            InvalidOption: Only one of a queue and its dead letter queue is a pgmq queue.
        """
        self._database.prepare(to_write=False)

    async def aconnect(self) -> None:
        """Do now what the first use would do: check or create the tables, and store the queues.

        Raises:
            DatabaseUnavailable: The database cannot be reached.
            SchemaError: The tables need a migration and `auto_migrate` is off, or they belong to an
                incompatible release.
            InvalidOption: Only one of a queue and its dead letter queue is a pgmq queue.
        """
        await self._database.off_loop(self.connect)

    def migrate(self, *, to: int | None = None) -> int:
        """Create or upgrade the tables.

        Args:
            to: The version of the schema to stop at. The default is the newest. Tables that are
                past that version stay as they are.

        Returns:
            The number of migrations that were applied, which is 0 if the tables were up to date.

        Raises:
            DatabaseError: The database cannot be reached, or a migration failed.
            InvalidOption: This release has no version `to`.
        """
        return self._database.migrate(to)

    async def amigrate(self, *, to: int | None = None) -> int:
        """Create or upgrade the tables.

        Args:
            to: The version of the schema to stop at. The default is the newest. Tables that are
                past that version stay as they are.

        Returns:
            The number of migrations that were applied, which is 0 if the tables were up to date.

        Raises:
            DatabaseError: The database cannot be reached, or a migration failed.
            InvalidOption: This release has no version `to`.
        """
        return await self._database.off_loop(self.migrate, to=to)

    def migration_sql(self, after: int = 0, *, to: int | None = None) -> list[str]:
        """Return the SQL that `migrate` would run, without any I/O.

        Args:
            after: The version that the tables have now. 0 means that there are no tables.
            to: The version to stop at. The default is the newest.

        Returns:
            The statements, in order.

        Raises:
            InvalidOption: `after` is not a whole number of 0 or more, or is above `to`. Or this
                release has no version `to`.
        """
        after = validation.integer(0, 10**6)("after", after)
        return migrate.statements(self._database.dialect, after, to)

    def destroy(self) -> None:
        """Drop Skiplock's tables, with every job in them, and close the app's connections."""
        self._database.destroy()

    async def adestroy(self) -> None:
        """Drop Skiplock's tables, with every job in them, and close the app's connections."""
        await self._database.off_loop(self.destroy)

    def close(self) -> None:
        """Close the app's connections. A later call opens new connections."""
        self._database.close()

    async def aclose(self) -> None:
        """Close the app's connections. A later call opens new connections."""
        await self._database.off_loop(self.close)
