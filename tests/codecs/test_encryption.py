"""Without the key, only an encrypted job's names, headers and group can be read."""

import logging
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from skiplock import JobFailed, Retry, Unique, current_job
from skiplock.codecs import Compressed, Encrypted
from skiplock.db.dialects.dialect import TABLES
from skiplock.model.unique import digest
from tests.support.waiting import until

OLD, NEW = Encrypted.new_key(), Encrypted.new_key()
IBAN = "DE89370400440532013000"


@pytest.fixture
def dump(sql, table, kind):
    names = [table(name) for name in TABLES if name not in ("job", "history")]
    if hasattr(kind, "queues"):
        names += [f"pgmq.{letter}_{queue}" for queue in kind.queues for letter in "qa"]
    else:
        names += [table("job"), table("history")]
    return lambda: repr([sql(f"SELECT * FROM {name}") for name in names])


@pytest.mark.pgmq("dead")
def test_errors_and_progress_need_the_key(jobs, make_app, monitor, dump, kind, caplog):
    app = make_app(codec=Encrypted(Compressed(), keys=NEW))
    seen = []

    @app.task(retry=Retry(2, delay=0), dead_letter="dead")
    def pay(iban: str) -> None:
        seen.append(current_job().progress.total)
        current_job().progress(1, 987654321, message=f"Paying {iban}")
        int(iban)

    handle = pay.enqueue(IBAN)
    with caplog.at_level(logging.INFO):
        app.worker().run(until_idle=True)
    for text in (IBAN, "987654321", "invalid literal"):
        assert text not in dump()
    assert ", in pay\nValueError: [encrypted]" in caplog.text
    assert "invalid literal" not in caplog.text

    job = handle.get()
    assert seen == [None, 987654321]
    assert (job.progress.done, job.progress.message) == (1, f"Paying {IBAN}")
    assert [IBAN in each.message and "int(iban)" in each.traceback for each in job.errors] == [1, 1]
    with pytest.raises(JobFailed, match=f"ValueError: invalid literal.*{IBAN}"):
        handle.result(0)
    [letter] = app.queue("dead").where()
    assert IBAN in letter.errors[-1].message

    keyless = jobs.get(handle.id, queue="default")
    assert [(str(each), each.traceback) for each in keyless.errors] == [
        ("ValueError: [encrypted]", "")
    ] * 2
    assert (keyless.progress.total, keyless.progress.message) == (None, "[encrypted]")
    shown = monitor.job(handle.id, "default" if hasattr(kind, "queues") else None).job
    assert [each.message for each in shown.errors] == ["[encrypted]"] * 2


def test_a_dead_letter_stays_encrypted_in_a_queue_without_a_codec(jobs, dump):
    jobs.queue("billing", codec=Encrypted(keys=NEW), dead_letter="dead", retry=Retry(attempts=1))
    jobs.send("billing", IBAN)
    jobs.queue("billing").fetch()[0].fail(OSError(IBAN))
    jobs.queue("dead").fetch()[0].fail(OSError(f"again {IBAN}"))
    [letter] = jobs.queue("dead").where()
    jobs.handle(letter.id).update(delay=0)
    until(lambda: jobs.queue("dead").fetch())[0].complete(IBAN)
    assert IBAN not in dump()
    letter = jobs.get(letter.id)
    assert (letter.result, letter.errors[-1].message) == (IBAN, f"again {IBAN}")


def test_a_step_does_not_quote_an_encrypted_output_in_the_clear(jobs, dump):
    secret = jobs.task(lambda: IBAN, name="secret", codec=Encrypted(keys=NEW))
    parse = jobs.task(lambda text: int(text), name="parse", retry=Retry(attempts=1))
    workflow = jobs.enqueue_workflow(step := parse.prepare(secret.prepare().output))
    jobs.worker().run(until_idle=True)
    assert IBAN in workflow.handle(step).get().errors[0].message
    assert IBAN not in dump()


def test_a_job_that_continues_as_an_encrypted_one_has_its_result_encrypted(jobs, dump):
    secret = jobs.task(lambda: IBAN, name="secret", codec=Encrypted(keys=NEW))
    handle = jobs.task(lambda: secret.prepare().output, name="plain").enqueue()
    jobs.worker().run(until_idle=True)
    assert handle.result(0) == IBAN
    assert IBAN not in dump()


@pytest.fixture
def pin_of(jobs, make_app):
    def make(*keys, unique=True, **options):
        app = make_app(codec=Encrypted(keys=keys) if keys else None, **options)
        return app, app.task(lambda code: None, name="pin", unique=unique)

    return make


def test_a_unique_key_cannot_be_guessed_from_what_is_stored(pin_of, dump):
    app, pin = pin_of(NEW, unique=Unique(lambda code: code, replace=True))
    handle = pin.enqueue(4821)
    app.schedules.set("daily", "0 0 * * *", pin.prepare(4821))
    assert digest("default", "pin", "4821") not in dump()
    for duplicate in (pin.enqueue(4821), app.schedules.run_now("daily")):
        assert (duplicate.id, duplicate.created) == (handle.id, False)
    assert pin.enqueue(4822).created
    assert [job.id for job in app.where(queue="default", task="pin", unique=4821)] == [handle.id]
    assert digest("default", "pin", "4821") not in dump()


@pytest.mark.parametrize("unique", [True, Unique.throttle(600), Unique(replace=True)])
def test_a_key_stays_held_when_encryption_begins_rotates_and_ends(pin_of, unique):
    _, plain = pin_of(unique=unique)
    stages = [(OLD,), (OLD, NEW), (NEW, OLD)]
    tasks = [plain, *(pin_of(*keys, unique=unique)[1] for keys in stages)]
    tasks.append(pin_of(unique=unique, old_codecs=[Encrypted(keys=[NEW, OLD])])[1])
    for code, first in enumerate(tasks):
        held = first.enqueue(code)
        assert held.created
        assert [later.enqueue(code).id for later in tasks[code:]] == [held.id] * (5 - code)
    # While a rotation is rolled out, the processes that have yet to switch see the new key too.
    assert tasks[3].enqueue(99).id == tasks[2].enqueue(99).id


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("order", [1, -1])
def test_a_plain_and_an_encrypted_enqueue_of_one_key_take_turns(pin_of, sql, table, order):
    both = [pin_of(old_codecs=[Encrypted(keys=NEW)])[1], pin_of(NEW)[1]]
    first, second = both[::order]
    ours, theirs = sql.connect(), sql.connect()
    theirs.cursor().execute(f"SELECT COUNT(*) FROM {table('job')}")  # On MySQL, a snapshot.
    held = first.using(connection=ours).enqueue(1)
    with ThreadPoolExecutor(1) as thread:
        duplicate = thread.submit(second.using(connection=theirs).enqueue, 1)
        assert not wait([duplicate], 0.2).done
        ours.commit()
        assert duplicate.result(30).id == held.id
    theirs.commit()


@pytest.mark.only("postgresql")
def test_plain_and_encrypted_producers_of_one_key_do_not_deadlock(pin_of, sql):
    def produce(task, connection):
        for code in [*range(8)] * 10:
            task.using(connection=connection).enqueue(code)
            connection.commit()

    (app, plain), (_, encrypted) = pin_of(old_codecs=[Encrypted(keys=NEW)]), pin_of(NEW)
    app.enqueue_many(map(plain.prepare, range(8)))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(produce, [plain, encrypted] * 2, [sql.connect() for _ in range(4)]))
    assert app.where().count() == 8


def test_a_job_from_before_encryption_is_superseded_and_its_digest_is_removed(pin_of, dump):
    plain_app, plain = pin_of(unique=Unique("k", replace=True))
    app, pin = pin_of(NEW, unique=Unique("k", replace=True))
    first = plain.enqueue(1)
    [claim] = plain_app.queue("default").fetch()
    second = pin.enqueue(2)
    claim.release()
    app.worker().run(until_idle=True)
    assert (first.get().state, second.get().state) == ("cancelled", "completed")
    assert digest("default", "pin", "k") not in dump()
