"""Reads a config: the thread that it names, and the metadata that is stored or traced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from perdure._model.constants import CONF
from perdure._model.secrets import holds_password, looks_secret
from perdure._model.snapshots import Config

MAX_THREAD_ID = 512

COORDINATES = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")
_POSITION = {f"langgraph_{name}" for name in ("step", "node", "triggers", "path", "checkpoint_ns")}
_UNSTORED = {*COORDINATES, *_POSITION, "source", "step", "parents"}
_TRACED = (*COORDINATES[:3], "task_id", "run_id", "assistant_id", "graph_id")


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
