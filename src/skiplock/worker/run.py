"""One call of a handler, for one job or a batch, from its claim to its outcomes."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import IntEnum
from time import monotonic
from typing import Any, Literal

import msgspec

from skiplock import outcome
from skiplock.codecs import codec_for_value
from skiplock.definition import Definition
from skiplock.errors import InvalidPayload, UsageError
from skiplock.job import Job, Record, Stoppable
from skiplock.options import Policy
from skiplock.outcome import JobTimeout, Outcome
from skiplock.worker.line import Line

Interruption = Literal["timeout", "cancel", "stop", "lost"]


class Care(IntEnum):
    NONE = 0
    # After a crash, a job that was only claimed looks like one that had started.
    RECORD_START = 1
    # So that if the worker dies again, there is no doubt which job killed it.
    ALONE = 2


class Lot(msgspec.Struct, gc=False):
    """What the runs of one claim share."""

    worker: Stoppable
    line: Line
    claimed_at: float
    start_by: float
    job_size: int


class Run(msgspec.Struct, eq=False, gc=False):
    lot: Lot
    records: Sequence[Record]
    definition: Definition
    policy: Policy
    care: Care = Care.NONE
    outcomes: Sequence[Outcome] = ()
    began: float = 0
    took: float | None = None
    # The asyncio task, or the thread's id, while the handler runs.
    runner: asyncio.Task[None] | int | None = None
    interruption: Interruption | None = None
    noticed: bool = False
    stuck_at: str = ""
    marked: dict[int, Outcome] | None = None

    def __str__(self) -> str:
        more = f" and {len(self.records) - 1} more" if len(self.records) > 1 else ""
        return f"job {self.records[0].id}{more} ({self.definition.title})"

    @property
    def worker(self) -> Stoppable:
        return self.lot.worker

    def notice_interruption(self) -> bool:
        if self.interruption is not None:
            self.noticed = True
        return self.noticed

    def mark(self, record: Record, *, result: object, error: BaseException | None) -> None:
        self._decide(record, self._natural(record, result, error))

    def reject(self, record: Record, error: InvalidPayload) -> None:
        self._decide(record, outcome.undecodable(record, self.policy, error))

    def _decide(self, record: Record, decided: Outcome) -> None:
        if self.took is not None:
            raise UsageError(f"job {record.id}: its handler has returned, so it is too late.")
        if self.marked is None:
            self.marked = {}
        self.marked[record.id] = decided

    def conclude(self, result: object, error: BaseException | None) -> None:
        """Work out the outcomes, now that the handler has returned `result` or raised `error`."""
        self.took = monotonic() - self.began
        self.runner = None
        policy = self.policy
        if result is None and error is None and self.interruption is None and not self.marked:
            self.outcomes = [outcome.completed(record, policy, None) for record in self.records]
        # A handler that was never told to stop did all of its work, so that work stands.
        elif self.interruption is None or (self.interruption != "timeout" and not self.noticed):
            self.outcomes = self._each(lambda record: self._natural(record, result, error))
        else:
            self.outcomes = self._each(lambda record: self._interrupted(record, error))

    def _each(self, decide: Callable[[Record], Outcome]) -> list[Outcome]:
        marked = self.marked or {}
        return [marked.get(record.id) or decide(record) for record in self.records]

    def _natural(self, record: Record, result: object, error: BaseException | None) -> Outcome:
        if error is not None:
            return outcome.raised(record, self.policy, error, self._elapsed())
        try:
            return outcome.completed(record, self.policy, self._encode(result))
        except Exception as refusal:
            # Its work is done, so another attempt would only do it twice.
            return outcome.failed(record, self.policy, refusal, self._elapsed())

    def _encode(self, result: object) -> str | None:
        if inspect.iscoroutine(result):
            result.close()
            raise UsageError(
                f"{self.definition.title} returned a coroutine, which nothing ran. "
                "Declare it, and any decorator's wrapper, with async def."
            )
        if result is None:
            return None
        # A batch handler's annotation says nothing of the results of its single jobs.
        codec = codec_for_value(result) if self.definition.batch_size else self.definition.result
        return codec.encode(result)

    def _interrupted(self, record: Record, error: BaseException | None) -> Outcome:
        if self.interruption == "cancel":
            return outcome.cancelled(record, self.policy)
        if self.interruption != "timeout":
            return outcome.stopped(record, self.policy, self._elapsed())
        timeout = JobTimeout(f"It ran past its timeout of {self.policy.timeout:g} s.")
        timeout.__cause__ = error
        if self.stuck_at:
            timeout.add_note(f"At that moment it was here:\n{self.stuck_at}")
        return outcome.raised(record, self.policy, timeout, self._elapsed())

    def _elapsed(self) -> float:
        return monotonic() - self.lot.claimed_at


current_run: ContextVar[Run] = ContextVar("skiplock_run")


def current_job() -> Job[Any]:
    """The job that the calling handler is running."""
    run = current_run.get(None)
    if run is None:
        raise UsageError("current_job() was called outside a job.")
    if run.definition.batch_size:
        raise UsageError("A batch has no current job: use the jobs that the handler was given.")
    return Job(run.records[0], run)
