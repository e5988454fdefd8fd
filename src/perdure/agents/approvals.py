"""The gate before each tool call: asks the policies and then, if need be, a handler or a person."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from perdure._drive import outside, questions
from perdure._drive.attempt import is_failure
from perdure._drive.scope import TaskScope, current_scope
from perdure._io import background
from perdure._io.driver import Driver
from perdure._model.crossings import Crossing
from perdure.agents.approval_threads import asking_agent, hand_over
from perdure.agents.context import get_run_context
from perdure.agents.events import EventKind, emit
from perdure.agents.models import recorded
from perdure.agents.permissions import (
    PENDING,
    RULINGS,
    Approval,
    Decision,
    Permissions,
    Policy,
    ToolCall,
    approvers_in,
    arguments_for,
    decision_in,
)

logger = logging.getLogger("perdure.agents")

Check = Callable[[dict[str, Any]], None]  # raises ValueError for arguments that do not fit
_POSITION = "approval"  # apart from the tool's own interrupts, which are numbered
_ESCALATED = "escalation"


class Rules(NamedTuple):
    """Those of the running agent and of all that called it."""

    policies: tuple[Policy, ...] = ()
    handler: Callable[..., Any] | None = None

    def within(self, outer: Rules) -> Rules:
        added = (policy for policy in self.policies if policy not in outer.policies)
        return Rules((*outer.policies, *added), self.handler or outer.handler)


RULES: ContextVar[Rules] = ContextVar("perdure_rules", default=Rules())  # noqa: B039


async def decide(io: Driver, call: ToolCall, check: Check, approval: Approval | None) -> Decision:
    scope, handler = current_scope("A tool call"), RULES.get().handler
    ruling, was_asked = await _ruling(io, call), _was_asked(scope)
    if ruling == "allow" and not (was_asked or approval):
        return Decision(True)
    if ruling == "deny":
        decision = Decision(False, "The permissions do not allow it.")
    elif approval is not None:
        if not was_asked and (asked := await _handed_over(io, scope, call)) is not None:
            await emit(io, EventKind.PERMISSION_ASK, call=shown(call), interrupt_id=asked or None)
            return PENDING
        decision = await _from_approvers(io, scope, call, check, approval)
    elif handler is None or was_asked:  # a person's "no" outlasts a change of policy
        decision = _from_person(scope, call, check)
    else:
        given = await recorded(io, "approval", lambda io: _from_handler(io, handler, call, check))
        decision = Decision(**given)
    if decision.approved and decision.args is not None:
        edited = ToolCall(call.id, call.tool, decision.args, call.destructive)
        if await _ruling(io, edited) == "deny":
            decision = Decision(False, "The permissions do not allow the edited arguments.")
    await emit(io, EventKind.PERMISSION_DECISION, call=shown(call), **asdict(decision))
    return decision


async def _handed_over(io: Driver, scope: TaskScope, call: ToolCall) -> Any:
    asking = Crossing("question", "hand over", {"value": {"tool": call.tool, "args": call.args}})
    return await outside.cross(scope, io, asking, partial(hand_over, io, scope, call))


def shown(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "tool": call.tool, "args": deepcopy(call.args)}


async def _ruling(io: Driver, call: ToolCall) -> str:
    """The strictest of the policies' rulings."""
    if not (policies := RULES.get().policies):
        return "ask" if call.destructive else "allow"
    user_id, strictest = get_run_context().user_id, 0
    for policy in policies:
        try:
            if isinstance(policy, Permissions):
                ruling = policy(call, user_id)
            else:
                ruling = await _consult(io, policy, call)
            if ruling not in RULINGS:
                raise ValueError(f"A policy returns 'allow', 'ask' or 'deny', not {ruling!r:.100}.")
        except Exception as error:
            if not is_failure(error):
                raise
            logger.exception("A policy failed, so the call of %r is denied.", call.tool)
            ruling = "deny"
        strictest = max(strictest, RULINGS.index(ruling))
    return RULINGS[strictest]


async def _consult(io: Driver, function: Any, call: ToolCall) -> Any:
    arguments = arguments_for(function, deepcopy(call), get_run_context().user_id)
    return await background.call(io, function, *arguments)


def _was_asked(scope: TaskScope) -> bool:
    record, address = scope.root.task.record, f"{scope.address}#{_POSITION}"
    return record is not None and any(asked.address == address for asked in record.questions)


def _from_person(scope: TaskScope, call: ToolCall, check: Check) -> Decision:
    asking = {"kind": "approval", "agent": scope.run.setup.name, **shown(call)}
    question = questions.pose(scope, lambda _: asking, position=_POSITION)
    if (answer := questions.answer_to(scope, question)) is None:
        questions.pause(scope, question)
    try:
        return _checked(answer.answer, check)
    except ValueError as error:
        questions.refuse(scope, question, error)


async def _from_approvers(
    io: Driver, scope: TaskScope, call: ToolCall, check: Check, approval: Approval
) -> Decision:
    agent, user_id = asking_agent(scope), get_run_context().user_id
    asking = {"kind": "approval", "agent": agent, **shown(call), "user_id": user_id}
    wait = approval.expires_in
    for position, given in ((_POSITION, approval.allowed), (_ESCALATED, approval.escalate_to)):
        if given is None:
            break
        until = None if wait is None else questions.deadline("expires_in", wait)
        allowed = list(await _approvers(io, given, call))
        question = questions.pose(
            scope, lambda _: asking, until, position=position, allowed=allowed
        )
        if (answer := questions.answer_to(scope, question)) is None:
            if not questions.is_over(question):
                questions.pause(scope, question)
            answer = questions.settle(scope, question, None, "timeout")
        if answer.source == "resume":
            try:
                decision = _checked(answer.answer, check)
                edited = call if decision.args is None else replace(call, args=decision.args)
                if (
                    edited != call
                    and decision.approved
                    and answer.by not in await _approvers(io, given, edited)
                ):
                    raise ValueError(
                        "With these arguments, the call needs someone else's approval."
                    )
            except ValueError as error:
                questions.refuse(scope, question, error)
            return decision
    return Decision(False, "Nobody approved it in time.")


async def _approvers(io: Driver, given: Any, call: ToolCall) -> tuple[str, ...]:
    if callable(given):
        given = await background.call(
            io, given, *arguments_for(given, deepcopy(call), get_run_context())
        )
    return approvers_in(given, "allowed")


async def _from_handler(io: Driver, handler: Any, call: ToolCall, check: Check) -> dict[str, Any]:
    await emit(io, EventKind.PERMISSION_ASK, call=shown(call), interrupt_id=None)
    try:
        answer = await _consult(io, handler, call)
        return asdict(_checked(answer, check))
    except Exception as error:
        if not is_failure(error):
            raise
        logger.exception("The approval handler failed, so the call of %r is denied.", call.tool)
        return asdict(Decision(False, "The approval handler failed."))


def _checked(answer: Any, check: Check) -> Decision:
    decision = decision_in(answer)
    if decision.approved and decision.args is not None:
        check(decision.args)
    return decision
