"""The one place from which the engine loads its LangChain side, and only once that is in use."""

from __future__ import annotations

import os
import sys
from functools import cache
from types import ModuleType
from typing import Any

from perdure._drive import bridge

_ROLES = ("user", "human", "assistant", "ai", "system", "developer", "tool")


def langchain() -> ModuleType:
    from perdure._langchain import bridge as loaded

    return loaded


def notice_langchain() -> None:
    if bridge.installed is None and (
        "langchain_core.callbacks.base" in sys.modules or "langsmith" in sys.modules or _traces()
    ):
        langchain()


@cache  # as LangSmith does
def _traces() -> bool:
    names = (f"LANG{a}_TRACING{b}" for a in ("SMITH", "CHAIN") for b in ("", "_V2"))
    return any(os.environ.get(name) == "true" for name in names)


def with_message_ids(value: Any, convert: bool = True) -> Any:
    """`value` with an id in each message, so that a later write can replace that message.

    With `convert`, the dicts in a list that spell out a message become one.
    """
    items = value if isinstance(value, list) else [value]
    if convert and any(map(_spells_a_message, items)):
        if items is not value:
            return {**value, "id": value.get("id") or _new_id()}
        as_message = langchain().as_message
        value = items = [as_message(one) if _spells_a_message(one) else one for one in items]
    if (messages := sys.modules.get("langchain_core.messages.base")) is not None:
        kinds = {kind for kind in set(map(type, items)) if issubclass(kind, messages.BaseMessage)}
        for item in items if kinds else ():
            if type(item) in kinds and item.id is None:
                item.id = _new_id()
    return value


def _new_id() -> str:
    from uuid import uuid4  # which is slow to import

    return str(uuid4())


def _spells_a_message(item: Any) -> bool:
    if type(item) is not dict or "content" not in item:
        return False
    role = item.get("role", item.get("type"))
    return role in _ROLES and (role != "tool" or "tool_call_id" in item)
