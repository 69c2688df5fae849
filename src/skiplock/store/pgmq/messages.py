"""A job as a pgmq message: its data is the body, and all else is in headers that hold strings.

A mark is one of Skiplock's own headers. An empty mark counts as absent. In all SQL here, `m` is the
message.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

import msgspec

from skiplock.codecs.codebook import CODEC_PREFIXES, DEEPEST, LARGEST_FOREIGN, UNREADABLE, split
from skiplock.db.dialects.dialect import Dialect
from skiplock.errors import InvalidOption, InvalidPayload
from skiplock.model.record import MESSAGE
from skiplock.model.serialization import CODEC_PREFIX
from skiplock.store.workers import LEAST_WORKER_ID

PREFIX = "skiplock-"
GROUP = "x-pgmq-group"
MARKS = (  # noqa: SIM905
    "task codec options origin deadline errors failures starts rescued reader settled waits cancel "
    "state result letter unreadable"
).split()

# Matches a JSON string, or else a number that jsonb would write back as an integer.
_EXPONENT = re.compile(r'"(?:[^"\\]+|\\.)*+"|(-?[0-9.]+e\+?[0-9]+)')
_MAY_HAVE_EXPONENT = re.compile(r"e(?<=[0-9]e)\+?[0-9]+(?:[,\]}]|$)").search
_NUL = re.compile(r"(?<!\\)(?:\\\\)*+\\u0000").search


def _header(name: str) -> str:
    # A list or an object may be too large to be text.
    return f"""CASE WHEN jsonb_typeof(m.headers -> '{name}') NOT IN ('array', 'object')
        THEN m.headers ->> '{name}' END"""


def mark(name: str) -> str:
    return f"NULLIF({_header(PREFIX + name)}, '')"


def marks_named(*names: str) -> str:
    return f"CAST('{{{','.join(PREFIX + name for name in names)}}}' AS text[])"


def _number(name: str, pattern: str, kind: str) -> str:
    # Anyone may write a header, and a value that cannot be cast would fail every read of the queue.
    return f"CASE WHEN {mark(name)} ~ '^{pattern}$' THEN CAST({mark(name)} AS {kind}) END"


def _is_small(value: str) -> str:
    """Whether jsonb is so small that even the longest numbers cannot make it unreadable."""
    return f"pg_column_compression({value}) IS NULL AND pg_column_size({value}) < 2048"


def _estimate(value: str) -> str:
    """Estimate the length of jsonb as text, without converting it. NULL if it is unreadable."""
    unpacked = f"pg_column_size({value} #> '{{}}')"
    # jsonb keeps 1e131071 in a few bytes, but writes it out in full. The thresholds are the most
    # digits that a Python float and a Python int can have.
    length = f"""{unpacked} + COALESCE(sum(scale(n) + CASE
        WHEN abs(n) < 1e20 THEN 0 WHEN abs(n) < 1e309 THEN 309 WHEN abs(n) < 1e4300 THEN 4300
        ELSE 131072 END), 0)"""
    # As an array, since jsonb_path_query takes time in the square of its results.
    numbers = f"""jsonb_array_elements(
        jsonb_path_query_array({value}, 'strict $.** ? (@.type() == "number")'))"""
    return f"""CASE WHEN {unpacked} <= {LARGEST_FOREIGN}
            AND NOT jsonb_path_exists({value}, 'strict $.**{{{DEEPEST}}}')
        THEN (
            SELECT {length} FROM (SELECT CAST({numbers} AS numeric) AS n) AS numbers
            HAVING {length} <= {LARGEST_FOREIGN}
        ) END"""


def unreadable(value: str) -> str:
    """Whether jsonb is so large or so deep that making text of it could fail the statement."""
    return f"(CASE WHEN NOT ({_is_small(value)}) THEN {_estimate(value)} IS NULL END IS TRUE)"


def size(value: str) -> str:
    """How many bytes this value adds to a claim."""
    return f"""COALESCE(CASE WHEN {_is_small(value)} THEN octet_length(CAST({value} AS text))
        WHEN {value} IS NOT NULL THEN {_estimate(value)} END, 0)"""


GROUP_KEY = _header(GROUP)
# pgmq lets the headers be any JSON, or NULL.
HEADERS = """CASE WHEN jsonb_typeof(m.headers) = 'object' THEN m.headers
    WHEN jsonb_typeof(m.headers) <> 'null' THEN jsonb_build_object('headers', m.headers)
    ELSE '{}' END"""
# pgmq hides a message in the same way whether it is running or waits for a retry. So each outcome
# records which read it settled. A read with no outcome is running, or its reader has died.
UNSETTLED = f"(m.read_ct > 0 AND {mark('settled')} IS DISTINCT FROM CAST(m.read_ct AS text))"
CLAIM = f"""(m.read_ct + {MESSAGE} * (
    1 + COALESCE(CAST(date_part('microseconds', m.enqueued_at) AS bigint), 0)))"""
FENCE = f"{CLAIM} = r.claim AND {UNSETTLED}"

# `Record.key_seed` is 1 if the last reader's id shows a release after 0.1, unless the message has
# kept the idempotency key of release 0.1. A mark for the usual case would slow every claim.
IS_KEYED = f"""(strpos({mark("reader")}, '/') = 20
    AND {mark("reader")} COLLATE "C" >= '{LEAST_WORKER_ID}'
    AND starts_with({mark("origin")}, ' ') IS NOT TRUE) IS TRUE"""
# A space before the origin's JSON says that the message keeps its old key. Release 0.1 would
# mistake a new header for one of the sender's.
OLD_KEY = f"""jsonb_build_object(
    '{PREFIX}origin', ' ' || ltrim(COALESCE(left({mark("origin")}, 1000000), '{{}}')))"""
_BODY = "CAST(m.message AS text)"
_THEIRS = f"({HEADERS}) - {marks_named(*MARKS)} - '{GROUP}'"


def job_columns(queue: str, *, has_last_read: bool) -> str:
    """The columns that the store's job and history tables share."""
    failures = _number("failures", "[0-9]{1,9}", "int")
    return f"""
        m.msg_id AS id, CAST('{queue}' AS text) AS queue, {mark("task")} AS task, 0 AS priority,
        CASE WHEN {unreadable("m.message")} OR {mark("unreadable")} IS NOT NULL THEN '{UNREADABLE}'
             WHEN jsonb_typeof(m.message) IS DISTINCT FROM 'string' THEN COALESCE({_BODY}, 'null')
             WHEN {mark("codec")} IS NOT NULL
             THEN '{CODEC_PREFIX}' || {mark("codec")} || ':' || substr({_BODY}, 2)
             WHEN starts_with({_BODY}, '{CODEC_PREFIX}')
             THEN '"' || chr(92) || 'u0073' || substr({_BODY}, 3)
             ELSE {_BODY} END AS payload,
        CASE WHEN m.headers IS NULL OR {unreadable("m.headers")} THEN NULL
             WHEN {_THEIRS} <> '{{}}' THEN (
            SELECT CAST(json_object_agg(key, COALESCE(value, 'null')) AS text)
            FROM jsonb_each_text({_THEIRS})
        ) END AS headers,
        {mark("options")} AS options, {mark("errors")} AS errors, {mark("origin")} AS origin,
        COALESCE({failures}, 0) AS failures, {GROUP_KEY} AS group_key,
        CAST({IS_KEYED} AS int) AS key_seed, CAST(NULL AS text) AS limiters,
        {CLAIM} AS claim, m.enqueued_at AS created_at,
        {"m.last_read_at" if has_last_read else "CAST(NULL AS timestamptz)"} AS started_at"""


def reader(worker: str, read_ct: str = "m.read_ct") -> str:
    return f"CAST({worker} AS text) || '/' || CAST({read_ct} AS text)"


def reader_has_row(d: Dialect, condition: str) -> str:
    """Whether the message's last reader is a worker `w` that has a row, and meets the condition.

    A lock can keep a heartbeat from hiding a message, so `vt` alone does not prove that the reader
    has died.
    """
    return f"""EXISTS (
        SELECT 1 FROM {d.worker} AS w WHERE {mark("reader")} = {reader("w.id")} AND {condition}
    )"""


def is_running(d: Dialect) -> str:
    reader_lives = reader_has_row(d, f"w.seen_at > {d.after('-w.lease')}")
    return f"({UNSETTLED} AND (m.vt > {d.now} OR {reader_lives}))"


def live_columns(d: Dialect) -> str:
    return f"""
    CASE WHEN {is_running(d)} THEN 'running' WHEN {mark("waits")} IS NOT NULL THEN 'blocked'
         ELSE 'scheduled' END AS state,
    CASE WHEN {UNSETTLED} THEN 1 ELSE 0 END AS worker,
    CASE WHEN strpos({mark("waits")}, ' ') > 1 THEN {mark("waits")} END AS waits_for,
    CASE WHEN {UNSETTLED} THEN m.enqueued_at
         ELSE LEAST(GREATEST(m.vt, to_timestamp(0)), to_timestamp(2e11)) END AS run_at,
    to_timestamp({_number("deadline", "[0-9]{1,12}[.][0-9]{1,6}", "float8")}) AS deadline,
    CAST({mark("rescued")} IS NOT NULL AS int) AS rescues,
    COALESCE({_number("starts", "[0-9]{1,4}", "int")}, 0) AS open_starts,
    {mark("cancel")} IS NOT NULL AS cancelling"""


ENDED_COLUMNS = f"""
    CASE WHEN {mark("state")} IN ('failed', 'cancelled') THEN {mark("state")}
         ELSE 'completed' END AS state,
    m.enqueued_at AS run_at, m.archived_at AS finished_at,
    {mark("result")} AS result, {mark("letter")} AS dead_letter"""


def dump(theirs: str | None = None, group: str | None = None, **marks: str | float | None) -> str:
    """Headers as JSON: the sender's headers, the group, and the marks that are not None."""
    headers: dict[str, str] = msgspec.json.decode(theirs) if theirs else {}
    for name, value in marks.items():
        if value is not None:
            headers[PREFIX + name] = f"{value:.6f}" if isinstance(value, float) else str(value)
    if group:
        headers[GROUP] = group
    return msgspec.json.encode(headers).decode()


def body(payload: str) -> tuple[str, str | None]:
    """A payload as jsonb will keep it, and the names of its codec."""
    if payload[: len(CODEC_PREFIX)] in CODEC_PREFIXES:
        names, text = split(payload)
        return f'"{text}"', names
    if _MAY_HAVE_EXPONENT(payload):
        payload = _EXPONENT.sub(lambda m: f"{Decimal(m[1]):f}.0" if m[1] else m[0], payload)
    return payload, None


def are_bodies(payloads: Iterable[str]) -> bool:
    """Whether `body` is sure to leave each payload unchanged."""
    text = ",".join(payloads)
    return CODEC_PREFIX not in text and not _MAY_HAVE_EXPONENT(text)


def check_body(queue: str, payload: str) -> None:
    if "\\u0000" in payload and _NUL(payload):
        raise InvalidPayload(
            f"{queue!r} is a pgmq queue, whose jsonb cannot hold the character U+0000. "
            "Send it as bytes, or give the queue a codec such as MessagePack()."
        )


@lru_cache(maxsize=64)
def check_headers(queue: str, headers: str) -> None:
    if _NUL(headers):
        raise InvalidOption(f"{queue!r} is a pgmq queue, whose headers cannot hold U+0000.")
    for name in msgspec.json.decode(headers):
        if name.startswith(PREFIX):
            raise InvalidOption(f"The header {name!r}: on pgmq, {PREFIX}* is Skiplock's own.")
