"""`crash_everywhere`: crashes a graph at each of its writes, and checks every recovery."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any

from perdure._api.graph import AnyGraph
from perdure._api.wrappers import unwrapped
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
from perdure._storage.memory import MemoryTables
from perdure._storage.tables import Batch, TaskRow

_THREAD = "crash-everywhere"
_MOST_RUNS = 1000  # of one trial


class CrashUnsafeError(AssertionError):
    """A recovered run did not end like the undisturbed one."""


class _Death(BaseException):
    pass


class _Mortal(MemoryTables):
    """At one write its process dies, and nothing more is written until `dead` is reset."""

    def __init__(self, dies_at: int | None) -> None:
        super().__init__()
        self.dead = self.died = False
        self.lost: list[TaskRow] = []
        self._moments, self._dies_at = count(), dies_at  # two moments to a write

    def write(self, batch: Batch) -> None:
        with self._lock:
            self._live_on(batch)
            super().write(batch)
            self._live_on(batch)

    def _live_on(self, batch: Batch) -> None:
        if self.dead or next(self._moments) == self._dies_at:
            self.dead = self.died = True
            self.lost += batch.tasks
            raise _Death


class _SameIds(FakeClock):
    """Gives each trial the same ids, and so the same effect keys."""

    def random(self) -> float:
        return 0.5


def crash_everywhere(
    make_graph: Callable[..., Any],
    input: Any,
    answers: Iterable[Any] = (),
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
    `options`, such as `context`, are passed to each call.
    """
    script = (make_graph, input, list(answers), observe, config or {}, options)
    with ThreadPoolExecutor(1) as thread:  # the caller may be on an event loop
        return thread.submit(asyncio.run, _check(script)).result()


async def _check(script: tuple[Any, ...]) -> int:
    start = datetime.now(UTC)
    calm, again = [await _Trial(None, *script).run(start) for _ in range(2)]
    if difference := _difference(calm, again):
        raise CrashUnsafeError(
            f"Two undisturbed runs end differently: {difference}. Have make_graph start afresh, "
            "and keep random values and the time out of the state."
        )
    for moment in count():
        trial = _Trial(moment, *script)
        where = f"After a crash {'after' if moment % 2 else 'before'} write {moment // 2 + 1}"
        try:
            ending = await trial.run(start)
        except Exception as error:
            raise CrashUnsafeError(f"{where}, {trial.place}, the run raised {error!r}.") from error
        if not trial.tables.died:
            break
        if difference := _difference(calm, ending):
            raise CrashUnsafeError(
                f"{where}, {trial.place}, the run ended differently: {difference}. Work that is "
                "in flight runs again: put it in an @effect, and pass on its effect_key()."
            )
    return moment


class _Trial:
    def __init__(self, dies_at: int | None, make_graph: Any, *script: Any) -> None:
        self.input, self.answers, self.observe, config, self.options = script
        self.config = {**config, CONF: {**config.get(CONF, {}), "thread_id": _THREAD}}
        self.tables = _Mortal(dies_at)
        self.saver = Saver(self.tables, None)
        needs = [p for p in signature_of(make_graph).parameters.values() if p.default is p.empty]
        made = make_graph(self.saver) if needs else make_graph()
        made, self.observe = made if isinstance(made, tuple) else (made, self.observe)
        made = unwrapped(made)
        graph = made.compile() if hasattr(made, "add_node") else made
        self.graph: AnyGraph = graph.copy({"checkpointer": self.saver})
        self.place = "at the start"

    async def run(self, start: datetime) -> dict[str, Any]:
        with _SameIds(start) as clock:
            for _ in range(_MOST_RUNS):
                if (call := self._next_call(clock)) is None:
                    return self._ending()
                with suppress(_Death):
                    await self.graph.ainvoke(call[0], self.config, **self.options)
                await cleaned_up()
                if self.tables.dead:
                    self.tables.dead, self.saver._log.recent = False, type(self.saver._log.recent)()
                    if waiting := self.graph.get_state(self.config).next:
                        self.place = f"at {', '.join(map(repr, waiting))}"
        raise RuntimeError(f"The graph has not ended after {_MOST_RUNS} pauses.")

    def _next_call(self, clock: FakeClock) -> tuple[Any] | None:
        """The input that takes the thread on, or None if it has ended."""
        thread = self.saver._log.thread(_THREAD)
        if thread is None or not self.tables.namespaces(_THREAD):
            return (self.input,)
        asked = self.graph.get_state(self.config).interrupts
        if thread.status == "done":
            return None
        if thread.status == "crashed" or not asked:
            return (None,)
        if unknown := [one for one in asked if _kind(one) == "unknown_outcome"]:
            return (Command(resume={one.id: self._truth(one) for one in unknown}),)
        given = [one for one in self.graph.get_answers(self.config) if one.source == "resume"]
        used = sum(_kind(Interrupt(one.question)) != "unknown_outcome" for one in given)
        open_ = [one for one in asked if _kind(one) not in ("sleep", "budget")]
        if open_ and used < len(self.answers):
            return (Command(resume={open_[0].id: self.answers[used]}),)
        if thread.wake_at is None or thread.wake_at == NEVER:
            return None
        clock.advance(max(thread.wake_at - clock.time_ns() / 1e9, 0) + 0.001)
        return (None,)

    def _truth(self, asked: Interrupt[Any]) -> dict[str, Any]:
        """What someone who looked at the outside world would say about an unknown outcome."""
        for row in self.tables.lost:
            if effect_key_of(_THREAD, task_id(row.checkpoint, row.key)) == asked.value["key"]:
                record = bodies.record_from(unseal(row.body), Thawer(self.graph._plan.classes))
                if record.done:
                    return {"result": record.writes[-1][1]}
        return {"retry": True}

    def _ending(self) -> dict[str, Any]:
        state = self.graph.get_state(self.config)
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
