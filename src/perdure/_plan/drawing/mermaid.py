"""A figure as a Mermaid flowchart. With plain names, the text is the one LangChain writes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from perdure._plan.drawing.figure import Arrow, Box, Figure, parent, visible

_KEYWORD = re.compile(
    r"\d*(_blank|_parent|_self|_top|accDescr|accTitle|call|class|classDef|click|default|direction"
    r"|end|flowchart|graph|href|interpolate|linkStyle|style|subgraph|swimlane)\b"
    r"|(constructor|__proto__|toString|valueOf)$"
)
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]|(?<![A-Za-z0-9])-|-(?![A-Za-z0-9])")
# All but words, and the punctuation inside them. "direction TB" is a statement wherever it stands.
_NOT_IN_TEXT = re.compile(r"[^\w ,.'-]|(?<!\w)[.'-]|[.'-](?!\w)|(?<=direction) |^ | $")
_EMPHASIS = re.compile(r"(?<!\w)_.*_(?!\w)")


def flowchart(figure: Figure, *, shapes: bool, words_per_line: int) -> str:
    """Without `shapes`, only those nodes are declared whose ids would not show their names."""
    lines = _Chart(figure, shapes, max(words_per_line, 1)).body("")
    return "graph TD;\n" + "".join(f"\t{line}\n" for line in lines)


class _Chart:
    def __init__(self, figure: Figure, shapes: bool, words_per_line: int) -> None:
        self._figure, self._shapes, self._words = figure, shapes, words_per_line
        self._taken: set[str] = set()
        self._ids = {box.id: self._new_id(box.id) for box in figure.boxes}
        self._arrows: dict[str, list[Arrow]] = {}
        for arrow in figure.arrows:
            group = parent(arrow.source)
            while group and not arrow.target.startswith(f"{group}:"):
                group = parent(group)
            self._arrows.setdefault(group, []).append(arrow)

    def _new_id(self, name: str) -> str:
        id = _NOT_IN_ID.sub(lambda m: f"\\{ord(m[0]):x}", name)
        if _KEYWORD.match(id):
            id = f"\\{ord(id[0]):x}{id[1:]}"
        while not id or id in self._taken:
            id += "_"
        self._taken.add(id)
        return id

    def body(self, group: str) -> Iterator[str]:
        for box in self._figure.boxes:
            disguised = self._ids[box.id] != box.id.replace(":", "\\3a")
            if box.group == group and (self._shapes or disguised):
                yield self._box(box)
        yield from map(self._arrow, self._arrows.get(group, ()))
        for inner in self._figure.groups_in(group):
            title = inner.rpartition(":")[2]
            id = self._new_id(title)
            yield f"subgraph {id}" if id == title else f"subgraph {id} [{_label(title)}]"
            yield from self.body(inner)
            yield "end"

    def _box(self, box: Box) -> str:
        label = _label(box.label)
        if box.notes:
            notes = "\n".join(f"{_text(key)} = {_text(value)}" for key, value in box.notes)
            label += f"<hr/><small><em>{notes}</em></small>"
        shape = f"([{label}]):::{box.role}" if box.role and self._shapes else f"({label})"
        return self._ids[box.id] + shape

    def _arrow(self, arrow: Arrow) -> str:
        line = "-.->" if arrow.conditional else "-->"
        if arrow.label is not None:
            words, n = arrow.label.split(), self._words
            rows = (_text(" ".join(words[at : at + n])) for at in range(0, len(words), n))
            label = f"&nbsp;{'&nbsp<br>&nbsp'.join(rows)}&nbsp;"
            line = f"-. {label} .->" if arrow.conditional else f"-- {label} -->"
        return f"{self._ids[arrow.source]} {line} {self._ids[arrow.target]};"


def _label(name: str) -> str:
    # Mermaid reads labels as Markdown, except inside an HTML block.
    return f"<p>{name}</p>" if re.fullmatch(r"_\w*_", name) else _text(name) or "#32;"


def _text(text: str) -> str:
    text = _NOT_IN_TEXT.sub(lambda m: f"#{ord(m[0])};", visible(text))
    return text.replace("_", "#95;") if _EMPHASIS.search(text) else text
