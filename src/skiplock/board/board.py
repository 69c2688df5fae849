"""`Board`: authorizes each request, and then shows a page or performs an action."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from skiplock.app import Skiplock
from skiplock.board import access, faults, fields, pages
from skiplock.board.access import Authorize, Token
from skiplock.board.actions import Actions
from skiplock.board.pages import Context, Page
from skiplock.board.rendering import STATIC, Visit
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

Endpoint = Callable[[Request, Visit], Awaitable[Response]]

log = logging.getLogger("skiplock.board")


class Board:
    """A web dashboard for jobs, queues and workers, as an ASGI application.

    Mount it in your own application: `app.mount("/jobs", Board(jobs, authorize=authorize))`.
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
        routes = [
            *(self._route(path, partial(self._show, page)) for path, page in pages.PAGES.items()),
            *(self._route(path, self._act, "POST") for path in self._actions.by_path),
            self._route("/find", self._find),
            self._route("/metrics", self._metrics),
            Route("/sign-in", self._sign_in, methods=["POST"]),
            Route("/sign-out", self._sign_out, methods=["POST"]),
            # A wrong token leaves the browser at this address.
            self._route("/sign-in", self._to_overview),
            # `StaticFiles` raises its 404, and there may be no application around the board.
            Mount("/static", ExceptionMiddleware(StaticFiles(directory=STATIC))),
            self._route("/{rest:path}", self._not_found),
        ]
        self._router = Router(routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def close(self) -> None:
        """Close the board's database connections. A later request opens new connections."""
        self._monitor.close()

    def _route(self, path: str, answer: Endpoint, method: str = "GET") -> Route:
        async def guarded(request: Request) -> Response:
            verdict = await access.verdict_on(request, self._authorize)
            if isinstance(verdict, Response):
                return verdict
            visit = Visit(request, verdict is True and not self._read_only)
            if not verdict and isinstance(self._authorize, Token):
                response = visit.render("sign_in", 401)
                response.headers["WWW-Authenticate"] = "Bearer"
            elif not verdict:
                response = visit.render("refused", 403, why="You have no access to this board.")
            elif method == "POST" and access.is_from_elsewhere(request):
                response = visit.render("refused", 403, why="That request came from another site.")
            elif method == "POST" and not visit.may_change:
                response = visit.render("refused", 403, why="This board is read-only.")
            else:
                try:
                    response = await answer(request, visit)
                except Exception as error:
                    response = self._explain(visit, error)
            response.headers.update(access.HEADERS)
            return response

        return Route(path, guarded, methods=[method])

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

    async def _read(self, page: Page, given: QueryParams, **named: int) -> Context:
        def read() -> Context:
            context = {"now": self._monitor.now(), "read_at": monotonic()}
            return context | page(self._monitor, given, **named)

        key = page, str(given), *named.values()
        context = await run_in_threadpool(self._monitor.shared, key, read, PAGE_TIMEOUT)
        age = monotonic() - context["read_at"]
        # Even a page that normally does not refresh must do so if it shows old data. The exception
        # is the confirmation page, whose count must stay the same until the user answers.
        live = context.get("live", not context.get("still"))
        live = live or (age > 2 * FRESH and page is not pages.confirm)
        return context | {"now": context["now"] + age, "age": age, "live": live}

    async def _show(self, page: Page, request: Request, visit: Visit) -> Response:
        try:
            context = await self._read(page, visit.given, **request.path_params)
        except Pending:
            return self._render(visit, "confirm" if page is pages.confirm else "pending", 202)
        return self._render(visit, page.__name__, **context)

    async def _act(self, request: Request, visit: Visit) -> Response:
        form = await _form(request, LARGEST_FORM)
        try:
            done = await run_in_threadpool(self._actions.perform, visit.path, visit.user, form)
        except Exception as error:
            return self._explain(visit, error, form)
        if done.message and visit.path != "/do/jobs":
            log.info("%s", done.message)
        return visit.redirect(done.page or form.get("back"), done.message)

    async def _find(self, request: Request, visit: Visit) -> Response:
        text = fields.text(visit.given, "text") or ""
        # A bare number may also be in a job's arguments, so the search offers both.
        id = text.startswith("#") and fields.job_id(text[1:])
        return visit.redirect(f"/jobs/{id}" if id else f"/jobs?{QueryParams(search=text)}")

    async def _to_overview(self, request: Request, visit: Visit) -> Response:
        return visit.redirect("/")

    async def _metrics(self, request: Request, visit: Visit) -> Response:
        try:
            from skiplock.telemetry.prometheus import exposition
        except MissingExtra as error:
            return Response(str(error), 501)
        accept = request.headers.get("accept", "")
        body, kind = await run_in_threadpool(exposition, self._monitor, accept)
        return Response(body, headers={"Content-Type": kind})

    async def _not_found(self, request: Request, visit: Visit) -> Response:
        error = "There is no such page."
        return self._render(visit, "error", 404, error=error, code=404, live=False)

    async def _sign_in(self, request: Request) -> Response:
        token, visit, form = self._authorize, Visit(request), QueryParams()
        with suppress(InvalidOption):
            form = await _form(request, 10_000)
        if (
            isinstance(token, Token)
            and not access.is_from_elsewhere(request)
            and token.matches(form.get("token", ""))
        ):
            response = visit.redirect(form.get("back"))
            token.remember(response, visit.cookie_path, secure=visit.is_secure)
        else:
            response = visit.render("sign_in", 401, wrong=True, back=form.get("back", "/"))
        response.headers.update(access.HEADERS)
        return response

    async def _sign_out(self, request: Request) -> Response:
        response = (visit := Visit(request)).redirect("/")
        if isinstance(self._authorize, Token) and not access.is_from_elsewhere(request):
            self._authorize.forget(response, visit.cookie_path)
        response.headers.update(access.HEADERS)
        return response


async def _form(request: Request, largest: int) -> QueryParams:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > largest:
            raise InvalidOption(f"That form has more than {largest:,} bytes.")
    return QueryParams(bytes(body))
