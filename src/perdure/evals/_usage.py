"""The tokens and the cost of a trial's model calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from perdure._model.records import ModelCall
from perdure._storage.log import RowLog
from perdure._threads import inspection
from perdure.evals._results import total_cost


def stored_calls(log: RowLog, thread_id: str, ns: str) -> list[ModelCall]:
    """Those that earlier runs of the thread made in the graph at `ns`. It blocks."""
    steps = (entry.read() for entry in inspection.entries(log, thread_id, ns))
    usages = (record.usage for step in steps for record in step.records.values())
    return [call for usage in usages if usage for call in usage.calls]


def totals(calls: Sequence[ModelCall]) -> dict[str, Any]:
    tokens = sum(call.read + call.written for call in calls)
    return {"tokens": tokens, "cost": total_cost([call.cost for call in calls])}
