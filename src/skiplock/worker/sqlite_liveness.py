"""A sign of life from a worker that cannot get SQLite's write lock for its heartbeat.

That lock is not fair: back-to-back transactions can keep one worker out for a lease while another
gets in, and would take the first for dead. So the first touches an empty file beside the database.
"""

import time
from contextlib import suppress
from pathlib import Path

from skiplock.db.url import Address


class SqliteLiveness:
    def __init__(self, address: Address) -> None:
        # Only a file has a path. On a server, nothing else locks a worker's row.
        path = address.params.get("path")
        self._beside = Path(path).resolve() if path else None

    def signal(self, worker: int) -> bool:
        """Return whether this worked. It then counts as a heartbeat."""
        if self._beside:
            with suppress(OSError):
                self._file(worker).touch()
                return True
        return False

    def is_alive(self, worker: int, within: float) -> bool:
        if self._beside:
            with suppress(OSError):
                return abs(time.time() - self._file(worker).stat().st_mtime) < within
        return False

    def forget(self, worker: int) -> None:
        if self._beside:
            with suppress(OSError):
                self._file(worker).unlink()

    def _file(self, worker: int) -> Path:
        return Path(f"{self._beside}-worker-{worker}")
