"""State graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure._api.builder import StateGraph
from perdure._model.constants import END, START

if TYPE_CHECKING:
    from perdure.graph.message import MessageGraph, MessagesState, add_messages

__all__ = ["END", "START", "MessageGraph", "MessagesState", "StateGraph", "add_messages"]


def __getattr__(name: str) -> Any:
    # These need langchain-core, which takes longer to import than all the rest.
    if name in __all__:
        return getattr(import_module("perdure.graph.message"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
