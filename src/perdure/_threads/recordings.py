"""A thread's recorded calls, read without its graph."""

from __future__ import annotations

from collections.abc import Iterator

from perdure._model.crossings import RecordedCall
from perdure._model.ports import Storable
from perdure._storage import bodies
from perdure._storage.log import RowLog
from perdure._threads.data import to_data
from perdure._threads.inspection import Data, moment


def calls_by_step(
    log: RowLog, thread_id: str, graph: Storable | None = None
) -> dict[str, list[RecordedCall]]:
    """By the root checkpoint that led to them. One task's are in the order of their ends."""
    reader, found = log.reader(thread_id, graph), dict[str, list[RecordedCall]]()
    for ns in log.tables.namespaces(thread_id):
        for stored in reader.all_stored(ns):
            root = bodies.parents_from(stored.body).get("", stored.row.id)
            found.setdefault(root, []).extend(reader.calls(stored))
    return found


def calls(log: RowLog, thread_id: str) -> Iterator[Data]:
    """As JSON data, oldest first, without those by which the engine keeps its own books."""
    for checkpoint_id, made in sorted(calls_by_step(log, thread_id).items()):
        for call in sorted(made, key=lambda call: call.at):
            if call.kind not in ("run", "cache"):
                yield {"checkpoint_id": checkpoint_id, **shown(call)}


def shown(call: RecordedCall) -> Data:
    own: Data = {"request": call.request, "result": call.result}
    if call.kind == "model":
        used = call.usage
        own = {"messages": call.messages, "tools": call.tools, "parameters": call.request}
        own["reply"] = call.result[0] if call.result else None
        own["usage"] = used and {"input_tokens": used.read, "output_tokens": used.written}
        own["cost"] = used and used.cost
    error = call.error and {"type": call.error.type, "message": call.error.message}
    about = {"kind": call.kind, "name": call.name, "node": call.node, "at": moment(call.at)}
    outcome = {"seconds": call.seconds, "error": error, "paused": bool(call.asked)}
    return to_data(about | own | outcome)  # type: ignore[no-any-return]
