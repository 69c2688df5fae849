"""Comparing the record with the tables, once the fleet has drained."""

from collections import Counter, defaultdict

from tests.soak import checkpoints, tables, workflows
from tests.soak.durable import audit as durable
from tests.soak.excuses import KEEP_THE_GIL, Excuses
from tests.soak.limits import (
    LIMITED,
    LIMITERS,
    Run,
    in_each_group,
    overlaps,
    overtaken,
    peak,
    split,
    windows,
)
from tests.soak.logs import Logs
from tests.soak.queues import LIMITS, ORDERED, SHARING
from tests.soak.record import Record
from tests.soak.story import Story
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
    "unexplained repeat",
    "wrong ending",
    "over concurrency",
    "over group concurrency",
    "overlap in an ordered group",
    "out of order",
    "over rate",
    "over group rate",
    "over a limiter's concurrency",
    "over a limiter's rate",
    "claimed under a paused limiter",
    "key held twice",
    "duplicate of nothing",
    "tick fired twice",
    "tick missed",
    "checkpoint lost",
    "checkpoint never saved",
    *workflows.VIOLATIONS,
    *durable.VIOLATIONS,
    "worker would not stop",
    "unexpected traceback",
)
# The events whose key is not a job's.
OF_THE_FLEET = (
    "upset",
    "exit",
    "would_not_stop",
    "fault",
    "pooler_wait",
    "last_tick",
    "limiter_paused",
)
FAILS_ONCE = {"flaky", "resumes", "hangs", "unique", *LIMITS, *SHARING}
POISON_STARTS = 7
EXAMPLES = 3
# SQLite's clock counts milliseconds.
CLOCK_STEP = 0.002


def read_stories(url, record, pgmq_queues=()):
    """Return the story of each key, and the fleet's events by name."""
    stories, of_workers = defaultdict(Story), defaultdict(list)
    for event in record.events():
        if event.name in OF_THE_FLEET:
            of_workers[event.name].append(event)
        else:
            stories[event.key].events.append(event)
    for key, row in tables.jobs(url, pgmq_queues):
        stories[key].rows.append(row)
    for (key,) in execute(url, "SELECT entry FROM ledger"):
        stories[key].effects += 1
    return stories, of_workers


class Audit:
    def __init__(self, url, folder, lease, pgmq_queues=()):
        self.logs = Logs(folder)
        self.stories, self._workers = read_stories(url, Record(folder / "record"), pgmq_queues)
        self._excuses = Excuses(self._workers["upset"], self._workers["exit"], self.stories, lease)
        self._workflows = workflows.Workflows(url, tables.dialect_of(url), self.stories)
        continued = self._workflows.continued()
        self.durable = durable.DurableAudit(url, self.stories, self._excuses)

        self.violations = defaultdict(list)
        for key, story in self.stories.items():
            if story.task != "workflow" and not durable.is_durable(story):
                for violation in (*self._judge(story, key in continued), *checkpoints.judge(story)):
                    self.violations[violation].append(key)
        for violation, key in (*self._workflows.judge(), *self.durable.judge()):
            self.violations[violation].append(key)
        self._runs = [
            run for key, story in self.stories.items() for run in self._runs_of(key, story)
        ]
        self.excused = {run for run in self._runs if self._may_have_lost_its_claim(run)}
        self.peaks = {}
        for judge in (self._judge_limits, self._judge_pauses, self._judge_keys, self._judge_ticks):
            for violation, key in judge():
                self.violations[violation].append(key)
        for violation, example in self._judge_workers():
            self.violations[violation].append(example)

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
        # A ledger job's commit can fail after its handler has ended, which stores an error.
        failed_commits = row.failures if row and story.task.startswith("ledger") else 0
        if self._repeats(story).count(False) > failed_commits:
            yield "unexplained repeat"
        if row and row.finished_at is None:
            yield "stranded"
        elif row and not self._rightly_ended(story, row):
            yield "wrong ending"

    def _repeats(self, story):
        # A workflow's retry erases the errors that would explain a ledger step's repeats.
        is_unknown = story.task.startswith("ledger") and story.named("retry")
        return [] if is_unknown else list(self._excuses.repeats(story))

    def _rightly_ended(self, story, row):
        task, starts = story.task, story.named("start")
        # Only a handler's own error spends an attempt, and a ledger job's SQL can always fail.
        spent = row.failures - (row.state == "failed")
        if spent > (story.base_task in FAILS_ONCE) and not task.startswith("ledger"):
            return False
        if story.named("step") and not row.interrupted:
            return True  # The rest depends on its workflow, and is judged with that.
        if row.state == "cancelled":
            return bool(story.named("cancel"))
        if row.state == "completed" and task == "hangs":
            return [error.partition(":")[0] for error in row.errors] == ["JobTimeout"]
        if row.state == "completed":
            return task not in ("poison", "ledger_doomed")
        reason = row.errors[-1]
        if reason.startswith("Fail:"):
            return task == "ledger_doomed"
        if reason.startswith("Interrupted:") and task.startswith("once"):
            # It may have been about to start, and then nothing says on which worker.
            last = starts[-1] if starts else story.events[0]
            return bool(self._excuses.for_a_lost_claim(last, row.finished_at))
        if not (reason.startswith("Interrupted: It crashes its worker") and starts):
            return False
        if task == "poison":
            return len(starts) <= POISON_STARTS
        # An innocent job takes the blame only if a fault also hit its last start, which was alone.
        faults = self._excuses.for_a_lost_claim(starts[-1], row.finished_at)
        return len(starts) > 2 and bool(faults - {"poison"})

    def _runs_of(self, key, story):
        left = {event.detail: event.at for event in story.named("leave")}
        cost = next((float(event.detail) for event in story.named("cost")), 1)
        for event in story.named("enter"):
            end = left.get(event.detail) or self._excuses.death(event.pid, event.at)
            group = story.named("group")[0].detail
            admitted = float(event.detail)
            yield Run(key, story.base_task, group, event.pid, admitted, event.at, end, cost)

    def _is_final(self, run):
        """Whether this run completed its job, which proves that its claim held throughout."""
        story = self.stories[run.key]
        return story.completed and run.admitted == max(
            float(e.detail) for e in story.named("enter")
        )

    def _may_have_lost_its_claim(self, run):
        on_loop = not self.stories[run.key].task.endswith("_plain")
        return not self._is_final(run) and self._excuses.could_not_stop(run, on_loop=on_loop)

    def _judge_limits(self):
        # Rates and order are judged by the times of admission, for which no fault is an excuse.
        every = split(self._runs, "queue")
        held = split(set(self._runs) - self.excused, "queue")
        rate, group_rate = LIMITED["rated"]["rate"], LIMITED["rated"]["group_rate"]
        sharing = [run for run in self._runs if run.queue in SHARING]
        shared_rate = LIMITERS["vendor"]["rate"]
        measures = {
            "over concurrency": (LIMITED["capped"]["concurrency"], overlaps(held["capped"])),
            "over group concurrency": (
                LIMITED["grouped"]["group_concurrency"],
                in_each_group(overlaps, held["grouped"]),
            ),
            "overlap in an ordered group": (
                1,
                [each for queue in ORDERED for each in in_each_group(overlaps, held[queue])],
            ),
            "over rate": (rate.count, windows(every["rated"], rate.per)),
            "over group rate": (
                group_rate.count,
                in_each_group(windows, every["rated"], group_rate.per),
            ),
            "over a limiter's concurrency": (
                LIMITERS["customer"]["concurrency"],
                in_each_group(overlaps, set(sharing) - self.excused),
            ),
            "over a limiter's rate": (shared_rate.count, windows(sharing, shared_rate.per)),
        }
        for violation, (limit, measure) in measures.items():
            counts = list(measure)
            self.peaks[violation] = peak(counts), limit
            yield from ((violation, run.key) for run, count in counts if count > limit)
        # An enqueue whose reply was lost may have committed after the producer's next one.
        for queue in ORDERED:
            known = [run for run in every[queue] if self.stories[run.key].named("acknowledged")]
            yield from (("out of order", run.key) for run in overtaken(known))

    def _judge_pauses(self):
        sharing = [run for run in self._runs if run.queue in SHARING]
        for pause in self._workers["limiter_paused"]:
            customer, end = pause.detail.split()
            for run in sharing:
                is_during = pause.at + CLOCK_STEP < run.admitted < float(end) - CLOCK_STEP
                if is_during and customer in ("*", run.group):
                    yield "claimed under a paused limiter", run.key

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

    def _judge_workers(self):
        for event in self._workers["would_not_stop"]:
            if not self._excuses.for_a_slow_stop(event):
                yield "worker would not stop", f"pid {event.key}, at {event.at:.3f}"
        for entry in self.logs.tracebacks():
            yield "unexpected traceback", entry

    def failures(self):
        """Why the run has not passed. Empty if it has."""
        has_run = any(story.named("end") for story in self.stories.values())
        found = [name for name, examples in self.violations.items() if examples]
        return found if has_run else [*found, "no job ran"]

    def report(self):
        stories = self.stories.values()
        rows = [(story, row) for story in stories for row in story.rows]
        seen = Counter(event.name for story in stories for event in story.events)
        seen["unknown"] = seen["offered"] - seen["acknowledged"] - seen["withdrawn"]
        waits = [r.finished_at - s.events[0].at for s, r in rows if r.finished_at and s.events]
        pooler_waits = [f"{float(event.detail):.0f} s" for event in self._workers["pooler_wait"]]
        counts = {
            "faults": _tally(event.detail for event in self._workers["fault"]),
            "record": _tally(seen),
            "jobs": _tally(row.state for _, row in rows),
            "  on pgmq": _tally(row.state for _, row in rows if row.on_pgmq),
            "failed": _tally(story.task for story, row in rows if row.state == "failed"),
            "workflows": _tally(self._workflows.tally()),
            "durable functions": _tally(self.durable.tally()),
            "resumed from a checkpoint": sum(
                not event.detail.endswith(" 0") for s in stories for event in s.named("loaded")
            ),
            "ledger rows": sum(story.effects for story in stories),
            "runs under a limit or a key": _tally(run.queue for run in self._runs),
            "  excused, as their worker was frozen, or stalled while cut off": len(self.excused),
            "  interrupted for an unconfirmed lease": self.logs.interrupted_for_a_lease(),
            "pauses of a limiter": len(self._workers["limiter_paused"]),
            "ticks": sum(story.task == "tick" for story in stories),
            "rescued": self.logs.rescued(),
            "GIL holds": _tally(
                s.task for s in stories if s.task in KEEP_THE_GIL for _ in s.named("end")
            ),
            "waits for a full pooler": ", ".join(pooler_waits) or "none",
            "processes replaced for a hung thread": self.logs.replaced(),
            "longest from enqueue to ending": f"{max(waits, default=0):.0f} s",
            "worker exits": _tally(event.detail for event in self._workers["exit"]),
            "workers killed for stopping too slowly": len(self._workers["would_not_stop"]),
            "jobs run again after a fault": sum(any(self._repeats(story)) for story in stories),
        }
        lines = [f"{name}: {value}" for name, value in counts.items()]
        lines.append("")
        for name in VIOLATIONS:
            most = " (reached {:g} of {})".format(*self.peaks[name]) if name in self.peaks else ""
            lines.append(f"{name}: {len(self.violations.get(name, ()))}{most}")
        for name, examples in self.violations.items():
            lines += [f"\n{name}, {self._describe(each)}" for each in examples[:EXAMPLES]]
        return "\n".join(lines)

    def _describe(self, example):
        return (
            example if isinstance(example, str) else f"key {example}: {self.stories.get(example)}"
        )


def _tally(items):
    return ", ".join(f"{name} {n}" for name, n in sorted(Counter(items).items())) or "none"
