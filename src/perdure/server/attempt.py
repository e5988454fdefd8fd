"""One attempt at a queued run: it starts, or goes on from whatever earlier attempts stored.

The engine stores a run's config, and so its `run_id`, in the same transaction as its input or its
answer. That is how an attempt knows whether the input is in the log. It looks after the engine has
read the thread, and the engine's claim fails if anything was written since.
"""

from __future__ import annotations

from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._core import answers, state
from perdure._core.resume import ANY_QUESTION
from perdure._drive import recovery
from perdure._drive.config_merging import merge
from perdure._drive.journal import Journal
from perdure._drive.options import RunOptions
from perdure._drive.run import Run as EngineRun
from perdure._io import aio
from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._model.constants import CONF, INTERRUPT
from perdure._model.control import Command, has_answer
from perdure._model.errors import PerdureError, StaleRunError, UnknownInterruptError
from perdure._model.records import Saved
from perdure._model.runtime import RunControl
from perdure.server import frames, orders, wire
from perdure.server.errors import CrashesWorkers
from perdure.server.settings import MAX_THREAD_QUEUE
from perdure.server.streams import Publisher
from perdure.server.tables.runs import Run
from perdure.server.wire import Json

if TYPE_CHECKING:
    from perdure.server.backend import Backend

_OUTAGES = 20  # attempts after which a storage error is the run's own
_RECENT = 200  # checkpoints in which to look for the run's own


class AlreadyOver(PerdureError):
    """An earlier attempt took the thread as far as the run goes, and died before it said so."""


class FailedEarlier(PerdureError):
    """And that attempt had failed. This holds the summary of its error."""


class Attempt:
    def __init__(
        self, backend: Backend, run: Run, order: Json, control: RunControl, max_crashes: int
    ) -> None:
        self._backend, self._run, self._order = backend, run, order
        self._control, self._max_crashes = control, max_crashes
        self._engine: EngineRun | None = None

    @property
    def claimed(self) -> bool:
        """Whether it has written to the thread."""
        journal = self._engine.journal if self._engine else None
        return journal is not None and journal.claimed

    async def execute(self, publisher: Publisher, label: str | None) -> Any:
        """Run to a pause or the end, and return plain output. `label` is the thread's."""
        backend, order = self._backend, self._order
        config, served = orders.config_of_run(self._run, order), backend.project.graphs
        opened = backend.graph(
            served[self._run.graph_id], config, "threads.create_run", order.get("context"), label
        )
        async with opened as graph:
            if "events" not in order.get("stream_mode", ()):
                return await self._drive(graph, config, publisher)
            return await self._drive_traced(graph, config, publisher)

    async def _drive(self, graph: AnyGraph, config: Json, publisher: Publisher) -> Any:
        order, plan = self._order, graph._plan
        options = RunOptions(
            orders.context_of(order, plan.context_schema),
            order.get("interrupt_before"),
            order.get("interrupt_after"),
            order.get("durability"),
            self._control,
            caller_id=None if order.get("wakes") else order.get("guest") or orders.identity(order),
            preauthorized=order.get("vouched", False),
            shields_guest=False,
            admit=self._admit,
        )
        run = self._engine = calls.new_run(graph, ASYNC, config, options)
        asked, input = order.get("stream_mode", ()), orders.input_of(order)
        try:
            if modes := frames.engine_modes(asked):
                shaped, deep = frames.Frames(asked), order.get("stream_subgraphs", False)
                take = calls.open_stream(run, modes, (), deep, "v1")
                async with aclosing(aio.drive_stream(run.execute(input), take)) as chunks:
                    async for chunk in chunks:
                        for name, data in shaped.of(chunk if deep else ((), chunk[0], chunk[1])):
                            await publisher.publish(name, wire.dumps(data))
            else:
                await run.execute(input)
        except AlreadyOver:
            return await self._as_logged(graph, publisher)
        values = run.step.values if run.state.shown is None else run.state.shown
        return with_interrupts(state.read(plan, plan.output, values), run.state.interrupts)

    async def _as_logged(self, graph: AnyGraph, publisher: Publisher) -> Any:
        """The outcome of an attempt that ended unheard, whose last events may be lost too."""
        thread_id, view = self._run.thread_id, graph._plan.output
        info = await ASYNC.blocking(self._backend.log.thread, thread_id)
        if info is not None and info.error is not None:
            raise FailedEarlier(info.error.summary)
        shot = await graph.aget_state({CONF: {"thread_id": thread_id}})
        if "values" in self._order.get("stream_mode", ()):
            await publisher.publish("values", wire.dumps(with_interrupts(shot[0], shot.interrupts)))
        values = shot.values if view.bare else {k: v for k, v in shot[0].items() if k in view.keys}
        return with_interrupts(values, shot.interrupts)

    async def _drive_traced(self, graph: AnyGraph, config: Json, publisher: Publisher) -> Any:
        """`astream_events` needs a Runnable to listen to, so the run gets one around it."""
        from langchain_core.runnables import RunnableLambda

        output, given = [], config

        async def drive(_: Any, config: Any) -> None:
            traced = merge(given, {"callbacks": config["callbacks"]})
            output.append(await self._drive(graph, traced, publisher))

        stream: Any = RunnableLambda(drive).astream_events(None, version="v2")
        async with aclosing(stream) as events:
            async for event in events:
                if parents := event["parent_ids"]:
                    own = {**event, "parent_ids": parents[1:]}
                    await publisher.publish("events", wire.dumps(own))
        return output[0]

    async def _admit(self, run: EngineRun, journal: Journal, input: Any) -> Any:
        """The input for the engine: the run's own, or None to go on."""
        thread, mine = journal.writer.thread, self._run
        current, owner = await ASYNC.blocking(self._look, thread.owner is None)
        if current is None or (current.attempts, current.status) != (mine.attempts, "running"):
            raise StaleRunError(f"Another worker has taken run {mine.run_id}.")
        thread.owner = thread.owner or owner
        head = await journal.load(run.io, "") if mine.attempts > 1 else None
        if mine.attempts > 1 and await self._has_begun(run, journal, input, head):
            await self._go_on(run, journal, input, head)
            return None
        if self._order.get("wakes"):
            if thread.status != "crashed" and (thread.wake_at or 0) > now():
                raise recovery.NotDue(mine.thread_id)
            journal.writer.stage_settings(recovery.settings_of(run))
            run.adopt(started_by_worker=True)
        if isinstance(input, Command) and has_answer(input) and "checkpoint" not in self._order:
            await self._check_not_overtaken(run, journal, input.resume)
        return input

    async def _check_not_overtaken(self, run: EngineRun, journal: Journal, resume: Any) -> None:
        """A second click waits in the queue, and must not approve what the first one led to."""
        head, mine = await journal.load(run.io, ""), self._run
        records = head.records.values() if head else ()
        pending = [question for record in records for question in record.pending()]
        unseen = [q for q in pending if q.kind == "answer" and (q.since or 0) > mine.created_at]
        if not unseen or answers.is_map(resume, pending):
            return
        if await ASYNC.blocking(self._was_sent_behind_an_input):
            return
        raise UnknownInterruptError(
            f"Thread {mine.thread_id!r} moved on while this answer was queued, and now asks a "
            "question that its sender cannot have seen. Nothing was changed. Read the thread's "
            "interrupts, and answer again.",
            reason="not_pending",
            pending_ids=[question.interrupt.id for question in pending],
        )

    def _was_sent_behind_an_input(self) -> bool:
        """Then its sender meant to answer what had not been asked yet."""
        backend, mine = self._backend, self._run
        return any(
            backend.run_json(other)["kwargs"].get("input") is not None
            for other in backend.runs.of_thread(mine.thread_id, None, 2 * MAX_THREAD_QUEUE, 0)
            if other.created_at <= mine.created_at <= other.updated_at
        )

    def _look(self, unowned: bool) -> tuple[Run | None, str | None]:
        thread = self._backend.threads.get(self._run.thread_id) if unowned else None
        return self._backend.runs.get(self._run.run_id), thread and thread.owner

    async def _has_begun(
        self, run: EngineRun, journal: Journal, input: Any, head: Saved | None
    ) -> bool:
        id = self._run.run_id
        if journal.writer.stored_settings().get(CONF, {}).get("run_id") != id:
            recent = await journal.writer.page(run.io, "", None, _RECENT)
            if any(entry.metadata.get("run_id") == id for entry in recent):
                raise AlreadyOver  # and a script has used the thread since
            return False
        if run.options.durability != "exit" or self._wrote(head):
            return True
        # Under "exit", a claim holds no checkpoint, though it does hold a Command's records.
        here = head is not None and run.config[CONF].get("checkpoint_id") in (None, head[0].id)
        return isinstance(input, Command) and here

    def _wrote(self, head: Saved | None) -> bool:
        return head is not None and (head[0].metadata or {}).get("run_id") == self._run.run_id

    async def _go_on(
        self, run: EngineRun, journal: Journal, input: Any, head: Saved | None
    ) -> None:
        thread = journal.writer.thread
        if thread.status == "error":
            info = await ASYNC.blocking(self._backend.log.thread, journal.thread_id)
            outage = info and info.error and info.error.summary.startswith("StorageError(")
            if not outage or self._run.attempts > _OUTAGES:
                raise AlreadyOver
        elif thread.status not in ("crashed", "stopped"):
            raise AlreadyOver
        if thread.crashes >= self._max_crashes:
            raise CrashesWorkers(
                f"The run's worker died {thread.crashes} times in a row before it finished a "
                "task. Look for a node that exhausts memory or ends the process."
            )
        for key in ("checkpoint_id", "checkpoint_ns"):
            run.config[CONF].pop(key, None)
        run.adopt(started_by_worker=thread.status == "crashed")  # which counts the crashes
        run.adopt(preauthorized=True)  # it was let in when it began
        # After a fork or an edit, an answer is stored only when its question is asked again.
        if isinstance(input, Command) and has_answer(input) and head is not None:
            receipts = (one for record in head.records.values() for one in record.receipts)
            stored = any(receipt.at >= self._run.created_at for receipt in receipts)
            if not stored and not (self._wrote(head) and head.checkpoint.source == "loop"):
                run.state.offers = {ANY_QUESTION: input.resume}


def with_interrupts(values: Any, interrupts: Any) -> Any:
    if not interrupts:
        return wire.plain(values)
    return wire.plain({**(values if isinstance(values, dict) else {}), INTERRUPT: list(interrupts)})
