"""What a case is, and the checks that it passes before any trial runs."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Required, TypedDict, cast

from perdure._api.calls import check_user
from perdure._model.errors import PerdureError
from perdure._model.fingerprints import data_digest


class Case(TypedDict, total=False):
    """What a trial is given, and what it should give. Other keys, such as "id", are only kept."""

    inputs: Required[Any]
    outputs: Any  # what evaluators get as `reference_outputs`
    answers: list[Any]  # for the questions and signals that the target waits for, in their order
    context: Any
    user_id: str


FIELDS = tuple(Case.__annotations__)


class CaseError(PerdureError, ValueError):
    """A case, or a file of cases, is not as it must be."""


def checked_case(given: Any, where: str) -> Case:
    """`where` begins a sentence, as "Case 3" or "cases.csv, line 4" does."""
    if not isinstance(given, Mapping):
        raise CaseError(
            f'{where}: a case is an object such as {{"inputs": ..., "outputs": ...}}, not '
            f"{given!r:.100}."
        )
    for key in given.keys() - FIELDS:
        if meant := misspelt(str(key), [field for field in FIELDS if field not in given]):
            raise CaseError(f"{where}: a case has no key {key!r:.60}. Did you mean {meant!r}?")
    if given.get("inputs") is None:
        raise CaseError(f'{where}: the case has no "inputs". Its keys are {[*given]!r:.200}.')
    case = {key: value for key, value in given.items() if value is not None}
    if not isinstance(case.get("answers", []), list | tuple):
        raise CaseError(
            f'{where}: "answers" must be a list, with one answer for each question, not '
            f"{case['answers']!r:.100}."
        )
    try:
        check_user(case.get("user_id", "nobody"), None)
    except ValueError as error:
        raise CaseError(f"{where}: {error}") from None
    return cast(Case, case)


def misspelt(name: str, fields: list[str]) -> str | None:
    """The field that `name` seems to be meant for."""
    if "outputs" in fields and name.lower().startswith(("expected", "reference")):
        return "outputs"
    return next(iter(get_close_matches(name.strip().lower(), fields, 1, 0.8)), None)


def digest_of(case: Case) -> str:
    """Of what bears on its trials, so that a note may change."""
    return data_digest([case.get(field) for field in FIELDS])
