"""The audit of durable functions notices harm that is done on purpose to a real run."""

import threading
from contextlib import closing

import pytest

from tests.soak import tables
from tests.soak.audit import read_stories
from tests.soak.durable.audit import VIOLATIONS, DurableAudit
from tests.soak.durable.callers import Caller
from tests.soak.durable.scripts import Action, Script
from tests.soak.excuses import Excuses
from tests.soak.record import Record
from tests.support.servers import connect, execute
from tests.support.waiting import until

pytestmark = pytest.mark.slow

GOOD, STEP, BOOK, DOOMED, SLEEP, RECEIVE, EMIT, UNUSED, BAD, FIRST, SECOND = range(1, 12)


def compensation(key):
    return Action(100 + key, "on_failure", jobs=[Action(key, "book")])


SCRIPTS = [
    Script(
        GOOD,
        "durable_async",
        [
            Action(STEP, "compute"),
            Action(BOOK, "book", retry_after=0.01),
            Action(DOOMED, "doomed"),
            Action(SLEEP, "sleep", 0.05),
            # It gets the serial numbers 1, 3 and 4, since the second send is rolled back.
            Action(RECEIVE, "receive", moments=["before"] * 3),
            Action(EMIT, "emit"),
            compensation(UNUSED),
        ],
        "return",
    ),
    Script(BAD, "durable_plain", [compensation(FIRST), compensation(SECOND)], "fail"),
]


def note(name, key, detail="", at=4e9):
    return lambda lines: [*lines, f"{at} 1 {name} {key} {detail}"]


def edit(*changes):
    def apply(lines):
        for old, new in changes:
            lines = [line.replace(old, new) for line in lines]
        return lines

    return apply


def early(name, key):
    return lambda lines: [f"0 1 {name} {key} 1", *lines]


def of_job(key):
    return f"json_extract(payload, '$.key') = {key}"


def of_step(key):
    return f"json_extract(arguments, '$.key') = {key}"


def received(place, serial):
    return f"received {RECEIVE} {place} {RECEIVE} {serial}"


# Each is a violation, its key, and a statement or a change to the record's lines.
HARMS = [
    ("lost", GOOD, f"DELETE FROM skiplock_history WHERE {of_job(GOOD)}"),
    ("lost", STEP, f"DELETE FROM skiplock_job_record WHERE {of_step(STEP)}"),
    ("ghost", GOOD, note("withdrawn", GOOD)),
    ("wrong function result", GOOD, f"UPDATE skiplock_history SET result = 0 WHERE {of_job(GOOD)}"),
    ("step ran after its record", STEP, note("attempt", STEP, "2 2")),
    ("step ran after its record", STEP, note("attempt", STEP, "1 1")),
    (
        "step returned before its record",
        STEP,
        f"UPDATE skiplock_job_record SET claim = 2 WHERE {of_step(STEP)}",
    ),
    ("unexplained repeat", STEP, note("start", STEP, 1)),
    ("unexplained repeat", GOOD, note("start", GOOD, 1)),
    ("doubled effect", BOOK, f"INSERT INTO ledger VALUES ({BOOK})"),
    ("doubled effect", FIRST, f"INSERT INTO ledger VALUES ({FIRST})"),
    ("missing effect", BOOK, f"DELETE FROM ledger WHERE entry = {BOOK}"),
    ("uncommitted effect", DOOMED, f"INSERT INTO ledger VALUES ({DOOMED})"),
    ("sleep ended early", SLEEP, early("woke", SLEEP)),
    ("signal lost", RECEIVE, note("signal", RECEIVE, "5 acknowledged")),
    ("signal received twice", RECEIVE, edit((received(1, 3), received(1, 1)))),
    ("ghost signal", RECEIVE, edit((received(1, 3), received(1, 2)))),
    (
        "signals out of order",
        RECEIVE,
        edit((received(0, 1), received(1, 1)), (received(1, 3), received(0, 3))),
    ),
    ("signal changed in a replay", RECEIVE, note("received", RECEIVE, f"0 {RECEIVE} 3")),
    ("wrong updates", GOOD, "DELETE FROM skiplock_job_record WHERE skiplock_name LIKE 'u%2'"),
    ("wrong updates", GOOD, note("watched", GOOD, f'[1, "value", [{EMIT}, 0]]')),
    ("compensation missed", FIRST, f"DELETE FROM skiplock_history WHERE {of_job(FIRST)}"),
    ("needless compensation", UNUSED, note("start", UNUSED, 1)),
    ("compensations out of order", FIRST, early("start", FIRST)),
]


def violations(url, record):
    stories, _ = read_stories(url, record)
    return set(DurableAudit(url, stories, Excuses([], [], stories, 10)).judge())


@pytest.mark.only("sqlite")
def test_the_audit_notices_each_kind_of_harm_to_a_durable_function(jobs, fleet, url, sql, tmp_path):
    sql("CREATE TABLE ledger (entry integer)")
    record = Record(fleet.record)
    with closing(Caller(url, None, None, record, threading.Event())) as caller:
        for script in SCRIPTS:
            caller.offer(script)
    fleet.worker(app="tests.support.apps.durable")
    until(lambda: not tables.has_work_left(url, ()))
    assert violations(url, record) == set()
    # A snooze by an earlier claim is not a failure of the step's first attempt.
    sql(f"""INSERT INTO skiplock_job_record
                (job, claim, began, written_at, skiplock_name, title, arguments, value)
            SELECT job, 0, began, written_at, 'a/0/0', title, arguments, '{{"due_at": 1}}'
            FROM skiplock_job_record WHERE {of_step(STEP)}""")
    assert violations(url, record) == set()
    sql("DELETE FROM skiplock_job_record WHERE claim = 0 AND skiplock_name = 'a/0/0'")

    assert {violation for violation, _, _ in HARMS} >= set(VIOLATIONS)
    for number, (violation, key, harm) in enumerate(HARMS):
        copy, lines = f"sqlite:///{tmp_path}/{number}.db", fleet.record.read_text().splitlines()
        with closing(connect(url)) as original, closing(connect(copy)) as target:
            original.backup(target)
        if isinstance(harm, str):
            execute(copy, harm)
        else:
            lines = harm(lines)
        (path := tmp_path / f"{number}.record").write_text("\n".join([*lines, ""]))
        assert (violation, key) in violations(copy, Record(path))
