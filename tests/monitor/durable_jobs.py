"""Durable jobs in each state that an operator may meet."""

from contextlib import suppress
from itertools import count

import msgspec

from skiplock import Fail, Retry, StepFailed, current_job

MARKUP = "<img src=x>\x1b[2J"
CARD, TICKET, CODE = "4242-4242-4242", "ticket-98765", "code-55555"


class Approval(msgspec.Struct):
    ok: bool
    code: str = ""


def drain(jobs, **options):
    """With one slot, a waiting function is parked at once."""
    jobs.worker(concurrency=1, **options).run(until_idle=True)


def awaiting_approval(jobs, **options):
    """A job that has made each kind of call, and waits for a signal with a secret key."""
    approved = jobs.signal("approved", Approval, secret=["code"])

    @jobs.task(name="charge", secret=["card"], retry=Retry(2, delay=0))
    def charge(card: str, note: str) -> str:
        if current_job().attempt == 1:
            raise OSError(f"{card} was declined {note}")
        return f"receipt of {card}"

    @jobs.task(name="pack")
    def pack(item: int) -> int:
        return -item

    @jobs.task(name="refuse")
    def refuse() -> None:
        raise Fail("no stock")

    @jobs.task(name="order", durable=True, secret=["ticket"], **options)
    def order(ticket: str) -> bool:
        job = current_job()
        job.on_failure(pack.prepare(0))
        job.emit({"text": charge.step(CARD, MARKUP), "password": "hunter22"})
        with suppress(StepFailed):
            refuse.step()
        job.sleep(0)
        job.join([pack.prepare(1), pack.prepare(2)])
        return approved.receive(ticket).ok

    handle = order.enqueue(TICKET)
    drain(jobs)
    return handle


def diverged(jobs):
    """A job whose result is 0 with the recorded call, and more with a new one."""
    clock = count()

    @jobs.task(name="stamp", secret=["card"])
    def stamp(at: int, card: str, note: str) -> int:
        return at

    @jobs.task(name="unsteady", durable=True, retry=Retry(2, delay=0))
    def unsteady() -> int:
        at = stamp.step(next(clock), CARD, MARKUP)
        if current_job().attempt == 1:
            raise OSError("crash")
        return at

    handle = unsteady.enqueue()
    drain(jobs)
    return handle


def undone(jobs):
    """Three failed jobs: a step that was cleaned up after, a compensated job and a plain one."""

    @jobs.task(name="ship")
    def ship() -> None:
        raise Fail("lost")

    @jobs.task(name="refund")
    def refund() -> None: ...

    @jobs.task(name="saga", durable=True)
    def saga() -> None:
        current_job().on_failure(refund.prepare())
        raise Fail("lost")

    step = ship.prepare()
    workflow = jobs.enqueue_workflow(refund.prepare().after(step, when="failed"))
    handles = workflow.handle(step), saga.enqueue(), ship.enqueue()
    drain(jobs)
    return workflow, *handles
