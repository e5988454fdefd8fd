"""Matches the calls that a task makes of one effect to the records of its earlier attempts.

An effect's record is keyed by its task, its name and a number. Concurrent calls come in no fixed
order, so a call finds its record by the digest of its arguments. Calls with one digest keep
their order, whether they failed or not.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from perdure._core.answers import has_replaced_one
from perdure._drive import carried_effects
from perdure._drive.scope import TaskScope
from perdure._io.driver import Driver
from perdure._model.records import TaskRecord


class Claim(NamedTuple):
    number: int
    record: TaskRecord
    is_new: bool = False


def effect_task_key(caller: str, name: str, number: int) -> str:
    return f"{caller}|{name}~{number}"


class EffectRecords:
    """The records of one task's calls of one effect, during one attempt of that task."""

    def __init__(self, parent: TaskScope, name: str) -> None:
        host = carried_effects.host_of(parent)
        self.journal, self._host, self._parent = host.run.journal, host, parent
        self._name = name
        self._lock = threading.Lock()
        self._free: dict[int, TaskRecord] = {}
        self._raised: dict[int, tuple[TaskRecord, Any]] = {}  # in this attempt, with the exact call
        stored = host.step.records or {}
        while record := host.finished_children.get(k := self.key(len(self._free))) or stored.get(k):
            self._free[len(self._free)] = record
        self._next = len(self._free)
        # Calls that may have happened, and that this attempt has yet to repeat. After an edit, or
        # a new answer to a call that raised, other arguments are what the person wanted.
        corrected = has_replaced_one(parent.root.task.record)
        self._owed = {
            number
            for number, record in self._free.items()
            if not (record.harmless or record.id_checkpoint or (record.error and corrected))
        }

    def key(self, number: int) -> str:
        return effect_task_key(carried_effects.key_at_host(self._parent), self._name, number)

    def claim(self, digest: str, exact_call: Callable[[], Any]) -> Claim | None:
        """None if the call should have a record, and has none."""
        with self._lock:
            for number, (record, failed_call) in self._raised.items():
                if record.effect and record.effect[0] == digest and failed_call == exact_call():
                    del self._raised[number]
                    return Claim(number, record)
            for number, record in self._free.items():
                if record.effect and record.effect[0] == digest:
                    self._owed.discard(number)
                    return Claim(number, self._free.pop(number))
            return None if self._owed else self._begin(digest)

    def _begin(self, digest: str) -> Claim:
        """Called under the lock, so that no stored number comes after a gap."""
        parent, name, number = self._parent, self._name, self._next
        id = parent.original_id_of(effect_task_key(parent.key, name, number))
        origin = carried_effects.origin_of(parent, parent.address, id, number)
        new = TaskRecord(name, effect=(digest, 1), origin=origin)
        old = carried_effects.take_over(parent, new)
        self.note(number, old or new)
        self._next += 1
        return Claim(number, old or new, is_new=old is None)

    def give_back(self, number: int, record: TaskRecord, exact_call: Any) -> None:
        """The call raised. The very same call again is another try, and gets the same key."""
        with self._lock:
            self._raised[number] = (record, exact_call)

    def note(self, number: int, record: TaskRecord) -> None:
        if self.journal is not None:
            self.journal.record(self._host.step.checkpoint, self.key(number), record)
        self._host.finished_children[self.key(number)] = self._parent.for_retries(record)

    async def persist(self, io: Driver) -> None:
        if self.journal is not None:
            await self.journal.persist(io)
