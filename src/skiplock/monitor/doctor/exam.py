"""The input of a check (`Exam`) and its output (`Verdict`)."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from skiplock.client.client import Client
from skiplock.db.connection import Operation, Rows
from skiplock.db.drivers import driver_for
from skiplock.db.drivers.driver import Driver, Target
from skiplock.model.coroutines import finish_now
from skiplock.monitor.diagnosis import Concern, deployment, diagnose
from skiplock.monitor.shown import Censor
from skiplock.store import workers
from skiplock.store.metrics import queue_counts

T = TypeVar("T")
# From best to worst.
Status = Literal["ok", "unchecked", "warning", "problem"]

# Seconds after which a transaction counts as left open.
LONG_TRANSACTION = 300
# The fraction of a connection limit above which the check warns.
CROWDED = 0.8


class Verdict(NamedTuple):
    status: Status
    found: str
    remedy: str = ""


Verdicts = Iterator[Verdict]
# A check is named after its function, and is reported as "ok" only if it yields nothing worse.
Check = Callable[["Exam"], Verdicts]
Connect = Callable[[Target, float], Driver]


class Exam:
    """Has its own connection, because a monitor's would refuse tables of another version."""

    def __init__(self, client: Client, deadline: float, connect: Connect | None) -> None:
        # Django resolves its address only when it is asked for connections.
        target = client.connector.database(size=1, deadline=deadline).target
        self.target = replace(target, impatient=True, lock_wait=deadline / 2)
        self.dialect = target.dialect
        self.deadline = deadline
        self.sources, self._task_policies = client.sources, client.task_policies
        self._connect = connect or driver_for(self.dialect.kind)
        self._diagnosis: Future[list[Concern]] = Future()
        self.db = self.connect()

    def connect(self) -> Driver:
        return self._connect(self.target, self.deadline)

    def rows(self, sql: str, **params: object) -> Rows:
        return self.db.run(sql, params)

    def value(self, sql: str, **params: object) -> Any:
        return self.rows(sql, **params)[0][0]

    def run(self, operation: Operation[..., T], *args: object) -> T:
        return finish_now(operation(self.db, *args))

    @cached_property
    def workers(self) -> list[workers.WorkerStatus]:
        return self.run(workers.alive)

    @cached_property
    def counts(self) -> queue_counts.QueueCounts:
        return self.run(queue_counts.take)

    def concerns(self) -> list[Concern]:
        """Several checks share one diagnosis, and also its failure, which may have taken long."""
        if not self._diagnosis.done():
            try:
                deployed = self.run(deployment.read)
                censor = Censor((), deployed.settings, deployed.published, self._task_policies)
                self._diagnosis.set_result(self.run(diagnose, deployed, censor, self.counts))
            except Exception as error:
                self._diagnosis.set_exception(error)
        return self._diagnosis.result()


def headroom(used: int, limit: int, setting: str) -> Verdict:
    found = f"{used:,} in use of the {limit:,} that {setting} allows."
    if used <= limit * CROWDED:
        return Verdict("ok", found)
    return Verdict("warning", found, f"Raise {setting}, or lower pool_size or the worker count.")
