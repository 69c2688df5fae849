"""Durable functions, under Django's test runner."""

from datetime import timedelta

from django.db import transaction
from django.test import TestCase, TransactionTestCase

from shop import durable, tasks
from shop.cases_typed import notes
from shop.models import Note
from skiplock import JobFailed
from skiplock.integrations.django import jobs
from skiplock.testing import Kit


class Shared:
    def test_the_kit_drives_steps_signals_sleeps_and_joins_with_replays(self):
        with Kit(jobs, replay=True) as kit:
            handles = [durable.fulfil.enqueue(1), durable.afulfil.enqueue(2)]
            kit.drain()
            self.assertCountEqual(notes(), ["plain", "async"] * 2)
            with self.assertRaises(KeyError), transaction.atomic():
                durable.approved.send(1, "rolled back")
                raise KeyError
            with transaction.atomic():
                durable.approved.send(1, "one")
                durable.approved.send(2, "two")
            kit.drain()
            self.assertEqual(len(notes()), 4)
            kit.run_for(timedelta(days=1, minutes=1))
            self.assertEqual([each.result(0) for each in handles], ["one", "two"])
            written = [text for text in notes()[4:] if text != "morning"]  # Of a schedule.
            self.assertCountEqual(written, ["one", "two"])
            self.assertEqual([update.value for update in handles[1].watch()], ["plain", "two"])

    def test_steps_that_run_together_roll_back_only_their_own_writes(self):
        with Kit(jobs) as kit:
            handle = durable.book_together.enqueue(["a!", "b"])
            kit.drain()
            self.assertEqual(handle.get().state, "completed")
        self.assertCountEqual(notes(), ["a!", "b"] * 2)


class InATransaction(Shared, TestCase):
    async def test_an_async_test_can_time_a_signal_out_and_see_the_compensation(self):
        with Kit(jobs) as kit:
            handle = await durable.afulfil.aenqueue(1)
            await durable.approved.asend(2, "for another order")
            await kit.arun_for(timedelta(days=4), allow_failures=True)
            with self.assertRaisesRegex(JobFailed, "SignalTimeout"):
                await handle.aresult(0)
        self.assertTrue(await Note.objects.filter(text="undone").aexists())

    def test_a_query_that_fails_loses_no_record(self):
        tasks.backends.clear()
        with Kit(jobs) as kit:
            handle = durable.fail_between_steps.enqueue(Note.objects.create().id)
            counts = kit.run_for(timedelta(minutes=2), allow_failures=True)
            self.assertEqual(counts, {"retried": 1, "completed": 1})
            self.assertEqual([error.type for error in handle.get().errors], ["IntegrityError"])
        self.assertEqual(len(tasks.backends), 1)

    def test_a_step_or_a_wait_inside_atomic_is_refused(self):
        with Kit(jobs) as kit:
            for waits in False, True:
                durable.call_in_atomic.enqueue(waits)
                self.assertRaisesRegex(AssertionError, "inside atomic", kit.drain)
        self.assertEqual(notes(), [])


class Committing(Shared, TransactionTestCase):
    pass
