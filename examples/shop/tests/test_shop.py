import re
from datetime import datetime, timedelta

import pytest
from fastapi.testclient import TestClient
from skiplock.testing import Kit
from sqlalchemy import select

from shop.database import Charge, Order, SessionLocal
from shop.mail import Mailer, get_mailer
from shop.main import app
from shop.tasks import OWNER, ZONE, charge, send_email

CUSTOMER = "a@example.com"
ORDER = {"customer": CUSTOMER, "cents": 1250}


class FakeMailer(Mailer):
    def __init__(self) -> None:
        self.sent: list[tuple[str, str]] = []
        self.down = False

    async def send(self, to: str, text: str) -> None:
        if self.down:
            raise ConnectionError("The mail server is down.")
        self.sent.append((to, text))


@pytest.fixture
def mailer(skiplock_kit: Kit) -> FakeMailer:
    fake = FakeMailer()
    skiplock_kit.override(get_mailer, lambda: fake)
    return fake


@pytest.fixture
def client(skiplock_kit: Kit) -> TestClient:
    # Outside a `with` block no worker starts, so jobs wait until the test drains them.
    return TestClient(app)


def refuse(*args: object, **kwargs: object) -> None:
    raise RuntimeError("Refused by the test.")


def test_an_order_enqueues_its_email_and_its_charge(skiplock_kit: Kit, client: TestClient) -> None:
    assert client.post("/orders", json=ORDER).json() == {"id": 1, "paid": False}

    skiplock_kit.assert_enqueued(send_email, CUSTOMER, "We have order 1.")
    assert skiplock_kit.assert_enqueued(charge, 1, CUSTOMER).group == CUSTOMER


def test_an_order_that_fails_halfway_leaves_no_email(
    skiplock_kit: Kit, client: TestClient, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(charge, "using", refuse)
    with pytest.raises(RuntimeError, match="Refused"):
        client.post("/orders", json=ORDER)

    assert skiplock_kit.enqueued() == []
    with SessionLocal() as db:
        assert db.scalars(select(Order)).all() == []


def test_a_charge_that_fails_halfway_is_made_once(
    skiplock_kit: Kit, client: TestClient, monkeypatch: pytest.MonkeyPatch
) -> None:
    client.post("/orders", json=ORDER)
    with monkeypatch.context() as patch:
        patch.setattr(send_email, "using", refuse)
        skiplock_kit.drain(allow_failures=True)
    assert not client.get("/orders/1").json()["paid"]

    skiplock_kit.run_for(timedelta(minutes=1))

    assert client.get("/orders/1").json()["paid"]
    with SessionLocal() as db:
        assert db.scalars(select(Charge.cents)).all() == [1250]


def test_an_email_is_tried_again_later(skiplock_kit: Kit, mailer: FakeMailer) -> None:
    mailer.down = True
    send_email.enqueue(CUSTOMER, "Hello")
    skiplock_kit.drain(allow_failures=True)

    mailer.down = False
    skiplock_kit.advance(timedelta(minutes=2))
    skiplock_kit.drain()

    assert mailer.sent == [(CUSTOMER, "Hello")]


@pytest.mark.skiplock(now=datetime(2030, 3, 4, 12, tzinfo=ZONE))
def test_each_morning_reports_the_day_before(
    skiplock_kit: Kit, client: TestClient, mailer: FakeMailer
) -> None:
    client.post("/orders", json=ORDER)
    client.post("/orders", json=ORDER)

    skiplock_kit.run_for(timedelta(days=2))

    assert [text for to, text in mailer.sent if to == OWNER] == [
        "Sales on 2030-03-04: 25.00 EUR",
        "Sales on 2030-03-05: 0.00 EUR",
    ]


def test_a_request_waits_for_its_quote(client: TestClient) -> None:
    with client:  # Runs the lifespan, and with it the workers.
        assert client.get("/shipping", params={"grams": 2500}).json() == {"cents": 690}


@pytest.mark.skiplock(replay=True)
def test_a_page_follows_a_delivery_and_resumes_where_it_was(
    skiplock_kit: Kit, client: TestClient, mailer: FakeMailer
) -> None:
    def events(headers: dict[str, str]) -> list[tuple[str, str]]:
        text = client.get("/orders/1/delivery/events", headers=headers).text
        return re.findall(r'id: (\d+)\nevent: \w+\ndata: "(.*)"\n\n', text)

    client.post("/orders", json=ORDER)
    assert client.get("/orders/1/delivery/events").status_code == 404
    client.post("/orders/1/delivery")
    assert "EventSource" in client.get("/orders/1/delivery").text
    skiplock_kit.run_for(timedelta(days=2))
    client.post("/orders/1/signature", json={"name": "Ann"})
    skiplock_kit.drain()

    first, *rest = events({})
    assert [text for _, text in (first, *rest)] == ["Packing", "On its way", "Signed for by Ann"]
    assert events({"Last-Event-ID": first[0]}) == rest
    assert mailer.sent.count((CUSTOMER, "Order 1 is on its way.")) == 1
