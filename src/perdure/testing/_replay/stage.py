"""A run that stands at a recorded checkpoint, on a copy of the thread as it was then."""

from __future__ import annotations

from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

from perdure._api import calls
from perdure._api.graph import AnyGraph
from perdure._drive.config_merging import merge
from perdure._drive.options import RunOptions
from perdure._drive.outside import STAND_IN
from perdure._drive.run import Run
from perdure._io.driver import Driver
from perdure._model.constants import CONF
from perdure._model.errors import GraphInterrupt
from perdure._model.records import PATCH
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._storage import copies
from perdure._storage.blobs import seal
from perdure._storage.caches import InMemoryCache
from perdure._storage.memory import MemoryTables
from perdure._storage.savers import Saver
from perdure._storage.stores.memory import InMemoryStore
from perdure._storage.tables import TaskRow
from perdure.testing._replay.script import Scene, Script


class _NoLimits:
    """A `Limiter` for calls that are not made."""

    def _done(self, *_: Any) -> Future[None]:
        (done := Future[None]()).set_result(None)
        return done

    ask = end = count = hold_back = _done


@asynccontextmanager
async def run_at(
    io: Driver, graph: AnyGraph, script: Script, scene: Scene, context: Any
) -> AsyncIterator[Run]:
    """It has the recorded ids, and so the same effect keys."""
    saver = _saver_at(script, scene)
    own = {"checkpointer": saver, "store": InMemoryStore(), "cache": InMemoryCache()}
    graph = graph.copy({**own, "budget": None, "record": False})
    if context is None:
        context = WITHHELD_CONTEXT if scene.given.get("withheld") else scene.given.get("context")
    config = merge(scene.given.get("config"), {CONF: {"thread_id": script.thread_id}})
    run = calls.new_run(graph, io, config, RunOptions(context))
    before, after = scene.given.get("stops", ((), ()))  # which end an eager step sooner
    run.adopt(interrupt_before=before, interrupt_after=after)
    run.state.single_steps, run.state.stand_in = True, STAND_IN.get()
    try:
        await run._open(None)
        yield run
    finally:
        if run.journal is not None:
            await run.journal.close(io, None)


def _saver_at(script: Script, scene: Scene) -> Saver:
    whole, at = script.copy, scene.start.row.id
    tasks = [task for task in whole.tasks if task.checkpoint < at]
    if (patch := scene.start.records.get(PATCH)) is not None:
        tasks.append(TaskRow("", at, PATCH, seal(patch, script.serde)))
    unset = dict.fromkeys(("context", "settings", "spending", "error", "wake_at"))
    thread = whole.thread._replace(status="paused", **unset)  # type: ignore[arg-type]
    saver = Saver(MemoryTables(), script.serde)
    vars(saver._log)["limiter"] = _NoLimits()
    copies.write(
        saver._log, copies.Copy(thread, [r for r in whole.checkpoints if r.id <= at], tasks)
    )
    return saver


async def take_step(run: Run) -> bool:
    """Whether the step has closed. If not, it has paused at a question."""
    step = run.step
    while True:
        run.state.at_breakpoint = False
        try:
            await run._loop()
        except GraphInterrupt as paused:
            if run.step is step and not paused.args[0]:  # at a subgraph's breakpoint
                step.records = step.records or {}
                continue
        return run.step is not step
