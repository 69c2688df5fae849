"""Arguments and results come back exactly, or are refused before any SQL."""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NoReturn, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

from skiplock import InvalidOption, InvalidPayload, JobFailed, Retry, Skiplock, current_job
from skiplock.model.serialization import Shape

LIMIT = 4 * 1024 * 1024
NEW_YORK = ZoneInfo("America/New_York")
T = TypeVar("T")


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    HIGH = 2


class Access(Flag):
    READ = 1
    WRITE = 2


@dataclass
class Point:
    x: float
    label: Any = None


@dataclass
class Point3(Point):
    z: float = 0


@dataclass
class Tree:
    children: "list[Tree]"


@dataclass
class Box(Generic[T]):
    item: T


@dataclass(eq=False)
class NeverEqual:
    x: int


@dataclass
class Reading:
    value: float | None = field(compare=False)


@dataclass
class EqualById:
    id: int
    extra: Any

    def __eq__(self, other):
        return self.id == other.id


class Pair(NamedTuple):
    left: int
    right: UUID


class Invoice(TypedDict):
    total: Decimal
    due: date


class Event(msgspec.Struct, rename="camel", tag=True):
    happened_at: datetime


class Silence(msgspec.Struct, tag=True):
    pass


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    weight: float | None = None

    @cached_property
    def heavy(self):
        return self.weight > 5


class Kitten(Cat):
    weeks: int = 1


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(BaseModel):
    full_name: str = Field(alias="fullName")
    pets: list[Cat | Dog]
    balance: Decimal


class ReadsAlias(BaseModel):
    user_id: int = Field(validation_alias="userId")


class WritesAlias(BaseModel):
    user_id: int = Field(serialization_alias="userId")


class Login(BaseModel):
    token: SecretStr


@dataclass
class Basket:
    cats: list[Cat]


class Markup(str):
    pass


class Opaque:
    pass


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


def echo_of(annotation):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return echo


@pytest.fixture
def offline(tmp_path):
    """An app that must not reach its database."""
    yield Skiplock(f"sqlite:///{tmp_path}/jobs.db")
    assert not list(tmp_path.iterdir())


EXACT = [
    (None, None),
    (bool, True),
    (int, 2**70),
    (int, -(2**63) - 1),
    (float, -0.0),
    (float, 0.1 + 0.2),
    (float, 5e-324),
    (str, ""),
    (str, "nul \0, \\u0000, emoji 🦔, ' \" \\ %s :name $1 ? \r\n\u2028\uffff "),
    (bytes, bytes(range(256))),
    (datetime, datetime(2031, 5, 6, 7, 8, 9, 123456, UTC)),
    (datetime, datetime(1, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=45)))),
    (datetime, datetime.fromisoformat("2031-05-06T07:08")),
    (date, date.max),
    (time, time(23, 59, 59, 999999)),
    (timedelta, timedelta(days=-400, microseconds=1)),
    (UUID, UUID(int=2**127 + 1)),
    (Decimal, Decimal("1234567890123456789012345678901234567890.10")),
    (Decimal, Decimal("sNaN")),
    (Colour, Colour.RED),
    (Level, Level.HIGH),
    (Access, Access.READ | Access.WRITE),
    (Path, Path("/srv/ünï/a b.txt")),
    (list[Path | None], [Path("a"), None]),
    (int | str, "1"),
    (tuple[int, str], (1, "a")),
    (frozenset[int], frozenset({1})),
    (dict[int, set[str]], {2: {"b"}, 1: set()}),
    (Any, {"z": [1, 1.0, True, None, 2**70], "a\0": {}}),
    (Pair, Pair(1, UUID(int=1))),
    (Invoice, {"total": Decimal("9.90"), "due": date(2031, 1, 1)}),
    (Point, Point(1.5, ["a"])),
    (Tree, Tree([Tree([Tree([])])])),
    (Box[Decimal], Box(Decimal("1.0"))),
    (Reading, Reading(1.5)),
    (Event | Silence, Event(datetime(2031, 1, 1, tzinfo=UTC))),
    (Owner, Owner(fullName="Ann \0🦔", pets=[Dog(), Cat(weight=0.1)], balance=Decimal("0.10"))),
    (ReadsAlias, ReadsAlias(userId=2**70)),
    (list[WritesAlias], [WritesAlias(user_id=7)]),
    (Cat | None, None),
    (dict[str, Cat | Dog], {"a": Dog(), "b": Cat()}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], Dog()),
    (Basket, Basket([Cat()])),
    (
        tuple[Cat, bytes, Silence, Invoice],
        (Cat(), b"\xff", Silence(), {"total": Decimal(1), "due": date.min}),
    ),
]


def test_values_come_back_exactly_as_arguments_and_as_results(jobs):
    tasks = [jobs.task(echo_of(kind), name=f"echo{n}") for n, (kind, _) in enumerate(EXACT)]
    values = [value for _, value in EXACT]
    singly = [task.enqueue(value) for task, value in zip(tasks, values, strict=True)]
    bulk = jobs.enqueue_many(task.prepare(value) for task, value in zip(tasks, values, strict=True))
    jobs.worker().run(until_idle=True)
    # Unlike ==, repr tells 1 from 1.0 and 1.10 from 1.1.
    for handles in (singly, bulk):
        assert [repr(handle.result(0)) for handle in handles] == [repr(each) for each in values]


def through(annotation, value):
    shape = Shape("the value", annotation)
    return shape.decode(shape.encode(value))


def test_a_value_is_not_refused_merely_for_being_unequal_to_its_copy():
    assert through(NeverEqual, NeverEqual(1)).x == 1
    repeated_hour = datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=NEW_YORK)
    assert through(datetime, repeated_hour).isoformat() == "2026-11-01T01:30:00-05:00"
    cat = Cat(weight=9)
    assert cat.heavy
    assert through(Cat, cat).weight == 9


def test_an_equal_value_arrives_as_the_annotated_type():
    assert repr(through(float, 1)) == "1.0"
    assert type(through(str, Markup("<b>"))) is str
    assert type(through(int, Level.HIGH)) is int


def cyclic():
    value = []
    value.append(value)
    return value


REFUSED = {
    "nan": (float, math.nan, r"`\$.value` is nan"),
    "optional nan": (float | None, math.nan, "is nan"),
    "infinity": (Any, -math.inf, "is -inf"),
    "nan in a list": (Any, {"a": [0, math.nan]}, r"`\$.value.a.1` is nan"),
    "nan in a set": (set[float], {math.nan}, "is nan"),
    "nan in a dataclass": (Point, Point(math.nan), r"`\$.value.x` is nan"),
    "nan in a model": (list[Cat], [Cat(weight=math.nan)], "weight` is nan"),
    "nan in an uncompared field": (list[Reading], [Reading(math.nan)], "is nan"),
    "change hidden by __eq__": (EqualById, EqualById(1, (1,)), "tuple .* as a list"),
    "surrogate": (str, "a\ud800", "surrogate"),
    "surrogate key": (Any, {"\udfff": 1}, "surrogate"),
    "tuple under Any": (Any, [(1, 2)], "tuple .* as a list"),
    "set under Any": (Any, {1}, "set .* as a list"),
    "int keys under Any": (Any, {1: "a"}, "keys .* would change"),
    "bytes under Any": (Any, b"a", "bytes .* as a str"),
    "date under Any": (dict, {"a": date.max}, "date .* as a str"),
    "enum under Any": (Any, Colour.RED, "Colour .* as a str"),
    "dataclass under Any": (Any, Point(1), "Point .* as a dict"),
    "dataclass subclass": (Point, Point3(1, z=2), "Point3 .* as a Point"),
    "model subclass": (Cat, Kitten(), "Kitten .* as a Cat"),
    "extra TypedDict key": (Invoice, {"total": Decimal(1), "due": date.min, "x": 1}, "keys"),
    "time in a named zone": (time, time(9, tzinfo=NEW_YORK), "lose its zone"),
    "secret in a model": (Login, Login(token="hunter2"), "SecretStr .* masked"),
    "bare secret": (SecretStr, SecretStr("hunter2"), "look the secret up"),
    "wrong shape for a model": (Cat, {"weight": "hunter2"}, "weight: .*valid number"),
    "wrong type": (int, "7", r"Expected `int`, got `str` - at `\$.value`"),
    "bool for int": (int, True, "got `bool`"),
    "int too long for a float": (float, 2**70 + 1, "int .* as a float"),
    "text for a UUID": (UUID, str(UUID(int=1)), "Pass a UUID"),
    "arbitrary object": (Opaque, Opaque(), "Opaque has no JSON form"),
    "abstract annotation": (Iterable[int], [1], "Iterable cannot be made from JSON"),
    "cycle": (Any, cyclic(), "recursion"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_value_that_would_change_is_refused_before_any_sql(offline, case):
    annotation, value, cause = REFUSED[case]
    task = offline.task(echo_of(annotation))
    for store in (task.enqueue, task.prepare, lambda value: asyncio.run(task.aenqueue(value))):
        with pytest.raises(InvalidPayload, match=f"^task 'echo': the arguments .*{cause}") as error:
            store(value)
        assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("data", [math.nan, {"a": (1,)}, {1: 2}, ["\ud800"], Opaque()])
def test_data_sent_by_name_is_held_to_the_same_rule(offline, data):
    with pytest.raises(InvalidPayload, match=r"^the data"):
        offline.send("inbox", data)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Point | Tree, "more than one dataclass"),
        (str | UUID, "more than one str-like"),
        (Cat | Opaque, "Opaque"),
        ("Missing", "'Missing' is not defined.*top level of the module"),
        ("math.Missing", "no attribute 'Missing'"),
        ("not a type!", "not a type!"),
    ],
    ids=str,
)
def test_an_annotation_that_cannot_be_stored_is_named_at_first_use(offline, annotation, cause):
    task = offline.task(echo_of(annotation))
    for use in (partial(task.enqueue, None), offline.worker().run):
        with pytest.raises(InvalidOption, match=f"^task 'echo': .*{cause}"):
            use()


quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
finite = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | finite | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
hashable = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(st.characters(), max_size=3),
    st.binary(max_size=3),
    st.dates(),
    st.uuids(),
    st.decimals(allow_nan=False),
)
any_values = st.recursive(
    hashable,
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner), st.sets(hashable), st.dictionaries(hashable, inner)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@quick
@given(json_values)
def test_any_json_value_is_accepted_and_unchanged(value):
    assert repr(through(Any, value)) == repr(value)


@quick
@given(any_values)
def test_any_other_value_is_unchanged_or_refused(value):
    try:
        back = through(Any, value)
    except InvalidPayload:
        return
    assert repr(back) == repr(value)


@quick
@given(
    st.tuples(
        st.datetimes(timezones=st.none() | st.just(UTC)).map(lambda at: at.replace(fold=0)),
        st.timedeltas(),
        st.decimals(),
        st.binary(),
        st.dictionaries(st.uuids(), st.builds(Point, finite, st.text()), max_size=2),
    )
)
def test_any_annotated_value_is_accepted_and_unchanged(value):
    annotation = tuple[datetime, timedelta, Decimal, bytes, dict[UUID, Point]]
    assert repr(through(annotation, value)) == repr(value)


def test_arguments_bind_as_in_a_direct_call(jobs):
    unstorable = Opaque()

    @jobs.task
    def plain(a: int, b: Decimal = Decimal(2), default=unstorable) -> str:
        return repr((a, b, default is unstorable))

    @jobs.task
    def keywords(a: int = 1, *, self: date, queue: str = "q", delay: int = 0) -> str:
        return repr((a, self, queue, delay))

    @jobs.task
    def positional(a: int, b: int = 2, c: int = 3, /, d: int = 4) -> str:
        return repr((a, b, c, d))

    @jobs.task
    def variadic(a: int, /, b: int = 2, *args: UUID, c: int = 3, **kwargs: date) -> str:
        return repr((a, b, args, c, kwargs))

    calls = [
        (plain, (1,), {}),
        (plain, (), {"b": Decimal(5), "a": 1}),
        (keywords, (), {"self": date.max, "delay": 9, "queue": "other"}),
        (positional, (1,), {"d": 9}),
        (positional, (1, 8, 9), {}),
        (variadic, (1,), {}),
        (variadic, (1, 5, UUID(int=1)), {"c": 6, "a": date.min, "kwargs": date.max}),
    ]
    handles = [task.enqueue(*args, **kwargs) for task, args, kwargs in calls]
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in handles] == [task(*a, **k) for task, a, k in calls]
    assert handles[0].get().data == {"a": 1}


@pytest.mark.parametrize(
    "function", [lambda a, b=1: None, lambda a, /, *, b=1: None], ids=["plain", "mixed"]
)
@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"a": 1}), ((1,), {"delay": 5})]
)
def test_a_call_that_does_not_fit_the_signature_is_refused(offline, function, args, kwargs):
    with pytest.raises(InvalidPayload, match=r"^task 'add' takes a, b: "):
        offline.task(function, name="add").enqueue(*args, **kwargs)


def postponed(factor: "int", point: "Later") -> "list[Later]":
    return [Later(point.x * factor)]


class Scaler:
    async def __call__(self, point: "Later") -> "list[Later]":
        return postponed(3, point)

    def method(self, point: "Later") -> "list[Later]":
        return postponed(4, point)


@dataclass
class Later:
    x: "Decimal"


def test_postponed_annotations_are_read_in_the_module_of_any_callable(jobs):
    functions = [partial(postponed, 2), Scaler(), Scaler().method]
    one = Later(Decimal(1))
    handles = [jobs.task(postponed).enqueue(1, one)]
    handles += [jobs.task(each, name=f"f{n}").enqueue(one) for n, each in enumerate(functions)]
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in handles] == [[Later(Decimal(n))] for n in (1, 2, 3, 4)]


def text_taking(size, character):
    """Text that is exactly `size` bytes long between its quotes in JSON."""
    count, rest = divmod(size, len(msgspec.json.encode(character)) - 2)
    return character * count + "x" * rest


ROOM_IN_ARGUMENTS = LIMIT - len('{"value":""}')
ROOM_IN_RESULT = LIMIT - len('""')
CHARACTERS = ["x", '"', "'", "\\", "🦔"]


def test_large_arguments_and_results_survive_singly_and_in_bulk(jobs):
    echo = jobs.task(echo_of(str))
    texts = [text_taking(size, each) for size in (8_000, 70_000) for each in CHARACTERS]
    handles = [*map(echo.enqueue, texts), *jobs.enqueue_many(map(echo.prepare, texts))]
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in handles] == texts * 2


@pytest.mark.slow
@pytest.mark.parametrize("character", CHARACTERS[1:], ids=ascii)
def test_arguments_and_results_of_exactly_the_limit_survive(jobs, character):
    argument = text_taking(ROOM_IN_ARGUMENTS, character)
    result = text_taking(ROOM_IN_RESULT, character)

    @jobs.task
    def check(value: str) -> str:
        return result if value == argument else "changed"

    single = check.enqueue(argument)
    _, in_bulk = jobs.enqueue_many([check.prepare(""), check.prepare(argument)])
    jobs.worker().run(until_idle=True)
    # Compared apart from the assert, which would print megabytes.
    intact = [each.result(0) == result for each in (single, in_bulk)]
    assert intact == [True, True]


@pytest.mark.parametrize("character", CHARACTERS, ids=ascii)
def test_one_byte_more_is_refused(offline, character):
    message = "would take 4,194,305 bytes as JSON, and the limit is 4,194,304"
    with pytest.raises(InvalidPayload, match=message):
        offline.task(echo_of(str)).enqueue(text_taking(ROOM_IN_ARGUMENTS + 1, character))
    with pytest.raises(InvalidPayload, match=message):
        offline.send("inbox", text_taking(ROOM_IN_RESULT + 1, character))


def test_an_awkward_result_or_error_ends_only_its_own_job(jobs):
    results = {
        "surrogate": "\ud800",
        "is nan": [math.nan],
        "4,194,305 bytes": "x" * (ROOM_IN_RESULT + 1),
        "no JSON form": Opaque(),
        "as a list": (1, 2),
    }
    errors = {
        "a\0b": ValueError("a\0b"),
        "\\ud800": ValueError("\ud800"),
        "🦔": ValueError("🦔"),
        "nan": ValueError(math.nan),
        "characters left out": ValueError("\\" * 100_000),
        "__str__ raised": Unprintable(),
    }

    @jobs.task
    def returns(key: str) -> object:
        return results[key]

    @jobs.task(retry=Retry(2, delay=0))
    async def raises(key: str) -> NoReturn:
        raise errors[key]

    echo = jobs.task(echo_of(int))
    good = jobs.enqueue_many(map(echo.prepare, range(25)))
    returned = {key: returns.enqueue(key) for key in results}
    raised = {key: raises.enqueue(key) for key in errors}
    good += jobs.enqueue_many(map(echo.prepare, range(25, 50)))
    jobs.worker().run(until_idle=True)

    assert [each.result(0) for each in good] == list(range(50))
    for cause, handle in returned.items():
        with pytest.raises(JobFailed, match=f"InvalidPayload: .*the result .*{cause}") as failure:
            handle.result(0)
        assert len(failure.value.job.errors) == 1, "its work was done, so it must not run again"
    for text, handle in raised.items():
        job = handle.get()
        assert (job.state, len(job.errors)) == ("failed", 2)
        for error in job.errors:
            assert text in error.message
            assert "raise errors[key]" in error.traceback
            assert len(error.message) + len(error.traceback) < 50_000


def test_a_result_that_does_not_fit_its_annotation_fails_the_job(jobs):
    @jobs.task
    def count(result) -> int:
        return result

    handles = [count.enqueue("7"), count.enqueue(None)]
    jobs.worker().run(until_idle=True)
    for handle in handles:
        with pytest.raises(JobFailed, match="Expected `int`"):
            handle.result(0)


def test_a_bad_row_from_plain_sql_fails_alone_and_keeps_its_data(jobs, sql, table):
    @jobs.task(retry=Retry(2, delay=0))
    def double(n: int) -> int:
        return 2 * n

    bad = {
        '{"n": "seven"}': "Expected `int`, got `str`",
        "{}": "missing required field `n`",
        "[1]": "Expected `object`",
        "{'n': 🦔": "malformed",
        "": "truncated",
    }
    insert = f"INSERT INTO {table('job')} (queue, task, payload) VALUES ('default', 'double', %s)"
    good = [double.enqueue(1)]
    for payload in [*bad, '{ "n": 21 }']:
        sql(insert, [payload])
    good.append(double.enqueue(2))
    jobs.worker().run(until_idle=True)

    ids = dict(sql(f"SELECT payload, id FROM {table('history')}"))
    assert [each.result(0) for each in good] == [2, 4]
    assert jobs.get(ids['{ "n": 21 }']).result == 42
    for payload, cause in bad.items():
        job = jobs.get(ids[payload])
        assert job.state == "failed"
        assert cause in job.errors[-1].message
        assert len(job.errors) == 1


def test_reading_data_that_is_not_json_raises_an_error_of_ours(jobs, sql, table):
    sql(f"INSERT INTO {table('job')} (queue, payload) VALUES ('inbox', 'not json')")
    [(job_id,)] = sql(f"SELECT id FROM {table('job')}")
    with pytest.raises(InvalidPayload, match="JSON"):
        _ = jobs.get(job_id).data


class Place(BaseModel):
    city: str = "Oslo"
    street: str | None = None


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    addresses: list[Place] = Field(default=[])
    token: UUID = Field(default_factory=uuid4)


@pytest.mark.only("sqlite")
def test_a_model_arrives_knowing_which_of_its_fields_were_set(jobs):
    seen = []

    @jobs.task
    def update(patch: Patch) -> None:
        seen.append(patch.model_dump(exclude_unset=True))

    patch = Patch(email=None, addresses=[Place(street="Main")])
    update.enqueue(patch)
    jobs.worker().run(until_idle=True)
    assert seen == [{"email": None, "addresses": [{"street": "Main"}], "token": patch.token}]


class Part(BaseModel):
    sku: str
    count: int = 1

    @cached_property
    def label(self):
        return self.sku.upper()


class SameSku(Part):
    colour: str

    def __eq__(self, other):
        return self.sku == other.sku


class Shelf(BaseModel):
    parts: dict[str, list[Part]]


class Store(BaseModel):
    shelves: tuple[Shelf | None, ...]


def test_what_is_known_of_a_models_type_does_not_hide_what_its_value_has():
    shape = Shape("it", Store)

    def store(part):
        return Store(shelves=(None, Shelf(parts={"top": [part]})))

    part = Part(sku="a")
    assert part.label == "A"
    assert shape.encode(store(part)) == '{"shelves":[null,{"parts":{"top":[{"sku":"a"}]}}]}'
    assert '"count":1' in shape.encode(store(Part(sku="a", count=1)))
    with pytest.raises(InvalidPayload, match=r"SameSku at `\$.shelves.1.parts.top.0`"):
        shape.encode(store(SameSku(sku="a", colour="red")))


class Ratio(BaseModel, ser_json_inf_nan="constants"):
    value: float


@pytest.mark.parametrize("annotation", [Ratio, Ratio | None])
def test_a_model_that_writes_infinity_is_refused_since_that_is_not_json(annotation):
    assert Shape("it", annotation).encode(Ratio(value=1)) == '{"value":1.0}'
    with pytest.raises(InvalidPayload):
        Shape("it", annotation).encode(Ratio(value=float("inf")))


@pytest.mark.parametrize("number", [10**4300 - 1, 1 - 10**4299], ids=["highest", "lowest"])
def test_an_integer_may_have_4300_digits(number):
    shape = Shape("it", int)
    assert shape.decode(shape.encode(number)) == number


class Tally(BaseModel):
    count: int


@pytest.mark.parametrize("number", [10**4300, -(10**4299)], ids=["high", "low"])
@pytest.mark.parametrize(
    ("annotation", "make", "path"),
    [
        (int, lambda n: n, "$"),
        (Any, lambda n: {"a": [0, n]}, "$.a.1"),
        (set[int], lambda n: {n}, "$.0"),
        (dict[int, int], lambda n: {n: 1}, "$"),
        (list[Tally], lambda n: [Tally(count=n)], "$.0.count"),
    ],
)
def test_a_longer_integer_is_refused_with_its_place(annotation, make, path, number):
    with pytest.raises(InvalidPayload) as caught:
        Shape("it", annotation).encode(make(number))
    assert f"the integer at `{path}` has more than 4,300 digits" in str(caught.value)


@pytest.mark.only("sqlite")
def test_a_longer_integer_is_refused_wherever_it_would_be_stored(jobs):
    number = 10**4300

    @jobs.task
    def power(n: int) -> int:
        with pytest.raises(InvalidOption, match="progress: done"):
            current_job().progress(number)
        for store in (current_job().save_checkpoint, current_job().emit):
            with pytest.raises(InvalidPayload, match="more than 4,300 digits"):
                store(number)
        return number

    for enqueue in (power.enqueue, partial(jobs.send, "numbers")):
        with pytest.raises(InvalidPayload, match="more than 4,300 digits"):
            enqueue(number)
    for option in ("group", "unique", "priority", "delay"):
        with pytest.raises(InvalidOption, match=f"{option} must be"):
            power.using(**{option: number}).enqueue(1)
    handle = power.enqueue(1)
    jobs.worker().run(until_idle=True)
    with pytest.raises(JobFailed, match=r"the result cannot be stored: .* more than 4,300 digits"):
        handle.result(0)


@pytest.mark.only("sqlite")
def test_a_unique_job_whose_value_is_nested_too_deeply_is_refused(jobs):
    value = []
    for _ in range(2000):  # Python 3.14 can encode this much.
        value = [value]
    with pytest.raises(InvalidPayload, match="nested too deeply"):
        jobs.task(echo_of(Any), unique=True).enqueue(value)
