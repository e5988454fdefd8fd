"""Runs the calls of one message side by side: in a graph as recorded children, else plainly."""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import ToolCall

from perdure._drive import children
from perdure._drive.scope import TaskScope, scope_of
from perdure._io.driver import Driver
from perdure._langchain.pair import both_forms
from perdure._langchain.tools.results import Shape, without_keys
from perdure._model.ids import digest
from perdure._plan.actions import Action, Want

_WANTS_CONFIG = (Want("config", None, False),)
_as_json = json.JSONEncoder(sort_keys=True, default=lambda value: type(value).__name__).encode


@dataclass
class Job:
    call: ToolCall
    name: str
    run: Callable[[Driver, dict[str, Any]], Coroutine[Any, Any, Any]]
    blocks: bool  # it has no async form, so an async run gives it a thread
    parts: list[Any] | None = None  # its messages and Commands, once it has run

    @property
    def label(self) -> str:
        """Names the arguments too: no record or approval may pass to a different call."""
        try:
            text = _as_json(self.call["args"])
        except (TypeError, ValueError):
            text = ""
        return f"{self.name}#{digest(text)[:12]}"

    def action(self, untracked: frozenset[str] = frozenset()) -> Action:
        async def perform(io: Driver, config: dict[str, Any]) -> Any:
            result = await self.run(io, config)
            self.parts = result if isinstance(result, list) else [result]
            return [self.call["id"], *(without_keys(part, untracked) for part in self.parts)]

        func, afunc = both_forms(perform)
        return Action(func, func, None if self.blocks else afunc, _WANTS_CONFIG)


async def run_all(io: Driver, config: dict[str, Any], jobs: Sequence[Job], shape: Shape) -> Any:
    """The node's update, with the results in the order of the calls."""
    if (scope := scope_of(config)) is None:
        await _unrecorded(io, config, jobs)
    elif jobs:
        await _recorded(scope, io, config, jobs, shape)
    return shape.combined([part for job in jobs for part in job.parts or ()])


async def _recorded(
    scope: TaskScope, io: Driver, config: dict[str, Any], jobs: Sequence[Job], shape: Shape
) -> None:
    untracked = frozenset(scope.run.plan.untracked)
    calls = [(job.label, job.action(untracked)) for job in jobs]
    records = await children.gather(scope, io, config, calls, [job.name for job in jobs])
    for job, (call_id, *parts) in zip(jobs, records, strict=True):
        if job.parts is None:
            # A node that asks its model again gets the same call under a new id.
            job.parts = shape.readdressed(parts, call_id, job.call["id"])


async def _unrecorded(io: Driver, config: dict[str, Any], jobs: Sequence[Job]) -> None:
    errors: dict[int, BaseException] = {}

    async def perform(n: int) -> None:
        try:
            await io.call(jobs[n].action(), copy_context(), (config,), {}, None)
        except BaseException as error:
            errors[n] = error

    if len(jobs) == 1:
        await perform(0)
    else:
        group = io.group(config.get("max_concurrency"))
        for n in range(len(jobs)):
            group.start(perform, n)
        try:
            await group.join(io)
        except BaseException:
            group.cancel()
            raise
    if errors:
        raise errors[min(errors)]
