"""Checks that the running workers will reach every job. Each shows a part of the diagnosis."""

from skiplock.monitor.diagnosis.concern import Cause, Concern
from skiplock.monitor.doctor.exam import Check, Exam, Verdict, Verdicts
from skiplock.monitor.words import counted

MOST_SHOWN = 5

CAUSES: dict[str, list[Cause]] = {
    "queues": ["no_worker", "workers_paused", "slots", "turn"],
    "paused": ["paused"],
    "limits": ["limit", "limiter", "order"],
    "orphans": ["orphans"],
    "overdue": ["overdue"],
    "blocked": ["unknown_task", "missing_code", "unreadable_settings", "diverged"],
    "failures": ["retries", "expired", "failures", "dead_letters"],
    "declarations": ["undeclared_queue", "stale_declaration"],
    "task_names": ["name_conflict"],
    "schedules": ["schedule"],
}
_IF_NONE = {
    "paused": "No paused queue holds a job back.",
    "limits": "No limit has held a job back for long.",
    "orphans": "No job is held by a dead worker.",
    "overdue": "No job is running past its timeout.",
    "blocked": "No job waits for an unknown task, codec or field, and none has diverged.",
    "failures": "No job has lately failed or expired, and few wait for a retry.",
    "declarations": "The queues are those that the code declares.",
    "task_names": "The running workers agree on each task's function and queue.",
    "schedules": "No schedule is late.",
}


def _check(name: str) -> Check:
    def check(exam: Exam) -> Verdicts:
        found = [each for each in exam.concerns() if each.cause in CAUSES[name]]
        yield from map(_verdict, found[:MOST_SHOWN])
        if more := found[MOST_SHOWN:]:
            yield Verdict(_verdict(more[0]).status, f"And {len(more):,} more.")
        if not found:
            yield Verdict("ok", _IF_NONE.get(name) or _totals(exam))

    check.__name__ = name
    return check


def _verdict(concern: Concern) -> Verdict:
    job = f" See job {concern.job}{f':{concern.source}' if concern.source else ''}."
    found = f"{concern}{job * bool(concern.job)}"
    return Verdict(
        "ok" if concern.severity == "notice" else concern.severity, found, concern.remedy
    )


def _totals(exam: Exam) -> str:
    active = [each for each in exam.workers if not (each.paused or each.stopping)]
    due = sum(each.backlog for each in exam.counts.queues)
    return f"{counted(len(active), 'active worker')}, and {counted(due, 'job')} due."


CHECKS = tuple(map(_check, CAUSES))
