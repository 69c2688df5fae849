"""How fast workers finish jobs that are already waiting."""

import time

from benchmarks.environments import Failed
from benchmarks.trial import wait_for


def drain(trial, workers=1, cap=10):
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs)
    trial.database.settle()
    return time_drain(trial, trial.start_workers(workers), jobs, cap=cap)


def time_drain(trial, workers, jobs, *, cap=10, backlog=0, watch=None, unfinished=None):
    """Time from the first handler call until the database shows `jobs` finished.

    After `cap` seconds, or with a `backlog` behind the jobs, it counts what has finished by then.
    """

    def ask(field):
        return [worker.ask("report")[field] for worker in workers]

    def first_call():
        return min(filter(None, ask("first_call")), default=None)

    began = wait_for(first_call, 30, lambda: workers[0].failure("no handler was called"))
    # Until the handlers are done only the workers are asked, which costs the database nothing.
    while (handled := sum(ask("handled"))) < jobs and (spent := time.monotonic() - began) < cap:
        if watch:
            watch(handled)
        left = spent * (jobs - handled) / max(1, handled)
        time.sleep(min(0.1, max(0.002, left / 3)))
    while True:
        # A count shows the database as it was at the start, so its own time is left out.
        seconds = time.monotonic() - began
        finished = jobs + backlog - (unfinished or trial.unfinished)()
        if finished >= jobs or backlog or seconds >= cap:
            break
        time.sleep(0.005)

    handled = sum(ask("handled"))
    if not finished or handled > jobs + backlog or handled < finished - trial.system.unconfirmed:
        raise Failed(f"of {jobs} jobs {finished} finished, with {handled} handler calls")
    return {"rate": finished / seconds, "jobs": finished}
