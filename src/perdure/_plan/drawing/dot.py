"""A figure in Graphviz's language, and as the PNG that Graphviz makes of it."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator, Mapping

from perdure._model.errors import PerdureError
from perdure._plan.drawing.figure import Figure, visible
from perdure._plan.drawing.svg import FILLS, INK

_PATIENCE = 300  # seconds


class GraphvizError(PerdureError, RuntimeError):
    pass


class GraphvizMissingError(GraphvizError, ImportError):
    """An `ImportError` too, which is what LangChain raises when it lacks a drawing library."""


def source(
    figure: Figure,
    *,
    font: str | None = None,
    background: str = "white",
    padding: float = 10,
    fills: Mapping[str, str] = FILLS,
) -> str:
    ids = {box.id: f"n{n}" for n, box in enumerate(figure.boxes)}
    face = f"fontname={_quoted(font or 'Helvetica')}"
    lines = [
        f"graph [{face}, labeljust=l, bgcolor={_quoted(background)}, pad={padding / 96:.3f}]",
        f'node [{face}, shape=box, style="rounded,filled", color="{INK}"]',
        f'edge [{face}, fontsize=12, color="{INK}"]',
        *_boxes(figure, "", ids, fills),
    ]
    for arrow in figure.arrows:
        style = "dashed" if arrow.conditional else "solid"
        label = f", label={_quoted(f' {arrow.label} ')}" if arrow.label else ""
        lines.append(f"{ids[arrow.source]} -> {ids[arrow.target]} [style={style}{label}]")
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _boxes(
    figure: Figure, group: str, ids: Mapping[str, str], fills: Mapping[str, str]
) -> Iterator[str]:
    for box in figure.boxes:
        if box.group == group:
            label, fill = _quoted(*box.lines), _quoted(fills[box.role])
            yield f"{ids[box.id]} [label={label}, fillcolor={fill}]"
    for inner in figure.groups_in(group):
        yield f"subgraph cluster_{inner.encode(errors='surrogatepass').hex()} {{"
        yield f"  label={_quoted(inner.rpartition(':')[2])}"
        yield from (f"  {line}" for line in _boxes(figure, inner, ids, fills))
        yield "}"


def _quoted(*lines: str) -> str:
    # Graphviz expands both backslash codes and HTML entities in a label.
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;"}
    return '"' + "\\n".join(visible(line).translate(escapes) for line in lines) + '"'


def png(dot_source: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise GraphvizMissingError(
            "A PNG is drawn by Graphviz, whose `dot` is not on the PATH. Install it with "
            "`apt install graphviz`, `brew install graphviz` or `winget install graphviz`. "
            "draw_svg(), draw_mermaid() and draw_ascii() need nothing installed."
        )
    try:
        done = subprocess.run(
            [program, "-Tpng"], input=dot_source.encode(), capture_output=True, timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GraphvizError(f"Graphviz drew nothing: {error}. Try draw_svg().") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[:500]
        raise GraphvizError(f"{program} failed: {said or done.returncode}. Try draw_svg().")
    return done.stdout
