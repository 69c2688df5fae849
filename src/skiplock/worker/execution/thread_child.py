"""A thread in place of a child process, for tests, whose app a child could not import."""

import asyncio
import contextvars
import threading
from concurrent.futures import Future, wait
from time import monotonic

from skiplock.model.coroutines import finish_now
from skiplock.worker.execution import cancelling
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.invoke import Invoker

# Seconds for a cancelled thread to unwind. One that is in a blocking call is then left behind.
UNWIND_TIMEOUT = 0.5


def call(execution: Execution, invoker: Invoker) -> object:
    """Return the handler's result. An interruption ends the call, as killing a child would."""
    ended: Future[object] = Future()
    run = asyncio.run if execution.definition.is_async else finish_now

    def work() -> None:
        try:
            ended.set_result(cancelling.call(execution, run, invoker.call(execution)))
        except BaseException as error:
            ended.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[work], name="skiplock job", daemon=True).start()
    while not wait([ended], 0.02).done:
        if execution.notice_interruption():
            give_up = monotonic() + UNWIND_TIMEOUT
            while not ended.done() and monotonic() < give_up:
                cancelling.cancel(execution)
                wait([ended], 0.005)
            return None
    return ended.result()
