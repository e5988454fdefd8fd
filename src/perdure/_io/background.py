"""Lets sync runs call async code, and async runs call sync code."""

from __future__ import annotations

import asyncio
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from perdure._io import forks
from perdure._io.driver import Driver
from perdure._plan.actions import Action, is_async

T = TypeVar("T")

_depth: ContextVar[int] = ContextVar("perdure_loop_depth", default=0)
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_starting = threading.RLock()

forks.register(sys.modules[__name__], "_starting", in_child=lambda _: _loops.clear())


def background_loop(name: str) -> asyncio.AbstractEventLoop:
    """It lasts, since async clients keep connections that belong to the loop that made them."""
    with _starting:
        if name not in _loops:
            loop = _loops[name] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=f"perdure-{name}", daemon=True).start()
        return _loops[name]


def block_on(work: Awaitable[T]) -> T:
    """Await `work` on another thread. What it calls gets the next loop, as it may block its own."""
    depth = _depth.get()

    async def deeper() -> tuple[Any, BaseException | None]:
        _depth.set(depth + 1)
        try:
            return await work, None
        except BaseException as error:  # SystemExit would end the loop
            return None, error

    future = asyncio.run_coroutine_threadsafe(deeper(), background_loop(f"loop-{depth}"))
    try:
        value, error = future.result()
    finally:
        future.cancel()
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def iterated(stream: AsyncGenerator[T]) -> Iterator[T]:
    """The items of `stream`, each awaited on another thread when it is asked for."""
    try:
        while True:
            yield block_on(anext(stream))
    except StopAsyncIteration:
        return
    finally:
        block_on(stream.aclose())


async def call(io: Driver, function: Callable[..., Any], *args: Any) -> Any:
    """Call a sync or async function of the user's, without blocking an event loop."""
    if is_async(function):
        result = function(*args)
    else:
        result = await io.call(Action(function, function, None), copy_context(), args, {}, None)
    if not inspect.isawaitable(result):
        return result
    return await result if io.is_async else block_on(result)


Logic = Callable[[Driver], Coroutine[Any, Any, T]]
