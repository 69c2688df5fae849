"""The worker that `runserver` runs."""

import os
import signal
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import httpx2
import psutil
import pytest

from tests.support import admin_site
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.only("sqlite")]

site = admin_site.site


@contextmanager
def runserver(site, *options, worker=True):
    site.settings |= {"DEBUG": True, "SKIPLOCK": {"RUNSERVER_WORKER": worker}}
    address = f"127.0.0.1:{free_port()}"
    with site.serving("manage.py", "runserver", address, *options) as server:
        site.wait_for_log("Quit the server")
        server.url = f"http://{address}"
        yield server


def workers_of(server):
    """The ids of the worker processes in the server's session, even if the server has gone."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            is_ours = os.getsid(process.pid) == server.pid
            if is_ours and "runserver.child" in " ".join(process.cmdline()):
                found.append(process.pid)
    return found


def run_report(jobs):
    return jobs.send("office", {}, task="report").result(60)


def edit(site, name, text, until_logged):
    """Save until it is noticed, since the autoreloader ignores a save before its first look."""
    before = site.log.read_text().count(until_logged)

    def save():
        if not (noticed := site.log.read_text().count(until_logged) > before):
            (site.folder / name).write_text(text)
        return noticed

    until(save, timeout=60)


def test_one_worker_runs_and_follows_changes_to_code_and_templates(site, jobs):
    site.set_up()
    with runserver(site) as server:
        *words, first = run_report(jobs)
        assert (words, workers_of(server)) == (["first", "Dear"], [first])

        edit(site, "office/wording.py", 'WORD = "the second"', "changed, reloading")
        site.wait_for_log("Quit the server", 2)
        assert not psutil.pid_exists(first)
        *words, second = run_report(jobs)
        assert (words, workers_of(server)) == (["the second", "Dear"], [second])

        edit(site, "office/templates/letter.txt", "Hello", f":{second} stopped")
        assert run_report(jobs)[1] == "Hello"
        assert len(workers_of(server)) <= 1
    assert "Traceback" not in site.log.read_text()


@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "noreload"])
def test_the_worker_stops_with_the_server_and_lets_its_job_end(site, jobs, how):
    site.set_up("tasks.wait_for_file.enqueue('go')")
    with runserver(site, *["--noreload"] * (how == "noreload"), worker={"grace": 60}) as server:
        until(lambda: jobs.handle(1).get().progress, timeout=60)
        if how == "ctrl-c":
            os.killpg(server.pid, signal.SIGINT)
        else:
            server.terminate()
        site.wait_for_log("topping")
        (site.folder / "go").touch()
        server.wait(60)
        until(lambda: not workers_of(server))
    job = jobs.handle(1).get()
    assert (job.state, job.attempt, list(jobs.workers())) == ("completed", 1, [])
    assert "Traceback" not in site.log.read_text()


def test_a_reload_hands_back_a_long_job(site, jobs):
    site.set_up("tasks.wait_for_file.enqueue('go')")
    with runserver(site, worker={"grace": 0.1}) as server:
        until(lambda: jobs.handle(1).get().progress, timeout=60)
        [first] = workers_of(server)
        edit(site, "office/wording.py", "", "changed, reloading")
        site.wait_for_log("Quit the server", 2)
        (site.folder / "go").touch()
        assert jobs.handle(1).result(60) != first
    assert not jobs.handle(1).get().errors


def test_the_worker_waits_for_migrations_and_is_replaced_if_it_dies(site, make_app):
    with runserver(site):
        site.wait_for_log("Run `manage.py migrate`")
        site.set_up()
        os.kill(first := run_report(jobs := make_app())[2], signal.SIGKILL)
        assert run_report(jobs)[2] != first
    assert site.log.read_text().count("waiting for its database") == 1


def test_the_worker_comes_back_once_broken_code_is_corrected(site, jobs):
    site.set_up()
    working = (site.folder / "office/tasks.py").read_text()
    with runserver(site) as server:
        run_report(jobs)
        edit(site, "office/tasks.py", "def (", "changed, reloading")
        site.wait_for_log("SyntaxError")
        assert not workers_of(server)
        edit(site, "office/tasks.py", working, "changed, reloading")
        assert [run_report(jobs)[2]] == workers_of(server)


def test_a_wrong_option_is_named_and_the_server_goes_on(site):
    with runserver(site, "--noreload", worker={"concurency": 1}) as server:
        site.wait_for_log("could not start")
        assert httpx2.get(f"{server.url}/admin/", trust_env=False, timeout=60).status_code == 302
    assert "concurency" in site.log.read_text()


def test_there_is_no_worker_unless_the_setting_asks_for_one(site):
    with runserver(site, "--noreload", worker=False) as server:
        assert not psutil.Process(server.pid).children()


@pytest.mark.parametrize("app", ["django.contrib.staticfiles", "daphne"])
def test_it_works_with_another_apps_runserver(site, jobs, app):
    if not find_spec(app):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{app} is not installed")
    others = [each for each in site.settings["INSTALLED_APPS"] if each != app]
    site.settings["INSTALLED_APPS"] = [app, *others]
    site.set_up()
    with runserver(site) as server:
        assert [run_report(jobs)[2]] == workers_of(server)
        with httpx2.Client(transport=httpx2.HTTPTransport(retries=8), timeout=60) as client:
            assert client.get(f"{server.url}/static/admin/css/base.css").status_code == 200
    assert ("Daphne" in site.log.read_text()) == (app == "daphne")
