"""An outline: which names a type reads from JSON, at every depth. It may contain itself."""

import hashlib
from collections.abc import Iterator

import msgspec


class Outline(msgspec.Struct, eq=False):
    """The base class. A plain `Outline` describes a value that may contain anything."""

    def children(self) -> dict[str, "Outline"]:
        return {}

    def traits(self) -> object:
        """Whatever else decides which values it takes, as JSON values."""
        return None


class Scalar(Outline):
    """Neither an object nor an array. A `Literal` of strings has `choices`."""

    choices: frozenset[str] | None = None

    def traits(self) -> object:
        return self.choices and sorted(self.choices)


class Fields(Outline):
    """An object with known keys. If it is `lenient`, it may have others too."""

    known: dict[str, Outline] = msgspec.field(default_factory=dict)
    # For each required field, the keys that it may come under.
    required: list[frozenset[str]] = msgspec.field(default_factory=list)
    lenient: bool = False

    def children(self) -> dict[str, Outline]:
        return self.known

    def traits(self) -> object:
        return self.lenient, sorted(map(sorted, self.required))


class Row(Outline):
    """An array with a meaning for each position. With `names`, an extra item is a new field."""

    places: list[Outline] = msgspec.field(default_factory=list)
    names: list[str] | None = None

    def children(self) -> dict[str, Outline]:
        return {str(n): each for n, each in enumerate(self.places)}

    def traits(self) -> object:
        return self.names


class _Around(Outline):
    inner: Outline

    def children(self) -> dict[str, Outline]:
        return {"": self.inner}


class Items(_Around):
    """An array of any length."""


class Entries(_Around):
    """An object whose keys are data."""


class Reshaped(_Around):
    """The application's code sees the JSON first, or wrote it, so it may use any key."""


class AnyOf(Outline):
    members: list[Outline] = msgspec.field(default_factory=list)


ANYTHING = Outline()
SCALAR = Scalar()


def below(outline: Outline) -> list[Outline]:
    return outline.members if isinstance(outline, AnyOf) else list(outline.children().values())


def levels(outline: Outline) -> Iterator[list[Outline]]:
    """Each part of an outline once, by its distance from the top."""
    level, seen = [outline], {outline}
    while level:
        yield level
        level = list(dict.fromkeys(p for each in level for p in below(each) if p not in seen))
        seen.update(level)


def all_keys(outline: Outline) -> set[str] | None:
    """The keys of its objects at every depth, or None if some object may have any key."""
    keys: set[str] = set()
    for part in (part for level in levels(outline) for part in level):
        if isinstance(part, Fields) and not part.lenient:
            keys.update(part.known)
        elif not isinstance(part, Scalar | Row | Items | AnyOf):
            return None
    return keys


def fingerprint(outline: Outline) -> str:
    """Eight hex digits that depend on the names, and not on the order of fields or members."""
    by_level = list(levels(outline))
    digests = {part: "" for level in by_level for part in level}
    # Each round includes one more level, so that a recursive type needs no special case.
    for _ in range(2 * len(by_level)):
        digests = {part: _digest(part, digests) for part in digests}
    return digests[outline][:8]


def _digest(part: Outline, digests: dict[Outline, str]) -> str:
    children = sorted((key, digests[each]) for key, each in part.children().items())
    members = sorted(digests[each] for each in part.members) if isinstance(part, AnyOf) else []
    text = msgspec.json.encode([type(part).__name__, part.traits(), children, members])
    return hashlib.sha256(text).hexdigest()
