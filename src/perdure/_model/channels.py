"""Channels: how the writes of one step change one key of the state.

A run keeps plain values, not channels. It restores a channel from the key's value to update
it, and stores what `checkpoint` returns.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable, Sequence
from copy import copy
from typing import Annotated, Any, Generic, NotRequired, Required, Self, get_args, get_origin

from typing_extensions import TypeVar

from perdure._model.constants import MISSING
from perdure._model.control import overwritten
from perdure._model.errors import EmptyChannelError, InvalidUpdateError

Value = TypeVar("Value", default=Any)
Update = TypeVar("Update", default=Any)
Stored = TypeVar("Stored", default=Any)
Reducer = Callable[[Any, Any], Any]

_CONCRETE: dict[Any, type] = {
    **dict.fromkeys((abc.Sequence, abc.MutableSequence), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
    **dict.fromkeys((abc.Mapping, abc.MutableMapping), dict),
}


def empty_value(annotation: Any) -> Any:
    """The annotated type called without arguments, or MISSING if that fails."""
    while get_origin(annotation) in (Annotated, Required, NotRequired):
        annotation = get_args(annotation)[0]
    kind = get_origin(annotation) or annotation
    try:
        return _CONCRETE.get(kind, kind)()
    except Exception:
        return MISSING


def only_write(key: str, writes: Sequence[Any]) -> Any:
    if len(writes) > 1:
        raise InvalidUpdateError(
            f"At key {key!r}: {len(writes)} writes in one step, but the key has no reducer to "
            "combine them. Declare one, as in Annotated[list, operator.add]."
        )
    imposed = overwritten(writes[0])
    return writes[0] if imposed is MISSING else imposed


def imposed_value(key: str, writes: Sequence[Any]) -> Any:
    """The value of the step's Overwrite, or MISSING if it has none."""
    imposed = [value for value in map(overwritten, writes) if value is not MISSING]
    if len(imposed) > 1:
        raise InvalidUpdateError(
            f"At key {key!r}: Can receive only one Overwrite value per super-step. "
            "Let one node of the step overwrite it."
        )
    return imposed[0] if imposed else MISSING


def reduced(key: str, reducer: Reducer, value: Any, writes: Sequence[Any]) -> Any:
    imposed = imposed_value(key, writes)
    if imposed is not MISSING:
        return imposed
    for write in writes:
        value = write if value is MISSING else reducer(value, write)
    return value


class BaseChannel(ABC, Generic[Value, Update, Stored]):
    """Subclass this, and annotate a key with the subclass or an instance of it."""

    def __init__(self, typ: Any, key: str = "") -> None:
        self.typ = typ
        self.key = key

    @property
    def ValueType(self) -> Any:
        """The type of what a node reads from this channel."""
        return self.typ

    @property
    def UpdateType(self) -> Any:
        """The type of what a node may write to this channel."""
        return self.typ

    @abstractmethod
    def from_checkpoint(self, checkpoint: Any) -> Self:
        """A channel like this one that holds `checkpoint`, or nothing if it is MISSING."""

    @abstractmethod
    def get(self) -> Value:
        """The value that nodes read. Raises `EmptyChannelError` if there is none."""

    @abstractmethod
    def update(self, values: Sequence[Update]) -> bool:
        """Take one step's writes, which may be none. Returns whether anything changed."""

    def checkpoint(self) -> Any:
        """Returns what to store, from which `from_checkpoint` makes the channel again."""
        return self.get() if self.is_available() else MISSING

    def copy(self) -> Self:
        """Returns a channel that is made from this one's checkpoint."""
        return self.from_checkpoint(self.checkpoint())

    def is_available(self) -> bool:
        """Whether the channel has a value, so that `get` does not raise."""
        try:
            self.get()
        except EmptyChannelError:
            return False
        return True

    def consume(self) -> bool:
        """Note that a task which this channel triggered has run."""
        return False

    def finish(self) -> bool:
        """Note that the run has nothing more to do."""
        return False


class _Cell(BaseChannel[Value, Any, Any]):
    """A channel whose whole state is one value."""

    value: Any = MISSING

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings() == other._settings()

    # `Annotated` caches what it can hash, and would hand out an equal channel with another lambda.
    __hash__ = None  # type: ignore[assignment]

    def _settings(self) -> object:
        return None

    def from_checkpoint(self, checkpoint: Any) -> Self:
        restored = copy(self)
        restored.value = self._initial() if checkpoint is MISSING else checkpoint
        return restored

    def _initial(self) -> Any:
        return MISSING

    def get(self) -> Value:
        if self.value is MISSING:
            raise EmptyChannelError(f"Key {self.key!r} has no value yet.")
        return self.value  # type: ignore[no-any-return]

    def _set(self, value: Any) -> bool:
        changed = value is not MISSING or self.value is not MISSING
        self.value = value
        return changed


class LastValue(_Cell[Value]):
    """Keeps the latest write, and takes one per step. The channel of a plain key."""

    def update(self, values: Sequence[Value]) -> bool:
        return bool(values) and self._set(only_write(self.key, values))


class AnyValue(_Cell[Value]):
    """Keeps the last of a step's writes, until a step writes none."""

    def update(self, values: Sequence[Value]) -> bool:
        return self._set(values[-1] if values else MISSING)


class _Guarded(_Cell[Value]):
    def __init__(self, typ: Any, guard: bool = True) -> None:
        super().__init__(typ)
        self.guard = guard

    def _settings(self) -> object:
        return self.guard

    def _pick(self, values: Sequence[Value]) -> Any:
        return only_write(self.key, values if self.guard else values[-1:])


class EphemeralValue(_Guarded[Value]):
    """Keeps a write for the next step only. With `guard`, takes one write per step."""

    def update(self, values: Sequence[Value]) -> bool:
        return self._set(self._pick(values) if values else MISSING)


class UntrackedValue(_Guarded[Value]):
    """Keeps the latest write for the length of a run, and is never stored."""

    def update(self, values: Sequence[Value]) -> bool:
        return bool(values) and self._set(self._pick(values))


def takes_one_write(channel: BaseChannel) -> bool:
    return isinstance(channel, LastValue) or (isinstance(channel, _Guarded) and channel.guard)


def _reducer_identity(reducer: Callable[..., Any]) -> object:
    # Two schemas that spell out the same lambda mean the same reducer.
    return "<lambda>" if getattr(reducer, "__name__", "") == "<lambda>" else reducer


class BinaryOperatorAggregate(_Cell[Value]):
    """Folds each write into the value with `operator`. The channel of a key with a reducer."""

    def __init__(self, typ: Any, operator: Reducer) -> None:
        super().__init__(typ)
        self.operator = operator
        self.value = self._initial()

    def _settings(self) -> object:
        return _reducer_identity(self.operator)

    def _initial(self) -> Any:
        return empty_value(self.typ)

    def update(self, values: Sequence[Value]) -> bool:
        return bool(values) and self._set(reduced(self.key, self.operator, self.value, values))


class DeltaChannel(_Cell[Value]):
    """Folds a step's writes in one call, `reducer(value, writes)`.

    Every key is stored as deltas, so `snapshot_frequency` has no effect.
    """

    def __init__(self, reducer: Reducer, typ: Any = None, *, snapshot_frequency: int = 100) -> None:
        super().__init__(typ or list)
        self.reducer = reducer
        self.snapshot_frequency = snapshot_frequency

    def _settings(self) -> object:
        return _reducer_identity(self.reducer)

    def _initial(self) -> Any:
        return empty_value(self.typ)

    def update(self, values: Sequence[Any]) -> bool:
        if not values:
            return False
        imposed = imposed_value(self.key, values)
        if imposed is not MISSING:
            return self._set(self._initial() if imposed is None else self.with_ids(copy(imposed)))
        start = self._initial() if self.value is MISSING else self.value
        merged = self.reducer(None if start is MISSING else start, [*map(self.with_ids, values)])
        self.with_ids(merged, convert=False)  # those that the reducer made of text or pairs
        return self._set(merged)

    @staticmethod
    def with_ids(value: Any, convert: bool = True) -> Any:
        """Gives the messages in a value ids. A graph supplies this, as it takes LangChain."""
        return value


class Topic(_Cell[Sequence[Value]]):
    """Collects the writes of the last step or, with `accumulate`, of every step."""

    def __init__(self, typ: Any, accumulate: bool = False) -> None:
        super().__init__(typ)
        self.accumulate = accumulate

    @property
    def ValueType(self) -> Any:
        return Sequence[self.typ]  # type: ignore[name-defined]

    @property
    def UpdateType(self) -> Any:
        return self.typ | list[self.typ]  # type: ignore[name-defined]

    def _settings(self) -> object:
        return self.accumulate

    def update(self, values: Sequence[Value | list[Value]]) -> bool:
        if self.accumulate and not values:
            return False
        kept = self.value if self.accumulate and self.value is not MISSING else []
        new = [item for write in values for item in (write if isinstance(write, list) else [write])]
        return self._set(kept + new or MISSING)
