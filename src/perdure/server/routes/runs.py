"""Runs: starting, following, listing, cancelling and deleting them."""

from __future__ import annotations

from asyncio import to_thread
from typing import Annotated, Literal

from fastapi import Header, Response

from perdure._storage.queue.adding import Draft
from perdure._storage.queue.runs import QueuedRun
from perdure._threads import run_requests
from perdure.server import wire
from perdure.server.backend import describe
from perdure.server.bounds import Items
from perdure.server.errors import Refused
from perdure.server.routes import accepting, sse
from perdure.server.routes.accepting import BatchedRun, Mode, NewRun
from perdure.server.routes.common import (
    Access,
    Api,
    Body,
    Id,
    Limit,
    Listed,
    Names,
    Offset,
    new_router,
    nothing,
    path_of,
    reply,
)
from perdure.server.routes.threads import Ids

router = new_router("Runs")

Action = Literal["interrupt", "rollback"]
Status = Literal["pending", "running", "success", "error", "timeout", "interrupted"]
ThreadMode = Literal["run_modes", "lifecycle", "state_update"]
LastEventId = Annotated[str | None, Header()]

_STREAM: dict[int | str, dict[str, object]] = {200: {"content": {"text/event-stream": {}}}}


class Cancelling(Body):
    thread_id: str | None = None
    run_ids: Ids | None = None
    status: Literal["pending", "running", "all"] | None = None


def _accepted(draft: Draft) -> wire.Json:
    hidden: wire.Json = {"metadata": {}, "kwargs": {}}
    return describe(draft.run, hidden if draft.request.get("guest") else run_requests.shown(draft))


async def _background(api: Access, given: NewRun, thread_id: str | None) -> Response:
    draft = await accepting.start(api, given, thread_id)
    return reply(_accepted(draft), {"Content-Location": path_of(draft.run)})


async def _wait(api: Access, given: NewRun, thread_id: str | None) -> Response:
    if "stream_mode" not in given.model_fields_set:
        given.stream_mode = []  # nobody reads its events
    draft = await accepting.start(api, given, thread_id)
    guest = "guest" in draft.request
    return sse.result(api, draft.run, given.on_disconnect == "cancel" and not guest, guest)


async def _stream(api: Access, given: NewRun, thread_id: str | None) -> Response:
    draft = await accepting.start(api, given, thread_id)
    guest = "guest" in draft.request
    cancels = given.on_disconnect == "cancel" and not guest
    return sse.events(api, draft.run, None, None, cancels, guest)


@router.post("/threads/{thread_id}/runs")
async def create_run(api: Api, thread_id: Id, given: NewRun) -> Response:
    return await _background(api, given, thread_id)


@router.post("/threads/{thread_id}/runs/wait")
async def wait_for_run(api: Api, thread_id: Id, given: NewRun) -> Response:
    """A run that fails is a 200 with `__error__`."""
    return await _wait(api, given, thread_id)


@router.post("/threads/{thread_id}/runs/stream", responses=_STREAM)
async def stream_run(api: Api, thread_id: Id, given: NewRun) -> Response:
    return await _stream(api, given, thread_id)


@router.post("/runs")
async def create_threadless_run(api: Api, given: NewRun) -> Response:
    return await _background(api, given, None)


@router.post("/runs/wait")
async def wait_for_threadless_run(api: Api, given: NewRun) -> Response:
    return await _wait(api, given, None)


@router.post("/runs/stream", responses=_STREAM)
async def stream_threadless_run(api: Api, given: NewRun) -> Response:
    return await _stream(api, given, None)


@router.post("/runs/batch")
async def create_runs(api: Api, given: Items[BatchedRun]) -> Response:
    """All of them are accepted, or none."""
    orders = [await accepting.order_of(api, one, one.thread_id) for one in given]
    return reply([_accepted(draft) for draft in await accepting.submit(api, orders)])


@router.get("/threads/{thread_id}/runs")
async def list_runs(
    api: Api,
    thread_id: Id,
    limit: Limit = 10,
    offset: Offset = 0,
    status: Status | None = None,
    select: Names = None,
) -> Response:
    """Newest first."""
    await api.thread(thread_id)

    def read() -> Response:
        runs = api.backend.queue.of_thread(thread_id, status, limit, offset)
        return reply([wire.selected(api.backend.run_json(run), select) for run in runs])

    return await to_thread(read)


@router.get("/threads/{thread_id}/runs/{run_id}")
async def get_run(api: Api, thread_id: Id, run_id: Id) -> Response:
    return reply(await to_thread(api.backend.run_json, await api.run(thread_id, run_id)))


@router.delete("/threads/{thread_id}/runs/{run_id}", status_code=204)
async def delete_run(api: Api, thread_id: Id, run_id: Id) -> Response:
    """Its checkpoints stay."""
    if not await to_thread(api.backend.queue.delete, await api.run(thread_id, run_id, "delete")):
        raise Refused(409, f"Run {run_id} is under way. Cancel it first.")
    return nothing()


@router.get("/threads/{thread_id}/runs/{run_id}/join")
async def join_run(
    api: Api, thread_id: Id, run_id: Id, cancel_on_disconnect: bool = False
) -> Response:
    run = await _followed(api, thread_id, run_id, cancel_on_disconnect)
    return sse.result(api, run, cancel_on_disconnect)


@router.get("/threads/{thread_id}/runs/{run_id}/stream", responses=_STREAM)
async def join_stream(
    api: Api,
    thread_id: Id,
    run_id: Id,
    cancel_on_disconnect: bool = False,
    stream_mode: Listed[Mode] = None,
    last_event_id: LastEventId = None,
) -> Response:
    """From the run's start, or after `Last-Event-ID`. `stream_mode` picks among the run's own."""
    run = await _followed(api, thread_id, run_id, cancel_on_disconnect)
    return sse.events(api, run, last_event_id, stream_mode, cancel_on_disconnect)


async def _followed(api: Access, thread_id: str, run_id: str, cancels: bool) -> QueuedRun:
    if cancels:
        await _to_cancel(api, thread_id, run_id, "interrupt")
    return await api.run(thread_id, run_id)


@router.get("/threads/{thread_id}/stream", responses=_STREAM)
async def join_thread(
    api: Api,
    thread_id: Id,
    stream_mode: Listed[ThreadMode] = None,
    stream_modes: Listed[ThreadMode] = None,  # as LangGraph's server spells it, unlike its clients
    last_event_id: LastEventId = None,
) -> Response:
    """Every unfinished and every later run of the thread. It ends when the thread is deleted."""
    thread, modes = await api.thread(thread_id), stream_mode or stream_modes or ["run_modes"]
    return await sse.thread_events(api, thread, last_event_id, modes)


async def _to_cancel(api: Access, thread_id: str, run_id: str, action: str) -> QueuedRun:
    return await api.run(thread_id, run_id, "update", action=action, metadata={})


@router.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=202)
async def cancel_run(
    api: Api, thread_id: Id, run_id: Id, wait: bool = False, action: Action = "interrupt"
) -> Response:
    """`interrupt` keeps what the run has finished; `rollback` deletes the run and all it wrote."""
    run = await _to_cancel(api, thread_id, run_id, action)
    if not await to_thread(api.backend.cancel, run, action):
        raise Refused(409, f"Run {run_id} is over, so there is nothing to cancel.")
    if not wait:
        return nothing(202)
    async for _ in sse.until_over(api, run):
        pass
    return nothing()


@router.post("/runs/cancel", status_code=204)
async def cancel_runs(api: Api, given: Cancelling, action: Action = "interrupt") -> Response:
    """Those of the caller's unfinished runs that match all that is given."""
    if not (given.status or given.run_ids or given.thread_id):
        raise Refused(422, "Say which runs to cancel, by thread_id, run_ids or status.")
    if given.thread_id is not None:
        await api.thread(given.thread_id, "update", action=action, metadata={})
    runs = await to_thread(api.backend.queue.unfinished, given.thread_id)
    for run in sorted(runs, key=lambda run: run.status):  # pending ones first, lest they start
        named = given.run_ids is None or run.run_id in given.run_ids
        if named and given.status in (None, "all", run.status):
            try:
                await _to_cancel(api, run.thread_id, run.run_id, action)
            except Refused as refusal:
                if refusal.status not in (403, 404):
                    raise
            else:
                await to_thread(api.backend.cancel, run, action)
    return nothing()
