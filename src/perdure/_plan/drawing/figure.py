"""What there is to draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    id: str  # the names of the subgraphs that it is in, and its own, joined by ":"
    label: str
    notes: Sequence[tuple[str, str]] = ()
    role: str = ""  # or "first", or "last"

    @property
    def group(self) -> str:
        return parent(self.id)

    @property
    def lines(self) -> list[str]:
        return [visible(self.label), *(visible(f"{key} = {value}") for key, value in self.notes)]


class Arrow(NamedTuple):
    source: str
    target: str
    conditional: bool = False
    label: str | None = None


class Figure(NamedTuple):
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]

    def groups_in(self, group: str) -> list[str]:
        """The subgraphs directly in this one, or in the whole graph for ""."""
        paths = (box.id[:n] for box in self.boxes for n, c in enumerate(box.id) if c == ":" and n)
        return [path for path in dict.fromkeys(paths) if parent(path) == group]


def parent(path: str) -> str:
    return path.rpartition(":")[0]


def visible(text: str) -> str:
    """Spells out control characters, which would steer a terminal or break XML."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
