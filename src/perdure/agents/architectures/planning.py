"""Architectures that plan first: plan-and-execute, and ReWOO."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, model_validator

from perdure._model.numbers import whole_number
from perdure.agents.flow import Flow
from perdure.agents.turn import FINISH, Turn

_REFERENCE = re.compile(r"\{\{(\w+)\}\}")


class Plan(BaseModel):
    steps: list[str]


@dataclass(kw_only=True)
class PlanAndExecute:
    """Plans in words, carries out each step with the agent's tools, and then answers."""

    max_steps: int = 8
    name = "plan-and-execute"

    def build(self, flow: Flow) -> None:
        """Adds the steps that plan, execute and answer to `flow`."""
        whole_number("max_steps", self.max_steps)
        flow.step("plan", self._plan, to=["execute", "answer"])
        flow.step("execute", self._execute, to=["execute", "answer"])
        flow.step("answer", self._answer, to=[FINISH])

    async def _plan(self, turn: Turn) -> str:
        tools = "".join(f"\n- {one.name}: {one.description}" for one in await turn.tools())
        prompt = (
            f"Do not answer yet. Plan the work on my request in at most {self.max_steps} steps."
        )
        steps = (await turn.ask(prompt + (tools and f" The tools:{tools}"), Plan)).steps
        turn.notes.update(plan=steps[: self.max_steps], done=[], cut=len(steps) > self.max_steps)
        await turn.emit("plan", steps=turn.notes["plan"])
        return "execute" if steps else "answer"

    async def _execute(self, turn: Turn) -> str:
        plan, done = turn.notes["plan"], turn.notes["done"]
        step = plan[len(done)]
        done.append(await turn.work(f"{_progress(turn)}\n\nCarry out this step alone: {step}"))
        await turn.emit("step", step=step, output=done[-1])
        return "execute" if len(done) < len(plan) else "answer"

    async def _answer(self, turn: Turn) -> str:
        answer = await turn.ask(turn.final(f"{_progress(turn)}\n\nNow answer my request."))
        return turn.finish(answer, "max_steps" if turn.notes["cut"] else "completed")


def _progress(turn: Turn) -> str:
    plan, done = turn.notes["plan"], turn.notes["done"]
    results = [*(f"\n   Result: {result}" for result in done), *[""] * len(plan)]
    return "The plan:" + "".join(f"\n{n + 1}. {step}{results[n]}" for n, step in enumerate(plan))


class PlannedCall(BaseModel, extra="forbid"):  # or "arguments" would make a call without any
    id: str = Field(pattern=r"^\w+$")
    tool: str
    args: dict[str, Any] = {}


class CallPlan(BaseModel):
    steps: list[PlannedCall]

    @model_validator(mode="after")
    def _in_order(self) -> CallPlan:
        ids = [step.id for step in self.steps]
        if len(set(ids)) < len(ids):
            raise ValueError("each step needs an id of its own")
        for n, step in enumerate(self.steps):
            if unknown := _needs(step.args) - set(ids[:n]):
                raise ValueError(f"{step.id} refers to {sorted(unknown)}, which is no earlier step")
        return self


@dataclass(kw_only=True)
class ReWOO:
    """Plans every tool call at once, and runs them without the model: two model calls in all."""

    max_steps: int = 8
    name = "rewoo"

    def build(self, flow: Flow) -> None:
        """Adds the steps that plan, call the planned tools and answer to `flow`."""
        whole_number("max_steps", self.max_steps)
        flow.step("plan", self._plan, to=["tools", "answer"])
        flow.step("tools", self._call, to=["tools", "answer"])
        flow.step("answer", self._answer, to=[FINISH])

    async def _plan(self, turn: Turn) -> str:
        tools = [f"- {t.name}: {t.description} {json.dumps(t.args)}" for t in await turn.tools()]
        prompt = (
            f"Do not answer yet. Plan at most {self.max_steps} tool calls, with ids E1, E2 and so "
            "on, that gather what my request needs. In an argument, {{E1}} stands for the result "
            "of E1. The tools:\n" + "\n".join(tools)
        )
        steps = (await turn.ask(prompt, CallPlan)).model_dump()["steps"]
        cut = len(steps) > self.max_steps
        turn.notes.update(plan=steps[: self.max_steps], results={}, failed=[], cut=cut)
        await turn.emit("plan", steps=turn.notes["plan"])
        return "tools" if steps else "answer"

    async def _call(self, turn: Turn) -> str:
        """Runs the calls whose inputs are ready, side by side."""
        plan, results, failed = (turn.notes[key] for key in ("plan", "results", "failed"))
        calls = []
        for step in [s for s in plan if s["id"] not in results and _needs(s["args"]) <= {*results}]:
            if missing := _needs(step["args"]).intersection(failed):
                results[step["id"]] = f"Not run, since {', '.join(sorted(missing))} failed."
                failed.append(step["id"])
            else:
                args = _filled(step["args"], results)
                calls.append({"id": step["id"], "name": step["tool"], "args": args})
        for result in await turn.use_tools(calls):
            results[result.tool_call_id] = str(result.text)
            failed += [result.tool_call_id] if result.status == "error" else []
        return "tools" if len(results) < len(plan) else "answer"

    async def _answer(self, turn: Turn) -> str:
        results = turn.notes["results"]
        found = "".join(
            f"\n{step['id']} = {step['tool']}({json.dumps(step['args'])}): {results[step['id']]}"
            for step in turn.notes["plan"]
        )
        answer = await turn.ask(turn.final(f"The tools gave:{found}\n\nNow answer my request."))
        return turn.finish(answer, "max_steps" if turn.notes["cut"] else "completed")


def _needs(args: dict[str, Any]) -> set[str]:
    return set(_REFERENCE.findall(json.dumps(args, ensure_ascii=False)))


def _filled(value: Any, results: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, results) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, results) for item in value]
    return _REFERENCE.sub(lambda found: results[found[1]], value) if type(value) is str else value
