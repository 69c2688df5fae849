"""Limits and schedules across worker processes that are killed, judged by the handlers' record."""

import json
import math
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median

import pytest

from skiplock.store import records
from tests.soak.limits import Run, in_each_group, overlaps, overtaken, peak, split, windows
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# The group of each job. The limits are in tests/support/apps/limits.py.
GROUPS = {
    "capped": [None] * 400,
    "grouped": ["hot"] * 120 + ["vip"] * 100 + [f"small{n // 6}" for n in range(360)],
    "ordered": [f"account{n % 20}" for n in range(340)],
    "fair": ["big"] * 250 + [f"small{n // 10}" for n in range(50)],
    "rated": [None] * 180,
    "group_rated": [f"tenant{n % 10}" for n in range(200)],
}
ATTEMPTS = 3
LOWERED = 3
LIVE = ["scheduled", "blocked", "ready", "running"]


def read_record(fleet):
    return json.loads("[{}]".format(",".join(fleet.record.read_text().split("\n")[:-1])))


class Workers:
    """A fixed number of processes: each one that is killed has a successor."""

    def __init__(self, fleet, count, lease):
        self._start = lambda: fleet.worker(f"--lease={lease}", app="tests.support.apps.limits")
        self.alive = {worker.pid: worker for worker in [self._start() for _ in range(count)]}
        self.killed_at = {}
        for worker in self.alive.values():
            worker.started()

    def kill(self, pid):
        if worker := self.alive.pop(pid, None):
            self.killed_at[pid] = time.monotonic()
            worker.kill()
            successor = self._start()
            self.alive[successor.pid] = successor


@dataclass
class Planned:
    queue: str
    group: str | None
    seconds: float
    failures: int
    # "kill" or "cancel": its run waits for the test to do that, so that neither can miss.
    fate: str | None = None

    def call(self, fleet, key):
        arguments = {"seconds": self.seconds, "failures": self.failures, "gated": bool(self.fate)}
        options = {"group": self.group} if self.group else {}
        return fleet.call("work", key, self.queue, options, **arguments)

    @property
    def ending(self):
        return "failed" if self.failures == ATTEMPTS else "completed"


def make_plan(rng):
    plan = []
    for queue, groups in GROUPS.items():
        # A job that failed for good would block its ordered group.
        weights = [90, 6, 2, 0 if queue == "ordered" else 2]
        jobs = [
            Planned(queue, group, rng.uniform(0.01, 0.04), *rng.choices(range(4), weights))
            for group in groups
        ]
        # A limit is reached only by runs that outlast the pauses between a busy machine's claims.
        for group in split(jobs, "group").values():
            for job in group[: 8 if len(group) >= 100 else 0]:
                job.seconds = 0.5
        killed, *cancelled = rng.sample(jobs[20:100], 3)
        for job in cancelled:
            job.fate = "cancel"
        # Four kills at most, since a fifth could fail an innocent job for crashing its workers.
        if "rated" not in queue:
            killed.fate = "kill"
        plan += jobs
    return plan


def read_runs(fleet, plan, killed_at):
    times = {"start": {}, "end": {}}
    for event, *run, at in read_record(fleet):
        assert tuple(run) not in times[event], "one claim was started twice"
        times[event][tuple(run)] = at
    runs = []
    for (key, pid, admitted), start in times["start"].items():
        end = times["end"].get((key, pid, admitted)) or killed_at[pid]
        runs.append(Run(key, plan[key].queue, plan[key].group, pid, admitted, start, end))
    return runs


def test_six_workers_with_failures_cancels_and_kills_reach_each_limit_and_never_pass_it(
    fleet, store, sql, table
):
    rng = random.Random(1)
    plan = make_plan(rng)
    fleet.app.migrate()
    # Long enough that a busy machine gets no living worker taken for dead.
    workers = Workers(fleet, 6, lease=3)
    handles = fleet.app.enqueue_many(job.call(fleet, key) for key, job in enumerate(plan))
    clock_offset = store(records.now) - time.monotonic()
    fated = {key for key, job in enumerate(plan) if job.fate}
    # Each is cancelled in whatever state it is in when that many runs have started.
    unfated = sorted(set(range(len(plan))) - fated)
    to_cancel = {key: rng.randrange(1500) for key in rng.sample(unfated, 60)}
    cancelled, lowered_at = set(), math.inf

    def interfere():
        nonlocal lowered_at
        time.sleep(0.03)  # Reading the record without a break would starve the workers.
        starts = [(key, pid) for event, key, pid, *_ in read_record(fleet) if event == "start"]
        due = [key for key, after in to_cancel.items() if after <= len(starts)]
        for key, pid in starts:
            if key in fated:
                fated.remove(key)
                if plan[key].fate == "kill":
                    workers.kill(pid)
                    fleet.open(key)
                else:
                    due.append(key)
        for key in set(due) - cancelled:
            cancelled.add(key)
            fleet.app.cancel(handles[key].id)
        if lowered_at == math.inf and sum(plan[key].queue == "capped" for key, _ in starts) > 200:
            fleet.app.queue("capped").override(concurrency=LOWERED)
            lowered_at = store(records.now)
        return len(starts) > 1500 and not fleet.app.where(state=LIVE).count()

    until(interfere, timeout=90)

    endings = dict(sql(f"SELECT id, state FROM {table('history')}"))
    runs = read_runs(fleet, plan, workers.killed_at)
    runs_of = split(runs, "key")
    for key, job in enumerate(plan):
        if (ending := endings[handles[key].id]) == "cancelled":
            assert key in cancelled
        else:
            assert (ending, job.fate == "cancel") == (job.ending, False)
            assert len(runs_of[key]) >= min(job.failures + 1, ATTEMPTS) + (job.fate == "kill")
    assert len({run.pid for run in runs}) >= 6
    assert all(worker.poll() is None for worker in workers.alive.values())

    queues = split(runs, "queue")
    grouped = split(queues["grouped"], "group")
    # A run that was admitted under the old limit goes on, but counts against the new one.
    lowered = [(run, n) for run, n in overlaps(queues["capped"]) if run.admitted > lowered_at]
    turns = sorted(queues["fair"], key=lambda run: run.admitted)
    small_turn = median(turn for turn, run in enumerate(turns) if run.group != "big")
    assert {
        "concurrency": peak(overlaps(queues["capped"])),
        "lowered": peak(lowered),
        "hot group": peak(overlaps(grouped.pop("hot"))),
        "group with its own limit": peak(overlaps(grouped.pop("vip"))),
        "small groups": max(peak(overlaps(group)) for group in grouped.values()),
        "ordered group": peak(in_each_group(overlaps, queues["ordered"])),
        "ordered groups run side by side": peak(overlaps(queues["ordered"])) > 1,
        "out of order": len(list(overtaken(queues["ordered"]))),
        "fair": peak(overlaps(queues["fair"])),
        "small groups pass the big one": small_turn < 100,
        "rate": peak(windows(queues["rated"], 1)),
        "group rate": peak(in_each_group(windows, queues["group_rated"], 1)),
    } == {
        "concurrency": 8,
        "lowered": LOWERED,
        "hot group": 2,
        "group with its own limit": 5,
        "small groups": 2,
        "ordered group": 1,
        "ordered groups run side by side": True,
        "out of order": 0,
        "fair": 6,
        "small groups pass the big one": True,
        "rate": 40,
        "group rate": 5,
    }
    for queue in ("rated", "group_rated"):
        assert median(run.start + clock_offset - run.admitted for run in queues[queue]) < 0.15


def test_five_workers_that_are_killed_at_random_make_one_job_of_each_of_100_ticks(
    fleet, store, sql, table
):
    rng = random.Random(1)
    schedules, call = fleet.app.schedules, fleet.app.prepare("default", {}, task="tick")
    names = [f"schedule{n}" for n in range(25)]
    for name in names:
        schedules.set(name, "@yearly", call)
        schedules.pause(name)
    workers = Workers(fleet, 5, lease=1)

    # Most have four ticks to come, and the others have missed theirs.
    first = math.ceil(store(records.now) + 0.3)
    begins = {name: first - (60 if n < 5 else 0) for n, name in enumerate(names)}
    for name, at in begins.items():
        start = f"DTSTART:{datetime.fromtimestamp(at, UTC):%Y%m%dT%H%M%SZ}"
        schedules.set(name, f"{start}\nRRULE:FREQ=SECONDLY;COUNT=4", call, missed="all")
    # Unlike `resume`, this keeps the ticks that have passed, however long the above took.
    sql(f"UPDATE {table('schedule')} SET paused = 0, next_tick = {first - 60}")

    for tick in range(first, first + 4):
        # Just after a tick, which is when they fire it and run its jobs.
        time.sleep(max(0, tick - store(records.now)))
        for pid in rng.sample(list(workers.alive), 2):
            time.sleep(rng.uniform(0, 0.015))
            workers.kill(pid)
    until(lambda: not any(schedule.next_tick for schedule in schedules.all()))
    until(lambda: not fleet.app.where().count())

    # A job may run again after a kill, and then has the same id.
    made = {tuple(line) for line in read_record(fleet)}
    ticks = [(name, at + n) for name, at in begins.items() for n in range(4)]
    assert sorted((name, tick) for name, tick, _ in made) == sorted(ticks)
    assert len({job_id for _, _, job_id in made}) == 100
