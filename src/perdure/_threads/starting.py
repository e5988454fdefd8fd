"""`graph.start`: checks a call, and commits it to the queue."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from typing import Any, Literal, NamedTuple
from uuid import uuid4

import msgspec

from perdure._api import calls
from perdure._api.effects import effect_key
from perdure._api.graph import AnyGraph
from perdure._core import access, outcome
from perdure._drive import guests, outside
from perdure._drive.config_merging import merge
from perdure._drive.opening import coerce_context, nothing_to_continue
from perdure._drive.questions import When, deadline
from perdure._drive.recovery import stored_identity
from perdure._drive.scope import running_scope
from perdure._io.driver import now
from perdure._model import foreign
from perdure._model.budgets import Budget
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.control import Command, has_answer
from perdure._model.ids import checked_key, derived_id
from perdure._model.records import ThreadInfo
from perdure._model.snapshots import Config
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._storage.catalog import ThreadEntry
from perdure._storage.log import RowLog
from perdure._storage.queue import adding
from perdure._storage.queue.adding import AlreadyQueued, Draft
from perdure._storage.queue.runs import Patience, QueuedRun
from perdure._storage.rows import Json
from perdure._threads import continuing, run_requests
from perdure._threads.handles import RunHandle, Shape, as_output
from perdure._threads.submitting import submit

IfBusy = Literal["enqueue", "reject", "interrupt"]


class Order(NamedTuple):
    """The options of a start."""

    user_id: str | None
    context: Any = None
    delay: When | None = None
    key: str | None = None
    if_busy: IfBusy = "enqueue"
    budget: Budget | None = None
    shape: Shape[Any] = as_output
    whole: bool = False  # `shape` is given the whole state, and not only the output


def key_in_task(key: str | None) -> str | None:
    """A node that runs again must not start its runs again."""
    if key is not None or (scope := running_scope()) is None:
        return key
    return f"{effect_key()}/{next(scope.per_attempt('start', lambda *_: count()))}"


def queue_of(saver: Any, what: str) -> RowLog:
    log = saver._as_log() if hasattr(type(saver), "_as_log") else None
    if not isinstance(log, RowLog) or log.tables.database is None:
        has = "no checkpointer" if not saver else f"a {type(saver).__name__}"
        raise ValueError(
            f"{what} needs a queue, which only Perdure's SQLite and Postgres savers have, and this "
            f"graph has {has}. Compile it with connect('app.db'), or give an agent db=."
        )
    return log


def storable_config(log: RowLog, config: Config | None, classes: Mapping[str, type]) -> Json:
    """Without callbacks and other objects, which a worker's graph must bring itself."""

    def kept(entries: Mapping[str, Any]) -> Json:
        return {key: value for key, value in entries.items() if log.rows.can_store(value, classes)}

    nested = {key: kept(config[key]) for key in (CONF, "metadata") if config and config.get(key)}
    return (
        kept({key: value for key, value in (config or {}).items() if key != "callbacks"}) | nested
    )


def start(graph: AnyGraph, input: Any, config: Config | None, order: Order) -> RunHandle[Any]:
    """It blocks."""
    log = queue_of(graph.checkpointer, "start()")

    def commit() -> list[Any]:
        run, is_guest = _committed(graph, log, input, config, order)
        return [*run[:2], is_guest]

    run_id, thread_id, is_guest = outside.on_another_thread("start", input, commit)
    return RunHandle(graph, log, thread_id, run_id, is_guest, order.shape, order.whole)


def _committed(
    graph: AnyGraph, log: RowLog, input: Any, config: Config | None, order: Order
) -> tuple[QueuedRun, bool]:
    """The run, and whether its caller is a guest on its thread."""
    plan = graph._plan
    if order.user_id is None and (scope := running_scope()) is not None:
        order = order._replace(user_id=scope.run.options.user_id)
    config = merge(storable_config(log, graph.config, plan.classes), config)
    run, request = _run(graph, config, order), _request(graph, foreign.native(input), config, order)
    draft, is_new_turn = Draft(run, request, classes=plan.classes), request.get("input") is not None
    if is_new_turn:
        patience = Patience.NONE if order.if_busy == "interrupt" else Patience.ANY_PAUSE
        draft = draft._replace(run=run._replace(patience=patience.value))
    is_added = is_new_turn and adding.add_with_thread(log.queue, draft, run_requests.shown(draft))
    is_guest = False
    if not is_added:
        if (earlier := log.queue.get(run.run_id)) is None:
            with suppress(AlreadyQueued):
                _add_to_thread(log, draft, order)
        run = earlier or log.queue.get(run.run_id) or run
        thread = log.thread(run.thread_id)
        owner = thread and access.owner_in_run(thread.owner, order.user_id, thread.status)
        is_guest = not access.is_theirs(order.user_id, owner)
    return run, is_guest


def _run(graph: AnyGraph, config: Json, order: Order) -> QueuedRun:
    plan, at = graph._plan, now()
    if order.user_id is not None:
        calls.check_user(order.user_id, None)
    strategy = calls.one_of("if_busy", order.if_busy, ("enqueue", "reject", "interrupt"))
    due_at = at if order.delay is None else deadline("delay", order.delay)
    run_id = str(uuid4())
    if order.key is not None:
        run_id = derived_id(repr((plan.label, order.user_id, checked_key(order.key))))
    thread_id = thread_id_of({CONF: {"thread_id": run_id, **config[CONF]}})
    times = (at, at, due_at if due_at > now() else 0.0)
    mark = None if plan.name is not None else msgspec.json.encode(stored_identity(plan)).decode()
    return QueuedRun(
        run_id, thread_id, "", plan.label, strategy, *times, order.user_id, identity=mark
    )


def _request(graph: AnyGraph, input: Any, config: Json, order: Order) -> Json:
    if config.get("callbacks"):
        raise ValueError(
            "A run's callbacks cannot go to a worker. Give them to the worker's graph, with "
            "graph.with_config(callbacks=...)."
        )
    is_withheld = order.context is WITHHELD_CONTEXT
    request = {
        "command" if isinstance(input, Command) else "input": input,
        "config": config,
        "context": None
        if is_withheld
        else coerce_context(graph._plan.context_schema, order.context),
        "context_withheld": is_withheld or None,
        "caller": order.user_id,
        "budget": order.budget and asdict(calls.checked_budget(order.budget)),
        "whole": order.whole or None,
    }
    if at := config[CONF].get("checkpoint_id"):
        request["checkpoint"] = {"checkpoint_id": at}
    return {key: value for key, value in request.items() if value is not None}


def _add_to_thread(log: RowLog, draft: Draft, order: Order) -> None:
    thread_id, given = draft.run.thread_id, run_requests.input_of(draft.request)
    if (thread := log.thread(thread_id)) is not None:
        draft = _admitted(log, draft, thread, order.user_id, given)
        is_new_turn = draft.request.get("input") is not None
        is_unfinished = is_new_turn and outcome.is_unfinished(
            thread.status, thread.wake_at, thread.asked_at
        )
        if order.if_busy == "reject" and (is_unfinished or thread.status == "running"):
            raise adding.busy(thread_id)
    elif given is None or (isinstance(given, Command) and has_answer(given)):
        raise nothing_to_continue(thread_id)
    else:
        draft = draft._replace(thread=ThreadEntry(thread_id, order.user_id, {}))
    if order.if_busy == "interrupt":
        log.rows.pack_request(draft.request, draft.classes or {}, "the run's request")  # may refuse
        log.cancel(thread_id)
    submit(log, [draft])


def _admitted(
    log: RowLog, draft: Draft, thread: ThreadInfo, user_id: str | None, given: Any
) -> Draft:
    """Another user than the owner may bring an answer, and nothing else."""
    answers = isinstance(given, Command) and has_answer(given)
    if access.is_theirs(user_id, access.owner_in_run(thread.owner, user_id, thread.status)):
        return draft
    if not answers or given.update is not None or given.goto or "checkpoint" in draft.request:
        raise guests.not_theirs(thread.thread_id, user_id, thread.owner)
    continuing.check_guest(log, thread, user_id, given.resume)
    return draft._replace(request={**draft.request, "guest": user_id})
