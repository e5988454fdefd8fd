"""What the routes share: strict JSON in and out, and resources as the caller may see them."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from perdure._model.snapshots import StateSnapshot
from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.runs import QueuedRun
from perdure._threads.plain_json import dumps
from perdure.server import headers, views, wire
from perdure.server.auth import Caller, Grant, as_uuid
from perdure.server.backend import Backend
from perdure.server.bounds import Bounded, Items, checked_size
from perdure.server.errors import Refused, not_found
from perdure.server.failures import ErrorMask, Reader
from perdure.server.settings import MAX_METADATA, MAX_PAGE, Settings
from perdure.server.tables.assistants import Assistant, id_of_graph
from perdure.server.wire import Json

T = TypeVar("T")

MAX_OFFSET = 2**31 - 1


def _small(metadata: Json) -> Json:
    if len(dumps(metadata)) > MAX_METADATA:
        raise ValueError(f"metadata may take {MAX_METADATA:,} bytes as JSON")
    return metadata


def _indexable(id: str) -> str:
    if len(id.encode()) + 4 * sum(map(id.count, "\0\x1b")) > 2048 or id in (".", ".."):
        raise ValueError("it cannot be an id")
    return id


def listed(given: Any) -> Any:
    """A list in a query comes as repeated keys, joined by commas, or as JSON."""
    parts = (part.strip(' []"') for one in given or () for part in one.split(","))
    return checked_size([part for part in parts if part], MAX_PAGE)


Id = Annotated[str, AfterValidator(unquote)]  # in a path
NewId = Annotated[str, Field(min_length=1, max_length=512), AfterValidator(_indexable)]
Metadata = Annotated[Json, AfterValidator(_small)]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE)]
Offset = Annotated[int, Field(ge=0, le=MAX_OFFSET)]
Listed = Annotated[list[T] | None, Query(max_length=MAX_PAGE), BeforeValidator(listed)]
Names = Listed[str]
IfExists = Literal["raise", "do_nothing"]


class Body(Bounded):
    """A null counts as left out, as JavaScript clients mean it."""

    def __init__(self, /, **given: Any) -> None:
        keeps = getattr(type(self), "NULLABLE", ())
        super().__init__(**{k: v for k, v in given.items() if v is not None or k in keeps})


class Page(Body):
    limit: Limit = 10
    offset: Offset = 0
    sort_order: Literal["asc", "desc"] = "desc"
    select: Items[str] | None = None


def json_of(request: Request, body: bytes, *other_types: str) -> Any:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json" and kind not in other_types:
        raise Refused(415, "Send the body with Content-Type: application/json.")
    return wire.parse(body)


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def strictly(request: Request) -> Response:
            if body := await request.body():
                request._json = json_of(request, body)
            return await handle(request)

        return strictly


class Problem(BaseModel):
    detail: str


def faults_of(error: RequestValidationError | ValidationError) -> str:
    """Without the input that pydantic quotes, which may be a key."""
    faults = error.errors()[:5]
    return "; ".join(f"{'.'.join(map(str, one['loc'])):.200}: {one['msg']:.500}" for one in faults)


def new_router(tag: str) -> APIRouter:
    """Its routes take only JSON that is within the limits."""
    return APIRouter(tags=[tag], route_class=StrictRoute, responses={"4XX": {"model": Problem}})


def reply(data: Any, headers: Mapping[str, str] | None = None, status: int = 200) -> Response:
    return Response(dumps(data), status, headers, "application/json")


def nothing(status: int = 204) -> Response:
    return Response(status_code=status)


def paged(items: Sequence[Json], page: Page, sort_by: str) -> Response:
    """Sorts all of `items`, and answers with one page."""
    ordered = sorted(items, key=lambda item: item[sort_by] or "", reverse=page.sort_order == "desc")
    end = page.offset + page.limit
    headers = {"X-Pagination-Total": str(len(items))}
    if end < len(items):
        headers["X-Pagination-Next"] = str(end)
    return reply([wire.selected(one, page.select) for one in ordered[page.offset : end]], headers)


def path_of(run: QueuedRun) -> str:
    return f"/threads/{quote(run.thread_id, safe='')}/runs/{run.run_id}"


class Access:
    """The backend, for one caller. What they may not touch is not found."""

    def __init__(self, request: Request) -> None:
        self.caller: Caller = request.scope["caller"]
        self.backend: Backend = request.app.state.backend
        self.settings: Settings = request.app.state.settings
        is_operator = self.caller.user is None
        self.reader = Reader(is_operator, not is_operator or self.settings.auth is not None)
        self.headers = headers.chosen(request.headers, self.backend.project.headers)

    def view(
        self, thread: ThreadEntry, purpose: str = "threads.read"
    ) -> AbstractAsyncContextManager[views.View]:
        return views.opened(self.backend, thread, self.caller.user, purpose, self.headers)

    def mask(self, thread_id: str) -> ErrorMask:
        """For the errors that the thread has stored. Its methods block."""
        return ErrorMask(self.reader, lambda: self.backend.queue.last_failure(thread_id))

    def error_of(self, run: QueuedRun, record: Json | None, is_guest: bool = False) -> Json | None:
        """What is meant for the thread's user may tell a guest of its state. A refusal does not."""
        if record and is_guest and not record.get("refusal"):
            record = {**record, "for_users": None}
        return ErrorMask.of_run(self.reader, run.run_id).record(record)

    async def state(self, thread: ThreadEntry, at: Mapping[str, str]) -> StateSnapshot:
        async with self.view(thread) as view:
            return await to_thread(view.state, at)

    async def thread(self, thread_id: str, verb: str = "read", **value: Any) -> ThreadEntry:
        """`value` is for the handler, which may change the containers in it."""
        grant = await self.caller.may("threads", verb, {"thread_id": as_uuid(thread_id), **value})
        return await self.granted_thread(thread_id, grant)

    async def granted_thread(
        self, thread_id: str, grant: Grant, spent: bool = False
    ) -> ThreadEntry:
        """With `spent`, also one that was made for a single run, which is over."""
        found = await to_thread(self.backend.catalog.get, thread_id)
        if found is None or not grant.covers(found.owner, found.metadata):
            raise not_found("Thread", thread_id)
        if found.temporary and not spent and not found.is_busy and found.status == "new":
            raise not_found("Thread", thread_id)
        return found

    async def run(self, thread_id: str, run_id: str, verb: str = "read", **value: Any) -> QueuedRun:
        given = {"thread_id": as_uuid(thread_id), "run_id": as_uuid(run_id), **value}
        await self.granted_thread(thread_id, await self.caller.may("threads", verb, given), True)
        found = await to_thread(self.backend.queue.get, run_id)
        if found is None or found.thread_id != thread_id:
            raise not_found("Run", run_id)
        return found

    def assistant_id(self, given: str) -> str:
        return id_of_graph(given) if given in self.backend.project.graphs else given

    async def assistant(
        self, given: str, action: str = "read", value: Json | None = None
    ) -> Assistant:
        """By its id, or by the name of its graph. A graph's own is there for all to read."""
        id, value = self.assistant_id(given), {"metadata": {}} if value is None else value
        value["assistant_id"] = as_uuid(id)
        grant = Grant() if action == "use" else await self.caller.may("assistants", action, value)
        found = await to_thread(self.backend.assistants.get, id)
        if found is not None and found.is_built_in and action in ("read", "use"):
            grant = Grant()
        elif found is not None and action == "use":
            grant = await self.caller.may("assistants", "read", value)
        if found is None or not grant.covers(found.owner, found.body["metadata"]):
            raise self.not_served("Assistant", given)
        if action == "use" and found.body["graph_id"] not in self.backend.project.graphs:
            raise self.not_served("Graph", found.body["graph_id"])
        return found

    def not_served(self, kind: str, name: str) -> Refused:
        served = ", ".join(self.backend.project.graphs) or "none"
        return Refused(404, f"{kind} {name!r:.200} not found. The graphs here: {served}.")


async def _access(request: Request) -> Access:
    return Access(request)


Api = Annotated[Access, Depends(_access)]
