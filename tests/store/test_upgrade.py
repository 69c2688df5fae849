"""Upgrades and rollbacks, with the code of earlier releases in processes of its own."""

import os
import secrets
import time
import zlib
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import cache, partial
from itertools import zip_longest
from typing import NamedTuple
from urllib.parse import urlsplit
from uuid import UUID

import pytest

from skiplock import Retry
from tests.support.on_pgmq import OnPgmq
from tests.support.releases import CURRENT, FIRST, RELEASES, Deployment, unpack
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# In each of the job and history tables. With a million, `-rP` shows how long the migration takes.
ROWS = int(os.environ.get("SKIPLOCK_TEST_UPGRADE_ROWS", 50_000))
FAR = datetime(2090, 1, 1, tzinfo=UTC)
CODECS = ("json", "msgpack", "zlib", "aes", "layers")
ORDER = {"total": "19.90", "placed": "2090-01-01T00:00:00Z", "scan": "AP8="}
ORDER["notes"] = "größer 🙂 " * 50


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    return cache(lambda release: unpack(release, tmp_path_factory.mktemp("release")))


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def deployment(url, tmp_path, source_of):
    with closing(Deployment(url, tmp_path, source_of)) as deployment:
        yield deployment


def migrations_since(release):
    return CURRENT.schema_version - release.schema_version


# One of everything


class Everything(NamedTuple):
    queues: list
    jobs: dict
    workflows: dict
    token: str
    keys: dict
    encrypted_keys: dict
    # As the release that stored them reads them.
    jobs_read: dict
    rest_read: dict


def store_everything(deployment, writer, victim, kind):
    queues = ["default", "messages"] if kind == "postgresql" else ["default"]
    writer.declare_everything()
    jobs, workflows = writer.store_worked_jobs()

    jobs |= writer.store_jobs_that_hang()
    victim.declare_everything()
    victim.start_worker()
    for label in ("group head", *(f"{queue} killed" for queue in queues)):
        deployment.wait_for(1, label)
    until(lambda: writer.state(jobs["group parked"]) == "blocked")
    victim.kill()

    keys = [writer.take_keys("first", encrypted=encrypted) for encrypted in (False, True)]
    waiting, token, workflows["pending"] = writer.store_waiting_jobs()
    jobs |= waiting
    read = writer.read_jobs(jobs), writer.read_the_rest()
    return Everything(queues, jobs, workflows, token, *keys, *read)


def expected_jobs(stored):
    expected = {
        "unknown task": {"state": "blocked", "task": "late", "data": {"n": 1}, "errors": []},
        "default killed": {"state": "running", "errors": []},
        "group head": {"state": "running", "group": "acme"},
        "group parked": {"state": "blocked", "group": "acme"},
        "fetched": {"state": "running", "task": None, "data": {"frame": 7}},
        "continuation": {"state": "blocked", "data": {"labels": ["part a", "part b"]}},
        "published": {"state": "ready", "topic": "order.paid", "data": {"id": 7}},
        "priority -3": {"state": "ready", "priority": -3},
        "priority 9": {"state": "ready", "priority": 9},
        "raw completed": {"state": "completed", "data": "YWJj", "result": "Y2Jh"},
        "raw waiting": {"state": "ready", "data": "YWJj"},
        "secret export": {"state": "scheduled", "data": {"label": "secret"}},
    }
    for queue in stored.queues:

        def broken(name, queue=queue):
            return [(1, "ValueError", f"{queue} {name} is broken")]

        of_queue = {
            "ready": {
                "state": "ready",
                "headers": {"trace": "ü-1"},
                "expires_at": FAR,
                "group": "acme",
            },
            "delayed": {"state": "scheduled", "run_at": FAR},
            "retrying": {"state": "scheduled", "errors": broken("retrying")},
            "completed": {"state": "completed", "result": f"{queue.upper()} COMPLETED"},
            "failed": {"state": "failed", "errors": broken("failed")},
            "cancelled": {"state": "cancelled"},
            "lettered": {"state": "failed", "dead_letter": f"{queue}_dead"},
            "letter": {"original": stored.jobs[f"{queue} lettered"], "errors": broken("lettered")},
            "export": {"progress": (40, 100, "writing"), "logs": ["exported 40 rows"]},
        }
        for codec in CODECS:
            of_queue[f"{codec} completed"] = {"data": {"order": ORDER}, "result": "39.80"}
            of_queue[f"{codec} waiting"] = {"data": {"order": ORDER}, "state": "ready"}
        expected |= {f"{queue} {name}": values for name, values in of_queue.items()}
    return expected


def differences(found, expected):
    """Each field that differs, as what was found and what was expected."""
    return {
        (name, field): (found[name][field], value)
        for name, values in expected.items()
        for field, value in values.items()
        if found[name][field] != value
    }


def given_headers(headers):
    """Skiplock's own headers have a test of their own."""
    return {name: value for name, value in headers.items() if not name.startswith("skiplock-")}


def check_reads_everything(reader, stored, unreadable=()):
    found = reader.read_jobs(stored.jobs)
    for job in found.values():
        job["headers"] = given_headers(job["headers"])
    assert differences(found, expected_jobs(stored)) == {}
    # A killed worker's message shows again by itself.
    same = stored.jobs.keys() - {"messages killed", *unreadable}
    assert differences(found, {name: stored.jobs_read[name] for name in same}) == {}

    rest = reader.read_the_rest()
    assert rest == stored.rest_read
    assert rest["ranked"] == (1, 100, 7, 300)
    assert rest["subscriptions"] == ["order.**"]
    assert len(rest["schedules"]) == 8
    assert rest["schedules"]["declared/rrule"]["next_tick"] == FAR.replace(day=27, hour=8)
    half_done = rest["workflows"][stored.workflows["half done"]]
    assert half_done == ("running", {"completed": 1, "ready": 1, "blocked": 1})
    assert (rest["stats"]["paused"]["paused"], rest["stats"]["paused"]["ready"]) == (True, 4)
    assert rest["stats"]["default_dead"]["dead_letters"] == 1
    assert rest["charted"]["ranked"] == 3
    assert reader.outcomes_so_far("default") == (8, 2, 3)


def check_keys_hold(process, keys, *, encrypted):
    held = {name: (job, False) for name, (job, _) in keys.items()}
    assert process.take_keys("second", encrypted=encrypted) == held


def check_runs_everything(deployment, runner, stored):
    """Return the result of each job that it has completed."""
    jobs, before = dict(stored.jobs), len(deployment.attempts())
    expected = {"unknown task": 2, "secret export": 40, "fetched": "RENDERED"}
    expected |= {"continuation": "PART A+PART B", "raw waiting": "Y2Jh"}
    expected |= {"published": "order.paid 7", "published later": "order.eu.sent 8"}
    labels = ["group head", "group parked", "priority -3", "priority 5", "priority 9"]

    deployment.open("mended")
    runner.complete_by_hand(stored.token)
    runner.make_due(jobs["secret export"])
    jobs["published later"] = runner.publish("order.eu.sent", 8)
    for queue in stored.queues:
        for name in ("delayed", "retrying", "export"):
            runner.make_due(jobs[f"{queue} {name}"])
        runner.retry(jobs[f"{queue} failed"])
        assert runner.redrive(queue) == 1
        states = ("ready", "delayed", "retrying", "failed", "lettered", "killed")
        labels += [f"{queue} {name}" for name in states]
        expected[f"{queue} export"] = 40
        expected |= {f"{queue} {codec} waiting": "39.80" for codec in CODECS}
    expected |= {label: label.upper() for label in labels}
    runner.resume_everything()
    runner.declare_late_task()
    runner.start_worker()

    assert {name: runner.result(jobs[name]) for name in expected} == expected
    assert {name: runner.workflow_result(id) for name, id in stored.workflows.items()} == {
        "half done": "HALF A+HALF B",
        "batch": ["BATCH A", "BATCH B"],
        "pending": "BY HAND",
    }
    ticks = {f"tick {name}" for name in ("cron", "interval", "rrule", "secret", "workflow")}
    ticks |= {f"declared {name}" for name in ("cron", "interval", "rrule")}
    until(lambda: ticks <= {each.label for each in deployment.attempts()[before:]})
    runner.stop_worker()

    attempts = deployment.attempts()[before:]
    ran = [each.label for each in attempts]
    assert {label: ran.count(label) for label in labels} == dict.fromkeys(labels, 1)
    assert [each for each in ran if "priority" in each] == [f"priority {n}" for n in (9, 5, -3)]
    assert [each for each in ran if "group" in each] == ["group head", "group parked"]
    assert [each for each in ran if "batch" in each] == ["batch b", "batch success"]
    assert "half a" not in ran
    headers = {each.label: given for each in attempts if (given := given_headers(each.headers))}
    assert headers == {f"{queue} ready": {"trace": "ü-1"} for queue in stored.queues}
    overdue = runner.read_jobs({queue: jobs[f"{queue} overdue"] for queue in stored.queues})
    assert {(job["state"], job["errors"][-1][1]) for job in overdue.values()} == {
        ("failed", "Expired")
    }
    return {jobs[name]: result for name, result in expected.items()}


def table_names(kind, sql):
    query = {
        "postgresql": "SELECT 'skiplock.' || tablename FROM pg_tables WHERE schemaname='skiplock'",
        "mysql": "SHOW TABLES",
        "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'skiplock%'",
    }
    return [name for (name,) in sql(query[kind])]


def test_an_upgrade_reads_and_runs_all_that_was_stored(deployment, release, kind, sql):
    start = partial(deployment.start, pgmq=kind == "postgresql")
    old, victim, new = start(release), start(release), start(CURRENT)
    stored = store_everything(deployment, old, victim, kind)
    names = table_names(kind, sql)
    assert len(names) >= 16
    # SQLite has one writer, so a step's ending never has to be left for a worker.
    empty = [name for name in names if not sql(f"SELECT 1 FROM {name} LIMIT 1")]
    assert empty == (["skiplock_step_news"] if kind == "sqlite" else [])

    assert new.migrate() == migrations_since(release)
    # Before it declares anything, so that all that it reads comes from the tables.
    check_reads_everything(new, stored)
    check_keys_hold(new, stored.keys, encrypted=False)
    check_keys_hold(new, stored.encrypted_keys, encrypted=True)
    debounced = [keys["debounce"][0] for keys in (stored.keys, stored.encrypted_keys)]
    for job in debounced:
        new.make_due(job)

    new.declare_everything()
    check_runs_everything(deployment, new, stored)
    assert [new.result(job) for job in debounced] == ["SECOND DEBOUNCE"] * 2
    for encrypted in (False, True):
        again = new.take_keys("third", encrypted=encrypted)
        assert [name for name, (_, created) in again.items() if not created] == ["throttle"]


def test_a_rollback_reads_and_runs_all_that_was_stored(deployment, release, kind):
    start = partial(deployment.start, pgmq=kind == "postgresql")
    new, victim, earlier = start(CURRENT), start(CURRENT), start(release)
    assert earlier.migrate() == release.schema_version
    stored = store_everything(deployment, new, victim, kind)

    old = start(release)
    checks = deployment.doctor(release)
    assert (checks["schema"], checks["indexes"]) == ("ok", "ok")
    assert old.migrate() == 0
    # The first release cannot decrypt an encrypted job's errors and progress.
    check_reads_everything(old, stored, unreadable=["secret export"])
    check_keys_hold(old, stored.keys, encrypted=False)
    old.declare_everything()
    results = check_runs_everything(deployment, old, stored)
    assert old.result(stored.encrypted_keys["plain"][0]) == "FIRST PLAIN"

    left = old.enqueue("left behind")
    assert new.migrate() == 0
    new.start_worker()
    assert new.result(left) == "LEFT BEHIND"
    assert {job: new.result(job) for job in results} == results


def test_an_encrypted_tasks_key_holds_both_ways_in_a_rolling_deploy(deployment, release):
    old, new = deployment.start(release), deployment.start(CURRENT)
    old.start_worker(queues=["other"])
    keys = new.take_keys("first", encrypted=True)
    check_keys_hold(old, keys, encrypted=True)


def test_a_first_send_by_name_on_old_tables_gets_what_an_old_worker_declared(
    deployment, release, make_app, sql, table
):
    deployment.start(release).migrate()
    declared = '{"queue":"q","task":"pay","priority":9}'
    sql(f"INSERT INTO {table('task')} VALUES ('pay', '{declared}')")
    assert make_app().send("q", {}, task="pay").get().priority == 9


@pytest.mark.only("postgresql")
def test_an_old_worker_sees_only_the_headers_that_a_message_was_given(deployment, release):
    old, new = (deployment.start(each, pgmq=True) for each in (release, CURRENT))
    options = {"retry": Retry(attempts=2, delay=3600), "headers": {"trace": "1"}}
    job = new.enqueue("traced", "messages", options, fails_until="mended")
    new.drain()
    deployment.open("mended")
    new.make_due(job)
    old.drain()
    # A handler that passes its job's headers on is refused any that are Skiplock's own.
    assert [each.headers for each in deployment.attempts()] == [{"trace": "1"}] * 2


def test_tables_that_an_earlier_release_destroyed_can_be_made_again(deployment, release, kind, sql):
    old, new = deployment.start(release), deployment.start(CURRENT)
    for remade_by_old in (False, True):
        new.enqueue("lost")
        old.destroy()
        if remade_by_old:
            assert old.migrate() == release.schema_version
        assert new.migrate() == CURRENT.schema_version - release.schema_version * remade_by_old
        job = new.enqueue("kept")
        new.drain()
        assert new.result(job) == "KEPT"
    assert [each.label for each in deployment.attempts()] == ["kept", "kept"]
    new.destroy()
    assert table_names(kind, sql) == []


# Idempotency keys


def first_releases_key(job):
    queue, id = job
    return f"pgmq/{queue}/{id}" if queue == "messages" else str(id)


def keys_of(deployment, label):
    return [each.key for each in deployment.attempts(label)]


def gets_first_releases_key(deployment, process, queue):
    process.result(job := process.enqueue("probe", queue))
    return keys_of(deployment, "probe")[-1] == first_releases_key(job)


@pytest.fixture
def queue(kind):
    return "messages" if isinstance(kind, OnPgmq) else "default"


@pytest.mark.pgmq
def test_a_job_keeps_the_key_that_the_first_release_gave_it(deployment, queue):
    start = partial(deployment.start, pgmq=queue == "messages")
    old, new = start(FIRST), start(CURRENT)
    later, once = {"retry": Retry(attempts=2, delay=3600)}, {"retry": Retry(attempts=1)}
    letter = {"dead_letter": f"{queue}_dead"}
    options = {
        "second attempt": later,
        "retried by old": once,
        "retried by new": once,
        "failed in both": later,
        "letter that old redrives": once | letter,
    }
    jobs = {
        label: old.enqueue(label, queue, options[label], fails_until="mended") for label in options
    }
    old.drain()
    for label, chosen in (("letter from old", once), ("letter from new", later)):
        jobs[label] = old.enqueue(label, queue, chosen | letter, fails_until="mended")
    assert old.redrive(queue) == 1
    old.drain()
    old.retry(jobs["retried by old"])

    assert new.migrate() == migrations_since(FIRST)
    for label in ("failed in both", "letter from new"):
        new.make_due(jobs[label])
    new.drain()
    deployment.open("mended")
    new.make_due(jobs["second attempt"])
    for label in ("retried by old", "retried by new", "failed in both"):
        new.retry(jobs[label])
    assert new.redrive(queue) == 3
    new.drain()

    attempts = dict.fromkeys(jobs, 3) | {"second attempt": 2, "retried by new": 2}
    attempts["letter from old"] = 2
    assert {label: keys_of(deployment, label) for label in jobs} == {
        label: [first_releases_key(job)] * attempts[label] for label, job in jobs.items()
    }
    assert {deployment.attempts(label)[-1].pid for label in jobs} == {new.pid}


@pytest.mark.pgmq
def test_jobs_get_a_uuid_only_once_no_worker_of_the_first_release_runs(deployment, queue):
    start = partial(deployment.start, pgmq=queue == "messages")
    old, new = start(FIRST), start(CURRENT)
    old.start_worker()
    killed = old.enqueue("killed", queue, waits_for="mended")
    deployment.wait_for(1, "killed")
    old.pause_worker()
    new.start_worker()

    later = {"retry": Retry(attempts=2, delay=3600)}
    mixed = new.enqueue("mixed", queue, later, fails_until="mended")
    new.wait_for_errors(mixed)
    assert deployment.attempts("mixed")[0].pid == new.pid

    old.kill()
    deployment.open("mended")
    assert new.result(killed) == "KILLED"
    assert keys_of(deployment, "killed") == [first_releases_key(killed)] * 2

    until(lambda: not gets_first_releases_key(deployment, new, queue))
    assert UUID(keys_of(deployment, "probe")[-1]).version == 4
    new.make_due(mixed)
    assert new.result(mixed) == "MIXED"
    assert keys_of(deployment, "mixed") == [first_releases_key(mixed)] * 2


def test_a_new_worker_goes_back_to_the_old_key_when_the_first_release_returns(deployment):
    old, new = deployment.start(FIRST), deployment.start(CURRENT)
    new.start_worker()
    assert not gets_first_releases_key(deployment, new, "default")
    old.start_worker(queues=["other"])
    # A worker looks for other workers twice in each lease.
    until(lambda: gets_first_releases_key(deployment, new, "default"))


# Limits


@pytest.mark.parametrize("laxer", [{"concurrency": 8}, {"timeout": 60}], ids=["higher", "none"])
def test_an_old_process_that_only_reads_does_not_lift_a_limit(deployment, release, laxer):
    old, fleet = deployment.start(release), [deployment.start(CURRENT) for _ in range(2)]
    old.declare("ledger", **laxer)
    old.migrate()
    for process in fleet:
        process.declare("ledger", concurrency=1)
        process.start_worker()
    for n in range(20):
        fleet[0].enqueue(f"entry {n}", "ledger", waits_for="go", seconds=0.02)
    deployment.wait_for(1)
    old.stats_at_first_use()
    deployment.open("go")
    until(lambda: old.stats_at_first_use()["ledger"] == 0)
    assert len(deployment.attempts()) == 20
    assert deployment.most_at_once() == 1


def test_an_old_workers_stricter_limit_holds_until_it_stops(deployment, release):
    old, new = deployment.start(release), deployment.start(CURRENT)
    old.declare("ledger", concurrency=1)
    old.start_worker()
    old.pause_worker()  # So that it is the new worker that must keep the limit.
    new.declare("ledger", concurrency=3)
    new.start_worker()
    for job in [new.enqueue(f"entry {n}", "ledger", seconds=0.05) for n in range(6)]:
        new.result(job)
    assert {each.pid for each in deployment.attempts()} == {new.pid}
    assert deployment.most_at_once() == 1

    for n in range(4):
        new.enqueue(f"held {n}", "ledger", waits_for="never")
    deployment.wait_for(1, "held")
    assert new.stored_concurrency("ledger") == 1
    old.stop_worker()
    deployment.wait_for(3, "held")
    assert new.stored_concurrency("ledger") == 3
    assert deployment.most_at_once() == 3


def test_after_a_rollback_the_jobs_that_waited_for_a_limiter_run(deployment, release):
    parked = deployment.start(CURRENT).park_under_limiters(20)
    old = deployment.start(release)
    old.start_worker()
    assert [old.result(job) for job in parked] == [f"LIMITED {n}" for n in range(20)]


# Migrating beside other work


def fill(kind, sql, table):
    """Store `ROWS` ended jobs, and as many in a queue that no worker serves."""
    now = {"postgresql": "now()", "mysql": "UTC_TIMESTAMP(6)", "sqlite": "1.8e9"}[kind]
    own_id = "OVERRIDING SYSTEM VALUE" if kind == "postgresql" else ""
    # Two lists of a thousand, since that is as deep as MySQL recurses.
    numbers = "WITH RECURSIVE k (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM k WHERE n < 999)"
    n, source = "a.n * 1000 + b.n + 1", f"FROM k AS a CROSS JOIN k AS b WHERE a.n < {ROWS // 1000}"
    sql(
        f"""INSERT INTO {table("history")} (id, created_at, run_at, finished_at, claim, failures,
                priority, state, queue, payload)
            {numbers} SELECT {n}, {now}, {now}, {now}, 1, 0, 0, 'completed', 'backlog', '1'
            {source} ORDER BY 1"""
    )
    sql(
        f"""INSERT INTO {table("job")} (id, state, queue, payload) {own_id}
            {numbers} SELECT {ROWS} + {n}, 'ready', 'backlog', '2' {source} ORDER BY 1"""
    )
    if kind == "postgresql":
        sql(f"SELECT setval('skiplock.job_id_seq', {2 * ROWS})")


def storage_ids(kind, sql):
    """For each table, a number that changes when the table is rewritten."""
    if kind == "postgresql":
        query = "SELECT relname, relfilenode FROM pg_class "
        return dict(sql(query + "WHERE relnamespace = CAST('skiplock' AS regnamespace)"))
    if kind == "sqlite":
        return dict(sql("SELECT name, rootpage FROM sqlite_master"))
    [(version, database)] = sql("SELECT VERSION(), DATABASE()")
    view = "innodb_sys_tables" if "MariaDB" in version else "innodb_tables"
    query = f"SELECT name, table_id FROM information_schema.{view} WHERE name LIKE %s"
    return dict(sql(query, [f"{database}/%"]))


def sqlite_pages(sql):
    """A checksum of each page, since SQLite can rewrite a table's rows under the same root."""
    until(lambda: sql("PRAGMA wal_checkpoint(TRUNCATE)")[0][0] == 0)
    [(size,)], [(_, _, path)] = sql("PRAGMA page_size"), sql("PRAGMA database_list")
    with open(path, "rb") as file:
        return [zlib.crc32(page) for page in iter(partial(file.read, size), b"")]


def test_an_old_worker_works_through_a_migration_that_rewrites_no_table(
    deployment, release, kind, sql, table
):
    old, new = deployment.start(release), deployment.start(CURRENT)
    old.migrate()
    fill(kind, sql, table)
    before, pages = storage_ids(kind, sql), sqlite_pages(sql) if kind == "sqlite" else []
    old.start_worker(queues=["default"])
    across = old.enqueue("across", waits_for="migrated")
    old.start_traffic()
    deployment.wait_for(20)

    began = time.monotonic()
    assert new.migrate() == migrations_since(release)
    took = time.monotonic() - began
    deployment.open("migrated")
    deployment.wait_for(len(deployment.attempts()) + 20)
    results, longest = old.stop_traffic()
    print(f"With {ROWS} rows, migrate() took {took:.3f} s and the longest enqueue {longest:.3f} s.")
    assert old.result(across) == "ACROSS"
    old.stop_worker()

    assert old.reported_errors() == []
    assert results == [f"TRAFFIC {n}" for n in range(len(results))]
    assert len(deployment.attempts()) == len(results) + 1
    assert len(before) >= 16
    assert before.items() <= storage_ids(kind, sql).items()
    if kind == "sqlite":
        written = sum(a != b for a, b in zip_longest(pages, sqlite_pages(sql)))
        assert written < len(pages) / 10
    for name in ("job", "history"):
        assert sql(f"SELECT COUNT(*) FROM {table(name)} WHERE queue = 'backlog'") == [(ROWS,)]


@pytest.mark.only("postgresql")
def test_a_role_keeps_its_rights_when_the_owner_migrates(deployment, release, url, sql):
    role, parts = f"clerk_{secrets.token_hex(4)}", urlsplit(url)
    as_role = parts._replace(netloc=f"{role}:secret@{parts.hostname}:{parts.port}").geturl()
    old, owner = deployment.start(release), deployment.start(CURRENT)
    clerk = deployment.start(CURRENT, url=as_role)
    old.migrate()
    sql(f"CREATE USER {role} PASSWORD 'secret'")
    try:
        sql(f"GRANT USAGE ON SCHEMA skiplock TO {role}")
        sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA skiplock TO {role}")
        assert owner.migrate() == migrations_since(release)

        clerk.declare("default", concurrency=2)
        jobs = [clerk.enqueue("alone"), clerk.enqueue_in_transaction("joined", [])]
        clerk.drain()
        assert [clerk.result(job) for job in jobs] == ["ALONE", "JOINED"]
        assert clerk.reported_errors() == []
    finally:
        sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize(
    "first",
    [[], ["SELECT COUNT(*) FROM orders", "INSERT INTO orders VALUES (7)"]],
    ids=["at_once", "after_its_own_write"],
)
def test_a_process_that_only_passes_its_connection_works_on_old_tables(
    deployment, release, sql, first
):
    old, web = deployment.start(release), deployment.start(CURRENT)
    old.migrate()
    sql("CREATE TABLE orders (id integer)")
    job = web.enqueue_in_transaction("receipt", first)
    assert sql("SELECT id FROM orders") == ([(7,)] if first else [])
    old.drain()
    assert old.result(job) == "RECEIPT"


@pytest.mark.only("postgresql")
def test_a_call_with_a_connection_migrates_once_a_lock_has_gone(deployment, release, sql):
    old, web = deployment.start(release), deployment.start(CURRENT)
    old.migrate()
    report = sql.connect()
    report.execute("SELECT COUNT(*) FROM skiplock.job")
    with suppress(pytest.fail.Exception):  # This request may fail, but the next one must not.
        web.enqueue_in_transaction("too early", [])
    report.rollback()
    job = web.enqueue_in_transaction("receipt", [])
    old.drain()
    assert old.result(job) == "RECEIPT"
