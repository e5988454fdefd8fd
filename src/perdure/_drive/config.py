"""Merges the configs of a call, once, and picks out what is stored with checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from perdure._drive import bridge
from perdure._model.constants import CONF, CONFIG_KEY_SCOPE
from perdure._model.secrets import holds_password, looks_secret
from perdure._model.snapshots import Config

MAX_THREAD_ID = 512

COORDINATES = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")
_SCALARS = ("recursion_limit", "max_concurrency", "run_name", "run_id")
_POSITION = {f"langgraph_{name}" for name in ("step", "node", "triggers", "path", "checkpoint_ns")}
_UNSTORED = {*COORDINATES, *_POSITION, "source", "step", "parents"}
_TRACED = (*COORDINATES[:3], "task_id", "run_id", "assistant_id", "graph_id")


def merge(*configs: Config | None) -> dict[str, Any]:
    """Later configs win. Tags, metadata, callbacks and `configurable` add up."""
    merged: dict[str, Any] = {CONF: {}}
    for config in configs:
        if config is None:
            continue
        if type(config) is not dict and not isinstance(config, Mapping):
            raise TypeError(
                f"config must be a dict such as {{'configurable': {{'thread_id': '1'}}}}, "
                f"not {config!r:.100}."
            )
        for key, value in config.items():
            if value is None:
                continue
            if key == CONF:
                merged[CONF].update(value)
            elif key in _SCALARS:
                merged[key] = value
            elif key == "metadata":
                merged[key] = {**merged.get(key, {}), **value}
            elif key == "tags":
                merged[key] = list(dict.fromkeys((*merged.get(key, ()), *value)))
            elif key == "callbacks":
                merged[key] = _merge_callbacks(merged.get(key), value)
            else:
                merged[CONF][key] = value
    return merged


def _merge_callbacks(first: Any, second: Any) -> Any:
    if not first or first is second:
        return second
    assert bridge.installed is not None  # callbacks exist only once langchain-core is loaded
    return bridge.installed.merge_callbacks(first, second)


def inherit(ambient: Config | None, own: Config | None, given: Config | None) -> dict[str, Any]:
    """The config of a call made inside `ambient`, to a graph that has a config of its `own`."""
    if ambient is None:
        return merge(own, given) if own or given is not None else {CONF: {}}
    explicit = merge(own, given)[CONF]
    if CONFIG_KEY_SCOPE not in explicit and any(explicit.get(key) for key in COORDINATES):
        # It names a thread of its own, so it is no part of the calling task.
        ambient = {**ambient, CONF: None}
    return merge(ambient, own, given)


def thread_id_of(config: Config) -> str:
    given = config[CONF].get("thread_id")
    if given is None:
        raise ValueError(
            "A graph with a checkpointer needs a thread_id. "
            "Pass config={'configurable': {'thread_id': ...}}."
        )
    thread_id = str(given)
    if len(thread_id) > MAX_THREAD_ID:
        raise ValueError(
            f"The thread_id {thread_id[:40]!r}... has {len(thread_id)} characters; "
            f"the limit is {MAX_THREAD_ID}. Use a hash of it."
        )
    return thread_id


def stored_metadata(config: Config) -> dict[str, Any]:
    """The scalar entries of metadata and `configurable`, without any that look secret."""
    stored: dict[str, Any] = {}
    for entries in (config.get("metadata") or {}, config[CONF]):
        for key, value in entries.items():
            if (
                isinstance(value, str | int | float)
                and isinstance(key, str)
                and not (key in _UNSTORED or key.startswith("__") or looks_secret(key))
                and not (isinstance(value, str) and holds_password(value))
            ):
                stored.setdefault(key, value)
    return stored


def traced_metadata(config: Config) -> dict[str, Any]:
    """The metadata that nodes and tracers see."""
    metadata = dict(config.get("metadata") or {})
    for key in _TRACED:
        if value := config[CONF].get(key):
            metadata.setdefault(key, value)
    return metadata


def user_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in metadata.items() if k not in _POSITION and k not in COORDINATES}
