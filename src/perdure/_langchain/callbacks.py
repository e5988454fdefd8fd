"""The callbacks that graphs add to LangChain's: a run pauses, and a run resumes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from perdure._model.control import Interrupt

GraphLifecycleStatus = Literal[
    "input", "pending", "done", "interrupt_before", "interrupt_after", "out_of_steps"
]
"""Where a run stood when it paused or went on, as the `status` of an event gives it."""


@dataclass(frozen=True)
class GraphResumeEvent:
    """What `on_resume` is told when a run goes on: from which checkpoint."""

    run_id: UUID | None
    status: GraphLifecycleStatus
    checkpoint_id: str
    checkpoint_ns: tuple[str, ...]


@dataclass(frozen=True)
class GraphInterruptEvent:
    """What `on_interrupt` is told when a run pauses: where, and with which questions."""

    run_id: UUID | None
    status: GraphLifecycleStatus
    checkpoint_id: str
    checkpoint_ns: tuple[str, ...]
    interrupts: tuple[Interrupt[Any], ...]


GraphLifecycleEvent = GraphInterruptEvent | GraphResumeEvent
"""What a `GraphCallbackHandler` is told: that a run has paused, or that it goes on."""


class GraphCallbackHandler(BaseCallbackHandler):
    """Pass one in `config["callbacks"]`. Either method may be async."""

    def on_interrupt(self, event: GraphInterruptEvent) -> Any:
        """The run has paused, at a question or a breakpoint."""

    def on_resume(self, event: GraphResumeEvent) -> Any:
        """The run goes on from a stored checkpoint."""
