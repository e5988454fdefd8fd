"""`perdure signal`: queues a signal for a thread, even while it runs."""

from __future__ import annotations

from typing import Annotated

import typer

from perdure._drive.timers_and_signals import checked_name
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.errors import UnstorableValueError
from perdure._model.records import ThreadInfo
from perdure._project.errors import UsageError
from perdure._storage.log import RowLog
from perdure._threads import diagnosis, inspection
from perdure._threads.data import to_data
from perdure.cli import json_input, options
from perdure.cli.options import option
from perdure.cli.reports import as_wrong_usage
from perdure.cli.terminal import stderr, stdout


def signal(
    thread_id: options.ThreadId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As given to wait_for().")],
    payload: Annotated[
        str | None, typer.Argument(metavar="[JSON|@FILE|-]", help="By default null.")
    ] = None,
    early: Annotated[
        bool, typer.Option("--early", help="Queue it even if the thread has not begun.")
    ] = False,
    key: Annotated[
        str | None, option("--key", "TEXT", "A repeat with this key is dropped.")
    ] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Queue a signal for a thread's wait_for(). A worker then wakes the thread."""
    value = None if payload is None else json_input.read("PAYLOAD", payload)
    with options.reading(db) as log:
        info = log.thread(thread_id)
        if info is None and not (early and thread_id):
            raise UsageError(
                f"There is no thread {thread_id!r} in {log.tables.where}. "
                "To queue a signal for a thread that has yet to begin, add --early."
            )
        doubt = info and _doubt(log, info, name)
        with as_wrong_usage(ValueError, UnstorableValueError):
            log.send(
                thread_id_of({CONF: {"thread_id": thread_id}}), None, checked_name(name), value, key
            )
    if doubt:
        stderr().warning(f"{doubt} The signal stays queued.")
    if json:
        stdout().json(to_data({"thread_id": thread_id, "name": name, "payload": value}))
    else:
        stdout().say(f"Queued signal {name} for thread {thread_id}.")


def _doubt(log: RowLog, info: ThreadInfo, name: str) -> str | None:
    """Why the signal will not wake the thread, if that is plain already."""
    if info.status in ("done", "error"):
        return f"the thread has {'finished' if info.status == 'done' else 'failed'}."
    found = diagnosis.standing(log, info, inspection.newest(log, info.thread_id))
    names = sorted({wait["signal"] for wait in found["waits"] if wait["kind"] == "signal"})
    if names and to_data(name) not in names:
        return f"the thread waits for {', '.join(names)}, and not for {name}."
    return "the thread was cancelled." if found["cancelled"] else None
