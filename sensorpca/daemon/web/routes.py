"""The HTTP routes: /healthz, /metrics and the dashboard."""

from functools import cache
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sensorpca.daemon.web.metrics import MetricsCollector
from sensorpca.store.database import open_for_reading
from sensorpca.store.health import check_health, get_wall_time
from sensorpca.util.errors import UserError

_LOOPBACK_NAMES = ["localhost", "127.0.0.1", "[::1]"]


def create_app(directory: Path, is_loopback: bool) -> Starlette:
    def serve_health(_: Request) -> Response:
        with open_for_reading(directory) as database:
            problem_texts = check_health(database, get_wall_time())
        return PlainTextResponse(
            "\n".join(problem_texts or ["ok"]) + "\n", 503 if problem_texts else 200
        )

    def serve_metrics(_: Request) -> Response:
        with open_for_reading(directory) as database:
            text = generate_latest(MetricsCollector(database, get_wall_time()))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def handle_user_error(_: Request, error: Exception) -> Response:
        return PlainTextResponse(f"{error}\n", 503)

    @cache
    def load_dashboard() -> ASGIApp:
        from sensorpca.views.dashboard import (
            create_dashboard_app as create_dashboard,
        )  # slow to import, and often unused

        return create_dashboard(directory)

    async def serve_dashboard(scope: Scope, receive: Receive, send: Send) -> None:
        await (await run_in_threadpool(load_dashboard))(scope, receive, send)

    routes = [
        Route("/healthz", serve_health),
        Route("/metrics", serve_metrics),
        Mount("", serve_dashboard),
    ]
    server = Starlette(routes=routes, exception_handlers={UserError: handle_user_error})
    if is_loopback:  # prevents DNS rebinding, by which any web page could read a loopback server
        server.add_middleware(TrustedHostMiddleware, allowed_hosts=_LOOPBACK_NAMES)
    return server
