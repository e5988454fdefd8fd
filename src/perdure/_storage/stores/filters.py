"""Which values pass a filter, and which namespaces a condition. The same for every store."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from perdure._storage.stores.items import MatchCondition, Namespace

Test = Callable[[Any], bool]


def _ordered(compare: Callable[[Any, Any], Any], value: Any, bound: Any) -> bool:
    """What has no order against the bound, such as a missing field, does not match."""
    with suppress(TypeError, ValueError, ArithmeticError):  # numerals compare as numbers
        return bool(compare(_number(value), _number(bound)))
    with suppress(TypeError, ValueError, ArithmeticError):
        return bool(compare(value, bound))
    return False


def _number(value: Any) -> Any:
    # Through Decimal, since a float cannot tell large integers apart; by text, so "0.1" is 0.1.
    if isinstance(value, str) and not Decimal(value).is_finite():
        raise ValueError("a word, such as 'inf' or 'Nan'")
    if isinstance(value, float) and not value.is_integer():
        return Decimal(str(value))
    return Decimal(value) if isinstance(value, str) else value


def _equal(value: Any, wanted: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(wanted, list | tuple):
        return len(value) == len(wanted) and all(map(_equal, value, wanted))
    with suppress(ValueError):  # an array's `==` has no single truth
        return bool(value == wanted)
    return False


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": _equal,
    "$ne": lambda value, wanted: not _equal(value, wanted),
    "$in": lambda value, choices: any(_equal(value, one) for one in choices),
    "$gt": partial(_ordered, operator.gt),
    "$gte": partial(_ordered, operator.ge),
    "$lt": partial(_ordered, operator.lt),
    "$lte": partial(_ordered, operator.le),
}


def compile_filter(wanted: Mapping[str, Any]) -> Test:
    """Raises on a bad filter even if there is no item to try it on."""
    if not isinstance(wanted, Mapping):
        raise TypeError(f"A filter is a dict of fields and their values, not {wanted!r:.100}.")
    tests = [(name, _test(part)) for name, part in wanted.items()]
    return lambda value: isinstance(value, Mapping) and all(t(_field(value, n)) for n, t in tests)


def _test(wanted: Any) -> Test:
    if isinstance(wanted, list | tuple):
        tests = [_test(part) for part in wanted]
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(map(operator.call, tests, value))
        )
    if not isinstance(wanted, Mapping):
        return lambda value: _equal(value, wanted)
    if not any(str(name).startswith("$") for name in wanted):
        return compile_filter(wanted)
    for name in wanted:
        if name not in _OPERATORS:
            raise ValueError(f"Unsupported operator: {name!r}. Use one of {', '.join(_OPERATORS)}.")
    if not isinstance(choices := wanted.get("$in", ()), list | tuple | set | frozenset):
        raise TypeError(f"$in takes a list of the values to accept, not {choices!r:.100}.")
    return lambda value: all(_OPERATORS[name](value, bound) for name, bound in wanted.items())


def _field(value: Any, name: Any) -> Any:
    """The field of that very name or, failing that, the one at that dotted path."""
    if name in value or not isinstance(name, str):
        return value.get(name)
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def meets(namespace: Namespace, condition: MatchCondition) -> bool:
    kind, path = condition
    spare = len(namespace) - len(path)
    labels = namespace if kind == "prefix" else namespace[spare:]
    return spare >= 0 and all(part in ("*", x) for part, x in zip(path, labels, strict=False))
