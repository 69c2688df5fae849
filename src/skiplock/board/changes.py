"""Runs changes to jobs, and lets a large change continue in the background."""

import logging
import threading
from collections.abc import Sequence
from time import monotonic

from skiplock.errors import SkiplockError, UsageError
from skiplock.monitor import Operator, refusals
from skiplock.monitor.query import CHANGES, Among, Matching
from skiplock.monitor.words import counted

REPLY_TIMEOUT = 0.25
MOST_AT_ONCE = 3
# Seconds for which every page shows how a long change ended.
SHOWN_FOR = 30

log = logging.getLogger("skiplock.board")

# Why each change may leave a job as it is.
RULES = {
    "retry": "Only a failed or cancelled job can be retried. A job that has a dead letter needs a "
    "redrive, and a skipped step comes back with the step that caused the skip.",
    "redrive": "Only a waiting dead letter can be redriven.",
    "run_now": "Only a scheduled job can be brought forward.",
    "cancel": "Only a job that waits or runs can be cancelled.",
    "delete": "A running job cannot be deleted, nor a step whose workflow may need its result.",
}


class BulkChange:
    def __init__(
        self, operator: Operator, name: str, wanted: Sequence[Matching], among: Among
    ) -> None:
        self._operator, self._name, self._wanted, self._among = operator, name, wanted, among
        self.error: str | None = None
        self._refused = 0
        self.ended_at: float | None = None
        # If the process ends first, each committed batch of a thousand jobs stays changed.
        self.thread = threading.Thread(target=self._run, name="skiplock board", daemon=True)

    def _run(self) -> None:
        try:
            with self._operator.changing(
                self._name, "; ".join(map(str, self._wanted)), self._wanted
            ):
                for each in self._wanted:
                    self._refused += len(each.refused(self._name))
                    each.change(self._name, self._among)
                if not any(each.changed for each in self._wanted):
                    raise UsageError(f"No job was changed. {RULES[self._name]}")
        except Exception as error:
            force = f"run `skiplock jobs {self._name} --force`"
            self.error = refusals.reworded(error, force) or type(error).__name__
            if not isinstance(error, SkiplockError):
                log.exception("A change from the board failed.")
        self.ended_at = monotonic()
        log.info("%s", self)

    def __str__(self) -> str:
        verb, count = CHANGES[self._name], sum(each.changed for each in self._wanted)
        if self.ended_at is None:
            return f"{verb.doing}: {counted(count, 'job')} so far."
        if self.error:
            return verb.summary(self._wanted, self.error)
        parts = [verb.summary(self._wanted)]
        if self._refused:
            parts.append(
                f"Left out {counted(self._refused, 'job')} whose work may have been undone."
            )
        selected = sum(len(each.filter.ids or ()) for each in self._wanted)
        if (left := selected - count - self._refused) > 0:
            parts.append(f"Left {counted(left, 'selected job')} unchanged. {RULES[self._name]}")
        return " ".join(parts)


class Changes:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._long: list[BulkChange] = []

    def make(
        self, operator: Operator, name: str, wanted: Sequence[Matching], among: Among
    ) -> BulkChange | None:
        """Start a change, and return it if it ends quickly. Otherwise `long` lists it."""
        if sum(each.ended_at is None for each in self.long()) >= MOST_AT_ONCE:
            raise UsageError(f"{MOST_AT_ONCE} large changes are under way. Let one of them end.")
        change = BulkChange(operator, name, wanted, among)
        change.thread.start()
        change.thread.join(REPLY_TIMEOUT)
        if change.ended_at is not None:
            return change
        with self._lock:
            self._long.append(change)
        return None

    def long(self) -> list[BulkChange]:
        with self._lock:
            now = monotonic()
            self._long = [each for each in self._long if now - (each.ended_at or now) < SHOWN_FOR]
            return list(self._long)
