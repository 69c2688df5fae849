"""`Filter`: middleware that cancels unwanted jobs before their handler runs."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from skiplock.model import validation
from skiplock.model.job import Job
from skiplock.outcome import Cancel
from skiplock.worker import current_jobs


class Filter:
    """Middleware that cancels unwanted jobs before they reach their handler.

    Args:
        wanted: A plain or async function of a job. It returns True to run the job, or False to
            cancel it. Any other value fails the attempt.

    Raises:
        InvalidOption: `wanted` is not callable.
    """

    def __init__(self, wanted: Callable[[Job[Any]], bool | Awaitable[bool]]) -> None:
        if not callable(wanted):
            raise validation.refuse("Filter", "given a function of a job", wanted)
        self._wanted = wanted

    def __call__(self) -> Coroutine[Any, Any, None] | None:
        jobs = current_jobs()
        for index, job in enumerate(jobs):
            if inspect.isawaitable(answer := self._wanted(job)):
                return self._await_rest(jobs[index:], answer)
            _cancel_unless(job, answer)
        return None

    async def _await_rest(self, jobs: list[Job[Any]], first: Awaitable[bool]) -> None:
        _cancel_unless(jobs[0], await first)
        for job in jobs[1:]:
            answer = self._wanted(job)
            _cancel_unless(job, await answer if inspect.isawaitable(answer) else answer)


def _cancel_unless(job: Job[Any], answer: object) -> None:
    # A forgotten `return` must not cancel every job.
    if not validation.flag("What a Filter's function returns", answer):
        job.fail(Cancel())
