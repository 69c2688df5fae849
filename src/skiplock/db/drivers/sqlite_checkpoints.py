"""Checkpoints of SQLite's write-ahead log that no commit can overlap.

SQLite before 3.51.3 has the "WAL-reset bug": if a commit restarts the log just after a
checkpoint has read the log's length, later commits are marked as copied and then lost. Only a
writer can restart the log, so a checkpoint is safe while we hold the write lock.

SQLite's automatic checkpoints do not hold that lock. Nor is `wal_checkpoint(FULL)` enough: it
carries on without the lock if the lock is busy, and it makes writers wait for readers. The
checkpoint of the last connection to close is safe, since it locks the whole file.
"""

import sqlite3
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

# Under SQLite's default of 1000, so that the application's connections seldom checkpoint.
CHECKPOINT_PAGES = 800
# A log that grew larger than this, because of a long reader, is truncated when it restarts.
KEPT_LOG_BYTES = 64 * 2**20
# How many commits to skip before the next try, while a long reader blocks the checkpoint.
PAUSE_COMMITS = 20

# From "The Write-Ahead Log" in https://sqlite.org/fileformat2.html
_LOG_HEADER_BYTES, _LOG_SALT_OFFSET = 32, 16
_FRAME_HEADER_BYTES, _FRAME_SALT_OFFSET = 24, 8
_SALT_BYTES = 8


class Checkpointer:
    """Checkpoints for one connection. It belongs to whichever thread is using that connection."""

    def __init__(self, connection: sqlite3.Connection, path: str, page_size: int) -> None:
        self._connection = connection
        self._path = Path(path).resolve()  # The log is beside the file, not beside a link to it.
        frames = (CHECKPOINT_PAGES - 1) * (_FRAME_HEADER_BYTES + page_size)
        self._last_salt_offset = _LOG_HEADER_BYTES + frames + _FRAME_SALT_OFFSET
        self._log: FileIO | None = None
        self._copied = 0
        self._pause = 0

    def after_commit(self) -> None:
        if self._pause:
            self._pause -= 1
            return
        # The commit has succeeded, so its caller must get no error. The next commit tries again.
        with suppress(sqlite3.Error, OSError):
            if self._log_is_long():
                self._checkpoint()

    def _log_is_long(self) -> bool:
        # The file's size does not tell, since a new log overwrites the old one. But each frame has
        # the salt of its log. SQLite locks nothing in this file, so it is safe to open and close,
        # and the file is not removed while our connection is open.
        if self._log is None:
            self._log = FileIO(f"{self._path}-wal")
        salt = _salt_at(self._log, self._last_salt_offset)
        return bool(salt) and salt == _salt_at(self._log, _LOG_SALT_OFFSET)

    def _checkpoint(self) -> None:
        # A connection cannot checkpoint inside a transaction, so a second one holds the lock.
        uri = f"{self._path.as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True, timeout=0.003)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            [(_, written, copied)] = self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        if self._copied == copied < written:
            self._pause = PAUSE_COMMITS
        self._copied = copied

    def close(self) -> None:
        log, self._log = self._log, None
        if log is not None:
            log.close()


def _salt_at(log: FileIO, offset: int) -> bytes:
    log.seek(offset)
    return log.read(_SALT_BYTES)
