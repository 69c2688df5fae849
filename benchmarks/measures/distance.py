"""A drain with PostgreSQL a network away, where round trips and commits are what costs."""

import socket
import time
from contextlib import suppress
from queue import SimpleQueue

from benchmarks.measures.drain import time_drain
from tests.support.proxy import Proxy

DELAY = 0.001
# Only a transaction that writes takes an id.
TRANSACTIONS = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"


def distant_drain(trial, cap=10):
    jobs = trial.scaled(trial.system.jobs)
    trial.load(jobs)
    trial.database.settle()
    proxy = trial.enter_context(SlowProxy(trial.database.url))
    before = trial.database.value(TRANSACTIONS)
    # Not every driver knows libpq's gssencmode.
    workers = trial.start_workers(url=proxy.url.replace("&gssencmode=disable", ""))
    figures = time_drain(trial, workers, jobs, cap=cap)
    statements, commits = len(proxy.statements), trial.database.value(TRANSACTIONS) - before
    thousands = figures["jobs"] / 1000
    return figures | {"statements": statements / thousands, "commits": commits / thousands}


class SlowProxy(Proxy):
    """Delays each direction without limiting its bandwidth, and notes the statements sent."""

    def __init__(self, url):
        super().__init__(url)
        self.statements = []

    def _pump(self, link, source, destination, passes):
        in_flight = SimpleQueue()
        deliverer = self._spawn(_deliver, in_flight, destination)
        unread = bytearray(b"\0")  # Stands in for the type, which the first message lacks.
        with suppress(OSError):
            while data := source.recv(1 << 18):
                in_flight.put((time.monotonic() + DELAY, data))
                if source is link.client:
                    unread += data
                    self._note_statements(unread)
        in_flight.put(None)
        deliverer.join()
        link.cut()

    def _note_statements(self, unread):
        while len(unread) >= 5 and len(unread) > (length := int.from_bytes(unread[1:5])):
            if unread[0] in b"QE":  # A simple query, or the execution of a bound one.
                self.statements.append(unread[0])
            del unread[: 1 + length]


def _deliver(in_flight, destination):
    with suppress(OSError):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, data in iter(in_flight.get, None):
            time.sleep(max(0, due - time.monotonic()))
            destination.sendall(data)
