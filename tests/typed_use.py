"""mypy checks this file: a decorator with options keeps the types of its function."""

from typing import assert_type

from perdure.durable import effect
from perdure.func import task


@task(name="twice")
def double(n: int) -> int:
    return n * 2


@task(name="text")
async def spell(n: int) -> str:
    return str(n)


@effect(on_unknown="ask")
def pay(cents: int) -> bool:
    return cents > 0


async def use() -> None:
    assert_type(double(1).result(), int)
    assert_type(await spell(1), str)
    assert_type(task(pay, name="paying")(1).result(), bool)
    double("1")  # type: ignore[arg-type]
