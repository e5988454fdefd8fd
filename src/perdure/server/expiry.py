"""Removes the threads and store items whose time to live is up."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

from perdure._io.aio import ASYNC
from perdure._io.periodic import every
from perdure._model.errors import ThreadBusyError
from perdure.server.backend import Backend

_THREADS_EVERY = 5.0  # seconds
_BATCH = 500


async def keep_removing(backend: Backend) -> None:
    minutes = (backend.project.store.get("ttl") or {}).get("sweep_interval_minutes") or 5
    await asyncio.gather(
        every(_THREADS_EVERY, "Expiry", partial(ASYNC.blocking, remove_threads, backend)),
        every(60.0 * minutes, "Expiry", partial(ASYNC.blocking, backend.store.sweep_ttl)),
    )


def remove_threads(backend: Backend) -> None:
    for thread in (expired := backend.catalog.expired(_BATCH)):
        with suppress(ThreadBusyError):
            if thread.expiry == "keep_latest":
                backend.saver.prune([thread.thread_id])
                backend.catalog.spare(thread)
            else:
                backend.log.delete(thread.thread_id, "idle")
    if expired:
        backend.log.tables.erase_deleted()
