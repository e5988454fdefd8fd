"""`perdure fork`: copies a thread."""

from __future__ import annotations

from typing import Annotated

import typer

from perdure._project.errors import UsageError
from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.commands.diff import checkpoint_named
from perdure.cli.reports import as_wrong_usage
from perdure.cli.terminal import stdout


def fork(
    thread_id: options.ThreadId,
    new_id: Annotated[
        str | None, typer.Argument(metavar="[NEW_ID]", help="By default a random one.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="End at this checkpoint id or step.")
    ] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Copy a thread, or its history up to a checkpoint, and print the copy's id."""
    if new_id == "":  # most likely a shell variable that is not set
        raise UsageError("NEW_ID is empty. Give an id, or omit it for a random one.")
    with options.threads_with(db, thread_id) as threads:
        end = None if at is None else checkpoint_named(threads._log, thread_id, at)
        with as_wrong_usage(ValueError):
            copy = threads.fork(thread_id, new_id, checkpoint_id=end)
    if json:
        stdout().json(to_data({"thread_id": copy.thread_id, "status": copy.status}))
    else:
        stdout().say(copy.thread_id)
