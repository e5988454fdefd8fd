"""Tells whether a thread has been imported before, and whether it has gone on since.

An imported thread's token says so: half is made from its row and the signals that came with it,
and half from what was imported. Any run or edit replaces the token.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import blake2b
from itertools import accumulate
from typing import Any, Literal

from perdure._storage import copies
from perdure._storage.copies import Copy
from perdure._storage.log import RowLog
from perdure._storage.tables import ALL, ThreadRow
from perdure.compat.importer.sources import Unconvertible

Outcome = Literal["imported", "updated", "unchanged", "kept"]

_HALF = 31  # bits


def fingerprint(*parts: Any) -> int:
    text = repr(parts).encode("utf-8", "surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=4).digest()) >> 1


def _marks(row: ThreadRow, signals: Iterable[str]) -> Iterator[int]:
    """The first half of the token: with none of the signals, with the first, and so on."""
    return accumulate(signals, fingerprint, initial=fingerprint(row.thread_id, row.updated_at))


class Here:
    """What the target has under a thread's id. `content` is a fingerprint of the source's."""

    def __init__(self, log: RowLog, thread_id: str, content: int) -> None:
        self._log, self._content = log, content
        self._row = row = log.tables.thread(thread_id)
        self.label = row.graph if row else ""
        self._queue = log.tables.signals(thread_id, None, ALL)
        marks = enumerate(_marks(row, (signal.name for signal in self._queue))) if row else ()
        # How many of the signals were imported; the rest were sent here. None if it has gone on.
        self._imported = next((n for n, mark in marks if row and mark == row.run >> _HALF), None)
        self.is_unchanged = (
            row is not None and self._imported is not None and row.run % 2**_HALF == content
        )

    def outcome(self, ids: set[str], created_at: float) -> Outcome:
        """`ids` are those of the source's checkpoints."""
        row, tables = self._row, self._log.tables
        if row is None or row.status == "new":
            return "imported"
        if self.is_unchanged:
            return "unchanged"
        ours = [link.id for link in tables.outline(row.thread_id) if not link.ns]
        if ids.isdisjoint(ours) and row.created_at != created_at:
            raise Unconvertible(
                f"{tables.where} has another thread with this id. Delete that one first"
            )
        return "updated" if self._imported is not None and ids.issuperset(ours[-1:]) else "kept"

    def is_newer_than(self, copy: Copy) -> bool:
        """Two exports with the same checkpoints may differ in their open step or their signals."""
        assert self._row is not None
        theirs = (copy.thread.updated_at, len(copy.signals))
        return (self._row.updated_at, self._imported or 0) > theirs

    def replace(self, copy: Copy) -> None:
        """Signals that were sent here stay, behind those of the copy."""
        *_, mark = _marks(copy.thread, (name for name, _ in copy.signals))
        thread = copy.thread._replace(run=mark << _HALF | self._content)
        sent_here = [(one.name, one.body) for one in self._queue[self._imported or 0 :]]
        if sent_here and thread.wake_at is not None:
            thread = thread._replace(wake_at=0.0)
        copy = replace(copy, thread=thread, signals=[*copy.signals, *sent_here])
        copies.write(self._log, copy, self._row, self._queue)
        self._log.recent.forget(thread.thread_id)
