"""Performs the action of each form."""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, get_args
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from skiplock.board import faults, fields, tickets
from skiplock.board.changes import Changes
from skiplock.errors import InvalidOption, InvalidPayload, SkiplockError, UsageError
from skiplock.model import validation
from skiplock.model.limits import Rate
from skiplock.monitor import Monitor, Operator, refusals
from skiplock.monitor.counting import IdReader
from skiplock.monitor.durable.signals import UNCHECKED
from skiplock.monitor.query import CHANGES
from skiplock.store.workers import WorkerCommand


class Done(NamedTuple):
    message: str = ""
    # Where to go next, if not back.
    page: str | None = None


def _ask(page: str, form: QueryParams, **more: str) -> Done:
    """Go to a confirmation page, whose form sends the same fields again with the answer."""
    given = [pair for pair in form.multi_items() if pair[0] in fields.OF_CHANGE]
    # Pages are shared by URL, and each confirmation needs its own read.
    more["question"] = secrets.token_hex(4)
    return Done(page=f"{page}?{urlencode([*given, *more.items()])}")


class Actions:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.changes = Changes()
        self.by_path: dict[str, Callable[[Operator, QueryParams], Done]] = {
            "/do/jobs": self._jobs,
            "/do/signal": _signal,
            "/do/divergence": _divergence,
            "/do/queue": _queue,
            "/do/limiter": _limiter,
            "/do/schedule": _schedule,
            "/do/workflow": _workflow,
            "/do/worker": _worker,
            "/enqueue": _enqueue,
        }

    def perform(self, path: str, user: str, form: QueryParams) -> Done:
        return self.by_path[path](Operator(self._monitor, user), form)

    def _jobs(self, operator: Operator, form: QueryParams) -> Done:
        name = validation.one_of(*CHANGES)("change", fields.text(form, "change"))
        wanted = [self._monitor.where(query) for query in fields.chosen(form)]
        among = None
        if ticket := fields.text(form, "counted"):
            if (count := tickets.read(ticket, IdReader(wanted, name))) is None:
                return _ask("/confirm", form, again="1")
            among = count.ids
        elif name == "delete" or fields.text(form, "all"):
            return _ask("/confirm", form)
        if (change := self.changes.make(operator, name, wanted, among)) and change.error:
            raise UsageError(str(change))
        # Do not go back to the page of a job that no longer exists.
        gone = name in ("delete", "redrive") and re.match("/jobs/[0-9]", form.get("back", ""))
        return Done(str(change or ""), "/jobs" if gone else None)


def _verb(form: QueryParams, *verbs: str) -> Any:
    return validation.one_of(*verbs)("do", fields.text(form, "do"))


def _signal(operator: Operator, form: QueryParams) -> Done:
    id, slot, claim = (fields.required_integer(form, name) for name in ("job", "slot", "claim"))
    text = fields.text(form, "value") or "null"
    name, is_checked = operator.signal_job(id, text, slot=slot, claim=claim)
    # This is logged, so it has neither the key nor the value.
    return Done(f"Sent the signal {name} for job {id}." + f" {UNCHECKED}" * (not is_checked))


def _divergence(operator: Operator, form: QueryParams) -> Done:
    id, use = fields.required_integer(form, "job"), fields.required(form, "use")
    return Done(operator.resolve(id, use, fields.required(form, "title")))


def _queue(operator: Operator, form: QueryParams) -> Done:
    operator.monitor.check_queue(queue := fields.required(form, "name"))
    match _verb(form, "pause", "resume", "limit", "clear", "forget"):
        case "pause":
            return Done(operator.pause_queue(queue, None)[0])
        case "resume":
            return Done(operator.resume_queue(queue))
        case "clear":
            return Done(operator.clear_overrides(queue))
        case "forget" if not fields.text(form, "confirmed"):
            return _ask("/confirm/declaration", form)
        case "forget":
            return Done(operator.clear_declaration(queue))
    limits: dict[str, Any] = {}
    for name in ("concurrency", "group_concurrency", "rate"):
        if (fields.text(form, name) or "").lower() == "none":
            limits[name] = None
        elif (count := fields.integer(form, name)) is not None:
            per = fields.integer(form, "per") or 1
            limits[name] = Rate(count, per) if name == "rate" else count
    if not limits:
        raise InvalidOption("Fill in a limit to change: a number, or none to lift it.")
    return Done(operator.override_queue(queue, limits))


def _limiter(operator: Operator, form: QueryParams) -> Done:
    operator.monitor.check_limiter(name := fields.required(form, "name"))
    # A stored key may start with a space, but never ends with one.
    key = fields.text(form, "key") and max(form.getlist("key"), key=str.strip).rstrip()
    if _verb(form, "pause", "resume") == "resume":
        return Done(operator.resume_limiter(name, key)[0])
    check = validation.optional(validation.positive_duration)
    seconds = check("seconds", fields.integer(form, "seconds"))
    return Done(operator.pause_limiter(name, key, seconds)[0])


def _schedule(operator: Operator, form: QueryParams) -> Done:
    name = fields.required(form, "name")
    match _verb(form, "pause", "resume", "run"):
        case "pause":
            return Done(operator.pause_schedule(name))
        case "resume":
            return Done(operator.resume_schedule(name))
    return Done(operator.run_schedule(name)[0])


def _workflow(operator: Operator, form: QueryParams) -> Done:
    id = fields.required_integer(form, "id")
    if _verb(form, "retry", "cancel") == "cancel":
        if not fields.text(form, "confirmed"):
            return _ask("/confirm/workflow", form)
        return Done(operator.cancel_workflow(id)[0])
    try:
        return Done(operator.retry_workflow(id)[0])
    except UsageError as error:
        force = f"run `skiplock workflows retry {id} --force`"
        raise UsageError(refusals.reworded(error, force)) from None


def _worker(operator: Operator, form: QueryParams) -> Done:
    command = _verb(form, *get_args(WorkerCommand))
    if command == "stop" and not fields.text(form, "confirmed"):
        return _ask("/confirm/worker", form)
    return Done(operator.command_workers([fields.required(form, "worker")], command)[0])


def _enqueue(operator: Operator, form: QueryParams) -> Done:
    given = {name: fields.integer(form, name) for name in ("delay", "priority")}
    options = {name: value for name, value in given.items() if value is not None}
    keys = {name: key for name in ("group", "unique") if (key := fields.text(form, name))}
    task, queue = fields.text(form, "task"), fields.text(form, "queue")
    make = operator.monitor.maker(task, queue, **options, **keys)
    data = fields.text(form, "data") or "{}"
    try:
        message, handle = operator.enqueue(make, make(data))
    except SkiplockError:
        raise
    except Exception as error:  # From a key function, a validator or a hook.
        hidden = operator.monitor.secrets_for(make.queue, task)
        with suppress(ValueError, RecursionError):
            hidden.learn(json.loads(data))
        cause = faults.describe(error, hidden)
        raise InvalidPayload(f"The application's code raised {cause}.") from None
    where = f"?{urlencode({fields.SOURCE: make.source})}" if make.source else ""
    return Done(message, f"/jobs/{handle.id}{where}")
