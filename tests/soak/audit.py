"""Comparing the record with the tables, once the fleet has drained."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from skiplock.connections.url import parse_url
from skiplock.store.dialects import DIALECTS
from tests.servers import execute
from tests.soak.record import Record

VIOLATIONS = (
    "lost",
    "ghost",
    "stranded",
    "stored twice",
    "doubled effect",
    "missing effect",
    "uncommitted effect",
    "single attempt started twice",
    "wrong ending",
)
EXAMPLES = 3


class Row(NamedTuple):
    id: int
    state: str
    failures: int
    errors: list[str]
    finished_at: float | None


@dataclass
class Story:
    """All that is known of one key."""

    events: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    effects: int = 0

    def named(self, name):
        return [event for event in self.events if event.name == name]

    @property
    def task(self):
        return self.named("offered")[0].detail

    def __str__(self):
        lines = [f"{e.at:.3f} pid {e.pid} {e.name} {e.detail}" for e in self.events[:20]]
        return "\n    ".join([f"{self.effects} effect(s), {self.rows}", *lines])


def dialect_of(url):
    return DIALECTS[parse_url(url).kind]("skiplock", "")


class Audit:
    def __init__(self, url, folder, lease):
        self._folder = folder
        self._lease = lease
        self.stories = defaultdict(Story)
        self._workers = defaultdict(list)
        for event in Record(folder / "record").events():
            if event.name in ("upset", "exit", "hung", "fault"):
                self._workers[event.name].append(event)
            else:
                self.stories[event.key].events.append(event)
        d = dialect_of(url)
        for table, finished in ((d.job, "NULL"), (d.history, d.epoch("finished_at"))):
            select = f"SELECT payload, id, state, failures, errors, {finished} FROM {table}"
            for payload, *head, errors, at in execute(url, select):
                reasons = [f"{e['type']}: {e['message']}" for e in json.loads(errors or "[]")]
                self.stories[json.loads(payload)["key"]].rows.append(Row(*head, reasons, at))
        for (key,) in execute(url, "SELECT entry FROM ledger"):
            self.stories[key].effects += 1

        self.violations = defaultdict(list)
        for key, story in self.stories.items():
            for violation in self._judge(story):
                self.violations[violation].append(key)

    def _judge(self, story):
        row = story.rows[0] if story.rows else None
        starts, completed = story.named("start"), bool(row and row.state == "completed")
        promised = {int(event.detail) for event in story.named("acknowledged")}
        if story.named("withdrawn"):
            if row or starts:
                yield "ghost"
        elif (
            promised - {each.id for each in story.rows}
            or (starts and not row)
            or (completed and not story.named("end"))
        ):
            yield "lost"
        if len(story.rows) > 1:
            yield "stored twice"
        if story.effects > 1:
            yield "doubled effect"
        if story.effects and not completed:
            yield "uncommitted effect"
        if completed and story.task.startswith("ledger") and not story.effects:
            yield "missing effect"
        if story.task.startswith("once") and len(starts) > 1:
            yield "single attempt started twice"
        if row and row.finished_at is None:
            yield "stranded"
        elif row and not self._rightly_ended(story, row):
            yield "wrong ending"

    def _rightly_ended(self, story, row):
        task, starts = story.task, story.named("start")
        # Only a handler's own error spends an attempt, and a ledger job's SQL can always fail.
        spent = row.failures - (row.state == "failed")
        if spent > (task == "flaky") and not task.startswith("ledger"):
            return False
        if row.state == "cancelled":
            return bool(story.named("cancel"))
        if row.state == "completed":
            return task not in ("poison", "ledger_doomed")
        reason = row.errors[-1]
        if reason.startswith("Fail:"):
            return task == "ledger_doomed"
        if reason.startswith("Interrupted:") and task.startswith("once"):
            # It may have been about to start, and then nothing says on which worker.
            last = starts[-1] if starts else story.events[0]
            return bool(self._upsets(last, row.finished_at))
        if not (reason.startswith("Interrupted: It crashes its worker") and starts):
            return False
        if task == "poison":
            return len(starts) <= 5
        # An innocent job takes the blame only if faults also hit it when it ran alone.
        return len(starts) > 2 and all(
            self._upsets(start, row.finished_at) - {"poison"} for start in starts[-2:]
        )

    def _upsets(self, start, until):
        """What befell the worker of this start, up to then."""
        pid = int(start.detail) if start.name == "start" else None
        return {
            event.detail
            for event in self._workers["upset"]
            if pid in (None, event.key) and start.at - self._lease <= event.at <= until
        }

    def repeats(self):
        """The ordinary jobs that ran again unasked, and those of them with no fault to blame."""
        repeated, unexplained = set(), set()
        for key, story in self.stories.items():
            if story.task.startswith(("ledger", "poison")):
                continue
            raised = [e for e in story.named("raise") if e.detail != "CancelledError"]
            for first, second in pairwise(story.named("start")):
                if not any(first.at <= event.at <= second.at for event in raised):
                    repeated.add(key)
                    if not self._upsets(first, second.at):
                        unexplained.add(key)
        return repeated, unexplained

    def tracebacks(self):
        for path in sorted(self._folder.glob("worker*.log")):
            # A log entry's later lines are indented, so these begin entries.
            for entry in re.split(r"\n(?=\d{4}-|Traceback)", path.read_text()):
                if "Traceback" in entry and "failed for good" not in entry.partition("\n")[0]:
                    yield f"{path.name}: {entry}"

    def report(self):
        stories = self.stories.values()
        rows = [(story, row) for story in stories for row in story.rows]
        seen = Counter(event.name for story in stories for event in story.events)
        seen["unknown"] = seen["offered"] - seen["acknowledged"] - seen["withdrawn"]
        waits = [r.finished_at - s.events[0].at for s, r in rows if r.finished_at]
        logs = "".join(path.read_text() for path in self._folder.glob("worker*.log"))
        repeated, unexplained = self.repeats()
        tracebacks = list(self.tracebacks())
        counts = {
            "faults": _tally(event.detail for event in self._workers["fault"]),
            "record": _tally(seen),
            "jobs": _tally(row.state for _, row in rows),
            "failed": _tally(story.task for story, row in rows if row.state == "failed"),
            "ledger rows": sum(story.effects for story in stories),
            "rescued": sum(map(int, re.findall(r"Rescued (\d+)", logs))),
            "longest from enqueue to ending": f"{max(waits, default=0):.0f} s",
            "worker exits": _tally(event.detail for event in self._workers["exit"]),
            "workers that would not stop": len(self._workers["hung"]),
            "ordinary jobs run more than once": len(repeated),
            "  with no fault to blame": len(unexplained),
            "tracebacks that are not a job's": len(tracebacks),
        }
        lines = [f"{name}: {value}" for name, value in counts.items()]
        lines += ["", *(f"{name}: {len(self.violations.get(name, ()))}" for name in VIOLATIONS)]
        for name, keys in {**self.violations, "repeated": sorted(unexplained)}.items():
            lines += [f"\n{name}, key {key}: {self.stories[key]}" for key in keys[:EXAMPLES]]
        return "\n".join([*lines, *(f"\n{entry}" for entry in tracebacks[:EXAMPLES])])


def _tally(items):
    return ", ".join(f"{name} {n}" for name, n in sorted(Counter(items).items())) or "none"
