"""The work of a typical job, which every system that runs it shares."""

import logging
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Literal
from uuid import UUID

from pydantic import BaseModel, Field

# The record is made, and no handler formats it: that cost depends on where the logs go.
logger = logging.getLogger("shop")
logger.setLevel(logging.INFO)
logger.addHandler(logging.NullHandler())
logger.propagate = False


class Line(BaseModel):
    sku: str
    quantity: int
    price: Decimal


class Order(BaseModel):
    id: int
    customer: str
    placed_at: datetime
    lines: list[Line]
    note: str | None = None

    def total(self):
        return sum(line.price * line.quantity for line in self.lines)


def order(lines=3):
    return Order(
        id=31337,
        customer="customer@example.com",
        placed_at=datetime(2027, 1, 4, 12, tzinfo=UTC),
        lines=[Line(sku=f"SKU-{n}", quantity=n + 1, price=Decimal("19.99")) for n in range(lines)],
    )


class Channel(Enum):
    EMAIL = "email"
    SMS = "sms"


class Address(BaseModel):
    street: str = Field(min_length=1)
    city: str
    country: str = "NL"


class Invoice(BaseModel):
    """Unlike an order, it has an alias, defaults, constraints, a mapping and a set."""

    kind: Literal["invoice"] = "invoice"
    id: UUID = Field(alias="invoiceId")
    channel: Channel = Channel.EMAIL
    address: Address
    reminder_to: Address | None = None
    tags: set[str] = Field(default_factory=set)
    amounts: dict[str, float]

    def total(self):
        return Decimal(sum(self.amounts.values()))


def invoice():
    return Invoice(
        invoiceId=UUID(int=31337),
        address=Address(street="1 Main Street", city="Utrecht"),
        tags={"first", "paper"},
        amounts={"goods": 119.5, "shipping": 4.25},
    )


SAMPLES = {"order": order, "large order": lambda: order(50), "invoice": invoice}


class Prices:
    def with_tax(self, amount):
        return amount * TAX


TAX = Decimal("1.21")


def get_prices():
    yield Prices()
