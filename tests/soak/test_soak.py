"""The soak runs, and its audit notices harm that is done on purpose."""

import shutil
import subprocess
import sys
from itertools import count

import msgspec
import pytest

from tests.soak.audit import Audit
from tests.soak.plans import Plan, Step, every
from tests.soak.producers import BURSTS
from tests.soak.record import Record
from tests.soak.workers import ROOT
from tests.support.servers import execute

LEASE = 2


@pytest.mark.slow
def test_a_short_soak_passes_and_its_audit_notices_each_kind_of_harm(tmp_path):
    clean = tmp_path / "clean"
    options = ["--database=sqlite", "--minutes=0.1", f"--lease={LEASE}", f"--keep={clean}"]
    soak = subprocess.run(
        [sys.executable, "-m", "tests.soak", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert soak.returncode == 0, soak.stdout + soak.stderr
    stories = Audit(f"sqlite:///{clean}/jobs.db", clean, LEASE).stories

    def completed(task):
        for key, story in stories.items():
            if story.task == task and story.rows and story.rows[0].state == "completed":
                return key, story.rows[0].id
        pytest.fail(f"no {task} job completed:\n{soak.stdout}")

    (quick, quick_id), (ledger, ledger_id) = completed("quick"), completed("ledger")
    (once, _), (tick, tick_id) = completed("once"), completed("tick")
    assert {story.task for story in stories.values()} >= set(BURSTS)
    assert any(story.named("leave") for story in stories.values())
    assert any(story.completed and story.named("step") for story in stories.values())
    remove = f"DELETE FROM skiplock_history WHERE id = {quick_id}"
    revive = f"""INSERT INTO skiplock_job (id, queue, payload)
                 SELECT id, queue, payload FROM skiplock_history WHERE id = {quick_id}"""
    fire_again = f"""INSERT INTO skiplock_job (queue, payload, origin)
                     SELECT queue, payload, origin FROM skiplock_history WHERE id = {tick_id}"""
    next_tick = 1 - min(stories)
    change = "UPDATE skiplock_history SET {} WHERE id = {}".format
    failure = """state = 'failed', errors = '[{"type": "ProcessDied", "message": ""}]'"""
    harms = [
        ("lost", quick, [remove]),
        ("stranded", quick, [revive, remove]),
        ("stored twice", quick, [revive]),
        ("doubled effect", ledger, [f"INSERT INTO ledger VALUES ({ledger})"]),
        ("missing effect", ledger, [f"DELETE FROM ledger WHERE entry = {ledger}"]),
        ("uncommitted effect", ledger, [change("state = 'cancelled'", ledger_id)]),
        ("wrong ending", quick, [change(failure, quick_id)]),
        ("wrong ending", quick, [change("failures = 1", quick_id)]),
        ("ghost", quick, [("withdrawn", quick)]),
        ("single attempt started twice", once, [("start", once, 1)]),
        ("tick fired twice", tick, [fire_again]),
        ("tick missed", -next_tick, [("last_tick", next_tick)]),
    ]
    for n, (violation, key, steps) in enumerate(harms):
        folder = shutil.copytree(clean, tmp_path / str(n))
        url = f"sqlite:///{folder}/jobs.db"
        for step in steps:
            if isinstance(step, str):
                execute(url, step)
            else:
                Record(folder / "record").note(*step)
        audit = Audit(url, folder, LEASE)
        assert audit.violations[violation] == [key]
        assert f"{violation}: 1" in audit.report()


class Forgery:
    """A record that is written to order, with a history to match. Times are in seconds."""

    def __init__(self, url, folder):
        self._url = url
        self._folder = folder
        self._keys = count(1)
        self._lines = []
        self.note(0, "last_tick", 1)
        self.tick(1)

    def note(self, at, name, key, detail="", pid=1):
        self._lines.append((at, pid, name, key, detail))

    def _store(self, job_id, payload, origin=None):
        execute(
            self._url,
            """INSERT INTO skiplock_history (id, queue, state, payload, origin, priority, failures,
                                             claim, created_at, run_at, finished_at)
               VALUES (%s, 'any', 'completed', %s, %s, 0, 0, 1, 1, 1, 1)""",
            (job_id, payload, origin),
        )

    def tick(self, at):
        self._store(1000 + at, "{}", f'{{"tick": {at}}}')
        self.note(at, "end", -at)

    def offer(self, task, group, at=0):
        self.note(at, "offered", key := next(self._keys), task)
        self.note(at, "group", key, group)
        return key

    def job(self, task, *runs, group="a", enqueued=0):
        """A job that completed. Each run is (start, end or None, its worker's pid)."""
        key = self.offer(task, group, enqueued)
        self.note(enqueued, "acknowledged", key, key)
        for start, end, pid in runs:
            self.note(start, "start", key, pid, pid)
            self.note(start, "enter", key, start, pid)
            if end:
                self.note(end, "leave", key, start, pid)
                self.note(end, "end", key, pid=pid)
        self._store(key, f'{{"key": {key}}}')
        return key

    def forget(self, name, key):
        self._lines = [line for line in self._lines if line[2:4] != (name, key)]

    def violations(self):
        lines = [" ".join(map(str, line)) + "\n" for line in sorted(self._lines)]
        (self._folder / "record").write_text("".join(lines))
        return Audit(self._url, self._folder, LEASE).violations


@pytest.fixture
def forgery(jobs, url, sql, tmp_path):
    sql("CREATE TABLE ledger (entry integer)")
    return Forgery(url, tmp_path)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("violation", "task", "allowed", "extra"),
    [
        ("over concurrency", "capped", "abc", "d"),
        ("over group concurrency", "grouped", "aabb", "a"),
        ("overlap in an ordered group", "ordered", "ab", "a"),
        ("over rate", "rated", "aaaaabbbbb", "c"),
        ("over group rate", "rated", "aaaaaabbb", "a"),
        ("key held twice", "unique", "ab", "a"),
    ],
)
def test_the_audit_allows_a_limit_and_notices_one_more(forgery, violation, task, allowed, extra):
    # The second round begins just as the first one ends and leaves its window.
    for at in (10.5, 11.5):
        for group in allowed:
            forgery.job(task, (at, at + 1, 1), group=group, enqueued=at)
    assert forgery.violations() == {}
    key = forgery.job(task, (12.4, 13, 2), group=extra, enqueued=12.4)
    assert forgery.violations() == {violation: [key]}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("fault", "at", "pid", "end", "excused"),
    [
        ("freeze", 11, 1, 20, True),
        ("blackout", 9, 1, 20, True),
        ("kill", 11, 1, None, True),
        ("kill", 15.5, 1, None, False),
        ("stop", 11, 1, 20, False),
        ("freeze", 11, 3, 20, False),
        ("freeze", 5, 1, 20, False),
        ("freeze", 21, 1, 20, False),
    ],
)
def test_only_a_fault_on_its_own_worker_lets_a_run_overlap_its_successor(
    forgery, fault, at, pid, end, excused
):
    key = forgery.job("ordered", (10, end, 1), (15, 16, 2))
    forgery.note(at, "upset", pid, fault)
    assert forgery.violations() == ({} if excused else {"overlap in an ordered group": [key]})


@pytest.mark.only("sqlite")
def test_a_freeze_is_no_excuse_for_a_run_that_kept_its_claim(forgery):
    forgery.job("ordered", (10, 20, 1))
    key = forgery.job("ordered", (15, 16, 2))
    forgery.note(11, "upset", 1, "freeze")
    assert forgery.violations() == {"overlap in an ordered group": [key]}


@pytest.mark.only("sqlite")
def test_the_audit_notices_a_retry_that_lost_its_place(forgery):
    key = forgery.job("ordered", (10, 11, 1), (14, 15, 1))
    forgery.job("ordered", (12, 13, 1))
    assert forgery.violations() == {"out of order": [key]}


@pytest.mark.only("sqlite")
def test_the_audit_notices_a_key_that_is_held_by_two_waiting_jobs_or_by_none(forgery):
    forgery.job("unique", (10, 11, 1), enqueued=1)
    twin = forgery.job("unique", (12, 13, 1), enqueued=2)
    forgery.note(3, "duplicate", forgery.offer("unique", "a"), twin)
    forgery.note(3, "duplicate", dropped := forgery.offer("unique", "b"), twin)
    assert forgery.violations() == {"key held twice": [twin], "duplicate of nothing": [dropped]}


@pytest.mark.only("sqlite")
def test_the_audit_notices_a_gap_in_the_ticks(forgery):
    forgery.tick(3)
    assert forgery.violations() == {"tick missed": [-2]}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("loads", "violation"),
    [
        ([(1, 0), (1, 2), (2, 4), (2, 4)], None),
        ([(1, 0), (2, 3)], "checkpoint lost"),
        ([(1, 0), (1, 2), (1, 1)], "checkpoint lost"),
        ([(1, 0), (2, 7)], "checkpoint never saved"),
    ],
)
def test_only_a_crash_may_cost_a_job_its_latest_checkpoint(forgery, loads, violation):
    key = forgery.job("resumes", (10, 20, 1))
    for part in range(1, 7):
        forgery.note(10.5, "saved", key, part)
    for at, (attempt, loaded) in enumerate(loads, 10):
        forgery.note(at, "loaded", key, f"{at} {attempt} {loaded}")
    assert forgery.violations() == ({violation: [key]} if violation else {})


FLOW, ROOT_STEP, OWNER, CONTINUATION, ALARM, LAST = range(100, 106)
PLAN = Plan(
    "tangle",
    [
        Step(ROOT_STEP, "ledger_step", 0, "any"),
        Step(
            OWNER,
            "ledger_step_continues",
            0,
            "any",
            takes=[ROOT_STEP],
            continuation=[Step(CONTINUATION, "step", 0, "any", broken=True)],
        ),
        Step(ALARM, "step", 0, "any", follows=[ROOT_STEP], when="failed"),
        Step(LAST, "step", 0, "any", takes=[OWNER]),
    ],
)


class ForgedWorkflow:
    """One whose continuation failed at 15, and which completed after a retry at 20."""

    def __init__(self, forgery, sql):
        self.note, self.forget, self.sql = forgery.note, forgery.forget, sql
        self.note(0, "offered", FLOW, "workflow")
        self.note(0, "plan", FLOW, msgspec.json.encode(PLAN).decode())
        self.note(0, "acknowledged", FLOW, 1)
        self.note(20, "retry", FLOW, "failed")
        self.store(1)
        for step in every(PLAN.steps):
            self.note(0, "step", step.key, step.task)
        for key, at in {ROOT_STEP: 10, OWNER: 12, CONTINUATION: 21, LAST: 24}.items():
            self.start(key, at)
            self.note(at + 1, "end", key)
        self.start(CONTINUATION, 14)
        sql(f"INSERT INTO ledger VALUES ({ROOT_STEP}), ({OWNER})")
        for key, first, second in [
            (ROOT_STEP, ("completed", 11, 101), ("completed", 11, 101)),
            (OWNER, ("failed", 16, None), ("completed", 23, 711)),
            (CONTINUATION, ("failed", 15, None), ("completed", 22, 711)),
            (ALARM, ("cancelled", 11, None), ("cancelled", 11, None)),
            (LAST, ("cancelled", 16, None), ("completed", 25, 1527)),
        ]:
            self.ended_first(key, *first)
            sql(
                """INSERT INTO skiplock_history (id, payload, state, finished_at, result, queue,
                                                 priority, failures, claim, created_at, run_at)
                   VALUES (%s, %s, %s, %s, %s, 'any', 0, 0, 1, 1, 1)""",
                (key, f'{{"key": {key}}}', *second),
            )

    def store(self, id):
        self.sql(
            f"""INSERT INTO skiplock_workflow (id, tag, name, state, unfinished, outputs,
                                               created_at)
                VALUES ({id}, 0, '{FLOW}', 'completed', 0, '{LAST}', 1)"""
        )

    def start(self, key, at, admitted=None):
        self.note(at, "admitted", key, admitted or at)
        self.note(at, "start", key, 1)

    def ended_first(self, key, state, at, result=None):
        self.forget("retry", key)
        row = [key, state, 0, ["Fail: broken"], at, result]
        self.note(20, "retry", key, msgspec.json.encode(row).decode())

    def change(self, key, assignment):
        self.sql(f"UPDATE skiplock_history SET {assignment} WHERE id = {key}")

    def set(self, assignment):
        self.sql(f"UPDATE skiplock_workflow SET {assignment}")


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("violation", "key", "harm"),
    [
        ("workflow lost", FLOW, lambda w: w.sql("DELETE FROM skiplock_workflow")),
        ("workflow stored twice", FLOW, lambda w: w.store(2)),
        ("ghost workflow", FLOW, lambda w: w.note(1, "withdrawn", FLOW)),
        ("workflow never ended", FLOW, lambda w: w.set("state = 'running'")),
        ("wrong workflow ending", FLOW, lambda w: w.set("state = 'cancelled'")),
        ("wrong workflow result", FLOW, lambda w: w.set(f"outputs = '{ROOT_STEP}'")),
        ("step lost", ALARM, lambda w: w.sql(f"DELETE FROM skiplock_history WHERE id = {ALARM}")),
        # Before its parent's handler returned or continuation ended, or before its owner.
        ("step started early", OWNER, lambda w: w.start(OWNER, 10.5)),
        ("step started early", LAST, lambda w: w.start(LAST, 22.5)),
        ("step started early", CONTINUATION, lambda w: w.start(CONTINUATION, 12.5)),
        ("skipped step started", ALARM, lambda w: w.start(ALARM, 12)),
        ("skipped step started", LAST, lambda w: w.start(LAST, 17)),
        ("step released after a cancel", OWNER, lambda w: w.note(10.5, "cancelled", FLOW)),
        ("retry repeated a step", ROOT_STEP, lambda w: w.start(ROOT_STEP, 21)),
        ("retry repeated a step", OWNER, lambda w: w.start(OWNER, 21)),
        ("wrong step ending", CONTINUATION, lambda w: w.ended_first(CONTINUATION, "cancelled", 15)),
        ("wrong step ending", LAST, lambda w: w.ended_first(LAST, "failed", 16)),
        ("wrong step result", OWNER, lambda w: w.change(OWNER, "result = '304'")),
        ("doubled effect", OWNER, lambda w: w.sql(f"INSERT INTO ledger VALUES ({OWNER})")),
        ("missing effect", OWNER, lambda w: w.sql(f"DELETE FROM ledger WHERE entry = {OWNER}")),
        ("uncommitted effect", ALARM, lambda w: w.sql(f"INSERT INTO ledger VALUES ({ALARM})")),
        ("news left", FLOW, lambda w: w.sql("INSERT INTO skiplock_step_news VALUES (1, 1, 0, '')")),
    ],
)
def test_the_audit_notices_each_kind_of_harm_to_a_workflow(forgery, sql, violation, key, harm):
    harm(ForgedWorkflow(forgery, sql))
    assert key in forgery.violations()[violation]


@pytest.mark.only("sqlite")
def test_an_unharmed_workflow_passes_even_with_a_run_frozen_until_after_its_retry(forgery, sql):
    workflow = ForgedWorkflow(forgery, sql)
    assert forgery.violations() == {}
    workflow.start(ROOT_STEP, 21, admitted=9)
    assert forgery.violations() == {}
