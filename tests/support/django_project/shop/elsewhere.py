"""Nothing that a worker imports at its start imports this."""

from shop.api import task


@task
def hidden():
    return "found"


@task(backend="now")
def immediate():
    return "queued after all"
