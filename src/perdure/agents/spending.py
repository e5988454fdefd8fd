"""Counts and prices a run's model calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from perdure._drive.run import Run
from perdure._langchain.usage import list_price
from perdure._model.budgets import Budget
from perdure._model.constants import CONF
from perdure._model.records import ModelCall
from perdure.agents.results import Usage
from perdure.agents.state import add_usage


def prices_in(budget: Budget | None) -> Mapping[str, tuple[float, float]]:
    return (budget and budget.prices) or {}


def usage_of(call: ModelCall, budget: Budget | None) -> dict[str, Any]:
    """As the fields of a `Usage`."""
    price = prices_in(budget).get(call.model)
    cost = (call.read * price[0] + call.written * price[1]) / 1e6 if price else list_price(call)
    return {
        "model_calls": 1,
        "input_tokens": call.read,
        "output_tokens": call.written,
        "cached_input_tokens": call.cache_read,
        **({"unpriced_calls": 1} if cost is None else {"cost": round(cost, 10)}),
    }


async def with_open_step(run: Run, usage: Usage) -> Usage:
    """Adds the calls of the step that paused, which reach the state only when it ends."""
    assert run.log is not None
    reader = run.log.reader(run.config[CONF]["thread_id"], run.plan)
    saved, total = await reader.load(run.io, "", run.id_of(run.step.checkpoint)), asdict(usage)
    for record in saved.records.values() if saved else ():
        for call in record.effort.calls if record.effort else ():
            total = add_usage(total, usage_of(call, run.budget))
    return Usage(**total)
