"""A server's caller, as handlers and graphs see them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


class User(Mapping[str, Any]):
    """What `authenticate` returned. Its fields read as attributes and as keys."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        usual = {"display_name": fields["identity"], "is_authenticated": True, "permissions": []}
        self._fields = {**usual, **fields}

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_fields"][name]
        except KeyError:
            raise AttributeError(f"The user has no field {name!r}.") from None

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"User({self.identity!r})"
