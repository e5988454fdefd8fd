"""Tree of thoughts: a beam search over lines of reasoning."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from perdure._model.numbers import whole_number
from perdure.agents.architectures.revising import check_fraction
from perdure.agents.flow import Flow
from perdure.agents.turn import FINISH, Turn


class Thoughts(BaseModel):
    thoughts: list[str] = Field(min_length=1)


class Score(BaseModel):
    score: float = Field(ge=0, le=1, description="0 is a dead end, and 1 a whole, right solution")


@dataclass(kw_only=True)
class TreeOfThoughts:
    """Extends each of the best `beam_width` lines in `branch_factor` ways, and scores them all."""

    branch_factor: int = 3
    max_depth: int = 3
    beam_width: int = 2
    solved_threshold: float = 1.0
    name = "tree-of-thoughts"

    def build(self, flow: Flow) -> None:
        """Adds the steps of the search to `flow`."""
        for bound in ("branch_factor", "max_depth", "beam_width"):
            whole_number(bound, getattr(self, bound))
        check_fraction("solved_threshold", self.solved_threshold)
        flow.step("propose", self._propose, to=["evaluate"])
        flow.step("evaluate", self._evaluate, to=["propose", "answer"])
        flow.step("answer", self._answer, to=[FINISH])

    async def _propose(self, turn: Turn) -> str:
        beam = turn.notes.get("beam", [[]])
        extended = await turn.gather(partial(self._extend, line) for line in beam)
        turn.notes["lines"] = [line for lines in extended for line in lines]
        return "evaluate"

    async def _extend(self, line: list[str], turn: Turn) -> list[list[str]]:
        prompt = f"{_shown(line)}\n\nPropose {self.branch_factor} different next steps."
        proposed = (await turn.ask(prompt, Thoughts)).thoughts
        return [[*line, thought] for thought in proposed[: self.branch_factor]]

    async def _evaluate(self, turn: Turn) -> str:
        lines = turn.notes.pop("lines")
        scores = await turn.gather(partial(_score, line) for line in lines)
        ranked = sorted(zip(scores, lines, strict=True), key=lambda scored: -scored[0])
        turn.notes["beam"] = [line for _, line in ranked[: self.beam_width]]
        score, best = ranked[0]
        await turn.emit("beam", depth=len(best), score=score, lines=turn.notes["beam"])
        turn.notes["solved"] = score >= self.solved_threshold
        return "answer" if turn.notes["solved"] or len(best) >= self.max_depth else "propose"

    async def _answer(self, turn: Turn) -> str:
        prompt = f"{_shown(turn.notes['beam'][0])}\n\nNow answer my request."
        answer = await turn.work(turn.final(prompt))
        return turn.finish(answer, "completed" if turn.notes["solved"] else "max_depth")


async def _score(line: list[str], turn: Turn) -> Any:
    return (await turn.ask(f"{_shown(line)}\n\nScore this reasoning.", Score)).score


def _shown(line: list[str]) -> str:
    steps = "".join(f"\n{n}. {thought}" for n, thought in enumerate(line, 1))
    return f"The reasoning on my request so far:{steps or ' none.'}"
