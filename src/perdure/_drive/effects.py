"""Effects: calls to the outside world, recorded when they begin and when they end."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from perdure._drive import children, effect_failures, outside, questions
from perdure._drive.attempt import attempt, is_failure
from perdure._drive.effect_records import Claim, EffectRecords, effect_task_key
from perdure._drive.scope import Role, TaskScope, ambient_config
from perdure._drive.task_config import LazyConfig
from perdure._drive.tasks import reopen
from perdure._io.driver import Driver
from perdure._model.constants import RETURN
from perdure._model.crossings import Crossing
from perdure._model.errors import EffectChangedError, GraphInterrupt
from perdure._model.records import Failure, TaskRecord
from perdure._model.same_call import StoredArguments, as_it_is_now
from perdure._model.snapshots import Config
from perdure._plan.plan import Node

_PATIENCE = 50  # times 10 ms: how long concurrent calls get to claim the records that are theirs


class Call(NamedTuple):
    node: Node
    asks: bool  # whether an unknown outcome pauses the run
    failures: tuple[type[BaseException], ...]  # the exceptions that prove that nothing happened
    named: Mapping[str, Any]  # the arguments by name
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    compared: Mapping[str, Any]  # `named`, without what the runtime fills in
    purpose: str = ""  # of an effect that an agent makes for itself

    @property
    def shown(self) -> Any:
        """As plain data, without objects and secrets."""
        return outside.as_request(self.compared)

    def exactly(self) -> Any:
        return as_it_is_now((self.node.action and self.node.action.source, self.named))


async def perform(parent: TaskScope, io: Driver, call: Call) -> Any:
    if call.purpose == "model" or not outside.is_watched(parent):  # the model call inside crosses
        return await _perform(parent, io, call)
    crossing = Crossing(
        "effect", call.node.name, call.shown, call.named, internal=bool(call.purpose)
    )
    return await outside.cross(parent, io, crossing, partial(_perform, parent, io, call))


async def _perform(parent: TaskScope, io: Driver, call: Call) -> Any:
    records: EffectRecords = parent.per_attempt(call.node.name, EffectRecords)
    claim = await _claim(parent, io, records, call)
    effect_failures.note_next_effect(parent)
    if (raised := records.next_raised(claim.number)) is not None:
        if isinstance(raised.error, Exception):
            error = effect_failures.as_stored(parent, raised.error) or raised.error
            records.give_back(claim.number, call.exactly())
            effect_failures.note_thrown(parent, records, claim.number, error)
            raise error
        if raised.handled:  # its exception cannot be raised again, and a fallback may have acted
            claim = claim._replace(in_doubt=True)
    if claim.record.done:
        return children.result_of(parent.for_retries(claim.record), parent)
    scope = _scope_of(parent, io, call, claim.number)
    id = claim.record.origin.id if claim.record.origin else scope.original_id
    scope.role = Role(config=ambient_config(), effect_id=id)
    running = records.journal.running if records.journal else set()
    try:
        running.add(scope)
        record = await _run(scope, records, claim, call)
    except Exception as stop:
        _note_stop(parent, scope, stop)
        raise
    finally:
        running.discard(scope)
        scope.end()
    return children.result_of(record, parent)


def may_go_unrecorded(parent: TaskScope) -> bool:
    """Whether the task's own record, committed as soon as its next call returns, will do for that.

    Only for a call that may be repeated if a crash leaves its outcome unknown.
    """
    run = parent.run
    is_durable = run.caller is None and run.journal is not None and run.journal.durability == "sync"
    return is_durable and run.span is None and not parent.repeats and children.ends_step(parent)


async def unrecorded(parent: TaskScope, io: Driver, call: Call, number: int) -> Any:
    scope = _scope_of(parent, io, call, number)
    scope.role = Role(config=cast("Config", LazyConfig(parent)))
    try:
        scope.run.check_cancelled()
        if scope.run.options.budget is not None:
            scope.run.metered().admit(scope)
        return children.result_of(await attempt(scope), parent)
    except Exception as stop:
        _note_stop(parent, scope, stop)
        raise
    finally:
        scope.pass_usage_up()
        scope.end()


def _scope_of(parent: TaskScope, io: Driver, call: Call, number: int) -> TaskScope:
    """Under the key by which records, questions and replays know the call."""
    scope = children.child(parent, io, call.node, (call.args, call.kwargs), number)
    scope.key = effect_task_key(parent.key, call.node.name, number)
    return scope


def _note_stop(parent: TaskScope, scope: TaskScope, stop: Exception) -> None:
    if isinstance(stop, GraphInterrupt):
        parent.note_pause(stop.args[0])
    else:
        reopen(scope)


async def _claim(parent: TaskScope, io: Driver, records: EffectRecords, call: Call) -> Claim:
    arguments = StoredArguments(call.compared)
    parent.progress()
    for _ in range(_PATIENCE):
        if (claim := records.claim(arguments, call.exactly)) is not None:
            return claim
        await io.sleep(0.01)
    raise EffectChangedError(
        f"Node {parent.top.node.name!r} ran again and called effect {call.node.name!r} with other "
        f"arguments than before: {call.shown!r:.300}. The earlier call may have taken place, so "
        "this one was not made. Compute changing values, such as the time or a random id, in an "
        "effect of their own, and list exceptions that rule a call out in effect(failures=...). "
        "After update_state, other arguments make a new call."
    )


async def _run(scope: TaskScope, records: EffectRecords, claim: Claim, call: Call) -> TaskRecord:
    number, record = claim.number, claim.record
    assert record.effect is not None
    digest, tries = record.effect
    if not claim.is_new:
        asks = claim.in_doubt or (call.asks and not record.harmless)
        if asks and "result" in (decided := _ask(scope, call, tries)):
            # The answer is its only record, so a new answer can replace a wrong one.
            return replace(record, writes=[(RETURN, decided["result"])])
        tries += 1
        record = TaskRecord(call.node.name, effect=(digest, tries), origin=record.origin)
        records.note(number, record)
    reached = False
    try:
        scope.run.check_cancelled()
        if scope.run.options.budget is not None:
            scope.run.metered().admit(scope)
        async with _admitted(scope, records, claim, record, call):
            reached = True
            record = replace(await attempt(scope), effect=record.effect, origin=record.origin)
    except BaseException as error:
        scope.pass_usage_up()
        harmless = not reached or isinstance(error, (GraphInterrupt, *call.failures))
        harmless &= _is_clear(claim, call)
        if harmless or isinstance(error, Exception):
            kind = type(error).__name__  # and not its text, which may hold a key
            record = replace(record, error=Failure(kind, "", kind), harmless=harmless)
            records.note(number, record)
        records.give_back(number, call.exactly())
        if call.asks and not harmless and isinstance(error, Exception) and scope.in_tool_call:
            _ask(scope, call, tries)  # a model that is told of the error would make the call again
        if reached and isinstance(error, Exception) and is_failure(error):
            _keep_raised(scope, records, number, error)
        raise
    records.note(number, record)
    await records.persist(scope.io)
    return record


@asynccontextmanager
async def _admitted(
    scope: TaskScope, records: EffectRecords, claim: Claim, begun: TaskRecord, call: Call
) -> AsyncIterator[None]:
    """Once its limits have let the call in, and the log says that it has begun."""
    if not call.node.limits:
        await records.persist(scope.io)
        yield
        return
    from perdure._drive import limits

    if _is_clear(claim, call):  # so that a crash while it waits leaves no doubt
        records.note(claim.number, replace(begun, error=Failure("", ""), harmless=True))
    async with limits.under(scope, scope.io, call.node.limits) as limited:
        records.note(claim.number, begun)
        await records.persist(scope.io)
        limits.begin(limited)
        yield


def _is_clear(claim: Claim, call: Call) -> bool:
    """Whether no earlier try has left a doubt."""
    return claim.is_new or claim.record.harmless or call.asks


def _keep_raised(scope: TaskScope, records: EffectRecords, number: int, error: Exception) -> None:
    assert scope.parent is not None
    effect_failures.settle(scope, error)  # of the effects that this one has called
    records.add_raised(number, effect_failures.as_stored(scope, error))
    effect_failures.note_thrown(scope.parent, records, number, error)


def _ask(scope: TaskScope, call: Call, tries: int) -> Mapping[str, Any]:
    shown = {"kind": "unknown_outcome", "effect": call.node.name, "key": scope.effect_key}
    question = questions.pose(
        scope, lambda _: {**shown, "args": call.shown}, position=f"try{tries}", about_effect=True
    )
    answer = questions.answer_to(scope, question)
    if answer is None:
        raise GraphInterrupt((question.interrupt,))
    decided = answer.answer
    if not isinstance(decided, dict) or (decided != {"retry": True} and [*decided] != ["result"]):
        problem = (
            f"The outcome of effect {call.node.name!r} is unknown. Answer {{'retry': True}} to "
            f"call it again, or {{'result': value}} if it took place, and not {decided!r:.100}."
        )
        questions.refuse(scope, question, ValueError(problem))
    if "result" in decided and scope.parent is not None:
        attempt = scope.parent.attempt
        attempt.told_results = [*attempt.told_results, question]
    return decided
