"""Which tool calls run, which are refused, and which need approval."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from math import inf
from typing import Any, Literal

from perdure._langchain.model_call.requests import spelled
from perdure._model.hints import signature_of

Ruling = Literal["allow", "ask", "deny"]
RULINGS = ("allow", "ask", "deny")  # each stricter than the one before

_YES = ("y", "yes", "allow", "approve")
_NO = ("", "n", "no", "deny")


@dataclass(frozen=True)
class ToolCall:
    """A call as a policy or an approval handler sees it."""

    id: str
    tool: str
    args: dict[str, Any]
    destructive: bool = False


Policy = Callable[[ToolCall, str | None], Any] | Callable[[ToolCall], Any]  # gives a Ruling


Approvers = str | Iterable[str] | Callable[..., Any]


@dataclass(frozen=True)
class Approval:
    """Who must approve a tool's calls: `@tool(approval=Approval(allowed=["manager"]))`.

    `allowed` and `escalate_to` are user ids, or a function of the `ToolCall` and the `RunContext`
    that returns some. After `expires_in` seconds the question goes to `escalate_to` for as long
    again. A call that nobody approves in time is denied.
    """

    allowed: Approvers
    _: KW_ONLY
    expires_in: float | timedelta | None = None
    escalate_to: Approvers | None = None

    def __post_init__(self) -> None:
        for name in ("allowed", *["escalate_to"] * (self.escalate_to is not None)):
            if not is_judge(given := getattr(self, name)):
                object.__setattr__(self, name, approvers_in(given, name))
        wait = self.expires_in
        seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
        if wait is not None and not (type(seconds) in (int, float) and 0 < (seconds or 0) < inf):
            raise ValueError(
                f"expires_in must be seconds above 0 or a timedelta, not {wait!r:.100}."
            )
        if wait is None and self.escalate_to is not None:
            raise ValueError("Approval(escalate_to=...) needs expires_in, to say when it applies.")


def approvers_in(given: Any, name: str) -> tuple[str, ...]:
    users = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not (users and all(isinstance(user, str) and user for user in users)):
        raise ValueError(
            f"`{name}` of an Approval must give one or more user ids as text, not {given!r:.200}. "
            "A function takes (call, context)."
        )
    return users


class Permissions:
    """A policy made of lists of tool names, in which `*` stands for any text.

    `deny` wins. With `allow`, every other tool is refused. Tools under `ask` need approval, and
    so do destructive ones unless they are under `auto_approve`.
    """

    def __init__(
        self,
        *,
        allow: Iterable[str] | None = None,
        deny: Iterable[str] = (),
        ask: Iterable[str] = (),
        auto_approve: Iterable[str] = (),
    ) -> None:
        self.allow = names("allow", "*" if allow is None else allow)
        self.deny, self.ask = names("deny", deny), names("ask", ask)
        self.auto_approve = names("auto_approve", auto_approve)

    def __call__(self, call: ToolCall, user_id: str | None) -> Ruling:
        spellings = {call.tool, spelled(call.tool)}  # a guard holds under the model's name too
        denied, asked = (
            any(is_listed(s, rule) for s in spellings) for rule in (self.deny, self.ask)
        )
        if denied or not is_listed(call.tool, self.allow):
            return "deny"
        needs_approval = call.destructive and not is_listed(call.tool, self.auto_approve)
        return "ask" if needs_approval or asked else "allow"


class PerUserPermissions:
    """A policy for each user, and `default` for the rest."""

    def __init__(
        self, policies: Mapping[str | None, Policy], default: Policy | None = None
    ) -> None:
        self.policies, self.default = policies, default or Permissions()
        for policy in (*policies.values(), self.default):
            checked_policy(policy)
        if strays := [user for user in policies if not isinstance(user, str | None)]:
            raise TypeError(
                f"A user_id is text, so the policy for {strays[0]!r:.100} would never apply. "
                "Use str(user_id) as its key."
            )

    def __call__(self, call: ToolCall, user_id: str | None) -> Any:
        policy = self.policies.get(user_id, self.default)
        return policy(*arguments_for(policy, call, user_id))


def arguments_for(function: Any, call: ToolCall, second: Any) -> tuple[Any, ...]:
    """A function of a call may leave out its second parameter."""
    return (call, second) if _takes(function, 2) else (call,)


def is_judge(given: Any) -> bool:
    """Whether it can be called as a policy or a handler is. If not, it would deny every call."""
    return callable(given) and (_takes(given, 2) or _takes(given, 1))


def _takes(function: Any, count: int) -> bool:
    try:
        signature_of(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # it does not tell
        pass
    return True


def checked_policy(policy: Any) -> Any:
    if not is_judge(policy) or isinstance(policy, type):
        raise TypeError(
            "A policy is Permissions(...), PerUserPermissions(...) or a function of (call, "
            f"user_id) that returns 'allow', 'ask' or 'deny', not {policy!r:.100}."
        )
    return policy


def names(argument: str, given: Iterable[Any]) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else list(given)
    found: Any = [getattr(one, "name", None) or getattr(one, "__name__", one) for one in listed]
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"`{argument}` must list tools or their names, not {given!r:.100}.")
    return tuple(found)


def is_listed(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Decision:
    approved: bool
    reason: str | None = None
    args: dict[str, Any] | None = None  # in place of the model's


PENDING = Decision(False, "It waits for approval.")  # on a thread of its own


def decision_in(answer: Any) -> Decision:
    """Raises `ValueError` for anything unclear, so that a slip never approves."""
    if isinstance(answer, bool):
        return Decision(answer)
    if isinstance(answer, str):
        word = answer.strip().lower()
        return Decision(word in _YES, None if word in (*_YES, *_NO) else answer)
    if isinstance(answer, Mapping) and answer and answer.keys() <= {"approved", "reason", "args"}:
        reason, args = answer.get("reason"), answer.get("args")
        approved = answer.get("approved", args is not None)
        fits = isinstance(reason, str | None) and isinstance(args, dict | None)
        if fits and isinstance(approved, bool):
            return Decision(approved, reason, args)
    raise ValueError(
        "Answer a request for approval with True, False, {'approved': False, 'reason': '...'} or "
        f"{{'args': {{...}}}} to run the call with other arguments, and not with {answer!r:.200}."
    )
