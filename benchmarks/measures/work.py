"""The parts of real work that are no drain: preparing a call, and a transaction with no queue."""

from benchmarks.environments import Failed
from benchmarks.measures.drain import drain


def calls(trial, method):
    process = trial.spawn()
    process.ask("call", method=method, seconds=0.1)
    return {"rate": process.ask("call", method=method, seconds=max(0.1, trial.scale))}


def transaction_drain(trial):
    return _with_rows_checked(trial, drain(trial, cap=30), 0)


def without_queue(trial):
    process, count = trial.install(), trial.scaled(trial.system.jobs)
    process.ask("without_queue", count=100)  # To open the connections.
    seconds = process.ask("without_queue", count=count)
    return _with_rows_checked(trial, {"rate": count / seconds, "jobs": count}, 100)


def _with_rows_checked(trial, figures, earlier):
    rows = trial.database.value("SELECT count(*) FROM ledger") - earlier
    if rows != figures["jobs"]:
        raise Failed(f"{figures['jobs']} transactions left {rows} rows")
    return figures
