"""When a cron ticks, and what a tick does."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from perdure._drive.driver import now
from perdure.server.auth import logger
from perdure.server.errors import Refused
from perdure.server.tables.crons import Cron
from perdure.server.wire import Json

if TYPE_CHECKING:
    from perdure.server.backend import Backend


def next_tick(body: Json, after: float) -> float | None:
    """None if the cron is disabled or has ended. Raises 422 for a schedule that is none."""
    from cronsim import CronSim, CronSimError

    schedule, name = body["schedule"], body.get("timezone") or "UTC"
    try:
        zone = ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise Refused(422, f"{name!r:.100} is no time zone. Name one like Europe/Paris.") from None
    try:
        tick = next(CronSim(schedule, datetime.fromtimestamp(after, zone))).timestamp()
    except (CronSimError, StopIteration, ValueError, OverflowError) as error:
        raise Refused(
            422,
            f"{schedule!r:.100} is no schedule: {str(error) or 'it never comes'}. Give minute, "
            "hour, day, month and weekday, as in '30 9 * * 1-5'.",
        ) from None
    ended = body.get("end_time") is not None and tick > body["end_time"]
    return tick if body["enabled"] and not ended else None


def fire(backend: Backend, cron: Cron) -> None:
    """Queue the run of a cron that is due, in the transaction that moves it to its next tick.

    Ticks that passed while no worker was up make one run between them. It blocks.
    """
    following = next_tick(cron.body, max(now(), cron.next_at or 0))
    take = partial(backend.crons.take_tick, cron=cron, next_at=following)
    order = cron.body["order"]
    metadata = {**cron.body["metadata"], **order["metadata"], "cron_id": cron.cron_id}
    order = {**order, "metadata": metadata, "on_completion": cron.body["on_run_completed"]}
    try:
        if (assistant := backend.assistants.get(cron.assistant_id)) is None:
            raise Refused(404, "Its assistant is gone.")
        backend.enqueue([backend.draft(assistant, order, cron.thread_id)], only_if=take)
    except Refused as refusal:
        if backend.sql.atomically(take):
            logger.warning("Cron %s skips a tick. %s", cron.cron_id, refusal.detail)
