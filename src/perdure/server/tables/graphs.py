"""Which graph each name meant to the server that started last.

Many graphs are called `graph`, so a worker that was given targets must not go by the name alone.
"""

from __future__ import annotations

from collections.abc import Mapping

from perdure._storage.rows import Rows

_OFFER = (
    "INSERT INTO perdure_graphs VALUES (?, ?) "
    "ON CONFLICT (graph_id) DO UPDATE SET label = excluded.label"
)


def offer(rows: Rows, labels: Mapping[str, str | None]) -> None:
    """By graph id. None keeps its runs from such workers."""
    for id, label in labels.items():
        rows.execute(_OFFER, id, label)


def offered(rows: Rows) -> dict[str, str | None]:
    """It adds no table to a database that no server has used."""
    if "perdure_graphs" not in rows.database.tables():
        return {}
    return dict(rows.query("SELECT * FROM perdure_graphs"))
