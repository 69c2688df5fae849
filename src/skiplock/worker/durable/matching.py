"""Matching each call with its records, and deciding whether a call that has none may run."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import msgspec

from skiplock.codecs.codebook import names_in
from skiplock.errors import InvalidPayload, UsageError
from skiplock.model.coroutines import pause
from skiplock.model.durable import replay
from skiplock.model.durable.records import ADOPTION, DurableRecord
from skiplock.model.durable.replay import DIGEST_LENGTH, KEYED
from skiplock.model.durable.waits import Wait
from skiplock.model.encryption import keyed_digests
from skiplock.worker.durable.branches import PARK_AFTER, TICK, Branches
from skiplock.worker.durable.journal import DurableCall, Journal

# Gives what a call's stored arguments mean under today's code.
Meaning = Callable[[str | bytes], object]


class CallMatcher:
    def __init__(self, journal: Journal, branches: Branches) -> None:
        self._journal, self._branches = journal, branches
        self._keys: set[str] = set()
        # In a replay: for each digest, the branches that have replayed a call with it.
        self._replayed_by: dict[str, set[str]] = defaultdict(set)
        self._replayed_at = monotonic()
        # New calls that may take another call's records, oldest first, and whether each has.
        self._adopting: dict[DurableCall, bool] = {}
        # New calls that could not wait to learn whether they diverge, each with its record.
        self.doubtful: list[tuple[DurableCall, DurableRecord]] = []

    def next_id(
        self, title: str, identity: object, key: str | None, stored: str | None = None
    ) -> str:
        digest = replay.digest(title, identity if key is None else key)
        if self._journal.codebook.ciphers:
            digest = self._keyed(digest, stored)[0]
        if key is None:
            path = self._branches.path() if self._branches.has_spawned else ""
            return self._journal.replay.next_call(digest, path)
        if digest in self._keys:
            raise UsageError(
                f"{title}: this run has already used the key {key!r}. Give each call its own."
            )
        self._keys.add(digest)
        return KEYED + digest

    def _keyed(self, plain: str, stored: str | None) -> list[str]:
        """A call's digest, and then those that it would have had under other encryption keys."""
        journal = self._journal
        # No guess of the arguments can confirm the digest of an encrypted job or step.
        keyed = keyed_digests(plain, journal.codebook)
        names = f"{names_in(journal.job.payload)}+{names_in(stored or '')}".split("+")
        own = next((keyed[name] for name in names if name in keyed), plain)
        return [each[:DIGEST_LENGTH] for each in dict.fromkeys([own, plain, *keyed.values()])]

    def find(
        self, call: DurableCall, identity: object, key: str | None, meaning: Meaning | None = None
    ) -> bool:
        """Give a call its id, and return whether an earlier run has made the call."""
        journal, branches = self._journal, self._branches
        branches.begin_call()
        call.id = self.next_id(call.titles[0], identity, key, call.arguments)
        call.began = journal.next_time()
        if journal.job.claim == 1:
            return False
        digest, found = call.id.partition(".")[0], journal.replay
        is_known = self._take(call, found.adopted.get(call.id, call.id))
        if not is_known and found.unreplayed(call.titles):
            is_known = self._take_earlier_form(call, identity, key, meaning)
        if branches.is_async:
            paths, path = self._replayed_by[digest], branches.path()
            call.may_be_swapped = not is_known and len(paths) > (path in paths)
            paths.update([path] * is_known)
        return is_known

    def _take(self, call: DurableCall, id: str | None) -> bool:
        if not (id and self._journal.replay.take(id)):
            return False
        call.id, self._replayed_at = id, monotonic()
        if not self._rival(call):
            self._branches.wake_all()
        return True

    def _take_earlier_form(
        self, call: DurableCall, identity: object, key: str | None, meaning: Meaning | None
    ) -> bool:
        """Find a call whose task has since been renamed, or given another codec, key or field."""
        found, wanted = self._journal.replay, identity if key is None else key
        plain = [replay.digest(title, wanted) for title in call.titles]
        digests = [digest for each in plain for digest in self._keyed(each, call.arguments)]
        for digest in digests[1:]:
            if self._take(call, found.next_call(digest) if key is None else KEYED + digest):
                return True

        def redigest(stored: str) -> str | None:
            with suppress(InvalidPayload, msgspec.DecodeError):
                return meaning and replay.digest("", meaning(self._journal.codebook.decode(stored)))
            return None

        own = redigest(call.arguments or "")
        same = own and found.with_same_arguments(call.titles, own, redigest, digests)
        return self._take(call, same)

    def _rival(self, call: DurableCall) -> DurableRecord | None:
        """A record that nothing has replayed, and that this call might be a changed form of."""
        return self._journal.replay.unreplayed(call.related or call.titles)

    def is_confirmed(self, call: DurableCall) -> bool:
        return call.may_be_swapped or not self._rival(call)

    async def confirm(self, call: DurableCall, *, may_adopt: bool = False) -> bool:
        """Wait until a new call has no rival, or has adopted one. Return whether it has adopted.

        Another branch may be about to replay the rival. If none does, the job is blocked.
        """
        journal = self._journal

        def divergence() -> Wait:
            rival, new = self._rival(call) or other, call.arguments
            assert rival
            brief = new and journal.brief(new)
            return Wait.divergence(rival.title or "", rival.arguments, brief, call.secret)

        while not call.may_be_swapped and (other := self._rival(call)):
            if may_adopt or journal.replay.resolution(other.title or "", other.claim) == "recorded":
                own = msgspec.structs.replace(call, titles=[other.title or ""], arguments=None)
                if await self._adopt(call) and not may_adopt:
                    suffix = f"/{journal.job.claim}"
                    journal.add(journal.record(ADOPTION, own, suffix, call.id), soon=True)
                if call.id != own.id:
                    return True
            else:
                await self._branches.wait(divergence, is_over=lambda: not self._rival(call))
        return False

    async def _adopt(self, call: DurableCall) -> bool:
        """Once no other branch is replaying, pair the new calls with their rivals, in order."""
        branches, adopting = self._branches, self._adopting
        adopting[call] = False
        try:
            with branches.staying():
                while not adopting[call] and self._rival(call):
                    if branches.is_alone() or monotonic() > self._replayed_at + PARK_AFTER:
                        for each in [each for each, has in adopting.items() if not has]:
                            rival = self._rival(each)
                            adopting[each] = self._take(each, rival.call if rival else None)
                    else:
                        await pause(TICK, is_async=branches.is_async)
                        branches.check()
            return adopting[call]
        finally:
            del adopting[call]

    def add_if_confirmed(self, call: DurableCall, record: DurableRecord) -> None:
        self.doubtful.append((call, record))
        while self.doubtful and self.is_confirmed(self.doubtful[0][0]):
            self._journal.add(self.doubtful.pop(0)[1], soon=True)

    async def confirm_doubtful(self) -> None:
        while self.doubtful:
            call, record = first = self.doubtful[0]
            if call in self._adopting:  # Another branch is confirming it.
                await pause(TICK, is_async=self._branches.is_async)
                continue
            has_adopted = await self.confirm(call)
            if self.doubtful and self.doubtful[0] is first:
                del self.doubtful[0]
                if not has_adopted:
                    self._journal.add(record)
