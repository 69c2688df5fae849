"""SQLite through the standard library."""

import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from skiplock.db.connection import Params, Rows
from skiplock.db.drivers.driver import DatabaseReadOnly, Driver, Target, missing_schema
from skiplock.db.drivers.sqlite_checkpoints import KEPT_LOG_BYTES, Checkpointer
from skiplock.db.forks import at_fork
from skiplock.db.placeholders import positional
from skiplock.errors import DatabaseBusy, DatabaseError, DatabaseUnavailable

OLDEST = (3, 37)  # For STRICT tables.

# One writer per process and file. Threads wait on this lock instead of polling, so they wake at
# once.
_writers: dict[str, threading.Lock] = {}
at_fork(after_in_child=_writers.clear)


class SQLiteDriver(Driver):
    connection: sqlite3.Connection
    _checkpointer: Checkpointer | None = None

    def __init__(self, target: Target, deadline: float) -> None:
        super().__init__(target, deadline)
        if sqlite3.sqlite_version_info < OLDEST:
            raise DatabaseUnavailable(
                f"Skiplock needs SQLite 3.37 or newer, and Python has {sqlite3.sqlite_version}."
            )
        path = target.address.params["path"]
        self._writer = _writers.setdefault(path, threading.Lock())
        self._writing = False
        is_read_only = "read_only" in target.address.params
        name = f"{Path(path).as_uri()}?mode=ro" if is_read_only else path
        try:
            # SQLite's busy timeout backs off to 100 ms, so busier processes would always get the
            # lock first.
            self.connection = sqlite3.connect(
                name, timeout=0.003, isolation_level=None, check_same_thread=False, uri=is_read_only
            )
        except sqlite3.Error as error:
            hint = "" if os.path.isdir(os.path.dirname(path)) else " Its folder does not exist."
            raise DatabaseUnavailable(f"Cannot open {path}: {error}.{hint}") from None
        if not target.for_handler:
            # SQLite stores any bytes as text, and one such name must not fail every read.
            self.connection.text_factory = partial(bytes.decode, errors="replace")
        try:
            # Payloads are read as bytes.
            if (encoding := self._run("PRAGMA encoding", ())[0][0]) != "UTF-8":
                raise DatabaseUnavailable(f"{path} is in {encoding}, and Skiplock needs UTF-8.")
            self._sync_fully()
            with suppress(DatabaseReadOnly):  # A read-only file can be read in any mode.
                self._run("PRAGMA journal_mode = WAL", ())
            self._run("PRAGMA wal_autocheckpoint = 0", ())
            self._run(f"PRAGMA journal_size_limit = {KEPT_LOG_BYTES}", ())
            [(page_size,)] = self._run("PRAGMA page_size", ())
            if not is_read_only:
                self._checkpointer = Checkpointer(self.connection, path, page_size)
        except BaseException:
            self.close()
            raise

    def _sync_fully(self) -> None:
        # Some builds default to NORMAL, under which a power cut can undo a commit.
        self._run("PRAGMA synchronous = FULL", ())
        # On macOS, a plain fsync leaves the data in the drive's cache.
        self._run("PRAGMA fullfsync = ON", ())
        self._run("PRAGMA checkpoint_fullfsync = ON", ())

    def run(self, sql: str, params: Params) -> Rows:
        sql, names = positional(sql, "?")
        values = [params[name] for name in names]
        if self._writing or sql.startswith(("SELECT", "PRAGMA")):
            return self._run(sql, values)
        self._start_writing()
        try:
            rows = self._run(sql, values)
            self._after_commit()
            return rows
        finally:
            self._stop_writing()

    def _run(self, sql: str, values: Sequence[object]) -> Rows:
        give_up = time.monotonic() + self.deadline
        while True:
            try:
                return self.connection.execute(sql, values).fetchall()
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise self._translate(error) from None
            if time.monotonic() > give_up:
                raise self._busy()
            # Some SQLITE_BUSY errors, as when switching to WAL, come with no wait.
            time.sleep(0.0005)

    def _translate(self, error: sqlite3.Error) -> DatabaseError:
        if str(error).startswith(("no such table", "no such column")):
            return missing_schema(error)
        code = getattr(error, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_READONLY_DIRECTORY:
            return self.target.read_only(
                "its folder is read-only, and SQLite needs a -wal and a -shm file there, even to "
                "read a file in WAL mode"
            )
        if code & 0xFF == sqlite3.SQLITE_READONLY:
            return self.target.read_only(error)
        return DatabaseError(f"{self.target.address.display}: {error}")

    def _busy(self) -> DatabaseBusy:
        return DatabaseBusy(
            f"{self.target.address.display} stayed locked for {self.deadline:g} s. SQLite has one "
            "writer at a time: inside a transaction of your own, pass it as connection=."
        )

    def _start_writing(self) -> None:
        if not self._writer.acquire(timeout=self.deadline):
            raise self._busy()
        self._writing = True

    def _stop_writing(self) -> None:
        if self._writing:
            self._writing = False
            self._writer.release()

    def begin(self) -> None:
        self._start_writing()
        try:
            # A transaction that starts by reading cannot wait for the write lock later.
            self._run("BEGIN IMMEDIATE", ())
        except BaseException:
            self._stop_writing()
            raise

    def end(self, statement: str) -> None:
        self._run(statement, ())
        if statement == "COMMIT":
            self._after_commit()
        self._stop_writing()

    def _after_commit(self) -> None:
        if self._checkpointer:
            self._checkpointer.after_commit()

    def sever(self) -> None:
        self.connection.interrupt()

    def close(self) -> None:
        if self._checkpointer:
            self._checkpointer.close()
        super().close()
        self._stop_writing()


DRIVER = SQLiteDriver
