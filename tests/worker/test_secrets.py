"""Secrets stay out of all that people read."""

import json
import logging
import reprlib
from contextlib import closing
from typing import Any, Literal
from unittest.mock import patch
from urllib.parse import quote

import msgspec
import pytest
from pydantic import BaseModel

from skiplock import Job, Retry, codecs, current_job
from skiplock.model.job_log import StoredLog
from skiplock.model.redaction import HIDDEN, Secrets, is_secret_name
from skiplock.monitor import Monitor, Query

log = logging.getLogger("shop")
log.setLevel(logging.INFO)
ONCE = Retry(attempts=1)
SECRET = "s3cr3t-0123456789"


def drain(jobs):
    jobs.worker().run(until_idle=True)


def assert_nowhere(monitor, caplog):
    monitor.outdate()
    listed = monitor.page(Query(), seconds=5).jobs
    pages = [monitor.job(job.id, job.source, whole=True) for job in listed]
    logged = [r.getMessage() for r in caplog.records if r.name == "skiplock"]
    everything = repr([listed, pages, monitor.failures(None, None), logged])
    assert "s3cr" not in everything
    assert HIDDEN in everything or "[encrypted]" in everything


@pytest.mark.parametrize("where", ["task", "queue", "job", "usual", "all", "encrypted", "sql"])
def test_a_secret_is_in_nothing_that_is_shown_or_logged(jobs, monitor, sql, table, caplog, where):
    name, secret = "apiKey" if where == "usual" else "pin", "s3cr3t'v\\alue"
    marks = {
        "task": {"secret": ["pin"]},
        "sql": {"secret": ["pin"]},
        "all": {"secret": True},
        "encrypted": {"secret": ["pin"], "codec": codecs.Encrypted(keys=[b"k" * 32])},
    }
    jobs.queue("default", dead_letter="dead", **{"secret": ["pin"]} if where == "queue" else {})

    @jobs.task(name="work", retry=Retry(attempts=2, delay=0), **marks.get(where, {}))
    def work(card: dict[str, list[str]], plain: str) -> None:
        log.info("using %s", card[name][0])
        raise ValueError(f"bad {card!r}, {card[name][0]}")

    card = {name: [secret]}
    if where == "sql":
        payload = msgspec.json.encode({"card": card, "plain": "visible"}).decode()
        sql(
            f"INSERT INTO {table('job')} (queue, task, payload) VALUES ('default', 'work', %s)",
            [payload],
        )
    else:
        work.using(**{"secret": ["pin"]} if where == "job" else {}).enqueue(card, "visible")
        assert "s3cr3t" not in repr(monitor.job(1))
    drain(jobs)
    monitor.outdate()
    shown = [monitor.job(1), monitor.job(2), monitor.page(Query()), monitor.failures(None, None)]
    assert "s3cr3t" not in repr(shown)
    assert ("[encrypted]" if where == "encrypted" else HIDDEN) in shown[0].job.errors[0].message
    assert ("visible" in repr(shown[1])) == (where not in ("all", "encrypted"))
    assert len(shown[0].job.logs) == (0 if where == "encrypted" else 2)
    assert not [r for r in caplog.records if r.name == "skiplock" and "s3cr3t" in r.getMessage()]
    assert not monitor.page(Query(search="s3cr3t")).jobs
    assert monitor.where(Query(search="s3cr3t")).delete() == 0


def stored_and_shown(handle, monitor, sql, table):
    """The job as the board shows it, once that is seen to be what the database holds."""
    shown = monitor.job(handle.id).job
    assert handle.get().errors == shown.errors
    [(journal,)] = sql(f"SELECT log FROM {table('history')}")
    stored = msgspec.json.decode(journal, type=StoredLog)
    assert stored.lines == shown.logs[0].lines
    return shown


def test_credentials_that_no_job_declares_are_neither_stored_nor_shown(jobs, monitor, sql, table):
    lines = [
        'HTTP Request: GET https://api.example/v1?api_key=%s&page=2 "HTTP/1.1 200 OK"',
        "GET https://s3.example/x?X-Amz-Expires=60&X-Amz-Signature=%s",
        "Authorization: Basic %s",
        "host=db password=%s user=app",
        "{'X-Api-Key': '%s'} [(b'Accept', b'*/*')]",
        "postgresql://app:%s@db/shop",
    ]
    error = "401 for url: https://api.example/v1?access_token=%s"

    def refuse(token):
        raise RuntimeError(error % token)

    @jobs.task(retry=ONCE)
    def call() -> None:
        for line in lines:
            log.info(line, "s3@cr/3t")
        token = SECRET
        refuse(token=token)

    handle = call.enqueue()
    drain(jobs)
    job = stored_and_shown(handle, monitor, sql, table)
    assert [line.text for line in job.logs[0].lines] == [line % HIDDEN for line in lines]
    assert job.errors[0].message == error % HIDDEN
    assert job.errors[0].traceback.endswith(f"RuntimeError: {error % HIDDEN}\n")
    assert "refuse(token=token)" in job.errors[0].traceback


def test_a_secret_is_neither_stored_nor_shown_in_another_spelling(jobs, monitor, sql, table):
    @jobs.task(retry=ONCE, secret=["seed"])
    def sign(seed: bytes, password: str, token_count: int) -> None:
        log.info("%s %s %s", json.dumps(password), quote(password), reprlib.repr(password))
        current_job().progress(1, 2, f"with {seed!r}")
        raise ValueError(f"{seed!r} cannot sign {token_count}")

    handle = sign.enqueue(b"\xff\x00s3cr3t", 'é"s3cr3t & a long tail to be cut off', 4096)
    drain(jobs)
    job = stored_and_shown(handle, monitor, sql, table)
    assert job.data.json == {"seed": HIDDEN, "password": HIDDEN, "token_count": 4096}
    assert job.logs[0].lines[0].text == f"\"{HIDDEN}\" {HIDDEN} '{HIDDEN}...{HIDDEN}'"
    assert job.errors[0].message == f"b'{HIDDEN}' cannot sign 4096"
    assert job.progress[2] == handle.get().progress.message == f"with b'{HIDDEN}'"


def test_secrets_are_masked_in_urls_as_numbers_and_when_cut_short():
    secrets, key = Secrets(["pin"]), "".join(map(str, range(100)))
    data = {"pin": 987654, "PRIVATE-KEY": key, "max_tokens": 5000, "echo": 987654}
    secrets.learn(data)
    assert secrets.redact(data) == dict.fromkeys(data, HIDDEN) | {"max_tokens": 5000}
    assert secrets.mask(f"a {key[:70]}… b") == f"a {HIDDEN}… b"
    assert secrets.mask("mysql://app:pw@db/x") == f"mysql://app:{HIDDEN}@db/x"


@pytest.mark.parametrize("codec", [codecs.JSON(), codecs.Encrypted(keys=[b"k" * 32])])
def test_a_batch_and_its_dead_letters_give_away_none_of_its_jobs(jobs, monitor, caplog, codec):
    options = {"retry": ONCE, "codec": codec}

    @jobs.handler("cards", batch_size=5, secret=["pin"], dead_letter="dead", **options)
    def charge(batch: list[Job[dict]]):
        every = " ".join(job.data["pin"] for job in batch)
        log.info("%s %s", "x" * 3990, every)
        batch[0].progress(1, 2, every)
        raise ValueError(every)

    @jobs.handler("dead", **options)
    def bury(job: Job[dict]):
        raise ValueError(job.data["pin"])

    jobs.enqueue_many(jobs.prepare("cards", {"pin": f"{SECRET}-{n}"}) for n in range(3))
    drain(jobs)
    assert jobs.where(state="failed").count() == 6
    assert_nowhere(monitor, caplog)


def test_a_step_gives_away_no_secret_that_its_parent_returned(jobs, monitor, caplog):
    check_that_a_step_hides_its_parents_result(jobs, monitor, caplog)


@pytest.mark.only("postgresql")
def test_a_step_on_pgmq_gives_away_no_secret_that_its_parent_returned(jobs, monitor, caplog):
    check_that_a_step_hides_its_parents_result(jobs, monitor, caplog, source="pgmq")


def check_that_a_step_hides_its_parents_result(jobs, monitor, caplog, **queue):
    jobs.queue("default", secret=["pin"], **queue)

    @jobs.task(secret=True)
    def look_up() -> str:
        return SECRET

    @jobs.task
    def use(pin: str, other: dict) -> str:
        log.info("%s", pin)
        current_job().progress(1, 1, pin)
        return f"used {pin}"

    workflow = jobs.enqueue_workflow(use.prepare(look_up.prepare().output, {"pin": SECRET[:9]}))
    drain(jobs)
    assert workflow.result(0) == f"used {SECRET}"
    assert_nowhere(monitor, caplog)


def test_marks_hold_for_aliases_fetches_large_jobs_and_unreadable_settings(
    jobs, make_app, sql, table, caplog
):
    @jobs.task(name="new", aliases=["old"], secret=["pin"])
    def work(pin: str): ...

    @jobs.task(retry=ONCE)
    def large(own: str, padding: str):
        raise ValueError(own)

    large.enqueue(SECRET, "x" * 5000)
    drain(jobs)
    caplog.clear()  # The worker knew nothing of the board's own mark.
    payload = f'{{"pin": "{SECRET}"}}'
    sql(f"INSERT INTO {table('job')} (queue, task, payload) VALUES ('q', 'old', %s)", [payload])
    jobs.send("newer", {"unheard_of": SECRET})
    sql(f"INSERT INTO {table('queue')} (name, declared) VALUES ('newer', %s)", ['{"future": 1}'])
    handle = jobs.send("by-hand", {"pin": SECRET}, secret=["pin"])
    jobs.queue("by-hand").fetch()[0].fail(ValueError(SECRET))
    assert handle.get().errors[0].message == HIDDEN
    jobs.send("django", {"args": [1, SECRET], "kwargs": {}}, secret=["pin"])
    with closing(Monitor(make_app(), secret=["own"])) as marking:
        assert_nowhere(marking, caplog)


def test_the_usual_names_are_known_however_they_are_spelt():
    usual = """DBPassword APIToken AWSSecretKey PGPASSWORD accesstoken clientsecret api_keys
        X-Api-Key refresh_tokens Set-Cookie cardNumber password2"""
    assert all(map(is_secret_name, usual.split()))
    assert not any(
        map(is_secret_name, ["max_tokens", "secretary", "footprint", "passenger", "key"])
    )


def test_masking_many_like_values_takes_the_longest_at_each_place():
    secrets, values = Secrets(["*"]), [f"sk_live_{n}" for n in range(20_000)]
    secrets.learn([*values, "abcd", "abcdx"])
    assert secrets.mask(",".join(values)) == ",".join([HIDDEN] * len(values))
    assert secrets.mask("abcdy abcdx sk_live_x sk_li…") == f"{HIDDEN}y {HIDDEN} sk_live_x {HIDDEN}…"


class Login(BaseModel):
    user: str
    password: str


class Visit(BaseModel):
    logins: list[Login]


class Open(BaseModel, extra="allow"):
    pass


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("annotation", [Visit, Open, dict, Any])
def test_a_secret_name_is_found_whatever_the_annotation_says_of_it(jobs, sql, table, annotation):
    async def work(visit):
        log.info("using %s", SECRET)

    work.__annotations__ = {"visit": annotation}
    jobs.task(work, name="work")
    jobs.send("default", {"visit": {"logins": [{"user": "a", "password": SECRET}]}}, task="work")
    jobs.task(lambda: log.info("using %s", SECRET), name="bare").using(
        headers={"token": SECRET}
    ).enqueue()
    drain(jobs)
    stored = sql(f"SELECT log FROM {table('history')}")
    assert [f"using {HIDDEN}" in text for (text,) in stored] == [True, True]


@pytest.mark.only("sqlite")
def test_a_payload_that_does_not_fit_may_have_secret_names_that_its_task_lacks(jobs):
    @jobs.task(name="paint")
    def paint(colour: Literal["red"], coats: int): ...

    data = {"colour": SECRET, "coats": {"token": SECRET}}
    handle = jobs.send("default", data, task="paint")
    drain(jobs)
    assert f"Invalid enum value '{HIDDEN}'" in handle.get().errors[0].message


class Markup(str):
    def __str__(self):
        return self


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("created", [1.0, object()])
def test_nothing_that_a_job_logs_or_raises_keeps_it_from_ending(jobs, monitor, created):
    @jobs.task(name="work", retry=ONCE)
    def work() -> None:
        record = log.makeRecord("shop", logging.INFO, "", 0, Markup("<b>"), (), None)
        record.created = created
        log.handle(record)
        raise ValueError(Markup("<i>"))

    handle = work.enqueue()
    with patch.object(log, "propagate", False):
        drain(jobs)
    job = monitor.job(handle.id).job
    assert (job.state, job.errors[0].message) == ("failed", "<i>")
    assert ("<b>" in repr(job.logs)) == (created == 1.0)
