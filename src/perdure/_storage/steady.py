"""A reader that can tell damage from rows that were pruned between two of its queries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from perdure._model.errors import DamagedRecordError
from perdure._storage.reader import RowReader, Stored

T = TypeVar("T")


class SteadyReader(RowReader):
    def stored(self, ns: str, id: str | None) -> Stored | None:
        return _steadily(super().stored, ns, id)

    def stored_page(self, ns: str, before: str | None, limit: int) -> list[Stored]:
        return _steadily(super().stored_page, ns, before, limit)


def _steadily(read: Callable[..., T], *arguments: Any) -> T:
    """Pruning leaves every row readable, so only damage fails twice in the same way."""
    seen = set()
    while True:
        try:
            return read(*arguments)
        except DamagedRecordError as error:
            if str(error) in seen:
                raise
            seen.add(str(error))
