"""What the parts of one running worker have in common."""

import threading
from queue import SimpleQueue
from typing import Literal, NamedTuple

from skiplock.client.client import Client
from skiplock.client.notifications import Notification
from skiplock.db.database import Database
from skiplock.model.job import WorkerContext
from skiplock.tasks.registry import Registry
from skiplock.worker.claiming.in_flight import InFlight
from skiplock.worker.settings import Settings


class Shared(NamedTuple):
    id: int
    worker: WorkerContext
    client: Client
    registry: Registry
    settings: Settings
    # For all but heartbeats, listening and counting the queues.
    database: Database
    in_flight: InFlight
    # How other threads wake the claimer: with a notification, with the time at which a job will
    # be due, with "limiter" to say that a limiter may have a free slot, or with None to say that
    # the worker may have room again.
    wakeups: SimpleQueue[Notification | float | Literal["limiter"] | None]
    # Held while step events are applied, so that the idle check does not skip a workflow that this
    # worker's maintenance has locked.
    workflow_lock: threading.Lock
