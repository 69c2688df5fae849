"""Encrypting the other parts of a job whose data is encrypted.

Those parts are its result, checkpoint, errors, progress and unique key. Each is encrypted by the
wrapper that the job's own payload names, whichever queue the job is now in.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from skiplock.codecs.codebook import Codebook, conceals, names_in
from skiplock.errors import CodecError
from skiplock.model.progress import Report
from skiplock.model.record import NewJob, Record
from skiplock.model.serialization import Shape

# What a reader without the key gets in place of a message.
ENCRYPTED = "[encrypted]"

_FRAME = re.compile(r'^[ |]*File "[^"\n]*", line \d+, in [\w<>]+$', re.MULTILINE)


def codec_names(record: Record) -> tuple[str, ...]:
    """The codec names of a job's payload and of its inputs. A name is empty for plain JSON."""
    own = names_in(record.payload)
    return (own, *record.inputs.codecs) if record.inputs else (own,)


def missing_codec(record: Record, codebook: Codebook) -> str:
    """The first of the job's codecs that this app cannot read, or an empty string."""
    return next((names for names in codec_names(record) if names and codebook.lacks(names)), "")


def is_concealed(record: Record) -> bool:
    return any(map(conceals, codec_names(record)))


def encrypter(record: Record, codebook: Codebook) -> Callable[[str], str] | None:
    """The function that encrypts JSON about this job, if the job is encrypted."""
    names = "+".join(codec_names(record))
    return partial(codebook.encrypt_like, names) if codebook.cipher_of(names) else None


def stored_result(record: Record, codebook: Codebook, text: str, shape: Shape) -> str:
    """The stored form of a job's result or checkpoint."""
    stored = codebook.encode(record.queue, record.task, text, shape, is_result=True)
    # A job that has continued as a workflow has that workflow's result as its own.
    continued = record.inputs and record.inputs.continued
    own = "+".join(codec_names(record)) if continued else names_in(record.payload)
    if conceals(own) and not conceals(names_in(stored)):
        return codebook.encrypt_like(own, text)
    return stored


def concealed_like(record: Record, codebook: Codebook, stored: str) -> str:
    """A stored form that is encrypted if the job is, since it may hold the job's data."""
    if conceals(names_in(stored)) or not (encrypt := encrypter(record, codebook)):
        return stored
    text = codebook.decode(stored)
    return encrypt(text if isinstance(text, str) else text.decode())


def frames_only(text: str) -> str:
    """Reduce an encrypted job's error to file names and lines, for logs and traces."""
    return "\n".join([*_FRAME.findall(text), ENCRYPTED])


def decrypted_list(stored: str, codebook: Codebook) -> list[object] | None:
    """The values that an `encrypter` was given, or None without the key."""
    with suppress(CodecError, msgspec.DecodeError):
        return msgspec.json.decode(codebook.decode(stored), type=list[object])
    return None


def stored_report(record: Record, codebook: Codebook, report: Report) -> Report:
    if (encrypt := encrypter(record, codebook)) is None:
        return report
    values = msgspec.json.encode([report.done, report.total, report.message])
    return Report(0, None, encrypt(values.decode()), offset=report.offset)


def decrypt_report(report: Report | None, codebook: Codebook) -> Report | None:
    if not (report and report.message and names_in(report.message)):
        return report
    values = decrypted_list(report.message, codebook) or [0, None, ENCRYPTED]
    return Report(*values, written_at=report.written_at)  # type: ignore[arg-type, misc]


def with_stored_key(job: NewJob, codebook: Codebook, *, keep_plain: bool = False) -> NewJob:
    """Give an encrypted job a unique key that cannot be computed from a guess of its data.

    Another job may hold the same key under another encryption key, or from before encryption was
    turned on. With `keep_plain`, the job still takes the plain digest, which release 0.1 looks for.
    """
    if (key := job.unique_key) is None:
        return job
    try:
        plain = msgspec.json.decode(codebook.decode(key.plain)) if key.plain else key.digest
    except CodecError:
        return job
    digests = keyed_digests(plain, codebook)
    names = names_in(job.payload).split("+")
    if not (own := next((name for name in names if name in digests), None)):
        key = replace(key, aliases=tuple(digests.values()))
    elif keep_plain:
        key = replace(key, digest=plain, aliases=tuple(digests.values()))
    else:
        digest = digests.pop(own)
        key = replace(key, digest=digest, aliases=tuple(digests.values()), former=(plain,))
    return replace(job, unique_key=key, yields_key=job.yields_key and key.digest)


def for_schedule(job: NewJob, codebook: Codebook) -> NewJob:
    """A schedule stores its job unchanged, so no field may contain the plain digest."""
    keyed = with_stored_key(job, codebook)
    old, new = job.unique_key, keyed.unique_key
    if not (old and new) or new.digest == old.digest:
        return job
    plain = codebook.encrypt_like(names_in(job.payload), f'"{old.digest}"')
    return replace(keyed, unique_key=replace(new, aliases=(), former=(), plain=plain))


def keyed_digests(plain: str, codebook: Codebook) -> dict[str, str]:
    """The stored form of a unique key's digest under each encryption key, by that key's name."""
    return {
        name: digest[:16].hex()
        for cipher in set(codebook.ciphers.values())
        for name, digest in cipher.digests(plain.encode()).items()
    }
