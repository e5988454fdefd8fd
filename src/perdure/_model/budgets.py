"""Limits on what one turn of a thread may use, and the count of what it has used."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

REMEMBERED = 128  # how many different inputs `repeats` keeps count of
SHARED = ("steps", "tokens", "cost", "seconds")  # the limits that a thread's children count against


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Pause a run once it has used this much since the thread's last new input.

    `cost` is in dollars. `seconds` is time spent running, not waiting. `repeats` is how often
    a node or tool call may recur with identical input. `prices` maps a model's name to the
    dollars per million (input, output) tokens, for models whose price is not public.
    """

    steps: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | timedelta | None = None
    repeats: int | None = None
    prices: Mapping[str, tuple[float, float]] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.seconds, timedelta):
            object.__setattr__(self, "seconds", self.seconds.total_seconds())
        for name, limit in self.limits().items():
            if not _is_amount(limit):
                raise ValueError(f"Budget({name}=) must be a number from 0 up, not {limit!r}.")
        for model, price in (self.prices or {}).items():
            if not (isinstance(price, tuple | list) and [*map(_is_amount, price)] == [True, True]):
                raise ValueError(
                    f"The price of {model!r} must be (input, output) in dollars per million "
                    f"tokens, not {price!r}."
                )

    def limits(self) -> dict[str, Any]:
        """The limits that are set, by name, such as `{"steps": 3}`."""
        named = ((f.name, getattr(self, f.name)) for f in fields(self) if f.name != "prices")
        return {name: limit for name, limit in named if limit is not None}


def within(outer: Budget, own: Budget) -> Budget:
    """A subgraph's budget. What `outer` limits is measured in it too, at the outer prices."""
    measured: dict[str, Any] = dict.fromkeys(outer.limits(), math.inf)
    prices = {**(own.prices or {}), **(outer.prices or {})}
    return Budget(**measured | own.limits(), prices=prices)


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


@dataclass(slots=True)
class Spending:
    """Stored field by field, as plain data."""

    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    runs: dict[str, int] = field(default_factory=dict)  # by a digest of node and input
    unpriced: dict[str, list[int]] = field(default_factory=dict)  # tokens in and out, by model
    models: list[str] = field(default_factory=list)
    budget: dict[str, Any] | None = None  # the one that a call gave, which outlasts that call
    subgraphs: dict[str, Spending] = field(default_factory=dict)  # those with budgets, by name
    # The call's limits when a subgraph's own budget ran out. Other limits take its place.
    spent_under: str | None = None
    children: dict[str, list[float]] = field(default_factory=dict)  # their use so far, by spawn

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Spending:
        inner = {name: cls.restored(one) for name, one in stored.get("subgraphs", {}).items()}
        return cls(**{**stored, "subgraphs": inner})

    def count_run(self, work: str) -> None:
        self.runs[work] = self.runs.pop(work, 0) + 1
        if len(self.runs) > REMEMBERED:
            del self.runs[next(iter(self.runs))]

    def price(self, prices: Mapping[str, tuple[float, float]]) -> None:
        for model in self.unpriced.keys() & prices.keys():
            used = zip(self.unpriced.pop(model), prices[model], strict=True)
            self.cost += sum(tokens * price for tokens, price in used) / 1e6

    def exhausted(self, budget: Budget, work: str | None, is_step: bool) -> tuple[str, Any] | None:
        """The limit that forbids starting `work`, and how much of it is used."""
        for name, limit in budget.limits().items():
            used = self.runs.get(work or "", 0) - 1 if name == "repeats" else getattr(self, name)
            if used >= limit and (is_step or name != "steps"):
                return name, used
        return None
