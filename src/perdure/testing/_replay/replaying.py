"""`replay`: takes each recorded step again, and compares what comes of it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from perdure._api import calls
from perdure._api.wrappers import compiled
from perdure._core import state
from perdure._core.step import Step
from perdure._drive.run import Run
from perdure._drive.snapshots import step_of
from perdure._io.aio import ASYNC
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._langchain.stand_ins import standing_in
from perdure._model.constants import START
from perdure._model.errors import ContextWithheldError, GraphChangedError, SetupError
from perdure._model.records import Failure, Frontier
from perdure._storage.log import RowLog
from perdure._storage.reader import Stored
from perdure.testing._replay import sources
from perdure.testing._replay.differences import Divergence, DivergenceKind, comparable, is_same
from perdure.testing._replay.script import Scene, Script
from perdure.testing._replay.stage import run_at, take_step
from perdure.testing._replay.stand_in import FromRecord, Stop, WithLiveModel

Names = str | Iterable[str]


@dataclass(frozen=True)
class ReplayResult:
    """What `replay` returns. Call its `check` in a test, or read its `divergence`.

    `values` is the state in which the replay ended, or in which it diverged.
    """

    thread_id: str
    values: Any
    divergence: Divergence | None

    @property
    def ok(self) -> bool:
        """Whether the code did what the record says."""
        return self.divergence is None

    def check(self) -> None:
        """Raise an `AssertionError` with a diff, if the replay has diverged."""
        __tracebackhide__ = True
        if self.divergence is not None:
            raise AssertionError(f"Thread {self.thread_id!r} diverges. {self.divergence}")


def replay(
    graph: Any,
    source: Any,
    thread_id: str | None = None,
    *,
    live: Names = (),
    ignore: Names = (),
    context: Any = None,
) -> ReplayResult:
    """Run a recorded thread on `graph` in memory, and stop at the first divergence.

    `source` is a saver, a database's path or URL, or a .json file from `perdure export`. No model,
    tool or effect is called, and nothing is written to the source or a store. A node's own I/O
    outside an effect still runs.

    With `live=["model"]` the real model is asked. `ignore` names state keys that may differ.
    `context` takes the place of the recorded one, which is missing if it held a secret.
    """
    replayer = Replayer(graph, live, ignore, context)
    with sources.opened(source) as log:
        return replayer.replay(log, thread_id)


async def areplay(
    graph: Any, source: Any, thread_id: str | None = None, **options: Any
) -> ReplayResult:
    """Runs a recorded thread through today's code. The async form of `replay`."""
    return await asyncio.to_thread(replay, graph, source, thread_id, **options)


class Replayer:
    """One graph and its options, for any number of threads."""

    def __init__(self, graph: Any, live: Names, ignore: Names, context: Any) -> None:
        self.graph = compiled(graph, "replay() takes")
        self.is_live = bool([calls.one_of("live", one, ["model"]) for one in _listed(live)])
        keys = self.graph._plan.state.keys
        self.ignored = {calls.one_of("state key", one, keys) for one in _listed(ignore)}
        self.context = context

    def replay(self, log: RowLog, thread_id: str | None) -> ReplayResult:
        script = Script(sources.copy_of(log, thread_id), log.serde, self.graph._plan)
        if not any(scene.given.get("async") for scene in script.scenes) and self._may_block():
            return drive(_Replay(self, script, SYNC).result())
        with ThreadPoolExecutor(1) as thread:  # the caller may be on an event loop
            replaying = _Replay(self, script, ASYNC).result()
            return thread.submit(copy_context().run, asyncio.run, replaying).result()

    def _may_block(self) -> bool:
        actions = (node.action for node in self.graph._plan.nodes.values())
        return all(action is None or action.func is not None for action in actions)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


class _Replay:
    def __init__(self, options: Replayer, script: Script, io: Driver) -> None:
        self._options, self._script, self._io = options, script, io
        self._plan = options.graph._plan
        self._values: dict[str, Any] = {}  # in which the replay stands
        self._divergence: Divergence | None = None

    async def result(self) -> ReplayResult:
        scenes = self._script.scenes
        for turn in (list(same) for _, same in groupby(scenes, lambda scene: scene.turn)):
            await (self._live_turn if self._options.is_live else self._turn)(turn)
            if self._divergence is not None:
                break
        values = state.read(self._plan, self._plan.state, self._values)
        return ReplayResult(self._script.thread_id, values, self._divergence)

    def _recorded(self, stored: Stored) -> Step:
        """As today's code reads it, which may be through a migration."""
        return step_of(self._plan, self._script.saved(stored._replace(records={})))

    def _diverge(self, scene: Scene, node: str, kind: DivergenceKind, *sides: Any) -> None:
        self._divergence = self._divergence or Divergence(
            scene.turn, node, kind, *map(comparable, sides)
        )

    async def _perform(self, scene: Scene, stand_in: FromRecord, work: Any) -> None:
        """`await work(run)` at the scene's checkpoint, and judge whatever stops that."""
        run, error = None, None
        try:
            with standing_in(stand_in):
                graph, context = self._options.graph, self._options.context
                async with run_at(self._io, graph, self._script, scene, context) as run:
                    self._values = run.step.values | self._carried(run, scene)
                    run.step.values = self._values
                    try:
                        await work(run)
                    finally:
                        self._values = run.step.values
        except Stop:
            pass
        except ContextWithheldError:
            raise ContextWithheldError(
                f"The context of thread {self._script.thread_id!r} held a secret or an object, so "
                "it was not recorded. Pass replay(..., context=...)."
            ) from None
        except Exception as raised:
            if isinstance(raised, SetupError) and not self._failure(scene):
                raise  # this process lacks something, which says nothing about the code
            error = raised
        if stand_in.divergences:
            self._divergence = min(stand_in.divergences, key=lambda one: one.node)
        elif isinstance(error, GraphChangedError) and run is None:
            self._diverge(scene, START, "route", scene.start.body["next"], str(error))
        elif error is not None:
            self._compare_failure(scene, run, error)

    def _carried(self, run: Run, scene: Scene) -> dict[str, Any]:
        """What the replay keeps of its own state: what no checkpoint holds or, if live, all."""
        if not self._options.is_live:
            return {k: v for k, v in self._values.items() if k in self._plan.untracked}
        before = self._script.before(scene)
        was = self._recorded(before.end or before.start).values if before else {}
        edited = {key for key, value in run.step.values.items() if not is_same(was.get(key), value)}
        return {key: value for key, value in self._values.items() if key not in edited}

    # Step by step

    async def _turn(self, scenes: list[Scene]) -> None:
        for scene in scenes:
            if self._divergence is None and scene.was_begun:
                await self._step(scene)
        if self._divergence is None and not scenes[-1].was_begun:
            before = self._script.before(scenes[-1])
            if before is None or before.end is None:  # it ends in an edit
                self._values = self._recorded(scenes[-1].start).values

    async def _step(self, scene: Scene) -> None:
        stand_in = FromRecord(scene)

        async def work(run: Run) -> None:
            step = run.step
            has_closed, failure = await take_step(run), self._failure(scene)
            if scene.end is not None or not has_closed or failure is None:
                stand_in.note_unmade()
            if scene.end is not None and has_closed:
                self._compare(scene, step, run.step, self._recorded(scene.end))
            elif failure is not None and not stand_in.divergences:
                self._diverge(
                    scene, failure[0], "state", {"error": failure[1].summary}, {"error": None}
                )

        await self._perform(scene, stand_in, work)

    def _failure(self, scene: Scene) -> tuple[str, Failure] | None:
        """The node at which the recorded step failed for good, and why."""
        if scene.end is not None or self._options.is_live:
            return None
        for task in step_of(self._plan, self._script.saved(scene.start)).tasks:
            if task.record and task.record.error and not task.done:
                return task.node.name, task.record.error
        return None

    def _compare_failure(self, scene: Scene, run: Run | None, error: Exception) -> None:
        failure, tasks = self._failure(scene), run.step.tasks if run else ()
        if failure is None and scene.end is None and scene is self._script.scenes[-1]:
            stored = self._script.failure  # of a step that could not close
            failure = stored and (tasks[0].node.name if tasks else START, stored)
        if failure is None or failure[1].type != type(error).__name__:
            failed = (task.node.name for task in tasks if task.record and task.record.error)
            node = next(failed, tasks[0].node.name if tasks else START)
            expected = {"error": failure and failure[1].summary}
            self._diverge(scene, node, "state", expected, {"error": repr(error)})

    def _compare(self, scene: Scene, ran: Step, got: Step, expected: Step) -> None:
        skipped = self._options.ignored | set(self._plan.untracked)
        keys = [key for key in {**expected.values, **got.values} if key not in skipped]
        if changed := [k for k in keys if not is_same(expected.values.get(k), got.values.get(k))]:
            writers = (t for t in ran.tasks if t.record and changed[0] in dict(t.record.writes))
            sides = (
                {k: one.values[k] for k in changed if k in one.values} for one in (expected, got)
            )
            self._diverge(scene, next(writers, ran.tasks[0]).node.name, "state", *sides)
        routes = [self._route(one.frontier) for one in (expected, got)]
        if not is_same(*routes):
            routing = (t for t in ran.tasks if t.node.routers or (t.record and t.record.goto))
            self._diverge(scene, next(routing, ran.tasks[0]).node.name, "route", *routes)

    def _route(self, frontier: Frontier) -> list[Any]:
        sends = ({"send": one.node, "arg": self._heeded(one.arg)} for one in frontier.sends)
        return [*frontier.nodes, *sends]

    def _heeded(self, arg: Any) -> Any:
        """A Send often passes the state on, with its ignored keys."""
        if isinstance(arg, dict) and (ignored := self._options.ignored):
            return {key: value for key, value in arg.items() if key not in ignored}
        return arg

    # With a live model

    async def _live_turn(self, scenes: list[Scene]) -> None:
        """The model may take other steps, so the replay rejoins the record where it can."""
        stand_in, ahead = WithLiveModel(scenes), deque(scenes)

        async def work(run: Run) -> None:
            stretch = list(takewhile(lambda scene: scene.start.row.source == "loop", ahead))
            routes = [self._route(self._recorded(scene.start).frontier) for scene in stretch]
            passed = len(stretch)
            while run.step.tasks and await take_step(run):
                if (route := self._route(run.step.frontier)) in routes:
                    passed = routes.index(route)
                    break
            for _ in range(passed):
                ahead.popleft()

        while ahead and self._divergence is None:
            scene = ahead.popleft()
            is_run = scene.end is not None or (scene.was_begun and not ahead)
            await self._perform(scene, stand_in, work if is_run else _only_stand)


async def _only_stand(_: Run) -> None:
    """At a checkpoint that may be an edit, which then applies."""
