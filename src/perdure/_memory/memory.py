"""`Memory`: the one door to users' facts, which opens for one named user at a time."""

from __future__ import annotations

import os
from copy import copy
from dataclasses import dataclass, field
from dataclasses import replace as changed
from functools import partial
from typing import Any, NamedTuple, Self

from perdure._api.calls import MAX_USER_ID, checked_saver, lend_key
from perdure._api.threads import async_driver
from perdure._drive.outside import STAND_IN
from perdure._drive.scope import running_scope
from perdure._io.sync import SYNC, drive
from perdure._memory import sessions as threads
from perdure._memory.fact_log import FactLog, crossed
from perdure._memory.facts import Fact, Moment, Value, timeline
from perdure._model.errors import ThreadBusyError
from perdure._model.ports import IO
from perdure._storage import savers
from perdure._storage.stores.for_saver import erase_deleted, store_beside
from perdure._storage.stores.items import IndexConfig
from perdure._storage.stores.memory import InMemoryStore
from perdure._storage.stores.vectors import Index


@dataclass(frozen=True)
class MemoryExport:
    user_id: str
    facts: list[Fact]  # as believed now, those that have ended included
    entries: list[dict[str, Any]]  # all that was ever recorded, corrected or not
    sessions: list[dict[str, Any]]
    # What a server keeps for the user.
    crons: list[dict[str, Any]] = field(default_factory=list)
    assistants: list[dict[str, Any]] = field(default_factory=list)  # every version of each
    runs: list[dict[str, Any]] = field(default_factory=list)  # that are unfinished
    items: list[dict[str, Any]] = field(default_factory=list)  # of their part of the store

    def to_dict(self) -> dict[str, Any]:
        """As data that JSON can hold."""
        return {**vars(self), "facts": [fact.to_dict() for fact in self.facts]}


class Forgotten(NamedTuple):
    facts: int  # entries: a fact that was stated twice counts twice
    sessions: int


class Memory:
    """Facts about users. Each call names its `user_id`, unless `for_user` has fixed it.

    `db` is a path, a URL, a saver or a store; by default all is kept in this process. `export`
    and `forget` reach the sessions in that database, in `checkpointer`, and of each agent or
    workflow that was given this memory.
    """

    def __init__(self, db: Any = None, *, embedder: Any = None, checkpointer: Any = None) -> None:
        self._opened = savers.connect(db) if isinstance(db, str | os.PathLike) else None
        db = self._opened or db
        self._savers = [] if checkpointer is None else [checked_saver(checkpointer)]
        if hasattr(db, "list_namespaces"):
            self.store = db
        else:
            self.store = _store_for(db, embedder)
            self._savers += [] if db is None else [db]
        lend_key(checkpointer, self.store)
        embedder = getattr(self.store, "embeddings", None) if embedder is None else embedder
        self._index = None if embedder is None else Index({"embed": embedder})
        self._user: str | None = None
        self._refusal: str | None = None  # why no call can work

    @property
    def user_id(self) -> str | None:
        """The user whom `for_user` bound this memory to."""
        return self._user

    def for_user(self, user_id: str) -> Self:
        """This memory, narrowed to one user for good."""
        narrowed = copy(self)
        narrowed._user, narrowed._opened = self._ledger(SYNC, user_id).user_id, None
        return narrowed

    def _ledger(self, io: IO, user_id: Any) -> FactLog:
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        user = self._user if user_id is None else user_id
        if not isinstance(user, str) or not 0 < len(user) <= MAX_USER_ID:
            raise ValueError(
                f"Say whose memory this is: user_id must be text of 1 to {MAX_USER_ID} characters, "
                f"not {user!r:.100}. The user of agent calls that name none is ANONYMOUS."
            )
        if self._user not in (None, user):
            raise PermissionError(f"This is the memory of {self._user!r}, and not of {user!r}.")
        store = getattr(STAND_IN.get(), "store", self.store)  # a trial has its own
        return FactLog(io, store, self._index, user)

    def remember(
        self,
        subject: Fact | str,
        predicate: str | None = None,
        object: Value | None = None,
        *,
        replace: bool = True,
        user_id: str | None = None,
        **fields: Any,
    ) -> Fact:
        """Record a `Fact`, or one made of these arguments, and return it as it was stored.

        It ends the other objects of its subject and predicate, unless `replace` is False.
        """
        fact = _fact(subject, predicate, object, fields)
        return drive(self._ledger(SYNC, user_id).remember(fact, replace))

    async def aremember(
        self,
        subject: Fact | str,
        predicate: str | None = None,
        object: Value | None = None,
        *,
        replace: bool = True,
        user_id: str | None = None,
        **fields: Any,
    ) -> Fact:
        """Record a `Fact`, or one made of these arguments, and return it as it was stored.

        The async form of `remember`.
        """
        fact = _fact(subject, predicate, object, fields)
        return await self._ledger(async_driver(), user_id).remember(fact, replace)

    def recall_facts(
        self,
        query: str = "",
        *,
        valid_at: Moment | None = None,
        known_at: Moment | None = None,
        limit: int | None = 10,
        user_id: str | None = None,
    ) -> list[Fact]:
        """The facts that held at `valid_at`, as believed at `known_at`, the best match first.

        `known_at` is by default now, and `valid_at` is by default `known_at`.
        """
        return drive(self._ledger(SYNC, user_id).recall(query, valid_at, known_at, limit))

    async def arecall_facts(
        self,
        query: str = "",
        *,
        valid_at: Moment | None = None,
        known_at: Moment | None = None,
        limit: int | None = 10,
        user_id: str | None = None,
    ) -> list[Fact]:
        """The facts that held at `valid_at`, as believed at `known_at`, the best match first.

        The async form of `recall_facts`.
        """
        return await self._ledger(async_driver(), user_id).recall(query, valid_at, known_at, limit)

    def history(
        self,
        subject: str | None = None,
        predicate: str | None = None,
        *,
        known_at: Moment | None = None,
        user_id: str | None = None,
    ) -> list[Fact]:
        """Past, present and future facts, in order of `valid_from`."""
        return drive(self._ledger(SYNC, user_id).history(subject, predicate, known_at))

    async def ahistory(
        self,
        subject: str | None = None,
        predicate: str | None = None,
        *,
        known_at: Moment | None = None,
        user_id: str | None = None,
    ) -> list[Fact]:
        """Past, present and future facts, in order of `valid_from`. The async form of `history`."""
        return await self._ledger(async_driver(), user_id).history(subject, predicate, known_at)

    def retract(
        self, fact: Fact | str, *, valid_until: Moment | None = None, user_id: str | None = None
    ) -> None:
        """Record that a fact, or the one with this id, never held, or only until `valid_until`."""
        drive(self._ledger(SYNC, user_id).retract(fact, valid_until))

    async def aretract(
        self, fact: Fact | str, *, valid_until: Moment | None = None, user_id: str | None = None
    ) -> None:
        """Record that a fact, or the one with this id, never held, or only until `valid_until`.

        The async form of `retract`.
        """
        await self._ledger(async_driver(), user_id).retract(fact, valid_until)

    def export(self, *, sessions: bool = True, user_id: str | None = None) -> MemoryExport:
        """The user's facts, the newest state of each session, and what a server keeps for them."""
        return drive(self._export(self._ledger(SYNC, user_id), sessions))

    async def aexport(self, *, sessions: bool = True, user_id: str | None = None) -> MemoryExport:
        """The user's facts, the newest state of each session, and what a server keeps for them.

        The async form of `export`.
        """
        return await self._export(self._ledger(async_driver(), user_id), sessions)

    async def _export(self, ledger: FactLog, sessions: bool) -> MemoryExport:
        make = partial(self._export_now, ledger, sessions)
        return await crossed(ledger.io, "export", [ledger.user_id], make)  # type: ignore[no-any-return]

    async def _export_now(self, ledger: FactLog, sessions: bool) -> MemoryExport:
        entries, user = await ledger.entries(), ledger.user_id
        searched = self._savers if sessions else []
        found = await ledger.io.blocking(threads.exported, searched, user)
        served = await ledger.io.blocking(threads.exported_by_servers, searched, user)
        facts = [span.fact for span in timeline(entries)]
        return MemoryExport(user, facts, [entry.to_dict() for entry in entries], found, **served)

    def forget(self, *, sessions: bool = True, user_id: str | None = None) -> Forgotten:
        """Delete the user's facts and sessions, their history, and what a server keeps for them.

        If a session is running, the rest is deleted and `ThreadBusyError` names it. The session
        that this is called from stays.
        """
        return drive(self._forget(self._ledger(SYNC, user_id), sessions))

    async def aforget(self, *, sessions: bool = True, user_id: str | None = None) -> Forgotten:
        """Delete the user's facts and sessions, their history, and what a server keeps for them.

        The async form of `forget`.
        """
        return await self._forget(self._ledger(async_driver(), user_id), sessions)

    async def _forget(self, ledger: FactLog, sessions: bool) -> Forgotten:
        make = partial(self._forget_now, ledger, sessions)
        return await crossed(ledger.io, "forget", [ledger.user_id], make)  # type: ignore[no-any-return]

    async def _forget_now(self, ledger: FactLog, sessions: bool) -> Forgotten:
        user, scope = ledger.user_id, running_scope()
        own = scope.run.root.journal.thread_id if scope and scope.run.root.journal else None
        # Sessions first, since one that went on could remember more.
        doomed = self._savers if sessions else []
        deleted, busy = await ledger.io.blocking(threads.delete, doomed, user, own)
        facts = await ledger.erase()
        await ledger.io.blocking(erase_deleted, [self.store, *doomed])
        if busy:
            raise ThreadBusyError(
                f"The facts and idle sessions of {user!r} are deleted, but {busy!r:.300} are "
                "running. Cancel them or let them end, and call forget again."
            )
        return Forgotten(facts, deleted)

    def close(self) -> None:
        """Close the database, if this memory opened it."""
        if self._opened is not None:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def _fact(subject: Any, predicate: Any, object: Any, fields: dict[str, Any]) -> Fact:
    if not isinstance(subject, Fact):
        return Fact(subject, predicate, object, **fields)
    if predicate is not None or object is not None:
        raise TypeError("Pass remember a Fact, or a subject, a predicate and an object; not both.")
    return changed(subject, **fields)


def _store_for(saver: Any, embedder: Any) -> Any:
    """A store in the saver's database. It has the embedder too, for `runtime.memory` to find."""
    index: IndexConfig | None = None if embedder is None else {"embed": embedder}
    if saver is None or isinstance(saver, savers.InMemorySaver):
        return InMemoryStore(index=index)
    if not (isinstance(saver, savers.Saver) and hasattr(saver, "_database")):
        raise TypeError(
            f"Memory needs a path, a URL, a store or one of Perdure's savers, not {saver!r:.100}."
        )
    if isinstance(saver, savers.SqliteSaver | savers.AsyncSqliteSaver):
        return store_beside(saver, index=index)
    store = store_beside(saver)  # with an index it would need pgvector
    store.embeddings = Index(index).embeddings if index else None
    return store


def memory_of_run(store: Any, user_id: str | None) -> Memory:
    """`runtime.memory`. If it cannot work, its calls say why; looking at it never raises."""
    scope = running_scope()
    memory = Memory(store, checkpointer=scope.run.root.setup.saver if scope else None)
    memory._user = user_id
    if store is None:
        memory._refusal = (
            "runtime.memory needs a store. Compile the graph with store=..., or give the agent "
            "or workflow memory=True."
        )
    elif user_id is None:
        memory._refusal = "runtime.memory needs a user. Call the graph with user_id=..."
    return memory
