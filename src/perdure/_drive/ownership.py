"""Keeps a stored run's state its own: what enters it, and what it shows while it runs, is a copy.

An edit in place is stored with the next checkpoint, so nobody but the run's nodes may reach it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from perdure._core import state
from perdure._core.state import Values
from perdure._model.constants import SCALARS
from perdure._model.records import Write

if TYPE_CHECKING:
    from perdure._drive.run import Run

T = TypeVar("T")


def copied(run: Run, value: T, kept: Iterable[Any] = ()) -> T:
    """`value` itself if the run's thread is not stored."""
    journal = run.journal or run.root.journal
    try:
        return value if journal is None else journal.writer.copy(value, kept)
    except RecursionError:  # it cannot be stored, and storing it says why
        return value


def copied_state(run: Run, whole: Any, by_key: Values) -> Any:
    """An input or an output, whose untracked values stay themselves."""
    return copied(run, whole, [by_key[key] for key in run.plan.untracked if key in by_key])


def own_writes(run: Run, values: Values, writes: list[Write]) -> list[Write]:
    for _, value in writes:
        if type(value) not in SCALARS:
            break
    else:
        return writes
    plan = run.plan
    return [
        (key, value if key in plan.untracked else copied(run, value, _own(values.get(key), value)))
        for key, value in state.stamp(plan, writes)  # first, so that both have the same ids
    ]


def _own(current: Any, written: Any) -> list[Any]:
    """What a write may repeat of its key's value, which is the run's already."""
    if type(current) is list and type(written) is list and 2 * len(written) >= len(current):
        return [current, *current]
    return [current]
