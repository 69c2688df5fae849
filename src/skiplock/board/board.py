"""`Board`: authorizes each request, and then shows a page or performs an action.

Answering a request blocks. Under ASGI that is done on a thread, so WSGI needs no event loop.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple
from wsgiref.types import StartResponse, WSGIEnvironment

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router, compile_path
from starlette.types import Receive, Scope, Send

from skiplock.app import Skiplock
from skiplock.board import access, assets, faults, fields, pages, wsgi
from skiplock.board.access import Authorize, Token, Verdict
from skiplock.board.actions import Actions
from skiplock.board.pages import Context, Page
from skiplock.board.rendering import Visit
from skiplock.errors import DatabaseError, InvalidOption, MissingExtra, SkiplockError
from skiplock.model import validation
from skiplock.model.redaction import Secrets
from skiplock.model.serialization import LARGEST_PAYLOAD
from skiplock.monitor import Monitor, Pending
from skiplock.monitor.memo import FRESH

# Seconds that a request waits for its page's data, before it gets older data or a waiting page.
PAGE_TIMEOUT = 0.22
# URL encoding may turn each byte of a payload into three.
LARGEST_FORM = 3 * LARGEST_PAYLOAD + 10_000
LARGEST_SIGN_IN = 10_000

log = logging.getLogger("skiplock.board")


class Endpoint(NamedTuple):
    # It is given the visit, and the parameters in the path.
    answer: Callable[..., Response]
    method: str = "GET"
    # Whether it is answered without asking `authorize`.
    is_public: bool = False


class Board:
    """A web dashboard for jobs, queues and workers, as an ASGI application.

    Mount it in your own application: `app.mount("/jobs", Board(jobs, authorize=authorize))`.
    For Flask or any other WSGI application, mount its `wsgi` instead.
    The board creates no tables, and uses up to six database connections of its own.

    Args:
        jobs: The app whose database the board shows.
        authorize: Required. A function, plain or async, that is given each Starlette request. It
            returns True, False, "read" for a viewer who may change nothing, or a response to
            send, such as a redirect. Or pass a `Token`, or `allow_everyone` if something else
            guards the board.
        read_only: Refuse every change, whoever asks. The board then writes nothing, so a
            database role that only reads is enough.
        secret: More names whose values are hidden, in every job.

    Raises:
        InvalidOption: `authorize` is missing, or an argument is invalid.
    """

    def __init__(
        self,
        jobs: Skiplock,
        *,
        authorize: Authorize | None = None,
        read_only: bool = False,
        secret: Sequence[str] = (),
    ) -> None:
        if not isinstance(jobs, Skiplock):
            raise validation.refuse("Board: jobs", "a Skiplock", type(jobs))
        if not callable(authorize) or isinstance(authorize, type):
            raise InvalidOption(
                "Board: say who may use it, with authorize=. That is a function of the request, "
                "a Token(...), or allow_everyone if something else guards it."
            )
        self._authorize = authorize
        self._read_only = validation.flag("Board: read_only", read_only)
        self._secret = validation.names("secret", secret)
        self._monitor = Monitor(jobs, secret=self._secret, writes=not read_only)
        self._actions = Actions(self._monitor)
        endpoints = [
            *((path, Endpoint(partial(self._show, page))) for path, page in pages.PAGES.items()),
            *((path, Endpoint(self._act, "POST")) for path in self._actions.by_path),
            ("/find", Endpoint(self._find)),
            ("/metrics", Endpoint(self._metrics)),
            ("/sign-in", Endpoint(self._sign_in, "POST", is_public=True)),
            ("/sign-out", Endpoint(self._sign_out, "POST", is_public=True)),
            # A wrong token leaves the browser at this address.
            ("/sign-in", Endpoint(self._to_overview)),
            ("/static/{name:path}", Endpoint(_static, is_public=True)),
        ]
        self._endpoints = [(compile_path(path), endpoint) for path, endpoint in endpoints]
        self._router = Router([Route("/{path:path}", self._serve, methods=["GET", "POST"])])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _serve(self, request: Request) -> Response:
        endpoint = self._endpoint(visit := Visit(request))
        verdict = None if endpoint.is_public else await access.verdict_on(request, self._authorize)
        if request.method == "POST":
            with suppress(ClientDisconnect):  # An empty form changes nothing.
                visit.body = await _read_body(request, _largest_body(verdict))
        return await run_in_threadpool(self._respond, visit, endpoint, verdict)

    def wsgi(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """The board as a WSGI application. In Flask, mount it with `DispatcherMiddleware`.

        `authorize` is called on the request's own thread. It is still given a Starlette request,
        whose `scope["wsgi_environ"]` is the environment.

        Args:
            environ: The request's WSGI environment. SCRIPT_NAME is where the board is mounted.
            start_response: The server's function that takes the status and the headers.

        Returns:
            The body of the response.
        """
        request = wsgi.request_of(environ)
        endpoint = self._endpoint(visit := Visit(request))
        verdict = None if endpoint.is_public else access.blocking_verdict(request, self._authorize)
        visit.body = wsgi.read_body(environ, _largest_body(verdict) + 1)
        return wsgi.send(self._respond(visit, endpoint, verdict), request, start_response)

    def close(self) -> None:
        """Close the board's database connections. A later request opens new connections."""
        self._monitor.close()

    def _endpoint(self, visit: Visit) -> Endpoint:
        for (pattern, _, convertors), endpoint in self._endpoints:
            if endpoint.method == visit.method and (match := pattern.fullmatch(visit.path)):
                named = {name: each.convert(match[name]) for name, each in convertors.items()}
                return endpoint._replace(answer=partial(endpoint.answer, **named))
        if visit.method == "GET":
            return Endpoint(self._not_found)
        return Endpoint(_not_allowed, is_public=True)

    def _respond(self, visit: Visit, endpoint: Endpoint, verdict: Verdict) -> Response:
        if isinstance(verdict, Response):
            return verdict
        visit.may_change = verdict is True and not self._read_only
        if endpoint.is_public:
            response = endpoint.answer(visit)
        elif not verdict and isinstance(self._authorize, Token):
            response = visit.render("sign_in", 401)
            response.headers["WWW-Authenticate"] = "Bearer"
        elif not verdict:
            response = visit.render("refused", 403, why="You have no access to this board.")
        elif endpoint.method == "POST" and visit.is_from_elsewhere:
            response = visit.render("refused", 403, why="That request came from another site.")
        elif endpoint.method == "POST" and not visit.may_change:
            response = visit.render("refused", 403, why="This board is read-only.")
        else:
            try:
                response = endpoint.answer(visit)
            except Exception as error:
                response = self._explain(visit, error)
        for name, value in access.HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    def _render(
        self, visit: Visit, template: str, status: int = 200, /, **context: object
    ) -> Response:
        shared = {
            "database": self._monitor.url,
            "long_changes": self._actions.changes.long(),
            "may_sign_out": isinstance(self._authorize, Token),
        }
        return visit.render(template, status, **shared | context)

    def _explain(self, visit: Visit, error: Exception, form: QueryParams | None = None) -> Response:
        if isinstance(error, SkiplockError):
            text, status = str(error), 503 if isinstance(error, DatabaseError) else 400
            status = 404 if isinstance(error, LookupError) else status
        else:
            secrets = Secrets(self._secret)
            log.error("%r failed.\n%s", visit.path, faults.masked_traceback(error, secrets))
            text = f"{faults.describe(error, secrets)}. The board's log has the traceback."
            status = 500
        # A page that is asked for again may work, unless the request or the code is at fault.
        live = visit.is_page and status in (404, 503)
        return self._render(visit, "error", status, error=text, code=status, form=form, live=live)

    def _read(self, page: Page, visit: Visit, **named: int) -> Context:
        def read() -> Context:
            context = {"now": self._monitor.now(), "read_at": monotonic()}
            return context | page(self._monitor, visit.given, **named)

        key = page, str(visit.given), *named.values()
        context = self._monitor.shared(key, read, None if visit.site.is_test else PAGE_TIMEOUT)
        age = monotonic() - context["read_at"]
        # Even a page that normally does not refresh must do so if it shows old data. The exception
        # is the confirmation page, whose count must stay the same until the user answers.
        live = context.get("live", not context.get("still"))
        live = live or (age > 2 * FRESH and page is not pages.confirm)
        return context | {"now": context["now"] + age, "age": age, "live": live}

    def _show(self, page: Page, visit: Visit, **named: int) -> Response:
        try:
            context = self._read(page, visit, **named)
        except Pending:
            return self._render(visit, "confirm" if page is pages.confirm else "pending", 202)
        return self._render(visit, page.__name__, **context)

    def _act(self, visit: Visit) -> Response:
        form = _form(visit, LARGEST_FORM)
        try:
            done = self._actions.perform(visit.path, visit.user, form)
        except Exception as error:
            return self._explain(visit, error, form)
        if done.message and visit.path != "/do/jobs":
            log.info("%s", done.message)
        return visit.redirect(done.page or form.get("back"), done.message)

    def _find(self, visit: Visit) -> Response:
        text = fields.text(visit.given, "text") or ""
        # A bare number may also be in a job's arguments, so the search offers both.
        id = text.startswith("#") and fields.job_id(text[1:])
        return visit.redirect(f"/jobs/{id}" if id else f"/jobs?{QueryParams(search=text)}")

    def _to_overview(self, visit: Visit) -> Response:
        return visit.redirect("/")

    def _metrics(self, visit: Visit) -> Response:
        try:
            from skiplock.telemetry.prometheus import exposition
        except MissingExtra as error:
            return Response(str(error), 501)
        accept = visit.headers.get("accept", "")
        body, kind = exposition(self._monitor, accept)
        return Response(body, headers={"Content-Type": kind})

    def _not_found(self, visit: Visit) -> Response:
        error = "There is no such page."
        return self._render(visit, "error", 404, error=error, code=404, live=False)

    def _sign_in(self, visit: Visit) -> Response:
        token, form = self._authorize, QueryParams()
        with suppress(InvalidOption):
            form = _form(visit, LARGEST_SIGN_IN)
        if (
            isinstance(token, Token)
            and not visit.is_from_elsewhere
            and token.matches(form.get("token", ""))
        ):
            response = visit.redirect(form.get("back"))
            token.remember(response, visit.cookie_path, secure=visit.is_secure)
        else:
            response = visit.render("sign_in", 401, wrong=True, back=form.get("back", "/"))
        return response

    def _sign_out(self, visit: Visit) -> Response:
        response = visit.redirect("/")
        if isinstance(self._authorize, Token) and not visit.is_from_elsewhere:
            self._authorize.forget(response, visit.cookie_path)
        return response


def _static(visit: Visit, name: str) -> Response:
    return assets.serve(name, visit.given.get("v"))


def _not_allowed(visit: Visit) -> Response:
    return PlainTextResponse("Method Not Allowed", 405, {"Allow": "GET, HEAD"})


def _largest_body(verdict: Verdict) -> int:
    """Little is read from a client who may change nothing."""
    return LARGEST_FORM if verdict is True else LARGEST_SIGN_IN


async def _read_body(request: Request, largest: int) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > largest:
            break
    return bytes(body)


def _form(visit: Visit, largest: int) -> QueryParams:
    if len(visit.body) > largest:
        raise InvalidOption(f"That form has more than {largest:,} bytes.")
    return QueryParams(visit.body)
