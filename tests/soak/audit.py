"""Comparing the record with the tables, once the fleet has drained."""

import json
import math
import re
from collections import Counter, defaultdict
from itertools import pairwise

from skiplock.db.dialects import DIALECTS
from skiplock.db.url import parse_url
from tests.soak import checkpoints, workflows
from tests.soak.limits import LIMITED, Run, in_each_group, overlaps, overtaken, peak, split, windows
from tests.soak.record import Record
from tests.soak.story import Row, Story
from tests.soak.workers import LONGEST_STOP
from tests.support.servers import execute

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
    "over concurrency",
    "over group concurrency",
    "overlap in an ordered group",
    "out of order",
    "over rate",
    "over group rate",
    "key held twice",
    "duplicate of nothing",
    "tick fired twice",
    "tick missed",
    "checkpoint lost",
    "checkpoint never saved",
    *workflows.VIOLATIONS,
)
# The faults under which a worker can lose a claim while its handler runs on.
CUT_OFF = {"freeze", "blackout", "full"}
FAILS_ONCE = {"flaky", "resumes", "unique", *LIMITED}
EXAMPLES = 3


def dialect_of(url):
    return DIALECTS[parse_url(url).kind]("skiplock", "")


class Audit:
    def __init__(self, url, folder, lease):
        self._folder = folder
        self._lease = lease
        self.stories = defaultdict(Story)
        self._workers = defaultdict(list)
        for event in Record(folder / "record").events():
            if event.name in ("upset", "exit", "hung", "fault", "last_tick"):
                self._workers[event.name].append(event)
            else:
                self.stories[event.key].events.append(event)
        d = dialect_of(url)
        endings = {d.job: "NULL, NULL", d.history: f"{d.epoch('finished_at')}, result"}
        for table, ending in endings.items():
            select = f"SELECT payload, origin, id, state, failures, errors, {ending} FROM {table}"
            for payload, origin, *head, errors, at, result in execute(url, select):
                reasons = [f"{e['type']}: {e['message']}" for e in json.loads(errors or "[]")]
                tick = json.loads(origin or "{}").get("tick")
                key = -round(tick) if tick else json.loads(payload)["key"]
                self.stories[key].rows.append(Row(*head, reasons, at, json.loads(result or "null")))
        for (key,) in execute(url, "SELECT entry FROM ledger"):
            self.stories[key].effects += 1

        self._workflows = workflows.Workflows(url, d, self.stories)
        continued = self._workflows.continued()

        self.violations = defaultdict(list)
        for key, story in self.stories.items():
            if story.task != "workflow":
                for violation in (*self._judge(story, key in continued), *checkpoints.judge(story)):
                    self.violations[violation].append(key)
        for violation, key in self._workflows.judge():
            self.violations[violation].append(key)
        self._runs = [
            run for key, story in self.stories.items() for run in self._runs_of(key, story)
        ]
        self.excused = {run for run in self._runs if self._may_have_lost_its_claim(run)}
        self.peaks = {}
        for violation, key in (*self._judge_limits(), *self._judge_keys(), *self._judge_ticks()):
            self.violations[violation].append(key)

    def _judge(self, story, continued):
        row = story.rows[0] if story.rows else None
        starts, completed = story.named("start"), story.completed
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
            yield "tick fired twice" if story.task == "tick" else "stored twice"
        if story.effects > 1:
            yield "doubled effect"
        # A step's writes commit with its continuation, however that ends.
        committed = completed or continued
        if story.effects and not committed:
            yield "uncommitted effect"
        if committed and story.task.startswith("ledger") and not story.effects:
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
        if spent > (task in FAILS_ONCE) and not task.startswith("ledger"):
            return False
        if story.named("step") and not row.interrupted:
            return True  # The rest depends on its workflow, and is judged with that.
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

    def _runs_of(self, key, story):
        left = {event.detail: event.at for event in story.named("leave")}
        for event in story.named("enter"):
            end = left.get(event.detail) or self._death(event.pid, event.at)
            group = story.named("group")[0].detail
            yield Run(key, story.task, group, event.pid, float(event.detail), event.at, end)

    def _death(self, pid, alive_at):
        """When a run that noted no end is taken to have ended: at the first sign of its death."""
        fatal = [event for event in self._workers["upset"] if event.detail not in CUT_OFF]
        return min(
            (
                event.at
                for event in fatal + self._workers["exit"]
                if event.key == pid and event.at > alive_at - LONGEST_STOP
            ),
            default=math.inf,
        )

    def _is_final(self, run):
        """Whether this run completed its job, which proves that its claim held throughout."""
        story = self.stories[run.key]
        return story.completed and run.admitted == max(
            float(e.detail) for e in story.named("enter")
        )

    def _may_have_lost_its_claim(self, run):
        return not self._is_final(run) and any(
            event.key == run.pid
            and event.detail in CUT_OFF
            and run.admitted - self._lease <= event.at <= run.end
            for event in self._workers["upset"]
        )

    def _judge_limits(self):
        # Rates and order are judged by the times of admission, for which no fault is an excuse.
        every = split(self._runs, "queue")
        held = split(set(self._runs) - self.excused, "queue")
        rate, group_rate = LIMITED["rated"]["rate"], LIMITED["rated"]["group_rate"]
        measures = {
            "over concurrency": (LIMITED["capped"]["concurrency"], overlaps(held["capped"])),
            "over group concurrency": (
                LIMITED["grouped"]["group_concurrency"],
                in_each_group(overlaps, held["grouped"]),
            ),
            "overlap in an ordered group": (1, in_each_group(overlaps, held["ordered"])),
            "over rate": (rate.count, windows(every["rated"], rate.per)),
            "over group rate": (
                group_rate.count,
                in_each_group(windows, every["rated"], group_rate.per),
            ),
        }
        for violation, (limit, measure) in measures.items():
            counts = list(measure)
            self.peaks[violation] = f"{peak(counts)} of {limit}"
            yield from ((violation, run.key) for run, count in counts if count > limit)
        # An enqueue whose reply was lost may have committed after the producer's next one.
        known = [run for run in every["ordered"] if self.stories[run.key].named("acknowledged")]
        yield from (("out of order", run.key) for run in overtaken(known))

    def _judge_keys(self):
        # A job holds its key from when it is known to exist until its last run ends, at least.
        holds = []
        for run in filter(self._is_final, split(self._runs, "queue")["unique"]):
            story = self.stories[run.key]
            signs = story.named("acknowledged") + story.named("start")
            holds.append(run._replace(start=min(event.at for event in signs)))
        for run, count in in_each_group(overlaps, holds):
            if count > 1:
                yield "key held twice", run.key
        unique = {key: story for key, story in self.stories.items() if story.task == "unique"}
        groups = {key: story.named("group")[0].detail for key, story in unique.items()}
        stored = {row.id: groups[key] for key, story in unique.items() for row in story.rows}
        for key, story in unique.items():
            if any(stored.get(int(e.detail)) != groups[key] for e in story.named("duplicate")):
                yield "duplicate of nothing", key

    def _judge_ticks(self):
        fired = {-key for key, story in self.stories.items() if story.task == "tick"}
        last = max([*fired, *(event.key for event in self._workers["last_tick"])])
        for tick in range(min([*fired, last]), last + 1):
            if tick not in fired:
                yield "tick missed", -tick

    def repeats(self):
        """The ordinary jobs that ran again unasked, and those of them with no fault to blame."""
        repeated, unexplained = set(), set()
        for key, story in self.stories.items():
            if story.task.startswith(("ledger", "poison")):
                continue
            raised = [e for e in story.named("raise") if e.detail != "CancelledError"]
            asked = raised + story.named("retry")
            for first, second in pairwise(story.named("start")):
                if not any(first.at <= event.at <= second.at for event in asked):
                    repeated.add(key)
                    if not self._upsets(first, second.at):
                        unexplained.add(key)
        return repeated, unexplained

    def rescued(self):
        logs = "".join(path.read_text() for path in self._folder.glob("worker*.log"))
        return sum(map(int, re.findall(r"Rescued (\d+)", logs)))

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
        waits = [r.finished_at - s.events[0].at for s, r in rows if r.finished_at and s.events]
        repeated, unexplained = self.repeats()
        tracebacks = list(self.tracebacks())
        counts = {
            "faults": _tally(event.detail for event in self._workers["fault"]),
            "record": _tally(seen),
            "jobs": _tally(row.state for _, row in rows),
            "failed": _tally(story.task for story, row in rows if row.state == "failed"),
            "workflows": _tally(self._workflows.tally()),
            "resumed from a checkpoint": sum(
                not event.detail.endswith(" 0") for s in stories for event in s.named("loaded")
            ),
            "ledger rows": sum(story.effects for story in stories),
            "runs under a limit or a key": _tally(run.queue for run in self._runs),
            "  excused, as their worker was frozen or cut off": len(self.excused),
            "ticks": sum(story.task == "tick" for story in stories),
            "rescued": self.rescued(),
            "longest from enqueue to ending": f"{max(waits, default=0):.0f} s",
            "worker exits": _tally(event.detail for event in self._workers["exit"]),
            "workers that would not stop": len(self._workers["hung"]),
            "ordinary jobs run more than once": len(repeated),
            "  with no fault to blame": len(unexplained),
            "tracebacks that are not a job's": len(tracebacks),
        }
        lines = [f"{name}: {value}" for name, value in counts.items()]
        lines.append("")
        for name in VIOLATIONS:
            most = f" (reached {self.peaks[name]})" if name in self.peaks else ""
            lines.append(f"{name}: {len(self.violations.get(name, ()))}{most}")
        for name, keys in {**self.violations, "repeated": sorted(unexplained)}.items():
            lines += [f"\n{name}, key {key}: {self.stories.get(key)}" for key in keys[:EXAMPLES]]
        return "\n".join([*lines, *(f"\n{entry}" for entry in tracebacks[:EXAMPLES])])


def _tally(items):
    return ", ".join(f"{name} {n}" for name, n in sorted(Counter(items).items())) or "none"
