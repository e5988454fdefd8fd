"""Type variables for code that is generic over a graph's schemas."""

from typing import Any

from typing_extensions import TypeVar

StateT = TypeVar("StateT", default=Any)
"""The type of a graph's state."""
ContextT = TypeVar("ContextT", default=None)
"""The type of a graph's `context`, which its nodes read as `runtime.context`."""
InputT = TypeVar("InputT", default=StateT)
"""The type of a graph's input, which is that of its state by default."""
OutputT = TypeVar("OutputT", default=StateT)
"""The type of a graph's output, which is that of its state by default."""

StateT_co = TypeVar("StateT_co", covariant=True, default=Any)
"""The type of a state, for a protocol that only returns one."""
StateT_contra = TypeVar("StateT_contra", contravariant=True, default=Any)
"""The type of a state, for a protocol that only takes one."""
ContextT_contra = TypeVar("ContextT_contra", contravariant=True, default=None)
"""The type of a context, for a protocol that only takes one."""
NodeInputT = TypeVar("NodeInputT", default=Any)
"""The type of what a node is given: the state, or its own `input_schema`."""
NodeInputT_contra = TypeVar("NodeInputT_contra", contravariant=True, default=Any)
"""The type of what a node is given, for a protocol that only takes it."""
