"""Keeps one Temporal Schedule for each cron that the database says has a tick to come.

A Schedule lists the cron's next ticks in UTC, and never its expression, which Temporal reads
otherwise: it takes a sixth field for the year, wants both day fields to match, and skips or
repeats a time of day when the clocks change. A tick that no Schedule brought is started directly.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from math import inf
from time import monotonic
from typing import NamedTuple

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleCalendarSpec,
    ScheduleListSchedule,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleRange,
    ScheduleSpec,
    ScheduleState,
    ScheduleUpdate,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._model.errors import StorageError
from perdure.worker.ports import NextTick, Timetable
from perdure.worker.temporal.connection import Temporal, TemporalClient
from perdure.worker.temporal.workflow import DECISION, Tick

_LISTED = 20  # ticks in a Schedule. It is written anew when half of them have passed.
_LAST_YEAR = 2100  # of Temporal's calendar
_AT_ONCE = 16
_EVERY, _RELIST = 1.0, 60.0  # seconds between looks at the database, and at Temporal
_LATE, _AGAIN = 2.0, 5.0  # seconds after which a tick is started directly, and then once more


class _Written(NamedTuple):
    """What a Schedule was made from. Its note says so, for the other workers."""

    version: float = -1.0
    renew_at: float = 0.0

    @classmethod
    def parse(cls, listed: ScheduleListSchedule | None) -> _Written:
        note = listed.state.note if listed else None
        with suppress(ValueError, TypeError):
            return cls(*map(float, (note or "").split()))
        return cls()

    def serves(self, cron: NextTick) -> bool:
        return cron.version == self.version and cron.at < self.renew_at


class Schedules:
    def __init__(self, temporal: Temporal, timetable: Timetable) -> None:
        self._client, self._timetable = TemporalClient(temporal, "Crons wait"), timetable
        self._queue, self._prefix = temporal.task_queue, f"{temporal.task_queue}/cron/"
        self._written: dict[str, _Written] = {}  # by cron id
        self._started: dict[str, float] = {}  # late crons, and when to start them again
        self._relist_at = 0.0

    async def keep_reconciled(self) -> None:
        while True:
            with suppress(StorageError):  # the runs that it holds up say so
                await self.reconcile()
            await asyncio.sleep(_EVERY)

    async def reconcile(self) -> None:
        """One pass. What it leaves undone, the next finds again."""
        # Before the database is read, so that a Schedule without a row is not merely newer.
        if monotonic() >= self._relist_at:
            listed = await self._client.call(self._relist)
            self._relist_at = monotonic() + (_RELIST if listed else _AGAIN)
        crons = await ASYNC.blocking(self._timetable.upcoming, inf)
        self._started = {id: at for id, at in self._started.items() if at > monotonic()}
        late = [c for c in crons if c.at < now() - _LATE and c.cron_id not in self._started]
        if not await self._client.each(self._start, late):
            return
        gone = list(self._written.keys() - {cron.cron_id for cron in crons})
        stale = [c for c in crons if not self._written.get(c.cron_id, _Written()).serves(c)]
        # A few at a time, the soonest first, so that the next late tick does not wait for them.
        await self._client.each(self._write, stale[:_AT_ONCE])
        await self._client.each(self._delete, gone[:_AT_ONCE])

    async def _relist(self, client: Client) -> None:
        self._written = {
            one.id.removeprefix(self._prefix): _Written.parse(one.schedule)
            async for one in await client.list_schedules()
            if one.id.startswith(self._prefix)
        }

    async def _start(self, client: Client, cron: NextTick) -> None:
        await client.start_workflow(
            Tick.run,
            cron.cron_id,
            id=f"{self._prefix}{cron.cron_id}-late",
            task_queue=self._queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            task_timeout=DECISION,
        )
        self._started[cron.cron_id] = monotonic() + _AGAIN
        self._written[cron.cron_id] = _Written()  # Temporal may have lost its Schedule

    async def _write(self, client: Client, cron: NextTick) -> None:
        id = self._prefix + cron.cron_id
        ticks = await ASYNC.blocking(self._timetable.ticks, cron.cron_id, _LISTED)
        written = _Written(cron.version, ticks[_LISTED // 2] if len(ticks) == _LISTED else inf)
        moments = (datetime.fromtimestamp(tick, UTC) for tick in ticks if tick > now())
        schedule = Schedule(
            ScheduleActionStartWorkflow(
                Tick.run, cron.cron_id, id=id, task_queue=self._queue, task_timeout=DECISION
            ),
            ScheduleSpec([_only(moment) for moment in moments if moment.year <= _LAST_YEAR]),
            SchedulePolicy(ScheduleOverlapPolicy.ALLOW_ALL),
            ScheduleState(note=" ".join(map(repr, written))),
        )
        try:
            await client.create_schedule(id, schedule)
        except ScheduleAlreadyRunningError:
            await client.get_schedule_handle(id).update(lambda _: ScheduleUpdate(schedule))
        self._written[cron.cron_id] = written

    async def _delete(self, client: Client, cron_id: str) -> None:
        try:
            await client.get_schedule_handle(self._prefix + cron_id).delete()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:  # another worker was first
                raise
        self._written.pop(cron_id, None)


def _only(moment: datetime) -> ScheduleCalendarSpec:
    second, minute, hour, day, month, year = (
        [ScheduleRange(part)] for part in reversed(moment.timetuple()[:6])
    )
    return ScheduleCalendarSpec(second, minute, hour, day, month, year)
