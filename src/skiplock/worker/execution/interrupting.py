"""Telling a running handler, or a running step of a durable function, to stop."""

import asyncio
from contextlib import suppress

from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.lifecycle import Interruption


def interrupt(execution: Execution, why: Interruption, stack: str = "") -> None:
    """Also cancel its task or close its connection, if it has one. Any thread may call this."""
    execution.interrupt(why, stack=stack)
    if sever := execution.sever:
        execution.interrupt(why, force=True)
        sever()
    if function := execution.function:
        for step in list(function.running_steps):
            interrupt(step, why)
    if isinstance(task := execution.runner, asyncio.Task):
        with suppress(RuntimeError):  # The loop has closed.
            task.get_loop().call_soon_threadsafe(_cancel, execution)


def _cancel(execution: Execution) -> None:
    # A task that is cancelled before its first step would never give up its slot.
    if execution.began and isinstance(task := execution.runner, asyncio.Task):
        execution.notice_interruption()
        function = execution.function
        # A step in the function's own task has just cancelled that task.
        if not (function and any(step.runner is task for step in function.running_steps)):
            task.cancel()
