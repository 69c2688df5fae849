"""A job that is sent by name, or to another queue, gets what its task declares."""

import asyncio
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from skiplock import DatabaseBusy, InvalidOption, Retry, Unique
from skiplock.codecs import Encrypted, MessagePack
from tests.support.servers import connect

KEY = Encrypted.new_key()
CARD = "4111111111111111"


def charge(order: int, card: str = "") -> str:
    raise OSError(f"{card} was declined")


@pytest.fixture(params=["the app itself", "another service"])
def sender_for(request, jobs, make_app):
    def declare(**options):
        jobs.task(charge, queue="billing", **options)
        if request.param == "the app itself":
            return jobs
        jobs.worker().run(until_idle=True)
        return make_app()

    return declare


def send_in_every_way(app, **options):
    def call():
        return app.prepare("billing", {"order": 1, "card": CARD}, task="charge", **options)

    def by_sink():
        with app.sink() as sink:
            sink.push(call())

    def by_schedule():
        app.schedules.set("monthly", "0 0 1 * *", call())
        app.schedules.run_now("monthly")

    data = {"order": 1, "card": CARD}
    return [
        lambda: app.send("billing", data, task="charge", **options),
        lambda: asyncio.run(app.asend("billing", data, task="charge", **options)),
        lambda: app.enqueue_many([call()]),
        lambda: asyncio.run(app.aenqueue_workflow(call())),
        by_sink,
        by_schedule,
    ]


def test_it_gets_the_priority_the_deadline_and_the_secret_marks(sender_for, jobs, sql, table):
    sender = sender_for(priority=9, expires=60, secret=["card"])
    for send in send_in_every_way(sender):
        send()
    found = jobs.where().find()
    assert [job.priority for job in found] == [9] * 6
    assert [round((job.expires_at - job.run_at).total_seconds()) for job in found] == [60] * 6
    assert sql(f"SELECT options FROM {table('job')}") == [('{"secret":["card"]}',)] * 6


@pytest.mark.slow
def test_it_is_refused_while_its_task_cannot_be_looked_up(jobs, make_app, url, monkeypatch):
    jobs.task(charge, queue="billing", priority=9)
    jobs.worker().run(until_idle=True)
    monkeypatch.setattr("skiplock.client.connector.DEADLINE", 2)
    sender = make_app(pool_size=1)
    sender.stats()
    pool = sender._database.connector.pool._pool
    with closing(connect(url)) as connection:
        only = pool.take()
        with pytest.raises(DatabaseBusy):
            sender.send("billing", {"order": 1}, task="charge", connection=connection)
        pool.give_back(only, sound=True)
        sender.send("billing", {"order": 1}, task="charge", connection=connection)
        connection.commit()
    assert [job.priority for job in jobs.where().find()] == [9]


def test_its_own_options_win_and_its_deadline_counts_from_when_it_is_due(sender_for):
    sender, later = sender_for(priority=9, expires=60), datetime(2040, 1, 1, tzinfo=UTC)
    job = sender.send("billing", {"order": 1}, task="charge", priority=0, expires=None).get()
    assert (job.priority, job.expires_at) == (0, None)
    job = sender.send("elsewhere", {"order": 1}, task="charge", at=later).get()
    assert (job.priority, job.expires_at) == (9, later + timedelta(seconds=60))


@pytest.mark.parametrize("option", ["unique", "group"])
def test_it_is_refused_without_the_tasks_key(sender_for, jobs, option):
    sender = sender_for(**{option: lambda order: order})
    for send in send_in_every_way(sender):
        with pytest.raises(InvalidOption, match=f"declares {option}, which a job sent by name"):
            send()
    assert jobs.where().count() == 0
    for _ in range(2):
        sender.send("billing", {"order": 1}, task="charge", **{option: 1})
    assert [job.group for job in jobs.where()] == ([None] if option == "unique" else ["1", "1"])


def test_another_service_must_encrypt_what_the_task_does(jobs, make_app):
    jobs.task(charge, queue="billing", codec=Encrypted(keys=KEY))
    jobs.task(lambda: None, name="remind", queue="billing", codec=MessagePack())
    jobs.worker().run(until_idle=True)
    sender = make_app()
    for send in send_in_every_way(sender):
        with pytest.raises(InvalidOption, match="the task 'charge' are encrypted"):
            send()
    assert jobs.where().count() == 0
    assert sender.send("billing", {}, task="remind").get().payload == "{}"

    sender.queue("billing", codec=Encrypted(keys=KEY))
    handle = sender.send("billing", {"order": 1, "card": CARD}, task="charge")
    assert jobs.get(handle.id).data["card"] == CARD
    assert CARD not in handle.get().payload


def test_another_service_must_encrypt_what_the_queue_does(jobs, make_app):
    jobs.queue("scans", codec=Encrypted(keys=KEY)).subscribe("scanned")
    jobs.handler("scans")(lambda job: None)
    jobs.worker().run(until_idle=True)
    sender = make_app()
    for send in (lambda: sender.send("scans", CARD), lambda: sender.publish("scanned", CARD)):
        with pytest.raises(InvalidOption, match="jobs of that queue are encrypted"):
            send()
    assert jobs.where().count() == 0


def test_encryption_follows_a_task_into_any_queue(jobs):
    jobs.queue("billing", codec=Encrypted(keys=KEY))
    jobs.queue("packed", codec=MessagePack())
    echo = jobs.task(lambda card: card, name="echo", queue="billing")
    handles = [echo.using(queue=queue).enqueue(CARD) for queue in ("biling", "packed")]
    handles.append(jobs.send("default", {"card": CARD}, task="echo"))
    jobs.worker().run(until_idle=True)
    for handle in handles:
        record = handle.get()._record
        assert handle.result(0) == CARD
        assert "+aes-" in handle.get().payload
        assert "+aes-" in record.result


def test_secret_marks_follow_a_task_into_any_queue(jobs, monitor, sql, table):
    jobs.queue("billing", secret=["card"])
    task = jobs.task(charge, queue="billing", retry=Retry(attempts=1))
    handles = [task.using(queue="biling").enqueue(1, CARD)]
    handles += jobs.enqueue_many([task.using(queue="other").prepare(1, CARD)])
    for handle in handles:
        assert monitor.job(handle.id).job.data.json == {"order": 1, "card": "[hidden]"}
    payload = f'{{"order": 1, "card": "{CARD}"}}'
    sql(f"INSERT INTO {table('job')} (queue, task, payload) VALUES ('sql', 'charge', '{payload}')")
    jobs.worker().run(until_idle=True)
    assert [job.errors[0].message for job in jobs.where()] == ["[hidden] was declined"] * 3


def test_a_bare_key_is_held_as_its_task_says(sender_for, jobs):
    sender = sender_for(unique=Unique(lambda order: order, until=86400), retry=Retry(attempts=1))
    first = sender.send("billing", {"order": 7}, task="charge", unique=7)
    jobs.worker().run(until_idle=True)
    assert first.get().state == "failed"
    assert sender.send("billing", {"order": 7}, task="charge", unique=7) == first


def test_a_bare_key_debounces_if_its_task_does(sender_for, jobs):
    sender = sender_for(unique=Unique.debounce(60, max_wait=600, key=lambda order: order))
    for card in "ab":
        sender.send("billing", {"order": 7, "card": card}, task="charge", unique=7)
    assert [(job.state, job.data["card"]) for job in jobs.where()] == [("scheduled", "b")]


def test_an_apps_own_encryption_holds_for_each_queue_that_it_declares(jobs, make_app):
    owner = make_app(codec=Encrypted(keys=KEY))
    owner.queue("scans", timeout=5)
    owner.task(charge)
    owner.worker().run(until_idle=True)
    with pytest.raises(InvalidOption, match="jobs of that queue are encrypted"):
        jobs.send("scans", CARD)


def test_a_unique_that_is_given_whole_keeps_its_own_terms(sender_for, jobs):
    sender = sender_for(unique=Unique(lambda order: order, replace=True))
    for card in "ab":
        sender.send("billing", {"order": 7, "card": card}, task="charge", unique=Unique(7))
    assert [job.data["card"] for job in jobs.where()] == ["a"]
