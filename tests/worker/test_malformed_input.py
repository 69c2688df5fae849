"""Rows, exceptions and loops that nobody planned for. None may hold up other jobs."""

import asyncio
import sqlite3
import sys
from contextlib import closing

import pytest

from skiplock import DatabaseUnavailable, Retry, RetryAfter, Skiplock


@pytest.fixture
def echo(jobs):
    @jobs.task
    async def echo(text: str) -> int:
        return len(text)

    return echo


@pytest.fixture
def insert(sql, table):
    def insert(**columns):
        row = {"queue": "'default'", "task": "'echo'", "payload": """'{"text": ""}'"""} | columns
        sql(f"INSERT INTO {table('job')} ({', '.join(row)}) VALUES ({', '.join(row.values())})")

    return insert


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("column", "word"), [("task", "set aside"), ("options", "failed"), ("payload", "failed")]
)
def test_bytes_that_are_not_text_affect_only_their_job(jobs, echo, insert, column, word, caplog):
    insert(**{column: "CAST(x'22ff22' AS TEXT)"}, state="'ready'")
    echo.enqueue("a")
    worker = jobs.worker()
    worker.run(until_idle=True)
    assert worker.counts == {word: 1, "completed": 1}
    assert "\udcff" not in caplog.text


def test_options_that_cannot_be_read_fail_only_their_job(jobs, echo, insert):
    insert(options=f"""'{{"retry": {"[" * 20_000}}}'""")
    insert(options="""'{"from_the_future": 1}'""", task="'also_from_the_future'")
    echo.enqueue("a")
    worker = jobs.worker()
    worker.run(until_idle=True)
    assert worker.counts == {"failed": 1, "set aside": 1, "completed": 1}


@pytest.mark.only("mysql")
def test_a_zero_date_is_due_and_holds_up_no_other_job(jobs, echo, insert, sql, table):
    insert()
    sql(f"UPDATE IGNORE {table('job')} SET run_at = '0000-00-00'")  # MySQL's default refuses it.
    insert()
    worker = jobs.worker()
    worker.run(until_idle=True)
    assert worker.counts == {"completed": 2}


@pytest.mark.only("mysql")
def test_a_payload_near_the_packet_limit_is_claimed(jobs, echo, insert):
    insert(payload=r"""CONCAT('{"text": "', REPEAT('\\"', 5300000), '"}')""")
    jobs.worker(concurrency=1).run(until_idle=True)
    assert jobs.get(1).result == 5_300_000


def test_a_queue_with_settings_of_a_newer_release_is_left_alone(jobs, echo, sql, table, caplog):
    sql(f"""INSERT INTO {table("queue")} (name, declared) VALUES ('default', '{{"new": 1}}')""")
    left, other = echo.enqueue("a"), echo.using(queue="other").enqueue("a")
    jobs.worker().run(until_idle=True)
    assert (left.get().state, other.get().state) == ("ready", "completed")
    assert caplog.text.count("takes no jobs from 'default'") == 1


@pytest.mark.only("sqlite")
def test_an_exception_that_lacks_its_attributes_fails_only_its_job(jobs, echo):
    class Throttled(RetryAfter):
        def __init__(self): ...

    @jobs.task(retry=Retry(attempts=2, delay=0))
    async def odd() -> None:
        raise Throttled

    odd.enqueue()
    echo.enqueue("a")
    worker = jobs.worker(concurrency=1)
    worker.run(until_idle=True)
    assert worker.counts == {"retried": 1, "failed": 1, "completed": 1}


@pytest.mark.only("sqlite")
def test_jobs_run_under_the_loops_task_factory(jobs, echo):
    made = []

    def factory(loop, coroutine, **options):
        made.append(1)
        eagerly = {"eager_start": True} if sys.version_info >= (3, 12) else {}
        return asyncio.Task(coroutine, loop=loop, **options | eagerly)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        await worker.arun(until_idle=True)

    jobs.enqueue_many(echo.prepare("a") for _ in range(10_000))
    worker = jobs.worker(concurrency=2)
    asyncio.run(main())
    assert worker.counts["completed"] == 10_000 <= len(made)


def test_an_sqlite_file_in_utf_16_is_refused_before_a_job_is_stored(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript("PRAGMA encoding = 'UTF-16le'; CREATE TABLE own (id INTEGER)")
    with pytest.raises(DatabaseUnavailable, match="UTF-16le, and Skiplock needs UTF-8"):
        Skiplock(f"sqlite:///{tmp_path}/app.db").send("q", 1)


@pytest.mark.only("mysql")
def test_oracles_way_to_limit_idling_works_and_an_old_mysql_is_refused(make_app, monkeypatch):
    monkeypatch.setattr("pymysql.Connection.get_server_info", lambda connection: "8.4.0")
    jobs = make_app()
    handle = jobs.task(lambda: 7, name="seven").enqueue()
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == 7
    monkeypatch.setattr("skiplock.db.drivers.mysql.OLDEST_MYSQL", (99,))
    with pytest.raises(DatabaseUnavailable, match="needs MySQL"):
        make_app().connect()
