"""UI messages: components that a node asks a front end to show, streamed and kept in the state."""

from __future__ import annotations

from typing import Any, Literal, TypedDict
from uuid import uuid4

from perdure._drive.current import get_config
from perdure._drive.scope import current_scope


class UIMessage(TypedDict):
    """A component for a client to show: its name and its props."""

    type: Literal["ui"]
    id: str
    name: str
    props: dict[str, Any]
    metadata: dict[str, Any]


class RemoveUIMessage(TypedDict):
    """An update that takes the UI message with this id out of the state."""

    type: Literal["remove-ui"]
    id: str


AnyUIMessage = UIMessage | RemoveUIMessage
"""What `ui_message_reducer` takes: a component to show, or the removal of one."""


def push_ui_message(
    name: str,
    props: dict[str, Any],
    *,
    id: str | None = None,
    metadata: dict[str, Any] | None = None,
    message: Any = None,
    state_key: str | None = "ui",
    merge: bool = False,
) -> UIMessage:
    """Show the component `name`. With `merge`, `props` add to those that `id` already has."""
    config = get_config()
    about = {"run_id": config.get("run_id"), "tags": config.get("tags")}
    about |= {"merge": merge, "name": config.get("run_name"), **(metadata or {})}
    if beside := message.get("id") if isinstance(message, dict) else getattr(message, "id", None):
        about["message_id"] = beside
    shown = UIMessage(type="ui", id=id or str(uuid4()), name=name, props=props, metadata=about)
    _publish(shown, state_key)
    return shown


def delete_ui_message(id: str, *, state_key: str = "ui") -> RemoveUIMessage:
    """Removes the UI message with this id from the state, and tells the stream."""
    removal = RemoveUIMessage(type="remove-ui", id=id)
    _publish(removal, state_key)
    return removal


def _publish(change: AnyUIMessage, state_key: str | None) -> None:
    scope = current_scope("a function for UI messages")
    scope.write(change)
    if state_key:
        scope.send([(state_key, change)])


def ui_message_reducer(left: Any, right: Any) -> list[AnyUIMessage]:
    """Like `add_messages`, for UI messages."""
    by_id = {one["id"]: one for one in (left if isinstance(left, list) else [left])}
    for change in right if isinstance(right, list) else [right]:
        old = by_id.get(change["id"])
        if old is None and change["type"] == "remove-ui":
            raise ValueError(f"Cannot delete the UI message {change['id']!r}: it doesn't exist.")
        if old is not None and change.get("metadata", {}).get("merge"):
            change = {**change, "props": {**old.get("props", {}), **change["props"]}}
        by_id[change["id"]] = change
    return [one for one in by_id.values() if one["type"] != "remove-ui"]
