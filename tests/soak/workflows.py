"""The audit of workflows: comparing each one's plan and record with what was stored."""

import json
import math
from collections import Counter, defaultdict
from contextlib import closing

import msgspec

from skiplock import Skiplock, SkiplockError
from tests.soak.plans import Plan, cleanups, every
from tests.soak.rounds import Round
from tests.soak.story import Row
from tests.support.servers import execute

VIOLATIONS = (
    "workflow lost",
    "workflow stored twice",
    "ghost workflow",
    "workflow never ended",
    "wrong workflow ending",
    "wrong workflow result",
    "step lost",
    "step started early",
    "skipped step started",
    "step released after a cancel",
    "retry repeated a step",
    "wrong step ending",
    "wrong step result",
    "news left",
)


class Workflows:
    def __init__(self, url, dialect, stories):
        self._stories = stories
        self._plans = {
            key: msgspec.json.decode(event.detail, type=Plan)
            for key, story in stories.items()
            for event in story.named("plan")
        }
        self._stored, self._results = defaultdict(list), {}
        keys = {}
        with closing(Skiplock(url)) as app:
            for id, state in execute(url, f"SELECT id, state FROM {dialect.workflow}"):
                workflow = app.workflow(id)
                if not (name := workflow.get().name).isdecimal():
                    continue  # It has a durable function's joined jobs or compensations.
                keys[id] = key = int(name)
                self._stored[key].append((id, state))
                if state == "completed":
                    self._results[key] = _result(workflow)
        news = execute(url, f"SELECT DISTINCT workflow FROM {dialect.step_news}")
        self._with_news = [keys.get(id, 0) for (id,) in news]

    def continued(self):
        """The keys of the steps whose continuations were stored."""
        return {
            step.key
            for plan in self._plans.values()
            for step in every(plan.steps)
            if any(self._stories[each.key].rows for each in step.continuation)
        }

    def tally(self):
        counts = Counter(state for stored in self._stored.values() for _, state in stored)
        names = {"withdrawn": "withdrawn", "cancelled": "stopped by cancel", "retry": "retried"}
        for key in self._plans:
            counts.update(names[e.name] for e in self._stories[key].events if e.name in names)
        return counts + Counter({"continuations": len(self.continued())})

    def judge(self):
        """Yield (violation, the key of a workflow or of a step)."""
        yield from (("news left", key) for key in self._with_news)
        for key, plan in self._plans.items():
            story, stored = self._stories[key], self._stored[key]
            steps = {step.key: self._stories[step.key] for step in every(plan.steps)}
            rows = {key: step.rows[0] for key, step in steps.items() if step.rows}
            signs = any(step.rows or step.effects or step.named("start") for step in steps.values())
            promised = {int(event.detail) for event in story.named("acknowledged")}
            if story.named("withdrawn"):
                if stored or signs:
                    yield "ghost workflow", key
            elif promised - dict(stored).keys() or (signs and not stored):
                yield "workflow lost", key
            elif len(stored) > 1:
                yield "workflow stored twice", key
            elif stored:
                yield from self._judge_rounds(key, plan, steps, rows)

    def _judge_rounds(self, key, plan, steps, rows):
        story, [(_, state)] = self._stories[key], self._stored[key]
        asked = {each for each in steps if story.named("cancel") or steps[each].named("cancel")}
        cancelled_at = min((event.at for event in story.named("cancelled")), default=math.inf)
        first = Round(self._stories, rows, asked=asked, cancelled_at=cancelled_at)
        if any(event.detail for event in story.named("cancelled")):
            first.spared = cleanups(plan.steps)
        rounds = [(first, state)]
        for retry in story.named("retry"):
            first.until = retry.at
            first.rows = {
                each: Row(*json.loads(event.detail))
                for each, step in steps.items()
                for event in step.named("retry")
            }
            kept = {"values": first.values, "carried": first.carried}
            second = Round(self._stories, rows, first.rows, since=retry.at, **kept)
            rounds = [(first, retry.detail), (second, state)]
        for each, ending in rounds:
            if ending == "running":
                yield "workflow never ended", key
                return
            if any(row.finished_at is None for row in each.rows.values()):
                yield "wrong workflow ending", key
                return
            yield from each.judge(plan.steps)
            if ending not in each.states(plan.steps):
                yield "wrong workflow ending", key
        if state == "completed":
            get, wanted = first.values.get, plan.wanted
            right = [*map(get, wanted)] if isinstance(wanted, list) else get(wanted)
            if self._results[key] != right:
                yield "wrong workflow result", key


def _result(workflow):
    try:
        return workflow.result(1)
    except SkiplockError as error:
        return error
