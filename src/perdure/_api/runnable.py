"""Makes compiled graphs LangChain Runnables, without importing LangChain before it is used."""

from __future__ import annotations

from abc import ABC
from typing import Any, NoReturn

from perdure._api import hook


class _Borrowed:
    """A member of `Runnable`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, graph: object, owner: type | None = None) -> Any:
        return vars(hook.langchain().Runnable)[self._name].__get__(graph, owner)


class _Placeholder(ABC):  # noqa: B024
    """The bridge puts `Runnable` in its place, which Python allows as their bases match."""


class RunnableMethods(_Placeholder):
    __or__ = _Borrowed()
    __ror__ = _Borrowed()
    abatch = _Borrowed()
    abatch_as_completed = _Borrowed()
    as_tool = _Borrowed()
    assign = _Borrowed()
    astream_log = _Borrowed()
    atransform = _Borrowed()
    batch = _Borrowed()
    batch_as_completed = _Borrowed()
    bind = _Borrowed()
    config_specs = _Borrowed()
    get_prompts = _Borrowed()
    map = _Borrowed()
    pick = _Borrowed()
    pipe = _Borrowed()
    transform = _Borrowed()
    with_alisteners = _Borrowed()
    with_fallbacks = _Borrowed()
    with_listeners = _Borrowed()
    with_retry = _Borrowed()
    with_types = _Borrowed()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance(graph, Runnable)` asks for this first, which is the moment to become one.
        hook.notice_langchain()
        return type(self)

    def astream_events(
        self, input: Any, config: Any = None, *, version: str = "v2", **kwargs: Any
    ) -> Any:
        """LangChain's events for the graph and all that runs in it, as an async iterator."""
        if version == "v3":
            self.stream_events()
        events = hook.langchain().Runnable.astream_events
        return events(self, input, config, version=version, **kwargs)

    def stream_events(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises an error that points to `astream_events(version="v2")`."""
        raise NotImplementedError(
            "Perdure does not offer stream_events, or version 3 of astream_events. "
            "Use stream(..., version='v2'), or astream_events(..., version='v2')."
        )
