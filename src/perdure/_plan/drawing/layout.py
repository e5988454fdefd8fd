"""Places a figure in layers from top to bottom, by Sugiyama's method.

Boxes stand in the even layers. An arrow has a slot in each layer that it crosses, and the first
holds its label. Positions are columns of a character grid, and lines run in the even ones.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import accumulate, pairwise
from statistics import fmean, median

from perdure._plan.drawing.figure import Arrow, Box, Figure, visible

_GAP = 2
_SWEEPS = 4


@dataclass(eq=False)
class Slot:
    lines: list[str]
    left: int  # how far it reaches to either side of `x`
    right: int
    box: Box | None = None
    x: int = 0
    above: list[Piece] = field(default_factory=list)
    below: list[Piece] = field(default_factory=list)


@dataclass(eq=False)
class Piece:
    """The part of an arrow between two neighbouring layers."""

    arrow: Arrow
    upper: Slot
    lower: Slot
    top: int = 0  # the columns at which it meets them
    bottom: int = 0

    def ends_at(self, slot: Slot) -> bool:
        return slot.box is not None and slot.box.id == self.arrow.target


def width(text: str) -> int:
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def layers_of(figure: Figure) -> list[list[Slot]]:
    depths = _depths(figure)
    layers: list[list[Slot]] = [[] for _ in range(2 * max(depths.values(), default=0) + 1)]
    slots = {box.id: Slot(_lines(box, figure), 0, 0, box) for box in figure.boxes}
    for id, slot in slots.items():
        layers[2 * depths[id]].append(slot)
    for arrow in figure.arrows:
        if arrow.source == arrow.target:
            continue
        upper, lower = sorted(arrow[:2], key=depths.__getitem__)
        chain, lines = [slots[upper]], [visible(arrow.label)] if arrow.label else []
        for layer in layers[2 * depths[upper] + 1 : 2 * depths[lower]]:
            layer.append(Slot(lines, 0, _even(width(lines[0]) + 1) if lines else 0))
            chain, lines = [*chain, layer[-1]], []
        for one, other in pairwise([*chain, slots[lower]]):
            one.below.append(Piece(arrow, one, other))
            other.above.append(one.below[-1])
    for slot in slots.values():
        room = max(len(slot.above), len(slot.below)) + 1
        slot.left = slot.right = _even(max(room, max(map(width, slot.lines)) // 2 + 2))
    _order(layers)
    _place(layers)
    for layer in layers:
        for slot in layer:
            _attach(slot)
    return layers


def _lines(box: Box, figure: Figure) -> list[str]:
    title, *notes = box.lines
    loops = [arrow.label for arrow in figure.arrows if arrow.source == arrow.target == box.id]
    notes += [f"(loops: {visible(label)})" if label else "(loops)" for label in loops]
    return [f"{visible(box.group)}:{title}" if box.group else title, *notes]


def _depths(figure: Figure) -> dict[str, int]:
    """The longest way to each box, once the arrows that close a cycle are turned round."""
    targets: dict[str, list[str]] = {box.id: [] for box in figure.boxes}
    for arrow in figure.arrows:
        targets[arrow.source].append(arrow.target)
    entered = Counter(arrow.target for arrow in figure.arrows)
    before: dict[str, list[str]] = {}
    for root in sorted(targets, key=lambda id: entered[id] > 0):
        path = {} if root in before else {root: iter(targets[root])}
        before.setdefault(root, [])
        while path:
            here = next(reversed(path))
            there = next(path[here], None)
            if there is None:
                del path[here]
            elif there not in path:
                if there not in before:
                    path[there] = iter(targets[there])
                before.setdefault(there, []).append(here)
    depths: dict[str, int] = {}
    for id in TopologicalSorter(before).static_order():
        depths[id] = max((depths[earlier] + 1 for earlier in before[id]), default=0)
    return depths


def _sweeps(layers: list[list[Slot]]) -> Iterator[tuple[list[Slot], dict[Slot, list[Slot]]]]:
    """Each layer with its slots' neighbours in the layer just visited: down, up, and so on."""
    for sweep in range(2 * _SWEEPS + 1):
        if sweep % 2:
            yield from ((r, {s: [p.lower for p in s.below] for s in r}) for r in reversed(layers))
        else:
            yield from ((r, {s: [p.upper for p in s.above] for s in r}) for r in layers)


def _order(layers: list[list[Slot]]) -> None:
    """Fewer lines cross when each slot stands at the mean rank of its neighbours."""
    ranks = {slot: n for layer in layers for n, slot in enumerate(layer)}
    for layer, neighbours in _sweeps(layers):
        means = {s: fmean(map(ranks.__getitem__, near or [s])) for s, near in neighbours.items()}
        layer.sort(key=means.__getitem__)
        ranks.update({slot: n for n, slot in enumerate(layer)})


def _place(layers: list[list[Slot]]) -> None:
    for layer, neighbours in _sweeps(layers):
        wishes = [median(near.x for near in neighbours[slot] or [slot]) for slot in layer]
        gaps = [one.right + _GAP + other.left for one, other in pairwise(layer)]
        for slot, x in zip(layer, _spread(wishes, gaps), strict=False):
            slot.x = x
    slots = [slot for layer in layers for slot in layer]
    margin = min((slot.x - slot.left for slot in slots), default=0)
    for slot in slots:
        slot.x -= margin


def _attach(slot: Slot) -> None:
    """Give each line a column of its own on the slot's edge, as near to straight as may be."""

    def columns(wishes: list[int]) -> list[int]:
        reach = slot.left - 2 if slot.box else 0
        low, high = slot.x - reach, slot.x + reach - 2 * (len(wishes) - 1)
        spread = _spread(list(wishes), [2] * (len(wishes) - 1))
        return [min(max(x - 2 * n, low), high) + 2 * n for n, x in enumerate(spread)]

    slot.above.sort(key=lambda piece: piece.upper.x)
    slot.below.sort(key=lambda piece: piece.lower.x)
    for piece, x in zip(slot.above, columns([p.upper.x for p in slot.above]), strict=True):
        piece.bottom = x
    for piece, x in zip(slot.below, columns([p.lower.x for p in slot.below]), strict=True):
        piece.top = x


def _spread(wishes: list[float], gaps: list[int]) -> list[int]:
    """The even positions nearest to the wishes that keep their order and these gaps."""
    offsets = list(accumulate(gaps, initial=0))
    runs: list[tuple[float, int]] = []  # of neighbours that push each other: their sum and count
    for wish, offset in zip(wishes, offsets, strict=False):
        total, count = wish - offset, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            earlier = runs.pop()
            total, count = total + earlier[0], count + earlier[1]
        runs.append((total, count))
    starts = [2 * round(total / count / 2) for total, count in runs for _ in range(count)]
    return [start + offset for start, offset in zip(starts, offsets, strict=False)]


def _even(number: int) -> int:
    return number + number % 2
