"""The loop, as a graph without a checkpointer: the model, then its tool calls, and again."""

from __future__ import annotations

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage

from perdure._api.builder import StateGraph
from perdure._langchain.model_call import endings, tool_calls
from perdure._model.constants import END, START
from perdure._model.json_schemas import request_for
from perdure._model.runtime import Runtime
from perdure.server.loop.keys import arguments_of, keys_of
from perdure.server.loop.models import Chat, to_openai
from perdure.server.loop.outbound import Outbound
from perdure.server.loop.schemas import Schemas, Unusable
from perdure.server.loop.shapes import Json, LoopRequest, Status, Tool

_OUTPUT_RETRIES = 2
_TOOLS_AT_ONCE = 16


@dataclass(frozen=True)
class Job:
    request: LoopRequest
    chat: Chat
    outbound: Outbound
    schemas: Schemas


class State(TypedDict, total=False):
    messages: Annotated[list[Json], operator.add]  # the new ones
    seen: Annotated[list[Json], operator.add]  # those and the rejected replies, for the model
    misfits: Annotated[int, operator.add]  # replies that failed the schema
    tries: int  # replies in a row whose calls were all invalid
    steps: Annotated[int, operator.add]
    tool_calls: Annotated[int, operator.add]
    input_tokens: Annotated[int, operator.add]
    output_tokens: Annotated[int, operator.add]
    status: Status  # set when the loop ends
    output: Any
    deferred: list[Json]
    error: Json


async def model(state: State, runtime: Runtime[Job]) -> State:
    request, limits = runtime.context.request, runtime.context.request.limits
    spent = state["input_tokens"] + state["output_tokens"]
    left = None if limits.tokens is None else limits.tokens - spent
    if state["steps"] >= limits.steps:
        return limit_reached("steps", limits.steps)
    if left is not None and left <= 0:
        return limit_reached("tokens", limits.tokens)
    asked = [*_opening(request), *state["seen"]]
    reply, used = await runtime.context.chat.say(asked, left, runtime.stream_writer)
    is_spent = left is not None and used.read + used.written >= left
    is_whole, calls = endings.ending_of(reply) == endings.COMPLETED, tool_calls.all_calls(reply)
    if is_whole and not calls:
        outcome = await _final(runtime.context, to_openai(reply), state["misfits"])
    elif not calls or (is_spent and not is_whole):
        outcome = _unfinished(reply)
    else:
        outcome = _calling(reply, 0 if reply.tool_calls else state.get("tries", 0) + 1)
    return {**outcome, "steps": 1, "input_tokens": used.read, "output_tokens": used.written}


def _calling(reply: AIMessage, tries: int) -> State:
    if tries >= tool_calls.MOST_TRIES:
        return _unfinished(reply)
    message = to_openai(reply)
    if endings.stop_reason_of(reply) == endings.COMPLETED:
        return {"messages": [message], "seen": [message], "tries": tries}
    # In the caller's history these calls would count toward the idempotency keys of later ones.
    told = [answer(call, call["error"]) for call in tool_calls.all_calls(reply)]
    return {"seen": [message, *told], "tries": tries}


def _unfinished(reply: AIMessage) -> State:
    reason, message = tool_calls.fault_of(reply), to_openai(tool_calls.without_calls(reply))
    outcome = failed(reason, f"The model's reply {endings.CAUSES[reason]}.")
    if reason in (endings.MAX_TOKENS, endings.CONTEXT_WINDOW):
        outcome = {"status": "limit_reached", "error": {**outcome["error"], "code": "tokens"}}
    return {**outcome, "messages": [message] if message["content"] else []}


def _opening(request: LoopRequest) -> list[Json]:
    schema = request.output_schema
    history = [message.to_json() for message in request.history]
    system = [request.prompt, None if schema is None else request_for(schema)]
    if request.prompt and all(message["role"] != "user" for message in history):
        history.insert(0, {"role": "user", "content": system.pop(0)})
    text = "\n\n".join(filter(None, system))
    return [{"role": "system", "content": text}, *history] if text else history


async def _final(job: Job, message: Json, failures: int) -> State:
    schema, text = job.request.output_schema, message["content"]
    try:
        output = text if schema is None else await job.schemas.find(schema, text or "")
    except ValueError as misfit:
        if failures < _OUTPUT_RETRIES:
            again = f"That does not fit the schema:\n{misfit}\nAnswer again, with JSON alone."
            return {"seen": [message, {"role": "user", "content": again}], "misfits": 1}
        return failed("invalid_output", f"No reply fitted output_schema. The last: {misfit}")
    except Unusable as error:
        return failed("invalid_output", str(error))
    return {"messages": [message], "status": "completed", "output": output}


async def tools(state: State, runtime: Runtime[Job]) -> State:
    job, (*earlier, last) = runtime.context, state["messages"]
    request, calls = job.request, last["tool_calls"]
    if state["tool_calls"] + len(calls) > request.limits.tool_calls:
        return limit_reached("tool_calls", request.limits.tool_calls)
    keys = keys_of(request.turn_id, [*(one.to_json() for one in request.history), *earlier], calls)
    turns = asyncio.Semaphore(_TOOLS_AT_ONCE)

    async def in_turn(call: Json, key: str) -> str | None:
        async with turns:
            return await _result(job, call, key)

    update: State = {"messages": [], "deferred": [], "tool_calls": len(calls)}
    results = await asyncio.gather(*map(in_turn, calls, keys))
    for call, key, result in zip(calls, keys, results, strict=True):
        if result is not None:
            update["messages"].append(answer(call, result))
            continue
        named = {"call_id": call["id"], "name": call["function"]["name"]}
        update["deferred"].append(named | {"arguments": arguments_of(call), "idempotency_key": key})
        update["status"] = "deferred"
    return {**update, "seen": update["messages"]}


async def _result(job: Job, call: Json, key: str) -> str | None:
    """None if the call is the caller's to make."""
    name, arguments = call["function"]["name"], arguments_of(call)
    tool = next((tool for tool in job.request.tools if tool.name == name), None)
    if tool is None:
        return f"Error: there is no tool {name!r:.100}."
    if arguments is None:
        return "Error: the arguments are not a JSON object. Call the tool again."
    if unknown := await _unknown_arguments(job, tool, arguments):
        return f"Error: the call did not run. Fix its arguments.\n{unknown}"
    if tool.endpoint is None:
        return None
    return await job.outbound.call_tool(tool.endpoint, name, arguments, key)


async def _unknown_arguments(job: Job, tool: Tool, arguments: Json) -> str:
    schema = tool.parameters or {}
    if schema.keys() <= {"type", "title", "description"}:  # it says nothing of them
        return ""
    listed = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    if all(key in listed and not isinstance(one, dict | list) for key, one in arguments.items()):
        return ""
    try:
        return await job.schemas.unknown_keys(schema, arguments)
    except (Unusable, ValueError):
        return "They could not be checked against the tool's parameters."


def answer(call: Json, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


def limit_reached(name: str, limit: Any) -> State:
    message = f"The run reached limits.{name}, which is {limit}."
    return {"status": "limit_reached", "error": {"code": name, "message": message}}


def failed(code: str, message: str) -> State:
    return {"status": "failed", "error": {"code": code, "message": message}}


def open_calls(state: State) -> list[Json]:
    return [call for message in state["messages"][-1:] for call in message.get("tool_calls", ())]


def _following(state: State) -> str:
    return END if "status" in state else "tools" if open_calls(state) else "model"


LOOP = (
    StateGraph(State, Job)
    .add_node(model)
    .add_node(tools)
    .add_edge(START, "model")
    .add_conditional_edges("model", _following, ["tools", "model", END])
    .add_conditional_edges("tools", _following, ["model", END])
    .compile(checkpointer=False, name="loop")
)
