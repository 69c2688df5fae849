"""Explains why a job is not running, or has not ended."""

import json
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.errors import InvalidOption
from skiplock.model.durable.waits import CANCELLED
from skiplock.model.limiters import load_uses
from skiplock.model.limits import Limits, Rate, Window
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
from skiplock.model.validation import did_you_mean
from skiplock.monitor.diagnosis.concern import Cause
from skiplock.monitor.diagnosis.deployment import Deployment
from skiplock.monitor.durable.timeline import ShownWait, Timeline
from skiplock.monitor.limiters import longest_hold
from skiplock.monitor.shown import ShownUse
from skiplock.monitor.words import counted, instant, lacking, pause_end, per, span
from skiplock.store import polling, queues, records
from skiplock.store.limits import candidates, groups
from skiplock.store.queues import StoredSettings
from skiplock.store.source import Source
from skiplock.store.workers import WorkerStatus, alive
from skiplock.store.workflows.rows import read_steps

MOST_AHEAD = 10_000
MOST_NAMED_WAITS = 3


# "stuck" if nothing will change until somebody acts.
Kind = Literal["running", "overdue", "waiting", "stuck", "skipped"]


class Reason(NamedTuple):
    kind: Kind
    text: str
    # The id of the job that this job waits behind.
    behind: int | None = None
    # The name of the limiter that holds the job.
    limiter: str | None = None
    # For a job that is due: what keeps it from starting. The text then suits its whole queue.
    cause: Cause | None = None


async def explain(
    db: StoreConnection,
    source: Source,
    job: Record,
    deployment: Deployment,
    uses: Sequence[ShownUse],
    timeline: Timeline,
) -> Reason | None:
    workers = deployment.workers
    if job.state in ENDED:
        if job.workflow and any(step.skipped for step in await read_steps(db, [job.id])):
            return Reason("skipped", "It was skipped, because of how the steps before it ended.")
        return None
    waits_for, worker = await source.viewed(polling.standing_of)(db, job.id)
    # The job was read a moment earlier. What it has lost since then is no sign of a fault.
    if not (job.is_message or {"running": worker, "blocked": waits_for}.get(job.state, True)):
        return Reason("waiting", "Its state has just changed.")
    if job.state == "running":
        if worker not in {each.id for each in workers}:  # It may be newer than `deployment`.
            workers = await alive(db)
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
    return await why_due_job_waits(db, job, waits_for, deployment, uses)


async def why_due_job_waits(
    db: StoreConnection,
    job: Record,
    waits_for: str | None,
    deployment: Deployment,
    uses: Sequence[ShownUse],
) -> Reason:
    settings = deployment.settings_of(job.queue)
    if job.state == "blocked" and not is_lane(waits_for or ""):
        need = MissingHandler(job.queue, job.task or "", "")
        return missing_code(MissingHandler.load(waits_for) if waits_for else need, deployment)
    try:
        limits = settings.limits()
    except InvalidOption as error:
        text = f"Workers cannot read the settings of the queue: {error}"
        return Reason("stuck", text, cause="unreadable_settings")
    if Origin.load(job.origin).queues and not deployment.serving(job.queue):
        text = "It is a dead letter, and waits to be redriven or deleted."
        return Reason("stuck", text, cause="dead_letters")
    if reason := unserved(job.queue, job.task, deployment):
        return reason
    found = [await _timed_pause(db, job, settings)]
    if not job.is_message:
        limited, held = await _limited(db, job, limits, deployment), await _held(db, job, uses)
        # A job that is not first in a strict order has yet to reach its limiters.
        found += [limited, held] if limited and limited.behind else [held, limited]
    # A wait that ends by itself must not hide one that does not.
    first = min(filter(None, found), key=lambda each: each.kind != "stuck", default=None)
    return first or await _queued(db, job, deployment)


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


def missing_code(need: MissingHandler, deployment: Deployment) -> Reason:
    is_plain = not (need.codec or need.refused_by)
    if is_plain and (unknown := _unknown_task(need.queue, need.task, deployment)):
        return unknown
    text = f"The workers that have looked lack {lacking(need)}. Deploy one that has it."
    return Reason("stuck", text, cause="missing_code")


def _unknown_task(queue: str, task: str | None, deployment: Deployment) -> Reason | None:
    known = deployment.tasks
    if not (task and known) or any(each.may_run(home_queue(queue), task) for each in known):
        return None
    hint = did_you_mean(task, {name for each in known for name in each.names})
    return Reason("stuck", f"No code declares the task {task}.{hint}", cause="unknown_task")


def unserved(queue: str, task: str | None, deployment: Deployment) -> Reason | None:
    """Why no worker claims from a queue at all."""
    queue, settings = home_queue(queue), deployment.settings_of(queue)
    serving = deployment.serving(queue)
    if settings.paused and not settings.paused_until:
        return Reason("stuck", f"The queue {queue} is paused.", cause="paused")
    if queue in deployment.fetched or any(not (each.paused or each.stopping) for each in serving):
        return None
    if serving:
        text = f"Every worker that serves {queue} is paused or stopping."
        return Reason("stuck", text, cause="workers_paused")
    if unknown := _unknown_task(queue, task, deployment):
        return unknown
    if not deployment.workers:
        return Reason("stuck", "No worker is running.", cause="no_worker")
    text = f"No running worker serves the queue {queue}."
    if queue not in (declared := deployment.declared_queues):
        text += f" No code declares that queue.{did_you_mean(queue, declared)}"
    return Reason("stuck", text, cause="no_worker")


async def _timed_pause(db: StoreConnection, job: Record, settings: StoredSettings) -> Reason | None:
    if not settings.paused:
        return None
    end = pause_end(settings.paused_until, await records.now(db))
    return Reason("waiting", f"The queue {home_queue(job.queue)} is paused {end}.", cause="paused")


async def _held(db: StoreConnection, job: Record, uses: Sequence[ShownUse]) -> Reason | None:
    if not (hold := await longest_hold(db, job, uses)):
        return None
    kind: Kind = "stuck" if math.isinf(hold.until) else "waiting"
    return Reason(kind, hold.text, hold.behind, hold.limiter, "limiter")


async def _limited(
    db: StoreConnection, job: Record, limits: Limits, deployment: Deployment
) -> Reason | None:
    if not limits.any:
        return None
    name, running = candidates.group_name(job.group), await candidates.running(db, job.queue)
    now = await records.now(db)
    [group] = await groups.named(db, job.queue, [(name, "")], now)
    if limits.ordered and group.holder not in (0, job.id):
        holder = next(iter(await records.get_many(db, [group.holder], 1)), None)
        if holder and holder.state == "failed" and limits.failure_blocks and not holder.dead_letter:
            text = f"The group runs in order, and job {holder.id} has failed. Retry or delete it."
            return Reason("stuck", text, holder.id, cause="order")
        if holder and holder.state not in ENDED:
            text = f"The group runs in order, and job {holder.id} has yet to end."
            return Reason("waiting", text, holder.id, cause="order")
    # A rate that is being used up has a little room at most moments.
    margin = 0 if _are_all_busy(deployment.serving(job.queue)) else 0.5

    def is_used_up(rate: Rate, starts: Window) -> bool:
        return rate.room(starts, now) < max(1, margin * rate.count)

    if running[name] >= (slots := limits.slots(name)):
        text = f"The group is at its limit of {slots:,} running at a time."
    elif (rate := limits.group_rate.of(name)) and is_used_up(rate, group.admitted):
        text = f"The group has used up its rate of {per(rate)}."
    elif limits.concurrency and running.total() >= limits.concurrency:
        text = f"The queue is at its limit of {limits.concurrency:,} running at a time."
    elif limits.rate and is_used_up(limits.rate, await queues.recent_starts(db, job.queue)):
        text = f"The queue starts only {per(limits.rate)}."
    else:
        return None
    return Reason("waiting", text, cause="limit")


def _are_all_busy(workers: Sequence[WorkerStatus]) -> bool:
    active = [each for each in workers if not (each.paused or each.stopping)]
    return bool(active) and all(each.running >= each.concurrency for each in active)


async def _queued(db: StoreConnection, job: Record, deployment: Deployment) -> Reason:
    serving, parts = deployment.serving(job.queue), []
    if load_uses(job.limiters).pending:
        parts.append("A worker has yet to derive the keys and costs of the job's limiters.")
    if is_full := _are_all_busy(serving):
        slots = sum(each.concurrency for each in serving if not (each.paused or each.stopping))
        parts.append(f"The queue's workers are busy: {slots:,} of {slots:,} slots are taken.")
        if overdue := sum(each.overdue for each in serving):
            parts.append(f"They have {counted(overdue, 'overdue job')}, running past the timeout.")
    if job.state == "blocked":
        parts.append("The group waits for its turn.")
    elif ahead := 0 if job.is_message else await polling.ahead_of(db, job, MOST_AHEAD):
        count = f"{'At least ' * (ahead == MOST_AHEAD)}{ahead:,}"
        parts.append(f"{count} {'job is' if ahead == 1 else 'jobs are'} ahead of it.")
    text = " ".join(parts) or "It is next, and waits for a worker to claim it."
    return Reason("waiting", text, cause="slots" if is_full else "turn")
