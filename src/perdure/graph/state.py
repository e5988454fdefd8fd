"""The graph builder, and what it compiles to."""

from perdure._api.builder import StateGraph
from perdure._api.graph import CompiledStateGraph
from perdure._model.constants import END, START

__all__ = ["END", "START", "CompiledStateGraph", "StateGraph"]
