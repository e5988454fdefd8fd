"""`perdure draw`: a picture of a graph, made locally."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from perdure._api.graph import AnyGraph
from perdure._plan.drawing.dot import GraphvizError
from perdure._project.errors import UsageError
from perdure.cli import options, terminal
from perdure.cli.exits import FAILED


class Format(StrEnum):
    mermaid = "mermaid"
    text = "text"
    svg = "svg"
    png = "png"


_BY_SUFFIX = {".txt": Format.text, ".svg": Format.svg, ".png": Format.png}


def draw(
    target: options.Target,
    format: Annotated[
        Format | None, typer.Option(help="By default what FILE's name says, or else mermaid.")
    ] = None,
    xray: Annotated[bool, typer.Option("--xray", help="Draw the inside of subgraphs.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
) -> int:
    """Draw a graph as Mermaid, text, SVG or PNG."""
    from perdure.cli import graphs

    format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", Format.mermaid)
    screen = terminal.private_stdout()
    if format is Format.png and output is None and screen.file.isatty():
        raise UsageError("A terminal cannot show a PNG. Name a file, as in -o graph.png.")
    try:
        picture = _picture(graphs.for_reading(target), format, xray)
    except GraphvizError as error:
        terminal.stderr().error(f"{error}\nOn the command line, that is --format svg.")
        return FAILED
    if output is not None:
        _save(picture, output)
    elif screen.file.isatty():
        screen.paragraph(picture.decode())
    else:
        screen.raw(picture)
    return 0


def _picture(graph: AnyGraph, format: Format, xray: bool) -> bytes:
    drawing = graph.get_graph(xray=xray)
    if format is Format.png:
        return drawing.draw_mermaid_png()
    if format is Format.mermaid:
        text = drawing.draw_mermaid()
    else:
        text = drawing.draw_svg() if format is Format.svg else drawing.draw_ascii()
    return f"{text.rstrip()}\n".encode("utf-8", "backslashreplace")


def _save(picture: bytes, output: Path) -> None:
    try:
        output.write_bytes(picture)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
