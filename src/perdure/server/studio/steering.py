"""What the page needs, beyond the server's API, to move on a thread that anyone may have begun."""

from __future__ import annotations

from asyncio import to_thread
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from perdure._api.graph import AnyGraph
from perdure._drive.options import REPEATED
from perdure._model.budgets import Budget
from perdure._model.constants import CONF
from perdure._model.secrets import without_secrets
from perdure._model.snapshots import StateUpdate
from perdure._storage.catalog import ThreadEntry
from perdure._threads import diagnosis, inspection
from perdure._threads.plain_json import plain
from perdure.server.bounds import Items
from perdure.server.errors import Refused, not_found
from perdure.server.routes import sse, state
from perdure.server.routes.common import Access, Api, Body, new_router, nothing, reply
from perdure.server.studio import editing, turns, verdicts
from perdure.server.studio.timeline import OPEN
from perdure.server.studio.viewer import View

router = new_router("Studio")

_NOT_SERVED = "This thread's graph is not served here."
_OF_CONFIG = (CONF, "tags", "recursion_limit", "max_concurrency")


class NewLimit(Body):
    limit: Literal["steps", "tokens", "cost", "seconds", "repeats"]
    amount: Annotated[float, Field(ge=0, le=10**15)]


class Edit(Body):
    step: str
    changed: Any = None
    as_node: str | None = None


class Shown(Body):
    runs: Items[str] = Field(default_factory=list)


def _check_unmoved(thread: ThreadEntry, seen: str | None) -> None:
    """`seen` is the `updated_at` that the page showed. A subgraph moves on at one checkpoint."""
    if seen not in (None, inspection.moment(thread.updated_at)):
        raise Refused(
            409, "The thread has moved on since you saw it, so nothing was changed. Look again."
        )


@router.get("/options")
async def get_options(api: Api, id: str, seen: str | None = None) -> Response:
    """Those of the thread's last run, for the next to repeat: a breakpoint must not lapse."""
    thread, log = await api.thread(id), api.backend.log
    _check_unmoved(thread, seen)
    row = await to_thread(log.tables.thread, id)
    stored = diagnosis.stored(log, row and row.settings) or {}
    options = {key: stored[key] for key in REPEATED if key in stored}
    options["config"] = {key: stored[key] for key in _OF_CONFIG if key in stored}
    assistant = thread.metadata.get("assistant_id")
    found = await to_thread(api.backend.assistants.get, str(assistant))
    if found is not None:
        options["assistant_id"] = found.assistant_id
    last = await to_thread(api.backend.last_request, id)
    own = editing.as_given(diagnosis.stored(log, row and row.context))
    options["context"] = {
        **(found.body["context"] if found else {}),
        **(own if isinstance(own, dict) else last.get("context", {})),
    }
    return reply(without_secrets(plain(options)))


@router.get("/question")
async def get_question(api: Api, id: str, head: str, question: str, run: str = "") -> Response:
    """How a question stands, and how the caller's `run` with an answer to it does."""
    log, user = api.backend.log, api.caller.identity
    own = await to_thread(log.queue.get, run)  # first: once it is over, the log has all that it did
    asked, fate = await to_thread(verdicts.fate_of, log, id, head, question)
    try:
        is_guest = not await api.thread(id)
    except Refused:
        if not (is_guest := asked is not None and user in (asked.allowed or ())):
            raise
    if not run:
        return reply(fate)
    if own is None or (own.thread_id, own.user_id) != (id, user):
        raise not_found("Run", run)
    ending = {"over": own.over or own.is_parked, "cancelled": own.cancel is not None}
    error = await sse.error_of(api, own, withheld=is_guest) if own.over else None
    return reply({**fate, **ending, "error": error})


@router.get("/chat")
async def get_chat(api: Api, id: str) -> Response:
    """The key of the input that takes what a user says, and whether it adds that to the rest."""
    async with api.view(await api.thread(id)) as view:
        graph = view.graph
    keys = graph._plan.input_keys if graph else ()
    key = next((key for key in (editing.CONVERSATION, "prompt") if key in keys), None)
    return reply({"key": key, "adds": bool(graph and key and editing.has_reducer(graph, key))})


@router.get("/turn")
async def get_turn(view: View, id: str, step: str, index: int, message: str = "") -> Response:
    return await view.timeline(id, "", lambda line: turns.turn_of(line, step, index, message))


async def _state_at(api: Access, thread: ThreadEntry, step: str) -> tuple[AnyGraph, Any]:
    id = step.removesuffix(OPEN)
    async with api.view(thread, "threads.update") as view:
        if view.graph is None:
            raise Refused(409, _NOT_SERVED)
        shot = await to_thread(view.state, {})  # which has the writes of finished tasks
        if shot.config[CONF].get("checkpoint_id") != id:
            shot = await to_thread(view.state, {"checkpoint_id": id})
        return view.graph, shot.values


@router.get("/state")
async def get_state(api: Api, id: str, step: str) -> Response:
    """For a form to start from."""
    return reply({"values": editing.shown(*await _state_at(api, await api.thread(id), step))})


@router.post("/edit")
async def edit(api: Api, id: str, given: Edit) -> Response:
    thread = await api.thread(id, "update", metadata={})
    update = editing.update_for(*await _state_at(api, thread, given.step), given.changed)
    at = {"checkpoint_id": given.step.removesuffix(OPEN)}
    config = await state.edit(api, thread, at, [[StateUpdate(update, given.as_node)]])
    return reply({"checkpoint_id": config[CONF]["checkpoint_id"]})


@router.post("/replay")
async def replay(api: Api, view: View, id: str) -> Response:
    def work(graph: AnyGraph) -> Response:
        from perdure.server.studio.experiments import replayed

        return reply(replayed(api.backend.saver, graph, id))

    thread = await api.thread(id)
    view.check_operator("a replay, which tells what a model was sent")
    async with api.view(thread, "threads.update") as opened:
        if opened.graph is None:
            raise Refused(409, _NOT_SERVED)
        return await to_thread(work, opened.graph)


@router.post("/cancel", status_code=204)
async def cancel(api: Api, id: str, shown: Shown) -> Response:
    """The thread's live and queued runs, in whatever process, and its waking."""
    await api.thread(id, "update", action="interrupt", metadata={})
    unfinished = await to_thread(api.backend.queue.unfinished, id)
    if any(run.run_id not in shown.runs for run in unfinished):
        raise Refused(409, "Another run has been queued, so nothing was cancelled. Look again.")
    if not await api.backend.threads.acancel(id):
        raise Refused(409, "There is nothing to cancel: the thread neither runs nor waits to wake.")
    return nothing()


@router.post("/budget", status_code=204)
async def raise_budget(api: Api, id: str, given: NewLimit, seen: str | None = None) -> Response:
    """Store the thread's budget with one limit changed, as `invoke(budget=)` would."""
    thread = await api.thread(id, "update", metadata={})
    _check_unmoved(thread, seen)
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
