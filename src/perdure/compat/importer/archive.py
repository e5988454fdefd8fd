"""A thread as one JSON document that keeps every type, whatever tool saves it again.

Its records are the log's trees. Editors and other languages turn 1.0 into 1, round long numbers
and sort keys, so those are spelt out in objects whose one key starts with `$`.
"""

from __future__ import annotations

import sys
from base64 import b64decode, b64encode
from typing import Any

from msgspec.msgpack import Ext

from perdure._drive.timers_and_signals import checked_name
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.errors import DamagedRecordError, UnstorableValueError
from perdure._storage import copies
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec import trees
from perdure._storage.codec.freeze import Serializer
from perdure._storage.codec.trees import Tree
from perdure._storage.copies import Copy
from perdure._storage.interop.saver import Saver
from perdure._storage.tables import SEALED, Row, TaskRow, ThreadRow
from perdure._threads import inspection
from perdure.compat.importer.checks import check_copy

KIND, VERSION = "perdure thread", 2  # version 1 has no signals and no count of crashes

_TAGS = {name.lower(): tag for name, tag in vars(trees).items() if type(tag) is Ext}
_TAG_NAMES = {tag.code: name for name, tag in _TAGS.items()}
_ORDER = "$order"
_EXACT = 2**53  # the largest whole number that every JSON reader keeps
_STATUSES = ("paused", "stopped", "done", "error")
_ADDED: dict[str, Any] = {"signals": [], "crashes": 0}  # since version 1
_WITHHELD = {"$withheld": True}


def export_thread(saver: Saver, thread_id: str) -> dict[str, Any]:
    """The thread as data for `json.dump`. It is not encrypted, even if the database is."""
    log = saver._log
    copy = copies.read(log, thread_id, with_signals=True)
    if copy is None:
        raise ValueError(f"There is no thread {thread_id!r} in {log.tables.where}.")
    waits = (
        inspection.pending(inspection.newest(log, thread_id)) if log.has_children(thread_id) else ()
    )
    if log.has_children(thread_id, open=True) or any(one.kind == "children" for one in waits):
        raise ValueError(
            f"Thread {thread_id!r} waits for children or approvals, which are threads of their own "
            "and would be left behind. Export it once they have ended, or use `perdure copy`."
        )

    def opened(blob: bytes | None) -> Any:
        try:
            return _spelt(unseal(blob, log.serde)) if blob else None if blob is None else _WITHHELD
        except (Damaged, *trees.MALFORMED) as error:
            raise DamagedRecordError(
                f"A record of thread {thread_id!r} in {log.tables.where} is damaged: {error}."
            ) from error

    row = copy.thread
    plain = ("thread_id", "status", "graph", "owner", "created_at", "updated_at", "wake_at")
    return {
        "kind": KIND,
        "version": VERSION,
        **{name: getattr(row, name) for name in (*plain, "crashes")},
        **{name: opened(getattr(row, name)) for name in SEALED},
        "signals": [{"name": name, "payload": opened(body)} for name, body in copy.signals],
        "checkpoints": [{**r._asdict(), "body": opened(r.body)} for r in copy.checkpoints],
        "tasks": [{**task._asdict(), "body": opened(task.body)} for task in copy.tasks],
    }


def copy_from(document: Any, serde: Serializer | None) -> Copy:
    """Raises `ValueError` unless every checkpoint in `document` can be read."""
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ValueError("it is not what `perdure export` writes")
    if document.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"it has version {document.get('version')!r:.20}, and this release of Perdure reads "
            f"versions up to {VERSION}"
        )
    try:
        copy = _copy(_ADDED | document if document["version"] == 1 else document, serde)
        check_copy(copy, serde)
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (*trees.MALFORMED, OverflowError, DamagedRecordError, UnstorableValueError) as error:
        why = error.__cause__ if isinstance(error, DamagedRecordError) else error
        raise ValueError(f"a record in it has been altered ({why})") from None
    return copy


def _field(fields: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(value := fields[name], kind):
        raise TypeError(f"its {name} cannot be {value!r:.60}")
    return value


def _copy(document: dict[str, Any], serde: Serializer | None) -> Copy:
    def row(kind: Any, fields: dict[str, Any]) -> Any:
        texts = [_field(fields, n, str | None if n == "parent" else str) for n in kind._fields[:-1]]
        return kind(*texts, seal(_tree(_field(fields, "body", dict)), serde))

    def signal(fields: dict[str, Any]) -> tuple[str, bytes]:
        return checked_name(fields["name"]), seal(_tree(fields["payload"]), serde)

    return Copy(
        _thread(document, serde),
        [row(Row, one) for one in _field(document, "checkpoints", list)],
        [row(TaskRow, one) for one in _field(document, "tasks", list)],
        [signal(one) for one in _field(document, "signals", list)],
    )


def _thread(document: dict[str, Any], serde: Serializer | None) -> ThreadRow:
    def sealed(data: Any) -> Any:
        return None if data is None else b"" if data == _WITHHELD else seal(_tree(data), serde)

    def number(name: str, most: float = 2e11) -> float:
        if not 0 <= (given := float(document[name])) <= most:
            raise ValueError(f"its {name} cannot be {given}")
        return given

    if document["status"] not in _STATUSES:
        raise ValueError(f"its status is not one of {', '.join(_STATUSES)}")
    return ThreadRow(
        thread_id_of({CONF: {"thread_id": _field(document, "thread_id", str)}}),
        0,
        document["status"],
        _field(document, "graph", str),
        number("created_at"),
        number("updated_at"),
        owner=_field(document, "owner", str | None),
        wake_at=None if document["wake_at"] is None else number("wake_at", sys.float_info.max),
        crashes=int(number("crashes", 10**6)),
        **{name: sealed(document[name]) for name in SEALED},
    )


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
    if kind is int and abs(tree) > _EXACT:
        return {"$int": str(tree)}
    if kind not in (str, int, bool, type(None)):
        raise ValueError(f"it holds a {kind.__name__}")
    return tree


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
