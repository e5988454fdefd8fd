"""What `get_state`, `update_state` and `invoke` take and return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from perdure._model.constants import INTERRUPT
from perdure._model.control import Interrupt
from perdure._model.deprecation import LangGraphDeprecatedSinceV11, deprecated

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

    def __getitem__(self, key: str) -> Any:
        deprecated("result[key]", "result.value", LangGraphDeprecatedSinceV11)
        if key == INTERRUPT:
            return self.interrupts
        return self._fields()[key]

    def __contains__(self, key: object) -> bool:
        deprecated("key in result", "result.value", LangGraphDeprecatedSinceV11)
        return bool(self.interrupts) if key == INTERRUPT else key in self._fields()

    def _fields(self) -> Mapping[str, Any]:
        if isinstance(self.value, Mapping):
            return self.value
        return {k: getattr(self.value, k) for k in dir(self.value) if not k.startswith("_")}
