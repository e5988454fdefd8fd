"""Tokens and dollars, added up from the model calls that tasks have recorded."""

from __future__ import annotations

from collections.abc import Iterable

from perdure._model.records import ModelCall
from perdure._threads.data import to_data
from perdure._threads.inspection import Data


def usage(calls: Iterable[ModelCall]) -> Data | None:
    """`cost` is None if any call's is unknown: a part would pass for the whole."""
    if not (calls := list(calls)):
        return None
    costs = [call.cost for call in calls if call.cost is not None]
    return {
        "calls": len(calls),
        "input": sum(call.read for call in calls),
        "output": sum(call.written for call in calls),
        "cost": sum(costs) if len(costs) == len(calls) else None,
        "models": to_data(sorted({call.model for call in calls})),
    }
