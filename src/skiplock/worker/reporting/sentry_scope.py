"""Each execution's scope and span in the application's Sentry SDK, and the events of failed jobs.

A failure is sent as its handler ends, with the exception itself. A failure that has no exception in
this process, or that only the database can confirm, is sent once its outcome is stored.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import time
from typing import Any

import msgspec

from skiplock.client.sentry import active_sdk, incoming_trace
from skiplock.errors import InvalidPayload
from skiplock.model import tracebacks
from skiplock.model.job import AttemptError, Job
from skiplock.model.outcome import Outcome, deciding
from skiplock.model.record import Record
from skiplock.outcome import JobTimeout, RolledBack, StepFailed
from skiplock.store.settle import Claims
from skiplock.worker import log
from skiplock.worker.execution.execution import Execution
from skiplock.worker.reporting.sentry_events import (
    ORIGIN,
    Hint,
    SentryEvent,
    install_filters,
    mask_event,
)

# Seconds that a child process waits for its events to be sent.
FLUSH_TIMEOUT = 2

Failure = tuple[Record, Outcome]


def enter_scope(execution: Execution, *, is_step: bool = False, in_child: bool = False) -> None:
    """Give an execution that has just begun its scope, if Sentry is on. `conclude` leaves it."""
    if sdk := active_sdk():
        scope = execution.sentry = SentryScope(sdk, is_step=is_step)
        has_children = execution.claim.client.connector.features.child_processes
        runs_here = in_child or not (execution.definition.in_process and has_children)
        with sdk.utils.capture_internal_exceptions():
            scope.enter(execution, has_span=runs_here or is_step)


def report_settled(executions: Sequence[Execution], lost: Claims) -> None:
    """Send the failures that were not sent as their handlers ended."""
    sdk = active_sdk()
    for execution in executions:
        # The execution and its scope refer to each other, and an execution is not collected.
        scope, execution.sentry = execution.sentry, None
        sent = scope.reported if scope else ()
        left = [
            (record, outcome)
            for record, outcome in _failures(execution)
            if record.id not in sent and (outcome.id, outcome.claim) not in lost
        ]
        if sdk and left:
            with sdk.utils.capture_internal_exceptions():
                (scope or SentryScope(sdk)).report_later(execution, left)


def _failures(execution: Execution) -> Iterator[Failure]:
    for record, outcome in zip(execution.records, execution.outcomes, strict=True):
        if outcome.state == "failed":
            yield record, outcome


class SentryScope:
    """It belongs to the thread that owns its execution."""

    def __init__(self, sdk: Any, *, is_step: bool = False) -> None:
        install_filters(sdk)
        self._sdk, self._is_step = sdk, is_step
        self._stack = ExitStack()
        self._scopes: tuple[Any, Any] | None = None
        self._span: Any = None
        # The exception that each job has failed with, by id.
        self.raised: dict[int, BaseException] = {}
        # The ids of the failed jobs that need no further event.
        self.reported: set[int] = set()
        # Whether a child process runs the handler, and has a Sentry SDK of its own.
        self.child_reports = False
        self._has_sent = False

    def enter(self, execution: Execution, *, has_span: bool) -> None:
        sdk, first = self._sdk, execution.records[0]
        scope = self._stack.enter_context(sdk.isolation_scope())
        self._scopes = scope, sdk.get_current_scope()
        scope.add_event_processor(partial(self._edit, execution))
        if self._is_step:
            scope.set_tag("skiplock.step", first.task)
        else:
            scope.clear_breadcrumbs()
            scope.set_new_propagation_context()
            scope.set_transaction_name(first.task or first.queue, source="task")
            scope.set_tag("skiplock.task", first.task or first.queue)
            scope.set_tag("skiplock.queue", first.queue)
        scope.set_context("skiplock", _context(execution, execution.records))
        self._start_span(execution, has_span)

    def _start_span(self, execution: Execution, has_span: bool) -> None:
        sdk, first = self._sdk, execution.records[0]
        name, op = first.task or first.queue, "function" if self._is_step else "queue.process"
        headers: Mapping[str, str] = {}
        if not (self._is_step or execution.definition.batch_size):
            with suppress(InvalidPayload):  # Plain SQL can store any headers.
                headers = incoming_trace(Job(first, execution.codebook).headers)
        attributes = _attributes(execution, is_step=self._is_step)
        if _streams_spans(sdk):
            attributes |= {"sentry.op": op, "sentry.origin": ORIGIN}
            start = partial(sdk.traces.start_span, name=name, attributes=attributes)
            if not self._is_step:
                sdk.traces.continue_trace(headers)
                attributes["sentry.segment.name.source"] = "task"
                start = partial(start, parent_span=None)
        elif self._is_step:
            start = partial(sdk.start_span, op=op, name=name, origin=ORIGIN)
        else:
            continued = sdk.continue_trace(headers, op=op, name=name, source="task", origin=ORIGIN)
            start = partial(sdk.start_transaction, continued)
        if has_span:
            self._span = self._stack.enter_context(start())
            for key, value in () if _streams_spans(sdk) else attributes.items():
                self._span.set_data(key, value)

    def _edit(self, execution: Execution, event: SentryEvent, hint: Hint) -> SentryEvent | None:
        self._has_sent = True
        return mask_event(execution, event, hint)

    def concluded(self, execution: Execution) -> None:
        """Send the failures that are certain, and leave the scope."""
        quietly = self._sdk.utils.capture_internal_exceptions
        with quietly():
            failures = [each for each in _failures(execution) if self._is_due(execution, each[0])]
            if failures:
                with self._in_scopes():
                    self._report(execution, failures)
        with quietly(), self._stack:
            if self._span is not None:
                self._set_status(execution)
        if self._is_step:
            execution.sentry = None
        self.raised = {
            record.id: self.raised[record.id]
            for record, _ in _failures(execution)
            if record.id in self.raised and record.id not in self.reported
        }

    def _is_due(self, execution: Execution, record: Record) -> bool:
        if (error := self.raised.get(record.id)) is None:
            return False
        if self._is_step:
            is_stopped = execution.interruption not in (None, "timeout")
            return not (is_stopped or isinstance(error, asyncio.CancelledError | RolledBack))
        # Only the database knows whether the transaction that completed the job has committed.
        return record.id not in (execution.staged or ())

    def _set_status(self, execution: Execution) -> None:
        has_failed = any(
            outcome.errors
            and record.id not in (execution.staged or ())
            and not (
                self._is_step and isinstance(self.raised.get(record.id), asyncio.CancelledError)
            )
            for record, outcome in zip(execution.records, execution.outcomes, strict=True)
        )
        if _streams_spans(self._sdk):
            self._span.status = "error" if has_failed else "ok"
        else:
            self._span.set_status("internal_error" if has_failed else "ok")

    def report_later(self, execution: Execution, failures: Sequence[Failure]) -> None:
        with self._stack:
            if self._scopes is None:  # It never began.
                self.enter(execution, has_span=False)
            with self._in_scopes():
                self._report(execution, failures)
        self.raised = {}

    def needs_flush(self) -> bool:
        return self._has_sent or bool(self._span is not None and self._span.sampled)

    def flush(self) -> None:
        with self._sdk.utils.capture_internal_exceptions():
            self._sdk.flush(timeout=FLUSH_TIMEOUT)

    @contextmanager
    def _in_scopes(self) -> Iterator[None]:
        assert self._scopes
        (isolation, current), api = self._scopes, self._sdk.scope
        with api.use_isolation_scope(isolation), api.use_scope(current):
            yield

    def _report(self, execution: Execution, failures: Iterable[Failure]) -> None:
        """Send one event for each exception, which may have failed a whole batch."""
        alike: dict[object, tuple[list[AttemptError], list[Record]]] = {}
        for record, outcome in failures:
            errors = msgspec.json.decode(outcome.errors or "", type=list[AttemptError])
            raised, key = self.raised.get(record.id), (errors[-1].type, errors[-1].message)
            is_shared = raised is not None and not isinstance(raised, JobTimeout)
            alike.setdefault(id(raised) if is_shared else key, (errors, []))[1].append(record)
            self.reported.add(record.id)
        for errors, records in alike.values():
            if (error := self.raised.get(records[0].id)) is None:
                error = log.exception_of(log.loggable(errors[-1], execution.codebook))
            if not (_is_expiry(errors[-1]) or _was_reported(deciding(error))):
                self._send(execution, records, error, errors[:-1])

    def _send(
        self,
        execution: Execution,
        records: Sequence[Record],
        error: BaseException,
        earlier: Sequence[AttemptError],
    ) -> None:
        sdk, frames = self._sdk, tracebacks.without_worker(error)
        how = {"mechanism": {"type": "skiplock", "handled": False}}
        if sdk.VERSION.startswith("2."):
            how["client_options"] = sdk.get_client().options
        event, hint = sdk.utils.event_from_exception((type(error), error, frames), **how)
        if frames is None or str(frames.tb_frame.f_globals.get("__name__")).startswith("skiplock."):
            # With none of the task's frames, Sentry would put all tasks' timeouts in one issue.
            event["fingerprint"] = ["{{ default }}", records[0].task or records[0].queue]
        event["breadcrumbs"] = {"values": list(map(_breadcrumb, earlier))}
        sdk.capture_event(event, hint, contexts={"skiplock": _context(execution, records)})


def _streams_spans(sdk: Any) -> bool:
    """Release 3 has only this API for spans. Release 2 has transactions, and later an option."""
    is_chosen = getattr(sdk.tracing_utils, "has_span_streaming_enabled", lambda options: False)
    return not sdk.VERSION.startswith("2.") or bool(is_chosen(sdk.get_client().options))


def _context(execution: Execution, records: Sequence[Record]) -> dict[str, object]:
    first = records[0]
    context = {"task": first.task, "queue": first.queue, "worker": execution.worker.name}
    if execution.definition.batch_size:
        return {**context, "job_ids": [record.id for record in records[:100]]}
    return {**context, "job_id": first.id, "attempt": first.failures + 1}


def _attributes(execution: Execution, *, is_step: bool) -> dict[str, object]:
    first = execution.records[0]
    if is_step:
        return {"skiplock.attempt": first.failures + 1}
    shared = {"messaging.system": "skiplock", "messaging.destination.name": first.queue}
    if execution.definition.batch_size:
        return {**shared, "messaging.batch.message_count": len(execution.records)}
    waited = (first.started_at or time()) - (first.run_at or time())
    return {
        **shared,
        "messaging.message.id": str(first.id),
        "messaging.message.retry.count": first.failures,
        "messaging.message.receive.latency": max(0, waited * 1000),
    }


def _breadcrumb(error: AttemptError) -> dict[str, object]:
    return {
        "type": "error",
        "level": "warning",
        "category": "skiplock",
        "timestamp": error.at,
        "message": f"Attempt {error.attempt} failed. {error}",
    }


def _is_expiry(error: AttemptError) -> bool:
    return (error.module, error.type) == ("skiplock.outcome", "Expired")


def _was_reported(error: BaseException) -> bool:
    """Whether this only passes on the failure of a step or a joined job, which had its event."""
    cause = error.error if isinstance(error, StepFailed) else None
    without_event = "Expired", "Interrupted", "CancelledError", "RolledBack"
    return cause is not None and cause.type not in without_event
