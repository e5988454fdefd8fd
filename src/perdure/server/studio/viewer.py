"""What Studio keeps between requests, and the part of the log that one caller may see."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response

from perdure._model.errors import DamagedRecordError
from perdure._storage.catalog import Catalog, ThreadEntry
from perdure._storage.log import RowLog
from perdure._threads.inspection import Data
from perdure.server.auth import Grant
from perdure.server.errors import Refused, not_found
from perdure.server.failures import OPERATOR, ErrorMask
from perdure.server.routes.common import Access, reply
from perdure.server.studio import threads
from perdure.server.studio.overview import Overview
from perdure.server.studio.step_summaries import StepSummaries
from perdure.server.studio.threads import Card, Cards, ThreadRows
from perdure.server.studio.timeline import Timeline

T = TypeVar("T")


class Studio:
    def __init__(self, saver: Any, acts: bool) -> None:
        log: RowLog = saver._log
        self.saver, self.log, self.acts = saver, log, acts
        self.threads, self.summaries = ThreadRows(log), StepSummaries(log)
        self.overview = Overview(log)


class Viewer:
    """Without a backend there are no users, and so no limits."""

    def __init__(self, request: Request) -> None:
        self.studio: Studio = request.app.state.studio
        self.log = self.studio.log
        self.api = Access(request) if self.studio.acts else None

    @property
    def is_operator(self) -> bool:
        return self.api is None or self.api.reader.operator

    def check_operator(self, what: str) -> None:
        if not self.is_operator:
            raise Refused(403, f"Only the server's operator may see {what}.")

    def mask(self, thread_id: str) -> ErrorMask:
        return self.api.mask(thread_id) if self.api else ErrorMask.of_run(OPERATOR, thread_id)

    async def grant(self, status: str | None = None) -> Grant:
        """Which threads the caller may list."""
        if self.api is None:
            return Grant()
        asked: Data = {"metadata": {}, "values": {}, "status": status, "offset": 0}
        return await self.api.caller.may("threads", "search", {**asked, "limit": threads.PAGE})

    def cards(self, grant: Grant) -> Cards:
        def card(thread_id: str) -> Card | None:
            found = Catalog(self.log.rows).get(thread_id)
            return self.card(found) if found and grant.covers(found.owner, found.metadata) else None

        return card

    def card(self, thread: ThreadEntry) -> Card:
        served = self.api.backend.served_for(thread) if self.api else None
        return Card(thread.metadata, served.id if served else None)

    async def thread(self, thread_id: str) -> ThreadEntry:
        """Raises 404 unless the caller may read it."""
        if self.api is not None:
            return await self.api.thread(thread_id)
        if (found := await to_thread(Catalog(self.log.rows).get, thread_id)) is None:
            raise not_found("Thread", thread_id)
        return found

    async def timeline(self, thread_id: str, ns: str, read: Callable[[Timeline], Data]) -> Response:
        return await self.read(thread_id, ns, lambda timeline: reply(read(timeline)))

    async def read(self, thread_id: str, ns: str, read: Callable[[Timeline], T]) -> T:
        await self.thread(thread_id)
        log, summaries = self.log, self.studio.summaries
        try:
            return await to_thread(lambda: read(Timeline(log, summaries, thread_id, ns)))
        except DamagedRecordError as error:
            told = await to_thread(self.mask(thread_id).text, threads.damage_of(log, error))
            raise Refused(409, told) from None


async def _viewer(request: Request) -> Viewer:
    return Viewer(request)


View = Annotated[Viewer, Depends(_viewer)]
