"""Runs a graph with the driver that its nodes need, and stops it on Ctrl-C."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, closing, contextmanager, suppress
from contextvars import Context, copy_context
from typing import Any, TypeVar

from perdure._api.graph import AnyGraph
from perdure._io.aio import cleaned_up
from perdure.cli.exits import INTERRUPTED

T = TypeVar("T")
Listener = Callable[[str, Any], None]
Drive = Callable[[Any, Listener], None]

# Neither mode moves a lone sync node off the main thread, so nodes run as `invoke` runs them.
_MODES = ["tasks", "updates"]
# Where LangChain's runnables and tools, and a ToolNode, keep their sync and async forms.
_TWINS = (("func", "afunc"), ("func", "coroutine"), ("_wrap_tool_call", "_awrap_tool_call"))
_STOPPING = b"\nStopping. Press Ctrl-C again to quit without waiting for running tasks.\n"


def needs_async(graph: AnyGraph) -> bool:
    """Whether any node, router or tool, here or in a subgraph, has no sync form."""
    for each in (graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))):
        for node in each._plan.nodes.values():
            handlers = [node.handler.action] if node.handler else []
            for action in (node.action, *handlers, *(router.action for router in node.routers)):
                if action is not None and (action.func is None or _only_async(action.source)):
                    return True
    return False


def _only_async(runnable: Any) -> bool:
    for sync, asynchronous in _TWINS:
        if getattr(runnable, asynchronous, None) and not getattr(runnable, sync, None):
            return True
    tools, steps = getattr(runnable, "tools_by_name", None), getattr(runnable, "steps", None)
    parts = tools.values() if isinstance(tools, dict) else steps if isinstance(steps, list) else ()
    return any(map(_only_async, parts))


def driver(graph: AnyGraph, loop: asyncio.AbstractEventLoop | None, **call: Any) -> Drive:
    """What runs the graph on an input: async if there is a loop. `call` goes to `stream`.

    One loop serves every answer, since the user's clients are bound to the first they see.
    """

    def drive_sync(input: Any, listen: Listener) -> None:
        chunks: Any = graph.stream(input, stream_mode=_MODES, **call)
        with _on_ctrl_c(_interrupt), closing(chunks):
            for chunk in chunks:
                listen(*chunk)

    async def consume(input: Any, listen: Listener) -> None:
        chunks: Any = graph.astream(input, stream_mode=_MODES, **call)
        async with aclosing(chunks):
            async for chunk in chunks:
                listen(*chunk)

    def drive_async(input: Any, listen: Listener) -> None:
        assert loop is not None
        task = loop.create_task(consume(input, listen))
        with _on_ctrl_c(lambda: loop.call_soon_threadsafe(task.cancel)):
            try:
                loop.run_until_complete(task)
            except asyncio.CancelledError:
                # The run releases its thread only once its sync nodes have returned.
                loop.run_until_complete(cleaned_up())
                raise KeyboardInterrupt from None

    return drive_sync if loop is None else drive_async


@contextmanager
def entered(
    loop: asyncio.AbstractEventLoop, manager: AbstractAsyncContextManager[T]
) -> Iterator[T]:
    """`async with`, for sync code. One task enters and leaves it, as anyio's scopes demand."""
    inside: asyncio.Future[tuple[T, Context]] = loop.create_future()
    over = asyncio.Event()

    async def hold() -> None:
        try:
            async with manager as value:
                inside.set_result((value, copy_context()))
                await over.wait()
        except BaseException as error:  # out of a task, SystemExit would tear the loop down
            if inside.done():
                raise
            inside.set_exception(error)

    holder = loop.create_task(hold())
    with _on_ctrl_c(lambda: os._exit(INTERRUPTED)):  # nothing has begun, and a thread may hang
        loop.run_until_complete(asyncio.wait([inside]))
    value, context = inside.result()
    tokens = [variable.set(held) for variable, held in context.items()]
    try:
        yield value
    finally:
        for token in tokens:
            token.var.reset(token)
        over.set()
        loop.run_until_complete(holder)


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def _on_ctrl_c(stop: Callable[[], object]) -> Iterator[None]:
    """The first Ctrl-C calls `stop`. The second is a crash, which the thread survives too."""

    def first(*_: object) -> None:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
        try:
            stop()
        finally:
            with suppress(OSError):
                os.write(2, _STOPPING)

    if (before := signal.getsignal(signal.SIGINT)) is signal.SIG_IGN:  # a background job
        yield
        return
    signal.signal(signal.SIGINT, first)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
