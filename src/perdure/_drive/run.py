"""One call of one graph: the loop from its first step to its end, pause or error."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import field
from msgspec.structs import replace

from perdure._core import access, state
from perdure._core.state import Values
from perdure._core.step import Step, Task
from perdure._drive import (
    bridge,
    checkpoints,
    eager_steps,
    ending,
    events,
    guests,
    nesting,
    opening,
    outside,
    queued_runs,
    steps,
    tasks,
)
from perdure._drive.journal import Journal
from perdure._drive.options import GraphSetup, RunOptions
from perdure._drive.ownership import copied
from perdure._drive.scope import TaskScope
from perdure._drive.stream_buffers import StreamFanout
from perdure._io import forks
from perdure._io.driver import CLOCK, Driver, Group, Stopped
from perdure._model import foreign
from perdure._model.config import thread_id_of
from perdure._model.constants import DEFAULT_RECURSION_LIMIT
from perdure._model.control import Interrupt
from perdure._model.errors import (
    GraphDrained,
    GraphInterrupt,
    GraphRecursionError,
)
from perdure._model.ids import derived_id
from perdure._model.ports import Log
from perdure._model.records import (
    NO_LINEAGE,
    Checkpoint,
    Lineage,
    Write,
)
from perdure._model.runtime import RunControl
from perdure._model.structs import Working
from perdure._plan.plan import Plan, View

if TYPE_CHECKING:
    from perdure._drive.meter import Meter

_BREATH = 16  # steps that an async run may take before other tasks get a turn
_UNOPENED: Any = None
_making = threading.RLock()
forks.register(sys.modules[__name__], "_making")


Rehearsal = Callable[["Run", Journal], Awaitable[Any]]


def _open_root(input: Any, run: Run, journal: Journal) -> Awaitable[None]:
    return opening.open_root(run, journal, input)


class RunState(Working):
    """What changes while a run goes on, beside its step. Only `_drive` writes it."""

    control: RunControl | None = None  # made on demand, if the caller brings none
    stop: int = 0  # the last step number that the recursion limit allows
    offers: dict[str, Any] | None = None  # answers that wait for their question, by address
    resumed: bool = False
    at_breakpoint: bool = False
    abandoned: bool = False
    stand_in: outside.StandIn | None = None  # see `outside.stand_in_of`
    single_steps: bool = False  # it stops after each step, as at a breakpoint
    group: Group | None = None  # the tasks of this step, unless one runs inline
    meter: Meter | None = None  # in a root, or a subgraph with a budget
    # In a root: the tasks, at any depth, whose sync code an async run has put on a thread.
    offloaded: set[object] = field(default_factory=set)
    shown: Values | None = None  # the values after the last step that wrote to the run's view
    interrupts: tuple[Interrupt[Any], ...] = ()
    metadata: Mapping[str, Any] | None = None  # of its checkpoints
    id_seed: str = ""  # of its checkpoints, if they are not saved


class Run(Working):
    plan: Plan
    io: Driver
    config: dict[str, Any]
    caller: TaskScope | None  # the task that called this graph, if it runs as a subgraph
    view: View  # what its results and streams show
    setup: GraphSetup
    options: RunOptions
    state: RunState

    # Where it stands in its thread.
    step: Step = _UNOPENED
    ns: str = ""
    lineage: Lineage = NO_LINEAGE
    journal: Journal | None = None

    # Who watches it.
    span: bridge.Span | None = None
    fanout: StreamFanout | None = None
    modes: frozenset[str] = frozenset()  # those that anyone listens to

    def adopt(self, **options: Any) -> None:
        """Take these options from the thread, once that has been read."""
        self.options = replace(self.options, **options)

    @property
    def depth(self) -> int:
        """How many graphs enclose it."""
        return len(self.lineage.parents)

    @property
    def limit(self) -> int:
        return self.config.get("recursion_limit", DEFAULT_RECURSION_LIMIT)  # type: ignore[no-any-return]

    @property
    def root(self) -> Run:
        run = self
        while run.caller is not None:
            run = run.caller.run
        return run

    @property
    def run_id(self) -> Any:
        return self.config.get("run_id") or (self.caller.run.run_id if self.caller else None)

    @property
    def is_guest(self) -> bool:
        options = self.options
        return not (options.preauthorized or access.is_theirs(options.caller_id, options.user_id))

    def metered(self) -> Meter:
        """That of the nearest run with a budget of its own, or else the root's."""
        if self.caller is not None and self.options.budget is self.caller.run.options.budget:
            return self.caller.run.metered()
        if self.state.meter is None:
            from perdure._drive.meter import Meter

            made = Meter(self)
            with _making:
                self.state.meter = self.state.meter or made
        return self.state.meter

    def check_cancelled(self) -> None:
        """Called before new work starts. A worker drains within a step too."""
        root = self.root
        if root.journal is not None and root.journal.cancelled:
            raise GraphDrained("cancelled")
        if (
            root.options.started_by_worker
            and root.state.control is not None
            and root.state.control.drain_reason
        ):
            raise GraphDrained(root.state.control.drain_reason)

    def check_may_start(self, task: Task) -> None:
        """Called when a task's turn has come. Any drain holds back the rest of a fan-out."""
        self.check_cancelled()
        if task.send is not None and self.state.control is not None:
            self._check_wanted(self.state.control)

    def own_control(self) -> RunControl:
        """What its nodes can ask for a drain with."""
        if self.state.control is None:
            with _making:
                self.state.control = self.state.control or RunControl()
        return self.state.control

    def id_of(self, checkpoint: Checkpoint) -> str:
        """An unsaved checkpoint gets an id only when asked, and the same one on every replay."""
        if checkpoint.id:
            return checkpoint.id
        if not self.state.id_seed:
            seed = f"{self.caller.id}/{self.ns}" if self.caller else repr(CLOCK.get().random())
            with _making:
                self.state.id_seed = self.state.id_seed or seed
        return derived_id(f"{self.state.id_seed}/{checkpoint.step}")

    def output(self) -> Any:
        if self.options.caller_id is not None and self.is_guest:
            return {}
        return (
            None if self.state.shown is None else state.read(self.plan, self.view, self.state.shown)
        )

    def questions(self) -> tuple[Interrupt[Any], ...]:
        """Those of `interrupts` that the caller may see."""
        return (
            guests.questions(self, self.state.interrupts)
            if self.is_guest
            else self.state.interrupts
        )

    def emit(self, mode: str, payload: Any, later: bool = False, pause: bool = False) -> None:
        """With `later`, the chunk waits for the next commit: what a caller sees is durable.

        One that tells of a `pause` waits until the thread is free to take the answer.
        """
        if self.fanout is not None and mode in self.modes:
            self.fanout.emit(self.ns, mode, copied(self, payload), later, pause)

    # The run, from start to end

    async def execute(self, input: Any) -> None:
        input = foreign.native(input)
        if bridge.installed is not None and (
            "messages" in self.modes or "tools" in self.modes or bridge.installed.is_heard(self)
        ):
            self.span = await bridge.installed.open_span(self, input)
        try:
            try:
                if self.caller is None and self.setup.log is None:
                    opening.open_unsaved(self, input)
                else:
                    await self._open(input)
                await self._loop()
            except BaseException as error:
                if not await ending.end_early(self, error):
                    raise
            else:
                if self.journal is not None or self.fanout is not None:
                    await ending.end(self, "done")
        except BaseException as error:
            if self.journal is not None and self.caller is None:
                await ending.let_go(self, error)
            if self.span is not None and not isinstance(error, GeneratorExit):
                await self._end_span(self.span, error)
            if (
                self.is_guest
                and self.options.shields_guest
                and (withheld := guests.withheld(self, error))
            ):
                raise withheld from None
            raise
        if self.span is not None:
            await self._end_span(self.span, None)

    async def _end_span(self, span: bridge.Span, error: BaseException | None) -> None:
        try:
            # `astream_events` drops the chunks of a run that has ended.
            if self.fanout is not None and not self.state.abandoned:
                await self.deliver()
        finally:
            await (span.end(self.output()) if error is None else span.fail(error))

    async def _open(self, input: Any) -> None:
        if self.caller is not None:
            self.journal = self.caller.run.journal if self.setup.saves else None
            self.state.control = self.state.control or self.caller.run.own_control()
            await nesting.open_nested(self, self.caller, input)
        elif self.setup.log is not None:
            rehearse = None if self.options.queued else partial(_open_root, input)
            journal = await self.claim(self.setup.log, self.plan, rehearse)
            if self.fanout is not None and self.fanout.own is not None:
                self.fanout.own.hold_pauses()
            if self.options.queued is not None:
                input = await queued_runs.admit(self, journal, self.options.queued, input)
            await opening.open_root(self, journal, input)
        if self.state.resumed:
            self.show(self.step.values)
            if self.span is not None:
                await self.span.resumed(self)

    async def claim(self, log: Log, graph: Plan, rehearse: Rehearsal | None) -> Journal:
        """`rehearse` raises whatever would refuse this call. It is tried on a copy of the run,
        before a stream that this caller has left open is ended for it."""

        async def on_a_copy(journal: Journal) -> None:
            if rehearse is not None:
                spare = replace(self, state=RunState(), journal=journal, span=None, fanout=None)
                await rehearse(spare, journal)

        outside.check_claim(self)
        journal = Journal(thread_id_of(self.config), self.options.durability or "sync", CLOCK.get())
        if self.options.queued is not None:
            journal.new_thread = self.options.queued.new_thread
        await journal.open(self.io, log, graph, partial(ending.abandon, self), on_a_copy)
        self.journal = journal
        return journal

    async def _loop(self) -> None:
        io, journal, fanout = self.io, self.journal, self.fanout
        unhindered = fanout is None and not (self.setup.step_timeout or io.is_async or self.caller)
        waits = journal is not None and journal.durability == "sync" and journal.writer.background
        breathes = io.is_async and not waits
        while True:
            step = self.step
            if fanout is not None:
                events.checkpoint(self)
            if self.state.at_breakpoint:
                self._pause_at_breakpoint()
            if step.checkpoint.step >= self.state.stop:
                raise GraphRecursionError(
                    f"Recursion limit of {self.limit} reached without hitting a stop condition. "
                    "If the graph needs more steps, raise `recursion_limit` in the config."
                )
            if not step.tasks:
                return
            if self.state.control is not None:
                self._check_wanted(self.state.control)
            if fanout is not None:
                events.step_begins(self)
            # Nothing of the user's runs in a plain START step, so it shares the next commit.
            if journal is not None and (not step.passive or (fanout and fanout.unsent)):
                await journal.commit(io)
                if journal.cancelled:
                    self.check_cancelled()
            if fanout is not None:
                await self._show_committed(fanout)
            if breathes and step.checkpoint.step % _BREATH == _BREATH - 1:
                await io.sleep(0)
            task = step.tasks[0]
            lone = (
                len(step.tasks) == 1
                and step.branches is None
                and (task.record is None or not task.done)
            )
            if lone and (unhindered or task.node.passive or steps.runs_inline(self, task)):
                await tasks.perform(self, task, True)
            elif step.branches is None:
                await steps.side_by_side(self)
            else:
                await eager_steps.perform(self)
            checkpoints.close_step(self)

    async def _show_committed(self, fanout: StreamFanout) -> None:
        fanout.publish()
        await self.deliver()
        if self.state.abandoned and self.journal is not None:
            raise self.journal.stale()

    def _pause_at_breakpoint(self) -> None:
        if self.caller is None:
            raise GraphInterrupt
        # A subgraph stops at each breakpoint once, however often its caller is run again.
        root, id = self.caller.root, self.id_of(self.step.checkpoint)
        journal, record = root.run.journal, root.task.record
        # After a crash or a stop, nobody may have seen it.
        unseen = journal is not None and journal.writer.thread.status in ("crashed", "stopped")
        if record is None or id not in record.breakpoints_shown or unseen:
            root.questions.breakpoints_shown.append(id)
            raise GraphInterrupt

    def _check_wanted(self, control: RunControl) -> None:
        if self.root.state.abandoned:
            raise Stopped
        # A subgraph that would lose its progress runs on; its caller drains at the next step.
        keeps = self.caller is None or (self.journal and not self.journal.defers)
        if keeps and (reason := control.drain_reason) is not None:
            raise GraphDrained(reason)

    async def deliver(self) -> None:
        assert self.fanout is not None
        await self.fanout.deliver(self.io, self.journal if self.caller is None else None)

    def show_if_written(self, values: Values, writes: Iterable[Write]) -> None:
        for key, _ in writes:
            if key in self.view.keys:
                self.state.shown = values
                if "values" in self.modes:
                    self.show(values)
                return

    def show(self, values: Values) -> None:
        self.state.shown = values
        if "values" in self.modes:
            self.emit("values", self.output(), later=True)
