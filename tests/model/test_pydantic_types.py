"""Pydantic's types and constraints are honoured wherever an annotation has them."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID

import annotated_types as at
import msgspec
import pydantic
import pytest
from pydantic import (
    UUID4,
    AfterValidator,
    AnyUrl,
    AwareDatetime,
    BeforeValidator,
    ByteSize,
    Field,
    HttpUrl,
    IPvAnyAddress,
    IPvAnyNetwork,
    Json,
    JsonValue,
    NegativeInt,
    PastDate,
    PositiveFloat,
    PositiveInt,
    PostgresDsn,
    SecretStr,
    StrictInt,
    StringConstraints,
    UrlConstraints,
    WrapValidator,
    conlist,
)
from typing_extensions import TypeAliasType

from skiplock import InvalidOption, InvalidPayload, Job, JobFailed
from skiplock.model.serialization import Shape
from skiplock.model.signature import Arguments
from tests.model.test_serialization import Cat, Dog, Opaque, echo_of

T = TypeVar("T")
SITE = "https://example.com/"
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
NAIVE = NOON.replace(tzinfo=None)
RANDOM = UUID("1b4e28ba-2fa1-41d2-883f-0016d3cca427")
Lower = Annotated[str, AfterValidator(str.lower)]
Count = TypeAliasType("Count", PositiveInt)
Few = TypeAliasType("Few", Annotated[list[T], Field(max_length=2)], type_params=(T,))
Pet = TypeAliasType("Pet", Cat | Dog)


def known(name):
    if name != "ann":
        raise ValueError(f"nobody is called {name}")
    return name


def in_cents(value):
    return int(value.lstrip("$")) * 100 if isinstance(value, str) else value


def sort_in_place(items):
    items.sort()
    return items


@dataclass(frozen=True, slots=True)
class Line:
    count: PositiveInt
    photo: bytes = b"\xff"
    tags: list[Lower] = field(default_factory=list)


@dataclass
class Visit:
    site: HttpUrl
    at: AwareDatetime
    then: "Visit | None" = None
    host: str = field(init=False, default="")

    def __post_init__(self):
        self.host = self.site.host


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class BoxOfCounts(Box[PositiveInt]):
    pass


@dataclass
class WithField:
    count: int = Field(default=2, gt=0)


class Hook(TypedDict):
    url: HttpUrl
    tries: NotRequired[PositiveInt]


class Paid(msgspec.Struct, tag=True, rename="camel"):
    in_cents: PositiveInt


class Waived(msgspec.Struct, tag=True):
    pass


class Size(NamedTuple):
    width: PositiveInt
    height: PositiveInt = 1


@pydantic.dataclasses.dataclass
class Seat:
    row: int = Field(gt=0, alias="rowNumber")
    ticket: bytes = b"\xff"

    @pydantic.model_validator(mode="after")
    def exists(self):
        assert self.row != 13, "there is no such row"
        return self


@pydantic.dataclasses.dataclass
class Stand:
    area: str


@dataclass
class Yes:
    kind: Literal["yes"] = "yes"


@dataclass
class No:
    kind: Literal["no"] = "no"


def refuse(value):
    raise KeyError(value)


# The annotation, a good value, a bad value, and words of the error.
RULES = {
    "PositiveInt": (PositiveInt, 5, -5, r">= 1 - at `\$.value`"),
    "Field": (Annotated[str, Field(max_length=3)], "abc", "hunter2", "length <= 3"),
    "pattern": (Annotated[str, Field(pattern="^a")], "abc", "hunter2", "should match pattern"),
    "digits": (Annotated[Decimal, Field(max_digits=2)], Decimal("1.5"), Decimal(123), "2 digits"),
    "annotated_types": (Annotated[date, at.Gt(date.min)], date.max, date.min, "meets Gt"),
    "multiple": (Annotated[float, at.MultipleOf(0.1)], 0.3, 0.35, "MultipleOf"),
    "predicate": (at.LowerCase[str], "ann", "Hunter2", "islower"),
    "zone": (Annotated[datetime, at.Timezone(...)], NOON, NAIVE, "Timezone"),
    "duration": (Annotated[timedelta, Field(gt=timedelta())], timedelta(1), timedelta(), "Gt"),
    "bytes": (
        Annotated[bytes, Field(max_length=1, title="x"), AfterValidator(bytes)],
        b"\xff",
        b"ab",
        "at most 1",
    ),
    "with Meta": (Annotated[PositiveInt, msgspec.Meta(le=5)], 5, 6, "<= 5"),
    "beyond 64 bits": (Annotated[int, Field(gt=2**70)], 2**71, 2**70, "Gt"),
    "strict": (StrictInt, 1, "1", "Expected `int`"),
    "validator": (Annotated[str, AfterValidator(known)], "ann", "hunter2", "nobody is called"),
    "KeyError": (Annotated[str, AfterValidator(refuse)] | None, None, "hunter2", "KeyError"),
    "wrap": (Annotated[int, WrapValidator(lambda v, f: f(v))], 1, "hunter2", "valid integer"),
    "UUID4": (UUID4, RANDOM, UUID(int=1), "version 4"),
    "HttpUrl": (HttpUrl, HttpUrl(SITE), "ftp://hunter2", "scheme"),
    "DSN": (PostgresDsn, PostgresDsn("postgres://a@b/c"), "hunter2", "valid URL"),
    "URL rules": (
        Annotated[AnyUrl, UrlConstraints(allowed_schemes=["https"])],
        AnyUrl(SITE),
        AnyUrl("ftp://hunter2"),
        "scheme",
    ),
    "AwareDatetime": (AwareDatetime, NOON, NAIVE, "timezone"),
    "PastDate": (PastDate, date(2000, 1, 1), date.max, "in the past"),
    "address": (IPvAnyAddress, IPv4Address("10.0.0.1"), "hunter2", "IPv4 or IPv6"),
    "network": (IPvAnyNetwork, IPv6Network("2001:db8::/32"), "hunter2", "IPv4 or IPv6"),
    "ipaddress": (IPv4Address, IPv4Address("10.0.0.1"), "hunter2", "Invalid IPv4Address"),
    "ByteSize": (ByteSize, ByteSize(5), "hunter2", "could not parse"),
    "list": (list[PositiveInt], [1], [1, 0], r"`\$.value\[1\]`"),
    "list of structs": (conlist(Waived, max_length=1), [Waived()], [Waived()] * 2, "length <= 1"),
    "dict": (dict[str, AwareDatetime], {"a": NOON}, {"a": NAIVE}, "timezone"),
    "keys": (dict[Annotated[int, at.MultipleOf(2)], str], {2: "a"}, {1: "a"}, "MultipleOf"),
    "URL keys": (dict[HttpUrl, int], {HttpUrl(SITE): 1}, {"hunter2": 1}, "valid URL"),
    "optional": (HttpUrl | None, None, "hunter2", "valid URL"),
    "optional inside": (Annotated[int | None, Field(gt=0)], None, 0, "Gt|>= 1"),
    "union": (PositiveInt | NegativeInt | str, -1, 0, "no member of the union"),
    "int or float": (PositiveFloat | PositiveInt, 1, -1, "no member of the union"),
    "URL or path": (HttpUrl | list[Path], [Path("a")], "hunter2", "valid URL"),
    "alias": (list[Count], [1], [0], ">= 1"),
    "generic alias": (Few[Count], [1], [1, 2, 3], "length <= 2"),
    "alias of models": (Pet, Dog(), {"kind": "hunter2"}, "should be 'cat'"),
    "alias of itself": (JsonValue, {"a": [1]}, NOON, "come back as a str"),
    "NewType": (NewType("Id", PositiveInt), 1, 0, ">= 1"),
    "dataclass": (list[Line], [Line(1)], [Line(0)], r">= 1 - at `\$.value\[0\].count`"),
    "dataclass in itself": (
        Visit,
        Visit(HttpUrl(SITE), NOON, Visit(HttpUrl(SITE), NOON)),
        Visit(HttpUrl(SITE), NOON, Visit(HttpUrl(SITE), NAIVE)),
        r"timezone.* - at `\$.value.then.at`",
    ),
    "generic": (Box[HttpUrl], Box(HttpUrl(SITE)), Box("hunter2"), "valid URL"),
    "generic parent": (BoxOfCounts, BoxOfCounts(1), BoxOfCounts(0), ">= 1"),
    "models in a dataclass": (Box[Cat | Dog], Box(Dog()), Box(1), "should be an object"),
    "Field in a dataclass": (WithField, WithField(1), WithField(0), ">= 1"),
    "TypedDict": (Hook, {"url": HttpUrl(SITE)}, {"url": SITE, "tries": 0}, ">= 1"),
    "tagged structs": (Paid | Waived, Paid(1), Paid(0), ">= 1"),
    "NamedTuple": (Size, Size(1), Size(1, 0), ">= 1"),
    "Pydantic dataclass": (Seat, Seat(rowNumber=1), {"row": 13}, "no such row"),
    "Pydantic dataclasses": (Seat | Stand, Stand("north"), {"row": 0}, "greater than 0"),
    "discriminator": (
        Annotated[Yes | No, Field(discriminator="kind")],
        No(),
        {"kind": "hunter2"},
        "does not match",
    ),
}


def arguments_of(annotation):
    return Arguments("task 'echo'", echo_of(annotation))


def shown(value):
    """Unlike ==, this tells 1 from 1.0. Pydantic has a class of its own for UTC."""
    return re.sub(r"TzInfo\((0|UTC)\)", "datetime.timezone.utc", repr(value))


def arrives(annotation, value):
    arguments = arguments_of(annotation)
    stored = arguments.shape.encode(arguments.bind([value], {}))
    return json.loads(stored)["value"], arguments.decode(stored)[0][0]


@pytest.mark.parametrize("case", RULES)
def test_a_good_value_arrives_and_a_bad_one_is_refused_without_being_quoted(case):
    annotation, good, bad, words = RULES[case]
    assert shown(arrives(annotation, good)[1]) == shown(good)
    result = Shape("the result", annotation)
    assert shown(result.decode(result.encode(good))) == shown(good)
    with pytest.raises(InvalidPayload, match=words) as refusal:
        arrives(annotation, bad)
    assert "hunter2" not in str(refusal.value).lower()
    with pytest.raises(InvalidPayload):
        result.encode(bad)


# The annotation, the value that is given, what is stored, and what the function gets.
CONVERTED = {
    "text for a URL": (HttpUrl, "https://example.com", "https://example.com", HttpUrl(SITE)),
    "mixed": (list[HttpUrl], [SITE, HttpUrl(SITE)], [SITE, SITE], [HttpUrl(SITE)] * 2),
    "in a set": (set[Lower], {"A"}, ["A"], {"a"}),
    "as keys": (dict[Lower, Lower], {"A": "B"}, {"A": "B"}, {"a": "b"}),
    "in a TypedDict": (Hook, {"url": SITE}, {"url": SITE}, {"url": HttpUrl(SITE)}),
    "stripped": (Annotated[str, StringConstraints(strip_whitespace=True)], " a", " a", "a"),
    "applied once": (Annotated[int, AfterValidator(lambda n: 2 * n)], 2, 2, 4),
    "in place": (
        Annotated[list[Lower], AfterValidator(sort_in_place)],
        ["B", "A"],
        ["B", "A"],
        ["a", "b"],
    ),
    "to another type": (Annotated[HttpUrl, AfterValidator(str)], HttpUrl(SITE), SITE, SITE),
    "from another type": (Annotated[int, BeforeValidator(in_cents)], "$5", 500, 500),
    "from other keys": (
        Annotated[Cat, BeforeValidator(lambda cat: {"weight": cat["kg"]})],
        {"kg": 2},
        {"kg": 2},
        Cat(weight=2),
    ),
    "before bytes": (Annotated[bytes, BeforeValidator(bytes.strip)], b" \xff", "IP8=", b"\xff"),
    "before a struct": (
        Annotated[Paid, BeforeValidator(lambda paid: paid)],
        Paid(1),
        {"type": "Paid", "inCents": 1},
        Paid(1),
    ),
    "about the type": (
        Annotated[pydantic.InstanceOf[Stand], pydantic.Strict()],
        Stand("a"),
        {"area": "a"},
        Stand("a"),
    ),
    "JSON text": (Json[list[int]], "[1]", [1], [1]),
    "a description": (
        Annotated[bytes, Field(description="x", alias="y")],
        b"\xff",
        "/w==",
        b"\xff",
    ),
}


@pytest.mark.parametrize("case", CONVERTED)
def test_the_function_gets_what_the_validators_make_of_a_value(case):
    annotation, given, stored, gets = CONVERTED[case]
    assert arrives(annotation, given) == (stored, gets)


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Annotated[float | None, AfterValidator(lambda x: x)], float("nan"), "is nan"),
        (Annotated[list, AfterValidator(list)], [(1,)], "tuple .* as a list"),
        (Hook, {"url": SITE, "more": 1}, "keys"),
        (SecretStr, "hunter2", "look the secret up"),
        (HttpUrl | str, HttpUrl(SITE), "come back as a str"),
    ],
)
def test_a_validator_hides_no_loss_in_storage(annotation, value, cause):
    with pytest.raises(InvalidPayload, match=cause):
        arrives(annotation, value)


def test_rules_do_not_change_the_stored_form():
    assert arrives(Line, Line(1))[0] == {"count": 1, "photo": "/w==", "tags": []}
    assert arrives(Paid | Waived, Paid(1))[0] == {"type": "Paid", "inCents": 1}
    assert arrives(Seat, Seat(rowNumber=1))[0] == {"row": 1, "ticket": "/w=="}


def test_fields_that_are_left_out_get_their_defaults():
    shape = Shape("the data", tuple[Line, WithField, Size, Seat])
    assert shape.decode('[{"count": 1}, {}, [2], {"rowNumber": 3}]') == (
        Line(1),
        WithField(2),
        Size(2, 1),
        Seat(rowNumber=3),
    )


def test_what_pydantic_cannot_read_either_is_named_as_an_option():
    with pytest.raises(InvalidOption, match="Opaque"):
        arguments_of(Box[Cat | Opaque])


@pytest.mark.only("sqlite")
def test_a_stored_bad_value_fails_its_job_in_a_task_and_in_a_handler(jobs):
    @jobs.task
    def fetch(site: HttpUrl, tries: PositiveInt) -> HttpUrl:
        return site

    @jobs.handler("hooks")
    def deliver(job: Job[Hook]) -> str:
        return job.data["url"].host

    good = fetch.enqueue(SITE, 1), jobs.send("hooks", {"url": SITE, "unread": 1})
    bad = [
        jobs.send("default", {"site": "ftp://hunter2", "tries": 1}, task="fetch"),
        jobs.send("default", {"site": SITE, "tries": -12345}, task="fetch"),
        jobs.send("hooks", {"url": "hunter2"}),
    ]
    jobs.worker().run(until_idle=True)
    assert [each.result(0) for each in good] == [HttpUrl(SITE), "example.com"]
    for handle in bad:
        with pytest.raises(JobFailed, match="must fit the annotation") as failure:
            handle.result(0)
        [error] = failure.value.job.errors
        assert not any(value in error.message + error.traceback for value in ("hunter2", "12345"))


@pytest.mark.only("sqlite")
def test_a_field_as_a_default_gives_its_rules_and_its_value(jobs):
    @jobs.task(unique=True, group=lambda size, tags: f"{size}{tags}")
    def page(
        size: int = Field(default=10, le=50),
        number: int = Field(gt=0),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ) -> str:
        return repr((size, number, tags))

    handle = page.enqueue(number=1)
    assert page.enqueue(10, 1).id == handle.id
    assert handle.get().group == "10[]"
    for args, cause in [((51, 1), "<= 50"), ((1, 0), ">= 1"), ((1,), "'number'")]:
        with pytest.raises(InvalidPayload, match=cause):
            page.enqueue(*args)
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == "(10, 1, [])"


def test_annotated_types_is_honoured_without_importing_pydantic():
    code = """if True:
        import sys, typing, annotated_types as at, skiplock
        from skiplock.model.serialization import Shape
        shape = Shape("it", typing.Annotated[int, at.MultipleOf(2), at.Gt(0)])
        try:
            print(shape.encode(2), shape.encode(3))
        except skiplock.InvalidPayload as error:
            print(error, "pydantic" in sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip().endswith("MultipleOf(multiple_of=2) False")
