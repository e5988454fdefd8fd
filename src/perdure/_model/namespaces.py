"""Namespaces, which say where in nested graphs a checkpoint belongs.

The root's is empty. A subgraph's is `node:task_id` after its caller's, joined by `|`. When one
task makes several calls, a last segment of digits and dots tells them apart.
"""

from collections.abc import Sequence


def join(outer: str, segment: str) -> str:
    return f"{outer}|{segment}" if outer and segment else outer or segment


def call_segment(positions: Sequence[int]) -> str:
    """Empty for a task's first call."""
    trimmed = list(positions)
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return ".".join(map(str, trimmed))


def _is_call(segment: str) -> bool:
    return not segment.strip("0123456789.")


def node_names(ns: str) -> list[str]:
    """The nodes that lead from the root to `ns`."""
    segments = ns.split("|")
    # A stateful subgraph's namespace has no ids, so only its first segment is sure to be a name.
    return [s.partition(":")[0] for n, s in enumerate(segments) if n == 0 or not _is_call(s)]


def without_ids(ns: str) -> str:
    """The namespace of a subgraph whose state lasts across calls: `ns` without its task ids."""
    outer, _, last = ns.rpartition("|")
    return join("|".join(node_names(ns)), last if outer and _is_call(last) else "")


def segments(ns: str) -> tuple[str, ...]:
    return tuple(ns.split("|")) if ns else ()
