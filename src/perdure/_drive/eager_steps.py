"""Runs an eager step: each task as soon as `Branches` has it, and again when its wait ends."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from perdure._core import answers, resume
from perdure._core.step import Step, Task, hits
from perdure._drive import events, recovery, tasks
from perdure._drive.journal import Journal
from perdure._drive.scope import TaskScope
from perdure._drive.steps import Parallel
from perdure._model.errors import GraphBubbleUp, GraphInterrupt, UnknownInterruptError
from perdure._model.ports import QueueWriter
from perdure._model.records import Frontier, TaskRecord

if TYPE_CHECKING:
    from perdure._drive.run import Run

_LOOK_EVERY = 0.05  # seconds between looks at what paused branches wait for, at the least


def perform(run: Run) -> Awaitable[None]:
    """Returns when the step can close, or raises its error or pause."""
    return _Eager(run).perform()


class _Eager(Parallel):
    """Only the run's own thread or asyncio task touches `Branches`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run, [])
        assert run.step.branches is not None
        self._branches, self._views = run.step.branches, dict[Task, Step]()
        self._ended: deque[Task] = deque()
        self._paused: set[Task] = set()
        self._look_at = 0.0

    def _begin(self) -> None:
        self._start_new([task for task in self.run.step.listed() if not task.done])

    def _start_new(self, new: Sequence[Task]) -> None:
        if not any(task.record for task in new) and self._branches.have_met(new):
            return
        for task in (task for task in new if task.record or not self._is_for_next_step(task)):
            self.todo.append(task)
            self._start(task)

    def _is_for_next_step(self, task: Task) -> bool:
        """That one stops at a breakpoint, or at the recursion limit."""
        run, depth, options = self.run, self._branches.depth_of(task), self.run.options
        if not depth:
            return False
        if hits(options.interrupt_before, run.plan, Frontier((task.node.name,))):
            return True
        if options.interrupt_after:
            before = Frontier(tuple(self._branches.follows(task)))
            if hits(options.interrupt_after, run.plan, before):
                return True
        return run.step.checkpoint.step + depth >= run.state.stop

    def _start(self, task: Task, earlier: dict[str, TaskRecord] | None = None) -> None:
        run = self.run
        try:
            view = run.step.as_seen_by(task)
        except Exception as error:  # a reducer's, or a conflict
            self.raised[task] = error
            self.group.cancel()
            return
        self._views[task] = view if earlier is None else replace(view, records=earlier)
        if run.journal is not None and task.record is None and self._branches.depth_of(task):
            run.journal.record(view.checkpoint, task.key, TaskRecord(task.node.name))  # for readers
        if run.modes:
            events.started(TaskScope(run, view, task, task.node, run.io, task.key))
        self.group.start(self._perform_one, task)

    def _perform_task(self, task: Task) -> Awaitable[None]:
        run, view = self.run, self._views.pop(task)
        if run.state.control is not None:
            run._check_wanted(run.state.control)
        return tasks.perform(run, task, False, view)

    async def _perform_one(self, task: Task) -> None:
        await super()._perform_one(task)
        self._ended.append(task)
        self.group.ring()

    async def _goes_on(self) -> bool:
        is_busy = self.group.busy  # before the look at `_ended`, which a last task fills first
        while self._ended:
            task, is_busy = self._ended.popleft(), True
            if task not in self.raised and task.done:
                self._follow(task)
            elif isinstance(self.raised.get(task), GraphInterrupt) and self._can_wake:
                self._paused.add(task)
                if self.group.busy:  # under any durability, or nobody could answer it
                    await cast(Journal, self.run.journal).persist(self.run.io)
        if self._paused and monotonic() >= self._look_at and not self._is_stopping:
            began = monotonic()
            await self._wake_paused(cast(Journal, self.run.journal))
            self._look_at = monotonic() + max(_LOOK_EVERY, 10 * (monotonic() - began))
        return is_busy or self.group.busy

    async def _wait(self, at_most: float | None) -> None:
        if self.group.busy:
            soon = [*filter(None, [at_most]), *[_LOOK_EVERY] * bool(self._paused)]
            await self.group.changed(min(soon, default=None))

    @property
    def _is_stopping(self) -> bool:
        failed = (e for e in [*self.raised.values()] if not isinstance(e, GraphBubbleUp))
        return self.run.state.abandoned or any(failed)

    def _follow(self, task: Task) -> None:
        depth, new = self._branches.depth, self._branches.advance(task)
        if self.run.options.budget is not None and self._branches.depth > depth:
            self.run.metered().count_step()
        if new and not self._is_stopping:
            self._start_new(new)

    # Paused branches

    @property
    def _can_wake(self) -> bool:
        """A subgraph's questions are stored only once its caller has paused."""
        return self.run.caller is None and self.run.journal is not None

    async def _wake_paused(self, journal: Journal) -> None:
        run, woken = self.run, await self._take_answers(journal)
        for task in self._paused - woken:
            for question in answers.unanswered(task.record):
                if question.kind != "budget" and await recovery.is_due(run, journal, question):
                    woken.add(task)
        for task in (task for task in self.todo if task in woken) if woken else ():
            self._paused.remove(task)
            del self.raised[task]
            self._start(task, journal.records_under(run.step.checkpoint, task.key))

    async def _take_answers(self, journal: Journal) -> set[Task]:
        """Those that wait in the queue for this run to end. Returns the tasks that have got one."""
        run, answered = self.run, set[Task]()
        writer, paused = cast(QueueWriter, journal.writer), {t.key: t for t in self._paused}
        for queued in await writer.queued_answers(run.io):
            asking = [(key, task.record) for key, task in paused.items()]
            sender = resume.Sender(journal.thread_id, queued.user_id, False, queued.at)
            with suppress(UnknownInterruptError, PermissionError):  # its own run will say so
                changed = resume.accept(asking, queued.by_id, sender, "paused", False).records
                for key, record in changed.items():
                    journal.record(run.step.checkpoint, key, record, now=True)
                    paused[key].record = record
                    answered.add(paused[key])
                if changed:
                    await journal.commit(run.io, now=True)
                    await writer.note_answered(run.io, queued)
        return answered
