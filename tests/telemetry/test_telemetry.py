"""Traces, JSON logs, probes and metrics."""

import asyncio
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from logging.handlers import QueueHandler
from queue import SimpleQueue

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from skiplock import Cancel, Fail, Job, Rate, Retry, Snooze, current_job
from skiplock.monitor import Monitor
from skiplock.telemetry import JsonFormatter
from skiplock.telemetry.opentelemetry import instrument
from skiplock.telemetry.prometheus import exposition, register_queues, register_workers
from tests.cli.test_main import COMMAND, assert_one_line, call, environment, write
from tests.integrations.test_django import Project
from tests.monitor.overdue import overdue_job
from tests.support.proxy import Proxy
from tests.support.waiting import until

pytestmark = pytest.mark.only("sqlite")


class Spans:
    def __init__(self, jobs):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start = self.provider.get_tracer("shop").start_as_current_span
        instrument(jobs, self.provider)

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def spans(jobs):
    return Spans(jobs)


@pytest.mark.pgmq
@pytest.mark.only("sqlite", "postgresql")
def test_a_trace_runs_from_the_request_into_the_job(jobs, spans):
    def plain(secret: str) -> str:
        with spans.start("inside"):
            return baggage.get_baggage("tenant")

    async def awaited(secret: str) -> str:
        return plain(secret)

    tasks = [jobs.task(each, name=each.__name__) for each in (plain, awaited)]
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with spans.start("request") as request:
        handles = [task.enqueue("hunter2") for task in tasks]
    context.detach(token)
    jobs.worker(name="ann", concurrency=1).run(until_idle=True)

    assert [handle.result(0) for handle in handles] == ["acme", "acme"]
    steps = map(spans.named, ("create default", "process default", "inside"))
    for task, handle, create, process, inside in zip(tasks, handles, *steps, strict=True):
        assert (create.kind, process.kind) == (trace.SpanKind.PRODUCER, trace.SpanKind.CONSUMER)
        for parent, child in (request, create), (create, process), (process, inside):
            assert child.parent.span_id == parent.context.span_id
        assert process.attributes == {
            "messaging.system": "skiplock",
            "messaging.system.name": "skiplock",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": "default",
            "messaging.message.id": str(handle.id),
            "messaging.client.id": "ann",
            "skiplock.task": task.name,
            "skiplock.attempt": 1,
        }
        assert "hunter2" not in create.to_json() + process.to_json()


def test_only_a_failure_is_an_error(jobs, spans):
    snoozes = [Snooze(0)]

    @jobs.task(retry=Retry(attempts=1), timeout=30)
    async def end(how: str, password: str = "") -> None:
        if how == "snooze" and snoozes:
            raise snoozes.pop()
        if how == "mark":
            current_job().fail(KeyError())
        if how == "stop":
            current_job().worker.stop(hurry=True)
        if how in ("timeout", "stop"):
            await asyncio.Event().wait()
        if error := {"cancel": Cancel(), "raise": ValueError(password), "fail": Fail()}.get(how):
            raise error

    hows = "snooze", "cancel", "raise", "fail", "mark"
    ways = {str(end.enqueue(how, "hunter2").id): how for how in hows}
    ways[str(end.using(timeout=0.01).enqueue("timeout").id)] = "timeout"
    jobs.worker().run(until_idle=True)
    ways[str(end.enqueue("stop").id)] = "stop"
    jobs.worker().run()

    assert not any("hunter2" in span.to_json() for span in spans.named("process default"))
    assert sorted(
        (
            ways[span.attributes["messaging.message.id"]],
            span.status.is_ok,
            span.attributes.get("error.type"),
            [event.name for event in span.events],
        )
        for span in spans.named("process default")
    ) == [
        ("cancel", True, None, ["cancelled"]),
        ("fail", False, "skiplock.outcome.Fail", ["exception"]),
        ("mark", False, "KeyError", []),
        ("raise", False, "ValueError", ["exception"]),
        ("snooze", True, None, []),
        ("snooze", True, None, ["snoozed"]),
        ("stop", True, None, []),
        ("timeout", False, "skiplock.outcome.JobTimeout", []),
    ]


def test_batches_and_jobs_that_ask_for_it_are_linked_and_begin_a_trace(jobs, spans):
    instrument(jobs, spans.provider, links=True)

    @jobs.handler("many", batch_size=10)
    def many(batch: list[Job[int]]) -> None: ...

    @jobs.handler("one")
    def one(job: Job[int]) -> None: ...

    for queue in ("many", "many", "one"):
        jobs.send(queue, 1)
    jobs.send("many", 1, headers={"traceparent": "nonsense"})
    with spans.start("the worker's start"):
        jobs.worker().run(until_idle=True)

    for queue, count in ("many", 3), ("one", None):
        [span] = spans.named(f"process {queue}")
        assert span.parent is None
        assert span.attributes.get("messaging.batch.message_count") == count
        created = [each.context.span_id for each in spans.named(f"create {queue}")]
        assert [link.context.span_id for link in span.links] == created


def test_a_record_keeps_its_job_though_it_is_formatted_elsewhere(jobs, spans, caplog, request):
    records, formatter, log = SimpleQueue(), JsonFormatter(), logging.getLogger("shop")
    caplog.set_level("INFO")
    logging.getLogger().addHandler(handler := QueueHandler(records))
    request.addfinalizer(lambda: logging.getLogger().removeHandler(handler))

    @jobs.task(name="charge", queue="billing")
    def charge(secret: str) -> None:
        try:
            raise KeyError("card")
        except KeyError:
            odd = {"job_id": "forged", "ratio": float("nan"), "order": {"id": 7}}
            log.exception("a\n\x1b\x9b", extra=odd)
        raise Fail("declined")

    handle = charge.enqueue("hunter2")
    jobs.worker().run(until_idle=True)

    lines = [formatter.format(records.get()) for _ in range(records.qsize())]
    assert all(line.isascii() and line.isprintable() and "hunter2" not in line for line in lines)
    started, theirs, ours, _ = map(json.loads, lines)
    [span] = spans.named("process billing")
    job = {"job_id": handle.id, "task": "charge", "queue": "billing", "attempt": 1}
    job["trace_id"] = f"{span.context.trace_id:032x}"
    assert started.keys() == {"time", "level", "logger", "message"}
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", theirs.pop("time"))
    assert theirs.pop("exception").endswith("KeyError: 'card'")
    assert theirs == job | {
        "level": "ERROR",
        "logger": "shop",
        "message": "a\n\x1b\x9b",
        "span_id": f"{span.context.span_id:016x}",
        "ratio": "nan",
        "order": {"id": 7},
    }
    assert ours.items() >= (job | {"outcome": "failed"}).items()
    assert ours["exception"].endswith("Fail: declined")


def test_a_blocked_loop_is_not_live_and_a_stopping_worker_is_not_ready(jobs):
    unblock, end = threading.Event(), threading.Event()

    @jobs.task
    def hold() -> None:
        end.wait(30)

    @jobs.task
    async def block() -> None:
        unblock.wait(30)

    worker = jobs.worker(lease=1)
    assert (worker.live, worker.ready) == (True, False)
    with worker:
        until(lambda: worker.live and worker.ready)
        hold.enqueue()
        block.enqueue()
        until(lambda: not worker.live)
        unblock.set()
        until(lambda: worker.live and worker.ready)
        worker.stop()
        assert (worker.live, worker.ready) == (True, False)
        end.set()
    assert (worker.live, worker.ready) == (False, False)


@pytest.mark.only("postgresql")
def test_an_outage_leaves_a_worker_live_but_not_ready(make_app, url):
    with Proxy(url) as proxy:
        jobs = make_app(proxy.url)
        jobs.handler("default")(lambda job: None)
        with jobs.worker(lease=1) as worker:
            until(lambda: worker.ready)
            proxy.blackout()
            until(lambda: not worker.ready)
            assert worker.live
            proxy.restore()
            until(lambda: worker.ready)


def samples(text):
    families = text_string_to_metric_families(text)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_registry_gets_the_totals_of_workers_past_and_present(jobs):
    registry = CollectorRegistry()
    register_workers(jobs, registry)
    began, end = threading.Event(), threading.Event()

    @jobs.task(name="work", retry=Retry(attempts=2, delay=0))
    def work(how: str) -> None:
        if how == "raise":
            raise ValueError
        if how == "hold":
            began.set()
            end.wait(30)

    def value(name, **labels):
        return registry.get_sample_value(f"skiplock_{name}", labels)

    work.enqueue("raise")
    work.enqueue("return")
    jobs.worker().run(until_idle=True)
    with jobs.worker(concurrency=5):
        work.enqueue("hold")
        assert began.wait(30)
        until(lambda: value("worker_ready"))
        assert [value(f"worker_{name}") for name in ("live", "slots", "slots_used")] == [1, 5, 1]
        end.set()

    ours = {"queue": "default", "task": "work"}
    outcomes = "completed", "failed", "retried", "cancelled"
    assert [value("attempts_total", **ours, outcome=each) for each in outcomes] == [2, 1, 1, 0]
    assert value("run_seconds_bucket", **ours, le="+Inf") == 4
    assert value("wait_seconds_count", **ours) == 4
    assert [value(f"worker_{name}") for name in ("ready", "slots")] == [0, 0]


def test_queues_are_measured_and_a_lost_database_is_a_metric(jobs, make_app, tmp_path):
    jobs.handler("mail")(lambda job: None)
    jobs.queue("mail").pause()
    for delay in (0, 0, 60):
        jobs.send("mail", 1, delay=delay)
    with jobs.worker(), closing(Monitor(jobs)) as monitor:
        monitor.queue_counts(timeout=30)
        body, content_type = exposition(monitor)
    found = samples(body.decode())
    assert content_type.startswith("text/plain")
    assert found.pop(("skiplock_queue_oldest_wait_seconds", "mail")) > 0
    assert found.pop(("skiplock_queue_counted_timestamp_seconds",)) > 0
    assert {key: value for key, value in found.items() if value} == {
        ("skiplock_database_up",): 1,
        ("skiplock_queue_jobs", "mail", "ready"): 2,
        ("skiplock_queue_jobs", "mail", "scheduled"): 1,
        ("skiplock_queue_backlog", "mail"): 2,
        ("skiplock_queue_paused", "mail"): 1,
        ("skiplock_queue_workers", "mail"): 1,
    }

    registry = CollectorRegistry()
    register_queues(make_app(f"sqlite:///{tmp_path}/no/such/folder.db"), registry)
    assert registry.get_sample_value("skiplock_database_up") == 0


def test_a_late_schedule_is_measured_unless_it_is_paused(jobs, monitor, sql, table):
    for name in ("late", "paused"):
        jobs.schedules.set(name, 3600, jobs.prepare("q", 1))
    sql(f"UPDATE {table('schedule')} SET next_tick = next_tick - 3 * 3600")
    jobs.schedules.pause("paused")
    jobs.schedules.set("punctual", "0 8 1 1 *", jobs.prepare("q", 1))
    found, metric = samples(exposition(monitor)[0].decode()), "skiplock_schedule_late_seconds"
    assert 2 * 3600 <= found[metric, "late"] < 4 * 3600
    assert found[metric, "paused"] == found[metric, "punctual"] == 0


def test_the_backlog_to_scale_on_has_only_the_jobs_that_a_worker_could_start(jobs, monitor):
    jobs.queue("mail", dead_letter="dead", retry=Retry(attempts=1))
    jobs.handler("mail")(lambda job: 1 / 0)
    jobs.queue("empty", concurrency=1)
    jobs.send("mail", 0)
    jobs.worker().run(until_idle=True)
    jobs.send("mail", 1, delay=3600)
    jobs.enqueue_workflow(jobs.prepare("mail", 3).after(jobs.prepare("mail", 2)))
    monitor.queue_counts(timeout=30)
    found = samples(exposition(monitor)[0].decode())
    assert [found["skiplock_queue_backlog", q] for q in ("mail", "dead", "empty")] == [1, 0, 0]
    # A queue with no job and no worker must report zero, or a query for it has no answer.
    assert found["skiplock_queue_jobs", "empty", "running"] == 0


@pytest.mark.only("postgresql")
def test_the_waiting_steps_of_a_pgmq_queue_have_its_workers(jobs):
    jobs.queue("events", source="pgmq")
    jobs.handler("events")(lambda job: None)
    jobs.enqueue_workflow(jobs.prepare("events", 1, delay=500))
    with jobs.worker(), closing(Monitor(jobs)) as monitor:
        monitor.queue_counts(timeout=30)
        found = samples(exposition(monitor)[0].decode())
    assert found["skiplock_queue_workers", "events:steps"] == 1


def test_the_libraries_are_only_imported_when_asked_for_and_a_missing_one_is_named():
    code = """if True:
        import sys, skiplock.cli, skiplock.telemetry.probes
        libraries = "opentelemetry", "prometheus_client", "watchfiles"
        assert not sys.modules.keys() & libraries
        sys.modules.update(dict.fromkeys(libraries))
        for name in "opentelemetry", "prometheus":
            try:
                __import__(f"skiplock.telemetry.{name}")
            except skiplock.MissingExtra as error:
                print(error, file=sys.stderr)
        skiplock.cli.main(["worker", "shop", "--reload"])
    """
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert re.findall(r"'\.\[(\w+)]", ran.stderr) == ["opentelemetry", "prometheus", "reload"]


APP = """
import logging, os, sys, time
from skiplock import Skiplock

jobs = Skiplock()
log = logging.getLogger("shop")

@jobs.task
def pid() -> int:
    return os.getpid()

@jobs.task
def wait_for_input() -> None:
    log.info("began")
    sys.stdin.readline()
"""

TRACED = """
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from skiplock.telemetry.opentelemetry import instrument

provider = TracerProvider()
exporter = ConsoleSpanExporter(formatter=lambda span: span.to_json(None) + "\\n")
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=10**6))
instrument(jobs, provider)

@jobs.task(executor="process", name="apart")
def apart() -> None:
    logging.getLogger("shop").warning("in a child")
"""

WEB = """
import prometheus_client, starlette.applications
from skiplock.integrations.fastapi import install
from skiplock.telemetry.prometheus import register_workers

logging.basicConfig(level="INFO")
install(app := starlette.applications.Starlette(), jobs)
prometheus_client.Counter("orders", "Orders.").inc()
register_workers(jobs)
"""


class Served:
    """A `skiplock worker` with JSON logs and a port."""

    def __init__(self, process):
        self.process = process
        self.port = int(re.search(r"127.0.0.1:(\d+)", self.line("Serving")["message"])[1])

    def line(self, words):
        lines = map(json.loads, self.process.stderr)
        return next(line for line in lines if words in line["message"])

    def get(self, path):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def probes(self):
        return self.get("/healthz")[0], self.get("/readyz")[0]

    def metric(self, *key):
        return samples(self.get("/metrics")[1]).get(key)


@pytest.fixture
def serve(tmp_path, url):
    with ExitStack() as stack:

        def serve(app, *options):
            write(tmp_path, {"shop.py": app})
            process = subprocess.Popen(
                [COMMAND, "worker", "shop", "--listen=0", "--log-format=json", *options],
                cwd=tmp_path,
                env=environment(SKIPLOCK_URL=url),
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return Served(process)

        yield serve


def test_a_web_applications_worker_serves_probes_and_metrics_until_it_exits(jobs, serve):
    worker = serve(APP + WEB)
    handle = jobs.send("default", {}, task="wait_for_input")
    assert worker.line("began")["job_id"] == handle.id
    until(lambda: worker.probes() == (200, 200))  # Its first job may begin a moment before.
    assert (worker.metric("skiplock_worker_slots_used"), worker.metric("orders_total")) == (1, 1)
    assert worker.get("/metrics")[1].count("# TYPE skiplock_worker_live") == 1
    assert worker.get("/")[0] == 404
    worker.process.terminate()
    worker.line("Stopping")
    assert worker.probes() == (200, 503)
    worker.process.communicate("\n")
    assert worker.process.returncode == 0


@pytest.mark.slow
def test_a_supervisor_answers_for_its_children_and_keeps_their_counts(jobs, serve):
    supervisor = serve(APP, "--processes=2", "--concurrency=3", "--lease=1")
    completed = "skiplock_attempts_total", "completed", "default", "pid"
    until(lambda: supervisor.metric("skiplock_worker_slots") == 6)
    pid = jobs.send("default", {}, task="pid").result(30)
    until(lambda: supervisor.metric(*completed) == 1)
    until(lambda: supervisor.probes() == (200, 200))

    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: supervisor.probes() == (503, 200))
    finally:
        os.kill(pid, signal.SIGKILL)
    supervisor.line("died")
    assert supervisor.metric(*completed) == 1
    jobs.send("default", {}, task="pid")
    until(lambda: supervisor.metric(*completed) == 2)
    until(lambda: supervisor.probes() == (200, 200))
    supervisor.process.terminate()
    supervisor.process.communicate()
    assert supervisor.process.returncode == 0


def test_a_port_that_is_taken_or_malformed_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = call(tmp_path, "worker", "shop", f"--listen={taken.getsockname()[1]}")
    assert_one_line(ran, "Address already in use")
    assert "HOST:PORT" in call(tmp_path, "worker", "shop", "--listen=:70000").stderr


@pytest.mark.slow
def test_a_django_job_in_a_child_process_has_its_span_and_its_log_fields(tmp_path, url):
    project = Project(tmp_path, "sqlite", url)
    with (project.folder / "shop/tasks.py").open("a") as tasks:
        tasks.write(f"import logging\n{TRACED}")
    id, headers = project.run("""
        handle = tasks.apart.enqueue()
        tasks.provider.shutdown()
        [handle.id, handle.get().headers]
    """)
    _, trace_id, created, _ = headers["traceparent"].split("-")
    output = project.manage("skiplock_worker", "--until-idle", "--log-format=json", "--listen=0")
    lines = [json.loads(line) for line in output.splitlines()]
    [span] = [line for line in lines if line.get("name") == "process default"]
    [theirs] = [line for line in lines if line.get("message") == "in a child"]
    assert span["parent_id"] == f"0x{created}"
    assert span["context"]["span_id"] == f"0x{theirs['span_id']}"
    assert (theirs["job_id"], theirs["task"], theirs["trace_id"]) == (id, "apart", trace_id)


def test_an_undecodable_byte_in_a_message_is_escaped():
    line = JsonFormatter().format(logging.makeLogRecord({"msg": "a\udc80"}))
    assert json.loads(line.encode())["message"] == "a\udc80"


def test_a_hung_handler_is_counted_and_fails_an_embedded_workers_liveness(jobs):
    register_workers(jobs, registry := CollectorRegistry())

    def value(name):
        return registry.get_sample_value(f"skiplock_worker_{name}")

    with overdue_job(jobs):
        until(lambda: value("hung_handlers") == 1)
        assert (value("slots_used"), value("live")) == (0, 0)
    assert value("hung_handlers") == 0


@pytest.mark.only("sqlite")
def test_limiters_are_measured_without_their_keys(jobs, monitor):
    vendor = jobs.limiter("vendor", concurrency=4, rate=Rate(10, per=3600))
    for key, cost in (("a", 5), ("b", 1)):
        jobs.send("q", 1, limiters=[vendor.use(key=key, cost=cost)])
    jobs.queue("q").fetch(2)
    vendor.pause(60)
    found = samples(exposition(monitor)[0].decode())
    expected = {"running": 2, "rate_used": 6, "utilization": 0.5, "keys": 2, "paused": 1}
    assert {key: value for key, value in found.items() if "limiter" in key[0]} == {
        (f"skiplock_limiter_{name}", "vendor"): value for name, value in expected.items()
    }
