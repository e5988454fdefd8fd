"""`Workflow`: steps in an order that you fix, each given what the one before it returned."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from langchain_core.messages import BaseMessage
from pydantic_core import to_json

from perdure._api.builder import StateGraph
from perdure._api.graph import AnyGraph
from perdure._drive.questions import When
from perdure._drive.run import Run
from perdure._io import background
from perdure._io.aio import ASYNC
from perdure._io.driver import Driver
from perdure._langchain.tools.node import is_destructive
from perdure._model.budgets import Budget
from perdure._model.cached import cached_property
from perdure._model.constants import CONF, END, MISSING, START
from perdure._model.control import Interrupt
from perdure._model.numbers import whole_number
from perdure._model.snapshots import Config
from perdure._plan.actions import Action, action_of, name_of
from perdure._threads.handles import RunHandle
from perdure._threads.starting import IfBusy, Order, key_in_task
from perdure.agents.agent import Agent
from perdure.agents.context import RUN_KEY, checked_metadata
from perdure.agents.events import Event
from perdure.agents.persistence import Persistence
from perdure.agents.results import Usage, answered
from perdure.agents.sessions import Sessions
from perdure.agents.state import USAGE_KEY, charge
from perdure.agents.workflow_graph import (
    GATHER,
    Design,
    Router,
    State,
    compile_design,
    sync_or_async,
)


@dataclass(frozen=True)
class WorkflowResult:
    """What a workflow's run returns: its `output`, and the nodes that it visited.

    `output` is None while the run waits for what `pending` lists.
    """

    output: Any
    visited: list[str]  # the nodes that have run, in order
    per_step: dict[str, Any]  # what each of them last returned
    interrupted: bool
    pending: tuple[Interrupt[Any], ...]
    usage: Usage  # of its agents
    session_id: str | None
    run_id: str | None

    @property
    def interrupts(self) -> tuple[Interrupt[Any], ...]:
        """The open questions: the same as `pending`, under the name that graphs use."""
        return self.pending


class Workflow:
    """Nodes and edges. A node is a function of one value, an agent, a workflow or a graph.

    `db` is a path, a URL or a saver; without it sessions live in memory. Workers know a
    workflow's sessions by its `name`. `max_steps` bounds how many nodes one run visits.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        db: Any = None,
        store: Any = None,
        memory: Any = None,
        budget: Budget | None = None,
        record: bool | None = None,
        max_steps: int = 1000,
        version: str | None = None,
        migrations: Mapping[Any, Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise TypeError(f"A workflow's name must be text that is not empty, not {name!r:.100}.")
        self.name, self.budget, self.record = name or "workflow", budget, record
        self._design = Design(self.name, whole_number("max_steps", max_steps), name is not None)
        self.version, self._migrations = version, migrations
        self._persistence = Persistence(db, store, memory)
        self.memory = self._persistence.memory

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    def add_node(self, name: str, node: Any) -> Self:
        """Adds a step, such as a function or an agent, under a name that edges refer to."""
        if not isinstance(name, str):
            raise TypeError(f"A node's name comes first, and is text, not {name!r:.100}.")
        if name in self._design.nodes or name == GATHER:
            raise ValueError(f"The node name {name!r} is taken in {self!r}. Choose another.")
        if node is self:
            raise ValueError(f"{self!r} cannot be its own node. For a loop, use add_router.")
        StateGraph(State)._new_name(name)
        if not isinstance(node, Workflow):  # which may get its own nodes later
            _action(node)
        self._design.nodes[name] = partial(_action, node)
        return self._changed()

    def add_edge(self, source: str, target: str) -> Self:
        """Give `target` what `source` returns. A node that several edges lead to is a join."""
        if (edge := _edge(source, target)) not in self._design.edges:
            self._design.edges.append(edge)
            self._design.declared.append(edge)
        return self._changed()

    def add_router(
        self,
        source: str,
        fn: Callable[..., Any],
        routes: Mapping[Any, str],
        *,
        default: str | None = None,
    ) -> Self:
        """Give what `source` returns, unchanged, to the node `routes[fn(value)]`."""
        if not isinstance(routes, Mapping) or not (routes or default):
            raise TypeError(f"routes must be a dict from what fn returns to nodes: {routes!r:.100}")
        if source in self._design.routers:
            raise ValueError(f"Node {source!r} has a router already. Put all routes in one.")
        choices: dict[Hashable, str] = dict(routes)
        router = Router(_action(fn), choices, default)
        self._design.declared += [_edge(source, target) for target in router.ends.values()]
        self._design.routers[source] = router
        return self._changed()

    def _changed(self) -> Self:
        self.__dict__.pop("bound", None)
        return self

    @cached_property
    def bound(self) -> AnyGraph:
        """By this name the engine finds the graph that a node wraps."""
        saver, store = self._persistence.saver, self._persistence.store
        return compile_design(
            self._design,
            checkpointer=saver,
            store=store,
            budget=self.budget,
            record=self.record,
            version=self.version,
            migrations=self._migrations,
        )

    @property
    def graph(self) -> AnyGraph:
        """The compiled graph, from `{"input": value}` to `{"output": value}`."""
        return self.bound

    async def run(
        self,
        value: Any = None,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Budget | None = None,
    ) -> WorkflowResult:
        """Run from START to the end, or to a pause. Sessions and users are as for an agent."""
        return await _Runs(self).perform(
            ASYNC, _input(value, metadata, self.graph), session_id, user_id, budget
        )

    def run_sync(self, value: Any = None, **options: Any) -> WorkflowResult:
        """`run`, blocking. It works where an event loop is running too."""
        return background.block_on(self.run(value, **options))

    def start(
        self,
        value: Any = None,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        budget: Budget | None = None,
        delay: When | None = None,
        key: str | None = None,
        if_busy: IfBusy = "enqueue",
    ) -> RunHandle[WorkflowResult]:
        """Commit a run for any worker to perform. The last three options are `graph.start`'s."""
        order = Order(user_id, None, delay, key_in_task(key), if_busy, budget, _result_of)
        return _Runs(self)._start(_input(value, metadata, self.graph), session_id, order)

    async def astart(self, value: Any = None, **options: Any) -> RunHandle[WorkflowResult]:
        """Commits a run for a worker, and returns its handle. The async form of `start`."""
        return await ASYNC.blocking(lambda: self.start(value, **options))

    async def resume(
        self,
        session_id: str,
        answer: Any = MISSING,
        *,
        user_id: str | None = None,
        budget: Budget | None = None,
    ) -> WorkflowResult:
        """Answer the session's question or, without `answer`, go on after an error or a crash."""
        return await _Runs(self)._resume(ASYNC, session_id, answer, user_id, budget)  # type: ignore[return-value]

    def resume_sync(self, session_id: str, answer: Any = MISSING, **options: Any) -> WorkflowResult:
        """Answers a session's question, or goes on without an answer.

        The blocking form of `resume`.
        """
        return background.block_on(self.resume(session_id, answer, **options))

    async def stream(
        self,
        value: Any = MISSING,
        *,
        session_id: str | None = None,
        user_id: str | None = None,
        answer: Any = MISSING,
        metadata: Mapping[str, Any] | None = None,
        budget: Budget | None = None,
    ) -> AsyncGenerator[Event]:
        """The events of `run` or, given a session and no value, of `resume`; its agents' too."""
        goes_on = value is MISSING and (session_id is not None or answer is not MISSING)
        runs, value = _Runs(self), None if value is MISSING else value
        input = None if goes_on else _input(value, metadata, self.graph)
        run, input = await runs._opened(ASYNC, input, session_id, answer, user_id, budget)
        async with aclosing(runs._events(run, input, value)) as events:
            async for event in events:
                yield event

    def stream_sync(self, value: Any = MISSING, **options: Any) -> Iterator[Event]:
        """Yields the events of a run or a resume. The blocking form of `stream`."""
        return background.iterated(self.stream(value, **options))

    async def signal(
        self,
        session_id: str,
        name: str,
        payload: Any = None,
        *,
        user_id: str | None = None,
        key: str | None = None,
    ) -> None:
        """Queue `payload` for the session's `wait_for(name)`. A worker or `resume` then goes on."""
        await _Runs(self).signal(session_id, name, payload, user_id=user_id, key=key)

    def signal_sync(self, session_id: str, name: str, payload: Any = None, **options: Any) -> None:
        """Queues a payload for a session's `wait_for`. The blocking form of `signal`."""
        _Runs(self).signal_sync(session_id, name, payload, **options)

    async def pending(
        self, session_id: str, *, user_id: str | None = None
    ) -> tuple[Interrupt[Any], ...]:
        """What the session waits for. An approver gets the questions that name them."""
        return await _Runs(self).pending(session_id, user_id=user_id)

    def pending_sync(self, session_id: str, **options: Any) -> tuple[Interrupt[Any], ...]:
        """Returns a session's open questions. The blocking form of `pending`."""
        return _Runs(self).pending_sync(session_id, **options)

    def invoke(self, input: Any, config: Config | None = None, **kwargs: Any) -> Any:
        """What a graph calls when the workflow is its node. Otherwise use `run_sync`."""
        return self.graph.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: Config | None = None, **kwargs: Any) -> Any:
        """Calls the workflow's graph, as a Runnable. To get a `WorkflowResult`, use `run`."""
        return await self.graph.ainvoke(input, config, **kwargs)

    def get_name(self) -> str:
        """The workflow's name, by which workers know its sessions."""
        return self.name

    def close(self) -> None:
        """Close the database, if the workflow opened it."""
        self._persistence.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Runs(Sessions):
    """An agent's rules for sessions and users, around a workflow's graph."""

    def __init__(self, workflow: Workflow) -> None:
        self.name, self.bound = workflow.name, workflow.graph

    async def perform(self, io: Driver, input: Any, *whose: Any) -> WorkflowResult:
        return await self._execute(self._new_run(io, *whose), input)  # type: ignore[return-value]

    def _result(self, run: Run) -> Any:
        values = run.output() or {}
        if run.caller is not None:
            charge(values.get(USAGE_KEY, {}))
        return _result_of(values, run.questions(), run.config[CONF].get("thread_id"))


def _result_of(
    values: Any, asked: Sequence[Interrupt[Any]], session_id: str | None
) -> WorkflowResult:
    return WorkflowResult(
        output=None if asked else values.get("output"),
        visited=list(values.get("visited", ())),
        per_step=dict(values.get("per_step", {})),
        interrupted=bool(asked),
        pending=tuple(asked),
        usage=Usage(**values.get(USAGE_KEY, {})),
        session_id=session_id,
        run_id=values.get(RUN_KEY, {}).get("run_id"),
    )


def _input(value: Any, metadata: Any, graph: Any) -> dict[str, Any]:
    return {"input": value, "run_options": {"metadata": checked_metadata(metadata, graph)}}


def _edge(source: Any, target: Any) -> tuple[str, str]:
    if not (isinstance(source, str) and isinstance(target, str)):
        raise TypeError(
            f"An edge joins two nodes by name, not {source!r:.100} and {target!r:.100}. "
            "For a join, add one edge from each of its sources."
        )
    if source == END or target == START:
        raise ValueError("No edge can leave END or lead to START.")
    return source, target


def _action(node: Any) -> Action:
    if isinstance(node, Agent):
        return sync_or_async(node.graph, partial(_ask, node))
    if isinstance(node, Workflow):
        return sync_or_async(node.graph, partial(_nested, _Runs(node)))
    if is_destructive(node):
        raise TypeError(
            f"Tool {name_of(node)!r} is destructive, and only an agent asks for approval. "
            "Give it to an Agent, or call it from a node that asks with interrupt() first."
        )
    if inspect.isgeneratorfunction(node) or inspect.isasyncgenfunction(node):
        raise TypeError(
            f"{node!r:.100} yields, and must return its value. To stream, use `writer`."
        )
    return action_of(node)


async def _ask(agent: Agent, io: Driver, value: Any) -> Any:
    parts = value if isinstance(value, list) and value else [value]
    if not (isinstance(value, str) or all(isinstance(part, BaseMessage) for part in parts)):
        value = to_json(value, bytes_mode="base64", fallback=str).decode()
    result = answered(await agent._as_subgraph(io, value), agent.name)
    return result.output if agent.output_schema is None else result.parsed


async def _nested(runs: _Runs, io: Driver, value: Any) -> Any:
    return (await runs.perform(io, _input(value, None, runs.graph), None, None, None)).output
