import os
import time
from pathlib import Path

from django.template.loader import render_to_string

from skiplock import current_job
from skiplock.integrations.django import jobs


@jobs.task(queue="office")
def echo(text: str) -> str:
    return text


@jobs.task(queue="office")
def report() -> list[object]:
    from office.wording import WORD  # Only a worker imports this.

    return [WORD, render_to_string("letter.txt").strip(), os.getpid()]


@jobs.task(queue="office")
def wait_for_file(name: str) -> int:
    while not Path(name).exists():
        current_job().progress(0)
        time.sleep(0.02)
    return os.getpid()
