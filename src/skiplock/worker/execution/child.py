"""The program of a child process. It runs one job at a time, and leaves settling to its worker."""

import asyncio
import contextvars
import logging
import os
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import count
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from time import monotonic, sleep
from types import FrameType
from typing import Any

from skiplock.client.connector import DEADLINE
from skiplock.db.adapters.adapter import Adapter
from skiplock.model.coroutines import finish_now, pause
from skiplock.model.options import Pgmq
from skiplock.model.outcome import Success
from skiplock.store.durable.updates import Buffered
from skiplock.store.source import STORE
from skiplock.tasks.definition import Binding
from skiplock.tasks.router import Router
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.context import current_execution
from skiplock.worker.durable.services import DurableServices
from skiplock.worker.execution import cancelling
from skiplock.worker.execution.dependencies import Dependencies
from skiplock.worker.execution.execution import ClaimBatch, Execution, Lease
from skiplock.worker.execution.interrupting import interrupt
from skiplock.worker.execution.invoke import Invoker, refuse_in_child
from skiplock.worker.execution.lifecycle import Interruption
from skiplock.worker.execution.subtasks import containing_exits
from skiplock.worker.execution.transactions import Transactions
from skiplock.worker.reporting.notes import mark_written, unwritten
from skiplock.worker.reporting.progress import EVERY
from skiplock.worker.reporting.record_buffer import ordering
from skiplock.worker.reporting.sentry_scope import enter_scope


class ParentWorker:
    """The worker, as a handler in the child sees it."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.pipe = Connection(descriptor)
        self.name = ""
        self._lock = threading.RLock()
        self._tickets = count()
        self.execution: Execution | None = None
        # Whether `CancelledError` has been raised in a plain `def`.
        self.is_unwinding = False

    def relay_notes(self, *, last: bool = False) -> None:
        with self._lock:
            execution = self.execution
            if execution and execution.noted:
                with ordering:
                    notes, records = unwritten(execution), []
                    if buffer := execution.buffer:
                        records, buffer.unwritten = buffer.unwritten, []
                if notes or records:
                    self.pipe.send(("notes", [(job.id, *rest) for job, *rest in notes], records))
                    mark_written(notes)
            self.execution = None if last else execution

    def keep_relaying(self) -> None:
        while True:
            sleep(EVERY / 2)
            with self._lock:
                self.relay_notes()
                if (execution := self.execution) and (function := execution.function):
                    execution.set_overdue_at(function.check_timeouts(monotonic()))

    def write_soon(self, execution: Execution) -> None:
        self.relay_notes()

    async def flush(self, execution: Execution, *, is_async: bool) -> bool:
        """The write may need a lock that another branch holds, so this must not block the loop."""
        self.relay_notes()
        ticket = next(self._tickets)
        while not (answer := self._ask("flush", ticket)):
            await pause(0.002, is_async=is_async)
        is_stored, refusal = answer
        if execution.buffer:
            execution.buffer.refusal = refusal
        return bool(is_stored)

    def buffered(self, execution: Execution) -> list[Buffered]:
        with self._lock:
            self.relay_notes()
            return self._ask("buffered")  # type: ignore[no-any-return]

    def tell(self, *message: object) -> None:
        with self._lock:
            self.pipe.send(message)

    def is_stopping(self) -> bool:
        return bool(self._ask("stopping"))

    def ask_to_start(self) -> Lease:
        """The worker decides, so that it knows for certain whether the job started."""
        return self._ask("ready")  # type: ignore[no-any-return]

    @property
    def counts(self) -> Counter[str]:
        return self._ask("ask", "counts")  # type: ignore[no-any-return]

    @property
    def paused(self) -> bool:
        return bool(self._ask("ask", "paused"))

    def _ask(self, *message: object) -> Any:
        with self._lock:
            self.pipe.send(message)
            return self.pipe.recv()

    def pause(self) -> None:
        self.tell("pause")

    def resume(self) -> None:
        self.tell("resume")

    def stop(self) -> None:
        self.tell("stop")


class LogForwarder(QueueHandler):
    def __init__(self, parent: ParentWorker) -> None:
        logging.Handler.__init__(self)
        self._parent = parent

    def enqueue(self, record: logging.LogRecord) -> None:
        # Whatever came in `extra` may not survive pickling.
        plain = str, int, float, bool, type(None)
        fields = {k: v if type(v) in plain else repr(v) for k, v in vars(record).items()}
        self._parent.tell("log", fields)
        # A handler that logs without pause is at a safe place too seldom for the signal.
        execution = self._parent.execution
        if (
            execution
            and execution.interruption
            and threading.current_thread() is threading.main_thread()
        ):
            _cancel_if_interrupted(self._parent, sys._getframe())


class ChildExecution(Execution, eq=False, gc=False):
    async def wait_while_in_doubt(self, *, is_async: bool) -> None:
        assert isinstance(self.worker, ParentWorker)
        if self.in_doubt():  # Its lease is a copy, which no heartbeat extends.
            self.confirmed_lease = self.worker.ask_to_start()

    def call_handler(self, binding: Binding) -> Any:
        if self.definition.is_async:
            return super().call_handler(binding)
        self.is_outside_handler = False
        return cancelling.call(self, self.definition.function, *binding[0], **binding[1])

    def set_overdue_at(self, at: float) -> None:
        assert isinstance(self.worker, ParentWorker)
        self.worker.tell("overdue_at", at)

    async def _stage(self, db: Adapter, endings: Sequence[Success]) -> None:
        assert isinstance(self.worker, ParentWorker)
        self.worker.tell("staged", endings)
        await super()._stage(db, endings)


def main() -> None:
    parent = ParentWorker(int(sys.argv[1]))
    threading.Thread(target=_obey_parent, args=[os.dup(0), parent], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A service manager signals every process, but it is for the worker to end this one.
    signal.signal(signal.SIGTERM, lambda _, frame: _cancel_if_interrupted(parent, frame))
    try:
        modules, attribute, parent.name, level = parent.pipe.recv()
    except EOFError:  # The worker has died already.
        return
    # The app comes first, since reading it may set up a framework that the other modules need.
    app: Router = getattr(import_module(modules[0]), attribute)
    for name in modules[1:]:
        import_module(name)
    logging.basicConfig(level=level, format="%(message)s", handlers=[LogForwarder(parent)])
    client = app._client()
    threading.Thread(target=parent.keep_relaying, daemon=True).start()
    # One loop for all jobs, since the application's pools belong to the loop that first used them.
    with asyncio.Runner() as runner, suppress(EOFError, ConnectionError):
        loop = runner.get_loop()
        services = Dependencies(
            app._registry, loop, lambda made: loop.run_until_complete(asyncio.wrap_future(made))
        )
        durable = DurableServices(client, app._registry, DEADLINE, services.on_loop)
        durable.is_stopping = parent.is_stopping
        invoker = Invoker(services, Transactions(client, DEADLINE), durable)
        while True:
            queue, is_external, records, policy, claimed_at = parent.pipe.recv()
            definition = app._registry.find(queue, records[0].task)
            if definition is None:
                missing = records[0].task or f"a handler of {queue}"
                sys.exit(f"Importing {', '.join(modules)} did not declare {missing}.")
            if is_external and queue not in client.sources.external:
                client.sources.declare(queue, Pgmq())  # The worker's modules need not all be here.
            state = QueueState(queue, client.sources.of(queue) if is_external else STORE)
            claim = ClaimBatch(parent, client, state, claimed_at, 0, parent.ask_to_start(), parent)
            chain = app._registry.middleware_for(state.home, definition)
            execution = parent.execution = ChildExecution(claim, records, definition, policy, chain)
            if definition.is_async:
                with containing_exits(loop):
                    runner.run(_call(execution, invoker), context=contextvars.copy_context())
            else:
                contextvars.copy_context().run(finish_now, _call(execution, invoker))
            parent.relay_notes(last=True)
            sys.stdout.flush()  # This process ends by being killed.
            # First, so that a kill during the flush cannot make the job run again.
            parent.tell("outcomes", execution.outcomes, execution.staged, execution.committed)
            if sentry := execution.sentry:
                execution.sentry = None
                parent.tell("sentry", sentry.reported)
                if sentry.needs_flush():
                    sentry.flush()
            parent.tell("ended")


async def _call(execution: Execution, invoker: Invoker) -> None:
    execution.runner = asyncio.current_task() if execution.definition.is_async else None
    execution.begin(monotonic())
    current_execution.set(execution)
    enter_scope(execution, in_child=True)
    if execution.sentry:
        assert isinstance(execution.worker, ParentWorker)
        execution.worker.tell("sentry", set())
    try:
        refuse_in_child(execution.definition, execution.middleware)
        result = await invoker.call(execution)
    except BaseException as error:
        execution.conclude(None, error)
    else:
        execution.conclude(result, None)


def _obey_parent(pipe: int, parent: ParentWorker) -> None:
    while why := os.read(pipe, 64):
        threading.Thread(target=_unwind, args=[parent, why.decode()], daemon=True).start()
    # Once the worker is gone the job will be rescued, and must not also go on here.
    if sys.platform != "win32":  # No child is started there.
        os.killpg(0, signal.SIGKILL)


def _unwind(parent: ParentWorker, why: Interruption) -> None:
    """Raise `CancelledError` in the handler. The worker kills this process soon in any case."""
    while not ((execution := parent.execution) and execution.began):
        sleep(0.005)
    interrupt(execution, why)
    # Repeated until the handler's thread is at a place where the exception is safe.
    while not (execution.definition.is_async or parent.is_unwinding):
        if sys.platform != "win32":
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        sleep(0.005)


def _cancel_if_interrupted(parent: ParentWorker, frame: FrameType | None) -> None:
    # The worker would wait for ever for the rest of a message that was cut short.
    callers = (each.f_code.co_qualname for each, _ in traceback.walk_stack(frame))
    is_in_message = any(name.startswith("ParentWorker.") for name in callers)
    execution = parent.execution
    if execution and not is_in_message and cancelling.should_raise(execution, frame):
        parent.is_unwinding = True
        raise asyncio.CancelledError
