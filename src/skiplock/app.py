"""`Skiplock`: the app, through which an application declares, enqueues and manages jobs."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack, overload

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
from skiplock.db.url import parse_url
from skiplock.errors import InvalidOption, InvalidURL
from skiplock.events import Event
from skiplock.model import validation
from skiplock.model.call import Batch, Call, data_call, listed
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
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.workers import WorkerStatus
from skiplock.tasks.router import Router
from skiplock.worker import Worker, WorkerOptions

R = TypeVar("R")
E = TypeVar("E", bound=Event)
F = TypeVar("F", bound=Callable[..., Any])


class Skiplock(Router):
    """A job queue in the database at `url`, or at SKIPLOCK_URL. Nothing connects until first use.

    Tables are `schema.<prefix>job` on PostgreSQL, and `schema_<prefix>job` elsewhere.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        password: str | Callable[[], str] | None = None,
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
        # Maps a provider to the replacement that `Inject` calls instead.
        self.overrides = self._registry.overrides
        self._registry.sources = client.sources.declared

    def __repr__(self) -> str:
        return f"<Skiplock {self.url}>"

    @property
    def url(self) -> str:
        """The database's URL, without its password."""
        return self._database.connector.target.address.display

    @property
    def log_errors(self) -> bool:
        """Whether a worker logs what it also reports as `events.Error`."""
        return self._database.event_bus.log_errors

    @log_errors.setter
    def log_errors(self, value: bool) -> None:
        self._database.event_bus.log_errors = validation.flag("log_errors", value)

    @overload
    def on(self, event: type[E]) -> Callable[[Callable[[E], R]], Callable[[E], R]]: ...
    @overload
    def on(self, event: type[E], handler: Callable[[E], R]) -> Callable[[E], R]: ...
    def on(self, event: type[E], handler: Callable[[E], R] | None = None) -> Any:
        """Have a function or an async one called with each such event of this process."""
        if handler is None:
            return partial(self.on, check_kind(event))
        self._database.event_bus.add(event, handler)
        return handler

    def off(self, event: type[E], handler: Callable[[E], object]) -> None:
        self._database.event_bus.remove(event, handler)

    def middleware(self, function: F) -> F:
        """Run each job inside this generator, or inside the context manager that it returns."""
        self._registry.middleware.append(check_middleware("middleware", function))
        return function

    def on_enqueue(self, hook: Hook) -> Hook:
        """Have each job get the headers that this function returns for its call."""
        if not callable(hook) or inspect.iscoroutinefunction(hook):
            raise validation.refuse("on_enqueue", "a plain function of a call", hook)
        self._database.pipeline.hooks.append(hook)
        return hook

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> Queue:
        """Declare a queue's defaults and limits, or with no options just refer to it.

        Running workers own a declaration. Any other process stores its own at first use, unless a
        running worker declares that queue.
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
        """The statistics of each queue that has settings, live jobs or failed ones."""
        return all_stats(self._database)

    async def astats(self) -> list[QueueStats]:
        return await self._database.off_loop(self.stats)

    def prepare(
        self, queue: str, data: object, *, task: str | None = None, **options: Unpack[SendOptions]
    ) -> Call[Any]:
        """Make the call that `send` would store, for `enqueue_many`."""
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
        """Store a job by name: data for a queue's handler, or the arguments of `task`.

        The job gets its task's priority, deadline and secret marks, also where only another service
        has that task. Raises `InvalidOption` if it would lack the task's key, group or encryption.
        """
        connection = options.pop("connection", None)
        client = self._database
        job = client.pipeline.job(self.prepare(queue, data, task=task, **options))
        return Handle.of(client, client.enqueue(job, connection), ANY, job, connection)

    async def asend(
        self, queue: str, data: object, *, task: str | None = None, **options: Unpack[SendOptions]
    ) -> Handle[Any]:
        connection = options.pop("connection", None)
        client, call = self._database, self.prepare(queue, data, task=task, **options)
        await client.remote_tasks.refresh()
        job = client.pipeline.job(call)
        return Handle.of(client, await client.aenqueue(job, connection), ANY, job, connection)

    def enqueue_many(
        self, calls: Iterable[Call[R]], *, connection: object = None
    ) -> list[Handle[R]]:
        """Store all of the calls or none, and return their handles in order."""
        client = self._database
        jobs = client.pipeline.jobs(calls := listed(calls))
        return handles(client, calls, jobs, client.write(jobs, connection), connection)

    async def aenqueue_many(
        self, calls: Iterable[Call[R]], *, connection: object = None
    ) -> list[Handle[R]]:
        client, calls = self._database, listed(calls)
        await client.remote_tasks.refresh()
        jobs = client.pipeline.jobs(calls)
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
        """Store these calls with all that they depend on, or nothing."""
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
        await self._database.remote_tasks.refresh()
        enqueue = WorkflowEnqueue(self._database, calls, options)
        return enqueue.started(await self._database.arun_on(enqueue.connection, *enqueue.operation))

    def workflow(self, id: int) -> Workflow[Any]:
        """A handle for any workflow, from its id."""
        return Workflow(self._database, job_id("id", id))

    def workflows(self, **filter: Unpack[WorkflowFilter]) -> list[Workflow[Any]]:
        """A page of workflows, newest first. For the next, give the last one's id as `after`."""
        return find_workflows(self._database, filter)

    async def aworkflows(self, **filter: Unpack[WorkflowFilter]) -> list[Workflow[Any]]:
        return await self._database.off_loop(find_workflows, self._database, filter)

    def sink(self, *, batch_size: int = 5_000, connection: object = None) -> Sink:
        """A writer for any number of calls, in batches. Use it in a `with` or `async with`."""
        size = validation.integer(1, 100_000)("batch_size", batch_size)
        return Sink(self._database, size, connection)

    def publish(
        self, topic: str, data: object, **options: Unpack[SendOptions]
    ) -> list[Handle[Any]]:
        """Send `data` to all of the queues that subscribe to `topic`, or to none."""
        publication = Publication(self._database, topic, data, options)
        return publication.stored(
            self._database.run_on(publication.connection, *publication.operation)
        )

    async def apublish(
        self, topic: str, data: object, **options: Unpack[SendOptions]
    ) -> list[Handle[Any]]:
        self._database.remote_tasks.in_use = True
        await self._database.remote_tasks.refresh()
        publication = Publication(self._database, topic, data, options)
        return publication.stored(
            await self._database.arun_on(publication.connection, *publication.operation)
        )

    def handle(self, id: int, *, queue: str | None = None) -> Handle[Any]:
        """A handle for any job, from its id. An app with a pgmq queue must name the job's queue."""
        queue = validation.optional(validation.name)("queue", queue)
        source = self._database.sources.for_ids(f"job {job_id('id', id)}", queue)
        return Handle(self._database, int(id), ANY, source, _queue=queue)

    def get(self, id: int, *, queue: str | None = None) -> Job[Any]:
        """The job with this id, waiting, running or ended. Raises `JobNotFound`."""
        return self.handle(id, queue=queue).get()

    async def aget(self, id: int, *, queue: str | None = None) -> Job[Any]:
        return await self.handle(id, queue=queue).aget()

    def cancel(self, id: int, *, queue: str | None = None, connection: object = None) -> bool:
        """Cancel a job if it waits, or ask it to stop if it runs. False if it had ended."""
        return self.handle(id, queue=queue).cancel(connection=connection)

    async def acancel(
        self, id: int, *, queue: str | None = None, connection: object = None
    ) -> bool:
        return await self.handle(id, queue=queue).acancel(connection=connection)

    def where(self, **filter: Unpack[JobFilter]) -> Selection:
        """The jobs that match the filter, to find, count, cancel, retry, update or delete."""
        return Selection(self._database, filter)

    def claim(self, token: str, *, lease: Duration = 60) -> Claim:
        """The claim with this token, which `Queue.fetch` made in any process."""
        lease = validation.positive_duration("lease", lease)
        return manual_claims.rebuild(self._database, token, lease)

    async def aclaim(self, token: str, *, lease: Duration = 60) -> Claim:
        return await self._database.off_loop(self.claim, token, lease=lease)

    def complete_many(self, claims: Iterable[Claim], *, connection: object = None) -> None:
        """Complete all of these fetched jobs or, raising `ClaimLost`, none."""
        self._database.run_on(connection, settle_all, completions(claims))

    async def acomplete_many(self, claims: Iterable[Claim], *, connection: object = None) -> None:
        await self._database.arun_on(connection, settle_all, completions(claims))

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        """A worker for this app's tasks and handlers. It does nothing until it is run."""
        return Worker(self._database, self._registry, options)

    def workers(self) -> list[WorkerStatus]:
        """The workers, in any process, whose last heartbeat is within their lease."""
        return self._database.run(workers.alive)

    async def aworkers(self) -> list[WorkerStatus]:
        return await self._database.off_loop(self.workers)

    def connect(self) -> None:
        """Do now what the first use would: check or make the tables, and store the queues."""
        self._database.prepare()

    async def aconnect(self) -> None:
        await self._database.off_loop(self.connect)

    def migrate(self) -> int:
        """Create or upgrade the tables, and return how many migrations that took."""
        return self._database.migrate()

    async def amigrate(self) -> int:
        return await self._database.off_loop(self.migrate)

    def migration_sql(self, after: int = 0) -> list[str]:
        """The statements that `migrate` would run on version `after`. This does no I/O."""
        after = validation.integer(0, 10**6)("after", after)
        return migrate.statements(self._database.dialect, after)

    def destroy(self) -> None:
        """Drop Skiplock's tables, with every job in them."""
        self._database.destroy()

    async def adestroy(self) -> None:
        await self._database.off_loop(self.destroy)

    def close(self) -> None:
        """Close the app's connections. A later call opens new ones."""
        self._database.close()

    async def aclose(self) -> None:
        await self._database.off_loop(self.close)
