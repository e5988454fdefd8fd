import asyncio
import json
import subprocess
import sys
from collections import Counter
from enum import Enum
from typing import Any, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from perdure.agents import END, START, Agent, Workflow, get_run_context, tool
from perdure.durable import wait_for
from perdure.errors import GraphRecursionError
from perdure.graph import StateGraph
from perdure.testing import ScriptedModel, crash_everywhere
from perdure.types import interrupt

pytestmark = pytest.mark.anyio

ENDS = {"^": START, "$": END}


def wired(text, routers=(), nodes=None, **options):
    """Edges as "^a ab b$". Each node returns its name around what it was given."""
    flow, nodes = Workflow("w", **options), nodes or {}
    names = set(text + "".join(source + "".join(to) for source, _, to in routers)) - set(" ^$")
    for name in sorted(names):
        flow.add_node(name, nodes.get(name) or (lambda value, name=name: f"{name}({show(value)})"))
    for source, target in text.split():
        flow.add_edge(ENDS.get(source, source), ENDS.get(target, target))
    for source, choose, targets in routers:
        flow.add_router(ENDS.get(source, source), choose, {t: ENDS.get(t, t) for t in targets})
    return flow


def show(value):
    return f"[{','.join(value)}]" if isinstance(value, list) else value


def always(target):
    return lambda _: target


def laps(node, count, again, leave):
    return lambda value: again if value.count(f"{node}(") < count else leave


CASES = {
    "a chain": ("^a ab b$", (), "b(a(x))"),
    "a last node without an edge": ("^a ab", (), "b(a(x))"),
    "a join in the order declared": ("^a ^b bj aj", (), "j([b(x),a(x)])"),
    "branches of uneven length": ("^a ab bc cj ^j ^d dj", (), "j([c(b(a(x))),x,d(x)])"),
    "a join after a router": ("^a bj cj", [("a", always("c"), "bc")], "j([c(a(x))])"),
    "a router at the start": ("a$ b$", [("^", always("b"), "ab")], "b(x)"),
    "a router that ends at once": ("a$", [("^", always("$"), "a$")], "x"),
    "a skip after the others have come": (
        "^a ^b aj bc dj",
        [("c", always("$"), "d$")],
        ["c(b(x))", "j([a(x)])"],
    ),
    "nested skips": (
        "^a ^z dk ek kj cj zj",
        [("a", always("c"), "bc"), ("b", always("d"), "de")],
        "j([c(a(x)),z(x)])",
    ),
    "a join behind a join": ("^a ^b ^c cj ak bk kd dj", (), "j([c(x),d(k([a(x),b(x)]))])"),
    "several ends": ("^a ^b bc c$ a$", (), ["c(b(x))", "a(x)"]),
    "the head of a loop is no join": ("^a", [("a", laps("a", 3, "a", "$"), "a$")], "a(a(a(x)))"),
    "a join in a loop": (
        "^h ha hb bc aj cj",
        [("j", laps("j", 2, "h", "$"), "h$")],
        "j([a(h(J)),c(b(h(J)))])".replace("J", "j([a(h(x)),c(b(h(x)))])"),
    ),
    "a branch that only one lap takes": (
        "^h hj aj",
        [("h", lambda v: "a" if v == "h(x)" else "j", "aj"), ("j", laps("h", 3, "h", "$"), "h$")],
        "j([h(j([h(x),a(h(x))]))])",
    ),
    "a join gets the last lap's value": (
        "^d dr dp",
        [("r", laps("d", 2, "d", "p"), "dp")],
        "p([d(r(d(x))),r(d(r(d(x))))])",
    ),
    "a join waits for a loop that ends at its head": (
        "^h ^z zj ab ac bk ck kh",
        [("h", laps("k", 1, "a", "j"), "aj")],
        "j([z(x),h(k([b(a(h(x))),c(a(h(x)))]))])",
    ),
    "the same inside another loop": (
        "^o oh oz zj ab ak bk kh",
        [("h", laps("k", 1, "a", "j"), "aj"), ("j", always("$"), "o$")],
        "j([z(o(x)),h(k([a(h(o(x))),b(a(h(o(x))))]))])",
    ),
}


@pytest.mark.parametrize("case", CASES)
async def test_values_follow_the_edges(case):
    edges, routers, expected = CASES[case]
    flow = wired(edges, routers)
    assert (await flow.run("x")).output == expected
    assert flow.graph.invoke({"input": "x"}, {"configurable": {"thread_id": "t"}}) == {
        "output": expected
    }


@st.composite
def acyclic(draw):
    names, edges, routers = "^abcdefg", [], {}
    for n, target in enumerate(names[1:], 1):
        sources = draw(st.lists(st.sampled_from(names[:n]), min_size=1, max_size=3, unique=True))
        edges += [source + target for source in sources]
    for source in draw(st.sets(st.sampled_from(names))):
        if targets := [edge[1] for edge in edges if edge[0] == source]:
            routers[source] = (draw(st.sampled_from(targets)), targets)
    return draw(st.permutations([edge for edge in edges if edge[0] not in routers])), routers


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(acyclic())
def test_any_acyclic_workflow_does_what_evaluating_it_in_order_does(shape):
    edges, routers = shape
    declared = [*edges, *(s + t for s, (_, targets) in routers.items() for t in targets)]
    taken = {*edges, *(source + chosen for source, (chosen, _) in routers.items())}
    expected = {"^": "x"}
    for name in "abcdefg":
        into = [edge for edge in declared if edge[1] == name]
        if values := [expected[e[0]] for e in into if e in taken and e[0] in expected]:
            expected[name] = f"{name}({show(values if len(into) > 1 else values[0])})"
    flow = wired(" ".join(edges), [(s, always(c), to) for s, (c, to) in routers.items()])
    result = flow.run_sync("x")
    assert {"^": "x", **result.per_step} == expected
    assert sorted(result.visited) == sorted(result.per_step)


@pytest.mark.parametrize("value", [None, False, [], {"input": 1}, ("a", 1), {"__overwrite__": 1}])
async def test_any_value_passes_unchanged(value, tmp_path):
    def ask(given):
        interrupt("Go on?")
        return given

    with wired("^a ab", nodes={"a": lambda v: v, "b": ask}, db=tmp_path / "w.db") as flow:
        await flow.run(value, session_id="s")
        output = (await flow.resume("s", True)).output
    assert output == value and type(output) is type(value)


async def test_branches_run_side_by_side():
    barrier = asyncio.Barrier(2)

    async def meet(value):
        await barrier.wait()
        return value

    assert (await wired("^a ^b aj bj", nodes={"a": meet, "b": meet}).run("x")).output == "j([x,x])"


async def test_a_route_is_found_by_value_by_text_or_by_default():
    class Kind(Enum):
        BUG = "bug"

    async def choose(value):
        return value

    flow = Workflow().add_router(START, choose, {"bug": "a", True: "b"}, default="c")
    for name in "abc":
        flow.add_node(name, always(name))
    outputs = [(await flow.run(value)).output for value in (Kind.BUG, True, "other", ["x"])]
    assert outputs == ["a", "b", "c", "c"]


async def test_a_router_that_fails_does_not_make_its_node_run_again():
    ran, choices = [], ["ship_it", "ship"]
    flow = Workflow().add_node("a", ran.append).add_node("ship", always("shipped"))
    flow.add_edge(START, "a").add_router("a", lambda _: choices.pop(0), {"ship": "ship"})
    with pytest.raises(ValueError, match=r"returned 'ship_it'.*Did you mean 'ship'"):
        await flow.run("x", session_id="s")
    assert (await flow.resume("s")).output == "shipped" and ran == ["x"]


async def test_an_endless_loop_is_stopped():
    with pytest.raises(GraphRecursionError, match="run 7 nodes"):
        await wired("^a ab ba", max_steps=7).run("x")


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda w: w, "no first node"),
        (lambda w: w.add_edge(START, "frist"), "no node 'frist'. Did you mean 'first'"),
        (lambda w: w.add_edge(START, "first").add_node("b", str), r"never reaches \['b'\]"),
        (lambda w: w.add_node("first", str), "is taken"),
        (lambda w: w.add_node("a:b", str), "reserved character"),
        (lambda w: w.add_node("b", "text"), "Expected a function"),
        (lambda w: w.add_node("b", w), "its own node"),
        (lambda w: w.add_edge(["first", "b"], "c"), "one edge from each"),
        (lambda w: w.add_edge(END, "first"), "leave END"),
        (lambda w: w.add_router("first", str, ["first"]), "routes must be a dict"),
    ],
)
def test_a_mistake_in_the_wiring_is_named(build, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        build(Workflow().add_node("first", str)).graph  # noqa: B018


async def test_a_paused_branch_holds_its_join_across_a_restart(saver):
    ran = Counter()

    def make():
        nodes = {"a": lambda v: ran.update("a") or "A", "c": lambda v: interrupt(f"{v}?")}
        return wired("^a ^b bc aj cj", nodes=nodes, db=saver)

    paused = await make().run("x", session_id="s", user_id="alice")
    assert (paused.interrupted, paused.output, paused.pending[0].value) == (True, None, "b(x)?")
    for other in ("bob", None):
        with pytest.raises(PermissionError):
            await make().resume("s", "no", user_id=other)
    done = await make().resume(session_id="s", answer="yes", user_id="alice")
    assert (done.output, done.visited, ran) == ("j([A,yes])", ["a", "b", "c", "j"], {"a": 1})
    assert done.run_id == paused.run_id


async def test_a_new_run_of_a_session_sees_nothing_of_an_abandoned_one():
    routers = [("^", lambda value: "a" if value == "old" else "z", "az")]
    flow = wired("aj ab bj", routers, {"b": interrupt})
    assert (await flow.run("old", session_id="s")).interrupted
    result = await flow.run("new", session_id="s")
    assert (result.output, result.visited) == ("z(new)", ["z"])


async def test_a_signal_wakes_a_node_once_for_each_key():
    flow = wired("^a", nodes={"a": lambda _: [wait_for("paid"), wait_for("paid")]})
    await flow.run(session_id="s")
    for amount, key in [(5, "first"), (5, "first"), (7, "second")]:
        await flow.signal("s", "paid", amount, key=key)
    assert (await flow.resume("s")).output == [5, 7]


@pytest.mark.parametrize("case", ["a branch that only one lap takes", "a join behind a join"])
def test_a_workflow_survives_a_crash_at_every_write(case):
    edges, routers, _ = CASES[case]
    inner = {"a": wired("^q", nodes={"q": lambda value: f"{value}{interrupt('?')}"})}
    made = crash_everywhere(lambda: wired(edges, routers, inner).graph, {"input": "x"}, "12")
    assert made > 10


async def test_nodes_see_the_run_and_the_users_memory():
    def note(value, runtime):
        runtime.memory.remember("user", "said", value)
        return get_run_context()

    flow = wired("^a", nodes={"a": wired("^b", nodes={"b": note})}, memory=True)
    result = await flow.run("hi", session_id="s", user_id="alice", metadata={"plan": "pro"})
    seen = result.output
    assert (seen.user_id, seen.session_id, seen.run_id) == ("alice", "s", result.run_id)
    assert seen.metadata == {"plan": "pro"}
    assert (await flow.run("anonymous")).output.user_id is None
    assert [fact.object for fact in flow.memory.recall_facts(user_id="alice")] == ["hi"]


async def test_a_router_at_the_start_sees_this_runs_metadata():
    flow = wired("a$ b$", [("^", lambda _: get_run_context().metadata["to"], "ab")])
    for name in "ab":
        assert (await flow.run("x", session_id="s", metadata={"to": name})).output == f"{name}(x)"


async def test_a_lambda_may_return_what_must_be_awaited():
    nodes = {"a": lambda value: wired("^q").run(value + "!"), "b": lambda result: result.output}
    assert (await wired("^a ab", nodes=nodes).run("x")).output == "q(x!)"


class Verdict(BaseModel):
    ok: bool


async def test_an_agent_is_a_node_and_its_approval_comes_to_the_top():
    refunded = []

    @tool(destructive=True)
    def refund(order: int) -> str:
        """Refund an order."""
        refunded.append(order)
        return "done"

    usage = {"input_tokens": 3, "output_tokens": 2, "total_tokens": 5}
    asks = AIMessage("", tool_calls=[{"name": "refund", "args": {"order": 7}, "id": "1"}])
    judge = ScriptedModel([AIMessage('{"ok": true}', usage_metadata=usage)])
    nodes = {
        "a": Agent("Refund.", model=ScriptedModel([asks, "Refunded."]), tools=[refund]),
        "j": Agent("Judge.", model=judge, output_schema=Verdict),
    }
    flow = wired("^a ^j aj", nodes=nodes)
    first = [event.kind async for event in flow.stream("order 7", session_id="s")]
    assert first[-2:] == ["permission_ask", "completed"] and not refunded
    events = [event async for event in flow.stream(session_id="s", answer=True)]
    result = events[-1].payload["result"]
    assert (result.output, refunded) == (Verdict(ok=True), [7])
    assert result.usage.model_calls == 3 and result.usage.input_tokens >= 3
    assert "model_chunk" in [event.kind for event in events]
    assert '["order 7","Refunded."]' in [message.content for message in judge.calls[0]]


async def test_a_stream_tells_each_step():
    events = [event async for event in wired("^a ab aj bj").stream("x")]
    assert [(event.kind, event.payload.get("node")) for event in events] == [
        ("started", None),
        *((f"workflow_step_{what}", n) for n in "abj" for what in ("started", "completed")),
        ("completed", None),
    ]
    assert events[4].payload["output"] == "b(a(x))"


def test_a_workflow_is_a_node_of_a_graph():
    class Parent(TypedDict):
        input: Any
        output: Any

    flow = wired("^a ab")
    for node in (flow, flow.graph):
        graph = StateGraph(Parent).add_node("w", node).add_edge(START, "w").compile()
        assert graph.invoke({"input": "x"})["output"] == "b(a(x))"


def test_the_drawing_has_the_nodes_and_edges_that_were_declared():
    flow = wired("^a bj cj", [("a", str, "bc")], {"b": wired("^y yz")})
    drawn = {(e.source, e.target, e.conditional) for e in flow.graph.get_graph().edges}
    solid = {(START, "a"), ("b", "j"), ("c", "j"), ("j", END)}
    assert drawn == {*((*edge, False) for edge in solid), ("a", "b", True), ("a", "c", True)}
    assert "b:z" in flow.graph.get_graph(xray=True).nodes


def test_the_command_line_runs_and_resumes_a_workflow(tmp_path):
    (tmp_path / "flow.py").write_text(
        "from perdure.agents import START, Workflow\n"
        "from perdure.types import interrupt\n"
        "async def ask(value): return value * interrupt('How often?')\n"
        "flow = Workflow('w').add_node('ask', ask).add_edge(START, 'ask')\n"
    )

    def run(*args):
        command = [sys.executable, "-m", "perdure", "run", "flow.py:flow", "--thread", "t", *args]
        done = subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert run("--input", '"ab"')["status"] == "paused"
    assert run("--resume", "2")["values"] == {"output": "abab"}


def test_a_node_that_edits_its_value_reaches_no_other_node_and_not_the_caller():
    flow, given = Workflow("edits"), []
    for name in "sab":
        flow.add_node(name, lambda value, name=name: value.append(name) or value)
    result = flow.add_edge(START, "s").add_edge("s", "a").add_edge("s", "b").run_sync(given)
    assert (result.output, result.per_step["s"], given) == ([["s", "a"], ["s", "b"]], ["s"], [])
