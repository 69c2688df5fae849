"""A Flask app whose jobs run inside its application context, with the board at /jobs.

export BOARD_TOKEN=$(openssl rand -hex 16)    # The board asks for this.
flask run &
skiplock worker app &
curl -L localhost:5000/greetings -d name=world
"""

import os
import secrets

from flask import Flask, abort, redirect, render_template_string, request, url_for
from skiplock import JobNotFound, Skiplock
from skiplock.board import Board, Token
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware

app = Flask(__name__)
app.config.update(SITE_NAME="Example", JOBS_URL="sqlite:///jobs.db")
app.config.from_prefixed_env()  # Such as FLASK_JOBS_URL=postgresql://...

jobs = Skiplock(app.config["JOBS_URL"])
# Templates, current_app and most extensions need the context, which a worker would lack.
jobs.middleware(app.app_context)

# With no token set, nobody can sign in.
board = Board(jobs, authorize=Token(os.environ.get("BOARD_TOKEN") or secrets.token_hex()))
app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/jobs": board.wsgi})  # type: ignore[method-assign]


@jobs.task
def greet(name: str) -> str:
    return render_template_string("Hello {{ name }}, from {{ config.SITE_NAME }}.", name=name)


@app.post("/greetings")
def order_greeting() -> Response:
    handle = greet.enqueue(request.form["name"])
    return redirect(url_for("show_greeting", job_id=handle.id), 303)


# Ids are consecutive, so check who is asking before you show anything private this way.
@app.get("/greetings/<int(min=1, max=9223372036854775807):job_id>")
def show_greeting(job_id: int) -> dict[str, object]:
    try:
        job = greet.handle(job_id).get()
    except JobNotFound:
        abort(404)
    return {"state": job.state, "text": job.result}
