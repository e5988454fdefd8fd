"""`Worker`: a runner, a scheduler and retention, with ways to start and stop them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Self, TypeVar

from perdure._api import wrappers
from perdure._api.graph import AnyGraph
from perdure._io import own_loop, thread_pool
from perdure._io.aio import ASYNC, cleaned_up, is_set_within
from perdure._model.errors import StorageError
from perdure._model.policies import RetryPolicy, retry_policies
from perdure._storage.log import RowLog
from perdure._threads.spawning import as_child_of
from perdure.worker.embedded import EmbeddedScheduler
from perdure.worker.graphs import Maker, logger
from perdure.worker.ports import Host, Scheduler
from perdure.worker.runner import Factory, Runner

T = TypeVar("T")

_RETENTION_EVERY = 60.0  # seconds


class Worker:
    """Performs queued runs, finishes crashed ones, and wakes threads that are due.

    It takes the threads of `graphs`, and no others.

    Use it as `with Worker(graph):` for a thread of its own, as `async with` on the current event
    loop, or by `await worker.run()`. Leaving the block, or `stop`, drains it: runs stop at their
    next step, for another worker to take up, and are cancelled after `drain_timeout` seconds.

    `context` and `config` make, from a thread's `ThreadInfo`, what could not be stored with it.
    A thread whose worker has died `max_crashes` times without progress is parked as `error`.
    A run that fails here is tried again, from its last step, as `retry_errors` says.
    """

    def __init__(
        self,
        *graphs: Any,
        checkpointer: Any = None,
        context: Factory | None = None,
        config: Factory | None = None,
        retention: Any = None,
        concurrency: int = 32,
        poll: float = 0.25,
        max_crashes: int = 5,
        drain_timeout: float = 30.0,
        scheduler: Scheduler | None = None,
        retry_errors: RetryPolicy | Sequence[RetryPolicy] | None = None,
        _host: Host | None = None,
        _makers: Sequence[Maker] = (),
        _only_children: bool = False,
    ) -> None:
        compiled = [_compiled(one, checkpointer) for given in graphs for one in _each(given)]
        self._saver = (
            _shared_saver(compiled) if compiled or not (_host or _only_children) else checkpointer
        )
        known: list[AnyGraph | Maker] = [*(_beside(compiled, one) for one in compiled), *_makers]
        self._new_runner = partial(
            Runner,
            self._saver._as_log(),
            known,
            context,
            config,
            max_crashes,
            _host,
            retry_policies(retry_errors),
        )
        self._runner = self._new_runner()
        self._runner.graphs.check_distinct()
        self._embedded = EmbeddedScheduler(concurrency, poll)
        self._scheduler = scheduler or self._embedded
        self._retention, self._drain_timeout = retention, drain_timeout
        self._stopping = threading.Event()
        self._serving: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self._background: Future[None] | asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve on this event loop until `stop` is called."""
        if self._runner.graphs.has_unnamed:
            await ASYNC.blocking(self._check_due_threads)
        await self._serve()

    async def _serve(self) -> None:
        if self._serving is not None:
            raise RuntimeError("This worker is running already.")
        stop, runner = asyncio.Event(), self._runner
        self._serving = (asyncio.get_running_loop(), stop)
        if self._stopping.is_set():
            stop.set()
        serving = asyncio.create_task(self._scheduler.serve(runner, stop))
        pruning = asyncio.create_task(self._keep_pruned(stop))
        attending = asyncio.create_task(runner.attend())
        try:
            await asyncio.wait([serving, pruning, attending], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([serving], timeout=self._drain_timeout if stop.is_set() else 0)
        finally:
            self.stop()
            for task in (serving, pruning):
                task.cancel()
            outcomes = [*await asyncio.gather(serving, pruning, return_exceptions=True)]
            attending.cancel()  # last, since runs need it until they end
            outcomes += await asyncio.gather(attending, return_exceptions=True)
            self._serving, self._runner = None, self._new_runner()
            self._stopping = threading.Event()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    def stop(self) -> None:
        """Begin to drain. Any thread, and a signal handler, may call this."""
        self._stopping.set()
        self._runner.control.request_drain("the worker is shutting down")
        if (serving := self._serving) is not None:
            with suppress(RuntimeError):  # the loop has closed
                serving[0].call_soon_threadsafe(serving[1].set)

    async def _keep_pruned(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            try:
                if self._retention is not None:
                    await ASYNC.blocking(self._prune)
            except StorageError as error:
                logger.error("Retention will be tried again. %s", error)
            await is_set_within(stop, _RETENTION_EVERY)

    def _prune(self) -> None:
        stopped, graphs = self._stopping.is_set, self._runner.graphs.owns
        report = self._saver.apply_retention(self._retention, stop=stopped, graphs=graphs)
        if report.threads_deleted or report.checkpoints_deleted:
            counts = (report.threads_deleted, report.checkpoints_deleted)
            logger.info("Retention deleted threads: %d, checkpoints: %d.", *counts)
        for thread_id, why in report.unreadable.items():
            logger.error("Retention skips thread %r: %s", thread_id, why)

    async def arun_once(self) -> int:
        """Go on with threads until none is due, and return how many runs that took."""
        count = await self._embedded.catch_up(self._runner)
        if self._retention is not None:
            await ASYNC.blocking(self._prune)
        self._runner.graphs.raise_if_in_doubt()
        return count

    def run_once(self) -> int:
        """Goes on with threads until none is due, and returns how many runs that took."""
        return _on_own_loop(self.arun_once()).result()

    def run_until_stopped(self) -> None:
        """Does the work that is due until `stop` is called. The blocking form of `run`."""
        _on_own_loop(self.run()).result()

    def _check_due_threads(self) -> None:
        """Refuse to start beside threads that only a name could tell from ours."""
        if self._runner.graphs.has_unnamed:
            with suppress(StorageError):  # the scheduler waits an outage out
                self._runner._finder.look_for_lookalikes()
            self._runner.graphs.raise_if_in_doubt()

    def __enter__(self) -> Self:
        self._check_due_threads()
        self._background = _on_own_loop(self._serve())
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        assert self._background is not None
        self._background.result()

    async def __aenter__(self) -> Self:
        await ASYNC.blocking(self._check_due_threads)
        self._background = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        assert isinstance(self._background, asyncio.Task)
        await self._background


def _on_own_loop(work: Coroutine[Any, Any, T]) -> Future[T]:
    """The future is done when `work` is, even if a sync node still holds a thread."""
    done: Future[T] = thread_pool.new_future()

    async def main() -> None:
        # Sync nodes run on the loop's default executor, whose usual size would hold runs back.
        threads = ThreadPoolExecutor(1024, thread_name_prefix="perdure-worker")
        asyncio.get_running_loop().set_default_executor(threads)
        try:
            done.set_result(await work)
        except BaseException as error:
            done.set_exception(error)
        await cleaned_up()

    threading.Thread(target=copy_context().run, args=(own_loop.run, main()), daemon=True).start()
    return done


def _each(given: Any) -> Iterable[Any]:
    if isinstance(given, dict):
        return given.values()
    return given if isinstance(given, list | tuple) else [given]


def _compiled(given: Any, checkpointer: Any) -> AnyGraph:
    graph = wrappers.compiled(given, "A worker takes")
    return graph if checkpointer is None else graph.copy({"checkpointer": checkpointer})


def _beside(graphs: list[AnyGraph], graph: AnyGraph) -> AnyGraph:
    """One without a saver, as a child's graph may be, has the saver and the store of the others."""
    if graph.checkpointer:
        return graph
    first = next(one for one in graphs if one.checkpointer)
    return as_child_of(first.checkpointer, first.store, graph)


def _shared_saver(graphs: list[AnyGraph]) -> Any:
    savers = {id(graph.checkpointer): graph.checkpointer for graph in graphs if graph.checkpointer}
    saver = next(iter(savers.values()), None)
    if len(savers) != 1 or not hasattr(type(saver), "_as_log") or saver is None:
        raise ValueError(
            "A worker needs one or more graphs that share one of Perdure's savers. Compile them "
            "with the same saver, or pass Worker(..., checkpointer=connect('app.db'))."
        )
    if not isinstance(saver._as_log(), RowLog):
        raise ValueError(f"A worker cannot serve {type(saver).__name__}, which overrides methods.")
    return saver
