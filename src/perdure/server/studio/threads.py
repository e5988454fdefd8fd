"""Threads as Studio lists them, and the questions that they wait on."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import chain, dropwhile
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure._core.status import ThreadStatus
from perdure._io.driver import now
from perdure._model import ids
from perdure._model.constants import MISSING
from perdure._model.errors import DamagedRecordError
from perdure._model.records import NOTHING, Saved, ThreadInfo
from perdure._storage.log import RowLog
from perdure._storage.schema import BY_THREAD_KEY
from perdure._storage.tables import LAST, Cursor
from perdure._threads import diagnosis, inspection, listing
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.server.failures import ErrorMask

PAGE = 50
STALLED = 600.0  # seconds in which a running thread has closed no step

_SEARCH = 1.0  # seconds that one page may take to fill
_GIST = 200  # characters
_PERSONAL = ("answer", "unknown_outcome", "budget")  # the waits that only a person ends
_OF_OWNER = ("owner", "updated_at", "cancelled")
_MOST_PARTS = 200  # of a filter
_TURNS = 20  # the newest, whose metadata counts as the thread's
_INPUTS = (
    f"SELECT id FROM perdure_checkpoints WHERE {BY_THREAD_KEY} AND ns = '' AND source = 'input' "
    f"ORDER BY id DESC LIMIT {_TURNS}"
)
_MAY_BE_STUCK: tuple[ThreadStatus, ...] = ("running", "crashed", "paused", "error", "queued")


class Card(NamedTuple):
    """What the server knows of a thread, beside the log."""

    metadata: Mapping[str, Any]
    graph_id: str | None = None  # if it has the graph's code


Masks = Callable[[str], ErrorMask]  # by thread id
Cards = Callable[[str], Card | None]  # by thread id; None for one that the caller may not read


class Head(NamedTuple):
    """A thread's newest checkpoint, without its state."""

    saved: Saved | None
    gist: str = ""
    agents_metadata: Mapping[str, Any] = NOTHING  # which `Agent.run` keeps in the state
    damage: str | None = None


@dataclass(frozen=True)
class Filter:
    status: str | None = None
    graph: str | None = None
    user: str | None = None
    text: str = ""  # part of the id
    metadata: str = ""  # "key=value, key"


class ThreadRows:
    def __init__(self, log: RowLog) -> None:
        self._log = log
        self._resting_head = lru_cache(4096)(lambda info, newest: self._read_head(info))

    def page(self, cards: Cards, masks: Masks, wanted: Filter, after: Cursor | None) -> Data:
        parts = wanted.metadata.split(",")[:_MOST_PARTS] if wanted.metadata else []

        def rows(info: ThreadInfo) -> list[Data]:
            if wanted.text.lower() not in info.thread_id.lower():
                return []
            if (card := cards(info.thread_id)) is None or not _fits(wanted, info, card):
                return []
            if parts and not _has(self.metadata(info, card), parts):
                return []
            row = self.describe(info, card)
            is_wanted = wanted.status != "stuck" or row["stuck"]
            return [told(row, masks(info.thread_id))] if is_wanted else []

        return self._search(wanted.status, after, rows)

    def inbox(self, cards: Cards, guest: str | None, after: Cursor | None) -> Data:
        """Of another's thread, a `guest` sees the questions that name them, and nothing else."""

        def questions(info: ThreadInfo) -> list[Data]:
            card = cards(info.thread_id)
            if card is None and guest is None:
                return []
            row = self.describe(info, card or Card({}))
            waits = [wait for wait in row["waits"] if wait["kind"] in _PERSONAL]
            if row["cancelled"]:  # nobody can answer these, and no worker will end them
                waits = [wait for wait in waits if not wait["over"]]
            if card is None:
                waits = [wait for wait in waits if guest in (wait["allowed"] or ())]
            shown = ("thread_id", "graph", "graph_id", "head", *(_OF_OWNER if card else ()))
            thread = {key: row[key] for key in shown}
            return [{**wait, "thread": {**thread, "guest": card is None}} for wait in waits]

        return self._search("paused", after, questions)

    def behind_limits(self) -> Data:
        """The threads that a limit has paused."""

        def waiters(info: ThreadInfo) -> list[Data]:
            waits = self.describe(info, Card({}))["waits"] if info.wake_at is not None else ()
            thread = {"thread_id": to_data(info.thread_id)}
            limited = (wait for wait in waits if wait["kind"] == "limit")
            return [{**thread, "limit": w["value"]["name"], "until": w["until"]} for w in limited]

        return self._search("paused", None, waiters)

    def _search(
        self, status: Any, after: Cursor | None, found_in: Callable[[ThreadInfo], list[Data]]
    ) -> Data:
        found: list[Data] = []
        until, last = monotonic() + _SEARCH, after
        named = listing.STATUSES if status is None else [status]
        for info in listing.listed(self._log, _MAY_BE_STUCK if status == "stuck" else named, after):
            if len(found) >= PAGE:
                return {"items": found, "after": last}
            if monotonic() > until and (after is None or info.updated_at < after[0]):
                # With no id in it, since this thread may be another user's.
                return {"items": found, "after": (info.updated_at, LAST)}
            found += found_in(info)
            last = (info.updated_at, info.thread_id)
        return {"items": found, "after": None}

    def describe(self, info: ThreadInfo, card: Card) -> Data:
        saved, gist, _, damage = self._head(info)
        standing = diagnosis.standing(self._log, info, saved)
        checkpoint = saved.checkpoint if saved else None
        stepped = (checkpoint.created_at or ids.created_at(checkpoint.id)) if checkpoint else None
        active = max(info.updated_at, datetime.fromisoformat(stepped).timestamp() if stepped else 0)
        troubles = {
            "damaged": damage is not None,
            "crashed": info.status == "crashed",
            "parked": standing["parked"],
            "overdue": standing["overdue"],
            "stalled": info.status == "running" and active < now() - STALLED,
        }
        runs = [] if info.queued_for is None else self._log.queue.unfinished(info.thread_id)
        taken = {id for run in runs for id in run.takes}
        due = inspection.next_nodes(saved) if saved else []
        return {
            **inspection.summary(self._log, info),
            **standing,
            "waits": [wait for wait in standing["waits"] if wait["id"] not in taken],
            "queued": sum(run.attempts == 0 for run in runs),
            "failed_to_start": info.failed_to_start,
            "halted_in": to_data(_halted_in(saved)),
            "graph_id": to_data(card.graph_id),
            "stuck": next((name for name, holds in troubles.items() if holds), None),
            "damage": to_data(damage),
            "active_at": inspection.moment(active),
            "head": to_data(checkpoint and checkpoint.id),
            "step": checkpoint and checkpoint.step + bool(due),  # as the timeline's last row
            "next": to_data(list(dict.fromkeys(due))),
            "gist": gist,
        }

    def metadata(self, info: ThreadInfo, card: Card) -> Data:
        """The thread's own, over that of its runs. An answer or an edit need not repeat a run's."""
        head, reader = self._head(info), self._log.reader(info.thread_id, None)
        found: Data = {}
        for (id,) in reversed(self._log.rows.query(_INPUTS, info.thread_id)):
            for row in self._log.tables.span(info.thread_id, "", id, id):
                with suppress(DamagedRecordError), reader.reading(row):
                    found |= reader.thawer.thaw(reader._body(row).get("metadata")) or {}
        newest = (head.saved and head.saved.checkpoint.metadata) or {}
        return dict(to_data({**found, **newest, **head.agents_metadata, **card.metadata}))

    def _head(self, info: ThreadInfo) -> Head:
        if info.status == "running":
            return self._read_head(info)
        row = self._log.tables.thread(info.thread_id)
        return self._resting_head(info, row and row.run)  # whatever writes takes a new token

    def _read_head(self, info: ThreadInfo) -> Head:
        try:
            saved = inspection.newest(self._log, info.thread_id)
        except DamagedRecordError as error:
            return Head(None, damage=damage_of(self._log, error))
        if saved is None:
            return Head(None)
        records = {key: replace(record, writes=()) for key, record in saved.records.items()}
        light = Saved(replace(saved.checkpoint, values={}), records)
        values = saved.checkpoint.values
        gist = gist_of(values) or gist_of(saved.checkpoint.frontier.input)
        return Head(light, gist, _of_agent(values))


def _halted_in(saved: Saved | None) -> list[str]:
    """The nodes that have failed, and not their neighbours that were only cut short."""
    records = inspection.node_records(saved) if saved else ()
    return list(dict.fromkeys(one.name for one in records if one.error and not one.done))


def _of_agent(values: Mapping[str, Any]) -> Mapping[str, Any]:
    with suppress(LookupError, TypeError, ValueError):
        return dict(values["run_context"]["metadata"])
    return NOTHING


def told(row: Data, mask: ErrorMask) -> Data:
    """A row of `describe`, with as much of its errors as the caller may see."""
    damage = row["damage"] and mask.text(row["damage"])
    return {**row, "error": mask.failure(row["error"]), "damage": damage}


def damage_of(log: RowLog, error: DamagedRecordError) -> str:
    """Where the database is, is not for every caller to know."""
    return str(error).replace(log.tables.where, "the database")


def _fits(wanted: Filter, info: ThreadInfo, card: Card) -> bool:
    graphs, users = (None, info.graph, card.graph_id), (None, info.owner)
    return wanted.graph in graphs and wanted.user in users


def _has(metadata: Data, parts: Sequence[str]) -> bool:
    """`parts` is the filter, cut at its commas, each of which may also belong to a value."""
    if not (parts := list(dropwhile(lambda part: not part.strip(), parts))):
        return True
    key, equals, start = parts[0].partition("=")
    if (value := metadata.get(key.strip(), MISSING)) is MISSING:
        return False
    # Text from a search box stands for a number, a boolean or JSON too.
    spellings = [value] if isinstance(value, str) else [str(value), json.dumps(value)]
    if not equals:
        return _has(metadata, parts[1:])
    ends = (text.count(",") + 1 for text in spellings)
    return any(
        ",".join([start, *parts[1:end]]).strip() in spellings and _has(metadata, parts[end:])
        for end in set(ends)
    )


def gist_of(values: Any) -> str:
    """What the user said last or, without messages, the first text in a state or an input."""
    if not isinstance(values, Mapping):
        return ""
    said = values.get("messages")
    texts = map(_from_user, reversed(said)) if isinstance(said, list) else ()
    others = (value for value in values.values() if isinstance(value, str))
    found = next(filter(None, chain(texts, others)), "")
    return str(to_data(found[:_GIST]))


def _from_user(message: Any) -> str:
    match message:
        case {"type": "human", "content": str(text)} | {"role": "user", "content": str(text)}:
            return text
        case ["user" | "human", str(text)] | str(text):
            return text
    return ""
