"""Type variables for code that is generic over a graph's schemas."""

from typing import Any

from typing_extensions import TypeVar

StateT_co = TypeVar("StateT_co", covariant=True, default=Any)
StateT_contra = TypeVar("StateT_contra", contravariant=True, default=Any)
ContextT_contra = TypeVar("ContextT_contra", contravariant=True, default=None)
NodeInputT = TypeVar("NodeInputT", default=Any)
NodeInputT_contra = TypeVar("NodeInputT_contra", contravariant=True, default=Any)
