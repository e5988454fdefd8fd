"""Calls an evaluator, and reads what it returns as scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

from perdure._io import background
from perdure._io.aio import ASYNC
from perdure._model.hints import signature_of
from perdure._plan.actions import is_async, name_of
from perdure.evals._results import Marks, ends_no_trial, error_text

_ARGUMENTS = ("inputs", "outputs", "reference_outputs")


class Evaluator(NamedTuple):
    name: str
    function: Callable[..., Any]
    takes: tuple[str, ...]
    needs_reference: bool

    async def marks(self, inputs: Any, outputs: Any, reference_outputs: Any) -> Marks:
        """Each gets copies, since some edit what they are given."""
        given = dict(zip(_ARGUMENTS, (inputs, outputs, reference_outputs), strict=True))
        try:
            call = partial(self.function, **{name: deepcopy(given[name]) for name in self.takes})
            returned = await (call() if is_async(self.function) else background.call(ASYNC, call))
            return _marks_in(returned, self.name)
        except BaseException as error:
            if ends_no_trial(error):
                raise
            return {"scores": {}, "comments": {}, "error": error_text(error)}


def checked_evaluators(given: Any) -> list[Evaluator]:
    functions = [given] if callable(given) else given
    if isinstance(functions, str | Mapping) or not isinstance(functions, Iterable):
        raise TypeError(f"evaluators must be a list of functions, not {given!r:.100}.")
    if not (evaluators := [*map(_checked, functions)]):
        raise ValueError(
            "There are no evaluators. Give at least one, such as a function of outputs."
        )
    return evaluators


def _checked(function: Any) -> Evaluator:
    if not callable(function):
        raise TypeError(f"An evaluator is a function, not {function!r:.100}.")
    name = name_of(function.func if isinstance(function, partial) else function)
    signature = signature_of(function)
    named = signature.parameters
    takes = tuple(one for one in _ARGUMENTS if one in named)
    if not takes and any(one.kind is one.VAR_KEYWORD for one in named.values()):
        takes = _ARGUMENTS
    try:
        signature.bind(**dict.fromkeys(takes))
    except TypeError as error:
        raise TypeError(
            f"Evaluator {name!r} cannot be called: {error}. Name its parameters any of "
            f"{', '.join(_ARGUMENTS)}."
        ) from None
    reference = named.get("reference_outputs")
    needs_reference = reference is not None and reference.default is reference.empty
    return Evaluator("score" if name == "<lambda>" else name, function, takes, needs_reference)


def _marks_in(returned: Any, name: str) -> Marks:
    if isinstance(returned, Mapping) and "score" not in returned:
        returned = returned.get("results", returned)  # LangSmith's form for several
    scores: dict[str, list[float]] = {}
    comments: dict[str, list[str]] = {}
    for one in returned if isinstance(returned, list) and returned else [returned]:
        fields = one if isinstance(one, Mapping) else {"score": one}
        key = str(fields.get("key") or name)
        scores.setdefault(key, []).append(_number(fields.get("score"), one))
        if fields.get("comment") is not None:
            comments.setdefault(key, []).append(str(fields["comment"]))
    return {
        "scores": {key: fmean(numbers) for key, numbers in scores.items()},
        "comments": {key: "\n".join(texts) for key, texts in comments.items()},
        "error": None,
    }


def _number(score: Any, returned: Any) -> float:
    if getattr(score, "shape", None) == ():  # NumPy's bool is no `Real`
        score = score.item()
    if not (isinstance(score, Real) and math.isfinite(score)):
        raise TypeError(
            f'it returned {returned!r:.100}. Return a bool, a finite number, or {{"key": ..., '
            '"score": ..., "comment": ...}.'
        )
    return float(score)
