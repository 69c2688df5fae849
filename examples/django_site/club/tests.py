from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest.mock import patch

from django.contrib.auth.models import Permission, User
from django.core import mail
from django.test import TestCase, TransactionTestCase
from skiplock.integrations.django import jobs
from skiplock.testing import Kit

from club.models import Member
from club.tasks import add_credit, send_email

ADDRESS = "a@example.com"
SUNDAY = datetime(2030, 3, 3, tzinfo=UTC)


class ClubTests(TestCase):
    def setUp(self) -> None:
        self.kit = self.enterContext(Kit(jobs, now=SUNDAY))

    def join(self) -> str:
        return str(self.client.post("/join", {"email": ADDRESS}).json()["welcome"])

    def test_joining_enqueues_a_welcome_and_a_credit(self) -> None:
        self.join()

        welcome = self.kit.assert_enqueued(send_email, ADDRESS, "Welcome")
        self.assertEqual(welcome.group, "example.com")
        self.kit.assert_enqueued(add_credit, Member.objects.get().pk, Decimal(5))

    def test_a_join_that_fails_halfway_leaves_no_job(self) -> None:
        broken = patch.object(add_credit, "enqueue", side_effect=RuntimeError)
        with broken, self.assertLogs("django.request"), self.assertRaises(RuntimeError):
            self.join()

        self.assertEqual(self.kit.enqueued(), [])
        self.assertFalse(Member.objects.exists())

    def test_a_new_member_is_welcomed_and_credited(self) -> None:
        url = self.join()
        self.assertEqual(self.client.get(url).json(), {"status": "READY", "attempts": 0})

        self.kit.drain()

        self.assertEqual(self.client.get(url).json(), {"status": "SUCCESSFUL", "attempts": 1})
        self.assertEqual([message.to for message in mail.outbox], [[ADDRESS]])
        self.assertEqual(Member.objects.get().credit, 5)

    def test_an_email_is_tried_again_later(self) -> None:
        url = self.join()
        with patch("club.tasks.send_mail", side_effect=ConnectionError):
            self.kit.drain(allow_failures=True)

        self.kit.run_for(timedelta(minutes=2))

        self.assertEqual(self.client.get(url).json(), {"status": "SUCCESSFUL", "attempts": 2})

    def test_the_newsletter_goes_out_once_a_week(self) -> None:
        Member.objects.create(email=ADDRESS)

        self.kit.run_for(timedelta(weeks=2))

        self.assertEqual([message.subject for message in mail.outbox], ["This week"] * 2)

    def test_an_unknown_result_is_not_found(self) -> None:
        self.assertEqual(self.client.get("/status/1").status_code, 404)


# The board sees only what is committed.
class BoardTests(TransactionTestCase):
    def test_staff_need_a_permission_to_see_the_board(self) -> None:
        self.client.post("/join", {"email": ADDRESS})
        self.assertRedirects(self.client.get("/admin/jobs/"), "/admin/login/?next=/admin/jobs/")
        clerk = User.objects.create_user("clerk", is_staff=True)
        self.client.force_login(clerk)
        with self.assertLogs("django.request"):
            self.assertEqual(self.client.get("/admin/jobs/").status_code, 403)

        clerk.user_permissions.add(Permission.objects.get(codename="view_board"))

        self.assertContains(self.client.get("/admin/"), 'href="/admin/jobs/"')
        self.assertContains(self.client.get("/admin/jobs/jobs"), "club.tasks.send_email")
