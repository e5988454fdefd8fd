"""Work in bulk: a thread's children, and the limits that calls wait for."""

from __future__ import annotations

from perdure._core.limits import Tally
from perdure._io.driver import now
from perdure._model.limits import Terms
from perdure._storage.limits.rows import all_limits
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.server.studio import threads
from perdure.server.studio.threads import Card
from perdure.server.studio.viewer import Studio, Viewer

_URGENT_FIRST = (
    "SELECT thread_id FROM perdure_threads WHERE parent = ? ORDER BY CASE "
    "WHEN queued_for IS NULL AND (status = 'error' OR start_error IS NOT NULL) THEN 0 "
    "WHEN queued_for IS NULL AND status IN ('new', 'stopped') THEN 1 "
    "WHEN status = 'paused' THEN 2 WHEN status = 'running' THEN 3 "
    "WHEN status = 'done' THEN 5 ELSE 4 END, key LIMIT ?"
)


def children(view: Viewer, thread_id: str, limit: int) -> Data:
    """Those that failed, then those that are under way, then the finished."""
    ids = [id for (id,) in view.log.rows.query(_URGENT_FIRST, thread_id, limit + 1)]
    infos = filter(None, map(view.log.thread, ids[:limit]))
    describe = view.studio.threads.describe
    rows = [threads.told(describe(info, Card({})), view.mask(info.thread_id)) for info in infos]
    return {"items": rows, "more": len(ids) > limit}


def limits(studio: Studio) -> Data:
    waiters = studio.threads.behind_limits()
    return {
        "limits": [_limit(*one) for one in all_limits(studio.log.rows)],
        "paused": waiters["items"],
        "more_paused": waiters["after"] is not None,
    }


def _limit(name: str, terms: Terms, tallies: list[Tally]) -> Data:
    """Each tenant has the whole of a limit, so the use is that of whoever uses most."""
    uses = [use for tally in tallies if any((use := _use(tally, terms)).values())]
    amounts = {kind: most for kind, most in terms._asdict().items() if kind != "per" and most}
    return {
        "name": to_data(name),
        "per": terms.per,
        "amounts": [
            {"kind": kind, "most": most, "used": max((use[kind] for use in uses), default=0)}
            for kind, most in amounts.items()
        ],
        "tenants": len(uses),
        "in_line": sum(len(tally.line) for tally in tallies),
        "closed_for": max([0, *(tally.closed_until - now() for tally in tallies)]),
    }


def _use(tally: Tally, terms: Terms) -> dict[str, float]:
    tally.slide(terms, now())
    calls = tally.calls.values()
    return {
        "concurrency": sum(call.has_slot for call in calls),
        "rate": sum(use.calls for use in tally.window) + sum(not c.is_in_window for c in calls),
        "tokens": sum(use.tokens for use in tally.window),
        "cost": sum(use.cost for use in tally.window),
    }
