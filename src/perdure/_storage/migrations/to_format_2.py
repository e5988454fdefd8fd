"""From format 1: one row for each thread, a queue that is claimed with it, and no clear secrets.

Every write of the old release to a thread, the queue or an item names the column `run` or `ttl`, or
the table `perdure_cards`. These go, which fences off any process of that release that still runs.
"""

from __future__ import annotations

from perdure._storage.migrations import Session, clear_credentials
from perdure._storage.schema import TABLES, UNFINISHED

_OF_THREADS = (
    *("queued_for {real}", "queue_revision BIGINT NOT NULL DEFAULT 0", "start_error {blob}"),
    *("served_as TEXT", "metadata {blob}", "revision BIGINT NOT NULL DEFAULT 0"),
    *("touched_at {real}", "temporary INTEGER NOT NULL DEFAULT 0", "ttl {real}", "expiry TEXT"),
    *("expires_at {real}", "parent {text}", "asked_at {real}", "events BIGINT NOT NULL DEFAULT 0"),
    "events_owed_since {real}",
)
_OF_RUNS = (
    *("user_id TEXT", "applied INTEGER", "bound_to TEXT", "patience INTEGER NOT NULL DEFAULT 0"),
    *("identity TEXT", "turn BIGINT NOT NULL DEFAULT 0", "checkpoint TEXT", "spawn_id {text}"),
    *("place INTEGER", "spent TEXT", "reserved_at {real}"),
)
_OF_EVENTS = ("thread_id {text}", "upto BIGINT", "forget_at {real}")
_THREADS = (
    "ALTER TABLE perdure_threads RENAME COLUMN run TO token",
    *(f"ALTER TABLE perdure_threads ADD COLUMN {column}" for column in _OF_THREADS),
    *TABLES["perdure_threads"].statements(),
    "UPDATE perdure_threads SET asked_at = updated_at WHERE status = 'paused' AND wake_at IS NULL",
)
_SIGNALS_ON_SQLITE = (
    "DROP INDEX perdure_signals_queue",
    "ALTER TABLE perdure_signals RENAME TO perdure_old_signals",
    *TABLES["perdure_signals"].statements(),
    "INSERT INTO perdure_signals SELECT * FROM perdure_old_signals",
    "DROP TABLE perdure_old_signals",
)
_CARDS = (
    """INSERT INTO perdure_threads
    (thread_id, token, status, graph, created_at, updated_at, crashes)
    SELECT thread_id, 1, 'new', coalesce(graph_id, ''), created_at, created_at, 0
    FROM perdure_cards WHERE true ON CONFLICT (thread_id) DO NOTHING""",
    """UPDATE perdure_threads SET (owner, created_at, served_as, metadata, revision, touched_at,
    temporary, ttl, expiry, expires_at) = (SELECT coalesce(perdure_threads.owner, c.owner),
    c.created_at, c.graph_id, c.metadata, c.revision, c.updated_at, c.temporary, c.ttl, c.expiry,
    c.expires_at FROM perdure_cards c WHERE c.thread_id = perdure_threads.thread_id)
    WHERE thread_id IN (SELECT thread_id FROM perdure_cards)""",
    "DROP TABLE perdure_cards",
)
_RUNS = (
    "ALTER TABLE perdure_runs RENAME COLUMN work TO request",
    *(f"ALTER TABLE perdure_runs ADD COLUMN {column}" for column in _OF_RUNS),
    *TABLES["perdure_runs"].statements(),
    # Only the sealed log knows whether a begun run's input is stored, so `applied` stays open.
    f"""UPDATE perdure_runs SET holder = NULL, applied = CASE WHEN attempts = 0 THEN 0 END,
    user_id = (SELECT owner FROM perdure_threads t WHERE t.thread_id = perdure_runs.thread_id)
    WHERE {UNFINISHED}""",
    f"""UPDATE perdure_threads SET queue_revision = 1, queued_for = (SELECT min(due_at)
    FROM perdure_runs r WHERE r.thread_id = perdure_threads.thread_id AND r.{UNFINISHED})
    WHERE thread_id IN (SELECT thread_id FROM perdure_runs)""",
)
_EVENTS = (
    *(f"ALTER TABLE perdure_events ADD COLUMN {column}" for column in _OF_EVENTS),
    """UPDATE perdure_events SET thread_id =
    (SELECT thread_id FROM perdure_runs r WHERE r.run_id = perdure_events.run_id)""",
    *TABLES["perdure_events"].statements(),
)
_ITEMS = (
    "ALTER TABLE perdure_items RENAME COLUMN ttl TO lifetime",
    "ALTER TABLE perdure_items ADD COLUMN terms TEXT",
    "DROP INDEX perdure_items_recent",
    *TABLES["perdure_items"].statements(),
    *TABLES["perdure_terms"].statements(),
    *TABLES["perdure_sketches"].statements(),
)


def migrate(session: Session) -> None:
    present = session.tables()
    steps = {
        "perdure_threads": _THREADS,
        "perdure_signals": () if session.file is None else _SIGNALS_ON_SQLITE,
        "perdure_cards": _CARDS,
        "perdure_runs": _RUNS,
        "perdure_events": _EVENTS,
        "perdure_items": _ITEMS,
    }
    for table in filter(present.__contains__, steps):
        for sql in steps[table]:
            session.execute(sql, ())
    clear_credentials.migrate(session)
