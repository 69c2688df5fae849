"""Makes a call from JSON that a user has typed, with or without the task's code."""

import json
import re
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

import msgspec

from skiplock.app import Skiplock
from skiplock.errors import InvalidOption, InvalidPayload
from skiplock.model import validation
from skiplock.model.call import Call, Placement
from skiplock.model.key_functions import spells_out
from skiplock.model.manifest import TaskInfo
from skiplock.model.options import DEFAULT_QUEUE
from skiplock.tasks.task import Enqueuer

# A float preserves any number of up to 15 digits, unless the number is extremely small.
_MAY_ROUND = re.compile(r"[0-9][0-9.]{15}|[0-9][eE]-[0-9]{3}")
_LENIENT = Context(traps=[])


class Maker:
    """Makes calls of one task, or for one queue's handler."""

    def __init__(
        self,
        jobs: Skiplock,
        known: Sequence[TaskInfo],
        task: str | None,
        queue: str | None,
        options: dict[str, Any],
    ) -> None:
        self._jobs, self._task, self._options = jobs, task, options
        registry = jobs._registry
        if task is None and queue is None:
            raise InvalidOption("Name a task, or the queue of a handler.")
        if task:
            registry.find(queue or "", task)  # Django's tasks are declared on first use.
        self._definition = definition = registry.tasks.get(task or "")
        info = next((e for e in known if e.task == task and (task or e.queue == queue)), None)
        self.queue = queue or (definition or info or TaskInfo(DEFAULT_QUEUE)).queue
        self._sources = jobs._database.sources
        self.source = self._sources.of(self.queue).name
        self._handler = None if task else registry.handlers.get(self.queue)
        self._info = info = None if definition or self._handler else info
        names = {*registry.tasks, *(each.task for each in known if each.task)}
        if task and names and task not in names and queue is None:
            hint = validation.did_you_mean(task, names)
            raise InvalidOption(
                f"The task {task!r} is not known.{hint} To enqueue it anyway, name its queue."
            )
        needs_codec = any(each.queue == self.queue and "codec" in each.needs for each in known)
        if needs_codec and not (registry.codebook.in_use or definition or self._handler):
            raise InvalidOption(
                f"Jobs of {self.queue!r} take their codec from the application's code. "
                "Use --app, or a board that is mounted in it."
            )
        if definition:
            placement = Placement(definition.place)
            enqueuer: Enqueuer[..., Any] = Enqueuer(definition, jobs._client, placement)
            self._enqueuer = enqueuer.using(queue=self.queue, **options)
        elif info and (lacking := [each for each in info.needs if not spells_out(options, each)]):
            raise InvalidOption(
                f"A job of {task or queue!r} takes its {' and '.join(lacking)} from the "
                "application's code. Use --app, or a board that is mounted in it."
            )

    def __call__(self, text: str) -> Call[Any]:
        call = self._make(text)
        if self._sources.declared:
            self._sources.check_job(call._job)
        if _MAY_ROUND.search(text):
            check_numbers(text, call._job.payload)
        return call

    def _make(self, text: str) -> Call[Any]:
        try:
            data = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidPayload(str(error)) from None
        if self._task and not isinstance(data, dict):
            raise InvalidPayload('A task takes a JSON object of its arguments, such as {"id": 7}.')
        if self._definition:
            args, kwargs = self._definition.arguments.decode(text)
            return self._enqueuer.prepare(*args, **kwargs)
        if self._handler:
            self._handler.data.decode(text)
        if self._task and (info := self._info):
            takes = f"task {self._task!r} takes {', '.join(info.arguments) or 'no arguments'}"
            if extra := data.keys() - set(info.arguments):
                raise InvalidPayload(f"{takes}, and not {min(extra)!r}.")
            if missing := set(info.required) - data.keys():
                raise InvalidPayload(f"{takes}, and {min(missing)!r} is missing.")
        return self._jobs.prepare(self.queue, data, task=self._task, **self._options)


def check_numbers(given: str, stored: str) -> None:
    """Refuse a number that lost digits when it was converted to a float."""
    floats: list[str] = []
    json.loads(stored, parse_float=floats.append, parse_int=str)
    numbers: list[str] = []
    json.loads(given, parse_float=numbers.append, parse_int=numbers.append)
    kept = set(map(float, floats))
    for number in numbers:
        near = float(number)
        # Some programs write every float with 17 digits, which adds no real precision.
        same = Decimal(repr(near)), Decimal(f"{near:.17g}")
        if near in kept and number not in stored and Decimal(number, _LENIENT) not in same:
            raise InvalidPayload(
                f"the number {number[:50]} would become {near!r}. Round it, or make it a string."
            )
