"""A transaction on the jobs' database that ends with an `atomic()` on another database.

Django has no hook for a rollback, so the other connection's methods are wrapped until its
transaction ends. The jobs are written on a new connection, so that the application's own writes on
the jobs' alias are not made part of the transaction.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

_ATTRIBUTE = "skiplock_linked_transaction"
_WRAPPED = ("commit", "rollback", "close", "savepoint", "savepoint_commit", "savepoint_rollback")


def is_in_atomic(connection: BaseDatabaseWrapper) -> bool:
    """Whether the application, and not a TestCase, has a block open that it can roll back."""
    blocks = zip(connection.atomic_blocks, ["outermost", *connection.savepoint_ids], strict=False)
    return any(savepoint and not block._from_testcase for block, savepoint in blocks)  # type: ignore[attr-defined]


class LinkedTransaction:
    """It belongs to the thread of the two connections that it is made with."""

    def __init__(self, usual: BaseDatabaseWrapper, leader: BaseDatabaseWrapper) -> None:
        # An atomic() whose connection was closed ends with neither a commit nor a rollback.
        leader.validate_no_broken_transaction()
        self._usual, self._leader = usual, leader
        # A TestCase never commits, so there a savepoint stands for the transaction.
        self._is_savepoint = usual.in_atomic_block
        self.connection = usual if self._is_savepoint else _begin(usual.alias)
        self._start = usual.savepoint() if self._is_savepoint else None
        # The open savepoints that the leader has made since, oldest first.
        self._theirs: list[str] = []
        # Ours, in the same order. Each is made only when a job is written inside the leader's.
        self._ours: list[str] = []
        self._replaced = {name: vars(leader)[name] for name in vars(leader).keys() & _WRAPPED}
        for name in _WRAPPED:
            setattr(leader, name, partial(getattr(self, f"_{name}"), getattr(leader, name)))
        setattr(usual, _ATTRIBUTE, self)

    @staticmethod
    def of(usual: BaseDatabaseWrapper) -> "LinkedTransaction | None":
        return vars(usual).get(_ATTRIBUTE)

    @contextmanager
    def writing(self) -> Iterator[BaseDatabaseWrapper]:
        self._leader.validate_no_broken_transaction()
        with self._failing_leader():
            while len(self._ours) < len(self._theirs):
                self._ours.append(self.connection.savepoint() or "")
            yield self.connection

    @contextmanager
    def _failing_leader(self) -> Iterator[None]:
        try:
            yield
        except Error:
            # The error may have undone earlier jobs, so the leader must not commit without them.
            self._leader.needs_rollback = True
            raise

    def _commit(self, commit: Callable[[], None]) -> None:
        self._leader.validate_no_atomic_block()
        try:
            with self.connection.cursor() as cursor:
                cursor.execute("SELECT 1")  # While the leader can still roll back.
            commit()
        except BaseException:
            # Django rolls back only after a DatabaseError, and an InterfaceError is none.
            with suppress(Error):
                self._leader.rollback()
            raise
        try:
            if not self._is_savepoint:
                self.connection.in_atomic_block = False
                self.connection.commit()
        except Error as error:
            error.add_note(
                f"The transaction on {self._leader.alias!r} has committed, but its jobs on "
                f"{self._usual.alias!r} may be lost."
            )
            raise
        finally:
            self._unlink()

    def _rollback(self, rollback: Callable[[], None]) -> None:
        self._leader.validate_no_atomic_block()
        self._close(rollback)

    def _close(self, close: Callable[[], None]) -> None:
        try:
            self._undo_all()
        finally:
            close()

    def _savepoint(self, create: Callable[[], str | None]) -> str | None:
        if savepoint := create():
            self._theirs.append(savepoint)
        return savepoint

    def _savepoint_commit(self, release: Callable[[str], None], savepoint: str) -> None:
        release(savepoint)
        depth = self._theirs.index(savepoint) if savepoint in self._theirs else 0
        released = self._ours[depth:]
        del self._theirs[depth:], self._ours[depth:]
        if released:  # PostgreSQL holds a lock for each savepoint, and has room for only so many.
            with self._failing_leader():
                self.connection.savepoint_commit(released[0])
        if self._is_savepoint and not is_in_atomic(self._leader):
            self._unlink()

    def _savepoint_rollback(self, rollback: Callable[[str], None], savepoint: str) -> None:
        rollback(savepoint)
        if savepoint not in self._theirs:  # It is older than every job.
            self._undo_all()
            return
        kept = self._theirs.index(savepoint) + 1
        del self._theirs[kept:], self._ours[kept:]
        if len(self._ours) == kept:
            self.connection.savepoint_rollback(self._ours[-1])

    def _undo_all(self) -> None:
        self._unlink()
        if self._start:
            self.connection.savepoint_rollback(self._start)

    def _unlink(self) -> None:
        for name in _WRAPPED:
            delattr(self._leader, name)
        vars(self._leader).update(self._replaced)
        vars(self._usual).pop(_ATTRIBUTE, None)  # A reset after a job may have removed it.
        if not self._is_savepoint:
            _end(self.connection)


def _begin(alias: str) -> BaseDatabaseWrapper:
    connection = connections.create_connection(alias)
    try:
        connection.set_autocommit(False, force_begin_transaction_with_broken_autocommit=True)
    except BaseException:
        _end(connection)
        raise
    connection.in_atomic_block = True  # This saves each write the queries that would find it out.
    return connection


def _end(connection: BaseDatabaseWrapper) -> None:
    connection.in_atomic_block = False
    with suppress(Error):  # A connection that is lost has no transaction left.
        connection.rollback()
    with suppress(Error):
        BaseDatabaseWrapper.close(connection)  # SQLite's own leaves a test's database open.
