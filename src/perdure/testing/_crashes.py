"""`crash_everywhere`: crashes a graph at each of its writes, and checks every recovery."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import Any

from perdure._api.graph import AnyGraph
from perdure._api.wrappers import compiled
from perdure._drive.config_merging import merge
from perdure._io.aio import cleaned_up
from perdure._io.fake_clock import FakeClock
from perdure._model.constants import CONF
from perdure._model.control import Command, Interrupt
from perdure._model.fingerprints import fingerprint, plain
from perdure._model.hints import signature_of
from perdure._model.ids import effect_key_of, task_id
from perdure._model.records import NEVER
from perdure._model.snapshots import Config
from perdure._storage import bodies
from perdure._storage.blobs import unseal
from perdure._storage.codec.thaw import Thawer
from perdure._storage.interop.saver import Saver
from perdure._storage.keys import Key
from perdure._storage.sql import SqlTables
from perdure._storage.sqlite import SqliteDatabase
from perdure._storage.tables import Batch, TaskRow
from perdure.worker.runner import Runner

_THREAD = "crash-everywhere"
_MOST_RUNS = 1000  # of one trial


class CrashUnsafeError(AssertionError):
    """A recovered run did not end like the undisturbed one."""


class _Death(BaseException):
    pass


class _Mortal(SqliteDatabase):
    """In memory. At one write its process dies, and nothing is written until `dead` is reset."""

    def __init__(self, dies_at: int | None) -> None:
        super().__init__()
        self.dead = self.died = False
        self._moments, self._dies_at = count(), dies_at  # two moments to a write

    def _write(self, connection: Any, write: Callable[..., Any], *args: Any) -> Any:
        self._live_on()
        result = super()._write(connection, write, *args)
        self._live_on()
        return result

    def _live_on(self) -> None:
        if self.dead or next(self._moments) == self._dies_at:
            self.dead = self.died = True
            raise _Death


class _Tables(SqlTables):
    """They keep the records that a crash has lost."""

    def __init__(self, database: _Mortal) -> None:
        super().__init__(database, Key(database, None, "perdure_checkpoints"))
        self.lost: list[tuple[str, TaskRow]] = []  # with the ids of their threads

    def write(self, batch: Batch) -> None:
        try:
            super().write(batch)
        except _Death:
            self.lost += ((batch.thread_id, row) for row in batch.tasks)
            raise


class _SameIds(FakeClock):
    """Gives each trial the same ids, and so the same effect keys."""

    def random(self) -> float:
        return 0.5


def crash_everywhere(
    make_graph: Callable[..., Any],
    input: Any,
    answers: Iterable[Any] | None = None,
    *,
    observe: Callable[[], Any] | None = None,
    config: Config | None = None,
    **options: Any,
) -> int:
    """Crash a run before and after each storage write, and return how many crashes that made.

    Raises `CrashUnsafeError` unless each recovery ends like the undisturbed run: with the same
    state, and the same result of `observe()`, which should describe the outside world.

    `make_graph` is called once per trial, and starts that world afresh. It returns a builder, a
    graph or an entrypoint, or a pair of one and its `observe`; it may take the saver. `answers`
    answer interrupts and signals in order; time is skipped when they run out or the run sleeps.
    Without `answers`, a run that ends at a question raises `ValueError`. Children that it spawns
    are run and crashed too. `options`, such as `context`, are passed to each call.
    """
    if not callable(make_graph):
        raise TypeError(
            "crash_everywhere() takes a function that starts the outside world afresh and returns "
            f"the graph, such as `lambda: graph`, and not {make_graph!r:.100}."
        )
    config = merge(config, {CONF: {"thread_id": _THREAD}})
    listed = None if answers is None else list(answers)
    script = _Script(make_graph, input, listed, observe, config, options)
    with ThreadPoolExecutor(1) as thread:  # the caller may be on an event loop
        return thread.submit(asyncio.run, _check(script)).result()


@dataclass
class _Script:
    make_graph: Callable[..., Any]
    input: Any
    answers: list[Any] | None
    observe: Callable[[], Any] | None
    config: Config
    options: dict[str, Any]


async def _check(script: _Script) -> int:
    start = datetime.now(UTC)
    calm, again = [await _Trial(None, script).run(start) for _ in range(2)]
    if difference := _difference(calm, again):
        raise CrashUnsafeError(
            f"Two undisturbed runs end differently: {difference}. Have make_graph start afresh, "
            "and keep random values and the time out of the state."
        )
    for moment in count():
        trial = _Trial(moment, script)
        where = f"After a crash {'after' if moment % 2 else 'before'} write {moment // 2 + 1}"
        try:
            ending = await trial.run(start)
        except Exception as error:
            raise CrashUnsafeError(f"{where}, {trial.place}, the run raised {error!r}.") from error
        if not trial.database.died:
            break
        if difference := _difference(calm, ending):
            raise CrashUnsafeError(
                f"{where}, {trial.place}, the run ended differently: {difference}. Work that is "
                "in flight runs again: put it in an @effect, and pass on its effect_key()."
            )
    return moment


class _Trial:
    def __init__(self, dies_at: int | None, script: _Script) -> None:
        self.script, self.config, make_graph = script, script.config, script.make_graph
        self.database = _Mortal(dies_at)
        self.tables = _Tables(self.database)
        self.saver = Saver(self.tables, None)
        needs = [p for p in signature_of(make_graph).parameters.values() if p.default is p.empty]
        made = make_graph(self.saver) if needs else make_graph()
        made, self.observe = made if isinstance(made, tuple) else (made, script.observe)
        self.graph: AnyGraph = compiled(made, "make_graph must return").copy(
            {"checkpointer": self.saver}
        )
        self.place = "at the start"

    async def run(self, start: datetime) -> dict[str, Any]:
        with _SameIds(start) as clock, closing(self.database):
            for _ in range(_MOST_RUNS):
                goes_on = True
                with suppress(_Death):
                    goes_on = await self._work_on_children() or await self._call_next(clock)
                await cleaned_up()
                if self.database.dead:
                    self._restart()
                elif not goes_on:
                    return self._ending()
        raise RuntimeError(f"The graph has not ended after {_MOST_RUNS} pauses.")

    def _restart(self) -> None:
        log = self.saver._log
        self.database.dead, log.recent = False, type(log.recent)()
        if waiting := self.graph.get_state(self.config).next:
            self.place = f"at {', '.join(map(repr, waiting))}"

    async def _work_on_children(self) -> bool:
        """One at a time, as a worker would. False if none is due."""
        if not self.saver._log.child_graphs:
            return False
        runner = Runner(self.saver._log, [], None, None, _MOST_RUNS)
        for thread in sorted(runner.due(_MOST_RUNS), key=lambda thread: thread.thread_id):
            if await runner.advance(thread) in ("ran", "put off") or self.database.dead:
                return True
        return False

    async def _call_next(self, clock: FakeClock) -> bool:
        """Take the thread or one of its children on. False if it has ended."""
        log = self.saver._log
        thread = log.thread(_THREAD)
        if thread is None or not self.tables.namespaces(_THREAD):
            return await self._call(_THREAD, self.script.input)
        if thread.status == "done":
            return False
        if thread.status == "crashed" or not self.graph.get_state(self.config).interrupts:
            return await self._call(_THREAD, None)
        paused = sorted(log.threads("paused"), key=lambda one: (bool(one.parent), one.thread_id))
        for one in paused:
            if (answer := self._answer_for(one.thread_id)) is not None:
                return await self._call(one.thread_id, answer)
        wake_at, thread_id = min(
            (NEVER if one.wake_at is None else one.wake_at, one.thread_id)
            for one in (thread, *paused)
        )
        if wake_at == NEVER:
            return False
        clock.advance(max(wake_at - clock.time_ns() / 1e9, 0) + 0.001)
        return thread_id != _THREAD or await self._call(_THREAD, None)

    def _located(self, thread_id: str) -> tuple[AnyGraph, Config]:
        if thread_id == _THREAD or (thread := self.saver._log.thread(thread_id)) is None:
            return self.graph, self.config
        graph = self.saver._log.child_graphs.get(thread.graph, self.graph)
        return graph, {CONF: {"thread_id": thread_id}}

    async def _call(self, thread_id: str, input: Any) -> bool:
        graph, config = self._located(thread_id)
        await graph.ainvoke(input, config, **self.script.options)
        return True

    def _answer_for(self, thread_id: str) -> Command[Any] | None:
        graph, config = self._located(thread_id)
        asked = graph.get_state(config).interrupts
        if unknown := [one for one in asked if _kind(one) == "unknown_outcome"]:
            return Command(resume={one.id: self._truth(graph, one) for one in unknown})
        every = (
            one
            for id in self.tables.thread_ids()
            for one in graph.get_answers({CONF: {"thread_id": id}})
        )
        given = (one for one in every if one.source == "resume")
        used = sum(_kind(Interrupt(one.question)) != "unknown_outcome" for one in given)
        open_ = [one for one in asked if _kind(one) not in ("sleep", "budget", "children", "limit")]
        left = (self.script.answers or [])[used:]
        return Command(resume={open_[0].id: left[0]}) if open_ and left else None

    def _truth(self, graph: AnyGraph, asked: Interrupt[Any]) -> dict[str, Any]:
        """What someone who looked at the outside world would say about an unknown outcome."""
        for thread_id, row in self.tables.lost:
            if effect_key_of(thread_id, task_id(row.checkpoint, row.key)) == asked.value["key"]:
                record = bodies.record_from(unseal(row.body), Thawer(graph._plan.classes))
                if record.done:
                    return {"result": record.writes[-1][1]}
        return {"retry": True}

    def _ending(self) -> dict[str, Any]:
        state = self.graph.get_state(self.config)
        if (
            self.script.answers is None
            and state.interrupts
            and _kind(state.interrupts[0]) != "budget"
        ):
            raise ValueError(
                f"The run waits for an answer to {state.interrupts[0].value!r:.100}, so nothing "
                "after that would be checked. Pass answers=[...], or answers=[] to stop there."
            )
        ending = {"state": state.values, "next": state.next}
        return _comparable(plain({**ending, "observed": self.observe and self.observe()}))  # type: ignore[no-any-return]


def _kind(asked: Interrupt[Any]) -> Any:
    return asked.value.get("kind") if isinstance(asked.value, dict) else None


def _comparable(value: Any) -> Any:
    """Without the ids of messages, which are random."""
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_message = value.keys() >= {"type", "content", "response_metadata"}
    return {k: _comparable(v) for k, v in value.items() if not (is_message and k == "id")}


def _difference(calm: Any, other: Any, path: str = "") -> str | None:
    if fingerprint(calm) == fingerprint(other):
        return None
    if isinstance(calm, dict) and isinstance(other, dict) and calm.keys() == other.keys():
        inner = (_difference(calm[k], other[k], f"{path}[{k!r}]" if path else k) for k in calm)
        return next(filter(None, inner), None)
    return f"{path} is {other!r:.300} instead of {calm!r:.300}"
