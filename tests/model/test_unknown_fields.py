"""A task never runs with less than its job holds, and never refuses what its own code stored."""

import json
import os
import pickle
import re
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

import msgspec
import pydantic
import pytest
import typing_extensions
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveInt,
    RootModel,
    Tag,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from skiplock import InvalidOption, InvalidPayload, Job
from skiplock.errors import UnknownArgument
from skiplock.model.signature import Arguments
from skiplock.tasks.definition import TaskDefinition
from tests.model.test_serialization import EXACT, echo_of

T = TypeVar("T")


class Line(BaseModel):
    sku: str = ""


class Order(BaseModel):
    lines: list[Line] = []
    parent: "Order | None" = None


class Forbidding(BaseModel, extra="forbid"):
    sku: str = ""


class Ignoring(BaseModel, extra="ignore"):
    line: Line | None = None


class Allowing(BaseModel, extra="allow"):
    pass


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Card(BaseModel):
    number: str


class Transfer(BaseModel):
    account: str
    urgent: bool = False


@dataclass
class Point:
    x: int = 0
    norm: int = field(init=False, default=0)


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Counted:
    count: PositiveInt = 1


@dataclass
class Tree:
    children: "list[Tree]"


class Options(typing_extensions.TypedDict, total=False):
    depth: int


class Pair(NamedTuple):
    left: int
    right: Point


class Started(msgspec.Struct, tag=True, rename="camel"):
    by_user: int = 0


class Stopped(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    code: int = 0


class Packed(msgspec.Struct, array_like=True, tag=True):
    x: int = 0


@pydantic.dataclasses.dataclass
class Seat:
    row: int = Field(default=1, alias="rowNumber")


class Mixed(BaseModel):
    point: Point | None = None
    options: Options | None = None
    pair: Pair | None = None
    sequence: Sequence[Line] = ()
    queue: deque[Line] = deque()
    mapping: Mapping[str, tuple[Line, ...]] = {}


class Aliased(BaseModel):
    both: Line = Field(default=Line(), alias="Both")
    either: int = Field(default=0, validation_alias=AliasChoices("one", AliasPath("two", 0)))
    deep: int = Field(default=0, validation_alias=AliasPath("outer", "inner"))
    written: int = Field(default=0, serialization_alias="Written")

    @computed_field(alias="Total")
    def total(self) -> int:
        return self.either + self.deep


class Renaming(BaseModel, extra="forbid"):
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def from_old_form(cls, data):
        return {"name" if key == "title" else key: value for key, value in data.items()}


class Unwrapping(BaseModel):
    line: Line

    @field_validator("line", mode="before")
    @classmethod
    def unwrap(cls, value):
        return value.get("wrapped", value) if isinstance(value, dict) else value

    @field_serializer("line")
    def wrap(self, line):
        return {"wrapped": line}


class Versioned(BaseModel):
    n: int = 0

    @model_serializer(mode="wrap")
    def with_version(self, handler):
        return handler(self) | {"version": 2}


class Initialised(BaseModel):
    n: int = 0

    def __init__(self, *, twice=0, **data):
        super().__init__(**{"n": 2 * twice} | data)


class Stamped(BaseModel):
    def model_dump_json(self, **options):
        return '{"stamp": 1}'


class ById(BaseModel):
    id: int

    def __eq__(self, other):
        return self.id == other.id


class ByIdAndMore(ById):
    more: int


def arguments_of(annotation):
    return Arguments("task 'echo'", echo_of(annotation))


def decode(annotation, value):
    return arguments_of(annotation).decode(json.dumps({"value": value}))[0][0]


NEW = {"new": 1}
UNKNOWN = {
    "model": (Line, NEW, "new"),
    "in a list": (Order, {"lines": [{}, NEW]}, "lines.new"),
    "in itself": (Order, {"parent": {"parent": NEW}}, "parent.parent.new"),
    "the first of two": (Order, {"lines": [{"a": 1}], "b": 1}, "lines.a"),
    "in a dict": (dict[str, list[Line]], {"ann@example.com": [NEW]}, "new"),
    "in a tuple": (tuple[int, Line], [1, NEW], "new"),
    "optional": (Line | None, NEW, "new"),
    "null": (Line, {"new": None}, "new"),
    "forbidden": (list[Forbidding], [NEW], "new"),
    "forbidden after a validator": (Renaming, {"title": "a"} | NEW, "new"),
    "renamed": (Card, {"digits": "1"}, "digits"),
    "renamed in a union": (Card | Transfer, {"digits": "1"}, "digits"),
    "below a lenient model": (Ignoring, {"other": 1, "line": NEW}, "line.new"),
    "below an alias": (Aliased, {"Both": NEW}, "Both.new"),
    "beside a field's validator": (Unwrapping, {"line": {}, "new": 1}, "new"),
    "root model": (RootModel[list[Line]], [NEW], "new"),
    "of another tag": (Cat | Dog, {"kind": "dog", "lives": 1}, "lives"),
    "discriminated": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        {"kind": "cat"} | NEW,
        "new",
    ),
    "of another member": (Card | Transfer, {"number": "1", "urgent": True}, "urgent"),
    "beside other kinds": (Line | list[Line] | str, [NEW], "new"),
    "dataclass": (Point, NEW, "new"),
    "generic": (Box[Point], {"item": NEW}, "item.new"),
    "with rules": (Counted, NEW, "new"),
    "with rules around": (Annotated[list[Point], pydantic.AfterValidator(list)], [NEW], "new"),
    "dataclass in itself": (Tree, {"children": [{"children": []} | NEW]}, "children.new"),
    "Pydantic dataclass": (Seat, NEW, "new"),
    "TypedDict": (Options, NEW, "new"),
    "odd keys": (TypedDict("Odd", {'a"b': int}), {'a"b': 1} | NEW, "new"),
    "struct": (Started | Stopped, {"type": "Started", "code": 1}, "code"),
    "forbidding struct": (Stopped, NEW, "new"),
    "in a NamedTuple": (Pair, [1, NEW], "right.new"),
    "longer NamedTuple": (Pair, [1, {}, 2], ""),
    "longer struct": (Packed, ["Packed", 1, 2], ""),
    "dataclass in a model": (Mixed, {"point": NEW}, "point.new"),
    "TypedDict in a model": (Mixed, {"options": NEW}, "options.new"),
    "NamedTuple in a model": (Mixed, {"pair": [1, {}, 2]}, "pair"),
    "Sequence": (Mixed, {"sequence": [NEW]}, "sequence.new"),
    "deque": (Mixed, {"queue": [NEW]}, "queue.new"),
    "Mapping": (Mixed, {"mapping": {"key": [NEW]}}, "mapping.new"),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_a_field_that_would_be_dropped_is_named(case):
    annotation, value, path = UNKNOWN[case]
    with pytest.raises(UnknownArgument) as error:
        decode(annotation, value)
    assert error.value.field == f"value.{path}".rstrip(".")
    assert f"unknown field `{error.value.field}`" in str(error.value)


def test_an_attrs_class_is_checked_too():
    attrs = pytest.importorskip("attrs")
    kind = attrs.make_class("Kind", {"count": attrs.field(type=PositiveInt, default=1)})
    assert decode(kind, {}) == kind(1)
    with pytest.raises(UnknownArgument, match=r"`value\.new`"):
        decode(kind, NEW)


def test_an_unknown_argument_is_named_and_survives_pickling():
    with pytest.raises(UnknownArgument) as error:
        arguments_of(int).decode('{"value": "wrong too", "model": "large"}')
    copy = pickle.loads(pickle.dumps(error.value))
    assert (type(copy), copy.field, str(copy)) == (UnknownArgument, "model", str(error.value))


@pytest.mark.parametrize(
    ("annotation", "payload"),
    [
        (Line, '{"value": {"sku": 1}}'),
        (Line, '{"value": {"new": 1'),
        (Line, "[1]"),
        (Cat | Dog, '{"value": {"kind": "bird"}}'),
        (tuple[int], '{"value": [1, 2]}'),
        (Literal["a"], '{"value": "unknown field"}'),
    ],
)
def test_any_other_mistake_is_not_an_unknown_field(annotation, payload):
    with pytest.raises(InvalidPayload) as error:
        arguments_of(annotation).decode(payload)
    assert type(error.value) is InvalidPayload


BY_FUNCTION = Annotated[
    Annotated[Line, Tag("line")] | Annotated[Card, Tag("card")],
    Discriminator(lambda value: value["is"]),
]
KNOWN = {
    "ignore": (Ignoring, NEW, Ignoring()),
    "allow": (Allowing, NEW, Allowing(new=1)),
    "dict": (dict[str, Any], NEW, NEW),
    "a member that takes all": (Card | dict[str, int], NEW, NEW),
    "aliases": (Aliased, {"one": 1, "outer": {"inner": 2}}, Aliased(one=1, outer={"inner": 2})),
    "a path among choices": (Aliased, {"two": [1]}, Aliased(one=1)),
    "computed": (Aliased, {"total": 0, "Total": 0, "Written": 0}, Aliased()),
    "init=False": (Point, {"norm": 0}, Point()),
    "a dataclass's alias": (Seat, {"rowNumber": 2}, Seat(rowNumber=2)),
    "tag": (Started, {"type": "Started", "byUser": 1}, Started(1)),
    "before the model": (Renaming, {"title": "a"}, Renaming(name="a")),
    "before the field": (Unwrapping, {"line": {"wrapped": {}}}, Unwrapping(line=Line())),
    "before the parameter": (
        Annotated[Card, BeforeValidator(lambda v: v["in"])],
        {"in": {"number": "1"}},
        Card(number="1"),
    ),
    "__init__": (Initialised, {"twice": 2}, Initialised(n=4)),
    "chosen by a function": (BY_FUNCTION, {"is": "line"}, Line()),
}


@pytest.mark.parametrize("case", KNOWN)
def test_what_the_code_reads_or_chooses_to_ignore_is_accepted(case):
    annotation, value, expected = KNOWN[case]
    assert decode(annotation, value) == expected


def test_a_task_may_read_part_of_another_jobs_result():
    arguments = arguments_of(Line)
    for outputs in (["value"], [""]):
        assert arguments.decode('{"value": {"new": 1}}', outputs) == ((Line(),), {})
    with pytest.raises(UnknownArgument, match="`other`"):
        arguments.decode('{"value": {}, "other": 1}', ["other"])


@pytest.mark.only("sqlite")
def test_a_handler_and_a_result_read_part_but_a_task_does_not_run(jobs):
    ran = []

    @jobs.task
    def order(request: Order) -> Line:
        ran.append(request)

    @jobs.handler("lines")
    def line(job: Job[Line]) -> dict:
        return {"sku": job.data.sku, "new": 1}

    handled = jobs.send("lines", {"sku": "a", "new": 1})
    jobs.send("default", {"request": {"lines": [{"dry_run": True}]}}, task="order")
    jobs.worker().run(until_idle=True)
    assert order.handle(handled.id).result(0) == Line(sku="a")
    assert ran == []


@pytest.mark.parametrize("annotation", [ById, ById | Card])
def test_a_subclass_that_equals_its_parent_is_refused_at_the_enqueue(annotation):
    arguments = arguments_of(annotation)
    with pytest.raises(InvalidPayload, match=r"ByIdAndMore .* as a ById"):
        arguments.shape.encode(arguments.bind([ByIdAndMore(id=1, more=2)], {}))


small = st.integers(0, 2)
lines = st.builds(Line) | st.builds(Line, sku=st.text(max_size=2))
points = st.builds(Point, small)
LEAVES = [
    (Line, lines),
    (Order, st.builds(Order, lines=st.lists(lines, max_size=2), parent=st.builds(Order))),
    (Allowing, st.builds(Allowing, more=small)),
    (Cat | Dog, st.builds(Cat, lives=small) | st.builds(Dog)),
    (Card | Transfer, st.builds(Card) | st.builds(Transfer)),
    (Started | Stopped, st.builds(Started, small) | st.builds(Stopped)),
    (Packed, st.builds(Packed, small)),
    (Point, points),
    (Counted, st.builds(Counted, st.integers(1, 3))),
    (Pair, st.builds(Pair, small, points)),
    (Options, st.fixed_dictionaries({}, optional={"depth": small})),
    (Seat, small.map(lambda row: Seat(rowNumber=row))),
    (Mixed, st.builds(Mixed, point=points, pair=st.builds(Pair, small, points))),
    (Aliased, small.map(lambda n: Aliased(one=n, outer={"inner": n}, written=n))),
    (Renaming, st.just(Renaming(title="a"))),
    (Unwrapping, lines.map(lambda line: Unwrapping(line=line))),
    (Versioned, st.builds(Versioned, n=small)),
    (Initialised, small.map(lambda n: Initialised(twice=n))),
    (Stamped, st.builds(Stamped)),
    *((annotation, st.just(value)) for annotation, value in EXACT if annotation is not None),
]


def in_model(annotation, values):
    model = create_model("Outer", item=(annotation, Field(alias="Item")))
    return model, values.map(lambda value: model.model_construct(Item=value))


WRAPPERS = [
    lambda kind, values: (list[kind], st.lists(values, max_size=2)),
    lambda kind, values: (
        dict[str, kind],
        st.dictionaries(st.text(max_size=2), values, max_size=2),
    ),
    lambda kind, values: (tuple[int, kind], st.tuples(small, values)),
    lambda kind, values: (kind | None, values | st.none()),
    lambda kind, values: (kind | Line, values | lines),
    lambda kind, values: (Box[kind], st.builds(Box, values)),
    in_model,
]


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(LEAVES), st.lists(st.sampled_from(WRAPPERS), max_size=3), st.data())
def test_whatever_the_same_code_enqueued_is_accepted(leaf, wrappers, data):
    annotation, values = leaf
    try:
        for wrap in wrappers:
            annotation, values = wrap(annotation, values)
        arguments = arguments_of(annotation)
        stored = arguments.shape.encode(arguments.bind([data.draw(values)], {}))
    except (InvalidOption, InvalidPayload, pydantic.PydanticUserError):
        assert wrappers, "each of these can be stored on its own"
        return
    assert repr(arguments.decode(stored)[0][0]) == repr(arguments.shape.decode(stored).value)


def fingerprint_of(annotation):
    return TaskDefinition("echo", echo_of(annotation), {}).fingerprint


def model(extra=None, **fields):
    return create_model("Model", __config__={"extra": extra}, **fields)


def test_the_fingerprint_changes_with_the_names_at_any_depth_and_with_leniency():
    inner = [
        model(a=(int, 0)),
        model(b=(int, 0)),
        model(a=(int, 0), b=(int, 0)),
        model(a=(int, Field(0, alias="A"))),
        model("ignore", a=(int, 0)),
        create_model("Model", __base__=Initialised),
        create_model("Model", __base__=Initialised, a=(int, 0)),
        make_dataclass("Model", [("c", int)]),
        dict[str, int],
    ]
    found = [fingerprint_of(list[model(inner=(Box[each] | None, None))]) for each in inner]
    found += [TaskDefinition("f", f, {}).fingerprint for f in (lambda a: 0, lambda a, b: 0)]
    assert len(set(found)) == len(found)
    assert all(re.fullmatch("[0-9a-f]{8}", each) for each in found)


def test_the_fingerprint_ignores_the_order_of_fields_and_members():
    assert fingerprint_of(Cat | Dog) == fingerprint_of(Dog | Cat)
    one, other = model(a=(int, 0), b=(int, 0)), model(b=(int, 1), a=(int, 2))
    assert fingerprint_of(one) == fingerprint_of(other)


def test_the_fingerprint_is_the_same_in_every_process_and_python():
    assert fingerprint_of(tuple[Tree, Started | Stopped, Pair, Options, Line]) == "97a23fd1"
    code = f"from {__name__} import *; print(fingerprint_of(tuple[Order, Cat | Dog, Aliased]))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert output.strip() == fingerprint_of(tuple[Order, Cat | Dog, Aliased])
