"""The audit of durable functions: comparing each one's script and record with what was stored."""

import json
from collections import Counter, defaultdict
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import msgspec

from skiplock import Skiplock
from tests.soak.durable.scripts import STEPS, WITH_EFFECT, Script, every, updates
from tests.soak.plans import value
from tests.soak.rounds import ROUNDING
from tests.soak.tables import dialect_of
from tests.support.servers import execute

# It also finds some of the violations that any job can have, such as "doubled effect".
VIOLATIONS = (
    "wrong function result",
    "step ran after its record",
    "step returned before its record",
    "sleep ended early",
    "signal lost",
    "signal received twice",
    "ghost signal",
    "signals out of order",
    "signal changed in a replay",
    "wrong updates",
    "compensation missed",
    "needless compensation",
    "compensations out of order",
)


class StepRecords(NamedTuple):
    """The claims that stored a step's records."""

    endings: list[int]
    # By the number of the attempt that failed.
    failures: dict[int, int]


def is_durable(story):
    return story.task.startswith("durable_")


def numbers(story, name):
    return [tuple(map(int, event.detail.split())) for event in story.named(name)]


class DurableAudit:
    def __init__(self, url, stories, excuses):
        self._stories, self._excuses = stories, excuses
        self._scripts = [
            msgspec.json.decode(event.detail, type=Script)
            for story in stories.values()
            for event in story.named("script")
        ]
        d = dialect_of(url)
        self._records = defaultdict(lambda: StepRecords([], {}))
        steps = f"""SELECT skiplock_name, claim, arguments, value FROM {d.job_record}
                    WHERE SUBSTR(title, 1, 5) = 'step ' ORDER BY claim"""
        for name, claim, arguments, text in execute(url, steps):
            stored = self._records[json.loads(arguments)["key"]]
            # A step that could get no connection is snoozed, with no error, and keeps its attempt.
            if name[0] == "a" and "error" in json.loads(text):
                stored.failures[len(stored.failures) + 1] = claim
            elif name[0] in "rf":
                stored.endings.append(claim)
        self._unreceived = defaultdict(list)
        signals = f"SELECT value FROM {d.job_signal} WHERE address > 0 ORDER BY id"
        for (stored,) in execute(url, signals):
            key, serial = json.loads(stored)
            self._unreceived[key].append(serial)
        with closing(Skiplock(url)) as app:
            self._updates = {s.key: _updates(app, stories[s.key]) for s in self._scripts}

    def judge(self):
        """Yield (violation, the key of a function or of one of its actions)."""
        for script in self._scripts:
            story = self._stories[script.key]
            if story.named("withdrawn"):
                if story.rows or story.named("start"):
                    yield "ghost", script.key
            elif not story.rows:
                if story.named("acknowledged") or story.named("start"):
                    yield "lost", script.key
            elif len(story.rows) > 1:
                yield "stored twice", script.key
            elif story.rows[0].finished_at is None:
                yield "stranded", script.key
            else:
                yield from self._judge_function(script, story, story.rows[0])
            for action in every(script.actions):
                yield from ((violation, action.key) for violation in self._judge_signals(action))

    def _judge_function(self, script, story, row):
        emitted = []
        total = self._total(script.actions, script.key, emitted)
        if script.ending == "return":
            ending = "completed", [], total
        elif story.named("cancel"):
            ending = "cancelled", [], None
        else:
            ending = "failed", [f"Fail: with {total}"], None
        if (row.state, row.errors, row.result) != ending:
            yield "wrong function result", script.key
        if list(self._excuses.repeats(story)).count(False) > self._parked_by_cancel(script, story):
            yield "unexplained repeat", script.key
        wanted = [*(["value", each] for each in emitted), [row.state, row.result]]
        if any(seen != wanted for seen in self._updates[script.key]):
            yield "wrong updates", script.key
        yield from self._judge_actions(script.actions)
        calls = [action.jobs[0] for action in script.actions if action.kind == "on_failure"]
        yield from self._judge_compensations(calls, row)

    def _parked_by_cancel(self, script, story):
        """A parked function with branches is cancelled if it takes over a second to unwind."""
        return any(action.branches for action in script.actions) * sum(
            event.detail == "CancelledError" and self._excuses.was_stalled(event)
            for event in story.named("raise")
        )

    def _total(self, actions, total, emitted):
        """What these actions should come to. What they should emit is added to the list."""
        for action in actions:
            if action.kind in STEPS and action.kind != "doomed":
                total = value(action.key, [total])
            elif action.kind == "receive":
                total = value(action.key, [total, *self._received(action.key)])
            elif action.kind == "join":
                total = value(action.key, [value(job.key, [total]) for job in action.jobs])
            elif action.kind == "gather":
                total = value(action.key, [self._total(b, total, []) for b in action.branches])
            elif action.kind == "emit":
                emitted += updates(action, total)
        return total

    def _judge_actions(self, actions):
        for action in actions:
            story = self._stories[action.key]
            if action.kind in STEPS:
                yield from ((each, action.key) for each in self._judge_step(action, story))
            elif action.kind == "sleep" and story.named("woke"):
                slept = story.named("woke")[0].at - story.named("sleeping")[0].at
                if slept < action.seconds - ROUNDING:
                    yield "sleep ended early", action.key
            elif action.kind == "join":
                for job in action.jobs:
                    yield from ((each, job.key) for each in self._judge_job(job, "lost"))
            for branch in action.branches:
                yield from self._judge_actions(branch)

    def _judge_step(self, action, story):
        # Claims rise, so they put starts and records in order even if a worker was frozen.
        stored, attempts = self._records[action.key], numbers(story, "attempt")
        if len(stored.endings) > 1:
            yield "stored twice"
        if not (stored.endings and attempts):
            yield "lost"
            return
        ended_in = min(stored.endings)
        if len(set(attempts)) < len(attempts) or any(
            claim > stored.failures.get(attempt, ended_in) for claim, attempt in attempts
        ):
            yield "step ran after its record"
        if any(claim < ended_in for (claim,) in numbers(story, "returned")):
            yield "step returned before its record"
        yield from self._judge_work(action, story, len(stored.failures))

    def _judge_job(self, action, if_missing):
        story = self._stories[action.key]
        if len(story.rows) > 1:
            yield "stored twice"
        if not (story.completed and story.named("end")):
            yield if_missing
        else:
            yield from self._judge_work(action, story, story.rows[0].failures)

    def _judge_work(self, action, story, failures):
        wanted = int(action.kind in WITH_EFFECT)
        if story.effects > wanted:
            yield "doubled effect" if wanted else "uncommitted effect"
        elif story.effects < wanted:
            yield "missing effect"
        # A transaction can fail at any time, and that spends an attempt.
        has_transaction = wanted or action.kind == "doomed"
        if not has_transaction and failures != bool(action.retry_after):
            yield "wrong ending"
        if list(self._excuses.repeats(story)).count(False) > failures * has_transaction:
            yield "unexplained repeat"

    def _judge_compensations(self, calls, row):
        stories = [self._stories[call.key] for call in calls]
        if row.state == "completed":
            for call, story in zip(calls, stories, strict=True):
                if story.rows or story.effects or story.named("start"):
                    yield "needless compensation", call.key
            return
        for call in calls:
            yield from ((each, call.key) for each in self._judge_job(call, "compensation missed"))
        if all(story.completed and story.named("end") for story in stories):
            free_at = row.finished_at
            for call, story in zip(calls[::-1], stories[::-1], strict=True):
                if story.named("start")[0].at < free_at - ROUNDING:
                    yield "compensations out of order", call.key
                free_at = max(story.rows[0].finished_at, story.named("end")[0].at)

    def _received(self, key):
        by_place = {place: serial for place, _, serial in numbers(self._stories[key], "received")}
        return [by_place[place] for place in sorted(by_place)]

    def _judge_signals(self, action):
        story = self._stories[action.key]
        answers = {int(e.detail.split()[0]): e.detail.split()[1] for e in story.named("signal")}
        if action.kind == "relay" and story.effects:
            answers = {1: "acknowledged"}
        receipts, received = set(numbers(story, "received")), self._received(action.key)
        if len(receipts) > len(received) or (received and action.kind == "time_out"):
            yield "signal changed in a replay"
        found = [*received, *self._unreceived[action.key]]
        if len(set(found)) < len(found):
            yield "signal received twice"
        if any(answers.get(serial, "withdrawn") == "withdrawn" for serial in found) or any(
            sent_to != action.key for _, sent_to, _ in receipts
        ):
            yield "ghost signal"
        promised = {serial for serial, answer in answers.items() if answer == "acknowledged"}
        if promised - set(found):
            yield "signal lost"
        # A send whose reply was lost may have committed after the next one.
        if any(a > b for a, b in pairwise(serial for serial in found if serial in promised)):
            yield "signals out of order"

    def tally(self):
        counts = Counter()
        for script in self._scripts:
            story = self._stories[script.key]
            counts.update(row.state for row in story.rows)
            counts["runs cut short by a death"] += _cut_short(story)
            counts["runs suspended"] += sum(e.detail == "Suspended" for e in story.named("raise"))
            counts["updates watched live"] += len(story.named("watched"))
            for action in every(script.actions):
                part = self._stories[action.key]
                counts["signals received"] += len(self._received(action.key))
                counts["effects"] += part.effects
                if action.kind == "on_failure":
                    counts["compensations"] += self._stories[action.jobs[0].key].completed
                elif self._records[action.key].endings:
                    attempts = [attempt for _, attempt in numbers(part, "attempt")]
                    counts["steps"] += 1
                    counts["steps run again after a fault"] += len(set(attempts)) < len(attempts)
        return counts


def _cut_short(story):
    return len(story.named("start")) - len(story.named("end")) - len(story.named("raise"))


def _updates(app, story):
    """Lists of [kind, value]: what a new watcher gets, and what one that resumes has in all."""
    if not story.rows or story.rows[0].finished_at is None:
        return []

    def read(after):
        return [[u.kind, u.value] for u in app.handle(story.rows[0].id).watch(after=after)]

    if not (live := [json.loads(event.detail) for event in story.named("watched")]):
        return [read(None)]
    offset, kind, _ = live[-1]
    return [read(None), [each[1:] for each in live] + (read(offset) if kind == "value" else [])]
