"""Workflows with clean-up steps, such as a refund that runs only if shipping fails."""

import asyncio

import pytest

from skiplock import Batch, Fail, UsageError
from tests.support.waiting import until


class Shop:
    def __init__(self, jobs):
        self.jobs, self.ran, self.shipping = jobs, [], "works"

        @jobs.task
        def note(what: str, after: str | None = None) -> str:
            self.ran.append(what)
            return what

        @jobs.task
        async def ship(paid: str) -> str:
            if self.shipping == "fails":
                raise Fail("no stock")
            self.ran.append("ship")
            if self.shipping == "hangs":
                await asyncio.sleep(60)
            return "ship"

        self.note, self.ship = note, ship

    def steps(self, **options):
        paid = self.note.prepare("pay")
        shipped = self.ship.using(**options).prepare(paid.output)
        return [shipped, self.note.prepare("refund", paid.output).after(shipped, when="failed")]

    def drain(self):
        self.jobs.worker().run(until_idle=True)


@pytest.fixture
def shop(jobs):
    return Shop(jobs)


def test_a_clean_up_step_that_was_not_needed_gives_none(jobs, shop):
    @jobs.task
    def order() -> list[str | None]:
        return [step.output for step in shop.steps()]

    workflow, continued = jobs.enqueue_workflow(shop.steps()), order.enqueue()
    shop.drain()
    assert workflow.result(0) == continued.result(0) == ["ship", None]
    assert "refund" not in shop.ran


@pytest.mark.parametrize("cleanup", [True, False])
def test_a_cancel_runs_the_clean_up_steps_and_those_that_need_them(jobs, shop, cleanup):
    shop.shipping = "hangs"
    shipped, refunded = shop.steps()
    apology = shop.note.prepare("apologise", refunded.output)
    review = shop.note.prepare("review").after(shipped, when="finished")
    workflow = jobs.enqueue_workflow([apology, review])
    with jobs.worker():
        until(lambda: "ship" in shop.ran)
        assert workflow.cancel(cleanup=cleanup)
        assert workflow.join(20).state == "cancelled"
    assert shop.ran == ["pay", "ship", *["refund", "apologise"] * cleanup]


def test_a_cancel_before_the_payment_refunds_nothing(jobs, shop):
    workflow = jobs.enqueue_workflow(shop.steps())
    workflow.cancel()
    shop.drain()
    assert (workflow.get().state, shop.ran) == ("cancelled", [])
    workflow.retry()
    shop.drain()
    assert workflow.result(0) == ["ship", None]


def test_a_cancelled_batch_calls_on_failure(jobs, shop):
    note = shop.note.prepare
    batch = Batch([note("a")], on_failure=note("alert"), on_success=note("announce"))
    workflow = jobs.enqueue_workflow(batch)
    workflow.cancel()
    shop.drain()
    assert (workflow.get().state, shop.ran) == ("cancelled", ["alert"])


@pytest.mark.parametrize("how", ["workflow", "selection", "redrive"])
def test_a_refunded_order_is_not_shipped_by_a_retry_unless_forced(jobs, shop, how):
    shop.shipping = "fails"
    workflow = jobs.enqueue_workflow(shop.steps(dead_letter="dead" if how == "redrive" else None))
    shop.drain()
    shop.shipping = "works"
    again = {
        "workflow": workflow.retry,
        "selection": jobs.where(state="failed").retry,
        "redrive": jobs.where(queue="dead").redrive,
    }[how]
    with pytest.raises(UsageError, match="force=True"):
        again()
    shop.drain()
    assert (workflow.get().state, shop.ran) == ("failed", ["pay", "refund"])
    assert again(force=True) == 1
    shop.drain()
    assert shop.ran == ["pay", "refund", "ship"]
