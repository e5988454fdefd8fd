"""`create_app`: the API, Studio and a worker, inside an application of one's own."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure._storage.savers import connect
from perdure._threads.starting import queue_of
from perdure.server import guard
from perdure.server.app import api_app
from perdure.server.auth import OPERATOR
from perdure.server.backend import Backend
from perdure.server.errors import Refused
from perdure.server.settings import Settings, api_key
from perdure.server.urls import AllowList

_PROXIED = ("forwarded", "x-forwarded-for", "x-real-ip")


def create_app(
    graphs: Any,
    db: Any = None,
    *,
    auth: Any = None,
    worker: bool | Mapping[str, Any] = True,
    allow_urls: Iterable[str] = (),
) -> App:
    """An ASGI app for `app.mount("/agents", ...)`, with LangGraph's HTTP API and Studio.

    `graphs` maps names to graphs, agents or factories; named ones can be given alone or as a list.
    `db` is a path, a URL or a saver, and by default the graphs' own. `auth` is a function from the
    `Request` to its user's id, or to None for 401, or else a `langgraph_sdk.Auth`. Without it, the
    user is `request.user`. `worker` is False, or the options of the `Worker` that runs inside.
    """
    served = _served(graphs)
    with ExitStack() as stack:
        saver = _saver(served, db, stack)
        backend = stack.enter_context(closing(Backend(saver, Project(served))))
        is_sdks = hasattr(auth, "_authenticate_handler")
        if not (auth is None or is_sdks or callable(auth)):
            raise TypeError(f"auth must be a function of the request, not {auth!r:.100}.")
        key = api_key()
        settings = Settings(
            host="",  # the application decides which names it answers to
            api_key=key,
            auth=auth if is_sdks else None,
            find_user=None if is_sdks else auth or partial(_user_of_application, key is None),
            allowed_urls=AllowList(allow_urls),
        )
        options = worker if isinstance(worker, Mapping) else {"concurrency": 100}
        new_worker = None if worker is False else partial(backend.worker, **options)
        return App(api_app(settings, backend), new_worker, stack.pop_all())


class App:
    """Its worker starts with the server's event loop or its first request, and drains at the exit.

    To tie it to the application's own start and end, give that `lifespan=this.lifespan`.
    """

    def __init__(self, api: Any, new_worker: Callable[[], Any] | None, opened: ExitStack) -> None:
        self._api, self._new_worker, self._opened = api, new_worker, opened
        self._working, self._pid, self._lock = ExitStack(), 0, threading.Lock()
        api.router.lifespan_context = self.lifespan
        with suppress(RuntimeError):  # servers import an application on their loop, and scripts not
            asyncio.get_running_loop().call_soon(self._start)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._pid != os.getpid():
            await asyncio.to_thread(self._start)
        await self._api(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _application: Any = None) -> AsyncIterator[None]:
        """Runs the worker for the length of the block."""
        await asyncio.to_thread(self._start)
        try:
            yield
        finally:
            await asyncio.to_thread(self._stop)

    def close(self) -> None:
        """Drain the worker, and close the database if it was given as a path or a URL."""
        self._stop()
        self._opened.close()

    def _start(self) -> None:
        with self._lock:
            if self._pid != os.getpid() and self._new_worker is not None:  # a fork has no threads
                self._working = ExitStack()
                self._working.enter_context(self._new_worker())
                atexit.register(self._stop)
            self._pid = os.getpid()

    def _stop(self) -> None:
        with self._lock:
            atexit.unregister(self._stop)
            if self._pid == os.getpid():
                self._pid = 0
                self._working.close()


def _served(graphs: Any) -> dict[str, Served]:
    if isinstance(graphs, Mapping):
        served = {name: Served.of(name, graph) for name, graph in graphs.items()}
    else:
        listed = graphs if isinstance(graphs, list | tuple) else [graphs]
        compiled = (Served.of(f"Graph {n}", one).graph for n, one in enumerate(listed, 1))
        served = {name: Served(name, one) for one in compiled if one and (name := one._plan.name)}
        if len(served) < len(listed):
            raise ValueError("Each graph needs a name of its own. Give them as {name: graph}.")
    if not served or not all(isinstance(name, str) and name for name in served):
        raise ValueError(f"create_app() takes one or more graphs by name, not {graphs!r:.100}.")
    return served


def _saver(served: Mapping[str, Served], db: Any, stack: ExitStack) -> Any:
    if isinstance(db, str | os.PathLike):
        return stack.enter_context(connect(db))
    if db is None:
        graphs = (one.graph for one in served.values() if one.graph)
        own = {graph.checkpointer for graph in graphs if graph.checkpointer}
        if len(own) != 1:
            raise ValueError("create_app() needs db=, unless its graphs share one saver.")
        (db,) = own
    queue_of(db, "create_app()")
    return db


async def _user_of_application(trusts_this_machine: bool, request: Request) -> Any:
    """The one that its authentication middleware has found. Without any, only loopback gets in."""
    if "user" in request.scope:
        return request.scope["user"]
    client, host = request.client and request.client.host, request.url.hostname or ""
    is_local = (client, host) == ("testclient", "testserver") or (
        guard.is_loopback(client or "") and guard.is_loopback(host)
    )
    if trusts_this_machine and is_local and not any(name in request.headers for name in _PROXIED):
        return OPERATOR
    raise Refused(
        401,
        "Nothing says who is calling. Send the API key, or have the application pass "
        "create_app(auth=...) or add Starlette's AuthenticationMiddleware.",
    )
