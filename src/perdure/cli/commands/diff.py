"""`perdure diff`: how the state differs between two checkpoints of a thread."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from perdure._io.sync import SYNC, drive
from perdure._project.errors import UsageError
from perdure._storage.log import RowLog
from perdure._threads import inspection
from perdure._threads.changes import changes_in, dotted
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.cli import options, render
from perdure.cli.terminal import Line, stdout

_HELP = "A checkpoint's id, the start of one, or its step."


def diff(
    thread_id: options.ThreadId,
    first: Annotated[str, typer.Argument(metavar="A", help=_HELP)],
    second: Annotated[str, typer.Argument(metavar="B", help=_HELP)],
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Show what changed in the state from checkpoint A to checkpoint B."""
    with options.reading(db) as log:
        options.known_thread(log, thread_id)
        ids = [checkpoint_named(log, thread_id, name) for name in (first, second)]
        before, after = (_values(log, thread_id, id) for id in ids)
    changes = list(changes_in([], before, after))
    if json:
        found = {"thread_id": to_data(thread_id), "from": ids[0], "to": ids[1], "changes": changes}
        stdout().json(found)
    else:
        stdout().lines([line for one in changes for line in _lines(one)] or [["No difference."]])


def checkpoint_named(log: RowLog, thread_id: str, name: str) -> str:
    """The id of the root graph's checkpoint that an id, the start of one, or a step means."""
    ids = [link.id for link in log.tables.outline(thread_id) if not link.ns]
    if name in ids:
        return name
    if re.fullmatch("-?[0-9]{1,7}", name):
        entries = inspection.entries(log, thread_id)
        found = [entry.id for entry in entries if entry.metadata["step"] == int(name)]
    else:
        found = [id for id in ids if name and id.startswith(name)]
    if len(found) == 1:
        return found[0]
    advice = f"`{render.command('history', thread_id)}` lists its checkpoints."
    if not found:
        raise UsageError(f"Thread {thread_id!r} has no checkpoint {name!r:.80}. {advice}")
    some = ", ".join(found[:3]) + (", ..." if len(found) > 3 else "")
    raise UsageError(f"{name!r} fits {len(found)} checkpoints: {some}. Give a whole id. {advice}")


def _values(log: RowLog, thread_id: str, id: str) -> Any:
    saved = drive(log.reader(thread_id, None).load(SYNC, "", id))
    if saved is None:
        raise UsageError(f"Checkpoint {id} of thread {thread_id!r} has just been pruned.")
    return inspection.values_of(saved.checkpoint.values)


def _lines(change: Data) -> Iterator[Line]:
    where = dotted(change["path"]) or "(the value)"
    for side, sign, style in (("before", "-", "red"), ("after", "+", "green")):
        if side in change:
            yield [(f"{sign} {where}: {render.compact(change[side])}", style)]
