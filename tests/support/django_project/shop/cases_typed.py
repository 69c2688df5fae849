"""Skiplock's own tasks, under Django's test runner."""

from datetime import UTC, datetime, timedelta
from unittest import skipIf

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase

from shop import tasks
from shop.models import Note
from skiplock import JobNotFound, Rate, UsageError
from skiplock.integrations.django import jobs
from skiplock.testing import Kit


def notes():
    return list(Note.objects.order_by("id").values_list("text", flat=True))


class Shared:
    def setUp(self):
        self.assertEqual(jobs.where().count(), 0)
        self.kit = self.enterContext(Kit(jobs, now=datetime(2031, 3, 1, 12, tzinfo=UTC)))

    def test_a_rollback_takes_the_job_with_it(self):
        with self.assertRaises(KeyError), transaction.atomic():
            gone = tasks.note.enqueue("gone")
            jobs.enqueue_many([tasks.note.prepare("gone too")])
            jobs.send("default", {"text": "and this"}, task="note")
            raise KeyError
        kept = tasks.note.enqueue("kept")
        self.assertEqual([job.id for job in jobs.where()], [kept.id])
        self.assertRaises(JobNotFound, gone.get)

    def test_a_job_sees_what_the_test_wrote(self):
        Note.objects.create(text="first")
        self.kit.override(tasks.get_greeting, lambda: "Hi")
        handle = tasks.note.enqueue("é")
        self.kit.assert_enqueued(tasks.note, text="é")
        self.assertEqual(self.kit.drain(), {"completed": 1})
        self.assertEqual((handle.result(0), notes()), (2, ["first", "Hi é"]))

    def test_an_async_job_does_too(self):
        Note.objects.create(text="first")
        handle = tasks.anote.enqueue("a")
        self.kit.drain()
        self.assertEqual((handle.result(0), notes()), (2, ["first", "a", "Hello a"]))

    async def test_an_async_test_can_enqueue_and_drain(self):
        handle = await tasks.anote.aenqueue("a")
        await self.kit.aassert_enqueued(tasks.anote, "a")
        await self.kit.aadvance(60)
        await self.kit.adrain()
        self.assertEqual(len(await self.kit.aenqueued()), 2)
        self.assertEqual(await handle.aresult(0), 1)
        self.assertEqual(await sync_to_async(notes)(), ["a", "Hello a"])

    async def test_an_async_test_can_drain_on_its_query_thread(self):
        for text in "ab":
            await tasks.anote.aenqueue(text)
            self.assertEqual(await sync_to_async(self.kit.drain)(timeout=10), {"completed": 2})
        self.assertEqual(await sync_to_async(notes)(), ["a", "Hello a", "b", "Hello b"])

    def test_a_transaction_commits_its_writes_and_enqueues_once(self):
        tasks.once.enqueue("plain")
        tasks.aonce.enqueue("async")
        self.assertEqual(self.kit.drain(allow_failures=True), {"retried": 2})
        self.assertEqual((notes(), self.kit.enqueued(tasks.note)), ([], []))
        self.kit.run_for(timedelta(minutes=2))
        self.assertCountEqual(notes(), ["plain", "async", "Hello plain", "Hello async"])

    def test_a_query_that_fails_fails_only_its_job(self):
        taken = Note.objects.create(text="first").id
        jobs.enqueue_many([tasks.insert.prepare(taken), tasks.ainsert.prepare(taken)])
        tasks.note.enqueue("then")
        self.assertEqual(self.kit.drain(allow_failures=True), {"retried": 2, "completed": 1})
        self.assertEqual(notes(), ["first", "Hello then"])

    def test_a_process_task_stays_in_the_test(self):
        tasks.in_a_child.enqueue()
        self.kit.drain()
        self.assertEqual(notes(), ["child"])

    def test_queues_and_jobs_can_be_managed(self):
        queue = jobs.queue("billing")
        handles = [tasks.note.using(queue="billing", group=n % 2).enqueue(str(n)) for n in range(4)]
        queue.override(rate=Rate(1000, per=1))
        queue.pause()
        self.assertEqual(self.kit.drain(), {})
        self.assertEqual(queue.stats().ready, 4)
        queue.resume()
        handles[0].cancel()
        [claim] = queue.fetch()
        claim.complete(0)
        self.assertEqual(self.kit.drain(), {"completed": 2})
        self.assertEqual(queue.where(state="cancelled").retry(), 1)
        self.assertEqual(queue.settings().limits.rate, Rate(1000, per=1))


class InATransaction(Shared, TestCase):
    pass


class Committing(Shared, TransactionTestCase):
    def test_a_worker_of_its_own_uses_the_test_database(self):
        handle = tasks.note.enqueue("real")
        if connection.vendor == "sqlite":
            with self.assertRaisesRegex(UsageError, "in memory"):
                jobs.worker().run(until_idle=True)
        else:
            jobs.worker().run(until_idle=True)
            self.assertEqual(handle.result(0), 1)


class WithoutTheKit(TransactionTestCase):
    def test_the_flush_after_a_test_removes_its_jobs(self):
        tasks.note.enqueue("left over")
        self.assertEqual(jobs.where().count(), 1)

    @skipIf(connection.vendor == "sqlite", "its test database is in memory")
    def test_a_process_task_stays_on_the_test_database(self):
        tasks.in_a_child.enqueue()
        jobs.worker().run(until_idle=True)
        self.assertEqual(notes(), ["child"])

    test_and_so_again = test_the_flush_after_a_test_removes_its_jobs
