"""Finding the record of each call that a durable function makes. No I/O and no clock.

A call is found by what it is, and never by its position. So a result cannot reach other arguments.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter

import msgspec

from skiplock.model.durable import records as kinds
from skiplock.model.durable.records import TAG_LENGTH, CallFailure, DurableRecord, Returned

# The id of a call that has a key begins with this, which no digest does.
KEYED = "k"
DIGEST_LENGTH = 24

_CALLS = {kinds.RESULT, kinds.FAILURE, kinds.ATTEMPT, kinds.WAIT}
_CALLS |= {kinds.JOIN, kinds.COMPENSATION, kinds.ABANDONED}
_encode = msgspec.json.Encoder(order="sorted").encode


def digest(title: str, identity: object) -> str:
    encoded = _encode((title, identity))
    return hashlib.blake2b(encoded, digest_size=DIGEST_LENGTH // 2).hexdigest()


class Replay:
    """One run of a function over the records that earlier runs have left."""

    def __init__(self, records: Iterable[DurableRecord] = (), errors: str | None = None) -> None:
        """`errors` are the job's stored errors."""
        self._records: dict[str, DurableRecord] = {}
        # The calls that this run has not made yet, oldest first, by title.
        self._unreplayed: dict[str, dict[str, DurableRecord]] = defaultdict(dict)
        self._title_of: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._made: set[str] = set()
        # The calls that have returned, by their digest and their branch.
        self._by_path: dict[tuple[str, str], deque[str]] = {}
        self._generations: dict[str, int] = {}
        self._retried_at: dict[str, int] = {}
        self._resolutions: dict[str, DurableRecord] = {}
        self._by_arguments: dict[str, dict[str, deque[str]]] = {}
        self._returned: list[Returned] = []
        # The latest such record of each call.
        self.abandoned: dict[str, DurableRecord] = {}
        self.adopted: dict[str, str] = {}
        self.errors_digest = digest("errors", errors) if errors else ""
        self.emitted: set[str | None] = set()
        # The last claim that ended the job after it had begun a join.
        self.ended_at_claim = 0
        for record in sorted(records, key=attrgetter("claim", "began")):
            self._add(record)
        for each in self._returned:
            self._by_path.setdefault((each.call.partition(".")[0], each.path), deque()).append(
                each.call
            )
        for call, generation in self._generations.items():
            if generation and (failure := self.get(kinds.FAILURE, f"{call}/{generation - 1}")):
                self._release_after(failure, self._retried_at[call])
        for title, resolution in self._resolutions.items():
            if resolution.value == "new":
                calls = self._unreplayed[title].items()
                self._unreplayed[title] = {c: r for c, r in calls if r.claim > resolution.claim}

    def _add(self, record: DurableRecord) -> None:
        kind, title = record.kind, record.title or ""
        self._records[kind + record.name[1 + TAG_LENGTH :]] = record
        if kind in _CALLS:
            first = self._title_of.setdefault(record.call, title)
            self._unreplayed[first].setdefault(record.call, record)
            if kind == kinds.ABANDONED:
                self.abandoned[record.call] = record
        elif kind == kinds.ORDER:
            self._returned += msgspec.json.decode(record.value or "", type=list[Returned])
        elif kind == kinds.ADOPTION:
            self.adopted[record.call] = record.value or ""
            # An operator's answer was about one release of the code, and must not hold for others.
            if title in self._resolutions and self._resolutions[title].value == "recorded":
                del self._resolutions[title]
        elif kind == kinds.UPDATE:
            self.emitted.add(record.title)
        elif kind == kinds.UNHANDLED:
            # With the same errors as then, the worker died before it could store the job's failure.
            if record.value != self.errors_digest:
                self._generations[record.call] = self.generation(record.call) + 1
                self._retried_at[record.call] = record.claim
        elif kind == kinds.ENDING:
            self.ended_at_claim = record.claim
        elif kind == kinds.RESOLUTION:
            self._resolutions[title] = record

    def _release_after(self, failure: DurableRecord, last_claim: int) -> None:
        """What followed from a failure need not happen again, now that the call is retried."""
        failed_at = failure.claim, msgspec.json.decode(failure.value or "", type=CallFailure).at
        followed = {
            call
            for calls in self._unreplayed.values()
            for call, record in calls.items()
            if (record.claim, record.began) > failed_at and record.claim <= last_claim
        }
        for call, record in list(self.abandoned.items()):
            is_later = (record.written_at or 0) >= (failure.written_at or 0)
            if is_later and record.claim <= last_claim:
                del self.abandoned[call]
        for call in followed:
            del self._unreplayed[self._title_of[call]][call]
        self._returned = [each for each in self._returned if each.call not in followed]

    def get(self, kind: str, id: str) -> DurableRecord | None:
        return self._records.get(kind + id)

    def generation(self, call: str) -> int:
        """How many times this call's failure has ended the job, which was then retried."""
        return self._generations.get(call, 0)

    def returned(self) -> list[Returned]:
        """The calls that have returned to branches, in order, and that will return again."""
        return [each for each in self._returned if each.generation == self.generation(each.call)]

    def titles(self) -> list[str]:
        return list(self._unreplayed)

    def next_call(self, digest: str, path: str = "") -> str:
        """The id of the next call with this digest.

        Identical calls may begin in another order in each run. So a branch gets its own first.
        """
        own = self._by_path.get((digest, path))
        while own:
            if (call := own.popleft()) not in self._made:
                return call
        count = self._counts.get(digest, 0)
        while (call := f"{digest}.{count}") in self._made:  # Another call has taken its record.
            count += 1
        self._counts[digest] = count + 1
        return call

    def take(self, call: str) -> bool:
        """Note that this run has made a call. Return whether an earlier run had made it."""
        if (title := self._title_of.get(call)) is None or call in self._made:
            return False
        self._made.add(call)
        self._unreplayed[title].pop(call, None)
        return True

    def unreplayed(self, titles: Sequence[str]) -> DurableRecord | None:
        """A recorded call under one of these titles that this run has not made. It may yet."""
        for title in titles:
            if calls := self._unreplayed.get(title):
                return next(iter(calls.values()))
        return None

    def with_same_arguments(
        self,
        titles: Sequence[str],
        wanted: str,
        redigest: Callable[[str], str | None],
        digests: Container[str],
    ) -> str | None:
        """An unreplayed call whose recorded arguments have the digest `wanted` under today's code.

        This finds a call after its task was renamed or given a key, or a model got a new field.
        A record that has one of the call's own `digests` is that of another, identical call.
        """
        for title in titles:
            unreplayed = self._unreplayed[title]
            if title not in self._by_arguments:
                index = self._by_arguments[title] = defaultdict(deque)
                for call, record in unreplayed.items():
                    is_comparable = record.arguments and not call.startswith(KEYED)
                    if is_comparable and (now := redigest(record.arguments or "")):
                        index[now].append(call)
            calls = self._by_arguments[title].get(wanted)
            while calls:
                if (call := calls.popleft()) in unreplayed and call.partition(".")[
                    0
                ] not in digests:
                    return call
        return None

    def resolution(self, title: str, claim: int) -> str | None:
        """What an operator has chosen, if anything, for what this claim did under this title."""
        resolution = self._resolutions.get(title)
        return resolution.value if resolution and resolution.claim >= claim else None
