"""Durable functions: their steps a second, their replay, and other jobs beside parked functions."""

import time
from contextlib import closing

from benchmarks.environments import Failed
from benchmarks.measures.drain import drain, time_drain
from skiplock import Skiplock, Snooze, current_job


def step_drain(trial):
    figures = drain(trial)
    return figures | {"steps": figures["rate"] * trial.system.settings["steps"]}


def drain_beside_parked(trial, parked):
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs, before=lambda: _park(trial, trial.scaled(parked)))
    trial.database.settle()

    def unfinished():
        # From history, because the live table has the parked jobs.
        return jobs - trial.database.value("SELECT count(*) FROM skiplock.history")

    return time_drain(trial, trial.start_workers(), jobs, unfinished=unfinished)


def _park(trial, count):
    """Half wait for a signal, and half sleep."""
    with closing(Skiplock(trial.database.url)) as app:
        never = app.signal("never")

        @app.task(durable=True)
        async def parked(n: int) -> None:
            await (never.areceive(n) if n % 2 else current_job().asleep(86400))

        app.enqueue_many(map(parked.prepare, range(count)))
        (worker := app.worker()).run(until_idle=True)
        if worker.counts["parked"] != count:
            raise Failed(f"of {count} jobs, these were parked: {worker.counts}")


def replay(trial):
    """Time a second run of one function, from its claim until it has passed all of its steps."""
    steps, runs = trial.scaled(trial.system.jobs), []
    with closing(Skiplock(trial.database.url)) as app:

        @app.task
        async def step(n: int) -> int:
            return n

        @app.middleware
        async def timed():
            began = time.monotonic()
            try:
                yield
            finally:
                runs.append(time.monotonic() - began)

        @app.task(durable=True)
        async def function() -> int:
            total = sum([await step.astep(n) for n in range(steps)])
            if not runs:
                raise Snooze(0)
            return total

        handle = function.enqueue()
        app.worker().run(until_idle=True)
        if handle.result(0) != sum(range(steps)) or len(runs) != 2:
            raise Failed(f"the function ran {len(runs)} times, and gave {handle.result(0)}")
    return {"replay_us": 1e6 * runs[1] / steps, "first_run_us": 1e6 * runs[0] / steps}
