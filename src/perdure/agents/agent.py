"""`Agent`: instructions, a model and tools, compiled to a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any, Literal, Self

from langchain_core.tools import BaseTool, StructuredTool

from perdure._api import calls
from perdure._api.threads import async_driver
from perdure._drive.scope import running_scope
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._langchain.model_call.call import TIMEOUT
from perdure._langchain.model_call.requests import tool_name
from perdure._langchain.tools.injection import value_in
from perdure._model.budgets import Budget
from perdure._model.cached import cached_property
from perdure._model.ids import digest
from perdure._model.limits import Limits
from perdure._model.numbers import whole_number
from perdure._model.snapshots import Config
from perdure.agents.approvals import Rules
from perdure.agents.architectures import ReAct, resolve
from perdure.agents.flow import Architecture, Flow
from perdure.agents.memory.tools import tools_on
from perdure.agents.models import Model
from perdure.agents.outputs import OutputSchema
from perdure.agents.permissions import Policy, checked_policy, is_judge
from perdure.agents.persistence import Persistence
from perdure.agents.results import answered, as_tool_result
from perdure.agents.sessions import Sessions
from perdure.agents.tools import Toolbox

_USUAL_WINDOW = 128_000  # tokens, for a model that does not say


class Agent(Sessions):
    """A model that works on requests with tools, in sessions that outlast pauses and crashes.

    `db` is a path, a URL or a saver; without it sessions live in memory. Workers know an
    agent's sessions by its `name`. Without one, it takes them only while the agent is unchanged.
    """

    def __init__(
        self,
        instructions: str = "",
        *,
        model: Any,
        tools: Iterable[Any] = (),
        name: str | None = None,
        description: str | None = None,
        db: Any = None,
        store: Any = None,
        memory: Any = None,
        architecture: Architecture | str = "react",
        permissions: Policy | None = None,
        approval_handler: Callable[..., Any] | None = None,
        output_schema: Any = None,
        output_retries: int = 2,
        budget: Budget | None = None,
        limit: Limits = None,
        record: bool = True,
        max_turns: int = 50,
        history: Literal["trim", "summarize"] = "trim",
        max_history_tokens: int | None = None,
        model_retries: int = 3,
        model_timeout: float = TIMEOUT,
        version: str | None = None,
        migrations: Mapping[Any, Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
    ) -> None:
        if not isinstance(instructions, str):
            raise TypeError(f"instructions must be text, not {instructions!r:.100}.")
        if not (approval_handler is None or is_judge(approval_handler)):
            raise TypeError("approval_handler must be a function of (call) or (call, user_id).")
        self.instructions = instructions
        self.description = instructions.strip()[:300] if description is None else description
        retries = whole_number("model_retries", model_retries, 0)
        self.model = Model(model, retries, model_timeout, calls.checked_limits(limit))
        self.architecture = resolve(architecture)
        policies = () if permissions is None else (checked_policy(permissions),)
        self.rules = Rules(policies, approval_handler)
        self.output_schema = None if output_schema is None else OutputSchema(output_schema)
        self.output_retries = whole_number("output_retries", output_retries, 0)
        self.budget, self.max_turns = budget, whole_number("max_turns", max_turns)
        self.history = calls.one_of("history", history, ("trim", "summarize"))
        if max_history_tokens is not None:
            whole_number("max_history_tokens", max_history_tokens)
        self._max_history_tokens = max_history_tokens
        self.version, self._migrations, self.record = version, migrations, record
        self._persistence = Persistence(db, store, memory)
        self.memory = self._persistence.memory
        given = [*_listed(tools), *getattr(self.architecture, "tools", ())]
        if self.memory is not None:
            given += tools_on(self.memory, follows_run=memory is True)
        self.toolbox = Toolbox(given)
        self.is_named, self.name = name is not None, name or self._default_name()
        self._compile()

    def _compile(self) -> None:
        builder = Flow(self)._built()
        self.bound = builder.compile(
            self._persistence.saver,
            store=self._persistence.store,
            name=self.name if self.is_named else None,
            budget=self.budget,
            record=self.record,
            version=self.version,
            migrations=self._migrations,
        )
        self.bound.name, plan = self.name, self.bound._plan
        plan.made_of = self._identified_by()
        plan.former_labels = () if self.is_named else (self.name,)

    def _identified_by(self) -> Any:
        """What tells the agent's sessions from those of others, if it has no name."""
        return self.instructions, self.model.given, self.toolbox.local, self.architecture

    def _default_name(self) -> str:
        members = getattr(self.architecture, "members", {})
        parts = [self.instructions, *sorted(one.name for one in self.toolbox.local)]
        parts += [f"{role}={member.name}" for role, member in members.items()]
        return f"{self.architecture.name}-{digest(repr(parts))[:8]}"

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r})"

    @property
    def _window(self) -> int:
        return self.model.window or _USUAL_WINDOW

    @property
    def _history_limit(self) -> int:
        """Leaves room for the instructions, the tools and the error of estimating."""
        return self._max_history_tokens or self._window * 2 // 3

    def _variant(self, **changes: Any) -> Agent:
        """A copy with other attributes, for an architecture to call."""
        twin = copy(self)
        twin.__dict__.pop("_as_react", None)
        twin.__dict__.update(changes)
        twin._compile()
        return twin

    @cached_property
    def _as_react(self) -> Agent:
        return self._variant(architecture=ReAct(), output_schema=None, budget=None)

    def as_tool(self, name: str | None = None, description: str | None = None) -> BaseTool:
        """A tool that gives this agent a task, and returns its reply."""

        async def ask(task: str) -> str:
            return as_tool_result(await self.run(task))

        def ask_sync(task: str) -> str:
            return as_tool_result(self.run_sync(task))

        told = description or self.description or "Gives a task to another agent."
        return StructuredTool.from_function(ask_sync, ask, name or tool_name(self.name), told)

    def invoke(self, input: Any, config: Config | None = None, **kwargs: Any) -> Any:
        """What a graph calls when the agent is its node. Otherwise use `run_sync`."""
        return drive(self._as_node(SYNC, input))

    async def ainvoke(self, input: Any, config: Config | None = None, **kwargs: Any) -> Any:
        """Runs the agent as a node, on a graph's state. To ask it something, use `run`."""
        return await self._as_node(async_driver(), input)

    def get_name(self) -> str:
        """The agent's name, which `add_node(agent)` gives to its node."""
        return self.name

    async def _as_node(self, io: Driver, state: Any) -> dict[str, Any]:
        if (scope := running_scope()) is None:
            raise TypeError("invoke() is for an agent that is a node. Call run() or run_sync().")
        messages = list(value_in(state, "messages") or ())
        prompt = state if isinstance(state, str) else value_in(state, "prompt")
        if not (messages or prompt):
            raise ValueError(
                f"Agent {self.name!r} is a node of a graph whose state has no 'messages' or "
                "'prompt'. Add one, or call agent.run() from a function that is the node."
            )
        result = await self._as_subgraph(io, messages or prompt)
        update = {"messages": result.messages[len(messages) :], "output": result.output}
        update |= {"parsed": result.parsed} if self.output_schema else {}
        update["stop_reason"] = result.stop_reason
        update = {key: value for key, value in update.items() if key in scope.run.plan.writable}
        if "stop_reason" not in update and update.keys() & {"output", "parsed"}:
            answered(result, self.name)  # a message says how it ended, and these do not
        return update

    def close(self) -> None:
        """Disconnect its MCP servers, and close the database if the agent opened it."""
        for member in getattr(self.architecture, "members", {}).values():
            member.close()
        for server in self.toolbox.servers:
            server.close()
        self._persistence.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(tools: Any) -> list[Any]:
    alone = isinstance(tools, BaseTool | str | Mapping) or not isinstance(tools, Iterable)
    return [] if tools is None else [tools] if alone else list(tools)
