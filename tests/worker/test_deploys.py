"""Old and new code on one database, migrations beside live traffic, roles, forks and loops."""

import asyncio
import secrets
import shutil
import threading
import time
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel

from skiplock import DatabaseError, Retry
from skiplock.store import migrate
from tests.support.waiting import until


@pytest.mark.slow
def test_an_old_worker_leaves_unknown_tasks_for_a_new_one(fleet, sql, table):
    options = {"retry": Retry(attempts=1)}
    handles = [fleet.send(task, 1, options=options) for task in ("new_name", "old_name")]
    old = fleet.worker("--lease=1")
    assert fleet.send("quick", 2).result(20) == old.pid
    until(lambda: {each.get().state for each in handles} == {"blocked"})
    time.sleep(1)
    assert sql(f"SELECT claim FROM {table('job')}") == [(1,), (1,)]

    new = fleet.worker(RELEASE="2")
    assert [each.result(30) for each in handles] == [new.pid] * 2
    assert fleet.starts()[1] == 2


@pytest.mark.slow_except("sqlite")
@pytest.mark.pgmq
def test_an_argument_that_only_new_code_takes_spends_no_attempt(fleet):
    handle = fleet.send("quick", 1, locale="nb")
    fleet.worker("--until-idle").succeeded()
    assert (handle.get().errors, fleet.starts()) == ([], {})


@pytest.fixture
def next_release(tmp_path, kind):
    """The migrations of a later release, with one more that needs an exclusive lock."""
    folder = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
    (folder / kind / "9999_more.sql").write_text("ALTER TABLE {job} ADD COLUMN more integer;\n")
    return f"""
import pathlib
from skiplock.store import migrate
migrate.MIGRATIONS = pathlib.Path({str(folder)!r})
from tests.support.apps.fleet import jobs, note
note("migrating", 0)
note("migrated", jobs.migrate())
"""


@pytest.mark.slow
@pytest.mark.only("postgresql", "mysql")
def test_a_migration_that_must_wait_does_not_stall_live_traffic(fleet, next_release, sql, table):
    worker = fleet.worker().started()
    fleet.send("quick", 0).result(20)
    report = sql.connect()
    report.cursor().execute(f"SELECT COUNT(*) FROM {table('job')}")
    migrators = [fleet.python("-c", next_release) for _ in range(5)]
    fleet.wait_for(5, "migrating")

    for key in range(1, 6):
        time.sleep(0.2)
        began = time.monotonic()
        handle = fleet.send("quick", key)
        assert time.monotonic() - began < 3
        if key == 3:
            migrators.pop().kill()
    handle.result(30)
    assert fleet.events("migrated") == []

    report.rollback()
    for migrator in migrators:
        migrator.succeeded()
    assert sum(event.key for event in fleet.events("migrated")) == 1
    assert sql(f"SELECT COUNT(*) FROM {table('migration')}") == [(3,)]
    # The release before keeps working on the new schema.
    assert fleet.send("quick", 9).result(20) == worker.pid


@pytest.mark.only("mysql")
def test_a_first_migration_that_was_cut_short_is_finished(jobs, make_app, sql, table):
    sql(f"DELETE FROM {table('migration')}")
    sql(f"DROP TABLE {table('worker')}")
    assert make_app().migrate() == 2
    assert sql(f"SELECT COUNT(*) FROM {table('worker')}") == [(0,)]


@pytest.mark.only("postgresql", "mysql")
def test_a_role_without_ddl_rights_can_enqueue_and_work(make_app, url, kind, sql):
    name, parts = f"clerk_{secrets.token_hex(4)}", urlsplit(url)
    rights = "GRANT SELECT, INSERT, UPDATE, DELETE ON"
    if kind == "postgresql":
        sql(f"CREATE USER {name} PASSWORD 'secret'")
    else:
        sql(f"CREATE USER {name}@'127.0.0.1' IDENTIFIED BY 'secret'")
        sql(f"{rights} {parts.path[1:]}.* TO {name}@'127.0.0.1'")
    jobs = make_app(parts._replace(netloc=f"{name}:secret@{parts.hostname}:{parts.port}").geturl())
    jobs.queue("default", timeout=5)

    @jobs.task
    def double(n: int) -> int:
        return 2 * n

    with pytest.raises(DatabaseError, match="denied"):
        double.enqueue(1)
    make_app().migrate()
    if kind == "postgresql":
        sql(f"GRANT USAGE ON SCHEMA skiplock TO {name}")
        sql(f"{rights} ALL TABLES IN SCHEMA skiplock TO {name}")
    assert jobs.migrate() == 0
    handle = double.enqueue(21)
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == 42


FORK = """
import asyncio, os, sys, threading
from tests.support.apps.fleet import quick, wait_for

def enqueue(keys):
    for key in keys:
        quick.enqueue(key) if key % 2 else asyncio.run(quick.aenqueue(key))

enqueue([0, 1])
busy = threading.Thread(target=enqueue, args=[range(1000, 1200)])
busy.start()
for n in range(1, 5):
    if not os.fork():
        enqueue(range(100 * n, 100 * n + 50))
        wait_for(-1, "parent-gone")
        enqueue(range(100 * n + 50, 100 * n + 100))
        wait_for(-2, "parent-gone")
        sys.exit()
busy.join()
enqueue([2, 3])
"""


@pytest.mark.slow_except("sqlite")
def test_an_app_that_is_in_use_survives_fork(fleet, sql, table):
    parent = fleet.python("-c", FORK).succeeded()
    fleet.open("parent-gone")
    until(lambda: sum(event.key == -2 for event in fleet.events("end")) == 4)
    assert sql(f"SELECT COUNT(DISTINCT payload), COUNT(*) FROM {table('job')}") == [(604, 604)]
    assert "Error" not in parent.log


def test_one_app_serves_threads_loops_and_its_own_jobs(jobs):
    @jobs.task
    async def leaf(n: int) -> int:
        return n

    @jobs.task
    def from_a_thread(n: int) -> int:
        return leaf.enqueue(n).result(20)

    @jobs.task
    async def from_the_loop(n: int) -> int:
        return await (await from_a_thread.aenqueue(n)).aresult(20)

    async def through_all(n):
        answers.append(await (await from_the_loop.aenqueue(n)).aresult(20))

    def two_loops(n):
        asyncio.run(through_all(n))
        asyncio.run(through_all(-n))

    answers = []
    with jobs.worker():
        threads = [threading.Thread(target=two_loops, args=[n]) for n in (1, 2, 3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(answers) == [-3, -2, -1, 1, 2, 3]


class Request(BaseModel):
    text: str


class NewRequest(Request):
    dry_run: bool = False


def send_before(request: Request) -> str:
    return "sent"


def send_between(request: Request, retries: int = 0) -> str:
    return "sent"


def send_after(request: NewRequest, locale: str = "en") -> str:
    return f"dry run in {locale}" if request.dry_run else f"sent in {locale}"


@pytest.mark.pgmq
def test_data_that_a_task_would_lose_waits_for_a_release_that_takes_it(
    jobs, make_app, monitor, kind, caplog
):
    old, other, new = make_app(), make_app(), make_app()
    old.task(send_before, name="send", retry=Retry(attempts=1))
    other.task(send_between, name="send")
    send = new.task(send_after, name="send")
    handles = [
        send.enqueue(NewRequest(text="a", dry_run=True)),
        send.enqueue(NewRequest(text="b"), locale="nb"),
    ]
    send.enqueue(NewRequest(text="c"))
    with old.worker(lease=1) as worker:
        until(lambda: worker.counts["completed"] == 1 and worker.counts["set aside"] >= 2)
    pgmq = "default" if hasattr(kind, "queues") else None
    for handle, field in zip(handles, ("request.dry_run", "locale"), strict=True):
        status = monitor.job(handle.id, pgmq)
        assert (status.job.state, status.job.attempt, status.job.errors) == ("blocked", 1, [])
        assert f"a release of the task send that takes `{field}`" in status.reason.text
        assert f"has `{field}`, and waits for a worker" in caplog.text

    # Another release that lacks them tries each once, and then leaves it.
    other.worker(lease=1).run(until_idle=True)
    assert [handle.get().state for handle in handles] == ["blocked"] * 2
    with new.worker():
        assert [handle.result(30) for handle in handles] == ["dry run in en", "sent in nb"]


def test_a_step_may_read_part_of_its_parents_result(jobs):
    @jobs.task
    def write() -> NewRequest:
        return NewRequest(text="a", dry_run=True)

    workflow = jobs.enqueue_workflow(jobs.task(send_before).prepare(write.prepare().output))
    jobs.worker().run(until_idle=True)
    assert workflow.result(0) == "sent"
