"""Counts and prices a run's model calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from perdure._drive.run import Run
from perdure._drive.scope import current_scope
from perdure._langchain.model_call import tokens
from perdure._model.constants import CONF
from perdure._model.records import ModelCall
from perdure.agents.results import Usage
from perdure.agents.state import add_usage


def usage_of_reply(
    reply: AIMessage, sent: Sequence[BaseMessage], asked_for: Sequence[str]
) -> dict[str, Any]:
    """An estimate counts as tokens, but does not pass for a price."""
    prices = tokens.prices_in(current_scope("An agent").run.options.budget)
    about = reply.response_metadata
    name = tokens.name_of(about, asked_for, prices) or "unknown"
    reported = tokens.reported(name, reply, about)
    call = tokens.with_estimates(reported, name, sent, reply)
    return _usage(call, tokens.price(call, prices) if call == reported else None)


def _usage(call: ModelCall, cost: float | None) -> dict[str, Any]:
    """As the fields of a `Usage`."""
    return {
        "model_calls": 1,
        "input_tokens": call.read,
        "output_tokens": call.written,
        "cached_input_tokens": call.cache_read,
        **({"unpriced_calls": 1} if cost is None else {"cost": round(cost, 10)}),
    }


async def with_open_step(run: Run, usage: Usage) -> Usage:
    """Adds the calls of the step that paused, which reach the state only when it ends."""
    assert run.setup.log is not None
    reader = run.setup.log.reader(run.config[CONF]["thread_id"], run.plan)
    saved, total = await reader.load(run.io, "", run.id_of(run.step.checkpoint)), asdict(usage)
    for record in saved.records.values() if saved else ():
        for call in record.usage.calls if record.usage else ():
            total = add_usage(total, _usage(call, call.cost))
    return Usage(**total)
