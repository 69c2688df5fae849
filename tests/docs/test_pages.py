"""The manual: its examples run on SQLite, its links resolve, and its API page matches the code."""

import ast
import doctest
import inspect
import itertools
import re
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent
from types import ModuleType
from typing import NamedTuple

import pytest
from prometheus_client import REGISTRY
from starlette.testclient import TestClient

from skiplock import AsyncTask, Handle, Skiplock, Task, Workflow
from skiplock.testing import Kit

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

# Blocks that are only compiled, by their page and some of their text.
NOT_RUN = {
    ("databases.md", "password=token"): "needs PostgreSQL",
    ("django.md", ""): "needs a Django project, as in test_django.py",
    ("django-admin.md", ""): "needs a Django project, as in test_django_admin.py",
    ("pgmq.md", 'source="pgmq"'): "needs PostgreSQL",
    ("sql.md", ""): "test_plain_sql.py has this page",
    ("workers.md", "jobs.worker().run()"): "blocks for ever",
}
# Pages that a reader types in, and that therefore get no prelude.
WHOLE = ("README.md", "quick-start.md")

PRELUDE = """
import os
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import httpx2 as httpx
import pytest
from fastapi import FastAPI
from flask import Flask
from sqlalchemy import create_engine
from sqlalchemy.orm import Session, sessionmaker

from skiplock import *
from skiplock.middleware import *

@dataclass
class Order:
    id: int = 7
    url: str = "/orders/7"

Card = Email = Image = Page = Receipt = Summary = Webhook = Order
Mailer = BadImage = type("Anything", (Exception,), {})
statsd, celery_app, pager = MagicMock(), MagicMock(), AsyncMock()
shrink = render = write = str

url = "sqlite:///jobs.db"
jobs = Skiplock(url)
app = FastAPI()
engine = create_engine(jobs.url)
SessionLocal = sessionmaker(engine)
session = SessionLocal()

order = card = Order()
ids, users, urls, images, rows, pages = [1, 2], [1, 2], ["/a", "/b"], [order], [order], [order]
user_id = order_id = customer_id = account_id = 7
site = export = region = new_text = "text"
total = amount = Decimal("9.50")
yesterday, new_time = datetime.now(UTC) - timedelta(1), datetime.now(UTC) + timedelta(1)

@jobs.task
def welcome(user_id: int) -> None: ...

@jobs.task
def charge(order: Order | int) -> None: ...

@jobs.task
def receipt(order_id: int) -> None: ...
"""

# What only one page assumes.
SETTINGS = {
    "codecs.md": """
        from skiplock.codecs import Encrypted
        os.environ["JOB_KEYS"] = Encrypted.new_key()
    """,
    "board.md": 'order, card = 7, "4000"',
    "durable.md": """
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
    """,
    "duplicates.md": """
        request_id = "a1"
        remind = jobs.task(name="remind")(lambda user_id, text: None)
    """,
    "fastapi.md": """
        from skiplock.integrations.fastapi import install
        DIGEST = Email()
        def tidy(job): ...
    """,
    "managing.md": 'jobs.send("renders", 1)',
    "middleware.md": 'request_id = ContextVar("request_id", default="a1")',
    "progress.md": "rows, handle = 3, welcome.enqueue(7)",
    "schedules.md": """
        user = SimpleNamespace(id=7, cron="@daily", zone="Europe/Paris")
        report = receipt
    """,
    "testing.md": """
        def FakeMailer():
            return SimpleNamespace(sent=[])
        def get_mailer(): ...
        @jobs.task
        def welcome(user_id: int, mailer=Inject(get_mailer)) -> None:
            mailer.sent.append(user_id)
        @jobs.task(durable=True)
        def trial(user_id: int) -> None:
            current_job().sleep(timedelta(days=14))
            receipt.step(user_id)
        sign_up = welcome.using(delay=timedelta(days=1)).enqueue
        jobs.schedule("report", "0 8 * * *", receipt.prepare(7))
    """,
    "transactions.md": """
        from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column
        class Base(MappedAsDataclass, DeclarativeBase): ...
        class Ledger(Base):
            __tablename__ = "ledger"
            id: Mapped[int] = mapped_column(primary_key=True)
            receipt: Mapped[str] = ""
        Base.metadata.create_all(engine)
        order, gateway = Ledger(1), SimpleNamespace(charge=str)
    """,
    "workflows.md": """
        send, verdicts = welcome, [True]
        announce = alert = jobs.task(name="announce")(lambda: None)
        sitemap, link_to = lambda site: urls, lambda export: ""
        @jobs.task
        def judge(page: Page) -> bool: ...
        @jobs.task
        def merge(summary: Summary, page: Page) -> Summary: ...
    """,
}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    @property
    def is_exempt(self):
        return any(self.page == page and text in self.text for page, text in NOT_RUN)

    def parse(self):
        """With the page's own line numbers, for tracebacks."""
        return ast.parse("\n" * self.line + self.text, PAGES[self.page])


def blocks_of(page):
    text = PAGES[page].read_text()
    return [
        Block(page, text.count("\n", 0, found.start(3)), found[2], dedent(found[3]))
        for found in FENCED.finditer(text)
        if found[2] in ("python", "pycon")
    ]


def functions(tree):
    return [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


class Reader:
    """Runs a page's blocks in order, in one module, which starts anew when a task is redefined."""

    def __init__(self, page, stack):
        self.page, self.stack, self.names, self.arguments = page, stack, None, {}

    def read(self, block):
        if block.language == "pycon":
            parser, report = doctest.DocTestParser(), []
            session = parser.get_doctest(block.text, {}, self.page, self.page, block.line)
            assert not doctest.DocTestRunner().run(session, out=report.append).failed, report
            return
        tree = block.parse()
        defined = [node.name for node in functions(tree)]
        if self.names is None or any(map(self.task, defined)) or "install(" in block.text:
            self.begin(defined)
        self.execute(tree, PAGES[self.page])
        for name in defined:
            if name.startswith("test_"):
                self.run_test(self.names[name])
        if "install(" in block.text:
            with TestClient(self.names["app"]):
                pass
        elif self.page not in WHOLE:
            self.work(filter(None, map(self.task, defined)))

    def task(self, name):
        found = self.names.get(name)
        return found if isinstance(found, Task | AsyncTask) else None

    def begin(self, defined):
        sys.modules["shop"] = module = ModuleType("shop")
        self.names = vars(module)
        if self.page == "README.md":
            self.names["__name__"] = "__main__"
        if self.page not in WHOLE:
            tree = ast.parse(PRELUDE + dedent(SETTINGS.get(self.page, "")))
            last = {node.name: node for node in functions(tree) if node.name not in defined}
            replaced = set(functions(tree)) - set(last.values())
            tree.body = [node for node in tree.body if node not in replaced]
            self.execute(tree, "<prelude>")
            self.arguments = dict(self.names)
            self.stack.callback(self.names["engine"].dispose)
            self.stack.callback(self.names["session"].close)

    def execute(self, tree, filename):
        """A body of `...` returns a value of the type that it promises."""
        for node in functions(tree):
            if ast.unparse(node.body) == "..." and isinstance(node.returns, ast.Name):
                value = ast.Return(ast.Call(node.returns, [], []))
                node.body = [ast.fix_missing_locations(ast.copy_location(value, node))]
        exec(compile(tree, filename, "exec"), self.names)

    def run_test(self, test):
        options = test.pytestmark[0].kwargs if hasattr(test, "pytestmark") else {}
        with Kit(self.names["jobs"], **options) as kit:
            test(kit)

    def work(self, tasks):
        """Call each new task, if the prelude has names for its arguments, and run every job."""
        jobs = self.names["jobs"]
        self.names["session"].commit()
        for task in tasks:
            parameters = inspect.signature(task).parameters.values()
            needed = [p.name for p in parameters if p.default is p.empty]
            if self.arguments.keys() >= set(needed):
                task.enqueue(*(self.arguments[name] for name in needed))
        if jobs.where(state="ready").count():
            jobs.worker().run(until_idle=True)
        assert not [error.traceback or error for job in jobs.where() for error in job.errors]


@pytest.fixture
def reader(page, tmp_path, monkeypatch):
    """Every app gets an SQLite file, and a worker runs while a result is waited for."""
    numbers, make = itertools.count(), Skiplock.__init__

    def on_sqlite(jobs, url=None, **options):
        if page not in WHOLE:
            url = f"sqlite:///{tmp_path}/{next(numbers)}.db"
        make(jobs, url, **options)
        stack.callback(jobs.close)
        jobs.migrate()

    def with_worker(result):
        def wait(self, timeout=10):
            with reader.names["jobs"].worker():
                return result(self, timeout)

        return wait

    def register(collector, register=REGISTRY.register):
        register(collector)
        stack.callback(REGISTRY.unregister, collector)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOB_KEYS", "")
    monkeypatch.setitem(sys.modules, "shop", None)
    monkeypatch.setattr(Skiplock, "__init__", on_sqlite)
    monkeypatch.setattr(REGISTRY, "register", register)
    for waiter in (Handle, Workflow):
        monkeypatch.setattr(waiter, "result", with_worker(waiter.result))
    with ExitStack() as stack:
        yield (reader := Reader(page, stack))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)])
def test_the_examples_run(page, reader):
    for block in blocks_of(page):
        if block.is_exempt:
            compile(block.parse(), page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        else:
            reader.read(block)


def test_each_exemption_is_of_a_block():
    for page, text in NOT_RUN:
        assert any(text in block.text for block in blocks_of(page)), (page, text)


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them: a heading that is repeated gets a number."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(path), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        numbered = itertools.chain([slug], (f"{slug}-{n}" for n in itertools.count(1)))
        found.add(next(anchor for anchor in numbered if anchor not in found))
    return found


def links(path):
    without_code = re.sub(r"`[^`\n]*`", "", prose(path))
    return [link for link in re.findall(r"]\(([^)\s]+)\)", without_code) if "://" not in link]


def test_every_link_resolves():
    others = [ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *ROOT.glob("examples/*/*.md")]
    known = {path: anchors(path) for path in [*PAGES.values(), *others]}
    broken = []
    for path in known:
        for link in links(path):
            file, _, anchor = link.partition("#")
            target = (path.parent / file).resolve() if file else path
            if not target.exists() or (anchor and anchor not in known.get(target, ())):
                broken.append(f"{path.relative_to(ROOT)}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    assert {f"docs/{page}" for page in PAGES if page != "README.md"} <= set(
        links(PAGES["README.md"])
    )


class Entry(NamedTuple):
    """A name on the API page. `owner` is its class, if it is a member."""

    owner: str | None
    name: str
    parameters: str
    has_twin: bool | None = None


def entries(section):
    def spans(text):
        return re.findall(r"`(\w+)(\(.*?\))?`", text)

    owners, columns = [], []
    for line in section.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("### "):
            owners = [name for name, _ in spans(line)]
            yield from (Entry(None, *span) for span in spans(line))
        elif cells and cells[0] in ("Name", "Member"):
            columns = cells
        elif cells and columns[0] == "Member":
            for owner, span in itertools.product(owners, spans(cells[0])):
                yield Entry(owner, *span, has_twin=bool(cells[1]))
        elif cells:
            members = spans(cells[1]) if "Members" in columns else []
            for span in spans(cells[0]):
                yield Entry(None, *span)
                yield from (Entry(span[0], *member) for member in members)


_, *_parts = re.split(r"^## `(.*)`$", PAGES["api.md"].read_text(), flags=re.MULTILINE)
API = {name: list(entries(text)) for name, text in zip(_parts[::2], _parts[1::2], strict=True)}
# Modules whose __all__ is for Skiplock's other modules.
INTERNAL = ("db", "model", "monitor", "worker")


def test_the_api_page_has_every_public_module():
    source = Path(find_spec("skiplock").origin).parent
    exporting = {
        ".".join(path.relative_to(source.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in source.rglob("*.py")
        if path.relative_to(source).parts[0] not in INTERNAL and "\n__all__ = " in path.read_text()
    }
    assert exporting <= API.keys()


@pytest.mark.parametrize("name", API)
def test_the_api_page_has_what_a_module_exports(name):
    module = import_module(name)
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == name]
    exported = {key for key in getattr(module, "__all__", own) if f"{name}.{key}" not in API}
    assert {entry.name for entry in API[name] if not entry.owner} == exported


# Django's names cannot be imported without a project.
@pytest.mark.parametrize("name", [name for name in API if "django" not in name])
def test_the_api_page_has_true_members_and_signatures(name):
    module = import_module(name)
    for entry in API[name]:
        owner = getattr(module, entry.owner) if entry.owner else module
        if not hasattr(owner, entry.name):
            assert is_set_on_instances(owner, entry.name), entry
        if entry.has_twin is not None:
            assert hasattr(owner, f"a{entry.name}") == entry.has_twin, entry
        if entry.parameters:
            exec(f"def listed{entry.parameters}: ...", scope := {})
            listed, real = parameters(scope["listed"]), parameters(getattr(owner, entry.name))
            assert [(p.name, p.kind) for p in listed] == [(p.name, p.kind) for p in real], entry
            for ours, theirs in zip(listed, real, strict=True):
                assert ours.default in (theirs.default, ...), entry


def parameters(function):
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


def is_set_on_instances(kind, name):
    for parent in kind.__mro__:
        methods = filter(inspect.isfunction, list(vars(parent).values()))
        if name in inspect.get_annotations(parent) or any(
            name in method.__code__.co_names for method in methods
        ):
            return True
    return False
