"""Progress and checkpoints."""

import threading
from dataclasses import dataclass

import pytest

from skiplock import InvalidOption, Job, JobFailed, Retry, Transaction, UsageError, current_job
from skiplock.codecs import Encrypted
from skiplock.store import progress
from tests.support.waiting import until

pytestmark = pytest.mark.pgmq


@dataclass
class Place:
    row: int


def test_progress_shows_while_a_job_runs_and_costs_few_writes(jobs, monkeypatch):
    release, writes, write = threading.Event(), [], progress.write
    monkeypatch.setattr(progress, "write", lambda *args: writes.append(1) or write(*args))

    @jobs.task
    def work() -> None:
        job = current_job()
        for n in range(100_001):
            job.progress(n, 200_000, f"row {n} \0é")
        release.wait(30)
        job.progress(0.5)

    handle = work.enqueue()
    assert (bool(handle.get().progress), handle.get().progress.done) == (False, None)
    with jobs.worker():
        until(lambda: handle.get().progress.done == 100_000)
        [seen] = [job.progress for job in jobs.where(state="running")]
        release.set()
        handle.result(20)
    assert (seen.done, seen.total, seen.message) == (100_000, 200_000, "row 100000 é")
    assert seen.written_at >= handle.get().created_at
    assert (handle.get().progress.done, handle.get().progress.total) == (0.5, None)
    assert len(writes) < 100


def test_each_attempt_resumes_from_the_last_checkpoint(jobs, sql, table):
    rows = []

    @jobs.handler(
        "default", batch_size=5, retry=Retry(4, delay=0), codec=Encrypted(keys=["a" * 64])
    )
    def work(batch: list[Job[int]]) -> None:
        for job in batch:
            place = job.load_checkpoint(Place) or Place(job.data)
            rows.append(place.row)
            if job.attempt != 2:
                job.save_checkpoint(place := Place(place.row + 1))
                place.row = -1
            job.progress(job.attempt)
            job.fail(OSError())

    jobs.enqueue_many(jobs.prepare("default", start) for start in (10, 20))
    jobs.worker().run(until_idle=True)
    assert sorted(rows) == [10, 11, 11, 12, 20, 21, 21, 22]
    assert "row" not in str(sql(f"SELECT checkpoint FROM {table('progress')}"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["resumes", "resumes_in_child"])
def test_a_checkpoint_outlives_a_killed_worker(fleet, task):
    handle = fleet.send(task, 1)
    doomed = fleet.worker("--lease=1")
    until(lambda: handle.get().progress.done == 1)
    doomed.kill()
    doomed.wait()
    fleet.open()
    fleet.worker("--lease=1")
    assert (handle.result(30), handle.get().progress.done) == (2, 2)


@pytest.mark.own_tables
def test_a_worker_that_lost_its_claim_writes_neither(jobs, sql, table):
    @jobs.task
    def overtaken() -> None:
        job = current_job()
        sql(f"UPDATE {table('job')} SET claim = claim + 1, worker = 0, state = 'blocked'")
        job.progress(1)
        job.save_checkpoint("stale")

    handle = overtaken.enqueue()
    jobs.worker().run(until_idle=True)
    assert not handle.get().progress
    assert sql(f"SELECT 1 FROM {table('progress')} WHERE checkpoint IS NOT NULL") == []


def test_rows_go_when_their_jobs_have(jobs, sql, table):
    task = jobs.task(lambda: current_job().progress(1), name="work")
    kept = task.enqueue()
    task.using(retention=0).enqueue()
    jobs.worker().run(until_idle=True)
    sql(f"UPDATE {table('progress')} SET check_at = 0")
    with jobs.worker():
        until(lambda: len(sql(f"SELECT job FROM {table('progress')}")) == 1)
    assert kept.get().progress.done == 1


@pytest.mark.only("sqlite")
def test_mistakes_are_named(jobs):
    @jobs.task(retry=Retry(1))
    def pays(db=Transaction()) -> None:
        current_job().progress(1)
        current_job().save_checkpoint(1)

    @jobs.task
    def checks() -> None:
        for arguments in ((-1,), ("1",), (1, float("nan")), (1, 2, 3)):
            with pytest.raises(InvalidOption, match="progress"):
                current_job().progress(*arguments)

    paid, checked = pays.enqueue(), checks.enqueue()
    with pytest.raises(UsageError, match="only for the handler"):
        paid.get().progress(1)
    jobs.worker().run(until_idle=True)
    with pytest.raises(JobFailed, match="rolled back"):
        paid.result(0)
    assert (paid.get().progress.done, checked.result(0)) == (1, None)
