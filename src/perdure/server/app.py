"""The application: routes behind the guard, with every error as a status and a sentence."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure import __version__
from perdure._model.errors import StorageError
from perdure.server import guard, protocols, studio
from perdure.server.backend import Backend
from perdure.server.errors import Refused
from perdure.server.loop.routes import loop_router
from perdure.server.refusals import STATUSES, explained
from perdure.server.routes import assistants, crons, meta, runs, state, store, threads
from perdure.server.settings import Settings
from perdure.worker.metrics import Metrics

_THREADS = 32  # that wait for the database
_EXPOSED = [
    "Content-Location",
    "Location",
    "X-Pagination-Next",
    "X-Pagination-Total",
    "Mcp-Session-Id",
]


def api_app(settings: Settings, backend: Backend) -> FastAPI:
    """The whole API. It starts no worker."""
    modules = (runs, threads, state, store, assistants, crons, meta)  # tried in this order
    loop = loop_router("/loop/runs", settings)
    others = protocols.routers(backend.project)
    app = guarded_app(settings, [*(module.router for module in modules), loop, *others])
    app.state.backend, app.state.operator_metrics = backend, Metrics(backend.log)
    studio.mount(app, backend.saver, acts=True)
    return app


def create_loop_app(settings: Settings) -> FastAPI:
    """The stateless loop alone, which needs no database."""
    router = loop_router("/runs", settings)
    router.add_api_route("/ok", meta.ok)
    return guarded_app(settings, [router])


def guarded_app(settings: Settings, routers: Sequence[APIRouter]) -> FastAPI:
    """These routes, and whatever is added later, behind the guard.

    Only `/ok` is open to all. To open more, add a test of the scope to `app.state.public`.
    """
    app = FastAPI(
        title="Perdure",
        version=__version__,
        docs_url=None,  # its page would load scripts from another host
        redoc_url=None,
        redirect_slashes=False,
        lifespan=_lifespan,
    )
    app.state.settings, app.state.responses = settings, meta.response_times()
    app.state.public = [
        lambda scope: guard.route_of(scope) == "/ok" and not guard.is_for(settings.app, scope)
    ]
    if settings.app and not settings.guards_app:
        app.state.public.append(lambda scope: guard.is_for(settings.app, scope))
    for router in routers:
        app.include_router(router)
    for kind in (Refused, RequestValidationError, StorageError, *STATUSES, Exception):
        app.add_exception_handler(kind, _explain)
    routes = [route for router in routers for route in router.routes]
    # The last added is the first passed.
    app.add_middleware(_Dispatch, own=settings.app)
    app.add_middleware(guard.Gate, settings=settings, public=app.state.public, routes=routes)
    if settings.cors:
        exposed = [*settings.cors.get("expose_headers", ()), *_EXPOSED]
        cors: Any = {"allow_methods": ["*"], "allow_headers": ["*"], **settings.cors}
        app.add_middleware(CORSMiddleware, **{**cors, "expose_headers": exposed})
    app.add_middleware(guard.Origins, settings=settings)
    app.add_middleware(meta.Counting, responses=app.state.responses)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[Any]:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "perdure-api"))
    async with AsyncExitStack() as stack:
        own = app.state.settings.app
        yield await stack.enter_async_context(own.router.lifespan_context(own)) if own else None


class _Dispatch:
    """Sends a request to the project's own app if that has a route for it, and else to ours."""

    def __init__(self, app: ASGIApp, own: Any) -> None:
        self._app, self._own = app, own

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif guard.is_for(self._own, scope):
            await self._own(scope, receive, send)
        else:
            await self._app(guard.with_whole_ids(scope), receive, send)


async def _explain(_request: Request, error: Exception) -> Response:
    return guard.refusal(explained(error))
