"""Running store operations on our own connections."""

import random
import time
from typing import ParamSpec, TypeVar

from skiplock.db.connection import Operation
from skiplock.db.drivers.driver import Target
from skiplock.db.pool import Pool
from skiplock.errors import ConnectionLost, DatabaseBusy, DatabaseError, DatabaseUnavailable
from skiplock.model.coroutines import finish_now

P = ParamSpec("P")
T = TypeVar("T")


class Database:
    def __init__(self, target: Target, *, size: int, deadline: float) -> None:
        self.target = target
        self._deadline = deadline
        self._pool = Pool(target, size, deadline)
        # Runs on each new connection, before its first operation.
        self.on_connect: Operation[[], object] | None = None

    def run(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an operation on this thread, and retry it while it fails with `DatabaseBusy`."""
        give_up = time.monotonic() + self._deadline
        pause = 0.002
        while True:
            try:
                return self.run_once(operation, *args, **kwargs)
            except DatabaseBusy:
                if time.monotonic() + pause > give_up:
                    raise
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 1)

    def run_once(self, operation: Operation[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        connection = self._pool.take()
        # After an unexpected error, such as KeyboardInterrupt, half a reply may be left to read.
        sound = False
        try:
            if connection.is_new and self.on_connect:
                finish_now(self.on_connect(connection))
            connection.is_new = False
            result = finish_now(operation(connection, *args, **kwargs))
            sound = True
        except (ConnectionLost, DatabaseUnavailable):
            self._pool.close()  # What broke this connection has probably broken the others.
            raise
        except DatabaseError:
            sound = not connection.in_transaction
            raise
        finally:
            self._pool.give_back(connection, sound=sound)
        return result

    def close(self) -> None:
        self._pool.close()

    def sever(self) -> None:
        self._pool.sever()
