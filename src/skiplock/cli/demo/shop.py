"""A made-up shop that gives the board activity to show, including several kinds of failure."""

import asyncio
import logging
import math
import random
from collections.abc import Callable
from itertools import count
from time import time
from typing import Any

from skiplock import Call, Fail, Rate, Retry, Skiplock, current_job

log = logging.getLogger("shop")


async def _busy(seconds: float) -> None:
    await asyncio.sleep(seconds * random.lognormvariate(0, 0.6))


def open_shop(jobs: Skiplock) -> Callable[[], None]:
    """Declare the shop's tasks, and return a function that enqueues a few orders."""
    jobs.queue("payments", group_concurrency=2, dead_letter="payments/dead")
    jobs.queue("email", rate=Rate(40, per=1))
    jobs.queue("reports", concurrency=3)

    @jobs.task(name="charge", queue="payments", secret=["card"], group=lambda customer: customer)
    async def charge(order: int, customer: str, cents: int, card: str) -> str:
        log.info("Charging %.2f to the card %s", cents / 100, card)
        await _busy(0.25)
        if order % 173 == 0 and not current_job().errors:
            raise Fail(f"The card {card} was declined")
        if random.random() < 0.03:
            raise TimeoutError("The payment gateway took more than 10 s")
        return f"receipt-{order}"

    @jobs.task(name="send_receipt", queue="email", retry=Retry(attempts=4, delay=8))
    async def send_receipt(order: int, to: str) -> None:
        await _busy(0.08)
        if random.random() < 0.02:
            raise ConnectionResetError(104, "Connection reset by peer")
        log.info("Sent the receipt for order %d", order)

    @jobs.task(name="resize_image", queue="media", retry=Retry(attempts=2))
    async def resize_image(path: str, width: int) -> dict[str, int]:
        await _busy(0.4)
        if path.endswith(".heic"):
            raise ValueError(f"Cannot identify the image file {path!r}")
        return {"width": width, "height": width * 2 // 3}

    @jobs.task(name="export_orders", queue="reports")
    async def export_orders(region: str) -> int:
        pages = random.randint(15, 40)
        for page in range(1, pages + 1):
            await _busy(0.4)
            current_job().progress(page, pages, f"page {page} of {region}")
            (log.warning if page % 12 == 0 else log.info)("Wrote page %d of %d", page, pages)
        return pages * 500

    @jobs.task(name="merge_totals", queue="reports")
    async def merge_totals(rows: list[int]) -> int:
        await _busy(2)
        return sum(rows)

    @jobs.task(name="publish_report", queue="reports", retry=Retry(attempts=1))
    async def publish_report(rows: int, to: str) -> None:
        await _busy(1)
        if to == "warehouse" and random.random() < 0.4:
            raise PermissionError(13, "The warehouse refused the upload")

    @jobs.task(name="sync_contact", queue="crm")
    async def sync_contact(customer: str) -> None:
        await _busy(0.1)

    @jobs.task(name="expire_carts", queue="default")
    async def expire_carts() -> int:
        return random.randrange(40)

    exports = [export_orders.prepare(each).output for each in ("eu", "us", "apac")]
    merged = merge_totals.prepare(exports)
    published = [publish_report.prepare(merged.output, to) for to in ("warehouse", "finance")]
    notice = send_receipt.prepare(0, "reports@example.com").after(*published, when="finished")
    jobs.schedule("sales-report", 45, notice, overlap="skip")
    jobs.schedule("expire-carts", "* * * * *", expire_carts.prepare())
    jobs.schedule("nightly-export", "0 3 * * *", export_orders.prepare("all"), tz="Europe/Lisbon")
    jobs.enqueue_workflow(notice, name="sales-report")
    jobs.queue("crm").pause()
    orders = count(10_000)

    def trade() -> None:
        # Orders come in waves, so that a backlog builds and drains.
        wave = 1.1 + 0.6 * math.sin(time() / 23) + 0.4 * math.sin(time() / 7)
        calls: list[Call[Any]] = []
        for _ in range(round(wave * random.uniform(2, 6))):
            order, customer = next(orders), f"customer-{random.randrange(400)}"
            kind = "heic" if random.random() < 0.006 else "jpg"
            calls += [
                charge.prepare(order, customer, random.randrange(500, 20_000), "4242424242424242"),
                send_receipt.prepare(order, f"{customer}@example.com"),
                resize_image.prepare(f"uploads/{order}.{kind}", random.choice([320, 640, 1280])),
                *[sync_contact.prepare(customer)] * (order % 20 == 0),
            ]
        jobs.enqueue_many(calls)

    return trade
