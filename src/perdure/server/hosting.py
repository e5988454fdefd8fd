"""A server's project, as the worker that does its runs, crons and webhooks sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from time import monotonic
from typing import TYPE_CHECKING, Any

from perdure._api.graph import AnyGraph
from perdure._model.extras import install_command
from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure.server.tables.graphs import offered
from perdure.worker.graphs import logger
from perdure.worker.ports import Timetable

if TYPE_CHECKING:
    from perdure.server.backend import Backend

_EVERY = 1.0  # seconds between looks at what servers offer


class ServerHost:
    """Of a `backend` or, for `perdure worker TARGET`, of those `targets` that a server offers."""

    def __init__(
        self, saver: Any, backend: Backend | None = None, targets: Sequence[Served] = ()
    ) -> None:
        self._saver, self._backend, self._targets = saver, backend, targets
        self.served: Collection[str] = ()
        self.graphs: Sequence[AnyGraph] = ()
        self.timetable: Timetable | None = None
        self.run_timeout: float | None = None
        self._offered: dict[str, str | None] = {}
        self._look_at = 0.0
        if backend is not None:
            self._take(backend, backend.project.graphs)

    def _take(self, backend: Backend, served: Mapping[str, Served]) -> None:
        from perdure.server.schedules import CronTimetable

        backend.project.graphs = {**backend.project.graphs, **served}  # a run may be under way
        ours = {"checkpointer": backend.saver, "store": backend.store}
        self.graphs = [
            g.copy(ours) for one in served.values() for g in (one.graph, one.labelled) if g
        ]
        self.served, self.run_timeout, self._backend = list(served), backend.run_timeout, backend
        self.timetable = self.timetable or CronTimetable(backend)

    def refresh(self) -> bool:
        if not self._targets or monotonic() < self._look_at:
            return False
        found, self._look_at = offered(self._saver._log.rows), monotonic() + _EVERY
        if changed := found != self._offered:
            self._join(found)
        self._offered = found
        return changed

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
        elif ours or self._backend:
            from perdure.server.backend import Backend

            self._take(self._backend or Backend(self._saver, Project()), ours)
            logger.info("Taking the server's runs of %s.", ", ".join(ours) or "no graph")

    def opened(
        self, graph_id: str, config: dict[str, Any], context: Any, label: str
    ) -> AbstractAsyncContextManager[AnyGraph]:
        assert self._backend is not None
        served = self._backend.project.graphs[graph_id]
        return self._backend.graph(served, config, "threads.create_run", context, label or None)

    async def attend(self) -> None:
        while self._backend is None:
            await asyncio.sleep(_EVERY / 4)
        from perdure.server import expiry, webhooks

        async with asyncio.TaskGroup() as group:
            group.create_task(webhooks.keep_sending(self._backend))
            group.create_task(expiry.keep_removing(self._backend))
