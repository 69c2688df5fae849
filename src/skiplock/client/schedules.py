"""Schedules, as users declare, store and read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any, Literal, TypedDict, Unpack

from skiplock.client.client import Client
from skiplock.client.enqueue import Scheduled
from skiplock.client.handle import Handle
from skiplock.client.workflow import Workflow
from skiplock.errors import InvalidOption, ScheduleNotFound
from skiplock.model import validation
from skiplock.model.call import Batch, Call
from skiplock.model.job import to_datetime
from skiplock.model.record import NewJob
from skiplock.model.schedules import Timing
from skiplock.model.schedules.plan import MOST_CAUGHT_UP, Plan
from skiplock.model.serialization import ANY
from skiplock.model.validation import Duration
from skiplock.model.workflows.builder import Composition, wanted_of
from skiplock.store import schedules
from skiplock.store.workflows.create import CreatedWorkflow

_CHECKS: dict[str, validation.Check] = {
    "tz": lambda option, value: value,
    "missed": validation.one_of("skip", "latest", "all"),
    "catch_up": validation.integer(1, MOST_CAUGHT_UP),
    "overlap": validation.one_of("allow", "skip"),
}


class ScheduleOptions(TypedDict, total=False):
    """The options of `Router.schedule` and `Schedules.set`.

    Attributes:
        tz: The time zone, as an IANA name or a `ZoneInfo`. The default is "UTC". An interval takes
            no time zone.
        missed: What to do with ticks that no worker reached within 5 s: fire "all", "skip" them, or
            fire the "latest" unless a newer tick is on time (the default).
        catch_up: With `missed="all"`, how many of the most recent ticks to fire: 100 by default,
            and up to 1,000.
        overlap: "skip" drops a tick while the previous tick's job is waiting or running. The
            default is "allow".
    """

    tz: str | tzinfo
    missed: Literal["skip", "latest", "all"]
    catch_up: int
    overlap: Literal["allow", "skip"]


def make_plan(
    name: str, when: str | Duration, call: Call[Any] | Batch[Any], options: ScheduleOptions
) -> Scheduled:
    owner = f"schedule {_name(name)!r}"
    get = validation.check_all(owner, options, _CHECKS).get
    try:
        timing = Timing(when, get("tz", "UTC"))
    except InvalidOption as error:
        raise InvalidOption(f"{owner}: {error}") from None
    is_workflow = isinstance(call, Batch) or (isinstance(call, Call) and call._links)
    what = Composition(wanted_of(call)) if is_workflow else call
    calls = what.calls if isinstance(what, Composition) else [what]
    if not (calls and isinstance(last := calls[-1], Call)):
        problem = f"it takes a call, such as digest.prepare(), got {call!r}."
    elif any(each._job.at is not None or each._job.deadline is not None for each in calls):  # type: ignore[union-attr]
        problem = "its call is used for every tick, so give delay and expires as durations."
    elif get("catch_up") and get("missed") != "all":
        problem = "catch_up applies only to missed='all', so give both."
    elif get("missed") == "all" and get("overlap") == "skip":
        problem = (
            "missed='all' fires several ticks at once, and overlap='skip' would drop them. "
            "To run them one by one, give the call a group in an ordered queue."
        )
    else:
        policies = get("missed", "latest"), get("catch_up", 100), get("overlap", "allow")
        job = NewJob(last.queue, last.task, "") if is_workflow else last._job
        return Plan(timing.when, timing.tz, job, *policies), what  # type: ignore[return-value]
    raise InvalidOption(f"{owner}: {problem}")


@dataclass(frozen=True, slots=True)
class Schedule:
    """A schedule as it was declared, or a snapshot of a stored schedule.

    For a workflow, `queue`, `task` and `last_job` are those of its last step. `paused`, the ticks
    and `last_job` are filled in only for a schedule that was read through `Skiplock.schedules`.

    Attributes:
        name: The schedule's name.
        when: The cron expression, the RRULE, or the interval in seconds.
        tz: The name of the time zone.
        queue: The queue that gets the jobs.
        task: The jobs' task, or None if they are for the queue's handler.
        missed: What happens to missed ticks. See `ScheduleOptions`.
        overlap: Whether a tick fires while the previous job has not ended. See `ScheduleOptions`.
        declared: True if it is declared in code, and False if `Schedules.set` stored it.
        paused: Whether the schedule is paused.
        next_tick: The next tick, or None if there are no more.
        last_tick: The last tick, or None.
        last_job: The id of the last job, or None.
    """

    name: str
    when: str | float
    tz: str
    queue: str
    task: str | None
    missed: Literal["skip", "latest", "all"]
    overlap: Literal["allow", "skip"]
    _timing: Callable[[], Timing] = field(repr=False, compare=False)
    declared: bool = True
    paused: bool = False
    next_tick: datetime | None = None
    last_tick: datetime | None = None
    last_job: int | None = None

    @classmethod
    def of(cls, name: str, plan: Plan, *state: Any) -> "Schedule":
        what = plan.job.queue, plan.job.task, plan.missed, plan.overlap
        return cls(name, plan.when, plan.tz, *what, lambda: plan.timing, *state)

    def preview(self, count: int = 5, *, after: datetime | None = None) -> list[datetime]:
        """Compute the next ticks, without any I/O.

        Args:
            count: The number of ticks, up to 10,000.
            after: The time to start from, with a time zone. Defaults to now.

        Returns:
            The ticks, in the schedule's time zone. There are fewer if the schedule ends.

        Raises:
            InvalidOption: `count` is out of range, or `after` has no time zone.
        """
        validation.integer(1, 10_000)("count", count)
        timing = self._timing()
        ticks: list[datetime] = []
        tick: float | None = validation.instant("after", after or datetime.now(UTC))
        while len(ticks) < count and (tick := timing.next_after(tick or 0)) is not None:
            ticks.append(datetime.fromtimestamp(tick, timing.zone))
        return ticks


def _stored(row: schedules.ScheduleRow) -> Schedule:
    plan = Plan.load(row.plan)
    ticks = to_datetime(row.next_tick, plan.tz), to_datetime(row.last_tick, plan.tz)
    flags = bool(row.declared_by), bool(row.paused)
    return Schedule.of(row.name, plan, *flags, *ticks, row.last_job)


class Schedules:
    """The stored schedules, as `Skiplock.schedules`. Changes reach every worker within a second.

    A schedule that is declared in code is stored when a worker starts.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def set(
        self,
        name: str,
        when: str | Duration,
        call: Call[Any] | Batch[Any],
        *,
        connection: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """Add a schedule, or change the schedule with this name. It lasts until it is deleted.

        Args:
            name: The schedule's unique name, of up to 128 characters without spaces.
            when: A cron expression, an RRULE, or an interval as seconds or a timedelta.
            call: What to enqueue at each tick, such as `digest.prepare()`. A `Batch`, or a call
                that depends on other calls, starts a workflow.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.
            **options: `tz`, `missed`, `catch_up` and `overlap`. See `ScheduleOptions`.

        Returns:
            The stored schedule.

        Raises:
            InvalidOption: An argument is invalid, or the schedule would never tick.
            UsageError: A running worker declares a schedule with this name.
        """
        saving = self._saving(name, make_plan(name, when, call, options))
        return _stored(self._client.run_on(connection, *saving))

    async def aset(
        self,
        name: str,
        when: str | Duration,
        call: Call[Any] | Batch[Any],
        *,
        connection: object = None,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """Add a schedule, or change the schedule with this name. It lasts until it is deleted.

        Args:
            name: The schedule's unique name, of up to 128 characters without spaces.
            when: A cron expression, an RRULE, or an interval as seconds or a timedelta.
            call: What to enqueue at each tick, such as `digest.prepare()`. A `Batch`, or a call
                that depends on other calls, starts a workflow.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.
            **options: `tz`, `missed`, `catch_up` and `overlap`. See `ScheduleOptions`.

        Returns:
            The stored schedule.

        Raises:
            InvalidOption: An argument is invalid, or the schedule would never tick.
            UsageError: A running worker declares a schedule with this name.
        """
        await self._client.remote_tasks.refresh()
        saving = self._saving(name, make_plan(name, when, call, options))
        return _stored(await self._client.arun_on(connection, *saving))

    def _saving(self, name: str, scheduled: Scheduled) -> tuple[Any, ...]:
        plan = self._client.pipeline.plan(*scheduled)
        return schedules.save, self._client.sources, _name(name), plan

    def get(self, name: str) -> Schedule:
        """Read a schedule.

        Args:
            name: The schedule's name.

        Returns:
            A snapshot of the schedule.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
        """
        if not (rows := self._client.run(schedules.read, [_name(name)])):
            raise _not_found(name)
        return _stored(rows[0])

    async def aget(self, name: str) -> Schedule:
        """Read a schedule.

        Args:
            name: The schedule's name.

        Returns:
            A snapshot of the schedule.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
        """
        return await self._client.off_loop(self.get, name)

    def all(self, *, queue: str | None = None) -> list[Schedule]:
        """List the stored schedules.

        Args:
            queue: A queue's name, to list only that queue's schedules.

        Returns:
            A snapshot of each schedule.
        """
        queue = validation.optional(validation.name)("queue", queue)
        return [_stored(row) for row in self._client.run(schedules.read_all, queue)]

    async def aall(self, *, queue: str | None = None) -> list[Schedule]:
        """List the stored schedules.

        Args:
            queue: A queue's name, to list only that queue's schedules.

        Returns:
            A snapshot of each schedule.
        """
        return await self._client.off_loop(self.all, queue=queue)

    def pause(self, name: str) -> None:
        """Fire no ticks until `resume`. The pause survives restarts and deploys.

        Args:
            name: The schedule's name.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
        """
        if not self._client.run(schedules.set_paused, _name(name), True):
            raise _not_found(name)

    async def apause(self, name: str) -> None:
        """Fire no ticks until `resume`. The pause survives restarts and deploys.

        Args:
            name: The schedule's name.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
        """
        await self._client.off_loop(self.pause, name)

    def resume(self, name: str) -> None:
        """Undo `pause`. Ticks that passed during the pause do not count as missed.

        Args:
            name: The schedule's name.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
        """
        if not self._client.run(schedules.set_paused, _name(name), False):
            raise _not_found(name)

    async def aresume(self, name: str) -> None:
        """Undo `pause`. Ticks that passed during the pause do not count as missed.

        Args:
            name: The schedule's name.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
        """
        await self._client.off_loop(self.resume, name)

    def run_now(self, name: str) -> Handle[Any] | Workflow[Any]:
        """Enqueue the schedule's call once, in addition to its ticks, even if it is paused.

        Args:
            name: The schedule's name.

        Returns:
            The job's handle, or the workflow if the schedule starts a workflow.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
            UsageError: The schedule has `overlap="skip"`, and its last run has not ended.
        """
        stored = self._client.change(None, schedules.run_now, self._client.sources, _name(name))
        return self._handle_for(name, stored)

    async def arun_now(self, name: str) -> Handle[Any] | Workflow[Any]:
        """Enqueue the schedule's call once, in addition to its ticks, even if it is paused.

        Args:
            name: The schedule's name.

        Returns:
            The job's handle, or the workflow if the schedule starts a workflow.

        Raises:
            ScheduleNotFound: No stored schedule has this name.
            UsageError: The schedule has `overlap="skip"`, and its last run has not ended.
        """
        client = self._client
        stored = await client.achange(None, schedules.run_now, client.sources, _name(name))
        return self._handle_for(name, stored)

    def _handle_for(
        self, name: str, stored: tuple[NewJob, int] | CreatedWorkflow | None
    ) -> Handle[Any] | Workflow[Any]:
        client = self._client
        if not stored:
            raise _not_found(name)
        if isinstance(stored, CreatedWorkflow):
            return Workflow(client, stored.id, stored.tag)
        job, job_id = stored
        return Handle.of(client, job_id, ANY, job, None)

    def delete(self, name: str, *, connection: object = None) -> bool:
        """Delete a schedule. The jobs that it has enqueued are kept.

        Args:
            name: The schedule's name.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if there was no such schedule.

        Raises:
            UsageError: A running worker declares the schedule.
        """
        return self._client.run_on(connection, schedules.remove, _name(name))

    async def adelete(self, name: str, *, connection: object = None) -> bool:
        """Delete a schedule. The jobs that it has enqueued are kept.

        Args:
            name: The schedule's name.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Returns:
            False if there was no such schedule.

        Raises:
            UsageError: A running worker declares the schedule.
        """
        return await self._client.arun_on(connection, schedules.remove, _name(name))


def _name(name: str) -> str:
    return validation.name("schedule: name", name)


def _not_found(name: str) -> ScheduleNotFound:
    return ScheduleNotFound(
        f"There is no schedule {name!r}. One declared in code is stored when a worker starts."
    )
