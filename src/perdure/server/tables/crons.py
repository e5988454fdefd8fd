"""Crons: a run that is queued at every tick of a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure.server.tables.base import Sql
from perdure.server.wire import Json

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS perdure_crons (
        cron_id {text} PRIMARY KEY, owner TEXT, thread_id {text}, assistant_id {text} NOT NULL,
        created_at {real} NOT NULL, updated_at {real} NOT NULL, next_at {real},
        body {blob} NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS perdure_crons_due ON perdure_crons (next_at)",
    "CREATE INDEX IF NOT EXISTS perdure_crons_thread ON perdure_crons (thread_id)",
)
_AS_READ = "cron_id = ? AND updated_at = ? AND coalesce(next_at, 0) = ?"


class Cron(NamedTuple):
    cron_id: str
    owner: str | None
    thread_id: str | None
    assistant_id: str
    created_at: float
    updated_at: float
    next_at: float | None  # None if it is disabled, or has ended
    body: Json  # schedule, timezone, end_time, enabled, on_run_completed, metadata and order


class Crons:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        sql.ensure("perdure_crons", _SCHEMA)

    def _select(self, clause: str, *arguments: Any) -> list[Cron]:
        rows = self._sql.query(f"SELECT * FROM perdure_crons {clause}", *arguments)
        return [Cron._make([*row[:-1], self._sql.unpack(row[-1])]) for row in rows]

    def get(self, cron_id: str) -> Cron | None:
        return next(iter(self._select("WHERE cron_id = ?", cron_id)), None)

    def all(self, owner: str | None) -> list[Cron]:
        return self._select("") if owner is None else self._select("WHERE owner = ?", owner)

    def upcoming(self, until: float) -> list[Any]:
        """The id, `updated_at` and `next_at` of each that ticks by then, the soonest first."""
        sql = "SELECT cron_id, updated_at, next_at FROM perdure_crons WHERE next_at <= ?"
        return self._sql.query(f"{sql} ORDER BY next_at", until)

    def create(self, cron: Cron) -> None:
        sql = "INSERT INTO perdure_crons VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        self._sql.execute(sql, *cron[:-1], self._sql.pack(cron.body))

    def update(self, old: Cron, body: Json, next_at: float | None) -> bool:
        """False if the cron has changed or fired since `old` was read."""
        sql = f"UPDATE perdure_crons SET body = ?, next_at = ?, updated_at = ? WHERE {_AS_READ}"
        values = (self._sql.pack(body), next_at, now(), *_as_read(old))
        return bool(self._sql.atomically(lambda execute: execute(sql, *values)))

    def take_tick(self, execute: Callable[..., int], cron: Cron, next_at: float | None) -> bool:
        """True for only one of the transactions that try."""
        sql = f"UPDATE perdure_crons SET next_at = ? WHERE {_AS_READ}"
        return bool(execute(sql, next_at, *_as_read(cron)))

    def delete(self, cron_id: str) -> None:
        self._sql.execute("DELETE FROM perdure_crons WHERE cron_id = ?", cron_id)
        self._sql.erase_deleted()


def _as_read(cron: Cron) -> tuple[Any, ...]:
    return cron.cron_id, cron.updated_at, cron.next_at or 0.0
