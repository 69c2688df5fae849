"""A replay that makes other calls than the run before it."""

import asyncio
import random
from itertools import count
from typing import Any

import pydantic
import pytest
from pydantic import BaseModel

from skiplock import Fail, Retry, current_job
from skiplock.codecs import Encrypted
from skiplock.store.durable import waits
from skiplock.testing import Kit

AT_ONCE = Retry(50, delay=0)


def crash_once():
    if current_job().attempt == 1:
        raise OSError("crash")


@pytest.mark.parametrize(("use", "result", "charges"), [("recorded", 0, [0]), ("new", 3, [0, 3])])
def test_changed_arguments_block_the_job_until_an_operator_resolves_it(
    jobs, style, drain, store, use, result, charges
):
    charged, clock = [], count()

    @jobs.task
    def charge(at: int) -> int:
        charged.append(at)
        return at

    @style.durable(retry=AT_ONCE)
    async def function() -> int:
        receipt = await style.step(charge, next(clock))
        crash_once()
        return receipt

    handle = function.enqueue()
    assert not handle.resolve(use)
    assert drain() == {"retried": 1, "diverged": 1}
    assert drain() == {"diverged": 1}  # Each new worker may have other code.
    [wait] = store(waits.read, handle.id)
    assert (wait.title, wait.arguments(jobs._database.codebook)) == (
        "step charge",
        ({"at": 0}, {"at": 2}),
    )
    assert (handle.get().state, charged) == ("blocked", [0])
    assert handle.resolve(use)
    drain()
    assert (handle.result(0), charged) == (result, charges)


def test_a_reordered_loop_gives_no_customer_anothers_receipt(jobs, style, drain):
    @jobs.task
    def charge(customer: str) -> str:
        return f"receipt of {customer}"

    @style.durable(retry=AT_ONCE)
    async def function() -> dict[str, str]:
        customers = "abc" if current_job().attempt == 1 else "cbad"
        receipts = {customer: await style.step(charge, customer) for customer in customers}
        crash_once()
        return receipts

    handle = function.enqueue()
    drain()
    assert handle.result(0) == {customer: f"receipt of {customer}" for customer in "abcd"}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("annotation", [set[int], dict[str, int], Any])
def test_the_order_of_a_set_or_a_dict_changes_no_idempotency_key(jobs, drain, annotation):
    keys, model = [], pydantic.create_model("Basket", items=(annotation, ...))

    @jobs.task
    async def charge(basket: model) -> None:
        keys.append(current_job().idempotency_key)
        if len(keys) == 1:
            await asyncio.sleep(30)

    @jobs.task(durable=True, retry=AT_ONCE)
    async def function() -> None:
        numbers = [8, 0] if keys else [0, 8]  # They collide in a set, so the first comes first.
        items = set(numbers) if annotation == set[int] else {str(n): n for n in numbers}
        async with asyncio.timeout(None if keys else 0.2):
            await charge.astep(model(items=items))

    handle = function.enqueue()
    drain()
    assert (handle.get().state, len(keys), len(set(keys))) == ("completed", 2, 1)


def test_a_compensation_with_changed_arguments_is_not_added_twice(jobs, drain):
    refunds, clock = [], count()

    @jobs.task
    def refund(at: int) -> None:
        refunds.append(at)

    @jobs.task(durable=True, retry=Retry(2, delay=0))
    def function() -> None:
        current_job().on_failure(refund.prepare(next(clock)))
        raise OSError("crash")

    handle = function.enqueue()
    assert drain() == {"retried": 1, "diverged": 1}
    handle.cancel()
    drain()
    assert refunds == [0]


@pytest.mark.only("sqlite")
def test_a_deploy_may_add_drop_rename_and_key_steps_and_add_fields(make_app):
    ran = []

    class Order(BaseModel):
        id: int

    class LaterOrder(Order):
        note: str = ""

    def noting(name):
        def task(order):
            ran.append(name)
            return name

        return task

    def declare(app, name, kind, **options):
        task = noting(name)
        task.__annotations__ = {"order": kind}
        return app.task(task, name=name, **options)

    old, new = make_app(), make_app()
    before = [declare(old, name, Order) for name in ("dropped", "renamed", "keyed", "kept")]
    after = [
        declare(new, "added", LaterOrder),
        declare(new, "new_name", LaterOrder, aliases=["renamed"]),
        declare(new, "keyed", LaterOrder).using(key="one"),
        declare(new, "kept", LaterOrder),
    ]
    for app, tasks, kind in ((old, before, Order), (new, after, LaterOrder)):

        def function(tasks=tasks, kind=kind, go=app.signal("go")):  # noqa: B008
            results = [task.step(kind(id=1)) for task in tasks]
            go.receive(1)
            return results

        app.task(lambda function=function: function(), name="function", durable=True)

    handle = old.send("default", {}, task="function")
    old.worker(concurrency=1).run(until_idle=True)
    new._registry.signals["go"].send(1, None)
    new.worker(concurrency=1).run(until_idle=True)
    assert handle.result(0) == ["added", "renamed", "keyed", "kept"]
    assert ran == ["dropped", "renamed", "keyed", "kept", "added"]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("seed", range(6))
def test_any_interleaving_of_branches_and_crashes_replays_to_the_same_result(jobs, drain, seed):
    """Random trees of branches, whose steps end in a new order and crash at random in each run."""
    shapes, chance, ran, values = random.Random(seed), random.Random(-seed), [], {}

    def tree(depth, path):
        return [
            [tree(depth - 1, f"{path}/{n}.{k}") for k in range(3)]
            if depth and shapes.random() < 0.5
            else shapes.choice([f"{path}/{n}", "the same"])
            for n in range(3)
        ]

    @jobs.task
    async def work(label: str, token: str = "") -> str:
        await asyncio.sleep(chance.random() / 200)
        ran.append(label)
        return label.upper()

    async def run(branch, path=""):
        results = []
        for n, part in enumerate(branch):
            if isinstance(part, list):
                parts = (run(each, f"{path}/{n}.{k}") for k, each in enumerate(part))
                results.append(await asyncio.gather(*parts))
                continue
            token = "" if part == "the same" else str(current_job().uuid())
            assert values.setdefault((path, n), token) == token
            results.append(await work.astep(part, token))
            current_job().emit(part)
            if current_job().attempt < 8 and chance.random() < 0.15:
                raise OSError("crash")
        return results

    def expected(part):
        return [expected(each) for each in part] if isinstance(part, list) else part.upper()

    def labels(part):
        return [x for each in part for x in labels(each)] if isinstance(part, list) else [part]

    plan = [[tree(2, "a"), tree(1, "b")]]

    @jobs.task(durable=True, retry=AT_ONCE)
    async def function() -> list:
        return await run(plan)

    handle = function.enqueue()
    counts = drain()
    assert handle.result(0) == expected(plan)
    assert counts["retried"] > 0
    assert sorted(ran) == sorted(labels(plan))
    assert sorted(u.value for u in handle.watch() if u.kind == "value") == sorted(labels(plan))


@pytest.mark.only("sqlite")
def test_the_kit_moves_through_waits_and_proves_that_a_function_replays(make_app):
    jobs, runs, clock = make_app(), [], count()
    approved = jobs.signal("approved", bool)

    @jobs.task
    def work(n: int) -> int:
        return n

    @jobs.task(durable=True)
    def sound() -> float:
        job = current_job()
        runs.append(began := job.now())
        work.step(1)
        job.sleep(0.5)
        approved.receive(work.step(2))
        job.sleep(3600)
        return (job.now() - began).total_seconds()

    @jobs.task(durable=True)
    def unsound() -> None:
        work.step(next(clock))

    with Kit(jobs, replay=True) as kit:
        handle = sound.enqueue()
        kit.run_for(60)
        approved.send(2, True)
        kit.run_for(7200)
        assert 3660 <= handle.result(0) < 3690
        assert len(runs) == 9
        unsound.enqueue()
        with pytest.raises(AssertionError, match=r"step work with {'n': 0}, and then .* {'n': 1}"):
            kit.drain()


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("change", ["rename", "new key", "larger join"])
def test_a_deploy_makes_no_keyed_step_join_or_compensation_again(make_app, change):
    ran = []

    def release(is_new):
        keys = [bytes([1] * 32)] * (is_new and change == "new key") + [bytes(32)]
        jobs, is_renamed = make_app(), is_new and change == "rename"
        named = {"name": "bill", "aliases": ["charge"]} if is_renamed else {}

        @jobs.task(codec=Encrypted(keys=keys), **named)
        def charge(what: str) -> None:
            ran.append(what)

        @jobs.task
        def mail() -> None: ...

        @jobs.task(durable=True)
        def function() -> None:
            job, more = current_job(), [mail.prepare()] * (is_new and change == "larger join")
            job.on_failure(charge.prepare("refund"))
            charge.using(key="deposit").step("keyed")
            job.join([charge.prepare("joined"), *more])
            go.receive(1)
            raise Fail("no stock")

        go = jobs.signal("go")
        return jobs, function, go

    jobs, function, _ = release(False)
    handle = function.enqueue()
    jobs.worker(concurrency=1).run(until_idle=True)
    jobs, _, go = release(True)
    go.send(1, None)
    jobs.worker(concurrency=1).run(until_idle=True)
    if change == "larger join":
        assert (handle.get().state, ran) == ("blocked", ["keyed", "joined"])
    else:
        assert (handle.get().state, ran) == ("failed", ["keyed", "joined", "refund"])


@pytest.mark.only("sqlite")
def test_a_resolution_gives_no_unchanged_call_anothers_result_and_holds_for_no_later_deploy(
    jobs, drain
):
    charged, release = [], [0]
    go = jobs.signal("go")

    @jobs.task
    async def charge(who: str, amount: int) -> str:
        charged.append(who)
        return f"receipt of {who}"

    @jobs.task(durable=True)
    async def function() -> None:
        if release[0] == 2:
            await charge.astep("fee", 1)
        amounts = {"ann": 100 if release[0] else 1, "bob": 1}
        order = sorted(amounts, reverse=not release[0])
        receipts = await asyncio.gather(*(charge.astep(who, amounts[who]) for who in order))
        assert receipts == [f"receipt of {who}" for who in order]
        for _ in range(3):
            await go.areceive(1)

    def wake(number):
        release[0] = number
        go.send(1, None)
        return drain()

    handle = function.enqueue()
    drain()
    assert wake(1) == {"diverged": 1}
    handle.resolve("recorded")
    assert drain() == wake(1) == {"parked": 1}
    assert wake(2) == {"diverged": 1}
    assert charged == ["bob", "ann"]
