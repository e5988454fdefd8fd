"""What `db=`, `store=` and `memory=` mean to an agent or a workflow."""

from __future__ import annotations

import os
from typing import Any

from perdure._api.calls import lend_key
from perdure._memory.memory import Memory
from perdure._storage.savers import InMemorySaver, connect


class Persistence:
    """`memory`, if there is one, is on `store`, so that `runtime.memory` has the same facts."""

    def __init__(self, db: Any, store: Any, memory: Any) -> None:
        _check(db, store, memory)
        self._opened: list[Any] = []
        self.saver: Any = InMemorySaver() if db is None else db
        if _is_address(db):
            self.saver = connect(db)
            self._opened.append(self.saver)
        self.memory: Memory | None = None
        if memory is True:
            self.memory = Memory(self.saver if store is None else store)
        elif isinstance(memory, Memory):
            self.memory = memory
        elif memory not in (None, False):
            self.memory = Memory(memory)
            self._opened.append(self.memory)
        if self.memory and all(self.saver is not known for known in self.memory._savers):
            self.memory._savers.append(self.saver)  # for `export` and `forget`
        self.store = self.memory.store if self.memory else store
        lend_key(self.saver, self.store)

    def close(self) -> None:
        for opened in self._opened:
            opened.close()


def _is_address(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _check(db: Any, store: Any, memory: Any) -> None:
    if not (db is None or _is_address(db) or (hasattr(type(db), "_as_log") and db._as_log())):
        raise TypeError(
            "db must be a file path, a postgresql:// URL or one of Perdure's savers, which know "
            f"who owns a session, not {db!r:.100}."
        )
    if store is None:
        return
    if not hasattr(store, "list_namespaces"):
        raise TypeError(f"store must be a store, such as SqliteStore(path), not {store!r:.100}.")
    if not isinstance(memory, bool | None) and getattr(memory, "store", memory) is not store:
        raise ValueError(
            "Facts are kept in the store, and `memory` has another one than `store`. Pass "
            "memory=True or memory=Memory(store), or leave `store` out to use the memory's."
        )
