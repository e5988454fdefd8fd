"""Architectures that judge an answer and try again: Reflexion, self-refine, actor-critic."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field

from perdure._model.numbers import whole_number
from perdure.agents.architectures.members import checked_members
from perdure.agents.flow import Flow
from perdure.agents.turn import FINISH, Turn

if TYPE_CHECKING:
    from perdure.agents.agent import Agent

_MOST_LESSONS = 10


class Review(BaseModel):
    score: float = Field(ge=0, le=1, description="0 is useless, and 1 cannot be improved")
    feedback: str = Field("", description="What to change")


def check_fraction(argument: str, given: Any) -> None:
    if not isinstance(given, int | float) or not 0 <= given <= 1:
        raise ValueError(f"{argument} must be a number from 0 to 1, not {given!r:.100}.")


def _to_review(draft: str) -> str:
    return f"Review this answer to my request:\n\n{draft}"


def _to_revise(notes: dict[str, Any]) -> str:
    if "feedback" not in notes:
        return ""
    return (
        f"Your draft:\n\n{notes['draft']}\n\nA review of it:\n\n{notes['feedback']}\n\n"
        "Give the improved answer, whole."
    )


async def _verdict(turn: Turn, review: Review, threshold: float, bound: str, most: int) -> bool:
    """Whether the run ends: with a draft that is good enough or, at the bound, with the best."""
    notes = turn.notes
    notes.update(feedback=review.feedback, rounds=notes.get("rounds", 0) + 1)
    if review.score >= notes.get("score", 0):
        notes.update(best=notes["draft"], score=review.score)
    await turn.emit("review", round=notes["rounds"], score=review.score, feedback=review.feedback)
    if review.score < threshold and notes["rounds"] < most:
        return False
    turn.finish(notes["best"], "completed" if review.score >= threshold else bound)
    return True


@dataclass(kw_only=True)
class Reflexion:
    """Scores each attempt, and starts afresh with a lesson. Lessons last for the session."""

    max_attempts: int = 3
    threshold: float = 0.8
    name = "reflexion"

    def build(self, flow: Flow) -> None:
        """Adds the steps that attempt, evaluate and reflect to `flow`."""
        whole_number("max_attempts", self.max_attempts)
        check_fraction("threshold", self.threshold)
        flow.step("attempt", self._attempt, to=["evaluate"])
        flow.step("evaluate", self._evaluate, to=["reflect", FINISH])
        flow.step("reflect", self._reflect, to=["attempt"])

    async def _attempt(self, turn: Turn) -> str:
        lessons = "".join(f"\n- {lesson}" for lesson in turn.kept.get("lessons", ()))
        prompt = lessons and f"Heed these lessons from earlier attempts:{lessons}"
        turn.notes["draft"] = await turn.work(turn.final(prompt))
        return "evaluate"

    async def _evaluate(self, turn: Turn) -> str:
        review = await turn.ask(_to_review(turn.notes["draft"]), Review)
        ends = await _verdict(turn, review, self.threshold, "max_attempts", self.max_attempts)
        return FINISH if ends else "reflect"

    async def _reflect(self, turn: Turn) -> str:
        lesson = await turn.ask(
            f"This attempt fell short:\n\n{turn.notes['draft']}\n\nWhy: {turn.notes['feedback']}"
            "\n\nSay in one sentence what to do differently next time."
        )
        turn.kept["lessons"] = [*turn.kept.get("lessons", ()), lesson][-_MOST_LESSONS:]
        await turn.emit("lesson", lesson=lesson)
        return "attempt"


@dataclass(kw_only=True)
class SelfRefine:
    """One model drafts, criticises and revises, until its criticism is just `stop_phrase`."""

    max_rounds: int = 3
    stop_phrase: str = "no issues"
    name = "self-refine"

    def build(self, flow: Flow) -> None:
        """Adds the steps that draft and critique to `flow`."""
        whole_number("max_rounds", self.max_rounds)
        flow.step("draft", self._draft, to=["critique", FINISH])
        flow.step("critique", self._critique, to=["draft", FINISH])

    async def _draft(self, turn: Turn) -> str:
        draft = turn.notes["draft"] = await turn.work(turn.final(_to_revise(turn.notes)))
        if turn.notes.get("rounds") == self.max_rounds:
            return turn.finish(draft, "max_rounds")
        return "critique"

    async def _critique(self, turn: Turn) -> str:
        draft, phrase = turn.notes["draft"], self.stop_phrase
        feedback = await turn.ask(f"{_to_review(draft)}\n\nList its faults, or say only: {phrase}")
        turn.notes.update(feedback=feedback, rounds=turn.notes.get("rounds", 0) + 1)
        await turn.emit("review", round=turn.notes["rounds"], feedback=feedback)
        # "No issues found." approves, and "No issues with the tone, but..." does not.
        said, wanted = (re.findall(r"\w+", text.lower()) for text in (feedback, phrase))
        approves = said[: len(wanted)] == wanted and len(said) <= len(wanted) + 1
        return turn.finish(draft) if approves else "draft"


@dataclass(kw_only=True)
class ActorCritic:
    """One agent works and another reviews, until the score reaches `approval_threshold`."""

    actor: Agent
    critic: Agent
    max_rounds: int = 3
    approval_threshold: float = 0.9
    name = "actor-critic"

    @property
    def members(self) -> dict[str, Agent]:
        """The actor and the critic, by their roles."""
        return checked_members({"actor": self.actor, "critic": self.critic})

    def build(self, flow: Flow) -> None:
        """Adds the actor's step and the critic's step to `flow`."""
        whole_number("max_rounds", self.max_rounds)
        check_fraction("approval_threshold", self.approval_threshold)
        flow.step("actor", self._act, to=["critic"])
        flow.step("critic", self._review, to=["actor", FINISH])

    async def _act(self, turn: Turn) -> str:
        result = await turn.delegate(self.actor, turn.final(_to_revise(turn.notes)))
        turn.notes["draft"] = result.output
        return "critic"

    async def _review(self, turn: Turn) -> str:
        review = (await turn.delegate(self.critic, _to_review(turn.notes["draft"]), Review)).parsed
        ends = await _verdict(turn, review, self.approval_threshold, "max_rounds", self.max_rounds)
        return FINISH if ends else "actor"
