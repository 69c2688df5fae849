"""The board as a page of Django's admin."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.core import checks
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import get_token
from django.urls import NoReverseMatch, URLPattern, get_resolver, path, reverse, reverse_lazy
from django.urls.resolvers import RoutePattern

from skiplock.board import Board, allow_everyone
from skiplock.board.rendering import ParentSite, SiteLink, Visit
from skiplock.integrations.django.project import connector, jobs

# isort: split
# After the board, which names the extra to install if this is missing.
from starlette.requests import Request
from starlette.responses import Response

View = Callable[..., HttpResponse]


def board_urls(
    site: admin.AdminSite = admin.site, *, read_only: bool = False, secret: Sequence[str] = ()
) -> list[URLPattern]:
    """Return the URL patterns of the board, and link to the board from the admin's index.

    Include them before the admin's own: `path("admin/jobs/", include(board_urls()))`. A user
    needs access to the admin, and the permission `skiplock.view_board` or `skiplock.change_board`.

    Args:
        site: The admin site whose login guards the board, and whose index links to it.
        read_only: Refuse every change, even from a superuser.
        secret: More names whose values are hidden, in every job.

    Returns:
        The patterns, for `include`. The overview's URL has the name "skiplock_board".

    Raises:
        InvalidOption: An argument is invalid.
    """
    # The view decides who has access, and the board's own `authorize` is never asked.
    board = Board(jobs, authorize=allow_everyone, read_only=read_only, secret=secret)

    def skiplock_board(request: HttpRequest, page: str = "") -> HttpResponse:
        return _answer(board, site, request, page)

    # The board sets its own Cache-Control, which lets a browser keep only its static files.
    view: Any = site.admin_view(skiplock_board, cacheable=True)
    # The board has its own connections. On SQLite they would wait for the request's write lock.
    for alias in connections:
        view = transaction.non_atomic_requests(alias)(view)
    view.login_url = reverse_lazy("admin:login", current_app=site.name)  # LoginRequiredMiddleware
    site.get_app_list = partial(_list_with_board, site.get_app_list, view)  # type: ignore[method-assign]
    overview = _OverviewPattern(RoutePattern("", is_endpoint=True), view, name="skiplock_board")
    return [overview, path("<path:page>", view)]


def _may(request: Any, action: str) -> bool:
    # The board shows every tenant's jobs, and each tenant may have superusers of its own.
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    if getattr(getattr(request, "tenant", None), "schema_name", public) != public:
        return False
    return bool(request.user.has_perm(f"skiplock.{action}_board"))


def _answer(board: Board, site: admin.AdminSite, request: HttpRequest, page: str) -> HttpResponse:
    may_change = _may(request, "change")
    if not (may_change or _may(request, "view")):
        raise PermissionDenied
    parent = ParentSite(
        home=SiteLink("Admin", reverse("admin:index", current_app=site.name)),
        csrf_field=("csrfmiddlewaretoken", get_token(request)),
        worker_command="manage.py skiplock worker",
        is_test=connector().is_test_database(),
    )
    visit = Visit(_to_starlette(request, page), parent)
    visit.body = request.POST.urlencode().encode()  # The CSRF check has already read the body.
    response = board._respond(visit, board._endpoint(visit), may_change or "read")
    if parent.is_test:  # PostgreSQL cannot drop a test's database while it has a connection.
        board._monitor.wait_for_reads()
        board.close()
    return _to_django(response)


def _to_starlette(request: HttpRequest, page: str) -> Request:
    client = request.META.get("REMOTE_ADDR")
    return Request(
        {
            "type": "http",
            "method": request.method,
            "scheme": request.scheme,
            "root_path": request.path.removesuffix(page).rstrip("/"),
            "path": request.path,
            "query_string": request.GET.urlencode().encode(),
            "headers": [
                (name.lower().encode(), str(value).encode("latin-1", "replace"))
                for name, value in request.headers.items()
            ],
            "client": (client, 0) if client else None,
            "user": request.user.get_username(),
        }
    )


def _to_django(response: Response) -> HttpResponse:
    status, location = response.status_code, response.headers.get("location")
    converted = HttpResponse(response.body, status=status)
    if location:
        converted = HttpResponseRedirect(location, status=status)
    for name, value in response.headers.items():
        if name == "set-cookie":
            converted.cookies.load(value)
        else:
            converted[name] = value
    return converted


def _list_with_board(
    get_app_list: Callable[..., list[Any]],
    view: View,
    request: HttpRequest,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Add the board to the apps of the index and the sidebar.

    A ModelAdmin could do this only if it were registered before `site.urls` is read.
    """
    apps = get_app_list(request, *args, **kwargs)
    may_change = _may(request, "change")
    is_for_one_app = any((*args, *kwargs.values()))
    if is_for_one_app or not (may_change or _may(request, "view")):
        return apps
    try:
        url = reverse(view)
    except NoReverseMatch:  # This request has another URLconf, such as a tenant's.
        return apps
    entry = {
        "name": "Board",
        "object_name": "Board",
        "perms": {"add": False, "change": may_change, "delete": False, "view": True},
        "admin_url": url,
        "add_url": None,
        "view_only": not may_change,
    }
    app = {"name": "Skiplock", "app_label": "skiplock", "app_url": url, "has_module_perms": True}
    return [*apps, app | {"models": [entry]}]


class _OverviewPattern(URLPattern):
    def check(self) -> list[checks.CheckMessage]:
        """The admin's last pattern takes every URL under the admin, and answers with a 404."""
        resolver = get_resolver()
        try:
            url = f"/{resolver.reverse(self.callback)}"
        except NoReverseMatch:
            problem = "The board's URL is in a namespace, or has parameters."
            hint = "Include it in the root URLconf, at a fixed path."
        else:
            if resolver.resolve(url).func is self.callback:
                return []
            problem = f"An earlier URL pattern takes {url}, so the board cannot be reached."
            hint = "Move the board's line above admin.site.urls."
        return [checks.Error(problem, hint=hint, id="skiplock.E002")]
