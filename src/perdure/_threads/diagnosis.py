"""Why a thread is not moving, as JSON data, read without the graph's code."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from perdure._core.answers import in_order
from perdure._io.driver import now
from perdure._model.constants import MODELS, VERSION
from perdure._model.errors import DamagedRecordError
from perdure._model.records import NEVER, PARKED, Answer, Question, Saved, ThreadInfo
from perdure._storage import contexts
from perdure._storage.codec.thaw import Thawer
from perdure._storage.log import RowLog
from perdure._storage.queue.spawns import ChildCounts
from perdure._storage.tables import ThreadRow
from perdure._threads import inspection
from perdure._threads.data import to_data
from perdure._threads.inspection import Data, moment

MAX_SIGNALS = 1000

_LATE = 5.0  # seconds; a worker with room takes a due thread up within one


def explained(log: RowLog, info: ThreadInfo) -> Data:
    """`inspection.detail`, with all that bears on whether and how the thread goes on."""
    saved = inspection.newest(log, info.thread_id)
    metadata = (saved and saved.checkpoint.metadata) or {}
    spent = spending(log, info.thread_id)
    answers, whole = _answers(log, info.thread_id)
    signals = log.tables.signals(info.thread_id, None, MAX_SIGNALS)
    return {
        **inspection.detail(log, info, saved),
        **standing(log, info, saved),
        "version": to_data(metadata.get(VERSION)),
        "models": to_data(spent.get("models") or metadata.get(MODELS) or []),
        "budget": to_data(spent.get("budget")),
        "used": {key: spent[key] for key in ("steps", "tokens", "cost", "seconds") if key in spent},
        "signals": to_data([{"name": s.name, "payload": stored(log, s.body)} for s in signals]),
        "answers": [to_data({**answer._asdict(), "at": moment(answer.at)}) for answer in answers],
        "answers_complete": whole,
    }


def standing(log: RowLog, info: ThreadInfo, saved: Saved | None) -> Data:
    """What the thread waits for, and what a worker would make of it."""
    row, questions = log.tables.thread(info.thread_id), inspection.pending(saved)
    wake_at = None if info.wake_at == NEVER else info.wake_at
    # Cancelling a thread that no run holds only takes its waking time away.
    wakes = any(question.ends_by_itself for question in questions)
    unwoken = info.status == "paused" and info.wake_at is None and wakes
    asked_to_stop = row is not None and row.cancelling and info.status != "done"
    return {
        "owner": to_data(info.owner),
        "waits": [_wait(question) for question in questions],
        "stopped": info.status == "stopped",
        "cancelled": unwoken or asked_to_stop,
        "parked": info.error is not None and info.error.type == PARKED,
        "crashes": info.crashes,
        # A signal, or a worker that drains, makes a thread due from the beginning of time.
        "wake_at": None if wake_at is None else moment(wake_at or info.updated_at),
        "overdue": wake_at is not None and max(wake_at, info.updated_at) < now() - _LATE,
        "due": wake_at is not None and wake_at <= now(),
        "withheld": to_data(withheld(log, row)) if row else [],
        "parent_id": to_data(info.parent),
        "children": child_counts(log, info.thread_id)._asdict(),
    }


def child_counts(log: RowLog, thread_id: str) -> ChildCounts:
    has_any = log.tables.database is not None and log.has_children(thread_id)
    return log.queue.spawns.counts(thread_id) if has_any else ChildCounts()


def spending(log: RowLog, thread_id: str) -> Data:
    row = log.tables.thread(thread_id)
    return dict(stored(log, row.spending if row else None) or {})


def stored(log: RowLog, blob: bytes | None) -> Any:
    """What a column of a thread's or a signal's row holds."""
    with suppress(DamagedRecordError):  # the rest is still worth showing
        return contexts.load(blob, Thawer(None), log.serde)
    return None


def withheld(log: RowLog, row: ThreadRow) -> list[str]:
    keys = (stored(log, row.settings) or {}).get("withheld", ())
    return ["context"] * (row.context == contexts.WITHHELD) + [f"config.{key}" for key in keys]


def _wait(question: Question) -> Data:
    return {
        **inspection.question(question.interrupt),
        "kind": "unknown_outcome" if question.about_effect else question.kind,
        "signal": to_data(question.signal),
        "since": None if question.since is None else moment(question.since),
        "until": None if question.until is None else moment(question.until),
        "over": question.until is not None and question.until <= now(),
        "allowed": to_data(question.allowed),
    }


def _answers(log: RowLog, thread_id: str) -> tuple[list[Answer], bool]:
    """Oldest first, and whether the whole history could be read."""
    reader, whole, found = log.reader(thread_id, None), False, list[Answer]()
    with suppress(DamagedRecordError):
        for one in reader.all_stored(""):  # decoding every state would take long
            if any("receipts" in tree for tree in one.records.values()):
                found += (a for r in reader.thaw(one).records.values() for a in r.receipts)
        whole = True
    return in_order(found), whole
