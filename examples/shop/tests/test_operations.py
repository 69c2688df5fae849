"""The shop's migrations, and what Sentry hears of its jobs."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import pytest
import sentry_sdk
from alembic import command
from alembic.config import Config
from fastapi.testclient import TestClient
from sentry_sdk.envelope import Envelope
from skiplock.testing import Kit
from sqlalchemy import inspect

from shop.database import SessionLocal
from shop.mail import Mailer
from shop.main import app


def tables() -> list[str]:
    with SessionLocal() as db:
        return inspect(db.connection()).get_table_names()


@pytest.mark.usefixtures("skiplock_url")
def test_the_revisions_match_the_models_and_can_be_undone(migrations: Config) -> None:
    assert {"orders", "skiplock_job"} <= set(tables())
    command.check(migrations)  # Raises if `revision --autogenerate` would write anything.

    command.downgrade(migrations, "base")
    assert tables() == ["alembic_version"]


@pytest.fixture
def sentry_events() -> Iterator[list[Any]]:
    events = []

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope: Envelope) -> None:
            if event := envelope.get_event():
                events.append(event)

    # With targets, Sentry would replace the trace header that the test client sends.
    sentry_sdk.init(transport=InMemory(), trace_propagation_targets=[])
    yield events
    sentry_sdk.get_global_scope().set_client(None)


def test_an_email_that_fails_for_good_reaches_sentry_in_its_requests_trace(
    skiplock_kit: Kit, sentry_events: list[Any], monkeypatch: pytest.MonkeyPatch
) -> None:
    async def refuse(*args: object) -> None:
        raise ConnectionError("The mail server is down.")

    monkeypatch.setattr(Mailer, "send", refuse)
    trace = "a1" * 16
    order = {"customer": "a@example.com", "cents": 1250}
    TestClient(app).post("/orders", json=order, headers={"sentry-trace": f"{trace}-{'b2' * 8}"})

    skiplock_kit.run_for(timedelta(hours=1), allow_failures=True)

    # One for the order's email and one for the charge's, and none for the attempts before the last.
    assert len(sentry_events) == 2
    for event in sentry_events:
        assert event["exception"]["values"][-1]["type"] == "ConnectionError"
        assert event["tags"]["skiplock.task"] == "send_email"
        assert event["contexts"]["trace"]["trace_id"] == trace
