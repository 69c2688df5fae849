"""Traces that run from an enqueue into its job, by OpenTelemetry's conventions for messaging."""

import asyncio
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from skiplock.app import Skiplock
from skiplock.errors import InvalidPayload, MissingExtra
from skiplock.model.call import Call
from skiplock.model.job import Job
from skiplock.model.outcome import LONGEST_TRACEBACK, Parking, deciding, storable, summarise
from skiplock.outcome import Cancel, JobTimeout, Snooze
from skiplock.telemetry.logs import stamp_records
from skiplock.worker.context import running
from skiplock.worker.durable.step_execution import StepExecution
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.outcome_log import outcome_name

try:
    from opentelemetry import context, propagate, trace
except ImportError:
    raise MissingExtra("Tracing", "opentelemetry") from None

__all__ = ["instrument"]

# Seconds that a job in a child process waits for its spans to be exported.
FLUSH_TIMEOUT = 0.5

_instrumented: "WeakKeyDictionary[Skiplock, _Tracing]" = WeakKeyDictionary()


def instrument(
    jobs: Skiplock, tracer_provider: trace.TracerProvider | None = None, *, links: bool = False
) -> None:
    """Trace an app's jobs: one span for each enqueue, and a child span for each attempt.

    In a durable function, each attempt of a step is a child span of the job's attempt. Call this
    where the app is created, before adding other middleware. A second call for the same app
    replaces the settings of the first.

    Args:
        jobs: The app.
        tracer_provider: The provider to use. Defaults to the global provider.
        links: If True, each attempt starts a new trace that is only linked to its enqueue. A batch
            always does.
    """
    if (tracing := _instrumented.get(jobs)) is None:
        tracing = _instrumented[jobs] = _Tracing()
        jobs.on_enqueue(tracing.create)
        jobs.middleware(tracing.process)
        jobs._registry.step_middleware.append(tracing.step)
    tracing.provider, tracing.links = tracer_provider, links
    tracing.tracer = trace.get_tracer("skiplock", tracer_provider=tracer_provider)
    stamp_records()  # A child process has no formatter that would call this.


class _Tracing:
    provider: trace.TracerProvider | None
    tracer: trace.Tracer
    links: bool

    def create(self, call: Call[Any]) -> dict[str, str] | None:
        """Record a "create" span, not a "send": the write comes later, and may be shared."""
        if "traceparent" in call.headers:
            return None
        destination = call.topic or call.queue
        span = self.tracer.start_span(
            f"create {destination}",
            kind=trace.SpanKind.PRODUCER,
            attributes=_attributes("create", destination, call.task),
        )
        span.end()
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(span))
        return headers

    def process(self) -> Iterator[None]:
        execution = running("Tracing")
        jobs: list[Job[Any]] = [Job(record, execution.codebook) for record in execution.undecided()]
        origins = [_origin(job) for job in jobs]
        links = [
            trace.Link(created, {"messaging.message.id": str(job.id)})
            for job, origin in zip(jobs, origins, strict=True)
            if (created := trace.get_current_span(origin).get_span_context()).is_valid
        ]
        first, parent = jobs[0], origins[0]
        attributes = _attributes("process", first.queue, first.task)
        attributes["messaging.client.id"] = execution.worker.name
        if execution.definition.batch_size:
            attributes["messaging.batch.message_count"] = len(jobs)
            parent = context.Context()
        else:
            attributes |= {"messaging.message.id": str(first.id), "skiplock.attempt": first.attempt}
            if self.links:
                parent = trace.set_span_in_context(trace.INVALID_SPAN, parent)  # Keeps its baggage.
        span = self.tracer.start_span(
            f"process {first.queue}", parent, trace.SpanKind.CONSUMER, attributes, links
        )
        try:
            with _in_span(span, parent, execution):
                yield
        finally:
            if execution.definition.in_process:
                self._flush()

    def step(self) -> Iterator[None]:
        """A step has its function's context, also on another thread, so that gives its parent."""
        execution = running("Tracing")
        step: Job[Any] = Job(execution.records[0], execution.codebook)
        attributes: dict[str, str | int] = {
            "messaging.message.id": str(step.id),
            "skiplock.task": step.task or "",
            "skiplock.attempt": step.attempt,
        }
        span = self.tracer.start_span(f"step {step.task}", attributes=attributes)
        with _in_span(span, None, execution):
            yield

    def _flush(self) -> None:
        """Export spans before this child process is killed. Use a thread: exporters can hang."""
        if flush := getattr(self.provider or trace.get_tracer_provider(), "force_flush", None):
            thread = threading.Thread(target=flush, name="skiplock spans", daemon=True)
            thread.start()
            thread.join(FLUSH_TIMEOUT)


def _attributes(operation: str, destination: str, task: str | None) -> dict[str, str | int]:
    return {
        # The conventions have renamed the first to the second, and backends read either.
        "messaging.system": "skiplock",
        "messaging.system.name": "skiplock",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
        **({"skiplock.task": task} if task else {}),
    }


def _origin(job: Job[Any]) -> context.Context:
    """Extract into an empty context, or the job would join the trace that started its worker."""
    try:
        return propagate.extract(job.headers, context.Context())
    except InvalidPayload:  # Plain SQL can store any headers.
        return context.Context()


@contextmanager
def _in_span(
    span: trace.Span, parent: context.Context | None, execution: Execution
) -> Iterator[None]:
    token = context.attach(trace.set_span_in_context(span, parent))
    try:
        yield
    except BaseException as error:
        _record_outcome(span, execution, error)
        raise
    else:
        _record_outcome(span, execution, None)
    finally:
        context.detach(token)
        span.end()


def _record_outcome(span: trace.Span, execution: Execution, error: BaseException | None) -> None:
    error = None if error is None else deciding(error)
    if execution.relayed and isinstance(parking := execution.relayed[0], Parking):
        name = "diverged" if outcome_name(parking) == "diverged" else "parked"
        span.add_event(name, {"skiplock.waits_for": sorted({w.title for w in parking.waits})})
    elif execution.interruption == "timeout":
        _fail(span, JobTimeout, "It ran past its timeout.")
    elif execution.interruption and execution.cut_short:
        span.set_attribute("skiplock.interruption", execution.interruption)
    elif isinstance(error, Snooze | Cancel) or _is_cancelled_step(execution, error):
        span.add_event("snoozed" if isinstance(error, Snooze) else "cancelled")
    elif error is not None:
        _record_error(span, execution, error)
    elif kinds := [
        kind for kind in execution.marked_errors if not issubclass(kind, Snooze | Cancel)
    ]:
        _fail(span, min(kinds, key=str), "A job was marked as failed.")


def _is_cancelled_step(execution: Execution, error: BaseException | None) -> bool:
    """Whether a step's own function has cancelled it, as `asyncio.wait_for` does."""
    is_step = isinstance(execution, StepExecution) and isinstance(error, asyncio.CancelledError)
    task = execution.runner
    return is_step and isinstance(task, asyncio.Task) and bool(task.cancelling())


def _record_error(span: trace.Span, execution: Execution, error: BaseException) -> None:
    """Record the error with the job's secrets masked, which `record_exception` would not do."""
    mask = execution.mask_for_log
    message, stack = summarise(error, mask), mask("".join(traceback.format_exception(error)))
    _fail(span, type(error), message)
    details = {
        "exception.type": _name(type(error)),
        "exception.message": message,
        "exception.stacktrace": storable(stack, LONGEST_TRACEBACK),
    }
    span.add_event("exception", details)


def _fail(span: trace.Span, kind: type[BaseException], why: str) -> None:
    span.set_attribute("error.type", _name(kind))
    span.set_status(trace.StatusCode.ERROR, why)


def _name(kind: type[BaseException]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
