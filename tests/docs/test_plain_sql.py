"""The statements in docs/how-to/plain-sql.md, run as they stand by each database's own client."""

import os
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from skiplock import Job, Retry, current_job
from tests.support.libraries import address

PAGE = (Path(__file__).parents[2] / "docs/how-to/plain-sql.md").read_text()
HEADINGS = {"postgresql": "PostgreSQL", "mysql": "MySQL and MariaDB", "sqlite": "SQLite"}


def statements(heading):
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sql\n(.*?)```", section, re.DOTALL)


@pytest.fixture
def documented(kind):
    return dict(zip(("now", "later", "trigger"), statements(HEADINGS[kind]), strict=True))


@pytest.fixture
def client(kind, url):
    """Runs a script, in a session whose time zone is far from UTC."""
    where, zone = address(url), "+09:00"
    if kind == "postgresql":
        command = ["psql", "--no-psqlrc", "-qAt", "-v", "ON_ERROR_STOP=1", url]
        start = f"SET TIME ZONE INTERVAL '{zone}' HOUR TO MINUTE;"
    elif kind == "mysql":
        program = "mariadb" if shutil.which("mariadb") else "mysql"
        options = [f"--{name}={value}" for name, value in where.items()]
        command = [program, "--no-defaults", "--protocol=tcp", "-N", *options]
        start = f"SET time_zone = '{zone}';"
    else:
        command, start = ["sqlite3", "-bail", where["database"]], ".timeout 5000"
    if not shutil.which(command[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{command[0]} is not installed")
    environment = os.environ | {"TZ": f"FAR{zone}"}
    return lambda script: subprocess.check_output(
        command, input=f"{start}\n{script}", text=True, env=environment, timeout=60
    )


@pytest.fixture
def welcomed(jobs):
    """Declares the page's task. It succeeds at the fifth attempt, which only its queue allows."""
    seen = []
    jobs.queue("email", retry=Retry(attempts=5, delay=0))

    @jobs.task(name="welcome", queue="email")
    def welcome(user_id: int) -> int:
        if current_job().attempt < 5:
            raise OSError
        seen.append(user_id)
        return -user_id

    return seen


def test_an_insert_gets_its_queues_defaults_and_its_delay(kind, jobs, client, documented, welcomed):
    client(documented["now"] + documented["later"])
    jobs.worker().run(until_idle=True)

    now, later = jobs.get(1), jobs.get(2)
    assert (welcomed, now.attempt, later.state, later.priority) == ([1], 5, "scheduled", 5)
    assert abs(now.created_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert abs(later.run_at - later.created_at - timedelta(hours=1)) < timedelta(seconds=1)
    [read] = statements("Read job states and results")
    rows = client(read.replace("skiplock_", "skiplock.") if kind == "postgresql" else read)
    assert re.findall(r"[-a-z0-9]+", rows) == ["1", "completed", "-1", "2", "scheduled"]


def test_a_higher_priority_runs_first(jobs, client, documented):
    order = []

    @jobs.handler("email")
    def receive(job: Job[dict[str, int]]) -> None:
        order.append(job.data["user_id"])

    client(documented["now"] + re.sub(r"1(?= hour)|3600", "0", documented["later"], flags=re.I))
    jobs.worker(concurrency=1).run(until_idle=True)
    assert order == [2, 1]


def test_an_insert_wakes_a_worker(jobs, client, documented, welcomed):
    with jobs.worker(poll_interval=300):
        first = jobs.send("email", {"user_id": 9}, task="welcome")
        first.result(30)
        client(documented["now"])
        assert jobs.handle(first.id + 1).result(30) == -1


def test_a_trigger_enqueues_for_the_rows_that_commit(jobs, client, documented, welcomed):
    client(
        f"""CREATE TABLE users (id INTEGER PRIMARY KEY);
            {documented["trigger"]}
            BEGIN; INSERT INTO users VALUES (1); ROLLBACK;
            INSERT INTO users VALUES (2), (3);"""
    )
    jobs.worker().run(until_idle=True)
    assert sorted(welcomed) == [2, 3]


@pytest.mark.parametrize("stored", ["not json", "{}", "[" * 5000], ids=["text", "object", "deep"])
def test_errors_that_cannot_be_read_hide_no_job(jobs, sql, table, stored):
    @jobs.task(retry=Retry(attempts=1))
    def fails():
        raise ValueError("new")

    handle = fails.enqueue()
    sql(f"UPDATE {table('job')} SET errors = '{stored}'")
    assert "stored errors cannot be read" in handle.get().errors[0].message
    jobs.worker().run(until_idle=True)
    assert [error.type for error in handle.get().errors] == ["InvalidPayload", "ValueError"]
