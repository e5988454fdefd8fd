"""The states that this process had last, so that the next turn need not read its whole chain.

An entry is used only for the very row that it was kept for, so it can be old but never wrong.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

from perdure._storage.tables import Row
from perdure._storage.tracker import Chain, worth_keeping

_MOST_STATES = 256
_MOST_BYTES = 64 * 2**20  # of stored states, and again of the objects that were lent from them


class Kept(NamedTuple):
    id: str
    checksum: bytes
    chain: Chain

    @classmethod
    def of(cls, row: Row, chain: Chain) -> Kept:
        return cls(row.id, row.body[:5], chain)

    def is_for(self, row: Row | None) -> bool:
        return row is not None and (row.id, row.body[:5]) == (self.id, self.checksum)


class Recent:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], Kept] = {}
        self._bytes = 0
        self._lent_bytes: dict[tuple[str, str], int] = {}
        self._lock = threading.RLock()

    def keep(self, thread_id: str, row: Row, chain: Chain) -> None:
        with self._lock:
            self.take(thread_id, row.ns)
            kept = self._kept[thread_id, row.ns] = Kept.of(row, worth_keeping(chain))
            self._bytes += chain.cost
            while len(self._kept) > _MOST_STATES or (
                self._bytes > _MOST_BYTES and len(self._kept) > 1
            ):
                self.take(*next(iter(self._kept)))
            if lenders := kept.chain.lenders.values():
                self._lent_bytes[thread_id, row.ns] = sum(one.lent_bytes for one in lenders)
                self._write_off_oldest()

    def _write_off_oldest(self) -> None:
        while len(self._lent_bytes) > 1 and sum(self._lent_bytes.values()) > _MOST_BYTES:
            del self._lent_bytes[oldest := next(iter(self._lent_bytes))]
            for lender in self._kept[oldest].chain.lenders.values():
                lender.write_off()

    def offer(self, thread_id: str, row: Row, chain: Chain) -> None:
        """`keep`, unless that would cost a run the lenders that it could use."""
        with self._lock:
            kept = self._kept.get((thread_id, row.ns))
            if kept is None or not kept.chain.lenders:
                self.keep(thread_id, row, chain)

    def peek(self, thread_id: str, ns: str) -> Kept | None:
        """Without its lenders."""
        kept = self._kept.get((thread_id, ns))
        return kept and kept._replace(chain=kept.chain.bare())

    def take(self, thread_id: str, ns: str) -> Kept | None:
        """For a run, which alone may use the lenders in it."""
        with self._lock:
            self._lent_bytes.pop((thread_id, ns), None)
            kept = self._kept.pop((thread_id, ns), None)
            self._bytes -= kept.chain.cost if kept else 0
            return kept

    def forget(self, thread_id: str) -> None:
        with self._lock:
            for key in [key for key in self._kept if key[0] == thread_id]:
                self.take(*key)
