"""Functions whose parameters take some reading: decorated, oddly named or lazily annotated."""

import sys
from functools import lru_cache, wraps
from types import ModuleType

import pytest
from pydantic import BaseModel

from skiplock import InvalidOption, InvalidPayload
from skiplock.testing import Kit

pytestmark = pytest.mark.only("sqlite")
lazy = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")


class Ledger:
    balance = 40


class Order(BaseModel):
    id: int


def with_ledger(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(Ledger(), *args, **kwargs)

    return wrapper


def missing(ledger: Ledger, amount: int): ...
def shifted(ledger: Ledger, amount: int = 0): ...
def keyword(ledger: Ledger, *, amount: int): ...
def only_for_checkers(ledger: "Undefined", amount: int): ...  # noqa: F821


@pytest.mark.parametrize("function", [missing, shifted, keyword, only_for_checkers])
def test_an_argument_that_a_decorator_hides_gives_an_error_that_names_the_cause(jobs, function):
    task = jobs.task(with_ledger(function))
    with pytest.raises((InvalidPayload, InvalidOption), match=r"decorator supplies.*Inject"):
        task.enqueue(2)


def test_other_mistakes_are_not_blamed_on_a_decorator(jobs):
    @jobs.task
    @lru_cache
    def cached(amount: int): ...

    for mistake in (lambda: cached.enqueue("two"), jobs.task(missing).enqueue):
        with pytest.raises(InvalidPayload) as caught:
            mistake()
        assert "decorator" not in str(caught.value)


def test_a_wrapper_that_names_its_parameters_may_supply_the_others(jobs):
    def credit(ledger: Ledger, order: Order) -> int:
        return ledger.balance + order.id

    @jobs.task(unique=True, group=lambda order: order.id)
    @wraps(credit)
    def task(order):
        return credit(Ledger(), order)

    with Kit(jobs) as kit:
        handle = task.enqueue(Order(id=2))
        assert task.enqueue(order=Order(id=2)).id == handle.id
        kit.drain()
        assert handle.result(0) == 42


def test_a_parameter_may_begin_with_two_underscores(jobs):
    @jobs.task(unique=True)
    def ship(__order: Order, __count: int = 1) -> int:
        return __order.id * __count

    handles = ship.enqueue(Order(id=7)), ship.enqueue(Order(id=7), __count=2)
    jobs.worker().run(until_idle=True)
    assert [(each.result(0), list(each.get().data)) for each in handles] == [
        (7, ["__order"]),
        (14, ["__order", "__count"]),
    ]


def test_a_parameter_with_a_name_that_python_reserves_is_refused(jobs):
    @jobs.task
    def ship(__dict__: int): ...

    with pytest.raises(InvalidOption, match="rename the parameter `__dict__`"):
        ship.enqueue(1)


# Session is never defined, as if it were imported under TYPE_CHECKING. Order is defined last.
LAZY = """
import dataclasses
from collections.abc import Iterator
from typing import Annotated, Generic, TypeVar
from fastapi import Depends
from skiplock import Inject, Job, Transaction

T = TypeVar("T")
seen = []

def middleware() -> Iterator[Session]:
    seen.append("middleware")
    yield

def get_session() -> Session:
    return "session"

class Service:
    def __init__(self, session: Annotated[Session, Depends(get_session)]):
        self.session = session

def customer(order: Order) -> Session:
    return order.id

@jobs.task(group=customer, unique=True, middleware=[middleware])
def ship(
    order: Order,
    more: list[Order] | None = None,
    service: Service | Session = Inject(Service),
    db: Session = Transaction(),
) -> Box[Order]:
    seen.append(service.session)
    return Box([order, *more])

@jobs.handler("orders")
def handle(job: Job[Order], session: Session = Inject(get_session)) -> None:
    seen.append(job.data)

@jobs.task(durable=True)
def fulfil(order: Order) -> Order:
    return order

@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]
    label: Order | None = None

@dataclasses.dataclass
class Order:
    id: int
"""


@pytest.fixture
def declare(jobs, monkeypatch):
    def declare(source):
        monkeypatch.setitem(sys.modules, "shop", module := ModuleType("shop"))
        module.jobs = jobs
        exec(source, vars(module))
        return module

    return declare


@lazy
def test_lazy_annotations_may_name_later_types_and_types_for_checkers(jobs, declare):
    shop = declare(LAZY)
    one, two = shop.Order(1), shop.Order(2)
    with Kit(jobs) as kit:
        handles = shop.ship.enqueue(one, [two]), shop.fulfil.enqueue(one)
        kit.assert_enqueued(shop.ship, one, [two])
        kit.drain()
        assert [each.result(0) for each in handles] == [shop.Box([one, two]), one]
        jobs.send("orders", two)
        kit.drain()
    assert shop.seen == ["middleware", "session", two]


@lazy
def test_a_lazy_annotation_may_name_a_local_type_that_is_defined_later(jobs):
    @jobs.task
    def ship(parcel: Parcel) -> int:  # noqa: F821
        return parcel.id

    class Parcel(Order): ...

    handle = ship.enqueue(Parcel(id=3))
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == 3


@lazy
@pytest.mark.parametrize("annotation", ["Session", "list[Session]", "orm.Session | None"])
def test_a_stored_argument_of_an_undefined_type_is_refused_by_name(declare, annotation):
    shop = declare(f"@jobs.task\ndef ship(session: {annotation}): ...")
    with pytest.raises(InvalidOption, match=r"name '(Session|orm)' is not defined.*top level"):
        shop.ship.enqueue(None)
