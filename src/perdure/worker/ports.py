"""What a runner is given: a scheduler that calls it and, perhaps, a server whose work it does."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from perdure._api.graph import AnyGraph

if TYPE_CHECKING:
    from perdure.worker.runner import Runner

# "taken": another run has the thread, or has had it. "refused": this worker cannot go on with it.
# "put off": its next run has to wait, and is not offered until then.
Outcome = Literal["ran", "put off", "taken", "refused", "unreachable"]


class Scheduler(Protocol):
    """What tells a worker which threads to run: the database itself, or Temporal."""

    async def serve(self, runner: Runner, stop: asyncio.Event) -> None:
        """Call `runner.advance` for each thread that is due, until `stop` is set.

        Then return once those calls have ended. If cancelled, cancel them. While the runner has a
        `timetable`, also call its `fire` for each cron that is due.
        """


class NextTick(NamedTuple):
    cron_id: str
    version: float  # another after every change to the cron
    at: float


class Timetable(Protocol):
    """Crons, as a scheduler sees them. Each method blocks, and may raise `StorageError`."""

    def upcoming(self, until: float) -> list[NextTick]:
        """The soonest first."""

    def ticks(self, cron_id: str, count: int) -> list[float]:
        """The time of its next tick, which may have passed, and of those that are yet to come."""

    def fire(self, cron_id: str) -> None:
        """If it is due, queue its run. Of any number of calls for one tick, one does."""


class Host(Protocol):
    """A server's project, as a worker sees it."""

    served: Collection[str]  # the ids of the graphs whose runs the worker takes
    graphs: Sequence[AnyGraph]  # the same, for the threads that need no queued run
    timetable: Timetable | None
    run_timeout: float | None

    def refresh(self) -> bool:
        """Whether those have changed. It blocks."""

    def opened(
        self, graph_id: str, config: dict[str, Any], context: Any, label: str
    ) -> AbstractAsyncContextManager[AnyGraph]:
        """The graph, for a run on a thread that has this label."""

    async def attend(self) -> None:
        """Send webhooks and remove what has expired, until cancelled."""
