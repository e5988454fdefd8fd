"""What a run gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.tools import ToolException

from perdure._langchain.model_call.endings import CAUSES
from perdure._model.control import Interrupt
from perdure._model.errors import IncompleteReplyError

NO_ANSWER = frozenset({*CAUSES, "max_turns"})  # the other bounds end with the best answer so far


@dataclass(frozen=True)
class Usage:
    """The model calls of one run, sub-agents included. `cost` leaves out the unpriced calls."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    model_calls: int = 0
    unpriced_calls: int = 0
    cost: float = 0.0

    @property
    def total_tokens(self) -> int:
        """The input tokens and the output tokens together."""
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True)
class RunResult:
    """What an agent's run returns: its `output`, or the questions that it has paused on.

    `stop_reason` is "completed", "interrupted", a bound, or why the reply is not whole.
    """

    output: str
    parsed: Any
    stop_reason: str
    pending: tuple[Interrupt[Any], ...]
    usage: Usage
    session_id: str | None
    run_id: str | None
    messages: list[BaseMessage] = field(repr=False)

    @property
    def interrupted(self) -> bool:
        """Whether the run waits, for what `pending` lists."""
        return self.stop_reason == "interrupted"

    @property
    def interrupts(self) -> tuple[Interrupt[Any], ...]:
        """The open questions: the same as `pending`, under the name that graphs use."""
        return self.pending

    @property
    def cost(self) -> float | None:
        """In dollars. None if the price of a model is unknown."""
        return None if self.usage.unpriced_calls else float(self.usage.cost)


def answered(result: RunResult, agent: str) -> RunResult:
    """`result`, for a caller who would take its output for a whole answer."""
    if result.stop_reason in NO_ANSWER:
        raise IncompleteReplyError(
            f"Agent {agent!r} gave no whole answer. It stopped with {result.stop_reason!r}.",
            result.stop_reason,
            result.output,
        )
    return result


def as_tool_result(result: RunResult) -> str:
    """What another agent's model is told."""
    if result.stop_reason in NO_ANSWER:
        raise ToolException(
            f"The agent gave no whole answer. It stopped with {result.stop_reason!r}, having "
            f"said: {result.output}"
        )
    return result.output
