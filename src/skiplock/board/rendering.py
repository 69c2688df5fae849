"""Turns a page's data into HTML. Every value is escaped."""

from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from skiplock.board import access, assets, fields, graph, words
from skiplock.board.links import link_for
from skiplock.monitor.series import PERIODS
from skiplock.monitor.words import cost, counted, outcome_of, period, preview, rescue, setting, span
from skiplock.store.queries.filters import values_of

# The cookie that carries an action's message through the redirect.
_FLASH = "skiplock_said"

_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    each.__name__: each
    for each in (
        *(words.amount, words.stamp, words.pretty, values_of, link_for, fields.typed_filters),
        *(cost, counted, outcome_of, period, rescue, setting, span),
    )
} | {"exact": "{:,}".format, "preview": lambda value: preview(value)[:160]}
_templates.globals |= {"PERIODS": PERIODS, "BOX": graph}
_templates.globals |= {"FILTERS": fields.FILTERS, "OF_CHANGE": fields.OF_CHANGE}


class SiteLink(NamedTuple):
    label: str
    url: str


class ParentSite(NamedTuple):
    """What a site of which the board is a page, such as Django's admin, adds to a request."""

    home: SiteLink | None = None
    # The name and value of a field for every form. The site checks it, in place of the board.
    csrf_field: tuple[str, str] | None = None
    worker_command: str = "skiplock worker your.module"
    # A test waits for a page's data, however long that takes.
    is_test: bool = False


NO_SITE = ParentSite()


class Visit:
    """One request, as the templates see it."""

    def __init__(self, request: Request, site: ParentSite = NO_SITE) -> None:
        self._request = request
        self.site = site
        self.may_change = False
        self.body = b""
        root, path = request.scope.get("root_path", "").rstrip("/"), request.scope["path"]
        self.base = quote(root)
        self.cookie_path = self.base or "/"
        self.path: str = path.removeprefix(root) or "/"
        self.given = request.query_params
        self.headers = request.headers
        self.method = "GET" if request.method == "HEAD" else request.method
        self.is_page = request.method != "POST"
        self.is_secure = request.url.scheme == "https"

    @property
    def user(self) -> str:
        """Who the activity log names. Middleware, or `authorize`, may set the scope's user."""
        user, client = self._request.scope.get("user"), self._request.client
        name = getattr(user, "display_name", user) or "somebody"
        return f"{name} (board{f', from {client.host}' if client else ''})"

    @property
    def is_from_elsewhere(self) -> bool:
        return not self.site.csrf_field and access.is_from_elsewhere(self._request)

    def link(self, page: str, /, **params: object) -> str:
        query = urlencode({name: value for name, value in params.items() if value}, doseq=True)
        return f"{self.base}{page}{'?' * bool(query)}{query}"

    def varied(self, /, **params: object) -> str:
        """Link to this page without its cursor, and with some parameters changed."""
        kept = {name: fields.texts(self.given, name) for name in self.given if name != "cursor"}
        return self.link(quote(self.path), **kept | params)

    def job(self, id: int, source: str | None = None) -> str:
        return self.link(f"/jobs/{id}", **{fields.SOURCE: source})

    def static(self, name: str) -> str:
        return self.link(f"/static/{name}", v=assets.version())

    @property
    def here(self) -> str:
        return f"{quote(self.path)}?{self.given}".rstrip("?")

    def within(self, page: str | None) -> str:
        """Return the URL of a page that a form named, if it is the board's, or of the overview."""
        is_ours = page and page.isprintable() and page[0] == "/" and page[1:2] not in ("/", "\\")
        return f"{self.base}{page if is_ours else '/'}"

    def render(self, template: str, status: int = 200, /, **context: Any) -> Response:
        # A background refresh must not consume a message that is meant for the next page.
        is_refresh = "skiplock-live" in self.headers
        flash = None if is_refresh else self._request.cookies.get(_FLASH)
        html = _templates.get_template(f"{template}.html").render(
            {"live": True, "visit": self, "flash": flash and unquote(flash)}
            | {"when": lambda moment: words.when(moment, context["now"])}
            | context
        )
        response = HTMLResponse(html.encode(errors="replace"), status)
        if flash:
            response.delete_cookie(_FLASH, path=self.cookie_path)
        return response

    def redirect(self, page: str | None, flash: str = "") -> Response:
        response = RedirectResponse(self.within(page), 303, {"Content-Type": "text/plain"})
        if flash:
            response.set_cookie(
                _FLASH,
                quote(flash[:300]),
                max_age=30,
                path=self.cookie_path,
                secure=self.is_secure,
                httponly=True,
                samesite="strict",
            )
        return response
