"""The runner of `perdure worker TARGET`: a plain one, until a server offers those targets too."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from importlib.util import find_spec
from time import monotonic
from typing import TYPE_CHECKING, Any

from perdure._model.extras import install_command
from perdure._model.records import ThreadInfo
from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure.server.tables.base import Sql
from perdure.server.tables.graphs import offered
from perdure.worker.runner import Outcome, Runner, logger

if TYPE_CHECKING:
    from perdure.server.runner import QueueRunner

_EVERY = 1.0  # seconds between looks at what servers offer


class JoiningRunner(Runner):
    def __init__(self, saver: Any, targets: Sequence[Served], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._saver, self._targets, self._arguments = saver, targets, arguments
        self._queue: QueueRunner | None = None
        self._offered: dict[str, str | None] = {}
        self._look_at = 0.0

    def due(self, limit: int) -> list[ThreadInfo]:
        if monotonic() >= self._look_at:
            if (found := offered(Sql(self._saver))) != self._offered:
                self._join(found)
            self._offered, self._look_at = found, monotonic() + _EVERY
        return self._queue.due(limit) if self._queue else super().due(limit)

    def queued(self, limit: int) -> list[ThreadInfo]:
        return self._queue.queued(limit) if self._queue else []

    async def advance(self, thread: ThreadInfo) -> Outcome:
        return await (self._queue.advance if self._queue else super().advance)(thread)

    async def attend(self) -> None:
        while self._queue is None:
            await asyncio.sleep(_EVERY / 4)
        await self._queue.attend()

    def _join(self, labels: dict[str, str | None]) -> None:
        ours = {one.id: one for one in self._targets if labels.get(one.id) in one.own_labels}
        for id in sorted(labels.keys() & {one.id for one in self._targets} - ours.keys()):
            logger.warning(
                "The server's runs of %r are left to others: it has another graph of that name, "
                "or a langgraph.json. To take them, give this worker the server's arguments.",
                id,
            )
        if ours and find_spec("cronsim") is None:
            logger.error("To take the server's runs: %s", install_command("server"))
        elif queue := self._queue or (ours and self._new_queue()):
            queue.take_runs_of(ours)
            self.graphs, self.labels, self.timetable = queue.graphs, queue.labels, queue.timetable
            self._queue = queue
            logger.info("Taking the server's runs of %s.", ", ".join(ours) or "no graph")

    def _new_queue(self) -> QueueRunner:
        from perdure.server.backend import Backend
        from perdure.server.runner import QueueRunner

        queue = QueueRunner(Backend(self._saver, Project()), *self._arguments)
        queue.control, queue.on_queued = self.control, self._tell
        return queue

    def _tell(self) -> None:
        if (tell := self.on_queued) is not None:
            tell()
