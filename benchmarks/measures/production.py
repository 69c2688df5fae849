"""Skiplock's PostgreSQL drain under conditions that production has and benchmarks lack."""

from contextlib import closing

from benchmarks.measures.drain import time_drain
from benchmarks.process import PAYLOAD
from tests.support import servers

# The adapter's first queue and task, and a payload of the usual size.
JOB = f"""'queue0', 'task0', '{{"text":"{"x" * PAYLOAD}"}}'"""


def old_snapshot(trial):
    """No dead row can be removed while a report, a backup or a forgotten session holds this."""
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs)
    trial.database.settle()
    holder = trial.enter_context(closing(servers.connect(trial.database.url, autocommit=True)))
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    return time_drain(trial, trial.start_workers(), jobs, cap=30)


def empty_statistics(trial):
    def analyse():
        trial.database.execute("ALTER TABLE skiplock.job SET (autovacuum_enabled = false)")
        trial.database.execute("VACUUM ANALYZE")

    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs, before=analyse)
    trial.database.checkpoint()
    return time_drain(trial, trial.start_workers(), jobs)


def backlog(trial, rows):
    rows = trial.scaled(rows)
    insert = f"""
        INSERT INTO skiplock.job (queue, task, payload, state)
        SELECT {JOB}, 'ready' FROM generate_series(1, {rows})
    """
    return _with_ballast(trial, insert, backlog=rows)


def future_jobs(trial, rows):
    insert = f"""
        INSERT INTO skiplock.job (queue, task, payload, run_at)
        SELECT {JOB}, now() + interval '1 day' + n * interval '1 second'
        FROM generate_series(1, {trial.scaled(rows)}) AS n
    """
    return _with_ballast(trial, insert)


def long_history(trial, rows):
    rows = trial.scaled(rows)
    # Ids and expiry times are below those of the timed jobs, as those of older jobs would be.
    insert = f"""
        INSERT INTO skiplock.history (
            id, queue, task, payload, state, claim, failures, priority,
            created_at, run_at, started_at, finished_at, expires_at
        )
        SELECT n - {rows}, {JOB}, 'completed', 1, 0, 0,
            now(), now(), now(), now(), now() + interval '1 day' + n * interval '10 ms'
        FROM generate_series(1, {rows}) AS n
    """
    return _with_ballast(trial, insert)


def _with_ballast(trial, insert, backlog=0):
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs)
    trial.database.execute(insert)
    trial.database.settle()
    return time_drain(trial, trial.start_workers(), jobs, backlog=backlog)
