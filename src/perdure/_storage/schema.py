"""Every table, declared once. Creating, deleting, copying and encrypting anew all read this.

A change here needs a step in `migrations`. Each dialect spells the types in braces its own way.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

FORMAT = 2

# The tables of a group are created together, when something first needs them.
Group = Literal["meta", "postgres", "log", "events", "queue", "limits", "server", "store", "cache"]

UNFINISHED = "status IN ('pending', 'running')"  # of a queued run
# The same, for a run that is named: the `||` keeps a planner from an index of all such runs.
AT_WORK = "status || '' IN ('pending', 'running')"
AWAITS_QUEUE = "(queued_for IS NOT NULL OR start_error IS NOT NULL)"  # of a thread
READY = "status = 'pending' AND due_at = 0"
# Two values of a run's `due_at`. A parked run is due again when its thread is, or has been used.
# One that is held back is a child, which waits for its turn among its siblings.
PARKED, HELD_BACK = 1e18, 2e18
DELAYED = f"status = 'pending' AND due_at > 0 AND due_at < {PARKED}"
KEEPS_REQUEST = f"request IS NOT NULL AND NOT {UNFINISHED}"


class Table(NamedTuple):
    name: str
    group: Group
    columns: str
    indexes: Mapping[str, str] = {}  # by the end of their names
    serial: str | None = None  # the column that the database numbers
    key: tuple[str, ...] = ()  # given where it has `sealed` columns
    sealed: tuple[str, ...] = ()  # beside the records of the log and the store
    of_thread: str | None = None  # picks the rows that are deleted with a thread, given its id
    options: str = ""

    def statements(self) -> Iterator[str]:
        yield f"CREATE TABLE IF NOT EXISTS {self.name} ({self.columns}){self.options}"
        for name, on in self.indexes.items():
            yield f"CREATE INDEX IF NOT EXISTS {self.name}_{name} ON {self.name} {on}"


_BY_ID = "thread_id = ?"
BY_THREAD_KEY = "thread = (SELECT key FROM perdure_threads WHERE thread_id = ?)"

_DECLARED = (
    Table("perdure_meta", "meta", "key TEXT PRIMARY KEY, value TEXT NOT NULL"),
    Table(
        "perdure_receipts",
        "postgres",
        "book BIGINT PRIMARY KEY, number BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL, runs BIGINT[]",
    ),
    Table(
        "perdure_processes",
        "postgres",
        """id BIGINT PRIMARY KEY, seen_at TIMESTAMPTZ NOT NULL, lease INTERVAL NOT NULL,
        ended BIGINT[] NOT NULL""",
    ),
    Table(
        "perdure_threads",
        "log",
        # What a run writes; then what the queue does; then what `catalog` does.
        """key {serial}, thread_id {text} NOT NULL UNIQUE, token BIGINT NOT NULL,
        status TEXT NOT NULL, graph TEXT NOT NULL, created_at {real} NOT NULL,
        updated_at {real} NOT NULL, context {blob}, error {blob}, owner TEXT, settings {blob},
        spending {blob}, wake_at {real}, crashes INTEGER NOT NULL,
        cancelling INTEGER NOT NULL DEFAULT 0,
        queued_for {real}, queue_revision BIGINT NOT NULL DEFAULT 0, start_error {blob},
        served_as TEXT, metadata {blob}, revision BIGINT NOT NULL DEFAULT 0, touched_at {real},
        temporary INTEGER NOT NULL DEFAULT 0, ttl {real}, expiry TEXT, expires_at {real},
        parent {text}, asked_at {real}, events BIGINT NOT NULL DEFAULT 0,
        events_owed_since {real}""",
        {
            "recent": "(status, updated_at, thread_id)",
            "created": "(created_at, thread_id) WHERE temporary = 0",
            "children": "(parent, thread_id) WHERE parent IS NOT NULL",
            "due": "(graph, wake_at) WHERE wake_at IS NOT NULL",
            "owned": "(owner) WHERE owner IS NOT NULL",
            "queued": f"(updated_at, thread_id) WHERE {AWAITS_QUEUE}",
            "expiring": "(expires_at) WHERE expires_at IS NOT NULL",
        },
        serial="key",
        key=("thread_id",),
        sealed=("metadata", "start_error"),
    ),
    Table(
        "perdure_checkpoints",
        "log",
        """thread BIGINT NOT NULL, ns {text} NOT NULL, id {text} NOT NULL, parent {text},
        base {text} NOT NULL, source TEXT NOT NULL, long_ns {text}, body {blob} NOT NULL,
        PRIMARY KEY (thread, ns, id)""",
        of_thread=BY_THREAD_KEY,
    ),
    Table(
        "perdure_tasks",
        "log",
        """thread BIGINT NOT NULL, ns {text} NOT NULL, checkpoint {text} NOT NULL,
        key {text} NOT NULL, long_key TEXT, body {blob} NOT NULL,
        PRIMARY KEY (thread, ns, checkpoint, key)""",
        of_thread=BY_THREAD_KEY,
    ),
    Table(
        "perdure_signals",
        "log",
        # A write that takes a signal may be repeated, so no later signal may have its number.
        """number {never_reused}, thread_id {text} NOT NULL, name {text} NOT NULL, long_name TEXT,
        body {blob} NOT NULL""",
        {"queue": "(thread_id, name, number)"},
        serial="number",
        of_thread=_BY_ID,
    ),
    Table(
        "perdure_signal_keys",
        "log",
        "thread_id {text} NOT NULL, digest {text} NOT NULL, PRIMARY KEY (thread_id, digest)",
        of_thread=_BY_ID,
    ),
    Table(
        "perdure_labels",
        "queue",
        "label {text} NOT NULL, thread_id {text} NOT NULL, PRIMARY KEY (label, thread_id)",
        {"thread": "(thread_id)"},
        of_thread=_BY_ID,
    ),
    Table(
        "perdure_events",
        "events",
        # `last` numbers a row's last event in its run, and `upto` in its thread.
        """run_id {text} NOT NULL, last BIGINT NOT NULL, body {blob} NOT NULL, thread_id {text},
        upto BIGINT, forget_at {real}, PRIMARY KEY (run_id, last)""",
        {"thread": "(thread_id, upto)", "old": "(forget_at) WHERE forget_at IS NOT NULL"},
        key=("run_id", "last"),
        sealed=("body",),
        of_thread=_BY_ID,
    ),
    Table(
        "perdure_runs",
        "queue",
        # A thread's followers go by the numbers of its runs.
        """number {never_reused}, run_id {text} NOT NULL UNIQUE, thread_id {text} NOT NULL,
        assistant_id TEXT NOT NULL, graph_id TEXT NOT NULL, strategy TEXT NOT NULL,
        created_at {real} NOT NULL, updated_at {real} NOT NULL, due_at {real} NOT NULL,
        status TEXT NOT NULL, attempts INTEGER NOT NULL DEFAULT 0, holder BIGINT, cancel TEXT,
        shown {blob} NOT NULL, request {blob}, error {blob}, output {blob}, forget_at {real},
        hook {blob}, hook_at {real}, hook_tries INTEGER NOT NULL DEFAULT 0, user_id TEXT,
        applied INTEGER, bound_to TEXT, patience INTEGER NOT NULL DEFAULT 0, identity TEXT,
        turn BIGINT NOT NULL DEFAULT 0, checkpoint TEXT, spawn_id {text}, place INTEGER,
        spent TEXT, reserved_at {real}""",
        {
            "thread": "(thread_id, number)",
            "open": f"(thread_id, number) WHERE {UNFINISHED}",
            "share": f"(user_id) WHERE {UNFINISHED} AND assistant_id <> ''",
            "ready": f"(graph_id, turn, number) WHERE {READY}",
            "turns": f"(graph_id, coalesce(user_id, ''), turn) WHERE {READY}",
            "delayed": f"(due_at) WHERE {DELAYED}",
            "running": "(number) WHERE status = 'running'",
            "spawned": "(spawn_id, place) WHERE spawn_id IS NOT NULL",
            "siblings": f"(spawn_id, due_at, place) WHERE spawn_id IS NOT NULL AND {UNFINISHED}",
            "recent": "(forget_at) WHERE forget_at IS NOT NULL",
            "hooks": "(hook_at) WHERE hook_at IS NOT NULL",
            "sleepers": f"(thread_id) WHERE {KEEPS_REQUEST}",
        },
        serial="number",
        key=("run_id",),
        sealed=("shown", "request", "error", "output", "hook"),
        of_thread=_BY_ID,
    ),
    Table(
        "perdure_spawns",
        "queue",
        """spawn_id {text} PRIMARY KEY, thread_id {text} NOT NULL, digest TEXT NOT NULL,
        total INTEGER NOT NULL, concurrency INTEGER NOT NULL, made INTEGER NOT NULL, halted TEXT,
        retries INTEGER NOT NULL, budget TEXT, steps {real} NOT NULL, tokens {real} NOT NULL,
        cost {real} NOT NULL, seconds {real} NOT NULL""",
        {"thread": "(thread_id)"},
        of_thread=_BY_ID,
    ),
    Table(
        "perdure_limits",
        "limits",
        "key {text} PRIMARY KEY, revision BIGINT NOT NULL, body {blob} NOT NULL, forget_at {real}",
        {"old": "(forget_at) WHERE forget_at IS NOT NULL"},
    ),
    Table(
        "perdure_assistants",
        "server",
        """assistant_id {text} PRIMARY KEY, owner TEXT, version INTEGER NOT NULL,
        created_at {real} NOT NULL, updated_at {real} NOT NULL""",
    ),
    Table(
        "perdure_assistant_versions",
        "server",
        """assistant_id {text} NOT NULL, version INTEGER NOT NULL, created_at {real} NOT NULL,
        body {blob} NOT NULL, PRIMARY KEY (assistant_id, version)""",
        key=("assistant_id", "version"),
        sealed=("body",),
    ),
    Table(
        "perdure_crons",
        "server",
        """cron_id {text} PRIMARY KEY, owner TEXT, thread_id {text}, assistant_id {text} NOT NULL,
        created_at {real} NOT NULL, updated_at {real} NOT NULL, next_at {real},
        body {blob} NOT NULL""",
        {"due": "(next_at)", "thread": "(thread_id)"},
        key=("cron_id",),
        sealed=("body",),
        of_thread=_BY_ID,
    ),
    Table("perdure_graphs", "server", "graph_id {text} PRIMARY KEY, label TEXT"),
    Table(
        "perdure_items",
        "store",
        """id {serial}, ns {text} NOT NULL, key {text} NOT NULL, created_at BIGINT NOT NULL,
        updated_at BIGINT NOT NULL, lifetime BIGINT, expires_at BIGINT, body {blob} NOT NULL,
        terms TEXT, UNIQUE (ns, key)""",
        {
            "recent": "(ns, updated_at, expires_at, terms)",
            "opaque": "(terms, ns) WHERE terms IS NULL",
            "expiry": "(expires_at) WHERE expires_at IS NOT NULL",
        },
        serial="id",
    ),
    Table(
        "perdure_terms",
        "store",
        """item BIGINT NOT NULL REFERENCES perdure_items (id) ON DELETE CASCADE,
        term {text} NOT NULL, ns {text} NOT NULL, PRIMARY KEY (item, term)""",
        {"items": "(term, ns, item)"},
        options="{in_key_order}",
    ),
    Table(
        "perdure_vectors",
        "store",
        """item BIGINT NOT NULL REFERENCES perdure_items (id) ON DELETE CASCADE,
        n INTEGER NOT NULL, embedding {vector} NOT NULL, PRIMARY KEY (item, n)""",
    ),
    # Only SQLite fills this one; see `stores/sketches.py`.
    Table(
        "perdure_sketches", "store", "item {serial}, dims INTEGER NOT NULL, body {blob} NOT NULL"
    ),
    Table(
        "perdure_cache",
        "cache",
        """ns {text} NOT NULL, key {text} NOT NULL, expires_at {real}, encoding TEXT NOT NULL,
        body {blob} NOT NULL, PRIMARY KEY (ns, key)""",
        {"expiry": "(expires_at)"},
    ),
)
TABLES = {table.name: table for table in _DECLARED}
