"""Work that is repeated for as long as a worker runs."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from perdure._io.aio import is_set_within
from perdure._model.errors import StorageError

logger = logging.getLogger("perdure.worker")


class Alarm:
    """Cuts a wait on the running event loop short, from any thread."""

    def __init__(self) -> None:
        self._loop, self._rung = asyncio.get_running_loop(), asyncio.Event()
        self._is_ringing = False

    def ring(self) -> None:
        if not self._is_ringing:
            with suppress(RuntimeError):  # the loop has closed
                self._is_ringing = True
                self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, seconds: float | None) -> None:
        """Returns at once if it has rung since the last wait."""
        await is_set_within(self._rung, seconds)
        self._is_ringing = False
        self._rung.clear()


async def every(
    seconds: float, what: str, job: Callable[[], Awaitable[object]], alarm: Alarm | None = None
) -> None:
    """Until cancelled. Of failures in a row, the first is logged."""
    failing, alarm = False, alarm or Alarm()
    while True:
        try:
            await job()
            failing = False
        except Exception as error:
            if not failing:
                known = isinstance(error, StorageError)
                logger.error("%s will be tried again. %s", what, error, exc_info=not known)
            failing = True
        await alarm.wait(seconds)
