"""Talks to one remote agent with the A2A SDK, and says which failures leave a message in doubt."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import httpx
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, ClientFactory
from a2a.helpers import get_data_parts, get_text_parts, new_data_part
from a2a.utils import errors
from langchain_core.tools import ToolException

from perdure._api.effects import effect_key
from perdure._model.ids import digest

Json = dict[str, Any]

_REQUEST = 60.0  # seconds
_LOOKS = (0.05, 2.0)  # seconds between looks at a task, at first and at most
_PASSING = (A2AClientError, errors.InternalError)
_REFUSALS = (
    *(errors.InvalidParamsError, errors.InvalidRequestError, errors.ContentTypeNotSupportedError),
    *(errors.TaskNotFoundError, errors.UnsupportedOperationError, errors.VersionNotSupportedError),
)


@dataclass(frozen=True)
class RemoteAgent:
    url: str
    headers: dict[str, str] = field(repr=False)
    timeout: float
    idempotent: bool

    async def send(self, content: Any, task: Json | None) -> Json:
        """A new task, or the answer to one. `ToolException` proves that it was not taken."""
        part = types.Part(text=content) if isinstance(content, str) else new_data_part(content)
        message = types.Message(message_id=effect_key(), role=types.Role.ROLE_USER, parts=[part])
        if task is not None:
            message.task_id, message.context_id = task["id"], task["context_id"]
        at_once = types.SendMessageConfiguration(return_immediately=True)
        request = types.SendMessageRequest(message=message, configuration=at_once)
        async with self._connected() as client:
            reply = await self._deliver(client, request)
        if reply.HasField("task"):
            return _as_data(reply.task, task["status"] if task else None)
        return {"state": "completed", "told": _told(reply.message.parts)}

    async def _deliver(self, client: Client, request: types.SendMessageRequest) -> Any:
        deadline, is_in_doubt = monotonic() + self.timeout, False
        while True:
            try:
                return [one async for one in client.send_message(request)][-1]
            except _REFUSALS as error:
                if is_in_doubt:
                    raise
                raise ToolException(f"The remote agent refused the message: {error}") from None
            except _PASSING:
                if not self.idempotent or monotonic() >= deadline:
                    raise
            is_in_doubt = True
            await asyncio.sleep(_LOOKS[1])

    async def wait(self, begun: Json) -> Json:
        """The task, once it has ended or asks. The agent may be restarted meanwhile."""
        id, deadline, pause = begun["id"], monotonic() + self.timeout, _LOOKS[0]
        async with self._connected(deadline) as client:
            while monotonic() < deadline:
                try:
                    found = await client.get_task(types.GetTaskRequest(id=id))
                    if (task := _as_data(found, begun["answered"]))["state"] != "working":
                        return task
                except _PASSING:
                    pass
                except errors.A2AError as error:
                    raise ToolException(f"The remote task {id} cannot be read: {error}") from None
                await asyncio.sleep(pause := min(1.5 * pause, _LOOKS[1]))
        raise ToolException(
            f"The remote agent has the task {id}, and has not finished it in {self.timeout:g} "
            "seconds. It may still do so, so do not send it again."
        )

    @asynccontextmanager
    async def _connected(self, deadline: float = 0.0) -> AsyncIterator[Client]:
        async with httpx.AsyncClient(headers=self.headers, timeout=_REQUEST) as http:
            card = await self._card(http, deadline)
            # A card must not send the credentials to another host.
            ours = [one for one in card.supported_interfaces if _site(one.url) == _site(self.url)]
            if not ours:
                raise ToolException("The remote agent's card names only other hosts than its own.")
            card = types.AgentCard(name=card.name, supported_interfaces=ours)
            bindings = ["JSONRPC", "HTTP+JSON"]
            config = ClientConfig(False, httpx_client=http, supported_protocol_bindings=bindings)
            yield ClientFactory(config).create(card)

    async def _card(self, http: httpx.AsyncClient, deadline: float) -> types.AgentCard:
        while True:
            try:
                return await A2ACardResolver(http, self.url).get_agent_card()
            except A2AClientError as error:
                if monotonic() >= deadline:
                    status = getattr(error, "status_code", None)
                    said = f"answers with status {status}" if status else "cannot be reached"
                    raise ToolException(f"The remote agent {said}.") from error
            await asyncio.sleep(_LOOKS[1])


def _site(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _as_data(task: types.Task, answered: str | None) -> Json:
    """A task may show the status that was `answered` for a while, and does not ask anew by that."""
    status = digest(task.status.SerializeToString(deterministic=True).hex())
    state = types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()
    said = task.status.message.parts
    if state == "completed":
        told = _told([part for artifact in task.artifacts for part in artifact.parts] or said)
    else:
        told = "\n".join(get_text_parts(said))
    return {
        "id": task.id,
        "context_id": task.context_id,
        "state": "working"
        if state in ("submitted", "unspecified") or status == answered
        else state,
        "status": status,
        "answered": answered,
        "data": get_data_parts(said),
        "told": told,
    }


def _told(parts: Any) -> str:
    data = [json.dumps(one, ensure_ascii=False) for one in get_data_parts(parts)]
    files = [f"[file {one.url or one.filename}]" for one in parts if one.url or one.raw]
    return "\n".join([*get_text_parts(parts), *data, *files])
