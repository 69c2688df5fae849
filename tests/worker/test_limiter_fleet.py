"""Limiters across worker processes that are killed, judged by the handlers' record."""

import json
import random
import time
from typing import NamedTuple

import pytest

from skiplock.store import records
from tests.soak.limits import ROUNDING, Run, in_each_group, overlaps, peak, split, windows
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# The limits and the tasks are in tests/support/apps/limiters.py.
QUEUES = {"summarise": "first", "embed": "first", "translate": "second", "export": "second"}
RATE, SLOTS, VIP_SLOTS = 100, 2, 4
CUSTOMERS = ["vip"] * 4 + ["hot"] * 2 + [f"small{n}" for n in range(10)]
CHEAP_COSTS = [0.5, 1, 1, 1, 2, 3]
HIGH_COST = 90
# More jobs than the rate admits in a second, so that cheap jobs always wait for it.
BACKLOG = 200
PAUSE_SECONDS = 2


class Sent(NamedTuple):
    task: str
    customer: str
    cost: float
    handle: object


class Scenario:
    """Six workers, and a stream of cheap jobs that flows whenever the test waits."""

    def __init__(self, fleet, now):
        self._fleet, self._now, self._rng = fleet, now, random.Random(1)
        self.workers = [self._start_worker() for _ in range(6)]
        for worker in self.workers:
            worker.started()
        # By key.
        self.sent = []
        # For a run that was killed: the last time at which its claim was known to stand.
        self._held_until = {}
        self._unrescued = set()

    def _start_worker(self):
        # Long enough that a busy machine gets no living worker taken for dead.
        return self._fleet.worker("--lease=3", app="tests.support.apps.limiters")

    def starts(self):
        """Each is (key, pid, the time of its claim, the monotonic time of its start)."""
        lines = self._fleet.record.read_text().split("\n")[:-1]
        return json.loads(f"[{','.join(lines)}]")

    def send(self, task, customer, cost=1, seconds=0, *, gated=False, priority=1):
        key = len(self.sent)
        data = {"name": customer, "cost": cost, "seconds": seconds, "gated": gated}
        options = {"priority": priority}
        if key % 2:  # A worker derives the key and the cost of the others.
            vendor, per_customer = map(self._fleet.app.limiter, ("vendor", "customer"))
            options["limiters"] = [vendor.use(cost=cost)] * (task != "export")
            options["limiters"] += [per_customer.use(key=customer)] * (task != "embed")
        handle = self._fleet.send(task, key, QUEUES[task], options, **data)
        self.sent.append(Sent(task, customer, cost, handle))
        return key

    def flow_until(self, condition):
        def has_come():
            time.sleep(0.05)  # Reading the record without a break would starve the workers.
            self.watch_killed_runs()
            starts, rng = self.starts(), self._rng
            # A few at a time, so that the first starts spread over the rate's window.
            for _ in range(min(BACKLOG + len(starts) - len(self.sent), 20)):
                job = rng.choice(list(QUEUES)), rng.choice(CUSTOMERS), rng.choice(CHEAP_COSTS)
                self.send(*job, rng.uniform(0.01, 0.08), priority=0)
            return condition(starts)

        return until(has_come)

    def await_start(self, key):
        return self.flow_until(lambda starts: next((s for s in starts if s[0] == key), None))

    def kill_a_slot_holder(self, task, customer):
        key, pid, claimed_at, _ = self.await_start(self.send(task, customer, gated=True))
        [worker] = [each for each in self.workers if each.pid == pid]
        worker.kill()
        worker.wait()
        self.workers[self.workers.index(worker)] = self._start_worker()
        self._fleet.open(key)
        self._unrescued.add((key, claimed_at))

    def watch_killed_runs(self):
        for key, claimed_at in list(self._unrescued):
            now, job = self._now(), self.sent[key].handle.get()
            if job.state == "running" and job.started_at.timestamp() == claimed_at:
                self._held_until[key, claimed_at] = now
            else:
                self._unrescued.remove((key, claimed_at))

    def runs(self, jobs):
        """Each lasts from its claim until its outcome, or for as long as its claim was seen."""
        ends = dict(self._held_until)
        for job in jobs:
            ends[job.data["key"], job.started_at.timestamp()] = job.finished_at.timestamp()
        for key, pid, at, _ in self.starts():
            task, customer, cost, _ = self.sent[key]
            yield Run(key, task, customer, pid, at, at, ends.get((key, at), at), cost)


def test_six_workers_under_kills_reach_two_shared_limiters_and_never_pass_them(fleet, store):
    def now():
        return store(records.now)

    scenario = Scenario(fleet, now)
    clock_offset = now() - time.monotonic()
    # A limit is reached only by runs that outlast the pauses between a busy machine's claims.
    for customer in ("vip", "hot"):
        for task in ("summarise", "translate", "export") * 2:
            scenario.send(task, customer, seconds=0.5)
    scenario.flow_until(lambda starts: len(starts) > 100)

    waits = []
    for victim, costly in [
        (("summarise", "hot"), "translate"),
        (("export", "vip"), "summarise"),
        (("summarise", "vip"), "translate"),
    ]:
        scenario.kill_a_slot_holder(*victim)
        # Its priority counts only in its own queue, and the other queue has cheap jobs too.
        sent_at, key = now(), scenario.send(costly, "costly", HIGH_COST)
        waits.append(scenario.await_start(key)[2] - sent_at)

    earliest_end = now() + PAUSE_SECONDS
    fleet.app.limiter("vendor").pause(PAUSE_SECONDS)
    paused_at = now()
    _, _, unaffected_at, _ = scenario.await_start(scenario.send("export", "unaffected"))

    def has_drained():
        scenario.watch_killed_runs()
        return not fleet.app.where(state=["scheduled", "blocked", "ready", "running"]).count()

    until(has_drained)

    jobs = [each.handle.get() for each in scenario.sent]
    assert {job.state for job in jobs} == {"completed"}
    runs = list(scenario.runs(jobs))
    assert {run.key for run in runs} == set(range(len(scenario.sent)))
    assert len({run.pid for run in runs}) >= 6
    assert all(worker.poll() is None for worker in scenario.workers)

    rated = [run for run in runs if run.queue != "export"]
    capped = [run for run in runs if run.queue != "embed"]
    after_pause = min(run.admitted for run in rated if run.admitted > paused_at)
    late = [
        key
        for key, _, _, at in scenario.starts()
        if scenario.sent[key].task != "export" and paused_at + 1 < at + clock_offset < earliest_end
    ]
    assert {
        "rate, to within one cheap job": RATE - max(CHEAP_COSTS) < peak(windows(rated, 1)) <= RATE,
        "slots": peak(in_each_group(overlaps, [run for run in capped if run.group != "vip"])),
        "slots of a key with its own limit": peak(overlaps(split(capped, "group")["vip"])),
        "costly jobs that waited long": [wait for wait in waits if wait > 4],
        "the pause stopped claims at once": after_pause >= earliest_end - ROUNDING,
        "handlers that started over a second into the pause": late,
        "the pause ended by itself": after_pause < paused_at + PAUSE_SECONDS + 1.5,
        "a job without that limiter started meanwhile": unaffected_at < earliest_end,
    } == {
        "rate, to within one cheap job": True,
        "slots": SLOTS,
        "slots of a key with its own limit": VIP_SLOTS,
        "costly jobs that waited long": [],
        "the pause stopped claims at once": True,
        "handlers that started over a second into the pause": [],
        "the pause ended by itself": True,
        "a job without that limiter started meanwhile": True,
    }
