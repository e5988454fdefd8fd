"""`perdure delete`: deletes threads for good."""

from __future__ import annotations

from typing import Annotated

import typer

from perdure._storage.tables import busy
from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.terminal import stdout


def delete(
    thread_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The threads' ids.")],
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Delete threads for good, with their history, signals, runs and crons."""
    thread_ids = list(dict.fromkeys(thread_ids))
    with options.threads_with(db, *thread_ids) as threads:
        for thread_id in thread_ids:  # first, so that none is deleted if one cannot be
            if threads.get(thread_id).status == "running":
                raise busy(thread_id)
        for thread_id in thread_ids:
            threads.delete(thread_id)
            if not json:
                stdout().say(f"Deleted thread {thread_id}.")
    if json:
        stdout().json(to_data({"deleted": thread_ids}))
