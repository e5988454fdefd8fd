"""From a request for a run to the queue, if its caller is entitled to it."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple
from uuid import uuid4

from pydantic import Field, TypeAdapter, field_validator

from perdure._core import access
from perdure._model.constants import CONF
from perdure._storage.catalog import ThreadEntry
from perdure._storage.queue.adding import Draft
from perdure._threads import continuing, run_requests
from perdure._threads.plain_json import plain
from perdure.server import headers
from perdure.server.auth import Grant, as_uuid
from perdure.server.backend import FindAssistant
from perdure.server.bounds import Items
from perdure.server.errors import Refused
from perdure.server.routes import threads
from perdure.server.routes.assistants import Config
from perdure.server.routes.common import Access, Body, Metadata, NewId
from perdure.server.routes.state import Command, Located
from perdure.server.tables.assistants import Assistant
from perdure.server.wire import Json

Mode = Literal[
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "tools",
    "events",
]
Breakpoints = Literal["*"] | Items[str]

_KWARGS = ("input", "command", "config", "context")  # what a handler sees, and may change
_NEW_ID = TypeAdapter(NewId)


class RunOptions(Body):
    """What a run and a cron have in common."""

    input: Any = None
    metadata: Metadata = Field(default_factory=dict)
    config: Config | None = None
    context: Json | None = None
    interrupt_before: Breakpoints | None = None
    interrupt_after: Breakpoints | None = None
    durability: Literal["sync", "async", "exit"] | None = None
    checkpoint_during: bool | None = None
    stream_mode: Mode | Items[Mode] = "values"
    stream_subgraphs: bool = False
    webhook: str | None = None
    multitask_strategy: Literal["enqueue", "reject", "interrupt", "rollback"] = "enqueue"

    @field_validator("stream_mode")
    @classmethod
    def _none_means_values(cls, modes: Any) -> Any:
        return modes or "values"


class NewRun(RunOptions, Located):
    assistant_id: str
    command: Command | None = None
    checkpoint_seen: str | None = Field(
        None, description="It is refused unless the thread still stands there."
    )
    after_seconds: Annotated[float, Field(ge=0, le=10**9)] = 0
    if_not_exists: Literal["reject", "create"] = "reject"
    on_completion: Literal["delete", "keep"] = "delete"
    on_disconnect: Literal["continue", "cancel"] = "continue"


class BatchedRun(NewRun):
    thread_id: NewId | None = None


_AS_GIVEN = {*NewRun.model_fields} - {"assistant_id", "checkpoint", "checkpoint_id", "input"}


class Order(NamedTuple):
    """A run that its caller is entitled to."""

    run_id: str
    request: Json
    assistant: Assistant | str  # a graph's own needs no check, so `submit` reads it by its id
    thread_id: str | None
    thread: ThreadEntry | None = None  # unless the caller is only its guest


def request_of(api: Access, given: RunOptions) -> Json:
    request = given.model_dump(mode="json", include=_AS_GIVEN, exclude_unset=True)
    request |= {"input": given.input, "metadata": dict(given.metadata)}
    modes = given.stream_mode
    request["stream_mode"] = [modes] if isinstance(modes, str) else list(dict.fromkeys(modes))
    if (during := request.pop("checkpoint_during", None)) is not None:
        request.setdefault("durability", "async" if during else "exit")
    if given.webhook is not None and not api.settings.allowed_urls.allows(given.webhook):
        raise Refused(422, "This server may not call that webhook. See its --allow-url option.")
    if api.caller.user is not None:
        request["user"] = plain(dict(api.caller.user))
    return request


async def authorize(
    api: Access, request: Json, assistant_id: str, thread_id: str | None, run_id: str
) -> Grant:
    """Ask the `create_run` handler, and take what it changes into `request`."""
    if api.caller.user is None:
        return Grant()
    kwargs = {key: request.get(key) for key in _KWARGS}
    kwargs["config"] = {CONF: {}, **(kwargs["config"] or {})}
    ids = {"assistant_id": assistant_id, "thread_id": thread_id, "run_id": run_id}
    value: Json = {
        **{key: as_uuid(id) for key, id in ids.items()},
        "status": "pending",
        "metadata": request["metadata"],
        "multitask_strategy": request.get("multitask_strategy", "enqueue"),
        "if_not_exists": request.get("if_not_exists", "reject"),
        "after_seconds": request.get("after_seconds", 0),
        "kwargs": kwargs,
    }
    grant = await api.caller.may("threads", "create_run", value)
    changed = {key: value["kwargs"].get(key) for key in _KWARGS}
    request |= plain({**changed, "metadata": value["metadata"]})
    request["preauthorized"] = grant.owner is None
    return grant


async def order_of(
    api: Access, given: NewRun, thread_id: str | None, run_id: str | None = None
) -> Order:
    if given.command is not None and given.input:
        raise Refused(422, "Give a run either `input` or `command`, and not both.")
    request, run_id = headers.added(request_of(api, given), api.headers), run_id or str(uuid4())
    located = (given.config and given.config.configurable) or {}
    older = {k: v for k in ("checkpoint_id", "checkpoint_ns") if type(v := located.get(k)) is str}
    if at := given.at() or (older if older.get("checkpoint_id") else None):
        request["checkpoint"] = at
    if thread_id is not None and (as_guest := await _as_guest(api, request, thread_id)):
        return as_guest
    is_graph = given.assistant_id in api.backend.project.graphs
    id = api.assistant_id(given.assistant_id)
    assistant = id if is_graph else await api.assistant(id, "use")
    grant = await authorize(api, request, id, thread_id, run_id)
    thread = None if thread_id is None else await _thread(api, thread_id, request, grant)
    return Order(run_id, request, assistant, thread_id, thread)


async def _thread(api: Access, thread_id: str, request: Json, grant: Grant) -> ThreadEntry:
    creates = request.get("if_not_exists") == "create"
    if creates and not await to_thread(api.backend.catalog.get, thread_id):
        try:
            _NEW_ID.validate_python(thread_id)
        except ValueError:
            raise Refused(422, "A thread's id may have 512 characters.") from None
        await threads.create(api, thread_id, request["metadata"] if grant.labels else {})
    return await api.granted_thread(thread_id, grant)


async def _as_guest(api: Access, request: Json, thread_id: str) -> Order | None:
    """Where no handler decides, a user may answer another's interrupt that names them.

    The run then has the thread's own assistant and config, and tells the guest nothing.
    """
    backend, command, caller = api.backend, request.get("command") or {}, api.caller
    if "resume" not in command or caller.user is None or caller.handler("threads", "create_run"):
        return None
    thread = await to_thread(backend.catalog.get, thread_id)
    if thread is None or access.is_theirs(caller.identity, thread.owner):
        return None
    if (served := backend.served_for(thread)) is None:
        return None
    try:
        await to_thread(
            continuing.check_guest, backend.log, thread, caller.identity, command["resume"]
        )
    except PermissionError:
        return None
    last = await to_thread(backend.last_run, thread_id)
    assistant = await to_thread(backend.assistants.get, last.assistant_id) if last else None
    own = await to_thread(backend.last_request, thread_id)
    own["user"] = {"identity": thread.owner} if thread.owner else None
    answer = {"command": {"resume": command["resume"]}, "guest": caller.identity}
    return Order(str(uuid4()), own | answer, assistant or api.assistant_id(served.id), thread_id)


async def start(api: Access, given: NewRun, thread_id: str | None) -> Draft:
    return (await submit(api, [await order_of(api, given, thread_id)]))[0]


async def submit(api: Access, orders: list[Order]) -> Sequence[Draft]:
    try:
        queued = await api.backend.enqueue(lambda find: [_draft(api, one, find) for one in orders])
    except PermissionError as error:
        if error.errno is not None:
            raise
        raise Refused(403, f"PermissionError: {error}") from None
    for order, draft in zip(orders, queued, strict=True):
        used = {"graph_id": draft.run.graph_id, "assistant_id": draft.run.assistant_id}
        if order.thread is not None and not used.items() <= order.thread.metadata.items():
            await to_thread(api.backend.catalog.update, order.thread, used)
    return queued


def _draft(api: Access, order: Order, find: FindAssistant) -> Draft:
    backend, (run_id, request, given, thread_id, thread) = api.backend, order
    if (assistant := find(given) if isinstance(given, str) else given) is None:
        raise api.not_served("Assistant", str(given))
    if thread is not None and request["input"] is None:
        last = backend.last_request(thread.thread_id)
        request = request | run_requests.carried_over(request, last, assistant.body)
    return backend.draft(assistant, request, thread_id, run_id)
