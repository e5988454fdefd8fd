"""The log's tables in SQL, written once for every database."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from perdure._storage.live import new_token
from perdure._storage.schema import AWAITS_QUEUE, BY_THREAD_KEY, PARKED, TABLES, UNFINISHED, Group
from perdure._storage.tables import (
    Batch,
    CheckpointRef,
    Claim,
    Cursor,
    Listing,
    Reach,
    Row,
    SignalRow,
    TaskRow,
    ThreadRow,
    Upkeep,
    busy,
    pruned,
    stale,
)

if TYPE_CHECKING:
    from perdure._storage.keys import Key

T = TypeVar("T")

Execute = Callable[[str, Sequence[Any]], int]  # returns how many rows it changed
# SQL, its arguments, and what makes the error for the thread if it changes no row.
Statement = tuple[str, Sequence[Any], Callable[[str], Exception] | None]


class Database(Protocol):
    """A dialect: the connection, and its errors in our words."""

    blocks: bool
    where: str

    @property
    def place(self) -> object:
        """The same for all that reach one database by the same address."""

    @property
    def closed(self) -> bool: ...

    @property
    def file(self) -> str | None:
        """The path of an SQLite file. Empty in memory, and None on Postgres."""

    def ensure(self, group: Group) -> None:
        """Create these tables before the next statement, unless they exist."""

    def tables(self) -> set[str]:
        """Those that exist now. Another process may add some at any time."""

    def query(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]: ...

    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> int:
        """Run one statement, which must be safe to repeat, as a transaction of its own."""

    def atomically(self, work: Callable[[Execute], T]) -> T:
        """`work` in a transaction. A dialect may call it again after a fault."""

    def together(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> list[int]:
        """One transaction and one round trip, which must be safe to repeat. Returns the counts."""

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        """Remove what is left of deleted rows from the files, if this process can reach them."""

    def close(self) -> None: ...


def warn_of_langgraph(where: str) -> None:
    warnings.warn(
        f"{where} holds LangGraph's checkpoints. They stay as they are, but Perdure keeps threads "
        "in tables of its own. `perdure import` copies them over.",
        stacklevel=3,
    )


class LocalDatabase(Database, Protocol):
    """One that only this machine reaches, and that knows which runs are alive."""

    def hold(self, run: int) -> None: ...

    def drop(self, run: int) -> None: ...

    def alive(self, run: int) -> bool: ...


_THREADS = (
    "SELECT thread_id, token, status, graph, created_at, updated_at, context, error, owner, "
    "settings, spending, wake_at, crashes, cancelling, queued_for, queue_revision, start_error, "
    "temporary, parent, asked_at FROM perdure_threads"
)
_CHECKPOINTS = (
    "SELECT id, parent, base, source, body FROM perdure_checkpoints "
    f"WHERE {BY_THREAD_KEY} AND ns = ?"
)
# The fence: a write selects its thread's key through this, and so finds none once it is stale.
# The `||` keeps a planner from the index on status, where it would pass every running thread.
HELD = "thread_id = {} AND token = {} AND status || '' = 'running'"
_HELD = HELD.format("?", "?")
# Where writers run side by side, the dialect unwraps the comment, so that a takeover waits.
_FENCED = f"FROM perdure_threads WHERE {_HELD} /* FOR UPDATE */"
PUT_CHECKPOINTS = (
    "INSERT INTO perdure_checkpoints (thread, ns, long_ns, id, parent, base, source, body) {} "
    "ON CONFLICT (thread, ns, id) DO UPDATE SET "
    "parent = excluded.parent, base = excluded.base, source = excluded.source, body = excluded.body"
)
PUT_CHECKPOINT = PUT_CHECKPOINTS.format(f"SELECT key, ?, ?, ?, ?, ?, ?, ? {_FENCED}")
_PUT_TASK = (
    "INSERT INTO perdure_tasks (thread, ns, checkpoint, key, long_key, body) "
    f"SELECT key, ?, ?, ?, ?, ? {_FENCED} "
    "ON CONFLICT (thread, ns, checkpoint, key) DO UPDATE SET body = excluded.body"
)
_OF_HELD = f"thread = (SELECT key {_FENCED})"
_FENCE = f"UPDATE perdure_threads SET token = token WHERE {_HELD}"
_TAKE = f"DELETE FROM perdure_signals WHERE number = ? AND EXISTS (SELECT key {_FENCED})"
_QUEUE = (
    "INSERT INTO perdure_signals (thread_id, name, long_name, body) "
    f"SELECT thread_id, ?, ?, ? {_FENCED}"
)
_CLOSE_STEP = f"DELETE FROM perdure_tasks WHERE ns = ? AND checkpoint = ? AND {_OF_HELD}"
_REMOVE = f"DELETE FROM perdure_checkpoints WHERE ns = ? AND id = ? AND {_OF_HELD}"
_NEED = f"UPDATE perdure_checkpoints SET base = base WHERE ns = ? AND id = ? AND {_OF_HELD}"
# A run may repeat its claim, as it does if it never learnt that the first one was committed.
_CREATE = (
    "INSERT INTO perdure_threads "
    "(token, graph, context, owner, settings, crashes, updated_at, thread_id, created_at, parent, "
    "status) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'running') ON CONFLICT (thread_id) DO UPDATE "
    "SET status = 'running' WHERE perdure_threads.token = excluded.token"
)
_TAKE_OVER = (
    "UPDATE perdure_threads SET token = ?, graph = ?, context = ?, owner = ?, settings = ?, "
    "crashes = ?, updated_at = ?, status = 'running', error = NULL, wake_at = NULL, "
    "cancelling = 0, start_error = NULL{} WHERE thread_id = ? AND token IN (?, ?)"
)
_REVISED = "queue_revision = queue_revision + 1"
_CLAIM = _TAKE_OVER.format("")
_CLAIM_UNQUEUED = f"{_CLAIM} AND (token = ? OR coalesce(queued_for, 0) = 0)"
# The queue is fenced through the thread's row, the only one that a waiting UPDATE reads again.
_CLAIM_FOR_QUEUE = _TAKE_OVER.format(f", {_REVISED}") + " AND (token = ? OR queue_revision = ?)"
_REVISE_QUEUE = f"UPDATE perdure_threads SET {_REVISED} WHERE {_HELD}"
_HOLD_RUN = (
    "UPDATE perdure_runs SET status = 'running', due_at = 0, attempts = ?, holder = ?, applied = ? "
    f"WHERE run_id = ? AND EXISTS (SELECT key {_FENCED})"
)
UNPARK = (
    "UPDATE perdure_runs SET due_at = 0, turn = 0, updated_at = ?, "
    "cancel = coalesce(cancel, CASE WHEN attempts > 0 THEN ? END) "
    f"WHERE thread_id = ? AND {UNFINISHED} AND due_at = {PARKED}"
)
_UNPARK = f"{UNPARK} AND EXISTS (SELECT key {_FENCED})"
_EMPTY = (
    "UPDATE perdure_threads SET status = 'new', token = ?, context = NULL, error = NULL, "
    "settings = NULL, spending = NULL, wake_at = NULL, asked_at = NULL, crashes = 0, "
    "cancelling = 0 "
    "WHERE thread_id = ? AND touched_at IS NOT NULL"
)
_SPEND = f"UPDATE perdure_threads SET spending = ? WHERE {_HELD}"
_PROGRESS = f"UPDATE perdure_threads SET crashes = 0 WHERE {_HELD}"
_OWE_EVENTS = f"UPDATE perdure_threads SET events_owed_since = ? WHERE {_HELD}"
_RELEASE = (
    "UPDATE perdure_threads SET status = ?, error = ?, updated_at = ?, asked_at = ?, wake_at = {} "
    "WHERE "
)
_RELEASE_IDLE = _RELEASE.format("NULL") + _HELD
_RELEASE_WAITING = _RELEASE.format("CASE WHEN cancelling = 0 THEN coalesce(wake_at, ?) END") + _HELD
WAKE = (
    "UPDATE perdure_threads SET wake_at = CASE WHEN status = 'running' OR wake_at IS NOT NULL "
    "THEN 0 END WHERE thread_id = {}"
)
_WAKE = WAKE.format("?")
_NOTE_SIGNAL_KEY = "INSERT INTO perdure_signal_keys VALUES (?, ?) ON CONFLICT DO NOTHING"
OPEN = "(status IN ('running', 'paused') OR queued_for IS NOT NULL)"  # of a thread

# Bytes of a namespace or a task's key, and of a signal's name. Postgres indexes 2,704 in all.
_PART, _NAME = 1000, 64

_UNSAFE = re.compile("[\x00\x1b\ud800-\udfff]")
_ESCAPED = re.compile("\x1b([0-9a-f]{4})")


def escape(text: str) -> str:
    """Databases hold neither NUL nor lone surrogates in text."""
    return _UNSAFE.sub(lambda m: f"\x1b{ord(m[0]):04x}", text) if not text.isprintable() else text


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda m: chr(int(m[1], 16)), text) if "\x1b" in text else text


def _each(change: Callable[[str], str], values: Sequence[Any]) -> list[Any]:
    return [change(value) if isinstance(value, str) else value for value in values]


def _indexed(text: str, most: int = _PART) -> tuple[str, str | None]:
    """What an index holds of `text` and, if that is only a digest, the whole of it."""
    text = escape(text)
    if len(text) <= most // 4 or len(text.encode()) <= most:
        return text, None
    return f"\x1b#{sha256(text.encode()).hexdigest()[:48]}", text


def _short(text: str, most: int = _PART) -> str:
    return _indexed(text, most)[0]


class SqlRows:
    """All of `Tables`, but for what concerns live runs."""

    def __init__(self, database: Database, key: Key) -> None:
        self.database = self._db = database
        self._key, self.blocks, self.where = key, database.blocks, database.where
        database.ensure("log")
        database.ensure("events")

    def erase_deleted(self, at_any_cost: bool = False) -> None:
        self._db.erase_deleted(at_any_cost)

    def thread(self, thread_id: str) -> ThreadRow | None:
        return next(iter(self._threads("WHERE thread_id = ?", escape(thread_id))), None)

    def threads(
        self, status: Listing, after: Cursor | None, limit: int, owner: str | None = None
    ) -> list[ThreadRow]:
        tests: dict[str, Sequence[Any]] = (
            {AWAITS_QUEUE: ()} if status == "queue" else {"status = ?": [status]}
        )
        if owner is not None:
            tests["owner = ?"] = [escape(owner)]
        if after is not None:
            tests["(updated_at, thread_id) < (?, ?)"] = [after[0], escape(after[1])]
        clause = f"WHERE {' AND '.join(tests)} ORDER BY updated_at DESC, thread_id DESC LIMIT ?"
        return self._threads(clause, *chain(*tests.values()), limit)

    def thread_ids(self) -> list[str]:
        found = self._db.query("SELECT thread_id FROM perdure_threads ORDER BY key")
        return [unescape(thread_id) for (thread_id,) in found]

    def due(self, graph: str, now: float, limit: int) -> list[ThreadRow]:
        clause = "WHERE graph = ? AND wake_at <= ? AND status <> 'running' ORDER BY wake_at LIMIT ?"
        return self._threads(clause, escape(graph), now, limit)

    def owned(self, owner: str) -> list[ThreadRow]:
        return self._threads("WHERE owner = ? ORDER BY created_at, thread_id", escape(owner))

    def children(self, thread_id: str, after: str, limit: int, open: bool) -> list[ThreadRow]:
        clause = f"WHERE parent = ? AND thread_id > ?{f' AND {OPEN}' * open} ORDER BY thread_id"
        return self._threads(f"{clause} LIMIT ?", escape(thread_id), escape(after), limit)

    def _threads(self, clause: str, *arguments: Any) -> list[ThreadRow]:
        rows = map(ThreadRow._make, self._db.query(f"{_THREADS} {clause}", arguments))
        return [
            row._replace(
                thread_id=unescape(row.thread_id),
                graph=unescape(row.graph),
                owner=row.owner and unescape(row.owner),
                parent=row.parent and unescape(row.parent),
                cancelling=bool(row.cancelling),
                temporary=bool(row.temporary),
            )
            for row in rows
        ]

    def namespaces(self, thread_id: str) -> list[str]:
        sql = (
            f"SELECT DISTINCT coalesce(long_ns, ns) FROM perdure_checkpoints WHERE {BY_THREAD_KEY}"
        )
        return [unescape(ns) for (ns,) in self._db.query(sql, (escape(thread_id),))]

    def newest(self, thread_id: str, ns: str, before: str | None, limit: int) -> list[Row]:
        if before is None:
            return self._rows(thread_id, ns, "ORDER BY id DESC LIMIT ?", limit)
        return self._rows(
            thread_id, ns, "AND id < ? ORDER BY id DESC LIMIT ?", escape(before), limit
        )

    def span(self, thread_id: str, ns: str, first: str, last: str) -> list[Row]:
        return self._rows(thread_id, ns, "AND id BETWEEN ? AND ?", escape(first), escape(last))

    def successor(self, thread_id: str, ns: str, id: str) -> Row | None:
        clause = "AND id > ? AND parent = ? AND source = 'loop' ORDER BY id LIMIT 1"
        return next(iter(self._rows(thread_id, ns, clause, escape(id), escape(id))), None)

    def _rows(self, thread_id: str, ns: str, clause: str, *arguments: Any) -> list[Row]:
        sql = f"{_CHECKPOINTS} {clause}"
        found = self._db.query(sql, (escape(thread_id), _short(ns), *arguments))
        return [
            Row(
                ns,
                unescape(id),
                parent and unescape(parent),
                unescape(base),
                unescape(source),
                body,
            )
            for id, parent, base, source, body in found
        ]

    def tasks(self, thread_id: str, ns: str, first: str, last: str) -> list[TaskRow]:
        sql = (
            "SELECT checkpoint, coalesce(long_key, key), body FROM perdure_tasks "
            f"WHERE {BY_THREAD_KEY} AND ns = ? AND checkpoint BETWEEN ? AND ?"
        )
        found = self._db.query(sql, (escape(thread_id), _short(ns), escape(first), escape(last)))
        return [TaskRow(ns, *_each(unescape, row)) for row in found]

    def write(self, batch: Batch) -> None:
        if batch.only_adds and len(batch.checkpoints) + len(batch.tasks) == 1:
            run_all(self._db.execute, statements(batch), batch.thread_id)  # an ordinary step
        else:
            check_key_of_new_thread(batch, self._key)
            self._db.atomically(
                lambda execute: run_all(execute, statements(batch), batch.thread_id)
            )

    def outline(self, thread_id: str) -> list[CheckpointRef]:
        sql = (
            "SELECT coalesce(long_ns, ns), id, parent, base, length(body) FROM perdure_checkpoints "
            f"WHERE {BY_THREAD_KEY} ORDER BY 1, id"
        )
        return [
            CheckpointRef(*_each(unescape, row)) for row in self._db.query(sql, [escape(thread_id)])
        ]

    def upkeep(self, change: Upkeep) -> None:
        self._db.atomically(
            lambda execute: run_all(execute, upkeep_statements(change), change.thread_id)
        )

    def signalled(self) -> list[str]:
        found = self._db.query("SELECT DISTINCT thread_id FROM perdure_signals")
        return [unescape(thread_id) for (thread_id,) in found]

    def delete(self, thread_id: str, after: int | None, reach: Reach = "all") -> None:
        name, present = (escape(thread_id),), self._db.tables()
        tables = [table for table in TABLES.values() if table.of_thread and table.name in present]
        lock = "UPDATE perdure_threads SET token = token WHERE thread_id = ?"
        as_read = f"{lock} AND token = ?" + " AND queued_for IS NULL" * (reach == "idle")

        def work(execute: Execute) -> None:
            from perdure._storage.queue.spawns import leaving

            if execute(lock, name) if after is None else not execute(as_read, (*name, after)):
                raise busy(thread_id)
            if reach == "all" and "perdure_spawns" in present:
                for sql, arguments in leaving(name[0]):
                    execute(sql, arguments)
            for table in tables:
                if reach != "log" or table.group == "log":
                    execute(f"DELETE FROM {table.name} WHERE {table.of_thread}", name)
            if not (reach == "log" and execute(_EMPTY, (new_token(), *name))):
                execute("DELETE FROM perdure_threads WHERE thread_id = ?", name)

        self._db.atomically(work)
        if reach == "all":  # the others come in numbers, and whoever makes them erases after all
            self.erase_deleted()

    def send(self, thread_id: str, name: str, body: bytes, digest: str | None = None) -> None:
        thread = (escape(thread_id),)
        if self._key.is_missing() and not self.newest(thread_id, "", None, 1):
            raise self._key.refusal()

        def work(execute: Execute) -> int:
            if digest is not None and not execute(_NOTE_SIGNAL_KEY, (*thread, digest)):
                return True
            # Before the signal, so that the thread's lock makes signals commit in their order.
            exists = execute(_WAKE, thread)
            sql = "INSERT INTO perdure_signals (thread_id, name, long_name, body) VALUES "
            execute(sql + "(?, ?, ?, ?)", (*thread, *_indexed(name, _NAME), body))
            return exists

        if not self._db.atomically(work):  # it may have begun meanwhile, and looked too early
            self._db.execute(_WAKE, thread)

    def signals(self, thread_id: str, name: str | None, limit: int) -> list[SignalRow]:
        clause, named = ("", ()) if name is None else ("AND name = ?", (_short(name, _NAME),))
        sql = (
            "SELECT number, coalesce(long_name, name), body FROM perdure_signals "
            f"WHERE thread_id = ? {clause} ORDER BY number LIMIT ?"
        )
        found = self._db.query(sql, (escape(thread_id), *named, limit))
        return [SignalRow(number, unescape(name), body) for number, name, body in found]

    def cancel(self, thread_id: str, run: int) -> bool:
        sql = f"UPDATE perdure_threads SET cancelling = 1 WHERE {_HELD}"
        return bool(self._db.execute(sql, (escape(thread_id), run)))

    def cancelling(self) -> list[int]:
        sql = "SELECT token FROM perdure_threads WHERE status = 'running' AND cancelling = 1"
        return [run for (run,) in self._db.query(sql)]


class SqlTables(SqlRows):
    def __init__(self, database: LocalDatabase, key: Key) -> None:
        super().__init__(database, key)
        self.hold, self.drop, self.alive = database.hold, database.drop, database.alive
        self.close = database.close

    def new_run(self) -> int:
        return new_token()


def check_key_of_new_thread(batch: Batch, key: Key) -> None:
    """An old thread's own records show whether it needs a key."""
    if (claim := batch.claim) and (claim.after is None or claim.was_empty) and key.is_missing():
        raise key.refusal()


def run_all(execute: Execute, steps: Iterator[Statement], thread_id: str) -> None:
    for sql, arguments, refusal in steps:
        if not execute(sql, arguments) and refusal is not None:
            raise refusal(thread_id)


def statements(batch: Batch) -> Iterator[Statement]:
    """What writes `batch`, in order.

    Each statement is fenced, so if the run has lost the thread, none changes anything. Only a
    batch with `needs` or `removed` can be refused part of the way through.
    """
    _, run = held = (escape(batch.thread_id), batch.run)
    if batch.claim is not None:
        yield _claim(batch, batch.claim)
    elif not batch.checkpoints and not batch.tasks and (batch.closed or batch.taken):
        yield _FENCE, held, stale
    if (queued := batch.queued_run) is not None:
        if batch.claim is None:
            yield _REVISE_QUEUE, held, stale
        yield _HOLD_RUN, (queued.attempt, run, int(queued.applied), queued.run_id, *held), None
    if batch.claim is not None and batch.claim.parked in ("wake", "cancel"):
        action = "interrupt" if batch.claim.parked == "cancel" else None
        yield _UNPARK, (batch.claim.at, action, held[0], *held), None
    for row in batch.checkpoints:
        yield PUT_CHECKPOINT, _arguments(row, held), stale
    for ns, checkpoint, key, body in batch.tasks:
        yield _PUT_TASK, (_short(ns), escape(checkpoint), *_indexed(key), body, *held), stale
    for ns, checkpoint in batch.needs:
        yield _NEED, (_short(ns), escape(checkpoint), *held), pruned
    for ns, checkpoint in batch.closed:
        yield _CLOSE_STEP, (_short(ns), escape(checkpoint), *held), None
    for ns, checkpoint in batch.removed:
        yield _CLOSE_STEP, (_short(ns), escape(checkpoint), *held), None
        yield _REMOVE, (_short(ns), escape(checkpoint), *held), stale
    for number in batch.taken:
        yield _TAKE, (number, *held), None
    for name, body in batch.queued:
        yield _QUEUE, (*_indexed(name, _NAME), body, *held), stale
    if batch.spending is not None:
        yield _SPEND, (batch.spending or None, *held), stale
    if batch.progressed:
        yield _PROGRESS, held, stale
    if batch.release is not None:
        status, error, at, wake_at, asked_at, owes_events = batch.release
        if owes_events:
            yield _OWE_EVENTS, (at, *held), stale
        if wake_at is None:
            yield _RELEASE_IDLE, (status, error, at, asked_at, *held), stale
        else:
            yield _RELEASE_WAITING, (status, error, at, asked_at, wake_at, *held), stale


def _arguments(row: Row, held: tuple[str, int]) -> tuple[Any, ...]:
    ns, id, parent, base, source, body = row
    if f"{id}{parent}{base}{source}".isprintable():  # one check for all
        return (*_indexed(ns), id, parent, base, source, body, *held)
    return (*_indexed(ns), *_each(escape, row[1:]), *held)


def _claim(batch: Batch, claim: Claim) -> Statement:
    after, graph, context, at, owner, settings, crashes, *_ = claim
    run, thread_id = batch.run, escape(batch.thread_id)
    values = (
        run,
        escape(graph),
        context,
        owner and escape(owner),
        settings,
        crashes,
        at,
        thread_id,
    )
    if batch.queued_run is not None:  # whose thread exists, unless both have been deleted
        return _CLAIM_FOR_QUEUE, (*values, after, run, run, batch.queued_run.revision), busy
    if after is None:
        return _CREATE, (*values, at, claim.parent and escape(claim.parent)), busy
    if claim.parked == "none":
        return _CLAIM_UNQUEUED, (*values, after, run, run), busy
    return _CLAIM, (*values, after, run), busy


def upkeep_statements(change: Upkeep) -> Iterator[Statement]:
    """What makes `change`, in order. A body is known by its first five bytes, its checksum."""
    name = escape(change.thread_id)
    checkpoint = f"WHERE {BY_THREAD_KEY} AND ns = ? AND id = ?"
    step = f"WHERE {BY_THREAD_KEY} AND ns = ? AND checkpoint = ?"
    if change.run is not None:  # also locks the thread, so that a claim waits
        sql = "UPDATE perdure_threads SET token = token WHERE thread_id = ? AND token = ?"
        yield sql, (name, change.run), busy
    for column, (was, blob) in change.fields.items():
        sql = f"UPDATE perdure_threads SET {column} = ? WHERE thread_id = ? AND {column} = ?"
        yield sql, (blob, name, was), busy
    for old, row in change.checkpoints:
        sql = f"UPDATE perdure_checkpoints SET parent = ?, base = ?, body = ? {checkpoint}"
        id, parent, base = _each(escape, row[1:4])
        values = (parent, base, row.body, name, _short(row.ns), id, old.body[:5])
        yield f"{sql} AND substr(body, 1, 5) = ?", values, busy
    for prior, task in change.tasks:
        key, long_key = _indexed(task.key)
        place = (_short(task.ns), escape(task.checkpoint), key)
        if prior is None:
            sql = (
                "INSERT INTO perdure_tasks (thread, ns, checkpoint, key, long_key, body) SELECT "
                "key, ?, ?, ?, ?, ? FROM perdure_threads WHERE thread_id = ? ON CONFLICT DO NOTHING"
            )
            yield sql, (*place, long_key, task.body, name), None
        else:
            sql = f"UPDATE perdure_tasks SET body = ? {step} AND key = ? AND substr(body, 1, 5) = ?"
            yield sql, (task.body, name, *place, prior.body[:5]), busy
    for ns, id in change.removed:
        yield f"DELETE FROM perdure_tasks {step}", (name, _short(ns), escape(id)), None
        yield f"DELETE FROM perdure_checkpoints {checkpoint}", (name, _short(ns), escape(id)), busy
    for number, signal, body in change.signals:
        sql = "UPDATE perdure_signals SET body = ? WHERE number = ? AND thread_id = ? AND name = ?"
        yield sql, (body, number, name, _short(signal, _NAME)), None
