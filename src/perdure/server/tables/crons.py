"""Crons: a run that is queued at every tick of a schedule."""

from __future__ import annotations

from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure._storage.migrations.records import upgraded_request
from perdure._storage.rows import Rows, Transaction
from perdure.server.wire import Json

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
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        rows.database.ensure("server")

    def _select(self, clause: str, *arguments: Any) -> list[Cron]:
        rows = self._rows.query(f"SELECT * FROM perdure_crons {clause}", *arguments)
        crons = [Cron._make([*row[:-1], self._rows.unpack(row[-1])]) for row in rows]
        for cron in crons:
            upgraded_request(cron.body["order"])
        return crons

    def _packed(self, body: Json) -> bytes:
        self._rows.check_may_store(body["order"])
        return self._rows.pack(body, body["order"])

    def get(self, cron_id: str) -> Cron | None:
        return next(iter(self._select("WHERE cron_id = ?", cron_id)), None)

    def all(self, owner: str | None) -> list[Cron]:
        return self._select("") if owner is None else self._select("WHERE owner = ?", owner)

    def upcoming(self, until: float) -> list[Any]:
        """The id, `updated_at` and `next_at` of each that ticks by then, the soonest first."""
        sql = "SELECT cron_id, updated_at, next_at FROM perdure_crons WHERE next_at <= ?"
        return self._rows.query(f"{sql} ORDER BY next_at", until)

    def create(self, cron: Cron) -> None:
        sql = "INSERT INTO perdure_crons VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        self._rows.execute(sql, *cron[:-1], self._packed(cron.body))

    def update(self, old: Cron, body: Json, next_at: float | None) -> bool:
        """False if the cron has changed or fired since `old` was read."""
        sql = f"UPDATE perdure_crons SET body = ?, next_at = ?, updated_at = ? WHERE {_AS_READ}"
        values = (self._packed(body), next_at, now(), *_as_read(old))
        return bool(self._rows.atomically(lambda execute: execute(sql, *values)))

    def take_tick(self, execute: Transaction, cron: Cron, next_at: float | None) -> bool:
        """True for only one of the transactions that try."""
        sql = f"UPDATE perdure_crons SET next_at = ? WHERE {_AS_READ}"
        return bool(execute(sql, next_at, *_as_read(cron)))

    def delete(self, cron_id: str) -> None:
        self._rows.execute("DELETE FROM perdure_crons WHERE cron_id = ?", cron_id)
        self._rows.database.erase_deleted()


def _as_read(cron: Cron) -> tuple[Any, ...]:
    return cron.cron_id, cron.updated_at, cron.next_at or 0.0
