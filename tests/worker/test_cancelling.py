"""Raising an exception in a handler's thread."""

import subprocess
import sys
import threading
import time
from asyncio import CancelledError
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from skiplock.worker.execution import cancelling
from skiplock.worker.execution.lifecycle import Lifecycle
from tests.support.waiting import until

PROFILED = """
import asyncio, contextlib, cProfile
from skiplock.worker.execution import cancelling
from skiplock.worker.execution.lifecycle import Lifecycle

execution = Lifecycle(interruption="lease")
with contextlib.suppress(asyncio.CancelledError):
    cancelling.call(execution, cancelling.cancel, execution)
cProfile.Profile().runcall(lambda: None)
"""


def test_the_exception_never_comes_after_the_call_has_returned():
    current, done, endings = [Lifecycle()], threading.Event(), Counter()

    def keep_cancelling():
        while not done.is_set():
            cancelling.cancel(current[0])

    canceller, interval = threading.Thread(target=keep_cancelling), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    canceller.start()
    try:
        while min(endings["returned"], endings["cancelled"]) < 50:
            execution = current[0] = Lifecycle(interruption="lease")
            try:
                cancelling.call(execution, lambda: [each for each in range(20) if each])
            except CancelledError:
                endings["cancelled"] += 1
                assert execution.cut_short
            else:
                endings["returned"] += 1
    finally:
        done.set()
        canceller.join()
        sys.setswitchinterval(interval)


def test_a_profiler_still_works_afterwards():
    subprocess.run([sys.executable, "-c", PROFILED], timeout=30, check=True)


def test_the_exception_does_not_come_as_a_condition_is_acquired():
    condition, execution, endings = threading.Condition(), Lifecycle(interruption="lease"), []

    def handler():
        with condition:
            pass
        while True:
            pass

    def work():
        with suppress(CancelledError):
            cancelling.call(execution, handler)
        endings.append(condition._is_owned())

    thread = threading.Thread(target=work, daemon=True)
    with condition:
        thread.start()
        until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "__enter__")
        until(lambda: execution in cancelling._threads)
        cancelling.cancel(execution)
    until(lambda: cancelling.cancel(execution) or endings)
    assert endings == [False]


@pytest.mark.parametrize("how", ["join", "executor"])
def test_a_handler_that_waits_for_threads_of_its_own_is_cancelled(how):
    def handler():
        while True:
            if how == "join":
                (step := threading.Thread(target=time.sleep, args=[0.002])).start()
                step.join()
            else:
                with ThreadPoolExecutor() as executor:
                    executor.submit(time.sleep, 0.002).result()

    def work(execution):
        with suppress(CancelledError):
            cancelling.call(execution, handler)

    for _ in range(50):
        execution = Lifecycle(interruption="lease")
        (thread := threading.Thread(target=work, args=[execution], daemon=True)).start()
        give_up = time.monotonic() + 10
        while thread.is_alive():
            assert time.monotonic() < give_up
            cancelling.cancel(execution)
            time.sleep(0)
