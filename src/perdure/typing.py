"""Type variables for a graph's schemas."""

from perdure._model.generics import (
    ContextT,
    ContextT_contra,
    InputT,
    NodeInputT,
    NodeInputT_contra,
    OutputT,
    StateT,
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
