"""The time from an enqueue call in one process to the start of the handler in another."""

import random
import time

from benchmarks.trial import wait_for


def pickup(trial, rate=10, seconds=5):
    producer = trial.install(stamped=True)
    [worker] = trial.start_workers(stamped=True)

    def send(jobs, gap):
        latencies = []

        def all_handled():
            latencies.extend(worker.ask("report")["latencies"])
            return len(latencies) == jobs

        producer.ask("pace", times=jobs, gap=gap)
        wait_for(all_handled, 10, lambda: worker.failure("jobs were not picked up once each"))
        return percentiles(latencies)

    send(50, gap=0.002)  # To warm up both sides.
    time.sleep(0.5)
    return send(max(5, trial.scaled(rate * seconds)), gap=1 / rate)


def result_lateness(trial, jobs=12, callers=4):
    """From the end of a handler of about 2 s until `result()` returns, in another process."""
    caller = trial.install()
    trial.start_workers()
    durations = [random.uniform(1.7, 2.3) for _ in range(max(callers, trial.scaled(jobs)))]
    return percentiles(caller.ask("await_results", durations=durations, callers=callers))


def steady(trial, duration, rate, producers=2, workers=2, batch=50):
    """Producers at a fixed rate, workers and the pruner, together. Reports ten intervals."""
    trial.install()
    working = trial.start_workers(workers, stamped=True)
    sending = [trial.spawn() for _ in range(producers)]
    gap = batch * producers / rate
    times = max(1, round(duration / gap))
    for producer in sending:
        producer.ask("report")  # It has done its imports.
    for producer in sending:
        producer.send("pace", times=times, gap=gap, batch=batch)

    database, timeline, everything = trial.database, [], []
    began = last = time.monotonic()
    for step in range(1, 11):
        latencies = []
        # Collected often, because encoding a long list would hold up the worker.
        while (now := time.monotonic()) < began + duration * step / 10:
            time.sleep(min(0.25, duration / 100))
            for worker in working:
                latencies += worker.ask("report")["latencies"]
        timeline.append(
            {
                "second": now - began,
                "rate": len(latencies) / (now - last),
                **percentiles(latencies),
                "waiting": trial.unfinished(),
                "live_mb": database.value("SELECT pg_total_relation_size('skiplock.job')") / 1e6,
                "history_mb": database.value("SELECT pg_total_relation_size('skiplock.history')")
                / 1e6,
            }
        )
        everything += latencies
        last = now

    def all_handled():
        handled = sum(worker.ask("report")["handled"] for worker in working)
        return handled == producers * times * batch and not trial.unfinished()

    for producer in sending:
        producer.receive()
    wait_for(all_handled, 60, lambda: working[0].failure("jobs were not run once each"))
    return {
        "rate": len(everything) / (last - began),
        **percentiles(everything),
        "timeline": timeline,
    }


def percentiles(latencies):
    ordered = sorted(latencies) or [float("nan")]
    return {f"p{n}": ordered[len(ordered) * n // 100] * 1000 for n in (50, 99)}
