"""The worker's runner, extended to the queue of runs."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

from perdure._drive.recovery import NotDue
from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._model.errors import GraphDrained, StaleRunError, StorageError, ThreadBusyError
from perdure._model.records import ThreadInfo
from perdure._project.graphs import Served
from perdure._storage import live, retention
from perdure._storage.log import NO_GRAPH
from perdure.server import chores, failures, orders
from perdure.server.attempt import Attempt, FailedEarlier
from perdure.server.backend import Backend, Draft
from perdure.server.errors import CrashesWorkers, Refused, RunTimeoutError
from perdure.server.failures import logger
from perdure.server.schedules import Timetable
from perdure.server.settings import RUN_TIMEOUT
from perdure.server.streams import Publisher
from perdure.server.tables.runs import Ending, Run
from perdure.worker.graphs import KnownGraphs
from perdure.worker.jobs import telling
from perdure.worker.runner import Draining, Outcome, Runner

_WATCH = 0.1  # seconds between looks for runs that another process wants stopped
_SETTLE = 0.02
_LAST_WORDS = 1.0  # seconds for which a run that is over its time limit may wind down


class _Claim(NamedTuple):
    run: Run
    order: Any
    label: str | None  # of its thread


class QueueRunner(Runner):
    """`advance` performs the thread's next queued run or, if it has none, goes on as any worker."""

    def __init__(self, backend: Backend, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._backend, self._given, self.timetable = backend, self.graphs.given, Timetable(backend)
        self.take_runs_of(backend.project.graphs)
        self._token: int | None = None
        self._active: dict[str, asyncio.Task[Any] | None] = {}  # by run id
        self._stopping: set[str] = set()

    def take_runs_of(self, served: Mapping[str, Served]) -> None:
        """And of no other graphs, from now on."""
        backend, self._ids = self._backend, list(served)
        backend.project.graphs = {**backend.project.graphs, **served}  # a run may be under way
        ours = {"checkpointer": backend.saver, "store": backend.store}
        known = [g.copy(ours) for one in served.values() for g in (one.graph, one.labelled) if g]
        self.graphs = KnownGraphs([*self._given, *known])
        self.labels = {*self.graphs.labels, *self._ids}

    # What is due

    def due(self, limit: int) -> list[ThreadInfo]:
        found = super().due(limit)
        crashed = {thread.thread_id for thread in found if thread.status == "crashed"}
        running = [run for run in self._backend.runs.running() if run.graph_id in self._ids]
        alive = {holder: self._is_alive(holder) for holder in {run.holder for run in running}}
        orphans = [run for run in running if not self._is_held(run, alive[run.holder])]
        others = [_info(run) for run in orphans if run.thread_id not in crashed]
        return [*found, *others, *self.queued(limit)]

    def queued(self, limit: int) -> list[ThreadInfo]:
        return [_info(run) for run in self._backend.runs.ready(self._ids, limit)]

    def _is_alive(self, holder: int | None) -> bool:
        return holder is not None and live.is_alive(self.log.tables, holder)

    def _is_held(self, run: Run, holder_lives: bool) -> bool:
        return run.run_id in self._active if run.holder == self._token else holder_lives

    # Going on

    async def advance(self, thread: ThreadInfo) -> Outcome:
        try:
            run = await ASYNC.blocking(self._backend.runs.head, thread.thread_id)
            if run is not None:
                return await self.perform(run)
            if thread.status != "crashed" and thread.wake_at is None:
                return "taken"
            if (run := await ASYNC.blocking(self._queue_waking, thread)) is not None:
                outcome = await self.perform(run)
                return "refused" if await ASYNC.blocking(self._stands_still, thread) else outcome
        except Refused:
            return "taken"
        except StorageError as error:
            logger.error("Thread %r waits for the database. %s", thread.thread_id, error)
            return "unreachable"
        except Exception:
            logger.exception("Thread %r cannot go on here.", thread.thread_id)
            return "refused"
        finally:
            if self.on_queued is not None:  # the thread's next run may be ready now
                asyncio.get_running_loop().call_later(0.001, self.on_queued)
        return await super().advance(thread)

    def _queue_waking(self, thread: ThreadInfo) -> Run | None:
        """A thread that a run left waiting goes on in a run like it, which clients can follow."""
        runs = self._backend.runs
        last = runs.sleeper(thread.thread_id)
        order = last and runs.parts(last.run_id, "work")[0]
        if last is None or order is None or last.graph_id not in self._ids:
            return None
        # A script that has used the thread since has left its own label and options.
        if thread.graph != last.graph_id and thread.updated_at > last.updated_at:
            return None
        run = Run(str(uuid4()), *last[1:4], "reject", at := now(), at, 0.0)
        self._backend.enqueue([Draft(run, orders.waking(order))])
        return run

    def _stands_still(self, thread: ThreadInfo) -> bool:
        found = self.log.thread(thread.thread_id)
        return found is not None and found[:6] == thread[:6] and found.wake_at == thread.wake_at

    async def perform(self, run: Run) -> Outcome:
        """Take a run that `Runs.head` gave, unless a live worker has it, and see it to its end."""
        if run.graph_id not in self._ids:
            return "refused"
        if run.run_id in self._active:
            return "taken"
        self._active[run.run_id] = None
        try:
            claim = await ASYNC.blocking(self._claim, run)
            return "taken" if claim is None else await self._attempt(claim)
        finally:
            del self._active[run.run_id]
            self._stopping.discard(run.run_id)

    def _claim(self, run: Run) -> _Claim | None:
        token, runs = self._own_token(), self._backend.runs
        if run.status == "running" and run.holder != token and self._is_alive(run.holder):
            return None
        info = self.log.thread(run.thread_id)
        if info is not None and info.status == "running":  # a script has it, or a run that ends
            return None
        if (claimed := runs.claim(run, token)) is None:
            return None
        return _Claim(claimed, runs.parts(run.run_id, "work")[0], info.graph if info else None)

    def _own_token(self) -> int:
        """It stands for this runner in the queue, and is alive for as long as the runner is."""
        with self.log._editing:
            if self._token is None:
                tables: Any = self.log.tables
                live.enter(tables, token := tables.new_run(), NO_GRAPH)
                tables.announce(token)
                self._token = token
            return self._token

    async def _attempt(self, claim: _Claim) -> Outcome:
        run, order, _ = claim
        attempt = Attempt(self._backend, run, order, Draining(self.control), self.max_crashes)
        publisher = await self._backend.streams.publisher(run)
        try:
            ending = await self._ending(claim, attempt, publisher)
            await publisher.drain()
        except (ThreadBusyError, StaleRunError, GraphDrained, StorageError) as error:
            await ASYNC.blocking(self._backend.runs.release, run)
            return "unreachable" if isinstance(error, StorageError) else "taken"
        await ASYNC.blocking(self._finish, run, ending, attempt.claimed or run.attempts > 1)
        return "ran"

    async def _ending(self, claim: _Claim, attempt: Attempt, publisher: Publisher) -> Ending | None:
        """Raises if the run should be tried again."""
        run, by_operator = claim.run, not (claim.order.get("user") or claim.order.get("guest"))
        try:
            if run.cancel is None:
                work = attempt.execute(publisher, claim.label)
                task = self._active[run.run_id] = asyncio.create_task(work)
                return Ending("success", await self._in_time(task))
        except asyncio.CancelledError:
            if run.run_id not in self._stopping and self.control.drain_requested:
                raise GraphDrained("the worker is shutting down") from None
        except FailedEarlier as error:
            logger.error("Run %s of thread %r failed: %s", run.run_id, run.thread_id, error)
            return Ending("error", error=failures.record_of_summary(str(error), by_operator))
        except NotDue:
            return None
        except GraphDrained:
            if self.control.drain_requested:
                raise
        except Exception as error:
            if type(error) in (StorageError, ThreadBusyError, StaleRunError):
                raise
            if isinstance(error, CrashesWorkers):
                await self._park(_info(run), str(error))
            logger.error("Run %s of thread %r failed.", run.run_id, run.thread_id, exc_info=error)
            status = "timeout" if isinstance(error, RunTimeoutError) else "error"
            return Ending(status, error=failures.record_of(error, by_operator))
        # A sync node cannot be stopped, and the thread is the run's until that has returned.
        while attempt.claimed and await ASYNC.blocking(self._is_running, run.thread_id):
            await asyncio.sleep(_SETTLE)
        return Ending("interrupted")

    async def _in_time(self, task: asyncio.Task[Any]) -> Any:
        """Unlike `asyncio.timeout`, it does not wait for good for a node that will not stop."""
        limit = self._backend.run_timeout
        try:
            in_time, _ = await asyncio.wait([task], timeout=limit)
        except asyncio.CancelledError:
            task.cancel()
            return await task
        if in_time:
            return task.result()
        task.cancel()
        stopped, _ = await asyncio.wait([task], timeout=_LAST_WORDS)
        if stopped and not task.cancelled():
            return task.result()
        raise RunTimeoutError(
            f"The run was stopped at the server's limit of {limit:g} seconds ({RUN_TIMEOUT}). "
            "Its finished steps are kept, and a run without input goes on from there."
        )

    def _is_running(self, thread_id: str) -> bool:
        row = self.log.tables.thread(thread_id)
        return row is not None and row.status == "running" and row.run in live.holders

    def _finish(self, run: Run, ending: Ending | None, wrote: bool) -> None:
        backend, thread_id = self._backend, run.thread_id
        current = backend.runs.get(run.run_id)
        if current is None or (current.attempts, current.status) != (run.attempts, "running"):
            return
        if wrote and ending is not None and ending.status in ("interrupted", "timeout"):
            self.log.cancel(thread_id)  # or a worker would go on with it
        if current.cancel == "rollback":
            with suppress(ThreadBusyError):
                retention._delete_runs(self.log, thread_id, {run.run_id})
            ending = None
        row = self.log.tables.thread(thread_id)
        wakes = row is not None and row.wake_at is not None
        if backend.runs.finish(run, ending and ending._replace(wakes=wakes)):
            status = ending.status if ending else "interrupted"
            backend.outcomes[status] = backend.outcomes.get(status, 0) + 1
            backend.streams.ended(run.run_id)
            if not wakes and (thread := backend.threads.get(thread_id)) and thread.temporary:
                with suppress(ThreadBusyError):
                    self.log.delete(thread_id, "log")  # its client is yet to read the output
        else:  # a rollback may have been asked for just now
            self._finish(run, ending, wrote)

    # Attending

    async def attend(self) -> None:
        tell = telling(news := asyncio.Event())

        def listen(run: Run) -> None:
            if run.cancel or run.strategy in ("interrupt", "rollback"):
                tell()
            if self.on_queued is not None:
                self.on_queued()

        self._backend.listeners.append(listen)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch(news))
                group.create_task(chores.forever(self._backend))
        finally:
            self._backend.listeners.remove(listen)
            if self._token is not None:
                live.leave(self.log.tables, self._token)

    async def _watch(self, news: asyncio.Event) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH):
                    await news.wait()
            news.clear()
            if self._active and self._token is not None:
                with suppress(StorageError):
                    for run in await ASYNC.blocking(self._backend.runs.cancelling, self._token):
                        task = self._active.get(run.run_id)
                        if task is not None and run.run_id not in self._stopping:
                            self._stopping.add(run.run_id)
                            task.cancel()


def _info(run: Run) -> ThreadInfo:
    return ThreadInfo(run.thread_id, "stopped", run.graph_id, run.created_at, run.created_at)
