"""`perdure threads`, `show` and `history`: what a database holds."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import islice
from typing import Annotated

import typer

from perdure._model.constants import START
from perdure.cli import inspection, options, render
from perdure.cli.inspection import Data
from perdure.cli.terminal import Line, lines_of, stdout


class Status(StrEnum):
    running = "running"
    paused = "paused"
    done = "done"
    error = "error"
    crashed = "crashed"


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
        found = (info for info in log.threads() if status in (None, inspection.status_of(info)))
        _list(map(inspection.summary, islice(found, limit)), status, json)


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


def show(thread_id: options.ThreadId, db: options.Db = None, json: options.Json = False) -> None:
    """Show a thread's state, and what it waits for."""
    with options.reading(db) as log:
        thread = inspection.detail(log, options.known_thread(log, thread_id))
    if json:
        stdout().json(thread)
    else:
        stdout().lines(_detail(thread))


def _detail(thread: Data) -> Iterator[Line]:
    yield [(f"Thread {thread['thread_id']}", "bold"), ": ", render.status(thread["status"])]
    updated = render.local_time(thread["updated_at"])
    yield [(f"Graph {thread['graph']}, step {thread['step']}, updated {updated}", "dim")]
    if thread["context_withheld"]:
        yield ["Its context was not stored, so whoever continues it must give that again."]
    yield [("Values", "bold")]
    yield from render.block(thread["values"])
    if thread["tasks"]:
        yield [("Open step", "bold")]
        yield from map(_task, thread["tasks"])
    yield from render.questions(thread["interrupts"])
    if error := thread["error"]:
        yield [("Error", "bold red")]
        yield from (["  ", line] for line in lines_of(error["summary"]))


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
