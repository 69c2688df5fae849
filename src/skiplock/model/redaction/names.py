"""Which names are secret without being marked."""

import re
from functools import lru_cache

LONGEST_NAME = 200

_BETWEEN_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[^A-Za-z]+")
# The long words may end another word, as in PGPASSWORD. The short ones must stand alone.
_SECRET_WORD = re.compile(
    r"""(?: pass(?:word|wd|phrase|code)s? | secrets? | token | credentials? | authorization
          | (?:access|refresh|auth|api)_?tokens | card_?number
          | (?:api|access|private|signing|secret|encryption|subscription|auth|account)_?keys?
          | (?:^|_) (?:pwd | cookies? | cv[vc] | ssn | otp | dsn | jwt | x_[a-z]+_signature)
        )(?=_|$)""",
    re.VERBOSE,
)
# Last words that name a fact about a secret, as in `token_count`. With any other last word the
# name stays secret, so `password_hash` and `api_key_staging` are hidden without being listed.
_FACT = re.compile(
    r"""_(?: (?:count|limit|budget|total|cost|price|size|length|type|kind|name|path|scope|error)s?
           | len | max | min | usage | used | remaining | rate | ttl | timeout | lifetime | age
           | expiry | expires | expiration | expired | (?:expires|expire)_(?:in|on) | at
           | seconds | minutes | hours | days | attempts | status | required | enabled | valid
           | policy | provider | endpoint | method | format | algorithm | version | exception
           | (?<!secret_)ids?  # Vault logs in with a secret_id.
        )$""",
    re.VERBOSE,
)
# In `api_keys_by_name`, what is named comes before the preposition.
_PREPOSITION = re.compile(r"_(?:by|for|of|per|with|and|or|to|from)_")
# What signs or authorises a URL. Elsewhere, these words mostly mean something else.
_IN_QUERY = re.compile(r"(?:^|_)(?:sig|signature|hmac)$|^(?:key|auth|pass)$")


def words_of(name: str) -> str:
    """`X-Api-Key` and `xApiKey2` both give `x_api_key`."""
    return _BETWEEN_WORDS.sub("_", name[-LONGEST_NAME:]).lower().strip("_")


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether the name has a word for a secret, and does not name a mere fact about the secret."""
    words = words_of(name)
    found = _SECRET_WORD.search(words)
    if not found:
        return False
    return not _FACT.search(words, found.end()) or bool(_PREPOSITION.search(words, found.end()))


def is_usual_in_query(name: str) -> bool:
    return is_secret_name(name) or bool(_IN_QUERY.search(words_of(name)))
