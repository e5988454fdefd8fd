"""One attempt at a queued run: its request as a run of the engine, and what that comes to."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._core import answers, outcome, state
from perdure._drive.config_merging import merge
from perdure._drive.options import REPEATED, RunOptions
from perdure._drive.queued_runs import AlreadyOver
from perdure._drive.run import Run
from perdure._io.aio import ASYNC
from perdure._model.constants import CONF
from perdure._model.control import Command, Interrupt, has_answer
from perdure._model.errors import PerdureError
from perdure._model.records import Ending, Failure, Question, QueuedStart, RunStage
from perdure._plan.plan import Plan
from perdure._storage.migrations import queued_runs as format_1
from perdure._storage.queue.runs import Patience, QueuedRun
from perdure._storage.queue.settling import RunEnding, RunOutcome
from perdure._storage.rows import Json
from perdure._storage.tables import ThreadRow, busy
from perdure._storage.writer import RowWriter
from perdure._threads import inspection, run_requests
from perdure._threads.handles import output_in
from perdure._threads.plain_json import with_interrupts
from perdure.worker.recording import Publisher, Recorder, last_batch_of


class FailedEarlier(PerdureError):
    """An earlier attempt failed, and died before it said so."""

    args: tuple[Failure]


class Attempt:
    """`thread` is the row of the run's thread, as it was when `queued` was read or before."""

    def __init__(
        self, recorder: Recorder, queued: QueuedRun, request: Json, thread: ThreadRow
    ) -> None:
        self.queued, self.request, self.thread = queued, request, thread
        self._log = recorder.log
        resumes = queued.attempts > 0 or thread.start_error is not None
        self.publisher = Publisher(recorder, *queued[:2], queued.attempts + 1, resumes)
        self.run: Run | None = None
        self.status = "done"  # of its thread, if it succeeds

    @property
    def writer(self) -> RowWriter | None:
        return getattr(self.run and self.run.journal, "writer", None)

    @property
    def claimed(self) -> bool:
        return bool(self.run and self.run.journal and self.run.journal.claimed)

    @property
    def lasting(self) -> outcome.Lasting:
        return "end" if self.queued.spawn_id else "work" if self.queued.assistant_id else "time"

    async def execute(
        self, graph: AnyGraph, config: Json, options: RunOptions, max_crashes: int
    ) -> RunOutcome:
        """Run to a pause or the end. `options` has what does not come from the request."""
        request, queued, input = self.request, self.queued, run_requests.input_of(self.request)
        start = QueuedStart(
            queued.run_id,
            queued.attempts + 1,
            self.thread.queue_revision,
            await self._stage(input),
            max_crashes,
            self.thread if self.thread.status == "new" else None,
            not request.get("budgeted"),  # what such a child has used is read from its thread
            **{key: request[key] for key in QueuedStart._field_defaults if key in request},
        )
        options = replace(
            options,
            **{key: request.get(key) for key in REPEATED},
            caller_id=run_requests.caller(request),
            preauthorized=request.get("preauthorized", False),
            shields_guest=False,
            spares_pause=queued.patience == Patience.ANY_PAUSE,
            queued=start,
        )
        drive = self._traced if "events" in request.get("stream_mode", ()) else self._drive
        return await drive(graph, config, options, input)

    async def _stage(self, input: Any) -> RunStage:
        log, queued, request = self._log, self.queued, self.request
        applied = queued.applied
        if applied is None:
            applied = await ASYNC.blocking(format_1.was_applied, log, queued, request)
        answering = isinstance(input, Command) and has_answer(input)
        is_bound = applied or queued.bound_to is not None or "checkpoint" in request
        if answering and not (is_bound or answers.is_map(input.resume, ())):
            await ASYNC.blocking(format_1.check_unbound_answer, log, queued)
        return RunStage(applied)

    async def _drive(
        self, graph: AnyGraph, config: Json, options: RunOptions, input: Any
    ) -> RunOutcome:
        run = self.run = calls.new_run(graph, ASYNC, config, options)
        modes, deep = run_requests.streamed(self.request if self.queued.assistant_id else None)
        try:
            await self.publisher.follow(run, lambda: run.execute(input), modes, deep)
        except AlreadyOver:
            return await self._as_logged(graph)
        assert self.writer is not None and self.writer.release is not None
        left = self.writer.release
        shown = run.step.values if run.state.shown is None else run.state.shown
        pending = [q for task in run.step.tasks if task.record for q in task.record.pending()]
        ending = Ending(left.status, None, left.wake_at, left.asked_at)
        if waiting := self._waiting(ending, pending, self.writer.run):
            return waiting
        values = state.read(run.plan, run.plan.state if self._is_whole else run.plan.output, shown)
        return self._success(run.plan, ending, values, run.state.interrupts, run.step.checkpoint.id)

    async def _traced(
        self, graph: AnyGraph, given: Json, options: RunOptions, input: Any
    ) -> RunOutcome:
        """`astream_events` needs a Runnable to listen to, so the run gets one around it."""
        from langchain_core.runnables import RunnableLambda

        outcomes = []

        async def drive(_: Any, config: Any) -> None:
            traced = merge(given, {"callbacks": config["callbacks"]})
            outcomes.append(await self._drive(graph, traced, options, input))

        stream: Any = RunnableLambda(drive).astream_events(None, version="v2")
        async with aclosing(stream) as events:
            async for event in events:
                if parents := event["parent_ids"]:
                    shown = {**event, "parent_ids": parents[1:]}
                    await self.publisher.publish_of(self.run, "events", shown)
        return outcomes[0]

    async def _as_logged(self, graph: AnyGraph) -> RunOutcome:
        """The outcome of an attempt that ended unheard, or of whatever went on in its place."""
        log, thread_id = self._log, self.queued.thread_id
        row = await ASYNC.blocking(log.tables.thread, thread_id)
        if row is None or row.status == "running":
            raise busy(thread_id)
        ending = Ending(row.status, log.failure(row.error), row.wake_at, row.asked_at)
        pending = inspection.pending(await ASYNC.blocking(inspection.newest, log, thread_id))
        if waiting := self._waiting(ending, pending, row.run):
            return waiting
        if ending.error is not None:
            raise FailedEarlier(ending.error)
        if self.lasting != "work" and pending and ending.asked_at is None:
            return RunOutcome("interrupted")  # its waking was cancelled
        if self.lasting == "end" and row.status != "done":
            return RunOutcome("interrupted")
        shot = await graph.aget_state({CONF: {"thread_id": thread_id}})
        if "values" in self.request.get("stream_mode", ()):
            await self.publish("values", with_interrupts(shot[0], shot.interrupts))
        values = output_in(graph._plan, shot.values, self._is_whole)
        at = shot.config[CONF].get("checkpoint_id")
        return self._success(graph._plan, ending, values, shot.interrupts, at)

    @property
    def _is_whole(self) -> bool:
        """Whether its output is the whole state."""
        return bool(self.request.get("whole"))

    def _waiting(
        self, ending: Ending, pending: Sequence[Question], token: int
    ) -> RunOutcome | None:
        lasts_on = outcome.lasts_on(self.lasting, ending, {question.kind for question in pending})
        return RunOutcome("pending", token=token) if lasts_on else None

    def _success(
        self, plan: Plan, ending: Ending, values: Any, asked: Sequence[Interrupt[Any]], at: str
    ) -> RunOutcome:
        rows, is_served = self._log.rows, bool(self.queued.assistant_id)
        if is_served:
            output = rows.pack(with_interrupts(values, asked))
        else:
            if plan.untracked and isinstance(values, dict):
                values = {key: value for key, value in values.items() if key not in plan.untracked}
            output = rows.pack_value([values, list(asked)], plan.classes, "the run's output")
        self.status = "done" if ending.status == "done" else "paused"
        goes_on = ending.wake_at is not None or (ending.asked_at is not None and not is_served)
        is_first = self.thread.status == "new" and not self.thread.queue_revision
        return RunOutcome(
            "success", output, checkpoint=at, keeps_request=goes_on, is_first=is_first
        )

    async def publish(self, mode: str, payload: Any) -> None:
        """An event of the attempt's own, whether or not it has claimed the run."""
        if self.claimed:
            return await self.publisher.publish_of(self.run, mode, payload)
        self.publisher.attempt = self.queued.attempts
        return await self.publisher.publish(mode, payload)

    async def end(self, outcome: RunOutcome) -> bool:
        """In one commit with its last write and events. False if the run has changed meanwhile."""
        held = self.queued._replace(attempts=self.queued.attempts + 1)
        try:
            settled = await self.publisher.end(RunEnding(held, outcome, last_batch_of(self.run)))
            if settled.released and self.writer is not None:
                self.writer.note_last_batch_written()
        finally:
            await self.close()
        return settled.was_as_read

    async def close(self) -> None:
        """Make the run's last write by itself, if that is still to be made."""
        if self.writer is not None and last_batch_of(self.run):
            await self.writer.close(ASYNC, Ending("done"))
            await self.publisher.send_held()
