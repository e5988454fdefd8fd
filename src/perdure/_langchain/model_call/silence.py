"""Ends the wait for a silent model whose client has no timeout of its own."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from contextvars import copy_context
from typing import Any

from perdure._io import thread_pool
from perdure._io.sync import drive
from perdure._langchain.model_call.failures import SilentModelError
from perdure._langchain.model_call.watcher import Watcher

Call = Callable[[], Coroutine[Any, Any, Any]]


async def awaited(call: Call, watcher: Watcher, seconds: float) -> Any:
    """Cancels the call once the watcher has heard nothing for `seconds`."""
    limit, timer = asyncio.timeout(None), list[asyncio.TimerHandle]()
    watcher.heard_at = time.monotonic()
    _check(limit, watcher, seconds, timer)
    try:
        async with limit:
            return await call()
    except TimeoutError:
        if limit.expired():
            raise SilentModelError(seconds) from None
        raise
    finally:
        timer[0].cancel()


def _check(
    limit: asyncio.Timeout, watcher: Watcher, seconds: float, timer: list[asyncio.TimerHandle]
) -> None:
    """`timer` holds that of the next check. A closure would keep the run for the collector."""
    loop = asyncio.get_running_loop()
    if (left := _left(watcher, seconds)) or not timer:
        timer[:] = [loop.call_later(left, _check, limit, watcher, seconds, timer)]
    else:
        limit.reschedule(loop.time())


async def between_chunks(
    seconds: float, stream: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any, None]:
    """A client's own timeout does not end a stream that sends only comments to keep it open."""
    async with aclosing(stream(*args, **kwargs)) as chunks:
        while True:
            try:
                async with asyncio.timeout(seconds) as limit:
                    chunk = await anext(chunks)
            except StopAsyncIteration:
                return
            except TimeoutError:
                if limit.expired():
                    raise SilentModelError(seconds) from None
                raise
            yield chunk


def blocking(call: Call, watcher: Watcher, seconds: float) -> Any:
    """A blocking call cannot be cancelled, so it runs on a thread that can be left behind."""
    outcome = thread_pool.new_future()

    def work() -> None:
        try:
            outcome.set_result(drive(call()))
        except BaseException as error:
            outcome.set_exception(error)

    # The threads of the pool would hold up the end of the process.
    thread = threading.Thread(target=copy_context().run, args=(work,), daemon=True)
    watcher.heard_at = time.monotonic()
    try:
        thread.start()
        while thread.is_alive() and (left := _left(watcher, seconds)):
            thread.join(left)
    finally:
        if is_left_behind := not outcome.done():
            watcher.left_behind.add(thread)
    if is_left_behind:
        raise SilentModelError(seconds)
    return outcome.result()


def _left(watcher: Watcher, seconds: float) -> float:
    left = watcher.heard_at + seconds - time.monotonic()
    return max(min(left, seconds, threading.TIMEOUT_MAX), 0)
