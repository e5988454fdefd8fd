"""Small private helpers of LangGraph's that libraries import."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from langchain_core.runnables import Runnable

from perdure._drive.config_merging import merge as merge_configs
from perdure._drive.scope import ambient_config
from perdure._model.constants import CONF, DEFAULT_RECURSION_LIMIT

__all__ = ["merge_configs"]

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
