"""Makes a run's checkpoints, and opens the step that starts from each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure._core import state
from perdure._core.state import Values
from perdure._core.step import hits, open_step
from perdure._drive.journal import Journal
from perdure._drive.ownership import copied
from perdure._model.config import stored_metadata
from perdure._model.constants import MODELS, VERSION
from perdure._model.control import Send
from perdure._model.records import Checkpoint, Frontier, Source

if TYPE_CHECKING:
    from perdure._drive.run import Run


def close_step(run: Run) -> None:
    """Every task of the step is done."""
    step, plan, options = run.step, run.plan, run.options
    values, frontier, writes = step.close()
    if options.interrupt_before or options.interrupt_after:
        ran = step.frontier if step.branches is None else Frontier(step.branches.last_nodes())
        after = hits(options.interrupt_after, plan, ran)
        run.state.at_breakpoint = after or hits(options.interrupt_before, plan, frontier)
    if run.state.single_steps:
        run.state.at_breakpoint = True
    if options.budget is not None and step.tasks[0].node.action is not None:
        run.metered().count_step()
    old, run.state.offers = step.checkpoint, None
    writers = step.frontier.nodes or old.writers
    new = Checkpoint("", run.ns, old.id, old.step + 1, "loop", values, frontier, writers)
    if step.branches is not None:
        new.step, new.writers = new.step + step.branches.depth, step.branches.last_nodes()
    if old.untouched and run.fanout is None and step.passive:
        new.untouched = state.leaves_intact(plan, writes)
    if run.journal is not None:
        _record(run, run.journal, new)
    run.step = open_step(plan, new)
    run.show_if_written(values, writes)


def follow(
    run: Run,
    parent: Checkpoint | None,
    source: Source,
    values: Values,
    frontier: Frontier,
    rewound: bool = False,
) -> None:
    """Open the step of a checkpoint that no step led to. `rewound` says that it branches."""
    checkpoint = draft(run, parent, source, values, frontier)
    # Spares a long conversation two of the four checks that each turn would make of it.
    if run.setup.log is not None and run.options.durability != "exit":
        checkpoint.untouched = not (run.plan.migrations or run.plan.channels)
    branch(run, checkpoint, rewound)


def draft(
    run: Run, parent: Checkpoint | None, source: Source, values: Values, frontier: Frontier
) -> Checkpoint:
    if parent is None:
        return Checkpoint("", run.ns, None, -1, source, values, frontier)
    id = parent.id if parent.ns == run.ns else None
    return Checkpoint("", run.ns, id, parent.step + 1, source, values, frontier, parent.writers)


def branch(run: Run, checkpoint: Checkpoint, rewound: bool) -> None:
    if (journal := run.journal) is not None:
        if rewound and not run.ns:
            gap = (checkpoint.parent or "", journal.next_id())
            run.lineage = run.lineage._replace(gaps=(*run.lineage.gaps, gap))
        _record(run, journal, checkpoint)
    run.step = open_step(run.plan, checkpoint)


def _as_it_is_now(run: Run, checkpoint: Checkpoint) -> Checkpoint:
    old = checkpoint.frontier
    values, input, *args = copied(run, [checkpoint.values, old.input, *(s.arg for s in old.sends)])
    sends = [Send(s.node, arg, timeout=s.timeout) for s, arg in zip(old.sends, args, strict=True)]
    return replace(checkpoint, values=values, frontier=old._replace(sends=sends, input=input))


def _record(run: Run, journal: Journal, checkpoint: Checkpoint) -> None:
    plan, own = run.plan, run.state
    if own.metadata is None:
        version = {} if plan.version is None else {VERSION: plan.version}
        own.metadata = {**stored_metadata(run.config), **version}
    models = own.meter and own.meter.spending.models
    if models and own.metadata.get(MODELS) is not models:
        own.metadata = {**own.metadata, MODELS: models}
    checkpoint.id, checkpoint.breakpoint = journal.next_id(), own.at_breakpoint
    checkpoint.lineage, checkpoint.metadata = run.lineage, own.metadata
    stored = state.tracked(plan, checkpoint) if plan.untracked else checkpoint
    if journal.defers:  # it may be encoded after its tasks have edited what they were handed
        stored = _as_it_is_now(run, stored)
    journal.checkpoint(stored)
