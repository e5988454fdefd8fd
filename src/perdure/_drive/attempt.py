"""One attempt of one task: its node, then its routers; and the attempts that policies add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from perdure._core import results, state
from perdure._drive import bridge
from perdure._drive.scope import Scope
from perdure._model.constants import MISSING, TAG_HIDDEN
from perdure._model.control import Interrupt
from perdure._model.errors import (
    GraphBubbleUp,
    GraphInterrupt,
    NodeCancelledError,
    ParentCommand,
    SwallowedInterruptError,
    is_invalid_resume,
)
from perdure._model.policies import retry_delay
from perdure._model.records import NOTHING, Counters, Target, TaskRecord, Write
from perdure._plan.plan import Router


class RouterFailed(BaseException):
    """Carries a finished node's record past the error of its router."""

    def __init__(self, error: BaseException, record: TaskRecord) -> None:
        self.error = error
        self.record = record


def input_of(scope: Scope) -> Any:
    if scope.task.arg is not MISSING:
        return scope.task.arg
    run, step = scope.run, scope.step
    return state.node_input(
        run.plan, scope.node.view, step.values, step.checkpoint.step + 1, run.stop
    )


async def attempt(scope: Scope, final: bool = False) -> TaskRecord:
    """`final` promises that this attempt's writes are the only ones that the step will see."""
    if scope.run.span is not None and not scope.slot:
        return await _traced(scope, final)
    return await _attempt(scope, input_of(scope), final)


async def _attempt(
    scope: Scope, arg: Any, final: bool, shown: list[Any] | None = None
) -> TaskRecord:
    node, prior = scope.node, scope.task.record
    if prior is not None and prior.unrouted is not None and not prior.handled:
        writes, goto, scope.counters = list(prior.writes), list(prior.goto), prior.unrouted
    else:
        returned = arg if node.action is None else await _run_node(scope, arg)
        if shown is not None:
            shown.append(returned)
        writes, goto = results.interpret(scope.run.plan, node, returned)
        if scope.writes:
            writes[:0] = scope.writes
    if node.cache is not None:
        scope.chosen = goto
    if node.routers:
        counters = scope.counters
        try:
            goto = goto + await route(scope, writes, final)
        except GraphBubbleUp:
            raise
        except BaseException as error:
            raise RouterFailed(error, _unrouted(scope, writes, goto, counters)) from None
    return TaskRecord(node.name, True, writes, goto)


def _unrouted(
    scope: Scope, writes: list[Write], goto: list[Target], counters: Counters
) -> TaskRecord:
    if counters.questions == scope.counters.questions:
        scope.answered = None  # the node has acted on its answer, so that one stands
    return TaskRecord(scope.node.name, False, writes, goto, unrouted=counters)


async def _run_node(scope: Scope, arg: Any) -> Any:
    node, run = scope.node, scope.run
    assert node.action is not None
    args, kwargs = arg if node.unpacks else ((arg,), NOTHING)
    if "messages" in run.modes and bridge.installed:
        bridge.installed.note_input(scope, arg)
    offloaded = scope.io.is_async and node.action.afunc is None
    if offloaded:
        run.offloaded.add(scope)
    try:
        timeout = (scope.task.send and scope.task.send.timeout) or node.timeout
        if timeout is None:
            returned = await scope.call(node.action, args, kwargs, True)
        else:
            from perdure._drive.timeouts import limited

            returned = await limited(scope, timeout, args, kwargs)
    except BaseException as error:
        returned = await _after_error(scope, error)
    finally:
        if offloaded:
            run.offloaded.discard(scope)
    if scope.groups or scope.paused or scope.pauses:
        await _after_return(scope)
    if "messages" in run.modes and bridge.installed:
        bridge.installed.note_output(scope, returned)
    return returned


async def _after_error(scope: Scope, error: BaseException) -> Any:
    """Settle the task's children. Returns only for a Command that a subgraph sent up to it."""
    stray = scope.io.is_stray_cancel(error)
    for group in scope.groups.values():
        if not isinstance(error, GraphBubbleUp) and not is_invalid_resume(error):
            group.cancel()
        if isinstance(error, Exception) or not scope.run.offloaded:
            await group.join(scope.io)
    if isinstance(error, GraphInterrupt) and scope.pauses:
        raise GraphInterrupt(merged([error.args[0], *scope.pauses]))
    if isinstance(error, ParentCommand) and scope.parent is None:
        command = error.args[0]
        if command.graph in (scope.top.ns, scope.node.name):
            return replace(command, graph=None)
    if stray:
        raise NodeCancelledError(scope.node.name) from error
    raise error


async def _after_return(scope: Scope) -> None:
    for group in scope.groups.values():
        await group.join(scope.io)
    if scope.pauses:
        raise GraphInterrupt(merged(scope.pauses))
    if scope.paused:
        raise SwallowedInterruptError(
            f"Node {scope.top.node.name!r} caught the exception that interrupt() pauses with, and "
            "went on without an answer. Move the call out of the `try`, or put "
            "`except GraphBubbleUp: raise` before `except Exception`."
        )


def merged(pauses: Sequence[Sequence[Interrupt[Any]]]) -> tuple[Interrupt[Any], ...]:
    return tuple({id(asked): asked for asked in chain(*pauses)}.values())


async def route(scope: Scope, writes: Sequence[Write], final: bool = False) -> list[Target]:
    """Ask the node's routers, which see the state with this task's writes."""
    run, step = scope.run, scope.step
    values = step.seen_by(writes, final)
    goto: list[Target] = []
    for router in scope.node.routers:
        seen = state.node_input(run.plan, router.view, values, step.checkpoint.step + 1, run.stop)
        if scope.span is None:
            choice = await scope.call(router.action, (seen,))
        else:
            choice = await _traced_router(scope, router, seen)
        goto += results.routed(run.plan, scope.node, router, choice)
    if scope.paused or scope.groups:
        await _after_return(scope)
    return goto


async def retried(scope: Scope) -> TaskRecord:
    """`attempt`, again and again while the node's retry policies ask for it."""
    scope.began = scope.run.clock.time_ns() / 1e9
    while True:
        try:
            return await attempt(scope)
        except (Exception, RouterFailed) as raised:
            error = raised.error if isinstance(raised, RouterFailed) else raised
            if not is_failure(error):
                raise
            assert isinstance(error, Exception)
            delay = retry_delay(scope.node.retry, error, scope.attempt, scope.run.clock.random())
            if delay is None or scope.run.root.abandoned:
                raise
        await scope.io.sleep(delay)
        scope.restart()


def is_failure(error: BaseException) -> bool:
    """Whether retries and error handlers apply to `error`."""
    return (
        isinstance(error, Exception)
        and not isinstance(error, GraphBubbleUp)
        and not is_invalid_resume(error)
    )


async def _traced(scope: Scope, final: bool) -> TaskRecord:
    node, policy, arg = scope.node, scope.node.trace, input_of(scope)
    outer = (scope.parent and scope.parent.span) or scope.run.span
    assert outer is not None
    tags = [f"graph:step:{scope.step.checkpoint.step + 1}", *([TAG_HIDDEN] if node.hidden else [])]
    if node.action is None and not node.routers:
        return await _attempt(scope, arg, final)
    shown_input = policy.process_inputs(arg) if policy and policy.process_inputs else arg
    span = await outer.child(node.name, shown_input, tags, scope.metadata())
    scope.trace(span)
    shown: list[Any] = []
    try:
        record = await _attempt(scope, arg, final, shown)
    except BaseException as error:
        await span.fail(error.error if isinstance(error, RouterFailed) else error)
        raise
    output = shown[0] if shown else None
    await span.end(policy.process_outputs(output) if policy and policy.process_outputs else output)
    return record


async def _traced_router(scope: Scope, router: Router, seen: Any) -> Any:
    outer = scope.span
    assert outer is not None
    if router.action.func is not None and router.action.afunc is not None:
        return await scope.call(router.action, (seen,))  # a Runnable reports itself
    span = await outer.child(router.name, seen, (), {})
    scope.trace(span)
    try:
        choice = await scope.call(router.action, (seen,))
    except BaseException as error:
        await span.fail(error)
        raise
    finally:
        scope.trace(outer)
    await span.end(choice)
    return choice
