"""The protocol's event stream: the thread's recent runs, and then each new one."""

from __future__ import annotations

import asyncio
from asyncio import to_thread
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from itertools import count
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from perdure._model.constants import INTERRUPT
from perdure._model.errors import UnknownCheckpointError
from perdure._storage.queue.runs import QueuedRun
from perdure._threads import inspection
from perdure._threads.following import HEARTBEAT
from perdure._threads.plain_json import plain
from perdure._threads.run_requests import output_for_clients
from perdure.server.auth import Grant, as_uuid
from perdure.server.backend import Backend
from perdure.server.bounds import Items
from perdure.server.errors import Refused
from perdure.server.failures import ErrorMask
from perdure.server.protocols.reading import checked, json_in
from perdure.server.protocols.thread.commands import error_reply, refusal_reply
from perdure.server.protocols.thread.events import Translation
from perdure.server.routes import sse
from perdure.server.routes.common import Access, Api, Body, Id
from perdure.server.wire import Json

router = APIRouter(include_in_schema=False)

_CHANNEL = r"^(values|updates|messages|tools|lifecycle|input|checkpoints|tasks|custom(:.+)?)$"


class Filter(Body):
    channels: Annotated[Items[Annotated[str, Field(pattern=_CHANNEL)]], Field(min_length=1)]
    namespaces: Items[Items[str]] = Field(default_factory=list)
    depth: Annotated[int, Field(ge=0)] | None = None
    since: Annotated[int, Field(ge=0)] = 0

    def passes(self, event: Json) -> bool:
        channel, params = event["method"].partition(".")[0], event["params"]
        named = f"custom:{params['data'].get('name')}" if channel == "custom" else channel
        if event["seq"] <= self.since or not (channel in self.channels or named in self.channels):
            return False
        ns = params["namespace"]
        return not self.namespaces or any(self._is_under(ns, one) for one in self.namespaces)

    def _is_under(self, ns: tuple[str, ...], prefix: list[str]) -> bool:
        """A name without an id stands for every call of that node."""
        below = len(ns) - len(prefix)
        return (0 <= below <= (below if self.depth is None else self.depth)) and all(
            wanted in (part, part.partition(":")[0])
            for wanted, part in zip(prefix, ns, strict=False)
        )

    def frames(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            sse.frame(event["method"], msgspec.json.encode(event), str(event["seq"]))
            for event in events
            if self.passes(event)
        )


@router.post("/threads/{thread_id}/stream/events")
async def stream_events(request: Request, api: Api, thread_id: Id) -> Response:
    try:
        wanted = checked(Filter, await json_in(request))
    except Refused as refusal:
        return error_reply(None, "invalid_argument", refusal.detail, 400)
    try:
        grant = await api.caller.may("threads", "read", {"thread_id": as_uuid(thread_id)})
    except Refused as refusal:
        return refusal_reply(None, refusal)
    return sse.Lasting(_chunks(api, thread_id, grant, wanted), "text/event-stream", {})


async def _chunks(api: Access, thread_id: str, grant: Grant, wanted: Filter) -> sse.Chunks:
    """Clients may listen before the thread exists, so another user's is just as silent."""
    yield sse.BEAT
    runs, beats = _Runs(api.backend, thread_id, grant), round(HEARTBEAT / sse.LOOK)
    for look in count(1):
        while run := await to_thread(runs.next):
            async with aclosing(_events(api, run)) as batches:
                async for events in batches:
                    yield wanted.frames(events) or sse.BEAT
        await asyncio.sleep(sse.LOOK)
        if look % beats == 0:
            yield sse.BEAT


class _Runs:
    """Each run of a thread once, when it has begun or is over."""

    def __init__(self, backend: Backend, thread_id: str, grant: Grant) -> None:
        self._backend, self._thread_id, self._grant = backend, thread_id, grant
        self._after = 0  # the number up to which all are told
        self._told: set[str] = set()

    def next(self) -> QueuedRun | None:
        if not self._after and not self._may_read():  # spares reading all runs of a stranger's
            return None
        later = self._backend.queue.after(self._thread_id, self._after)
        begun = [run for run in later if run.attempts or run.over]
        # The last says how the thread stands, even when its events have expired.
        self._told.update(run.run_id for run in begun[:-1] if run.over and run.forget_at is None)
        untold = [run for run in later if run.run_id not in self._told]
        run = next((run for run in untold if run.attempts or run.over), None)
        if run is None or not self._may_read():
            return None
        self._after = untold[0].number - 1
        self._told.add(run.run_id)
        return run

    def _may_read(self) -> bool:
        thread = self._backend.catalog.get(self._thread_id)
        return thread is not None and self._grant.covers(thread.owner, thread.metadata)


async def _events(api: Access, run: QueuedRun) -> AsyncGenerator[Iterable[Json], None]:
    backend, translation = api.backend, Translation(run, ErrorMask.of_run(api.reader, run.run_id))
    modes = (await to_thread(backend.run_json, run))["kwargs"].get("stream_mode", ())
    yield translation.begin(modes)
    async with aclosing(backend.followers.follow(run.run_id, 0)) as chunks:
        async for chunk in chunks:
            yield [one for event in chunk for one in translation.of(event)]
    ended, error, asked = await to_thread(_ending, backend, run)
    if ended and ended.checkpoint and "values" not in modes:  # such as an approver's answer
        with suppress(Refused, UnknownCheckpointError):
            thread = await api.thread(run.thread_id)
            shot = await api.state(thread, {"checkpoint_id": ended.checkpoint})
            yield translation.last_values(ended, plain(shot.values))
    yield translation.end(ended, error, asked)


def _ending(backend: Backend, run: QueuedRun) -> tuple[QueuedRun | None, Any, list[Json]]:
    error, output = backend.queue.parts(run.run_id, "error", "output")
    ended = backend.queue.get(run.run_id)
    if ended is not None and ended.forget_at is None:  # a question may wait for days
        pending = inspection.pending(inspection.newest(backend.log, run.thread_id))
        return ended, error, [plain(question.interrupt) for question in pending]
    output = output_for_clients(run, output)
    return ended, error, output.get(INTERRUPT, []) if isinstance(output, dict) else []
