"""The manual's examples run, on SQLite."""

import ast
import doctest
import inspect
import itertools
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from textwrap import dedent
from types import ModuleType
from typing import NamedTuple

import pytest
from prometheus_client import REGISTRY
from starlette.testclient import TestClient

from skiplock import AsyncTask, Handle, Skiplock, Task, Workflow
from skiplock.testing import Kit
from tests.docs.manual import FENCED, PAGES

PRELUDES = Path(__file__).parent / "preludes"


def is_whole(page):
    """Whether readers type the page in, so that it gets no prelude."""
    return page.startswith(("README.md", "docs/tutorial/", "docs/how-to/recipes/"))


def prelude(page):
    own = PRELUDES / f"{Path(page).stem.replace('-', '_')}.py"
    return (PRELUDES / "common.py").read_text() + (own.read_text() if own.exists() else "")


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str
    is_exempt: bool

    def parse(self):
        """With the page's own line numbers, for tracebacks."""
        return ast.parse("\n" * self.line + self.text, PAGES[self.page])


def blocks_of(page):
    text = PAGES[page].read_text()
    return [
        Block(
            page,
            text.count("\n", 0, found.start("text")),
            found["language"],
            dedent(found["text"]),
            bool(found["exempt"]),
        )
        for found in FENCED.finditer(text)
        if found["language"] in ("python", "pycon")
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
        elif not is_whole(self.page):
            self.work(filter(None, map(self.task, defined)))

    def task(self, name):
        found = self.names.get(name)
        return found if isinstance(found, Task | AsyncTask) else None

    def begin(self, defined):
        sys.modules["shop"] = module = ModuleType("shop")
        self.names = vars(module)
        if self.page == "README.md":
            self.names["__name__"] = "__main__"
        if not is_whole(self.page):
            tree = ast.parse(prelude(self.page))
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
        if not is_whole(page):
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


@pytest.mark.parametrize("page", [page for page in PAGES if "how-to" in page and blocks_of(page)])
def test_the_first_example_of_a_guide_defines_every_name_that_it_uses(page):
    ran = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "-"],
        input=blocks_of(page)[0].text,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
