"""Types that check a size before the items, so that a refusal costs less than the request."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from perdure.server.settings import MAX_PAGE

T = TypeVar("T")


def checked_size(given: Any, most: int) -> Any:
    if isinstance(given, list | dict) and len(given) > most:
        raise ValueError(f"it may have {most:,} items, and has {len(given):,}")
    return given


def at_most(most: int) -> BeforeValidator:
    """For a mapping, whose items pydantic would all check before its `max_length`."""
    return BeforeValidator(lambda given: checked_size(given, most))


def up_to(most: int) -> Any:
    """For a list. Only its first wrong item is reported, so lists in lists do not multiply."""
    return Field(max_length=most, fail_fast=True)


Items = Annotated[list[T], up_to(MAX_PAGE)]


class Bounded(BaseModel):
    """Its keys are limited too, since each unknown one may be kept or reported."""

    @model_validator(mode="before")
    @classmethod
    def _has_few_keys(cls, given: Any) -> Any:
        return checked_size(given, MAX_PAGE)
