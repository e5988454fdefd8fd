"""Between the engine's values and the JSON of LangGraph's HTTP API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables.graph import Edge, Node

from perdure._langchain.drawing import Drawing
from perdure._model.config import COORDINATES, user_metadata
from perdure._model.constants import CONF, INTERRUPT
from perdure._model.control import Command, Interrupt, Send, has_answer
from perdure._model.errors import PerdureError
from perdure._model.foreign import native
from perdure._model.snapshots import Config, PregelTask, StateSnapshot

Json = dict[str, Any]

_LOCAL = {*COORDINATES, "run_id", "assistant_id", "graph_id"}


class RemoteException(PerdureError):
    """The graph failed on its server."""


def sendable_config(config: Config) -> Json:
    """Its plain data, without what says where in this process's run the call is."""
    sent = {key: config[key] for key in ("recursion_limit", "tags") if config.get(key)}
    metadata = user_metadata(config.get("metadata") or {})
    return {**sent, "metadata": _sendable(metadata), CONF: _sendable(config[CONF])}


def _sendable(entries: Mapping[Any, Any]) -> Json:
    return {
        key: value
        for key, value in entries.items()
        if _is_plain({key: value})
        and key not in _LOCAL
        and not key.startswith(("__", "langgraph_auth_"))
    }


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def input_fields(input: Any) -> Json:
    if not isinstance(input := native(input), Command):
        return {"input": input}
    targets = input.goto if isinstance(input.goto, list | tuple) else [input.goto]
    goto = [{"node": t.node, "input": t.arg} if isinstance(t, Send) else t for t in targets]
    answer = {"resume": input.resume} if has_answer(input) else {}
    return {"command": {"update": input.update, "goto": goto or None, **answer}}


def checkpoint_of(config: Config | None) -> Json | None:
    given = (config or {}).get(CONF, {})
    if not (given.get("checkpoint_id") or given.get("checkpoint_ns")):
        return None
    return {key: given[key] for key in COORDINATES if key in given}


def config_at(checkpoint: Json | None) -> Any:
    if not checkpoint:
        return None
    return {CONF: {key: checkpoint[key] for key in COORDINATES if checkpoint.get(key) is not None}}


def interrupts(listed: Any) -> tuple[Interrupt[Any], ...]:
    return tuple(
        Interrupt(one.get("value"), one["id"], response_schema=one.get("response_schema"))
        for one in listed or ()
    )


def with_interrupts(data: Any) -> Any:
    if isinstance(data, dict) and INTERRUPT in data:
        return {**data, INTERRUPT: interrupts(data[INTERRUPT])}
    return data


def snapshot(state: Json) -> StateSnapshot:
    tasks = tuple(
        PregelTask(
            task["id"],
            task["name"],
            tuple(task.get("path") or ()),
            task.get("error"),
            interrupts(task.get("interrupts")),
            snapshot(task["state"]) if task.get("state") else config_at(task.get("checkpoint")),
            task.get("result"),
        )
        for task in state["tasks"]
    )
    return StateSnapshot(
        values=state["values"],
        next=tuple(state["next"] or ()),
        config=config_at(state["checkpoint"]),
        metadata=state["metadata"],
        created_at=state["created_at"],
        parent_config=config_at(state["parent_checkpoint"]),
        tasks=tasks,
        interrupts=tuple(asked for task in tasks for asked in task.interrupts),
    )


def drawing(graph: Json) -> Drawing:
    nodes = {}
    for node in graph["nodes"]:
        id, data = str(node["id"]), node.get("data")
        name = data.get("name", id) if isinstance(data, dict) else id
        nodes[id] = Node(id, name, None, node.get("metadata"))
    edges = [
        Edge(str(one["source"]), str(one["target"]), one.get("data"), bool(one.get("conditional")))
        for one in graph["edges"]
    ]
    return Drawing(nodes, edges)
