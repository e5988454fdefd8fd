"""What compiled graphs, and anything that stands in for one, have in common."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol, runtime_checkable


@runtime_checkable
class PregelProtocol(Protocol):
    """What compiled and remote graphs have in common. It serves `isinstance` only."""

    def invoke(self, input: Any, config: Any = None) -> Any:
        """Runs the graph until it ends or pauses, and returns its output."""

    def stream(self, input: Any, config: Any = None) -> Any:
        """Runs the graph, and yields chunks as it goes."""

    def get_state(self, config: Any) -> Any:
        """Returns a snapshot of the thread that `config` names."""

    def update_state(self, config: Any, values: Any) -> Any:
        """Edits the thread's state, as if a node had returned `values`."""

    def __class_getitem__(cls, _: Any) -> Any:
        return cls


def refuse_building_by_hand() -> NoReturn:
    raise NotImplementedError(
        "Perdure does not build a Pregel by hand from nodes and channels. "
        "Use StateGraph or @entrypoint."
    )


class NodeBuilder:
    """Exists so that imports work. Build a graph with `StateGraph` or `@entrypoint`."""

    def __init__(self) -> None:
        refuse_building_by_hand()
