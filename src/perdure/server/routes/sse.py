"""Responses that last as long as a run does: its events, or its result."""

from __future__ import annotations

import asyncio
import re
from asyncio import to_thread
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from itertools import starmap
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import quote

from fastapi import Response
from fastapi.sse import format_sse_event
from starlette.types import Receive, Scope, Send

from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.events import Event
from perdure._storage.queue.runs import QueuedRun
from perdure._threads.following import BEYOND, HEARTBEAT
from perdure._threads.plain_json import dumps, with_interrupts
from perdure._threads.run_requests import output_for_clients
from perdure.server import frames
from perdure.server.failures import ErrorMask
from perdure.server.routes.common import Access, path_of
from perdure.server.routes.edits import Edits, newest

T = TypeVar("T")
Chunks = AsyncGenerator[bytes, None]
Ending = Callable[[], Awaitable[bytes]]

NOT_KEPT = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}

BEAT = b": heartbeat\n\n"
LOOK = 0.1  # seconds between looks for a thread's next run
# An id in a thread's stream: the last edit if it tells of those, a run's number, and an event's.
_PLACE = r"((?P<edit>\d{1,19})-)?(?P<run>\d{1,18})-(?P<event>\d{1,19})"


class Lasting(Response):
    """Sent as it is made: the `chunks`, and then what `ending` gives.

    `on_disconnect` is awaited if the client leaves before the end.
    """

    def __init__(
        self,
        chunks: Chunks,
        media_type: str,
        headers: dict[str, str],
        ending: Ending | None = None,
        on_disconnect: Callable[[], Awaitable[Any]] | None = None,
    ) -> None:
        self._chunks, self._ending, self._on_disconnect = chunks, ending, on_disconnect
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(NOT_KEPT | headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            sent = await unless_left(self._send(send), receive)
        except asyncio.CancelledError:
            return  # the server stops; a cut response tells clients to come back
        if sent is not None:
            await send({"type": "http.response.body", "body": sent.result()})
        elif self._on_disconnect is not None:
            await self._on_disconnect()

    async def _send(self, send: Send) -> bytes:
        async with aclosing(self._chunks) as chunks:
            async for chunk in chunks:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        return await self._ending() if self._ending else b""


async def unless_left(work: Coroutine[Any, Any, T], receive: Receive) -> asyncio.Task[T] | None:
    """Its task, once that is done. If the client leaves first, it is cancelled: then None."""
    working, leaving = asyncio.create_task(work), asyncio.create_task(left(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()


async def left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def frame(name: str, data: bytes, id: str | None = None) -> bytes:
    name = name.replace("\r", " ").replace("\n", " ")  # a node's name is in it
    return format_sse_event(event=name, data_str=data.decode(), id=id)


def _lasting(
    api: Access,
    run: QueuedRun,
    chunks: Chunks,
    ending: Ending,
    kind: str,
    again: str,
    cancels: bool,
) -> Response:
    async def cancel() -> None:
        await to_thread(api.backend.cancel, run, "interrupt")

    headers = {"Content-Location": path_of(run), "Location": f"{path_of(run)}/{again}"}
    return Lasting(chunks, kind, headers, ending, cancel if cancels else None)


def events(
    api: Access,
    run: QueuedRun,
    last_id: str | None,
    modes: Sequence[str] | None,
    cancels: bool,
    withheld: bool = False,
) -> Response:
    """The run's events after `last_id` or, without one, from its start."""

    async def chunks() -> Chunks:
        known = re.fullmatch(r"-1?|\d{1,18}", last_id or "-1", re.ASCII)
        if not known:
            yield frame("gap", b'{"reason":"unknown_id"}')
        after = int(known[0]) if known and known[0] != "-" else -1
        async with aclosing(_events(api, run, after, modes or None, "")) as some:
            async for chunk in some:
                yield chunk

    async def ending() -> bytes:
        error = await error_of(api, run, withheld)
        return frame("error" if error else "end", dumps(error))

    again = "stream" + (f"?stream_mode={','.join(modes)}" if modes else "")
    return _lasting(api, run, chunks(), ending, "text/event-stream", again, cancels)


async def _events(
    api: Access, run: QueuedRun, after: int, modes: Sequence[str] | None, prefix: str
) -> Chunks:
    if after < 0:
        about = {"run_id": run.run_id, "thread_id": run.thread_id, "attempt": 1}
        yield frame("metadata", dumps(about), f"{prefix}0")
    if run.over and run.forget_at is None:
        yield frame("gap", b'{"reason":"expired"}')
        return
    (shown,) = await api.backend.parts(run, "shown")
    asked = shown["kwargs"].get("stream_mode", ()) if shown else ()
    wanted = [mode for mode in asked if modes is None or mode in modes]
    mask, translated = ErrorMask.of_run(api.reader, run.run_id), frames.Frames(wanted)

    def framed(event: Event) -> bytes:
        made = [*translated.of(event._replace(data=mask.event(event.mode, event.data)))]
        if not made or event.id <= after:
            return b""
        return b"".join(starmap(frame, [*made[:-1], (*made[-1], f"{prefix}{event.id}")]))

    start = 0 if "messages" in wanted else max(after, 0)
    async with aclosing(api.backend.followers.follow(run.run_id, start)) as chunks:
        async for chunk in chunks:
            yield b"".join(map(framed, chunk)) or BEAT


async def until_over(api: Access, run: QueuedRun) -> Chunks:
    """White space, which keeps the connection open and may come before any JSON."""
    async with aclosing(api.backend.followers.follow(run.run_id, BEYOND)) as beats:
        async for _ in beats:
            yield b"\n"


def result(api: Access, run: QueuedRun, cancels: bool = False, withheld: bool = False) -> Response:
    """The run's output or error, once it is over."""

    async def ending() -> bytes:
        error, output = await api.backend.parts(run, "error", "output")
        error = api.error_of(run, error, withheld)
        output = {} if withheld else output_for_clients(run, output)
        if error is None and output is None:
            output = await _values(api, run.thread_id)
        return dumps({"__error__": error} if error else output)

    return _lasting(api, run, until_over(api, run), ending, "application/json", "join", cancels)


async def error_of(api: Access, run: QueuedRun, withheld: bool = False) -> Any:
    (record,) = await api.backend.parts(run, "error")
    return api.error_of(run, record, withheld)


async def _values(api: Access, thread_id: str) -> Any:
    if (thread := await to_thread(api.backend.catalog.get, thread_id)) is None:
        return {}
    shot = await api.state(thread, {})
    return with_interrupts(shot.values, shot.interrupts)


async def thread_events(
    api: Access, thread: ThreadEntry, last_id: str | None, modes: Sequence[str]
) -> Response:
    """The events of each run in turn, and the edits between them."""
    backend, place = api.backend, re.fullmatch(_PLACE, last_id or "", re.ASCII)
    thread_id, sent, edits = thread.thread_id, set(), None
    if "state_update" in modes:
        told = "0" if last_id in ("-", "-1") else place and place["edit"]
        edits = Edits(api, int(told) if told else await to_thread(newest, backend.log, thread_id))
    if place:
        first, after = int(place["run"]), min(int(place["event"]), BEYOND)
    elif last_id in ("-", "-1"):
        first, after = 0, -1
    else:
        runs = await to_thread(backend.queue.after, thread_id, 0)
        open = [run.number for run in runs if not run.over]
        first, after = min(open, default=runs[-1].number + 1 if runs else 0), -1
        sent = {run.run_id for run in runs if run.over and run.number > first}

    def prefix(number: int) -> str:
        return f"{edits.told}-{number}-" if edits else f"{number}-"

    async def chunks() -> Chunks:
        yield BEAT
        beat_at, number = monotonic() + HEARTBEAT, first - 1
        while present := await to_thread(_still, api, thread):
            later = await to_thread(backend.queue.after, thread_id, number)
            waiting = [run for run in later if run.run_id not in sent]
            number = waiting[0].number - 1 if waiting else max([number, *(r.number for r in later)])
            run = next((run for run in waiting if run.attempts or run.over), None)
            if edits and not (run and run.number == first and after >= 0):  # not within a run
                async for data in edits.untold(present, run):
                    yield frame("state_update", data, f"{prefix(max(number, 0))}{BEYOND}")
            if run:
                sent.add(run.run_id)
                start = after if run.number == first else -1
                async with aclosing(_of_run(api, run, start, modes, prefix(run.number))) as some:
                    async for chunk in some:
                        yield chunk
                continue
            await asyncio.sleep(LOOK)
            if monotonic() > beat_at:
                beat_at = monotonic() + HEARTBEAT
                yield BEAT
        yield frame("end", b"null")

    location = f"/threads/{quote(thread_id, safe='')}/stream"
    headers = {"Location": f"{location}?stream_mode={','.join(modes)}"}
    return Lasting(chunks(), "text/event-stream", headers)


def _still(api: Access, thread: ThreadEntry) -> ThreadEntry | None:
    """Another user may make a thread with the id of one that was deleted."""
    found = api.backend.catalog.get(thread.thread_id)
    return found if found is not None and found.created_at == thread.created_at else None


async def _of_run(
    api: Access, run: QueuedRun, after: int, modes: Sequence[str], prefix: str
) -> Chunks:
    if after == BEYOND:
        return
    tells = "run_modes" in modes or "lifecycle" in modes
    only = None if "run_modes" in modes else ()
    start = after if tells else max(after, 0)
    async with aclosing(_events(api, run, start, only, prefix)) as chunks:
        async for chunk in chunks:
            yield chunk
    error = await error_of(api, run)
    done = {"status": "run_done", "run_id": run.run_id, **({"error": error} if error else {})}
    id = f"{prefix}{BEYOND}"
    yield frame("metadata", dumps(done), id) if tells else f"id: {id}\n\n".encode()
