"""Works out what runs next from LangGraph's trigger channels and their versions."""

from __future__ import annotations

from typing import Any

from perdure._model.constants import INTERRUPT, MISSING, START, TASKS
from perdure._model.records import Frontier
from perdure.compat.importer.sources import Found

TRIGGER, JOIN = "branch:to:", "join:"


def frontier_of(found: Found, entry: str) -> Frontier:
    nodes: set[str] = set()
    deferred: set[str] = set()
    joins: dict[str, tuple[str, ...]] = {}
    for channel, value in found.channels.items():
        if channel != START and not channel.startswith((TRIGGER, JOIN)):
            continue
        node = entry if channel == START else channel.rpartition(":")[2]
        # A deferred node's channel holds a pair, whose second part says that its time has come.
        held = channel != START and type(value) is list
        value, ready = value if held else (value, True)
        if channel.startswith(JOIN):
            ready = ready and _is_full(channel, value)
            joins |= {channel: tuple(sorted(value))} if value else {}
        elif held:
            deferred.add(node)
        if ready and _is_news(found, channel, node):
            nodes.add(node)
    given = found.channels.get(START, MISSING) if entry in nodes else MISSING
    sends = list(found.channels.get(TASKS) or ())
    return Frontier(tuple(sorted(nodes)), sends, joins, tuple(sorted(deferred)), given)


def _is_full(join: str, seen: set[str]) -> bool:
    return bool(seen) and set("+".join(seen).split("+")) == set(join.split(":")[1].split("+"))


def _is_news(found: Found, channel: str, node: str) -> bool:
    seen = found.whole["versions_seen"].get(node, {}).get(channel)
    return seen is None or bool(found.whole["channel_versions"].get(channel, seen) > seen)


def _nodes_seen(found: Found) -> dict[str, dict[str, Any]]:
    seen = found.whole["versions_seen"]
    return {node: versions for node, versions in seen.items() if versions and node != INTERRUPT}


def writers_of(found: Found) -> tuple[str, ...]:
    """The nodes that ran last."""
    latest = {node: max(versions.values()) for node, versions in _nodes_seen(found).items()}
    newest = max(latest.values(), default=None)
    return tuple(sorted(node for node, version in latest.items() if version == newest))


def entry_of(found: Found) -> str | None:
    """The node that takes the input, if it has run: START, or an entrypoint."""
    return next((node for node, seen in _nodes_seen(found).items() if START in seen), None)
