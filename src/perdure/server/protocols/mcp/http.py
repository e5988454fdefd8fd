"""MCP's streamable HTTP, on the SDK's transport and with no session in memory.

Before the revision of 2026-07-28, the protocol has a session remember three things. Here each
travels in an id that the client sends back, so any replica takes any request, also after a crash:

- The session's id says whether the client can show forms, and resume a stream.
- An elicitation's id names the job and the question.
- An event's id names the request and the job, for a client that reconnects.
"""

from __future__ import annotations

import asyncio
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import msgspec
from fastapi import Request, Response
from fastapi.sse import format_sse_event
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, is_version_at_least
from pydantic import ValidationError
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from perdure.server import guard, wire
from perdure.server.errors import Refused
from perdure.server.protocols.jobs import Job, Question
from perdure.server.protocols.mcp import server, tools
from perdure.server.protocols.reading import json_in, rpc_refusal
from perdure.server.refusals import explained
from perdure.server.routes.common import Access
from perdure.server.wire import Json

_SESSION = "mcp-session-id"
_FORMS, _RESUMES = "forms", "resumes"
_RETRY = 5000  # milliseconds. Clients try twice, and a server needs some seconds to start.
_LOOK = 0.5  # seconds between looks for an answer that another replica has taken

# By job and question, for the calls of this process that wait for a form.
_replies: WeakValueDictionary[tuple[str, str], asyncio.Future[Refused | None]]
_replies = WeakValueDictionary()


async def respond(request: Request, api: Access) -> Response:
    version = request.headers.get("mcp-protocol-version", HANDSHAKE_PROTOCOL_VERSIONS[0])
    has_handshake, message = version in HANDSHAKE_PROTOCOL_VERSIONS, None
    try:
        if request.method == "POST":
            message = await json_in(request)
        elif request.method == "GET" and has_handshake and "last-event-id" in request.headers:
            message = await _resumed(api, request.headers["last-event-id"])
        else:
            return Response(status_code=405, headers={"Allow": "POST"})
        if has_handshake and isinstance(message, dict) and _is_reply(message):
            await _take(api, message)
            return Response(status_code=202)
    except Refused as refusal:
        return rpc_refusal(refusal)
    return _Exchange(request, api, message, has_handshake)


async def _resumed(api: Access, event_id: str) -> Json:
    """The call that goes on where the broken one was."""
    try:
        request_id, job_id, token = msgspec.json.decode(
            urlsafe_b64decode(event_id), type=tuple[str | int, str, str | int | None]
        )
    except ValueError:
        raise Refused(404, "Last-Event-ID is no event of this server.") from None
    job = await Job.named(api, job_id)
    meta = {} if token is None else {"progressToken": token}
    params = {"name": tools.RESUME.name, "requestState": job.id, "_meta": meta}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def _is_reply(message: Json) -> bool:
    return "method" not in message and "id" in message and bool({"result", "error"} & {*message})


async def _take(api: Access, message: Json) -> None:
    """A form that comes back. Its answer counts, whether or not a call still waits for it."""
    job_id, _, question_id = str(message["id"]).partition("/")
    job, refusal = await Job.named(api, job_id), None
    try:
        with suppress(ValidationError):  # an error is no answer
            reply = types.ElicitResult.model_validate(message.get("result"))
            await server.take(job, {question_id: reply})
    except Exception as error:
        refusal = explained(error)
    waiting = _replies.get((job.id, question_id))
    if waiting is not None and not waiting.done():
        waiting.set_result(refusal)
    elif refusal is not None:
        raise refusal


def _session_for(message: Any) -> str | None:
    try:
        client = types.InitializeRequest.model_validate(message).params
    except ValidationError:
        return None
    traits = {
        _FORMS: server.has_forms(client.capabilities.elicitation),
        # Older clients fail on an event that has only an id.
        _RESUMES: is_version_at_least(client.protocol_version, "2025-11-25"),
    }
    return "-".join([*(name for name, has in traits.items() if has), uuid4().hex])


class _Exchange(Response, server.Connection):
    """One message, and the stream that answers it."""

    def __init__(self, request: Request, api: Access, message: Any, has_handshake: bool) -> None:
        super().__init__()
        self._api, self._message, self._has_handshake = api, message, has_handshake
        self._traits, self._begun = request.headers.get(_SESSION, "").split("-"), asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, body = send, msgspec.json.encode(self._message)
        if scope["method"] == "GET":
            scope = {**scope, "method": "POST", "headers": [*scope["headers"]]}
            headers = MutableHeaders(scope=scope)
            headers["content-type"], headers["accept"] = "application/json", "*/*"
        # The guard has checked the host, the origin and the size.
        manager = StreamableHTTPSessionManager(
            server.server_for(self._api, self), stateless=True, max_request_body_size=2**62
        )
        async with manager.run():
            await manager.handle_request(scope, guard.replaying(body, receive), self._pass_on)

    async def _pass_on(self, message: Message) -> None:
        if message["type"] == "http.response.start" and (session := _session_for(self._message)):
            MutableHeaders(scope=message)[_SESSION] = session
        await self._send(message)
        self._begun.set()

    async def _write(self, **event: Any) -> None:
        await self._begun.wait()
        body = format_sse_event(**event)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def can_elicit(self, context: server.Context) -> bool:
        if self._has_handshake:
            return _FORMS in self._traits
        return super().can_elicit(context)

    async def accepted(self, job: Job) -> None:
        if self._has_handshake and _RESUMES in self._traits:
            token = (self._message["params"].get("_meta") or {}).get("progressToken")
            id = urlsafe_b64encode(msgspec.json.encode([self._message["id"], job.id, token]))
            await self._write(id=id.decode(), retry=_RETRY, data_str="")

    async def ask(self, context: server.Context, job: Job, question: Question) -> None:
        reply = _replies.setdefault((job.id, question.id), asyncio.Future())
        asking = server.elicitation_of(question).model_dump(by_alias=True, exclude_none=True)
        request = {"jsonrpc": "2.0", "id": f"{job.id}/{question.id}", **asking}
        await self._write(event="message", data_str=wire.text(request))
        while not reply.done() and question in (await job.standing()).questions:
            await asyncio.wait([reply], timeout=_LOOK)
        _replies.pop((job.id, question.id), None)
        if reply.done() and (refusal := reply.result()):
            raise refusal
