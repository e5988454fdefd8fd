"""One attempt at a queued run: its request as a run of the engine, its events and its output."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._core import answers, state
from perdure._drive.config_merging import merge
from perdure._drive.options import RunOptions
from perdure._drive.queued_runs import AlreadyOver
from perdure._drive.run import Run
from perdure._io import aio
from perdure._io.aio import ASYNC
from perdure._model.config import COORDINATES
from perdure._model.constants import CONF
from perdure._model.control import Command, has_answer
from perdure._model.errors import PerdureError
from perdure._model.records import Failure, QueuedStart
from perdure._model.runtime import RunControl
from perdure._storage.log import RowLog
from perdure._storage.migrations import queued_runs as format_1
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.rows import Json
from perdure._storage.writer import RowWriter
from perdure._threads import run_requests
from perdure._threads.plain_json import dumps, with_interrupts
from perdure.worker.publishing import EventWriter, Publisher


class FailedEarlier(PerdureError):
    """An earlier attempt failed, and died before it said so."""

    args: tuple[Failure]


class Attempt:
    """`revision` is that of the thread's queue before `queued` was read."""

    def __init__(
        self, log: RowLog, queued: QueuedRun, request: Json, revision: int, events: EventWriter
    ) -> None:
        self._log, self.queued, self.request, self._revision = log, queued, request, revision
        self._events = events
        self._publisher: Publisher | None = None
        self._early: list[tuple[str, bytes, Sequence[str]]] = []  # from before its claim
        self.run: Run | None = None

    @property
    def writer(self) -> RowWriter | None:
        return getattr(self.run and self.run.journal, "writer", None)

    @property
    def claimed(self) -> bool:
        return bool(self.run and self.run.journal and self.run.journal.claimed)

    async def execute(
        self, graph: AnyGraph, config: Json, context: Any, control: RunControl, max_crashes: int
    ) -> Any:
        """Run to a pause or the end, and return plain output."""
        request, queued = self.request, self.queued
        input = run_requests.input_of(request)
        start = QueuedStart(
            queued.run_id,
            queued.attempts + 1,
            self._revision,
            await self._is_applied(input),
            max_crashes,
            **{key: request[key] for key in QueuedStart._field_defaults if key in request},
        )
        options = RunOptions(
            context,
            **{key: request.get(key) for key in run_requests.REPEATED},  # type: ignore[arg-type]
            control=control,
            caller_id=run_requests.caller(request),
            preauthorized=request.get("preauthorized", False),
            shields_guest=False,
            queued=start,
        )
        drive = self._traced if "events" in request.get("stream_mode", ()) else self._drive
        return await drive(graph, config, options, input)

    async def _is_applied(self, input: Any) -> bool:
        log, queued, request = self._log, self.queued, self.request
        applied = queued.applied
        if applied is None:
            applied = await ASYNC.blocking(format_1.was_applied, log, queued, request)
        answering = isinstance(input, Command) and has_answer(input)
        is_bound = applied or queued.bound_to is not None or "checkpoint" in request
        if answering and not (is_bound or answers.is_map(input.resume, ())):
            await ASYNC.blocking(format_1.check_unbound_answer, log, queued)
        return bool(applied)

    async def _drive(self, graph: AnyGraph, config: Json, options: RunOptions, input: Any) -> Any:
        run = self.run = calls.new_run(graph, ASYNC, config, options)
        try:
            if modes := run_requests.engine_modes(self.request):
                deep = self.request.get("stream_subgraphs", False)
                take = calls.open_stream(run, modes, (), deep, "v1")
                async with aclosing(aio.drive_stream(run.execute(input), take)) as chunks:
                    async for chunk in chunks:
                        ns, mode, payload = chunk if deep else ((), chunk[0], chunk[1])
                        await self._publish(mode, _without_config(mode, payload), ns)
            else:
                await run.execute(input)
        except AlreadyOver:
            return await self._as_logged(graph)
        values = run.step.values if run.state.shown is None else run.state.shown
        return with_interrupts(state.read(run.plan, run.plan.output, values), run.state.interrupts)

    async def _traced(self, graph: AnyGraph, given: Json, options: RunOptions, input: Any) -> Any:
        """`astream_events` needs a Runnable to listen to, so the run gets one around it."""
        from langchain_core.runnables import RunnableLambda

        output = []

        async def drive(_: Any, config: Any) -> None:
            traced = merge(given, {"callbacks": config["callbacks"]})
            output.append(await self._drive(graph, traced, options, input))

        stream: Any = RunnableLambda(drive).astream_events(None, version="v2")
        async with aclosing(stream) as events:
            async for event in events:
                if parents := event["parent_ids"]:
                    await self._publish("events", {**event, "parent_ids": parents[1:]})
        return output[0]

    async def _as_logged(self, graph: AnyGraph) -> Any:
        """The outcome of an attempt that ended unheard, whose last events may be lost too."""
        thread_id, view = self.queued.thread_id, graph._plan.output
        info = await ASYNC.blocking(self._log.thread, thread_id)
        if info is not None and info.error is not None:
            raise FailedEarlier(info.error)
        shot = await graph.aget_state({CONF: {"thread_id": thread_id}})
        if "values" in self.request.get("stream_mode", ()):
            publisher = await self._publishing(self.queued.attempts)
            await publisher.publish("values", dumps(with_interrupts(shot[0], shot.interrupts)), ())
        values = shot.values if view.bare else {k: v for k, v in shot[0].items() if k in view.keys}
        return with_interrupts(values, shot.interrupts)

    async def _publish(self, mode: str, payload: Any, ns: Sequence[str] = ()) -> None:
        """Until the run is claimed, another worker may get it, and its events are held back."""
        self._early.append((mode, dumps(payload), ns))
        if self.claimed:
            publisher = await self._publishing(self.queued.attempts + 1)
            while self._early:
                await publisher.publish(*self._early.pop(0))

    async def _publishing(self, attempt: int) -> Publisher:
        if self._publisher is None:
            table, id = self._log.queue.events, self.queued.run_id
            stored = await ASYNC.blocking(table.progress, [id]) if self.queued.attempts else {}
            self._publisher = self._publisher or Publisher(
                self._events, table, id, attempt, stored.get(id, 0)
            )
        return self._publisher

    async def drain(self) -> None:
        if self._publisher is not None:
            await self._publisher.drain()


def _without_config(mode: str, payload: Any) -> Any:
    """A checkpoint's configs say where it is, and leave out the rest, which may be credentials."""
    if mode == "debug" and payload["type"] == "checkpoint":
        return {**payload, "payload": _without_config("checkpoints", payload["payload"])}
    if mode != "checkpoints":
        return payload
    given = {key: payload[key] and payload[key][CONF] for key in ("config", "parent_config")}
    return payload | {
        key: conf and {CONF: {name: conf[name] for name in COORDINATES if name in conf}}
        for key, conf in given.items()
    }
