"""Health, information and metrics."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Iterator
from time import monotonic
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure import __version__
from perdure.server.backend import Backend
from perdure.server.routes.common import Api, new_router, reply

router = new_router("Server")


def response_times() -> Histogram:
    about = "Time until a response begins."
    return Histogram("perdure_http_response_seconds", about, ["status"], registry=None)


class Counting:
    def __init__(self, app: ASGIApp, responses: Histogram) -> None:
        self._app, self._responses = app, responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = monotonic()

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).observe(monotonic() - began)
            await send(message)

        await self._app(scope, receive, counted)


class _Runs:
    def __init__(self, backend: Backend, of_operator: Collector | None) -> None:
        self._backend, self._of_operator = backend, of_operator

    def collect(self) -> Iterator[Metric]:
        backend = self._backend
        queue = GaugeMetricFamily("perdure_runs", "Unfinished runs.", labels=["status"])
        ended = CounterMetricFamily("perdure_runs_ended", "In this process.", labels=["status"])
        for family, counts in (
            (queue, backend.queue.counts()),
            (ended, dict(backend.queue.outcomes)),
        ):
            for status, count in counts.items():
                family.add_metric([status], count)
            yield family
        if self._of_operator is not None:
            yield from self._of_operator.collect()
        following = len(backend.followers)
        yield GaugeMetricFamily("perdure_followers", "Clients that follow a run.", following)


@router.get("/ok")
async def ok(request: Request, check_db: bool = False) -> Response:
    """Needs no credentials. With `check_db`, it is 503 unless the database answers."""
    if check_db and (backend := getattr(request.app.state, "backend", None)) is not None:
        await to_thread(backend.queue.rows.query, "SELECT 1 FROM perdure_meta")
    return reply({"ok": True})


@router.get("/info")
async def info(api: Api) -> Response:
    flags = {"assistants": True, "crons": True, "langsmith": False, "strict_resume": True}
    about = {"name": "perdure", "version": __version__, "flags": flags, "strict_resume": True}
    return reply({**about, "user_id": api.caller.identity})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request, api: Api) -> Response:
    """In Prometheus's text format. Only the operator gets those of threads, nodes and models."""
    runs: Any = _Runs(api.backend, None if api.caller.user else request.app.state.operator_metrics)
    own = await to_thread(generate_latest, runs)
    text = generate_latest(request.app.state.responses) + own
    return Response(text, media_type=CONTENT_TYPE_LATEST)
