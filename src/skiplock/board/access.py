"""Who may see the board, and who may change things through it."""

import asyncio
import hmac
import inspect
from collections.abc import Awaitable, Callable
from typing import Literal

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from skiplock.errors import InvalidOption, UsageError
from skiplock.model.coroutines import finish_now

Verdict = bool | Literal["read"] | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]

SHORTEST_TOKEN = 16

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


async def allow_everyone(request: Request) -> bool:
    """Give every request full access. Pass this as a `Board`'s `authorize`.

    Use it only if something else, such as a proxy or middleware, already guards the board.

    Args:
        request: The request, which is ignored.

    Returns:
        Always True.
    """
    return True


class Token:
    """Gives full access to anyone who has a shared token. Pass it as a `Board`'s `authorize`.

    A browser is asked for the token once, and then gets a cookie. A program sends the header
    `Authorization: Bearer <token>`.

    Args:
        token: The secret, of 16 characters or more. Whitespace around it is ignored.

    Raises:
        InvalidOption: The token is not a string, or is too short.
    """

    def __init__(self, token: str) -> None:
        if not isinstance(token, str) or len(token := token.strip()) < SHORTEST_TOKEN:
            raise InvalidOption(f"The board's token must have {SHORTEST_TOKEN} characters or more.")
        self._token = token
        # All ports of a host share its cookies, so each board's cookie has its own name.
        self._cookie, self._proof = f"skiplock_{self._sign('name')[:8]}", self._sign("proof")

    def _sign(self, purpose: str) -> str:
        return hmac.new(self._token.encode(), purpose.encode(), "sha256").hexdigest()

    def matches(self, given: str) -> bool:
        return hmac.compare_digest(given.strip().encode(), self._token.encode())

    async def __call__(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.matches(given)
        proof = request.cookies.get(self._cookie, "")
        return hmac.compare_digest(proof.encode(), self._proof.encode())

    def remember(self, response: Response, path: str, *, secure: bool) -> None:
        response.set_cookie(self._cookie, self._proof, path=path, httponly=True, secure=secure)

    def forget(self, response: Response, path: str) -> None:
        response.delete_cookie(self._cookie, path=path)


async def verdict_on(request: Request, authorize: Authorize) -> Verdict:
    if any(map(inspect.iscoroutinefunction, (authorize, type(authorize).__call__))):
        answer = authorize(request)
    else:
        answer = await run_in_threadpool(authorize, request)
    return await _awaited(answer)


def blocking_verdict(request: Request, authorize: Authorize) -> Verdict:
    answer = authorize(request)
    is_ours = authorize is allow_everyone or type(authorize) is Token
    # Ours never suspend. They get no event loop, since gevent's requests would have to share one.
    needs_loop = inspect.isawaitable(answer) and not is_ours
    return asyncio.run(_awaited(answer)) if needs_loop else finish_now(_awaited(answer))


async def _awaited(answer: Verdict | Awaitable[Verdict]) -> Verdict:
    verdict = await answer if inspect.isawaitable(answer) else answer
    # Check the type, since a test of truthiness would give access for almost any object.
    if not (verdict is None or isinstance(verdict, bool | Response) or verdict == "read"):
        raise UsageError(
            "The board's authorize must return True, False, 'read' or a Response, "
            f"got a {type(verdict).__name__}."
        )
    return verdict


def is_from_elsewhere(request: Request) -> bool:
    """Whether another site made a browser send this. No page can forge or drop these headers."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers omit Sec-Fetch-Site over plain HTTP. A client with neither header is not a browser.
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
