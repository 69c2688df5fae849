from datetime import timedelta
from zoneinfo import ZoneInfo

from skiplock import Inject, Retry, Skiplock, Transaction, current_job
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from shop.database import DATABASE_URL, Charge, Order, SessionLocal
from shop.mail import Mailer, get_mailer

ZONE = ZoneInfo("Europe/Berlin")
OWNER = "owner@example.com"

# Alembic creates the tables, in migrations/versions/0002_jobs.py.
jobs = Skiplock(DATABASE_URL, auto_migrate=False)

# Over all workers together, so that one customer's burst leaves room for the others.
jobs.queue("billing", group_concurrency=2)


@jobs.task(queue="email", retry=Retry(attempts=5, delay=60))
async def send_email(
    to: str, text: str, mailer: Mailer = Inject(get_mailer, scope="worker")
) -> None:
    await mailer.send(to, text)


@jobs.task(queue="billing", group=lambda customer: customer)
def charge(order_id: int, customer: str, db: Session = Transaction(SessionLocal)) -> None:
    # These writes commit with the job, so no crash or retry can charge an order twice.
    order = db.get_one(Order, order_id)
    day = current_job().created_at.astimezone(ZONE).date()
    db.add(Charge(order_id=order.id, cents=order.cents, day=day))
    send_email.using(connection=db).enqueue(customer, f"Order {order.id} is paid.")


@jobs.task
def report(db: Session = Transaction(SessionLocal)) -> None:
    # The tick, and not the clock, so that a report that runs late is still about the right day.
    tick = current_job().tick
    assert tick is not None
    day = tick.date() - timedelta(days=1)
    cents = db.scalar(select(func.sum(Charge.cents)).where(Charge.day == day)) or 0
    send_email.using(connection=db).enqueue(OWNER, f"Sales on {day}: {cents / 100:.2f} EUR")


jobs.schedule("daily-report", "0 7 * * *", report.prepare(), tz=ZONE)


# A request waits for this, so a quote that has not started by then is of no use to anyone.
@jobs.task(queue="quotes", expires=10)
def quote_shipping(grams: int) -> int:
    return 490 + 100 * (grams // 1000)


signed = jobs.signal("signed", str)


# While it waits for the signature, this job is only rows in the database, and survives a deploy.
@jobs.task(durable=True)
async def deliver(order_id: int, customer: str) -> str:
    job = current_job()
    job.emit("Packing")
    await send_email.astep(customer, f"Order {order_id} is on its way.")
    job.emit("On its way")
    name = await signed.areceive(order_id, timeout=timedelta(days=14))
    return f"Signed for by {name}"
