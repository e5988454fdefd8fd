"""Threads as the API shows them: the log's, whoever wrote them, each with a card if it has one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure.server import labels
from perdure.server.labels import Labels
from perdure.server.tables.base import Sql, marks, padded
from perdure.server.wire import Json

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS perdure_cards (
        thread_id {text} PRIMARY KEY, owner TEXT, graph_id TEXT, metadata {blob} NOT NULL,
        revision BIGINT NOT NULL, created_at {real} NOT NULL, updated_at {real} NOT NULL,
        temporary INTEGER NOT NULL, ttl {real}, expiry TEXT, expires_at {real})""",
    "CREATE INDEX IF NOT EXISTS perdure_cards_owner ON perdure_cards (owner)",
    """CREATE INDEX IF NOT EXISTS perdure_cards_expiring
        ON perdure_cards (expires_at) WHERE expires_at IS NOT NULL""",
    """CREATE TABLE IF NOT EXISTS perdure_labels (
        label {text} NOT NULL, thread_id {text} NOT NULL, PRIMARY KEY (label, thread_id))""",
    "CREATE INDEX IF NOT EXISTS perdure_labels_thread ON perdure_labels (thread_id)",
)
_STATUS = (
    "CASE WHEN t.status = 'running' {} THEN 'busy' WHEN t.status IN ('paused', 'stopped') "
    "THEN 'interrupted' WHEN t.status = 'error' THEN 'error' ELSE 'idle' END"
)
_HAS_RUN = (
    "OR EXISTS (SELECT 1 FROM perdure_runs r WHERE r.thread_id = c.thread_id "
    "AND r.status IN ('pending', 'running') AND r.due_at <= ?)"
)
_CARDS = f"""
    SELECT c.thread_id, coalesce(t.owner, c.owner) AS owner, c.graph_id, t.graph AS label,
        c.metadata, c.revision, c.created_at,
        CASE WHEN t.updated_at > c.updated_at THEN t.updated_at ELSE c.updated_at END AS updated_at,
        coalesce(t.updated_at, c.created_at) AS state_updated_at,
        {_STATUS.format(_HAS_RUN)} AS status, c.temporary, c.ttl, c.expiry, c.expires_at
    FROM perdure_cards c LEFT JOIN perdure_threads t ON t.thread_id = c.thread_id"""
_OTHERS = f"""
    SELECT t.thread_id, t.owner, NULL, t.graph, NULL, 0, t.created_at, t.updated_at, t.updated_at,
        {_STATUS.format("")}, 0, NULL, NULL, NULL
    FROM perdure_threads t
    WHERE NOT EXISTS (SELECT 1 FROM perdure_cards c WHERE c.thread_id = t.thread_id)"""
_OWNED = (
    "SELECT thread_id FROM perdure_cards WHERE owner = ? "
    "UNION ALL SELECT thread_id FROM perdure_threads WHERE owner = ?"
)
_LABELLED = (
    "SELECT thread_id FROM perdure_labels WHERE label IN ({}) "
    "GROUP BY thread_id HAVING count(*) = ?"
)
_INSERT = (
    "INSERT INTO perdure_cards VALUES (?, ?, ?, ?, 1, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
)
# Locks the thread, and counts as use of it.
TOUCH = (
    "UPDATE perdure_cards SET updated_at = ?, expires_at = ttl + ?, "
    "graph_id = coalesce(?, graph_id) WHERE thread_id = ?"
)
_AT_ONCE = 128


class Thread(NamedTuple):
    thread_id: str
    owner: str | None
    graph_id: str | None  # of its last run through the server
    label: str | None  # of the graph that wrote it, if any has
    metadata: Json
    revision: int = 0  # of the card; 0 if it has none
    created_at: float = 0.0
    updated_at: float = 0.0
    state_updated_at: float = 0.0
    status: str = "idle"
    temporary: int = 0  # it was made for one run, and is not listed
    ttl: float | None = None  # seconds
    expiry: str | None = None  # "delete" or "keep_latest"
    expires_at: float | None = None


@dataclass(frozen=True)
class Search:
    labels: Labels = frozenset()
    owners: Sequence[str] = ()  # each of them, so two different ones match nothing
    ids: Sequence[str] | None = None
    status: str | None = None
    graphs: Sequence[str] | None = None  # ids and labels

    def source(self) -> tuple[str, list[Any]]:
        """FROM and WHERE, and their arguments after the first, which is the time."""
        inner, narrowing = self._indexed()
        clauses, arguments = ["temporary = 0", *["owner = ?"] * len(self.owners)], [*self.owners]
        if self.status is not None:
            clauses.append("status = ?")
            arguments.append(self.status)
        if self.graphs is not None:
            clauses.append(f"coalesce(graph_id, label) IN ({marks(len(self.graphs))})")
            arguments += self.graphs
        sql = _all(inner.format("c"), inner.format("t"))
        return f"{sql} WHERE {' AND '.join(clauses)}", [*narrowing, *narrowing, *arguments]

    def _indexed(self) -> tuple[str, list[Any]]:
        """What goes inside each half of the union, where SQLite can use an index for it."""
        sets: list[tuple[str, Sequence[Any]]] = [(_OWNED, (one, one)) for one in self.owners]
        if self.ids is not None:
            ids = padded(self.ids or [None])
            sets.append((marks(len(ids)), ids))
        if self.labels:
            wanted = padded(sorted(self.labels))
            sets.append((_LABELLED.format(marks(len(wanted))), [*wanted, len(self.labels)]))
        clause = " AND ".join(f"{{0}}.thread_id IN ({sql})" for sql, _ in sets)
        return clause or "1 = 1", [value for _, values in sets for value in values]


def _all(of_cards: str = "1 = 1", of_others: str = "1 = 1") -> str:
    return f"FROM ({_CARDS} WHERE {of_cards} UNION ALL {_OTHERS} AND {of_others}) x"


class Threads:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        sql.ensure("perdure_labels", _SCHEMA)

    def _select(self, clause: str, *arguments: Any) -> list[Thread]:
        rows = map(Thread._make, self._sql.query(f"SELECT * {clause}", now(), *arguments))
        return [row._replace(metadata=self._sql.unpack(row[4]) or {}) for row in rows]  # type: ignore[arg-type]

    def get(self, thread_id: str) -> Thread | None:
        return next(iter(self._select(f"{_all()} WHERE thread_id = ?", thread_id)), None)

    def search(self, search: Search, order: str, limit: int, offset: int) -> list[Thread]:
        """`order` is SQL, and never a client's text."""
        source, arguments = search.source()
        clause = f"{source} ORDER BY {order}, thread_id LIMIT ? OFFSET ?"
        return self._select(clause, *arguments, limit, offset)

    def count(self, search: Search) -> int:
        source, arguments = search.source()
        return int(self._sql.query(f"SELECT count(*) {source}", now(), *arguments)[0][0])

    def create(self, thread: Thread) -> bool:
        """False if it has a card already."""
        return self._sql.atomically(lambda execute: self.insert(execute, thread))

    def insert(self, execute: Callable[..., int], thread: Thread) -> bool:
        at, blob = now(), self._sql.pack(thread.metadata)
        life = (thread.temporary, thread.ttl, thread.expiry, thread.ttl and at + thread.ttl)
        if not execute(_INSERT, *thread[:3], blob, thread.created_at or at, at, *life):
            return False
        if not thread.temporary:
            _label(execute, thread.thread_id, labels.of(thread.metadata))
        return True

    def update(self, thread: Thread, metadata: Json, life: tuple[float, str] | None = None) -> None:
        """Merge in `metadata`, and set the time to live."""
        found: Thread | None = thread
        while found is not None and not self._update(found, metadata, life):
            found = self.get(thread.thread_id)

    def _update(self, old: Thread, metadata: Json, life: tuple[float, str] | None) -> bool:
        ttl, expiry = life or (old.ttl, old.expiry)
        new = old._replace(metadata={**old.metadata, **metadata}, ttl=ttl, expiry=expiry)
        if not old.revision:
            return self.create(new)
        sql = (
            "UPDATE perdure_cards SET metadata = ?, revision = revision + 1, updated_at = ?, "
            "ttl = ?, expiry = ?, expires_at = ? WHERE thread_id = ? AND revision = ?"
        )
        values = (self._sql.pack(new.metadata), now(), ttl, expiry, ttl and now() + ttl)

        def work(execute: Callable[..., int]) -> bool:
            if not execute(sql, *values, old.thread_id, old.revision):
                return False
            execute("DELETE FROM perdure_labels WHERE thread_id = ?", old.thread_id)
            _label(execute, old.thread_id, labels.of(new.metadata))
            return True

        return self._sql.atomically(work)

    def expired(self, limit: int) -> list[Thread]:
        """Those whose time is up, and that have no work ahead of them."""
        clause = (
            f"FROM ({_CARDS}) x "
            "WHERE expires_at <= ? AND status <> 'busy' AND NOT EXISTS (SELECT 1 FROM perdure_runs "
            "r WHERE r.thread_id = x.thread_id AND r.status = 'pending') AND NOT EXISTS (SELECT 1 "
            "FROM perdure_threads w WHERE w.thread_id = x.thread_id AND w.wake_at IS NOT NULL) "
            "AND (temporary = 1 OR state_updated_at + ttl <= ?) LIMIT ?"
        )
        return self._select(clause, now(), now(), limit)

    def spare(self, thread: Thread) -> None:
        """Until it is used again."""
        sql = "UPDATE perdure_cards SET expires_at = NULL WHERE thread_id = ? AND expires_at = ?"
        self._sql.execute(sql, thread.thread_id, thread.expires_at)


def _label(execute: Callable[..., int], thread_id: str, found: Labels) -> None:
    ordered = sorted(found)
    for start in range(0, len(ordered), _AT_ONCE):
        some = padded(ordered[start : start + _AT_ONCE])
        sql = f"INSERT INTO perdure_labels VALUES {', '.join(['(?, ?)'] * len(some))}"
        execute(f"{sql} ON CONFLICT DO NOTHING", *(v for one in some for v in (one, thread_id)))
