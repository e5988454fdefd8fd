"""Channels that hold a value back until something has happened.

Joins and deferred nodes do not use them: the frontier tracks those. They exist for state keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from perdure._model.channels import BaseChannel, Value
from perdure._model.constants import MISSING
from perdure._model.errors import EmptyChannelError, InvalidUpdateError


class LastValueAfterFinish(BaseChannel[Value, Value, tuple[Value, bool]]):
    """Shows the latest write once the run has nothing more to do."""

    value: Any = MISSING
    finished = False

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def checkpoint(self) -> Any:
        return MISSING if self.value is MISSING else (self.value, self.finished)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        restored = copy(self)
        restored.value, restored.finished = (
            (MISSING, False) if checkpoint is MISSING else checkpoint
        )
        return restored

    def get(self) -> Value:
        if not self.finished:
            raise EmptyChannelError(f"Key {self.key!r} has no value until the run finishes.")
        return self.value  # type: ignore[no-any-return]

    def update(self, values: Sequence[Value]) -> bool:
        if values:
            self.value, self.finished = values[-1], False
        return bool(values)

    def consume(self) -> bool:
        consumed = self.finished
        if consumed:
            self.value, self.finished = MISSING, False
        return consumed

    def finish(self) -> bool:
        was, self.finished = self.finished, self.value is not MISSING
        return self.finished != was


class NamedBarrierValue(BaseChannel[Any, Value, set[Value]]):
    """Reads as None once each of `names` has been written to it."""

    def __init__(self, typ: Any, names: set[Value]) -> None:
        super().__init__(typ)
        self.names = names
        self.seen: set[Value] = set()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.names == self.names

    def __hash__(self) -> int:
        return hash(type(self))

    def checkpoint(self) -> Any:
        return self.seen

    def from_checkpoint(self, checkpoint: Any) -> Self:
        restored = copy(self)
        restored.seen = set() if checkpoint is MISSING else set(checkpoint)
        return restored

    def get(self) -> None:
        if self.seen != self.names:
            raise EmptyChannelError(f"Key {self.key!r} still waits for {self.names - self.seen}.")

    def update(self, values: Sequence[Value]) -> bool:
        if unknown := set(values) - self.names:
            raise InvalidUpdateError(f"At key {self.key!r}: {unknown} is not among {self.names}.")
        before = len(self.seen)
        self.seen.update(values)
        return len(self.seen) > before

    def consume(self) -> bool:
        consumed = self.is_available()
        if consumed:
            self.seen = set()
        return consumed


class NamedBarrierValueAfterFinish(NamedBarrierValue[Value]):
    """A `NamedBarrierValue` that also waits until the run has nothing more to do."""

    finished = False

    def checkpoint(self) -> Any:
        return (self.seen, self.finished)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        seen, finished = (MISSING, False) if checkpoint is MISSING else checkpoint
        restored = super().from_checkpoint(seen)
        restored.finished = finished
        return restored

    def get(self) -> None:
        super().get()
        if not self.finished:
            raise EmptyChannelError(f"Key {self.key!r} has no value until the run finishes.")

    def consume(self) -> bool:
        consumed = super().consume()
        self.finished = self.finished and not consumed
        return consumed

    def finish(self) -> bool:
        was, self.finished = self.finished, self.seen == self.names
        return self.finished != was
