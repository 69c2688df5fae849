"""Reads the data for each page. Concurrent viewers of a page share one call of its function."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.datastructures import QueryParams

from skiplock.board import fields, tickets
from skiplock.board.changes import RULES
from skiplock.board.charts import charts
from skiplock.board.graph import draw
from skiplock.errors import DatabaseBusy, InvalidOption, SchemaError
from skiplock.model import validation
from skiplock.model.options import QUEUE_CHECKS, load_options
from skiplock.monitor import Monitor, Pending, Query
from skiplock.monitor.counting import IdReader
from skiplock.monitor.diagnosis import Concern
from skiplock.monitor.monitor import NotFound, QueueStatus
from skiplock.monitor.query import CHANGES, Texts
from skiplock.monitor.shown import Shown
from skiplock.store.queries.filters import values_of

Context = dict[str, Any]
Page = Callable[..., Context]

PAGE_SIZE = 50
# A search for an id looks in this many external queues, since each takes a read.
MOST_SOURCES = 10
LATER_PAGE = "Later pages do not refresh."
COUNTED = "ready", "running", "scheduled", "blocked", "failed"


def _queues(monitor: Monitor, only: Texts = None, timeout: float = 0.1) -> Context:
    counts = monitor.queue_counts(timeout)
    names = values_of(only)
    every = monitor.queues(counts)
    queues = [each for each in every if not only or each.stats.name in names]
    totals = {state: sum(getattr(each.stats, state) for each in queues) for state in COUNTED}
    return {"queues": queues, "totals": totals, "counted_at": counts.at}


def _charts(monitor: Monitor, given: QueryParams, queue: str | None) -> Context:
    period = fields.text(given, "period") or "10m"
    return {"period": period, "charts": charts(monitor.series(period, queue))}


def _load(queue: QueueStatus) -> int:
    return -(queue.stats.backlog + queue.last_minute.completed)


def _concerns(monitor: Monitor, wanted: Callable[[Concern], bool] = bool) -> Context:
    try:
        return {"concerns": list(filter(wanted, monitor.concerns(timeout=0.06)))}
    except Pending:
        return {"concerns": None}


def overview(monitor: Monitor, given: QueryParams) -> Context:
    context = _queues(monitor) | _charts(monitor, given, None) | _concerns(monitor)
    busiest = sorted(context["queues"], key=_load)[:8]
    return context | {
        "workers": monitor.workers(),
        "busiest": sorted(busiest, key=lambda each: each.stats.name),
    }


def queues(monitor: Monitor, given: QueryParams) -> Context:
    return _queues(monitor)


def queue(monitor: Monitor, given: QueryParams) -> Context:
    name = validation.name("queue", fields.required(given, "name"))
    monitor.check_queue(name)
    context = _queues(monitor, name) | _charts(monitor, given, name)
    context |= _concerns(monitor, lambda each: each.queue == name)
    status: QueueStatus | None = next(iter(context["queues"]), None)
    options, overrides, held_up = {}, {}, {}
    with suppress(InvalidOption):  # Settings from a newer release can still be cleared here.
        if status:
            options = status.settings.options()
            overrides = load_options(status.settings.overrides, QUEUE_CHECKS)
            if options.get("ordered") and not status.is_external:
                held_up = monitor.jobs.queue(name).blocked_groups()
    reported = {each.job for each in context["concerns"] or () if each.cause == "order"}
    return context | {
        "name": name,
        "status": status,
        "options": options,
        "overrides": overrides,
        "held_up": [(group, job) for group, job in held_up.items() if job not in reported],
        "stale": monitor.deployment().stale_options(name),
        "workers": [worker for worker in monitor.workers() if name in worker.queues],
    }


def limiters(monitor: Monitor, given: QueryParams) -> Context:
    return {"limiters": monitor.limiters()}


def limiter(monitor: Monitor, given: QueryParams) -> Context:
    monitor.check_limiter(name := fields.required(given, "name"))
    [status] = monitor.limiters(name)
    return {"stats": status.stats, "problem": status.problem_text}


def _listing(monitor: Monitor, given: QueryParams, query: Query) -> Context:
    cursor, newest = fields.text(given, "cursor"), bool(fields.text(given, "newest"))
    listing = monitor.page(query, cursor, count=PAGE_SIZE, seconds=0.08, newest=newest)
    unfinished = listing.cursor is not None and len(listing.jobs) < PAGE_SIZE
    states = monitor.where(query).filter.states
    possible = [name for name, verb in CHANGES.items() if states & verb.states]
    # A refresh would drop the jobs that further requests have added.
    still = "Search results do not refresh." if query.search or unfinished else None
    return {
        "query": query,
        "listing": listing,
        "unfinished": unfinished,
        "changes": [each for each in possible if each != "redrive"],
        "still": LATER_PAGE if cursor else still,
    }


def _with_id(monitor: Monitor, id: int) -> list[Shown]:
    """Each external queue counts its own ids, so several jobs may have this one."""
    found = []
    for source in (None, *sorted(monitor.external_queues())[:MOST_SOURCES]):
        with suppress(*(SchemaError, DatabaseBusy) if source else ()):
            found += monitor.page(Query(ids=(id,), source=source), count=1).jobs
    return found


def jobs(monitor: Monitor, given: QueryParams) -> Context:
    query = fields.query(given)
    context = _queues(monitor, query.queue, timeout=0.03) | _listing(monitor, given, query)
    narrowed = any(getattr(query, name) for name in {*fields.FILTERS} - {"state", "queue"})
    id = None if fields.text(given, "cursor") else fields.job_id(query.search)
    return context | {
        "with_id": _with_id(monitor, id) if id else [],
        "totals": {} if narrowed or not context["counted_at"] else context["totals"],
        "names": [each.stats.name for each in context["queues"]],
        "tasks": [each.task for each in monitor.tasks() if each.task],
    }


def job(monitor: Monitor, given: QueryParams, id: int) -> Context:
    status = monitor.job(id, fields.text(given, fields.SOURCE))
    shown = status.job
    changes = [name for name, verb in CHANGES.items() if shown.state in verb.states]
    pointless = {"redrive"} if not shown.original else {"cancel"}
    pointless |= {"retry"} if shown.dead_letter or status.timeline.compensating else set()
    pointless |= {"retry"} if status.reason and status.reason.kind == "skipped" else set()
    pointless |= {"run_now"} if status.timeline.waits else set()  # It would be parked again.
    offered = [name for name in changes if name not in pointless]
    return {
        "job": shown,
        "reason": status.reason,
        "timeline": status.timeline,
        "letter": status.letter,
        "rescues": status.rescues,
        "changes": offered,
        "checked_signals": {f"signal {name}" for name in monitor.jobs._registry.signals},
    }


def failures(monitor: Monitor, given: QueryParams) -> Context:
    queue = fields.texts(given, "queue")
    return {"failures": monitor.failures(queue), "queue": queue}


def dead_letters(monitor: Monitor, given: QueryParams) -> Context:
    context = _queues(monitor)
    holders = {each.stats.name: each.stats for each in context["queues"] if each.stats.dead_letters}
    # A queue that has been emptied must not be replaced by another, under the same button.
    named = values_of(fields.texts(given, "queue")) or list(holders)[:1]
    if names := [name for name in named if name in holders]:
        # Use the index of ready jobs where possible.
        all_ready = all(holders[name].waiting == holders[name].ready for name in names)
        state, failed_in = "ready" if all_ready else "waiting", fields.texts(given, "failed_in")
        error = fields.texts(given, "error")
        query = Query(state, tuple(names), error=error, failed_in=failed_in, dead_letters=True)
        context["origins"] = origins = Counter[str]()
        with suppress(Pending):
            for name in names:
                origins.update(monitor.letter_origins(name, timeout=0.03))
        context |= _listing(monitor, given, query) | {"changes": ["redrive", "delete"]}
    return context | {"holders": holders, "named": named}


def workers(monitor: Monitor, given: QueryParams) -> Context:
    return {"workers": monitor.workers(), "external_queues": monitor.external_queues()}


def schedules(monitor: Monitor, given: QueryParams) -> Context:
    found, start = monitor.jobs.schedules.all(), max(0, fields.integer(given, "start") or 0)
    rows = []
    for schedule in found[start : start + PAGE_SIZE]:
        later = []
        with suppress(InvalidOption):  # Such as a time zone that this machine lacks.
            later = schedule.preview(2, after=schedule.next_tick) if schedule.next_tick else []
        rows.append((schedule, later))
    more = start + PAGE_SIZE if len(found) > start + PAGE_SIZE else None
    concerns = _concerns(monitor, lambda each: each.cause == "schedule")["concerns"] or ()
    return {"schedules": rows, "more": more, "why": {each.subject: each for each in concerns}}


def activity(monitor: Monitor, given: QueryParams) -> Context:
    before = fields.integer(given, "before")
    found = monitor.activity(before and before / 1e6, PAGE_SIZE)
    more = round(found[-1].at * 1e6) if len(found) == PAGE_SIZE else None
    return {"entries": found, "more": more, "still": before and LATER_PAGE}


def workflows(monitor: Monitor, given: QueryParams) -> Context:
    state, before = fields.texts(given, "state"), fields.integer(given, "before")
    found = monitor.workflows(state, before, PAGE_SIZE)
    more = found[-1].id if len(found) == PAGE_SIZE else None
    return {"workflows": found, "state": state, "more": more}


def workflow(monitor: Monitor, given: QueryParams, id: int) -> Context:
    diagram = monitor.jobs.workflow(id).diagram()
    [summary] = monitor.workflows(None, id + 1, 1)
    counts = Counter(state for _, _, state in diagram.steps)
    return {"workflow": summary, "counts": counts, "drawing": draw(diagram)}


def enqueue(monitor: Monitor, given: QueryParams) -> Context:
    known = monitor.tasks()
    return {"tasks": known, "names": sorted({each.queue for each in known}), "live": False}


def confirm(monitor: Monitor, given: QueryParams) -> Context:
    change = validation.one_of(*CHANGES)("change", fields.text(given, "change"))
    wanted = [monitor.where(query) for query in fields.chosen(given)]
    count = IdReader(wanted, change).count()
    context: Context = {"count": count.total, "unsuited": count.unsuited, "live": False}
    # A fingerprint means nothing to a reader, so show one job's error for each.
    examples = {}
    for fingerprint in values_of(fields.texts(given, "error"))[:5] if count.total else ():
        alike = replace(fields.query(given), error=fingerprint)
        for each in monitor.page(alike, count=1, seconds=1).jobs:
            examples[fingerprint] = each.errors[-1]
    return context | {"ticket": tickets.write(count), "examples": examples, "rule": RULES[change]}


def confirm_workflow(monitor: Monitor, given: QueryParams) -> Context:
    id = fields.required_integer(given, "id")
    for summary in monitor.workflows(None, id + 1, 1):
        if summary.id == id:
            return {"workflow": summary, "live": False}
    raise NotFound(f"There is no workflow {id}.")


def confirm_worker(monitor: Monitor, given: QueryParams) -> Context:
    wanted = fields.required(given, "worker")
    for worker in monitor.workers():
        if str(worker.id) == wanted:
            return {"worker": worker, "live": False}
    raise NotFound("That worker is not running.")


def confirm_declaration(monitor: Monitor, given: QueryParams) -> Context:
    monitor.check_queue(name := fields.required(given, "name"))
    return {"name": name, "stale": monitor.deployment().stale_options(name), "live": False}


PAGES: dict[str, Page] = {
    "/": overview,
    "/queues": queues,
    "/queue": queue,
    "/limiters": limiters,
    "/limiter": limiter,
    "/jobs": jobs,
    "/jobs/{id:int}": job,
    "/failures": failures,
    "/dead-letters": dead_letters,
    "/workers": workers,
    "/schedules": schedules,
    "/workflows": workflows,
    "/workflows/{id:int}": workflow,
    "/activity": activity,
    "/enqueue": enqueue,
    "/confirm": confirm,
    "/confirm/workflow": confirm_workflow,
    "/confirm/worker": confirm_worker,
    "/confirm/declaration": confirm_declaration,
}
