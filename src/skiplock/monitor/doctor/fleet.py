"""Checks that the running workers will reach every job."""

from skiplock.model.sentinels import FETCHED, FORWARDED, home_queue
from skiplock.monitor.doctor.exam import Exam, Verdict, Verdicts
from skiplock.monitor.durable import parked
from skiplock.monitor.words import counted, lacking, listed, pause_end, span
from skiplock.store import manifests, polling, records
from skiplock.store import queues as stored_queues
from skiplock.store import schedules as stored
from skiplock.store.metrics.statistics import QueueStats
from skiplock.store.queries import diagnosis

# Seconds for which a deploy may leave work waiting.
GRACE = 60


def _backlog(queue: QueueStats) -> int:
    return max(0, queue._backlog - queue.dead_letters)  # Dead letters wait for a person.


def _backlogs(queues: list[QueueStats]) -> str:
    oldest = sorted(queues, key=lambda queue: -queue.oldest_wait)
    return listed(
        [f"{q.name} ({counted(_backlog(q), 'job')}, {span(q.oldest_wait)})" for q in oldest]
    )


def _paused(exam: Exam) -> set[str]:
    """The queues that stay paused until somebody resumes them."""
    return {each.name for each in exam.counts.queues if each.paused} - _pause_ends(exam).keys()


def _pause_ends(exam: Exam) -> dict[str, float]:
    names = [each.name for each in exam.counts.queues if each.paused]
    found = exam.run(stored_queues.read, names)
    return {name: each.paused_until for name, each in found.items() if each.paused_until}


def queues(exam: Exam) -> Verdicts:
    active = [each for each in exam.workers if not (each.paused or each.stopping)]
    fetched = {queue for worker, queue, _ in exam.run(polling.running_kinds) if worker == FETCHED}
    served = {name for each in active for name in each.queues} | fetched | _paused(exam)
    waiting = [each for each in exam.counts.queues if _backlog(each)]
    if left := [each for each in waiting if home_queue(each.name) not in served]:
        yield Verdict(
            "problem" if any(each.oldest_wait > GRACE for each in left) else "warning",
            f"No active worker serves {_backlogs(left)}.",
            "Start or resume a worker for each, or check its --queue.",
        )
    jobs = counted(sum(_backlog(each) for each in waiting), "job")
    yield Verdict("ok", f"{counted(len(active), 'active worker')}, and {jobs} due.")


def paused(exam: Exam) -> Verdicts:
    names = _paused(exam)
    held = [each for each in exam.counts.queues if home_queue(each.name) in names]
    if held := [each for each in held if _backlog(each)]:
        found = f"Paused with a backlog: {_backlogs(held)}."
        yield Verdict("warning", found, "Resume each queue.")
    if ends := _pause_ends(exam):
        now = exam.run(records.now)
        timed = listed([f"{name} {pause_end(until, now)}" for name, until in ends.items()])
        yield Verdict("ok", f"Paused, and due to resume: {timed}.")
    else:
        yield Verdict("ok", f"{counted(len(names), 'paused queue')}, and no job held back.")


def orphans(exam: Exam) -> Verdicts:
    jobs, dead = exam.run(diagnosis.orphans, (FETCHED, FORWARDED))
    found = f"{counted(jobs, 'job')} held by {counted(dead, 'dead worker')}"
    if not jobs:
        yield Verdict("ok", "No job is held by a dead worker.")
    elif exam.workers:
        remedy = "If they are still there in a minute, read the live workers' logs."
        yield Verdict("warning", f"{found}, and due to be rescued.", remedy)
    else:
        yield Verdict("problem", f"{found}, with no worker to rescue them.", "Start any worker.")


def overdue(exam: Exam) -> Verdicts:
    if workers := [each for each in exam.workers if each.overdue]:
        count = counted(sum(each.overdue for each in workers), "job")
        jobs = [
            f"{job.task or 'a handler'} (job {job.id} in {job.queue}, on {worker.name})"
            for worker in workers
            for job in worker.jobs
            if job.overdue
        ]
        yield Verdict(
            "warning",
            f"{count} still running past the timeout: {listed(jobs)}.",
            "Restart each worker's process, which `skiplock worker` does by itself once it has no "
            'other job. Give blocking calls their own timeouts, or use executor="process".',
        )
    yield Verdict("ok", "No job is running past its timeout.")


def blocked(exam: Exam) -> Verdicts:
    if needs := [
        f"{lacking(need)} ({counted(jobs, 'job')} in {need.queue})"
        for need, jobs in exam.run(diagnosis.set_aside)
    ]:
        remedy = "Deploy a worker that has what they need, or cancel the jobs."
        yield Verdict("problem", f"Set aside because workers lack {listed(needs)}.", remedy)
    first = exam.run(parked.first_diverged)
    if diverged := [
        f"{counted(each.diverged, 'job')} in {each.name} (see job {first[each.name]})"
        for each in exam.counts.queues
        if each.diverged and each.name in first
    ]:
        yield Verdict(
            "problem",
            f"Diverged, since a replay made other calls than were recorded: {listed(diverged)}.",
            "See the difference with `skiplock jobs show`. Then deploy code that makes the "
            "recorded calls, or use `skiplock jobs resolve`.",
        )
    yield Verdict("ok", "No job waits for an unknown task, codec or field, and none has diverged.")


def task_names(exam: Exam) -> Verdicts:
    conflicts = exam.run(manifests.read_fleet).conflicts()
    if found := [f"{name} ({' and '.join(places)})" for name, places in conflicts.items()]:
        yield Verdict(
            "warning",
            f"Running workers give one name to different code: {listed(found)}.",
            "Unless a deploy is moving the task, rename one, or give each app its own schema.",
        )
    yield Verdict("ok", "The running workers agree on each task's function and queue.")


def schedules(exam: Exam) -> Verdicts:
    now, rows = exam.run(records.now), exam.run(stored.read_all, None)
    alive = {each.id for each in exam.workers}
    stuck: list[str] = []
    dormant: list[str] = []
    for row in rows:
        if row.next_tick is not None and (late := now - row.next_tick) > GRACE:
            # A schedule that was removed from the code is kept for a while, in case of a rollback.
            was_removed = alive and row.declared_by and row.declared_by not in alive
            (dormant if was_removed else stuck).append(f"{row.name} ({span(late)})")
    if stuck:
        remedy = "Read the workers' logs for why it does not fire." if alive else "Start a worker."
        yield Verdict("problem", f"Overdue: {listed(stuck)}.", remedy)
    if dormant:
        yield Verdict(
            "warning",
            f"Overdue, and declared by no running worker: {listed(dormant)}.",
            "Start a worker that declares it, or call schedules.delete() if it is retired.",
        )
    yield Verdict("ok", f"{counted(len(rows), 'schedule')}, none overdue.")


CHECKS = (queues, paused, orphans, overdue, blocked, task_names, schedules)
