"""What the page reads. It is no public API, and changes with the page."""

from __future__ import annotations

from asyncio import to_thread
from contextlib import suppress
from typing import Any, Literal

from fastapi import Response

from perdure import __version__
from perdure._io.driver import now
from perdure._model.constants import CONF, MISSING
from perdure._model.errors import ThreadMovedError, UnknownInterruptError
from perdure._storage.tables import Cursor
from perdure._threads import listing
from perdure._threads.inspection import Data
from perdure.server.errors import Refused, not_found
from perdure.server.routes.common import Access, Limit, Offset, new_router, reply
from perdure.server.studio import jobs, steps, threads, waterfall
from perdure.server.studio.overview import Period
from perdure.server.studio.threads import Filter
from perdure.server.studio.viewer import View

router = new_router("Studio")

Status = Literal["queued", "running", "paused", "stuck", "crashed", "error", "done"]

# A run that ends with one of these came too late, and only its sender need know.
_TOO_LATE = (UnknownInterruptError.__name__, ThreadMovedError.__name__)


def _cursor(text: str | None) -> Cursor | None:
    with suppress(ValueError):
        return listing.cursor_in(text)
    raise Refused(422, "This address names no page. Go back to the newest threads.")


@router.get("/about")
async def about(view: View) -> Response:
    api = view.api
    graphs, user = (list(api.backend.project.graphs), api.caller.identity) if api else ([], None)
    about = {"version": __version__, "read_only": not api, "graphs": graphs}
    return reply({**about, "user": user, "operator": view.is_operator})


@router.get("/threads")
async def list_threads(
    view: View,
    status: Status | None = None,
    graph: str | None = None,
    user: str | None = None,
    text: str = "",
    metadata: str = "",
    after: str | None = None,
) -> Response:
    cards, wanted = view.cards(await view.grant()), Filter(status, graph, user, text, metadata)
    page = view.studio.threads.page
    return reply(await to_thread(page, cards, view.mask, wanted, _cursor(after)))


@router.get("/inbox")
async def inbox(view: View, after: str | None = None) -> Response:
    cards = view.cards(grant := await view.grant("interrupted"))
    # Where a handler decides who sees what, it has the last word.
    return reply(await to_thread(view.studio.threads.inbox, cards, grant.owner, _cursor(after)))


@router.get("/thread")
async def get_thread(view: View, id: str) -> Response:
    found, api, studio = await view.thread(id), view.api, view.studio

    def read() -> Data:
        # The runs first, so that a thread is never shown as at rest before its run has written.
        runs = _runs(api, id) if api else {}
        card = view.card(found)
        if (info := studio.log.thread(id)) is None:
            raise not_found("Thread", id)
        hidden = {"refused": None} if info.error or info.status == "running" else {}
        row = threads.told(studio.threads.describe(info, card), view.mask(id))
        return {**row, "metadata": studio.threads.metadata(info, card), **runs, **hidden}

    return reply(await to_thread(read))


def _runs(api: Access, thread_id: str) -> Data:
    """Those yet to end, and why the last failed, of which the log may have no trace."""
    table = api.backend.queue
    unfinished = []
    for run in table.unfinished(thread_id):
        [shown] = [None] if run.applied else table.parts(run.run_id, "shown")
        says = threads.gist_of(shown and shown["kwargs"].get("input"))
        stage = {"begun": run.attempts > 0, "due": run.due_at <= now()}
        unfinished.append({"id": run.run_id, **stage, "says": says})
    last = api.backend.last_run(thread_id)
    record = table.parts(last.run_id, "error")[0] if last else None
    is_news = record and not record.get("refusal") and record["error"] not in _TOO_LATE
    error = api.mask(thread_id).record(record) if is_news else None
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
    found = await view.read(id, ns, lambda timeline: steps.step(timeline, step, mask))
    if found["unmerged"] and found["current"] and view.api and not ns:
        merged = await _merged(view.api, id, found["checkpoint_id"])
        found = found if merged is MISSING else await to_thread(steps.merged, found, merged)
    return await to_thread(reply, found)


async def _merged(api: Access, thread_id: str, checkpoint_id: str) -> Any:
    """It takes the graph's reducers to add finished tasks' writes to the state."""
    async with api.view(await api.thread(thread_id)) as view:
        if view.graph is None:
            return MISSING
        shot = await to_thread(view.state, {})
    return shot.values if shot.config[CONF].get("checkpoint_id") == checkpoint_id else MISSING


@router.get("/path")
async def get_path(view: View, id: str, ns: str = "", step: str | None = None) -> Response:
    return await view.timeline(id, ns, lambda timeline: timeline.path(step))


@router.get("/compare")
async def compare(view: View, id: str, first: str, second: str, ns: str = "") -> Response:
    return await view.timeline(id, ns, lambda timeline: steps.compare(timeline, first, second))


@router.get("/waterfall")
async def get_waterfall(view: View, id: str, ns: str = "", step: str | None = None) -> Response:
    return await view.timeline(id, ns, lambda timeline: waterfall.of_run(timeline, step))


@router.get("/call")
async def get_call(view: View, id: str, checkpoint: str, number: Offset, ns: str = "") -> Response:
    view.check_operator("what a call was sent, which may hold instructions")
    return await view.timeline(id, ns, lambda line: waterfall.call(line, checkpoint, number))


@router.get("/children")
async def get_children(view: View, id: str, limit: Limit = 20) -> Response:
    await view.thread(id)
    return reply(await to_thread(jobs.children, view, id, limit))


@router.get("/limits")
async def get_limits(view: View) -> Response:
    view.check_operator("limits, which all users share")
    return reply(await to_thread(jobs.limits, view.studio))


@router.get("/overview")
async def get_overview(view: View, period: Period = "day", zone: float = 0) -> Response:
    """`zone` is the reader's offset from UTC in hours, so that days begin at their midnight."""
    if (grant := await view.grant()).labels:
        raise Refused(403, "The overview cannot follow the filter that this server gives you.")
    offset = zone * 3600 if -24 < zone < 24 else 0
    return reply(await to_thread(view.studio.overview.of, period, offset, grant.owner))


@router.get("/experiments")
async def list_experiments(view: View) -> Response:
    view.check_operator("experiments")
    return await to_thread(lambda: reply(_experiments().listed(view.studio.saver)))


@router.get("/experiment")
async def get_experiment(
    view: View, name: str, against: str | None = None, offset: Offset = 0, limit: Limit = 50
) -> Response:
    view.check_operator("experiments")
    asked = (view.studio.saver, name, against, slice(offset, offset + limit))
    return await to_thread(lambda: reply(_experiments().case_by_case(*asked)))


@router.get("/case")
async def get_case(view: View, id: str, turn: int = -1) -> Response:
    await view.thread(id)
    view.check_operator("a thread as a test case")
    return await to_thread(lambda: reply(_experiments().as_case(view.studio.saver, id, turn)))


def _experiments() -> Any:
    """It loads `perdure.evals` and `perdure.testing`, which a server need not wait for."""
    from perdure.server.studio import experiments

    return experiments
