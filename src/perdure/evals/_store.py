"""A trial's own store."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from perdure._model.ports import Storable
from perdure._storage import contexts
from perdure._storage.codec.thaw import Thawer
from perdure._storage.log import RowLog
from perdure._storage.stores.items import Op, PutOp, Result
from perdure._storage.stores.memory import InMemoryStore
from perdure._storage.tables import ALL

IN_TRIAL_STORE = ContextVar("perdure_in_trial_store", default=False)

_WRITES = "perdure.evals.store"  # the name of the signals


class _Marking:
    """No store itself, so that its methods run before the guard is asked, and not after."""

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        token = IN_TRIAL_STORE.set(True)
        try:
            return self._logged_batch(list(ops))
        finally:
            IN_TRIAL_STORE.reset(token)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, ops)

    def _logged_batch(self, ops: list[Op]) -> list[Result]:
        raise NotImplementedError


class TrialStore(_Marking, InMemoryStore):
    """It begins empty, and searches as `like` does. Making one blocks.

    Its writes are kept as signals to the trial's thread, which nothing takes. So they outlast a
    crash and go with the thread, and no search of a real store in that database finds them.
    """

    def __init__(self, log: RowLog, thread_id: str, graph: Storable, like: Any) -> None:
        index, ttl = getattr(like, "index_config", None), getattr(like, "ttl_config", None)
        super().__init__(index=index, ttl=ttl)
        self._log, self._thread_id, self._graph = log, thread_id, graph
        self._in_order = threading.Lock()
        thawer = Thawer(graph.classes, log.serde)
        for signal in log.tables.signals(thread_id, _WRITES, ALL):
            puts = contexts.load(signal.body, thawer, log.serde)
            InMemoryStore.batch(self, [PutOp(*put) for put in puts])

    def _logged_batch(self, ops: list[Op]) -> list[Result]:
        with self._in_order:
            results = InMemoryStore.batch(self, ops)
            if puts := [list(op) for op in ops if isinstance(op, PutOp)]:
                self._log.send(self._thread_id, self._graph, _WRITES, puts, None)
        return results
