"""Which graph each name meant to the server that started last.

Many graphs are called `graph`, so a worker that was given targets must not go by the name alone.
"""

from __future__ import annotations

from collections.abc import Mapping

from perdure.server.tables.base import Sql

_TABLE = "perdure_graphs"
_SCHEMA = ("CREATE TABLE IF NOT EXISTS perdure_graphs (graph_id {text} PRIMARY KEY, label TEXT)",)
_OFFER = (
    "INSERT INTO perdure_graphs VALUES (?, ?) "
    "ON CONFLICT (graph_id) DO UPDATE SET label = excluded.label"
)


def offer(sql: Sql, labels: Mapping[str, str | None]) -> None:
    """By graph id. None keeps its runs from such workers."""
    sql.ensure(_TABLE, _SCHEMA)
    for id, label in labels.items():
        sql.execute(_OFFER, id, label)


def offered(sql: Sql) -> dict[str, str | None]:
    """It adds no table to a database that no server has used."""
    return dict(sql.query("SELECT * FROM perdure_graphs")) if _TABLE in sql.tables() else {}
