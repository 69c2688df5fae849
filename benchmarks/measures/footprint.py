"""What a worker costs in memory and in idle CPU."""

import time

from benchmarks.measures.drain import time_drain


def memory(trial, payload=100):
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs, payload)
    trial.database.settle()
    [worker] = trial.start_workers()
    resident = []

    def watch(handled):
        if handled >= jobs / 5:  # Until then it is still finding its pace.
            resident.append(worker.megabytes("VmRSS"))

    figures = time_drain(trial, [worker], jobs, cap=60, watch=watch)
    watch(jobs)
    return {
        "peak_mb": worker.megabytes("VmHWM"),
        "growth_mb": resident[-1] - resident[0],
        **figures,
    }


def idle(trial):
    trial.install()
    [worker] = trial.start_workers()
    time.sleep(1.5)
    began, before = time.monotonic(), worker.ask("report")["cpu"]
    time.sleep(max(1, 5 * trial.scale))
    used = worker.ask("report")["cpu"] - before
    return {"cpu": 100 * used / (time.monotonic() - began)}
