"""Keeping secrets out of what people read: the board, the command line, errors and logs.

There are two rules. First, a value under a secret name is hidden: `names` says which names are
secret, and `credentials` finds their values in text. Second, a job's secret values are also hidden
wherever else they appear: `known` finds them, in each spelling that `escapes` can read.
"""

from collections.abc import Collection
from typing import Any

from skiplock.model.redaction.credentials import find_credentials
from skiplock.model.redaction.known import SHORTEST, KnownValues
from skiplock.model.redaction.names import is_secret_name
from skiplock.model.redaction.spans import CUT, HIDDEN, hide

__all__ = ["CUT", "EVERYTHING", "HIDDEN", "Secrets", "is_secret_name"]

EVERYTHING = "*"
_MOST_PASSES = 6


class Secrets:
    """The secrets of some jobs: values at any depth whose names are marked or usually secret.

    One thread calls `learn`. After that, any thread may call `redact` and `mask`.
    """

    def __init__(self, marked: Collection[str] = ()) -> None:
        self._marked = frozenset(marked)
        self._values: set[str] = set()
        # Made on first use, since most jobs have no text to mask.
        self._known: KnownValues | None = None

    @property
    def has_marks(self) -> bool:
        return bool(self._marked)

    def learn(self, value: Any, *, by_name: bool = False) -> None:
        """Note the secrets among these JSON values, so that they are masked wherever they are."""
        self._known = None
        left = [(value, EVERYTHING in self._marked and not by_name)]
        while left:
            item, is_secret = left.pop()
            if isinstance(item, dict):
                left += [(item[name], is_secret or self._is_secret_key(name)) for name in item]
            elif isinstance(item, list):
                left += [(each, is_secret) for each in item]
            elif is_secret and type(item) in (str, int, float) and len(str(item)) >= SHORTEST:
                self._values.add(str(item))

    def _is_secret_key(self, name: str) -> bool:
        # Arguments that are stored by position have no names, so any of them may be secret.
        is_marked = name in self._marked or (name == "args" and bool(self._marked))
        return is_marked or is_secret_name(name)

    def redact(self, value: Any, *, by_name: bool = False) -> Any:
        """JSON values without their secrets. `by_name` is for values that are not a job's data."""
        if EVERYTHING in self._marked and value is not None and not by_name:
            return dict.fromkeys(value, HIDDEN) if isinstance(value, dict) else HIDDEN
        if isinstance(value, dict):
            return {
                self.mask(name): (
                    HIDDEN if self._is_secret_key(name) else self.redact(each, by_name=by_name)
                )
                for name, each in value.items()
            }
        if isinstance(value, list):
            return [self.redact(each, by_name=by_name) for each in value]
        if isinstance(value, str):
            return self.mask(value)
        return HIDDEN if str(value) in self._values else value

    def mask(self, text: str) -> str:
        """Hide credentials and known secrets in text. Masking the result again changes nothing."""
        # Hiding one part can change how the rest reads, so repeat until nothing changes.
        passes = 0
        while passes < _MOST_PASSES:
            # Both rules read the same text, or a known value could hide the name of a credential.
            spans = find_credentials(text, self._marked)
            if self._values:
                known = self._known = self._known or KnownValues(self._values)
                spans += known.find(text)
            if not spans or (masked := hide(text, spans)) == text:
                return text
            text = masked
            passes += 1
        return HIDDEN
