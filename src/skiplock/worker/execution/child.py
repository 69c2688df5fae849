"""The program of a child process. It runs one job at a time, and leaves settling to its worker."""

import asyncio
import contextvars
import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from time import monotonic, sleep
from typing import Any

from skiplock.client.connector import DEADLINE
from skiplock.db.adapters.adapter import Adapter
from skiplock.db.connection import finish_now
from skiplock.model.options import Pgmq
from skiplock.model.outcome import Success
from skiplock.store.queues import StoredSettings
from skiplock.store.source import STORE
from skiplock.tasks.router import Router
from skiplock.worker.claiming.queue_state import QueueState
from skiplock.worker.context import current_execution
from skiplock.worker.execution.dependencies import Dependencies
from skiplock.worker.execution.execution import ClaimBatch, Execution, Lease
from skiplock.worker.execution.invoke import Invoker, refuse_in_child
from skiplock.worker.execution.transactions import Transactions
from skiplock.worker.reporting.progress import EVERY, mark_written, unwritten


class ParentWorker:
    """The worker, as a handler in the child sees it."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.pipe = Connection(descriptor)
        self.name = ""
        self._lock = threading.RLock()
        self.execution: Execution | None = None

    def relay_notes(self, *, last: bool = False) -> None:
        with self._lock:
            if (
                (execution := self.execution)
                and execution.noted
                and (notes := unwritten(execution))
            ):
                self.pipe.send(("notes", [(record.id, *rest) for record, *rest in notes]))
                mark_written(notes)
            self.execution = None if last else execution

    def keep_relaying(self) -> None:
        while True:
            sleep(EVERY / 2)
            self.relay_notes()

    def tell(self, *message: object) -> None:
        with self._lock:
            self.pipe.send(message)

    def leave_to_start(self) -> Lease:
        """The worker has the last word, so that it knows for certain whether the job started."""
        return self._ask("ready")  # type: ignore[no-any-return]

    @property
    def counts(self) -> Counter[str]:
        return self._ask("ask", "counts")  # type: ignore[no-any-return]

    @property
    def paused(self) -> bool:
        return bool(self._ask("ask", "paused"))

    def _ask(self, *message: str) -> Any:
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


class ChildExecution(Execution, eq=False, gc=False):
    async def outwait_doubt(self, *, is_async: bool) -> None:
        assert isinstance(self.worker, ParentWorker)
        if self.in_doubt():  # Its tenure is a copy, which no heartbeat extends.
            self.claim.lease = self.worker.leave_to_start()

    async def _stage(self, db: Adapter, endings: Sequence[Success]) -> None:
        assert isinstance(self.worker, ParentWorker)
        self.worker.tell("staged", endings)
        await super()._stage(db, endings)


def main() -> None:
    threading.Thread(target=_die_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A service manager signals every process, but it is for the worker to end this one.
    signal.signal(signal.SIGTERM, lambda *_: None)
    parent = ParentWorker(int(sys.argv[1]))
    try:
        modules, attribute, parent.name, level = parent.pipe.recv()
    except EOFError:  # The worker has died already.
        return
    for name in modules:
        import_module(name)
    app: Router = getattr(sys.modules[modules[0]], attribute)
    logging.basicConfig(level=level, format="%(message)s", handlers=[LogForwarder(parent)])
    client = app._client()
    threading.Thread(target=parent.keep_relaying, daemon=True).start()
    # One loop for all jobs, since the application's pools belong to the loop that first used them.
    with asyncio.Runner() as runner, suppress(EOFError, ConnectionError):
        loop = runner.get_loop()
        services = Dependencies(
            app._registry, loop, lambda made: loop.run_until_complete(asyncio.wrap_future(made))
        )
        caller = Invoker(app._registry, services, Transactions(client, DEADLINE))
        while True:
            queue, on_pgmq, records, policy, claimed_at = parent.pipe.recv()
            definition = app._registry.find(queue, records[0].task)
            if definition is None:
                missing = records[0].task or f"a handler of {queue}"
                sys.exit(f"Importing {', '.join(modules)} did not declare {missing}.")
            if on_pgmq and queue not in client.sources.pgmq:
                client.sources.declare(queue, Pgmq())  # The worker's modules need not all be here.
            state = QueueState(
                queue, 1, StoredSettings(), client.sources.of(queue) if on_pgmq else STORE
            )
            claim = ClaimBatch(
                parent, client.caller_connections, client.pipeline, state, claimed_at, 0, Lease(0)
            )
            execution = parent.execution = ChildExecution(claim, records, definition, policy)
            claim.lease = parent.leave_to_start()
            if definition.is_async:
                runner.run(_call(execution, caller), context=contextvars.copy_context())
            else:
                contextvars.copy_context().run(finish_now, _call(execution, caller))
            parent.relay_notes(last=True)
            sys.stdout.flush()  # This process ends by being killed.
            parent.tell("ended", execution.outcomes, execution.staged, execution.committed)


async def _call(execution: Execution, caller: Invoker) -> None:
    execution.began = monotonic()
    current_execution.set(execution)
    try:
        refuse_in_child(execution.definition, caller.chain(execution))
        result = await caller.call(execution)
    except BaseException as error:
        execution.conclude(None, error)
    else:
        execution.conclude(result, None)


def _die_with_parent(lifeline: int) -> None:
    # Once the worker is gone the job will be rescued, and must not also go on here.
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
