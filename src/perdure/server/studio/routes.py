"""What the page reads. It is no public API, and changes with the page."""

from __future__ import annotations

import math
from asyncio import to_thread
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from fastapi import Depends, Query, Request, Response

from perdure import __version__
from perdure._model.errors import DamagedRecordError
from perdure._storage.catalog import ThreadEntry
from perdure._storage.log import RowLog
from perdure._storage.tables import Cursor
from perdure._threads.inspection import Data
from perdure.server.auth import Grant
from perdure.server.errors import Refused, not_found
from perdure.server.failures import OPERATOR, ErrorMask
from perdure.server.routes.common import Access, Limit, Offset, new_router, reply
from perdure.server.studio import steps, threads
from perdure.server.studio.step_summaries import StepSummaries
from perdure.server.studio.threads import Card, Cards, Filter, ThreadRows
from perdure.server.studio.timeline import Timeline

router = new_router("Studio")

Status = Literal["queued", "running", "paused", "stuck", "crashed", "error", "done"]


class Studio(NamedTuple):
    log: RowLog
    threads: ThreadRows
    summaries: StepSummaries
    acts: bool


class Viewer:
    """The log, for one caller. Without a backend there are no users, and so no limits."""

    def __init__(self, request: Request) -> None:
        self.studio: Studio = request.app.state.studio
        self.api = Access(request) if self.studio.acts else None

    def mask(self, thread_id: str) -> ErrorMask:
        return self.api.mask(thread_id) if self.api else ErrorMask.of_run(OPERATOR, thread_id)

    async def cards(self, status: str | None) -> tuple[Cards, Grant]:
        if (api := self.api) is None:
            return lambda _: Card({}), Grant()
        asked: Data = {"metadata": {}, "values": {}, "status": status, "offset": 0}
        grant = await api.caller.may("threads", "search", {**asked, "limit": threads.PAGE})

        def card(thread_id: str) -> Card | None:
            found = api.backend.catalog.get(thread_id)
            if found is None or found.temporary or not grant.covers(found.owner, found.metadata):
                return None
            return _card(api, found)

        return card, grant

    async def thread(self, thread_id: str) -> ThreadEntry | None:
        """Raises 404 unless the caller may read it."""
        if self.api is not None:
            return await self.api.thread(thread_id)
        if await to_thread(self.studio.log.thread, thread_id) is None:
            raise not_found("Thread", thread_id)
        return None

    async def timeline(self, thread_id: str, ns: str, read: Callable[[Timeline], Data]) -> Response:
        await self.thread(thread_id)
        log, summaries = self.studio.log, self.studio.summaries
        try:
            return await to_thread(lambda: reply(read(Timeline(log, summaries, thread_id, ns))))
        except DamagedRecordError as error:
            told = await to_thread(self.mask(thread_id).text, threads.damage_of(log, error))
            raise Refused(409, told) from None


async def _viewer(request: Request) -> Viewer:
    return Viewer(request)


View = Annotated[Viewer, Depends(_viewer)]


def _card(api: Access, thread: ThreadEntry) -> Card:
    served = api.backend.served_for(thread)
    return Card(thread.metadata, served.id if served else None)


def _cursor(text: str | None) -> Cursor | None:
    if text is None:
        return None
    moment, _, thread_id = text.partition(" ")
    try:
        if math.isfinite(float(moment)):
            return float(moment), thread_id
    except ValueError:
        pass
    raise Refused(422, "This address names no page. Go back to the newest threads.")


@router.get("/about")
async def about(view: View) -> Response:
    api = view.api
    graphs, user = (list(api.backend.project.graphs), api.caller.identity) if api else ([], None)
    return reply({"version": __version__, "read_only": not api, "graphs": graphs, "user": user})


@router.get("/threads")
async def list_threads(
    view: View,
    status: Status | None = None,
    graph: str | None = None,
    user: str | None = None,
    text: str = "",
    metadata: Annotated[str, Query(description="key=value, key=value")] = "",
    after: str | None = None,
) -> Response:
    pairs = (part.partition("=") for part in metadata.split(",") if part.strip())
    entries = {key.strip(): value.strip() if equals else None for key, equals, value in pairs}
    cards, _ = await view.cards(None)
    wanted = Filter(status, graph, user, text, entries)
    page = view.studio.threads.page
    return reply(await to_thread(page, cards, view.mask, wanted, _cursor(after)))


@router.get("/inbox")
async def inbox(view: View, after: str | None = None) -> Response:
    cards, grant = await view.cards("interrupted")
    # Where a handler decides who sees what, it has the last word.
    return reply(await to_thread(view.studio.threads.inbox, cards, grant.owner, _cursor(after)))


@router.get("/thread")
async def get_thread(view: View, id: str) -> Response:
    found, api, studio = await view.thread(id), view.api, view.studio

    def read() -> Data:
        # The runs first, so that a thread is never shown as at rest before its run has written.
        runs = _runs(api, id) if api else {}
        card = _card(api, found) if api and found else Card({})
        if (info := studio.log.thread(id)) is None:
            raise not_found("Thread", id)
        hidden = {"refused": None} if info.error or info.status == "running" else {}
        row = threads.told(studio.threads.describe(info, card), view.mask(id))
        return {**row, **runs, **hidden}

    return reply(await to_thread(read))


def _runs(api: Access, thread_id: str) -> Data:
    """Those yet to end, and why the last failed, of which the log may have no trace."""
    table = api.backend.queue
    unfinished = [run.run_id for run in table.unfinished(thread_id)]
    last = table.of_thread(thread_id, None, 1, 0)
    error = api.mask(thread_id).record(table.parts(last[0].run_id, "error")[0] if last else None)
    return {"runs": unfinished, "refused": error and f"{error['error']}: {error['message']}"}


@router.get("/timeline")
async def get_timeline(
    view: View,
    id: str,
    ns: str = "",
    step: str | None = None,
    offset: Offset | None = None,
    limit: Limit = 100,
) -> Response:
    return await view.timeline(id, ns, lambda timeline: timeline.page(offset, limit, step))


@router.get("/step")
async def get_step(view: View, id: str, ns: str = "", step: str | None = None) -> Response:
    mask = view.mask(id)
    return await view.timeline(id, ns, lambda timeline: steps.step(timeline, step, mask))


@router.get("/path")
async def get_path(view: View, id: str, ns: str = "", step: str | None = None) -> Response:
    return await view.timeline(id, ns, lambda timeline: timeline.path(step))


@router.get("/compare")
async def compare(view: View, id: str, first: str, second: str, ns: str = "") -> Response:
    return await view.timeline(id, ns, lambda timeline: steps.compare(timeline, first, second))
