import asyncio


@dataclass
class Order:
    id: int = 7
    total: int = 2000
    items: tuple[str, ...] = ("book",)


@dataclass
class Approval:
    ok: bool


Label = Page = Order
order, refund, ask_for_review = Order(), receipt, welcome


@jobs.task
def charge(order: Order) -> Order: ...
@jobs.task
def pack(item: str) -> Label: ...
@jobs.task
def fetch(url: str) -> Page: ...
