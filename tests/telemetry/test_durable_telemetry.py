"""Durable functions in traces and metrics."""

import asyncio
from contextlib import suppress

import pytest
from prometheus_client import CollectorRegistry

from skiplock import Fail, Retry, current_job
from skiplock.telemetry.prometheus import register_workers
from skiplock.testing import Kit
from tests.telemetry.test_telemetry import Spans
from tests.worker.durable.conftest import Style

pytestmark = pytest.mark.only("sqlite")


@pytest.fixture
def spans(jobs):
    return Spans(jobs)


def describe(span):
    return span.attributes.get("error.type"), [event.name for event in span.events]


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
def test_each_attempt_of_a_step_is_a_span_and_a_replay_is_none(jobs, spans, is_async):
    style = Style(jobs, is_async)

    @jobs.task(retry=Retry(attempts=2, delay=0))
    def charge(password: str) -> None:
        if current_job().attempt == 1:
            raise ValueError(password)

    @jobs.task
    async def ship() -> None:
        with spans.start("inside"):
            pass

    @style.durable
    async def fulfil() -> None:
        await style.step(charge, "hunter" + "2")
        await style.step(ship)

    with Kit(jobs, replay=True) as kit:
        handle = fulfil.enqueue()
        kit.drain()

    runs, [inside] = spans.named("process default"), spans.named("inside")
    steps = [*spans.named("step charge"), *spans.named("step ship")]
    assert [describe(run) for run in runs] == [(None, ["parked"])] * 2 + [(None, [])]
    assert [(*step.attributes.values(), step.status.is_ok) for step in steps] == [
        (str(handle.id), "charge", 1, "ValueError", False),
        (str(handle.id), "charge", 2, True),
        (str(handle.id), "ship", 1, True),
    ]
    assert [span.parent.span_id for span in (*steps, inside)] == [
        span.context.span_id for span in (runs[0], runs[0], runs[1], steps[2])
    ]
    assert describe(steps[0]) == ("ValueError", ["exception"])
    assert "hunter2" not in steps[0].to_json()


def test_a_step_that_times_out_is_an_error_and_one_that_is_cancelled_is_not(jobs, spans):
    @jobs.task(retry=Retry(attempts=1))
    async def hang(n: int) -> None:
        began.set()
        await asyncio.Event().wait()

    @jobs.task(durable=True)
    async def impatient() -> None:
        step = asyncio.create_task(hang.astep(1))
        await began.wait()
        step.cancel()
        with suppress(asyncio.CancelledError):
            await step
        await hang.using(timeout=0.01).astep(2)

    began = asyncio.Event()
    impatient.enqueue()
    jobs.worker().run(until_idle=True)

    assert [describe(span) for span in spans.named("step hang")] == [
        (None, ["cancelled"]),
        ("skiplock.outcome.JobTimeout", []),
    ]
    [run] = spans.named("process default")
    assert describe(run) == ("skiplock.outcome.StepFailed", ["exception"])


def test_joined_jobs_and_compensations_continue_the_trace(jobs, spans):
    pack, refund = (jobs.task(lambda: None, name=name, queue=name) for name in ("pack", "refund"))

    @jobs.task(durable=True)
    def fulfil() -> None:
        current_job().on_failure(refund.prepare())
        current_job().join(pack.prepare())
        raise Fail

    with Kit(jobs) as kit:
        fulfil.enqueue()
        kit.drain(allow_failures=True)

    first, replay = spans.named("process default")
    assert first.context.trace_id == replay.context.trace_id
    for queue in ("pack", "refund"):
        [create], [process] = spans.named(f"create {queue}"), spans.named(f"process {queue}")
        assert create.parent.span_id == first.context.span_id
        assert process.parent.span_id == create.context.span_id


def test_a_parked_or_diverged_job_is_no_error_and_its_wait_is_no_delay(jobs, spans):
    register_workers(jobs, registry := CollectorRegistry())
    go, numbers = jobs.signal("go"), iter([1, 1, 2])

    @jobs.task
    def charge(n: int) -> None: ...

    @jobs.task(durable=True)
    def fulfil() -> None:
        charge.step(next(numbers, 2))
        go.receive(1)
        current_job().sleep(3600)

    def value(name, **labels):
        labels |= {"queue": "default", "task": "fulfil"}
        return registry.get_sample_value(f"skiplock_{name}", labels)

    with Kit(jobs) as kit:
        fulfil.enqueue()
        kit.drain()
        kit.advance(3600)
        go.send(1, None)
        kit.drain()
        kit.advance(3601)
        assert kit.drain(allow_failures=True).keys() == {"diverged"}

    runs = spans.named("process default")[:3]
    assert all(run.status.is_ok for run in runs)
    assert [(e.name, *e.attributes["skiplock.waits_for"]) for run in runs for e in run.events] == [
        ("parked", "signal go"),
        ("parked", "sleep"),
        ("diverged", "step charge"),
    ]
    assert [value("attempts_total", outcome=each) for each in ("failed", "retried")] == [0, 0]
    assert value("wait_seconds_sum") < 600
