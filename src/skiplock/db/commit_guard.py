"""Refusing a handler's commit in SQLAlchemy, which would part its writes from its job's ending.

Every commit goes through the dialect's `do_commit`, so that is wrapped, once. Adding and removing a
"commit" listener for each job would cost almost half as much as the whole transaction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from skiplock.errors import UsageError

# The pool's connections that handlers are using, by id.
_guarded: dict[int, object] = {}


def forbid_commit(connection: Any) -> Callable[[], object]:
    """Guard an SQLAlchemy `Connection`, and return the function that ends the guard."""
    dialect, pooled = connection.dialect, connection.connection
    if not vars(dialect).get("skiplock_guards_commits"):
        dialect.do_commit = partial(_commit_unless_guarded, dialect.do_commit)
        dialect.skiplock_guards_commits = True
    _guarded[id(pooled)] = pooled
    return partial(_guarded.pop, id(pooled), None)


def _commit_unless_guarded(commit: Callable[[Any], None], dbapi_connection: Any) -> None:
    if id(dbapi_connection) in _guarded:
        dbapi_connection.rollback()  # SQLAlchemy assumes that a failed commit has ended it.
        raise UsageError("A Transaction commits with its job, so do not commit it. Use flush().")
    commit(dbapi_connection)
