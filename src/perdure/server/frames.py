"""Translates a run's stored events into those that LangGraph's clients know."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from perdure._model.constants import CONF
from perdure._storage.queue.events import Event
from perdure._threads.plain_json import dumps


class Frames:
    """For the `wanted` stream modes. Under "messages" it must see the run from its start."""

    def __init__(self, wanted: Collection[str]) -> None:
        self._wanted = wanted
        self._messages: dict[str, Any] = {}  # as far as each has come

    def of(self, event: Event) -> Iterator[tuple[str, bytes]]:
        """Only the last may do harm when it is sent twice, so that is the one to carry the id."""
        _, mode, data, ns, _ = event
        suffix = "".join(f"|{part}" for part in ns)
        if mode == "messages":
            if "messages" in self._wanted:
                whole = self._whole(*msgspec.json.decode(data))
                yield from ((name, dumps(payload)) for name, payload in whole)  # a subgraph's too
            if "messages-tuple" in self._wanted:
                yield mode + suffix, data
        elif mode.partition("/")[0] in self._wanted:
            yield mode + suffix, _located(mode, data) if mode in ("checkpoints", "debug") else data

    def _whole(self, message: dict[str, Any], metadata: Any) -> Iterator[tuple[str, Any]]:
        from langchain_core.messages import message_chunk_to_message, messages_from_dict

        id, is_part = message["id"], message["type"].endswith("Chunk")
        if id not in self._messages:
            yield "messages/metadata", {id: {"metadata": metadata}}
        if not is_part:
            self._messages[id] = None
            yield "messages/complete", [message]
            return
        (part,) = messages_from_dict([{"type": message["type"], "data": message}])
        before = self._messages.get(id)
        self._messages[id] = whole = part if before is None else before + part
        yield "messages/partial", [message_chunk_to_message(whole)]


def _located(mode: str, data: bytes) -> bytes:
    """Clients find a checkpoint's place under keys of its own too."""
    event = msgspec.json.decode(data)
    if mode == "debug" and event["type"] != "checkpoint":
        return data
    payload = event["payload"] if mode == "debug" else event
    for key, short in (("config", "checkpoint"), ("parent_config", "parent_checkpoint")):
        payload[short] = payload[key] and payload[key][CONF]
    for task in payload["tasks"]:
        if CONF in (inner := task.get("state") or {}):
            task["checkpoint"] = inner[CONF]
    return msgspec.json.encode(event)
