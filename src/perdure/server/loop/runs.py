"""Runs the loop for one request, and turns however it ends into a reply."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from langsmith import tracing_context

from perdure.server.loop import graph
from perdure.server.loop.graph import State
from perdure.server.loop.models import Chat
from perdure.server.loop.outbound import Blocked, Outbound, scrubbed
from perdure.server.loop.schemas import Schemas
from perdure.server.loop.shapes import Json, LoopRequest, Usage

Emit = Callable[[str, Json], None]


async def run(
    run_id: str, request: LoopRequest, outbound: Outbound, schemas: Schemas, emit: Emit
) -> Json:
    """Raises only if it is cancelled."""
    state: State = {"messages": []}
    deadline, told = asyncio.timeout(request.limits.seconds), 0
    try:
        job = graph.Job(request, Chat(request, outbound), outbound, schemas)
        chunks: Any = graph.LOOP.astream(state, context=job, stream_mode=["values", "custom"])
        with tracing_context(enabled=False):
            async with deadline, aclosing(chunks):
                async for mode, chunk in chunks:
                    if mode == "custom":
                        emit("text", {"text": chunk})
                        continue
                    state = chunk
                    for message in state["messages"][told:]:
                        emit("message", message)
                    told = len(state["messages"])
    except Exception as error:
        if deadline.expired():
            state = {**graph.limit_reached("seconds", request.limits.seconds), **state}
        else:
            state = {**state, **graph.failed("model_error", _explained(error))}
    reply = _reply(run_id, request, state)
    for message in reply["messages"][told:]:
        emit("message", message)
    return reply


def _explained(error: Exception) -> str:
    status = getattr(error, "status_code", None)
    if isinstance(status, int) and 300 <= status < 400:
        return f"The model answered with a redirect (HTTP {status}), which is not followed."
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, Blocked):
        cause = cause.__cause__
    how = f"HTTP {status}" if status else type(error).__name__
    return f"The model call failed ({how}): {cause or error}"


def _reply(run_id: str, request: LoopRequest, state: State) -> Json:
    messages, error = state["messages"], state.get("error")
    if error is not None:
        error = {**error, "message": scrubbed(error["message"][:4000], request.model.api_key)}
        # So that the history stays one that can be posted again.
        unmade = f"Error: this call has no result. {error['message']}"
        messages = [*messages, *(graph.answer(call, unmade) for call in graph.open_calls(state))]
    usage: Json = {name: state.get(name, 0) for name in Usage.model_fields}
    return {
        "run_id": run_id,
        "status": state["status"],
        "output": state.get("output"),
        "messages": messages,
        "deferred": state.get("deferred", []),
        "usage": usage | {"total_tokens": usage["input_tokens"] + usage["output_tokens"]},
        "error": error,
    }
