"""Where the board leads an operator from each concern."""

from typing import NamedTuple

from skiplock.board.fields import SOURCE
from skiplock.monitor.diagnosis import Concern


class Link(NamedTuple):
    label: str
    page: str
    params: dict[str, str | None]


def link_for(concern: Concern) -> Link:
    queue = concern.queue
    match concern.cause:
        case "schedule":
            return Link("See schedules", "/schedules", {})
        case "no_worker" | "workers_paused" | "slots" | "orphans" | "name_conflict" | "overdue":
            return Link("See workers", "/workers", {})
        case "retries" | "expired" | "failures":
            return Link("See why", "/failures", {"queue": queue})
        case "dead_letters":
            return Link("Review", "/dead-letters", {"queue": queue})
        case "undeclared_queue":
            return Link("See jobs", "/jobs", {"queue": queue})
        case "limiter":
            return Link("Open limiter", "/limiter", {"name": concern.limiter})
        case "order" | "diverged" | "unknown_task" | "missing_code" if concern.job:
            return Link(f"See job {concern.job}", f"/jobs/{concern.job}", {SOURCE: concern.source})
    return Link("Open queue", "/queue", {"name": queue})
