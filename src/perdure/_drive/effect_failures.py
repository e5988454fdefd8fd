"""What effects raised, so that a task that runs again takes the path that it took before.

A task may catch a declined card and charge another. If its replay tried the first card again, both
could be charged. So an exception is recorded and raised again, like a result. It is forgotten, and
the call made anew, only once an attempt has failed on it, or failed with nothing done since.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from perdure._drive.effect_records import EffectRecords
from perdure._drive.scope import TaskScope
from perdure._model.constants import RETURN
from perdure._model.errors import UnstorableValueError
from perdure._model.records import TaskRecord

_KEPT = (
    "Effect {!r} raised {} and the node went on, so a new attempt gets that exception again and "
    "the call is not repeated. To have it repeated, fail with that exception or `from` it."
)


class _Thrown:
    """An exception that an effect has raised into its caller's code in this attempt."""

    def __init__(self, caller: TaskScope, records: EffectRecords, number: int, error: Exception):
        self.caller, self.records, self.error = caller, records, error
        self.place = (number, records.count_raised(number))
        self._counted = [(one, one.attempt, one.attempt.counters) for one in caller.and_callers()]

    @property
    def is_over(self) -> bool:
        """Whether the code that it was raised into will never run again."""
        record = self.caller.finished_children.get(self.caller.key)
        return self.records.is_closed or (record is not None and record.done)

    def was_followed(self, by_effect_of: TaskScope | None = None) -> bool:
        """Whether a question, a call or a step has come after it."""
        return self.caller.step_is_over or any(
            scope is by_effect_of or attempt.counters != counters
            for scope, attempt, counters in self._counted
        )


def _thrown_under(scope: TaskScope) -> list[_Thrown]:
    return scope.root.per_attempt("\0thrown", lambda *_: [])  # type: ignore[no-any-return]


def note_thrown(caller: TaskScope, records: EffectRecords, number: int, error: Exception) -> None:
    _thrown_under(caller).append(_Thrown(caller, records, number, error))


def note_next_effect(caller: TaskScope) -> None:
    """It may be a fallback, so what was raised before it must stand."""
    for thrown in [*_thrown_under(caller)]:
        if not thrown.is_over and thrown.was_followed(caller):
            thrown.records.mark_handled(*thrown.place)


def settle(scope: TaskScope, failure: BaseException | None) -> None:
    """An attempt of `scope` has ended with `failure` or, without one, has paused or stopped."""
    under = _thrown_under(scope)
    for thrown in [one for one in under if scope is scope.root or one.caller.within(scope)]:
        under.remove(thrown)
        if thrown.is_over:
            continue
        records, place = thrown.records, thrown.place
        if thrown.was_followed():
            records.mark_handled(*place)
        if failure is None:
            continue
        if _comes_from(failure, thrown.error) or not records.is_handled(*place):
            records.forget_raised(*place)
        elif (note := _KEPT.format(records.name, type(thrown.error).__name__)) not in getattr(
            failure, "__notes__", ()
        ):
            failure.add_note(note)


def _comes_from(failure: BaseException, error: Exception) -> bool:
    """Not by `__context__`, which any mistake after a fallback in an `except` block has too."""
    found, waiting = set(), [failure]
    while waiting:
        if id(one := waiting.pop()) not in found:
            found.add(id(one))
            waiting += [one.__cause__] if one.__cause__ is not None else []
            waiting += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
    return id(error) in found


def as_stored(scope: TaskScope, error: Exception) -> Exception | None:
    """A copy of as much of `error` as can be stored. None if its class cannot be."""
    if (journal := scope.run.root.journal) is None:
        return error

    def read_back(value: Any) -> Any:
        at, writer = scope.root.step.checkpoint, journal.writer
        encoded = writer.encode_record(at, TaskRecord(scope.node.name, writes=[(RETURN, value)]))
        return writer.decode_record(at, encoded).writes[0][1]

    with suppress(UnstorableValueError):
        return read_back(error)  # type: ignore[no-any-return]
    with suppress(UnstorableValueError, TypeError):
        arguments = [_or_else(read_back, one, str) for one in error.args]
        twin = type(error).__new__(type(error), *arguments)
        twin.args = tuple(arguments)
        vars(twin).update({k: _or_else(read_back, v, _numbers) for k, v in vars(error).items()})
        return read_back(twin)  # type: ignore[no-any-return]
    return None


def _or_else(read_back: Callable[[Any], Any], value: Any, reduce: Callable[[Any], Any]) -> Any:
    try:
        return read_back(value)
    except UnstorableValueError:
        return reduce(value)


def _numbers(live: Any) -> SimpleNamespace:
    """Keeps the status of a response, and none of a request's headers or body."""
    fields = getattr(live, "__dict__", {})
    return SimpleNamespace(**{k: v for k, v in fields.items() if type(v) in (int, float, bool)})
