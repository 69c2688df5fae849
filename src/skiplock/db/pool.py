"""A pool of blocking connections, shared by all threads and event loops, and safe across fork."""

import threading
import time
import weakref

from skiplock.db.drivers import driver_for
from skiplock.db.drivers.driver import Driver, Target
from skiplock.db.forks import at_fork
from skiplock.errors import DatabaseBusy, UsageError


class Pool:
    """Opens connections as they are needed, up to `size`."""

    def __init__(self, target: Target, size: int, deadline: float) -> None:
        self._target = target
        self._size = size
        self._deadline = deadline
        self._idle: list[Driver] = []
        self._reset()
        _pools.add(self)
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._in_use: dict[Driver | object, bool] = {}  # Whether each may be used again.

    def take(self) -> Driver:
        with self._changed:
            if len(self._in_use) >= self._size and not self._changed.wait_for(
                lambda: len(self._in_use) < self._size, self._deadline
            ):
                raise DatabaseBusy(
                    f"All {self._size} connections stayed in use for {self._deadline:g} s."
                )
            while self._idle:
                connection = self._idle.pop()
                if connection.usable():
                    self._in_use[connection] = True
                    return connection
                connection.close()
            self._in_use[place := object()] = True
        try:
            connection = self._connect()
        except BaseException:
            with self._changed:
                del self._in_use[place]
                self._changed.notify_all()
            raise
        with self._changed:
            self._in_use[connection] = self._in_use.pop(place)
        return connection

    def _connect(self) -> Driver:
        if self._target.address.params.get("path") in _open_during_fork:
            raise UsageError(
                "This process was forked while its parent was using the SQLite file, which would "
                "corrupt it. Start the process with the 'spawn' method."
            )
        return driver_for(self._target.address.kind)(self._target, self._deadline)

    def give_back(self, connection: Driver, *, sound: bool) -> None:
        with self._changed:
            if connection not in self._in_use:
                return  # It was taken before a fork, so it belongs to the parent.
            if self._in_use.pop(connection) and sound:
                connection.idle_since = time.time()
                self._idle.append(connection)
            else:
                connection.close()
            self._changed.notify_all()

    def close(self) -> None:
        """Close every connection, at once or when it comes back. The pool can be used again."""
        with self._changed:
            _close_all(self._idle)
            self._in_use.update(dict.fromkeys(self._in_use, False))

    def sever(self) -> None:
        """Close the pool, and also interrupt every connection that is in use."""
        self.close()
        with self._changed:
            for connection in self._in_use:
                if isinstance(connection, Driver):
                    connection.sever()

    def _before_fork(self) -> None:
        self._changed.acquire()
        # SQLite tracks its file locks per process, and a child inherits that record without the
        # locks. So no connection may be open during a fork.
        if self._target.address.kind == "sqlite":
            self._changed.wait_for(lambda: not self._in_use, 2)
            _close_all(self._idle)

    def _in_child(self) -> None:
        if self._in_use and self._target.address.kind == "sqlite":
            _open_during_fork.add(self._target.address.params["path"])
        # Closing these would end the parent's sessions.
        _inherited.extend([*self._idle, *self._in_use])
        self._idle.clear()
        self._reset()


def _close_all(connections: list[Driver]) -> None:
    while connections:
        connections.pop().close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_forking: list[Pool] = []
_fork_lock = threading.Lock()
_inherited: list[object] = []
_open_during_fork: set[str] = set()


def _before_fork() -> None:
    _fork_lock.acquire()
    for pool in list(_pools):
        pool._before_fork()
        _forking.append(pool)


def _after_fork_in_parent() -> None:
    while _forking:
        _forking.pop()._changed.release()
    _fork_lock.release()


def _after_fork_in_child() -> None:
    while _forking:
        _forking.pop()._in_child()
    _fork_lock.release()


at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
