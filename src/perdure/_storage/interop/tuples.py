"""Our checkpoints and records in the shapes of LangGraph's saver methods, and back.

The frontier travels in channels with LangGraph's names. What those cannot say is JSON in
`versions_seen`, which every saver keeps as it is. A task's record is one write in our codec;
its other writes are there for code that looks at them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from perdure._model.constants import CONF, INTERRUPT, MISSING, START, TASKS
from perdure._model.control import Send
from perdure._model.errors import DamagedRecordError
from perdure._model.ids import created_at
from perdure._model.records import Checkpoint, Frontier, Lineage, Saved, Status, TaskRecord, Write
from perdure._storage import bodies
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.bodies import Body
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED
from perdure._storage.interop import base
from perdure._storage.interop.base import ERROR, SCHEDULED, CheckpointTuple

_TRIGGER, _JOIN, _CARRIED = "branch:to:", "join:", "__carried__"
_OURS = "__perdure__"
_RECORD = b"perdure record\n"
_POSITION = ("source", "step", "parents")


def is_position(channel: str) -> bool:
    """Whether the channel says what runs next, and is no key of the state."""
    return channel in (START, TASKS, _CARRIED) or channel.startswith((_TRIGGER, _JOIN))


def status_at(head: Checkpoint) -> Status:
    return "paused" if head.frontier.nodes or head.frontier.sends else "done"


def located(thread_id: str, ns: str, id: str | None) -> dict[str, Any]:
    return {CONF: {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": id}}


def foreign(checkpoint: Checkpoint, version: Any, freezer: Freezer) -> base.Checkpoint:
    frontier, lineage = checkpoint.frontier, checkpoint.lineage
    channels = dict(checkpoint.values)
    if frontier.input is not MISSING:
        channels[START] = frontier.input
    channels |= {_TRIGGER + name: None for name in frontier.nodes if name != START}
    channels |= {key: list(seen) for key, seen in frontier.joins.items()}
    if frontier.sends:
        channels[TASKS] = list(frontier.sends)
    if carried := checkpoint.carried:
        channels[_CARRIED] = seal({k: bodies.record_tree(r, freezer) for k, r in carried.items()})
    rest = {
        "deferred": frontier.deferred,
        "writers": checkpoint.writers,
        "call": lineage.call,
        "address": lineage.address,
        "gaps": lineage.gaps,
        "breakpoint": checkpoint.breakpoint,
        "starts": dict(checkpoint.starts or ()),
    }
    return base.Checkpoint(
        v=base.LATEST_VERSION,
        id=checkpoint.id,
        ts=checkpoint.created_at or created_at(checkpoint.id),
        channel_values=channels,
        channel_versions=dict.fromkeys(channels, version),
        versions_seen={_OURS: {"position": json.dumps({k: v for k, v in rest.items() if v})}},
        updated_channels=None,
    )


def native(found: CheckpointTuple, thawer: Thawer) -> Checkpoint:
    given, metadata = found.checkpoint, found.metadata or {}
    channels = given["channel_values"]
    rest = json.loads(given.get("versions_seen", {}).get(_OURS, {}).get("position", "{}"))
    carried = unseal(channels[_CARRIED]) if _CARRIED in channels else {}
    gaps = tuple((after, until) for after, until in rest.get("gaps", ()))
    parents = metadata.get("parents") or {}
    return Checkpoint(
        id=given["id"],
        ns=found.config[CONF].get("checkpoint_ns") or "",
        parent=found.parent_config[CONF].get("checkpoint_id") if found.parent_config else None,
        step=metadata.get("step", -1),
        source=metadata.get("source", "update"),
        values={key: value for key, value in channels.items() if not is_position(key)},
        frontier=_frontier(channels, tuple(rest.get("deferred", ()))),
        writers=tuple(rest.get("writers", ())),
        lineage=Lineage(
            dict(sorted(parents.items())), rest.get("call", ""), rest.get("address", ""), gaps
        ),
        metadata={key: value for key, value in metadata.items() if key not in _POSITION},
        breakpoint=rest.get("breakpoint", False),
        starts={address: (ns, id) for address, (ns, id) in rest.get("starts", {}).items()},
        carried={key: bodies.record_from(tree, thawer) for key, tree in carried.items()},
        created_at=given.get("ts"),
    )


def _frontier(channels: Mapping[str, Any], deferred: tuple[str, ...]) -> Frontier:
    nodes = sorted(key.removeprefix(_TRIGGER) for key in channels if key.startswith(_TRIGGER))
    return Frontier(
        nodes=tuple(nodes or ([START] if START in channels else ())),
        sends=[Send(s.node, s.arg, timeout=s.timeout) for s in channels.get(TASKS, ())],
        joins={k: tuple(sorted(seen)) for k, seen in channels.items() if k.startswith(_JOIN)},
        deferred=deferred,
        input=channels.get(START, MISSING),
    )


def saved(found: CheckpointTuple, thawer: Thawer) -> Saved:
    records = (opened_record(channel, value) for _, channel, value in found.pending_writes or ())
    try:
        return Saved(
            native(found, thawer),
            {key: bodies.record_from(tree, thawer) for key, tree in filter(None, records)},
        )
    except (Damaged, *MALFORMED) as error:
        place = found.config[CONF]
        raise DamagedRecordError(
            f"Checkpoint {place.get('checkpoint_id')} of thread {place.get('thread_id')!r} is "
            f"damaged in its saver: {error!r:.200}. Nothing was changed. Continue from an earlier "
            "one by its checkpoint_id, or restore a backup."
        ) from error


def record_write(key: str, tree: Body) -> Write:
    """On a channel whose later writes replace earlier ones."""
    return SCHEDULED, _RECORD + seal([key, tree])


def opened_record(channel: str, value: Any) -> tuple[str, Body] | None:
    if channel != SCHEDULED or not (isinstance(value, bytes) and value.startswith(_RECORD)):
        return None
    key, tree = unseal(value.removeprefix(_RECORD))
    return key, tree


def plain_writes(record: TaskRecord) -> Sequence[Write]:
    if record.done:
        goto = [(_TRIGGER + t, None) if isinstance(t, str) else (TASKS, t) for t in record.goto]
        return [*record.writes, *goto]
    if record.error:
        return [(ERROR, record.error.summary)]
    asked = [question.interrupt for question in record.pending()]
    return [(INTERRUPT, asked)] if asked else []
