"""The states that this process wrote last, so that the next turn need not read its whole chain.

An entry is used only for the very row that it was kept for, so it can be old but never wrong.
"""

from __future__ import annotations

import threading

from perdure._storage.tables import Row
from perdure._storage.tracker import Chain, worth_keeping

_MOST_STATES = 256
_MOST_BYTES = 64 * 2**20


class Recent:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], tuple[tuple[str, bytes], Chain]] = {}
        self._bytes = 0
        self._lock = threading.RLock()

    def keep(self, thread_id: str, row: Row, chain: Chain) -> None:
        with self._lock:
            self._drop((thread_id, row.ns))
            self._kept[thread_id, row.ns] = (_identity(row), worth_keeping(chain))
            self._bytes += chain.cost
            while len(self._kept) > _MOST_STATES or (
                self._bytes > _MOST_BYTES and len(self._kept) > 1
            ):
                self._drop(next(iter(self._kept)))

    def peek(self, thread_id: str, row: Row) -> Chain | None:
        kept = self._kept.get((thread_id, row.ns))
        return kept[1] if kept and kept[0] == _identity(row) else None

    def take(self, thread_id: str, row: Row) -> Chain | None:
        """For a run, which alone may use the live objects in it."""
        with self._lock:
            chain = self.peek(thread_id, row)
            if chain is not None:
                self._drop((thread_id, row.ns))
            return chain

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._kept if key[0] == thread_id]:
                self._drop(key)

    def _drop(self, key: tuple[str, str]) -> None:
        if key in self._kept:
            self._bytes -= self._kept.pop(key)[1].cost


def _identity(row: Row) -> tuple[str, bytes]:
    return row.id, row.body[:5]  # the checksum
