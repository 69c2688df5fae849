"""How fast jobs are stored, with no worker running."""


def enqueue(trial, seconds=1, **manner):
    producer = trial.install()
    # To open connections, prepare statements and let Node compile.
    warm_up = producer.ask("enqueue", seconds=seconds * trial.scale / 3, **manner)
    timed = producer.ask("enqueue", seconds=seconds * trial.scale, **manner)
    trial.expect_unfinished(warm_up["jobs"] + timed["jobs"])
    return {"rate": timed["jobs"] / timed["seconds"]}


def crowd(trial, processes, size=64, seconds=2):
    trial.install()
    timed = trial.spawn().ask(
        "crowd", seconds=seconds * trial.scale, size=size, processes=processes
    )
    trial.expect_unfinished(size + timed["jobs"])  # Each member warms up with one job.
    return {"rate": timed["jobs"] / timed["seconds"]}
