"""Who is told what runs in this process take. There is nobody until metrics are asked for."""

from __future__ import annotations

from typing import Protocol

from perdure._model.records import ModelCall


class Observer(Protocol):
    def run_ended(self, graph: str, status: str, seconds: float) -> None: ...

    def node_ended(self, graph: str, node: str, seconds: float) -> None: ...

    def model_called(self, graph: str, call: ModelCall, cost: float | None) -> None: ...

    def limit_passed(self, name: str, seconds: float, pauses: bool) -> None:
        """A call has waited this long, and now begins or pauses."""


installed: Observer | None = None
