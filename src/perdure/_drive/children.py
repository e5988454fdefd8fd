"""Child tasks: calls that a task makes, each recorded on its own and with its own interrupts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from perdure._core import handoffs
from perdure._core.step import Task
from perdure._drive import events
from perdure._drive.attempt import merged, retried
from perdure._drive.imported import key_of_child
from perdure._drive.scope import Role, TaskScope
from perdure._drive.tasks import admit, reopen, storable
from perdure._io.driver import Driver
from perdure._model.constants import PUSH, RETURN
from perdure._model.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from perdure._model.records import TaskRecord, Write, child_key
from perdure._model.snapshots import Config
from perdure._plan.actions import Action
from perdure._plan.plan import Node


class _Call(Task, kw_only=True):
    caller: Task

    @property
    def path(self) -> tuple[Any, ...]:
        return (PUSH, self.caller.path[:3], self.index, True)


def _returned(value: Any) -> list[Write]:
    return [(RETURN, value)]


def child_node(name: str, action: Action, **policies: Any) -> Node:
    """A node whose input is (args, kwargs) and whose result goes back to its caller."""
    return Node(name, action, writes_of=_returned, unpacks=True, **policies)


def child(parent: TaskScope, io: Driver, node: Node, arg: Any, position: int) -> TaskScope:
    call = _Call(node, node.name, arg, index=position, caller=parent.task)
    key = key_of_child(parent, position) or child_key(parent.key, position, node.name)
    return TaskScope(parent.run, parent.step, call, node, io, key, parent)


def start(parent: TaskScope, io: Driver, node: Node, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Start a child beside its caller. Returns a future of the driver's kind."""
    scope = child(parent, io, node, (args, kwargs), parent.count("children"))
    future = parent.group(io).submit(_perform, scope)
    # A pause reaches the run through `parent.attempt.pauses`, so nobody has to collect it here.
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


async def gather(
    parent: TaskScope,
    io: Driver,
    config: Config,
    calls: Sequence[tuple[str, Action]],
    tools: Sequence[str] = (),
) -> list[Any]:
    """Run named calls as hidden children, side by side, and return their results in order.

    They share the parent's namespace and run with `config`. Every call runs to its end or its
    pause before anything is raised: the first error, or else all pauses as one, or else all
    parent Commands as one. If they are tool calls, `tools` has the name of each one's tool.
    """
    first, slot = parent.count("children", len(calls)), parent.count("graphs", len(calls))
    scopes = []
    for n, (name, action) in enumerate(calls):
        scope = child(parent, io, child_node(name, action, hidden=True), ((), {}), first + n)
        alone = len(calls) == 1 and ends_step(parent) and parent.run.fanout is None
        tool = tools[n] if tools else None
        scope.role = Role((*parent.role.slot, slot + n), config, alone, tool=tool)
        scope.span = parent.span
        scopes.append(scope)
    if len(scopes) == 1 and (not io.is_async or calls[0][1].afunc is not None):
        return [await _perform(scopes[0])]
    group = io.group(config.get("max_concurrency"))
    outcomes: dict[TaskScope, Any] = {}
    for scope in scopes:
        group.start(partial(_collect, outcomes.__setitem__), scope)
    try:
        await group.join(io)
    except BaseException:
        group.cancel()
        await io.finish(group.join(io), wait=not parent.run.root.state.offloaded)
        raise
    raised = [outcomes[scope][1] for scope in scopes if outcomes[scope][1] is not None]
    for error in raised:
        if not isinstance(error, GraphInterrupt | ParentCommand):
            raise error
    if pauses := [error.args[0] for error in raised if isinstance(error, GraphInterrupt)]:
        raise GraphInterrupt(merged(pauses))
    if raised:
        raise handoffs.raised_together(raised)
    return [outcomes[scope][0] for scope in scopes]


def ends_step(parent: TaskScope) -> bool:
    """Whether the step closes as soon as this task's calls return, with no user code between."""
    node, alone = parent.node, parent.step.is_lone and parent.parent is None
    is_thin = node.action is not None and "_only_makes_calls" in vars(type(node.action.source))
    is_last = is_thin or parent.attempt.ends_with_next_call
    return alone and is_last and node.plain and not node.routers


async def _collect(keep: Callable[[TaskScope, Any], None], scope: TaskScope) -> None:
    try:
        keep(scope, (await _perform(scope), None))
    except BaseException as error:
        keep(scope, (None, error))


async def _perform(scope: TaskScope) -> Any:
    run, parent, journal = scope.run, scope.parent, scope.run.journal
    assert parent is not None
    parent.progress()
    if run.modes:
        events.started(scope)
    record = scope.finished_children.get(scope.key) or (scope.step.records or {}).get(scope.key)
    if record is not None:
        return result_of(parent.for_retries(record), parent)
    running = set() if journal is None else journal.running
    try:
        running.add(scope)
        return result_of(await _run(scope), parent)
    finally:
        running.discard(scope)


def result_of(record: TaskRecord, parent: TaskScope) -> Any:
    """What a finished child returned. What it wrote becomes its caller's writes."""
    *writes, (_, value) = record.writes
    if writes:
        parent.send(writes)
    return value


async def _run(scope: TaskScope) -> TaskRecord:
    run, parent, from_cache = scope.run, scope.parent, False
    assert parent is not None
    try:
        run.check_cancelled()
        is_step = (
            run.plan.is_entrypoint and not scope.node.hidden
        )  # an entrypoint's tasks are its steps
        work = admit(scope, is_step) if run.options.budget else None
        if scope.node.cache is None or run.setup.cache is None:
            record = await retried(scope)
        else:
            from perdure._drive.caching import cached

            record, from_cache = await cached(scope)
        if scope.role.tool is not None:
            record.name, record.is_tool_call = scope.role.tool, True
        if run.options.budget:
            run.metered().count_run(work, is_step)
        if run.journal is not None:
            run.journal.record(scope.step.checkpoint, scope.key, storable(run, record))
            if not scope.role.shares_commit:
                await run.journal.commit(scope.io)
    except Exception as error:
        scope.pass_usage_up()
        if isinstance(error, GraphInterrupt):
            parent.note_pause(error.args[0])
        elif not isinstance(error, GraphBubbleUp):
            reopen(scope)
            if run.modes:
                events.stopped(scope, error, later=False)
        raise
    scope.finished_children[scope.key] = parent.for_retries(record)
    if run.modes:
        events.finished(scope, replace(record, writes=record.writes[-1:]), from_cache, later=False)
    scope.end()
    return record
