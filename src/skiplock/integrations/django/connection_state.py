"""Making a Django connection as good as new, so that no job inherits another job's state.

There is state on both sides. Django's object holds a tenant or an unfinished `atomic()`, and the
server's session holds variables, temporary tables and locks. Nothing here raises a database's
error, since the job has done its work. A connection that cannot be reset is closed.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from django.db.backends.signals import connection_created
from django.utils.functional import cached_property

from skiplock.integrations.django.engine import has_own_connect
from skiplock.worker.context import current_execution

# What Django sets when it connects, and so must be kept with a connection that stays open.
_OF_OPEN_CONNECTION = "connection", "close_at", "health_check_enabled", "isolation_level"
# mysqlclient applies these only when it connects.
_MYSQL_CONNECT_OPTIONS = {"read_default_file", "read_default_group", "sql_mode", "collation"}


class _Untouched:
    """Replaces a connection's `ensure_connection` until it is called, before the next query."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        connection.ensure_connection = self
        self._attributes = dict(vars(connection))
        self._wrappers = list(connection.execute_wrappers)

    def __call__(self) -> None:
        del self._connection.ensure_connection
        self._connection.ensure_connection()

    def is_unchanged(self) -> bool:
        connection = self._connection
        is_same = vars(connection) == self._attributes
        return is_same and bool(connection.execute_wrappers == self._wrappers)


def reset(connection: Any) -> None:
    """This makes no query if the connection has not been used since the last reset."""
    is_expired = connection.close_at is not None and monotonic() >= connection.close_at
    mark = vars(connection).get("ensure_connection")
    if isinstance(mark, _Untouched) and not is_expired and mark.is_unchanged():
        return
    is_in_transaction = connection.in_atomic_block or not connection.autocommit
    if connection.connection is None:
        _reinitialize(connection)
    elif is_expired or is_in_transaction or not _renew_session(connection):
        _close(connection)
    connection.queries_log.clear()
    connection.health_check_done = False
    _Untouched(connection)


def _close(connection: Any) -> None:
    _reset_on_return_to_pool(connection)
    with suppress(Exception):
        connection.close()
    # Django never closes an SQLite database that is in memory.
    if connection.vendor == "sqlite" and connection.connection and connection.is_in_memory_db():
        connection.connection.rollback()
        _reinitialize(connection, "connection", "autocommit", "transaction_mode")
    else:
        _reinitialize(connection)


def _reinitialize(connection: Any, *kept: str) -> None:
    """The object stays the same, since the application may refer to it."""
    kind, entry, alias = type(connection), connection.settings_dict, connection.alias
    # Cached properties and `features` describe the server, and take queries to find out again.
    saved = {
        name: value
        for name, value in vars(connection).items()
        if name in (*kept, "features") or isinstance(getattr(kind, name, None), cached_property)
    }
    vars(connection).clear()
    connection.__init__(entry, alias)
    vars(connection).update(saved)


def _renew_session(connection: Any) -> bool:
    """Empty the session, and set it up as Django does a new one. Return whether that worked."""
    # An engine's own code for connecting may set up the session too, and cannot be run again.
    if has_own_connect(type(connection)) or getattr(connection, "pool", None):
        return False
    try:
        if connection.vendor == "postgresql":
            _discard_all(connection.connection)
        elif not (connection.vendor == "mysql" and _sign_in_again(connection)):
            return False
        _reinitialize(connection, *_OF_OPEN_CONNECTION)
        connection.health_check_done = True
        connection.set_autocommit(connection.settings_dict["AUTOCOMMIT"])
        connection.init_connection_state()
        connection_created.send(sender=type(connection), connection=connection)
    except Exception:
        return False
    return True


def _discard_all(session: Any) -> None:
    with session.cursor() as cursor:
        cursor.execute("DISCARD ALL")  # This fails in a transaction that plain SQL has begun.


def _sign_in_again(connection: Any) -> bool:
    """MySQL has no statement that empties a session, and PyMySQL lacks this call."""
    session, options = connection.connection, connection.settings_dict["OPTIONS"]
    if not hasattr(session, "change_user") or options.keys() & _MYSQL_CONNECT_OPTIONS:
        return False
    params = connection.get_connection_params()
    session.change_user(params["user"], params.get("password", ""), params["database"])
    session.set_character_set(params["charset"])
    if command := params.get("init_command"):
        with session.cursor() as cursor:
            cursor.execute(command)
    return True


def _reset_on_return_to_pool(connection: Any) -> None:
    """Django's pool would pass the session on as it is, to a job or to a request."""
    if getattr(connection, "pool", None) and "_close" not in vars(connection):
        connection._close = partial(_return_to_pool, connection, connection._close)


def _return_to_pool(connection: Any, put_back: Callable[[], None]) -> None:
    if session := connection.connection:
        try:
            session.rollback()
            session.autocommit = True
            _discard_all(session)
            connection._configure_connection(session)
        except Exception:
            session.close()  # The pool replaces it.
    put_back()


def _on_connect(connection: Any, **_: object) -> None:
    # A job may close its connection itself, before `reset` sees it.
    if current_execution.get(None):
        _reset_on_return_to_pool(connection)


connection_created.connect(_on_connect)
