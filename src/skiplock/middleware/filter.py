"""Keeping some jobs from their handler."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from skiplock.model import validation
from skiplock.model.job import Job
from skiplock.outcome import Cancel
from skiplock.worker import current_jobs


class Filter:
    """Cancels each job for which `wanted`, a plain or async function, returns False."""

    def __init__(self, wanted: Callable[[Job[Any]], bool | Awaitable[bool]]) -> None:
        if not callable(wanted):
            raise validation.refuse("Filter", "given a function of a job", wanted)
        self._wanted = wanted

    def __call__(self) -> Coroutine[Any, Any, None] | None:
        jobs = current_jobs()
        for place, job in enumerate(jobs):
            if inspect.isawaitable(answer := self._wanted(job)):
                return self._await_rest(jobs[place:], answer)
            _follow(job, answer)
        return None

    async def _await_rest(self, jobs: list[Job[Any]], first: Awaitable[bool]) -> None:
        _follow(jobs[0], await first)
        for job in jobs[1:]:
            answer = self._wanted(job)
            _follow(job, await answer if inspect.isawaitable(answer) else answer)


def _follow(job: Job[Any], answer: object) -> None:
    # A forgotten `return` must not cancel every job.
    if not validation.flag("What a Filter's function returns", answer):
        job.fail(Cancel())
