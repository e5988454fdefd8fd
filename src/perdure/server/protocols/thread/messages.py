"""A model's chunks as the protocol's messages, which are made of blocks that open and close."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from perdure.server.wire import Json

_WRITTEN = {"text": "text", "reasoning": "reasoning", "tool_call_chunk": "args"}  # what grows
_DELTAS = {"text": "text-delta", "reasoning": "reasoning-delta"}
_UNNAMED = "lc_run-"  # begins the id that LangChain gives a chunk that has none


class Messages:
    """Those of one run. One that a crash or an error cuts short is never finished."""

    def __init__(self) -> None:
        self._open: dict[str, _Message] = {}
        self._finished: set[str] = set()
        self._named: dict[Any, str] = {}  # by task, the last that its provider gave an id
        self._aliases: dict[str, str] = {}

    def of(self, chunk: Json, metadata: Json) -> Iterator[Json]:
        """Other messages than a model's reach clients with the state."""
        if chunk["type"] not in ("ai", "AIMessageChunk"):
            return
        id = self._id_of(chunk["id"], metadata.get("langgraph_checkpoint_ns"))
        if id in self._finished:
            return
        events: list[Json] = []
        if id not in self._open:
            self._open[id] = _Message()
            events.append({"event": "message-start", "role": "ai", "id": id})
        events += self._open[id].add(chunk)
        if chunk["type"] == "ai" or chunk.get("chunk_position") == "last":
            self._finished.add(id)
            events += self._open.pop(id).finish()
        yield from ({**event, "run_id": id} for event in events)  # parallel ones interleave

    def _id_of(self, id: str, task: Any) -> str:
        """Some providers name only some chunks of a message."""
        if not id.startswith(_UNNAMED):
            self._named[task] = id
            return id
        named = self._named.get(task, id)
        return self._aliases.setdefault(id, named if named in self._open else id)


class _Message:
    def __init__(self) -> None:
        self._blocks: dict[Any, tuple[int, Json, list[str]]] = {}
        self._usage: Any = None
        self._reason: Any = None

    def add(self, chunk: Json) -> Iterator[Json]:
        from langchain_core.messages.ai import add_usage

        if usage := chunk.get("usage_metadata"):
            self._usage = add_usage(self._usage, usage)
        about = chunk.get("response_metadata") or {}
        self._reason = about.get("finish_reason") or about.get("stop_reason") or self._reason
        for block in _blocks_in(chunk):
            yield from self._grow(block)

    def _grow(self, block: Json) -> Iterator[Json]:
        kind, place = block["type"], block.get("index")
        field = _WRITTEN.get(kind)
        key = (kind, place if place is not None or kind in _DELTAS else object())
        if key not in self._blocks:
            start = {**block, field: ""} if field else block
            self._blocks[key] = (len(self._blocks), dict(start), [])
            yield {"event": "content-block-start", "index": self._blocks[key][0], "content": start}
        index, whole, parts = self._blocks[key]
        whole |= {name: value for name, value in block.items() if value and not whole.get(name)}
        if field and (part := block.get(field)):
            parts.append(part)
            delta = {"type": _DELTAS.get(kind, "tool-call-delta"), field: part}
            yield {"event": "content-block-delta", "index": index, "delta": delta}

    def finish(self) -> Iterator[Json]:
        for index, block, parts in self._blocks.values():
            if field := _WRITTEN.get(block["type"]):
                block[field] = "".join(parts)
            content = _call(block) if block["type"] == "tool_call_chunk" else block
            yield {"event": "content-block-finish", "index": index, "content": content}
        ending = {"usage": self._usage, "finish_reason": self._reason}
        yield {"event": "message-finish", **{key: value for key, value in ending.items() if value}}


def _blocks_in(chunk: Json) -> Iterator[Json]:
    """LangChain knows each provider's blocks. Calls are apart, since it would parse half of one."""
    content = chunk["content"]
    if isinstance(content, str) and not chunk.get("additional_kwargs"):
        yield from [{"type": "text", "text": content}] if content else ()
    else:
        from langchain_core.messages import AIMessageChunk

        fields: Json = {
            key: chunk.get(key) or {} for key in ("additional_kwargs", "response_metadata")
        }
        blocks: Any = AIMessageChunk(content=content, **fields).content_blocks
        calls = ("tool_call", "tool_call_chunk", "invalid_tool_call")
        yield from (block for block in blocks if block["type"] not in calls)
    if chunk["type"] == "ai":
        yield from ({**call, "type": "tool_call"} for call in chunk.get("tool_calls") or ())
    yield from ({**call, "type": "tool_call_chunk"} for call in chunk.get("tool_call_chunks") or ())


def _call(block: Json) -> Json:
    named = {"id": block.get("id"), "name": block.get("name")}
    try:
        args = json.loads(block["args"] or "{}")
    except (ValueError, RecursionError):
        args = None
    if isinstance(args, dict):
        return {"type": "tool_call", **named, "args": args}
    error = "The arguments are no JSON object."
    return {"type": "invalid_tool_call", **named, "args": block["args"], "error": error}
