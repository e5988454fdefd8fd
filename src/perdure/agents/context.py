"""`get_run_context()`, and who a call speaks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from perdure._drive.scope import TaskScope, running_scope
from perdure._model.config import user_metadata
from perdure._model.constants import ANONYMOUS, CONF
from perdure._model.secrets import holds_secrets
from perdure._storage.keys import VARIABLE

RUN_KEY = "run_context"  # the state key that holds a run's "run_id" and "metadata"
APPROVAL = "approval"  # there too, in the thread of a call that waits for someone else


@dataclass(frozen=True)
class RunContext:
    """The user, session, run and metadata that `get_run_context` returns.

    `user_id` is None for the anonymous user. `run_id` lasts across a run's pauses.
    """

    user_id: str | None = None
    session_id: str | None = None
    run_id: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


def get_run_context() -> RunContext:
    """Who and what the running code works for. Outside a run every field is empty.

    A sub-agent sees the ids of the outermost run, and its metadata under any of its own.
    """
    if (scope := running_scope()) is None:
        return RunContext()
    root = scope.run.root
    run_id, metadata = root.run_id, user_metadata(root.config.get("metadata") or {})
    metadata.pop("lc_tool_call_id", None)  # a session begun inside a tool inherits it
    thread_id = root.config[CONF].get("thread_id")
    for depth, stored in enumerate(reversed(list(_stored_contexts(scope)))):
        run_id = run_id if depth else stored.get("run_id")
        metadata |= deepcopy(stored.get("metadata") or {})
        if APPROVAL in stored and root.journal is not None:
            thread_id = root.journal.writer.thread.parent or thread_id
    user_id = scope.run.options.user_id
    return RunContext(
        None if user_id == ANONYMOUS else user_id,
        None if thread_id is None else str(thread_id),
        None if run_id is None else str(run_id),
        metadata,
    )


def _stored_contexts(scope: TaskScope | None) -> Iterator[Mapping[str, Any]]:
    while scope is not None:
        values = {**scope.step.values, **dict(scope.attempt.writes)}
        if isinstance(stored := values.get(RUN_KEY), Mapping):
            yield stored
        scope = scope.run.caller


def user_or_anonymous(user_id: str | None) -> str:
    """The engine's `user_id` for a call: the one given, the enclosing run's, or the anonymous."""
    if user_id == ANONYMOUS:
        raise ValueError(f"The user_id {ANONYMOUS!r} is reserved for calls that give none.")
    if user_id is None and (scope := running_scope()) is not None:
        user_id = scope.run.options.user_id
    return ANONYMOUS if user_id is None else user_id


def checked_metadata(given: Any, graph: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"metadata must be a dict, not {given!r:.100}.")
    metadata = dict(given or {})
    for key in (key for key, value in metadata.items() if holds_secrets({key: value})):
        scope = running_scope()  # a run without a session is stored with its caller
        logs = (getattr(graph.checkpointer, "_log", None), scope and scope.run.root.setup.log)
        if any(getattr(log, "keeps_in_clear", False) for log in logs):
            raise ValueError(
                f"metadata[{key!r}] looks like a secret, and would be stored with the session in "
                f"clear. Have the tool look it up by the user's id, or set {VARIABLE}. If it is "
                "no secret, give it another name."
            )
    return metadata
