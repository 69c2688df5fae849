"""Making an app, and declaring its queues, tasks and handlers."""

import asyncio
import inspect
import math
import secrets
import socket
import sys
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum
from importlib import import_module
from urllib.parse import urlsplit

import pytest

from skiplock import (
    DatabaseUnavailable,
    InvalidOption,
    InvalidURL,
    Job,
    MissingExtra,
    Retry,
    RetryAfter,
    Router,
    Skiplock,
    Snooze,
    UsageError,
)


@pytest.fixture
def app(tmp_path):
    app = Skiplock(f"sqlite:///{tmp_path}/jobs.db")
    yield app
    app.close()


@pytest.fixture
def closed_port():
    """A port of our own, on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def welcome(user: int = 0) -> int:
    """Say hello."""
    return user


def handle(job):
    pass


PLACES = {
    "queue 'email'": lambda app, options: app.queue("email", **options),
    "task 'welcome'": lambda app, options: app.task(**options)(welcome),
    "task 'used'": lambda app, options: app.task(welcome, name="used").using(**options),
    "handler of 'email'": lambda app, options: app.handler("email", **options),
    "sending to 'email'": lambda app, options: app.send("email", {}, **options),
    "Router": lambda app, options: Router(**options),
}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"timeout": "30s"},
            "timeout must be a positive number of seconds or a timedelta, got '30s'.",
        ),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"timeout": True}, "timeout must be a positive"),
        ({"timeout": math.nan}, "timeout must be a positive"),
        ({"timeout": math.inf}, "timeout must be at most 100 years"),
        ({"retry": 3}, "retry must be a Retry, such as Retry(attempts=5), got 3."),
        ({"on_timeout": "stop"}, "on_timeout must be 'retry' or 'fail', got 'stop'."),
        ({"retention": timedelta(days=-1)}, "retention must be zero or more seconds"),
        ({"failed_retention": "week"}, "failed_retention must be zero or more seconds"),
        ({"timout": 5}, "unknown option 'timout'. Did you mean 'timeout'?"),
        ({"colour": 5}, "unknown option 'colour'. Options: retry, timeout,"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named_with_its_place(app, tmp_path, options, message):
    for place, declare in PLACES.items():
        with pytest.raises(InvalidOption) as error:
            declare(app, options)
        assert str(error.value).startswith(f"{place}: {message}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 32_768}, "priority must be a whole number from -32,767 to 32,767"),
        ({"priority": 1.5}, "priority must be a whole number"),
        ({"delay": -1}, "delay must be zero or more"),
        ({"delay": datetime(2031, 1, 1, tzinfo=UTC)}, "delay must be zero or more"),
        ({"at": datetime.fromisoformat("2031-01-01")}, "at must be a datetime with a time zone"),
        ({"at": 1_900_000_000}, "at must be a datetime"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "at must be between the years"),
        ({"at": datetime(2031, 1, 1, tzinfo=UTC), "delay": 1}, "delay or at, not both"),
        ({"headers": {"n": 1}}, "headers must be a mapping of strings to strings"),
        ({"headers": {"a": "\ud800"}}, "headers must be plain, valid Unicode"),
        ({"headers": {"a": "x" * 16_384}}, "headers must be at most 16,384 bytes"),
        ({"name": "other"}, "unknown option 'name'"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_wrong_job_option_is_refused(app, options, message):
    for place in ("task 'used'", "sending to 'email'"):
        with pytest.raises(InvalidOption, match=f"^{place}: .*{message}") as error:
            PLACES[place](app, options)
        assert len(str(error.value)) < 250


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda app: Retry(0), "Retry: attempts must be a whole number from 1"),
        (lambda app: Retry(delay=-1), "Retry: delay must be"),
        (lambda app: Retry(factor=0.5), "Retry: factor must be from 1"),
        (lambda app: Retry(jitter=2), "Retry: jitter must be from 0 to 1"),
        (lambda app: Retry(delay=10, max_delay=5), "must not be less than delay"),
        (lambda app: Snooze("1m"), "Snooze: delay must be"),
        (lambda app: RetryAfter(-1), "RetryAfter: delay must be"),
        (lambda app: app.task(welcome, delay=5), "unknown option 'delay'"),
        (lambda app: app.task(welcome, aliases="old"), "aliases must be a list of names"),
        (lambda app: app.task("welcome"), r"task\(name='welcome'\)"),
        (lambda app: app.task(lambda: (yield)), "generator"),
        (lambda app: app.handler("inbox", batch_size=0), "batch_size must be"),
        (lambda app: app.queue("email").override(timout=1), "Did you mean 'timeout'"),
        (lambda app: app.worker(concurrency=0), "worker: concurrency must be"),
        (lambda app: app.worker(queues="email"), "worker: queues must be a list"),
        (lambda app: app.get("7"), "id must be a whole number"),
        (lambda app: app.handle(1).result(timeout=-1), "timeout must be"),
        (lambda app: app.enqueue_many([welcome]), "calls from prepare"),
        (lambda app: Skiplock(app.url, schema="a;b"), "schema must be"),
        (lambda app: Skiplock(app.url, prefix="A-"), "prefix must be"),
        (lambda app: Skiplock(app.url, pool_size=0), "pool_size must be"),
        (lambda app: Skiplock(app.url, notify="no"), "notify must be True or False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_mistake_is_named(app, make, message):
    with pytest.raises(InvalidOption, match=message):
        make(app)


@pytest.mark.parametrize("name", ["", "a b", "a ", "a\0", "a\n", "\ud800", "x" * 129, 7], ids=ascii)
def test_a_name_that_some_database_would_change_is_refused(app, name):
    for use in (
        lambda: app.queue(name),
        lambda: app.send(name, {}),
        lambda: app.send("inbox", {}, task=name),
        lambda: app.task(welcome, name=name),
        lambda: app.task(welcome, queue=name),
    ):
        with pytest.raises(InvalidOption, match="1 to 128 printable characters without spaces"):
            use()


def test_a_string_enum_names_a_queue_by_its_value(app):
    queues = Enum("Queues", {"EMAIL": "email/send"}, type=str)
    assert app.task(welcome, queue=queues.EMAIL).enqueue().get().queue == "email/send"


def test_a_task_is_still_its_function_and_declaring_does_no_io(app, tmp_path):
    @app.task(queue="email")
    async def shout(text: str) -> str:
        return text.upper()

    task = app.task(welcome)
    app.queue("email", timeout=5)
    assert (task(7), asyncio.run(shout("a"))) == (7, "A")
    assert (task.name, task.queue, task.__doc__) == ("welcome", "default", "Say hello.")
    assert inspect.signature(task) == inspect.signature(welcome)
    assert not list(tmp_path.iterdir())


SHOP_EMAIL = """
from __future__ import annotations
from dataclasses import dataclass
from skiplock import Router

router = Router(queue="email", priority=3)

@router.task
def deliver(letter: Letter) -> Letter:
    return Letter(letter.to.upper())

@dataclass
class Letter:
    to: str
"""


def test_a_router_declares_tasks_in_a_module_that_does_not_know_the_app(
    jobs, tmp_path, monkeypatch, request
):
    (tmp_path / "shop_email.py").write_text(SHOP_EMAIL)
    monkeypatch.syspath_prepend(tmp_path)
    email = import_module("shop_email")
    request.addfinalizer(lambda: sys.modules.pop("shop_email"))
    with pytest.raises(UsageError, match=r"jobs.include\(router\)"):
        email.deliver.enqueue(email.Letter("ann"))

    shop = Router()
    shop.include(email.router)
    jobs.include(shop)
    jobs.include(shop)
    late = email.router.task(welcome, priority=9)
    handles = [email.deliver.enqueue(email.Letter("ann")), late.enqueue(7)]
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in handles] == [email.Letter("ANN"), 7]
    assert [(each.get().queue, each.get().priority) for each in handles] == [
        ("email", 3),
        ("email", 9),
    ]


def test_a_router_moves_to_another_app_only_once_the_first_is_closed(app, tmp_path):
    router, other = Router(), Skiplock(f"sqlite:///{tmp_path}/other.db")
    task = router.task(welcome)
    other.include(router)
    with pytest.raises(UsageError, match="already included"):
        app.include(router)
    other.close()
    app.include(router)
    assert app.get(task.enqueue().id).task == "welcome"


def test_only_another_router_can_be_included(app):
    outer, inner = Router(), Router()
    outer.include(inner)
    for wrong in (inner, outer, app, sys):
        with pytest.raises(InvalidOption, match="takes another Router"):
            inner.include(wrong)


@pytest.mark.parametrize("options", [{"name": "welcome"}, {"name": "old"}, {"aliases": ["old"]}])
def test_a_name_clash_says_who_has_the_name(app, options):
    app.task(welcome, aliases=["old"])
    message = rf"{__name__}.welcome already has the name .* name="
    with pytest.raises(InvalidOption, match=message):
        app.task(handle, **options)

    included, outside = Router(), Router()
    app.include(included)
    with pytest.raises(InvalidOption, match=message):
        included.task(handle, **options)
    outside.task(welcome, name="bystander")
    outside.task(handle, **options)
    with pytest.raises(InvalidOption, match=message):
        app.include(outside)
    app.task(welcome, name="bystander")  # The refused router left nothing behind.


def test_an_alias_runs_the_jobs_of_a_former_name(jobs):
    jobs.task(welcome, aliases=["greet"])
    handle = jobs.send("default", {"user": 7}, task="greet")
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == 7


def test_a_handler_shares_its_queue_with_nothing(app):
    app.handler("inbox")(handle)
    app.task(welcome, queue="email")
    with pytest.raises(InvalidOption, match="handle takes every job of that queue"):
        app.handler("inbox")(handle)
    with pytest.raises(InvalidOption, match="handle takes every job of that queue"):
        app.task(welcome, name="other", queue="inbox")
    with pytest.raises(InvalidOption, match="would take the jobs of task 'welcome'"):
        app.handler("email")(handle)


@pytest.mark.parametrize(
    "function", [lambda: 0, lambda job, more: 0, lambda *, job: 0, lambda job, *, more: 0]
)
def test_a_handler_takes_one_argument(app, function):
    with pytest.raises(InvalidOption, match=r"it must take one argument, a Job\[T\]"):
        app.handler("inbox")(function)


@pytest.mark.parametrize(
    ("batch_size", "annotation", "fits"),
    [
        (None, Job, True),
        (None, "Job[int]", True),
        (None, int, False),
        (None, list[Job[int]], False),
        (1, list[Job[int]], True),
        (5, Sequence[Job], True),
        (5, list, True),
        (5, Job[int], False),
        (5, list[int], False),
    ],
    ids=str,
)
def test_a_handler_takes_a_list_only_if_it_has_a_batch_size(app, batch_size, annotation, fits):
    @app.handler("inbox", batch_size=batch_size)
    def receive(argument: annotation, spare=None):
        pass

    if fits:
        sent = app.send("inbox", 1)
        app.worker().run(until_idle=True)
        assert sent.get().state == "completed"
    else:
        with pytest.raises(InvalidOption, match="if, and only if, it has a batch_size"):
            app.worker().run(until_idle=True)


def test_the_url_comes_from_the_environment_or_is_an_error(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SKIPLOCK_URL", raising=False)
    with pytest.raises(InvalidURL, match=r"SKIPLOCK_URL is not set.*sqlite:///jobs.db"):
        Skiplock()
    monkeypatch.setenv("SKIPLOCK_URL", "")
    with pytest.raises(InvalidURL, match=r"sqlite:///jobs.db"):
        Skiplock()
    monkeypatch.setenv("SKIPLOCK_URL", "sqlite:///set.db")
    assert Skiplock().url.endswith("/set.db")
    assert Skiplock("sqlite:///given.db").url.endswith("/given.db")
    with pytest.raises(InvalidURL):
        Skiplock("")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scheme", "package", "extra"),
    [("postgresql", "psycopg", "postgres"), ("mysql", "pymysql", "mysql")],
)
def test_a_missing_driver_names_its_extra(monkeypatch, closed_port, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"skiplock.db.drivers.{scheme}", raising=False)
    app = Skiplock(f"{scheme}://app@127.0.0.1:{closed_port}/shop")
    with pytest.raises(MissingExtra, match=rf"pip install '.\[{extra}\]'"):
        app.send("inbox", {})


PASSWORD = "hunter2"


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
@pytest.mark.parametrize(
    ("user", "query", "password"),
    [
        (f"app:{PASSWORD}", "", None),
        ("app", f"?password={PASSWORD}", None),
        ("app", "", PASSWORD),
        ("app", "", lambda: PASSWORD),
    ],
    ids=["url", "query", "option", "callable"],
)
def test_a_password_is_in_no_error_or_repr(closed_port, caplog, scheme, user, query, password):
    app = Skiplock(f"{scheme}://{user}@127.0.0.1:{closed_port}/shop{query}", password=password)
    task = app.task(welcome)
    # Error trackers record the repr of each frame's variables, ours included.
    shown = [repr(app), app.url, repr(vars(app._database))]
    for use in (task.enqueue, app.migrate, app.worker().run):
        with pytest.raises(DatabaseUnavailable, match=f"127.0.0.1:{closed_port}/shop") as error:
            use()
        shown += traceback.format_exception(error.value)
        shown += [repr(frame.f_locals) for frame, _ in traceback.walk_tb(error.tb.tb_next)]
    assert PASSWORD not in "".join([*shown, caplog.text])


def test_a_password_of_the_wrong_type_is_refused_without_being_shown(closed_port):
    with pytest.raises(InvalidOption, match="password") as error:
        Skiplock(f"postgresql://app@127.0.0.1:{closed_port}/shop", password=PASSWORD.encode())
    assert PASSWORD not in str(error.value)


@pytest.mark.only("postgresql", "mysql")
def test_a_callable_password_is_asked_at_each_connect(make_app, url):
    asked = []
    app = make_app(password=lambda: asked.append(1) or urlsplit(url).password or "")
    assert not asked
    app.send("inbox", 1)
    before = len(asked)
    app.send("inbox", 2)
    assert len(asked) == before > 0
    app.close()
    app.send("inbox", 3)
    assert len(asked) == before + 1


@pytest.mark.only("mysql")
def test_a_rotated_password_is_picked_up(make_app, url, sql, request):
    parts, user = urlsplit(url), f"skiplock_{secrets.token_hex(4)}"
    sql(f"CREATE USER {user} IDENTIFIED BY 'first-pässword'")
    request.addfinalizer(lambda: sql(f"DROP USER {user}"))
    sql(f"GRANT ALL ON {parts.path[1:]}.* TO {user}")
    current = "first-pässword"
    address = parts._replace(netloc=f"{user}:stale@{parts.hostname}:{parts.port}").geturl()
    app = make_app(address, password=lambda: current)
    sent = app.send("inbox", 1)

    sql(f"ALTER USER {user} IDENTIFIED BY 'second'")
    app.close()
    with pytest.raises(DatabaseUnavailable, match="Access denied") as error:
        sent.get()
    assert current not in str(error.value)
    current = "second"
    assert sent.get().data == 1
