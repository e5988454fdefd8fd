"""What a run is given before it starts: by its graph, and by its call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from perdure._model.policies import RetryPolicy
from perdure._model.ports import Log
from perdure._model.records import NOTHING, Durability, QueuedStart
from perdure._model.runtime import RunControl
from perdure._model.snapshots import Config

if TYPE_CHECKING:
    from perdure._model.budgets import Budget


# What a run that goes on from a call takes from it, or a breakpoint would lapse.
REPEATED = ("interrupt_before", "interrupt_after", "durability")


class GraphSetup(Struct, frozen=True):
    """What the graph was compiled with or, in a subgraph, borrows from its caller."""

    name: str = ""
    store: Any = None
    cache: Any = None
    saver: Any = None
    log: Log | None = None  # only in a root
    step_timeout: float | None = None
    config: Config | None = None
    saves: bool = True  # False for a subgraph that keeps no checkpoints
    keeps_state: bool = False  # True for a subgraph whose state lasts across calls
    records: bool = False  # whether the calls of its tasks are stored
    may_record: bool = True


class RunOptions(Struct, frozen=True):
    """What a call asks for. Where it leaves a field out, the graph or the thread supplies it."""

    context: Any = None
    interrupt_before: Any = ()
    interrupt_after: Any = ()
    durability: Durability | None = None
    control: RunControl | None = None
    budget: Budget | None = None
    caller_id: str | None = None  # the user who made the call
    started_by_worker: bool = False
    preauthorized: bool = False  # a server has let the caller in, whoever owns the thread
    shields_guest: bool = True  # from errors. A server decides for each of its readers instead
    queued: QueuedStart | None = None  # if it is a worker's attempt at a queued run
    retry_errors: tuple[RetryPolicy, ...] = ()  # a worker's, for when the run fails
    parent: str | None = None  # of its thread, if that is new
    spares_pause: bool = False  # its input is refused if it would drop unfinished work

    # Worked out from those.
    user_id: str | None = None  # whom the run acts as: the thread's owner
    budget_given: bool = False  # by the call, and not by the graph
    repeatable: Mapping[str, Any] = NOTHING  # what a worker must repeat of the call


NO_OPTIONS = RunOptions()
