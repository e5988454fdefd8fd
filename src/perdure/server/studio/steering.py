"""What the page needs, beyond the server's API, to move on a thread that anyone may have begun."""

from __future__ import annotations

from asyncio import to_thread
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from perdure._model.budgets import Budget
from perdure._model.constants import CONF
from perdure._model.secrets import without_secrets
from perdure._threads import diagnosis, run_requests
from perdure._threads.plain_json import plain
from perdure.server.errors import Refused
from perdure.server.routes.common import Api, Body, new_router, nothing, reply

router = new_router("Studio")

_OF_CONFIG = (CONF, "tags", "recursion_limit", "max_concurrency")


class NewLimit(Body):
    limit: Literal["steps", "tokens", "cost", "seconds", "repeats"]
    amount: Annotated[float, Field(ge=0, le=10**15)]


@router.get("/options")
async def get_options(api: Api, id: str) -> Response:
    """Those of the thread's last run, for the next to repeat: a breakpoint must not lapse."""
    thread, log = await api.thread(id), api.backend.log
    row = await to_thread(log.tables.thread, id)
    stored = diagnosis.stored(log, row and row.settings) or {}
    options = {key: stored[key] for key in run_requests.REPEATED if key in stored}
    options["config"] = {key: stored[key] for key in _OF_CONFIG if key in stored}
    assistant = thread.metadata.get("assistant_id")
    found = await to_thread(api.backend.assistants.get, str(assistant))
    if found is not None:
        options["assistant_id"] = found.assistant_id
    return reply(without_secrets(plain(options)))


@router.post("/cancel", status_code=204)
async def cancel(api: Api, id: str) -> Response:
    """The thread's live and queued runs, in whatever process, and its waking."""
    await api.thread(id, "update", action="interrupt", metadata={})
    if not await api.backend.threads.acancel(id):
        raise Refused(409, "There is nothing to cancel: the thread neither runs nor waits to wake.")
    return nothing()


@router.post("/budget", status_code=204)
async def raise_budget(api: Api, id: str, given: NewLimit) -> Response:
    """Store the thread's budget with one limit changed, as `invoke(budget=)` would."""
    thread = await api.thread(id, "update", metadata={})
    async with api.view(thread, "threads.update") as view:
        compiled = view.graph.budget if view.graph else None
    whole = given.limit not in ("cost", "seconds")
    limit: Any = {given.limit: int(given.amount) if whole else given.amount}

    def work() -> None:
        with api.backend.log.editing(id) as writer:
            if not (spent := writer.stored_spending()):
                raise Refused(409, f"Thread {id!r:.200} has no budget.")
            used = spent.get(given.limit, 0)
            if given.amount <= used:
                raise Refused(422, f"It has used {used:g} already, so choose a higher limit.")
            old = Budget(**spent["budget"]) if spent.get("budget") else compiled
            writer.stage_spending({**spent, "budget": asdict(replace(old or Budget(), **limit))})

    await to_thread(work)
    return nothing()
