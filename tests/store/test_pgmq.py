"""What is particular to pgmq queues. The worker's own tests run on them too, marked `pgmq`."""

import asyncio
import base64
import json
import threading
import time
from bisect import bisect
from collections import Counter
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import pytest
from pgmq import PGMQueue, install_pgmq_from_sql
from psycopg.errors import StatementTooComplex

from skiplock import (
    Fail,
    InvalidOption,
    InvalidPayload,
    Job,
    JobNotFound,
    Original,
    Pgmq,
    Rate,
    Retry,
    SchemaError,
    Skiplock,
    Transaction,
    UsageError,
    current_job,
)
from skiplock.codecs import MessagePack, Raw
from skiplock.store.pgmq import read
from skiplock.store.pgmq.tables import PgmqTables
from skiplock.testing import Kit
from tests.cli.test_doctor import report, says
from tests.support.libraries import MODES, done, driven, in_tiers, libraries, styled
from tests.support.on_pgmq import OnPgmq, app_for
from tests.support.proxy import Proxy
from tests.support.servers import fresh_database
from tests.support.waiting import until
from tests.worker.test_transactions import looped, run, sources

pytestmark = pytest.mark.only("postgresql")

DAY = 86_400
LARGE_ERROR = json.dumps(
    [
        {
            "attempt": 1,
            "at": "2030-01-01T00:00:00Z",
            "type": "E",
            "message": "",
            "traceback": "x" * 600_000,
        }
    ]
)
TWICE = Retry(2, delay=0)


@dataclass
class Order:
    id: int


@pytest.fixture
def theirs(url):
    """pgmq's own client, on a database where it has installed pgmq."""
    install_pgmq_from_sql(conn_string=url)
    client = PGMQueue(conn_string=url, init_extension=False)
    yield client
    client.pool.close()


@pytest.fixture
def app(make_app):
    return make_app()


def drain(app, **options):
    worker = app.worker(**options)
    worker.run(until_idle=True)
    return worker.counts


def test_we_work_what_pgmqs_client_plain_sql_and_apalis_send(app, theirs, sql):
    for name in ("orders", "numbers", "emails"):
        theirs.create_queue(name)
        app.queue(name, source="pgmq")
    seen = []

    @app.handler("orders")
    def ship(job: Job[Order]) -> None:
        seen.append((job.data, job.headers, job.group))

    @app.handler("numbers")
    async def double(job: Job[int]) -> int:
        return 2 * job.data

    @app.task(queue="emails")
    def welcome(user_id: int, locale: str = "en") -> str:
        return f"{user_id} {locale}"

    theirs.send("orders", {"id": 1})
    theirs.send("orders", {"id": 2}, headers={"trace": "t", "n": 5, "x-pgmq-group": "acme"})
    sql("""SELECT pgmq.send('numbers', '42', CAST('{}' AS jsonb))""")
    email = theirs.send("emails", {"user_id": 7})
    assert drain(app, concurrency=1) == {"completed": 4}

    assert seen == [(Order(1), {}, None), (Order(2), {"trace": "t", "n": "5"}, "acme")]
    assert (app.get(1, queue="numbers").result, welcome.handle(email).result(0)) == (84, "7 en")
    assert sql("SELECT message, read_ct FROM pgmq.a_orders WHERE msg_id = 1") == [({"id": 1}, 1)]


def test_pgmqs_client_reads_what_we_send(app, theirs):
    app.queue("out", source="pgmq")
    app.queue("blobs", source="pgmq", codec=Raw())

    @app.task(queue="out")
    def welcome(user_id: int) -> None: ...

    handles = [
        app.send("out", Order(1)),
        welcome.using(headers={"trace": "t"}, group="acme", retry=TWICE).enqueue(7),
    ]
    app.send("out", Order(2), delay=3600)
    app.send("blobs", b"\x00\xff")

    plain, task = theirs.read_batch("out", batch_size=10)
    assert [plain.msg_id, task.msg_id] == [each.id for each in handles]
    assert (plain.message, plain.headers, task.message) == ({"id": 1}, {}, {"user_id": 7})
    assert set(map(type, task.headers.values())) == {str}
    wanted = {"trace": "t", "x-pgmq-group": "acme", "skiplock-task": "welcome"}
    assert wanted.items() <= task.headers.items()
    assert base64.b64decode(theirs.read("blobs").message) == b"\x00\xff"

    assert handles[0].get().state == "running"
    theirs.archive("out", plain.msg_id)
    assert handles[0].result(0) is None


@pytest.mark.slow
def test_1000_messages_of_a_mixed_case_queue_are_each_archived_once_under_kills(
    theirs, fleet, url, sql
):
    theirs.create_queue("MyQueue")
    fleet.app = app_for(OnPgmq(["MyQueue"]), url)
    fleet.app.queue("MyQueue").override(retry=Retry(3, delay=0))
    naps = [{"key": key, "seconds": 0.05} for key in range(1_000)]
    theirs.send_batch("MyQueue", naps, headers=[{"skiplock-task": "nap"}] * len(naps))
    bad = [
        theirs.send("MyQueue", body, headers={"skiplock-task": "nap"})
        for body in ({"key": -1, "seconds": "long"}, "no arguments")
    ]
    for progress in (100, 400):
        doomed = fleet.worker("--lease=1", "-c50", "-qMyQueue")
        fleet.wait_for(progress)
        doomed.kill()
    fleet.worker("--lease=1", "-c50", "-qMyQueue")
    until(lambda: sql("SELECT count(*) FROM pgmq.q_myqueue") == [(0,)], 60)

    archived = "SELECT headers ->> 'skiplock-state', count(*) FROM pgmq.a_myqueue GROUP BY 1"
    assert dict(sql(archived)) == {None: 1_000, "failed": 2}
    assert {event.key for event in fleet.events("end")} == set(range(1_000))
    assert max(fleet.starts().values()) > 1, "no kill caught a job half done"
    with closing(fleet.app):
        assert [fleet.app.get(id, queue="MyQueue").attempt for id in bad] == [1, 1]


@pytest.mark.parametrize("fails", [False, True])
def test_an_outcome_is_not_written_once_another_has_read_the_message(app, theirs, sql, fails):
    app.queue("default", source="pgmq")

    @app.task
    def overtaken() -> None:
        theirs.set_vt("default", current_job().id, 0)
        theirs.read("default", vt=3600)
        current_job().worker.stop()
        if fails:
            raise OSError

    overtaken.enqueue()
    app.worker(lease=60).run()
    left = (
        "SELECT read_ct, headers ->> 'skiplock-errors', vt > now() + '30 min' FROM pgmq.q_default"
    )
    assert sql(left) == [(2, None, True)]


def test_a_read_whose_reply_is_lost_is_made_again_with_no_attempt_spent(make_app, url):
    with Proxy(url) as proxy:
        app = make_app(proxy.url)
        app.queue("default", source="pgmq")
        handle = app.task(lambda: current_job().attempt, name="attempt").enqueue()
        proxy.lose_reply(b"WITH taken AS")
        with app.worker(lease=1):
            assert handle.result(30) == 1
        assert handle.get()._record.times_claimed == 2


def test_a_live_workers_message_is_left_to_it_though_a_lock_let_it_show(app, sql):
    app.queue("default", source="pgmq", ordered=True, failure_blocks=False)
    starts, release = [], threading.Event()

    @app.task
    def long(name: str) -> None:
        starts.append(name)
        release.wait(30)

    app.connect()
    long.using(connection=(late := sql.connect())).enqueue("late")
    handle = long.enqueue("first")
    with app.worker(lease=1), app.worker(lease=1):
        until(lambda: starts)
        handle.cancel(connection=(locker := sql.connect()))
        until(lambda: sql("SELECT 1 FROM pgmq.q_default WHERE vt < now() - interval '0.2 s'"))
        late.commit()
        time.sleep(0.3)
        locker.rollback()
        time.sleep(0.5)
        assert (starts, handle.get().state) == (["first"], "running")
        release.set()


def test_a_long_job_stays_hidden_and_others_run_though_another_queue_is_locked(app, theirs, sql):
    started, release = [], threading.Event()

    def work(long: bool) -> None:
        if long:
            started.append(current_job().queue)
            release.wait(30)

    for name in "ab":
        app.queue(name, source="pgmq")
    a, b = (app.task(work, name=name, queue=name) for name in "ab")
    held = app.enqueue_many([a.prepare(True), b.prepare(True)])
    with app.worker(lease=2):
        until(lambda: len(started) == 2)
        (locker := sql.connect()).execute("LOCK TABLE pgmq.q_a")
        assert not theirs.read_with_poll("b", max_poll_seconds=3)
        release.set()
        for queue in ("b", "own"):
            b.using(queue=queue).enqueue(False).result(10)
        locker.rollback()
        assert [each.result(20) for each in held] == [None, None]
    assert sorted(started) == ["a", "b"]


def test_an_old_outcome_does_not_settle_a_new_message_with_its_id(app, sql):
    app.queue("default", source="pgmq")
    gates = {name: threading.Event() for name in ("zero", "old", "new")}

    @app.task(retry=Retry(2, delay=0))
    def work(name: str) -> None:
        gates[name].wait(30)
        if name == "new":
            raise Fail

    gates["zero"].set()
    with app.worker(lease=60) as worker:
        work.enqueue("zero").result(20)
        handles = []
        for name in ("old", "new"):
            sql("TRUNCATE pgmq.q_default RESTART IDENTITY")
            handles.append(work.enqueue(name))
            until(lambda: app.where(state="running").count())
        gates["old"].set()
        until(lambda: app.workers()[0].running == 1)
        gates["new"].set()
        until(lambda: worker.counts["failed"])
    assert [(job.id, job.state, job.data) for job in app.where()] == [
        (1, "failed", {"name": "new"})
    ]


def test_an_abandoned_message_of_a_paused_queue_can_be_cancelled(app, sql):
    queue = app.queue("default", source="pgmq")
    handle = app.task(lambda: None, name="work").enqueue()
    sql("SELECT pgmq.read('default', 0, 1)")
    queue.pause()
    assert (drain(app), handle.get().state, handle.cancel()) == ({}, "ready", True)
    assert handle.get().state == "cancelled"


def test_a_role_that_owns_nothing_works_without_the_trigger_or_its_dead_letters(
    app, make_app, url, sql
):
    role = f"worker_{url[-8:]}"
    limited = make_app(url.replace("postgres@", f"{role}@"))
    for each in (app, limited):
        each.queue("default", source=Pgmq(notify=True), dead_letter="dead")
        each.queue("dead", source="pgmq")
    app.connect()
    sql(f"CREATE ROLE {role} LOGIN")
    sql(f"GRANT USAGE ON SCHEMA pgmq, skiplock TO {role}")
    for tables in ("ALL TABLES IN SCHEMA skiplock", "pgmq.q_default, pgmq.a_default"):
        sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role}")
    sql("SELECT pgmq.disable_notify_insert('default')")

    task = limited.task(lambda n: 1 / n, name="divide", retry=Retry(1))
    failed, fine = limited.enqueue_many(map(task.prepare, (0, 1)))
    drain(limited, queues=["default"])
    assert (fine.result(0), failed.get().state, failed.get().dead_letter) == (1, "failed", None)


def test_odd_messages_harm_no_other(app, theirs, sql):
    app.queue("odd", source="pgmq", retry=TWICE).stats()
    seen = {}

    @app.handler("odd")
    def take(job: Job[Any]) -> None:
        if job.attempt == 1:
            raise OSError
        seen[job.id] = job.data, job.headers

    marks = dict.fromkeys(("failures", "starts", "deadline", "errors", "origin", "state"), "x")
    forged = {f"skiplock-{name}": value for name, value in (marks | {"settled": "1"}).items()}
    cases = [
        (None, None, (None, {})),
        ('"skiplock:raw:AAAA"', "null", ("skiplock:raw:AAAA", {})),
        ("[1]", "[2]", ([1], {"headers": "[2]"})),
        ("1", '{"a": null, "b": {"c": 1}}', (1, {"a": "null", "b": '{"c": 1}'})),
        ("2", json.dumps(forged), (2, {})),
    ]
    for body, headers, _ in cases:
        sql("SELECT pgmq.send('odd', CAST(%s AS jsonb), CAST(%s AS jsonb))", [body, headers])
    sql("SELECT pgmq.send('odd', '0', CAST('infinity' AS timestamptz))")
    assert drain(app) == {"retried": 5, "completed": 5}
    assert [seen[id] for id in sorted(seen)] == [wanted for *_, wanted in cases]
    assert Counter(job.state for job in app.where()) == {"completed": 5, "scheduled": 1}
    assert app.get(6, queue="odd").run_at.year > 8000

    for name, text in (("origin", "[" * 5_000), ("errors", "[" * 5_000), ("errors", LARGE_ERROR)):
        theirs.send("odd", 3, headers={f"skiplock-{name}": text.replace("[[", '{"x":[[', 1)})
    assert drain(app) == {"retried": 3, "completed": 3}


def deepest_that_pgmq_takes(sql):
    def is_refused(depth):
        try:
            sql("SELECT pg_column_size(CAST(%s AS jsonb))", ["[" * depth + "]" * depth])
        except StatementTooComplex:
            return True
        return False

    depth = bisect(range(1, 200_000), False, key=is_refused)
    return "[" * depth + "]" * depth


@pytest.mark.parametrize("order", [{}, {"ordered": True, "failure_blocks": False}], ids=str)
def test_a_message_that_cannot_be_read_fails_alone_and_says_why(app, sql, order):
    queue = app.queue("odd", source="pgmq", retry=TWICE, **order)
    app.handler("odd")(lambda job: job.headers)
    app.connect()
    # A few kilobytes as jsonb, and over a gigabyte as text.
    vast, deep = "[" + ",".join(["1e131071"] * 9_000) + "]", deepest_that_pgmq_takes(sql)
    names = "x-pgmq-group", "skiplock-task", "skiplock-settled", "skiplock-errors", "theirs"
    unreadable = [(vast, None), (vast.replace("1e131071", "0e-16383"), None), (deep, None)]
    unreadable += [("1", vast), ("1", deep), *(("1", f'{{"{name}": {vast}}}') for name in names)]
    step = {"skiplock-origin": json.dumps({"workflow": 1, "step": [10**30, 1]})}
    others = [("1e131071", None), ("1", '{"n": 1e131071}'), ("1", json.dumps(step)), ("1", None)]
    for message in unreadable + others:
        sql("SELECT pgmq.send('odd', CAST(%s AS jsonb), CAST(%s AS jsonb))", message)
    assert len(list(queue.where())) == queue.stats().ready == len(unreadable + others)

    drain(app)
    *failed, too_large, whole, forged, plain = queue.where()
    assert {job.state for job in [*failed, too_large]} == {"failed"}
    assert all("1,000 deep, or take over 64 MiB" in job.errors[-1].message for job in failed)
    assert "out of range" in too_large.errors[-1].message
    assert (len(whole.result["n"]), forged.state, plain.state) == (131_072, *["completed"] * 2)
    assert queue.where(data={"n": 1}).count() == 0
    assert sql("SELECT jsonb_array_length(message) FROM pgmq.a_odd WHERE msg_id = 1") == [(9_000,)]


@pytest.mark.slow
def test_the_most_numbers_that_can_be_enqueued_are_claimed_in_time(app):
    app.queue("default", source="pgmq")
    app.handler("default")(lambda job: len(job.data))
    lists = [1] * 1_000_000, [2**2048] * 6_000, [10**309] * 13_000
    handles = [app.send("default", each) for each in lists]
    drain(app)
    assert [each.result(0) for each in handles] == list(map(len, lists))


def test_a_redrive_does_not_run_a_message_without_its_headers(app, sql):
    dead = app.queue("dead", source="pgmq")
    app.queue("odd", source="pgmq", retry=Retry(attempts=1), dead_letter="dead")
    app.handler("odd")(lambda job: None)
    app.connect()
    sql("SELECT pgmq.send('odd', '1', CAST(%s AS jsonb))", [deepest_that_pgmq_takes(sql)])
    drain(app)
    assert dead.where().redrive() == 1
    drain(app)
    assert dead.stats().dead_letters == 1


def test_a_claim_counts_numbers_at_their_written_length(app, sql):
    app.queue("default", source="pgmq").stats()
    for padding in ("", "x" * 5_000):
        body = f'["{padding}", 1e131071, 1e131071]'
        sql("SELECT pgmq.send_batch('default', array_fill(CAST(%s AS jsonb), '{4}'))", [body])
    tables, terms = (
        app._database.sources.external["default"].tables,
        read.ClaimFilter(1, [], None),
    )
    claim = partial(app._database.run, read.claim, tables, terms, 0, 100, 500_000, 60)
    assert [len(claim()) for _ in range(4)] == [2] * 4


def test_values_come_back_as_they_were_or_are_refused(app):
    app.queue("default", source="pgmq")
    app.queue("packed", source="pgmq", codec=MessagePack())
    values = [1e23, -1.5e300, 1e-7, 2.0, 10**30, "1e23", 'a"1e5,', "\\u0000", "skiplock:json:MQ=="]
    for value in (*values, values, {"k": 1e16}):
        back = app.send("default", value).get().data
        assert repr(back) == repr(value)
        bulk = app.enqueue_many(app.prepare("default", each) for each in (0, value, 0))
        assert repr(bulk[1].get().data) == repr(value)
    for value in ("\0", {"\\\0": 1}):
        with pytest.raises(InvalidPayload, match="U\\+0000"):
            app.send("default", value)
        assert app.send("packed", value).get().data == value
    for headers in ({"skiplock-task": "x"}, {"a": "\0"}):
        with pytest.raises(InvalidOption, match="pgmq"):
            app.send("default", 1, headers=headers)


def test_a_limit_is_refused_where_it_is_declared_or_overridden(app, make_app):
    limits = {"concurrency": 1, "rate": Rate(1), "fair": True, "ordered": True}
    limits |= {"group_concurrency": {"a": 1}, "group_rate": Rate(1)}
    app.queue("stored", source="pgmq").stats()
    for name, value in limits.items():
        with pytest.raises(InvalidOption, match="pgmq"):
            app.queue(name, source="pgmq", **{name: value})
        with pytest.raises(InvalidOption, match="pgmq"):
            make_app().queue("stored").override(**{name: value})


@pytest.mark.parametrize("option", [{"priority": 1}, {"unique": True}, {"retention": 60}], ids=str)
def test_what_a_message_cannot_carry_is_refused_for_a_task_and_a_job(app, option):
    words = f"pgmq queue.*{next(iter(option))}"
    early = app.task(lambda: None, name="early", queue="later", **option)
    with pytest.raises(InvalidOption, match=words):
        app.queue("later", source="pgmq")
    app.queue("q", source="pgmq")
    with pytest.raises(InvalidOption, match=words):
        app.task(lambda: None, name="late", queue="q", **option)
    with pytest.raises(InvalidOption, match=words):
        early.using(queue="q").enqueue()
    with pytest.raises(InvalidOption, match=words):
        app.enqueue_many([app.prepare("q", 1), app.prepare("q", 1, **option)])
    assert app.where().count() == 0


def test_other_mistakes_are_named(app, make_app, tmp_path):
    with pytest.raises(InvalidOption, match="needs PostgreSQL"):
        Skiplock(f"sqlite:///{tmp_path}/jobs.db").queue("q", source="pgmq")
    for name in ("a'b", 'a"b', "a:b", "a--b", "x" * 48):
        with pytest.raises(InvalidOption, match="pgmq queue's name"):
            app.queue(name, source="pgmq")
    queue = app.queue("q", source="pgmq")
    with pytest.raises(InvalidOption, match="the same queue as 'q'"):
        app.queue("Q", source="pgmq")
    with pytest.raises(UsageError, match="no fetch"):
        queue.fetch()
    with pytest.raises(InvalidOption, match="priority"):
        app.send("q", 1).update(priority=1)
    for home, dead in (("q", "own"), ("own", "q")):
        with pytest.raises(InvalidOption, match="stay in their source"):
            app.send(home, 1, dead_letter=dead)
    other = make_app()
    other.queue("r", source="pgmq", dead_letter="undeclared")
    with pytest.raises(InvalidOption, match="stay in their source"):
        other.connect()


def test_equal_ids_in_different_sources_are_never_confused(app):
    names = ("a", "b", "own")
    for name in names[:2]:
        app.queue(name, source="pgmq")
    together = threading.Barrier(3, timeout=20)

    def work() -> str:
        job = current_job()
        if job.attempt == 1:
            together.wait()
            if job.queue == "b":
                raise OSError
        return job.queue

    tasks = [app.task(work, name=name, queue=name, retry=TWICE) for name in names]
    handles = app.enqueue_many(task.prepare() for task in tasks)
    assert ([each.id for each in handles], len(set(handles))) == ([1, 1, 1], 3)
    for call in (app.get, app.cancel, lambda id: app.where(ids=[id])):
        with pytest.raises(InvalidOption, match="queue="):
            call(1)
    assert drain(app) == {"completed": 3, "retried": 1}
    assert tuple(each.result(0) for each in handles) == names
    assert tuple(task.handle(1).result(0) for task in tasks) == names
    assert [app.get(1, queue=name).attempt for name in names] == [1, 2, 1]
    assert len({each.get().idempotency_key for each in handles}) == 3

    waiting = app.send("own", 1)
    assert not app.cancel(waiting.id, queue="undeclared")
    assert not app.handle(waiting.id, queue="undeclared").update(delay=5)
    with pytest.raises(JobNotFound, match="in 'undeclared'"):
        app.get(waiting.id, queue="undeclared")


def test_a_write_to_several_sources_is_all_or_none(app, sql):
    app.queue("a", source="pgmq").stats()
    sql("ALTER TABLE pgmq.q_a ADD CHECK (message <> '2')")
    with pytest.raises(Exception, match="check constraint"):
        app.enqueue_many([app.prepare("own", 1), app.prepare("a", 1), app.prepare("a", 2)])
    assert app.where().count() == 0


def test_a_job_from_a_process_that_does_not_declare_the_source_still_runs(app, make_app):
    app.queue("default", source="pgmq")
    app.task(lambda: "ran", name="work")
    handle = make_app().send("default", {}, task="work")
    app.send("default", {}, task="work")
    assert app.queue("default").stats().ready == 2
    drain(app)
    assert handle.result(0) == "ran"


def test_a_worker_takes_only_its_own_tasks_from_a_queue_that_it_just_sends_to(app, theirs, sql):
    app.queue("shared", source="pgmq")
    task = app.task(lambda: None, name="ours")
    app.enqueue_many([app.prepare("shared", "for another program")] * (read.LOOK + 1))
    ours = task.using(queue="shared").enqueue()
    assert drain(app) == {"completed": 1}
    assert (ours.get().state, theirs.read("shared").read_ct) == ("completed", 1)


def test_a_message_without_code_here_waits_with_no_attempt_spent(app, make_app):
    for each in (app, newer := make_app()):
        each.queue("default", source="pgmq")
        each.task(lambda: None, name="old")
    newer.task(lambda: "ran", name="new", retry=Retry(1))
    handle = app.send("default", {}, task="new")
    assert drain(app) == {"set aside": 1}
    assert handle.get().state in ("blocked", "ready")
    with newer.worker():
        assert handle.result(30) == "ran"


def test_dead_letters_are_messages_and_go_back_under_their_old_ids(app, theirs):
    app.queue("billing", source="pgmq", dead_letter="billing/dead", codec=MessagePack())
    dead = app.queue("billing/dead", source="pgmq")
    other = app.queue("other", source="pgmq")
    works = []

    @app.task(queue="billing", retry=TWICE)
    def charge(order: int) -> int:
        return order // len(works)

    app.send("billing/dead", "not a letter")
    first, second = (charge.using(headers={"a": "b"}, group="g").enqueue(n) for n in (5, 6))
    assert drain(app, concurrency=1) == {"retried": 2, "failed": 2}
    assert (first.get().dead_letter, app.where(queue="billing").retry()) == ("billing/dead", 0)
    letter, _ = dead.where(failed_in="billing").find()
    assert (letter.original, letter.task) == (Original("billing", first.id, "charge"), None)
    assert (letter.data, letter.headers, letter.group) == ({"order": 5}, {"a": "b"}, "g")
    assert (len(letter.errors), letter.attempt, theirs.metrics("billing/dead").queue_length) == (
        2,
        1,
        3,
    )

    works.append(1)
    assert dead.where(data={"order": 6}).redrive(to="other") == dead.where().redrive() == 1
    assert drain(app) == {"completed": 2}
    assert (first.result(0), len(first.get().errors), first.get().attempt) == (5, 2, 1)
    assert [job.result for job in other.where()] == [6]
    assert [job.data for job in dead.where()] == ["not a letter"]
    with pytest.raises(JobNotFound):
        second.get()


def test_a_failed_job_is_kept_if_its_dead_letter_queue_is_gone(app, theirs):
    app.queue("default", source="pgmq", dead_letter="dead", failed_retention=0)
    app.queue("dead", source="pgmq")
    handle = app.task(lambda: 1 / 0, name="fails", retry=Retry(1)).enqueue()
    theirs.drop_queue("dead")
    with app.worker(queues=["default"]):
        until(lambda: handle.get().state == "failed")
    assert handle.get().dead_letter is None


def test_messages_can_be_found_counted_changed_and_retried(app):
    queue = app.queue("default", source="pgmq")
    refuse = [True]

    @app.task
    def work(n: int) -> int:
        if refuse:
            raise Fail("no")
        return n

    failed = work.using(group="g").enqueue(1)
    drain(app)
    ready, edited, cancelled = app.enqueue_many(map(work.prepare, (2, 3, 4)))
    later = work.using(delay=3600, expires=60, headers={"old": "1"}, group="g").enqueue(5)
    assert later.get().expires_at - later.get().run_at == timedelta(seconds=60)
    [stats] = app.stats()
    assert (stats.ready, stats.scheduled, stats.failed, stats.running) == (3, 1, 1, 0)
    assert [job.id for job in queue.where(group="g", task="work")] == [failed.id, later.id]
    assert [job.id for job in queue.where().find(2, after=ready.id)] == [edited.id, cancelled.id]
    assert queue.where(data={"n": 2}, state="waiting").count() == 1

    at = datetime.now(UTC) + timedelta(days=1)
    assert edited.update(at=at, headers={"new": "2"}, timeout=5)
    assert (edited.get().run_at, edited.get().headers, edited.get().task) == (
        at,
        {"new": "2"},
        "work",
    )
    assert later.replace(work.prepare(6))
    job = later.get()
    assert (job.state, job.headers, job.group, job.expires_at) == ("ready", {}, None, None)
    assert (cancelled.cancel(), cancelled.cancel(), failed.update(delay=1)) == (True, False, False)

    refuse.clear()
    assert app.where(state=["failed", "cancelled"]).retry() == 2
    drain(app)
    assert [each.result(0) for each in (failed, ready, cancelled, later)] == [1, 2, 4, 6]
    assert (failed.get().attempt, len(failed.get().errors)) == (1, 1)
    assert (queue.purge(), queue.where().count(), queue.delete()) == (1, 4, 4)


def test_a_message_past_its_deadline_fails_unstarted(app):
    app.queue("default", source="pgmq")
    handle = app.task(lambda: None, name="late").using(expires=0.001).enqueue()
    time.sleep(0.01)
    drain(app)
    assert [error.type for error in handle.get().errors] == ["Expired"]


def test_the_archive_is_kept_for_ever_unless_the_queue_has_a_retention(app, sql):
    options = {"kept": {}, "pruned": {"retention": 60}, "deleted": {"retention": 0}}
    options["all"] = {"retention": 60, "failed_retention": 60}

    def end(job: Job[bool]) -> None:
        if not job.data:
            raise Fail

    for name, each in options.items():
        app.queue(name, source="pgmq", **each)
        app.handler(name)(end)
        app.enqueue_many(app.prepare(name, well) for well in (True, True, False))
    drain(app)
    for name in options:
        sql(f"UPDATE pgmq.a_{name} SET archived_at = now() - interval '1 year' WHERE msg_id > 1")
    left = {"kept": [1, 2, 3], "pruned": [1, 3], "deleted": [3], "all": [1]}
    with app.worker(lease=1):
        until(lambda: {name: [job.id for job in app.where(queue=name)] for name in left} == left)
    assert app.queue("kept").settings().policy.retention is None


def test_schedules_and_topics_make_messages(app, theirs):
    app.queue("ticks", source="pgmq")
    app.queue("news", source="pgmq").subscribe("order.*")
    app.queue("own").subscribe("order.*")
    assert [each.get().topic for each in app.publish("order.paid", 1)] == ["order.paid"] * 2
    assert theirs.read("news").message == 1

    app.schedule("tick", 1, app.prepare("ticks", "tock"), overlap="skip")
    with app.worker():
        first = until(lambda: app.where(queue="ticks").find())[0]
        next_tick = app.schedules.get("tick").next_tick
        until(lambda: app.schedules.get("tick").next_tick > next_tick)
    assert (first.schedule, theirs.metrics("ticks").total_messages) == ("tick", 1)


def test_groups_run_one_at_a_time_in_order_across_workers_and_retries(app, theirs):
    app.queue("default", source="pgmq", ordered=True, failure_blocks=False)
    running, order, most = Counter(), {group: [] for group in ("a", "b", "c", None)}, []

    @app.handler("default", retry=Retry(2, delay=0.01))
    def work(job: Job[int]) -> None:
        running[job.group] += 1
        most.append(running[job.group])
        time.sleep(0.002)
        running[job.group] -= 1
        if job.data == 7 or (job.data % 5 == 0 and job.attempt == 1):
            raise OSError
        order[job.group].append(job.data)

    app.connect()
    for n in range(20):
        for group in order:
            theirs.send("default", n, headers=group and {"x-pgmq-group": group})
    with app.worker(), app.worker():
        until(lambda: not app.where(state=["waiting", "running"]).count())
    assert (order, set(most)) == ({group: [*range(7), *range(8, 20)] for group in order}, {1})


def test_a_late_commit_does_not_start_beside_its_group_and_a_far_group_does_start(app, sql):
    app.queue("default", source="pgmq", ordered=True, failure_blocks=False)
    started, release = [], threading.Event()

    @app.handler("default")
    def work(job: Job[str]) -> None:
        started.append(job.data)
        release.wait(30)

    app.connect()
    app.send("default", "late", group="a", connection=(late := sql.connect()))
    app.enqueue_many(app.prepare("default", "first", group="a") for _ in range(2_500))
    with app.worker(grace=0):
        until(lambda: started)
        late.commit()
        app.send("default", "far", group="b")
        until(lambda: len(started) > 1)
        assert started == ["first", "far"]
        release.set()


def test_the_insert_trigger_wakes_a_worker_that_hardly_polls(app, theirs, caplog):
    app.queue("lazy", source=Pgmq(notify=True, poll_interval=300))
    seen = []
    app.handler("lazy")(lambda job: seen.append(job.data))
    with app.worker(poll_interval=300):
        # The later ones fall in the trigger's throttle, which drops their notifications.
        for n in range(4):
            theirs.send("lazy", n)
            until(partial(seen.count, n))
        theirs.send("lazy", 4, delay=1)
        app.send("lazy", 5)
        until(lambda: 4 in seen)
    assert "insert trigger" not in caplog.text


def test_a_queue_that_cannot_notify_is_polled(app, theirs, caplog):
    theirs.create_queue("Mixed")
    app.queue("Mixed", source=Pgmq(notify=True))
    seen = []
    app.handler("Mixed")(lambda job: seen.append(job.data))
    with app.worker(poll_interval=300):
        until(lambda: "no working insert trigger" in caplog.text)
        theirs.send("Mixed", 1)
        until(lambda: seen)


def test_several_apps_install_pgmq_at_once_and_leave_it_behind(make_app, sql):
    apps = [make_app(schema=f"s{n % 2}") for n in range(4)]
    for each in apps:
        each.queue("q", source=Pgmq(notify=True))

    async def send_all():
        return await asyncio.gather(*(each.asend("q", 1) for each in apps))

    assert sorted(each.id for each in asyncio.run(send_all())) == [1, 2, 3, 4]
    apps[0].destroy()
    assert sql("SELECT queue_length FROM pgmq.metrics('q')") == [(4,)]


def test_a_queue_that_another_app_creates_during_the_check_is_not_outdated(make_app, monkeypatch):
    first, second = make_app(schema="s0"), make_app(schema="s1")
    for each in (first, second):
        each.queue("q", source="pgmq")
    read = PgmqTables._columns_named

    async def read_and_then_create(tables, db, column):
        monkeypatch.setattr(PgmqTables, "_columns_named", read)
        count = await read(tables, db, column)
        second.send("q", 1)
        return count

    monkeypatch.setattr(PgmqTables, "_columns_named", read_and_then_create)
    assert first.send("q", 2).id == 2


def test_a_missing_queue_is_named_where_it_may_not_be_made(jobs, make_app, sql):
    app = make_app(auto_migrate=False)
    app.queue("q", source="pgmq")
    for connection in (None, sql.connect()):
        with pytest.raises(SchemaError, match="pgmq queue 'q' does not exist"):
            app.send("q", 1, connection=connection)
    app.migrate()
    assert app.send("q", 1).get().state == "ready"


def test_older_tables_without_last_read_at_work(app, theirs, sql):
    theirs.create_queue("default")
    for table in ("q_default", "a_default"):
        sql(f"ALTER TABLE pgmq.{table} DROP COLUMN last_read_at")
    app.queue("default", source="pgmq")
    handle = app.task(lambda: 1 // (current_job().attempt - 1), name="t", retry=Retry(1)).enqueue()
    drain(app)
    assert (app.where().retry(), handle.update(retry=TWICE)) == (1, True)
    drain(app)
    assert (handle.result(0), handle.get().started_at) == (1, None)


def test_an_unlogged_queue_and_pgmqs_own_topics_work(app, theirs, sql):
    sql("SELECT pgmq.create_unlogged('fast')")
    sql("SELECT pgmq.bind_topic('order.*', 'fast')")
    app.queue("fast", source="pgmq")
    seen = []
    app.handler("fast")(lambda job: seen.append(job.data))
    sql("""SELECT pgmq.send_topic('order.paid', CAST('{"id": 7}' AS jsonb))""")
    app.send("fast", 8)
    drain(app, concurrency=1)
    assert seen == [{"id": 7}, 8]


def test_a_dropped_queue_holds_up_no_other(app, theirs, caplog):
    app.queue("gone", source="pgmq")
    app.queue("default", source="pgmq")
    dropped = app.task(lambda: theirs.drop_queue("gone"), name="drop", queue="gone")
    fine = app.task(lambda: None, name="fine")
    dropped.enqueue()
    with app.worker():
        until(lambda: "cannot read the pgmq queue 'gone'" in caplog.text)
        until(lambda: "after the claim was lost" in caplog.text)
        for queue in ("default", "own"):
            fine.using(queue=queue).enqueue().result(20)
    assert "will be retried" not in caplog.text


def test_finding_and_settling_do_not_read_past_messages_that_are_due_later(app, sql):
    app.queue("default", source="pgmq").stats()
    task = app.task(lambda: None, name="work", retry=TWICE)
    sql("ALTER TABLE pgmq.q_default SET (autovacuum_enabled = false)")
    sql("ANALYZE pgmq.q_default")
    later = [task.using(delay=DAY).prepare()] * 30_000
    app.enqueue_many([task.prepare()] * 50 + later + [task.prepare()] * 50)
    assert drain(app)["completed"] == 100
    app.close()
    others = """SELECT 1 FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()"""
    until(lambda: not sql(others))  # A session reports its counts as it ends.
    [(rows_read,)] = sql(
        "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'q_default'"
    )
    assert 100 <= rows_read < 5 * read.LOOK


def test_the_kit_keeps_the_jobs_in_its_own_tables_and_refuses_the_same(app):
    app.queue("default", source="pgmq")
    task = app.task(lambda: 1, name="one")
    with Kit(app) as kit:
        handle = task.enqueue()
        with pytest.raises(InvalidOption, match="priority"):
            task.using(priority=1).enqueue()
        kit.drain()
        assert kit.wait_for(handle).result == 1
    assert app.where().count() == 0


@pytest.fixture(scope="module")
def lasting_url(shared_server_url):
    """Making a database and installing pgmq takes longer than a library's test."""
    with fresh_database(shared_server_url("postgresql")) as url:
        yield url


@pytest.mark.parametrize("library", in_tiers(libraries("postgresql")), ids=str)
@driven
async def test_every_library_sends_changes_and_completes_in_its_transaction(
    library, lasting_url, request
):
    app = Skiplock(url := lasting_url)
    request.addfinalizer(app.close)
    app.queue("default", source="pgmq").where().delete()

    @app.task(name="work", retry=TWICE)
    @partial(styled, library.is_async)
    async def work(text: str) -> None:
        job = current_job()
        opening = library.open(url, MODES["postgresql"][0])
        async with opening as db, db.transaction(commit=job.attempt == 2):
            await db.call(job, "complete", text, connection=db.connection)

    async with library.open(url, MODES["postgresql"][-1]) as db:
        ours = {"connection": db.connection}
        for commit in (False, True):
            async with db.transaction(commit=commit):
                kept = await db.call(
                    work.using(delay=60, expires=60, **ours), "enqueue", "100% :a ?"
                )
                [gone] = await db.call(app, "enqueue_many", [work.prepare("b")], **ours)
                assert await db.call(kept, "update", delay=0, **ours)
                assert await db.call(gone, "cancel", **ours)
                assert await db.call(app.where(state="cancelled"), "retry", **ours) == 1
                assert await db.call(gone, "cancel", **ours)
    worker = app.worker()
    await done((worker.arun if library.is_async else worker.run)(until_idle=True))
    assert [(job.state, job.result, job.attempt) for job in app.where()] == [
        ("completed", "100% :a ?", 2),
        ("cancelled", None, 1),
    ]


@pytest.mark.parametrize("is_async", [False, True])
@looped
async def test_a_transaction_that_outlasts_heartbeats_commits_once(is_async, app, url, sql):
    app.queue("default", source="pgmq")
    sql("CREATE TABLE ledger (form text)")
    alike = [each for each in sources("psycopg", "asyncpg") if each.is_async == is_async]
    handles = []
    async with AsyncExitStack() as stack:
        for source in alike:
            given = await stack.enter_async_context(source.open(url))

            @app.task(name=source.form, retry=TWICE)
            @partial(styled, is_async)
            async def charge(db=Transaction(given)) -> int:
                await run(db, f"INSERT INTO ledger VALUES ('{current_job().task}')")
                if current_job().attempt == 1:
                    raise OSError
                await run(db, "SELECT pg_sleep(0.6)")
                return 5

            handles.append(await charge.aenqueue())
        # Not until_idle: a transaction that loses a race with a heartbeat begins again later.
        async with app.worker(lease=1):
            results = [await each.aresult(30) for each in handles]
    assert results == [5] * len(alike)
    assert sorted(sql("SELECT form FROM ledger")) == sorted((each.form,) for each in alike)


def test_a_queue_of_pgmq_before_1_5_is_refused_at_set_up(app, make_app, url, sql):
    def new_app(**options):
        made = make_app(**options)
        made.queue("old", source="pgmq")
        made.handler("old")(lambda job: None)
        return made

    new_app().connect()
    for table in ("q_old", "a_old"):
        sql(f"ALTER TABLE pgmq.{table} DROP headers, DROP last_read_at")
    for use in (
        new_app().migrate,
        new_app().worker().run,
        new_app(auto_migrate=False).connect,
        partial(new_app().send, "old", 1),
        partial(new_app().send, "old", 1, connection=sql.connect()),
    ):
        with pytest.raises(SchemaError, match=r"needs pgmq 1\.5 or newer.*ALTER EXTENSION"):
            use()
    says(report(url)["pgmq"], "problem", "1.5 or newer", "'old'")
