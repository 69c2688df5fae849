"""The soak's durable functions, with none of its other tasks."""

from skiplock import Skiplock
from tests.soak.durable.tasks import router

jobs = Skiplock()
jobs.include(router)
