"""Answers the calls of a replayed step from the record."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NoReturn

from perdure._drive import outside
from perdure._drive.run import Run
from perdure._drive.scope import TaskScope
from perdure._model.constants import CONF
from perdure._model.control import Interrupt
from perdure._model.crossings import Crossing, GivenUp, Make, RecordedCall
from perdure._model.errors import GraphInterrupt
from perdure._model.ports import IO
from perdure._model.records import Answer
from perdure.testing._replay import differences
from perdure.testing._replay.differences import Divergence, DivergenceKind
from perdure.testing._replay.script import Scene

_KINDS: dict[str, DivergenceKind] = {"store": "state", "children": "effect", "start": "effect"}
_OPTIONAL = ("store", "cache")  # to leave one out shows in the state, or is no matter
_WRITES = ("put", "memory.retract")  # of a store, which return nothing


class Stop(BaseException):
    """No handler or retry policy of the graph's can go on from it."""


class FromRecord:
    """A `StandIn` for one step."""

    answers_models = True

    def __init__(self, scene: Scene) -> None:
        self._scene, self._made = scene, set[int]()
        self.divergences: list[Divergence] = []

    async def cross(self, scope: TaskScope, io: IO, crossing: Crossing, make: Make) -> Any:
        if crossing.kind == "store" and crossing.name in _WRITES:
            return [None] * len(crossing.request) if crossing.name == "put" else None
        left = self._left(scope)
        candidates = [call for call in left if call.kind == crossing.kind]
        if (call := self._chosen(crossing, candidates)) is None:
            if crossing.kind == "cache":
                return None
            if _hands_over(crossing) and not any(map(_hands_over, candidates)):
                return None  # the recorded run asked in place, and that question is compared
            self._stop(scope, crossing, candidates)
        if call.is_lost:
            self._diverge(scope, crossing, call)
        if _was_given_up(call) and self._scene.end is None and not self._was_done(scope):
            raise Stop  # the recorded run got no further
        self._made.add(id(call))
        if call.error is None:  # a failure stands for each try
            left[:] = (other for other in left if other is not call)
        return _outcome(scope, call)

    def before_claim(self, scope: TaskScope, run: Run) -> None:
        got = {
            "name": "a run on another thread, outside an effect",
            "args": run.config[CONF].get("thread_id"),
        }
        self._note(outside.node_of(scope), "effect", None, differences.comparable(got))
        raise Stop

    def _left(self, scope: TaskScope) -> list[RecordedCall]:
        """The calls that this attempt is yet to make."""
        place, scene = outside.place_of(scope), self._scene
        recorded = [*scene.calls.get(place, ()), *scene.earlier.get(place, ())]
        return scope.per_attempt("\0left", lambda *_: recorded)  # type: ignore[no-any-return]

    def _chosen(self, crossing: Crossing, candidates: list[RecordedCall]) -> RecordedCall | None:
        return _furthest(call for call in candidates if differences.is_same_call(call, crossing))

    def _stop(
        self, scope: TaskScope, crossing: Crossing, candidates: list[RecordedCall]
    ) -> NoReturn:
        unmade = [call for call in candidates if id(call) not in self._made]
        if not unmade and self._scene.end is None and not self._was_done(scope):
            raise Stop  # the recorded run got no further
        named = [call for call in unmade if call.name == crossing.name] or unmade
        self._diverge(scope, crossing, named[0] if named else None)

    def _was_done(self, scope: TaskScope) -> bool:
        """Whether the recorded task got beyond where it now stands."""
        place = outside.place_of(scope)
        is_paused = any(call.asked for call in self._scene.calls.get(place, ()))
        return is_paused or "done" in self._scene.start.records.get(scope.root.key, ())

    def _diverge(self, scope: TaskScope, crossing: Crossing, call: RecordedCall | None) -> NoReturn:
        expected: Any = call and differences.described(call, crossing)
        if call is not None and call.is_lost:
            expected = {**expected, "result": "(could not be stored, so return plain data)"}
        self._note(
            outside.node_of(scope), crossing.kind, expected, differences.described(crossing, call)
        )
        raise Stop

    def _note(self, node: str, kind: Any, expected: Any, got: Any) -> None:
        self.divergences.append(
            Divergence(self._scene.turn, node, _KINDS.get(kind, kind), expected, got)
        )

    def note_unmade(self) -> None:
        """Once the step has closed or paused."""
        for call in (call for calls in self._scene.calls.values() for call in calls):
            is_owed = call.error is None and call.kind not in _OPTIONAL
            is_owed &= not call.asked or self._scene.end is None
            if is_owed and id(call) not in self._made:
                self._note(call.node, call.kind, differences.described(call), None)


class WithLiveModel(FromRecord):
    """A `StandIn` for one turn. The model may take other steps, so a call can come from any."""

    answers_models = False

    def __init__(self, scenes: Iterable[Scene]) -> None:
        super().__init__((scenes := list(scenes))[0])
        self._pool = [call for scene in scenes for calls in scene.calls.values() for call in calls]

    async def cross(self, scope: TaskScope, io: IO, crossing: Crossing, make: Make) -> Any:
        if crossing.kind == "model":
            return await make()
        return await super().cross(scope, io, crossing, make)

    def _left(self, scope: TaskScope) -> list[RecordedCall]:
        return self._pool

    def _chosen(self, crossing: Crossing, candidates: list[RecordedCall]) -> RecordedCall | None:
        """A question or a search may be put in other words, but a tool's arguments may not."""
        call = super()._chosen(crossing, candidates)
        if call is None and crossing.kind in ("question", "store") and not _hands_over(crossing):
            return _furthest(one for one in candidates if one.name == crossing.name)
        return call

    def _stop(
        self, scope: TaskScope, crossing: Crossing, candidates: list[RecordedCall]
    ) -> NoReturn:
        named = [call for call in candidates if call.name == crossing.name]
        self._diverge(scope, crossing, named[0] if named else None)


def _hands_over(call: Crossing | RecordedCall) -> bool:
    """Whether it gives a tool's call to a thread of its own, to wait for approval there."""
    return (call.kind, call.name) == ("question", "hand over")


def _was_given_up(call: RecordedCall) -> bool:
    return call.error is not None and call.error.type == GivenUp.__name__


def _furthest(tries: Iterable[RecordedCall]) -> RecordedCall | None:
    """One that failed or paused counts only if no later try got further."""
    last = None
    for last in tries:
        if last.error is None and not last.asked:
            break
    return last


def _outcome(scope: TaskScope, call: RecordedCall) -> Any:
    if call.error is not None:
        if _was_given_up(call):
            raise GivenUp(call.result or ())
        if isinstance(call.error.raised, Exception):
            raise call.error.raised
        raise type(call.error.type, (Exception,), {})(call.error.message)
    if call.asked:
        scope.note_raised()
        raise GraphInterrupt(tuple(Interrupt(value) for value in call.asked))
    scope.send(call.writes)
    if call.kind == "question" and not _hands_over(call):
        answer, by, source = call.result
        return Answer("", call.request["value"], deepcopy(answer), by, call.at, source)
    return call.result
