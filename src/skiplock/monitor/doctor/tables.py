"""Checks that the tables are as the migrations left them."""

import re
from collections.abc import Iterator

from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import SchemaError
from skiplock.monitor.doctor.exam import Exam, Verdict, Verdicts
from skiplock.monitor.words import listed
from skiplock.store import job_ids, migrate
from skiplock.store.queries import diagnosis

_TABLE = re.compile(r"(?:CREATE TABLE(?: IF NOT EXISTS)?|ALTER TABLE| ON) (\S+)\s+(?:\(|ADD )")
_INDEX = re.compile(r"INDEX (?:IF NOT EXISTS )?(\w+) ")


def _versions(exam: Exam) -> tuple[int, int]:
    # Not from information_schema, where MySQL shows a forbidden table as a missing one.
    try:
        return exam.run(migrate.recorded)
    except SchemaError:
        return 0, 0


def schema(exam: Exam) -> Verdicts:
    (found, needed), known = _versions(exam), len(migrate.scripts(exam.dialect))
    versions = f"The tables are at version {found}, and this release needs {known}."
    if not found:
        yield Verdict(
            "problem",
            f"Skiplock's tables, such as {exam.dialect.job}, have not been made.",
            "Run `skiplock migrate`, or give the app's --schema and --prefix.",
        )
    elif found < known:
        yield Verdict("problem", versions, "Run `skiplock migrate`.")
    elif needed > known:
        yield Verdict("problem", versions, "Upgrade the skiplock package.")
    else:
        yield Verdict("ok", f"Version {found}.")


def _expected(d: Dialect, version: int) -> Iterator[tuple[str, str]]:
    """Yield the table and the name of each index that the migrations make."""
    for script in migrate.scripts(d)[:version]:
        for statement in script.statements:
            if table := _TABLE.search(statement):
                keys = [diagnosis.PRIMARY] * ("PRIMARY KEY" in statement)
                yield from ((table[1], name) for name in keys + _INDEX.findall(statement))


def indexes(exam: Exam) -> Verdicts:
    version, needed = _versions(exam)
    if not 0 < needed <= len(migrate.scripts(exam.dialect)):
        yield Verdict("unchecked", "It needs tables of a version that this release knows.")
        return
    expected, found = list(_expected(exam.dialect, version)), exam.run(diagnosis.indexes)
    if invalid := [f"{key[1]} on {key[0]}" for key in expected if found.get(key) is False]:
        remedy = "Rebuild with REINDEX INDEX CONCURRENTLY."
        yield Verdict("problem", f"Invalid: {listed(invalid)}.", remedy)
    missing: dict[str, None] = {}
    for table, name in (key for key in expected if key not in found):
        try:
            exam.rows(f"SELECT 1 FROM {table} LIMIT 0")  # Raises if we only lack privileges.
            missing[f"{name} on {table}"] = None
        except SchemaError:
            missing[f"the table {table}"] = None
    if missing:
        remedy = "Create what is missing as `skiplock migrate --sql` does."
        yield Verdict("problem", f"Missing: {listed(list(missing))}.", remedy)
    yield Verdict("ok", f"All {len(expected)} are in place.")


def ids(exam: Exam) -> Verdicts:
    d = exam.dialect
    if highest := exam.run(job_ids.behind):
        statements = "; ".join(job_ids.remedy(d, highest))
        yield Verdict("problem", job_ids.cause(d, highest), f"Start a worker, or run: {statements}")
    yield Verdict("ok", "No id is known to be given out twice.")


CHECKS = (schema, indexes, ids)
