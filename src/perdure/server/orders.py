"""What a run is asked to do, as the plain data that waits in the queue.

An order has the fields of the request that made it, and these of the server's own:
`user`, whom `authenticate` described; `vouched`, if a handler let them into the thread;
`guest`, who brings an answer to another's thread; `wakes`, if its thread was due;
`earlier_context`, which a continuation that brought no context keeps from the run before it; and
`hidden_context`: "given" if its caller's context has a secret, or "lost" if an earlier one had.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from perdure._model.config import COORDINATES
from perdure._model.constants import CONF
from perdure._model.control import Command, Send
from perdure.server import wire
from perdure.server.auth import User
from perdure.server.tables.runs import Run
from perdure.server.wire import Json

_OPTIONS = ("tags", "recursion_limit", "max_concurrency", "run_name")
_RESERVED = {*COORDINATES, "run_id", "assistant_id", "graph_id"}
_RESERVED_PREFIXES = ("__", "langgraph_auth_")
_PRIVATE = ("metadata", "user", "vouched", "guest", "webhook")
# What a thread that wakes takes over from the run that left it waiting.
_LASTING = (
    *("config", "context", "metadata", "user", "interrupt_before", "interrupt_after"),
    *("durability", "stream_mode", "stream_subgraphs", "webhook"),
    *("earlier_context", "hidden_context"),
)


def identity(order: Json) -> str | None:
    return order["user"]["identity"] if order.get("user") else None


def on_assistant(order: Json, assistant: Json) -> Json:
    """The order, with the assistant's config and context beneath its own."""
    under, over = assistant["config"], order.get("config") or {}
    config = {**under, **over}
    for key in (CONF, "metadata"):
        config[key] = {**(under.get(key) or {}), **(over.get(key) or {})}
    own = order.get("context") or {}
    if wire.without_secrets(own) != own:
        order = {**order, "hidden_context": "given"}
    context = {**assistant["context"], **own}
    return {**order, "config": config, "context": context, "metadata": order.get("metadata") or {}}


def carried_over(order: Json, last: Json, assistant: Json) -> Json:
    """What a continuation takes from the context of the `last` order, unless it has a new one."""
    if order.get("context") and order["context"] != last.get("context"):
        return {}
    if "hidden_context" in last:
        return {"hidden_context": "lost"}
    own = (order.get("config") or {}).get(CONF) or {}
    usual = wire.without_secrets(assistant["context"])
    earlier = {
        key: value
        for key, value in last.get("context", {}).items()
        if key not in own and (key not in usual or usual[key] != value)
    }
    return {"earlier_context": earlier} if earlier else {}


def waking(order: Json) -> Json:
    kept = {key: order[key] for key in _LASTING if key in order}
    return {**kept, "wakes": True, "multitask_strategy": "reject"}


def shown(order: Json) -> Json:
    """What anyone who may read the run sees of it, for as long as it exists."""
    kwargs = {key: value for key, value in order.items() if key not in _PRIVATE}
    for key in ("config", "context"):
        kwargs[key] = wire.without_secrets(order.get(key))
    return {"metadata": order["metadata"], "kwargs": kwargs}


def _cleaned(entries: Mapping[str, Any] | None) -> Json:
    return {
        key: value
        for key, value in (entries or {}).items()
        if key not in _RESERVED and not key.startswith(_RESERVED_PREFIXES)
    }


def config_of(order: Json, **ids: str) -> Json:
    """The engine's config. Where the run is, and who it is for, come only from the server."""
    given = order.get("config") or {}
    loose = {k: v for k, v in given.items() if k not in (*_OPTIONS, CONF, "metadata", "callbacks")}
    configurable = _cleaned({**(order.get("context") or {}), **loose, **(given.get(CONF) or {})})
    metadata = _cleaned({**(given.get("metadata") or {}), **(order.get("metadata") or {})})
    if order.get("user"):
        user = User(order["user"])
        metadata.pop("user_id", None)
        configurable |= {
            "user_id": user.identity,
            "langgraph_auth_user": user,
            "langgraph_auth_user_id": user.identity,
            "langgraph_auth_permissions": list(user.permissions),
        }
    options = {key: given[key] for key in _OPTIONS if given.get(key) is not None}
    return {**options, "metadata": metadata, CONF: {**configurable, **ids}}


def config_of_run(run: Run, order: Json) -> Json:
    ids = {key: getattr(run, key) for key in ("thread_id", "run_id", "assistant_id", "graph_id")}
    return config_of(order, **ids, **order.get("checkpoint", {}))


def context_of(order: Json, schema: Any) -> Json | None:
    """None lets a continuation have the stored context of the run before it."""
    if order.get("hidden_context") == "lost":
        return None  # the engine stops where a node reads it
    context = _fitted(order, order.get("context") or {}, schema)
    if context:  # which may be only the assistant's, or the user's id
        given = {**(order.get("context") or {}), **order.get("earlier_context", {})}
        return _fitted(order, given, schema)
    return None if schema is None or order.get("input") is None else context


def _fitted(order: Json, context: Json, schema: Any) -> Json:
    """Older clients send as `configurable` what newer ones send as `context`."""
    if schema is None:
        return context
    from perdure._plan.schema import annotations_of

    given = {**_cleaned((order.get("config") or {}).get(CONF)), **context}
    fields = annotations_of(schema)
    fitted = {key: value for key, value in given.items() if not fields or key in fields}
    if order.get("user") and "user_id" in (fields or fitted):
        fitted["user_id"] = identity(order)
    return fitted


def input_of(order: Json) -> Any:
    return command_of(order["command"]) if order.get("command") else order.get("input")


def command_of(given: Json) -> Command[Any]:
    goto, update = given.get("goto") or [], given.get("update")
    targets = [
        one if isinstance(one, str) else Send(one["node"], one.get("input"))
        for one in (goto if isinstance(goto, list) else [goto])
    ]
    if isinstance(update, list):
        update = [tuple(pair) for pair in update]
    # JavaScript clients send null for what they leave out.
    answers = "resume" in given and (given["resume"] is not None or not (update or targets))
    return Command(update=update, goto=targets, **({"resume": given["resume"]} if answers else {}))
