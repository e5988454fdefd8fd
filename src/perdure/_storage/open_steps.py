"""A checkpoint that a run may write on from, and how the state of the next is stored."""

from __future__ import annotations

from msgspec import field

from perdure._model.records import (
    Checkpoint,
)
from perdure._model.structs import Working
from perdure._storage import bodies, recorded_calls
from perdure._storage.bodies import Body
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.trees import Tree, pack
from perdure._storage.dedup import INPUT, SENT, WORTHWHILE, share
from perdure._storage.delta import DICT, SET, diff
from perdure._storage.reader import ROW_COST
from perdure._storage.tables import (
    Row,
)
from perdure._storage.tracker import Chain, KeyUnstorable, track

_SNAPSHOT_SLACK = 16_384  # so that a small state is not snapshotted every few steps


class OpenStep(Working):
    row: Row
    chain: Chain
    records: Body
    has_rows: bool = False  # whether the tasks table may hold any of them
    named: bool = False  # it was read by its id, so it may be old enough to be pruned
    unsent: set[str] = field(default_factory=set)


def encode_state(
    checkpoint: Checkpoint,
    parent: OpenStep | None,
    origin: OpenStep | None,
    body: Body,
    freezer: Freezer,
    records_calls: bool,
) -> Chain:
    """Put the state into `body`: as a delta, or whole if its chain has grown too costly.

    A subgraph's first state may refer to that of its `origin`.
    """
    old = parent.chain if parent else Chain({})
    try:
        values = bodies.document_values(checkpoint)
        document, changes, seen = track(old, values, freezer, checkpoint.untouched)
    except KeyUnstorable as found:
        raise found.error.explained(_blame(checkpoint, found)) from None
    was = old.document.get(SENT)
    may_have_calls = checkpoint.ns or records_calls or was is not None
    if may_have_calls and (sent := _sent(checkpoint, parent, records_calls)) is not None:
        document[SENT] = sent
        if change := [SET, sent] if was is None else diff(was, sent):
            changes[SENT] = change
    removed = []
    for key in old.document:
        if key not in document:
            removed.append(key)
    delta = [DICT, changes, removed, None]
    body["state"], size = delta, len(pack(delta))
    referred = old if origin is None else origin.chain
    if size >= WORTHWHILE and (shared := share(delta, referred.document, referred.found)) != delta:
        body["state"], body["refers"], size = shared, True, len(pack(shared))
        if origin is not None:
            body["origin"] = [origin.row.ns, origin.row.id]
    cost = old.cost + size + ROW_COST
    if parent is None:
        return Chain(document, checkpoint.id, cost, 0, 0, seen)
    if cost <= old.limit:
        return Chain(document, old.base, cost, old.limit, 0, seen)
    size = len(pack(document))
    limit = 2 * size + _SNAPSHOT_SLACK
    if cost <= limit:
        return Chain(document, old.base, cost, max(limit, cost + cost // 4), 0, seen)
    body["state"] = [SET, document]
    body.pop("refers", None)
    return Chain(document, checkpoint.id, size + ROW_COST, limit, 0, seen)


def _sent(checkpoint: Checkpoint, parent: OpenStep | None, is_recorded: bool) -> list[Tree] | None:
    sent: list[Tree] | None = parent.chain.document.get(SENT) if parent else None
    if not checkpoint.ns and not is_recorded:
        return sent if checkpoint.source in ("update", "fork") else None
    found = recorded_calls.passed_on(sent or [], parent.records if parent else {})
    return found if found or not checkpoint.ns else None


def _blame(checkpoint: Checkpoint, found: KeyUnstorable) -> str:
    if found.key == INPUT:
        given = checkpoint.frontier.input
        key = found.error.path.pop() if isinstance(given, dict) and found.error.path else ""
        return f"key {key[1:-1]} of the input" if key else "the input"
    after = ", ".join(map(repr, checkpoint.writers))
    return f"key {found.key!r}" + (f" as it is after node {after}" if after else "")
