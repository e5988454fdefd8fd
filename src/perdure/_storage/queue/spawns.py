"""The calls of `spawn`. Each child is a thread with one queued run, which lasts to its end.

Whatever ends a child also runs `after_change`, under the lock of its spawn's row. That lets the
next children start, and wakes the parent after the last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from perdure._io.driver import now
from perdure._model.errors import GraphDrained
from perdure._model.records import RunStage
from perdure._storage.batches import HELD
from perdure._storage.live import new_token
from perdure._storage.rows import Rows, Statement, Transaction, marks
from perdure._storage.schema import HELD_BACK, READY, UNFINISHED
from perdure._storage.sql import WAKE

PAGE = 256  # children that are made in one transaction

_OPEN = f"spawn_id = {{}} AND spawn_id IS NOT NULL AND {UNFINISHED}"
_OF_THREAD = "(SELECT max(spawn_id) FROM perdure_runs WHERE thread_id = ?)"
_LOCK = "UPDATE perdure_spawns SET made = made WHERE spawn_id = {}"
_ROOM = (
    "SELECT CASE WHEN halted IS NOT NULL THEN 0 WHEN concurrency >= total THEN total ELSE "
    f"concurrency - (SELECT count(*) FROM perdure_runs WHERE {_OPEN.format('s.spawn_id')} "
    f"AND due_at < {HELD_BACK}) END AS room FROM perdure_spawns s WHERE spawn_id = {{0}}"
)
_ADMIT = (
    "UPDATE perdure_runs SET due_at = 0, updated_at = ?, "
    "turn = coalesce((SELECT min(turn) FROM perdure_runs f "
    f"WHERE {READY} AND f.graph_id = perdure_runs.graph_id), 0) + place % (SELECT concurrency "
    "FROM perdure_spawns s WHERE s.spawn_id = perdure_runs.spawn_id) "
    f"WHERE number IN (SELECT number FROM perdure_runs WHERE {_OPEN.format('{0}')} "
    f"AND due_at = {HELD_BACK} ORDER BY place "
    f"LIMIT (SELECT coalesce(max(room), 0) FROM ({_ROOM}) AS free WHERE room > 0))"
)
_WAKE_PARENT = WAKE.format(
    "(SELECT thread_id FROM perdure_spawns s WHERE spawn_id = {} AND (halted = 'budget' OR "
    "(halted IS NULL AND made = total AND NOT EXISTS "
    f"(SELECT 1 FROM perdure_runs WHERE {_OPEN.format('s.spawn_id')}))))"
)
_OF_PARENT = "spawn_id IN (SELECT spawn_id FROM perdure_spawns WHERE thread_id = ?)"
_IS_HELD = (
    f"UPDATE perdure_threads SET token = token WHERE {HELD.format('?', '?')} AND cancelling = 0"
)
_THREADS = (
    "INSERT INTO perdure_threads (thread_id, token, graph, owner, parent, created_at, updated_at, "
    "status, crashes, queued_for) VALUES "
)
_THREAD = "(?, ?, ?, ?, ?, ?, ?, 'new', 0, 0)"
_RUNS = (
    "INSERT INTO perdure_runs (run_id, thread_id, place, request, due_at, turn, spawn_id, "
    "graph_id, user_id, shown, created_at, updated_at, assistant_id, strategy, status, applied) "
    "VALUES "
)
_RUN = "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, '', 'enqueue', 'pending', 0)"


class Use(NamedTuple):
    """What counts against a budget."""

    steps: float = 0.0
    tokens: float = 0.0
    cost: float = 0.0
    seconds: float = 0.0

    @classmethod
    def parsed(cls, text: str | None) -> Use:
        return cls(*msgspec.json.decode(text or "[]"))


class Spawn(NamedTuple):
    spawn_id: str
    thread_id: str  # of the parent
    digest: str  # of its graph's name and its inputs
    total: int
    concurrency: int
    made: int = 0
    halted: Literal["budget", "cancelled"] | None = None
    retries: int = 0  # of its failed children, by a retry policy
    budget: str | None = None  # what all its children may use between them, as JSON
    used: Use = Use()


class Family(NamedTuple):
    """What the children of a spawn have in common."""

    token: int  # of the parent's run
    graph: str
    user_id: str | None
    shown: bytes
    turn: int  # of the first child


class ChildCounts(NamedTuple):
    """The children that a thread has spawned. One that was cancelled or deleted has failed."""

    done: int = 0
    failed: int = 0
    waiting: int = 0


class Child(NamedTuple):
    place: int
    status: str
    output: bytes | None
    error: bytes | None


def child_id(spawn_id: str, place: int) -> str:
    """That of its thread, and of its run."""
    return f"{spawn_id}-{place}"


class Spawns:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def get(self, spawn_id: str) -> Spawn | None:
        columns = ", ".join((*Spawn._fields[:-1], *Use._fields))
        found = self._rows.query(
            f"SELECT {columns} FROM perdure_spawns WHERE spawn_id = ?", spawn_id
        )
        return next((Spawn._make([*row[:-4], Use(*row[-4:])]) for row in found), None)

    def is_under_way(self, spawn_id: str) -> bool:
        spawn = self.get(spawn_id)
        goes_on = spawn is not None and spawn.made == spawn.total and not spawn.halted
        return goes_on and self.has_unfinished(spawn_id)

    def has_unfinished(self, spawn_id: str) -> bool:
        sql = f"SELECT 1 FROM perdure_runs WHERE {_OPEN.format('?')} LIMIT 1"
        return bool(self._rows.query(sql, spawn_id))

    def counts(self, thread_id: str) -> ChildCounts:
        sql = (
            f"SELECT status, count(*) FROM perdure_runs WHERE {_OF_PARENT} GROUP BY status "
            "UNION ALL SELECT 'made', CAST(coalesce(sum(made), 0) AS BIGINT) FROM perdure_spawns "
            "WHERE thread_id = ?"
        )
        found = dict(self._rows.query(sql, thread_id, thread_id))
        done, waiting = found.get("success", 0), found.get("pending", 0) + found.get("running", 0)
        return ChildCounts(done, found["made"] - done - waiting, waiting)

    def children(self, spawn_id: str) -> Iterator[Child]:
        """In their order, without those that have been deleted."""
        sql = (
            "SELECT place, status, output, error FROM perdure_runs WHERE spawn_id = ? AND place > ?"
        )
        after = -1
        while page := self._rows.query(f"{sql} ORDER BY place LIMIT {4 * PAGE}", spawn_id, after):
            yield from map(Child._make, page)
            after = page[-1][0]

    def unfinished_threads(self, thread_id: str) -> list[str]:
        sql = f"SELECT thread_id FROM perdure_runs WHERE {_OF_PARENT} AND {UNFINISHED}"
        return [id for (id,) in self._rows.query(sql, thread_id)]

    def have_work(self, graphs: Sequence[str], until: float) -> bool:
        """Whether any child of these graphs runs, is ready to, or wakes by then."""
        named = f"IN ({marks(len(graphs))}) LIMIT 1"
        runs = f"SELECT 1 FROM perdure_runs WHERE spawn_id IS NOT NULL AND {UNFINISHED}"
        threads = "SELECT 1 FROM perdure_threads WHERE parent IS NOT NULL"
        ready: Statement = (f"{runs} AND due_at = 0 AND graph_id {named}", *graphs)
        waking: Statement = (f"{threads} AND wake_at <= ? AND graph {named}", until, *graphs)
        # The runs are read on both sides, since a child may wake or fall asleep in between.
        return any(self._rows.query(*query) for query in (ready, waking, ready))

    def add(self, spawn: Spawn, family: Family, requests: Sequence[bytes]) -> Spawn:
        """Make the next children, and with the first of them the spawn."""
        id, at, made = spawn.spawn_id, now(), spawn.made + len(requests)
        threads: list[Any] = []
        runs: list[Any] = []
        for place, request in enumerate(requests, spawn.made):
            child, is_held = child_id(id, place), spawn.halted or place >= spawn.concurrency
            threads += (child, new_token(), family.graph, family.user_id, spawn.thread_id, at, at)
            runs += (
                child,
                child,
                place,
                request,
                HELD_BACK if is_held else 0.0,
                family.turn + place,
            )
            runs += (id, family.graph, family.user_id, family.shown, at, at)

        def work(execute: Transaction) -> None:
            if not spawn.made:
                execute(
                    f"INSERT INTO perdure_spawns VALUES ({'?, ' * 12}?) ON CONFLICT DO NOTHING",
                    *spawn[:-1],
                    *spawn.used,
                )
            sql = "UPDATE perdure_spawns SET made = ? WHERE spawn_id = ? AND made = ?"
            if not (
                execute(sql, made, id, spawn.made)
                and execute(_IS_HELD, spawn.thread_id, family.token)
            ):
                raise GraphDrained("cancelled")
            execute(_THREADS + ", ".join([_THREAD] * len(requests)), *threads)
            execute(_RUNS + ", ".join([_RUN] * len(requests)), *runs)
            if made > spawn.concurrency:
                execute(_ADMIT.format("?"), now(), id, id)

        self._rows.atomically(work)
        return spawn._replace(made=made)

    def go_on(self, spawn: Spawn, token: int, statuses: Sequence[str]) -> None:
        """With its `retries` and `budget`. The children that ended with `statuses` run again."""
        id, listed = spawn.spawn_id, ", ".join(f"'{status}'" for status in ("", *statuses))
        again = f"spawn_id = ? AND status IN ({listed})"

        def work(execute: Transaction) -> None:
            sql = "UPDATE perdure_spawns SET halted = NULL, retries = ?, budget = ?"
            execute(f"{sql} WHERE spawn_id = ?", spawn.retries, spawn.budget, id)
            if not execute(_IS_HELD, spawn.thread_id, token):
                raise GraphDrained("cancelled")
            execute(
                "UPDATE perdure_threads SET queued_for = 0, queue_revision = queue_revision + 1 "
                f"WHERE thread_id IN (SELECT thread_id FROM perdure_runs WHERE {again})",
                id,
            )
            execute(
                f"UPDATE perdure_runs SET status = 'pending', due_at = {HELD_BACK}, cancel = NULL, "
                "error = NULL, forget_at = NULL, updated_at = ?, "
                f"applied = CASE WHEN applied > 0 THEN ? ELSE 0 END WHERE {again}",
                *(now(), RunStage.AGAIN.value, id),
            )
            execute(_ADMIT.format("?"), now(), id, id)

        self._rows.atomically(work)

    def cancel(self, thread_id: str) -> bool:
        """Halt the thread's spawns, and end the children that have not begun. False if none."""
        unbegun = f"{_OF_PARENT} AND {UNFINISHED} AND attempts = 0"
        has_work = (
            f"EXISTS (SELECT 1 FROM perdure_runs WHERE {_OPEN.format('perdure_spawns.spawn_id')})"
        )
        halt = f"UPDATE perdure_spawns SET halted = 'cancelled' WHERE thread_id = ? AND {has_work}"
        # The rise of the revision keeps a worker that has read one from claiming it.
        withdraw = (
            "UPDATE perdure_threads SET queued_for = NULL, queue_revision = queue_revision + 1 "
            "WHERE status = 'new' "
            f"AND thread_id IN (SELECT thread_id FROM perdure_runs WHERE {unbegun})"
        )
        end = (
            f"UPDATE perdure_runs SET status = 'interrupted', cancel = 'interrupt' WHERE {unbegun}"
        )
        self._rows.execute(halt, thread_id)
        return bool(self._rows.together([(withdraw, thread_id), (end, thread_id)])[-1])


def after_change(spawn_id: str, halts: bool = False, named: str = "?") -> list[Statement]:
    """`named` is the SQL that makes the spawn's id of the argument."""
    halt: list[Statement] = [
        (
            "UPDATE perdure_spawns SET halted = coalesce(halted, 'budget') WHERE spawn_id = ?",
            spawn_id,
        ),
        (
            f"UPDATE perdure_runs SET due_at = {HELD_BACK} WHERE {_OPEN.format('?')} AND {READY}",
            spawn_id,
        ),
    ]
    return [
        *(halt if halts else [(_LOCK.format(named), spawn_id)]),
        (_ADMIT.format(named), now(), spawn_id, spawn_id),
        (_WAKE_PARENT.format(named), spawn_id),
    ]


def after_change_in(thread_id: str) -> list[Statement]:
    """The same, for the spawn that made this thread, if one did."""
    return after_change(thread_id, named=_OF_THREAD)


def leaving(thread_id: str) -> list[tuple[str, Sequence[Any]]]:
    """What comes before the deletion of a thread, which may be a child that is waited for."""
    end = f"UPDATE perdure_runs SET status = 'interrupted' WHERE thread_id = ? AND {UNFINISHED}"
    return [(end, [thread_id]), *((sql, values) for sql, *values in after_change_in(thread_id))]


def counting(spawn_id: str, run_id: str, before: str | None, spent: Use) -> list[Statement]:
    """Add to a spawn what a child has used since it was counted last."""
    as_counted = "run_id = ? AND coalesce(spent, '') = ?"
    sums = ", ".join(f"{name} = {name} + ?" for name in Use._fields)
    add = f"UPDATE perdure_spawns SET {sums} WHERE spawn_id = ?"
    more = [new - old for new, old in zip(spent, Use.parsed(before), strict=True)]
    fence, text = (run_id, before or ""), msgspec.json.encode(list(spent)).decode()
    return [
        (
            f"{add} AND EXISTS (SELECT 1 FROM perdure_runs WHERE {as_counted})",
            *more,
            spawn_id,
            *fence,
        ),
        (f"UPDATE perdure_runs SET spent = ? WHERE {as_counted}", text, *fence),
    ]
