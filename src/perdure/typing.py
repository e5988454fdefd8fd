"""Type variables for a graph's schemas."""

from perdure._api.graph import ContextT, InputT, OutputT, StateT
from perdure._model.generics import (
    ContextT_contra,
    NodeInputT,
    NodeInputT_contra,
    StateT_co,
    StateT_contra,
)

__all__ = [
    "ContextT",
    "ContextT_contra",
    "InputT",
    "NodeInputT",
    "NodeInputT_contra",
    "OutputT",
    "StateT",
    "StateT_co",
    "StateT_contra",
]
