"""`perdure diff`: how the state differs between two checkpoints of a thread."""

from __future__ import annotations

import json as jsons
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Annotated, Any

import typer

from perdure._drive.sync import SYNC, drive
from perdure._storage.log import RowLog
from perdure.cli import inspection, options, render
from perdure.cli.data import TYPE, to_data
from perdure.cli.exits import UsageError
from perdure.cli.inspection import Data
from perdure.cli.terminal import Line, stdout

Path = list[str | int]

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
    changes = list(_changes([], before, after))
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
        found = list(_at_step(log, thread_id, int(name)))
    else:
        found = [id for id in ids if name and id.startswith(name)]
    if len(found) == 1:
        return found[0]
    advice = f"`{render.command('history', thread_id)}` lists its checkpoints."
    if not found:
        raise UsageError(f"Thread {thread_id!r} has no checkpoint {name!r:.80}. {advice}")
    some = ", ".join(found[:3]) + (", ..." if len(found) > 3 else "")
    raise UsageError(f"{name!r} fits {len(found)} checkpoints: {some}. Give a whole id. {advice}")


def _at_step(log: RowLog, thread_id: str, step: int) -> Iterator[str]:
    reader, before = log.reader(thread_id, None), None
    while entries := drive(reader.page(SYNC, "", before, 100)):
        yield from (entry.id for entry in entries if entry.metadata["step"] == step)
        before = entries[-1].id


def _values(log: RowLog, thread_id: str, id: str) -> Any:
    saved = drive(log.reader(thread_id, None).load(SYNC, "", id))
    if saved is None:
        raise UsageError(f"Checkpoint {id} of thread {thread_id!r} has just been pruned.")
    return inspection._values(saved.checkpoint.values)


def _changes(path: Path, old: Any, new: Any) -> Iterator[Data]:
    if type(old) is type(new) is dict and old.get(TYPE) == new.get(TYPE):
        for key in {**old, **new}:
            if key not in new:
                yield {"path": [*path, key], "change": "removed", "before": old[key]}
            elif key not in old:
                yield {"path": [*path, key], "change": "added", "after": new[key]}
            else:
                yield from _changes([*path, key], old[key], new[key])
    elif type(old) is type(new) is list:
        yield from _in_list(path, old, new)
    elif jsons.dumps(old) != jsons.dumps(new):  # unlike `!=`, it tells 1 from 1.0 and true
        yield {"path": path, "change": "changed", "before": old, "after": new}


def _in_list(path: Path, old: list[Any], new: list[Any]) -> Iterator[Data]:
    """A removed item has its old index, and any other its new one."""
    olds, news = ([jsons.dumps(item, sort_keys=True) for item in items] for items in (old, new))
    for kind, start, end, new_start, new_end in SequenceMatcher(None, olds, news).get_opcodes():
        if kind != "equal" and end - start == new_end - new_start:
            for n in range(end - start):
                yield from _changes([*path, new_start + n], old[start + n], new[new_start + n])
        elif kind != "equal":
            for n in range(start, end):
                yield {"path": [*path, n], "change": "removed", "before": old[n]}
            for n in range(new_start, new_end):
                yield {"path": [*path, n], "change": "added", "after": new[n]}


def _lines(change: Data) -> Iterator[Line]:
    where = "".join(f"[{part}]" if type(part) is int else f".{part}" for part in change["path"])
    where = where.removeprefix(".") or "(the value)"
    for side, sign, style in (("before", "-", "red"), ("after", "+", "green")):
        if side in change:
            yield [(f"{sign} {where}: {render.compact(change[side])}", style)]
