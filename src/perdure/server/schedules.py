"""When a cron ticks, and what a tick does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from perdure._io.driver import now
from perdure._model.errors import QueueFullError, StorageError, ThreadBusyError, UnknownThreadError
from perdure._threads.submitting import submit
from perdure.server.errors import Refused
from perdure.server.failures import logger
from perdure.server.tables.crons import Cron
from perdure.server.wire import Json
from perdure.worker.ports import NextTick

if TYPE_CHECKING:
    from perdure.server.backend import Backend

_NAMED = {
    "@hourly": "0 * * * *",
    **dict.fromkeys(("@daily", "@midnight"), "0 0 * * *"),
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    **dict.fromkeys(("@yearly", "@annually"), "0 0 1 1 *"),
}


def next_tick(body: Json, after: float) -> float | None:
    """None if the cron is disabled or has ended. Raises 422 for a schedule that is none."""
    from cronsim import CronSim, CronSimError

    schedule, name = body["schedule"], body.get("timezone") or "UTC"
    try:
        zone = ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise Refused(422, f"{name!r:.100} is no time zone. Name one like Europe/Paris.") from None
    fields = (_NAMED.get(schedule.strip().lower()) or schedule).replace("?", "*")
    try:
        ticks = (one.timestamp() for one in CronSim(fields, datetime.fromtimestamp(after, zone)))
        # In an hour that the clocks repeat, it begins with times of day that have had their turn.
        tick = next(tick for tick in ticks if tick > after)
    except (CronSimError, StopIteration, ValueError, OverflowError) as error:
        raise Refused(
            422,
            f"{schedule!r:.100} is no schedule: {str(error) or 'it never comes'}. Give minute, "
            "hour, day, month and weekday, as in '30 9 * * 1-5', or a name such as '@daily'.",
        ) from None
    ended = body.get("end_time") is not None and tick > body["end_time"]
    return tick if body["enabled"] and not ended else None


class CronTimetable:
    """The worker's `Timetable`, on the table of crons."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._faulty: set[str] = set()

    def upcoming(self, until: float) -> list[NextTick]:
        return list(map(NextTick._make, self._backend.crons.upcoming(until)))

    def ticks(self, cron_id: str, count: int) -> list[float]:
        found: list[float] = []
        with self._apart(cron_id):
            cron = self._backend.crons.get(cron_id)
            at = None if cron is None else cron.next_at
            while cron is not None and at is not None and len(found) < count:
                found.append(at)
                at = next_tick(cron.body, max(now(), at))
        return found

    def fire(self, cron_id: str) -> None:
        with self._apart(cron_id):
            cron = self._backend.crons.get(cron_id)
            if cron is not None and cron.next_at is not None and cron.next_at <= now():
                self._queue_run(cron)
                self._faulty.discard(cron_id)

    def _queue_run(self, cron: Cron) -> None:
        """In the transaction that moves the cron on. Ticks that were missed make no further run."""
        backend = self._backend
        take = partial(backend.crons.take_tick, cron=cron, next_at=next_tick(cron.body, now()))
        order = cron.body["order"]
        metadata = {**cron.body["metadata"], **order["metadata"], "cron_id": cron.cron_id}
        order = {**order, "metadata": metadata, "on_completion": cron.body["on_run_completed"]}
        try:
            if (assistant := backend.assistants.get(cron.assistant_id)) is None:
                raise Refused(404, "Its assistant is gone.")
            draft = backend.draft(assistant, order, cron.thread_id)
            submit(backend.log, [draft], backend.max_queue, only_if=take)
        except (Refused, QueueFullError, ThreadBusyError, UnknownThreadError) as refusal:
            if backend.queue.rows.atomically(take):
                logger.warning("Cron %s skips a tick. %s", cron.cron_id, refusal)

    @contextmanager
    def _apart(self, cron_id: str) -> Iterator[None]:
        """A cron that cannot be read here is logged once, and holds up no other."""
        try:
            yield
        except Exception as error:
            if isinstance(error, StorageError):
                self.upcoming(0.0)  # raises if the fault is the database's
            if cron_id not in self._faulty:
                logger.error("Cron %s cannot tick. %s", cron_id, getattr(error, "detail", error))
            self._faulty.add(cron_id)
