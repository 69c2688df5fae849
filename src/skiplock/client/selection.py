"""Finding, counting and acting on the jobs that match a filter."""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, Literal, TypedDict, Unpack

from skiplock.client.client import Client
from skiplock.client.handle import job_id
from skiplock.errors import InvalidOption, UsageError
from skiplock.model import validation
from skiplock.model.job import Job
from skiplock.model.options import EditOptions, check_edit
from skiplock.model.record import STATES, WAITING, State
from skiplock.model.serialization import as_json
from skiplock.model.unique import Key, digest
from skiplock.store import bulk
from skiplock.store.actions import cancelling, deleting, editing, redriving, retrying
from skiplock.store.bulk import Action, Position
from skiplock.store.queries import details, filters
from skiplock.store.queries.filters import JobQuery, values_of
from skiplock.store.source import STORE, Source

MOST_IDS = 100_000
_PAGE = 100


class FilterInQueue(TypedDict, total=False):
    """The filters of `Queue.where`. `JobFilter` describes each key."""

    ids: Iterable[int]
    task: str
    state: State | Literal["waiting"] | Iterable[State | Literal["waiting"]]
    group: Key
    unique: Key
    data: Mapping[str, Any]
    created_after: datetime
    created_before: datetime
    finished_after: datetime
    finished_before: datetime
    failed_in: str
    schedule: str
    workflow: int
    error: str


class JobFilter(FilterInQueue, total=False):
    """The filters of `Skiplock.where`. A job must match all that are given.

    None is refused, so that an unset variable cannot widen a filter. Only `ids` and `unique` find
    their jobs directly. With other filters, give `state` where you can, so that only one of the two
    tables is scanned.

    Attributes:
        queue: The queue's name.
        ids: Up to 100,000 job ids. An empty list matches nothing.
        task: The task's name. With `failed_in`, the task that failed.
        state: One state or several. "waiting" means "scheduled", "blocked" and "ready".
        group: The job's group.
        unique: A unique key. It matches the last job that took the key. Give `queue` too, and
            `task` if the job has one.
        data: A mapping that the job's arguments or data must contain, such as `{"order": {"id":
            7}}`.
        created_after: Jobs created at or after this time, which needs a time zone.
        created_before: Jobs created before this time, which needs a time zone.
        finished_after: Jobs that ended at or after this time, which needs a time zone.
        finished_before: Jobs that ended before this time, which needs a time zone.
        failed_in: A queue's name. It matches the dead letters from that queue.
        schedule: The name of the schedule that made the job.
        workflow: The id of the workflow that the job is a step of.
        error: The `fingerprint` of the job's last error.
    """

    queue: str


def _ids(option: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise validation.refuse(option, "a list of job ids", value)
    ids = tuple(job_id(f"each of {option}", each) for each in islice(value, MOST_IDS + 1))
    if len(ids) > MOST_IDS:
        raise InvalidOption(f"{option} takes up to {MOST_IDS:,} ids at a time.")
    return tuple(sorted(set(ids)))


def _states(option: str, value: object) -> frozenset[State]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    names = list(value) if several else [value]  # type: ignore[call-overload]
    states = {validation.one_of(*sorted(STATES), "waiting")(option, name) for name in names}
    return STATES & states | (WAITING if "waiting" in states else frozenset())


def _data(option: str, value: object) -> object:
    if isinstance(value, Mapping):
        with suppress(TypeError):
            _refuse_empty(option, data := as_json(dict(value)))
            return data
    raise validation.refuse(option, "a mapping of names to values that can be stored", value)


def _refuse_empty(path: str, value: object) -> None:
    if not isinstance(value, dict | list):
        return
    if not value:
        kind = "mapping" if isinstance(value, dict) else "list"
        raise InvalidOption(
            f"{path} is empty, so it would match every {kind}. "
            "Put a value to look for in it, or leave it out."
        )
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        _refuse_empty(f"{path}[{key!r}]", item)


def _fingerprint(option: str, value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch("[0-9a-f]{16}", value)):
        raise validation.refuse(
            option, "the fingerprint of an error, which is 16 hex digits", value
        )
    return value


# None is refused everywhere: an unset variable must not widen a delete to every job.
FILTER_CHECKS: dict[str, validation.Check] = {
    "ids": _ids,
    "queue": validation.name,
    "task": validation.name,
    "state": _states,
    "group": validation.key,
    "unique": validation.key,
    "data": _data,
    **dict.fromkeys(filters.TIMES, validation.instant),
    "failed_in": validation.name,
    "schedule": validation.name,
    "workflow": job_id,
    "error": _fingerprint,
}


class Selection:
    """The jobs that match a filter. Each method reads the database again.

    `for` and `async for` go through the jobs, a page at a time. A method that changes jobs commits
    a thousand at a time, unless it joins a transaction, and ignores jobs that are enqueued after it
    began.
    """

    def __init__(self, client: Client, given: Mapping[str, Any]) -> None:
        self._client = client
        self._given = given
        checked = validation.check_all("where", given, FILTER_CHECKS)
        if "state" in checked:
            checked["states"] = checked.pop("state")
        if checked.keys() & {"finished_after", "finished_before"}:
            checked["states"] = checked.get("states", STATES) - WAITING - {"running"}
        if "unique" in checked:
            if "queue" not in checked:
                raise InvalidOption(
                    "where: a unique key belongs to a queue and a task. Give queue=, and task= if "
                    "the job has a task."
                )
            checked["digest"] = digest(checked["queue"], checked.get("task"), checked.pop("unique"))
        self._filter = JobQuery(client.codebook, **checked)
        self._queue: str | None = checked.get("queue")
        if "ids" in checked and "workflow" not in checked:
            client.sources.for_ids("where", self._queue)
        if "digest" in checked:
            client.sources.check("where", checked["queue"], {"unique": True})

    def _sources(self) -> list[Source]:
        if self._filter.workflow:
            return [STORE]
        sources = self._client.sources
        return [sources.of(self._queue)] if self._queue else sources.all()

    def __repr__(self) -> str:
        return f"<Selection by {', '.join(self._given) or 'nothing'}>"

    def __bool__(self) -> bool:
        raise UsageError("A selection has not been read yet. Call count() or find(1).")

    def find(
        self, limit: int = _PAGE, *, after: int | None = None, newest_first: bool = False
    ) -> list[Job[Any]]:
        """Read a page of the jobs, in order of id.

        Jobs from several sources, such as pgmq queues, are merged in order of creation.

        Args:
            limit: The most jobs to return, up to 1,000.
            after: The id of the previous page's last job, to get the next page.
            newest_first: Whether to reverse the order.

        Returns:
            A snapshot of each job.

        Raises:
            InvalidOption: An argument is invalid, or `after` is given without a `queue` filter in
                an app that has a pgmq queue.
        """
        page = (
            validation.optional(job_id)("after", after),
            validation.integer(1, filters.PAGE)("limit", limit),
            validation.flag("newest_first", newest_first),
        )
        if after is not None and not self._filter.workflow:
            self._client.sources.for_ids("find", self._queue)
        found = [job for source in self._sources() for job in self._page(source, *page)]
        if len(self._sources()) > 1:
            found.sort(key=attrgetter("created_at"), reverse=newest_first)
        return found[:limit]

    def _page(
        self, source: Source, after: int | None, count: int = _PAGE, descending: bool = False
    ) -> list[Job[Any]]:
        run = self._client.run
        found = run(source.viewed(filters.find), self._filter, after, count, descending)
        run(details.attach, source, found)
        return [Job(record, self._client.codebook) for record in found]

    async def afind(
        self, limit: int = _PAGE, *, after: int | None = None, newest_first: bool = False
    ) -> list[Job[Any]]:
        """Read a page of the jobs, in order of id.

        Jobs from several sources, such as pgmq queues, are merged in order of creation.

        Args:
            limit: The most jobs to return, up to 1,000.
            after: The id of the previous page's last job, to get the next page.
            newest_first: Whether to reverse the order.

        Returns:
            A snapshot of each job.

        Raises:
            InvalidOption: An argument is invalid, or `after` is given without a `queue` filter in
                an app that has a pgmq queue.
        """
        return await self._client.off_loop(self.find, limit, after=after, newest_first=newest_first)

    def __iter__(self) -> Iterator[Job[Any]]:
        for source in self._sources():
            page = self._page(source, None)
            while page:
                yield from page
                page = self._page(source, page[-1].id) if len(page) == _PAGE else []

    async def __aiter__(self) -> AsyncIterator[Job[Any]]:
        off_loop = self._client.off_loop
        for source in self._sources():
            page = await off_loop(self._page, source, None)
            while page:
                for job in page:
                    yield job
                page = await off_loop(self._page, source, page[-1].id) if len(page) == _PAGE else []

    def count(self) -> int:
        """Count the jobs.

        Returns:
            The number of jobs that match.
        """
        run = self._client.run
        return sum(run(source.viewed(filters.count), self._filter) for source in self._sources())

    async def acount(self) -> int:
        """Count the jobs.

        Returns:
            The number of jobs that match.
        """
        return await self._client.off_loop(self.count)

    def cancel(self, *, connection: object = None) -> int:
        """Cancel the waiting jobs, and ask the running jobs to stop.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of jobs that were changed.
        """
        return self._act(self._cancelling, connection)

    async def acancel(self, *, connection: object = None) -> int:
        """Cancel the waiting jobs, and ask the running jobs to stop.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of jobs that were changed.
        """
        return await self._aact(self._cancelling, connection)

    def retry(self, *, force: bool = False, connection: object = None) -> int:
        """Make the failed jobs ready again, with the same ids and a full set of attempts.

        Cancelled jobs are retried only if the filter names them, by `state` or by `ids`. A job that
        has a dead letter is not retried: use `redrive` on the dead letter. Nor is a durable job
        whose `on_failure` calls have run.

        Args:
            force: Whether to include a workflow's step even if a step with `when="failed"` has run
                after it.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of jobs that were retried.

        Raises:
            UsageError: The only such jobs are left because their earlier work has been undone.
        """
        return self._act(self._retrying(force), connection)

    async def aretry(self, *, force: bool = False, connection: object = None) -> int:
        """Make the failed jobs ready again, with the same ids and a full set of attempts.

        Cancelled jobs are retried only if the filter names them, by `state` or by `ids`. A job that
        has a dead letter is not retried: use `redrive` on the dead letter. Nor is a durable job
        whose `on_failure` calls have run.

        Args:
            force: Whether to include a workflow's step even if a step with `when="failed"` has run
                after it.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of jobs that were retried.

        Raises:
            UsageError: The only such jobs are left because their earlier work has been undone.
        """
        return await self._aact(self._retrying(force), connection)

    def delete(self, *, connection: object = None) -> int:
        """Delete the jobs that are waiting or have ended.

        Running jobs are kept, and so are the completed steps of a workflow that has not completed.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of jobs that were deleted.
        """
        return self._act(deleting, connection)

    async def adelete(self, *, connection: object = None) -> int:
        """Delete the jobs that are waiting or have ended.

        Running jobs are kept, and so are the completed steps of a workflow that has not completed.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of jobs that were deleted.
        """
        return await self._aact(deleting, connection)

    def update(self, *, connection: object = None, **options: Unpack[EditOptions]) -> int:
        """Change some options of the waiting jobs.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.
            **options: The options to change: `priority`, `delay`, `at`, `expires`, `headers`, or a
                queue default such as `retry` or `timeout`. `EditOptions` lists them all.

        Returns:
            The number of jobs that were changed.

        Raises:
            InvalidOption: No option is given, or an option is invalid or not supported by the
                queue.
        """
        return self._act(self._editing(options), connection)

    async def aupdate(self, *, connection: object = None, **options: Unpack[EditOptions]) -> int:
        """Change some options of the waiting jobs.

        Args:
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.
            **options: The options to change: `priority`, `delay`, `at`, `expires`, `headers`, or a
                queue default such as `retry` or `timeout`. `EditOptions` lists them all.

        Returns:
            The number of jobs that were changed.

        Raises:
            InvalidOption: No option is given, or an option is invalid or not supported by the
                queue.
        """
        return await self._aact(self._editing(options), connection)

    def redrive(
        self, *, to: str | None = None, force: bool = False, connection: object = None
    ) -> int:
        """Move the waiting dead letters back to the queues that they failed in.

        Each becomes the original job again, with its id, task and options, and a full set of
        attempts.

        Args:
            to: Another queue to move them to.
            force: Whether to include a workflow's step even if a step with `when="failed"` has run
                after it.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of dead letters that were moved.

        Raises:
            InvalidOption: `to` is invalid, or the move is between a pgmq queue and a queue that
                this app does not declare as one.
            UsageError: The only such jobs are left because their earlier work has been undone.
        """
        return self._act(self._redriving(to, force), connection)

    async def aredrive(
        self, *, to: str | None = None, force: bool = False, connection: object = None
    ) -> int:
        """Move the waiting dead letters back to the queues that they failed in.

        Each becomes the original job again, with its id, task and options, and a full set of
        attempts.

        Args:
            to: Another queue to move them to.
            force: Whether to include a workflow's step even if a step with `when="failed"` has run
                after it.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            The number of dead letters that were moved.

        Raises:
            InvalidOption: `to` is invalid, or the move is between a pgmq queue and a queue that
                this app does not declare as one.
            UsageError: The only such jobs are left because their earlier work has been undone.
        """
        return await self._aact(self._redriving(to, force), connection)

    def _cancelling(self, source: Source) -> Action:
        return cancelling(source, self._client.task_policies)

    def _retrying(self, force: bool = False) -> Callable[[Source], Action]:
        # Somebody stopped a cancelled job on purpose, so a broad filter must not restart it.
        cancelled = "state" in self._given or self._filter.ids is not None
        return partial(retrying, cancelled=cancelled, force=force)

    def _editing(self, options: EditOptions) -> Callable[[Source], Action]:
        changes = check_edit(options)
        for queue in self._queues_to_check():
            self._client.sources.check("update", queue, changes)
        return partial(editing, changes=changes)

    def _redriving(self, to: str | None, force: bool = False) -> Callable[[Source], Action]:
        to = validation.optional(validation.name)("to", to)
        for queue in self._queues_to_check():
            self._client.sources.check_move("redrive", queue, to)
        return partial(redriving, to=to, force=force)

    def _queues_to_check(self) -> list[str]:
        named = values_of(self._filter.queue)
        return list(named) or ["any other queue", *self._client.sources.declared]

    def _steps(self, action: Callable[[Source], Action]) -> list[tuple[Any, ...]]:
        return [
            (source.viewed(bulk.apply), self._filter, action(source), Position())
            for source in self._sources()
        ]

    def _act(self, action: Callable[[Source], Action], connection: object) -> int:
        return sum(self._client.change(connection, *step) for step in self._steps(action))

    async def _aact(self, action: Callable[[Source], Action], connection: object) -> int:
        return sum([await self._client.achange(connection, *step) for step in self._steps(action)])
