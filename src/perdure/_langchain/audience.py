"""Whether anyone would hear of a call through LangChain's callbacks.

Telling of a call costs more than making it, so a call that nobody hears goes around them.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from operator import attrgetter, is_
from types import FunctionType, ModuleType
from typing import Any

from langchain_core.callbacks import base, manager
from langchain_core.globals import get_debug
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import (
    _configure_hooks,
    _tracing_v2_is_enabled,
    tracing_v2_callback_var,
)
from langchain_core.utils.env import env_var_is_set
from langsmith._internal import _context as _langsmith
from langsmith.utils import get_env_var

from perdure._drive.outside import stand_in_of
from perdure._drive.scope import TaskScope, ambient_config
from perdure._drive.task_config import LazyConfig
from perdure._langchain.model_call.watcher import WatcherHook

_TRACING_VARIABLES = [
    tracing_v2_callback_var,
    *(one for one in vars(_langsmith).values() if isinstance(one, ContextVar)),
]


# Going around LangChain relies on what it does inside, so it is done only up to these versions.
_TESTED = {"langchain_core": (1, 9), "langchain_openai": (1, 8)}


@cache
def is_tested(package: str) -> bool:
    from importlib.metadata import PackageNotFoundError, version

    with suppress(PackageNotFoundError, KeyError, ValueError):
        return tuple(map(int, version(package).split(".")[:2])) <= _TESTED[package]
    return False


def is_heard(config: Mapping[str, Any]) -> bool:
    """By a handler in `config`, or by one that adds itself to every call."""
    return bool(
        has_handlers(config.get("callbacks"))
        or get_debug()
        # Tracers such as MLflow and OpenInference add themselves to each manager as it is made.
        or not _is_original(vars(base.BaseCallbackManager)["__init__"], "langchain_core.")
        or not _is_original(manager._configure, "langchain_core.")
        or (_may_trace() and _tracing_v2_is_enabled())
        or any(_is_set(var, env) for var, _, _, env in _configure_hooks)
    )


def is_unheard(scope: TaskScope, config: Mapping[str, Any] | None, callee: Any) -> bool:
    """Of a call that the running task makes of a model or a tool. A stand-in hears calls too."""
    return is_tested("langchain_core") and not (
        has_handlers(callee.callbacks)
        or callee.verbose
        or (config and has_handlers(config.get("callbacks")))
        or is_heard(_inherited())
        or stand_in_of(scope) is not None
    )


def _inherited() -> Mapping[str, Any]:
    """A config with the same callbacks as the running code's own, which is slow to build."""
    config: Any = var_child_runnable_config.get()
    while type(config) is LazyConfig and not (config.scope.span or config.scope.pulse):
        given = config.scope.role.config
        config = config.scope.run.config if given is None else given
    return (ambient_config() or {}) if config is None else config


def has_handlers(callbacks: Any) -> bool:
    return bool(getattr(callbacks, "handlers", callbacks))


class Originals:
    """Functions of a package that a call goes around, unless a tracer or mock has replaced one."""

    def __init__(self, package: str, *names: str) -> None:
        self._package, self._names = package, frozenset(names)
        self._get = attrgetter(*names, names[0])  # which gives a tuple only for several
        self._known: tuple[Any, ...] = ()  # the last that were found to be the package's

    def are_in(self, owner: Any) -> bool:
        """`owner` is a module, or an object whose methods they are."""
        holder = owner if type(owner) is ModuleType else type(owner)
        try:
            found = self._get(holder)
        except AttributeError:
            return False
        if holder is not owner and not vars(owner).keys().isdisjoint(self._names):
            return False
        # By identity, since a tracer's wrapper may claim to equal what it wraps.
        if self._known and all(map(is_, self._known, found)):
            return True
        if not all(_is_original(function, self._package) for function in found):
            return False
        self._known = found
        return True


def _is_original(function: Any, package: str) -> bool:
    if type(function) is not FunctionType:
        return False
    module: str = function.__globals__.get("__name__", "")  # `wraps` copies `__module__`
    if module == "perdure._langchain.stand_ins":
        return _is_original(vars(function)["__wrapped__"], package)
    return module.startswith(package)


def _may_trace() -> bool:
    """A quick no, since LangSmith takes as long to say it as a small graph takes to run."""
    return bool(
        any(map(ContextVar.get, _TRACING_VARIABLES))
        or getattr(_langsmith, "_GLOBAL_TRACING_ENABLED", True)
        or get_env_var("TRACING_V2", default=get_env_var("TRACING", default="")) == "true"
    )


def _is_set(variable: Any, env: str | None) -> bool:
    if type(variable) is WatcherHook:
        return False
    return variable.get() is not None or (env is not None and env_var_is_set(env))
