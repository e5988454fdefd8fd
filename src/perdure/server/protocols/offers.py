"""What an assistant takes and gives, as MCP and A2A describe it to strangers."""

from __future__ import annotations

from asyncio import to_thread
from typing import Any, NamedTuple

import msgspec

from perdure._model.json_schemas import misfits
from perdure.server.errors import Refused
from perdure.server.routes import assistants
from perdure.server.routes.common import Access
from perdure.server.wire import Json

# In place of LangChain's, which fills 20 kB and has no place for `role`.
_MESSAGES = {"type": "array", "items": {"type": "object"}}
_PROMPT = {
    "type": "array",
    "description": 'The new messages, such as [{"role": "user", "content": "Hello"}].',
    "items": {"type": "object", "required": ["content"]},
}


class Offer(NamedTuple):
    assistant_id: str
    name: str
    description: str
    input: Json  # schemas
    output: Json

    @property
    def fields(self) -> Json | None:
        """Those of its input. None if that is one plain value."""
        return self.input.get("properties", {}) if self.input.get("type") == "object" else None

    def check(self, input: Any) -> None:
        """A graph would drop an unknown key in silence. It may well do without a required one."""
        if self.fields and isinstance(input, dict) and not self.input.get("additionalProperties"):
            for unknown in input.keys() - self.fields.keys():
                known = ", ".join(self.fields)
                raise Refused(422, f"{self.name} has no input {unknown!r:.100}. It has: {known}.")
        if problems := misfits({**self.input, "required": []}, input):
            raise Refused(422, f"The input does not fit {self.name}. {problems:.1000}")


async def offer_of(api: Access, assistant_id: str) -> Offer:
    found = await api.assistant(assistant_id, "use")
    async with assistants.graph_of(api, found) as (graph_id, graph):
        schemas = (graph.get_input_jsonschema, graph.get_output_jsonschema)
        input, output = [await to_thread(assistants.if_possible, one) or {} for one in schemas]
    name, served = found.body["name"], api.backend.project.graphs[graph_id]
    own = None if found.is_built_in else found.body["description"]
    about = own or served.description or found.body["description"] or f"Runs the graph {graph_id}."
    return Offer(found.assistant_id, name, about, _brief(input, _PROMPT), _brief(output, _MESSAGES))


def _brief(schema: Json, messages: Json) -> Json:
    """With short messages, only the definitions that are used, and no reference at the top."""
    definitions = schema.get("$defs", {})
    schema = {**definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)}
    schema.pop("$defs", None)
    if _holds_messages(schema.get("properties", {}).get("messages")):
        schema["properties"] = {**schema["properties"], "messages": messages}
    used: Json = {}
    while more := {
        name: one
        for name, one in definitions.items()
        if name not in used and f'"#/$defs/{name}"'.encode() in msgspec.json.encode([schema, used])
    }:
        used |= more
    return {**schema, "$defs": used} if used else schema


def _holds_messages(schema: Any) -> bool:
    return b'Message"' in msgspec.json.encode(schema)


def reply_in(output: Any) -> list[Json]:
    """The content blocks of what the graph says last. None are there unless it chats."""
    if isinstance(output, str):
        return [{"type": "text", "text": output}]
    messages = output.get("messages") if isinstance(output, dict) else None
    last = messages[-1] if messages and isinstance(messages, list) else None
    if not (isinstance(last, dict) and last.get("type") == "ai" and "content" in last):
        return []
    return blocks_in(last)


def blocks_in(message: Json) -> list[Json]:
    """Its text and its files, without its reasoning and its tool calls."""
    if isinstance(content := message["content"], str):
        return [{"type": "text", "text": content}] if content else []
    from langchain_core.messages import AIMessage

    about = message.get("response_metadata") or {}
    blocks: Any = AIMessage(content, response_metadata=about).content_blocks
    shown = ("text", "text-plain", "image", "audio", "video", "file")
    return [block for block in blocks if block["type"] in shown]
