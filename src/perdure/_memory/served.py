"""What a server keeps for a user beside their threads, for `export` and `forget`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from perdure._model.errors import DamagedRecordError
from perdure._model.fingerprints import plain
from perdure._model.secrets import looks_secret
from perdure._storage.blobs import Damaged, unseal
from perdure._storage.served import QueuedRun, home_of
from perdure._storage.stores.for_saver import store_beside

Data = dict[str, Any]

_ALL = 2**31 - 1
_OF_SERVER = ("user", "vouched", "guest", "webhook")  # in an order, and may hold credentials


class Belongings:
    """Those of one user, in the database of an SQLite or Postgres saver. Its methods block."""

    def __init__(self, saver: Any, user_id: str) -> None:
        self._saver, self._user = saver, user_id
        self._rows = saver._log.tables.served

    def exported(self) -> dict[str, list[Data]]:
        crons = [(id, self._read(body)) for id, body in self._rows.crons_of(self._user)]
        return {
            "crons": [
                {"cron_id": id, **body, "order": _shown(body["order"])} for id, body in crons
            ],
            "assistants": [
                {"assistant_id": id, "version": version, **plain(self._read(body), looks_secret)}
                for id, version, body in self._rows.assistants_of(self._user)
            ],
            "runs": [
                {"run_id": run.run_id, "thread_id": run.thread_id, "order": _shown(order)}
                for run, order in self._runs()
                if not run.over
            ],
            "items": [item.dict() for item in self._items()],
        }

    def delete_starters(self) -> None:
        """Crons go before threads do, or a tick would make another."""
        self._rows.delete_crons_and_assistants(self._user)

    def delete_rest(self, spared: str | None) -> list[str]:
        """Returns the ids of the threads on which a worker has a run of the user's."""
        for item in self._items():
            store_beside(self._saver).delete(item.namespace, item.key)
        runs = [run for run, _ in self._runs() if run.thread_id != spared]
        return [run.thread_id for run in runs if not self._rows.withdraw(run)]

    def _items(self) -> list[Any]:
        if not self._rows.in_use():
            return []
        return store_beside(self._saver).search(home_of(self._user), limit=_ALL, refresh_ttl=False)

    def _runs(self) -> Iterator[tuple[QueuedRun, Data]]:
        """Those that go on in the user's name, on whoever's thread."""
        for run in self._rows.queued():
            order = self._read(run.order)
            sender = None if run.over else order.get("guest")
            if self._user == (sender or (order.get("user") or {}).get("identity")):
                yield run, order

    def _read(self, blob: bytes) -> Any:
        try:
            return msgspec.json.decode(unseal(blob, self._saver._log.serde))
        except Damaged as error:
            raise DamagedRecordError(f"A row of the server's is damaged: {error}.") from None


def _shown(order: Data) -> Any:
    """A guest's order has the config of the thread's owner."""
    keys = ("command",) if order.get("guest") else order.keys() - _OF_SERVER
    return plain({key: order[key] for key in sorted(keys)}, looks_secret)
