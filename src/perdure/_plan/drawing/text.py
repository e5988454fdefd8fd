"""A figure in characters. Conditional arrows are dotted; lines join only at a "+"."""

from __future__ import annotations

from collections.abc import Iterator

from perdure._plan.drawing.figure import Figure
from perdure._plan.drawing.layout import Piece, Slot, layers_of, width

Line = dict[int, str]  # by column


def draw(figure: Figure) -> str:
    lines: list[Line] = []
    for layer in layers_of(figure):
        if heads := _heads(layer, True):
            lines.append(heads)
        lines += _layer(layer)
        if heads := _heads(layer, False):
            lines.append(heads)
        lines += _turns([piece for slot in layer for piece in slot.below])
    rows = ("".join(line.get(x, " ") for x in range(max(line, default=0) + 1)) for line in lines)
    return "\n".join(row.rstrip() for row in rows)


def _upright(piece: Piece) -> str:
    return ":" if piece.arrow.conditional else "|"


def _heads(layer: list[Slot], above: bool) -> Line:
    """The row next to a layer of boxes, where arrows begin and end."""
    if not any(slot.box for slot in layer):
        return {}
    if above:
        return {p.bottom: "v" if p.ends_at(s) else _upright(p) for s in layer for p in s.above}
    return {p.top: "^" if p.ends_at(s) else _upright(p) for s in layer for p in s.below}


def _layer(layer: list[Slot]) -> list[Line]:
    height = max((len(slot.lines) + (2 if slot.box else 0) for slot in layer), default=0)
    lines: list[Line] = [{} for _ in range(height)]
    for slot in layer:
        if slot.box is None:
            for line in lines:
                line[slot.x] = _upright(slot.above[0])
            if slot.lines:
                _write(lines[0], slot.x + 2, slot.lines[0])
            continue
        inner = slot.left + slot.right - 1
        texts = slot.lines + [""] * (height - 2 - len(slot.lines))
        middle = [f"|{text.center(inner + len(text) - width(text))}|" for text in texts]
        for line, text in zip(
            lines, [f"+{'-' * inner}+", *middle, f"+{'-' * inner}+"], strict=True
        ):
            _write(line, slot.x - slot.left, text)
    return lines


def _write(line: Line, x: int, text: str) -> None:
    line.update(dict.fromkeys(range(x, x + width(text)), ""))
    line[x] = text


def _turns(pieces: list[Piece]) -> Iterator[Line]:
    """Rows in which lines move sideways, each only once the column that it wants is free."""
    at = {piece: piece.top for piece in pieces}
    outermost_first = sorted(pieces, key=lambda p: -p.top if p.bottom > p.top else p.top)
    while moving := [piece for piece in outermost_first if at[piece] != piece.bottom]:
        line = {x: _upright(piece) for piece, x in at.items()}
        moves = [(piece, piece.bottom) for piece in moving if piece.bottom not in line]
        if not moves:  # they wait for each other, so one steps aside into an odd column
            blocker = next(piece for piece in moving if at[piece] == moving[0].bottom)
            moves = [(blocker, at[blocker] + 1)]
        used: set[int] = set()
        for piece, x in moves:
            span = range(min(x, at[piece]), max(x, at[piece]) + 1)
            if used.isdisjoint(span):
                used.update(span)
                line = dict.fromkeys(span, "." if piece.arrow.conditional else "-") | line
                line[x] = line[at[piece]] = "+"
                at[piece] = x
        yield line
