"""What a server keeps for a user beside their threads, for `export` and `forget`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from perdure._model.fingerprints import plain
from perdure._model.secrets import looks_secret
from perdure._storage.log import RowLog
from perdure._storage.migrations.records import upgraded_request
from perdure._storage.queue import ending
from perdure._storage.queue.runs import QueuedRun
from perdure._storage.rows import Json, Transaction
from perdure._storage.stores.for_saver import store_beside

_ALL = 2**31 - 1
_PRIVATE = ("user", "preauthorized", "guest", "webhook")  # in a request
_ASSISTANTS = "SELECT assistant_id FROM perdure_assistants WHERE owner = ?"
_ESCAPES = str.maketrans({mark: f"%{ord(mark):02X}" for mark in "%.*\0"})


def home_of(user_id: str) -> tuple[str, str]:
    """The namespace that a user of the server sees as the whole store."""
    return "users", user_id.translate(_ESCAPES)


class Belongings:
    """Those of one user, in the database of an SQLite or Postgres saver. Its methods block."""

    def __init__(self, saver: Any, user_id: str) -> None:
        self._saver, self._user = saver, user_id
        self._log: RowLog = saver._log
        present = self._log.rows.database.tables()
        self._is_served, self._has_queue = "perdure_crons" in present, "perdure_runs" in present

    def exported(self) -> dict[str, list[Json]]:
        crons = self._owned("SELECT cron_id, body FROM perdure_crons WHERE owner = ?")
        versions = "SELECT assistant_id, version, body FROM perdure_assistant_versions"
        return {
            "crons": [
                {"cron_id": id, **body, "order": _shown(upgraded_request(body["order"]))}
                for id, body in crons
            ],
            "assistants": [
                {"assistant_id": id, "version": version, **plain(body, looks_secret)}
                for id, version, body in self._owned(
                    f"{versions} WHERE assistant_id IN ({_ASSISTANTS})"
                )
            ],
            "runs": [
                {"run_id": run.run_id, "thread_id": run.thread_id, "order": _shown(request)}
                for run, request in self._runs()
                if not run.over
            ],
            "items": [item.dict() for item in self._items()],
        }

    def delete_starters(self) -> None:
        """Crons go before threads do, or a tick would make another."""

        def work(execute: Transaction) -> None:
            for table in ("perdure_assistant_versions", "perdure_crons"):
                execute(f"DELETE FROM {table} WHERE assistant_id IN ({_ASSISTANTS})", self._user)
            for table in ("perdure_assistants", "perdure_crons"):
                execute(f"DELETE FROM {table} WHERE owner = ?", self._user)

        if self._is_served:
            self._log.rows.atomically(work)

    def delete_rest(self, spared: str | None) -> list[str]:
        """Returns the ids of the threads on which a worker has a run of the user's."""
        for item in self._items():
            store_beside(self._saver).delete(item.namespace, item.key)
        runs = [run for run, _ in self._runs() if run.thread_id != spared]
        return [run.thread_id for run in runs if not self._withdraw(run)]

    def _withdraw(self, run: QueuedRun) -> bool:
        if run.over:
            self._log.queue.forget_request(run)
            return True
        return not ending.is_held(self._log, run) and self._log.queue.discard(run)

    def _owned(self, sql: str) -> list[Any]:
        rows = self._log.rows
        found = rows.query(f"{sql} ORDER BY created_at", self._user) if self._is_served else []
        return [(*row[:-1], rows.unpack(row[-1])) for row in found]

    def _items(self) -> list[Any]:
        if not self._is_served:
            return []
        return store_beside(self._saver).search(home_of(self._user), limit=_ALL, refresh_ttl=False)

    def _runs(self) -> Iterator[tuple[QueuedRun, Json]]:
        """Those that go on in the user's name, on whoever's thread."""
        for run in self._log.queue.select("request IS NOT NULL") if self._has_queue else ():
            request = self._log.queue.request(run.run_id) or {}
            sender = None if run.over else request.get("guest")
            if self._user == (sender or (request.get("user") or {}).get("identity") or run.user_id):
                yield run, request


def _shown(request: Json) -> Any:
    """A guest's request has the config of the thread's owner."""
    keys = ("command",) if request.get("guest") else request.keys() - _PRIVATE
    return plain({key: request[key] for key in sorted(keys)}, looks_secret)
