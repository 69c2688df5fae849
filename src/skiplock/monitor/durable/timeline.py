"""Prepares for display what a job waits for, the durable calls that it made and what it emitted."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

import msgspec

from skiplock.model.durable import records as kinds
from skiplock.model.durable.records import Attempt, CallFailure, DurableRecord
from skiplock.model.durable.waits import Wait, WaitKind
from skiplock.model.job import AttemptError, to_datetime
from skiplock.model.record import ENDED, Record
from skiplock.monitor.durable.reading import RecordBounds, StoredTimeline
from skiplock.monitor.durable.redacting import RecordCensor
from skiplock.monitor.shown import Censor, Value

# A call is "stopped" if its job ended first. A compensation is only ever "registered".
CallState = Literal["completed", "failed", "unfinished", "stopped", "cancelled", "registered"]


@dataclass(slots=True)
class ShownCall:
    # Such as "step charge". The first word is the kind of call.
    title: str
    state: CallState
    began_at: datetime
    ended_at: datetime | None = None
    # The end of a sleep, the deadline of a signal, or the time of a step's next attempt.
    due_at: datetime | None = None
    # How many attempts of a step have ended.
    attempts: int = 0
    arguments: Value | None = None
    result: Value | None = None
    # Why the call has failed for good.
    failure: str | None = None
    errors: list[AttemptError] = field(default_factory=list)
    # In a join: its workflow, and the job that failed.
    workflow: int | None = None
    failed_job: int | None = None

    @property
    def kind(self) -> str:
        return self.title.partition(" ")[0]

    @property
    def took(self) -> float | None:
        return max(0, (self.ended_at - self.began_at).total_seconds()) if self.ended_at else None


@dataclass(frozen=True, slots=True)
class ShownUpdate:
    offset: int
    at: datetime
    value: Value


@dataclass(frozen=True, slots=True)
class ShownWait:
    kind: WaitKind
    title: str
    # With the job's claim, this identifies the wait without giving away its key.
    slot: int
    due_at: datetime | None = None
    # In a wait for a signal: its key, and whether it has been sent and is yet to be received.
    key: Value | None = None
    is_sent: bool = False
    workflow: int | None = None
    # The arguments that differ in a divergence.
    recorded: Value | None = None
    new: Value | None = None


@dataclass(frozen=True, slots=True)
class Timeline:
    """The latest calls and emitted values, oldest first, and counts of the earlier records."""

    claim: int
    waits: Sequence[ShownWait]
    waits_left_out: int
    calls: Sequence[ShownCall]
    records_left_out: int
    emitted: Sequence[ShownUpdate]
    emitted_left_out: int
    # The id of the workflow that runs the compensations.
    compensating: int | None

    @property
    def divergence(self) -> ShownWait | None:
        return next((wait for wait in self.waits if wait.kind == "divergence"), None)


def show(
    censor: Censor, job: Record, stored: StoredTimeline, bounds: RecordBounds, *, whole: bool
) -> Timeline:
    found, updates = stored.calls.records, sorted(stored.updates.records, key=lambda e: e.name)
    if not (found or updates or stored.waits):
        return Timeline(job.claim, (), 0, (), 0, (), 0, stored.compensating)
    guard = RecordCensor(censor, job, [*found, *stored.waits], bounds, whole=whole)
    waits = [_wait(guard, slot, each, stored) for slot, each in enumerate(stored.waits)]
    calls = [_call(guard, each, has_ended=job.state in ENDED) for each in _by_call(found)]
    values = [guard.decode(None, each.value) for each in updates]
    return Timeline(
        job.claim,
        [_redacted_wait(guard, wait) for wait in waits],
        stored.waits_left_out,
        [_redacted_call(guard, call) for call in calls],
        stored.calls.left_out,
        [
            ShownUpdate(int(update.call), _moment(update.began), guard.redact(None, value))
            for update, value in zip(updates, values, strict=True)
        ],
        stored.updates.left_out,
        stored.compensating,
    )


def _moment(epoch: float) -> datetime:
    # A sleep may be longer than a datetime can hold.
    moment = to_datetime(min(max(0, epoch), 2.5e11))
    assert moment
    return moment


def _wait(guard: RecordCensor, slot: int, wait: Wait, stored: StoredTimeline) -> ShownWait:
    shown = ShownWait(wait.kind, wait.title, slot, _moment(wait.due_at) if wait.due_at else None)
    if wait.kind == "signal":
        key = guard.decode(wait.title, wait.detail)
        return replace(shown, key=key, is_sent=wait.address in stored.sent)
    if wait.kind == "divergence":
        pair = msgspec.json.decode(wait.detail or "{}", type=dict[str, msgspec.Raw])
        recorded, new = (
            guard.decode(wait.title, bytes(pair[name]).decode()) for name in ("recorded", "new")
        )
        return replace(shown, recorded=recorded, new=new)
    return replace(shown, workflow=-wait.address) if wait.address else shown


def _redacted_wait(guard: RecordCensor, wait: ShownWait) -> ShownWait:
    key, recorded, new = (
        value and guard.redact(wait.title, value) for value in (wait.key, wait.recorded, wait.new)
    )
    if key and isinstance(key.json, dict):
        key = Value(next(iter(key.json.values()), None))
    return replace(wait, key=key, recorded=recorded, new=new)


def _by_call(found: Sequence[DurableRecord]) -> list[list[DurableRecord]]:
    def order(record: DurableRecord) -> tuple[object, ...]:
        is_end = record.kind == kinds.ABANDONED, record.kind in (kinds.RESULT, kinds.FAILURE)
        # Attempts are numbered at the end of their names, so a shorter name is an earlier one.
        return record.claim, record.began, is_end, len(record.name), record.name

    calls = defaultdict(list)
    for record in sorted(found, key=order):
        calls[record.call].append(record)
    return list(calls.values())


def _call(guard: RecordCensor, found: Sequence[DurableRecord], *, has_ended: bool) -> ShownCall:
    first = found[0]
    title, began_at = first.title or "", _moment(first.began)
    if first.kind == kinds.RESOLUTION:
        return ShownCall(f"resolved {title} with {first.value}", "completed", began_at)
    call = ShownCall(title, "unfinished", began_at)
    call.arguments = guard.decode(title, first.arguments) if first.arguments else None
    for record in found:
        call.state, call.ended_at = "stopped" if has_ended else "unfinished", None
        call.failure = call.failed_job = None  # A `retry()` makes a failed call again.
        with suppress(msgspec.DecodeError):  # Its value was too large to read.
            _apply(guard, call, record)
    if call.kind == "step":
        failures = max(len(call.errors), *(error.attempt for error in call.errors), 0)
        call.attempts = failures + (call.state == "completed")
        call.due_at = call.due_at if call.state == "unfinished" else None
    if call.result and call.arguments and call.arguments.withheld == "large":
        call.result = call.arguments  # The result may repeat a secret of the arguments.
    return call


def _apply(guard: RecordCensor, call: ShownCall, record: DurableRecord) -> None:
    value, written_at = record.value or "", _moment(record.written_at or 0)
    match record.kind:
        case kinds.RESULT:
            call.state, call.ended_at = "completed", written_at
            if call.kind != "sleep":
                call.result = guard.decode(call.title, record.value, is_list=call.kind == "join")
        case kinds.FAILURE:
            call.state, call.ended_at = "failed", written_at
            failure = msgspec.json.decode(value, type=CallFailure)
            call.failure, call.failed_job = failure.reason, failure.job
            call.errors += filter(None, [failure.error])
        case kinds.ATTEMPT:
            attempt = msgspec.json.decode(value, type=Attempt)
            call.due_at = _moment(attempt.due_at) if attempt.due_at else None
            call.errors += filter(None, [attempt.error])
        case kinds.WAIT:
            call.due_at = _moment(float(value)) if value else None
        case kinds.JOIN:
            call.workflow = int(value)
        case kinds.ABANDONED:
            call.state, call.ended_at = "cancelled", written_at
        case kinds.COMPENSATION:
            call.state = "registered"


def _redacted_call(guard: RecordCensor, call: ShownCall) -> ShownCall:
    return replace(
        call,
        arguments=call.arguments and guard.redact(call.title, call.arguments),
        result=call.result and guard.redact(call.title, call.result),
        failure=call.failure and guard.mask(call.failure),
        errors=list(map(guard.error, call.errors)),
    )
