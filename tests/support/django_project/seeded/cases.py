from contextlib import suppress

from django.core.management import call_command
from django.db import transaction
from django.test import TestCase
from shop.cases_typed import notes
from shop.tasks import jobs, note

from skiplock.testing import Kit


class Seeded(TestCase):
    databases = "__all__"

    def setUp(self):
        self.kit = self.enterContext(Kit(jobs))

    def test_it_begins_with_no_jobs(self):
        self.assertEqual((self.kit.enqueued(), self.kit.drain()), ([], {}))

    def test_a_test_that_migrates_keeps_its_jobs(self):
        note.enqueue("mine")
        call_command("migrate", verbosity=0, skip_checks=True)
        self.assertEqual(len(self.kit.enqueued()), 2)

    def test_a_rollback_takes_its_jobs_with_it(self):
        for _ in range(2):
            with suppress(KeyError), transaction.atomic():
                note.enqueue("gone")
                raise KeyError
            with transaction.atomic():
                note.enqueue("kept")
                with transaction.atomic():
                    note.enqueue("gone too")
                    transaction.set_rollback(True)
        self.kit.drain()
        self.assertEqual(notes(), ["Hello kept"] * 2)
