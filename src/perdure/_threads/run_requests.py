"""What a queued run is asked to do, as the plain data that waits in the queue.

A request has the fields that a client of the server may send, and any of these:

- `user`, whom `authenticate` described, and `preauthorized`, if a handler let them into the thread.
- `guest`, who brings an answer to another's thread, and `caller`, who sent it from Python.
- `wakes`, if its thread was due, and `as_before`, if it takes the options of the last call.
- `answers_to`, the ids of the questions that its answer is bound to; `accepted_at`, when that was;
  and `checkpoint_seen`, where its thread must still stand.
- `earlier_context`, which a continuation that brought no context keeps from the run before it.
- `hidden_context`: "given" if its caller's context has a secret, or "lost" if an earlier one had.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perdure._drive import bridge
from perdure._drive.options import REPEATED
from perdure._model.config import COORDINATES
from perdure._model.constants import CONF
from perdure._model.control import Command, Send
from perdure._model.secrets import without_secrets
from perdure._model.users import User
from perdure._storage.queue.adding import Draft
from perdure._storage.queue.runs import Queue, QueuedRun
from perdure._storage.rows import Json
from perdure._threads.plain_json import plain, with_interrupts

_OPTIONS = ("tags", "recursion_limit", "max_concurrency", "run_name")
_RESERVED = {*COORDINATES, "run_id", "assistant_id", "graph_id"}
_RESERVED_PREFIXES = ("__", "langgraph_auth_")
_PRIVATE = (
    *("metadata", "user", "preauthorized", "guest", "caller", "webhook"),
    *("answers_to", "accepted_at"),
)
# What a thread that wakes takes over from the run that left it waiting.
_KEPT_ON_WAKING = (
    *("config", "context", "metadata", "user", "stream_mode", "stream_subgraphs", "webhook"),
    *REPEATED,
    *("earlier_context", "hidden_context", "context_withheld", "whole"),
)


def identity(request: Json) -> str | None:
    return request["user"]["identity"] if request.get("user") else None


def caller(request: Json) -> str | None:
    """Who has sent it."""
    if request.get("wakes"):
        return None
    return request.get("caller", request.get("guest") or identity(request))


def on_assistant(request: Json, assistant: Json) -> Json:
    """The request, with the assistant's config and context beneath its own."""
    under, over = assistant["config"], request.get("config") or {}
    config = {**under, **over}
    for key in (CONF, "metadata"):
        config[key] = {**(under.get(key) or {}), **(over.get(key) or {})}
    own = request.get("context") or {}
    if without_secrets(own) != own:
        request = {**request, "hidden_context": "given"}
    context = {**assistant["context"], **own}
    return {
        **request,
        "config": config,
        "context": context,
        "metadata": request.get("metadata") or {},
    }


def carried_over(request: Json, last: Json, assistant: Json) -> Json:
    """What a continuation takes from the context of the `last` request, unless it has a new one."""
    if request.get("context") and request["context"] != last.get("context"):
        return {}
    if "hidden_context" in last:
        return {"hidden_context": "lost"}
    own = (request.get("config") or {}).get(CONF) or {}
    usual = without_secrets(assistant["context"])
    earlier = {
        key: value
        for key, value in last.get("context", {}).items()
        if key not in own and (key not in usual or usual[key] != value)
    }
    return {"earlier_context": earlier} if earlier else {}


def waking(request: Json) -> Json:
    kept = {key: request[key] for key in _KEPT_ON_WAKING if key in request}
    return {**kept, "wakes": True, "multitask_strategy": "reject"}


def shown(draft: Draft) -> Json:
    """What anyone who may read the run sees of it, for as long as it exists."""
    if draft.run.assistant_id:
        return shown_of_served(draft.request)
    return shown_of_started(draft.request.get("input") is not None)


def shown_of_served(request: Json) -> Json:
    kwargs = {key: value for key, value in request.items() if key not in _PRIVATE}
    for key in ("config", "context"):
        kwargs[key] = without_secrets(request.get(key))
    return {"metadata": request.get("metadata", {}), "kwargs": plain(kwargs)}


def shown_of_started(has_input: bool) -> Json:
    """The input itself is in the log, and would double the run's size."""
    modes = ["updates", "custom", "messages-tuple"]
    return {"metadata": {}, "kwargs": {"input": {} if has_input else None, "stream_mode": modes}}


def output_for_clients(run: QueuedRun, output: Any) -> Any:
    """That of a run that was started from Python is stored as its values and its questions."""
    return output if run.assistant_id or output is None else with_interrupts(*output)


def like(queue: Queue, run: QueuedRun | None) -> Json:
    """The config and context that a run had, without their secrets."""
    if (found := run and queue.parts(run.run_id, "shown")[0]) is None:
        return {}
    kwargs = found["kwargs"]
    context = {**(kwargs.get("context") or {}), **kwargs.get("earlier_context", {})}
    lost = {"hidden_context": "lost"} if "hidden_context" in kwargs else {}
    return {"config": kwargs.get("config") or {}, "context": context, **lost}


def _cleaned(entries: Mapping[str, Any] | None) -> Json:
    return {
        key: value
        for key, value in (entries or {}).items()
        if key not in _RESERVED and not key.startswith(_RESERVED_PREFIXES)
    }


def config_of(request: Json, **ids: str) -> Json:
    """The engine's config. Where the run is, and who it is for, come only from the server."""
    given = request.get("config") or {}
    others = {k: v for k, v in given.items() if k not in (*_OPTIONS, CONF, "metadata", "callbacks")}
    configurable = _cleaned({**(request.get("context") or {}), **others, **(given.get(CONF) or {})})
    metadata = _cleaned({**(given.get("metadata") or {}), **(request.get("metadata") or {})})
    if request.get("user"):
        user = User(request["user"])
        metadata.pop("user_id", None)
        configurable |= {
            "user_id": user.identity,
            "langgraph_auth_user": user,
            "langgraph_auth_user_id": user.identity,
            "langgraph_auth_permissions": list(user.permissions),
        }
    options = {key: given[key] for key in _OPTIONS if given.get(key) is not None}
    return {**options, "metadata": metadata, CONF: {**configurable, **ids}}


def config_of_run(run: QueuedRun, request: Json) -> Json:
    ids = {key: getattr(run, key) for key in ("thread_id", "run_id", "assistant_id", "graph_id")}
    return config_of(request, **ids, **request.get("checkpoint", {}))


def context_of(request: Json, schema: Any) -> Json | None:
    """None lets a continuation have the stored context of the run before it."""
    if request.get("hidden_context") == "lost":
        return None  # the engine stops where a node reads it
    context = _fitted(request, request.get("context") or {}, schema)
    if context:  # which may be only the assistant's, or the user's id
        given = {**(request.get("context") or {}), **request.get("earlier_context", {})}
        return _fitted(request, given, schema)
    return None if schema is None or request.get("input") is None else context


def _fitted(request: Json, context: Json, schema: Any) -> Json:
    """Older clients send as `configurable` what newer ones send as `context`."""
    if schema is None:
        return context
    from perdure._plan.schema import annotations_of

    given = {**_cleaned((request.get("config") or {}).get(CONF)), **context}
    fields = annotations_of(schema)
    fitted = {key: value for key, value in given.items() if not fields or key in fields}
    if request.get("user") and "user_id" in (fields or fitted):
        fitted["user_id"] = identity(request)
    return fitted


def streamed(request: Json | None) -> tuple[list[str], bool]:
    """The engine's stream modes whose events are stored, and whether those of subgraphs are.

    Clients have two names for "messages", and "events" come from LangChain's callbacks. Without a
    client's request, there are tokens wherever LangChain is in use.
    """
    if request is None:
        return ["updates", "custom", *["messages"] * (bridge.installed is not None)], True
    asked = request.get("stream_mode", ())
    modes = dict.fromkeys("messages" if one == "messages-tuple" else one for one in asked)
    return [mode for mode in modes if mode != "events"], request.get("stream_subgraphs", False)


def input_of(request: Json) -> Any:
    if not (given := request.get("command")):
        return request.get("input")
    command = given if isinstance(given, Command) else command_of(given)
    if ids := request.get("answers_to"):
        return replace(command, resume=dict.fromkeys(ids, command.resume))
    return command


def command_of(given: Json) -> Command[Any]:
    goto, update = given.get("goto") or [], given.get("update")
    targets = [
        one if isinstance(one, str) else Send(one["node"], one.get("input", one.get("args")))
        for one in (goto if isinstance(goto, list) else [goto])
    ]
    if isinstance(update, list):
        update = [tuple(pair) for pair in update]
    # JavaScript clients send null for what they leave out.
    answers = "resume" in given and (given["resume"] is not None or not (update or targets))
    return Command(update=update, goto=targets, **({"resume": given["resume"]} if answers else {}))
