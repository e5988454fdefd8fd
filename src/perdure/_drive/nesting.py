"""How a subgraph finds its namespace and its first step."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

from perdure._core.resume import is_at_breakpoint
from perdure._drive.journal import Journal
from perdure._drive.opening import begin, enter, fork
from perdure._drive.scope import TaskScope
from perdure._model import namespaces
from perdure._model.errors import GraphRecursionError
from perdure._model.records import Lineage, Saved

if TYPE_CHECKING:
    from perdure._drive.run import Run

MAX_DEPTH = 200


async def open_nested(run: Run, caller: TaskScope, input: Any) -> None:
    """A subgraph goes on from where an earlier attempt of the same call left it."""
    journal = run.journal
    if caller.run.depth >= MAX_DEPTH:
        raise GraphRecursionError(
            f"Node {caller.top.node.name!r} calls a graph inside {MAX_DEPTH} others, which is the "
            "limit. If a graph calls itself, check its stop condition, or loop with an edge."
        )
    segment = namespaces.call_segment((*caller.role.slot, caller.count("graphs")))
    run.ns = namespaces.join(caller.ns, segment)
    outer, call = caller.run, ""
    if run.setup.keeps_state:
        run.ns, call = namespaces.without_ids(run.ns), f"{caller.id}/{segment}"
    parents = {**outer.lineage.parents, outer.ns: outer.id_of(caller.step.checkpoint)}
    run.lineage = Lineage(parents, call, f"{caller.address}@{segment}")
    base = None
    if journal is not None:
        if caller.repeats and (own := await _own_checkpoint(run, journal, parents[outer.ns])):
            enter(run, own)
            run.state.at_breakpoint = is_at_breakpoint(own)
            return
        starts = caller.step.checkpoint.starts or {}
        if run.lineage.address in starts and (
            start := await journal.load(run.io, *starts[run.lineage.address])
        ):
            fork(run, enter(run, start), starts)
            return
        base = await _inherited(run, journal) if run.setup.keeps_state else None
    if input is None and base is not None and base.checkpoint.ns == run.ns:
        enter(run, base)
    else:
        begin(run, base, input)


async def _own_checkpoint(run: Run, journal: Journal, since: str) -> Saved | None:
    """This call's newest checkpoint. Calls of a stateful subgraph may interleave."""
    id = await journal.newest(run.io, run.ns)
    while id is not None and (not run.setup.keeps_state or id > since):
        saved = await journal.load(run.io, run.ns, id)
        if saved is None or saved.checkpoint.lineage.call == run.lineage.call:
            return saved
        id = await journal.newest(run.io, run.ns, id)
    return None


async def _inherited(run: Run, journal: Journal) -> Saved | None:
    """A stateful subgraph's newest checkpoint, skipping the branches that time travel left."""
    found = []
    for ns in _under_all_names(run):
        id = await journal.newest(run.io, ns)
        for after, until in reversed(run.root.lineage.gaps):
            if id is not None and after < id < until:
                id = await journal.newest(run.io, ns, after)
        found += [(id, ns)] if id else []
    return await journal.load(run.io, *max(found)[::-1]) if found else None


def _under_all_names(run: Run) -> Iterator[str]:
    """Its namespace, and those that it had before nodes around it were renamed."""
    names = [[name] for name in namespaces.segments(run.ns)]
    while run.caller is not None:
        run = run.caller.run
        if run.plan.renamed:
            own = names[len(namespaces.node_names(run.ns)) if run.ns else 0]
            own += [old for old, new in run.plan.renamed.items() if new == own[0]]
    return map("|".join, product(*names))
