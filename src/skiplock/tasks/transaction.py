"""`Transaction`: the parameter default that asks for exactly-once effects."""

from dataclasses import dataclass
from typing import Any

from skiplock.db import transaction_sources
from skiplock.model.signature import Supplied


@dataclass(frozen=True, eq=False)
class TransactionRequest(Supplied):
    source: object

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name}: only a worker opens a Transaction. To call the task directly, pass it one."
        )


def Transaction(source: object = None) -> Any:
    """Give a handler an open transaction that commits together with the job's completion.

    Use this as a parameter's default, as in `db: Session = Transaction(SessionLocal)`. Callers
    leave the parameter out. The handler may run more than once, but only one run commits. Jobs that
    the handler enqueues join the transaction.

    Args:
        source: An SQLAlchemy sessionmaker or engine, an asyncpg or psycopg pool, a Django alias, or
            a function that returns one of these. With None, the handler gets a `Connection` or an
            `AsyncConnection` of Skiplock's own or, in a Django project, Django's connection.

    Returns:
        A marker that the worker replaces with the session or the connection.

    Raises:
        UsageError: `source` is not one of the kinds above.
    """
    if not transaction_sources.is_source(source):
        raise transaction_sources.refuse_source(source)
    return TransactionRequest(source)
