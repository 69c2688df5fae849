"""The backend for django.tasks, under Django's test runner."""

import json
import pickle
import sys
from datetime import UTC, datetime, timedelta
from unittest import skipIf
from unittest.mock import Mock, patch

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils.safestring import mark_safe

from shop import standard
from shop.api import (
    InvalidTask,
    TaskResultDoesNotExist,
    TaskResultMismatch,
    TaskResultStatus,
    default_task_backend,
    package,
    signals,
    task,
    task_backends,
)
from shop.cases_typed import notes
from shop.models import Note
from skiplock import Inject, InvalidOption, InvalidPayload, JobCancelled, Retry
from skiplock.errors import UnknownArgument
from skiplock.integrations.django import Backend, handle, jobs, options, prepare
from skiplock.testing import Kit

API = settings.TASKS_API
NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)


def with_keywords():
    raise ValueError


def injected(n=Inject(int)):
    pass


class Standard(TestCase):
    def setUp(self):
        self.kit = self.enterContext(Kit(jobs, now=NOON))
        self.heard = []
        for name in ("enqueued", "started", "finished"):

            def hear(sender, task_result, name=name, **_):
                self.heard.append((name, sender, task_result.id, task_result.status))
                Note.objects.count()

            signal = getattr(signals, f"task_{name}")
            signal.connect(hear)
            self.addCleanup(signal.disconnect, hear)

    def job_of(self, result):
        return handle(result).get()

    def test_it_supports_everything(self):
        flags = [name for name in dir(Backend) if name.startswith("supports_")]
        self.assertEqual([getattr(default_task_backend, name) for name in flags], [True] * 4)

    def test_an_argument_that_the_task_does_not_take_is_reported_and_nothing_runs(self):
        definition = jobs._registry.tasks[standard.charge.module_path]

        def bind(args, kwargs):
            record = Mock(payload=json.dumps({"args": args, "kwargs": kwargs}))
            binding = definition.bind([record], run := Mock(bare=True))
            return binding or [(type(c.args[1]), c.args[1].field) for c in run.reject.mock_calls]

        self.assertEqual(bind([7], {"succeed_on": 1}), (([7], {"succeed_on": 1}), {}))
        self.assertEqual(bind([7], {"dry_run": True}), [(UnknownArgument, "dry_run")])
        self.assertEqual(bind([7, 1, True], {}), [(UnknownArgument, "args")])

    def test_a_fingerprint_follows_the_names_that_the_function_takes(self):
        tasks = standard.add, standard.single, standard.write
        add, single, write = (jobs._registry.tasks[t.module_path].fingerprint for t in tasks)
        self.assertEqual(add, single)
        self.assertNotEqual(add, write)

    def test_a_result_follows_its_task(self):
        result = standard.add.enqueue(1, b=2)
        self.assertEqual((result.status, result.args, result.kwargs), ("READY", [1], {"b": 2}))
        self.assertEqual(standard.add.get_result(result.id).attempts, 0)
        self.kit.assert_enqueued(standard.add, a=1, b=2)
        self.kit.drain()
        result.refresh()
        self.assertEqual(result.return_value, {"sum": 3, "1": [1, 2]})
        self.assertEqual((result.attempts, result.errors), (1, []))
        self.assertTrue(NOON <= result.enqueued_at <= result.started_at <= result.finished_at)
        again = standard.add.get_result(result.id)
        self.assertEqual((again.task, again.args, again.kwargs), (standard.add, [1], {"b": 2}))
        self.assertIsInstance(again, package.TaskResult)
        if API == "django.tasks":  # The backport's tasks cannot be pickled.
            self.assertEqual(pickle.loads(pickle.dumps(again.task)), standard.add)
        self.assertRaises(TaskResultMismatch, standard.write.get_result, result.id)
        steps = [("enqueued", "READY"), ("started", "RUNNING"), ("finished", "SUCCESSFUL")]
        self.assertEqual(self.heard, [(name, Backend, result.id, state) for name, state in steps])

    async def test_async_tasks_and_callers_work(self):
        await Note.objects.acreate(text="one")
        result = await standard.acount.aenqueue()
        await self.kit.adrain()
        await result.arefresh()
        self.assertEqual((result.return_value, len(self.heard)), (1, 3))

    def test_a_rolled_back_result_is_not_the_next_jobs(self):
        for each, next_argument in [(standard.add, 1), (standard.single, 2)]:
            with self.assertRaises(KeyError), transaction.atomic():
                gone = each.enqueue(1)
                raise KeyError
            each.enqueue(next_argument)
            self.assertRaises(TaskResultDoesNotExist, gone.refresh)
        self.assertEqual(len(self.kit.enqueued()), 2)

    def test_an_id_cannot_be_guessed_from_another(self):
        mine, theirs = standard.add.enqueue(1).id, standard.add.enqueue(2).id
        self.assertLessEqual(len(mine), 64)
        number = theirs.partition("-")[0]
        for guess in (number, f"{number}-{mine.partition('-')[2]}", "", "9" * 30 + "-a", "é", None):
            self.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, guess)
        with override_settings(SECRET_KEY="newer", SECRET_KEY_FALLBACKS=["only for tests"]):
            self.assertEqual(standard.add.get_result(theirs).args, [2])

    def test_priority_queue_and_time_are_honoured(self):
        later = NOON + timedelta(hours=1)
        deferred = standard.write.using(run_after=later, queue_name="billing").enqueue("later")
        standard.write.using(priority=-1).enqueue("last")
        standard.write.enqueue(mark_safe("first"))
        self.kit.drain()
        self.assertEqual(notes(), ["first", "last"])
        found = standard.write.get_result(deferred.id).task
        self.assertEqual((found.run_after, found.queue_name, found.priority), (later, "billing", 5))
        self.kit.run_for(later)
        self.assertEqual(notes(), ["first", "last", "later"])
        self.assertRaises(InvalidTask, standard.write.using, queue_name="unlisted")

    @override_settings(USE_TZ=False)
    def test_naive_times_are_in_the_projects_zone(self):
        local = datetime(2031, 3, 2, 7)  # noqa: DTZ001
        result = standard.write.using(run_after=local).enqueue("x")
        self.assertEqual(self.job_of(result).run_at, datetime(2031, 3, 2, tzinfo=UTC))
        self.assertEqual(standard.write.get_result(result.id).task.run_after, local)

    def test_a_task_can_be_durable_and_be_joined(self):
        result = standard.sleep_between.enqueue("once", 2)
        self.kit.drain()
        result.refresh()
        self.assertEqual(result.status, TaskResultStatus.READY)
        self.kit.run_for(timedelta(hours=2))
        result.refresh()
        self.assertEqual((result.return_value, notes()), (3, ["Hello once"]))

    def test_a_limiter_takes_its_key_and_cost_from_the_arguments(self):
        standard.summarise.enqueue(7)
        standard.summarise.enqueue(customer=8, words=9)
        jobs.send("default", {"args": [7, 2], "kwargs": {}}, task=standard.summarise.module_path)
        self.kit.drain()
        used = {each.key: each.used for each in standard.tokens.stats().keys}
        self.assertEqual(used, {"7": 6, "8": 9})

    def test_retries_show_in_the_result_and_the_context(self):
        result = standard.charge.enqueue(7, succeed_on=3)
        self.assertEqual(self.job_of(result).group, "7")
        self.kit.drain(allow_failures=True)
        result.refresh()
        self.assertEqual((result.status, result.attempts), ("READY", 1))
        self.kit.run_for(600, allow_failures=True)
        result.refresh()
        self.assertEqual((result.return_value, result.attempts), ([3, result.id, "RUNNING"], 3))
        self.assertEqual([each.exception_class for each in result.errors], [standard.Declined] * 2)
        self.assertIn("attempt 2", result.errors[1].traceback)
        self.assertLess(result.started_at, result.last_attempted_at)
        self.assertEqual([name for name, *_ in self.heard[1:]], ["started"] * 3 + ["finished"])

    def test_every_kind_of_failure_is_failed(self):
        results = [standard.hang.enqueue(), standard.unstorable.enqueue(), standard.add.enqueue(1)]
        handle(results[2]).cancel()
        with self.assertLogs(API, "ERROR"), self.assertLogs("skiplock", "ERROR"):
            self.kit.drain(allow_failures=True)
        for result in results:
            result.refresh()
        self.assertEqual({result.status for result in results}, {TaskResultStatus.FAILED})
        self.assertEqual(results[0].errors[0].exception_class.__name__, "JobTimeout")
        self.assertIs(results[1].errors[0].exception_class, TypeError)
        self.assertIs(results[2].errors[0].exception_class, JobCancelled)
        finished = [each[2:] for each in self.heard if each[0] == "finished"]
        self.assertEqual(finished, [(result.id, "FAILED") for result in results[:2]])

    def test_an_ignored_result_need_not_be_json(self):
        result = standard.ignored.enqueue()
        self.kit.drain()
        result.refresh()
        self.assertEqual((result.status, result.return_value), ("SUCCESSFUL", None))

    def test_a_result_that_is_too_large_fails_its_task(self):
        result = standard.too_large.enqueue()
        with self.assertLogs(API, "ERROR"), self.assertLogs("skiplock", "ERROR"):
            self.kit.drain(allow_failures=True)
        result.refresh()
        self.assertEqual((result.status, result.attempts), ("FAILED", 1))
        self.assertIn("the limit is 4,194,304", result.errors[0].traceback)
        self.assertEqual(self.heard[-1][2:], (result.id, "FAILED"))

    def test_a_result_that_is_read_back_equals_the_one_from_the_enqueue(self):
        times = None, NOON - timedelta(days=1), NOON + timedelta(days=1, microseconds=7)
        for at in times:
            result = standard.add.using(run_after=at, priority=3).enqueue(1, b=(2,))
            self.assertEqual(standard.add.get_result(result.id), result)

    def test_a_job_never_starts_before_its_enqueue_by_a_clock_that_is_ahead(self):
        with patch.object(jobs._database.dialect, "ahead", jobs._database.dialect.ahead + 60):
            result = standard.add.enqueue(1)
        self.kit.drain()
        result.refresh()
        self.assertTrue(result.enqueued_at <= result.started_at <= result.finished_at)

    def test_the_queue_is_checked_against_the_settings_at_the_enqueue(self):
        entry = {"BACKEND": "skiplock.integrations.django.Backend", "QUEUES": ["billing"]}
        with override_settings(TASKS={"default": entry}):
            self.assertRaisesRegex(InvalidTask, "'default'", standard.add.enqueue, 1)
        self.assertEqual(self.kit.enqueued(), [])

    def test_a_value_that_json_refuses_fails_at_once_with_djangos_error(self):
        result = standard.not_a_number.enqueue()
        with self.assertLogs(API, "ERROR"), self.assertLogs("skiplock", "ERROR"):
            self.assertEqual(self.kit.drain(allow_failures=True), {"failed": 1})
        result.refresh()
        self.assertEqual([each.exception_class for each in result.errors], [ValueError])

    def test_a_failure_is_announced_with_its_exception_and_without_its_secrets(self):
        seen = []

        def hear(**_):
            seen.append(sys.exception())

        signals.task_finished.connect(hear)
        self.addCleanup(signals.task_finished.disconnect, hear)
        standard.sign_in.enqueue("ann", "s3cr3t-word")
        with (
            self.assertLogs(API, "ERROR") as logs,
            self.assertLogs("skiplock"),
            self.assertLogs("shop"),
        ):
            self.kit.drain(allow_failures=True)
        [error], [line] = seen, logs.output
        self.assertEqual((type(error), str(error)), (standard.Declined, "[hidden] is wrong"))
        self.assertIn("in sign_in", line)
        self.assertNotIn("s3cr3t", line)

    def test_a_duplicate_gets_the_result_of_the_job_that_is_there(self):
        ids = {standard.single.enqueue(1).id, standard.single.enqueue(a=1, b=2).id}
        self.assertEqual((len(ids), len(self.heard)), (1, 1))
        self.assertNotIn(standard.single.enqueue(1, 3).id, ids)
        first, second = standard.index.enqueue(1, "old"), standard.index.enqueue(text="new", page=1)
        self.kit.run_for(11)
        first.refresh()
        self.assertEqual((first.id, first.return_value), (second.id, "new"))

    def test_a_task_can_complete_with_its_writes(self):
        result = standard.exactly_once.enqueue("x")
        self.kit.drain()
        result.refresh()
        self.assertEqual((result.return_value, notes()), ("done", ["x"]))

    def test_a_schedule_and_a_bulk_enqueue_take_prepared_calls(self):
        jobs.enqueue_many(prepare(standard.write, str(n)) for n in range(2))
        self.kit.run_for(timedelta(days=2))
        self.assertEqual(notes(), ["0", "1", "morning", "morning"])

    @skipIf(API == "django.tasks" and django.VERSION < (6, 1), "@task passes keywords on from 6.1")
    def test_options_can_be_keywords_of_the_decorator(self):
        task(retry=Retry(attempts=1))(with_keywords).using(priority=1).enqueue()
        with self.assertLogs(API, "ERROR"), self.assertLogs("skiplock", "ERROR"):
            self.assertEqual(self.kit.drain(allow_failures=True), {"failed": 1})

    def test_mistakes_are_named(self):
        self.assertRaisesRegex(InvalidPayload, "'add'.*'c'", standard.add.enqueue, 1, c=2)
        self.assertRaises(TypeError, standard.add.enqueue, NOON)
        self.assertRaises(ValueError, standard.add.enqueue, float("nan"))
        self.assertRaisesRegex(InvalidOption, "under @task", options(timeout=1), standard.add)
        self.assertRaisesRegex(InvalidOption, "'timeout'", options(timeuot=1), injected)
        self.assertRaisesRegex(InvalidTask, "@jobs.task", task, injected)
        entry = {"BACKEND": "skiplock.integrations.django.Backend", "OPTIONS": {"a": 1}}
        with override_settings(TASKS={"default": entry}):
            self.assertRaises(ImproperlyConfigured, task_backends.__getitem__, "default")
        self.assertEqual(self.kit.enqueued(), [])


class Committing(TransactionTestCase):
    async def test_async_code_may_refresh_a_result_without_awaiting(self):
        result = await standard.add.aenqueue(1)
        await handle(result).acancel()
        result.refresh()
        self.assertEqual(result.status, TaskResultStatus.FAILED)
