"""Durable functions in child processes, and when the reply to a commit is lost."""

import pytest

from skiplock import Connection, JobFailed, Snooze, Transaction, codecs, current_job
from tests.support.proxy import Proxy
from tests.support.waiting import until

APP = "tests.support.apps.durable_children"


@pytest.mark.slow
def test_a_function_in_a_child_process_survives_its_death_and_parks(jobs, fleet, sql):
    sql("CREATE TABLE ledger (entry INT)")
    handle = fleet.send("in_child_durably", 9)
    worker = fleet.worker(app=APP)
    until(lambda: handle.get().state == "blocked", 30)
    jobs.signal("go", int).send(9, 5)
    assert handle.result(30) == [2, 7, 6]
    assert fleet.starts() == {1: 1, 2: 1, 3: 1}
    assert sql("SELECT entry FROM ledger") == [(9,)]
    assert [(u.kind, u.value) for u in handle.watch()] == [("value", 2), ("completed", [2, 7, 6])]
    assert [error.type for error in handle.get().errors] == ["ProcessDied"]
    assert worker.pid not in {event.pid for event in fleet.events("run")}


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_step_in_a_child_process_has_its_timeout(fleet):
    handle = fleet.send("hangs_in_a_step", 1)
    fleet.worker(app=APP)
    with pytest.raises(JobFailed, match="step hang failed: JobTimeout"):
        handle.result(30)
    assert fleet.starts() == {1: 1}


@pytest.mark.slow
@pytest.mark.only("sqlite")
def test_a_child_stores_a_uuid_before_its_next_step_and_stops_between_steps(fleet):
    made = fleet.send("makes_a_uuid", 1)
    worker = fleet.worker(app=APP)
    assert made.result(30) == 1
    paying = fleet.send("pays_twice", 1)
    worker.succeeded()
    assert (paying.get().state, fleet.starts()) == ("ready", {0: 1})


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("lost", ["step", "transaction", "signal", "join"])
def test_a_write_whose_reply_is_lost_is_not_made_again(jobs, make_app, url, sql, kind, lost):
    sql("CREATE TABLE ledger (entry INT)")
    with Proxy(url) as proxy:
        app, ran = make_app(proxy.url), []
        go = app.signal("go", int)
        commit = b"COMMIT" if kind == "postgresql" else b"\x03COMMIT"

        def lose_reply(of, matching):
            if lost == of and of not in ran:
                proxy.lose_reply(matching)
            ran.append(of)

        @app.task
        def plain() -> str:
            lose_reply("step", b"unanswered")
            return "unanswered"

        @app.task
        def book(db: Connection = Transaction()) -> int:
            db.execute("INSERT INTO ledger VALUES (1)")
            lose_reply("transaction", commit)
            return 1

        @app.task
        def joined() -> None:
            ran.append("joined")

        @app.task(durable=True)
        def function() -> list:
            results = [plain.step(), book.step()]
            lose_reply("signal", commit)
            results.append(go.receive("key"))
            lose_reply("join", commit)
            current_job().join(joined.prepare())
            return [*results, go.receive("key")]

        go.send("key", 7)
        go.send("key", 8)
        handle = function.enqueue()
        with app.worker():
            assert jobs.handle(handle.id).result(30) == ["unanswered", 1, 7, 8]
    assert [ran.count(name) for name in ("step", "transaction", "joined")] == [1, 1, 1]
    assert sql("SELECT entry FROM ledger") == [(1,)]


@pytest.mark.slow
def test_branches_of_a_child_process_run_transactions_side_by_side(fleet):
    handle = fleet.send("reserves_in_branches", 1)
    fleet.worker(app=APP)
    assert handle.result(60) == sum(range(20))


@pytest.mark.only("sqlite")
def test_the_uuid_of_an_encrypted_job_is_encrypted(make_app, sql, table):
    jobs, made = make_app(codec=codecs.Encrypted(keys=[bytes(32)])), []

    @jobs.task(durable=True)
    def function() -> None:
        made.append(current_job().uuid())
        if len(made) == 1:
            raise Snooze(0)

    function.enqueue()
    jobs.worker().run(until_idle=True)
    [(stored,)] = sql(f"SELECT value FROM {table('job_record')}")
    assert made[0] == made[1]
    assert str(made[0]) not in stored
