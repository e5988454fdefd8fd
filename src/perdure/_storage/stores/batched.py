"""A base for stores whose client is asynchronous and bound to one event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from perdure._storage.stores.base import BaseStore
from perdure._storage.stores.items import Op, Result


class AsyncBatchedBaseStore(BaseStore):
    """A subclass implements `abatch`. Sync callers reach it on the loop that made the store."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        if asyncio._get_running_loop() is self._loop or not self._loop.is_running():
            raise asyncio.InvalidStateError(
                f"A sync call to {type(self).__name__} would wait for ever, since its event loop "
                "cannot run meanwhile. Await the async method, such as `aget` or `aput`."
            )
        return asyncio.run_coroutine_threadsafe(self.abatch(ops), self._loop).result()
