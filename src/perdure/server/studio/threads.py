"""Threads as Studio lists them, and the questions that they wait on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from perdure._core.status import ThreadStatus
from perdure._io.driver import now
from perdure._model import ids
from perdure._model.errors import DamagedRecordError
from perdure._model.records import Saved, ThreadInfo
from perdure._storage.log import RowLog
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
    damage: str | None = None


@dataclass(frozen=True)
class Filter:
    status: str | None = None
    graph: str | None = None
    user: str | None = None
    text: str = ""  # part of the id
    metadata: Mapping[str, str | None] = field(default_factory=dict)  # None for any value


class ThreadRows:
    def __init__(self, log: RowLog) -> None:
        self._log = log
        self._resting_head = lru_cache(4096)(lambda info, newest: self._read_head(info))

    def page(self, cards: Cards, masks: Masks, wanted: Filter, after: Cursor | None) -> Data:
        def rows(info: ThreadInfo) -> list[Data]:
            if wanted.text.lower() not in info.thread_id.lower():
                return []
            if (card := cards(info.thread_id)) is None or not _fits(wanted, info, card):
                return []
            row = self.describe(info, card)
            if wanted.status == "stuck" and not row["stuck"]:
                return []
            return (
                [told(row, masks(info.thread_id))] if _has(row["metadata"], wanted.metadata) else []
            )

        return self._search(wanted.status, after, rows)

    def inbox(self, cards: Cards, guest: str | None, after: Cursor | None) -> Data:
        """Of another's thread, a `guest` sees the questions that name them, and nothing else."""

        def questions(info: ThreadInfo) -> list[Data]:
            card = cards(info.thread_id)
            if card is None and guest is None:
                return []
            row = self.describe(info, card or Card({}))
            waits = [wait for wait in row["waits"] if wait["kind"] in _PERSONAL]
            if card is None:
                waits = [wait for wait in waits if guest in (wait["allowed"] or ())]
            shown = ("thread_id", "graph", "graph_id", *(["owner", "head"] if card else []))
            thread = {key: row[key] for key in shown}
            return [{**wait, "thread": {**thread, "guest": card is None}} for wait in waits]

        return self._search("paused", after, questions)

    def _search(
        self, status: str | None, after: Cursor | None, found_in: Callable[[ThreadInfo], list[Data]]
    ) -> Data:
        found: list[Data] = []
        until, last = monotonic() + _SEARCH, after
        for info in self._threads(status, after):
            if len(found) >= PAGE:
                return {"items": found, "after": last}
            if monotonic() > until and (after is None or info.updated_at < after[0]):
                # With no id in it, since this thread may be another user's.
                return {"items": found, "after": (info.updated_at, LAST)}
            found += found_in(info)
            last = (info.updated_at, info.thread_id)
        return {"items": found, "after": None}

    def _threads(self, status: Any, after: Cursor | None) -> Iterator[ThreadInfo]:
        named = listing.STATUSES if status is None else [status]
        return listing.listed(self._log, _MAY_BE_STUCK if status == "stuck" else named, after)

    def describe(self, info: ThreadInfo, card: Card) -> Data:
        saved, gist, damage = self._head(info)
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
        return {
            **inspection.summary(self._log, info),
            **standing,
            "graph_id": to_data(card.graph_id),
            "metadata": to_data({**((checkpoint and checkpoint.metadata) or {}), **card.metadata}),
            "stuck": next((name for name, holds in troubles.items() if holds), None),
            "damage": to_data(damage),
            "active_at": inspection.moment(active),
            "head": to_data(checkpoint and checkpoint.id),
            "step": checkpoint and checkpoint.step,
            "next": to_data([*{n: 0 for _, n in inspection.tasks_due(saved)}] if saved else []),
            "gist": gist,
        }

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
        return Head(light, to_data(_gist(saved.checkpoint.values)))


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


def _has(metadata: Data, wanted: Mapping[str, str | None]) -> bool:
    """Text from a search box stands for a number or a boolean too."""

    def spellings(value: Any) -> tuple[str | None, ...]:
        return (None, value) if isinstance(value, str) else (None, str(value), str(value).lower())

    return all(key in metadata and text in spellings(metadata[key]) for key, text in wanted.items())


def _gist(values: Mapping[str, Any]) -> str:
    """What the user said last or, without messages, the first text in the state."""
    with suppress(LookupError, TypeError, AttributeError):
        for message in reversed(values["messages"]):
            by_user = message.get("type") == "human" or message.get("role") == "user"
            if by_user and isinstance(message["content"], str):
                return str(message["content"][:_GIST])
    return next((text[:_GIST] for text in values.values() if isinstance(text, str)), "")
