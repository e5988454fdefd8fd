"""Whose turn it is. Graphs take turns, and among a graph's ready runs so do their users.

A run's `turn` is one more than that of its user's last ready run, and no less than that of the
first of all. So a user who has none ready goes to the front, however many others have.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain, compress, groupby, zip_longest
from time import time
from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure._storage.batches import EACH
from perdure._storage.queue.runs import COLUMNS, IS_NEXT, Queue, QueuedRun
from perdure._storage.schema import DELAYED, READY
from perdure._storage.tables import ThreadRow

# Its arguments are the graph, the graph again, and the user or empty text.
NEXT_TURN = (
    "(SELECT max(n) FROM (SELECT coalesce(min(turn), 0) AS n FROM perdure_runs "
    f"WHERE {READY} AND graph_id = ? UNION ALL SELECT max(turn) + 1 FROM perdure_runs "
    f"WHERE {READY} AND graph_id = ? AND coalesce(user_id, '') = ?) AS turns)"
)

_RESERVED_FOR = 0.25  # seconds, on either side of now, since workers' clocks differ
_IS_FREE = "(reserved_at IS NULL OR reserved_at NOT BETWEEN ? AND ?)"
_RESERVE = f"UPDATE perdure_runs SET reserved_at = ? {EACH} WHERE run_id = ? AND {_IS_FREE}"
_SMALL = 16_384  # bytes of a request that is fetched before a worker has room for its run
_FIRST_OF_GRAPH = (
    f"SELECT * FROM (SELECT {', '.join(f'r.{column}' for column in COLUMNS)}, r.turn, "
    f"CASE WHEN t.status = 'new' AND t.start_error IS NULL AND length(r.request) < {_SMALL} "
    "THEN r.request END AS request, t.token, t.owner, t.queue_revision, t.temporary, t.parent "
    "FROM perdure_runs r CROSS JOIN perdure_threads t WHERE t.thread_id = r.thread_id "
    "AND r.status = 'pending' AND r.due_at = 0 AND r.graph_id = ? AND r.assistant_id {} '' "
    f"AND {_IS_FREE} AND {IS_NEXT} ORDER BY r.turn, r.number LIMIT ?) AS first"
)
_GRAPHS, _DELAYED_RUNS = 100, 1000  # in one statement, and in one transaction


class Offer(NamedTuple):
    """A ready run. If its thread is new, a worker needs to read nothing more."""

    run: QueuedRun
    thread: ThreadRow | None
    request: bytes | None


def ready(
    queue: Queue,
    served: Collection[str],
    labels: Collection[str],
    limit: int,
    only_free: bool = False,
) -> list[Offer]:
    """The next run of each thread that has none running, of these graphs, in their turns.

    With `only_free`, it leaves out those that a worker has reserved.
    """
    lately = _around(time()) if only_free else (0.0, 0.0)
    wanted, at = [*(("<>", id) for id in served), *(("=", label) for label in labels)], now()
    rows = []
    for start in range(0, len(wanted), _GRAPHS):
        some = wanted[start : start + _GRAPHS]
        sql = " UNION ALL ".join(_FIRST_OF_GRAPH.format(test) for test, _ in some)
        rows += queue.rows.query(
            sql, *chain.from_iterable((id, *lately, at, limit) for _, id in some)
        )
    graph, turn, number = COLUMNS.index("graph_id"), len(COLUMNS), COLUMNS.index("number")
    rows.sort(key=lambda row: (row[graph], row[turn], row[number]))
    by_graph = [list(same) for _, same in groupby(rows, lambda row: row[graph])]
    by_graph.sort(key=lambda same: same[0][number])
    return [_offer(row) for row in chain(*zip_longest(*by_graph)) if row][:limit]


def reserve(queue: Queue, offers: Collection[Offer]) -> list[Offer]:
    """Those that no other worker has reserved. It is only a courtesy: the claim decides."""
    ordered, at = sorted(offers, key=lambda offer: offer.run.thread_id), time()  # as claims lock
    wishes = [(_RESERVE, at, offer.run.run_id, *_around(at)) for offer in ordered]
    return [*compress(ordered, queue.rows.together(wishes))] if wishes else []


def _around(at: float) -> tuple[float, float]:
    return at - _RESERVED_FOR, at + _RESERVED_FOR


def _offer(row: list[Any]) -> Offer:
    run = QueuedRun._make(row[: len(COLUMNS)])
    request, token, owner, revision, temporary, parent = row[len(COLUMNS) + 1 :]
    if request is None or run.attempts:
        return Offer(run, None, None)
    times = (run.created_at, run.created_at)
    of_queue = {"queued_for": 0.0, "queue_revision": revision, "temporary": bool(temporary)}
    thread = ThreadRow(
        run.thread_id,
        token,
        "new",
        run.graph_id,
        *times,
        None,
        None,
        owner,
        parent=parent,
        **of_queue,
    )
    return Offer(run, thread, request)


def admit_delayed(queue: Queue) -> None:
    """Give the runs whose time has come their turns."""
    sql = f"UPDATE perdure_runs SET turn = {NEXT_TURN}, updated_at = due_at, due_at = 0 "
    sql += f"WHERE run_id = ? AND {DELAYED}"
    due = f"{DELAYED} AND due_at <= ? ORDER BY due_at LIMIT {_DELAYED_RUNS}"
    while runs := queue.select(due, now()):
        queue.rows.together([(sql, *turn_of(run), run.run_id) for run in runs])


def turn_of(run: QueuedRun) -> tuple[str, str, str]:
    """The arguments of `NEXT_TURN`."""
    return run.graph_id, run.graph_id, run.user_id or ""


def next_turn(queue: Queue, graph: str, user_id: str | None) -> int:
    [[turn]] = queue.rows.query(f"SELECT {NEXT_TURN}", graph, graph, user_id or "")
    return int(turn)
