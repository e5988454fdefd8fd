"""A figure as an SVG image that has no script and refers to nothing outside itself."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from perdure._plan.drawing.figure import Figure
from perdure._plan.drawing.layout import Piece, Slot, layers_of

FILLS = {"": "#f2f0ff", "first": "#ffffff", "last": "#bfb6fc"}
INK = "#555566"

_COLUMN, _LINE, _PADDING, _MARGIN, _HEAD = 8, 16, 9, 12, 7  # pixels


def draw(figure: Figure) -> str:
    layers, y = layers_of(figure), 0
    parts: list[str] = []
    for layer in layers:
        height = max(map(_height, layer), default=0)
        pieces = [piece for slot in layer for piece in slot.below]
        drop = 20 + min(2 * max(abs(p.top - p.bottom) for p in pieces), 60) if pieces else 0
        for slot in layer:
            parts += _slot(slot, y, height)
        for piece in pieces:
            parts += _piece(piece, y + height, y + height + drop)
        y += height + drop
    columns = max((slot.x + slot.right for layer in layers for slot in layer), default=0)
    wide, high = columns * _COLUMN + 2 * _MARGIN, y + 2 * _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{wide}" height="{high}" '
            f'viewBox="0 0 {wide} {high}" font-family="monospace" font-size="13">',
            f'<rect width="{wide}" height="{high}" fill="#ffffff"/>',
            f'<g transform="translate({_MARGIN} {_MARGIN})" fill="#222222">',
            *parts,
            "</g></svg>\n",
        ]
    )


def _height(slot: Slot) -> int:
    return len(slot.lines) * _LINE + (2 * _PADDING if slot.box else 0)


def _slot(slot: Slot, y: int, height: int) -> Iterator[str]:
    x = slot.x * _COLUMN
    if slot.box:
        yield (
            f'<rect x="{x - slot.left * _COLUMN}" y="{y}" width="{2 * slot.left * _COLUMN}" '
            f'height="{height}" rx="{16 if slot.box.role else 5}" fill="{FILLS[slot.box.role]}" '
            f'stroke="{INK}"/>'
        )
    elif height:
        yield _line(slot.above[0], f"M{x} {y}v{height}")
    place = f'x="{x}" text-anchor="middle"' if slot.box else f'x="{x + 6}"'
    baseline = y + (height - len(slot.lines) * _LINE) // 2 + 12
    for n, text in enumerate(slot.lines):
        small = ' font-size="11"' if n else ""
        yield f'<text {place} y="{baseline + n * _LINE}"{small}>{escape(text)}</text>'


def _piece(piece: Piece, top: int, bottom: int) -> Iterator[str]:
    start, end = piece.top * _COLUMN, piece.bottom * _COLUMN
    if piece.ends_at(piece.upper):
        yield f'<path d="M{start} {top}l-4 {_HEAD}h8z" fill="{INK}"/>'
        top += _HEAD
    if piece.ends_at(piece.lower):
        yield f'<path d="M{end} {bottom}l-4 -{_HEAD}h8z" fill="{INK}"/>'
        bottom -= _HEAD
    middle = (top + bottom) // 2
    yield _line(piece, f"M{start} {top}C{start} {middle} {end} {middle} {end} {bottom}")


def _line(piece: Piece, path: str) -> str:
    dashes = ' stroke-dasharray="4 3"' if piece.arrow.conditional else ""
    return f'<path d="{path}" fill="none" stroke="{INK}"{dashes}/>'
