"""Merges the configs of a call, once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from perdure._drive import bridge
from perdure._model.config import COORDINATES
from perdure._model.constants import CONF, CONFIG_KEY_SCOPE
from perdure._model.snapshots import Config

_SCALARS = ("recursion_limit", "max_concurrency", "run_name", "run_id")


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
