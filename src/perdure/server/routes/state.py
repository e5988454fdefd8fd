"""A thread's state and history, edits of it, and signals to it."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from fastapi import Response
from pydantic import ConfigDict, Field, model_validator

from perdure._model.errors import (
    StaleRunError,
    StorageError,
    ThreadBusyError,
    UnknownCheckpointError,
)
from perdure._model.snapshots import StateUpdate
from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.adding import busy
from perdure._threads import run_requests
from perdure.server import views, wire
from perdure.server.bounds import Items, up_to
from perdure.server.errors import Refused
from perdure.server.failures import refusal_of
from perdure.server.routes.common import (
    Access,
    Api,
    Body,
    Id,
    Limit,
    Metadata,
    Names,
    new_router,
    nothing,
    reply,
)
from perdure.server.wire import Json

router = new_router("State")

MAX_SENDS = 10_000


class Checkpoint(Body):
    """Its thread is always the one in the path."""

    checkpoint_id: str | None = None
    checkpoint_ns: str | None = None


class Located(Body):
    checkpoint: Checkpoint | None = None
    checkpoint_id: str | None = None

    def at(self) -> dict[str, str]:
        given = self.checkpoint.model_dump() if self.checkpoint else {}
        given["checkpoint_id"] = given.get("checkpoint_id") or self.checkpoint_id
        return {key: value for key, value in given.items() if value}


class Send(Body):
    node: str
    input: Any = None


class Command(Body):
    NULLABLE: ClassVar = ("resume",)

    update: Json | Items[tuple[str, Any]] | None = None
    goto: str | Send | Annotated[list[str | Send], up_to(MAX_SENDS)] | None = None
    resume: Any = None

    @model_validator(mode="before")
    @classmethod
    def _says_something(cls, given: Any) -> Any:
        """Clients add keys of their own, but with no other the run would go on unanswered."""
        keys = given.keys() if isinstance(given, dict) else ()
        if keys and cls.model_fields.keys().isdisjoint(keys):
            raise ValueError('it needs resume, update or goto, as in {"resume": true}')
        return given


class Update(Body):
    values: Any = None
    command: Command | None = None
    as_node: str | None = None

    def for_engine(self) -> StateUpdate:
        if self.command is None:
            return StateUpdate(self.values, self.as_node)
        command = run_requests.command_of(self.command.model_dump(exclude_unset=True))
        return StateUpdate(command, self.as_node)


class Superstep(Body):
    updates: Annotated[Items[Update], Field(min_length=1)]


class StateEdit(Located):
    values: Any = None
    as_node: str | None = None


class StateQuery(Located):
    subgraphs: bool = False
    select: Items[str] | None = None


class HistoryQuery(Located):
    limit: Limit = 10
    before: str | Json | None = None
    metadata: Metadata | None = None
    select: Items[str] | None = None

    def older_than(self) -> str | None:
        """Clients send an id, a checkpoint or a config."""
        given = self.before
        inner = given.get("configurable", given) if isinstance(given, dict) else None
        id = inner.get("checkpoint_id") if isinstance(inner, dict) else given
        if given and not isinstance(id, str):
            raise Refused(422, "`before` must be a checkpoint, or the id of one.")
        return id if isinstance(id, str) and id else None


class Signal(Body):
    model_config = ConfigDict(extra="allow")  # to notice a misnamed payload

    name: str
    payload: Any = None
    key: str | None = Field(None, description="A repeat with the same name and key is dropped.")


async def _state(api: Access, thread_id: str, query: StateQuery) -> Response:
    async with api.view(await api.thread(thread_id)) as view:
        shot = await to_thread(view.state, query.at(), query.subgraphs)
        state = await to_thread(views.state_json, shot, api.mask(thread_id))
    return reply(wire.selected(state, query.select))


@router.get("/threads/{thread_id}/state")
async def get_state(
    api: Api, thread_id: Id, subgraphs: bool = False, select: Names = None
) -> Response:
    return await _state(api, thread_id, StateQuery(subgraphs=subgraphs, select=select))


@router.get("/threads/{thread_id}/state/{checkpoint_id}")
async def get_state_at(
    api: Api,
    thread_id: Id,
    checkpoint_id: Id,
    subgraphs: bool = False,
    select: Names = None,
) -> Response:
    query = StateQuery(checkpoint_id=checkpoint_id, subgraphs=subgraphs, select=select)
    return await _state(api, thread_id, query)


@router.post("/threads/{thread_id}/state/checkpoint")
async def find_state(api: Api, thread_id: Id, given: StateQuery) -> Response:
    return await _state(api, thread_id, given)


@router.post("/threads/{thread_id}/history")
async def search_history(api: Api, thread_id: Id, given: HistoryQuery | None = None) -> Response:
    query, mask = given or HistoryQuery(), api.mask(thread_id)

    def read() -> Response:
        found = view.history(query.at(), query.metadata, query.older_than(), query.limit)
        return reply([wire.selected(views.state_json(one, mask), query.select) for one in found])

    async with api.view(await api.thread(thread_id)) as view:
        return await to_thread(read)


@router.get("/threads/{thread_id}/history")
async def get_history(
    api: Api, thread_id: Id, limit: Limit = 10, before: str | None = None
) -> Response:
    return await search_history(api, thread_id, HistoryQuery(limit=limit, before=before))


async def edit(
    api: Access, thread: ThreadEntry, at: Mapping[str, str], steps: Sequence[Sequence[StateUpdate]]
) -> Json:
    """Returns the new checkpoint's config."""
    if thread.is_busy:
        raise busy(thread.thread_id)
    async with api.view(thread, "threads.update") as view:
        if view.graph is None:
            raise Refused(
                409,
                f"Thread {thread.thread_id!r} has no graph that is served here, so its state "
                "cannot be changed. Run it first, or give it a graph_id in its metadata.",
            )
        try:
            return await to_thread(view.graph.bulk_update_state, view.config(at), steps)
        except (StorageError, ThreadBusyError, StaleRunError, UnknownCheckpointError):
            raise
        except Exception as error:  # the graph's reducers and routers judge the values
            raise refusal_of(error, 422, "The update", api.reader.operator) from None


@router.post("/threads/{thread_id}/state")
async def update_state(api: Api, thread_id: Id, given: StateEdit) -> Response:
    thread = await api.thread(thread_id, "update", metadata={})
    config = await edit(api, thread, given.at(), [[StateUpdate(given.values, given.as_node)]])
    at = views.checkpoint_json(config) or {}
    return reply({"checkpoint": at, "configurable": at, "checkpoint_id": at["checkpoint_id"]})


@router.post("/threads/{thread_id}/signals", status_code=204)
async def send_signal(api: Api, thread_id: Id, given: Signal) -> Response:
    """Queue `payload` for the thread's `wait_for(name)`, whether or not it waits yet."""
    await api.thread(thread_id, "update", metadata={})
    if given.model_extra and given.payload is None:
        stray = next(iter(given.model_extra))
        raise Refused(422, f"A signal has `name` and `payload`. Send {stray!r:.100} as `payload`.")
    try:
        await api.backend.threads.asignal(thread_id, given.name, given.payload, key=given.key)
    except (TypeError, ValueError) as error:
        raise Refused(422, str(error)) from None
    return nothing()
