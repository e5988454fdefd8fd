"""The edits of a thread's state, for its stream. They come from the log, whoever made them."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import AsyncIterator
from itertools import takewhile

from perdure._model import ids
from perdure._model.errors import UnknownCheckpointError
from perdure._storage.catalog import ThreadEntry
from perdure._storage.log import RowLog
from perdure._storage.queue.runs import QueuedRun
from perdure._threads import inspection
from perdure._threads.plain_json import dumps
from perdure.server import views
from perdure.server.routes.common import Access


def newest(log: RowLog, thread_id: str) -> int:
    """The time in the id of the thread's last checkpoint."""
    return next((ids.ticks_of(entry.id) for entry in inspection.entries(log, thread_id)), 0)


class Edits:
    """`told` is the time in the id of the last checkpoint that needs no telling."""

    def __init__(self, api: Access, told: int) -> None:
        self._api, self.told = api, told
        self._looked: tuple[float, QueuedRun | None] | None = None

    async def untold(self, thread: ThreadEntry, before: QueuedRun | None) -> AsyncIterator[bytes]:
        """The state after each edit, oldest first."""
        if self._looked == (thread.updated_at, before):
            return
        self._looked = (thread.updated_at, before)
        for id in await to_thread(self._find, thread.thread_id, before):
            self.told = ids.ticks_of(id)
            if (data := await self._read(thread, id)) is not None:
                yield data

    def _find(self, thread_id: str, before: QueuedRun | None) -> list[str]:
        entries = inspection.entries(self._api.backend.log, thread_id)
        new = takewhile(lambda entry: ids.ticks_of(entry.id) > self.told, entries)
        edits = sorted(entry.id for entry in new if entry.metadata["source"] == "update")
        end = before and ids.ticks_at(int(before.created_at * 1e9))
        return [id for id in edits if end is None or ids.ticks_of(id) < end]

    async def _read(self, thread: ThreadEntry, id: str) -> bytes | None:
        try:
            shot = await self._api.state(thread, {"checkpoint_id": id})
        except UnknownCheckpointError:  # it has just been pruned
            return None
        state = await to_thread(views.state_json, shot, self._api.mask(thread.thread_id))
        return dumps({"state": state, "thread_id": thread.thread_id})
