"""Reports graphs, tasks and routers to LangChain's callbacks, and so to tracers."""

from __future__ import annotations

import inspect
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackManager, CallbackManager
from langchain_core.callbacks.manager import ahandle_event, handle_event
from langchain_core.runnables import Runnable
from langchain_core.tracers.langchain import LangChainTracer
from langsmith.run_helpers import _set_tracing_context

from perdure._core.step import hits
from perdure._drive.run import Run
from perdure._drive.scope import TaskScope
from perdure._langchain.callbacks import (
    GraphCallbackHandler,
    GraphInterruptEvent,
    GraphLifecycleStatus,
    GraphResumeEvent,
)
from perdure._langchain.listener import Listener
from perdure._model import namespaces
from perdure._model.config import stored_metadata, traced_metadata
from perdure._model.constants import TAG_HIDDEN
from perdure._model.hints import signature_of
from perdure._model.policies import TracePolicy
from perdure._plan.actions import Action

logger = logging.getLogger("perdure")

# An older langchain-core has no metadata that is for LangSmith alone.
_LANGSMITH_HAS_ITS_OWN = hasattr(LangChainTracer, "copy_with_metadata_defaults")


async def open_graph(run: Run, input: Any) -> Span:
    config = run.config
    manager = _manager_type(run.io.is_async).configure(
        config.get("callbacks"), inheritable_tags=config.get("tags"), **_metadata(config)
    )
    if "ls_integration" not in manager.metadata:
        manager.add_metadata({"ls_integration": "langgraph"})  # tracers draw such runs as graphs
    for listener in _listeners(manager):
        # A graph on a thread of its own has no audience, and is heard through its caller.
        heard = [buffer for buffer in listener.buffers if buffer.subgraphs and run.caller is None]
        manager.remove_handler(listener)
        if heard:
            manager.add_handler(Listener(listener.run, listener.attempt, heard))
    name, id = config.get("run_name") or run.setup.name, config.get("run_id")
    return Span(await _done(manager.on_chain_start(None, input, id, name=name)), run.io.is_async)


def _metadata(config: Any) -> dict[str, Any]:
    traced, stored = traced_metadata(config), stored_metadata(config)
    if _LANGSMITH_HAS_ITS_OWN:
        return {"inheritable_metadata": traced, "langsmith_inheritable_metadata": stored}
    return {"inheritable_metadata": {**stored, **traced}}


class Span:
    def __init__(self, run: Any, is_async: bool) -> None:
        self._run = run  # LangChain's manager of it
        self._is_async = is_async
        self._shown: Callable[[Any], Any] | None = None
        self._metadata: dict[str, Any] | None = None  # set for a task
        self.listener: Listener | None = None

    def callbacks(self, tag: str = "seq:step:1") -> Any:
        return self._run.get_child(tag)

    def _child_manager(self, is_async: bool, tag: str) -> Any:
        child = self.callbacks(tag)
        # A task may run on another driver than its caller does.
        return _manager_type(is_async)(
            child.handlers,
            child.inheritable_handlers,
            child.parent_run_id,
            tags=[tag, *child.inheritable_tags],
            inheritable_tags=child.inheritable_tags,
            metadata=child.metadata,
            inheritable_metadata=child.inheritable_metadata,
        )

    async def task(self, scope: TaskScope, input: Any) -> Span:
        node, is_async = scope.node, scope.io.is_async
        tag = "seq:step:1" if scope.parent else f"graph:step:{scope.step.checkpoint.step + 1}"
        manager = self._child_manager(is_async, tag)
        manager.add_metadata(scope.metadata())
        if node.hidden:
            manager.add_tags([TAG_HIDDEN])
        listener = _listen(manager, scope)
        shown = _arguments(node.action, *input) if node.action and node.unpacks else input
        policy = node.trace or TracePolicy()
        shown = _processed(policy.process_inputs, shown)
        span = Span(await _done(manager.on_chain_start(None, shown, name=node.name)), is_async)
        span._shown, span._metadata = policy.process_outputs, manager.metadata
        if listener is not None and TAG_HIDDEN not in manager.tags:
            span.listener = listener
            for given in [*input[0], *input[1].values()] if node.unpacks else [input]:
                listener.note_input(given)
        return span

    async def router(self, name: str, input: Any) -> Span:
        manager = self._child_manager(self._is_async, "seq:step:3")
        return Span(await _done(manager.on_chain_start(None, input, name=name)), self._is_async)

    def prepare(self, action: Action, context: Context) -> Action:
        for handler in self._run.handlers:
            if isinstance(handler, LangChainTracer):
                # For `@traceable` functions. The context is the call's own, so nothing is undone.
                parent = handler.run_map.get(str(self._run.run_id))
                context.run(_set_tracing_context, {"parent": parent})
        source = action.source
        if self._taps() and isinstance(source, Runnable) and not hasattr(source, "_is_graph"):
            return replace(action, afunc=partial(_streamed, source))
        return action

    def _taps(self) -> list[Any]:
        """The handlers behind `astream_events` and `astream_log`."""
        handlers = self._run.handlers if self._is_async else ()
        return [h for h in handlers if hasattr(h, "tap_output_aiter") and type(h) is not Listener]

    def follow(self, writer: object) -> dict[str, str]:
        return {}

    async def resumed(self, run: Run) -> None:
        if run.is_guest:  # tracers are the operator's, but these handlers stream to the caller
            handlers = self._run.inheritable_handlers
            self._run.inheritable_handlers = [
                h for h in handlers if not hasattr(h, "tap_output_aiter")
            ]
        await self._notify("on_resume", GraphResumeEvent(*self._where(run, "pending")))

    async def paused(self, run: Run, interrupts: Sequence[Any]) -> None:
        status: GraphLifecycleStatus = "pending"
        if run.state.at_breakpoint:
            before = hits(run.options.interrupt_before, run.plan, run.step.frontier)
            status = "interrupt_before" if before else "interrupt_after"
        event = GraphInterruptEvent(*self._where(run, status), tuple(interrupts))
        await self._notify("on_interrupt", event)

    def _where(self, run: Run, status: Any) -> tuple[Any, Any, str, tuple[str, ...]]:
        return self._run.run_id, status, run.id_of(run.step.checkpoint), namespaces.segments(run.ns)

    async def _notify(self, method: str, event: object) -> None:
        handlers: list[Any] = [h for h in self._run.handlers if isinstance(h, GraphCallbackHandler)]
        send: Any = ahandle_event if self._is_async else handle_event
        await _done(send(handlers, method, None, event))

    async def end(self, output: Any) -> None:
        shown = _processed(self._shown, output)
        if self._metadata is not None:
            if self.listener is not None:
                self.listener.note_output(output, self._metadata)
            for tap in self._taps():
                async for _ in tap.tap_output_aiter(self._run.run_id, _only(output)):
                    pass
        await _done(self._run.on_chain_end(shown))

    async def fail(self, error: BaseException) -> None:
        await _done(self._run.on_chain_error(error))


def _manager_type(is_async: bool) -> Any:
    return AsyncCallbackManager if is_async else CallbackManager


async def _done(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _listeners(manager: BaseCallbackManager) -> list[Listener]:
    return [handler for handler in manager.handlers if isinstance(handler, Listener)]


def _listen(manager: BaseCallbackManager, scope: TaskScope) -> Listener | None:
    """Give the task a listener of its own, in place of its caller's."""
    fanout = scope.run.fanout
    if fanout is None or fanout.modes.isdisjoint(("messages", "tools")):
        return None
    for listener in _listeners(manager):
        if listener.run.root is scope.run.root:
            manager.remove_handler(listener)
    manager.add_handler(listener := Listener(scope.run, scope.attempt, fanout.buffers))
    return listener


def _arguments(action: Action, args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    try:
        return dict(signature_of(action.source).bind_partial(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, "kwargs": kwargs}


def _processed(process: Callable[[Any], Any] | None, payload: Any) -> Any:
    try:
        return payload if process is None else process(payload)
    except Exception:
        logger.exception("A TracePolicy raised, so the tracer is shown nothing in its place.")
        return {}


async def _only(item: Any) -> AsyncIterator[Any]:
    yield item


async def _streamed(runnable: Runnable[Any, Any], input: Any, config: Any) -> Any:
    """`ainvoke` by way of `astream`, so that each part of a chain reports its chunks."""
    whole = None
    async for chunk in runnable.astream(input, config):
        try:
            whole = chunk if whole is None else whole + chunk
        except TypeError:
            whole = chunk
    return whole
