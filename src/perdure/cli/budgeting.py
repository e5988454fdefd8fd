"""The budget flags of `perdure run`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from perdure._model.budgets import Budget
from perdure._project.errors import UsageError
from perdure.cli.reports import as_wrong_usage


def _limit(metavar: str, help: str) -> Any:
    return typer.Option(min=0, metavar=metavar, help=help)


Steps = Annotated[int | None, _limit("N", "Pause after this many steps since the last input.")]
Tokens = Annotated[int | None, _limit("N", "Likewise for the models' tokens.")]
Cost = Annotated[float | None, _limit("DOLLARS", "Likewise for the models' cost.")]
Seconds = Annotated[float | None, _limit("SECONDS", "Likewise for the time spent running.")]
Repeats = Annotated[int | None, _limit("N", "Likewise for work that recurs with the same input.")]
Prices = Annotated[
    list[str] | None,
    typer.Option(metavar="MODEL=IN,OUT", help="Dollars per million tokens. May be repeated."),
]


def given(prices: list[str] | None, **limits: Any) -> Budget | None:
    if not prices and all(limit is None for limit in limits.values()):
        return None
    with as_wrong_usage(ValueError):
        return Budget(**limits, prices=dict(map(_price, prices or ())))


def _price(text: str) -> tuple[str, tuple[float, float]]:
    model, _, amounts = text.rpartition("=")
    try:
        read, written = map(float, amounts.split(",") if model else ())
    except ValueError:
        raise UsageError(
            f"--price {text!r:.100} is no price. Write MODEL=IN,OUT in dollars per million tokens, "
            "as in my-model=0.5,1.5."
        ) from None
    return model, (read, written)


def over(old: Budget | None, new: Budget) -> Budget:
    """Raising one limit must not lift the others."""
    old = old or Budget()
    prices = {**(old.prices or {}), **(new.prices or {})}
    return Budget(**old.limits() | new.limits(), prices=prices or None)
