"""Tokens and dollars, from the model calls that tasks have recorded."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from perdure._langchain.model_call.tokens import Prices, price
from perdure._model.records import ModelCall
from perdure._storage.log import RowLog
from perdure._threads import diagnosis
from perdure._threads.data import to_data
from perdure._threads.inspection import Data


def prices_of(log: RowLog, thread_id: str) -> Prices:
    """Those of the budget that a call gave the thread."""
    return (diagnosis.spending(log, thread_id).get("budget") or {}).get("prices") or {}


def usage(calls: Iterable[ModelCall], prices: Prices | None) -> Data | None:
    """`cost` is None without `prices`, or if any is unknown: a part would pass for the whole."""
    if not (calls := list(calls)):
        return None
    costs = [None] if prices is None else [_cost(call, prices) for call in calls]
    return {
        "calls": len(calls),
        "input": sum(call.read for call in calls),
        "output": sum(call.written for call in calls),
        "cost": None if None in costs else sum(cost or 0 for cost in costs),
        "models": to_data(sorted({call.model for call in calls})),
    }


def _cost(call: ModelCall, prices: Prices) -> float | None:
    if call.model in prices:
        return price(call, prices)
    # Looking for an unknown model is slow, so that is done once and not for each call.
    return None if _listed(ModelCall(call.model, 1, 1)) is None else _listed(call)


@lru_cache(maxsize=65_536)
def _listed(call: ModelCall) -> float | None:
    return price(call, {})
