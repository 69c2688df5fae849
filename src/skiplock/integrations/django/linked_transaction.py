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
_WRAPPED = ("commit", "rollback", "close", "savepoint_commit", "savepoint_rollback")


def is_in_atomic(connection: BaseDatabaseWrapper) -> bool:
    """Whether the application, and not a TestCase, has a block open that it can roll back."""
    blocks = zip(connection.atomic_blocks, ["outermost", *connection.savepoint_ids], strict=False)
    return any(savepoint and not block._from_testcase for block, savepoint in blocks)  # type: ignore[attr-defined]


class LinkedTransaction:
    """It belongs to the thread of the two connections that it is made with."""

    def __init__(self, usual: BaseDatabaseWrapper, leader: BaseDatabaseWrapper) -> None:
        self._usual, self._leader = usual, leader
        # A TestCase never commits, so there a savepoint stands for the transaction.
        self._is_savepoint = usual.in_atomic_block
        self.connection = usual if self._is_savepoint else _begin(usual.alias)
        # Our savepoints, by how many savepoints the leader had made before each.
        self._savepoints = {leader.savepoint_state: usual.savepoint() if self._is_savepoint else ""}
        self._replaced = {name: vars(leader)[name] for name in vars(leader).keys() & _WRAPPED}
        for name in _WRAPPED:
            setattr(leader, name, partial(getattr(self, f"_{name}"), getattr(leader, name)))
        setattr(usual, _ATTRIBUTE, self)

    @staticmethod
    def of(usual: BaseDatabaseWrapper) -> "LinkedTransaction | None":
        return vars(usual).get(_ATTRIBUTE)

    @contextmanager
    def writing(self) -> Iterator[BaseDatabaseWrapper]:
        try:
            if self._leader.savepoint_state not in self._savepoints:
                self._savepoints[self._leader.savepoint_state] = self.connection.savepoint()
            yield self.connection
        except Error:
            # The error may have undone earlier jobs, so the leader must not commit without them.
            self._leader.needs_rollback = True
            raise

    def _commit(self, commit: Callable[[], None]) -> None:
        try:
            with self.connection.cursor() as cursor:
                cursor.execute("SELECT 1")  # While the leader can still roll back.
        except Error:
            self._leader.rollback()
            raise
        commit()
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
        try:
            self._undo_all()
        finally:
            rollback()

    _close = _rollback

    def _savepoint_commit(self, release: Callable[[str], None], savepoint: str) -> None:
        release(savepoint)
        if self._is_savepoint and not is_in_atomic(self._leader):
            self._unlink()

    def _savepoint_rollback(self, rollback: Callable[[str], None], savepoint: str) -> None:
        rollback(savepoint)
        number = int(savepoint.rpartition("x")[2])  # Django names it "s<thread>_x<number>".
        later = [count for count in self._savepoints if count >= number]
        if len(later) == len(self._savepoints):
            self._undo_all()
        elif later:
            first, *_ = [self._savepoints.pop(count) for count in later]
            self.connection.savepoint_rollback(first or "")

    def _undo_all(self) -> None:
        self._unlink()
        if self._is_savepoint:
            self.connection.savepoint_rollback(next(iter(self._savepoints.values())) or "")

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
