"""Finding the jobs that an action would change, with no lock and no write."""

from typing import NamedTuple

from skiplock.db.connection import StoreConnection
from skiplock.model.record import Record
from skiplock.store import records
from skiplock.store.bulk import Action
from skiplock.store.queries.filters import PAGE, JobQuery, scan

# Larger than the page of a bulk action, since a preview reads only ids and holds no lock.
IDS_PER_READ = 20_000


class Candidates(NamedTuple):
    ids: list[int]
    # How many other jobs match the filter, but cannot take the action.
    unsuited: int
    # The id to resume from, or None at the end.
    resume: int | None


async def page(db: StoreConnection, wanted: JobQuery, action: Action, after: int) -> Candidates:
    """The candidates beyond `after`. `wanted` must have only states that the action applies to."""
    ids, resume = await scan(db, wanted, after, IDS_PER_READ)
    unsuited: set[int] = set()
    if action.suits:
        for start in range(0, len(ids), PAGE):
            if found := await _doubtful(db, wanted, ids[start : start + PAGE]):
                unsuited |= {each.id for each in found}
                unsuited -= {each.id for each in await action.suits(db, found)}
    return Candidates([each for each in ids if each not in unsuited], len(unsuited), resume)


async def _doubtful(db: StoreConnection, wanted: JobQuery, ids: list[int]) -> list[Record]:
    """Read the steps and dead letters, which have an origin, and the jobs that have a dead letter.

    `suits` is called only for these, because reading every job would take several times as long.
    """
    found = []
    for table in wanted.tables(db.dialect):
        has_letter = "j.dead_letter IS NOT NULL" if table == db.dialect.history else "FALSE"
        found += await records.lock(
            db, ids, "", f"(j.origin IS NOT NULL OR {has_letter})", table=table
        )
    return found
