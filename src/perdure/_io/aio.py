"""The async driver: the caller's task, more tasks for parallel work, threads for sync code."""

from __future__ import annotations

import asyncio
import threading
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from perdure._io import offload
from perdure._io.driver import HAND_OVER, Driver, Job, Stopped
from perdure._plan.actions import Action

T = TypeVar("T")

_cleanups: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


@types.coroutine
def _advance(
    coroutine: Coroutine[Any, Any, Any], context: Context, error: BaseException | None = None
) -> Generator[Any, Any, Any]:
    """Await `coroutine` inside `context` until it ends or hands over, without a task of its own."""
    while True:
        try:
            if error is None:
                awaited = context.run(coroutine.send, None)
            else:
                awaited = context.run(coroutine.throw, error)
        except StopIteration as end:
            return end.value
        finally:
            error = None
        if awaited is HAND_OVER:
            return HAND_OVER
        try:
            yield awaited
        except BaseException as thrown:
            error = thrown


async def drive_stream(
    run: Coroutine[Any, Any, Any], take: Callable[[], Iterator[T]]
) -> AsyncGenerator[T, None]:
    """Yield the chunks of `run` each time it hands over, and before its end or error."""
    context, suspended = copy_context(), True
    while suspended:
        try:
            suspended = await _advance(run, context) is HAND_OVER
        except Exception:
            for chunk in take():
                yield chunk
            raise
        try:
            for chunk in take():
                yield chunk
        except BaseException:
            if suspended:
                with suppress(Stopped):
                    await _advance(run, context, Stopped())
            raise


async def is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    if seconds is None:
        return await event.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class TaskGroup:
    def __init__(self, limit: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._turns = asyncio.Semaphore(limit) if limit else None
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._started = 0
        self._cancelled = self._dropping = False
        self._change = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def start(self, job: Job[T], item: T) -> None:
        self.submit(job, item)

    def submit(self, job: Job[T], item: T) -> asyncio.Task[Any]:
        self._started = number = self._started + 1
        task = self._loop.create_task(self._run(number, job, item))
        if not task.done():  # an eager task factory may have run it already
            self._tasks[number] = task
        return task

    async def _run(self, number: int, job: Job[T], item: T) -> Any:
        try:
            if self._turns is None:
                return await job(item)
            async with self._turns:
                if self._dropping:
                    raise asyncio.CancelledError
                return await job(item)
        finally:
            self._tasks.pop(number, None)
            if not self._tasks:
                self._change.set()

    def ring(self) -> None:
        if threading.get_ident() == self._thread:
            self._change.set()
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._change.set)

    async def changed(self, timeout: float | None) -> None:
        await is_set_within(self._change, timeout)
        self._change.clear()

    def needs_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def drop_waiting(self) -> None:
        self._dropping = True

    def cancel(self) -> None:
        if not self._cancelled and not self._loop.is_closed():
            self._cancelled = self._dropping = True
            # Queued behind the tasks' first steps, so each of them is there to see it.
            self._loop.call_soon_threadsafe(self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def join(self, io: Driver) -> None:
        # A sync node that ran a loop of its own has closed it, and the tasks with it.
        while not self._loop.is_closed() and (
            running := [task for task in self._tasks.values() if not task.done()]
        ):
            await asyncio.wait(running)


class _AsyncDriver:
    is_async = True

    async def call(
        self,
        action: Action,
        context: Context,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        on_thread: Callable[[], None] | None,
    ) -> Any:
        if action.afunc is not None:
            return await _advance(context.run(action.afunc, *args, **kwargs), context)
        assert action.func is not None
        work = partial(context.run, _call_on_thread, on_thread, action.func, args, kwargs)
        future = asyncio.get_running_loop().run_in_executor(None, work)
        # A thread cannot be stopped, so what it achieves had better be recorded.
        while on_thread and not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        return await future

    async def blocking(self, function: Callable[..., T], /, *args: Any) -> T:
        return await offload.call(partial(copy_context().run, function, *args))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def group(self, limit: int | None) -> TaskGroup:
        return TaskGroup(limit)

    async def wait(self, future: Future[Any]) -> None:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_future: Future[Any]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        await done.wait()

    async def finish(self, cleanup: Coroutine[Any, Any, None], wait: bool) -> None:
        task = asyncio.get_running_loop().create_task(cleanup)
        _cleanups.add(task)
        task.add_done_callback(_cleanups.discard)
        if wait:
            await asyncio.shield(task)

    def is_stray_cancel(self, error: BaseException) -> bool:
        task = asyncio.current_task()
        return isinstance(error, asyncio.CancelledError) and not (task and task.cancelling())


async def cleaned_up() -> None:
    """Wait for this loop's cancelled runs, which end only when their sync nodes have."""
    loop = asyncio.get_running_loop()
    while mine := [
        task for task in _cleanups.copy() if task.get_loop() is loop and not task.done()
    ]:
        await asyncio.wait(mine)


def _call_on_thread(
    first: Callable[[], None] | None,
    function: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> T:
    if first is not None:
        first()
    try:
        return function(*args, **kwargs)
    except StopIteration as error:  # an asyncio future refuses it, and would never complete
        raise RuntimeError("A node raised StopIteration.") from error


ASYNC: Driver = _AsyncDriver()
