"""Runs the tasks of one step side by side, unless there is one that can run inline."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from perdure._core import handoffs
from perdure._core.step import Task
from perdure._drive import tasks
from perdure._drive.attempt import merged
from perdure._io.driver import Stopped, now
from perdure._model.errors import (
    GraphBubbleUp,
    GraphDrained,
    GraphInterrupt,
    ParentCommand,
    is_invalid_resume,
)

if TYPE_CHECKING:
    from perdure._drive.run import Run

_DEPTH_PER_STACK = 16  # nested graphs, after which a new thread or task spares Python's stack


def side_by_side(run: Run) -> Awaitable[None]:
    """Returns with every task done, or raises the step's error or pause."""
    return Parallel(run, [task for task in run.step.listed() if not task.done]).perform()


def runs_inline(run: Run, task: Task) -> bool:
    """Whether the only task of a step can do without a thread or an asyncio task of its own."""
    if run.setup.step_timeout or (run.fanout and run.fanout.own and run.fanout.own.live):
        return False
    if run.depth % _DEPTH_PER_STACK == _DEPTH_PER_STACK - 1:
        return False
    # A thread outlasts a cancellation, and needs a task of its own to record its result.
    action = task.node.action
    return not (run.io.is_async and action is not None and action.afunc is None)


class Parallel:
    def __init__(self, run: Run, todo: list[Task]) -> None:
        self.run = run
        self.todo = todo
        self.lone = run.step.is_lone
        self.raised: dict[Task, BaseException] = {}  # in the order in which they happened
        self.group = run.io.group(run.config.get("max_concurrency"))

    async def perform(self) -> None:
        run, group = self.run, self.group
        run.state.group = group
        if run.fanout is not None and run.fanout.own is not None:
            run.fanout.own.group = group
        self._begin()
        deadline = run.setup.step_timeout and now() + run.setup.step_timeout
        while await self._goes_on():
            left = deadline - now() if deadline else None
            if left is not None and left <= 0:
                raise TimeoutError(
                    f"A step took longer than step_timeout={run.setup.step_timeout}s."
                )
            await self._wait(left)
            if run.fanout is not None and group.busy:
                await run.deliver()
        run.state.group = None
        if self.raised or run.state.abandoned or not all(task.done for task in self.todo):
            raise self._outcome()

    def _begin(self) -> None:
        for task in self.todo:
            self.group.start(self._perform_one, task)

    async def _goes_on(self) -> bool:
        return self.group.busy

    def _wait(self, at_most: float | None) -> Awaitable[None]:
        return self.group.changed(at_most)

    def _perform_task(self, task: Task) -> Awaitable[None]:
        return tasks.perform(self.run, task, self.lone)

    async def _perform_one(self, task: Task) -> None:
        run, journal = self.run, self.run.journal
        try:
            if journal is not None:
                journal.running.add(task)
            if not run.state.abandoned:
                run.check_may_start(task)
                await self._perform_task(task)
        except BaseException as error:
            # A pause's traceback would hold the state in a cycle, and nobody reads it.
            is_pause = isinstance(error, GraphInterrupt)
            self.raised[task] = error.with_traceback(None) if is_pause else error
            if not isinstance(error, GraphBubbleUp) and not is_invalid_resume(error):
                self.group.cancel()
        finally:
            if journal is not None:
                journal.running.discard(task)

    def _outcome(self) -> BaseException:
        """The first error, or else a drain, all pauses as one, or all parent Commands as one."""
        run, raised = self.run, list(self.raised.values())
        for error in sorted(raised, key=lambda error: isinstance(error, GraphBubbleUp)):
            is_error = isinstance(error, Exception | KeyboardInterrupt | SystemExit)
            if is_error and not isinstance(error, GraphInterrupt | GraphDrained | ParentCommand):
                return error
        stopped = [self.raised.get(task) for task in self.todo if not task.done]
        if stopped and all(isinstance(error, GraphBubbleUp) for error in stopped):
            pauses = [error.args[0] for error in stopped if isinstance(error, GraphInterrupt)]
            drains = [error for error in raised if isinstance(error, GraphDrained)]
            # A question waits for its answer, but what continues a drain would pass a breakpoint.
            if drains and all(pauses):
                return drains[0]
            if pauses:
                return GraphInterrupt(merged(pauses))
            in_order = map(self.raised.get, run.step.tasks)
            return handoffs.raised_together([e for e in in_order if isinstance(e, ParentCommand)])
        if run.state.abandoned and run.journal is not None and run.caller is None:
            return run.journal.stale()
        return next((e for e in raised if not isinstance(e, Exception)), Stopped())
