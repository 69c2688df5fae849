"""Checked by test_static_types.py, never run. Only the lines marked wrong may be flagged."""

from collections.abc import Coroutine
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, assert_type

from skiplock import (
    Batch,
    Call,
    Handle,
    Job,
    Pgmq,
    Rate,
    Retry,
    Router,
    Signal,
    Skiplock,
    Unique,
    Update,
    codecs,
    current_job,
    middleware,
)

jobs = Skiplock("sqlite:///jobs.db")
router = Router(queue="email")


@dataclass
class Order:
    id: int


@jobs.task
def plain(n: int, *, label: str = "") -> str:
    return label * n


@jobs.task
async def awaited(order: Order) -> list[int]:
    return [order.id]


@jobs.task(queue="billing", retry=Retry(attempts=5), timeout=timedelta(seconds=30))
def plain_with_options(n: int) -> Order:
    return Order(n)


@router.task(name="other", aliases=["old"], on_timeout="fail", retention=None)
async def awaited_with_options(n: int, /, *rest: float, **named: bool) -> None: ...


@jobs.handler("orders", batch_size=10)
async def receive(batch: list[Job[Order]]) -> None:
    assert_type(batch[0].data, Order)
    batch[0].fail("why")  # wrong


async def inferred() -> None:
    assert_type(plain.enqueue(1, label="a"), Handle[str])
    assert_type(plain.enqueue(1).result(timeout=1), str)
    assert_type(await plain.aenqueue(1), Handle[str])
    assert_type(plain.handle(1), Handle[str])
    assert_type(plain(1), str)

    assert_type(awaited.enqueue(Order(1)), Handle[list[int]])
    assert_type(await (await awaited.aenqueue(Order(1))).aresult(), list[int])
    assert_type(awaited.using(delay=1).using(priority=2).prepare(Order(1)), Call[list[int]])
    await assert_type(awaited(Order(1)), Coroutine[Any, Any, list[int]])

    assert_type(plain_with_options.using(at=datetime.now(UTC)).enqueue(n=1), Handle[Order])
    assert_type(awaited_with_options.enqueue(1, 2.0, urgent=True), Handle[None])
    assert_type(jobs.task(plain.__call__, name="again").enqueue(1), Handle[str])

    assert_type(jobs.enqueue_many(plain.prepare(n) for n in range(3)), list[Handle[str]])
    assert_type(await jobs.aenqueue_many([plain.prepare(1)]), list[Handle[str]])
    jobs.enqueue_many([plain.prepare(1), awaited.prepare(Order(1))])
    assert_type(jobs.send("orders", Order(1), headers={"a": "b"}), Handle[Any])
    assert_type(current_job().attempt, int)


def account_of(order: Order) -> int:
    return order.id


def cost_of(order: Order) -> float:
    return order.id / 2


def limits_keys_and_schedules() -> None:
    jobs.queue("billing", rate=Rate(10, per=1), group_concurrency={"*": 1, "vip": None})
    jobs.task(group=account_of, unique=Unique(account_of, until=timedelta(days=1)), expires=60)
    llm = router.limiter("llm", rate=Rate(10), concurrency={"*": 1})
    jobs.task(limiters=[llm, llm.use(key=account_of, cost=cost_of), llm.use(cost=2.5)])
    assert_type(llm.stats().keys[0].used, float)
    assert_type(plain.using(group=("eu", 7), unique=True).enqueue(1).created, bool)
    assert_type(jobs.schedule("s", "@daily", plain.prepare(1)).preview(), list[datetime])
    assert_type(jobs.where(state=["failed", "waiting"], ids=[1]).find(), list[Job[Any]])


async def wrong_arguments() -> None:
    plain.enqueue("1")  # wrong
    plain.enqueue()  # wrong
    plain.enqueue(1, "a")  # wrong
    plain.enqueue(1, delay=5)  # wrong
    plain.prepare(1, label=2)  # wrong
    await plain.aenqueue("1")  # wrong
    plain("1")  # wrong
    awaited.enqueue(1)  # wrong
    awaited.using(delay=1).enqueue(1)  # wrong
    awaited.using(delay=1).prepare(1)  # wrong
    await awaited.using(delay=1).using(priority=1).aenqueue(1)  # wrong
    plain_with_options.enqueue("1")  # wrong
    plain_with_options.using(queue="a").enqueue()  # wrong
    awaited_with_options.enqueue(1, "2")  # wrong
    awaited_with_options.prepare(1, urgent="yes")  # wrong
    plain.enqueue(1).result().append(1)  # wrong
    jobs.enqueue_many([plain.enqueue(1)])  # wrong


def wrong_options() -> None:
    plain.using(dealy=1)  # wrong
    plain.using(delay="1m")  # wrong
    plain.using(at=1.5)  # wrong
    plain.using(headers={"n": 1})  # wrong
    jobs.task(timout=1)  # wrong
    jobs.task(delay=1)  # wrong
    jobs.task(retry=3)  # wrong
    jobs.task(on_timeout="stop")  # wrong
    jobs.handler("orders", batch_size="10")  # wrong
    jobs.handler("orders", priority=1)  # wrong
    jobs.queue("email", timeout="30s")  # wrong
    jobs.send("email", {}, priority="high")  # wrong
    jobs.worker(concurency=5)  # wrong
    Router(name="email")  # wrong
    jobs.queue("email", rate=10)  # wrong
    jobs.task(concurrency=1)  # wrong
    jobs.limiter("llm", rate=10)  # wrong
    jobs.task(limiters=["llm"])  # wrong
    jobs.limiter("llm", concurrency=1).use(cost="high")  # wrong
    jobs.schedule("s", "@daily", plain)  # wrong
    jobs.where(state="done")  # wrong
    jobs.queue("email", source="sqs")  # wrong
    jobs.task(codec="msgpack")  # wrong
    plain.using(codec=codecs.MessagePack())  # wrong


def composed() -> None:
    first = plain.prepare(1)
    assert_type(jobs.enqueue_workflow(first).result(), str)
    assert_type(jobs.enqueue_workflow([first, first]).result(), list[str])
    assert_type(jobs.enqueue_workflow(Batch([first], on_finish=first)).result(), list[str])
    last = joined.prepare(first.output, [first.output, "given"]).after(first, when="finished")
    assert_type(jobs.enqueue_workflow(last).handle(first).result(), str)
    joined.prepare(first.output, Batch([first]).output)
    plain.prepare(first.output)  # wrong
    joined.prepare(first.output_or_none, [])  # wrong
    joined.prepare("", [last.output])  # wrong
    last.after(first, when="always")  # wrong


@jobs.task
def joined(first: str, rest: list[str]) -> int:
    if rest:
        return plain.prepare(1).output  # wrong
    return joined.prepare(first, [first]).output


def equipped() -> None:
    secret = codecs.Encrypted(codecs.Compressed(), keys=[codecs.Encrypted.new_key()])
    jobs.queue("email", source=Pgmq(notify=True), codec=secret)
    jobs.task(middleware=[middleware.RateLimit(1), middleware.Filter(lambda job: job.id > 1)])
    jobs.on_enqueue(lambda call: {"queue": call.queue})
    with jobs.sink() as sink:
        sink.push_all(plain.prepare(n) for n in range(3))
        sink.push(plain)  # wrong


approved = jobs.signal("approved", Order)


@jobs.task(durable=True)
def durable(order: Order) -> str:
    job = current_job()
    assert_type(plain.step(1, label="a"), str)
    assert_type(awaited.step(order), list[int])
    assert_type(plain.using(key="first").step(1), str)
    assert_type(awaited.using(key=("order", 7), timeout=5).step(order), list[int])
    assert_type(approved.receive(order.id, timeout=timedelta(days=3)), Order)
    assert_type(job.join(plain.prepare(1)), str)
    assert_type(job.join([awaited.prepare(order)], key="all"), list[list[int]])
    assert_type(job.join(plain.prepare(n) for n in range(3)), list[str])
    assert_type(job.join(Batch([plain.prepare(1)])), list[str])
    assert_type(job.now(), datetime)
    job.join([plain.prepare(1), awaited.prepare(order)])
    job.on_failure(awaited.prepare(order))
    job.sleep(timedelta(days=7))
    job.emit(order)

    plain.step("1")  # wrong
    plain.step(1, key="first")  # wrong
    awaited.step(1)  # wrong
    plain.using(key="first").step()  # wrong
    plain.using(key=1.5)  # wrong
    approved.receive(order.id, timeout="3d")  # wrong
    job.join(plain)  # wrong
    job.join([plain.enqueue(1)])  # wrong
    job.on_failure(plain)  # wrong
    job.sleep("7d")  # wrong
    jobs.task(durable="yes")  # wrong
    return awaited.step(order)  # wrong


@router.task(durable=True)
async def durable_on_loop(order: Order) -> None:
    job = current_job()
    assert_type(await plain.astep(1), str)
    assert_type(await awaited.astep(order), list[int])
    assert_type(await plain.using(key=1).astep(1), str)
    assert_type(await awaited.using(key=1).astep(order), list[int])
    assert_type(await approved.areceive(order.id), Order)
    assert_type(await job.ajoin(awaited.prepare(order)), list[int])
    assert_type(await job.ajoin([plain.prepare(1)]), list[str])
    await job.asleep(job.now() + timedelta(days=1))

    await plain.astep("1")  # wrong
    await awaited.using(key=1).astep(1)  # wrong
    await plain.step(1)  # wrong
    await job.ajoin(order)  # wrong
    job.asleep(1)  # wrong


async def signals_and_updates(last_event_id: str | None) -> None:
    assert_type(approved, Signal[Order])
    assert_type(router.signal("ping"), Signal[None])
    assert_type(router.signal("ids", list[int]), Signal[list[int]])
    approved.send(7, Order(7))
    await approved.asend(("eu", 7), Order(7), connection=object())
    router.signal("maybe", Order | None).send(7, None)
    handle = assert_type(durable.enqueue(Order(1)), Handle[str])
    for update in handle.watch(after=3, timeout=1):
        assert_type(update, Update)
    async for update in handle.watch(after=last_event_id):
        assert_type(update.offset, int)
        assert_type(update.as_event(), str)

    approved.send(7, "yes")  # wrong
    approved.send(Order(7), Order(7))  # wrong
    await approved.asend(7, None)  # wrong
    router.signal("ping").send(7, 1)  # wrong
    handle.watch(after=1.5)  # wrong
    await handle.watch()  # wrong
