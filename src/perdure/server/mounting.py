"""An app under a project's `http.mount_prefix`."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI
from starlette.routing import Mount, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.server import guard
from perdure.server.errors import Refused

_ALSO_AT_THE_ROOT = ("/ok", "/metrics")  # where probes and scrapers look


def mounted(app: FastAPI, prefix: str) -> ASGIApp:
    if not prefix:
        return app

    async def elsewhere(scope: Scope, receive: Receive, send: Send) -> None:
        await guard.refuse(Refused(404, f"The API is under {prefix}/."), scope, receive, send)

    routes = [*(Route(path, app) for path in _ALSO_AT_THE_ROOT), Mount(prefix, app)]
    lifespan: Any = app.router.lifespan_context  # a mount would not run it
    return Router(routes, default=elsewhere, lifespan=lambda _: lifespan(app))
