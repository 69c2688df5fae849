"""The shop's own tables. Its jobs are kept in the same database."""

import os
import time
from contextlib import suppress
from datetime import date

from sqlalchemy import BigInteger, ForeignKey, String, create_engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///shop.db")

SessionLocal = sessionmaker(create_engine(DATABASE_URL, pool_pre_ping=True))


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str] = mapped_column(String(100))
    cents: Mapped[int]


class Charge(Base):
    """A line on a customer's account."""

    __tablename__ = "charges"

    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"), index=True)
    cents: Mapped[int]
    day: Mapped[date] = mapped_column(index=True)


class Delivery(Base):
    __tablename__ = "deliveries"

    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"), primary_key=True)
    job_id: Mapped[int] = mapped_column(BigInteger)


def create_tables() -> None:
    # This fails while another process is making the same tables, so give that one time to finish.
    for _ in range(50):
        with suppress(DBAPIError):
            return _create_missing()
        time.sleep(0.1)
    return _create_missing()


def _create_missing() -> None:
    with SessionLocal.begin() as db:
        Base.metadata.create_all(db.connection())
