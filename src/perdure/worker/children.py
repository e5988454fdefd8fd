"""Holds a child's run to what is left of its parent's budget."""

from __future__ import annotations

from dataclasses import replace

import msgspec

from perdure._model.budgets import SHARED, Budget
from perdure._storage.log import RowLog
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.queue.settling import RunOutcome
from perdure._storage.queue.spawns import Use
from perdure._threads import diagnosis


def budget_of(log: RowLog, run: QueuedRun, own: Budget | None) -> Budget | None:
    """What the child has used and all have left, within its `own`. None if nothing is left."""
    shared, left = _shared(log, run)
    if any(amount <= 0 for amount in left.values()):
        return None
    spent, limits = Use.parsed(run.spent)._asdict(), own.limits() if own else {}
    for name, amount in left.items():
        limits[name] = min(spent[name] + amount, limits.get(name, float("inf")))
    prices = {**((own and own.prices) or {}), **(shared.prices or {})}
    return replace(shared, **limits, prices=prices)


def with_use(log: RowLog, run: QueuedRun, outcome: RunOutcome) -> RunOutcome:
    """`outcome`, with what the child has used, and whether it waits because that was the rest."""
    stored = diagnosis.spending(log, run.thread_id)
    spent, before = Use(*(stored.get(name, 0) for name in SHARED)), Use.parsed(run.spent)
    left = _shared(log, run)[1]
    is_spent = any(getattr(spent, name) - getattr(before, name) >= left[name] for name in left)
    return outcome._replace(spent=spent, spends_budget=is_spent and outcome.status == "pending")


def _shared(log: RowLog, run: QueuedRun) -> tuple[Budget, dict[str, float]]:
    """The budget of its spawn, and what is left of each limit there."""
    spawn = log.queue.spawns.get(run.spawn_id or "")
    if spawn is None or spawn.budget is None:
        return Budget(), {}
    shared = Budget(**msgspec.json.decode(spawn.budget))
    limits = shared.limits()
    return shared, {
        name: limits[name] - getattr(spawn.used, name) for name in SHARED if name in limits
    }
