import os

from skiplock.testing import Kit

from app import app, greet


def test_the_view_enqueues_a_greeting(skiplock_kit: Kit) -> None:
    response = app.test_client().post("/greetings", data={"name": "world"}, follow_redirects=True)

    assert response.json == {"state": "ready", "text": None}
    skiplock_kit.assert_enqueued(greet, "world")


def test_the_job_has_the_application_context(skiplock_kit: Kit) -> None:
    client = app.test_client()
    location = client.post("/greetings", data={"name": "world"}).location

    skiplock_kit.drain()

    assert client.get(location).json == {"state": "completed", "text": "Hello world, from Example."}


def test_an_unknown_greeting_is_not_found(skiplock_kit: Kit) -> None:
    assert app.test_client().get("/greetings/1").status_code == 404


def test_the_board_shows_jobs_only_to_who_has_the_token(skiplock_kit: Kit) -> None:
    client = app.test_client()
    client.post("/greetings", data={"name": "world"})
    assert client.get("/jobs/jobs/1").status_code == 401

    client.post("/jobs/sign-in", data={"token": os.environ["BOARD_TOKEN"]})

    # The status is 202 for as long as the board is still reading.
    while (page := client.get("/jobs/jobs/1")).status_code == 202:
        pass
    assert "world" in page.text
