"""Assistants, their versions, and what their graphs look like."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

from fastapi import Response
from pydantic import ConfigDict, Field

from perdure._api.graph import AnyGraph
from perdure._model import labels
from perdure._model.secrets import without_secrets
from perdure._threads import run_requests
from perdure._threads.plain_json import plain
from perdure.server import headers, views, wire
from perdure.server.bounds import Items
from perdure.server.errors import Refused
from perdure.server.failures import logger
from perdure.server.routes import threads
from perdure.server.routes.common import (
    MAX_OFFSET,
    Access,
    Api,
    Body,
    Id,
    IfExists,
    Limit,
    Metadata,
    Offset,
    Page,
    new_router,
    nothing,
    paged,
    reply,
)
from perdure.server.tables.assistants import Assistant
from perdure.server.thread_search import Search
from perdure.server.wire import Json

router = new_router("Assistants")


class Config(Body):
    model_config = ConfigDict(extra="allow")

    tags: Items[str] | None = None
    recursion_limit: Annotated[int, Field(ge=1, le=MAX_OFFSET)] | None = None
    max_concurrency: Annotated[int, Field(ge=1, le=100_000)] | None = None
    run_name: str | None = None
    metadata: Metadata | None = None
    configurable: Json | None = None


class AssistantChange(Body):
    graph_id: str | None = None
    name: str | None = None
    description: str | None = None
    config: Config | None = None
    context: Json | None = None
    metadata: Metadata = Field(default_factory=dict)


class NewAssistant(AssistantChange):
    graph_id: str
    assistant_id: UUID | None = None
    if_exists: IfExists = "raise"


class AssistantFilter(Body):
    graph_id: str | None = None
    name: str | None = None
    metadata: Metadata = Field(default_factory=dict)


class AssistantSearch(AssistantFilter, Page):
    sort_by: Literal["assistant_id", "graph_id", "name", "created_at", "updated_at"] = "created_at"


class VersionSearch(Body):
    metadata: Metadata | None = None
    limit: Limit = 10
    offset: Offset = 0


class Version(Body):
    version: Annotated[int, Field(ge=1, le=MAX_OFFSET)]


def _shown(api: Access, one: Assistant) -> Json:
    body = dict(one.body)
    if one.owner is None and not api.reader.operator:  # the operator's, which all may read
        body |= {key: without_secrets(body[key]) for key in ("config", "context")}
    times = {key: wire.moment(getattr(one, key)) for key in ("created_at", "updated_at")}
    return {"assistant_id": one.assistant_id, "version": one.version, **body, **times}


def _checked(api: Access, fields: Json, value: Json) -> Json:
    """`fields`, with what the request and its handler have put in `value`."""
    body = {
        key: old if value.get(key) is None else plain(value[key]) for key, old in fields.items()
    }
    if body["graph_id"] not in api.backend.project.graphs:
        raise api.not_served("Graph", body["graph_id"])
    return body


async def _as_it_is_now(api: Access, id: str) -> Response:
    found = await to_thread(api.backend.assistants.get, id)
    return reply(found and _shown(api, found))


@router.post("/assistants")
async def create_assistant(api: Api, given: NewAssistant) -> Response:
    id, table = given.assistant_id or uuid4(), api.backend.assistants
    fields: Json = {"graph_id": "", "name": "Untitled", "description": None}
    fields |= {"config": {}, "context": {}, "metadata": {}}
    value = {**fields, **given.model_dump(exclude_unset=True), "assistant_id": id}
    await api.caller.may("assistants", "create", value)
    if await to_thread(table.create, str(id), api.caller.identity, _checked(api, fields, value)):
        return await _as_it_is_now(api, str(id))
    if given.if_exists == "raise":
        raise Refused(409, f"Assistant {id} exists already.")
    return await get_assistant(api, str(id))


async def matching(api: Access, given: AssistantFilter) -> list[Json]:
    grant = await api.caller.may("assistants", "search", value := given.model_dump())
    wanted, backend = labels.within(value["metadata"]), api.backend
    return [
        _shown(api, one)
        for one in await to_thread(backend.assistants.all, grant.owner)
        if (
            one.body["graph_id"] in backend.project.graphs
            if one.is_built_in
            else grant.covers(one.owner, one.body["metadata"])
        )
        and value["graph_id"] in (None, one.body["graph_id"])
        and (value["name"] or "").casefold() in one.body["name"].casefold()
        and wanted <= labels.of(one.body["metadata"])
    ]


@router.post("/assistants/search")
async def search_assistants(api: Api, given: AssistantSearch) -> Response:
    return paged(await matching(api, given), given, given.sort_by)


@router.post("/assistants/count")
async def count_assistants(api: Api, given: AssistantFilter) -> Response:
    return reply(len(await matching(api, given)))


@router.get("/assistants/{assistant_id}")
async def get_assistant(api: Api, assistant_id: Id) -> Response:
    return reply(_shown(api, await api.assistant(assistant_id)))


@router.patch("/assistants/{assistant_id}")
async def update_assistant(api: Api, assistant_id: Id, given: AssistantChange) -> Response:
    """Makes a new version. `metadata` is merged, and other fields are replaced."""
    while True:
        value = {"metadata": {}, **given.model_dump(exclude_unset=True)}
        old = await api.assistant(assistant_id, "update", value)
        value["metadata"] = {**old.body["metadata"], **value["metadata"]}
        body = _checked(api, old.body, value)
        if old.is_built_in and body["graph_id"] != old.body["graph_id"]:
            raise Refused(409, "A graph's own assistant keeps its graph. Create another one.")
        if await to_thread(api.backend.assistants.revise, old, body):
            return await _as_it_is_now(api, old.assistant_id)


@router.delete("/assistants/{assistant_id}", status_code=204)
async def delete_assistant(api: Api, assistant_id: Id, delete_threads: bool = False) -> Response:
    """With its versions and its crons."""
    found = await api.assistant(assistant_id, "delete")
    if found.is_built_in:
        raise Refused(409, "A graph's own assistant lasts for as long as the graph is served.")
    if delete_threads:
        search = Search(labels.within({"assistant_id": found.assistant_id}))
        its = await to_thread(search.find, api.backend.queue, "created_at", False, MAX_OFFSET, 0)
        for thread in await threads.permitted(api, [one.thread_id for one in its], "delete"):
            await threads.remove(api, thread)
    await to_thread(api.backend.assistants.delete, found.assistant_id)
    return nothing()


@router.post("/assistants/{assistant_id}/versions")
async def list_versions(api: Api, assistant_id: Id, given: VersionSearch | None = None) -> Response:
    found, given = await api.assistant(assistant_id), given or VersionSearch()
    versions = await to_thread(api.backend.assistants.versions, found.assistant_id)
    wanted = labels.within(given.metadata)
    kept = [_shown(api, one) for one in versions if wanted <= labels.of(one.body["metadata"])]
    return reply(kept[given.offset : given.offset + given.limit])


@router.post("/assistants/{assistant_id}/latest")
async def choose_version(api: Api, assistant_id: Id, given: Version) -> Response:
    found = await api.assistant(assistant_id, "update", {"version": given.version, "metadata": {}})
    if not await to_thread(api.backend.assistants.choose, found.assistant_id, given.version):
        raise Refused(404, f"Assistant {assistant_id!r} has no version {given.version}.")
    return await _as_it_is_now(api, found.assistant_id)


@asynccontextmanager
async def graph_of(api: Access, found: Assistant) -> AsyncIterator[tuple[str, AnyGraph]]:
    graph_id = _checked(api, found.body, {})["graph_id"]
    request = headers.added({"user": api.caller.user}, api.headers)
    order = run_requests.on_assistant(request, found.body)
    config = run_requests.config_of(order, assistant_id=found.assistant_id, graph_id=graph_id)
    served = api.backend.project.graphs[graph_id]
    async with views.made(api.backend, served, config, "assistants.read") as graph:
        yield graph_id, graph


def _schemas(graph_id: str, graph: AnyGraph) -> Json:
    def state() -> Json:
        from perdure._api.describing import schemas  # type: ignore[attr-defined]

        keys = graph.stream_channels_list
        if not hasattr(graph, "builder") or graph._plan.state.bare:
            return graph.get_output_jsonschema()
        fields = {key: (graph.channels[key].ValueType, None) for key in keys}
        return schemas.json_of(schemas.model_with(f"{graph.name}State", fields))

    context = if_possible(graph.get_context_jsonschema)
    return {
        "graph_id": graph_id,
        "input_schema": if_possible(graph.get_input_jsonschema),
        "output_schema": if_possible(graph.get_output_jsonschema),
        "state_schema": if_possible(state),
        "config_schema": context or {},
        "context_schema": context,
    }


def if_possible(schema: Callable[[], Any]) -> Any:
    try:
        return schema()
    except Exception as error:  # not every Python type has a JSON Schema
        logger.debug("A schema is left out: %s", error)
        return None


@router.get("/assistants/{assistant_id}/graph")
async def draw_graph(api: Api, assistant_id: Id, xray: int | bool = False) -> Response:
    async with graph_of(api, await api.assistant(assistant_id)) as (_, graph):
        return reply(await to_thread(lambda: graph.get_graph(xray=xray).to_json()))


@router.get("/assistants/{assistant_id}/schemas")
async def get_schemas(api: Api, assistant_id: Id) -> Response:
    async with graph_of(api, await api.assistant(assistant_id)) as (graph_id, graph):
        return reply(await to_thread(_schemas, graph_id, graph))


@router.get("/assistants/{assistant_id}/subgraphs")
async def list_subgraphs(api: Api, assistant_id: Id, recurse: bool = False) -> Response:
    return await get_subgraph(api, assistant_id, "", recurse)


@router.get("/assistants/{assistant_id}/subgraphs/{namespace}")
async def get_subgraph(
    api: Api, assistant_id: Id, namespace: Id, recurse: bool = False
) -> Response:
    async with graph_of(api, await api.assistant(assistant_id)) as (graph_id, graph):
        found = graph.get_subgraphs(
            namespace=namespace or None, recurse=recurse or "|" in namespace
        )
        return reply(await to_thread(lambda: {ns: _schemas(graph_id, one) for ns, one in found}))
