"""One attempt of one task: its node, then its routers; and the attempts that policies add."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from perdure._core import results, state
from perdure._drive import effect_failures
from perdure._drive.ownership import own_writes
from perdure._drive.scope import TaskScope
from perdure._io.driver import CLOCK, Stopped, now
from perdure._model import foreign
from perdure._model.constants import MISSING
from perdure._model.control import SLEPT, Interrupt
from perdure._model.errors import (
    ContextWithheldError,
    GraphBubbleUp,
    GraphInterrupt,
    NodeCancelledError,
    ParentCommand,
    SwallowedInterruptError,
    is_invalid_resume,
)
from perdure._model.policies import retry_delay
from perdure._model.records import NOTHING, Target, TaskRecord, Write, failure_of
from perdure._model.withheld import ContextRead
from perdure._plan.actions import Action
from perdure._plan.plan import Router


class RouterFailed(BaseException):
    """Carries a finished node's record past the error of its router."""

    def __init__(self, error: BaseException, record: TaskRecord) -> None:
        self.error = error
        self.record = record


def input_of(scope: TaskScope) -> Any:
    if scope.task.arg is not MISSING:
        return scope.task.arg
    view = scope.node.view
    shown = state.read(scope.run.plan, view, scope.step.values)
    return shown if view.plain else scope.completed(view, shown)


async def attempt(scope: TaskScope, final: bool = False, arg: Any = MISSING) -> TaskRecord:
    """`final` promises that this attempt's writes are the only ones that the step will see.

    `arg` is the task's input, once a tracer has been shown it.
    """
    node, prior = scope.node, scope.task.record
    if arg is MISSING:
        if scope.run.span is not None and scope.role.config is None and not node.passive:
            return await _traced(scope, final)
        arg = input_of(scope)
    if prior is not None and prior.unrouted is not None and not prior.handled:
        writes, goto, scope.attempt.counters = list(prior.writes), list(prior.goto), prior.unrouted
        scope.attempt.outcome = (dict(prior.extra_keys or ()), goto)
    else:
        try:
            if node.function is None or scope.io.is_async or scope.span or scope.task.send:
                returned = arg if node.action is None else await _call(scope, node.action, arg)
            else:
                returned = scope.context().run(node.function, arg)
        except BaseException as error:
            returned = await _after_error(scope, error)
        if scope.model_watcher is not None:
            scope.model_watcher.note_given_up()
        if returned is SLEPT:
            returned = None
        elif node.writes_of is None:
            returned = foreign.native(returned)
        if scope.attempt.unsettled:
            await _after_return(scope)
        writes, goto = results.interpret(scope.run.plan, node, returned)
        if scope.attempt.writes:
            writes[:0] = scope.attempt.writes
        if scope.run.journal is not None and scope.parent is None and node.action is not None:
            writes = own_writes(scope.run, scope.step.values, writes)
        scope.attempt.outcome = (returned, goto)
    if node.routers:
        counters = scope.attempt.counters
        try:
            goto = goto + await route(scope, writes, final)
        except GraphBubbleUp:
            raise
        except BaseException as error:
            if counters.questions == scope.attempt.counters.questions:
                scope.attempt.answered = (
                    None  # the node has acted on its answer, so that one stands
                )
            scope.attempt.told_results = ()
            record = TaskRecord(node.name, False, writes, goto, unrouted=counters)
            if type(returned := scope.attempt.outcome[0]) is dict:
                record.extra_keys = {k: returned[k] for k in returned.keys() - dict(writes).keys()}
            raise RouterFailed(_explained(scope, error), record) from None
    return TaskRecord(node.name, True, writes, goto, scope.usage)


def _call(scope: TaskScope, action: Action, arg: Any) -> Awaitable[Any]:
    node, send = scope.node, scope.task.send
    args, kwargs = arg if node.unpacks else ((arg,), NOTHING)
    if (timeout := (send and send.timeout) or node.timeout) is not None:
        from perdure._drive.timeouts import limited

        return limited(scope, timeout, args, kwargs)
    if action.afunc is None and scope.io.is_async:
        return _offloaded(scope, scope.call(action, args, kwargs, partial(_on_thread, scope)))
    return scope.call(action, args, kwargs)


def _on_thread(scope: TaskScope) -> None:
    """The run may have been stopped while the task waited for a thread."""
    if scope.run.root.state.abandoned:
        raise Stopped
    scope.run.check_may_start(scope.task)
    if scope.attempt.on_thread is not None:
        scope.attempt.on_thread()


async def _offloaded(scope: TaskScope, call: Awaitable[Any]) -> Any:
    offloaded = scope.run.root.state.offloaded
    offloaded.add(scope)
    try:
        return await call
    finally:
        offloaded.discard(scope)


async def _after_error(scope: TaskScope, error: BaseException) -> Any:
    """Settle the task's children. Returns only for a Command that a subgraph sent up to it."""
    stray, error = scope.io.is_stray_cancel(error), _explained(scope, error)
    for group in scope.attempt.groups.values():
        if not isinstance(error, GraphBubbleUp) and not is_invalid_resume(error):
            group.cancel()
        if isinstance(error, Exception) or not scope.run.root.state.offloaded:
            await group.join(scope.io)
    if isinstance(error, Exception) and scope.model_watcher is not None:
        scope.model_watcher.note_given_up()
    if isinstance(error, GraphInterrupt) and scope.attempt.fatal is not None:
        raise scope.attempt.fatal
    if isinstance(error, GraphInterrupt) and scope.attempt.pauses:
        raise GraphInterrupt(merged([error.args[0], *scope.attempt.pauses]))
    if isinstance(error, ParentCommand) and scope.parent is None:
        command = error.args[0]
        if command.graph in (scope.top.ns, scope.node.name):
            scope.attempt.relays = True
            return replace(command, graph=None)
    if stray:
        raise NodeCancelledError(scope.node.name) from error
    raise error


def _explained(scope: TaskScope, raised: BaseException) -> BaseException:
    """The error to fail the task with, for what its code has raised."""
    error: Exception
    options = scope.run.root.options
    if isinstance(raised, SystemExit) and (options.started_by_worker or options.queued):
        # It would end every worker.
        error = RuntimeError(f"Node {scope.node.name!r} called sys.exit().")
    elif isinstance(raised, ContextRead):
        error = ContextWithheldError(
            f"Node {scope.top.node.name!r} reads the context, which this call lacks. The thread's "
            "last run had one that was not stored, as happens if it holds a secret or an object. "
            "Pass it again: invoke(None, config, context=...). Nothing is lost."
        )
        for caller in scope.and_callers():
            caller.attempt.fatal, caller.attempt.unsettled = error, True
    elif (ours := foreign.native_error(scope.top.node.name, raised)) is not None:
        error = ours
    else:
        return raised
    error.__cause__ = raised
    return error


async def _after_return(scope: TaskScope) -> None:
    for group in scope.attempt.groups.values():
        await group.join(scope.io)
    if scope.attempt.fatal is not None:
        raise scope.attempt.fatal
    if scope.attempt.pauses:
        raise GraphInterrupt(merged(scope.attempt.pauses))
    if scope.attempt.paused:
        raise SwallowedInterruptError(
            f"Node {scope.top.node.name!r} caught the exception that interrupt() pauses with, and "
            "went on without an answer. Move the call out of the `try`, or put "
            "`except GraphBubbleUp: raise` before `except Exception`."
        )


def merged(pauses: Sequence[Sequence[Interrupt[Any]]]) -> tuple[Interrupt[Any], ...]:
    return tuple({id(asked): asked for asked in chain(*pauses)}.values())


async def route(scope: TaskScope, writes: Sequence[Write], final: bool = False) -> list[Target]:
    """Ask the node's routers, which see the state with this task's writes."""
    plan, returned = scope.run.plan, scope.attempt.outcome[0]
    values = scope.step.seen_by(writes, final)
    goto: list[Target] = []
    for router in scope.node.routers:
        seen = state.read(plan, router.view, values)
        if not router.view.plain:
            seen = scope.completed(router.view, seen)
        if router.open and type(returned) is dict and type(seen) is dict:
            seen = returned | seen
        if scope.span is not None:
            choice = await _traced_router(scope, router, seen)
        elif router.action.plain is None or scope.io.is_async:
            choice = await scope.call(router.action, (seen,))
        else:
            choice = scope.context().run(router.action.plain, seen)
        goto += results.routed(plan, scope.node, router, foreign.native(choice))
    if scope.attempt.unsettled:
        await _after_return(scope)
    return goto


async def retried(scope: TaskScope) -> TaskRecord:
    """`attempt`, again and again while the node's retry policies ask for it."""
    scope.attempt.first_began = now()
    while True:
        try:
            return await (_limited(scope) if scope.node.limits else attempt(scope))
        except (Exception, RouterFailed) as raised:
            error = raised.error if isinstance(raised, RouterFailed) else raised
            if not is_failure(error):
                raise
            assert isinstance(error, Exception)
            delay = retry_delay(scope.node.retry, error, scope.attempt.number, CLOCK.get().random())
            if delay is None or scope.run.root.state.abandoned:
                raise
            scope.tally().retries.append(failure_of(error).summary[:500])
            effect_failures.settle(scope, error)
        await scope.io.sleep(delay)
        scope.restart()


async def _limited(scope: TaskScope) -> TaskRecord:
    from perdure._drive import limits

    try:
        async with limits.under(scope, scope.io, scope.node.limits) as call:
            action = scope.node.action
            if action is not None and action.afunc is None and scope.io.is_async:
                scope.attempt.on_thread = partial(limits.begin, call)
            else:
                limits.begin(call)
            return await attempt(scope)
    except ContextRead as read:  # by a limit's `by`
        raise _explained(scope, read) from None


def is_failure(error: BaseException) -> bool:
    """Whether retries and error handlers apply to `error`."""
    return (
        isinstance(error, Exception)
        and not isinstance(error, GraphBubbleUp | ContextWithheldError)
        and not is_invalid_resume(error)
    )


async def _traced(scope: TaskScope, final: bool) -> TaskRecord:
    outer, arg = (scope.parent and scope.parent.span) or scope.run.span, input_of(scope)
    assert outer is not None
    span = await outer.task(scope, arg)
    scope.trace(span)
    try:
        record = await attempt(scope, final, arg)
    except BaseException as error:
        await span.fail(error.error if isinstance(error, RouterFailed) else error)
        raise
    await span.end(scope.attempt.outcome[0])
    return record


async def _traced_router(scope: TaskScope, router: Router, seen: Any) -> Any:
    outer = scope.span
    assert outer is not None
    if router.action.func is not None and router.action.afunc is not None:
        return await scope.call(router.action, (seen,))  # a Runnable reports itself
    span = await outer.router(router.name, seen)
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
