"""Small private helpers of LangGraph's that libraries import."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from langchain_core.runnables import Runnable

from perdure._api.nodes import PregelNode
from perdure._drive.config_merging import merge as merge_configs
from perdure._drive.scope import ambient_config
from perdure._langchain.pair import FunctionPair as RunnableCallable
from perdure._model.constants import CONF, DEFAULT_RECURSION_LIMIT, MISSING
from perdure._model.control import overwritten
from perdure._plan.specs import BranchSpec, StateNodeSpec
from perdure._storage.interop.base import V
from perdure._storage.stores.items import NOT_PROVIDED

__all__ = ["BranchSpec", "PregelNode", "RunnableCallable", "StateNodeSpec", "V", "merge_configs"]

CONFIG_KEY_CHECKPOINT_ID = "checkpoint_id"
CONFIG_KEY_CHECKPOINT_MAP = "checkpoint_map"
CONFIG_KEY_CHECKPOINT_NS = "checkpoint_ns"
CONFIG_KEY_THREAD_ID = "thread_id"
INPUT = "__input__"
NS_END, NS_SEP = ":", "|"
NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"

StreamChunk = tuple[tuple[str, ...], str, Any]
RunnableLike = Runnable[Any, Any] | Callable[..., Any] | Mapping[str, Any]


class DeprecatedKwargs(TypedDict):
    pass


class _DeltaSnapshot(NamedTuple):
    """Savers check values against it. Perdure hands them whole values, so none is one."""

    value: Any


def patch_configurable(config: Mapping[str, Any] | None, patch: Mapping[str, Any]) -> Any:
    config = config or {}
    return {**config, CONF: {**config.get(CONF, {}), **patch}}


def ensure_config(*configs: Mapping[str, Any] | None) -> dict[str, Any]:
    defaults = {"tags": [], "metadata": {}, "recursion_limit": DEFAULT_RECURSION_LIMIT}
    return {"callbacks": None, **merge_configs(defaults, ambient_config(), *configs)}


def _get_overwrite(write: Any) -> tuple[bool, Any]:
    return (False, None) if (value := overwritten(write)) is MISSING else (True, value)


def _ensure_ttl(ttl_config: Any, ttl: Any = NOT_PROVIDED) -> Any:
    return (ttl_config or {}).get("default_ttl") if ttl is NOT_PROVIDED else ttl


def _ensure_refresh(ttl_config: Any, refresh_ttl: bool | None = None) -> Any:
    return (ttl_config or {}).get("refresh_on_read", True) if refresh_ttl is None else refresh_ttl
