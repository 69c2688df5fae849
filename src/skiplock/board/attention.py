"""Finds the problems that an operator should look at first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from skiplock.board.words import stamp
from skiplock.model.sentinels import MissingHandler
from skiplock.monitor.monitor import QueueStatus
from skiplock.monitor.words import counted, lacking, span
from skiplock.store.queues import StoredSettings


class Concern(NamedTuple):
    # Whether the problem remains until somebody acts.
    stuck: bool
    # The name of the queue or the limiter.
    subject: str
    text: str
    action: str
    page: str
    params: dict[str, str]


def concerns(
    queues: Sequence[QueueStatus],
    set_aside: Sequence[MissingHandler],
    limiters: Mapping[str, StoredSettings],
) -> list[Concern]:
    found = [concern for queue in queues for concern in _of_queue(queue)]
    if any(queue.due for queue in queues):
        text = "is paused, so no job that uses this limiter starts."
        found += [
            Concern(True, name, text, "Open limiter", "/limiter", {"name": name})
            for name, settings in sorted(limiters.items())
            if settings.paused and not settings.paused_until
        ]
    for need in set_aside:
        shown = {"state": "blocked", "queue": need.queue, "task": need.task}
        text = f"has jobs that wait for a worker with {lacking(need)}."
        found.append(Concern(True, need.queue, text, "See jobs", "/jobs", shown))
    if failing := {e.stats.name: e.last_minute.failed for e in queues if e.last_minute.failed}:
        names = sorted(failing, key=lambda name: -failing[name])
        where = ", ".join(sorted(names[:3])) + " and others" * (len(names) > 3)
        text = f"had {counted(sum(failing.values()), 'job')} fail for good in the last minute."
        only = {} if len(names) > 1 else {"queue": where}
        found.append(Concern(False, where, text, "See why", "/failures", only))
    return sorted(found, key=lambda concern: not concern.stuck)


def _of_queue(queue: QueueStatus) -> Iterator[Concern]:
    stats, name = queue.stats, queue.stats.name
    due, there = queue.due, {"name": name}
    waiting = f"{counted(due, 'job')} waiting, the oldest for {span(max(1, stats.oldest_wait))}"
    if queue.stats.diverged:
        text = f"has {counted(queue.stats.diverged, 'job')} whose replay has diverged."
        yield Concern(True, name, text, "See why", f"/jobs/{queue.first_diverged}", {})
    if queue.overdue:
        text = f"has {counted(len(queue.overdue), 'overdue job')}, running past the timeout."
        yield Concern(False, name, text, "See workers", "/workers", {})
    if stats.dead_letters and not queue.workers:
        text = f"holds {counted(stats.dead_letters, 'dead letter')}."
        yield Concern(False, name, text, "Review", "/dead-letters", {"queue": name})
        due -= stats.dead_letters
    if due > 0 and stats.paused and not queue.settings.paused_until:
        yield Concern(True, name, f"is paused, with {waiting}.", "Open queue", "/queue", there)
    elif due > 0 and not queue.workers:
        yield Concern(True, name, f"has no worker, and {waiting}.", "See workers", "/workers", {})
    elif due > 0 and stats.paused:
        text = f"is paused until {stamp(queue.settings.paused_until)}, with {waiting}."
        yield Concern(False, name, text, "Open queue", "/queue", there)
    elif stats.running and not queue.workers:
        text = f"has no worker, and {counted(stats.running, 'job')} left running."
        yield Concern(False, name, text, "See jobs", "/jobs", {"state": "running", "queue": name})
    elif due > 0 and stats.is_behind:
        yield Concern(False, name, f"is behind, with {waiting}.", "Open queue", "/queue", there)
