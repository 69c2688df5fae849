"""Jobs that report the tenant, the language and the time zone in which they run."""

from contextvars import ContextVar

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection
from django.utils import timezone, translation
from django_tenants.utils import schema_context, tenant_context
from shop.api import task
from shop.models import Note

from customers.models import Customer
from skiplock import Fail, Transaction, current_job
from skiplock.integrations.django import jobs

plan = ContextVar("plan", default=None)


def as_customer(schema):
    """This makes a query, and sets state both on the connection and in the context."""
    token = plan.set(f"plan of {schema}")
    with tenant_context(Customer.objects.get(schema_name=schema)):
        yield
    plan.reset(token)


if settings.PROPAGATES:
    jobs.propagate("tenant", lambda: connection.schema_name, schema_context)
    jobs.propagate("language", translation.get_language, translation.override)
    jobs.propagate("timezone", timezone.get_current_timezone_name, timezone.override)
    jobs.propagate("customer", lambda: connection.schema_name, as_customer)


def schema():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        return cursor.fetchone()[0]


def active():
    return f"{translation.get_language()} {timezone.get_current_timezone_name()} {plan.get()}"


def write(label, seen=None):
    Note.objects.create(text=f"{label}: {seen or active()}")


async def awrite(label):
    await sync_to_async(write)(label, active())


@jobs.task
def plain(label: str) -> None:
    write(label)


@jobs.task
async def asynchronous(label: str) -> None:
    await awrite(label)


@jobs.task
def plain_atomic(label: str, db=Transaction()) -> None:
    write(label)


@jobs.task
async def async_atomic(label: str, db=Transaction()) -> None:
    await awrite(label)


@jobs.task(executor="process")
def child(label: str) -> None:
    write(label)


STEPS = plain, asynchronous, plain_atomic, async_atomic


@jobs.task(durable=True)
def plain_function(label: str) -> None:
    for step in STEPS:
        step.step(f"{label} step {step.name}")


@jobs.task(durable=True)
async def async_function(label: str) -> None:
    current_job().on_failure(plain.prepare(f"{label} undone"))
    for step in STEPS:
        await step.astep(f"{label} step {step.name}")
    await current_job().ajoin(plain.prepare(f"{label} joined"))
    raise Fail("to run the compensation")


@task
def standard(label):
    write(label)


@task
async def astandard(label):
    await awrite(label)


ALL = *STEPS, child, plain_function, async_function, standard, astandard


def report_and_leave_state():
    seen = f"{schema()} {connection.schema_name} {active()}"
    connection.set_schema("a")
    translation.activate("fr")
    timezone.activate("Europe/Paris")
    schema()
    return seen


@jobs.task
def careless() -> str:
    return report_and_leave_state()


@jobs.task
def careless_without_a_query() -> None:
    connection.set_schema("a")


@jobs.task
async def acareless() -> str:
    assert connection.schema_name == "public"
    connection.set_schema("a")
    return await sync_to_async(report_and_leave_state)()


@jobs.task(executor="process")
def careless_child() -> str:
    return report_and_leave_state()


@jobs.task(durable=True)
def careless_function() -> str:
    return careless.step()


@jobs.task(durable=True)
async def acareless_function() -> str:
    return await careless.astep()
