"""How data and results are stored: formats, wrappers, keys, and jobs that a worker cannot read."""

import asyncio
import base64
import json
import logging
import pickle
import random
import re
import traceback
import zlib
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from skiplock import (
    CodecError,
    Fail,
    InvalidOption,
    InvalidPayload,
    Job,
    JobFailed,
    MissingCodec,
    Retry,
    Router,
    Skiplock,
    Transaction,
    Unique,
    current_job,
)
from skiplock.codecs import JSON, Compressed, Encrypted, Format, MessagePack, Raw, Wrapper
from skiplock.testing import Kit
from tests.support.waiting import until

on_one_database = pytest.mark.only("sqlite")

OLD, NEW = (base64.urlsafe_b64encode(bytes(range(n, n + 32))).decode() for n in (1, 224))
SECRET = "open-sesame"
AES = "aes-[0-9a-f]{12}"


@dataclass
class Card:
    holder: str
    limit: Decimal
    photo: bytes
    issued: datetime
    uses: dict[int, float]


CARD = Card("Zoë 🦊 " * 60, Decimal("1.10"), b"\0\xff", datetime(2020, 1, 2, tzinfo=UTC), {7: 1.0})


class Text(Format):
    name = "text.v1"

    def encode(self, value):
        return json.dumps(value, default=lambda data: base64.b64encode(data).decode()).encode()

    def decode(self, data):
        return json.loads(data)


class Reversed(Wrapper):
    name = "reversed"

    def wrap(self, data):
        return data[::-1]

    def unwrap(self, data):
        return data[::-1]


CODECS = {
    "": JSON(),
    "msgpack": MessagePack(),
    "json+zlib": Compressed(),
    "msgpack+zlib": Compressed(MessagePack(), level=1),
    "json+aes": Encrypted(keys=OLD),
    "text.v1": Text(),
    "json+reversed": Reversed(),
    "text.v1+reversed+zlib+aes": Encrypted(Compressed(Reversed(Text())), keys=OLD),
}


def names(stored):
    """The codec of a stored text, without its key's fingerprint."""
    head = re.match('"skiplock:([^:]+):', stored)
    return re.sub(AES, "aes", head[1]) if head else ""


def codec_of(handle):
    return names(handle.get().payload)


def key_of(handle):
    return re.search(AES, handle.get().payload)[0]


def drain(app):
    worker = app.worker()
    worker.run(until_idle=True)
    return Counter({word: n for word, n in worker.counts.items() if word != "handed back"})


def with_echo(app, **options):
    @app.task(**options)
    def echo(value):
        return value

    return echo


@pytest.fixture
def exposed(sql, kind):
    """A function that names the tables in which the secret can be read, also through base64."""
    listing = {
        "postgresql": """SELECT schemaname || '.' || tablename FROM pg_tables
            WHERE schemaname IN ('skiplock', 'pgmq')""",
        "mysql": "SHOW TABLES",
        "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
    }[kind]
    cursor = sql.connect().cursor()

    def read(statement):
        cursor.execute(statement)
        rows = cursor.fetchall()
        cursor.connection.rollback()
        return rows

    def shows_secret(text):
        runs = re.findall("[A-Za-z0-9+/]{12,}", text)
        decoded = [base64.b64decode(run + "A" * (-len(run) % 4)) for run in runs]
        return SECRET in text or any(SECRET.encode() in each for each in decoded)

    return lambda: [t for (t,) in read(listing) if shows_secret(repr(read(f"SELECT * FROM {t}")))]


@pytest.mark.pgmq("scans")
def test_every_codec_gives_back_typed_arguments_and_results(jobs):
    def renew(card: Card, years: int = 1) -> tuple[Card, int]:
        return card, years

    @jobs.handler("scans", codec=Raw())
    async def flip(job: Job[bytes]) -> bytes:
        return job.data[::-1]

    handles = {
        name: jobs.task(renew, name=f"renew-{name}", codec=codec).enqueue(CARD)
        for name, codec in CODECS.items()
    }
    scan = jobs.send("scans", b"\0\xff\"'")
    assert [codec_of(each) for each in handles.values()] == list(CODECS)
    assert scan.get().payload == '"skiplock:raw:AP8iJw=="'

    drain(jobs)
    for name, handle in handles.items():
        job = handle.get()
        assert handle.result(0) == (CARD, 1)
        assert (job.data, job.result) == (handles[""].get().data, handles[""].get().result)
        assert names(job._record.result) == name
    assert base64.b64decode(scan.result(0)) == b"'\"\xff\0"


@on_one_database
def test_random_values_are_the_same_under_every_codec(jobs):
    rng = random.Random(5)
    texts = ["", "skiplock:", "skiplock:json:NDI=", '"\\', "\0", "é🦊", "x" * 300]
    leaves = [None, True, False, 0, -(2**63), 2**64 - 1, 1.0, -0.0, 1e300, 5e-324, *texts]

    def value(depth):
        if (roll := rng.random()) < 0.4 or not depth:
            return rng.choice(leaves)
        items = [value(depth - 1) for _ in range(rng.randrange(4))]
        return items if roll < 0.7 else {rng.choice(texts): each for each in items}

    values = leaves + [value(3) for _ in range(60)]
    for number, codec in enumerate(CODECS.values()):
        queue = jobs.queue(f"queue-{number}", codec=codec)
        jobs.enqueue_many(jobs.prepare(queue.name, each) for each in values)
        assert repr([job.data for job in queue.where()]) == repr(values)


@on_one_database
def test_a_tasks_codec_wins_over_its_queues_which_wins_over_the_apps(make_app):
    app = make_app(codec=MessagePack())
    app.queue("special", codec=Text())
    app.queue("handled", codec=Text())
    app.handler("handled", codec=Reversed())(lambda job: job.data)
    app.include(router := Router(codec=Reversed()))
    plain = with_echo(app, name="plain")
    own = with_echo(app, name="own", aliases=["former"], queue="special", codec=Reversed())
    expected = [
        (plain.enqueue(1), "msgpack"),
        (plain.using(queue="special").enqueue(1), "text.v1"),
        (own.enqueue(1), "json+reversed"),
        (app.send("special", {"value": 1}, task="former"), "json+reversed"),
        (with_echo(app, name="exempt", queue="special", codec=JSON()).enqueue(1), ""),
        (with_echo(router, name="routed", queue="special").enqueue(1), "json+reversed"),
        (app.send("handled", 1), "json+reversed"),
    ]
    drain(app)
    for handle, name in expected:
        assert (codec_of(handle), names(handle.get()._record.result)) == (name, name)
        assert handle.result(0) == 1


@on_one_database
def test_the_stored_form_is_as_documented(jobs, sql, table):
    from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

    jobs.queue("vault", codec=Encrypted(Compressed(), keys=OLD))
    for size in (253, 254, 254):  # With its quotes, one under 256 bytes and then just that.
        jobs.send("vault", "x" * size)
    stored = [text for (text,) in sql(f"SELECT payload FROM {table('job')} ORDER BY id")]
    assert list(map(names, stored)) == ["json+aes", "json+zlib+aes", "json+zlib+aes"]
    assert stored[1] != stored[2]
    data = base64.b64decode(json.loads(stored[1]).split(":")[2])
    opened = AESGCMSIV(base64.urlsafe_b64decode(OLD)).decrypt(data[:12], data[12:], None)
    assert json.loads(zlib.decompress(opened)) == "x" * 254


@on_one_database
def test_raw_takes_only_bytes_and_stores_another_result_as_json(jobs):
    @jobs.handler("scans", codec=Raw())
    def measure(job: Job[bytes]) -> int:
        return len(job.data)

    with pytest.raises(InvalidPayload, match="codec raw: it takes bytes"):
        jobs.send("scans", "text")
    handles = [jobs.send("scans", data) for data in (b"", bytearray(b"abc"))]
    drain(jobs)
    assert [each.get()._record.result for each in handles] == ["0", "3"]


@on_one_database
def test_what_a_codec_cannot_keep_is_refused_before_it_is_stored(jobs):
    class Rounding(Text):
        def decode(self, data):
            return json.loads(data, parse_float=lambda text: round(float(text)))

    class Bloated(Reversed):
        def wrap(self, data):
            return bytes(8 * 2**20 + 1)

    for queue, codec, value, why in [
        ("packed", MessagePack(), 2**64, "codec msgpack"),
        ("rounded", Rounding(), [1.5], "would come back changed"),
        ("bloated", Compressed(Bloated()), 1, "8,388,609 bytes"),
    ]:
        jobs.queue(queue, codec=codec)
        with pytest.raises(InvalidPayload, match=why):
            jobs.enqueue_many([jobs.prepare("default", 1), jobs.prepare(queue, value)])
    assert jobs.where().count() == 0


@on_one_database
def test_a_result_that_its_codec_cannot_keep_fails_the_job_without_a_retry(jobs):
    handle = jobs.task(lambda: 2**64, name="huge", codec=MessagePack()).enqueue()
    assert drain(jobs) == {"failed": 1}
    with pytest.raises(JobFailed, match="codec msgpack"):
        handle.result(0)


def named(name):
    return type("Mine", (Text,), {"name": name})()


@pytest.mark.parametrize(
    ("codec", "why"),
    [
        (MessagePack, "must be a codec"),
        (named("Upper"), "1 to 24 of"),
        (named("a+b"), "1 to 24 of"),
        (named("x" * 25), "1 to 24 of"),
        (named("zlib"), "which a built-in codec has"),
        (Reversed(Reversed(Reversed(Reversed()))), "up to 3 wrappers"),
    ],
)
def test_a_wrong_codec_is_refused_where_it_is_declared(codec, why):
    app = Skiplock("sqlite:///unused.db")
    for declare in (
        lambda: Skiplock("sqlite:///unused.db", codec=codec),
        lambda: Skiplock("sqlite:///unused.db", old_codecs=[codec]),
        lambda: app.queue("mine", codec=codec),
        lambda: with_echo(app, codec=codec),
    ):
        with pytest.raises(InvalidOption, match=why):
            declare()


def test_two_codecs_of_different_classes_cannot_share_a_name():
    class Inverted(Wrapper):
        name = Reversed.name
        wrap = unwrap = staticmethod(lambda data: bytes(255 - each for each in data))

    app = Skiplock("sqlite:///unused.db", codec=Reversed())
    with pytest.raises(InvalidOption, match="reversed"):
        app.queue("other", codec=Inverted())


@pytest.mark.pgmq
def test_the_search_for_plaintext_sees_through_base64(make_app, exposed):
    app = make_app(codec=MessagePack())
    app.send("default", {"word": SECRET})
    assert exposed()


@pytest.mark.pgmq("mail", "audit")
def test_no_way_of_storing_a_job_leaves_plaintext(make_app, sql, exposed):
    app = make_app(codec=Encrypted(keys=OLD))
    echo = with_echo(app)
    for queue in ("mail", "audit"):
        app.handler(queue)(lambda job: job.data)
        app.queue(queue).subscribe("news")

    async def store_async():
        async with app.sink() as sink:
            await sink.apush(echo.prepare(SECRET))
        await echo.aenqueue(SECRET)
        await app.asend("mail", SECRET)
        await app.aenqueue_many([echo.prepare(SECRET)])
        await app.apublish("news", SECRET)
        assert await (await echo.aenqueue("draft")).areplace(echo.prepare(SECRET))

    asyncio.run(store_async())
    with app.sink() as sink:
        sink.push(echo.prepare(SECRET))
    echo.enqueue(SECRET)
    app.send("mail", SECRET)
    app.enqueue_many([echo.prepare(SECRET)])
    app.publish("news", SECRET)
    assert echo.enqueue("draft").replace(echo.prepare(SECRET))
    assert echo.using(delay=3600).enqueue(SECRET).update(delay=0)
    lent = echo.using(connection=(connection := sql.connect())).enqueue(SECRET)
    connection.commit()
    assert exposed() == []

    assert drain(app) == {"completed": 16}
    assert exposed() == []
    assert {job.result for job in app.where()} == {SECRET} == {lent.result(0)}


@on_one_database
def test_no_way_of_giving_a_result_leaves_plaintext(make_app, sql, exposed):
    app = make_app(codec=Encrypted(keys=OLD))
    connection = sql.connect()

    @app.task
    def marked() -> None:
        current_job().succeed(SECRET)

    @app.task
    def in_transaction(db=Transaction()) -> str:
        return SECRET

    @app.task
    def completed() -> None:
        connection.execute("BEGIN IMMEDIATE")
        current_job().complete(SECRET, connection=connection)
        connection.commit()

    app.enqueue_many(each.prepare() for each in (marked, in_transaction, completed))
    drain(app)
    app.send("by-hand", SECRET)
    [claim] = app.queue("by-hand").fetch()
    app.claim(claim.token).complete(claim.job.data)
    assert [job.result for job in app.where()] == [SECRET] * 4
    assert exposed() == []


def test_a_duplicate_is_found_and_replaces_though_each_ciphertext_differs(jobs, exposed):
    echo = with_echo(jobs, codec=Encrypted(keys=OLD))
    same = [echo.using(unique=True).enqueue(SECRET) for _ in range(2)]
    latest = echo.using(unique=Unique("key", replace=True))
    replaced = [latest.enqueue("draft"), latest.enqueue(SECRET)]
    assert [each.created for each in same + replaced] == [True, False, True, False]
    assert [job.data for job in jobs.where()] == [{"value": SECRET}] * 2
    assert exposed() == []


@pytest.mark.pgmq
def test_replace_stores_the_codec_of_the_app_that_replaces(make_app):
    plain, packed = make_app(), make_app(codec=MessagePack())
    job_id = plain.send("default", "first").id
    for app, value, name in ((packed, "second", "msgpack"), (plain, "third", "")):
        handle = app.handle(job_id, queue="default")
        assert handle.replace(app.prepare("default", value))
        assert (handle.get().data, codec_of(handle)) == (value, name)


@pytest.mark.only("postgresql")
@pytest.mark.pgmq
def test_schedules_keep_their_calls_encrypted(make_app, exposed):
    app = make_app(codec=Encrypted(keys=OLD))
    echo = with_echo(app)
    app.schedule("declared", 1, echo.prepare(SECRET))
    app.schedules.set("set", 1, echo.prepare(SECRET))
    with app.worker():
        ended = app.where(state="completed")
        until(lambda: {job.schedule for job in ended} == {"declared", "set"})
    assert {job.result for job in ended} == {SECRET}
    assert exposed() == []


@pytest.mark.pgmq("dead")
def test_a_dead_letter_stays_encrypted_and_can_be_read_and_redriven(jobs, exposed):
    mended = []

    @jobs.task(codec=Encrypted(MessagePack(), keys=OLD), dead_letter="dead")
    def fragile(value: str) -> str:
        if not mended:
            raise Fail("not yet")
        return value

    fragile.enqueue(SECRET)
    drain(jobs)
    letters = jobs.where(queue="dead", data={"value": SECRET})
    assert (letters.count(), exposed()) == (1, [])
    mended.append(True)
    assert letters.redrive() == 1
    drain(jobs)
    assert [job.result for job in jobs.where(state="completed")] == [SECRET]
    assert exposed() == []


@on_one_database
def test_a_child_process_opens_the_data_and_seals_the_result(make_app, fleet, exposed):
    app = make_app(codec=Encrypted(keys=OLD))
    handle = app.send("default", {"text": SECRET}, task="echo")
    fleet.worker(app="tests.support.apps.child_processes", JOB_KEYS=OLD)
    assert handle.result(30) == SECRET
    assert names(handle.get()._record.result) == "msgpack+aes"
    assert exposed() == []


@pytest.mark.pgmq
def test_where_looks_inside_what_it_can_read_and_passes_over_the_rest(make_app):
    apps = [make_app(codec=each) for each in (None, MessagePack(), Encrypted(keys=OLD))]
    ids = [app.send("default", {"order": {"id": 7}}).id for app in apps]
    apps[2].send("default", {"order": {"id": 8}})
    found = [[job.id for job in app.where(data={"order": {"id": 7}})] for app in apps]
    assert found == [ids[:2], ids[:2], ids]


def test_the_kit_reads_encrypted_calls():
    app = Skiplock("sqlite:///unused.db", codec=Encrypted(MessagePack(), keys=OLD))

    @app.task
    def renew(card: Card) -> Card:
        return card

    with Kit(app) as kit:
        handle = renew.enqueue(CARD)
        assert names(kit.assert_enqueued(renew, CARD).payload) == "msgpack+aes"
        kit.drain()
        assert handle.result(0) == CARD


@on_one_database
def test_keys_are_rotated_while_jobs_wait(make_app):
    steps = [[OLD], [OLD, NEW], [NEW, OLD], [NEW]]
    apps = [make_app(codec=Encrypted(keys=keys)) for keys in steps]
    handles = [with_echo(app).enqueue(number) for number, app in enumerate(apps)]
    old, new = key_of(handles[0]), key_of(handles[3])
    assert old != new
    assert list(map(key_of, handles)) == [old, old, new, new]

    assert drain(apps[2]) == {"completed": 4}
    assert [apps[3].handle(each.id).result(0) for each in handles] == [0, 1, 2, 3]
    with pytest.raises(MissingCodec, match=new):
        handles[0].result(0)
    with pytest.raises(MissingCodec, match=old):
        _ = apps[3].get(handles[0].id).data


def test_a_key_is_the_same_in_each_of_its_forms():
    raw = base64.urlsafe_b64decode(NEW)
    standard = base64.b64encode(raw).decode()
    assert standard != NEW
    forms = [[raw], [NEW], [NEW.encode()], (standard,), NEW.rstrip("="), f" {NEW}\n"]
    forms += [raw.hex(), raw.hex().upper(), f"{NEW},{OLD}", f"{NEW}, {OLD},"]
    sealed = Encrypted(keys=NEW).wrap(b"data")
    assert {Encrypted(keys=form).unwrap(sealed) for form in forms} == {b"data"}
    assert len({Encrypted(keys=Encrypted.new_key()).name for _ in range(20)}) == 20


@pytest.mark.parametrize("keys", ["", [], None, "password", "x" * 32, [bytes(16)], [OLD, None]])
def test_what_is_not_a_key_is_refused(keys):
    with pytest.raises(InvalidOption, match="Encrypted: "):
        Encrypted(keys=keys)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Encrypted(keys=OLD[:-3]),
        lambda: Encrypted(keys={OLD}),
        lambda: Encrypted(OLD, keys=NEW),
        lambda: Skiplock("sqlite:///unused.db", codec=OLD),
        lambda: Skiplock("sqlite:///unused.db", old_codecs=OLD),
        lambda: Skiplock("sqlite:///unused.db", old_codecs=[OLD]),
        lambda: Skiplock("sqlite:///unused.db").queue("vault", codec=OLD),
        lambda: with_echo(Router(), codec=OLD),
    ],
)
def test_no_error_shows_a_key_that_was_put_in_the_wrong_place(mistake):
    with pytest.raises(InvalidOption) as caught:
        mistake()
    assert OLD[:20] not in "".join(traceback.format_exception(caught.value))


@on_one_database
def test_no_repr_pickle_or_log_holds_a_key(make_app, caplog):
    caplog.set_level(logging.DEBUG, "skiplock")
    app = make_app(codec=(codec := Encrypted(keys=OLD)))

    @app.task(codec=codec)
    def doomed(value: str) -> None:
        raise Fail

    handle = doomed.enqueue(SECRET)
    drain(app)
    with pytest.raises(JobFailed) as caught:
        handle.result(0)
    things = app, codec, vars(codec), doomed, doomed.prepare(SECRET), handle, caught.value
    pickled = pickle.dumps(caught.value)
    shown = f"{things}{caplog.text}".encode() + pickled
    raw = base64.urlsafe_b64decode(OLD)
    for form in (raw, repr(raw)[2:-1], raw.hex(), OLD, SECRET):
        assert (form if isinstance(form, bytes) else form.encode()) not in shown


@on_one_database
def test_a_job_that_was_pickled_reads_its_data_unless_that_needs_a_key(make_app):
    plain, sealed = (
        pickle.loads(pickle.dumps(make_app(codec=codec).send("default", SECRET).get()))
        for codec in (None, Encrypted(keys=OLD))
    )
    assert plain.data == SECRET
    with pytest.raises(MissingCodec):
        _ = sealed.data


@pytest.mark.pgmq
def test_a_job_whose_key_is_missing_is_kept_for_a_worker_that_has_it(make_app, caplog):
    holder, stranger = make_app(codec=Encrypted(keys=OLD)), make_app(codec=Encrypted(keys=NEW))
    kept = with_echo(holder, retry=Retry(1)).enqueue(SECRET)
    readable = with_echo(stranger).enqueue("other")

    assert drain(stranger) == {"set aside": 1, "completed": 1}
    job = stranger.get(kept.id, queue="default")
    assert (job.state, job.attempt, job.errors, readable.result(0)) == ("blocked", 1, [], "other")
    [error] = [each for each in caplog.records if each.levelno == logging.ERROR]
    assert key_of(kept) in error.getMessage()
    with pytest.raises(MissingCodec, match=f"job {job.id}: .*{key_of(kept)}"):
        _ = job.data
    with holder.worker():
        assert kept.result(30) == SECRET


@on_one_database
def test_a_batch_leaves_out_a_job_whose_codec_is_missing_until_it_is_an_old_one(make_app, caplog):
    batches = []
    for value, codec in enumerate((None, Reversed(Text()), Compressed(MessagePack()))):
        make_app(codec=codec).send("numbers", value)
    for old in ([], [Reversed()], [Reversed(Text())]):
        app = make_app(old_codecs=old)
        app.handler("numbers", batch_size=9)(lambda batch: batches.append([j.data for j in batch]))
        drain(app)
    assert batches == [[0, 2], [1]]
    assert "'reversed', which this app lacks" in caplog.text
    assert codec_of(app.send("numbers", 3)) == ""


@on_one_database
def test_a_worker_does_not_take_again_a_job_whose_key_it_lacks(make_app, sql, table):
    with_echo(make_app(codec=Encrypted(keys=OLD))).enqueue(SECRET)
    with_echo(stranger := make_app())
    assert [drain(stranger), drain(stranger)] == [{"set aside": 1}, {}]
    assert sql(f"SELECT claim FROM {table('job')}") == [(1,)]


@on_one_database
def test_data_that_was_changed_fails_each_attempt_and_never_reaches_the_handler(jobs, sql, table):
    reached = []
    jobs.handler("vault", retry=Retry(2, delay=0), codec=Encrypted(keys=OLD))(reached.append)
    handle = jobs.send("vault", "ab")
    head, text = json.loads(handle.get().payload).rsplit(":", 1)
    data = base64.b64decode(text)
    handle.cancel()
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    stored = [(head, each) for each in (*changed, data[:-1], data[:5], b"", data + b"\0")]
    bomb = zlib.compress(b" " * (8 * 2**20 + 2) + b"1")
    stored += [("skiplock:json+zlib", each) for each in (bomb, zlib.compress(b"1")[:-1])]
    stored.append(("skiplock:msgpack", b"\xc1"))
    handles = jobs.enqueue_many(jobs.prepare("vault", None) for _ in stored)
    with sql.connect() as connection:
        for handle, (head, each) in zip(handles, stored, strict=True):
            payload = f'"{head}:{base64.b64encode(each).decode()}"'
            connection.execute(
                f"UPDATE {table('job')} SET payload = ? WHERE id = ?", [payload, handle.id]
            )

    drain(jobs)
    assert reached == []
    for job in (each.get() for each in handles):
        assert (job.state, [error.type for error in job.errors]) == ("failed", ["CodecError"] * 2)
        with pytest.raises(CodecError, match=f"job {job.id}: cannot read its data"):
            _ = job.data


@pytest.mark.pgmq("plain", "packed", "squeezed", "dead")
def test_a_string_that_looks_sealed_is_only_a_string(jobs):
    texts = ["skiplock:", "skiplock:json:NDI=", "skiplock:json+aes-000000000000:AAAA"]

    def receive(job: Job[str]) -> str:
        if job.queue == "plain":
            raise Fail
        return job.data

    jobs.handler("plain", dead_letter="dead")(receive)
    jobs.handler("dead")(receive)
    jobs.handler("packed", codec=MessagePack())(receive)
    jobs.handler("squeezed", codec=Compressed())(receive)
    jobs.enqueue_many(jobs.prepare(q, t) for q in ("plain", "packed", "squeezed") for t in texts)
    drain(jobs)
    for queue in ("dead", "packed", "squeezed"):
        ended = sorted((job.data, job.result) for job in jobs.where(queue=queue))
        assert ended == [(text, text) for text in sorted(texts)]
