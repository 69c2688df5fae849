"""The examples' boards, and the Django site's development worker, under their own servers."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.docs.test_examples import Example, needs_django_6
from tests.support.board_data import TOKEN
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@contextmanager
def serving(example, command):
    port = free_port()
    arguments = [sys.executable, *command.format(port=port).split()]
    server = subprocess.Popen(
        arguments, cwd=example.folder, env=example.environment, start_new_session=True
    )
    try:
        patient = httpx2.HTTPTransport(retries=8)
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", transport=patient) as client:
            client.timeout, client.follow_redirects = 60, True
            yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_flask_app_serves_its_board(tmp_path):
    with serving(Example("flask_app", tmp_path, BOARD_TOKEN=TOKEN), "-m flask run -p {port}") as c:
        c.post("/greetings", data={"name": "world"})
        assert c.get("/jobs").status_code == 401
        c.post("/jobs/sign-in", data={"token": TOKEN})
        until(lambda: "world" in c.get("/jobs/jobs/1").text)


@needs_django_6
def test_the_django_sites_runserver_runs_jobs_and_shows_them_in_the_admin(tmp_path):
    site = Example("django_site", tmp_path, DJANGO_SUPERUSER_PASSWORD="secret")
    site.run("manage.py", "migrate")
    site.run("manage.py", "createsuperuser", "--noinput", "--username=ann", "--email=a@example.com")
    with serving(site, "manage.py runserver {port}") as client:
        status = client.post("/join", data={"email": "a@example.com"}).json()["welcome"]
        until(lambda: client.get(status).json()["status"] == "SUCCESSFUL", timeout=60)

        login = client.get("/admin/jobs/")
        token = re.search(r'"csrfmiddlewaretoken" value="(\w+)"', login.text)[1]
        form = {"username": "ann", "password": "secret", "csrfmiddlewaretoken": token}
        assert client.post(login.url, data=form).url.path == "/admin/jobs/"
        until(lambda: "send_email" in client.get("/admin/jobs/jobs?state=completed").text)
    assert "club.tasks.send_email" in site.run("manage.py", "skiplock", "jobs", "--json")
