"""What a thread's row holds beside what runs write: metadata, and a time to live.

A thread that is made here has the status "new" until a run claims it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure._model import labels
from perdure._model.labels import Labels
from perdure._model.pages import pages
from perdure._model.records import Status
from perdure._storage.live import new_token
from perdure._storage.rows import Json, Rows, Transaction, marks, padded

_SELECT = (
    "SELECT thread_id, owner, metadata, served_as, graph, status, revision, created_at, "
    "updated_at, touched_at, queued_for, temporary, ttl, expiry, expires_at, wake_at, "
    "start_error IS NOT NULL FROM perdure_threads"
)
_INSERT = (
    "INSERT INTO perdure_threads (thread_id, owner, metadata, token, created_at, updated_at, "
    "touched_at, temporary, ttl, expiry, expires_at, served_as, graph, queued_for, "
    f"status, crashes) VALUES ({marks(14)}, 'new', 0) ON CONFLICT DO NOTHING"
)
_UPDATE = (
    "UPDATE perdure_threads SET metadata = ?, revision = revision + 1, touched_at = ?, "
    "ttl = ?, expiry = ?, expires_at = ? WHERE thread_id = ? AND revision = ?"
)
_EXPIRED = (
    "WHERE expires_at <= ? AND status <> 'running' AND queued_for IS NULL AND wake_at IS NULL "
    "AND (temporary = 1 OR updated_at + ttl <= ?) LIMIT ?"
)
_AT_ONCE = 128  # labels


class ThreadEntry(NamedTuple):
    thread_id: str
    owner: str | None
    metadata: Json
    served_as: str | None = None  # the graph of its last run through a server
    graph: str = ""  # the label of the graph that wrote it
    status: Status = "new"
    revision: int = 0  # of its metadata
    created_at: float = 0.0
    updated_at: float = 0.0  # by a run
    touched_at: float | None = None  # by a change of its entry or its queue
    queued_for: float | None = None
    temporary: int = 0  # it was made for one run, and is not listed
    ttl: float | None = None  # seconds
    expiry: str | None = None  # "delete" or "keep_latest"
    expires_at: float | None = None
    wake_at: float | None = None
    failed_to_start: bool = False

    @property
    def is_busy(self) -> bool:
        return self.status == "running" or (
            self.queued_for is not None and self.queued_for <= now()
        )


class Catalog:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def select(self, clause: str, *arguments: Any) -> list[ThreadEntry]:
        found = self._rows.query(f"{_SELECT} {clause}", *arguments)
        return [
            ThreadEntry(id, owner, self._rows.unpack(blob) or {}, *rest)
            for id, owner, blob, *rest in found
        ]

    def get(self, thread_id: str) -> ThreadEntry | None:
        return next(iter(self.select("WHERE thread_id = ?", thread_id)), None)

    def create(self, thread: ThreadEntry) -> bool:
        """False if there is such a thread already."""
        return self._rows.atomically(lambda execute: self.insert(execute, thread))

    def insert(self, execute: Transaction, thread: ThreadEntry) -> bool:
        at, blob = now(), self._rows.pack(thread.metadata)
        life = (thread.temporary, thread.ttl, thread.expiry, thread.ttl and at + thread.ttl)
        of_run = (thread.served_as, thread.graph, thread.queued_for)
        if not execute(_INSERT, *thread[:2], blob, new_token(), at, at, at, *life, *of_run):
            return False
        if not thread.temporary:
            _label(execute, thread.thread_id, labels.of(thread.metadata))
        return True

    def update(
        self, thread: ThreadEntry, metadata: Json, life: tuple[float, str] | None = None
    ) -> None:
        """Merge in `metadata`, and set the time to live."""
        found: ThreadEntry | None = thread
        while found is not None and not self._update(found, metadata, life):
            found = self.get(thread.thread_id)

    def _update(self, old: ThreadEntry, metadata: Json, life: tuple[float, str] | None) -> bool:
        (ttl, expiry), merged = life or (old.ttl, old.expiry), {**old.metadata, **metadata}
        values = (self._rows.pack(merged), now(), ttl, expiry, ttl and now() + ttl)

        def work(execute: Transaction) -> bool:
            if not execute(_UPDATE, *values, old.thread_id, old.revision):
                return False
            execute("DELETE FROM perdure_labels WHERE thread_id = ?", old.thread_id)
            _label(execute, old.thread_id, labels.of(merged))
            return True

        return self._rows.atomically(work)

    def expired(self, limit: int) -> list[ThreadEntry]:
        """Those whose time is up, and that have no work ahead of them."""
        return self.select(_EXPIRED, now(), now(), limit)

    def spare(self, thread: ThreadEntry) -> None:
        """Until it is used again."""
        sql = "UPDATE perdure_threads SET expires_at = NULL WHERE thread_id = ? AND expires_at = ?"
        self._rows.execute(sql, thread.thread_id, thread.expires_at)


def _label(execute: Transaction, thread_id: str, found: Labels) -> None:
    for some in map(padded, pages(sorted(found), _AT_ONCE)):
        sql = f"INSERT INTO perdure_labels VALUES {', '.join(['(?, ?)'] * len(some))}"
        execute(f"{sql} ON CONFLICT DO NOTHING", *(v for one in some for v in (one, thread_id)))
