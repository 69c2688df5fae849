"""An app whose tasks run in child processes. With SENTRY_FILE, each child starts Sentry."""

import logging
import os

import sentry_sdk

from skiplock import Retry, Skiplock
from tests.support import sentry

jobs = Skiplock()
if path := os.environ.get("SENTRY_FILE"):
    sentry.init(sentry.Recorder(path), auto_enabling_integrations=False, traces_sample_rate=1)


@jobs.task(executor="process")
def greet() -> None:
    sentry_sdk.set_user({"id": "ann"})
    logging.getLogger("shop").error("No greeting is set.")


@jobs.task(executor="process", retry=Retry(attempts=1), secret=["pin"])
def pay(pin: str) -> None:
    raise ValueError(f"{pin} is wrong")


@jobs.task(executor="process", retry=Retry(attempts=1))
def crash() -> None:
    os._exit(3)
