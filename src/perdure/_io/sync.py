"""The sync driver: the caller's thread, and more threads for parallel tasks."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from perdure._io import thread_pool
from perdure._io.driver import Driver, Job, Stopped
from perdure._plan.actions import Action, name_of

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

DEFAULT_THREADS = 32  # for one step, or for the children of one task


def on_a_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since this one may have a loop, or a shared loop wait for it."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "perdure") as thread:
        return thread.submit(asyncio.run, coroutine).result()


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `SYNC`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("A sync run tried to wait for an event loop.")


def drive_stream(run: Coroutine[Any, Any, Any], take: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Yield the chunks of `run` each time it hands over, and before its end or error."""
    while True:
        try:
            run.send(None)
        except StopIteration:
            break
        except Exception:
            yield from take()
            raise
        try:
            yield from take()
        except BaseException:
            with suppress(Stopped, StopIteration):
                run.throw(Stopped())
            raise
    yield from take()


_Work = tuple[Context, Job[Any], Any, "Future[Any] | None"]


class ThreadGroup:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit or DEFAULT_THREADS
        self._queue: deque[_Work] = deque()
        self._lanes: set[object] = set()  # one for each thread at work
        self._cancelled = False
        self._rung = False
        self._change = thread_pool.Condition()

    @property
    def busy(self) -> bool:
        return bool(self._lanes)

    def start(self, job: Job[T], item: T, future: Future[Any] | None = None) -> None:
        work = (copy_context(), job, item, future)
        with self._change:
            if len(self._lanes) < self._limit:
                lane = object()
                try:
                    self._lanes.add(lane)
                    thread_pool.start(partial(self._serve, lane, work))
                except BaseException:  # nobody knows whether it has a thread, so it gets no work
                    self._lanes.discard(lane)
                    raise
            elif not self._cancelled:
                self._queue.append(work)
            elif future:
                future.cancel()

    def submit(self, job: Job[T], item: T) -> Future[Any]:
        future = thread_pool.new_future()
        self.start(job, item, future)
        return future

    def _serve(self, lane: object, work: _Work) -> None:
        with self._change:
            if lane not in self._lanes:
                return
        while True:
            context, job, item, future = work
            if future is None:
                context.run(drive, job(item))
            elif future.set_running_or_notify_cancel():
                try:
                    future.set_result(context.run(drive, job(item)))
                except BaseException as error:
                    future.set_exception(error)
            with self._change:
                if not self._queue:
                    self._lanes.remove(lane)
                    self._change.notify_all()
                    return
                work = self._queue.popleft()

    def ring(self) -> None:
        with self._change:
            self._rung = True
            self._change.notify_all()

    async def changed(self, timeout: float | None) -> None:
        with self._change:
            if self._lanes and not self._rung:
                self._change.wait(timeout)
            self._rung = False

    def needs_this_thread(self) -> bool:
        return False

    def drop_waiting(self) -> None:
        with self._change:
            self._cancelled = True
            dropped, self._queue = self._queue, deque()
        for *_, future in dropped:
            if future and future.cancel():
                future.set_running_or_notify_cancel()

    cancel = drop_waiting  # a thread cannot be stopped

    async def join(self, io: Driver) -> None:
        if self._lanes:
            await io.blocking(self._until_idle)

    def _until_idle(self) -> None:
        with self._change:
            while self._lanes:
                self._change.wait()


class _SyncDriver:
    def __init__(self) -> None:
        self.is_async = False  # on the instance, where Python reads it quickest

    async def call(
        self,
        action: Action,
        context: Context,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        on_thread: Callable[[], None] | None,
    ) -> Any:
        if action.func is None:
            raise TypeError(
                f'No synchronous function provided to "{name_of(action.source)}": it is async. '
                "Run the graph with ainvoke or astream."
            )
        if kwargs:
            return context.run(action.func, *args, **kwargs)
        return context.run(action.func, *args)

    async def blocking(self, function: Callable[..., T], /, *args: Any) -> T:
        return function(*args)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def group(self, limit: int | None) -> ThreadGroup:
        return ThreadGroup(limit)

    async def wait(self, future: Future[Any]) -> None:
        future.exception()

    async def finish(self, cleanup: Coroutine[Any, Any, None], wait: bool) -> None:
        await cleanup

    def is_stray_cancel(self, error: BaseException) -> bool:
        return False


SYNC: Driver = _SyncDriver()
