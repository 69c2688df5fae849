"""A user's filter for jobs, and the changes that can be made to the jobs that match."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from skiplock.client.handle import job_id
from skiplock.client.selection import FILTER_CHECKS, MOST_IDS, Selection
from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.record import Record, State
from skiplock.monitor import refusals
from skiplock.monitor.shown import Censor
from skiplock.monitor.view import MonitorClient
from skiplock.monitor.words import counted, listed
from skiplock.store import records
from skiplock.store.actions import cancelling, deleting, redriving, retrying
from skiplock.store.bulk import Action, Position, apply
from skiplock.store.queries.filters import TIMES, Search, values_of
from skiplock.store.queries.idlist import IdList
from skiplock.store.source import STORE, Source

LONGEST_SEARCH = 200
LONGEST_HEADER = 2_000
MOST_VALUES = 100

# One value, or several of which a job may have any.
Texts = str | tuple[str, ...] | None
# The only ids that a change may touch, by source name. None allows every job that matches.
Among = Mapping[str | None, IdList] | None


class Verb(NamedTuple):
    doing: str
    done: str
    # The job states to which the change applies.
    states: frozenset[State]

    def summary(self, changes: Sequence["Matching"], error: str | None = None) -> str:
        """Report what some changes have done so far."""
        running = sum(each.running for each in changes)
        count = sum(each.changed for each in changes) - running
        parts = [f"{self.done} {counted(count, 'job')}."] * bool(count or not running)
        if running:
            parts.append(
                f"Asked {counted(running, 'running job')} to stop. A job whose handler does not "
                "stop may still complete."
            )
        if error:
            return " ".join([*parts, f"Then it stopped. {error}"]) if count or running else error
        return " ".join(parts)


CHANGES = {
    "retry": Verb("Retrying", "Retried", retrying(STORE, cancelled=True).states),
    "redrive": Verb("Redriving", "Redrove", redriving(STORE, None).states),
    "run_now": Verb("Bringing forward", "Brought forward", frozenset({"scheduled"})),
    "cancel": Verb("Cancelling", "Cancelled", cancelling(STORE, lambda queue, task: {}).states),
    "delete": Verb("Deleting", "Deleted", deleting(STORE).states),
}


@dataclass(frozen=True)
class Query:
    """The filters of `where`, and a few more. A field that is None matches every job."""

    state: Texts = None
    queue: Texts = None
    task: Texts = None
    group: Texts = None
    error: Texts = None
    schedule: Texts = None
    workflow: int | tuple[int, ...] | None = None
    failed_in: Texts = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    finished_after: datetime | None = None
    finished_before: datetime | None = None
    # Each is NAME=VALUE.
    header: Texts = None
    # Text in the task's name, the group, an error or the start of the data, in any case.
    search: Texts = None
    dead_letters: bool = False
    no_task: bool = False
    no_letter: bool = False
    ids: tuple[int, ...] | None = None
    # The external source that `ids` belong to, or None for Skiplock's own tables.
    source: str | None = None

    def __str__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value}
        parts = [
            name.replace("_", " ")
            + f" {listed([*map(str, values_of(value))], 20)}" * (value is not True)
            for name, value in given.items()
        ]
        return "; ".join(parts) or "all"


# `where` takes these as they are.
_AS_IN_WHERE = "state", *TIMES
# `where` takes one value for each of these.
_ONE_IN_WHERE = "queue", "task", "group", "error", "schedule", "workflow", "failed_in"
# The fields that take several values.
MULTI_VALUED = ("state", "search", "header", *_ONE_IN_WHERE)


def _search(option: str, value: object) -> str:
    if not (isinstance(value, str) and value.strip() and len(value) <= LONGEST_SEARCH):
        raise validation.refuse(option, f"some text of up to {LONGEST_SEARCH} characters", value)
    return value.lower()


def _header(option: str, value: object) -> str:
    if not (isinstance(value, str) and value.find("=") > 0 and len(value) <= LONGEST_HEADER):
        raise validation.refuse(option, "a name and a value, as in tenant=acme", value)
    return value


def _checked(query: Query, name: str) -> tuple[Any, ...] | None:
    """The distinct values of a field, in their stored form."""
    if (given := getattr(query, name)) is None:
        return None
    if not 0 < len(values := values_of(given)) <= MOST_VALUES:
        raise InvalidOption(f"{name} takes 1 to {MOST_VALUES} values, got {len(values):,}.")
    check = {**FILTER_CHECKS, "search": _search, "header": _header}[name]
    return tuple(sorted({check(name, value) for value in values}))


class Matching(Selection):
    """The jobs that a query finds. Another thread may watch `changed` grow during a change."""

    def __init__(self, client: MonitorClient, query: Query, censor: Censor) -> None:
        given = {name: getattr(query, name) for name in _AS_IN_WHERE}
        super().__init__(client, {k: v for k, v in given.items() if v is not None})
        self._query = query
        self.censor = censor
        self.client = client
        self._dropped = client.dropped
        self._progress: list[Position] = []
        self._searched = _checked(query, "search") or ()
        self._headers = _checked(query, "header") or ()
        searches = (
            Search(self._searched, self._has_text),
            Search(self._headers, self._has_header, ("j.headers",)),
        )
        if len(query.ids or ()) > MOST_IDS:
            raise InvalidOption(f"A change takes up to {MOST_IDS:,} ids at a time.")
        if query.source and query.source not in client.sources.external:
            raise validation.refuse("pgmq", "a pgmq queue that an app has declared", query.source)
        self.filter = self._filter = replace(
            self._filter,
            no_task=query.no_task,
            no_letter=query.no_letter,
            dead_letters=query.dead_letters,
            ids=query.ids and tuple(sorted({job_id("a job's id", each) for each in query.ids})),
            searches=tuple(each for each in searches if each.texts),
            **{name: _checked(query, name) for name in _ONE_IN_WHERE},
        )

    def _has_text(self, record: Record) -> bool:
        """Search only the redacted text, so that a search cannot be used to guess a secret."""
        shown = (text.lower() for text in self.censor.show(record).texts())
        return any(wanted in text for text in shown for wanted in self._searched)

    def _has_header(self, record: Record) -> bool:
        shown = self.censor.show(record).headers
        return any(f"{name}={value}" in self._headers for name, value in shown.items())

    def places(self) -> dict[str | None, Source]:
        """Return the sources that may have matching jobs, by name."""
        query, external = self._query, self._client.sources.external
        if query.source:
            return {query.source: external[query.source]}
        if query.ids is not None or query.workflow:
            return {None: STORE}
        queues = set(values_of(query.queue) or external) - self._dropped
        return {None: STORE, **{name: external[name] for name in external if name in queues}}

    def _sources(self) -> list[Source]:
        return list(self.places().values())

    def action(
        self, change: str, to: str | None = None, *, force: bool = False
    ) -> Callable[[Source], Action]:
        """Return what one of `CHANGES` does in each source. `to` is for a redrive."""
        match change:
            case "retry":
                return self._retrying(force)
            case "redrive":
                return self._redriving(to, force)
            case "cancel":
                return partial(cancelling, declared=self._client.task_policies)
            case "delete":
                return deleting
        due_now = self._editing({"delay": 0})
        return lambda source: replace(due_now(source), states=CHANGES[change].states)

    def change(
        self, change: str, among: Among, to: str | None = None, *, force: bool = False
    ) -> int:
        """Make one of `CHANGES`, and return how many jobs it changed."""
        action, before = self.action(change, to, force=force), self.changed
        for name, source in self.places().items():
            ids = None if among is None else among.get(name, IdList())
            if ids is not None and self.filter.ids is not None:
                ids = IdList(each for each in self.filter.ids if each in ids)
            self._progress.append(position := Position(among=ids))
            self._client.change(None, source.viewed(apply), self.filter, action(source), position)
        return self.changed - before

    def refused(self, change: str, *, force: bool = False) -> dict[int, str]:
        """Return why a change refuses jobs whose work was undone, among those named by id."""
        if change not in refusals.REVIVING or not (ids := self.filter.ids):
            return {}
        [source] = self.places().values()
        if change == "retry" and source is not STORE:
            return {}  # A message's id is not that of a job.
        found = self._client.run(source.viewed(records.get_many), ids, 1)
        found = [each for each in found if each.state in CHANGES[change].states]
        return self._client.run(refusals.read, found, change, force)

    @property
    def changed(self) -> int:
        return sum(each.changed for each in self._progress)

    @property
    def running(self) -> int:
        """How many of the changed jobs were running."""
        return sum(each.running for each in self._progress)

    def __str__(self) -> str:
        return str(self._query)
