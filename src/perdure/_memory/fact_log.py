"""One user's entries in a store. Nothing here can name another user."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial, wraps
from hashlib import sha256
from typing import Any, TypeVar, cast
from uuid import uuid4

from perdure._api.effects import effect_key
from perdure._drive import outside
from perdure._drive.scope import running_scope
from perdure._io import forks
from perdure._io.driver import CLOCK
from perdure._memory import ranking
from perdure._memory.facts import Entry, Fact, Moment, Span, folded, moment, timeline
from perdure._model.crossings import Crossing, Make
from perdure._model.ids import digest
from perdure._model.numbers import whole_number
from perdure._model.ports import IO, either
from perdure._storage.stores.items import GetOp, PutOp, SearchOp
from perdure._storage.stores.vectors import Index

M = TypeVar("M", bound=Callable[..., Awaitable[Any]])

_ALL = 2**31 - 1  # in one read, since pages shift while others write
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_lock = threading.RLock()
forks.register(sys.modules[__name__], "_lock")
_last_order = 0


def _crossing(method: M) -> M:
    """A call of a task's that is recorded and replayed whole, with its clock and its embedder."""

    @wraps(method)
    async def crossing(self: FactLog, *arguments: Any) -> Any:
        make = partial(method, self, *arguments)
        return await crossed(self.io, method.__name__, [self.user_id, *arguments], make)

    return cast(M, crossing)


async def crossed(io: IO, name: str, arguments: list[Any], make: Make) -> Any:
    if (scope := outside.watched_scope()) is None:
        return await make()
    asked = Crossing("store", f"memory.{name}", outside.as_request(arguments))
    return await outside.cross(scope, io, asked, make)


class FactLog:
    def __init__(self, io: IO, store: Any, index: Index | None, user_id: str) -> None:
        self.io, self.store, self.index, self.user_id = io, store, index, user_id
        # Of one length and alphabet, so that no user's label is a prefix or pattern of another's.
        label = sha256(user_id.encode("utf-8", "surrogatepass")).hexdigest()
        self.namespace = ("perdure-memory", label)

    async def _batch(self, *ops: Any) -> Any:
        return await either(self.io, self.store.batch, self.store.abatch, ops)

    async def _items(self) -> Any:
        return (await self._batch(SearchOp(self.namespace, limit=_ALL, refresh_ttl=False)))[0]

    async def entries(self) -> list[Entry]:
        entries = (Entry.read(item.value) for item in await self._items())
        return sorted(entries, key=lambda entry: (entry.recorded_at, entry.order))

    @_crossing
    async def remember(self, fact: Fact, replaces: bool) -> Fact:
        if fact.user_id not in (None, self.user_id):
            raise PermissionError(
                f"This fact is user {fact.user_id!r}'s, and cannot go into the memory of "
                f"{self.user_id!r}. Make a new Fact, without user_id."
            )
        id = _entry_id(self.user_id, fact.to_dict(), replaces)
        if (stored := await self._stored(id)) is not None:
            return stored
        start = fact.valid_from or _now()
        if fact.valid_until is not None and fact.valid_until <= start:
            raise ValueError(
                f"valid_until ({fact.valid_until}) must come after valid_from ({start}), which "
                "by default is now. Give a fact of the past its valid_from too."
            )
        vector = None
        if self.index is not None:
            vector = ranking.packed((await ranking.embedded(self.io, self.index, [str(fact)]))[0])
        return await self._append(replace(fact, id=id, valid_from=start), replaces, [], vector)

    @_crossing
    async def retract(self, fact: Fact | str, valid_until: Moment | None) -> None:
        wanted, end = (
            fact.id if isinstance(fact, Fact) else fact,
            moment("valid_until", valid_until),
        )
        id, entries = _entry_id(self.user_id, wanted, end), await self.entries()
        named = next((entry for entry in entries if entry.id == wanted), None)
        if named is None or named.retracts:
            raise LookupError(
                f"User {self.user_id!r} has no fact with the id {wanted!r:.100}. Pass one that "
                "remember or recall_facts returned."
            )
        if all(entry.id != id for entry in entries):
            groups = ([entry.id for entry in span.entries] for span in timeline(entries))
            ids = next((group for group in groups if wanted in group), [named.id])
            await self._append(replace(named.fact, id=id, valid_until=end), False, ids, None)

    async def _stored(self, id: str) -> Fact | None:
        (item,) = await self._batch(GetOp(self.namespace, id, refresh_ttl=False))
        return None if item is None else Entry.read(item.value).fact

    async def _append(
        self, fact: Fact, replaces: bool, retracts: list[str], vector: str | None
    ) -> Fact:
        fact = replace(fact, user_id=self.user_id, recorded_at=_now())
        value = {"fact": fact.to_dict(), "order": _order(), "vector": vector}
        value |= {"replaces": replaces, "retracts": retracts}
        await self._batch(PutOp(self.namespace, str(fact.id), value, index=False, ttl=None))
        return fact

    @_crossing
    async def recall(
        self, query: str, valid_at: Moment | None, known_at: Moment | None, limit: int | None
    ) -> list[Fact]:
        if not isinstance(query, str):
            raise TypeError(f'The query must be text, or "" for all facts, not {query!r:.100}.')
        limit = None if limit is None else whole_number("limit", limit, 0)
        known, valid = moment("known_at", known_at), moment("valid_at", valid_at)
        spans = timeline(await self.entries(), known)
        when = valid or known or _now()
        found = [span for span in reversed(spans) if span.holds_at(when)]
        if query.strip() and found and self.index is not None:
            found = await ranking.by_meaning(self.io, self.index, query, found)
        elif query.strip():
            found = ranking.by_keyword(query, found)
        return [span.fact for span in found[:limit]]

    @_crossing
    async def history(
        self, subject: str | None, predicate: str | None, known_at: Moment | None
    ) -> list[Fact]:
        def wanted(span: Span) -> bool:
            fact = span.entries[0].fact
            pairs = ((subject, fact.subject), (predicate, fact.predicate))
            return all(given is None or folded(given) == folded(own) for given, own in pairs)

        spans = timeline(await self.entries(), moment("known_at", known_at))
        return [span.fact for span in spans if wanted(span)]

    async def erase(self) -> int:
        items = await self._items()
        await self._batch(*(PutOp(self.namespace, item.key, None) for item in items))
        return len(items)


def _entry_id(*said: Any) -> str:
    """Inside a task, the same for the same call each time that the task runs."""
    if (scope := running_scope()) is None:
        return uuid4().hex
    content, calls = digest(ascii(said)), scope.per_attempt(__name__, lambda *_: Counter())
    with _lock:
        calls[content] += 1
        number = calls[content]
    return digest(f"{effect_key()}/{content}/{number}")


def _now() -> datetime:
    return _EPOCH + timedelta(microseconds=CLOCK.get().time_ns() // 1000)


def _order() -> int:
    """Rises with each call, even while the clock stands still."""
    global _last_order
    with _lock:
        _last_order = max(_last_order + 1, time.time_ns() // 1000)
        return _last_order
