"""`RunHandle`: a run that was started, for its caller to wait for, follow or cancel."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import msgspec

from perdure._api.graph import AnyGraph
from perdure._core.status import ThreadStatus
from perdure._io import background
from perdure._io.aio import ASYNC
from perdure._model.constants import CONF, INTERRUPT
from perdure._model.control import Interrupt
from perdure._model.errors import GraphDrained, RunFailedError, WithheldError, unknown_thread
from perdure._plan.plan import Plan
from perdure._storage import copies
from perdure._storage.log import RowLog
from perdure._storage.queue import ending
from perdure._storage.queue.events import Event, gap
from perdure._storage.queue.runs import QueuedRun
from perdure._threads.following import BEYOND, followers_of

T = TypeVar("T")
RunStatus = ThreadStatus | Literal["cancelled"]
Shape = Callable[[Any, Sequence[Interrupt[Any]], str], T]  # of values, questions and thread id


@dataclass(frozen=True)
class RunEvent:
    """One stored event of a background run, with its `id`, `mode` and `data`.

    Pass `id` as `after` to go on from here.

    `mode` is "updates", "custom", "messages" or "end", and `data` is JSON data. A "gap" stands for
    events that are no longer kept.
    """

    id: int
    mode: str
    data: Any
    ns: tuple[str, ...]  # the subgraph that it comes from
    run_id: str


def as_output(values: Any, asked: Sequence[Interrupt[Any]], _thread_id: str) -> Any:
    """As `invoke` returns it."""
    if not asked:
        return values
    return {**(values if isinstance(values, dict) else {}), INTERRUPT: list(asked)}


class RunHandle(Generic[T]):
    """What `start` returns. It follows, waits for or cancels one background run.

    Each method has an async form, such as `aresult`. Dropping a handle does not stop its run.
    """

    def __init__(
        self,
        graph: AnyGraph,
        log: RowLog,
        thread_id: str,
        run_id: str,
        is_guest: bool,
        shape: Shape[T],
        whole: bool,
    ) -> None:
        self.thread_id, self.run_id = thread_id, run_id
        self._graph, self._log, self._is_guest = graph, log, is_guest
        self._shape, self._whole = shape, whole

    def __repr__(self) -> str:
        return f"RunHandle(thread_id={self.thread_id!r}, run_id={self.run_id!r})"

    def status(self) -> RunStatus:
        """Returns where the run stands, such as "queued", "running" or "done".

        It is "paused" while it waits for children, a limit or time, and if it ended at a question.
        """
        run = self._run()
        if run.status == "success":
            return "paused" if self._is_unfinished(run) else "done"
        if run.over:
            return "cancelled" if run.status == "interrupted" else "error"
        if run.status == "running":
            return "running" if ending.is_held(self._log, run) else "crashed"
        return "paused" if run.is_parked else "queued"

    def result(self, timeout: float | None = None) -> T:
        """The output at the end or at a question for a person. Raises the run's error.

        It waits through children, limits, timers and signals. After `timeout` seconds it raises
        `TimeoutError`, and the run goes on. A cancelled run raises `GraphDrained`.
        """
        if (found := self._outcome()) is None:
            background.block_on(self._until_over(timeout))
            return self.result(timeout)
        return found[0]

    def cancel(self) -> bool:
        """Stop the run and its children. False if it is over."""
        return ending.cancel(self._log, self._run())

    def events(self, after: int = 0) -> Iterator[RunEvent]:
        """The run's events after this id, until it is over. Any process can read them."""
        return background.iterated(self.aevents(after))

    async def astatus(self) -> RunStatus:
        """Returns where the run stands. The async form of `status`."""
        return await ASYNC.blocking(self.status)

    async def aresult(self, timeout: float | None = None) -> T:
        """Waits for the run, and returns its output. The async form of `result`."""
        while (found := await ASYNC.blocking(self._outcome)) is None:
            await self._until_over(timeout)
        return found[0]

    async def acancel(self) -> bool:
        """Stops the run and its children. The async form of `cancel`."""
        return await ASYNC.blocking(self.cancel)

    async def aevents(self, after: int = 0) -> AsyncGenerator[RunEvent]:
        """Yields the stored events as they come. The async form of `events`."""
        if self._is_guest:
            raise PermissionError(f"The events of thread {self.thread_id!r} are its owner's.")
        after, run = checked_after(after), await ASYNC.blocking(self._run)
        if run.over and run.forget_at is None and run.attempts:
            yield shown(gap(after), self.run_id)
        async with aclosing(followers_of(self._log, False).follow(self.run_id, after)) as chunks:
            async for chunk in chunks:
                for event in chunk:
                    yield shown(event, self.run_id)

    def _run(self) -> QueuedRun:
        if (run := self._log.queue.get(self.run_id)) is None:
            raise unknown_thread(self.thread_id)
        return run

    async def _until_over(self, timeout: float | None) -> None:
        try:
            async with (
                asyncio.timeout(timeout),
                aclosing(followers_of(self._log, False).follow(self.run_id, BEYOND)) as beats,
            ):
                async for _ in beats:
                    pass
        except TimeoutError:
            raise TimeoutError(
                f"The run of thread {self.thread_id!r} is {await self.astatus()} after {timeout:g} "
                "seconds, and has not been stopped. If it is queued, check that a worker serves "
                "its graph, and that no question is open on its thread."
            ) from None

    def _outcome(self) -> tuple[T] | None:
        """None while the run is not over."""
        sql = "SELECT status, output, error, checkpoint FROM perdure_runs WHERE run_id = ?"
        rows, classes = self._log.rows, self._graph._plan.classes
        if not (found := rows.query(sql, self.run_id)):
            raise unknown_thread(self.thread_id)
        status, output, error, checkpoint = found[0]
        if status in ("pending", "running"):
            return None
        if status == "interrupted":
            raise GraphDrained("cancelled")
        if status != "success":
            raise self._error(rows.unpack(error, classes))
        if self._is_guest:
            return (self._shape({}, (), self.thread_id),)
        values, asked = rows.unpack(output, classes) if output else self._logged(checkpoint)
        return (self._shape(values, asked, self.thread_id),)

    def _error(self, record: dict[str, Any]) -> Exception:
        if self._is_guest and not record.get("refusal"):
            return WithheldError(
                f"The run of thread {self.thread_id!r} failed. The thread is another user's, so "
                "the reason is in the worker's log."
            )
        if isinstance(raised := record.get("raised"), Exception):
            return raised
        return RunFailedError(self.thread_id, record["error"], record["message"])

    def _logged(self, checkpoint: str) -> tuple[Any, Sequence[Interrupt[Any]]]:
        """A run's own copy of its output goes with its events."""
        shot = self._graph.get_state(
            {CONF: {"thread_id": self.thread_id, "checkpoint_id": checkpoint}}
        )
        if shot.metadata is None:
            raise LookupError(
                f"The result of this run of thread {self.thread_id!r} has been pruned."
            )
        return output_in(self._graph._plan, shot.values, self._whole), shot.interrupts

    def _is_unfinished(self, run: QueuedRun) -> bool:
        stored = self._log.reader(run.thread_id, None).stored("", run.checkpoint)
        return stored is not None and copies.status_at(stored.body) == "paused"


def output_in(plan: Plan, values: Any, whole: bool) -> Any:
    """A run's output, given the values of its last snapshot."""
    view = plan.output
    return values if view.bare or whole else {k: v for k, v in values.items() if k in view.keys}


def checked_after(after: Any) -> int:
    if after is not None and (type(after) is not int or not 0 <= after < BEYOND):
        raise ValueError(f"after must be the id of an event, or 0, not {after!r:.100}.")
    return after or 0


def shown(event: Event, run_id: str = "") -> RunEvent:
    data = msgspec.json.decode(event.data)
    return RunEvent(event.id, event.mode, data, tuple(event.ns), run_id or event.run_id)
