import importlib
import random
import re
import socket
import subprocess
from itertools import pairwise
from types import SimpleNamespace
from typing import Literal
from xml.etree import ElementTree

import pytest
from langchain_core.runnables.graph import CurveStyle, Graph, NodeStyles

from perdure.graph import END, START, StateGraph
from tests.conftest import needs_dot
from tests.support.graphs import Slot, chain

OURS, THEIRS = (
    SimpleNamespace(
        StateGraph=importlib.import_module(f"{package}.graph").StateGraph,
        Command=importlib.import_module(f"{package}.types").Command,
        entrypoint=importlib.import_module(f"{package}.func").entrypoint,
    )
    for package in ("perdure", "langgraph")
)
AWKWARD = ["end", "graph", "1end", "end-x", "a b", 'say "hi"', "f(x)[0]{y}", "<b>&amp;</b>", "é1"]
AWKWARD += ["\u0e91", "日本", "a-->b", "a\\N", "#35;", "x\ny", "\x1b[2J", "*a* _b_", "1. a", "-a-"]
AWKWARD += ["go direction TB", "%% no", "default", "`a`", "a.-b", "$$x$$"]
SEEDS = [*range(120), 682, 704, 875]  # the last have deferred nodes that run twice


def idle(state):
    return None


def agent(lib):
    def review(state):
        return None

    review.__annotations__["return"] = lib.Command[Literal["model", "__end__"]]
    builder = lib.StateGraph(Slot).add_node("model", idle, metadata={"v": 2, "skip": {}})
    builder.add_node("tools", idle, error_handler=idle).add_node(review)
    builder.add_conditional_edges("model", idle, {"call a tool": "tools", True: "review"})
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.compile(interrupt_before=["tools"], interrupt_after=["tools", "model"])


def nested(lib):
    inner = lib.StateGraph(Slot).add_sequence([("one", idle), ("two", idle)])
    inner = inner.add_edge(START, "one").compile()
    middle = lib.StateGraph(Slot).add_sequence([("pre", idle), ("inner", inner)])
    middle = middle.add_edge(START, "pre").compile()
    outer = lib.StateGraph(Slot).add_node("outer", lambda state: middle.invoke(state))
    outer.add_node("after", idle).add_edge(START, "outer").add_edge("outer", "after")
    return outer.compile(interrupt_before="*")


def functional(lib):
    return lib.entrypoint()(idle)


def handled(lib):
    builder = lib.StateGraph(Slot).set_node_defaults(error_handler=idle)
    return builder.add_sequence([("b", idle), ("a", idle)]).add_edge(START, "b").compile()


def generated(lib, seed):
    """Edges, routers, destinations, joins and deferred nodes, with one link at most for a pair."""
    dice = random.Random(seed)
    names = dice.sample("abcdefgh", dice.randint(2, 7))
    builder = lib.StateGraph(Slot).add_edge(START, names[0])
    links = {
        name: [dice.sample([*names, END], 3)[: dice.randint(0, 3)], dice.random()] for name in names
    }
    for name, (ends, kind) in links.items():
        goes = {end: f"to {end.strip('_')}" for end in ends} if kind < 0.2 else None
        builder.add_node(name, idle, defer=dice.random() < 0.15, destinations=goes)
    for n, (name, (ends, kind)) in enumerate(links.items()):
        if 0.2 <= kind < 0.6 and ends:
            builder.add_conditional_edges(name, idle, ends if n % 2 else dict(enumerate(ends)))
        for end in ends if kind >= 0.6 else ():
            if end not in names[: n + 1]:
                builder.add_edge(name, end)
    *sources, target = names[-3:]
    if all(target not in links[source][0] for source in sources):
        builder.add_edge(sources, target)
    return builder.compile()


def shape(drawing):
    return [(n.id, n.name, n.metadata) for n in drawing.nodes.values()], drawing.edges


@pytest.mark.parametrize("make", [agent, nested, functional, handled])
@pytest.mark.parametrize("xray", [False, 1, True])
def test_a_drawing_is_the_one_that_langgraph_gives(make, xray):
    ours, theirs = (make(lib).get_graph(xray=xray) for lib in (OURS, THEIRS))
    assert isinstance(ours, Graph)
    assert shape(ours) == shape(theirs)
    styled = {
        "curve_style": CurveStyle.BASIS,
        "node_colors": NodeStyles(default="fill:red"),
        "wrap_label_n_words": 2,
        "frontmatter_config": {"title": "T", "config": {"flowchart": {"padding": 3}}},
    }
    for options in ({}, {"with_styles": False}, styled):
        assert ours.draw_mermaid(**options) == theirs.draw_mermaid(**options)
    kinds = [[node.get("type") for node in g.to_json()["nodes"]] for g in (ours, theirs)]
    assert kinds[0] == kinds[1]


def test_generated_graphs_have_langgraphs_edges():
    for seed in SEEDS:
        ours, theirs = (generated(lib, seed).get_graph() for lib in (OURS, THEIRS))
        assert shape(ours) == shape(theirs), seed


def test_a_long_chain_is_drawn_to_its_end():
    names = [f"n{n}" for n in range(1100)]
    drawing = chain(Slot, **dict.fromkeys(names, idle)).compile().get_graph()
    assert {edge[:2] for edge in drawing.edges} == set(pairwise([START, *names, END]))
    assert drawing.draw_ascii().count("v") == 1101


def test_a_graph_that_calls_itself_is_opened_once():
    graph = chain(Slot, again=lambda state: graph.invoke(state)).compile()
    assert list(graph.get_graph(xray=True).nodes) == [START, "again", END]


def test_one_subgraph_name_may_be_used_at_two_levels():
    inner = chain(Slot, a=idle, b=idle).compile()
    graph = chain(Slot, team=chain(Slot, team=inner).compile()).compile()
    chart = graph.get_graph(xray=True).draw_mermaid()
    assert re.findall(r"subgraph .*", chart) == ["subgraph team", "subgraph team_ [team]"]


@pytest.mark.anyio
async def test_async_callers_get_the_same_drawing():
    graph = nested(OURS)
    assert shape(await graph.aget_graph(xray=1)) == shape(graph.get_graph(xray=1))


def traced(picture):
    """The arrows of a text drawing, found by following each line from box to box."""
    cells = {(x, y): c for y, row in enumerate(picture.split("\n")) for x, c in enumerate(row)}
    rows, borders, bottoms = picture.split("\n"), {}, {}
    for y, row in enumerate(rows):
        for top in re.finditer(r"\+-+\+", row):
            inside = rows[y + 1][top.start() : top.end()] if y + 1 < len(rows) else ""
            if (top.start(), y) not in borders and (name := re.match(r"\| +(\w+) +\|$", inside)):
                low = next(n for n in range(y + 1, len(rows)) if cells[top.start(), n] == "+")
                bottoms[name[1]] = low
                borders |= {(x, n): name[1] for x in range(*top.span()) for n in (y, low)}
    arrows = set()
    for (x, y), upper in borders.items():
        if y != bottoms[upper] or cells.get((x, y + 1), " ") == " ":
            continue
        path = [cells[x, y + 1]]
        y += 1
        while (x, y + 1) not in borders:
            y += 1
            if cells[x, y] == "+":
                right = rows[y].find("+", x + 1)
                x = right if rows[y][:x].count("+") % 2 == 0 else rows[y].rfind("+", 0, x)
            path.append(cells[x, y])
        ends = (upper, borders[x, y + 1])
        assert (path[0] == "^") != (path[-1] == "v")
        arrows.add((*(ends[::-1] if path[0] == "^" else ends), ":" in path))
    return arrows


def test_every_line_of_a_text_drawing_leads_where_its_edge_does():
    for seed in SEEDS:
        drawing = generated(OURS, seed).get_graph()
        edges = {(e.source, e.target, e.conditional) for e in drawing.edges if e.source != e.target}
        picture = drawing.draw_ascii()
        assert traced(picture) == edges, picture
        assert picture.count("(loops") == len(drawing.edges) - len(edges)


@pytest.fixture(scope="module")
def awkward():
    """Each awkward text as the name of a node, of a subgraph and of an edge, and as metadata."""
    inner = chain(Slot, a=idle, b=idle).compile()
    inner = chain(Slot, **dict.fromkeys(AWKWARD, inner)).compile()
    builder = StateGraph(Slot).add_node("inner", inner).add_edge(START, "inner")
    for name in AWKWARD:
        builder.add_node(name, idle, metadata={name: name})
    builder.add_conditional_edges("inner", idle, {f"{name}!": name for name in AWKWARD})
    return builder.compile().get_graph(xray=True)


def shown(name):
    return name.replace("\n", "\\n").replace("\x1b", "\\x1b")


def texts_in(svg):
    return {node.text.strip() for node in ElementTree.fromstring(svg).findall(".//{*}text")}


def expected_texts():
    return {form.format(shown(name)) for name in AWKWARD for form in ("{0}", "{0}!", "{0} = {0}")}


def test_names_stay_text_in_svg_and_in_a_terminal(awkward, capsys):
    svg = awkward.draw_svg()
    assert expected_texts() <= texts_in(svg)
    tags = {node.tag.partition("}")[2] for node in ElementTree.fromstring(svg).iter()}
    assert tags == {"svg", "g", "rect", "path", "text"}
    awkward.print_ascii()
    printed = capsys.readouterr().out
    assert all(text in printed for text in expected_texts())
    assert printed.replace("\n", "").isprintable()


def test_names_stay_text_in_mermaid(awkward):
    chart = awkward.draw_mermaid().partition("graph TD;\n")[2].partition("\tclassDef")[0]
    id, text = (
        r"(?!\d*(?:end|graph|default)\b)[\w\\]+(?:-[\w\\]+)*",
        r"((?:#\d+;|[\w ,]|\b[.'-]\b)+)",
    )
    forms = [
        rf"{id}\({text}(?:<hr/><small><em>{text} = {text}</em></small>)?\)",
        rf"{id}\(\[<p>\w+</p>\]\):::(?:first|last)",
        rf"{id} (?:-->|-\. &nbsp;{text}&nbsp; \.->) {id};",
        rf"subgraph {id}(?: \[{text}\])?|end",
    ]
    found = set()
    for line in chart.splitlines():
        match = re.fullmatch("|".join(forms), line.strip())
        assert match, line
        found |= {re.sub(r"#(\d+);", lambda m: chr(int(m[1])), t) for t in match.groups() if t}
    assert {shown(name) for name in AWKWARD} <= found
    declared = re.findall(r"^\t(?:subgraph )?([^\s(]+)(?:\(| \[)", chart, re.MULTILINE)
    assert len(set(declared)) == len(declared) > len(awkward.nodes)
    assert "direction TB" not in chart
    assert "\t\\31end(1end<hr/>" in awkward.draw_mermaid(with_styles=False)


@needs_dot
def test_names_stay_text_in_graphviz(awkward):
    svg = subprocess.check_output(["dot", "-Tsvg"], input=awkward.draw_dot().encode())
    assert expected_texts() <= texts_in(svg)


@pytest.fixture
def offline(monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("It used the network."))


@needs_dot
def test_graphviz_draws_a_png(offline, tmp_path):
    drawing = agent(OURS).get_graph()
    image = drawing.draw_mermaid_png(output_file_path=tmp_path / "a.png", max_retries=5)
    assert image.startswith(b"\x89PNG") and (tmp_path / "a.png").read_bytes() == image
    assert drawing.draw_png(str(tmp_path / "b.png")) is None
    assert (tmp_path / "b.png").read_bytes() == drawing.draw_png()
    assert drawing.draw_png(labels={"nodes": {"model": "M"}, "edges": {}}) != drawing.draw_png()


def test_without_graphviz_a_png_says_what_to_install(offline, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    drawing = agent(OURS).get_graph()
    for draw in (drawing.draw_png, drawing.draw_mermaid_png, drawing.reid().draw_mermaid_png):
        with pytest.raises(ImportError, match="apt install graphviz"):
            draw(output_file_path=tmp_path / "a.png")
    assert not (tmp_path / "a.png").exists()


def test_a_failure_of_graphviz_is_passed_on(monkeypatch, tmp_path):
    (tmp_path / "dot").write_text("#!/bin/sh\necho no png plugin >&2; exit 1\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="no png plugin"):
        agent(OURS).get_graph().draw_png()


def test_the_notebook_view_needs_neither_network_nor_graphviz(offline, monkeypatch):
    monkeypatch.setenv("PATH", "")
    view = agent(OURS)._repr_mimebundle_(include=None, exclude=None)
    assert {"model", "tools", "call a tool", "v = 2"} <= texts_in(view["image/svg+xml"])
