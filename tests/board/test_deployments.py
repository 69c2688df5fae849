"""The board on pgmq queues, behind a TLS proxy under a prefix, and with a role that only reads."""

import re
import secrets
import ssl
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from urllib.parse import urlsplit

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.requests import Request
from starlette.responses import Response

from skiplock import Retry
from skiplock.board import Board, Token, board
from skiplock.monitor import memo
from tests.board import test_http
from tests.board.test_http import PAGES, answer_to
from tests.support.board_data import HTML, SECRET, TOKEN, serving, set_scene
from tests.support.waiting import until

pytestmark = pytest.mark.slow

open_board = test_http.open_board


@pytest.fixture(autouse=True)
def fresh_answers(monkeypatch):
    monkeypatch.setattr(memo, "FRESH", 0)
    monkeypatch.setattr(memo, "FRESH_FACTOR", 0)


def shows(client, path, text):
    """Wait for text, since counts and concerns may come after the first answer."""
    return until(lambda: text in (page := client.get(path)).text and page)


@pytest.mark.only("postgresql")
def test_pgmq_queues_are_shown_and_managed_without_the_apps_code(jobs, open_board):
    jobs.queue("dead", source="pgmq")
    jobs.queue("plain", source="pgmq", retry=Retry(attempts=1))
    jobs.queue("events", source="pgmq", retry=Retry(attempts=1), dead_letter="dead")
    for name in ("events", "plain"):
        jobs.handler(name)(lambda job: 1 / job.data["n"])
    data = {"n": 0, "note": HTML, "password": SECRET}
    lettered, failed = jobs.send("events", data), jobs.send("plain", data)
    jobs.worker().run(until_idle=True)
    waiting, client = jobs.send("events", {"n": 31337}), open_board()

    job = f"/jobs/{lettered.id}?pgmq=events"
    for path in (*PAGES, job, "/queue?name=events", "/jobs?state=failed"):
        page = client.get(path)
        assert (page.status_code, SECRET in page.text, HTML in page.text) == (200, False, False)
    assert shows(client, "/queues", "dead letters</span>").text.count(">pgmq<") == 3
    assert "No worker is running." in shows(client, "/", "1 job waiting").text
    assert "Override a limit" not in client.get("/queue?name=events").text
    assert "ZeroDivisionError" in shows(client, "/failures", job).text
    assert "?pgmq=dead" in client.get(job).text
    assert f"/jobs/{waiting.id}?pgmq=events" in client.get("/find?text=31337").text
    offered = re.findall(r'concern" href="/ops/jobs/1\?pgmq=(\w+)', client.get("/find?text=1").text)
    assert offered == ["dead", "events", "plain"]

    def change(**form):
        return client.post("/do/jobs", data=answer_to(client.post("/do/jobs", data=form))).text

    retried = client.post("/do/jobs", data={"change": "retry", "job": f"{failed.id}:plain"})
    assert "Retried 1 job." in retried.text
    assert "Redrove 1 job." in change(change="redrive", all=1, queue="dead", failed_in="events")
    assert "Deleted 1 job." in change(change="delete", job=f"{waiting.id}:events")
    client.post("/do/queue", data={"name": "events", "do": "pause"})
    stats = {each.name: (each.ready, each.paused) for each in jobs.stats()}
    assert stats == {"dead": (0, False), "events": (1, True), "plain": (1, False)}


@pytest.mark.only("postgresql", "mysql")
def test_a_role_that_only_reads_sees_every_page(jobs, make_app, open_board, url, kind, sql):
    scene, name, parts = set_scene(jobs), f"reader_{secrets.token_hex(4)}", urlsplit(url)
    if kind == "postgresql":
        sql(f"CREATE USER {name} PASSWORD 'secret'")
        sql(f"GRANT USAGE ON SCHEMA skiplock TO {name}")
        sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA skiplock TO {name}")
    else:
        sql(f"CREATE USER {name}@'127.0.0.1' IDENTIFIED BY 'secret'")
        sql(f"GRANT SELECT ON {parts.path[1:]}.* TO {name}@'127.0.0.1'")
    reader = parts._replace(netloc=f"{name}:secret@{parts.hostname}:{parts.port}").geturl()
    handles = scene.done, scene.failed[0], scene.lettered, scene.later, scene.idle[0]
    details = [f"/jobs/{each.id}" for each in handles]
    details += ["/queue?name=idle", f"/workflows/{scene.workflow.id}", "/jobs?search=1"]
    for read_only in (True, False):
        client = open_board(make_app(reader), read_only=read_only)
        shows(client, "/", "60 jobs waiting")
        for path in (*PAGES, *details, "/confirm?change=retry&all=1"):
            assert client.get(path).status_code == 200, path
        refused = client.post("/do/queue", data={"name": "idle", "do": "pause"})
        assert ("read-only" if read_only else "denied") in refused.text
    assert not jobs.queue("idle").settings().paused


@pytest.fixture
def certificate(tmp_path):
    """A file with a key, and a certificate for 127.0.0.1 that the key has signed."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, hour = x509.Name.from_rfc4514_string("CN=test"), timedelta(hours=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - hour, now + hour)
        .add_extension(host, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (path := tmp_path / "proxy.pem").write_bytes(private + signed.public_bytes(pem))
    return str(path)


def proxy_to(upstream, *, passes_host):
    """Like nginx with `location /ops/ { proxy_pass http://upstream/; }`."""

    async def proxy(scope, receive, send):
        request, response = Request(scope, receive), Response(status_code=404)
        if (path := scope["raw_path"].decode()).startswith("/ops/"):
            headers = {k: v for k, v in request.headers.items() if passes_host or k != "host"}
            async with httpx2.AsyncClient(verify=False, trust_env=False, timeout=30) as client:
                answer = await client.request(
                    request.method,
                    f"{upstream}{path.removeprefix('/ops')}?{request.url.query}",
                    headers=headers | {"x-forwarded-proto": "https"},
                    content=await request.body(),
                )
            response = Response(answer.content, answer.status_code)
            response.raw_headers = answer.headers.raw
        await response(scope, receive, send)

    return proxy


@pytest.fixture
def behind_proxy(jobs, make_app, certificate, monkeypatch):
    """Serves a board under /ops, and returns the proxy's address."""
    monkeypatch.setattr(board, "PAGE_TIMEOUT", 30)
    jobs.send("q", 1)
    with ExitStack() as stack:
        app = stack.enter_context(closing(Board(make_app(), authorize=Token(TOKEN))))
        upstream = stack.enter_context(serving(app, root_path="/ops"))
        yield lambda **options: stack.enter_context(
            serving(proxy_to(upstream, **options), ssl_certfile=certificate)
        )


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("passes_host", [True, False])
def test_a_browser_works_through_a_tls_proxy_under_a_prefix(
    jobs, browser, behind_proxy, passes_host
):
    address, failed = behind_proxy(passes_host=passes_host), []
    # Chromium does not know the certificate. The next test checks it.
    with browser.new_page(ignore_https_errors=True) as page:
        page.on("response", lambda r: r.status in (200, 303, 304, 401) or failed.append(r.url))
        page.goto(f"{address}/ops/queues#token={TOKEN}")
        page.get_by_role("button", name="Pause q").click()
        page.get_by_text("Paused q.").wait_for()
        page.wait_for_event("response", lambda r: "skiplock-live" in r.request.headers)
        assert (page.url, failed) == (f"{address}/ops/queues", [])
        [cookie] = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["path"]) == (True, True, "/ops")
        page.get_by_role("button", name="Sign out").click()
        page.get_by_label("Token").wait_for()
        assert page.context.cookies() == []
    assert jobs.queue("q").settings().paused


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(("passes_host", "status"), [(True, 303), (False, 403)])
def test_a_change_with_only_an_origin_needs_the_proxy_to_pass_on_the_host(
    behind_proxy, certificate, passes_host, status
):
    address = behind_proxy(passes_host=passes_host)
    trusted = ssl.create_default_context(cafile=certificate)
    trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
    with httpx2.Client(base_url=f"{address}/ops", verify=trusted, trust_env=False) as client:
        assert client.post("/sign-in", data={"token": TOKEN}).headers["location"] == "/ops/"
        form = {"name": "q", "do": "pause"}
        answer = client.post("/do/queue", data=form, headers={"Origin": address})
    assert answer.status_code == status
    assert all("Secure" in each for each in answer.headers.get_list("set-cookie"))
