"""The admin's board and `call_command`, under Django's test runner."""

# Under this runner, a bare assert shows no values.
# ruff: noqa: PT009, PT027

import html
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from types import SimpleNamespace
from unittest import mock

from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from django.http import HttpRequest
from django.test import Client, TransactionTestCase, override_settings
from django.urls import include, path, set_script_prefix

from office.tasks import echo
from skiplock.integrations.django import jobs

BOARD = "/admin/jobs/"
PAUSE = {"name": "office", "do": "pause"}


def user(*permissions, **fields):
    made = User.objects.create(username=f"ann{User.objects.count()}", **{"is_staff": True} | fields)
    made.user_permissions.set(Permission.objects.get(codename=name) for name in permissions)
    return made


def client_of(user, **options):
    client = Client(**options)
    client.force_login(user)
    return client


def is_paused():
    return jobs.queue("office").settings().paused


def urlconf(*patterns):
    return override_settings(ROOT_URLCONF=type("Urls", (), {"urlpatterns": patterns}))


class BoardTests(TransactionTestCase):
    def setUp(self):
        self.job = echo.enqueue("<hello>")

    def test_only_active_staff_get_past_the_login(self):
        both = "view_board", "change_board"
        outsiders = [
            user(*both, is_staff=False),
            user(*both, is_active=False),
            user(is_superuser=True, is_staff=False),
            user(is_superuser=True, is_active=False),
        ]
        for client in (Client(), *map(client_of, outsiders)):
            for page in ("", "jobs", "metrics", "nothing"):
                self.assertEqual(client.get(BOARD + page).url, f"/admin/login/?next={BOARD}{page}")
            self.assertIn("/admin/login/", client.post(f"{BOARD}do/queue", PAUSE).url)
        self.assertFalse(is_paused())

    def test_staff_without_a_permission_are_refused_and_see_no_link(self):
        client = client_of(user("view_user"))
        self.assertEqual(client.get(BOARD).status_code, 403)
        self.assertEqual(client.post(f"{BOARD}do/queue", PAUSE).status_code, 403)
        self.assertNotContains(client.get("/admin/"), BOARD)

    def test_only_the_public_tenants_admin_has_the_board(self):
        # As django-tenants' middleware sets it.
        for schema, status in (("acme", 403), ("public", 200)):
            tenant = SimpleNamespace(schema_name=schema)
            with mock.patch.object(HttpRequest, "tenant", tenant, create=True):
                client = client_of(user(is_superuser=True))
                self.assertEqual(client.get(BOARD).status_code, status)
                self.assertEqual(BOARD in client.get("/admin/").text, status == 200)

    def test_a_viewer_sees_jobs_and_changes_nothing(self):
        client = client_of(user("view_board"))
        self.assertContains(client.get("/admin/"), f'href="{BOARD}"')
        page = client.get(f"{BOARD}jobs/{self.job.id}")
        self.assertContains(page, "&lt;hello&gt;")
        self.assertNotContains(page, 'method="post"')
        self.assertEqual(page["Cache-Control"], "no-store")
        self.assertEqual(client.post(f"{BOARD}do/queue", PAUSE).status_code, 403)
        self.assertFalse(is_paused())

    def test_a_change_is_made_and_logged_with_the_users_name(self):
        for each in (user("change_board"), user(is_superuser=True)):
            client = client_of(each)
            self.assertContains(
                client.post(f"{BOARD}do/queue", PAUSE, follow=True), "Paused office"
            )
            self.assertTrue(is_paused())
            self.assertContains(
                client.get(f"{BOARD}activity"), f"{each.username} (board, from 127.0.0.1)"
            )
            self.assertNotContains(client.get(BOARD), 'class="said"')
            jobs.queue("office").resume()

    def test_every_form_has_the_csrf_token_and_needs_it(self):
        client = client_of(user("change_board"), enforce_csrf_checks=True)
        pages = "queue?name=office", "jobs", "enqueue", "confirm?change=delete&all=1", "queues"
        for page in pages:
            forms = re.findall(r'method="post".*?</form>', client.get(BOARD + page).text, re.S)
            self.assertTrue(forms, page)
            tokens = [re.search(r'"csrfmiddlewaretoken" value="(\w+)"', form)[1] for form in forms]
        signed, url = PAUSE | {"csrfmiddlewaretoken": tokens[0]}, f"{BOARD}do/queue"

        self.assertEqual(client.post(url, PAUSE).status_code, 403)
        self.assertEqual(client.post(url, signed, HTTP_ORIGIN="http://other.test").status_code, 403)
        without = [name for name in settings.MIDDLEWARE if "Csrf" not in name]
        with override_settings(MIDDLEWARE=without):
            bare = client_of(user("change_board"), enforce_csrf_checks=True)
            self.assertEqual(bare.post(url, PAUSE).status_code, 403)
        self.assertFalse(is_paused())

        self.assertEqual(client.post(url, signed, HTTP_ORIGIN="http://proxy.test").url, BOARD)
        self.assertTrue(is_paused())

    def test_a_job_is_enqueued_and_deleted_after_a_confirmation(self):
        client = client_of(user("change_board"))
        form = {"task": "echo", "data": '{"text": "ü & +"}'}
        self.assertContains(client.post(f"{BOARD}enqueue", form, follow=True), "ü &amp; +")
        question = client.post(f"{BOARD}do/jobs", {"change": "delete", "all": 1}, follow=True)
        fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', question.text)
        client.post(f"{BOARD}do/jobs", {name: html.unescape(value) for name, value in fields})
        self.assertEqual(jobs.where().count(), 0)

    def test_links_files_and_cookies_are_under_the_script_prefix(self):
        client = client_of(user("change_board"), SCRIPT_NAME="/site")
        set_script_prefix("/site/")  # A server does this, and the test client does not.
        self.addCleanup(set_script_prefix, "/")
        self.assertContains(client.get("/admin/"), f'href="/site{BOARD}"')
        links = set(re.findall(r'(?:href|src|action)="(/[^"]*)"', client.get(f"{BOARD}jobs").text))
        self.assertEqual({x for x in links if not x.startswith(f"/site{BOARD}")}, {"/site/admin/"})
        files = [client.get(link.removeprefix("/site")) for link in links if "/static/" in link]
        self.assertEqual(
            sorted(file["Content-Type"].split(";")[0] for file in files),
            ["image/svg+xml", "text/css", "text/javascript"],
        )
        done = client.post(f"{BOARD}do/queue", PAUSE | {"back": "/queues"})
        self.assertEqual(done.url, f"/site{BOARD}queues")
        self.assertEqual(done.cookies["skiplock_said"]["path"], "/site/admin/jobs")

    def test_another_admin_site_has_its_own_login_link_and_options(self):
        self.assertIn("/support/login/", self.client.get("/support-jobs/").url)
        client = client_of(user(is_superuser=True))
        self.assertContains(client.get("/support/"), 'href="/support-jobs/"')
        page = client.get(f"/support-jobs/jobs/{self.job.id}")
        self.assertContains(page, 'href="/support/"')
        self.assertNotContains(page, "hello")
        self.assertEqual(client.post("/support-jobs/do/queue", PAUSE).status_code, 403)

    def test_login_required_middleware_leads_to_the_admins_login(self):
        added = "django.contrib.auth.middleware.LoginRequiredMiddleware"
        with self.modify_settings(MIDDLEWARE={"append": added}):
            self.assertEqual(Client().get(BOARD).url, f"/admin/login/?next={BOARD}")

    def test_the_link_is_in_the_sidebar_and_not_where_it_does_not_belong(self):
        client = client_of(user(is_superuser=True))
        self.assertContains(client.get("/admin/auth/user/"), f'href="{BOARD}"')
        self.assertNotContains(client.get("/admin/auth/"), BOARD)
        with urlconf(path("admin/", admin.site.urls)):
            self.assertNotContains(client.get("/admin/"), BOARD)

    def test_a_board_that_cannot_be_reached_fails_a_check(self):
        ours = "skiplock.integrations.django.urls"
        for problem, patterns in {
            "earlier": [path("admin/", admin.site.urls), path("admin/jobs/", include(ours))],
            "namespace": [path("jobs/", include((ours, "inner")))],
        }.items():
            with urlconf(*patterns):
                [error] = run_checks(tags=["urls"])
            self.assertEqual(error.id, "skiplock.E002")
            self.assertIn(problem, error.msg)

    def test_the_model_without_a_table_troubles_no_command(self):
        call_command("makemigrations", "skiplock", check=True, dry_run=True, verbosity=0)
        for options in ([], ["--all"]):
            call_command("dumpdata", "skiplock", *options, stdout=(dump := StringIO()))
            self.assertEqual(json.loads(dump.getvalue()), [])


class CallCommandTests(TransactionTestCase):
    def call(self, *args):
        call_command("skiplock", *args, stdout=(output := StringIO()), stderr=StringIO())
        return output.getvalue()

    def test_output_goes_to_the_callers_stream_on_any_thread(self):
        echo.enqueue("a")
        with ThreadPoolExecutor() as pool:
            [job] = json.loads(pool.submit(self.call, "jobs", "--json").result())
        self.assertEqual(job["data"], {"text": "a"})
        self.assertIn("office", self.call("queues"))
        self.assertIn("--concurrency", self.call("worker", "--help"))

    def test_a_failure_is_a_command_error_with_the_exit_status(self):
        for args, status in {
            ("jobs", "show", "999"): 1,
            ("jobs", "retry", "999"): 1,
            ("nonsense",): 2,
            ("worker", "-c", "1", "-c", "2"): 2,
            ("worker", "--listen", "0"): 1,
            ("worker", "-p", "2"): 1,
        }.items():
            with self.subTest(args), self.assertRaises(CommandError) as caught:
                self.call(*args)
            self.assertEqual(caught.exception.returncode, status)

    def test_a_worker_leaves_the_callers_signals_alone(self):
        job, before = echo.enqueue("a"), signal.getsignal(signal.SIGTERM)
        self.call("worker", "--until-idle", "-q", "office")
        self.assertEqual((job.get().result, signal.getsignal(signal.SIGTERM)), ("a", before))
