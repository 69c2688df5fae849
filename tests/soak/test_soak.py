"""The soak runs, and its audit notices harm that is done on purpose."""

import json
import shutil
import subprocess
import sys
import textwrap
from contextlib import closing
from itertools import count
from subprocess import PIPE

import msgspec
import pytest

from skiplock import Fail
from tests.soak import tables
from tests.soak.audit import Audit
from tests.soak.plans import Plan, Step, every
from tests.soak.pooler import Pooler
from tests.soak.producers import BURSTS
from tests.soak.queues import SHARING
from tests.soak.record import Record
from tests.soak.workers import ROOT
from tests.support.on_pgmq import OnPgmq, app_for
from tests.support.servers import execute

LEASE = 2
TRACEBACK = "Traceback (most recent call last):\n  File 'a.py', line 1\nKeyError: 1\n"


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
    assert {story.task for story in stories.values()} >= {*BURSTS, *SHARING}
    assert any(story.completed and story.named("script") for story in stories.values())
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
        ("unexplained repeat", quick, [("start", quick, 1), ("start", quick, 1)]),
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
        assert violation in audit.failures()


@pytest.mark.slow
def test_a_traceback_in_a_workers_log_fails_the_soak(tmp_path):
    folder = tmp_path / "soak"
    options = ["--database=sqlite", "--minutes=0.01", f"--lease={LEASE}", f"--keep={folder}"]
    command = [sys.executable, "-m", "tests.soak", *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=PIPE, stderr=PIPE, text=True) as soak:
        soak.stdout.readline()  # It has made the folder.
        (folder / "worker9-001.log").write_text(TRACEBACK)
        output, errors = soak.communicate()
    assert soak.returncode == 1
    assert "Passed." not in output
    assert "unexpected traceback" in errors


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

    def plain_job(self, task, *events):
        """A job under no limit that completed. Each event is (when, name, its worker's pid)."""
        key = self.job(task)
        for at, name, pid in events:
            self.note(at, name, key, "CancelledError" if name == "raise" else pid, pid)
        return key

    def end_as(self, key, state, *reasons, at=100):
        errors = [
            dict(zip(("type", "message"), each.split(": ", 1), strict=True)) for each in reasons
        ]
        execute(
            self._url,
            """UPDATE skiplock_history SET state = %s, failures = %s, errors = %s, finished_at = %s
               WHERE id = %s""",
            (state, len(errors), json.dumps(errors), at, key),
        )

    def forget(self, name, key):
        self._lines = [line for line in self._lines if line[2:4] != (name, key)]

    def audit(self, pgmq_queues=()):
        lines = [" ".join(map(str, line)) + "\n" for line in sorted(self._lines)]
        (self._folder / "record").write_text("".join(lines))
        return Audit(self._url, self._folder, LEASE, pgmq_queues)

    def violations(self):
        return self.audit().violations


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
        ("overlap in an ordered group", "ordered_plain", "ab", "a"),
        ("overlap in an ordered group", "pgmq_ordered", "ab", "a"),
        ("overlap in an ordered group", "pooled_ordered", "ab", "a"),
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
def test_the_audit_counts_a_limiters_slots_for_each_key_across_queues(forgery):
    for task, customer in zip([*SHARING] * 2, "aabb", strict=True):
        forgery.job(task, (10, 12, 1), group=customer)
    assert forgery.violations() == {}
    key = forgery.job("shared_plain", (11, 13, 2), group="a")
    assert forgery.violations() == {"over a limiter's concurrency": [key]}


@pytest.mark.only("sqlite")
def test_the_audit_adds_up_a_limiters_costs_across_queues(forgery):
    for at in (10, 11):
        for task, cost in zip(SHARING, (39.5, 0.5), strict=True):
            forgery.note(0, "cost", forgery.job(task, (at, at + 0.1, 1)), cost)
    assert forgery.violations() == {}
    forgery.note(0, "cost", key := forgery.job("shared", (11.9, 12, 2)), 0.5)
    assert forgery.violations() == {"over a limiter's rate": [key]}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("paused", "at", "allowed"),
    [("*", 9.9, True), ("*", 11, False), ("*", 12, True), ("a", 11, False), ("b", 11, True)],
)
def test_the_audit_notices_a_claim_under_a_paused_limiter(forgery, paused, at, allowed):
    forgery.note(10, "limiter_paused", 0, f"{paused} 12")
    key = forgery.job("shared", (at, 13, 1), group="a")
    assert forgery.violations() == ({} if allowed else {"claimed under a paused limiter": [key]})


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("fault", "at", "pid", "end", "excused"),
    [
        ("freeze", 11, 1, 20, True),
        ("freeze", 9, 1, 20, False),
        ("blackout", 11, 1, 20, False),
        ("full", 11, 1, 20, False),
        ("outage", 11, 1, 20, False),
        ("full pooler", 11, 1, 20, False),
        ("full pooler", 11, 1, None, False),
        ("kill", 11, 1, None, True),
        ("kill", 15.5, 1, None, False),
        ("stop", 11, 1, 20, False),
        ("freeze", 11, 3, 20, False),
        ("freeze", 5, 1, 20, False),
        ("freeze", 21, 1, 20, False),
    ],
)
def test_only_a_freeze_or_a_death_of_its_own_worker_lets_a_run_overlap_its_successor(
    forgery, fault, at, pid, end, excused
):
    key = forgery.job("ordered", (10, end, 1), (15, 16, 2))
    forgery.note(at, "upset", pid, fault)
    assert forgery.violations()["overlap in an ordered group"] == ([] if excused else [key])


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("task", "fault", "stall", "pid", "until", "excused"),
    [
        ("ordered", "blackout", "keeps_gil", 1, 19.5, True),
        ("ordered_plain", "blackout", "keeps_gil_briefly", 1, 19.5, True),
        ("ordered", "blackout", "blocks_loop", 1, 19.5, True),
        ("ordered_plain", "blackout", "blocks_loop", 1, 19.5, False),
        ("ordered", "blackout", "keeps_gil", 1, 17, False),
        ("ordered", "blackout", "keeps_gil", 3, 19.5, False),
        ("ordered", "full pooler", "keeps_gil", 1, 19.5, False),
        ("ordered", None, "keeps_gil", 1, 19.5, False),
    ],
)
def test_a_cut_off_worker_may_overlap_only_while_a_stall_keeps_it_from_stopping_the_run(
    forgery, task, fault, stall, pid, until, excused
):
    key = forgery.job(task, (10, 20, 1), (15, 16, 2))
    forgery.plain_job(stall, (11, "start", pid), (until, "end", pid))
    if fault:
        forgery.note(11, "upset", 1, fault)
    assert forgery.violations()["overlap in an ordered group"] == ([] if excused else [key])


def started_again(forgery, task, first_ending):
    """A job that worker 1 ran from 10 to 13, and worker 2 again at 15."""
    events = (10, "start", 1), (13, first_ending, 1), (15, "start", 2), (16, "end", 2)
    return forgery.plain_job(task, *events)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("task", "first_ending", "fault", "at", "pid", "explained"),
    [
        *(("long", "end", fault, 11, 1, True) for fault in ("kill", "freeze", "blackout")),
        ("long", "end", "kill", 11, 3, False),
        ("long", "end", "freeze", 5, 1, False),
        ("long", "end", "freeze", 17, 1, False),
        ("long", "end", "freeze", 14.9, 2, True),
        ("long", "end", "freeze", 14, 2, False),
        ("long", "raise", "full pooler", 11, 1, False),
        ("long", "raise", "outage", 11, 1, False),
        ("rated", "raise", "full pooler", 11, 1, False),
        ("capped", "raise", "full pooler", 11, 1, True),
        ("ordered_plain", "raise", "outage", 11, 1, True),
        ("capped", "end", "full pooler", 11, 1, False),
        ("capped", "raise", "full pooler", 11, 3, False),
        ("capped", "raise", "full pooler", 5, 1, False),
        ("capped", "raise", "full pooler", 14, 1, False),
    ],
)
def test_a_repeat_needs_a_fault_of_the_right_kind_on_its_worker_at_that_time(
    forgery, task, first_ending, fault, at, pid, explained
):
    key = started_again(forgery, task, first_ending)
    forgery.note(at, "upset", pid, fault)
    assert forgery.violations() == ({} if explained else {"unexplained repeat": [key]})


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("task", ["long", "ordered"])
@pytest.mark.parametrize("neighbour", ["keeps_gil", "keeps_gil_briefly", "blocks_loop", "hangs"])
def test_no_handler_excuses_the_repeat_of_another_job(forgery, task, neighbour):
    key = started_again(forgery, task, "raise")
    forgery.plain_job(neighbour, (11, "start", 1), (14, "end", 1))
    assert forgery.violations()["unexplained repeat"] == [key]


@pytest.mark.only("sqlite")
def test_a_ledger_job_may_run_again_once_for_each_stored_error(forgery, sql):
    key = started_again(forgery, "ledger", "end")
    sql(f"INSERT INTO ledger VALUES ({key})")
    assert forgery.violations() == {"unexplained repeat": [key]}
    forgery.end_as(key, "completed", "ConnectionLost: at its commit")
    assert forgery.violations() == {}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("task", ["flaky", "ordered", "ordered_plain"])
def test_a_job_that_fails_once_may_spend_only_that_attempt(forgery, task):
    key = forgery.job(task, (10, 11, 1))
    forgery.end_as(key, "completed", "ValueError: first attempt")
    assert forgery.violations() == {}
    forgery.end_as(key, "completed", "ValueError: first attempt", "Interrupted: no lease")
    assert forgery.violations() == {"wrong ending": [key]}


@pytest.mark.only("sqlite")
def test_a_hung_job_must_spend_one_attempt_on_its_timeout(forgery):
    events = (10, "start", 1), (15, "timed_out", 2), (15.1, "start", 2), (16, "end", 2)
    key = forgery.plain_job("hangs", *events)
    assert forgery.violations() == {"wrong ending": [key]}
    forgery.end_as(key, "completed", "JobTimeout: late")
    assert forgery.violations() == {}
    forgery.note(17, "timed_out", key)
    forgery.note(17.1, "start", key, 2, 2)
    assert forgery.violations() == {"unexplained repeat": [key]}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("task", "faults", "right"),
    [
        ("poison", ["poison"] * 7, True),
        ("poison", ["poison"] * 8, False),
        ("long", ["poison"] * 6 + ["kill"], True),
        ("long", ["kill"] * 6 + ["poison"], False),
        ("long", ["kill"] * 6 + ["full pooler"], False),
    ],
)
def test_who_may_be_failed_for_crashing_workers(forgery, task, faults, right):
    key = forgery.plain_job(task, *((10 + pid, "start", pid) for pid in range(len(faults))))
    for pid, fault in enumerate(faults):
        forgery.note(10.5 + pid, "upset", pid, fault)
    forgery.end_as(key, "failed", "Interrupted: It crashes its worker")
    assert forgery.violations() == ({} if right else {"wrong ending": [key]})


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("fault", "right"), [("kill", True), ("full pooler", False), ("outage", False)]
)
def test_a_single_attempt_is_interrupted_only_by_a_fault_that_costs_claims(forgery, fault, right):
    key = forgery.plain_job("once", (10, "start", 1))
    forgery.note(11, "upset", 1, fault)
    forgery.end_as(key, "failed", "Interrupted: Its worker died")
    assert forgery.violations() == ({} if right else {"wrong ending": [key]})


@pytest.mark.only("sqlite")
def test_only_a_gil_hold_excuses_a_worker_that_would_not_stop(forgery):
    forgery.note(50, "would_not_stop", 1)
    forgery.plain_job("keeps_gil", (11, "start", 2), (30, "end", 2))
    forgery.plain_job("keeps_gil", (1, "start", 1), (9, "end", 1))
    assert forgery.audit().failures() == ["worker would not stop"]
    forgery.plain_job("keeps_gil", (11, "start", 1), (30, "end", 1))
    assert forgery.audit().failures() == []


@pytest.mark.only("sqlite")
def test_only_a_failed_job_may_log_a_traceback(forgery, tmp_path):
    log, indented = tmp_path / "worker0-001.log", textwrap.indent(TRACEBACK, "    ")
    of_a_job = f"2027-01-01 ERROR Job 1 (a) failed for good on attempt 1.\n{indented}"
    log.write_text(of_a_job)
    assert forgery.audit().failures() == []
    for unexpected in (TRACEBACK, f"2027-01-01 ERROR Claiming failed\n{indented}"):
        log.write_text(of_a_job + unexpected)
        assert forgery.audit().failures() == ["unexpected traceback"]


@pytest.mark.only("sqlite")
def test_a_run_in_which_no_job_ended_does_not_pass(forgery):
    forgery.forget("end", -1)
    assert "no job ran" in forgery.audit().failures()


@pytest.mark.only("postgresql")
def test_messages_on_pgmq_are_audited_like_other_jobs(url, sql, tmp_path):
    sql("CREATE TABLE ledger (entry integer)")
    record, queues = Record(tmp_path / "record"), ["audited"]
    record.note("last_tick", 1)
    with closing(app_for(OnPgmq(queues), url)) as app:

        @app.task(queue="audited")
        def quick(key: int) -> None:
            record.note("end", key)
            if key == 2:
                raise Fail("on purpose")

        def enqueue(key):
            record.note("offered", key, "quick")
            record.note("acknowledged", key, quick.enqueue(key).id)

        app.migrate()
        for key in (1, 2, 3, 4):
            enqueue(key)
        app.worker().run(until_idle=True)
        assert not tables.has_work_left(url, queues)
        enqueue(5)
    assert tables.has_work_left(url, queues)
    sql("DELETE FROM pgmq.a_audited WHERE msg_id = 3")
    sql("""SELECT pgmq.archive('audited', pgmq.send('audited', '{"key": 4}'))""")
    assert Audit(url, tmp_path, LEASE, queues).violations == {
        "wrong ending": [2],
        "lost": [3],
        "stored twice": [4],
        "stranded": [5],
        "tick missed": [-1],
    }


@pytest.mark.slow
@pytest.mark.only("postgresql")
def test_a_client_of_a_filled_pooler_has_to_wait(url):
    with Pooler(url) as pooler:
        assert pooler.fill(4) > 2


@pytest.mark.only("sqlite")
def test_a_freeze_is_no_excuse_for_a_run_that_kept_its_claim(forgery):
    forgery.job("ordered", (10, 20, 1))
    key = forgery.job("ordered", (15, 16, 2))
    forgery.note(11, "upset", 1, "freeze")
    assert forgery.violations() == {"overlap in an ordered group": [key]}


@pytest.mark.only("sqlite")
def test_the_audit_notices_a_retry_that_lost_its_place(forgery):
    key = forgery.job("ordered", (10, 11, 1), (14, 15, 1))
    forgery.note(11, "raise", key, "ValueError")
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
        (
            "step released after a cancel",
            OWNER,
            lambda w: w.note(10.5, "cancelled", FLOW, "with cleanup"),
        ),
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
