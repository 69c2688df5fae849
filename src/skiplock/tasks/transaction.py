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
    """Give the handler an open transaction that commits together with the job's completion.

    `source` is an SQLAlchemy sessionmaker or engine, an asyncpg or psycopg pool, a Django alias, a
    function that returns one of these, or nothing for a connection of Skiplock's own.
    """
    if not transaction_sources.is_source(source):
        raise transaction_sources.refuse_source(source)
    return TransactionRequest(source)
