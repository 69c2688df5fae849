"""The exception on the log record of a failed attempt."""

import json
import logging
import traceback

import pytest

from skiplock import Inject, Retry, Transaction, codecs
from skiplock.model.rebuilt_errors import rebuild
from skiplock.model.tracebacks import format_error
from skiplock.telemetry import JsonFormatter

pytestmark = pytest.mark.only("sqlite")

PIN = "tiger-" + "lily-4821"


class Refused(ConnectionError):
    def __init__(self, host, code):
        self.host, self.code = host, code

    def __str__(self):
        return f"{self.host} said {self.code}"


def failures(jobs, caplog):
    jobs.worker().run(until_idle=True)
    return [record for record in caplog.records if record.exc_info]


def shown(record):
    """All that a handler can find by way of the record's exception."""
    found = traceback.TracebackException(*record.exc_info, capture_locals=True)
    return (
        "".join(found.format()) + repr(record.exc_info[1].args) + logging.Formatter().format(record)
    )


def copy_of(error):
    try:
        raise error
    except BaseException:
        return rebuild(
            type(error).__module__, type(error).__qualname__, str(error), format_error(error)
        )


def without_carets(text):
    return [line for line in text.splitlines() if line.strip(" ^~")]


def test_each_failed_attempt_is_logged_with_its_exception_and_one_traceback(jobs, caplog):
    @jobs.task(retry=Retry(attempts=2, delay=0))
    def price() -> None:
        raise KeyError("sku")

    price.enqueue()
    records = failures(jobs, caplog)

    assert [record.levelname for record in records] == ["WARNING", "ERROR"]
    for record in records:
        kind, error, frames = record.exc_info
        assert (kind, str(error), error.__traceback__) == (KeyError, "'sku'", frames)
        [frame] = traceback.extract_tb(frames)
        assert (frame.filename, frame.name) == (__file__, "price")
        assert frame.line == 'raise KeyError("sku")'
        assert logging.Formatter().format(record).count("Traceback") == 1
        line = json.loads(JsonFormatter().format(record))
        assert line["message"].endswith(". KeyError: 'sku'")
        assert line["exception"].startswith("Traceback")


@pytest.mark.parametrize("is_step", [False, True])
@pytest.mark.parametrize(
    "options", [{"secret": ["code"]}, {"codec": codecs.Encrypted(keys=[b"k" * 32])}]
)
def test_a_records_exception_has_no_secret(jobs, caplog, options, is_step):
    @jobs.task(retry=Retry(attempts=1), **options)
    def pay(code: str) -> None:
        try:
            raise KeyError(code)
        except KeyError as error:
            raise Refused("bank", code) from error

    jobs.task(
        lambda: pay.step(PIN), name="order", durable=True
    ).enqueue() if is_step else pay.enqueue(PIN)
    records = failures(jobs, caplog)

    assert isinstance(records[0].exc_info[1], Refused)
    assert traceback.extract_tb(records[0].exc_info[2])[-1].name == "pay"
    assert PIN not in "".join(map(shown, records))


def test_a_failed_clean_up_is_logged_without_the_jobs_secret(jobs, caplog):
    def service():
        yield
        raise ValueError(PIN)

    @jobs.task(secret=["code"])
    def pay(code: str, used=Inject(service), db=Transaction()) -> None: ...

    pay.enqueue(PIN)
    [record] = failures(jobs, caplog)
    assert (record.exc_info[0], str(record.exc_info[1])) == (ValueError, "[hidden]")
    assert PIN not in shown(record)


@pytest.mark.parametrize(
    "error",
    [
        ValueError(),
        ValueError("two\nlines"),
        KeyError("sku"),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("ascii", b"\xff", 0, 1, "too high"),
        json.JSONDecodeError("No value", "", 0),
        Refused("bank", 402),
        SystemExit(3),
    ],
    ids=repr,
)
def test_a_rebuilt_exception_is_formatted_as_the_original_is(error):
    try:
        try:
            {}["first"]
        except KeyError:
            raise Refused("relay", 550)  # noqa: B904
    except Refused as cause:
        error.__cause__ = cause
    error.add_note("A note.")
    copy = copy_of(error)

    assert isinstance(copy, type(error))
    assert isinstance(copy.__cause__, Refused)
    assert type(copy.__cause__.__context__) is KeyError
    original, rebuilt = ("".join(traceback.format_exception(each)) for each in (error, copy))
    assert without_carets(rebuilt) == without_carets(original)


def test_a_rebuilt_group_shows_all_its_members():
    copy = copy_of(ExceptionGroup("both", [ValueError("one"), KeyError("two")]))
    text = "".join(traceback.format_exception(copy))
    assert all(part in text for part in ("in copy_of", "ValueError: one", "KeyError: 'two'"))


@pytest.mark.parametrize("place", [("gone", "Error"), ("os", "system"), ("os", "a.<locals>.Error")])
def test_a_name_that_is_no_exception_here_gets_a_class_of_that_name(place):
    error = rebuild(*place, "why", "")
    assert (type(error).__module__, type(error).__qualname__, str(error)) == (*place, "why")


def test_a_message_that_imitates_a_traceback_reveals_no_file(tmp_path):
    (settings := tmp_path / "settings.py").write_text("KEY = 'private'\n")
    link = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
    frame = f'Traceback (most recent call last):\n  File "{settings}", line 1, in load\n    KEY\n'
    copy = copy_of(ValueError(f"bad name{link}{frame}OSError"))
    assert "private" not in "".join(traceback.format_exception(copy))
