"""One call of one graph: the loop from its first step to its end, pause or error."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from perdure._core import state
from perdure._core.state import Values
from perdure._core.step import Step, hits
from perdure._drive import bridge, events, opening, steps
from perdure._drive.config import stored_metadata, thread_id_of
from perdure._drive.driver import CLOCK, Driver, Group, Stopped
from perdure._drive.journal import Journal
from perdure._drive.outlet import Audience
from perdure._drive.scope import CURRENT, Scope
from perdure._model.constants import DEFAULT_RECURSION_LIMIT, INTERRUPT
from perdure._model.control import Interrupt
from perdure._model.errors import (
    GraphBubbleUp,
    GraphDrained,
    GraphInterrupt,
    GraphRecursionError,
    is_invalid_resume,
)
from perdure._model.ids import derived_id
from perdure._model.ports import IO, Log
from perdure._model.records import (
    Checkpoint,
    Durability,
    Frontier,
    Lineage,
    Source,
    Status,
    failure_of,
)
from perdure._model.runtime import RunControl
from perdure._plan.plan import Plan, View

_BREATH = 16  # steps that an async run may take before other tasks get a turn


class Run:
    # What the caller may set before `execute`.
    name = ""
    saver: Any = None
    log: Log | None = None
    durability: Durability = "sync"
    saves = True  # False for a subgraph that keeps no checkpoints
    lasting = False  # True for a subgraph whose state lasts across calls
    context: Any = None
    store: Any = None
    cache: Any = None
    before: Any = ()
    after: Any = ()
    step_timeout: float | None = None
    audience: Audience | None = None
    modes: frozenset[str] = frozenset()  # those that anyone listens to

    # Where the run stands.
    step: Step
    stop: int  # the last step number that the recursion limit allows
    ns = ""
    lineage = Lineage()
    journal: Journal | None = None
    span: bridge.Span | None = None
    group: Group | None = None  # the tasks of this step, unless one runs inline
    offers: dict[str, Any] | None = None  # answers that wait for their question, by address
    resumed = False
    at_breakpoint = False
    abandoned = False

    # What it has to show.
    shown: Values | None = None  # the values after the last step that wrote to `view`
    interrupts: tuple[Interrupt[Any], ...] = ()

    def __init__(
        self, plan: Plan, io: Driver, config: dict[str, Any], caller: Scope | None, view: View
    ) -> None:
        self.plan = plan
        self.io = io
        self.config = config
        self.caller = caller
        self.view = view
        self.clock = CLOCK.get()
        self.limit: int = config.get("recursion_limit", DEFAULT_RECURSION_LIMIT)
        # The tasks, at any depth, whose sync code an async run has put on a thread.
        self.offloaded: set[Scope] = caller.run.offloaded if caller else set()

    @property
    def root(self) -> Run:
        return self.caller.run.root if self.caller else self

    @property
    def run_id(self) -> Any:
        return self.config.get("run_id") or (self.caller.run.run_id if self.caller else None)

    @property
    def may_apply_early(self) -> bool:
        """Whether the step's values may change in place before it closes: they are encoded."""
        return self.journal is None or self.journal.durability != "exit"

    @cached_property
    def control(self) -> RunControl:
        return self.caller.run.control if self.caller else RunControl()

    @cached_property
    def _metadata(self) -> Mapping[str, Any]:
        return stored_metadata(self.config)

    @cached_property
    def _seed(self) -> str:
        return f"{self.caller.id}/{self.ns}" if self.caller else repr(self.clock.random())

    def id_of(self, checkpoint: Checkpoint) -> str:
        """An unsaved checkpoint gets an id only when asked, and the same one on every replay."""
        return checkpoint.id or derived_id(f"{self._seed}/{checkpoint.step}")

    def output(self) -> Any:
        return None if self.shown is None else state.read(self.plan, self.view, self.shown)

    def emit(self, mode: str, payload: Any, later: bool = False) -> None:
        """With `later`, the chunk waits for the next commit: what a caller sees is durable."""
        if self.audience is not None:
            self.audience.emit(self.ns, mode, payload, later)

    # The run, from start to end

    async def execute(self, input: Any) -> None:
        if bridge.installed is not None:
            self.span = await bridge.installed.open_span(self, input)
        try:
            try:
                await self._open(input)
                await self._loop()
            except BaseException as error:
                if not await self._end_early(error):
                    raise
            else:
                if self.journal is not None or self.audience is not None:
                    await self._end("done")
        except BaseException as error:
            if self.span is not None:
                await self.span.fail(error)
            raise
        if self.span is not None:
            await self.span.end(self.output())

    async def _open(self, input: Any) -> None:
        if self.caller is not None:
            self.journal = self.caller.run.journal if self.saves else None
            await opening.open_nested(self, input)
        else:
            if self.log is not None:
                await self.claim(self.log, self.plan)
            await opening.open_root(self, input)
        if self.resumed:
            self._show(self.step.values)

    async def claim(self, log: Log, graph: Plan) -> Journal:
        journal = Journal(thread_id_of(self.config), self.durability, self.clock)
        await journal.open(self.io, log, graph, self._abandon)
        self.journal = journal
        return journal

    async def _loop(self) -> None:
        io, journal, audience = self.io, self.journal, self.audience
        while True:
            step = self.step
            if audience is not None:
                events.checkpoint(self)
            if self.at_breakpoint:
                self._pause_at_breakpoint()
            if step.checkpoint.step >= self.stop:
                raise GraphRecursionError(
                    f"Recursion limit of {self.limit} reached without hitting a stop condition. "
                    "If the graph needs more steps, raise `recursion_limit` in the config."
                )
            if not step.tasks:
                return
            if self.caller is not None or "control" in self.__dict__:
                self._check_wanted()
            if audience is not None:
                events.step_begins(self)
            node = step.tasks[0].node
            # Nothing of the user's runs in a plain START step, so it shares the next commit.
            passive = node.action is None and not node.routers and len(step.tasks) == 1
            if journal is not None and (not passive or (audience and audience.unsent)):
                await journal.commit(io)
            if audience is not None:
                audience.publish()
                await self.deliver()
                if self.abandoned and journal is not None:
                    raise journal.stale()
            if io.is_async and step.checkpoint.step % _BREATH == _BREATH - 1:
                await io.sleep(0)
            await steps.perform(self, passive)
            self._close_step()

    def _pause_at_breakpoint(self) -> None:
        if self.caller is None:
            raise GraphInterrupt
        # A subgraph stops at each breakpoint once, however often its caller is run again.
        root, id = self.caller.root, self.id_of(self.step.checkpoint)
        if root.task.record is None or id not in root.task.record.stops:
            root.ledger.stops.append(id)
            raise GraphInterrupt

    def _check_wanted(self) -> None:
        if self.root.abandoned:
            raise Stopped
        # A subgraph that would lose its progress runs on; its caller drains at the next step.
        keeps = self.caller is None or (self.journal and self.journal.durability != "exit")
        if keeps and (reason := self.control.drain_reason) is not None:
            raise GraphDrained(reason)

    async def deliver(self) -> None:
        assert self.audience is not None
        await self.audience.deliver(self.io, self.journal if self.caller is None else None)

    def _close_step(self) -> None:
        step, plan = self.step, self.plan
        values, frontier, writes = step.close()
        pauses = bool(
            (self.after and hits(self.after, plan, step.frontier))
            or (self.before and hits(self.before, plan, frontier))
        )
        self.offers = None
        self.follow(step.checkpoint, "loop", values, frontier, step.frontier.nodes, pauses)
        for key, _ in writes:
            if key in self.view.keys:
                self._show(values)
                break

    def _show(self, values: Values) -> None:
        self.shown = values
        if "values" in self.modes:
            self.emit("values", self.output(), later=True)

    def follow(
        self,
        parent: Checkpoint | None,
        /,
        source: Source,
        values: Values,
        frontier: Frontier,
        writers: tuple[str, ...] = (),
        pauses: bool = False,
        **details: Any,
    ) -> None:
        """Make the checkpoint after `parent`, stage it, and open its step."""
        if parent is None:
            checkpoint = Checkpoint("", self.ns, None, -1, source, values, frontier)
        else:
            writers = writers or parent.writers
            checkpoint = Checkpoint(
                "", self.ns, None, parent.step + 1, source, values, frontier, writers
            )
        checkpoint.breakpoint = self.at_breakpoint = pauses
        if self.journal is not None:
            self._stage(self.journal, checkpoint, parent, **details)
        self.step = Step(self.plan, checkpoint)

    def _stage(
        self,
        journal: Journal,
        checkpoint: Checkpoint,
        parent: Checkpoint | None,
        /,
        rewound: bool = False,
        **fields: Any,
    ) -> None:
        checkpoint.id = journal.next_id()
        if parent is not None and parent.ns == self.ns:
            checkpoint.parent = parent.id
            if rewound and not self.ns:
                gaps = (*self.lineage.gaps, (parent.id, checkpoint.id))
                self.lineage = self.lineage._replace(gaps=gaps)
        checkpoint.lineage, checkpoint.metadata = self.lineage, self._metadata
        for name, value in fields.items():
            setattr(checkpoint, name, value)
        if self.plan.untracked:
            values, frontier = state.tracked(self.plan, checkpoint.values, checkpoint.frontier)
            checkpoint = replace(checkpoint, values=values, frontier=frontier)
        journal.checkpoint(checkpoint)

    # Ending

    async def _end(self, status: Status | None, error: BaseException | None = None) -> None:
        journal = self.journal
        if journal is not None and self.caller is None:
            await journal.close(self.io, status, failure_of(error) if error else None)
        elif journal is not None and status == "done":
            await journal.commit(self.io)
            journal.writer.forget(self.step.checkpoint)
        if self.audience is not None:
            self.audience.publish()

    async def _end_early(self, error: BaseException) -> bool:
        """Wind the run down. Returns whether it ends without raising, as a root does at a pause."""
        if isinstance(error, GraphInterrupt):
            await self._end("paused")
            if self.caller is None:
                self._show_pause(tuple(error.args[0]))
            if self.span is not None:
                await self.span.paused(self, tuple(error.args[0]))
            return self.caller is None
        if isinstance(error, GraphBubbleUp):
            await self._end("stopped")
        elif isinstance(error, Exception) and not (self.group and self.group.busy):
            await self._end_failed(error)
        elif not isinstance(error, GeneratorExit):
            self.abandoned = True
            if self.journal is not None and self.caller is None:
                self.journal.leaving = True
            if self.audience is not None and self.audience.own is not None:
                self.audience.own.close()
            if self.group is not None:
                self.group.cancel()
            await self.io.finish(self._wind_down(error), wait=not self.offloaded)
        return False

    async def _end_failed(self, error: Exception) -> None:
        try:
            if self.journal is not None and not self.journal.claimed:
                await self._end(None)  # a refused call leaves the thread as it was
            elif is_invalid_resume(error):
                await self._end("paused")
            else:
                await self._end("error", error)
        except Exception as unsaved:
            if unsaved is not error:
                error.add_note(f"The end of this run could not be saved either: {unsaved}")

    async def _wind_down(self, error: BaseException) -> None:
        try:
            if self.group is not None:
                await self.group.join(self.io)
        finally:
            if isinstance(error, Exception):
                await self._end_failed(error)
            else:
                await self._end("stopped" if self.journal and self.journal.claimed else None)

    def _show_pause(self, asked: tuple[Interrupt[Any], ...]) -> None:
        self.interrupts = asked
        step = self.step
        if writes := step.finished_writes():
            values = state.preview(self.plan, step.values, writes)
            if any(key in self.view.keys for key, _ in writes):
                self._show(values)
        elif asked:
            self.shown = step.values
        if not asked:
            self.emit("updates", {INTERRUPT: ()}, later=True)
        if self.audience is not None:
            self.audience.publish()

    def _abandon(self, io: IO) -> bool:
        """Stop for a new call, unless waiting for the tasks in flight would block them."""
        calling = CURRENT.get()
        if calling is not None and calling.run.root is self:
            return False
        if self.group is not None:
            if self.group.busy and not io.is_async and self.group.needs_this_thread():
                return False
            self.group.drop_waiting()
        self.abandoned = True
        if self.audience is not None and self.audience.own is not None:
            self.audience.own.unbound()
        return True
