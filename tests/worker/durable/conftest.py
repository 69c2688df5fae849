import inspect

import pytest

from skiplock import current_job
from skiplock.model.coroutines import finish_now


class Style:
    """Lets a test write a durable function once, as an async def, and run it in either form."""

    def __init__(self, jobs, is_async):
        self._jobs, self.is_async = jobs, is_async

    def durable(self, function=None, **options):
        if function is None:
            return lambda function: self.durable(function, **options)
        if self.is_async:
            return self._jobs.task(function, durable=True, **options)

        def plain(*args, **kwargs):
            return finish_now(function(*args, **kwargs))

        plain.__signature__ = inspect.signature(function)
        return self._jobs.task(plain, name=function.__name__, durable=True, **options)

    async def _call(self, owner, method, *args, **kwargs):
        if self.is_async:
            return await getattr(owner, f"a{method}")(*args, **kwargs)
        return getattr(owner, method)(*args, **kwargs)

    def step(self, task, *args, **kwargs):
        return self._call(task, "step", *args, **kwargs)

    def receive(self, signal, *args, **kwargs):
        return self._call(signal, "receive", *args, **kwargs)

    def sleep(self, *args, **kwargs):
        return self._call(current_job(), "sleep", *args, **kwargs)

    def join(self, *args, **kwargs):
        return self._call(current_job(), "join", *args, **kwargs)


@pytest.fixture(params=["def", "async def"])
def style(request, jobs):
    return Style(jobs, request.param == "async def")


@pytest.fixture
def drain(jobs):
    """Runs a worker until it is idle. With one slot, a waiting function is parked at once."""

    def run(**options):
        worker = jobs.worker(**{"concurrency": 1} | options)
        worker.run(until_idle=True)
        return worker.counts

    return run
