"""`Limit`, and what the engine asks of the database that keeps count."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from time import time
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from concurrent.futures import Future

    from perdure._model.ports import Clock

MAX_NAME = 200


class _Default(int):
    """Tells the default from the same number."""


class Terms(NamedTuple):
    """What all processes hold a limit's name to."""

    concurrency: int | None
    rate: int | None
    tokens: int | None
    cost: float | None
    per: float


_ONE_SECOND = _Default(1)
_declared: dict[str, Limit] = {}


@dataclass(frozen=True, eq=False)
class Limit:
    """Holds the calls of all processes on one database to these amounts.

    `concurrency` is how many run at once. `rate` (calls), `tokens` and `cost` (dollars) are amounts
    in any `per` seconds. With `by`, each user or tenant has its own: give "user", or a function
    from the `Runtime` to a tenant's id. Pass it as `limit=` to `add_node`, `@task`, `@effect` or
    `Agent`.
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    rate: int | None = None
    tokens: int | None = None
    cost: float | None = None
    per: float | timedelta = _ONE_SECOND
    by: Literal["user"] | Callable[[Any], Any] | None = None
    # Of two processes, the one that made its limit later has the newer settings.
    _made_at: float = field(default_factory=time, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= MAX_NAME:
            raise ValueError(
                f"A limit's name is text of 1 to {MAX_NAME} characters, not {self.name!r:.100}."
            )
        self._check_amounts()
        if not (self.by is None or self.by == "user" or callable(self.by)):
            raise ValueError(
                f"by must be 'user' or a function of the runtime, not {self.by!r:.100}."
            )
        first = _declared.setdefault(self.name, self)
        if (first._terms, _kind(first.by)) != (self._terms, _kind(self.by)):
            raise ValueError(
                f"This process has {first!r} already, and one name cannot have two settings. Make "
                "the limit once and share it, or give this one another name."
            )

    def _check_amounts(self) -> None:
        for name, amount in self._terms._asdict().items():
            kind: Any = int | float if name in ("cost", "per") else int
            fits = (
                isinstance(amount, kind) and not isinstance(amount, bool) and 0 < amount < math.inf
            )
            if not fits and (amount is not None or name == "per"):
                whole = "whole " * (kind is int)
                raise ValueError(
                    f"Limit({name}=) must be a {whole}number above 0, not {amount!r:.100}."
                )
        if not any(self._terms[:-1]):
            raise ValueError(f"Limit {self.name!r} needs concurrency, rate, tokens or cost.")
        if self.cost is not None and isinstance(self.per, _Default):
            raise ValueError("Limit(cost=) needs `per`, in seconds. For a day, give per=86400.")

    @property
    def _terms(self) -> Terms:
        per = self.per.total_seconds() if isinstance(self.per, timedelta) else self.per
        seconds = int(per) if isinstance(per, _Default) else per
        return Terms(self.concurrency, self.rate, self.tokens, self.cost, seconds)


def _kind(by: Any) -> Any:
    return "function" if callable(by) else by


Limits = Limit | Iterable[Limit] | None


@dataclass(eq=False)
class LimitedCall:
    """One call under some limits. A key stands for a limit and a tenant."""

    limits: Mapping[str, Limit]  # by key
    lenders: Mapping[str, LimitedCall]  # the enclosing calls whose slots it borrows, by key
    user: str | None
    run: int  # the token of its run, with which its slots come back if the process dies
    clock: Clock
    check: Callable[[], None]  # raises if its run wants it no more
    thread: int  # that it runs on
    blocks_loop: bool  # it waits on the thread of an event loop
    holds_other_slots: bool  # an enclosing call does, of another limit
    began_at: float | None = None  # by `clock`, when its code began
    ended_at: float | None = None


class LongWait(NamedTuple):
    """A call cannot be let in soon."""

    name: str
    until: float


class Limiter(Protocol):
    """Any thread may call any method, and none blocks."""

    def ask(self, call: LimitedCall) -> Future[LongWait | None]:
        """Done once the call may begin, or must pause."""

    def end(self, call: LimitedCall) -> Future[None]:
        """Give back what the call holds or waits for. Done once that and its use are stored."""

    def count(self, limits: Mapping[str, Limit], tokens: int, cost: float) -> None: ...

    def hold_back(self, limits: Mapping[str, Limit], seconds: float) -> None:
        """Let no call begin for this long."""
