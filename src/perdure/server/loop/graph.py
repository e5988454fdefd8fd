"""The loop, as a graph without a checkpointer: the model, then its tool calls, and again."""

from __future__ import annotations

import asyncio
import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from perdure._api.builder import StateGraph
from perdure._model.constants import END, START
from perdure._model.json_schemas import request_for
from perdure._model.runtime import Runtime
from perdure.server.loop.keys import arguments_of, keys_of
from perdure.server.loop.models import Chat
from perdure.server.loop.outbound import Outbound
from perdure.server.loop.schemas import Schemas, Unusable
from perdure.server.loop.shapes import Json, LoopRequest, Status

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
    drafts: Annotated[list[Json], operator.add]  # replies that failed the schema, each with why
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
    asked = [*_opening(request), *state["messages"], *state["drafts"]]
    said = await runtime.context.chat.say(asked, left, runtime.stream_writer)
    used: State = {"input_tokens": said.input_tokens, "output_tokens": said.output_tokens}
    used["steps"] = 1
    if said.cut_short:
        problem = {"code": "tokens", "message": "The model's reply was cut off at a token limit."}
        text = [said.message] if said.message["content"] else []
        return {**used, "messages": text, "status": "limit_reached", "error": problem}
    if "tool_calls" in said.message:
        return {**used, "messages": [said.message]}
    return {**used, **await _final(runtime.context, said.message, len(state["drafts"]) // 2)}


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
            return {"drafts": [message, {"role": "user", "content": again}]}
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
    return update


async def _result(job: Job, call: Json, key: str) -> str | None:
    """None if the call is the caller's to make."""
    name, arguments = call["function"]["name"], arguments_of(call)
    tool = next((tool for tool in job.request.tools if tool.name == name), None)
    if tool is None:
        return f"Error: there is no tool {name!r:.100}."
    if arguments is None:
        return "Error: the arguments are not a JSON object. Call the tool again."
    if tool.endpoint is None:
        return None
    return await job.outbound.call_tool(tool.endpoint, name, arguments, key)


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
