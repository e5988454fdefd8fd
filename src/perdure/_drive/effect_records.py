"""Matches the calls that a task makes of one effect to the records of its earlier attempts.

An effect's record is keyed by its task, its name and a number. Concurrent calls come in no fixed
order, so a call finds its record by the digest of its arguments. Calls with one digest keep
their order, whether they failed or not.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure._core.answers import has_replaced_one
from perdure._drive import carried_effects
from perdure._drive.scope import TaskScope
from perdure._io.driver import Driver
from perdure._model.records import Raised, TaskRecord
from perdure._model.same_call import StoredArguments


class Claim(NamedTuple):
    number: int
    record: TaskRecord
    is_new: bool = False
    in_doubt: bool = False  # only a person can say whether to make it again


def effect_task_key(caller: str, name: str, number: int) -> str:
    return f"{caller}|{name}~{number}"


class EffectRecords:
    """The records of one task's calls of one effect, during one attempt of that task."""

    def __init__(self, parent: TaskScope, name: str) -> None:
        host = carried_effects.host_of(parent)
        self.journal, self._host, self._parent = host.run.journal, host, parent
        self.name = name
        self._lock = threading.RLock()
        self._free: dict[int, TaskRecord] = {}
        self._raised: dict[int, Any] = {}  # the exact calls that have raised in this attempt
        self._times_raised: Counter[int] = Counter()
        stored = host.step.records or {}
        while record := host.finished_children.get(k := self.key(len(self._free))) or stored.get(k):
            self._free[len(self._free)] = record
        self._latest = dict(self._free)
        # Calls that may have happened, and that this attempt has yet to repeat. After an edit, or
        # a new answer to a call that raised, other arguments are what the person wanted.
        corrected = has_replaced_one(parent.root.task.record)
        self._owed = {
            number
            for number, record in self._free.items()
            if not (record.harmless or record.id_checkpoint or (record.error and corrected))
        }

    def key(self, number: int) -> str:
        return effect_task_key(carried_effects.key_at_host(self._parent), self.name, number)

    def claim(self, arguments: StoredArguments, exact_call: Callable[[], Any]) -> Claim | None:
        """None if the call should have a record, and has none."""
        with self._lock:
            for number, failed_call in self._raised.items():
                record = self._latest[number]
                if arguments.match(record) and failed_call == exact_call():
                    del self._raised[number]
                    return Claim(number, record)
            for number, record in self._free.items():
                if arguments.match(record):
                    self._owed.discard(number)
                    return Claim(number, self._free.pop(number))
            return None if self._owed else self._begin(arguments)

    def _begin(self, arguments: StoredArguments) -> Claim:
        """Called under the lock, so that no stored number comes after a gap."""
        parent, name, number = self._parent, self.name, len(self._latest)
        id = parent.original_id_of(effect_task_key(parent.key, name, number))
        origin = carried_effects.origin_of(parent, parent.address, id, number)
        new = TaskRecord(name, effect=(arguments.digest, 1), origin=origin)
        old = carried_effects.take_over(parent, new, arguments)
        self._write(number, old or new)
        return Claim(number, old or new, is_new=old is None)

    def give_back(self, number: int, exact_call: Any) -> None:
        """The call raised. The very same call again is another try, and gets the same key."""
        with self._lock:
            self._raised[number] = exact_call

    @property
    def is_closed(self) -> bool:
        return self._host.step_is_over

    def next_raised(self, number: int) -> Raised | None:
        """What an earlier attempt got from the try that this attempt has come to."""
        return self._raised_at(number, self._times_raised[number])

    def count_raised(self, number: int) -> int:
        """Returns the position of the try that has just raised."""
        with self._lock:
            self._times_raised[number] += 1
            return self._times_raised[number] - 1

    def add_raised(self, number: int, error: Exception | None) -> None:
        with self._lock:
            earlier = self._latest[number].raised[: self._times_raised[number]]
            self._set_raised(number, [*earlier, Raised(error)])

    def is_handled(self, number: int, position: int) -> bool:
        return (found := self._raised_at(number, position)) is not None and found.handled

    def mark_handled(self, number: int, position: int) -> None:
        with self._lock:
            if (found := self._raised_at(number, position)) is not None and not found.handled:
                raised = [*self._latest[number].raised]
                raised[position] = found._replace(handled=True)
                self._set_raised(number, raised)

    def forget_raised(self, number: int, position: int) -> None:
        with self._lock:
            self._set_raised(number, [*self._latest[number].raised[:position]])

    def _raised_at(self, number: int, position: int) -> Raised | None:
        return next(iter(self._latest[number].raised[position:]), None)

    def _set_raised(self, number: int, raised: list[Raised]) -> None:
        self._write(number, replace(self._latest[number], raised=raised))

    def note(self, number: int, record: TaskRecord) -> None:
        """The call's new state. What its earlier tries raised stays."""
        with self._lock:
            self._write(number, replace(record, raised=self._latest[number].raised))

    def _write(self, number: int, record: TaskRecord) -> None:
        if self.journal is not None:
            self.journal.record(self._host.step.checkpoint, self.key(number), record)
        kept = self._latest[number] = self._parent.for_retries(record)
        self._host.finished_children[self.key(number)] = kept

    async def persist(self, io: Driver) -> None:
        if self.journal is not None:
            await self.journal.persist(io)
