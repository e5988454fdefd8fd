"""What compiled graphs, and anything that stands in for one, have in common."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol, runtime_checkable


@runtime_checkable
class PregelProtocol(Protocol):
    def invoke(self, input: Any, config: Any = None) -> Any: ...

    def stream(self, input: Any, config: Any = None) -> Any: ...

    def get_state(self, config: Any) -> Any: ...

    def update_state(self, config: Any, values: Any) -> Any: ...

    def __class_getitem__(cls, _: Any) -> Any:
        return cls


def refuse_building_by_hand() -> NoReturn:
    raise NotImplementedError(
        "Perdure does not build a Pregel by hand from nodes and channels. "
        "Use StateGraph or @entrypoint."
    )


class NodeBuilder:
    def __init__(self) -> None:
        refuse_building_by_hand()
