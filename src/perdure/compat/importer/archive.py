"""A thread as one JSON document that keeps every type, whatever tool saves it again.

Its records are the log's trees. Editors and other languages turn 1.0 into 1, round long numbers
and sort keys, so those are spelt out in objects whose one key starts with `$`.
"""

from __future__ import annotations

import math
from base64 import b64decode, b64encode
from typing import Any

from msgspec.msgpack import Ext

from perdure._drive.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.errors import DamagedRecordError
from perdure._storage import copies
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec import trees
from perdure._storage.codec.freeze import Serializer
from perdure._storage.codec.trees import Tree
from perdure._storage.copies import Copy
from perdure._storage.interop.saver import Saver
from perdure._storage.log import RowLog
from perdure._storage.memory import MemoryTables
from perdure._storage.tables import SEALED, Row, TaskRow, ThreadRow

KIND, VERSION = "perdure thread", 1

_TAGS = {name.lower(): tag for name, tag in vars(trees).items() if type(tag) is Ext}
_TAG_NAMES = {tag.code: name for name, tag in _TAGS.items()}
_ORDER = "$order"
_EXACT = 2**53  # the largest whole number that every JSON reader keeps
_STATUSES = ("paused", "stopped", "done", "error")
_WITHHELD = {"$withheld": True}


def export_thread(saver: Saver, thread_id: str) -> dict[str, Any]:
    """The thread as data for `json.dump`. It is not encrypted, even if the database is."""
    log = saver._log
    copy = copies.read(log, thread_id)
    if copy is None:
        raise ValueError(f"There is no thread {thread_id!r} in {log.tables.where}.")

    def opened(blob: bytes | None) -> Any:
        try:
            return _spelt(unseal(blob, log.serde)) if blob else None if blob is None else _WITHHELD
        except Damaged as error:
            raise DamagedRecordError(
                f"A record of thread {thread_id!r} in {log.tables.where} is damaged: {error}."
            ) from error

    row = copy.thread
    plain = ("thread_id", "status", "graph", "owner", "created_at", "updated_at", "wake_at")
    return {
        "kind": KIND,
        "version": VERSION,
        **{name: getattr(row, name) for name in plain},
        **{name: opened(getattr(row, name)) for name in SEALED},
        "checkpoints": [{**r._asdict(), "body": opened(r.body)} for r in copy.checkpoints],
        "tasks": [{**task._asdict(), "body": opened(task.body)} for task in copy.tasks],
    }


def copy_from(document: Any, serde: Serializer | None) -> Copy:
    """Raises `ValueError` unless every checkpoint in `document` can be read."""
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ValueError("it is not what `perdure export` writes")
    if document.get("version") != VERSION:
        raise ValueError(
            f"it has version {document.get('version')!r:.20}, and this release of Perdure reads "
            f"version {VERSION}"
        )
    try:
        copy = _copy(document, serde)
        _check(copy, serde)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (*trees.MALFORMED, OverflowError, DamagedRecordError) as error:
        why = error.__cause__ if isinstance(error, DamagedRecordError) else error
        raise ValueError(f"a record in it has been altered ({why})") from None
    return copy


def _field(fields: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(value := fields[name], kind):
        raise TypeError(f"its {name} cannot be {value!r:.60}")
    return value


def _copy(document: dict[str, Any], serde: Serializer | None) -> Copy:
    def sealed(data: Any) -> Any:
        return None if data is None else b"" if data == _WITHHELD else seal(_tree(data), serde)

    def row(kind: Any, fields: dict[str, Any]) -> Any:
        texts = [_field(fields, n, str | None if n == "parent" else str) for n in kind._fields[:-1]]
        return kind(*texts, sealed(_field(fields, "body", dict)))

    def moment(name: str) -> float:
        if not 0 <= (seconds := float(document[name])) <= (math.inf if name == "wake_at" else 2e11):
            raise ValueError(f"its {name} cannot be {seconds}")
        return seconds

    if document["status"] not in _STATUSES:
        raise ValueError(f"its status is not one of {', '.join(_STATUSES)}")
    thread = ThreadRow(
        thread_id_of({CONF: {"thread_id": _field(document, "thread_id", str)}}),
        0,
        document["status"],
        _field(document, "graph", str),
        moment("created_at"),
        moment("updated_at"),
        owner=_field(document, "owner", str | None),
        wake_at=None if document["wake_at"] is None else moment("wake_at"),
        **{name: sealed(document[name]) for name in SEALED},
    )
    rows = [row(Row, one) for one in document["checkpoints"]]
    return Copy(thread, rows, [row(TaskRow, one) for one in document["tasks"]])


def _check(copy: Copy, serde: Serializer | None) -> None:
    scratch = RowLog(MemoryTables(), serde)
    copies.write(scratch, copy)
    reader = scratch.reader(copy.thread.thread_id, None)
    for ns in scratch.tables.namespaces(copy.thread.thread_id):
        before = None
        while page := reader.stored_page(ns, before, 100):
            if before is None:
                reader.thaw(page[0])
            before = page[-1].row.id


# Loops, not comprehensions: a tree may be half as deep as Python's stack.


def _spelt(tree: Tree) -> Any:
    kind = type(tree)
    if kind is list:
        return list(map(_spelt, tree))
    if kind is dict:
        spelt = dict(zip(map(_escaped, tree), map(_spelt, tree.values()), strict=True))
        if len(tree) > 1 and (list(tree) != sorted(tree) or not all(map(_sorts_alike, tree))):
            spelt[_ORDER] = list(spelt)
        return spelt
    if kind is Ext:
        return {"$tag": _TAG_NAMES[tree.code]}
    if kind is bytes:
        return {"$bytes": b64encode(tree).decode()}
    if kind is float:
        return {"$float": repr(tree)}
    return {"$int": str(tree)} if kind is int and abs(tree) > _EXACT else tree


def _sorts_alike(key: str) -> bool:
    return key.isascii() and key.isalpha() and key.islower()


def _escaped(key: str) -> str:
    return f"${key}" if key.startswith("$") else key


_SPELT_OUT: dict[str, Any] = {
    "$tag": _TAGS.__getitem__,
    "$bytes": lambda text: b64decode(text, validate=True),
    "$float": float,
    "$int": int,
}


def _tree(data: Any) -> Tree:
    if type(data) is list:
        return list(map(_tree, data))
    if type(data) is float and data.is_integer():  # a float of the thread's would be spelt out
        return int(data)
    if type(data) is not dict:
        return data
    if len(data) == 1 and (key := next(iter(data))) in _SPELT_OUT:
        return _SPELT_OUT[key](data[key])
    tree = {}
    for key in dict.fromkeys([*data.get(_ORDER, ()), *data]):
        if key != _ORDER and key in data:
            tree[key.removeprefix("$")] = _tree(data[key])
    return tree
