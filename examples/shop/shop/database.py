"""The shop's own tables. Its jobs are kept in the same database."""

import os
from datetime import date

from sqlalchemy import BigInteger, ForeignKey, String, create_engine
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
