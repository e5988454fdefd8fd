"""The tools that a caller is offered, and what a job's ending is as a tool's result."""

from __future__ import annotations

import re
from typing import Any

from mcp import types

from perdure._model.json_schemas import misfits
from perdure.server import wire
from perdure.server.errors import Refused
from perdure.server.protocols.jobs import Job, Standing
from perdure.server.protocols.offers import Offer, reply_in
from perdure.server.routes import assistants
from perdure.server.routes.common import Access
from perdure.server.wire import Json

THREAD = "thread_id"

_THREAD = {
    "type": "string",
    "description": "Optional. A new UUID names this call, so that perdure_resume can pick it up if "
    "the connection breaks. That of an earlier call continues its conversation.",
}
_OF_THREAD = {THREAD: {"type": "string", "description": "That of the call."}}
_ANSWERS = {"type": "object", "description": "The user's answer to each question, by its id."}

RESUME = types.Tool(
    name="perdure_resume",
    description="Gets the result of the last call on a thread, after its connection broke or to "
    "answer its questions. It never runs the call a second time.",
    input_schema={
        "type": "object",
        "properties": {**_OF_THREAD, "answers": _ANSWERS},
        "required": [THREAD],
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(idempotent_hint=True),
)
CANCEL = types.Tool(
    name="perdure_cancel",
    description="Stops the last call on a thread, and withdraws its questions.",
    input_schema={"type": "object", "properties": _OF_THREAD, "required": [THREAD]},
)


async def assistants_by_name(api: Access) -> dict[str, str]:
    """A graph's own goes by the graph's id. Others, whose names may repeat, also by their own."""
    graphs = api.backend.project.graphs
    named = {_name(graph_id): api.assistant_id(graph_id) for graph_id in graphs}
    try:
        found = await assistants.matching(api, assistants.AssistantFilter())
    except Refused as refusal:
        if refusal.status != 403:
            raise
        found = []
    built_in = set(named.values())
    for one in found:
        if (id := one["assistant_id"]) not in built_in and one["graph_id"] in graphs:
            named.setdefault(f"{_name(one['name']):.55}_{id[-8:]}", id)
    return {name: id for name, id in named.items() if name not in (RESUME.name, CANCEL.name)}


def _name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text, flags=re.ASCII)[:64]


def tool_of(name: str, offer: Offer) -> types.Tool:
    input = offer.input if offer.fields is not None else _wrapped("input", offer.input)
    input = {**input, "properties": {THREAD: _THREAD, **input.get("properties", {})}}
    return types.Tool(
        name=name, description=offer.description, input_schema=input, output_schema=_output(offer)
    )


def input_in(offer: Offer, arguments: Json) -> tuple[Any, Any]:
    """The graph's input, and the id of the thread if the caller names one."""
    rest = dict(arguments)
    thread_id = None if THREAD in (offer.fields or ()) else rest.pop(THREAD, None)
    if offer.fields is None and (rest.keys() != {"input"} or rest["input"] is None):
        raise Refused(422, f"{offer.name} takes one value, as the argument 'input'.")
    offer.check(input := rest["input"] if offer.fields is None else rest)
    if not isinstance(thread_id, str | None):
        raise Refused(422, f"{THREAD} must be text, such as a UUID.")
    return input, thread_id


def _wrapped(name: str, schema: Json) -> Json:
    inner = dict(schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    return {"type": "object", "properties": {name: inner}, "required": [name], **definitions}


def _output(offer: Offer) -> Json:
    """No key is required, since a run need not write them all."""
    schema = offer.output if "properties" in offer.output else _wrapped("result", offer.output)
    return {key: value for key, value in schema.items() if key != "required"}


def result_of(job: Job, offer: Offer, output: Any) -> types.CallToolResult:
    """Nothing holds a graph to its annotations, but clients fail a result that strays from them."""
    schema = _output(offer)
    data = output if "properties" in offer.output else {"result": output}
    whole = data if isinstance(data, dict) else {}
    fitting = {key: value for key, value in whole.items() if not misfits(schema, {key: value})}
    content = [_content(block) for block in reply_in(output)]
    if not content or fitting != data:
        content.append(_text(wire.text(output)))
    return types.CallToolResult(content=content, structured_content=fitting, _meta=_about(job))


def unfinished(job: Job, standing: Standing, can_elicit: bool) -> types.CallToolResult:
    """An error also if it only waits, so that no program takes it for a result."""
    about = _about(job, standing.state)
    if standing.state != "asking":
        return failure(standing.error or "The call was cancelled.", about)
    about["questions"] = [question.shown() for question in standing.questions]
    arguments: Json = {THREAD: job.thread_id}
    if not can_elicit:
        arguments["answers"] = {question.id: "<answer>" for question in standing.questions}
    how = "To ask the user again," if can_elicit else "Ask the user, and then"
    said = (
        f"The call has not finished. It waits for an answer to: {wire.text(about['questions'])}\n"
        f"{how} call {RESUME.name} with {wire.text(arguments)}."
    )
    return failure(
        f"The answer was refused. {standing.error}\n{said}" if standing.error else said, about
    )


def failure(text: str, about: Json | None = None) -> types.CallToolResult:
    return types.CallToolResult(content=[_text(text)], is_error=True, _meta=about)


def cancelled(job: Job, standing: Standing) -> types.CallToolResult:
    said = f"The call is {standing.state}."
    return types.CallToolResult(content=[_text(said)], _meta=_about(job, standing.state))


def _about(job: Job, state: str = "completed") -> Json:
    return {THREAD: job.thread_id, "status": state}


def _text(text: str) -> types.ContentBlock:
    return types.TextContent(text=text)


def _content(block: Json) -> types.ContentBlock:
    kind, mime_type = block["type"], block.get("mime_type") or "application/octet-stream"
    if "text" in block:
        return _text(block["text"])
    if "base64" in block and kind in ("image", "audio"):
        media = types.ImageContent if kind == "image" else types.AudioContent
        return media(data=block["base64"], mime_type=mime_type)
    if "base64" in block:
        uri = f"perdure:{kind}"
        file = types.BlobResourceContents(uri=uri, blob=block["base64"], mime_type=mime_type)
        return types.EmbeddedResource(resource=file)
    return _text(wire.text(block))
