"""Teams whose agents read each other's work: debate and blackboard."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import Field, create_model

from perdure._model.numbers import whole_number
from perdure.agents.architectures.members import checked_members, node_of, one_of, roster
from perdure.agents.flow import Flow
from perdure.agents.turn import FINISH, Turn

if TYPE_CHECKING:
    from perdure.agents.agent import Agent
    from perdure.agents.architectures.members import Members


async def _consult(turn: Turn, agent: Agent | None, prompt: str, schema: Any = None) -> Any:
    """Ask the agent that has this office or, without one, the team's own model."""
    if agent is None:
        return await turn.ask(prompt, schema)
    result = await turn.delegate(agent, prompt, schema)
    return result.output if schema is None else result.parsed


def _with_officers(members: dict[str, Agent], **officers: Agent | None) -> dict[str, Agent]:
    return checked_members(members | {f"({k})": v for k, v in officers.items() if v is not None})


def _listed(entries: Any) -> str:
    return "".join(f"\n\n[{role}]\n{text}" for role, text in entries)


@dataclass(kw_only=True)
class Debate:
    """All answer side by side, and then again having read the others, for `rounds` in all.

    It ends early once all say the same. Otherwise `judge`, or the team's model, decides.
    """

    debaters: Members
    judge: Agent | None = None
    rounds: int = 2
    name = "debate"

    def __post_init__(self) -> None:
        self._debaters = checked_members(self.debaters, least=2)
        self.members = _with_officers(self._debaters, judge=self.judge)
        whole_number("rounds", self.rounds)

    def build(self, flow: Flow) -> None:
        """Adds the debate's rounds and the judge's step to `flow`."""
        flow.step("debate", self._debate, to=["debate", "judge", FINISH])
        flow.step("judge", self._judge, to=[FINISH])

    async def _debate(self, turn: Turn) -> str:
        answers = await turn.gather(partial(self._argue, role) for role in self._debaters)
        positions = dict(zip(self._debaters, answers, strict=True))
        turn.notes.update(positions=positions, round=turn.notes.get("round", 0) + 1)
        await turn.emit("round", round=turn.notes["round"], positions=positions)
        if len({" ".join(answer.casefold().split()).rstrip(".!") for answer in answers}) == 1:
            return turn.finish(answers[0])
        return "debate" if turn.notes["round"] < self.rounds else "judge"

    async def _argue(self, role: str, turn: Turn) -> str:
        prompt = ""
        if positions := turn.notes.get("positions"):
            prompt = (
                f"You are {role} in a debate. The answers so far:{_listed(positions.items())}\n\n"
                "Weigh the others' reasons, and answer again."
            )
        return (await turn.delegate(self._debaters[role], turn.final(prompt))).output

    async def _judge(self, turn: Turn) -> str:
        prompt = (
            f"A debate on my request ended with:{_listed(turn.notes['positions'].items())}\n\n"
            "Judge it, and give the best answer."
        )
        return turn.finish(await _consult(turn, self.judge, turn.final(prompt)))


@dataclass(kw_only=True)
class Blackboard:
    """A coordinator picks who writes on a shared board next, and a decider answers from it.

    The team's own model holds each office that no agent is given for.
    """

    agents: Members
    coordinator: Agent | None = None
    decider: Agent | None = None
    max_rounds: int = 10
    name = "blackboard"

    def __post_init__(self) -> None:
        self._writers = checked_members(self.agents)
        self.members = _with_officers(
            self._writers, coordinator=self.coordinator, decider=self.decider
        )
        whole_number("max_rounds", self.max_rounds)
        agent = Field(description="Who works next, or null if the board is enough for an answer")
        self._next = create_model(
            "Next", agent=(one_of(self._writers) | None, agent), task=(str, "")
        )

    def build(self, flow: Flow) -> None:
        """Adds the coordinator's step, one step for each writer, and the decision to `flow`."""
        flow.step("coordinate", self._coordinate, to=[*map(node_of, self._writers), "decide"])
        for role in self._writers:
            flow.step(node_of(role), partial(self._write, role), to=["coordinate", "decide"])
        flow.step("decide", self._decide, to=[FINISH])

    async def _coordinate(self, turn: Turn) -> str:
        prompt = f"{_board(turn)}\n\nChoose who works on my request next:{roster(self._writers)}"
        choice = await _consult(turn, self.coordinator, prompt, self._next)
        turn.notes["task"] = choice.task
        return "decide" if choice.agent is None else node_of(choice.agent)

    async def _write(self, role: str, turn: Turn) -> str:
        prompt = f"{_board(turn)}\n\nAdd your part, as {role}. {turn.notes['task']}"
        text = (await turn.delegate(self._writers[role], prompt.strip())).output
        turn.notes["board"].append([role, text])
        await turn.emit("contribution", author=role, text=text)
        return "coordinate" if len(turn.notes["board"]) < self.max_rounds else "decide"

    async def _decide(self, turn: Turn) -> str:
        prompt = turn.final(f"{_board(turn)}\n\nNow answer my request.")
        reason = "completed" if len(turn.notes["board"]) < self.max_rounds else "max_rounds"
        return turn.finish(await _consult(turn, self.decider, prompt), reason)


def _board(turn: Turn) -> str:
    return f"The team's board:{_listed(turn.notes.setdefault('board', [])) or ' empty.'}"
