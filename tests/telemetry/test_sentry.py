"""What the application's Sentry SDK gets from jobs. These pass on releases 2 and 3 of the SDK."""

import asyncio
import contextvars
import gc
import importlib.util
import json
import logging
import re
import subprocess
import sys
import threading
import weakref
from contextlib import closing, suppress

import pytest
import sentry_sdk
from sentry_sdk.integrations.dedupe import DedupeIntegration
from sentry_sdk.integrations.threading import ThreadingIntegration

from skiplock import (
    Cancel,
    Job,
    Retry,
    RetryAfter,
    Snooze,
    StepFailed,
    Transaction,
    codecs,
    current_job,
    events,
)
from skiplock.worker.reporting import outcome_log
from tests.integrations.test_django import Project
from tests.support.sentry import Recorder, frames, init, raised
from tests.support.servers import connect
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")

ONCE, AT_ONCE = Retry(attempts=1), Retry(attempts=3, delay=0)
# In two parts, since an event has the lines of source around each frame.
PIN = "tiger-" + "lily-4821"
IS_RELEASE_2 = sentry_sdk.VERSION.startswith("2.")
log = logging.getLogger("shop")


@pytest.fixture
def start_sentry():
    def start(**options):
        usual = DedupeIntegration(), ThreadingIntegration()
        init(recorder := Recorder(), *usual, default_integrations=False, **options)
        return recorder

    with sentry_sdk.isolation_scope():
        yield start
        sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def sentry(start_sentry):
    return start_sentry()


def drain(jobs, **options):
    jobs.worker(**options).run(until_idle=True)


def either(jobs, is_async, function, **options):
    async def awaited() -> None:
        await asyncio.sleep(0)
        function()

    return jobs.task(awaited if is_async else function, name=function.__name__, **options)


def request_span():
    start = sentry_sdk.start_transaction if IS_RELEASE_2 else sentry_sdk.start_span
    return start(name="request")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failure_is_one_event_with_its_exception_and_its_task(jobs, sentry, is_async):
    def price() -> None:
        sku = "A-1"
        sentry_sdk.set_user({"id": "ann"})
        log.warning("Looking it up")
        raise KeyError(sku)

    handle = either(jobs, is_async, price, retry=AT_ONCE).enqueue()
    drain(jobs, name="one")

    [event] = sentry.events
    assert raised(event) == [("KeyError", "'A-1'")]
    mechanism = event["exception"]["values"][0]["mechanism"]
    assert (mechanism["type"], mechanism["handled"]) == ("skiplock", False)
    assert [frame["function"] for frame in frames(event)] == ["awaited"] * is_async + ["price"]
    assert frames(event)[-1]["vars"] == {"sku": "'A-1'"}
    assert (event["transaction"], event["user"]) == ("price", {"id": "ann"})
    assert event["tags"] == {"skiplock.task": "price", "skiplock.queue": "default"}
    job = {"task": "price", "queue": "default", "worker": "one", "job_id": handle.id, "attempt": 3}
    assert event["contexts"]["skiplock"] == job
    assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [
        "Attempt 1 failed. KeyError: 'A-1'",
        "Attempt 2 failed. KeyError: 'A-1'",
        "Looking it up",
    ]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_job_has_the_applications_scope_and_nothing_of_another_jobs(jobs, sentry, is_async):
    def bill() -> None:
        sentry_sdk.set_user({"id": "ann"})
        sentry_sdk.set_tag("plan", "gold")
        sentry_sdk.get_current_scope().set_extra("invoice", 7)
        sentry_sdk.add_breadcrumb(message="Billed")

    def tidy() -> None:
        sentry_sdk.capture_message("Tidy")

    sentry_sdk.set_tag("region", "eu")
    for each in bill, tidy:
        either(jobs, is_async, each).enqueue()
    drain(jobs, concurrency=1)
    sentry_sdk.capture_message("Outside")

    inside, outside = sentry.events
    assert inside["tags"] == {"region": "eu", "skiplock.task": "tidy", "skiplock.queue": "default"}
    assert not any([inside.get("user"), inside.get("extra"), inside["breadcrumbs"]["values"]])
    assert (outside["tags"], outside.get("user")) == ({"region": "eu"}, None)


def test_jobs_that_run_together_keep_their_own_users(jobs, sentry):
    both = asyncio.Barrier(2)

    @jobs.task(retry=ONCE)
    async def bill(name: str) -> None:
        sentry_sdk.set_user({"id": name})
        await both.wait()
        raise ValueError(name)

    jobs.enqueue_many([bill.prepare("ann"), bill.prepare("bob")])
    drain(jobs)

    found = {event["user"]["id"]: raised(event)[0][1] for event in sentry.events}
    assert found == {"ann": "ann", "bob": "bob"}


def test_an_event_handler_has_nothing_of_the_job_that_caused_the_first_event(jobs, sentry):
    jobs.on(events.Started, lambda event: sentry_sdk.capture_message(event.job.task))
    sentry_sdk.set_tag("region", "eu")
    for name in ("bill", "tidy"):
        jobs.task(lambda: None, name=name).enqueue()
    drain(jobs, concurrency=1)

    assert [event["tags"] for event in sentry.events] == [{"region": "eu"}] * 2


def test_sentry_may_be_started_while_a_worker_runs(jobs, start_sentry):
    task = jobs.task(lambda: 1 / 0, name="divide", retry=ONCE)
    with jobs.worker():
        sentry = start_sentry()
        task.enqueue()
        until(lambda: sentry.events)
    assert [raised(event)[0][0] for event in sentry.events] == ["ZeroDivisionError"]


def test_a_failure_that_its_handler_has_logged_is_still_one_event(jobs, sentry):
    @jobs.task(retry=ONCE)
    def price() -> None:
        try:
            raise KeyError("sku")
        except KeyError:
            log.exception("No price")
            raise

    price.enqueue()
    drain(jobs)
    assert [raised(event) for event in sentry.events] == [[("KeyError", "'sku'")]]


def test_failures_past_the_logs_limit_are_each_one_event(jobs, sentry, monkeypatch):
    monkeypatch.setattr(outcome_log, "LINES", 1)
    task = jobs.task(lambda: 1 / 0, name="divide", retry=ONCE)
    jobs.enqueue_many([task.prepare() for _ in range(3)])
    drain(jobs)
    assert [raised(event)[0][0] for event in sentry.events] == ["ZeroDivisionError"] * 3


def test_what_is_no_failure_is_no_event(jobs, sentry):
    kinds = {"snooze": Snooze(60), "cancel": Cancel(), "later": RetryAfter(60)}
    running, go = threading.Event(), jobs.signal("go")

    @jobs.task
    def end(how: str) -> None:
        raise kinds[how]

    @jobs.task(retry=AT_ONCE)
    def flaky() -> None:
        assert current_job().attempt == 2

    @jobs.task(durable=True)
    def parks() -> None:
        go.receive("key")

    @jobs.task
    async def stopped() -> None:
        running.set()
        await asyncio.Event().wait()

    jobs.enqueue_many([*map(end.prepare, kinds), flaky.prepare(), parks.prepare()])
    drain(jobs)
    stopped.enqueue()
    with jobs.worker(grace=0):
        assert running.wait(10)

    states = [job.state for job in sorted(jobs.where(), key=lambda job: job.id)]
    assert states == ["scheduled", "cancelled", "scheduled", "completed", "blocked", "ready"]
    assert sentry.events == []


def test_failures_that_no_handler_raised_are_events(jobs, sentry, sql, table):
    @jobs.task(name="slow", retry=ONCE, timeout=0.01)
    async def slow() -> None:
        await asyncio.Event().wait()

    @jobs.task(name="typed")
    def typed(count: int) -> None: ...

    @jobs.task(name="unstorable")
    def unstorable() -> int:
        return object()

    slow.enqueue()
    unstorable.enqueue()
    jobs.send("default", {"count": "many"}, task="typed")
    crashed = jobs.task(lambda: None, name="crashed", retry=ONCE).enqueue()
    sql(f"UPDATE {table('job')} SET open_starts = 1 WHERE id = {crashed.id}")
    drain(jobs)

    assert sorted((event["transaction"], raised(event)[-1][0]) for event in sentry.events) == [
        ("crashed", "Interrupted"),
        ("slow", "JobTimeout"),
        ("typed", "InvalidPayload"),
        ("unstorable", "InvalidPayload"),
    ]
    assert all(event["fingerprint"][1] == event["transaction"] for event in sentry.events)


def test_a_job_that_completes_in_a_transaction_is_an_event_only_if_that_rolls_back(
    jobs, sentry, url
):
    @jobs.task(retry=ONCE)
    def finish(commits: bool) -> None:
        sentry_sdk.set_tag("commits", commits)
        with closing(connect(url)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            current_job().complete(connection=connection)
            connection.execute("COMMIT" if commits else "ROLLBACK")

    @jobs.task(retry=ONCE)
    def whole(db=Transaction()) -> None: ...

    jobs.enqueue_many([finish.prepare(True), finish.prepare(False), whole.prepare()])
    drain(jobs, concurrency=1)

    found = [(raised(event)[0][0], event["tags"].get("commits")) for event in sentry.events]
    assert found == [("RolledBack", False)]


def test_a_batch_has_one_event_for_each_exception(jobs, sentry):
    @jobs.handler("rows", batch_size=3, retry=ONCE)
    def load(batch: list[Job[int]]) -> None:
        batch[0].fail(ValueError("one row"))
        raise OSError("the rest")

    ids = [jobs.send("rows", n).id for n in range(3)]
    drain(jobs)

    found = [(*raised(event), event["contexts"]["skiplock"]["job_ids"]) for event in sentry.events]
    assert found == [(("ValueError", "one row"), ids[:1]), (("OSError", "the rest"), ids[1:])]


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_step_that_fails_for_good_is_one_event(jobs, sentry, is_caught):
    @jobs.task(name="charge", retry=AT_ONCE, secret=["pin"])
    def charge(pin: str) -> None:
        raise ValueError(f"{pin} is wrong")

    @jobs.task(name="order", durable=True)
    async def order() -> None:
        sentry_sdk.set_user({"id": "ann"})
        with suppress(*[StepFailed] * is_caught):
            await charge.astep(PIN)

    handle = order.enqueue()
    drain(jobs)

    assert handle.get().state == ("completed" if is_caught else "failed")
    [event] = sentry.events
    assert (raised(event), event["user"]) == ([("ValueError", "[hidden] is wrong")], {"id": "ann"})
    assert (event["tags"]["skiplock.task"], event["tags"]["skiplock.step"]) == ("order", "charge")
    assert PIN not in json.dumps(event)


def test_a_step_that_its_function_cancels_is_no_event(jobs, sentry):
    @jobs.task(retry=ONCE)
    async def endless() -> None:
        await asyncio.Event().wait()

    @jobs.task(durable=True, retry=ONCE)
    async def order() -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(endless.astep(), 0.05)
        raise ValueError("its own")

    order.enqueue()
    drain(jobs)

    [event] = sentry.events
    assert raised(event) == [("ValueError", "its own")]
    assert "skiplock.step" not in event["tags"]


@pytest.mark.pgmq
@pytest.mark.only("sqlite", "postgresql")
@pytest.mark.parametrize("rate", [1, None])
def test_the_trace_continues_from_the_enqueue(jobs, start_sentry, rate):
    sentry = start_sentry(traces_sample_rate=rate)
    task = jobs.task(lambda: 1 / 0, name="divide", retry=ONCE)

    def request():
        with sentry_sdk.isolation_scope() as scope:
            scope.set_new_propagation_context()
            with request_span():
                task.enqueue()
                jobs.enqueue_many([task.prepare()])
                return sentry_sdk.get_traceparent().split("-")[:2]

    parents = [contextvars.copy_context().run(request) for _ in range(2)]
    drain(jobs, concurrency=1)

    expected = [parent for parent in parents for _ in range(2)]
    assert [event["contexts"]["trace"]["trace_id"] for event in sentry.events] == [
        trace for trace, _ in expected
    ]
    spans = [span for span in sentry.spans if span["name"] == "divide"]
    found = sorted([span["trace_id"], span["parent_span_id"]] for span in spans)
    assert found == (sorted(expected) if rate else [])
    assert all("error" in span["status"] for span in spans)


@pytest.mark.parametrize("options", [{}, {"trace_lifecycle": "stream"}][: 1 + IS_RELEASE_2])
def test_a_step_is_a_span_in_its_jobs(jobs, start_sentry, options):
    sentry = start_sentry(traces_sample_rate=1, **options)
    charge = jobs.task(lambda: None, name="charge")
    jobs.task(lambda: charge.step(), name="order", durable=True).enqueue()
    drain(jobs)

    spans = {span["name"]: span for span in sentry.spans}
    assert spans["charge"]["parent_span_id"] == spans["order"]["span_id"]
    assert [span["status"] for span in spans.values()] == ["ok", "ok"]


def test_jobs_with_no_trace_or_a_broken_one_each_begin_a_trace(jobs, start_sentry, sql, table):
    task = jobs.task(lambda: 1 / 0, name="divide", retry=ONCE)
    assert task.enqueue().get().headers == {}
    task.enqueue()
    task.using(headers={"sentry-trace": "nonsense"}).enqueue()
    sql(f"UPDATE {table('job')} SET headers = '[1]' WHERE id = {task.enqueue().id}")
    sentry = start_sentry()
    drain(jobs)

    assert len({event["contexts"]["trace"]["trace_id"] for event in sentry.events}) == 4


class Card:
    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return f"Card({self.number})"


@pytest.mark.parametrize("how", ["usual name", "marked", "all marked", "encrypted"])
def test_secrets_stay_out(jobs, start_sentry, how):
    sentry = start_sentry(attach_stacktrace=True, traces_sample_rate=1)
    name = "password" if how == "usual name" else "code"
    options = {
        "marked": {"secret": ["code"]},
        "all marked": {"secret": True},
        "encrypted": {"codec": codecs.Encrypted(keys=[b"k" * 32])},
    }

    def check(card, part):
        raise KeyError(card.number)

    @jobs.task(retry=Retry(attempts=2, delay=0), **options.get(how, {}))
    def pay(data: dict[str, str]) -> None:
        value = data[name]
        log.warning("Trying %s", value, extra={"card": Card(value)})
        sentry_sdk.add_breadcrumb(message=f"GET /pay?n={value}", data={"sent": [value]})
        with sentry_sdk.start_span(name=f"GET /pay/{value}") as span:
            (span.set_data if IS_RELEASE_2 else span.set_attribute)("url", f"/pay/{value}")
        sentry_sdk.set_extra("card", Card(value))
        sentry_sdk.set_tag("plan", "gold")
        if how != "encrypted":
            sentry_sdk.set_tag("used", value)
            sentry_sdk.set_context("payment", {"with": value})
        if current_job().attempt == 2:
            log.error("Refused %s", value)
            sentry_sdk.capture_message(f"Refused {value}")
        try:
            check(Card(value), value[-4:] if how != "usual name" else "")
        except KeyError as error:
            error.add_note(value)
            raise ExceptionGroup(value, [ValueError(value)]) from error

    pay.enqueue({name: PIN})
    drain(jobs)

    *_, event = sentry.events
    assert len(sentry.events) == 3
    assert {kind for kind, _ in raised(event)} == {"KeyError", "ValueError", "ExceptionGroup"}
    assert event["tags"]["plan"] == "gold"
    assert ("vars" in frames(event)[-1]) == (how == "usual name")
    sentry_sdk.flush()
    assert re.findall(f".{{0,200}}(?:{PIN}|'4821')", json.dumps(sentry.items)) == []
    assert len(sentry.spans) == 4


def test_a_durable_functions_variables_stay_out(jobs, start_sentry):
    sentry = start_sentry(attach_stacktrace=True)
    pay = jobs.task(lambda code: None, name="pay", secret=["code"])

    @jobs.task(retry=ONCE)
    def ship() -> None:
        sentry_sdk.capture_message("Shipping")
        raise ValueError("No stock")

    @jobs.task(durable=True, retry=ONCE)
    def order() -> None:
        code = PIN
        pay.step(code)
        with suppress(StepFailed):
            ship.step()
        raise ValueError("Not shipped")

    order.enqueue()
    drain(jobs)

    assert len(sentry.events) == 3
    assert PIN not in json.dumps(sentry.events)


def test_the_applications_own_filter_still_gets_each_log(jobs, start_sentry):
    seen, logs = [], {"enable_logs": True} if IS_RELEASE_2 else {}
    start_sentry(before_send_log=lambda entry, hint: seen.append(entry["body"]), **logs)

    @jobs.task(secret=["code"])
    def pay(code: str) -> None:
        sentry_sdk.logger.warning("Trying {code}", code=code)

    pay.enqueue(PIN)
    drain(jobs)
    assert seen == ["Trying [hidden]"]


def test_a_failed_jobs_variables_are_freed(jobs, sentry):
    cards = []

    @jobs.task(retry=Retry(attempts=2, delay=0))
    def pay() -> None:
        cards.append(weakref.ref(card := Card(1)))
        raise ValueError(card.number)

    pay.enqueue()
    drain(jobs)
    gc.collect()
    assert (len(sentry.events), [card() for card in cards]) == (1, [None, None])


@pytest.mark.slow
@pytest.mark.parametrize("child_has_sentry", [True, False])
def test_a_child_processs_failure_is_one_event(
    url, start_sentry, monkeypatch, tmp_path, child_has_sentry
):
    monkeypatch.setenv("SKIPLOCK_URL", url)
    monkeypatch.delitem(sys.modules, name := "tests.support.apps.sentry_children", raising=False)
    app, file = importlib.import_module(name), tmp_path / "sent"
    file.touch()
    monkeypatch.setenv("SENTRY_FILE", str(file) * child_has_sentry)
    sentry = start_sentry(traces_sample_rate=1)
    with closing(app.jobs), request_span() as request:
        app.jobs.enqueue_many([app.greet.prepare(), app.pay.prepare(PIN), app.crash.prepare()])
    with closing(app.jobs):
        drain(app.jobs, concurrency=1)

    child = Recorder.read(file)
    assert len(child.events) == 2 * child_has_sentry
    greeted, paid, crashed = events = child.events + sentry.events
    assert greeted["logentry"]["message"] == "No greeting is set."
    assert (raised(paid), paid.get("user")) == ([("ValueError", "[hidden] is wrong")], None)
    assert frames(paid)[-1]["function"] == "pay"
    assert raised(crashed)[-1][0] == "ProcessDied"
    assert {event["contexts"]["trace"]["trace_id"] for event in events} == {request.trace_id}
    names = [span["name"].rpartition(".")[2] for span in child.spans + sentry.spans]
    assert names == ["greet", "pay"] * child_has_sentry + ["request"]
    assert PIN not in json.dumps(events)


DJANGO = """
from tests.support.sentry import Recorder, init, raised
from shop import sentry_tasks
init(sentry := Recorder())
sentry_tasks.for_ann.enqueue(), sentry_tasks.fails.enqueue()
jobs.worker(concurrency=1).run(until_idle=True); jobs.close()
[[raised(event), event["transaction"], event.get("user")] for event in sentry.events]
"""
DJANGO_TASKS = """
import sentry_sdk
from {package} import task
from skiplock import Retry
from skiplock.integrations.django import options

@task
def for_ann():
    sentry_sdk.set_user(dict(id="ann"))

@task
@options(retry=Retry(attempts=1))
def fails():
    raise ValueError("boom")
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["django.tasks", "django_tasks"])
def test_a_failure_of_a_django_task_is_one_event(
    kind, url, tmp_path, monkeypatch, pytestconfig, package
):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} needs Django 6")
    project = Project(tmp_path, kind, url)
    project.settings["TASKS_API"] = package
    (project.folder / "shop/sentry_tasks.py").write_text(DJANGO_TASKS.format(package=package))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    assert project.run(DJANGO) == [[[["ValueError", "boom"]], "shop.sentry_tasks.fails", None]]


WITHOUT_SENTRY = """
import sys
from skiplock import Retry, Skiplock
jobs = Skiplock(sys.argv[1])
handle = jobs.task(lambda: 1 / 0, name="divide", retry=Retry(attempts=1)).enqueue()
jobs.worker().run(until_idle=True)
print(handle.get().state, "sentry_sdk" in sys.modules)
"""


@pytest.mark.slow
def test_skiplock_does_not_import_sentry(url):
    ran = subprocess.run(
        [sys.executable, "-c", WITHOUT_SENTRY, url], capture_output=True, text=True
    )
    assert ran.stdout == "failed False\n", ran.stderr
