"""`Driver`: the logic that our own connections share on every database."""

import select
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from skiplock.db.connection import NO_PARAMS, Params, Rows
from skiplock.db.dialects.dialect import Dialect
from skiplock.db.password import Password, call
from skiplock.db.url import Address
from skiplock.errors import ConnectionLost, DatabaseError, DatabaseUnavailable, SchemaError

# Seconds after which an idle connection is replaced, since a NAT or a proxy may have dropped it.
LONGEST_IDLE = 30
_PROBE_OPTIONS = ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT")


class DatabaseReadOnly(DatabaseUnavailable):
    """The database was reached, and takes no writes."""


class AccessDenied(DatabaseError):
    """The role lacks a privilege that the statement needs."""


@dataclass(frozen=True)
class Target:
    """Everything that is needed to connect."""

    address: Address
    dialect: Dialect
    password: Password = field(default=None, repr=False)
    # Whether a handler runs its own SQL on the connection, and so expects the usual settings.
    for_handler: bool = False
    # On PostgreSQL, the seconds that one statement waits for a lock, if less than usual.
    lock_wait: float | None = None
    # Whether the server should cancel a statement once we have stopped waiting for it.
    impatient: bool = False

    def for_handlers(self) -> "Target":
        return replace(self, for_handler=True)

    def params(self, deadline: float = 30) -> dict[str, Any]:
        """The driver's arguments. An async password function gets `deadline` seconds."""
        params = dict(self.address.params)
        if self.password is not None:
            params["password"] = self._current_password(deadline)
        return params

    def _current_password(self, deadline: float) -> str:
        # Whatever goes wrong, callers and workers treat it like any other failure to connect.
        try:
            found = call(self.password, deadline) if callable(self.password) else self.password
        except Exception as error:
            reason = f"the password function raised {type(error).__name__}: {error}"
            raise self.unreachable(reason.removesuffix(": ")) from error
        if not isinstance(found, str):
            kind = type(found).__name__
            raise self.unreachable(f"the password function must return a string, got {kind}.")
        return found

    def read_only(self, detail: object) -> DatabaseReadOnly:
        return DatabaseReadOnly(
            f"{self.address.display} is read-only ({detail}). Writes and workers need a database "
            "that takes writes, such as a replica's primary."
        )

    def unreachable(self, error: object, password: object = None) -> DatabaseUnavailable:
        reason = " ".join(self.address.redact(str(error)).split())
        if password and isinstance(password, str):
            reason = reason.replace(password, "***")
        return DatabaseUnavailable(f"Cannot connect to {self.address.display}: {reason}")


class Driver(ABC):
    """A connection in autocommit. No call waits longer than `deadline` seconds for the server."""

    connection: Any  # The database library's connection.
    is_callers = False
    # Whether a proxy answers for the server, and so may keep a statement waiting for a session.
    is_proxied = False
    # Whether that proxy may be a pooler, which runs each transaction in another session.
    is_pooled = False

    def __init__(self, target: Target, deadline: float) -> None:
        self.target = target
        self.dialect = target.dialect
        self.deadline = deadline
        # The server ends a transaction that waits this long for us, so that a frozen process
        # cannot keep rows locked.
        self.idle_deadline = 10 if target.for_handler else max(1, round(deadline / 3))
        self.in_transaction = False
        self.is_new = True
        # By the wall clock, which also advances while the machine is suspended.
        self.idle_since = time.time()
        self._socket: socket.socket | None = None

    @abstractmethod
    def run(self, sql: str, params: Params) -> Rows: ...

    @abstractmethod
    def begin(self) -> None: ...

    def limit_idling(self) -> None:
        """Apply the idle timeout to a handler's transaction, once the handler has returned."""
        return

    def end(self, statement: str) -> None:
        self.run(statement, {})

    def watch_socket(self, descriptor: int) -> None:
        # A copy, so that its number cannot be reused while another thread holds it.
        self._socket = socket.socket(fileno=socket.dup(descriptor))
        chosen = any(name.startswith(("keepalives", "tcp_")) for name in self.target.address.params)
        if self._socket.family in (socket.AF_INET, socket.AF_INET6) and not chosen:
            # A handler's statement has no timeout, so only TCP keepalives can detect a lost server.
            # On other connections, they only keep a NAT from forgetting the connection.
            values = probes(self.deadline) if self.target.for_handler else (LONGEST_IDLE,) * 2
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in zip(_PROBE_OPTIONS, values, strict=False):
                with suppress(AttributeError, OSError):  # Only Linux has them all.
                    self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def usable(self) -> bool:
        """Whether this idle connection is still open, judged without a round trip."""
        if self._socket is None:
            return True
        # An idle socket has nothing to read, unless the server is closing the connection.
        is_closing = ready(self._socket.fileno(), 0)
        return not is_closing and time.time() - self.idle_since < LONGEST_IDLE

    def sever(self) -> None:
        """From any thread, make whatever is waiting on this connection fail at once."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self.connection.close()

    def listen(self, channels: list[str]) -> bool:
        """Start listening, or return False if this connection cannot."""
        return False

    def notifications(self, timeout: float) -> list[tuple[str, str]]:
        """Wait up to `timeout` seconds, and return the channel and text of each notification."""
        raise NotImplementedError

    async def execute(self, sql: str, params: Params = NO_PARAMS) -> Rows:
        return self.run(sql, params)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        with self.atomic():
            yield

    @contextmanager
    def atomic(self) -> Iterator[None]:
        if self.in_transaction:
            yield
            return
        self.begin()
        self.in_transaction = True
        try:
            yield
            self.end("COMMIT")
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, ConnectionLost):
                with suppress(DatabaseError):
                    self.end("ROLLBACK")
                    self.in_transaction = False
            raise
        self.in_transaction = False


def probes(deadline: float) -> tuple[int, int, int, int]:
    """TCP's idle time, interval, count and user timeout that detect a lost host by `deadline`."""
    step = max(1, round(deadline / 5))
    return step, step, 4, round(deadline * 1000)


def missing_schema(detail: object) -> SchemaError:
    return SchemaError(
        f"Skiplock's tables are missing or out of date ({detail}). "
        "Call migrate(), or run `skiplock migrate`."
    )


def ready(descriptor: int, timeout: float, *, or_writable: bool = False) -> bool:
    """Wait until a socket has something to read, and return whether it has."""
    if sys.platform == "win32":  # It has no poll, but its select takes descriptors of any size.
        sockets = [descriptor]
        return any(select.select(sockets, sockets if or_writable else [], [], timeout))
    poller = select.poll()
    poller.register(descriptor, select.POLLIN | (select.POLLOUT if or_writable else 0))
    return bool(poller.poll(timeout * 1000))
