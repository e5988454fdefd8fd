"""Threads: making, finding, changing, copying and deleting them."""

from __future__ import annotations

import asyncio
import re
from asyncio import to_thread
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal
from uuid import uuid4

from fastapi import Header, Response
from pydantic import Field

from perdure._model import labels
from perdure._model.errors import DamagedRecordError, ThreadBusyError
from perdure._storage import copies
from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.adding import busy
from perdure._threads.plain_json import plain
from perdure.server import views, wire
from perdure.server.auth import as_uuid
from perdure.server.bounds import Items, at_most
from perdure.server.errors import Refused
from perdure.server.routes import state
from perdure.server.routes.common import (
    MAX_OFFSET,
    Access,
    Api,
    Body,
    Id,
    IfExists,
    Metadata,
    NewId,
    Page,
    new_router,
    nothing,
    reply,
)
from perdure.server.settings import MAX_PAGE
from perdure.server.thread_search import Search
from perdure.server.wire import Json

router = new_router("Threads")

Ids = Items[str]
Expiry = Literal["delete", "keep_latest"]

_STOP_WAIT = 10.0  # seconds for which a deletion waits for the thread's run to stop
_STEP = re.compile(r"\[(-?\d{1,9})\]|([^.\[\]]+)")
_DAMAGED = {"error": "DamagedRecordError", "message": "Its newest record cannot be read."}


class Ttl(Body):
    ttl: Annotated[float, Field(gt=0, le=10**8, description="Minutes since its last use.")]
    strategy: Expiry = "delete"


class ThreadChange(Body):
    metadata: Metadata = Field(default_factory=dict)
    ttl: Ttl | None = None


class NewThread(ThreadChange):
    thread_id: NewId | None = None
    if_exists: IfExists = "raise"
    supersteps: Items[state.Superstep] | None = None


class ThreadFilter(Body):
    metadata: Metadata = Field(default_factory=dict)
    values: Json = Field(default_factory=dict)
    status: Literal["idle", "busy", "interrupted", "error"] | None = None
    ids: Ids | None = None
    user_id: str | None = None
    graph_id: str | None = None


class ThreadSearch(ThreadFilter, Page):
    sort_by: Literal["thread_id", "status", "created_at", "updated_at", "state_updated_at"] = (
        "created_at"
    )
    extract: Annotated[dict[str, str], Field(max_length=10), at_most(10)] | None = None


class Pruning(Body):
    thread_ids: Ids
    strategy: Expiry = "delete"


async def shown(api: Access, thread: ThreadEntry, with_state: bool = True) -> Json:
    mask = api.mask(thread.thread_id)
    if not with_state or thread.status == "new":
        return await to_thread(views.thread_json, api.backend, thread, None, mask)
    async with api.view(thread) as view:
        return await to_thread(lambda: views.thread_json(api.backend, thread, view.state({}), mask))


async def _listed(api: Access, thread: ThreadEntry, with_state: bool = True) -> Json:
    """One damaged thread must not cost the others their list."""
    try:
        return await shown(api, thread, with_state)
    except DamagedRecordError:
        return {**await shown(api, thread, False), "error": _DAMAGED}


async def _as_it_is_now(api: Access, thread: ThreadEntry) -> Response:
    found = await to_thread(api.backend.catalog.get, thread.thread_id)
    return reply(await shown(api, found or thread))


async def create(
    api: Access, id: str, metadata: Json, ttl: Ttl | None = None
) -> ThreadEntry | None:
    """None if there is such a thread already."""
    backend, value = api.backend, {"thread_id": as_uuid(id), "metadata": dict(metadata)}
    await api.caller.may("threads", "create", value)
    thread = backend.new_thread(id, api.caller.identity, plain(value["metadata"]))
    if ttl is not None:
        thread = thread._replace(ttl=60 * ttl.ttl, expiry=ttl.strategy)
    made = await to_thread(backend.catalog.create, thread)
    return thread if made else None


@router.post("/threads")
async def create_thread(api: Api, given: NewThread | None = None) -> Response:
    given = given or NewThread()
    id = given.thread_id or str(uuid4())
    if (thread := await create(api, id, given.metadata, given.ttl)) is None:
        with suppress(Refused):
            if given.if_exists == "do_nothing":
                return reply(await shown(api, await api.thread(id)))
        raise Refused(409, f"Thread {id!r} exists already.")
    if given.supersteps:
        steps = [[one.for_engine() for one in step.updates] for step in given.supersteps]
        try:
            await state.edit(api, thread, {}, steps)
        except Refused:
            await to_thread(api.backend.log.delete, id)
            raise
    return await _as_it_is_now(api, thread)


async def _search(api: Access, given: ThreadFilter) -> tuple[Search, Json]:
    grant = await api.caller.may("threads", "search", value := given.model_dump())
    graphs = None if given.graph_id is None else [given.graph_id]
    served = api.backend.project.graphs.get(given.graph_id or "")
    if graphs and served and served.graph:
        graphs += served.graph._plan.labels
    owners = [owner for owner in (grant.owner, given.user_id) if owner is not None]
    ids = None if value["ids"] is None else [str(id) for id in value["ids"]]
    wanted = grant.labels | labels.within(value["metadata"])
    if len(wanted) > MAX_PAGE:
        raise Refused(422, f"A search may compare {MAX_PAGE} values of metadata.")
    return Search(wanted, owners, ids, value["status"], graphs), value["values"]


async def _with_values(
    api: Access, search: Search, order: tuple[str, bool], values: Json
) -> AsyncIterator[Json]:
    """No index knows a thread's values, so this reads each thread that `search` finds."""
    wanted = labels.within(values)
    for thread in await to_thread(search.find, api.backend.queue, *order, MAX_OFFSET, 0):
        one = await _listed(api, thread)
        if isinstance(one["values"], dict) and wanted <= labels.of(one["values"]):
            yield one


@router.post("/threads/search")
async def search_threads(api: Api, given: ThreadSearch) -> Response:
    search, values = await _search(api, given)
    order, found = (given.sort_by, given.sort_order == "desc"), []
    if values:
        skip = given.offset
        async for one in _with_values(api, search, order, values):
            found += [one] if (skip := skip - 1) < 0 else []
            if len(found) == given.limit:
                break
    else:
        fields = {field.partition(".")[0] for field in given.select or ["values"]}
        with_state = bool(given.extract or fields & {"values", "interrupts"})
        rows = await to_thread(search.find, api.backend.queue, *order, given.limit, given.offset)
        found = [await _listed(api, thread, with_state) for thread in rows]
    more = len(found) == given.limit
    headers = {"X-Pagination-Next": str(given.offset + given.limit)} if more else None
    return reply([_picked(one, given) for one in found], headers)


def _picked(thread: Json, given: ThreadSearch) -> Json:
    if not given.extract:
        return wire.selected(thread, given.select)
    whole = plain(thread)
    extracted = {name: _at(whole, path) for name, path in given.extract.items()}
    return {**wire.selected(thread, given.select), "extracted": extracted}


def _at(value: Any, path: str) -> Any:
    """A path reads like values.messages[-1].content."""
    for index, key in _STEP.findall(path):
        try:
            value = value[key or int(index)] if isinstance(value, dict | list) else None
        except (LookupError, TypeError):
            return None
    return value


@router.post("/threads/count")
async def count_threads(api: Api, given: ThreadFilter) -> Response:
    search, values = await _search(api, given)
    if values:
        found = _with_values(api, search, ("created_at", False), values)
        return reply(len([None async for _ in found]))
    return reply(await to_thread(search.count, api.backend.queue))


async def permitted(api: Access, thread_ids: Sequence[str], action: str) -> list[ThreadEntry]:
    """Those of these threads that exist, and that the caller may act on."""
    found = []
    for thread_id in dict.fromkeys(thread_ids):
        try:
            found.append(await api.thread(thread_id, action))
        except Refused as refusal:
            if refusal.status != 404:
                raise
    return found


@router.post("/threads/prune")
async def prune_threads(api: Api, given: Pruning) -> Response:
    found = await permitted(api, given.thread_ids, "delete")
    for thread in found:
        if given.strategy == "delete":
            await remove(api, thread)
        else:
            await to_thread(api.backend.saver.prune, [thread.thread_id])
    return reply({"pruned_count": len(found)})


@router.get("/threads/{thread_id}")
async def get_thread(api: Api, thread_id: Id) -> Response:
    return reply(await shown(api, await api.thread(thread_id)))


@router.patch("/threads/{thread_id}")
async def update_thread(
    api: Api, thread_id: Id, given: ThreadChange, prefer: Annotated[str, Header()] = ""
) -> Response:
    value: Json = {"thread_id": as_uuid(thread_id), "metadata": given.metadata}
    thread = await api.granted_thread(thread_id, await api.caller.may("threads", "update", value))
    life = (60 * given.ttl.ttl, given.ttl.strategy) if given.ttl else None
    await to_thread(api.backend.catalog.update, thread, plain(value["metadata"]), life)
    return nothing() if "return=minimal" in prefer else await _as_it_is_now(api, thread)


async def remove(api: Access, thread: ThreadEntry) -> None:
    threads, id = api.backend.threads, thread.thread_id
    deadline = asyncio.get_running_loop().time() + _STOP_WAIT
    while asyncio.get_running_loop().time() < deadline:
        with suppress(ThreadBusyError):
            if await to_thread(api.backend.queue.unfinished, id):  # and not just a script's run
                await threads.acancel(id)
            return await threads.adelete(id)
        await asyncio.sleep(0.05)
    raise busy(id)


@router.delete("/threads/{thread_id}", status_code=204)
async def delete_thread(api: Api, thread_id: Id) -> Response:
    """With its history, its runs and its crons. Unfinished runs are cancelled first."""
    await remove(api, await api.thread(thread_id, "delete"))
    return nothing()


@router.post("/threads/{thread_id}/copy")
async def copy_thread(api: Api, thread_id: Id) -> Response:
    """The copy has the history and the metadata, and none of the runs."""
    source, backend = await api.thread(thread_id), api.backend
    thread = await create(api, str(uuid4()), source.metadata)
    assert thread is not None

    def copy() -> None:
        if (found := copies.read(backend.log, thread_id)) is not None:
            # Nothing wakes it: it has no run whose config and user it could go on with.
            own = {"thread_id": thread.thread_id, "owner": thread.owner, "wake_at": None}
            found.thread = found.thread._replace(run=backend.log.tables.new_run(), **own)  # type: ignore[arg-type]
            copies.write(backend.log, found, backend.log.tables.thread(thread.thread_id))

    try:
        await to_thread(copy)
    except ThreadBusyError:
        await to_thread(backend.log.delete, thread.thread_id)
        raise
    return await _as_it_is_now(api, thread)
