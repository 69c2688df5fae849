"""The board in Django's admin, and `manage.py skiplock`."""

import json
import re
import signal

import httpx2
import pytest

from skiplock.cli import main
from tests.support import admin_site
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.slow

site = admin_site.site
sqlite = pytest.mark.only("sqlite")

SERVERS = {
    "gunicorn": "gunicorn --preload -w 2 --threads 2 -b 127.0.0.1:{port} servers:wsgi",
    "uvicorn": "uvicorn --port {port} --root-path /site servers:asgi",
}


def test_the_board_and_call_command_work_under_djangos_test_runner(site):
    output = site.manage("test", "office.cases", "--noinput")
    assert int(re.search(r"Ran (\d+) tests", output)[1]) >= 15


@pytest.mark.only("sqlite", "postgresql")
@pytest.mark.parametrize("server", SERVERS)
def test_the_board_works_under_a_real_server_with_a_script_prefix(site, server, make_app):
    site.set_up("tasks.echo.enqueue('a')")
    port, variables = free_port(), {"SCRIPT_NAME": "/site", "HOME": str(site.folder)}
    # Gunicorn removes the prefix itself, and uvicorn expects a proxy to have removed it.
    address = f"http://127.0.0.1:{port}{'/site' * (server == 'gunicorn')}"
    with (
        site.serving("-m", *SERVERS[server].format(port=port).split(), **variables),
        httpx2.Client(base_url=address, timeout=60, trust_env=False) as client,
    ):
        site.wait_for_log(f"http://127.0.0.1:{port}")
        login = client.get("/admin/jobs/").headers["location"]
        assert login == "/site/admin/login/?next=/site/admin/jobs/"

        def post(page, action, **form):
            field = r'"csrfmiddlewaretoken" value="(\w+)"'
            token = until(lambda: re.search(field, client.get(page).text))[1]
            return client.post(action, data=form | {"csrfmiddlewaretoken": token})

        post("/admin/login/", "/admin/login/", username="ann", password="secret")
        paused = post("/admin/jobs/queues", "/admin/jobs/do/queue", name="office", do="pause")
        assert paused.headers["location"] == "/site/admin/jobs/"
        page = until(lambda: "ann (board" in (p := client.get("/admin/jobs/activity").text) and p)
        [style] = re.findall(r'href="/site(/admin/jobs/static/board.css[^"]*)"', page)
        assert "max-age" in client.get(style).headers["cache-control"]
    assert make_app().queue("office").settings().paused


def test_the_commands_use_the_projects_database_and_code(site, monkeypatch, tmp_path):
    monkeypatch.setenv("SKIPLOCK_URL", f"sqlite:///{tmp_path}/other.db")
    site.manage("skiplock", "migrate")
    assert "text" in site.manage("skiplock", "enqueue", "echo", '{"text": 1}', status=1)
    made = json.loads(site.manage("skiplock", "enqueue", "echo", '{"text": "a"}', "--json"))
    site.manage("skiplock", "worker", "--until-idle", "-p", "2")
    shown = site.manage(
        "skiplock", "jobs", "show", "--settings=settings", str(made["id"]), "--json"
    )
    assert json.loads(shown)["result"] == "a"
    assert json.loads(site.manage("skiplock", "doctor", "--json", "--traceback"))["healthy"]
    assert not (tmp_path / "other.db").exists()


@sqlite
def test_help_has_every_command_and_no_way_to_name_another_database(site):
    overview = site.manage("help", "skiplock")
    assert overview == site.manage("skiplock", "--help")
    assert "Usage: manage.py skiplock [OPTIONS] COMMAND" in overview
    assert all(f"\n  {name} " in overview for name in main.commands)
    for command, option in {"worker": "--queue", "migrate": "--sql", "jobs list": "--json"}.items():
        text = site.manage("skiplock", *command.split(), "-h")
        assert option in text
        assert not re.search("APP|--app|--url|--schema|--prefix", text)


@sqlite
def test_mistakes_have_the_commands_own_exit_statuses(site):
    assert "No such command" in site.manage("skiplock", "nonsense", status=2)
    assert "takes no --url" in site.manage("skiplock", "jobs", "--url", "sqlite:///x", status=2)
    assert "extra argument" in site.manage("skiplock", "worker", "other:jobs", status=2)
    unmigrated = site.manage("skiplock", "worker", "--until-idle", status=1)
    assert ("manage.py migrate" in unmigrated, "Traceback" in unmigrated) == (True, False)


@sqlite
def test_a_failed_system_check_stops_only_a_worker(site):
    site.set_up()
    site.settings["MIDDLEWARE"] = []
    assert "admin.E408" in site.manage("skiplock", "worker", "--until-idle", status=1)
    site.manage("skiplock", "worker", "--until-idle", "--skip-checks")
    site.manage("skiplock", "queues")


@sqlite
def test_the_worker_lets_its_job_end_at_sigterm(site, jobs):
    site.set_up("tasks.wait_for_file.enqueue('go')")
    with site.serving("manage.py", "skiplock", "worker") as worker:
        until(lambda: jobs.handle(1).get().progress)
        worker.send_signal(signal.SIGTERM)
        site.wait_for_log("topping")
        (site.folder / "go").touch()
        assert worker.wait(60) == 0
    assert jobs.handle(1).get().result == worker.pid
