"""The queue of runs.

A run is `pending`, then `running` under one worker at a time, and then over. Each claim raises
`attempts`, and whatever the worker writes afterwards names that number, so one that was given up
for dead changes nothing. A thread has one running run at most; the next is its oldest due one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from perdure._io.driver import now
from perdure._storage.served import OPEN
from perdure.server.errors import Refused, not_found
from perdure.server.settings import KEEP_EVENTS, MAX_THREAD_QUEUE
from perdure.server.tables.base import Sql
from perdure.server.tables.threads import TOUCH
from perdure.server.wire import Json

HELD = "run_id = ? AND attempts = ? AND status = 'running'"

_SLEEPS = f"work IS NOT NULL AND NOT {OPEN}"  # it is over, and keeps its order for a waking
_SLEEPERS_LOOK = 60.0  # seconds between looks for those whose thread will not wake after all
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS perdure_runs (
        number {serial}, run_id {text} NOT NULL UNIQUE, thread_id {text} NOT NULL,
        assistant_id TEXT NOT NULL, graph_id TEXT NOT NULL, strategy TEXT NOT NULL,
        created_at {real} NOT NULL, updated_at {real} NOT NULL, due_at {real} NOT NULL,
        status TEXT NOT NULL, attempts INTEGER NOT NULL DEFAULT 0, holder BIGINT, cancel TEXT,
        shown {blob} NOT NULL, work {blob}, error {blob}, output {blob}, forget_at {real},
        hook {blob}, hook_at {real}, hook_tries INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX IF NOT EXISTS perdure_runs_thread ON perdure_runs (thread_id, number)",
    f"""CREATE INDEX IF NOT EXISTS perdure_runs_open
        ON perdure_runs (thread_id, number) WHERE {OPEN}""",
    """CREATE INDEX IF NOT EXISTS perdure_runs_recent
        ON perdure_runs (forget_at) WHERE forget_at IS NOT NULL""",
    """CREATE INDEX IF NOT EXISTS perdure_runs_hooks
        ON perdure_runs (hook_at) WHERE hook_at IS NOT NULL""",
    f"""CREATE INDEX IF NOT EXISTS perdure_runs_sleepers
        ON perdure_runs (thread_id) WHERE {_SLEEPS}""",
    """CREATE TABLE IF NOT EXISTS perdure_events (
        run_id {text} NOT NULL, last BIGINT NOT NULL, body {blob} NOT NULL,
        PRIMARY KEY (run_id, last))""",
)
_SELECT = (
    "SELECT run_id, thread_id, assistant_id, graph_id, strategy, created_at, updated_at, due_at, "
    "status, attempts, holder, cancel, number, forget_at FROM perdure_runs r"
)
_COUNT = f"(SELECT count(*) FROM perdure_runs WHERE {OPEN} {{}})"
_INSERT = (
    "INSERT INTO perdure_runs (run_id, thread_id, assistant_id, graph_id, strategy, created_at, "
    "updated_at, due_at, status, shown, work, hook) SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? "
    f"WHERE {_COUNT.format('AND thread_id = ?')} < ? AND {_COUNT.format('')} < ?"
)
_NEXT = (
    "r.status = 'pending' AND r.due_at <= ? AND NOT EXISTS (SELECT 1 FROM perdure_runs o "
    "WHERE o.thread_id = r.thread_id AND o.status IN ('pending', 'running') "
    "AND (o.status = 'running' OR (o.due_at <= ? AND (o.attempts > r.attempts "
    "OR (o.attempts = r.attempts AND o.number < r.number)))))"
)
_CLAIM = (
    "UPDATE perdure_runs SET status = 'running', attempts = attempts + 1, holder = ?, "
    "updated_at = ? WHERE run_id = ? AND attempts = ? AND status = ? AND NOT EXISTS (SELECT 1 "
    "FROM perdure_runs WHERE thread_id = ? AND status IN ('pending', 'running') "
    "AND status = 'running' AND run_id <> ?)"
)
_END = (
    "UPDATE perdure_runs SET status = ?, updated_at = ?, forget_at = ?, "
    "hook_at = CASE WHEN hook IS NOT NULL THEN updated_at END"
)
_FORGET_ORDER = f"UPDATE perdure_runs SET work = NULL WHERE {_SLEEPS}"
# Its thread was cancelled, or a script took it to its end.
_WAKES_NO_MORE = (
    "NOT EXISTS (SELECT 1 FROM perdure_threads t WHERE t.thread_id = perdure_runs.thread_id "
    "AND (t.wake_at IS NOT NULL OR t.status = 'running')) AND NOT EXISTS (SELECT 1 "
    "FROM perdure_runs o WHERE o.thread_id = perdure_runs.thread_id "
    "AND o.status IN ('pending', 'running'))"
)
_LOCK = "UPDATE perdure_cards SET revision = revision WHERE thread_id = ?"


class Run(NamedTuple):
    run_id: str
    thread_id: str
    assistant_id: str
    graph_id: str
    strategy: str
    created_at: float
    updated_at: float
    due_at: float
    status: str = "pending"
    attempts: int = 0
    holder: int | None = None  # the token of the worker that claimed it last
    cancel: str | None = None  # "interrupt" or "rollback", once that is asked for
    number: int = 0
    forget_at: float | None = None  # when its events and its output go

    @property
    def over(self) -> bool:
        return self.status not in ("pending", "running")


class Ending(NamedTuple):
    status: str
    output: Any = None
    error: Json | None = None
    wakes: bool = False  # its thread will go on by itself, and needs the run's config for that


class Runs:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        self._looked_at = 0.0
        # A thread's followers go by the numbers of its runs, so none may be given out twice.
        serial = "{serial} AUTOINCREMENT" if sql.is_sqlite else "{serial}"
        sql.ensure("perdure_events", [one.replace("{serial}", serial) for one in _SCHEMA])

    def _select(self, clause: str, *arguments: Any) -> list[Run]:
        return list(map(Run._make, self._sql.query(f"{_SELECT} WHERE {clause}", *arguments)))

    def get(self, run_id: str) -> Run | None:
        return next(iter(self._select("run_id = ?", run_id)), None)

    def parts(self, run_id: str, *columns: str) -> list[Any]:
        """Any of its `shown`, `work`, `error`, `output` and `hook`. All None if it is gone."""
        sql = f"SELECT {', '.join(columns)} FROM perdure_runs WHERE run_id = ?"
        row = next(iter(self._sql.query(sql, run_id)), [None] * len(columns))
        return [self._sql.unpack(blob) for blob in row]

    def of_thread(self, thread_id: str, status: str | None, limit: int, offset: int) -> list[Run]:
        clause = "thread_id = ? AND status = coalesce(?, status) ORDER BY number DESC"
        return self._select(f"{clause} LIMIT ? OFFSET ?", thread_id, status, limit, offset)

    def last_failure(self, thread_id: str) -> tuple[str, Json | None]:
        """The id and the error of its last run that failed. A script's run leaves only a thread."""
        sql = "SELECT run_id, error FROM perdure_runs WHERE thread_id = ? AND error IS NOT NULL"
        rows = self._sql.query(f"{sql} ORDER BY number DESC LIMIT 1", thread_id)
        return (rows[0][0], self._sql.unpack(rows[0][1])) if rows else (thread_id, None)

    def after(self, thread_id: str, number: int) -> list[Run]:
        return self._select("thread_id = ? AND number > ? ORDER BY number", thread_id, number)

    def unfinished(self, thread_id: str | None = None) -> list[Run]:
        if thread_id is None:
            return self._select(OPEN)
        return self._select(f"{OPEN} AND thread_id = ? ORDER BY number", thread_id)

    def running(self) -> list[Run]:
        return self._select(f"{OPEN} AND status = 'running'")

    def cancelling(self, holder: int) -> list[Run]:
        return self._select(f"{OPEN} AND cancel IS NOT NULL AND holder = ?", holder)

    def ready(self, graph_ids: list[str], limit: int) -> list[Run]:
        """The next run of each thread that has none running, oldest first."""
        graphs = " OR ".join(["graph_id = ?"] * len(graph_ids)) or "1 = 0"
        # By `created_at`, since an order by the primary key tempts SQLite to read every run.
        clause = f"{OPEN} AND ({graphs}) AND {_NEXT} ORDER BY created_at LIMIT ?"
        return self._select(clause, *graph_ids, at := now(), at, limit)

    def head(self, thread_id: str) -> Run | None:
        """The thread's running run, or its next."""
        clause = f"{OPEN} AND thread_id = ? AND (status = 'running' OR ({_NEXT}))"
        return next(iter(self._select(clause, thread_id, at := now(), at)), None)

    def sleeper(self, thread_id: str) -> Run | None:
        """The run that left the thread waiting."""
        clause = f"thread_id = ? AND {_SLEEPS} ORDER BY number DESC LIMIT 1"
        return next(iter(self._select(clause, thread_id)), None)

    def counts(self) -> dict[str, int]:
        sql = f"SELECT status, count(*) FROM perdure_runs WHERE {OPEN} GROUP BY status"
        return {"pending": 0, "running": 0, **dict(self._sql.query(sql))}

    def insert(
        self, execute: Callable[..., int], run: Run, shown: Json, work: Json, most: int
    ) -> None:
        """Queue `run` as its strategy says. Raises `Refused`, so the transaction is undone."""
        thread_id, at = run.thread_id, now()
        if not execute(TOUCH, at, at, run.graph_id, thread_id):
            raise not_found("Thread", thread_id)
        if run.strategy == "reject":
            sql = f"UPDATE perdure_runs SET cancel = cancel WHERE thread_id = ? AND {OPEN}"
            if execute(f"{sql} AND due_at <= ?", thread_id, at if work.get("wakes") else 1e18):
                raise busy(thread_id)
        elif run.strategy != "enqueue":
            _cancel(execute, "thread_id = ?", thread_id, run.strategy)
        hook = self._sql.pack(work["webhook"]) if work.get("webhook") else None
        blobs = (self._sql.pack(shown), self._sql.pack(work), hook)
        if not execute(_INSERT, *run[:9], *blobs, thread_id, MAX_THREAD_QUEUE, most):
            raise Refused(
                429,
                f"The queue is full: it holds {MAX_THREAD_QUEUE} unfinished runs of one thread, "
                f"and {most} in all. This run was not accepted; send it again later.",
                {"Retry-After": "1"},
            )

    def cancel(self, run: Run, action: str) -> bool:
        """False if the run is over."""

        def work(execute: Callable[..., int]) -> bool:
            execute(_LOCK, run.thread_id)
            return _cancel(execute, "run_id = ?", run.run_id, action)

        return self._sql.atomically(work)

    def claim(self, run: Run, holder: int) -> Run | None:
        """None if the run has changed since it was read."""
        values = (holder, now(), run.run_id, run.attempts, run.status, run.thread_id, run.run_id)

        def work(execute: Callable[..., int]) -> int:
            execute(_LOCK, run.thread_id)
            return execute(_CLAIM, *values)

        claimed = run._replace(status="running", attempts=run.attempts + 1, holder=holder)
        return claimed if self._sql.atomically(work) else None

    def release(self, run: Run) -> None:
        """Put it back, at the front of its thread's queue."""
        sql = f"UPDATE perdure_runs SET status = 'pending', updated_at = ? WHERE {HELD}"
        self._sql.execute(sql, now(), run.run_id, run.attempts)

    def finish(self, run: Run, ending: Ending | None) -> bool:
        """Without an ending, the run is deleted. False if it is not held, or must be deleted."""
        at, held = now(), (run.run_id, run.attempts)
        error, output = (
            None if part is None else self._sql.pack(part)
            for part in ((ending.error, ending.output) if ending else (None, None))
        )

        def work(execute: Callable[..., int]) -> bool:
            execute(TOUCH, at, at, None, run.thread_id)
            if ending is None:
                return _delete(execute, HELD, *held)
            sql = (
                f"{_END}, error = ?, output = ? WHERE {HELD} AND coalesce(cancel, '') <> 'rollback'"
            )
            if not execute(sql, ending.status, at, at + KEEP_EVENTS, error, output, *held):
                return False
            # What may hold credentials is kept only for as long as something needs it.
            sql = _FORGET_ORDER
            if not ending.wakes:
                execute(f"{sql} AND thread_id = ?", run.thread_id)
            elif ending.status != "success":  # it was refused, and an earlier run is the sleeper
                execute(f"{sql} AND run_id = ?", run.run_id)
            else:
                execute(f"{sql} AND thread_id = ? AND run_id <> ?", run.thread_id, run.run_id)
            return True

        return self._sql.atomically(work)

    def delete(self, run_id: str) -> bool:
        """False if it has begun and is not over."""
        clause = f"run_id = ? AND (attempts = 0 OR NOT {OPEN})"
        if deleted := self._sql.atomically(lambda execute: _delete(execute, clause, run_id)):
            self._sql.erase_deleted()
        return deleted

    def forget_old(self) -> None:
        old = "forget_at <= ? AND hook_at IS NULL"

        def work(execute: Callable[..., int]) -> None:
            runs = f"SELECT run_id FROM perdure_runs WHERE {old}"
            execute(f"DELETE FROM perdure_events WHERE run_id IN ({runs})", at)
            execute(f"UPDATE perdure_runs SET output = NULL, forget_at = NULL WHERE {old}", at)

        if self._select(f"{old} LIMIT 1", at := now()):
            self._sql.atomically(work)
        if at >= self._looked_at + _SLEEPERS_LOOK:
            self._looked_at = at
            self._sql.execute(f"{_FORGET_ORDER} AND {_WAKES_NO_MORE}")

    def take_hooks(self, limit: int, lease: float) -> list[tuple[Run, int]]:
        """Runs whose webhook is due, each with the number of this try. Others get it on `lease`."""
        due = "SELECT run_id, hook_tries FROM perdure_runs WHERE hook_at <= ? LIMIT ?"
        take = (
            "UPDATE perdure_runs SET hook_at = ?, hook_tries = hook_tries + 1 "
            "WHERE run_id = ? AND hook_tries = ? AND hook_at IS NOT NULL"
        )
        return [
            (run, tries + 1)
            for run_id, tries in self._sql.query(due, now(), limit)
            if self._sql.execute(take, now() + lease, run_id, tries) and (run := self.get(run_id))
        ]

    def settle_hook(self, run_id: str, again_at: float | None) -> None:
        change = "hook_at = ?" if again_at else "hook_at = ?, hook = NULL"
        self._sql.execute(f"UPDATE perdure_runs SET {change} WHERE run_id = ?", again_at, run_id)


def busy(thread_id: str) -> Refused:
    return Refused(409, f"Thread {thread_id!r} is busy with a run. Wait for it, or cancel it.")


def _cancel(execute: Callable[..., int], clause: str, id: str, action: str) -> bool:
    """A run that has begun is ended by a worker, which knows what it has written."""
    unbegun, at = f"{clause} AND {OPEN} AND attempts = 0", now()
    if action == "rollback":
        ended = execute(f"DELETE FROM perdure_runs WHERE {unbegun}", id)
    else:
        sql = f"{_END}, cancel = ?, work = NULL WHERE {unbegun}"
        ended = execute(sql, "interrupted", at, at + KEEP_EVENTS, action, id)
    sql = "UPDATE perdure_runs SET cancel = CASE WHEN cancel = 'rollback' THEN cancel ELSE ? END"
    return bool(execute(f"{sql} WHERE {clause} AND {OPEN}", action, id) + ended)


def _delete(execute: Callable[..., int], clause: str, run_id: str, *arguments: Any) -> bool:
    if deleted := execute(f"DELETE FROM perdure_runs WHERE {clause}", run_id, *arguments):
        execute("DELETE FROM perdure_events WHERE run_id = ?", run_id)
    return bool(deleted)
