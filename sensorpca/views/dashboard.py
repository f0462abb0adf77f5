"""The dashboard's ASGI application. It is read-only, and works under any path prefix."""

import threading
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sensorpca.store.database import open_for_reading
from sensorpca.util.errors import UserError
from sensorpca.views.data.area import StoreSnapshot, VersionedCache
from sensorpca.views.pages import (
    CONTENT_SECURITY_POLICY,
    PERIOD_TITLES,
    SCRIPT_NAMES,
    AreaPages,
    read_asset,
    templates,
)

_HEADERS = {
    "Content-Security-Policy": (
        f"{CONTENT_SECURITY_POLICY}; script-src 'self'; connect-src 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_dashboard_app(directory: Path) -> Starlette:
    """Create the application for the store in `directory`."""
    cache = VersionedCache()
    render_lock = threading.Lock()

    def serve_page(request: Request) -> Response:
        query = request.query_params
        days = query.get("days", "7")
        try:
            if days not in PERIOD_TITLES:
                raise UserError(f"days must be one of {', '.join(PERIOD_TITLES)}")
            with render_lock, open_for_reading(directory) as database:
                store = StoreSnapshot(database, cache)
                pages = AreaPages(
                    store, query.get("area"), int(days), query.get("until"), is_dashboard=True
                )
                body = pages.render_page(query.get("view", "overview"), query.get("item", ""))
        except UserError as error:
            # Respond with status 200: the browser keeps polling, and an empty store may fill later.
            body = {"html": templates.get_template("error.html").render(error=error), "figures": {}}
        return Response(msgspec.json.encode(body), 200, _HEADERS, "application/json")

    shell = templates.get_template("shell.html").render(
        css=read_asset("page.css"), scripts=SCRIPT_NAMES
    )
    routes = [_create_static_route("/", shell, "text/html"), Route("/page", serve_page)]
    for name in SCRIPT_NAMES:
        routes.append(_create_static_route(f"/{name}", read_asset(name), "text/javascript"))
    return Starlette(routes=routes)


def _create_static_route(path: str, body: str, media_type: str) -> Route:
    return Route(path, lambda _: Response(body, 200, _HEADERS, media_type))
