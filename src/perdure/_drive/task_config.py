"""What a task's code is handed: its config, its runtime, and the parameters that it names."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from perdure._drive import bridge
from perdure._io.driver import now
from perdure._model import constants as names
from perdure._model import foreign
from perdure._model.config import traced_metadata
from perdure._model.runtime import ExecutionInfo, Runtime, ServerInfo, discard
from perdure._model.withheld import runtime_class
from perdure._plan.actions import Action

if TYPE_CHECKING:
    from perdure._drive.scope import TaskScope


def injected(scope: TaskScope, action: Action, filled: int) -> dict[str, Any]:
    """The keyword arguments that `action` wants, after `filled` positional ones."""
    found = {}
    for name, position, optional in action.wants:
        if position is None or position >= filled:
            value = _provided(scope, name)
            if value is not None or not optional:
                found[name] = value
    return found


def _provided(scope: TaskScope, name: str) -> Any:
    match name:
        case "config":
            return scope.config()
        case "runtime":
            return runtime_of(scope)
        case "writer":
            return scope.write
        case "store":
            return scope.run.setup.store
        case "previous":
            return scope.step.values.get(names.PREVIOUS)
    return scope.role.error


def runtime_of(scope: TaskScope) -> Runtime[Any]:
    run, attempt = scope.run, scope.attempt
    given, run_id, context = run.config[names.CONF], run.run_id, run.options.context
    attempt.first_began = attempt.first_began or now()
    pulse = scope.pulse or (scope.top.pulse if scope.role.config else None)
    return runtime_class(Runtime, context)(
        context=context,
        store=run.setup.store,
        stream_writer=scope.write,
        heartbeat=pulse.beat if pulse else discard,
        previous=scope.step.values.get(names.PREVIOUS),
        execution_info=ExecutionInfo(
            checkpoint_id=run.id_of(scope.step.checkpoint),
            checkpoint_ns=scope.ns,
            task_id=scope.id,
            thread_id=given.get("thread_id"),
            run_id=str(run_id) if run_id else None,
            node_attempt=attempt.number,
            node_first_attempt_time=attempt.first_began,
        ),
        server_info=_server_info(given),
        control=run.own_control(),
        user_id=run.options.user_id,
    )


def _server_info(configurable: Mapping[str, Any]) -> ServerInfo | None:
    assistant, graph = configurable.get("assistant_id"), configurable.get("graph_id")
    user = configurable.get("langgraph_auth_user")
    user = user if hasattr(user, "identity") else None
    if assistant is None and graph is None and user is None:
        return None
    return ServerInfo(str(assistant or ""), str(graph or ""), user)


def metadata_of(scope: TaskScope) -> dict[str, Any]:
    if scope.parent is not None and scope.role.config is not None:
        return metadata_of(scope.parent)
    by_edge = scope.parent is None and scope.task.send is None
    return {
        **traced_metadata(scope.run.config),
        "langgraph_step": scope.step.checkpoint.step + 1,
        "langgraph_node": scope.node.name,
        "langgraph_triggers": scope.node.triggers if by_edge else (names.PUSH,),
        "langgraph_path": scope.task.path,
        "langgraph_checkpoint_ns": scope.ns,
        **(scope.node.metadata or {}),
    }


def config_of(scope: TaskScope) -> dict[str, Any]:
    run = scope.run
    config = dict(scope.role.config or run.config)
    if scope.role.config is None:
        config["metadata"] = metadata_of(scope)
        if scope.span is not None:
            config["callbacks"] = scope.span.callbacks()
        if scope.pulse and scope.pulse.on_progress and bridge.installed:
            callbacks = config.get("callbacks")
            config["callbacks"] = bridge.installed.on_any_event(callbacks, scope.progress)
    config.setdefault("recursion_limit", run.limit)  # or LangChain fills in its own, of 25
    config.setdefault("callbacks", None)
    config.pop("run_name", None)
    config.pop("run_id", None)
    config[names.CONF] = {
        **config.get(names.CONF, {}),
        "checkpoint_ns": scope.ns,
        "checkpoint_id": None,
        "checkpoint_map": {**run.lineage.parents, run.ns: run.id_of(scope.step.checkpoint)},
        names.CONFIG_KEY_SCOPE: scope,
        names.CONFIG_KEY_TASK_ID: scope.id,
        names.CONFIG_KEY_RUNTIME: runtime_of(scope),
        names.CONFIG_KEY_READ: scope.read,
        names.CONFIG_KEY_SEND: scope.send,
    }
    if foreign.is_loaded():
        config[names.CONF] |= foreign.Refusals(scope.top.node.name, scope.fail_with).entries()
    return config


class LazyConfig(Mapping[str, Any]):
    """The task's config for LangChain to inherit, built only if some Runnable looks at it."""

    __slots__ = ("scope",)

    def __init__(self, scope: TaskScope) -> None:
        self.scope = scope

    def __getitem__(self, key: str) -> Any:
        return self.scope.config()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scope.config())

    def __len__(self) -> int:
        return len(self.scope.config())

    def items(self) -> ItemsView[str, Any]:
        return self.scope.config().items()

    def copy(self) -> dict[str, Any]:
        return self.scope.config().copy()
