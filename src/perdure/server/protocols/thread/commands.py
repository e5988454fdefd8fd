"""The protocol's commands, which start runs, answer questions and read state."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from perdure._model.errors import UnknownCheckpointError, UnknownInterruptError
from perdure._model.ids import is_interrupt_id
from perdure._model.snapshots import StateSnapshot
from perdure._threads.plain_json import plain
from perdure.server import views
from perdure.server.bounds import Items
from perdure.server.errors import Refused, not_found
from perdure.server.protocols.reading import checked, json_in
from perdure.server.protocols.thread.events import seq_before
from perdure.server.refusals import explained
from perdure.server.routes import accepting
from perdure.server.routes.accepting import NewRun
from perdure.server.routes.common import Access, Api, Body, Id, Limit, reply
from perdure.server.wire import Json

router = APIRouter(include_in_schema=False)

STORED = ["values", "updates", "messages-tuple", "tools", "checkpoints", "tasks", "custom"]

_CODES = {401: "permission_denied", 403: "permission_denied", 501: "not_supported"}
_ELSEWHERE = {
    **dict.fromkeys(
        ("subscription.subscribe", "subscription.unsubscribe", "subscription.reconnect"),
        "Open the thread's /stream/events instead.",
    ),
    "agent.getTree": "The lifecycle channel tells of each subgraph.",
    "input.inject": "Send the message with run.start, which waits for the run that is under way.",
}


class Command(Body):
    id: Annotated[StrictInt, Field(ge=0, lt=2**53)]
    method: str
    params: Json = Field(default_factory=dict)


class Answer(Body):
    NULLABLE: ClassVar = ("response",)

    interrupt_id: str
    response: Any


class Answers(Body):
    responses: Annotated[Items[Answer], Field(min_length=1)]


class StateQuery(Body):
    namespace: Items[str] = Field(default_factory=list)
    keys: Items[str] | None = None
    limit: Limit = 10
    before: str | None = None

    def at(self) -> dict[str, str]:
        return {"checkpoint_ns": "|".join(self.namespace)}


class Fork(Body):
    checkpoint_id: str


@router.post("/threads/{thread_id}/commands")
async def command(request: Request, api: Api, thread_id: Id) -> Response:
    try:
        given = checked(Command, await json_in(request))
    except Refused as refusal:
        return error_reply(None, "invalid_argument", refusal.detail, 400)
    if given.method in _ELSEWHERE:
        said = f"This server has no {given.method}. {_ELSEWHERE[given.method]}"
        return error_reply(given.id, "not_supported", said)
    if given.method not in _COMMANDS:
        said = f"There is no command {given.method!r:.100}. These are: {', '.join(_COMMANDS)}."
        return error_reply(given.id, "unknown_command", said)
    try:
        result = await _COMMANDS[given.method](api, thread_id, given.params)
        run_id = result.get("run_id")
        run = await to_thread(api.backend.queue.get, run_id) if run_id else None
    except UnknownInterruptError as error:
        return error_reply(given.id, "no_such_interrupt", str(error))
    except UnknownCheckpointError as error:
        return error_reply(given.id, "no_such_checkpoint", str(error))
    except Exception as error:
        return refusal_reply(given.id, explained(error))
    # By this, clients tell the new run's questions from the old ones that a stream repeats.
    meta = {"applied_through_seq": seq_before(run)} if run else {}
    return reply({"type": "success", "id": given.id, "result": result, "meta": meta})


def error_reply(id: int | None, code: str, message: str, status: int = 200) -> Response:
    return reply({"type": "error", "id": id, "error": code, "message": message}, status=status)


def refusal_reply(id: int | None, refusal: Refused) -> Response:
    """A command's error comes with 200, unless clients should send it again later."""
    status, is_passing = refusal.status, refusal.status in (429, 503)
    code = _CODES.get(status, "invalid_argument" if status < 429 else "unknown_error")
    response = error_reply(id, code, refusal.detail, status if is_passing or id is None else 200)
    response.headers.update(refusal.headers or {})
    return response


async def _queue(api: Access, thread_id: str, params: Json, **fields: Any) -> Json:
    kept = ("config", "context", "metadata", "multitask_strategy")
    order = {**{key: params.get(key) for key in kept}, **fields}
    run = checked(NewRun, {**order, "stream_mode": STORED, "stream_subgraphs": True})
    return {"run_id": (await accepting.start(api, run, thread_id)).run.run_id}


async def _start(api: Access, thread_id: str, params: Json) -> Json:
    """Its input is never an answer, or a chat message would approve whatever was asked."""
    fields = {key: params.get(key) for key in ("assistant_id", "input")}
    return await _queue(api, thread_id, params, **fields, if_not_exists="create")


async def _go_on(api: Access, thread_id: str, params: Json, **fields: Any) -> Json:
    """With the assistant that the thread had last."""
    backend, missing = api.backend, not_found("Thread", thread_id)
    thread = await to_thread(backend.catalog.get, thread_id)
    served = await to_thread(backend.served_for, thread) if thread else None
    if not served:
        raise missing
    last = await to_thread(backend.last_run, thread_id)
    assistant_id = (last and last.assistant_id) or served.id
    try:
        return await _queue(api, thread_id, params, **fields, assistant_id=assistant_id)
    except Refused as refusal:  # which must not name another user's assistant
        raise (missing if refusal.status == 404 else refusal) from None


async def _respond(api: Access, thread_id: str, params: Json) -> Json:
    given = checked(Answers, params if "responses" in params else {"responses": [params]})
    answers = {one.interrupt_id: one.response for one in given.responses}
    if len(answers) < len(given.responses):
        raise Refused(422, "Two of the responses are for the same interrupt.")
    if strays := [id for id in answers if not is_interrupt_id(id)]:
        # The engine would take such a map for the answer itself.
        said = f"Thread {thread_id!r} has no interrupt {strays[0]!r:.100}. Nothing was changed."
        raise UnknownInterruptError(said, reason="not_pending")
    command = {"resume": answers, "update": params.get("update"), "goto": params.get("goto")}
    return await _go_on(api, thread_id, params, command=command)


async def _fork(api: Access, thread_id: str, params: Json) -> Json:
    at = checked(Fork, params).checkpoint_id
    await api.state(await api.thread(thread_id), {"checkpoint_id": at})  # raises if there is none
    started = await _go_on(api, thread_id, params, input=params.get("input"), checkpoint_id=at)
    return {**started, "thread_id": thread_id}


async def _state(api: Access, thread_id: str, params: Json) -> Json:
    query = checked(StateQuery, params)
    shot = await api.state(await api.thread(thread_id), query.at())
    values, id = plain(shot.values), _id_of(shot)
    if query.keys is not None and isinstance(values, dict):
        values = {key: values[key] for key in query.keys if key in values}
    at = {"checkpoint": {"id": id, "ns": query.at()["checkpoint_ns"]}} if id else {}
    return {"values": values, **at}


async def _checkpoints(api: Access, thread_id: str, params: Json) -> Json:
    query = checked(StateQuery, params)
    async with api.view(await api.thread(thread_id)) as view:
        shots = await to_thread(view.history, query.at(), None, query.before, query.limit)
    return {"checkpoints": [_summary(shot, shot.metadata or {}) for shot in shots]}


def _summary(shot: StateSnapshot, metadata: Any) -> Json:
    step = metadata.get("step")
    return {"id": _id_of(shot), "timestamp": shot.created_at, "step": step, "metadata": metadata}


def _id_of(shot: StateSnapshot) -> str | None:
    return (views.checkpoint_json(shot.config) or {}).get("checkpoint_id")


_COMMANDS: dict[str, Callable[[Access, str, Json], Awaitable[Json]]] = {
    "run.start": _start,
    "input.respond": _respond,
    "state.get": _state,
    "state.listCheckpoints": _checkpoints,
    "state.fork": _fork,
}
