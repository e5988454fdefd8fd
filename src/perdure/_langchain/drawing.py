"""`get_graph`: a compiled graph as LangChain's `Graph`, whose pictures are all made locally."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.graph import CurveStyle, Edge, Graph, LabelsDict, NodeStyles

from perdure._langchain.pair import FunctionPair
from perdure._model.constants import END, START
from perdure._plan.actions import action_of
from perdure._plan.compiler import DEFAULT_HANDLER
from perdure._plan.drawing import dot, mermaid, svg, text
from perdure._plan.drawing.figure import Arrow, Box, Figure
from perdure._plan.drawing.outline import arrows_of
from perdure._plan.plan import Node, Plan

File = str | os.PathLike[str] | None


class Drawing(Graph):
    def reid(self) -> Drawing:
        renamed = super().reid()
        return Drawing(renamed.nodes, renamed.edges)

    def draw_mermaid(
        self,
        *,
        with_styles: bool = True,
        curve_style: CurveStyle = CurveStyle.LINEAR,
        node_colors: NodeStyles | None = None,
        wrap_label_n_words: int = 9,
        frontmatter_config: dict[str, Any] | None = None,
    ) -> str:
        chart = mermaid.flowchart(
            _figure(self), shapes=with_styles, words_per_line=wrap_label_n_words
        )
        if not with_styles:
            return chart
        front = dict(frontmatter_config or {})
        config = front["config"] = dict(front.get("config", {}))
        config["flowchart"] = {**config.get("flowchart", {}), "curve": curve_style.value}
        styles = asdict(node_colors or NodeStyles())
        classes = "".join(f"\tclassDef {name} {style}\n" for name, style in styles.items())
        return f"---\n{import_module('yaml').dump(front)}---\n{chart}{classes}"

    def draw_ascii(self) -> str:
        return text.draw(_figure(self))

    def draw_svg(self, output_file_path: File = None) -> str:
        image = svg.draw(_figure(self))
        _saved(image.encode(), output_file_path)
        return image

    def draw_dot(self) -> str:
        return dot.source(_figure(self))

    def draw_png(  # type: ignore[override]
        self,
        output_file_path: File = None,
        fontname: str | None = None,
        labels: LabelsDict | None = None,
    ) -> bytes | None:
        """The image from Graphviz's `dot`, or None if it went to a file."""
        image = _saved(dot.png(dot.source(_figure(self, labels), font=fontname)), output_file_path)
        return image if output_file_path is None else None

    def draw_mermaid_png(
        self,
        *,
        node_colors: NodeStyles | None = None,
        output_file_path: File = None,
        background_color: str | None = "white",
        padding: int = 10,
        curve_style: Any = None,
        wrap_label_n_words: Any = None,
        draw_method: Any = None,
        max_retries: Any = None,
        retry_delay: Any = None,
        frontmatter_config: Any = None,
        base_url: Any = None,
        proxies: Any = None,
    ) -> bytes:
        """The image from Graphviz's `dot`. The options after `padding` have no effect."""
        fills = dict(svg.FILLS)
        for name, style in asdict(node_colors or NodeStyles()).items():
            if fill := re.search(r"fill:\s*(#?\w+)", style):
                fills["" if name == "default" else name] = fill[1]
        background = background_color or "transparent"
        source = dot.source(_figure(self), background=background, padding=padding, fills=fills)
        return _saved(dot.png(source), output_file_path)

    def _repr_svg_(self) -> str:
        return self.draw_svg()


def _saved(image: bytes, path: File) -> bytes:
    if path is not None:
        Path(path).write_bytes(image)
    return image


def _figure(drawing: Drawing, labels: Mapping[str, Any] | None = None) -> Figure:
    graph, labels = drawing.reid(), labels or {}
    ends = {"first": graph.first_node(), "last": graph.last_node()}
    roles = {node.id: role for role, node in ends.items() if node}
    boxes = [
        Box(
            id,
            labels.get("nodes", {}).get(id, node.name.rpartition(":")[2]),
            list(_notes(node.metadata or {})),
            roles.get(id, ""),
        )
        for id, node in graph.nodes.items()
    ]
    arrows = []
    for source, target, data, conditional in graph.edges:
        label = None if data is None else labels.get("edges", {}).get(str(data), str(data))
        arrows.append(Arrow(source, target, conditional, label))
    return Figure(boxes, arrows)


def _notes(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The entries that fit on a line: scalars, and collections of them."""
    for key, value in metadata.items():
        parts = value if isinstance(value, list | tuple | set) else [value]
        if all(isinstance(part, str | int | float) for part in parts):
            texts = map(str, parts)
            yield str(key), ", ".join(sorted(texts) if isinstance(value, set) else texts)


def graph_of(graph: Any, config: Any, xray: int, within: tuple[Plan, ...] = ()) -> Drawing:
    """`within` holds the graphs being opened already, since a node may call its own graph."""
    plan: Plan = graph._plan
    specs = graph.builder.nodes if hasattr(graph, "builder") else {}
    drawing = Drawing()
    for node in _nodes(plan):
        drawing.add_node(_runnable(node), node.name, metadata=_metadata(graph, node) or None)
    for arrow in arrows_of(plan, {name: spec.ends for name, spec in specs.items()}):
        for end in (START, END):
            if end in arrow[:2] and end not in drawing.nodes:
                drawing.add_node(None, end)
        drawing.edges.append(Edge(arrow.source, arrow.target, arrow.label, arrow.conditional))
    depth, within = xray if xray is True else xray - 1, (*within, plan)
    for name, inner in graph.get_subgraphs() if xray else ():
        if not hasattr(inner, "_plan"):
            _open(drawing, name, inner.get_graph(config, xray=depth))
        elif inner._plan not in within:
            _open(drawing, name, graph_of(inner, config, depth, within))
    return drawing


def _nodes(plan: Plan) -> list[Node]:
    nodes = [n for node in plan.nodes.values() for n in (node.handler, node) if n is not None]
    return sorted({n.name: n for n in nodes}.values(), key=lambda n: n.name == DEFAULT_HANDLER)


def _runnable(node: Node) -> Runnable[Any, Any]:
    action = node.action or action_of(lambda state: state)
    if isinstance(action.source, Runnable):
        return action.source
    return FunctionPair(action.func, action.afunc, name=node.name)


def _metadata(graph: Any, node: Node) -> dict[str, Any]:
    metadata = dict(node.metadata or {})
    if node.defer:
        metadata["defer"] = True
    stops = {"before": graph.interrupt_before_nodes, "after": graph.interrupt_after_nodes}
    if sides := [side for side, names in stops.items() if names != "*" and node.name in names]:
        metadata["__interrupt"] = ",".join(sides)
    tools = getattr(node.action and node.action.source, "tools_by_name", None)
    if tools and isinstance(tools, Mapping):
        metadata["__tools"] = list(tools)
    return metadata


def _open(drawing: Drawing, name: str, inner: Graph) -> None:
    """Put a subgraph's nodes in the place of its node, if it has one way in and one way out."""
    if len(inner.nodes) < 2 or not (inner.first_node() and inner.last_node()):
        return
    inner.trim_first_node()
    inner.trim_last_node()
    entry, exit = drawing.extend(inner, prefix=name)
    assert entry and exit
    del drawing.nodes[name]
    drawing.edges = [
        edge._replace(
            source=exit.id if edge.source == name else edge.source,
            target=entry.id if edge.target == name else edge.target,
        )
        for edge in drawing.edges
    ]
