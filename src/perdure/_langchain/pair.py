"""A Runnable made of a sync and an async function, whose parameters are filled like a node's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

from langchain_core.runnables import Runnable, RunnableConfig

from perdure._api import hook
from perdure._api.threads import async_driver
from perdure._drive.scope import ambient_config
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._model.constants import CONF, CONFIG_KEY_RUNTIME, CONFIG_KEY_SCOPE
from perdure._model.runtime import DEFAULT_RUNTIME, Runtime
from perdure._plan.actions import name_of, wants_of

_RUNTIME_FIELDS = {"writer": "stream_writer", "store": "store", "previous": "previous"}


def runtime_in(config: Mapping[str, Any]) -> Runtime[Any]:
    runtime: Runtime[Any] = config[CONF].get(CONFIG_KEY_RUNTIME) or DEFAULT_RUNTIME
    return runtime


def is_watched(config: Mapping[str, Any]) -> bool:
    """Whether a callback or tracer may be listening. A task's config names all that do."""
    return bool(config.get("callbacks")) or CONFIG_KEY_SCOPE not in config[CONF]


def _completed(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """`given`, on top of the config of the task that it is used in."""
    hook.notice_langchain()
    own = (given or {}).get(CONF) or {}
    ambient = {} if CONFIG_KEY_SCOPE in own else ambient_config() or {}
    return {**ambient, **(given or {}), CONF: {**(ambient.get(CONF) or {}), **own}}


class FunctionPair(Runnable[Any, Any]):
    """With `trace`, callbacks see a run of its own. With `recurse`, a Runnable that a function
    returns is run on the same input. Other keywords are passed to the functions."""

    def __init__(
        self,
        func: Callable[..., Any] | None,
        afunc: Callable[..., Awaitable[Any]] | None = None,
        *,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        trace: bool = True,
        recurse: bool = True,
        **kwargs: Any,
    ) -> None:
        if (either := func or afunc) is None:
            raise ValueError("Give a sync function, an async function or both.")
        self.func, self.afunc = func, afunc
        self.name = name or name_of(either)
        self.tags, self.trace, self.recurse, self.kwargs = tags, trace, recurse, kwargs
        self._wants = wants_of(either)

    @classmethod
    def of(cls, logic: Callable[..., Coroutine[Any, Any, Any]], name: str) -> Self:
        """Both functions from one coroutine `logic(io, input, config)`."""

        def func(input: Any, config: RunnableConfig) -> Any:
            return drive(logic(SYNC, input, config))

        async def afunc(input: Any, config: RunnableConfig) -> Any:
            return await logic(async_driver(), input, config)

        return cls(func, afunc, name=name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r})"

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Runs this node on one input, inside a graph or by itself, and returns its update."""
        if self.func is None:
            raise TypeError(
                f'No synchronous function provided to "{self.name}": it is async. '
                "Use ainvoke or astream."
            )

        def call(input: Any, config: Any) -> Any:
            return drive(self._call(SYNC, kwargs, input, config))

        config = self._config(config)
        if self.trace and is_watched(config):
            return self._call_with_config(call, input, config)
        return call(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        """Runs this node on one input and returns its update. The async form of `invoke`."""
        if self.afunc is None:
            return await super().ainvoke(input, self._config(config), **kwargs)
        call, config = partial(self._call, async_driver(), kwargs), self._config(config)
        if self.trace and is_watched(config):
            return await self._acall_with_config(call, input, config)
        return await call(input, config)

    def _config(self, given: RunnableConfig | None) -> RunnableConfig:
        config = _completed(given)
        if self.tags:
            config["tags"] = list(dict.fromkeys([*(config.get("tags") or ()), *self.tags]))
        return cast("RunnableConfig", config)

    async def _call(
        self, io: Driver, kwargs: Mapping[str, Any], input: Any, config: RunnableConfig
    ) -> Any:
        function = self.afunc if io.is_async else self.func
        assert function is not None
        result = function(input, **{**self._injected(config), **self.kwargs, **kwargs})
        result = await result if io.is_async else result
        if self.recurse and isinstance(result, Runnable):
            return await run(io, result, input, config)
        return result

    def _injected(self, config: RunnableConfig) -> dict[str, Any]:
        runtime = runtime_in(config)
        injected: dict[str, Any] = {}
        for name, _, optional in self._wants:
            if name in ("config", "runtime"):
                injected[name] = config if name == "config" else runtime
            elif name in _RUNTIME_FIELDS:
                value = getattr(runtime, _RUNTIME_FIELDS[name])
                if value is not None or not optional:
                    injected[name] = value
        return injected


def both_forms(logic: Callable[..., Coroutine[Any, Any, Any]]) -> tuple[Any, Any]:
    """A sync and an async function from one coroutine, whose first parameter is the driver."""

    async def afunc(*args: Any, **kwargs: Any) -> Any:
        return await logic(async_driver(), *args, **kwargs)

    return lambda *args, **kwargs: drive(logic(SYNC, *args, **kwargs)), afunc


async def run(io: Driver, runnable: Runnable[Any, Any], input: Any, config: Any) -> Any:
    return await runnable.ainvoke(input, config) if io.is_async else runnable.invoke(input, config)
