from django.db import connection
from django_tenants.test.cases import TenantTestCase

from customers import tasks
from skiplock.testing import Kit


class InATenant(TenantTestCase):
    def test_a_job_has_neither_the_tests_tenant_nor_another_jobs(self):
        with Kit(tasks.jobs) as kit:
            handles = [tasks.careless.enqueue() for _ in range(2)]
            kit.drain()
            self.assertEqual([each.result(0).split()[0] for each in handles], ["public"] * 2)
        self.assertEqual(tasks.schema(), connection.schema_name)
        self.assertEqual(connection.tenant, self.tenant)
