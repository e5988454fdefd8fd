"""`POST /loop/runs`: admits a request, and runs it for as long as its client listens."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import Any
from uuid import uuid4

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse

from perdure._threads.following import HEARTBEAT
from perdure._threads.plain_json import dumps
from perdure.server.errors import Refused
from perdure.server.loop import runs
from perdure.server.loop.models import model_class
from perdure.server.loop.outbound import Outbound, scrubbed
from perdure.server.loop.schemas import Schemas, Unusable
from perdure.server.loop.shapes import PROVIDER_URLS, Json, LoopReply, LoopRequest
from perdure.server.routes.common import Problem, StrictRoute, faults_of, reply
from perdure.server.routes.sse import NOT_KEPT, frame, left
from perdure.server.settings import Settings
from perdure.server.urls import AllowList

MAX_RUNS = 1000  # at once, in one process


def allowed_urls(settings: Settings) -> AllowList:
    given = settings.allowed_urls
    return given if given.patterns else AllowList(PROVIDER_URLS.values())


def loop_router(path: str, settings: Settings) -> APIRouter:
    loops = _Loops(allowed_urls(settings))
    router = APIRouter(tags=["Loop"], route_class=_DiscreetRoute, lifespan=loops.lifespan)
    answers: Any = {
        200: {"model": LoopReply, "content": {"text/event-stream": {}}},
        "4XX": {"model": Problem},
    }

    @router.post(path, responses=answers)
    async def run_loop(body: LoopRequest, request: Request) -> Response:
        """Run one agent loop, and store nothing."""
        return await loops.answer(body, request)

    return router


class _DiscreetRoute(StrictRoute):
    """A refusal may quote a name or an id from the request, and the key may have slipped in."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def discreetly(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                key = ""
                with suppress(KeyError, TypeError):
                    key = str(error.body["model"]["api_key"])[:16_384]
                raise Refused(422, scrubbed(faults_of(error), key)) from None

        return discreetly


class _Loops:
    def __init__(self, allowed: AllowList) -> None:
        self._allowed = allowed
        self._running: set[asyncio.Task[Json]] = set()

    @cached_property
    def outbound(self) -> Outbound:
        return Outbound(self._allowed)

    @cached_property
    def schemas(self) -> Schemas:
        return Schemas()

    @asynccontextmanager
    async def lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        yield
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        if outbound := self.__dict__.pop("outbound", None):
            await outbound.close()
        if schemas := self.__dict__.pop("schemas", None):
            await schemas.close()

    async def answer(self, body: LoopRequest, request: Request) -> Response:
        self._check_urls(body)
        await self._check_schema(body)
        await asyncio.to_thread(model_class, body.model.provider)  # its import takes seconds
        if len(self._running) >= MAX_RUNS:
            full = f"This server is running its limit of {MAX_RUNS} loops. Try again shortly."
            raise Refused(429, full, {"Retry-After": "1"})
        # Unbounded, so that a slow reader cannot stall the run; the run's limits bound it.
        events: asyncio.Queue[bytes | None] = asyncio.Queue()

        def emit(name: str, data: Json) -> None:
            if body.stream:
                events.put_nowait(frame(name, dumps(data)))

        run_id = str(uuid4())
        emit("started", {"run_id": run_id})
        task = self._start(runs.run(run_id, body, self.outbound, self.schemas, emit), request)
        task.add_done_callback(lambda _: events.put_nowait(None))
        if body.stream:
            return StreamingResponse(_stream(task, events), 200, NOT_KEPT, "text/event-stream")
        await events.get()
        return Response(status_code=499) if task.cancelled() else reply(task.result(), NOT_KEPT)

    def _check_urls(self, body: LoopRequest) -> None:
        urls = {"model.base_url": body.model.url}
        urls |= {f"tools.{n}.http.url": t.http.url for n, t in enumerate(body.tools) if t.http}
        for field, url in urls.items():
            if not self._allowed.allows(url):  # it may hold a secret, so it is not quoted
                default = f" ({url})" if url in PROVIDER_URLS.values() else ""
                raise Refused(
                    422,
                    f"body.{field}{default} is no URL that this server may call. "
                    "Its operator can allow one with --allow-url.",
                )

    async def _check_schema(self, body: LoopRequest) -> None:
        try:
            if body.output_schema is not None:
                await self.schemas.check(body.output_schema)
        except (ValueError, Unusable) as error:
            raise Refused(422, scrubbed(f"body.{error!s:.500}", body.model.api_key)) from None

    def _start(self, run: Coroutine[Any, Any, Json], request: Request) -> asyncio.Task[Json]:
        task = asyncio.create_task(run)

        async def stop_on_disconnect() -> None:
            await left(request.receive)
            task.cancel()

        watcher = asyncio.create_task(stop_on_disconnect())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: watcher.cancel())
        return task


async def _stream(
    task: asyncio.Task[Json], events: asyncio.Queue[bytes | None]
) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(HEARTBEAT):
                chunk = await events.get()
        except TimeoutError:
            chunk = b": waiting\n\n"
        if chunk is None:
            break
        yield chunk
    if not task.cancelled():
        yield frame("done", dumps(task.result()))
