"""Queued runs, and the transactions that add, cancel and end them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from perdure._io.driver import now
from perdure._storage.batches import UNPARK
from perdure._storage.catalog import Catalog
from perdure._storage.migrations.records import upgraded_request
from perdure._storage.queue import spawns
from perdure._storage.queue.events import KEEP_EVENTS, Events
from perdure._storage.rows import Json, Rows, Transaction
from perdure._storage.schema import AT_WORK, KEEPS_REQUEST, PARKED, UNFINISHED

T = TypeVar("T")

AS_READ = f"run_id = ? AND attempts = ? AND {AT_WORK}"
COLUMNS = (
    *("run_id", "thread_id", "assistant_id", "graph_id", "strategy", "created_at", "updated_at"),
    *("due_at", "user_id", "bound_to", "status", "patience", "identity", "attempts", "holder"),
    *("cancel", "number", "forget_at", "applied", "checkpoint", "spawn_id", "spent"),
)
IS_NEXT = (
    f"NOT EXISTS (SELECT 1 FROM perdure_runs o WHERE o.thread_id = r.thread_id AND o.{UNFINISHED} "
    "AND (o.status = 'running' OR (o.due_at <= ? AND (o.attempts > r.attempts "
    "OR (o.attempts = r.attempts AND o.number < r.number)))))"
)
TOUCH = "queue_revision = queue_revision + 1, touched_at = ?, expires_at = ttl + ?"
NOTE_DUE = (
    "queued_for = (SELECT min(due_at) FROM perdure_runs r "
    f"WHERE r.thread_id = perdure_threads.thread_id AND r.{UNFINISHED})"
)
NOTE_QUEUE = f"UPDATE perdure_threads SET {NOTE_DUE} WHERE thread_id = ?"
END = (
    "UPDATE perdure_runs SET status = ?, updated_at = ?, forget_at = ?, "
    "hook_at = CASE WHEN hook IS NOT NULL THEN updated_at END"
)
# A child keeps its request until it has succeeded, since its parent may retry it.
FORGET_REQUEST = (
    f"UPDATE perdure_runs SET request = NULL WHERE {KEEPS_REQUEST} AND spawn_id IS NULL"
)

_LOOK_FOR_UNNEEDED = 60.0  # seconds between looks for requests that nothing will go on with
_SELECT = f"SELECT {', '.join(COLUMNS)} FROM perdure_runs r"
_ASK_TO_STOP = (
    "UPDATE perdure_threads SET cancelling = 1 WHERE thread_id = ? AND status = 'running' "
    f"AND token IN (SELECT holder FROM perdure_runs WHERE {{}} AND {UNFINISHED})"
)
# The thread was cancelled, or a script took it to its end.
_UNNEEDED = (
    "NOT EXISTS (SELECT 1 FROM perdure_threads t WHERE t.thread_id = perdure_runs.thread_id "
    "AND (t.wake_at IS NOT NULL OR t.status IN ('running', 'error') OR t.queued_for IS NOT NULL "
    "OR t.start_error IS NOT NULL OR (t.asked_at IS NOT NULL AND assistant_id = '')))"
)


class Patience(IntEnum):
    """What a run waits for before it begins, beside the runs that are ahead of it."""

    NONE = 0
    PARKED_RUNS = 1
    ANY_PAUSE = 2


class QueuedRun(NamedTuple):
    run_id: str
    thread_id: str
    assistant_id: str  # empty unless a server's assistant stands behind it
    graph_id: str  # as the server names the graph, or else its label
    strategy: str
    created_at: float
    updated_at: float
    due_at: float
    user_id: str | None = None  # whose share of the queue it takes
    bound_to: str | None = None  # the ids of the questions or the checkpoint that it goes on from
    status: str = "pending"
    patience: int = Patience.NONE.value
    identity: str | None = None  # of its graph if that has no name, as JSON
    attempts: int = 0
    holder: int | None = None  # the token with which it claimed its thread last
    cancel: str | None = None  # "interrupt" or "rollback", once that is asked for
    number: int = 0
    forget_at: float | None = None  # when its events and its output go
    applied: int | None = 0  # a `RunStage`. Format 1 did not say
    checkpoint: str | None = None  # at which it has ended
    spawn_id: str | None = None  # if it is a child
    spent: str | None = None  # what its spawn has counted of its use, as JSON

    @property
    def over(self) -> bool:
        return self.status not in ("pending", "running")

    @property
    def is_parked(self) -> bool:
        """Whether it has begun, and waits for its thread."""
        return self.status == "pending" and self.attempts > 0 and self.due_at == PARKED

    @property
    def takes(self) -> list[str]:
        """What it is bound to, for as long as the log does not show that."""
        return [] if self.applied or self.cancel else (self.bound_to or "").split()


class Queue:
    def __init__(
        self, rows: Rows, events: Events, announce: Callable[[QueuedRun | None], None]
    ) -> None:
        self.rows, self.events, self.announce = rows, events, announce
        self.catalog, self.spawns = Catalog(rows), spawns.Spawns(rows)
        self.outcomes: Counter[str] = Counter()  # of the runs that ended in this process
        self._looked_at = 0.0
        rows.database.ensure("queue")

    # Reading

    def select(self, clause: str, *arguments: Any) -> list[QueuedRun]:
        return list(map(QueuedRun._make, self.rows.query(f"{_SELECT} WHERE {clause}", *arguments)))

    def _first(self, clause: str, *arguments: Any) -> QueuedRun | None:
        return next(iter(self.select(clause, *arguments)), None)

    def get(self, run_id: str) -> QueuedRun | None:
        return self._first("run_id = ?", run_id)

    def parts(
        self, run_id: str, *columns: str, classes: Mapping[str, type] | None = None
    ) -> list[Any]:
        """Any of its `shown`, `error`, `output` and `hook`. All None if it is gone."""
        sql = f"SELECT {', '.join(columns)} FROM perdure_runs WHERE run_id = ?"
        row = next(iter(self.rows.query(sql, run_id)), [None] * len(columns))
        return [self.rows.unpack(blob, classes) for blob in row]

    def request(self, run_id: str, classes: Mapping[str, type] | None = None) -> Json | None:
        """It is kept while the run is unfinished, or a waking or a retry may go on like it."""
        found = self.rows.query("SELECT request FROM perdure_runs WHERE run_id = ?", run_id)
        return next((self.unpacked(blob, classes or {}) for (blob,) in found if blob), None)

    def unpacked(self, request: bytes, classes: Mapping[str, type]) -> Json:
        return upgraded_request(self.rows.unpack(request, classes))

    def of_thread(
        self, thread_id: str, status: str | None, limit: int, offset: int
    ) -> list[QueuedRun]:
        clause = "thread_id = ? AND status = coalesce(?, status) ORDER BY number DESC"
        return self.select(f"{clause} LIMIT ? OFFSET ?", thread_id, status, limit, offset)

    def after(self, thread_id: str, number: int) -> list[QueuedRun]:
        return self.select("thread_id = ? AND number > ? ORDER BY number", thread_id, number)

    def last_failure(self, thread_id: str) -> tuple[str, Json | None]:
        """The id and the error of its last run that failed. A script's run leaves only a thread."""
        sql = "SELECT run_id, error FROM perdure_runs WHERE thread_id = ? AND error IS NOT NULL"
        rows = self.rows.query(f"{sql} ORDER BY number DESC LIMIT 1", thread_id)
        return (rows[0][0], self.rows.unpack(rows[0][1])) if rows else (thread_id, None)

    def last_kept(self, thread_id: str, begun: bool) -> QueuedRun | None:
        """The last run that is over and has its request, of those that have `begun` or not."""
        clause = f"thread_id = ? AND {KEEPS_REQUEST} AND attempts {'>' if begun else '='} 0"
        return self._first(f"{clause} ORDER BY number DESC LIMIT 1", thread_id)

    def unfinished(self, thread_id: str | None = None) -> list[QueuedRun]:
        if thread_id is None:
            return self.select(UNFINISHED)
        return self.select(f"{UNFINISHED} AND thread_id = ? ORDER BY number", thread_id)

    def running(self) -> list[QueuedRun]:
        return self.select("status = 'running'")

    def head(self, thread_id: str) -> QueuedRun | None:
        """The thread's running run, or its next."""
        is_head = f"status = 'running' OR (due_at <= ? AND {IS_NEXT})"
        return self._first(
            f"{UNFINISHED} AND thread_id = ? AND ({is_head})", thread_id, at := now(), at
        )

    def counts(self) -> dict[str, int]:
        sql = f"SELECT status, count(*) FROM perdure_runs WHERE {UNFINISHED} GROUP BY status"
        return {"pending": 0, "running": 0, **dict(self.rows.query(sql))}

    # Changing

    def _change(self, thread_id: str, work: Callable[[Transaction], T]) -> T:
        def locked(execute: Transaction) -> T:
            execute(
                f"UPDATE perdure_threads SET {TOUCH} WHERE thread_id = ?",
                at := now(),
                at,
                thread_id,
            )
            result = work(execute)
            execute(NOTE_QUEUE, thread_id)
            return result

        return self.rows.atomically(locked)

    def cancel(self, run: QueuedRun, action: str) -> bool:
        """False if the run is over. One that has begun is only marked; see `ending`."""
        only = ("run_id = ?", run.run_id)
        return self._change(
            run.thread_id, lambda execute: cancel(execute, run.thread_id, *only, action)
        )

    def release(self, run: QueuedRun) -> None:
        """Put it back, at the front of its thread's queue."""
        sql = f"UPDATE perdure_runs SET status = 'pending', updated_at = ? WHERE {AS_READ}"
        self.rows.execute(sql, now(), run.run_id, run.attempts)

    def discard(self, run: QueuedRun) -> bool:
        """Delete an unfinished run. False if it has changed since it was read."""

        def work(execute: Transaction) -> bool:
            if deleted := _delete(execute, AS_READ, run.run_id, run.attempts):
                execute(UNPARK, now(), None, run.thread_id)
                _tell_spawn(execute, run)
            return deleted

        return self._change(run.thread_id, work)

    def delete(self, run: QueuedRun) -> bool:
        """False if it has begun and is not over, or is a child's."""
        clause = f"run_id = ? AND spawn_id IS NULL AND (attempts = 0 OR NOT {UNFINISHED})"
        if deleted := self._change(
            run.thread_id, lambda execute: _delete(execute, clause, run.run_id)
        ):
            self.rows.database.erase_deleted()
        return deleted

    def forget_request(self, run: QueuedRun) -> None:
        self.rows.execute(f"{FORGET_REQUEST} AND run_id = ?", run.run_id)

    def forget_old(self) -> None:
        old = "forget_at <= ? AND hook_at IS NULL"

        def work(execute: Transaction) -> None:
            runs = f"SELECT run_id FROM perdure_runs WHERE {old}"
            execute(f"DELETE FROM perdure_events WHERE run_id IN ({runs})", at)
            output = "output = CASE WHEN spawn_id IS NOT NULL THEN output END"  # for its parent
            execute(f"UPDATE perdure_runs SET {output}, forget_at = NULL WHERE {old}", at)

        if self._first(f"{old} LIMIT 1", at := now()):
            self.rows.atomically(work)
        if at >= self._looked_at + _LOOK_FOR_UNNEEDED:
            self._looked_at = at
            self.rows.execute(f"{FORGET_REQUEST} AND {_UNNEEDED}")


def cancel(execute: Transaction, thread_id: str, clause: str, id: str, action: str) -> bool:
    """The runs that `clause` picks. Those that have not begun end here."""
    unbegun, at = f"{clause} AND {UNFINISHED} AND attempts = 0", now()
    ended = 0
    if action == "rollback":
        ended = execute(f"DELETE FROM perdure_runs WHERE {unbegun} AND spawn_id IS NULL", id)
    request = "request = CASE WHEN spawn_id IS NOT NULL THEN request END"
    sql = f"{END}, cancel = ?, {request} WHERE {unbegun}"
    ended += execute(sql, "interrupted", at, at + KEEP_EVENTS, action, id)
    sql = "UPDATE perdure_runs SET due_at = 0, cancel = coalesce(nullif(cancel, 'interrupt'), ?)"
    if marked := execute(f"{sql} WHERE {clause} AND {UNFINISHED}", action, id):
        execute(_ASK_TO_STOP.format(clause), thread_id, id)
    for statement in spawns.after_change_in(thread_id) if ended else ():
        execute(*statement)
    return bool(marked + ended)


def _tell_spawn(execute: Transaction, run: QueuedRun) -> None:
    for statement in spawns.after_change(run.spawn_id) if run.spawn_id else ():
        execute(*statement)


def _delete(execute: Transaction, clause: str, run_id: str, *arguments: Any) -> bool:
    if deleted := execute(f"DELETE FROM perdure_runs WHERE {clause}", run_id, *arguments):
        execute("DELETE FROM perdure_events WHERE run_id = ?", run_id)
    return bool(deleted)
