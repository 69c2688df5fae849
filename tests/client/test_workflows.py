"""Chains, graphs and batches: what they deliver, and how each kind of ending travels."""

import asyncio
import dataclasses
import pickle
import threading
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from skiplock import (
    Batch,
    Diagram,
    Fail,
    InvalidOption,
    InvalidPayload,
    Job,
    JobFailed,
    Retry,
    Transaction,
    UsageError,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
    current_job,
)
from skiplock.codecs import Encrypted, MessagePack
from skiplock.model.workflows import builder
from skiplock.store.workflows import advance, step_inputs
from skiplock.testing import Kit
from tests.support.servers import connect
from tests.support.waiting import until

ONCE = Retry(1)
servers = pytest.mark.only("postgresql", "mysql")
on_one_database = pytest.mark.only("sqlite")


@dataclass
class Page:
    url: str
    price: Decimal


class Steps:
    """Tasks whose runs are recorded. One fails while its name is in `broken`."""

    def __init__(self, jobs):
        self.jobs = jobs
        self.ran = []
        self.broken = set()

        @jobs.task
        def step(name: str, given: list[str | None] | None = None) -> str:
            self.ran.append(name)
            if name in self.broken:
                raise Fail(f"{name} is broken")
            return f"{name}({','.join(map(str, given))})" if given else name

        self.task = step

    def __call__(self, name, *parents, **options):
        return self.task.using(**options).prepare(name, [each.output for each in parents])

    def drain(self, **options):
        worker = self.jobs.worker(**options)
        worker.run(until_idle=True)
        return worker.counts


def counts_of(workflow):
    return {state: count for state, count in workflow.get().counts.items() if count}


@pytest.fixture
def step(jobs):
    return Steps(jobs)


def test_outputs_arrive_typed_alone_or_among_other_items(jobs, step):
    @jobs.task
    async def fetch(url: str) -> Page:
        return Page(url, Decimal("1.10"))

    @jobs.task(queue="other")
    def total(first: Page, rest: list[Page], *, tax: Decimal = Decimal(1)) -> Decimal:
        step.ran.append([page.url for page in (first, *rest)])
        return tax + sum(page.price for page in (first, *rest))

    a, b = fetch.prepare("a"), fetch.prepare("b")
    last = total.prepare(a.output, [b.output, Page("given", Decimal(2)), a.output])
    workflow = jobs.enqueue_workflow(last, name="pricing")
    status = workflow.get()
    assert (status.name, status.state, counts_of(workflow)) == (
        "pricing",
        "running",
        {"ready": 2, "blocked": 1},
    )

    step.drain()
    assert (workflow.result(0), step.ran) == (Decimal("6.30"), [["a", "b", "given", "a"]])
    assert workflow.handle(b).result(0) == Page("b", Decimal("1.10"))
    assert jobs.workflow(workflow.id).result(0) == "6.30"
    status = workflow.join(0)
    assert (counts_of(workflow), status.created_at <= status.finished_at) == (
        {"completed": 3},
        True,
    )
    assert {job.workflow for job in workflow.steps()} == {workflow.id}
    assert workflow.handle(last).get().data["first"] == {"url": "a", "price": "1.10"}
    assert dataclasses.asdict(status)["counts"]["failed"] == 0
    other = jobs.enqueue_workflow(step("other"))
    assert (jobs.workflows(), jobs.workflows(after=other.id)) == ([other, workflow], [workflow])
    assert (jobs.workflows(name="pricing"), jobs.workflows(state="running")) == (
        [workflow],
        [other],
    )


def test_a_handler_and_a_task_sent_by_name_take_outputs(jobs, step):
    @jobs.handler("lists", batch_size=10)
    def lengths(batch: list[Job[list[str]]]) -> None:
        for job in batch:
            job.succeed("+".join(job.data))

    joined = jobs.prepare("lists", [step("a").output, "given"])
    last = jobs.prepare("default", {"name": joined.output}, task="step")
    workflow = jobs.enqueue_workflow([last, jobs.prepare("lists", Batch([step("b")]).output)])
    step.drain()
    assert workflow.result(0) == ["a+given", "b"]


def test_a_diamond_runs_each_step_once_and_after_its_parents(jobs, step):
    top = step("top")
    left, right = step("left", top), step("right").after(top)
    workflow = jobs.enqueue_workflow(step("bottom", left, right, top))
    step.drain()
    assert workflow.result(0) == "bottom(left(top),right,top)"
    assert (step.ran[0], sorted(step.ran[1:3]), step.ran[3:]) == (
        "top",
        ["left", "right"],
        ["bottom"],
    )


def test_a_workflow_exists_only_if_the_callers_transaction_commits(jobs, step, sql):
    connection = sql.connect()
    gone = jobs.enqueue_workflow(step("b", step("a")), connection=connection)
    connection.rollback()
    kept = jobs.enqueue_workflow(step("d", step("c")), connection=connection)
    connection.commit()
    for look in (gone.get, gone.cancel, gone.result):
        with pytest.raises(WorkflowNotFound):
            look()
    step.drain()
    assert (kept.result(0), step.ran) == ("d(c)", ["c", "d"])


def test_a_failure_skips_what_needs_it_and_a_retry_runs_only_that(jobs, step):
    step.broken = {"bad"}
    good, bad = step("good"), step("bad")
    needs = step("last", step("needs", good, bad))
    tidy = step("tidy").after(needs, when="finished")
    alarm = step("alarm").after(bad, when="failed")
    quiet = step("quiet").after(good, when="failed")
    partial = step.task.prepare("partial", [good.output_or_none, bad.output_or_none])
    workflow = jobs.enqueue_workflow(step("end", needs).after(tidy, partial).after(good))
    others = jobs.enqueue_workflow([alarm, quiet])
    step.drain()

    with pytest.raises(WorkflowFailed, match=r"failed at step.*bad is broken") as failure:
        workflow.result(0)
    assert pickle.loads(pickle.dumps(failure.value)).job.id == workflow.handle(bad).id
    assert counts_of(workflow) == {"completed": 3, "failed": 1, "skipped": 3}
    assert workflow.handle(partial).result(0) == "partial(good,None)"
    assert [others.handle(each).get().state for each in (alarm, quiet)] == [
        "completed",
        "cancelled",
    ]

    step.broken, step.ran = set(), []
    assert (workflow.retry(), workflow.retry(), workflow.get().state) == (4, 0, "running")
    step.drain()
    assert (workflow.result(0), step.ran) == (
        "end(last(needs(good,bad)))",
        ["bad", "needs", "last", "end"],
    )
    assert counts_of(workflow) == {"completed": 7}


def test_retrying_one_failed_job_brings_back_only_what_no_other_failure_stops(jobs, step):
    step.broken = {"a", "b"}
    a, b = step("a"), step("b")
    workflow = jobs.enqueue_workflow([step("of a", a), step("of both", a, b)])
    step.drain()
    step.broken, step.ran = set(), []
    assert jobs.where(ids=[workflow.handle(a).id]).retry() == 1
    step.drain()
    assert (step.ran, workflow.get().state) == (["a", "of a"], "failed")
    assert jobs.where(state=["failed", "cancelled"]).retry() == 1
    step.drain()
    assert workflow.result(0) == ["of a(a)", "of both(a,b)"]


def test_a_dead_letters_handler_gets_the_outputs_that_its_step_had(jobs, step):
    step.broken = {"b"}
    jobs.handler("dead")(lambda job: step.ran.append(job.data))
    workflow = jobs.enqueue_workflow(step("b", step("a"), dead_letter="dead"))
    step.drain()
    assert (step.ran[-1], workflow.get().state) == ({"name": "b", "given": ["a"]}, "failed")


def test_a_redrive_resumes_the_workflow(jobs, step):
    step.broken = {"b"}
    workflow = jobs.enqueue_workflow(step("c", step("b", step("a"), dead_letter="dead")))
    step.drain(queues=["default"])
    assert (workflow.get().state, workflow.retry()) == ("failed", 0)
    assert [letter.data for letter in jobs.queue("dead").where()] == [{"name": "b", "given": ["a"]}]
    step.broken = set()
    assert jobs.queue("dead").where().redrive() == 1
    step.drain()
    assert (workflow.result(0), step.ran) == ("c(b(a))", ["a", "b", "b", "c"])


@pytest.mark.parametrize("how", ["cancel", "delete", "expire", "purge", "plain sql"])
@pytest.mark.parametrize("waits_for", ["time", "parent"])
def test_every_ending_of_a_waiting_step_travels(jobs, step, sql, table, how, waits_for):
    expires = {"expires": datetime.now(UTC) + timedelta(seconds=0.05)} if how == "expire" else {}
    victim = step("victim", queue="held", **expires)
    slow = step("slow", queue="unserved")
    if waits_for == "parent":
        victim.after(slow)
    else:
        jobs.queue("held").pause()
    last = step("tidy").after(step("child", victim), when="finished")
    workflow = jobs.enqueue_workflow([last, slow])
    handle = workflow.handle(victim)
    if how == "cancel":
        handle.cancel()
    elif how == "delete":
        assert jobs.where(ids=[handle.id]).delete() == 1
    elif how == "purge":
        jobs.queue("held").purge()
    elif how == "plain sql":
        sql(f"DELETE FROM {table('job')} WHERE id = {handle.id}")
        sql(f"UPDATE {table('workflow')} SET due_at = 0")
    with jobs.worker(except_queues=["unserved"], lease=1):
        assert workflow.handle(last).result(20) == "tidy"
    assert workflow.get().state == "running"
    step.drain()
    assert (workflow.get().state, step.ran) == (
        "failed" if expires else "cancelled",
        ["tidy", "slow"],
    )


def test_cancelling_a_workflow_stops_running_steps_and_starts_no_other(jobs, step):
    @jobs.task
    async def hang() -> str:
        step.ran.append("hang")
        await asyncio.sleep(60 * (len(step.ran) == 2))
        return "hang"

    done, running = step("done"), hang.prepare()
    workflow = jobs.enqueue_workflow(
        step("tidy").after(step("next", running.after(done)), when="finished")
    )
    with jobs.worker(lease=1):
        until(lambda: "hang" in step.ran)
        assert workflow.cancel()
        with pytest.raises(WorkflowCancelled):
            workflow.result(20)
        assert (workflow.cancel(), step.ran) == (False, ["done", "hang"])
        assert workflow.retry() == 3
        assert workflow.result(20) == "tidy"
    assert step.ran == ["done", "hang", "hang", "next", "tidy"]


@pytest.mark.parametrize(
    ("size", "broken", "called"),
    [(3, set(), "success"), (3, {"1"}, "failure"), (0, set(), "success")],
)
def test_a_batch_calls_back(jobs, step, size, broken, called):
    step.broken = broken
    callbacks = {f"on_{name}": step(name) for name in ("success", "failure", "finish")}
    workflow = jobs.enqueue_workflow(Batch((step(str(n)) for n in range(size)), **callbacks))
    step.drain()
    assert sorted(step.ran[size:]) == sorted(["finish", called])
    assert workflow.get().state == ("failed" if broken else "completed")
    assert broken or workflow.result(0) == [str(n) for n in range(size)]


def test_an_empty_workflow_has_ended_at_once(jobs):
    workflow = jobs.enqueue_workflow([])
    assert (workflow.result(0), counts_of(workflow), workflow.cancel()) == ([], {}, False)


def test_a_job_continues_as_a_workflow_whose_result_is_its_own(jobs, step):
    @jobs.task
    async def square(n: int) -> Decimal:
        return Decimal(n * n)

    @jobs.task
    def squares(count: int) -> list[Decimal]:
        step.ran.append(count)
        return [square.prepare(n).output for n in range(count)]

    @jobs.task
    async def add(items: list[Decimal], more: int) -> Decimal:
        total = sum(items, Decimal(0))
        return add.prepare([total, square.prepare(more).output], more - 1).output if more else total

    @jobs.task
    def nothing() -> list[str]:
        return Batch([], on_finish=step("end")).output

    plain, empty, called = squares.enqueue(4), squares.enqueue(0), nothing.enqueue()
    workflow = jobs.enqueue_workflow(add.prepare(squares.prepare(3).output, 2))
    counts = step.drain()
    assert (plain.result(0), empty.result(0), called.result(0)) == ([0, 1, 4, 9], [], [])
    assert (workflow.result(0), Counter(step.ran)) == (10, Counter([4, 0, 3, "end"]))
    assert (counts["continued"], counts_of(workflow)) == (5, {"completed": 9})
    own = jobs.workflow(plain.get().workflow).get()
    assert (own.name, own.state, counts_of(jobs.workflow(own.id))) == (
        "squares",
        "completed",
        {"completed": 5},
    )


def test_a_job_fails_and_is_retried_with_the_workflow_that_it_continued_as(jobs, step):
    @jobs.task(dead_letter="dead")
    def outer(depth: int) -> str:
        step.ran.append(depth)
        return (outer.prepare(depth - 1) if depth else step("b", step("a"))).output

    step.broken = {"a"}
    handle = outer.enqueue(1)
    step.drain(queues=["default"])
    with pytest.raises(JobFailed, match=r"StepFailed.*a is broken"):
        handle.result(0)
    with pytest.raises(WorkflowFailed, match="failed at step"):
        jobs.workflow(handle.get().workflow).result(0)

    step.broken = set()
    assert (jobs.queue("dead").stats().waiting, jobs.where(ids=[handle.id]).retry()) == (0, 1)
    step.drain()
    assert (handle.result(0), step.ran) == ("b(a)", [1, 0, "a", "a", "b"])


def test_cancelling_a_job_cancels_the_workflow_that_it_continued_as(jobs, step):
    @jobs.task
    def outer(depth: int) -> str:
        return (outer.prepare(depth - 1) if depth else step("b", step("a", delay=3600))).output

    handle = outer.enqueue(1)
    step.drain()
    assert (handle.get().state, handle.cancel()) == ("blocked", True)
    status = (workflow := jobs.workflow(handle.get().workflow)).get()
    assert (status.state, counts_of(workflow)) == ("cancelled", {"cancelled": 4})


def test_a_continued_job_keeps_its_unique_key(jobs, step):
    once = jobs.task(lambda: step("a", delay=3600).output, name="once", unique=True)
    first = once.enqueue()
    step.drain()
    assert (once.enqueue(), first.get().state) == (first, "blocked")


def test_a_transaction_commits_with_its_continuation_and_releases_its_children(jobs, step, sql):
    sql("CREATE TABLE ledger (entry integer)")

    @jobs.task(retry=Retry(2, delay=0))
    def write(n: int, db=Transaction()) -> int:
        db.execute("INSERT INTO ledger VALUES (%s)", [n])
        if current_job().attempt == 1:
            raise OSError
        return write.prepare(n + 10).output if n < 10 else n

    workflow = jobs.enqueue_workflow(step("end").after(*map(write.prepare, range(8))))
    step.drain()
    assert (workflow.result(0), step.ran) == ("end", ["end"])
    assert sorted(sql("SELECT entry FROM ledger")) == [(n,) for n in (*range(8), *range(10, 18))]


@servers
def test_a_transaction_does_not_commit_without_the_continuation_that_a_cancel_stops(
    jobs, step, sql
):
    sql("CREATE TABLE ledger (entry integer)")
    cancels = [jobs.cancel]

    @jobs.task
    def write(db=Transaction()) -> str:
        db.execute("INSERT INTO ledger VALUES (1)")
        if cancels:
            cancels.pop()(current_job().id, connection=False)
        return step("rest").output

    job = write.enqueue()
    step.drain()
    assert (job.get().state, sql("SELECT entry FROM ledger")) == ("cancelled", [])
    jobs.where(ids=[job.id]).retry()
    step.drain()
    assert (job.result(0), sql("SELECT entry FROM ledger")) == ("rest", [(1,)])


@servers
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_parents_that_complete_in_their_own_transactions_never_conflict(
    jobs, step, url, kind, level
):
    together = threading.Barrier(4, timeout=20)
    session = "SESSION CHARACTERISTICS AS" if kind == "postgresql" else "SESSION"

    @jobs.task(retry=ONCE)
    def parent() -> str:
        with closing(connect(url)) as connection:
            connection.cursor().execute(f"SET {session} TRANSACTION ISOLATION LEVEL {level}")
            connection.commit()
            connection.cursor().execute(f"SELECT COUNT(*) FROM {jobs._database.dialect.step}")
            together.wait()
            current_job().complete("p", connection=connection)
            together.wait()
            connection.commit()
        return "p"

    workflow = jobs.enqueue_workflow(step("join", *(parent.prepare() for _ in range(4))))
    step.drain()
    assert (workflow.result(0), step.ran) == ("join(p,p,p,p)", ["join"])


@servers
def test_a_step_that_a_caller_has_locked_holds_up_nothing_else(jobs, step, sql):
    child = step("child", step("parent"))
    workflow = jobs.enqueue_workflow(child)
    locker = sql.connect()
    assert workflow.handle(child).update(priority=1, connection=locker)
    with jobs.worker(lease=1):
        until(lambda: counts_of(workflow).get("completed"))
        assert jobs.enqueue_workflow(step("b", step("a"))).result(20) == "b(a)"
        assert workflow.handle(child).get().state == "blocked"
        locker.commit()
        assert workflow.result(20) == "child(parent)"


@servers
def test_a_caller_that_holds_a_workflow_stalls_no_worker(jobs, step, sql):
    spare = step("spare", delay=3600)
    workflow = jobs.enqueue_workflow([spare, step("join", *(step("n") for _ in range(100)))])
    locker = sql.connect()
    locker.cursor().execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
    locker.cursor().execute(f"SELECT id FROM {jobs._database.dialect.workflow} FOR UPDATE")
    with jobs.worker(concurrency=4, lease=1):
        until(lambda: workflow.get().counts["completed"] == 100)
        assert step.task.enqueue("other").result(20) == "other"
        locker.commit()
        until(lambda: "join" in step.ran)


def test_a_job_of_an_ordered_group_waits_for_the_steps_that_it_continued_as(jobs, step):
    jobs.queue("default", ordered=True)
    outer = jobs.task(
        lambda: step("b", step("a"), group="g").output_or_none, name="outer", group="g"
    )
    handles = outer.enqueue(), step.task.using(group="g").enqueue("next")
    step.drain()
    assert [each.result(0) for each in handles] == ["b(a)", "next"]


def test_a_retry_calls_back_a_job_that_was_about_to_fail_with_its_steps(jobs, step):
    step.broken = {"a"}
    handle = jobs.task(lambda: step("a").output, name="outer", queue="outer").enqueue()
    for queue in ("outer", "default"):
        step.drain(queues=[queue])
    step.broken = set()
    assert (handle.get().state, jobs.where(state="failed").retry()) == ("ready", 1)
    assert step.drain(queues=["outer"]) == {}
    step.drain()
    assert handle.result(0) == "a"


def test_a_retry_keeps_a_skipped_steps_time_and_the_outputs_that_it_needs(jobs, step):
    step.broken = {"b"}
    at = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    workflow = jobs.enqueue_workflow(last := step("c", step("b", step("a")), at=at))
    step.drain()
    step.broken = set()
    assert (jobs.where(state="completed").delete(), workflow.retry()) == (0, 2)
    step.drain()
    job = workflow.handle(last).get()
    assert (job.state, job.run_at, job.data["given"]) == ("scheduled", at, ["b(a)"])


def test_a_letter_whose_workflow_is_gone_does_not_run_without_its_inputs(jobs, step):
    step.broken = {"b"}
    workflow = jobs.enqueue_workflow(step("b", step("a"), dead_letter="dead"))
    step.drain(queues=["default"])
    workflow.delete()
    assert jobs.where(queue="dead").redrive(to="default") == 1
    step.drain(queues=["default"])
    [failed] = jobs.where(state="failed")
    assert (step.ran, "workflow is gone" in failed.errors[-1].message) == (["a", "b"], True)


def test_steps_obey_their_own_limits_and_an_edit_does_not_release_one(jobs, step):
    jobs.queue("narrow", ordered=True)
    root = step("root", queue="unserved")
    children = [step(str(n), root, queue="narrow") for n in range(5)]
    workflow = jobs.enqueue_workflow(children)
    assert workflow.steps().update(delay=0, timeout=5) == 6
    with pytest.raises(InvalidOption, match="takes outputs"):
        workflow.handle(children[0]).replace(step("other", queue="narrow"))
    step.drain(except_queues=["unserved"])
    assert step.ran == []
    step.drain()
    assert step.ran == ["root", *"01234"]


@on_one_database
def test_a_delay_and_an_expiry_count_from_the_steps_release(jobs, step):
    with Kit(jobs) as kit:
        late = step("late", step("first", delay=3600), delay=600, expires=60)
        workflow = jobs.enqueue_workflow(late)
        kit.assert_enqueued(step.task, "first", [])
        kit.run_for(3700)
        job = workflow.handle(late).get()
        assert (job.state, round((job.run_at - kit.now).total_seconds(), -1)) == ("scheduled", 500)
        assert round((job.expires_at - job.run_at).total_seconds()) == 60
        kit.run_for(600)
        assert workflow.result(0) == "late(first)"


def test_steps_are_kept_exactly_as_long_as_their_workflow(jobs, step, sql, table):
    jobs.queue("default", retention=0, failed_retention=0)
    step.broken = {"bad"}
    live = jobs.enqueue_workflow(step("b", step("a"), queue="unserved"), retention=0)
    failed = jobs.enqueue_workflow(step("d", step("c"), step("bad")), retention=0)
    wide = jobs.enqueue_workflow([step("e") for _ in range(2_100)], retention=0)
    with jobs.worker(queues=["default"], lease=1):
        until(
            lambda: len(step.ran) == 2_103 and len(sql(f"SELECT id FROM {table('workflow')}")) == 2
        )
    with pytest.raises(WorkflowNotFound):
        wide.get()
    assert jobs.where(workflow=live.id, state="completed").delete() == 0
    with pytest.raises(UsageError, match="Cancel it first"):
        live.delete()
    assert jobs.where().count() == len(sql(f"SELECT id FROM {table('step')}")) == 5
    failed.delete()
    assert jobs.where().count() == len(sql(f"SELECT id FROM {table('step')}")) == 2
    step.drain(queues=["unserved"])
    assert step.ran[-1] == "b"


def test_a_failure_reaches_the_end_of_a_chain_longer_than_one_transaction_skips(
    jobs, step, monkeypatch
):
    monkeypatch.setattr(advance, "DEEPEST", 7)
    step.broken, call = {"0"}, step("0")
    for n in range(1, 30):
        call = step(str(n)).after(call)
    workflow = jobs.enqueue_workflow(step("tidy").after(call, when="finished"))
    step.drain()
    assert counts_of(workflow) == {"failed": 1, "skipped": 29, "completed": 1}
    assert workflow.get().state == "failed"


@pytest.mark.slow
def test_large_outputs_are_claimed_a_few_at_a_time_and_too_many_are_refused(
    jobs, step, monkeypatch
):
    monkeypatch.setattr(step_inputs, "LARGEST_INPUTS", 10_000_000)
    big = jobs.task(lambda n: str(n % 10) * 3_000_000, name="big")
    first = jobs.task(lambda text: text[0], name="first", queue="second")
    parents = [big.prepare(n) for n in range(12)]
    workflow = jobs.enqueue_workflow([first.prepare(each.output) for each in parents])
    too_much = jobs.enqueue_workflow(first.prepare([big.prepare(n).output for n in range(4)]))
    step.drain(queues=["default"])
    assert step.drain()["handed back"] == 0
    assert workflow.result(0) == [*"012345678901"]
    with pytest.raises(WorkflowFailed, match="the limit is 10,000,000"):
        too_much.result(0)


def test_outputs_pass_through_codecs_and_wait_for_their_key(make_app, sql, table):
    key, apps = Encrypted.new_key(), {}
    for name, codec in (("both", Encrypted(MessagePack(), keys=key)), ("keyless", None)):
        app = apps[name] = make_app()
        secret = app.task(
            lambda: "s3cret", name="secret", queue="a", **{"codec": codec} if codec else {}
        )
        size = app.task(lambda texts: len("".join(texts)), name="size", queue="b")
    workflow = app.enqueue_workflow(size.prepare([secret.prepare().output, "!"]))
    apps["both"].worker(queues=["a"]).run(until_idle=True)
    apps["keyless"].worker().run(until_idle=True)
    assert counts_of(workflow) == {"completed": 1, "blocked": 1}
    apps["both"].worker().run(until_idle=True)
    assert workflow.result(0) == 7
    assert "s3cret" not in str(sql(f"SELECT payload, result FROM {table('history')}"))


def test_steps_can_be_fetched_by_hand(jobs):
    workflow = jobs.enqueue_workflow(jobs.prepare("q", {"n": jobs.prepare("q", 1).output}))
    seen = []
    while claims := jobs.queue("q").fetch(5):
        [claim] = claims
        seen.append(claim.job.data)
        claim.complete(len(seen) * 10)
    assert (seen, workflow.result(0)) == ([1, {"n": 10}], 20)


def test_a_schedule_starts_a_workflow_at_each_tick_unless_the_last_still_runs(jobs, step, url):
    jobs.schedule("each", "0 * * * *", step("b", step("a")))
    slow = Batch([step("slow", delay=5400), step("quick")])
    with Kit(jobs, url=url, now=datetime(2030, 1, 1, 0, 30, tzinfo=UTC)) as kit:
        jobs.schedules.set("lone", "0 * * * *", slow, overlap="skip")
        kit.run_for(timedelta(hours=3))
        assert Counter(step.ran) == {"a": 3, "b": 3, "quick": 2, "slow": 1}
        assert [job.tick.hour for job in jobs.where(schedule="each")] == [1, 1, 2, 2, 3, 3]


@on_one_database
def test_the_async_forms_work(jobs, step):
    async def main():
        step.broken = {"a"}
        async with jobs.worker():
            workflow = await jobs.aenqueue_workflow(step("b", step("a")))
            assert (await workflow.ajoin(20)).state == "failed"
            step.broken = set()
            assert await workflow.aretry() == 2
            assert await workflow.aresult(20) == "b(a)"
        assert not await workflow.acancel()
        assert len((await workflow.adiagram()).steps) == 2
        await workflow.adelete()
        with pytest.raises(WorkflowNotFound):
            await workflow.aget()

    asyncio.run(main())


def test_a_workflow_is_drawn_with_its_names_as_text(jobs, step):
    step.broken = {"a"}
    odd = jobs.prepare('x"]-->&<b>\\', None).after(step("b", a := step("a")), when="finished")
    drawn = Diagram.of(odd.after(a, when="finished"))
    assert drawn.mermaid() == (
        'flowchart LR\n    s1["step"]\n    s2["step"]\n'
        '    s3["x#34;#93;--#62;#38;#60;b#62;#92;"]\n'
        "    s1 --> s2\n    s2 -.-> s3\n    s1 -.-> s3\n"
    )
    assert r's3 [label="x\"]-->&amp;<b>\\", ' in drawn.dot()
    workflow = jobs.enqueue_workflow(odd)
    step.drain()
    stored = workflow.diagram()
    assert [state for *_, state in stored.steps] == ["failed", "skipped", "ready"]
    assert sorted(stored.edges) == sorted(drawn.edges)
    assert "s2 -> s3 [style=dashed];" in stored.dot()


@on_one_database
def test_mistakes_are_named_and_store_nothing(jobs, step, monkeypatch):
    a = step("a")
    cycle = jobs.prepare("one", 1)
    cycle.after(jobs.prepare("two", 2).after(cycle))
    monkeypatch.setattr(builder, "MOST_STEPS", 5)
    monkeypatch.setattr(builder, "MOST_EDGES", 3)
    for calls, words in [
        (step("z", cycle), "cycle: one waits for two waits for one"),
        ([step("n") for _ in range(6)], "up to 5 steps"),
        (step("z", *(step("n") for _ in range(4))), "up to 3 edges"),
        (step("z", unique=True), "unique key"),
        (step("z", a, retention=5), "set the retention there"),
        (step("z", a).after(a, when="failed"), "failure of calls that it needs"),
        ([step.task], "from prepare"),
    ]:
        with pytest.raises((InvalidOption, InvalidPayload), match=words):
            jobs.enqueue_workflow(calls)
    for enqueue in (
        lambda: step.task.enqueue(a.output),
        lambda: jobs.send("q", [a.output]),
        lambda: jobs.enqueue_many([step("b").after(a)]),
    ):
        with pytest.raises(InvalidOption, match="enqueue_workflow"):
            enqueue()
    with pytest.raises(InvalidOption, match="unique key"):
        step("z", a, unique=True)
    with pytest.raises(InvalidPayload, match="alone, or as an item of a list"):
        jobs.prepare("q", {"deep": {"er": a.output}})
    with pytest.raises(InvalidPayload, match=r"give its \.output"):
        step.task.prepare(a)
    for use in (
        bool,
        lambda output: output == "a",
        str,
        "{}".format,
        list,
        lambda output: output[0],
        lambda output: output.url,
    ):
        with pytest.raises((UsageError, AttributeError), match="no value until"):
            use(a.output)
    assert jobs.where().count() == 0


@on_one_database
def test_a_result_that_cannot_be_a_continuation_fails_its_job(jobs, step):
    results = {
        "return its .output": lambda: step("a"),
        "nothing but outputs": lambda: [step("a").output, 1],
    }
    handles = {words: jobs.task(f, name=f"t{len(words)}").enqueue() for words, f in results.items()}
    step.drain()
    for words, handle in handles.items():
        with pytest.raises(JobFailed, match=words):
            handle.result(0)
    assert step.ran == []


@pytest.mark.only("postgresql")
class TestOnPgmq:
    @pytest.fixture
    def step(self, jobs):
        jobs.queue("default", source="pgmq", codec=MessagePack())
        jobs.migrate()
        return Steps(jobs)

    def test_a_chain_runs_as_messages_and_is_retried_from_its_failure(self, jobs, step, sql):
        step.broken = {"c"}
        own = step("b", step("a"), queue="own")
        workflow = jobs.enqueue_workflow(step("d", step("c", own)))
        step.drain()
        with pytest.raises(WorkflowFailed, match="c is broken"):
            workflow.result(0)
        step.broken = set()
        assert (workflow.retry(), jobs.where(queue="default").retry()) == (2, 0)
        step.drain()
        assert (workflow.result(0), step.ran) == ("d(c(b(a)))", [*"abccd"])
        messages = jobs.where(queue="default").find()
        assert [job.data["given"] for job in messages] == [[], ["b(a)"], ["b(a)"], ["c(b(a))"]]
        assert {job.workflow for job in messages} == {workflow.id}

    @pytest.mark.parametrize("how", ["workflow", "message", "purge_queue", "drop_queue", "restart"])
    def test_a_chain_ends_however_its_message_does(self, jobs, step, sql, how):
        waits = jobs.task(lambda: 1 / 0, name="waits", retry=Retry(delay=3600))
        workflow = jobs.enqueue_workflow(step("next").after(waits.prepare()))
        step.drain()
        assert counts_of(workflow) == {"running": 1, "blocked": 1}
        if how == "workflow":
            workflow.cancel()
        elif how == "message":
            jobs.where(queue="default").cancel()
        elif how == "restart":
            sql("TRUNCATE pgmq.q_default RESTART IDENTITY")
            jobs.task(lambda: "a stranger's", name="stranger").enqueue()
        else:
            sql(f"SELECT pgmq.{how}('default')")
        with jobs.worker(lease=1):
            assert workflow.join(20).state == "cancelled"
        assert step.ran == []
        assert how != "workflow" or sql("SELECT 1 FROM pgmq.q_default") == []

    def test_a_step_and_its_message_are_told_apart_and_act_as_one(self, jobs, step):
        @jobs.task
        def work() -> int:
            job = current_job()
            job.save_checkpoint(tries := (job.load_checkpoint() or 0) + 1)
            job.progress(tries)
            if tries == 1:
                raise Fail
            return tries

        stranger = step.task.using(delay=3600).enqueue("stranger")
        workflow = jobs.enqueue_workflow(call := work.prepare())
        job = workflow.handle(call).get()
        assert (job.id, jobs.get(job.id, queue=job.queue).task) == (stranger.id, "work")
        step.drain(queues=["default"])
        assert (jobs.queue("default").stats().failed, jobs.where(queue="default").retry()) == (1, 1)
        assert step.drain(except_queues=["default"]) == {}
        step.drain()
        assert (workflow.result(0), dict(workflow.handle(call).get().progress)["done"]) == (2, 2)

    def test_an_encrypted_output_is_not_sent_in_the_clear(self, jobs, step, sql):
        codec = Encrypted(keys=Encrypted.new_key())
        secret = jobs.task(lambda: "s3cret", name="secret", queue="own", codec=codec)
        workflow = jobs.enqueue_workflow(
            jobs.task(lambda text: len(text), name="size").prepare(secret.prepare().output)
        )
        step.drain()
        assert (workflow.result(0), sql("SELECT 1 FROM pgmq.a_default")) == (6, [])

    def test_a_graph_is_refused(self, jobs, step):
        a = step("a")
        for calls in (step("c", a, step("b")), [step("b", a), step("c", a)], [a, step("b")]):
            with pytest.raises(InvalidOption, match="one chain"):
                jobs.enqueue_workflow(calls)
        handle = jobs.task(lambda: a.output, name="continues").enqueue()
        step.drain()
        with pytest.raises(JobFailed, match="cannot continue"):
            handle.result(0)
