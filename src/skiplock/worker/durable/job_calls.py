"""The durable calls that stand for other jobs: a join, and a compensation."""

from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import msgspec

from skiplock.codecs.codebook import conceals, names_in
from skiplock.errors import InvalidPayload
from skiplock.model.call import Call
from skiplock.model.durable.records import dump
from skiplock.model.key_functions import normalized
from skiplock.model.options import all_secret, load_options
from skiplock.model.workflows.builder import title
from skiplock.worker.durable.journal import DurableCall, Journal
from skiplock.worker.durable.services import DurableServices

MOST_NAMED = 5
# The most combinations of its tasks' earlier names that a call is looked for under.
MOST_TITLES = 64


class JobCalls:
    def __init__(
        self, what: str, calls: Sequence[Call[Any]], services: DurableServices, journal: Journal
    ) -> None:
        self._calls, self._services, self._journal = calls, services, journal
        by_task = {title(each): each for each in calls}
        named = [services.names_of(each) for each in islice(by_task.values(), MOST_NAMED)]
        # A task in the title is known by its place there, which a new name does not change.
        self._tasks = {name: n if n < MOST_NAMED else name for n, name in enumerate(by_task)}
        titles = [f"{what} {', '.join(each)}" for each in islice(product(*named), MOST_TITLES)]
        names = {name for each in named for name in each}
        related = [
            recorded
            for recorded in journal.replay.titles()
            if recorded.startswith(f"{what} ")
            and not names.isdisjoint(recorded.removeprefix(f"{what} ").split(", "))
        ]
        self.call = DurableCall(titles, self._arguments(), self._secret(), related)

    def identity(self, stored: str | bytes | None = None) -> object:
        """What these calls mean, or would mean with the `stored` arguments of a record."""
        payloads: list[Any] = [stored] if stored else [each._job.payload for each in self._calls]
        if stored and len(self._calls) > 1:
            payloads = list(map(bytes, msgspec.json.decode(stored, type=list[msgspec.Raw])))
            if len(payloads) != len(self._calls):
                raise InvalidPayload("The record has another number of calls.")
        return [
            [self._tasks[title(call)], normalized(call._data.decode(payload))]
            for call, payload in zip(self._calls, payloads, strict=True)
        ]

    def _arguments(self) -> str:
        codebook, payloads = self._journal.codebook, [each._job.payload for each in self._calls]
        shown = payloads[0] if len(payloads) == 1 else f"[{','.join(payloads)}]"
        stored = (codebook.encode(e.queue, e.task, e._job.payload, e._data) for e in self._calls)
        names = next(filter(conceals, map(names_in, stored)), "") if codebook.ciphers else ""
        return self._journal.conceal(codebook.encrypt_like(names, shown))

    def _secret(self) -> str | None:
        pipeline, places = self._services.client.pipeline, {(e.queue, e.task) for e in self._calls}
        marks = {name for place in places for name in pipeline.secret_names(*place)}
        marks.update(all_secret(*map(load_options, {each._job.options for each in self._calls})))
        return dump(sorted(marks)) if marks else None
