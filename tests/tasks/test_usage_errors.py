"""Habits from other libraries get a message that names the remedy."""

from contextlib import contextmanager
from typing import Annotated

import pytest
import sqlalchemy

from skiplock import InvalidOption, InvalidPayload, Retry, Skiplock, Transaction


@pytest.fixture
def app(tmp_path):
    return Skiplock(f"sqlite:///{tmp_path}/unused.db?check_same_thread=False")


def test_a_method_is_refused_unless_it_is_bound(app):
    class Mailer:
        def send(self, to: str) -> None: ...

    with pytest.raises(InvalidOption, match="no `self`"):
        app.task(Mailer.send)
    assert app.task(Mailer().send).name == "send"


def test_a_context_manager_is_no_source_of_transactions(app):
    @contextmanager
    def session():
        yield

    handle = app.task(lambda db=Transaction(session): None, name="t", retry=Retry(1)).enqueue()
    app.worker().run(until_idle=True)
    assert "Transaction takes an SQLAlchemy" in handle.get().errors[0].message
    app.close()


def test_a_transaction_must_be_a_default_and_be_called(app):
    def uncalled(db=Transaction) -> None: ...

    def annotated(db: Annotated[object, Transaction()]) -> None: ...

    def right(db=Transaction()) -> None:
        db.execute("SELECT 1")

    with pytest.raises(InvalidOption, match="parentheses"):
        app.task(uncalled)
    with pytest.raises(InvalidOption, match="as the default of `db`"):
        app.task(annotated).prepare()
    with pytest.raises(AttributeError, match="pass it one"):
        app.task(right)()


def test_an_option_among_the_arguments_points_to_using(app):
    with pytest.raises(InvalidPayload, match=r"using\(delay=\.\.\.\)"):
        app.task(lambda n: None, name="noop").enqueue(1, delay=5)


def test_a_handler_needs_its_queue(app):
    with pytest.raises(InvalidOption, match="name its queue"):
        app.handler(lambda job: None)


def test_an_sqlalchemy_url_keeps_its_password():
    jobs = Skiplock(sqlalchemy.make_url("postgresql+asyncpg://app:p%40ss@db/shop"))
    assert jobs._database.connector.target.params()["password"] == "p@ss"
