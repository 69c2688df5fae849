"""Finding jobs, live or ended, by one filter and in order of id."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from skiplock.codecs.codebook import Codebook
from skiplock.db.connection import StoreConnection
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import CodecError
from skiplock.model.encryption import keyed_digests
from skiplock.model.record import ENDED, STATES, Origin, Record, State
from skiplock.store import records
from skiplock.store.metrics.statistics import LETTER
from skiplock.store.workflows import read as workflows

T = TypeVar("T", str, int)

PAGE = 1_000
# The page size when the filter must read payloads, each of which may be megabytes.
_SMALL_PAGE = 200
LAST_ID = 2**63 - 1


# How many characters of a payload a search reads.
SEARCHED = 10_000
# The filters by time.
TIMES = {
    "created_after": "j.created_at >=",
    "created_before": "j.created_at <",
    "finished_after": "j.finished_at >=",
    "finished_before": "j.finished_at <",
}


def values_of(field: T | tuple[T, ...] | None) -> tuple[T, ...]:
    """The values of a filter's field, any one of which a job may have. None has no values."""
    return () if field is None else field if isinstance(field, tuple) else (field,)


class Search(msgspec.Struct, frozen=True):
    """A text search. SQL finds the jobs that may match, and `confirm` makes the exact check."""

    texts: tuple[str, ...]
    confirm: Callable[[Record], bool]
    columns: tuple[str, ...] = (
        f"SUBSTR(j.payload, 1, {SEARCHED})",
        "j.task",
        "j.group_key",
        "j.errors",
    )

    @property
    def patterns(self) -> list[str]:
        # Other characters become wildcards: JSON may escape them or leave them out, or SQLite may
        # not know their case.
        return [re.sub("[^a-z0-9@.:-]+", "%", f"%{text.lower()}%") for text in self.texts]


def fingerprint(d: Dialect) -> str:
    """The fingerprint of the job's last error, which is the last value in the errors' JSON."""
    return f"SUBSTR({d.tail('j.errors', 19)}, 1, 16)"


class JobQuery(msgspec.Struct, frozen=True):
    codebook: Codebook
    states: frozenset[State] = STATES
    ids: tuple[int, ...] | None = None
    # Where a field is a tuple, a job matches if it has any of the values.
    queue: str | tuple[str, ...] | None = None
    task: str | tuple[str, ...] | None = None
    group: str | tuple[str, ...] | None = None
    digest: str | None = None
    workflow: int | tuple[int, ...] | None = None
    created_after: float | None = None
    created_before: float | None = None
    finished_after: float | None = None
    finished_before: float | None = None
    error: str | tuple[str, ...] | None = None
    dead_letters: bool = False
    # Match only jobs that name no task, and only jobs that have no dead letter.
    no_task: bool = False
    no_letter: bool = False
    searches: tuple[Search, ...] = ()
    # These are applied in Python, where a payload that is not JSON fails no statement.
    data: Mapping[str, Any] | None = None
    failed_in: str | tuple[str, ...] | None = None
    schedule: str | tuple[str, ...] | None = None

    @property
    def digests(self) -> list[str]:
        """Each form in which the unique key may be stored."""
        plain = self.digest
        return [plain, *keyed_digests(plain, self.codebook).values()] if plain else []

    @property
    def reads_jobs(self) -> bool:
        return self.data is not None or bool(self.failed_in or self.schedule or self.searches)

    def tables(self, d: Dialect) -> list[str]:
        return [d.job] * bool(self.states - ENDED) + [d.history] * bool(self.states & ENDED)

    def condition(self, d: Dialect, table: str) -> str:
        ended = table == d.history
        parts = ["TRUE"]
        possible = ENDED if ended else STATES - ENDED
        if (states := self.states & possible) != possible:
            names = ", ".join(f"'{state}'" for state in sorted(states))
            parts.append(f"{'j.state' if ended else records.live_state(d)} IN ({names})")
        for column, name in (("queue", "queue"), ("task", "task"), ("group_key", "group")):
            # A dead letter has its task in its origin.
            if getattr(self, name) is not None and not (name == "task" and self.failed_in):
                parts.append(f"j.{column} IN ({', '.join(map(d.text, self._placeholders(name)))})")
        if self.workflow is not None:
            its = f"(SELECT s.workflow FROM {d.step} AS s WHERE s.id = j.id)"
            parts.append(f"{its} IN ({', '.join(self._placeholders('workflow'))})")
        for name, comparison in TIMES.items():
            if getattr(self, name) is not None:
                parts.append(f"{comparison} {d.instant(f':{name}')}")
        if self.failed_in or self.schedule:
            parts.append("j.origin IS NOT NULL")
        if self.dead_letters:
            parts.append("j.origin LIKE :letter")
        if self.no_task:
            parts.append("j.task IS NULL")
        if self.no_letter and ended:
            parts.append("j.dead_letter IS NULL")
        if self.error:
            parts.append(f"{fingerprint(d)} IN ({', '.join(self._placeholders('error'))})")
        for place, search in enumerate(self.searches):
            patterns = [f":search{place}_{n}" for n in range(len(search.texts))]
            likes = (f"LOWER({each}) LIKE {name}" for name in patterns for each in search.columns)
            parts.append(f"({' OR '.join(likes)})")
        return " AND ".join(parts)

    def _placeholders(self, name: str) -> list[str]:
        """A placeholder for each value of a field."""
        return [f":{name}{n}" for n in range(len(values_of(getattr(self, name))))]

    def params(self, d: Dialect) -> dict[str, object]:
        lists: dict[str, Sequence[object]] = {
            name: [d.pack_text(text) for text in values_of(getattr(self, name))]
            for name in ("queue", "task", "group")
        }
        lists |= {"workflow": values_of(self.workflow), "error": values_of(self.error)}
        lists |= {f"search{place}_": each.patterns for place, each in enumerate(self.searches)}
        return {
            **{f"{name}{n}": each for name in lists for n, each in enumerate(lists[name])},
            **{name: getattr(self, name) for name in TIMES},
            "letter": LETTER,
        }

    async def sift(self, db: StoreConnection, ids: Sequence[int]) -> set[int]:
        return {record.id for record in await records.get_many(db, ids) if self._matches(record)}

    def _matches(self, record: Record) -> bool:
        origin = Origin.load(record.origin)
        if self.failed_in and next(iter(origin.queues), None) not in values_of(self.failed_in):
            return False
        if self.failed_in and self.task and origin.task not in values_of(self.task):
            return False
        if self.schedule and origin.schedule not in values_of(self.schedule):
            return False
        if not all(search.confirm(record) for search in self.searches):
            return False
        if self.data is None:
            return True
        try:
            return _contains(msgspec.json.decode(self.codebook.decode(record.payload)), self.data)
        except (CodecError, msgspec.DecodeError, UnicodeError, RecursionError):
            return False


def _contains(value: Any, part: Any) -> bool:
    if isinstance(part, dict) and isinstance(value, dict):
        return all(key in value and _contains(value[key], part[key]) for key in part)
    if isinstance(part, list) and isinstance(value, list):
        return all(any(_contains(item, wanted) for item in value) for wanted in part)
    return bool(value == part) and isinstance(value, bool) == isinstance(part, bool)


async def scan(
    db: StoreConnection,
    wanted: JobQuery,
    after: int | None,
    count: int,
    *,
    descending: bool = False,
) -> tuple[list[int], int | None]:
    """Up to `count` ids beyond `after`, and the id to resume from if there may be more."""
    d = db.dialect
    if not wanted.tables(d):
        return [], None
    count = _SMALL_PAGE if wanted.reads_jobs else count
    params = wanted.params(d) | {"after": after or (LAST_ID if descending else 0), "count": count}
    if (named := await _named(db, wanted)) is None and wanted.workflow:
        start = after or (LAST_ID if descending else 0)
        steps: list[int] = []
        for workflow in values_of(wanted.workflow):
            steps += await workflows.ids(db, workflow, start, count, descending)
        named = sorted(steps)
    if named is not None:
        # Send only one page of the ids. Otherwise paging through all would send each id many times.
        if descending:
            named = named[: bisect_left(named, after or LAST_ID)][: -count - 1 : -1]
        else:
            named = named[(start := bisect_right(named, after or 0)) : start + count]
        params["ids"] = d.pack_ids(named)
    beyond, order = ("<", "DESC") if descending else (">", "")
    parts = []
    for n, table in enumerate(wanted.tables(d)):
        source, by_id = (f"{table} AS j {d.by_id}", "TRUE") if named is None else d.by_ids(table)
        parts.append(
            f"""SELECT id FROM (
                    SELECT j.id FROM {source}
                    WHERE {by_id} AND j.id {beyond} :after AND {wanted.condition(d, table)}
                    ORDER BY j.id {order} LIMIT :count
                ) AS part{n}"""
        )
    # One statement, so that a job moving between the tables is seen in exactly one of them.
    rows = await db.execute(" UNION ALL ".join(parts), params)
    ids = sorted([row[0] for row in rows], reverse=descending)[:count]
    passed = ids if named is None else named
    resume = passed[-1] if len(passed) == count else None
    if ids and wanted.reads_jobs:
        kept = await wanted.sift(db, ids)
        ids = [job_id for job_id in ids if job_id in kept]
    return ids, resume


async def last_id(db: StoreConnection) -> int:
    """The highest id of any job, or 0."""
    d = db.dialect
    [row] = await db.execute(
        f"SELECT (SELECT MAX(id) FROM {d.job} AS j), (SELECT MAX(id) FROM {d.history} AS j)"
    )
    return int(max(each or 0 for each in row))


async def _named(db: StoreConnection, wanted: JobQuery) -> Sequence[int] | None:
    if wanted.digest is None:
        return wanted.ids
    d = db.dialect
    rows = await db.execute(
        f"SELECT j.job FROM {d.by_keys(d.unique_key, 'digest')}", {"keys": d.pack(wanted.digests)}
    )
    return sorted({job_id for (job_id,) in rows if wanted.ids is None or job_id in wanted.ids})


async def find(
    db: StoreConnection, wanted: JobQuery, after: int | None, count: int, descending: bool
) -> list[Record]:
    found: list[Record] = []
    while len(found) < count:
        ids, resume = await scan(db, wanted, after, count - len(found), descending=descending)
        page = await records.get_many(db, ids) if ids else []
        # A job may have changed state between the two reads.
        found += [each for each in page[:: -1 if descending else 1] if each.state in wanted.states]
        if (after := resume) is None:
            break
    return found[:count]


async def count(db: StoreConnection, wanted: JobQuery) -> int:
    d = db.dialect
    if wanted.reads_jobs or wanted.digest or wanted.workflow or wanted.ids is not None:
        ids, after = await scan(db, wanted, None, PAGE)
        total = len(ids)
        while after:
            ids, after = await scan(db, wanted, after, PAGE)
            total += len(ids)
        return total
    counts = [
        f"(SELECT COUNT(*) FROM {table} AS j WHERE {wanted.condition(d, table)})"
        for table in wanted.tables(d)
    ]
    return int((await db.execute(f"SELECT {' + '.join(counts) or 0}", wanted.params(d)))[0][0])
