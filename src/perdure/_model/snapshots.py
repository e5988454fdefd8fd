"""What `get_state`, `update_state` and `invoke` take and return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from perdure._model.control import Interrupt

OutputT = TypeVar("OutputT")

Config = Mapping[str, Any]


class PregelTask(NamedTuple):
    """One task of a step. `state` locates, or is, the state of its subgraph."""

    id: str
    name: str
    path: tuple[Any, ...]
    error: Any = None
    interrupts: tuple[Interrupt[Any], ...] = ()
    state: Any = None
    result: Any = None


class StateSnapshot(NamedTuple):
    """A thread at one checkpoint: its values, and the step that starts there."""

    values: Any
    next: tuple[str, ...]
    config: dict[str, Any]
    metadata: dict[str, Any] | None
    created_at: str | None
    parent_config: dict[str, Any] | None
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt[Any], ...]


class StateUpdate(NamedTuple):
    """`values`, applied as if the node `as_node` had returned them."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None


@dataclass(frozen=True)
class GraphOutput(Generic[OutputT]):
    """What `invoke(version="v2")` returns."""

    value: OutputT
    interrupts: tuple[Interrupt[Any], ...] = ()
