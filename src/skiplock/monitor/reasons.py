"""Explains why a job is not running, or has not ended."""

import json
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model.durable.waits import CANCELLED
from skiplock.model.limiters import load_uses
from skiplock.model.limits import Limits
from skiplock.model.record import ENDED, Origin, Record
from skiplock.model.sentinels import (
    DIVERGED,
    FETCHED,
    FORWARDED,
    PARENTS,
    PARKED,
    MissingHandler,
    home_queue,
    is_lane,
)
from skiplock.monitor.durable.timeline import ShownWait, Timeline
from skiplock.monitor.limiters import longest_hold
from skiplock.monitor.shown import ShownUse
from skiplock.monitor.words import counted, instant, lacking, pause_end, per, span
from skiplock.store import polling, records
from skiplock.store.limits import candidates, groups
from skiplock.store.queues import StoredSettings
from skiplock.store.source import Source
from skiplock.store.workers import WorkerStatus
from skiplock.store.workflows.rows import read_steps

MOST_AHEAD = 10_000
MOST_NAMED_WAITS = 3


class Reason(NamedTuple):
    # "stuck" if nothing will change until somebody acts.
    kind: Literal["running", "overdue", "waiting", "stuck", "skipped"]
    text: str
    # The id of the job that this job waits behind.
    behind: int | None = None
    # The name of the limiter that holds the job.
    limiter: str | None = None


async def explain(
    db: StoreConnection,
    source: Source,
    job: Record,
    settings: StoredSettings,
    workers: Sequence[WorkerStatus],
    uses: Sequence[ShownUse],
    timeline: Timeline,
) -> Reason | None:
    if job.state in ENDED:
        if job.workflow and any(step.skipped for step in await read_steps(db, [job.id])):
            return Reason("skipped", "It was skipped, because of how the steps before it ended.")
        return None
    waits_for, worker = await source.viewed(polling.standing_of)(db, job.id)
    if job.state == "running":
        return _running(job, 0 if job.is_message else worker, workers)
    if waits_for == PARENTS:
        return Reason("waiting", "It waits for other steps of its workflow to end.")
    if timeline.waits or waits_for in (PARKED, DIVERGED):
        return _parked(timeline, workers, await records.now(db))
    if job.state == "scheduled":
        left = span(max(0, job.run_at - await records.now(db)))
        if job.failures:
            return Reason("waiting", f"Attempt {job.failures} failed. The next is due in {left}.")
        return Reason("waiting", f"It is due in {left}.")
    if job.state == "blocked" and not is_lane(waits_for or ""):
        need = MissingHandler(job.queue, job.task or "", "")
        if waits_for:
            need = MissingHandler.load(waits_for)
        text = f"No worker that has seen it has {lacking(need)}. Deploy one that does."
        return Reason("stuck", text)
    try:
        limits = settings.limits()
    except InvalidOption as error:
        return Reason("stuck", f"Workers cannot read the settings of its queue: {error}")
    if reason := _unserved(job, settings, workers):
        return reason
    found = [await _timed_pause(db, job, settings)]
    if not job.is_message:
        limited, held = await _limited(db, job, limits), await _held(db, job, uses)
        # A job that is not first in a strict order has yet to reach its limiters.
        found += [limited, held] if limited and limited.behind else [held, limited]
    # A wait that ends by itself must not hide one that does not.
    first = min(filter(None, found), key=lambda each: each.kind != "stuck", default=None)
    return first or await _queued(db, job, workers)


def _running(job: Record, worker: int, workers: Sequence[WorkerStatus]) -> Reason:
    asked = " It has been asked to stop." if job.cancelling else ""
    for each in workers:
        # The queue is compared too, since a message can have the same id as another job.
        runs = [run for run in each.jobs if (run.id, run.queue) == (job.id, home_queue(job.queue))]
        if each.id == worker or (job.is_message and runs):
            if any(run.overdue for run in runs):
                text = "It is overdue: past its timeout, and still running"
                return Reason("overdue", f"{text} on the worker {each.name}.{asked}")
            return Reason("running", f"The worker {each.name} has it.{asked}")
    if job.is_message or worker == FETCHED:
        return Reason("running", f"It has been {'read' if job.is_message else 'fetched'}.{asked}")
    if worker == FORWARDED:
        return Reason("running", f"It runs as a message of {home_queue(job.queue)}.{asked}")
    if workers:
        return Reason("waiting", "Its worker has died. Another will rescue it within seconds.")
    return Reason("stuck", "Its worker has died, and no other is running to rescue it.")


def _parked(timeline: Timeline, workers: Sequence[WorkerStatus], now: float) -> Reason:
    if (divergence := timeline.divergence) and divergence.title.endswith(CANCELLED):
        return Reason(
            "stuck",
            f"It has diverged: the function cancelled {divergence.title.removesuffix(CANCELLED)} "
            'in one run and not in another. Deploy the earlier code, or resolve it: "recorded" '
            'makes a call that was cancelled raise TimeoutError, and "new" follows the new code.',
        )
    if divergence:
        return Reason(
            "stuck",
            f"It has diverged: a replay called {divergence.title} with other arguments than were "
            'recorded. Deploy code that makes the recorded call, or resolve it: "recorded" uses '
            'the record for the new call, and "new" runs the new call as well.',
        )
    if not (waits := timeline.waits):
        return Reason("waiting", "It is parked.")  # It was parked between two reads.
    parts = [_waiting_for(wait, now) for wait in waits[:MOST_NAMED_WAITS]]
    if more := len(waits) - len(parts) + timeline.waits_left_out:
        parts.append(f"It has {counted(more, 'more wait')}.")
    if is_stuck := not workers and any(wait.is_sent for wait in waits):
        parts.append("No worker is running.")
    return Reason("stuck" if is_stuck else "waiting", " ".join(parts))


def _waiting_for(wait: ShownWait, now: float) -> str:
    until = f"until {instant(wait.due_at, now)}" if wait.due_at else "with no deadline"
    if wait.key:
        key = "a key that is not shown"
        if not wait.key.withheld:
            key = f"the key {json.dumps(wait.key.json, ensure_ascii=False)}"
        if wait.is_sent:
            return f"The {wait.title} with {key} has been sent, and a worker has yet to wake it."
        return f"It waits for the {wait.title} with {key}, {until}."
    if wait.workflow:
        return f"It waits for the jobs of its {wait.title} to end, in workflow {wait.workflow}."
    if wait.kind == "retry":
        return f"Its {wait.title} failed, and waits {until} for its next attempt."
    if wait.title != "sleep":
        return f"Its {wait.title} is snoozed {until}."
    return f"It sleeps {until}."


def _unserved(
    job: Record, settings: StoredSettings, workers: Sequence[WorkerStatus]
) -> Reason | None:
    queue = home_queue(job.queue)
    serving = [each for each in workers if queue in each.queues]
    if settings.paused and not settings.paused_until:
        return Reason("stuck", f"The queue {queue} is paused.")
    if not serving and Origin.load(job.origin).queues:
        return Reason("stuck", "It is a dead letter, and waits to be redriven or deleted.")
    if not workers:
        return Reason("stuck", "No worker is running.")
    if not serving:
        return Reason("stuck", f"No running worker serves the queue {queue}.")
    if all(each.paused or each.stopping for each in serving):
        return Reason("stuck", f"Every worker that serves {queue} is paused or stopping.")
    return None


async def _timed_pause(db: StoreConnection, job: Record, settings: StoredSettings) -> Reason | None:
    if not settings.paused:
        return None
    end = pause_end(settings.paused_until, await records.now(db))
    return Reason("waiting", f"The queue {home_queue(job.queue)} is paused {end}.")


async def _held(db: StoreConnection, job: Record, uses: Sequence[ShownUse]) -> Reason | None:
    if not (hold := await longest_hold(db, job, uses)):
        return None
    is_stuck = math.isinf(hold.until)
    return Reason("stuck" if is_stuck else "waiting", hold.text, hold.behind, hold.limiter)


async def _limited(db: StoreConnection, job: Record, limits: Limits) -> Reason | None:
    if not limits.any:
        return None
    name, running = candidates.group_name(job.group), await candidates.running(db, job.queue)
    now = await records.now(db)
    [group] = await groups.named(db, job.queue, [(name, "")], now)
    if limits.ordered and group.holder not in (0, job.id):
        holder = next(iter(await records.get_many(db, [group.holder], 1)), None)
        if holder and holder.state == "failed" and limits.failure_blocks and not holder.dead_letter:
            text = "Its group runs in order, and a job before it has failed. Retry or delete that."
            return Reason("stuck", text, holder.id)
        if holder and holder.state not in ENDED:
            return Reason("waiting", "Its group runs in order, and it is not first.", holder.id)
    if running[name] >= (slots := limits.slots(name)):
        return Reason("waiting", f"Its group is at its limit of {slots:,} running at a time.")
    if (rate := limits.group_rate.of(name)) and rate.room(group.admitted, now) <= 0:
        return Reason("waiting", f"Its group has used up its rate of {per(rate)}.")
    if limits.concurrency and running.total() >= limits.concurrency:
        return Reason("waiting", f"Its queue is at its limit of {limits.concurrency:,} at a time.")
    if limits.rate:
        return Reason("waiting", f"Its queue starts only {per(limits.rate)}.")
    return Reason("waiting", "It waits for its group's turn.") if job.state == "blocked" else None


async def _queued(db: StoreConnection, job: Record, workers: Sequence[WorkerStatus]) -> Reason:
    serving = [each for each in workers if job.queue in each.queues]
    parts = []
    if load_uses(job.limiters).pending:
        parts.append("A worker has yet to derive the keys and costs of its limiters.")
    if serving and all(each.running >= each.concurrency for each in serving):
        slots = sum(each.concurrency for each in serving)
        parts.append(f"Its workers are busy: {slots:,} of {slots:,} slots are taken.")
        if overdue := sum(each.overdue for each in serving):
            parts.append(f"They have {counted(overdue, 'overdue job')}, running past the timeout.")
    if ahead := 0 if job.is_message else await polling.ahead_of(db, job, MOST_AHEAD):
        count = f"{'At least ' * (ahead == MOST_AHEAD)}{ahead:,}"
        parts.append(f"{count} {'job is' if ahead == 1 else 'jobs are'} ahead of it.")
    return Reason("waiting", " ".join(parts) or "It waits for a worker to claim it.")
