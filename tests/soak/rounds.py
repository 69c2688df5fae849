"""What each step of a workflow should have done, given how its parents ended. No I/O.

A round lasts from a workflow's enqueue or retry to its end.
"""

import math
from dataclasses import dataclass, field

from tests.soak.plans import every, value

# SQLite's clock counts milliseconds.
ROUNDING = 0.002


@dataclass
class Round:
    stories: dict
    # How each step that exists ended, by key, and the same for the round before.
    rows: dict
    before: dict = field(default_factory=dict)
    since: float = 0
    until: float = math.inf
    # The keys of the steps that someone asked to cancel, and when all were said to be.
    asked: set = field(default_factory=set)
    cancelled_at: float = math.inf
    # The keys of the clean-up steps, if that cancel let them run.
    spared: set = field(default_factory=set)
    # What each step returns if it completes, and what each was given when it continued.
    values: dict = field(default_factory=dict)
    carried: dict = field(default_factory=dict)
    _skipped: set = field(default_factory=set)

    def judge(self, steps, given=(), owner=None):
        """Yield (violation, a step's key)."""
        for step in steps:
            continued = any(each.key in self.rows for each in step.continuation)
            if step.key not in self.rows or not self.rows.keys() >= set(step.parents):
                yield "step lost", step.key
                continue
            for violation in self._judge(step, given, owner, continued):
                yield violation, step.key
            if continued and step.key in self.carried:
                if step.key in self.asked:
                    self.asked |= {each.key for each in step.continuation}
                yield from self.judge(step.continuation, self.carried[step.key], step.key)
                self.values[step.key] = self.values.get(step.continuation[-1].key)
            if self._completed(step.key) and self.rows[step.key].result != self.values.get(
                step.key
            ):
                yield "wrong step result", step.key

    def _judge(self, step, given, owner, continued):
        key, row, starts = step.key, self.rows[step.key], self._starts(step.key)
        was_completed = key in self.before and self.before[key].state == "completed"
        if starts and (was_completed or key in self.carried):
            yield "retry repeated a step"
        if was_completed:
            allowed = {"completed"}
        elif key in self.carried:  # Its parents let it go in the round before.
            allowed = self._endings_of_continuation(step)
        elif self._is_skipped(step):
            self._skipped.add(key)
            allowed = {"cancelled"}
            if starts:
                yield "skipped step started"
        else:
            yield from self._judge_starts(step, starts, owner)
            taken = [
                self.values.get(k) if self._completed(k) else None for k in map(abs, step.takes)
            ]
            self.values[key] = value(key, taken or given)
            if continued:
                self.carried[key] = [self.values[key]]
                allowed = self._endings_of_continuation(step)
            elif step.continuation:
                allowed = set()
            else:
                allowed = {"failed" if step.broken and not self.before else "completed"}
        if key in self.asked:
            allowed.add("cancelled")
        # Whether a crash was rightly blamed on it is judged as for any job.
        if row.state not in allowed and not row.interrupted:
            yield "wrong step ending"

    def _judge_starts(self, step, starts, owner):
        if not starts:
            return
        signs = [self.rows[key].finished_at - ROUNDING for key in step.parents]
        # A later end may be that of a run which had lost its claim.
        ends = [self._first_end(key) for key in step.parents if self._completed(key)]
        if min(starts) < max([*signs, *ends, self._first_end(owner) if owner else 0]):
            yield "step started early"
        if max(ends, default=0) > self.cancelled_at and step.key not in self.spared:
            yield "step released after a cancel"

    def _endings_of_continuation(self, step):
        if self._completed(step.continuation[-1].key):
            return {"completed"}
        owned = {self.rows[each.key].state for each in step.continuation if each.key in self.rows}
        return owned & {"failed"}

    def _is_skipped(self, step):
        if step.when == "failed" and all(map(self._completed, step.parents)):
            return True
        return not all(map(self._completed, step.needs))

    def _completed(self, key):
        return key in self.rows and self.rows[key].state == "completed"

    def _first_end(self, key):
        return min((event.at for event in self.stories[key].named("end")), default=math.inf)

    def _starts(self, key):
        # By the time of its claim, since a frozen worker may start it in the next round.
        admitted = self.stories[key].named("admitted")
        return [event.at for event in admitted if self.since <= float(event.detail) < self.until]

    def states(self, steps):
        """The states in which the workflow may end, once its steps have been judged."""
        ended = {s.key: self.rows[s.key].state for s in every(steps) if s.key in self.rows}
        cancelled = {key for key, state in ended.items() if state == "cancelled"}
        if "failed" in ended.values():
            return {"failed"}
        if cancelled - self._skipped:
            return {"cancelled"}
        # A cancel may have reached a step before it was skipped.
        return {"completed", "cancelled"} if cancelled & self.asked else {"completed"}
