"""`perdure threads`, `show` and `history`: what a database holds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any, cast

import typer

from perdure._model.constants import START
from perdure._project.tracebacks import without_our_frames
from perdure._threads import diagnosis, inspection, listing, recordings
from perdure._threads.inspection import Data
from perdure.cli import advice, options, recorded_calls, render
from perdure.cli.terminal import Line, lines_of, stdout

Status = StrEnum("Status", listing.STATUSES)  # type: ignore[misc]


def threads(
    status: Annotated[Status | None, typer.Option(help="List only these.")] = None,
    limit: options.Limit = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """List threads, the most recently updated first."""
    if db is None and not os.path.exists(options.DEFAULT_DB):  # nothing has been run here yet
        _list([], status, json)
        return
    with options.reading(db) as log:
        found = listing.listed(log, [cast(Any, status.value)] if status else listing.STATUSES)
        _list((inspection.summary(log, info) for info in islice(found, limit)), status, json)


def _list(found: Iterable[Data], status: Status | None, json: bool) -> None:
    if json:
        stdout().json_list(found)
    else:
        stdout().lines(_table(found, f"No {status} threads." if status else "No threads."))


def _table(found: Iterable[Data], if_empty: str) -> Iterator[Line]:
    # Fixed columns with the id last, so that rows print as they are read and no id is cut.
    count = 0
    for count, thread in enumerate(found, 1):
        if count == 1:
            yield [(f"{'STATUS':9}{'UPDATED':21}{'GRAPH':16} THREAD", "bold")]
        yield [
            render.status(thread["status"], 9),
            (f"{render.local_time(thread['updated_at']):21}{thread['graph']:16} ", "dim"),
            thread["thread_id"],
        ]
    if not count:
        yield [if_empty]


def show(
    thread_id: options.ThreadId,
    calls: Annotated[
        bool, typer.Option("--calls", help="Its recorded calls of models, tools and effects.")
    ] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Show a thread's state, what it waits for, and how to move it on."""
    with options.reading(db) as log:
        if calls:
            made = recordings.calls(log, options.known_thread(log, thread_id).thread_id)
            return stdout().json_list(made) if json else stdout().lines(recorded_calls.lines(made))
        thread = diagnosis.explained(log, options.known_thread(log, thread_id))
    if json:
        stdout().json(thread)
    else:
        stdout().lines(_detail(thread))
        stdout().lines(advice.Commands(thread_id, db).next_steps(thread))
    return None


def _detail(thread: Data) -> Iterator[Line]:
    yield [(f"Thread {thread['thread_id']}", "bold"), ": ", render.status(thread["status"])]
    yield from ([(fact, "dim")] for fact in _facts(thread))
    yield [("Values", "bold")]
    yield from render.block(thread["values"])
    if thread["answers"] or not thread["answers_complete"]:
        yield [("Answers", "bold")]
        if not thread["answers_complete"]:
            yield ["  Some may be missing, since an earlier checkpoint is damaged."]
        yield from map(advice.answer, thread["answers"])
    if thread["signals"]:
        more = len(thread["signals"]) == diagnosis.MAX_SIGNALS
        yield [("Queued signals", "bold"), f" (the first {diagnosis.MAX_SIGNALS:,})" * more]
        for one in thread["signals"]:
            yield [f"  {one['name']}", (f"  {render.glance(one['payload'])}", "dim")]
    if thread["tasks"]:
        yield [("Open step", "bold")]
        yield from map(_task, thread["tasks"])
    for wait in thread["waits"]:
        yield from advice.wait(wait, thread["owner"])
    if error := thread["error"]:
        yield [("Error", "bold red")]
        told = without_our_frames(error["traceback"]) or error["summary"]
        yield from (["  ", line] for line in lines_of(told.rstrip()))
    yield from advice.remarks(thread)


def _facts(thread: Data) -> Iterator[str]:
    version = "" if thread["version"] is None else f" version {thread['version']}"
    updated = advice.when(thread["updated_at"])
    step = "no step yet" if thread["step"] is None else f"step {thread['step']}"
    yield f"Graph {thread['graph'] or '(none)'}{version}, {step}, updated {updated}"
    if thread["owner"] is not None:
        yield f"Owner: {thread['owner']}"
    if thread["parent_id"] is not None:
        yield f"Parent: {thread['parent_id']}"
    if any(thread["children"].values()):
        yield f"Children: {advice.children(thread['children'])}"
    if thread["models"]:
        yield f"Models: {', '.join(thread['models'])}"
    limits = thread["budget"] or {}
    used = [
        f"{name} {round(amount, 2 if name == 'seconds' else 6):,}"
        + ("" if limits.get(name) is None else f" of {limits[name]:,}")
        for name, amount in thread["used"].items()
        if amount or limits.get(name) is not None
    ]
    if used:
        yield f"Used: {', '.join(used)}"


def _task(task: Data) -> Line:
    said = [render.glance(task["result"])]
    said += [f"asked {render.glance(asked['value'])}" for asked in task["interrupts"]]
    said += [f"was answered {render.compact(answer)}" for answer in task["answers"].values()]
    said += [task["error"]["summary"]] if task["error"] else []
    indent = "  " if task["top"] else "    "
    notes = [(f"  {part}", "dim") for part in said if part]
    return [indent, render.mark(task["status"]), f" {task['name']}", *notes]


def history(
    thread_id: options.ThreadId,
    limit: options.Limit = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """List a thread's checkpoints, newest first, with the tasks that ran from each."""
    with options.reading(db) as log:
        options.known_thread(log, thread_id)
        found = islice(inspection.history(log, thread_id, with_values=json), limit)
        if json:
            stdout().json_list(found)
        else:
            stdout().lines(_checkpoints(found))


def _checkpoints(found: Iterable[Data]) -> Iterator[Line]:
    parent = None
    for one in found:
        if parent not in (None, one["checkpoint_id"]):
            yield [(f"  (a branch from {parent})", "yellow")]
        parent = one["parent_checkpoint_id"]
        when = render.local_time(one["created_at"])
        yield [
            (f"Step {one['step']:<4}", "bold"),
            f" {one['source']:7}",
            (f"{when}  {one['checkpoint_id']}", "dim"),
        ]
        if one["input"] is not None:
            yield [(f"  given {render.glance(one['input'])}", "dim")]
        yield from (_task(task) for task in one["tasks"] if task["name"] != START)
