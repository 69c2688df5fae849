"""Finding the engine that an SQLAlchemy session writes to, since it may read from a replica."""

import sys
from functools import cache
from typing import Any

from skiplock.errors import UsageError


def writer_of(session: Any) -> Any:
    """The blocking `Engine` or `Connection` to which a session would send a write."""
    session = getattr(session, "sync_session", session)
    # The `get_bind` in SQLAlchemy's manual knows a write by its statement or by this flag.
    was_flushing, session._flushing = session._flushing, True
    try:
        return session.get_bind(mapper=None, clause=_write())
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        raise UsageError(
            "This session has no engine of its own. Bind it to the one that holds the jobs, "
            "or pass session.connection(bind_arguments=...) in its place."
        ) from None
    finally:
        session._flushing = was_flushing


@cache
def _write() -> Any:
    """An UPDATE, since not every `get_bind` looks for an INSERT. It is never run."""
    sqlalchemy = sys.modules["sqlalchemy"]
    return sqlalchemy.update(sqlalchemy.table("skiplock_job"))
