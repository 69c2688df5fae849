"""Performs the action of each form."""

import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from skiplock.board import fields, tickets
from skiplock.board.changes import Changes
from skiplock.errors import InvalidOption, UsageError
from skiplock.model import validation
from skiplock.model.limits import Rate
from skiplock.monitor import Monitor, refusals
from skiplock.monitor.counting import IdReader
from skiplock.monitor.durable.signals import UNCHECKED
from skiplock.monitor.query import CHANGES
from skiplock.monitor.words import cancelled_workflow, counted, ran_now


class Done(NamedTuple):
    message: str = ""
    # Where to go next, if not back.
    page: str | None = None


def _ask(form: QueryParams, **more: str) -> Done:
    given = [pair for pair in form.multi_items() if pair[0] in fields.OF_CHANGE]
    # Pages are shared by URL, and each confirmation needs its own count.
    more["question"] = secrets.token_hex(4)
    return Done(page=f"/confirm?{urlencode([*given, *more.items()])}")


class Actions:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.changes = Changes(monitor.outdate)
        self.by_path: dict[str, Callable[[QueryParams], Done]] = {
            "/do/jobs": self._jobs,
            "/do/signal": self._signal,
            "/do/divergence": self._divergence,
            "/do/queue": self._queue,
            "/do/limiter": self._limiter,
            "/do/schedule": self._schedule,
            "/do/workflow": self._workflow,
            "/enqueue": self._enqueue,
        }

    def _jobs(self, form: QueryParams) -> Done:
        name = validation.one_of(*CHANGES)("change", fields.text(form, "change"))
        wanted = [self._monitor.where(query) for query in fields.chosen(form)]
        among = None
        if ticket := fields.text(form, "counted"):
            if (count := tickets.read(ticket, IdReader(wanted, name))) is None:
                return _ask(form, again="1")
            among = count.ids
        elif name == "delete" or fields.text(form, "all"):
            return _ask(form)
        if (change := self.changes.make(name, wanted, among)) and change.error:
            raise UsageError(str(change))
        # Do not go back to the page of a job that no longer exists.
        gone = name in ("delete", "redrive") and re.match("/jobs/[0-9]", form.get("back", ""))
        return Done(str(change or ""), "/jobs" if gone else None)

    def _signal(self, form: QueryParams) -> Done:
        id, slot, claim = (fields.required_integer(form, name) for name in ("job", "slot", "claim"))
        text = fields.text(form, "value") or "null"
        name, is_checked = self._monitor.signal_job(id, text, slot=slot, claim=claim)
        # This is logged, so it has neither the key nor the value.
        return Done(f"Sent the signal {name} for job {id}." + f" {UNCHECKED}" * (not is_checked))

    def _divergence(self, form: QueryParams) -> Done:
        id, use = fields.required_integer(form, "job"), fields.required(form, "use")
        return Done(self._monitor.resolve(id, use, fields.required(form, "title")))

    def _queue(self, form: QueryParams) -> Done:
        queue = self._monitor.jobs.queue(fields.required(form, "name"))
        match validation.one_of("pause", "resume", "limit", "clear")("do", fields.text(form, "do")):
            case "pause":
                queue.pause()
                return Done(f"Paused {queue.name}. Its running jobs go on.")
            case "resume":
                queue.resume()
                return Done(f"Resumed {queue.name}.")
            case "clear":
                queue.clear_overrides()
                return Done(f"{queue.name} has the settings that its code declares.")
        limits: dict[str, Any] = {}
        for name in ("concurrency", "group_concurrency", "rate"):
            if (fields.text(form, name) or "").lower() == "none":
                limits[name] = None
            elif (count := fields.integer(form, name)) is not None:
                per = fields.integer(form, "per") or 1
                limits[name] = Rate(count, per) if name == "rate" else count
        if not limits:
            raise InvalidOption("Fill in a limit to change: a number, or none to lift it.")
        queue.override(**limits)
        return Done(f"Changed the limits of {queue.name}.")

    def _limiter(self, form: QueryParams) -> Done:
        name = fields.required(form, "name")
        # A stored key may start with a space, but never ends with one.
        key = fields.text(form, "key") and max(form.getlist("key"), key=str.strip).rstrip()
        if validation.one_of("pause", "resume")("do", fields.text(form, "do")) == "resume":
            return Done(self._monitor.resume_limiter(name, key)[0])
        check = validation.optional(validation.positive_duration)
        seconds = check("seconds", fields.integer(form, "seconds"))
        return Done(self._monitor.pause_limiter(name, key, seconds)[0])

    def _schedule(self, form: QueryParams) -> Done:
        name, schedules = fields.required(form, "name"), self._monitor.jobs.schedules
        match validation.one_of("pause", "resume", "run")("do", fields.text(form, "do")):
            case "pause":
                schedules.pause(name)
                return Done(f"Paused {name}.")
            case "resume":
                schedules.resume(name)
                return Done(f"Resumed {name}.")
        return Done(ran_now(name, made := schedules.run_now(name), made.id))

    def _workflow(self, form: QueryParams) -> Done:
        workflow = self._monitor.jobs.workflow(fields.integer(form, "id") or 0)
        if validation.one_of("retry", "cancel")("do", fields.text(form, "do")) == "retry":
            try:
                return Done(f"Brought back {counted(workflow.retry(), 'step')}.")
            except UsageError as error:
                force = f"run `skiplock workflows retry {workflow.id} --force`"
                raise UsageError(refusals.reworded(error, force)) from None
        return Done(cancelled_workflow(workflow.id, was_running=workflow.cancel(), cleanup=True))

    def _enqueue(self, form: QueryParams) -> Done:
        given = {name: fields.integer(form, name) for name in ("delay", "priority")}
        options = {name: value for name, value in given.items() if value is not None}
        keys = {name: key for name in ("group", "unique") if (key := fields.text(form, name))}
        task, queue = fields.text(form, "task"), fields.text(form, "queue")
        make = self._monitor.maker(task, queue, **options, **keys)
        [handle] = self._monitor.jobs.enqueue_many([make(fields.text(form, "data") or "{}")])
        where = f"?{urlencode({fields.SOURCE: make.source})}" if make.source else ""
        message = (
            "Enqueued." if handle.created else "This job has that unique key, so none was added."
        )
        return Done(message, f"/jobs/{handle.id}{where}")
