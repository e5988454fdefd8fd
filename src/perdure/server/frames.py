"""Turns the engine's stream into the events that clients know."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from perdure._drive.stream_buffers import Chunk
from perdure._model.config import COORDINATES
from perdure._model.constants import CONF


def engine_modes(asked: Sequence[str]) -> list[str]:
    modes = ("messages" if mode == "messages-tuple" else mode for mode in asked)
    return [mode for mode in dict.fromkeys(modes) if mode != "events"]


def mode_of(name: str) -> str:
    """The stream mode that an event belongs to."""
    base = name.partition("|")[0]
    return "messages-tuple" if base == "messages" else base.partition("/")[0]


class Frames:
    def __init__(self, asked: Sequence[str]) -> None:
        self._asked = asked
        self._messages: dict[str, Any] = {}  # as far as each has come

    def of(self, chunk: Chunk) -> Iterator[tuple[str, Any]]:
        ns, mode, payload = chunk
        suffix = "".join(f"|{part}" for part in ns)
        if mode == "messages":
            if "messages-tuple" in self._asked:
                yield mode + suffix, payload
            if "messages" in self._asked:
                yield from ((name + suffix, data) for name, data in self._whole(*payload))
        elif mode == "checkpoints":
            yield mode + suffix, _checkpoint(payload)
        elif mode == "debug" and payload["type"] == "checkpoint":
            yield mode + suffix, {**payload, "payload": _checkpoint(payload["payload"])}
        else:
            yield mode + suffix, payload

    def _whole(self, message: Any, metadata: Any) -> Iterator[tuple[str, Any]]:
        from langchain_core.messages import BaseMessageChunk, message_chunk_to_message

        before = self._messages.get(message.id)
        if before is None:
            yield "messages/metadata", {message.id: {"metadata": metadata}}
        partial = isinstance(message, BaseMessageChunk)
        whole = before + message if partial and isinstance(before, BaseMessageChunk) else message
        self._messages[message.id] = whole
        yield f"messages/{'partial' if partial else 'complete'}", [message_chunk_to_message(whole)]


def _checkpoint(payload: dict[str, Any]) -> dict[str, Any]:
    """Its configs say where it is, and leave out the rest, which may be credentials."""
    shown = dict(payload)
    for key, short in (("config", "checkpoint"), ("parent_config", "parent_checkpoint")):
        given = payload[key] and payload[key][CONF]
        shown[short] = given and {name: given[name] for name in COORDINATES if name in given}
        shown[key] = given and {CONF: shown[short]}
    return shown
