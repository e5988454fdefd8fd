"""Effects: calls to the outside world, recorded when they begin and when they end.

An effect's record is keyed by its task, its name and a number. A task that runs again finds the
records of its earlier calls by their arguments, since concurrent calls come in no fixed order.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure._drive import children, leftovers, questions
from perdure._drive.attempt import attempt
from perdure._drive.driver import Driver
from perdure._drive.scope import Scope, ambient_config
from perdure._drive.tasks import reopen
from perdure._model.constants import RETURN
from perdure._model.errors import EffectChangedError, GraphBubbleUp, GraphInterrupt
from perdure._model.fingerprints import fingerprint
from perdure._model.records import Failure, TaskRecord
from perdure._plan.plan import Node

_PATIENCE = 50  # times 10 ms: how long concurrent calls get to claim the records that are theirs
_UNCLEAR = ("Timeout", "Connect", "Network", "Transport", "Protocol", "BrokenPipe", "Incomplete")


class Call(NamedTuple):
    node: Node
    asks: bool  # whether an unknown outcome pauses the run
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    shown: dict[str, Any]  # the arguments as plain data, by name


class _Claim(NamedTuple):
    number: int
    record: TaskRecord
    is_new: bool = False


class _Book:
    """The records of one task's calls of one effect, during one attempt of that task."""

    def __init__(self, parent: Scope, name: str) -> None:
        host = leftovers.host_of(parent)
        self.journal, self._host, self._parent = host.run.journal, host, parent
        self._name = name
        self._lock = threading.Lock()
        self._free: dict[int, TaskRecord] = {}
        stored = host.step.records or {}
        while record := host.finished_children.get(k := self.key(len(self._free))) or stored.get(k):
            self._free[len(self._free)] = record
        self._next = len(self._free)
        # Those that may have happened, and that this attempt has yet to repeat. After an edit,
        # other arguments are what the editor wanted.
        self._owed = {n for n, record in self._free.items() if not (record.error or record.seed)}

    def key(self, number: int) -> str:
        return _key(leftovers.key_at_host(self._parent), self._name, number)

    def claim(self, digest: str) -> _Claim | None:
        """None if the call should have a record, and has none."""
        with self._lock:
            for number, record in self._free.items():
                if record.effect and record.effect[0] == digest:
                    self._owed.discard(number)
                    return _Claim(number, self._free.pop(number))
            if self._owed:
                return None
            # Under the lock, so that no stored number comes after a gap.
            parent, name, number = self._parent, self._name, self._next
            id = parent.lasting_id_of(_key(parent.key, name, number))
            origin = leftovers.origin_of(parent, parent.address, id, number)
            new = TaskRecord(name, effect=(digest, 1), origin=origin)
            old = leftovers.take_over(parent, new)
            self.note(number, old or new)
            self._next += 1
            return _Claim(number, old or new, is_new=old is None)

    def give_back(self, number: int, record: TaskRecord) -> None:
        """The call failed. The same call again is another try, and gets the same key."""
        with self._lock:
            self._free[number] = record

    def note(self, number: int, record: TaskRecord) -> None:
        if self.journal is not None:
            self.journal.record(self._host.step.checkpoint, self.key(number), record)
        self._host.finished_children[self.key(number)] = record

    async def persist(self, io: Driver) -> None:
        if self.journal is not None:
            await self.journal.persist(io)


def _key(caller: str, name: str, number: int) -> str:
    return f"{caller}|{name}~{number}"


async def perform(parent: Scope, io: Driver, call: Call) -> Any:
    name, digest = call.node.name, fingerprint(call.shown)
    book: _Book = parent.book(name, _Book)
    parent.progress()
    for _ in range(_PATIENCE):
        if (claimed := book.claim(digest)) is not None:
            break
        await io.sleep(0.01)
    else:
        raise _changed(parent, call)
    number, record, _ = claimed
    if not record.done:
        scope = children.child(parent, io, call.node, (call.args, call.kwargs), number)
        scope.key, scope.base = _key(parent.key, name, number), ambient_config()
        scope.effect_id = record.origin.id if record.origin else scope.lasting_id
        running = book.journal.running if book.journal else set()
        running.add(scope)
        try:
            record = await _run(scope, book, claimed, call, digest)
        except GraphInterrupt as paused:
            parent.note_pause(paused.args[0])
            raise
        except Exception:
            reopen(scope)
            raise
        finally:
            running.discard(scope)
    return children.result_of(record, parent)


async def _run(scope: Scope, book: _Book, claim: _Claim, call: Call, digest: str) -> TaskRecord:
    number, origin, prior = (
        claim.number,
        claim.record.origin,
        None if claim.is_new else claim.record,
    )
    tries = prior.effect[1] if prior and prior.effect else 0
    begun = TaskRecord(call.node.name, effect=(digest, tries + 1), origin=origin)
    decided = _ask(scope, call, tries) if call.asks and prior and not prior.error else {}
    if "result" in decided:
        record = replace(begun, done=True, writes=[(RETURN, decided["result"])])
    else:
        if prior is not None:
            book.note(number, begun)
        reached = False
        try:
            scope.run.check_cancelled()
            if scope.run.budget is not None:
                scope.run.metered().admit(scope)
            await book.persist(scope.io)
            reached = True
            record = replace(await attempt(scope), effect=begun.effect, origin=origin)
        except BaseException as error:
            if not (reached and _leaves_doubt(error)):
                begun = replace(begun, error=Failure(type(error).__name__, ""))
                book.note(number, begun)
            book.give_back(number, begun)
            raise
    book.note(number, record)
    await book.persist(scope.io)
    return record


def _leaves_doubt(error: BaseException) -> bool:
    """Whether the call may have had its effect although it raised."""
    if isinstance(error, GraphBubbleUp):
        return False
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    unclear = not isinstance(error, Exception) or any(word in names for word in _UNCLEAR)
    return unclear or (error.__cause__ is not None and _leaves_doubt(error.__cause__))


def _ask(scope: Scope, call: Call, tries: int) -> Mapping[str, Any]:
    shown = {"kind": "unknown_outcome", "effect": call.node.name, "key": scope.effect_key}
    question = questions.pose(
        scope, lambda _: {**shown, "args": call.shown}, position=f"try{tries}"
    )
    answer = questions.answer_to(scope, question)
    if answer is None:
        raise GraphInterrupt((question.interrupt,))
    decided = answer.answer
    if not isinstance(decided, dict) or (decided != {"retry": True} and [*decided] != ["result"]):
        problem = (
            f"The outcome of effect {call.node.name!r} is unknown. Answer {{'retry': True}} to "
            f"call it again, or {{'result': value}} if it took place, and not {decided!r:.100}."
        )
        questions.refuse(scope, question, ValueError(problem))
    return decided


def _changed(parent: Scope, call: Call) -> EffectChangedError:
    return EffectChangedError(
        f"Node {parent.top.node.name!r} ran again and called effect {call.node.name!r} with other "
        f"arguments than before: {call.shown!r:.300}. The earlier call may have taken place, so "
        "this one was not made. Compute changing values, such as the time or a random id, in an "
        "effect of their own. After update_state, other arguments make a new call."
    )
