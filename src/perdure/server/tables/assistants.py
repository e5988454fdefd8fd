"""Assistants: a graph with a config, in numbered versions."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple
from uuid import UUID, uuid5

from perdure._io.driver import now
from perdure._storage.rows import Rows, Transaction
from perdure.server.wire import Json

_SELECT = (
    "SELECT a.assistant_id, a.owner, v.version, {}.created_at, a.updated_at, v.body "
    "FROM perdure_assistants a JOIN perdure_assistant_versions v ON v.assistant_id = a.assistant_id"
)
_CURRENT = _SELECT.format("a") + " AND v.version = a.version"
_NEWEST = "(SELECT max(version) FROM perdure_assistant_versions WHERE assistant_id = ?)"
_ADD_VERSION = (
    "INSERT INTO perdure_assistant_versions SELECT assistant_id, version, updated_at, ? "
    "FROM perdure_assistants WHERE assistant_id = ?"
)
_OF_GRAPHS = UUID("0b0f6a52-7a6c-4f1e-9d55-3f6d1c1f6b7e")


class Assistant(NamedTuple):
    assistant_id: str
    owner: str | None
    version: int
    created_at: float
    updated_at: float
    body: Json  # graph_id, name, description, config, context and metadata

    @property
    def is_built_in(self) -> bool:
        return self.assistant_id == id_of_graph(self.body["graph_id"])


@cache
def id_of_graph(graph_id: str) -> str:
    """Of the assistant that every graph has."""
    return str(uuid5(_OF_GRAPHS, graph_id))


class Assistants:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        rows.database.ensure("server")

    def _select(self, sql: str, *arguments: object) -> list[Assistant]:
        rows = self._rows.query(sql, *arguments)
        return [Assistant._make([*row[:-1], self._rows.unpack(row[-1])]) for row in rows]

    def get(self, id: str) -> Assistant | None:
        return next(iter(self._select(f"{_CURRENT} WHERE a.assistant_id = ?", id)), None)

    def all(self, owner: str | None) -> list[Assistant]:
        """Everybody's, or those of `owner` and of nobody."""
        if owner is None:
            return self._select(_CURRENT)
        return self._select(f"{_CURRENT} WHERE a.owner = ? OR a.owner IS NULL", owner)

    def versions(self, id: str) -> list[Assistant]:
        return self._select(f"{_SELECT.format('v')} WHERE a.assistant_id = ? ORDER BY 3 DESC", id)

    def create(self, id: str, owner: str | None, body: Json) -> bool:
        sql = "INSERT INTO perdure_assistants VALUES (?, ?, 1, ?, ?) ON CONFLICT DO NOTHING"
        return self._versioned(id, body, sql, id, owner, at := now(), at)

    def revise(self, old: Assistant, body: Json) -> bool:
        """Add a version. False if the assistant has changed since `old` was read."""
        id = old.assistant_id
        sql = (
            f"UPDATE perdure_assistants SET version = {_NEWEST} + 1, updated_at = ? "
            "WHERE assistant_id = ? AND version = ? AND updated_at = ?"
        )
        return self._versioned(id, body, sql, id, now(), id, old.version, old.updated_at)

    def _versioned(self, id: str, body: Json, sql: str, *arguments: object) -> bool:
        self._rows.check_may_store(body)
        blob = self._rows.pack(body, body)
        return bool(
            self._rows.atomically(lambda run: run(sql, *arguments) and run(_ADD_VERSION, blob, id))
        )

    def choose(self, id: str, version: int) -> bool:
        sql = (
            "UPDATE perdure_assistants SET version = ?, updated_at = ? "
            f"WHERE assistant_id = ? AND ? <= {_NEWEST}"
        )
        return bool(self._rows.execute(sql, version, now(), id, version, id))

    def delete(self, id: str) -> None:
        def work(execute: Transaction) -> None:
            for table in ("perdure_assistants", "perdure_assistant_versions", "perdure_crons"):
                execute(f"DELETE FROM {table} WHERE assistant_id = ?", id)

        self._rows.atomically(work)
        self._rows.database.erase_deleted()
