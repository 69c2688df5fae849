"""Transactions on the default database, while the jobs are on the alias "jobs"."""

from contextlib import closing, suppress
from unittest.mock import patch

import pytest
from django.db import Error, IntegrityError, InterfaceError, connection, connections, transaction
from django.db.transaction import TransactionManagementError

from shop.models import Note
from shop.tasks import jobs, note
from skiplock.integrations.django.linked_transaction import LinkedTransaction


def stored():
    return [job.data["text"] for job in jobs.where()]


def committed():
    with closing(connections.create_connection("jobs")) as other, other.cursor() as cursor:
        cursor.execute(f"SELECT count(*) FROM {jobs._database.dialect.job}")
        return cursor.fetchone()[0]


def follow_commits_and_rollbacks():
    with suppress(KeyError), transaction.atomic():
        note.enqueue("gone")
        jobs.enqueue_many([note.prepare("gone")] * 2)
        jobs.enqueue_workflow(note.prepare("gone").after(note.prepare("gone")))
        raise KeyError
    seen = []
    with transaction.atomic():
        transaction.on_commit(lambda: seen.append(committed()))
        with transaction.atomic():
            note.enqueue("gone with the first savepoint")
            transaction.set_rollback(True)
        kept = note.enqueue("a")
        with transaction.atomic():
            with transaction.atomic():
                note.enqueue("gone with the block around it")
            transaction.set_rollback(True)
        savepoint = transaction.savepoint()
        note.enqueue("gone with a savepoint")
        transaction.savepoint_rollback(savepoint)
        with transaction.atomic():
            note.enqueue("b")
        assert (kept.get().state, committed()) == ("ready", 0)
    assert seen == [2]
    with transaction.atomic():
        note.enqueue("gone with its connection")
        connection.close()
    with jobs.sink() as sink:
        sink.push(note.prepare("c"))
        with transaction.atomic():
            sink.push(note.prepare("gone from a sink"))
            transaction.set_rollback(True)
    with transaction.atomic():
        note.using(connection=False).enqueue("d")
        with transaction.atomic(using="jobs"):
            note.enqueue("e")
        transaction.set_rollback(True)
    return stored()


def fail_on_either_side():
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE child (id REFERENCES shop_note DEFERRABLE INITIALLY DEFERRED)")
        with pytest.raises(IntegrityError), transaction.atomic():
            cursor.execute("INSERT INTO child VALUES (404)")
            note.enqueue("its commit is refused")
    with pytest.raises(Error), transaction.atomic():
        Note.objects.create(text="its job is lost")
        note.enqueue("lost")
        LinkedTransaction.of(connections["jobs"]).connection.connection.close()
    return [stored(), Note.objects.count()]


def enqueue_after_blocks_that_end_badly():
    """Return how many jobs are committed after each enqueue that follows such a block."""
    counts = []

    def enqueue_alone():
        note.enqueue("alone")
        counts.append(committed())

    with suppress(TransactionManagementError), transaction.atomic():
        connection.close()
        note.enqueue("gone with its connection")
    enqueue_alone()
    failing_commit = patch.object(connection, "_commit", side_effect=InterfaceError)
    with failing_commit, pytest.raises(InterfaceError), transaction.atomic():
        note.enqueue("gone with its commit")
    enqueue_alone()
    with transaction.atomic():
        note.enqueue("kept")
        for forbidden in (transaction.commit, transaction.rollback):
            with pytest.raises(TransactionManagementError):
                forbidden()
    enqueue_alone()
    return counts


def enqueue_in_a_broken_block():
    taken = Note.objects.create().id
    for is_linked in (False, True):
        with transaction.atomic():
            if is_linked:
                note.enqueue("gone")
            with pytest.raises(IntegrityError):
                Note.objects.create(id=taken)
            with pytest.raises(TransactionManagementError):
                note.enqueue("would be lost with no error")
    return stored()


def count_locks_after_savepoints():
    with transaction.atomic():
        for number in range(50):
            Note.objects.get_or_create(text=str(number))
            note.enqueue("after a savepoint")
            with transaction.atomic():
                note.enqueue("in a savepoint")
                transaction.set_rollback(number % 2 == 1)
        with LinkedTransaction.of(connections["jobs"]).connection.cursor() as cursor:
            cursor.execute(
                "SELECT count(*) FROM pg_locks "
                "WHERE pid = pg_backend_pid() AND locktype = 'transactionid'"
            )
            [locks] = cursor.fetchone()
    return [locks, committed()]
