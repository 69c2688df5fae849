"""What tells one job from another, and one database from another."""

import secrets
from contextlib import ExitStack, closing
from urllib.parse import urlsplit
from uuid import UUID

import pytest
from sqlalchemy import create_engine

from skiplock import Retry, SchemaError, Skiplock, Transaction, UsageError, current_job
from skiplock.store import job_ids
from tests.cli.test_doctor import report
from tests.support.servers import connect, execute, fresh_database
from tests.support.waiting import until


@pytest.mark.pgmq("dead")
def test_a_key_is_the_same_for_every_attempt_of_a_job(jobs):
    keys = []

    @jobs.task(retry=Retry(2, delay=0))
    def charge(fails: int) -> None:
        keys.append(current_job().idempotency_key)
        if len(keys) <= fails:
            raise OSError

    handle = charge.enqueue(6)
    key = handle.get().idempotency_key
    jobs.worker().run(until_idle=True)
    assert jobs.where(queue="default", state="failed").retry() == 1
    handle.update(dead_letter="dead")
    jobs.worker().run(until_idle=True)
    [letter] = jobs.queue("dead").where()
    assert letter.idempotency_key != key
    for _ in range(2):
        assert jobs.queue("dead").where().redrive() == 1
        jobs.worker().run(until_idle=True)
    assert keys == [key] * 7
    assert (handle.get().state, handle.get().idempotency_key) == ("completed", key)
    assert str(UUID(key)) == key


def test_a_steps_key_is_the_same_after_its_workflow_is_retried(jobs, kind):
    keys = []
    if kind == "postgresql":  # There a step runs as a new message each time.
        jobs.queue("default", source="pgmq")

    @jobs.task(retry=Retry(attempts=1))
    def charge() -> None:
        keys.append(current_job().idempotency_key)
        if len(keys) == 1:
            raise OSError

    workflow = jobs.enqueue_workflow(charge.prepare())
    jobs.worker().run(until_idle=True)
    workflow.retry()
    jobs.worker().run(until_idle=True)
    workflow.result(10)
    assert keys == [keys[0]] * 2


def test_jobs_with_one_id_have_different_keys(make_app, sql, table):
    apps = [make_app(), make_app(schema="billing")]
    found = [app.send("charges", 1).get() for app in apps]
    apps[0].destroy()  # As a restore from a backup does, this gives the id out again.
    found.append(apps[0].send("charges", 1).get())
    apps[0].destroy()
    apps[0].migrate()
    sql(f"INSERT INTO {table('job')} (queue, payload) VALUES ('charges', '1')")
    found.append(apps[0].get(1))
    assert {job.id for job in found} == {1}
    assert len({job.idempotency_key for job in found}) == 4


def test_the_same_id_and_time_in_two_databases_give_different_keys(make_app, sql, table):
    apps = [make_app(), make_app(prefix="b_")]
    handles = [app.send("charges", 1) for app in apps]
    sql(f"UPDATE {table('b_job')} SET created_at = (SELECT created_at FROM {table('job')})")
    first, second = (handle.get() for handle in handles)
    assert (first.id, first.created_at) == (second.id, second.created_at)
    assert first.idempotency_key != second.idempotency_key


@pytest.fixture
def other_url(kind, shared_server_url, tmp_path):
    """Another database of the same kind, with Skiplock's tables."""
    with ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/other.db"
        if kind != "sqlite":
            url = stack.enter_context(fresh_database(shared_server_url(kind)))
        with closing(Skiplock(url)) as app:
            app.migrate()
        yield url


def test_a_job_is_not_completed_in_another_database(jobs, other_url, table):
    @jobs.task(retry=Retry(attempts=1))
    def charge() -> None:
        with closing(connect(other_url)) as connection:
            current_job().complete(connection=connection)

    with closing(Skiplock(other_url)) as other:
        stranger = other.send("default", {})
        other.queue("default").fetch()
        handle = charge.enqueue()
        jobs.worker().run(until_idle=True)
        assert (stranger.id, stranger.get().state) == (handle.id, "running")
    assert "The connection is to another database" in handle.get().errors[0].message


def test_a_transaction_from_another_database_is_refused(jobs, kind, other_url):
    driver = {"postgresql": "psycopg", "mysql": "pymysql", "sqlite": "pysqlite"}[kind]
    engine, ran = create_engine(f"{kind}+{driver}://", creator=lambda: connect(other_url)), []

    @jobs.task(retry=Retry(attempts=1))
    def charge(db=Transaction(engine)) -> None:
        ran.append(1)

    handle = charge.enqueue()
    jobs.worker().run(until_idle=True)
    engine.dispose()
    assert "The connection is to another database" in handle.get().errors[0].message
    assert ran == []


@pytest.mark.slow
def test_a_database_of_the_same_name_on_another_server_is_refused(
    private_server, shared_server_url, kind, make_app
):
    with fresh_database(shared_server_url(kind)) as other_url:
        name = urlsplit(other_url).path
        execute(private_server.url, f"CREATE DATABASE {name[1:]}")
        url = urlsplit(private_server.url)._replace(path=name).geturl()
        jobs, other = make_app(url), make_app(other_url)
        jobs.migrate(), other.migrate()
        with closing(connect(other_url)) as theirs, pytest.raises(UsageError, match="other server"):
            jobs.send("q", 1, connection=theirs)
        other.close()
    for _ in range(2):  # A restart does not make it another database.
        with closing(connect(url)) as ours:
            handle = jobs.send("q", 1, connection=ours)
            ours.commit()
        assert handle.get().data == 1
        private_server.stop()
        private_server.start()


def test_a_connection_by_way_of_a_pooler_is_to_the_same_database(jobs, pooled_url):
    with closing(connect(pooled_url)) as connection:
        handle = jobs.send("q", 1, connection=connection)
        connection.commit()
    assert handle.get().data == 1


@pytest.mark.only("sqlite")
def test_a_file_is_the_same_by_a_link_or_when_attached(jobs, url, tmp_path):
    path = url.removeprefix("sqlite:///")
    (link := tmp_path / "link.db").symlink_to(path)
    with closing(connect(f"sqlite:///{link}")) as linked:
        jobs.send("q", 1, connection=linked)
        linked.commit()
    with closing(connect(f"sqlite:///{tmp_path}/shop.db")) as shop:
        shop.execute("ATTACH ? AS other", [str(tmp_path / "other.db")])
        shop.execute("ATTACH ? AS jobs", [path])
        jobs.send("q", 2, connection=shop)
        shop.commit()
    assert [job.data for job in jobs.where()] == [1, 2]


@pytest.fixture
def reports(jobs, kind, sql):
    """A task with three jobs in history, and a function that sets the sequence back."""
    ran = []

    @jobs.task
    def report_for(customer: str) -> str:
        ran.append(customer)
        return customer

    jobs.enqueue_many(map(report_for.prepare, "abc"))
    jobs.worker().run(until_idle=True)
    ran.clear()
    restart = {
        "postgresql": "SELECT setval('skiplock.job_id_seq', 1, false)",
        "mysql": "ALTER TABLE skiplock_job AUTO_INCREMENT = 1",
        "sqlite": "DELETE FROM sqlite_sequence",
    }
    return report_for, ran, lambda: sql(restart[kind])


def test_a_sequence_that_is_behind_is_named_and_moved_on_at_first_use(reports, make_app, url):
    _, _, set_back = reports
    set_back()
    assert report(url)["ids"].startswith("problem: The id sequence")
    assert make_app().send("q", 1).id > 3
    assert report(url)["ids"].startswith("ok")


@pytest.mark.only("mysql")
def test_an_sql_mode_that_hides_the_sequence_raises_no_alarm(reports, store):
    async def behind_in_ansi_mode(db):
        await db.execute("SET SESSION sql_mode = 'ANSI'", {})
        return await job_ids.behind(db)

    assert store(behind_in_ansi_mode) is None


def test_a_process_that_reconnects_checks_the_sequence_again(jobs, reports):
    report_for, _, set_back = reports
    set_back()
    jobs._database.connector.pool.close()
    assert report_for.enqueue("d").id > 3


@pytest.mark.only("postgresql")
def test_the_check_of_the_sequence_does_not_wait_for_a_lock_on_history(jobs, make_app, sql):
    sql.connect().execute("LOCK TABLE skiplock.history")
    assert make_app().send("q", 1).id == 1


def test_the_ids_of_workflows_are_kept_ahead_too(jobs, make_app, kind, sql):
    first = jobs.enqueue_workflow(jobs.prepare("q", 1))
    if kind == "postgresql":
        sql("SELECT setval('skiplock.workflow_id_seq', 1, false)")
    assert make_app().enqueue_workflow(jobs.prepare("q", 2)).id > first.id


def test_a_transaction_job_that_got_an_old_id_completes(jobs, reports):
    _, _, set_back = reports
    charge = jobs.task(lambda db=Transaction(): "paid", name="charge", retry=Retry(2, delay=0))
    set_back()
    handles = jobs.enqueue_many([charge.prepare()] * 4)
    jobs.worker().run(until_idle=True)
    assert [(each.id, each.result(0)) for each in handles] == [(n, "paid") for n in range(1, 5)]


@pytest.mark.only("postgresql")
def test_a_server_that_rounds_floats_is_still_the_same_database(jobs, sql):
    connection = sql.connect()
    connection.execute("SET extra_float_digits = 0")
    assert jobs.send("q", 1, connection=connection).id == 1


def test_jobs_that_got_old_ids_run_once_and_no_record_is_lost(jobs, reports, caplog):
    report_for, ran, set_back = reports
    with jobs.worker() as worker:
        # As if each connection had been opened before.
        worker._runtime._database.on_connect = None
        jobs._database.connector.pool.on_connect = None
        set_back()
        handles = jobs.enqueue_many(map(report_for.prepare, "wxyz"))
        assert [handle.id for handle in handles] == [1, 2, 3, 4]
        assert [handle.result(30) for handle in handles] == list("wxyz")
        assert report_for.enqueue("later").result(30) == "later"
    assert sorted(ran) == ["later", *"wxyz"]
    assert worker.counts["completed"] == 5
    assert sorted(job.result for job in jobs.where()) == [*"abc", "later", *"wxyz"]
    assert "is behind the ids in use" in caplog.text


@pytest.mark.only("postgresql")
def test_a_role_that_cannot_move_the_sequence_names_the_cause(reports, make_app, url, sql, caplog):
    _, _, set_back = reports
    name, parts = f"clerk_{secrets.token_hex(4)}", urlsplit(url)
    sql(f"CREATE USER {name} PASSWORD 'secret'")
    sql(f"GRANT USAGE ON SCHEMA skiplock TO {name}")
    sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA skiplock TO {name}")
    clerk_url = parts._replace(netloc=f"{name}:secret@{parts.hostname}:{parts.port}").geturl()
    set_back()
    clerk = make_app(clerk_url)
    handle = clerk.task(lambda: "new", name="new").enqueue()
    clerk.worker().run(until_idle=True)
    assert (handle.id, handle.result(0)) == (1, "new")
    assert "This role may not change it. As its owner: SELECT setval(" in caplog.text

    sql(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA skiplock TO {name}")
    with pytest.raises(SchemaError, match="is behind the ids in use"):
        make_app(clerk_url).send("q", 1)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 40])
def test_outcomes_that_the_database_refuses_hold_up_no_other(jobs, kind, sql, table, caplog, count):
    ran = []

    @jobs.task
    async def echo(n: int) -> int:
        ran.append(n)
        return max(n, -1)

    if kind == "sqlite":
        sql("""CREATE TRIGGER refused BEFORE INSERT ON skiplock_history WHEN NEW.result = '-1'
               BEGIN SELECT RAISE(ABORT, 'refused'); END""")
        allow = "DROP TRIGGER refused"
    else:
        sql(f"ALTER TABLE {table('history')} ADD CONSTRAINT refused CHECK (result <> '-1')")
        allow = f"ALTER TABLE {table('history')} DROP CONSTRAINT refused"
        # A caller's open transaction must not hold the worker up either.
        jobs.send("other", 1, connection=(caller := sql.connect()))
    refused = jobs.enqueue_many(map(echo.using(queue="bad").prepare, range(-count, 0)))
    jobs.enqueue_many(map(echo.prepare, range(100)))
    with jobs.worker():
        until(lambda: jobs.where(state="completed").count() == 100)
        until(lambda: "is refused, and will be retried" in caplog.text)
        assert echo.enqueue(100).result(30) == 100
        assert refused[0].get().state == "running"
        if kind != "sqlite":
            caller.rollback()
        sql(allow)
        assert {handle.result(30) for handle in refused} == {-1}
    assert sorted(ran) == list(range(-count, 101))
