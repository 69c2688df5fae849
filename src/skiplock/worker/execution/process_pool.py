"""Running a handler in a child process, which can be killed where a thread cannot."""

import logging
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing import Pipe
from time import monotonic
from typing import Any

from skiplock.errors import UsageError
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.records import UPDATE, DurableRecord
from skiplock.outcome import ProcessDied
from skiplock.store.source import STORE
from skiplock.tasks.definition import Definition
from skiplock.tasks.registry import Registry
from skiplock.tasks.router import Router
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.lifecycle import Interruption
from skiplock.worker.reporting.record_buffer import ordering
from skiplock.worker.threads import thread_for

IDLE_TIMEOUT = 60
# Seconds for which a child's event loop is blocked while it waits for a write.
FLUSH_WAIT = 0.003
# Seconds that an interrupted handler has for its `finally` blocks, before its child is killed.
UNWIND_TIMEOUT = 1
# The child is killed at least this many seconds before other workers may rescue its job.
LEASE_MARGIN = 0.25


class Child:
    def __init__(self, modules: list[str], attribute: str, worker: str) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            # A fresh interpreter: a fork would copy locks that this process's threads hold. In a
            # session of its own, so that Ctrl-C misses it and a kill takes its children too.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pipe.send((modules, attribute, worker, logging.getLogger().level))
        self.idle_since = 0.0

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def interrupt(self, why: Interruption) -> None:
        """On its standard input, since the child reads `pipe` only for replies."""
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), why.encode())

    def kill(self) -> int:
        # Its number is not given out again while any process of its group lives.
        if sys.platform != "win32":  # No child is started there.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with self.process, self.pipe:  # Closes both pipes.
            return self.process.wait()


_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.child import main; main()"


class ProcessPool:
    """Each slot that needs a child borrows one. Children are kept for a while between jobs."""

    def __init__(self, registry: Registry, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping = is_stopping
        self._modules, self._attribute = _locate(registry)
        self._lock = threading.Lock()
        self._idle: list[Child] = []

    def check(self, definition: Definition) -> None:
        if sys.platform == "win32":
            raise UsageError(
                f"{definition.title}: executor='process' is not available on Windows. Remove it, "
                f"or leave the queue {definition.queue!r} to a worker on another system."
            )

    def call(self, execution: Execution) -> None:
        """Pass on the child's outcomes. The child of an interrupted execution is killed."""
        self.check(execution.definition)
        execution.prepare(monotonic())
        child = self._take(execution.worker.name)
        finished = False
        try:
            finished = self._exchange(child, execution)
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(1)
            raise ProcessDied(_describe(child.kill())) from None
        finally:
            if finished:
                child.idle_since = monotonic()
                with self._lock:
                    self._idle.append(child)
            else:
                child.kill()

    def _exchange(self, child: Child, execution: Execution) -> bool:
        claim, records = execution.claim, list(execution.records)
        place = claim.queue.home, claim.queue.source is not STORE
        child.pipe.send((*place, records, execution.policy, claim.claimed_at))
        flushes: dict[int, Future[bool]] = {}
        kill_at = 0.0
        while True:
            # The child's messages come first: it may have finished in time.
            while child.pipe.poll(0 if execution.interruption and not kill_at else 0.02):
                match child.pipe.recv():
                    case ("ready",):
                        finish_now(execution.wait_while_in_doubt(is_async=False))
                        if not execution.proceed(monotonic()):
                            return False
                        child.pipe.send(execution.lease)
                    case ("staged", endings):
                        execution.note_staged(endings)
                    case ("stop" | "pause" | "resume" as action,):
                        getattr(execution.worker, action)()
                    case ("notes", notes, new_records):
                        _pass_on(execution, notes, new_records)
                    case ("flush", ticket):
                        child.pipe.send(_flush(execution, flushes, ticket))
                    case ("stopping",):
                        child.pipe.send(self._is_stopping())
                    case ("buffered",):
                        child.pipe.send(claim.writer.buffered(execution))
                    case ("overdue_at", at):
                        execution.set_overdue_at(at)
                    case ("sentry", reported) if execution.sentry:
                        execution.sentry.child_reports, execution.sentry.reported = True, reported
                    case ("ask", attribute):
                        child.pipe.send(getattr(execution.worker, attribute))
                    case ("outcomes", outcomes, staged, committed):
                        execution.relay_from_child(outcomes, staged, committed)
                        execution.set_overdue_at(math.inf)  # The handler's time is over.
                    case ("ended",):
                        return not kill_at
                    case ("log", fields):
                        with suppress(Exception):  # A filter that raises must not kill the job.
                            logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))
                        if execution.interruption:
                            break  # Or a child that logs without pause would never be killed.
                if kill_at:
                    break
            if execution.notice_interruption():
                kill_at = kill_at or _start_unwinding(child, execution)
                if monotonic() >= kill_at:
                    return False
            # A process that it forked may hold the pipe open.
            if child.has_exited() and not child.pipe.poll():
                raise EOFError

    def _take(self, worker: str) -> Child:
        with self._lock:
            while self._idle and self._idle[-1].has_exited():
                self._idle.pop().kill()
            if self._idle:
                return self._idle.pop()
        return Child(self._modules, self._attribute, worker)

    def end_idle(self, longer_than: float = IDLE_TIMEOUT) -> None:
        with self._lock:
            while self._idle and monotonic() - self._idle[0].idle_since >= longer_than:
                self._idle.pop(0).kill()

    def close(self) -> None:
        self.end_idle(0)


def _start_unwinding(child: Child, execution: Execution) -> float:
    """Tell the handler to stop, and return when to kill its child."""
    why, now = execution.interruption, monotonic()
    # After the other interruptions, another worker may soon run the job.
    if execution.phase != "running" or why not in ("timeout", "cancel", "stop"):
        return now
    child.interrupt(why)
    return min(now + UNWIND_TIMEOUT, execution.lease.until - LEASE_MARGIN)


def _flush(
    execution: Execution, flushes: dict[int, Future[bool]], ticket: int
) -> tuple[bool, Exception | None] | None:
    """Start a write, or look at it again. Return None while it is under way."""

    def write(done: Future[bool]) -> None:
        try:
            done.set_result(finish_now(execution.claim.writer.flush(execution, is_async=False)))
        except Exception as error:
            done.set_exception(error)

    if ticket not in flushes:
        flushes[ticket] = Future()
        thread_for("skiplock child's records", write, flushes[ticket]).start()
    if not wait([flushes[ticket]], FLUSH_WAIT).done:
        return None
    return flushes.pop(ticket).result(), execution.buffer.refusal if execution.buffer else None


def _pass_on(
    execution: Execution, notes: list[Any], records: list[tuple[int, DurableRecord]]
) -> None:
    """Take over what a child has reported. The writer must see its updates all at once."""
    by_id = {record.id: record for record in execution.records}
    with ordering:
        for job, record in records:
            execution.record_buffer().add(by_id[job], record)
            execution.updates += record.kind == UPDATE
        for job, report, _ in notes:
            by_id[job].report = report or by_id[job].report
    for job, *latest in notes:
        for note in filter(None, latest):
            execution.note(by_id[job], note)
    if records:
        execution.claim.writer.write_soon(execution)


def _describe(status: int) -> str:
    if status >= 0:
        return f"Its process exited with status {status}."
    return f"Its process was ended by signal {-status} ({signal.strsignal(-status)})."


def _locate(registry: Registry) -> tuple[list[str], str]:
    """The modules that a child imports, and the app's name in the first."""
    wanted = [each for each in registry.definitions if each.in_process]
    holders = [
        (name, attribute)
        for name, module in list(sys.modules.items())
        if name != "__main__"
        for attribute, value in list(getattr(module, "__dict__", {}).items())
        if issubclass(type(value), Router) and value._registry is registry
    ]
    for definition in wanted:
        # Importing a script would run it again, and whatever it enqueues.
        if not holders or definition.function.__module__ == "__main__":
            raise UsageError(
                f"{definition.title}: a child process must be able to import it. Declare it and "
                "the app at the top level of a module other than the main script."
            )
    modules = [name for name, _ in holders] + [each.function.__module__ for each in wanted]
    return list(dict.fromkeys(modules)), holders[0][1]
