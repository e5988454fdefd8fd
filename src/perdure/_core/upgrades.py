"""Brings a checkpoint that other code wrote up to this graph: its node names and its state."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from perdure._core import state
from perdure._core.state import Values
from perdure._model.constants import VERSION
from perdure._model.control import Send
from perdure._model.errors import GraphChangedError
from perdure._model.records import PATCH, Checkpoint, Saved, Target, TaskKey
from perdure._plan.plan import Plan


def upgrade(plan: Plan, saved: Saved) -> Saved:
    if plan.renamed:
        saved = _renamed(plan, saved)
    version = version_of(saved.checkpoint)
    return _migrated(plan, saved, version) if version != plan.version else saved


def version_of(checkpoint: Checkpoint) -> str | None:
    version = (checkpoint.metadata or {}).get(VERSION)
    return None if version is None else str(version)


def check_not_newer(plan: Plan, checkpoint: Checkpoint, thread_id: str) -> None:
    version = version_of(checkpoint)
    theirs, ours = _number(version), _number(plan.version)
    if theirs and ours and theirs > ours and version not in plan.migrations:
        raise GraphChangedError(
            f"Thread {thread_id!r} was written by version {version!r} of the graph, and this is "
            f"version {plan.version!r}. Run it with the newer code or, to roll back, pass "
            f"migrations={{{version!r}: function}}."
        )


def _number(version: str | None) -> tuple[int, ...] | None:
    if version is None or not re.fullmatch(r"v?\d+([.-]\d+)*", version, re.ASCII):
        return None
    return tuple(map(int, re.findall(r"\d+", version)))


def _path(plan: Plan, version: str | None) -> list[str | None]:
    """The migrations that lead on from `version`: its own, then those of later versions."""
    listed = list(plan.migrations)
    start, end = _number(version), _number(plan.version)
    numbers = {name: number for name in listed if (number := _number(name))}
    if start and end and start > end:
        return [version] if version in listed else []
    if end and len(numbers) == len(set(listed) - {None}) and (start or version in listed):
        later = [name for name, number in numbers.items() if (start or ()) <= number < end]
        return [*([None] if version is None else []), *sorted(later, key=numbers.__getitem__)]
    return listed[listed.index(version) :] if version in listed else []


def _migrated(plan: Plan, saved: Saved, version: str | None) -> Saved:
    path = _path(plan, version)
    if not path:
        return saved
    values, records = saved.checkpoint.values, dict(saved.records)
    state.complete(plan, values)
    # What finished tasks wrote has the old shape too, so it goes through the migrations.
    for key, record in sorted(records.items(), key=_write_order):
        if key != PATCH and not TaskKey.of(key).is_child and record.version == version:
            values = state.preview(plan, values, record.writes)
            records[key] = replace(record, writes=())
    for step in path:
        values = _through(plan.migrations[step], step, values)
    return Saved(replace(saved.checkpoint, values=values), records)


def _write_order(item: tuple[str, Any]) -> tuple[int, str]:
    send = TaskKey.of(item[0]).send
    return -1 if send is None else send, item[0]


def _through(migration: Callable[[Values], Values], version: str | None, values: Values) -> Values:
    try:
        upgraded = migration(dict(values))
    except Exception as error:
        raise GraphChangedError(
            f"The migration from version {version!r} raised {error!r}. The thread is unchanged."
        ) from error
    if not isinstance(upgraded, dict):
        raise GraphChangedError(
            f"The migration from version {version!r} must return the values as a dict, not "
            f"{upgraded!r:.100}. The thread is unchanged."
        )
    return upgraded


def _renamed(plan: Plan, saved: Saved) -> Saved:
    def name(old: str) -> str:
        return plan.renamed.get(old, old)

    def target(old: Target) -> Any:
        return (
            name(old)
            if isinstance(old, str)
            else Send(name(old.node), old.arg, timeout=old.timeout)
        )

    def join(key: str) -> str:
        kind, sources, end = key.split(":")
        return f"{kind}:{'+'.join(map(name, sources.split('+')))}:{name(end)}"

    checkpoint, old = saved.checkpoint, saved.checkpoint.frontier
    running = {*old.nodes, *(send.node for send in old.sends)}
    frontier = old._replace(
        nodes=tuple(sorted(map(name, old.nodes))),
        sends=[target(send) for send in old.sends],
        joins={join(key): tuple(sorted(map(name, seen))) for key, seen in old.joins.items()},
        deferred=tuple(sorted(map(name, old.deferred))),
    )
    checkpoint = replace(
        checkpoint,
        frontier=frontier,
        writers=tuple(map(name, checkpoint.writers)),
        former={name(node): node for node in running if node in plan.renamed},
    )
    records = {
        key: replace(record, name=name(record.name), goto=[target(t) for t in record.goto])
        for key, record in saved.records.items()
    }
    return Saved(checkpoint, records)
