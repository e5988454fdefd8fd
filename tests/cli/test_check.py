"""Each test pauses a thread with old code, and checks it against new code."""

import sys
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from pydantic import BaseModel, Field, field_validator

from perdure.checkpoint import connect
from perdure.durable import sleep
from perdure.errors import GraphChangedError
from perdure.func import entrypoint, task
from perdure.graph import START, MessagesState
from perdure.prebuilt import ToolNode
from perdure.types import Command, Send, interrupt
from tests.storage.kit import sql
from tests.support.graphs import THREAD, Log, Slot, beside, chain, say

NEW = None


def ask(_):
    interrupt("?")


def never(_):
    pytest.fail("a node ran")


@pytest.fixture
def saver():
    with connect(".perdure/perdure.db") as saver:
        yield saver


@pytest.fixture
def command(here, monkeypatch):
    def command(graph, *more):
        monkeypatch.setitem(globals(), "NEW", graph)
        return here("check", f"{__name__}:NEW", *more)

    return command


@pytest.fixture
def check(command):
    """The kinds of problem, with the subgraph that each is in."""

    def check(graph, **options):
        done = command(
            graph.compile(name="g", **options) if hasattr(graph, "add_node") else graph, "--json"
        )
        found = [problem for thread in done.json["threads"] for problem in thread["problems"]]
        assert done.code == bool(found)
        return [f"{one['kind']} {one['subgraph']}".strip() for one in found]

    return check


@pytest.fixture
def pause(saver):
    def pause(builder, input=None, thread=THREAD, name="g", **options):
        builder.compile(saver, name=name, **options).invoke(input or {}, thread)

    return pause


def test_a_missing_node_is_what_a_run_would_refuse(pause, check, command, saver):
    pause(chain(Log, first=say(1), ask=ask))
    new = chain(Log, first=never, review=never)
    assert check(chain(Log, other=never, ask=never)) == []
    assert check(new) == ["missing_node"]
    assert check(new, renamed={"ask": "review"}) == []
    text = command(new.compile(name="g")).out
    assert "It needs node 'ask'" in text
    assert "Checked 1 unfinished thread: 1 could not be resumed." in text
    with pytest.raises(GraphChangedError):
        new.compile(saver).invoke(None, THREAD)


@pytest.mark.parametrize("choice", ["later", Send("later", 1)])
def test_the_choice_of_a_finished_task_counts(pause, check, choice):
    pause(beside(Log, ask=ask, choose=lambda _: Command(goto=choice)).add_node("later", say(1)))
    assert check(beside(Log, ask=never, choose=never)) == ["missing_node"]
    assert check(beside(Log, ask=never, choose=never, later=never)) == []


def test_a_changed_join_that_has_seen_a_source(pause, check):
    def joined(*sources):
        builder = chain(Log, a=say(1), b=ask, c=say(2)).add_node("end", never)
        return builder.add_edge(list(sources), "end")

    pause(joined("a", "b"))
    assert (check(joined("a", "b")), check(joined("a", "b", "c"))) == ([], ["changed_join"])


def as_node(inner):
    return chain(Log, outer=inner)


def after_another(inner):
    first = chain(Log, one=say(1)).compile()
    return chain(Log, outer=lambda state: inner.invoke(first.invoke(state)))


def in_a_task(inner):
    call = task(lambda: inner.invoke({}))
    return chain(Log, outer=lambda _: call().result())


def in_a_tool(inner):
    @tool
    def delegate():
        """Calls the subgraph."""
        return inner.invoke({})

    return chain(MessagesState, outer=ToolNode([delegate]))


def sent_to(inner):
    builder = chain(Log, first=say(1)).add_node("outer", inner)
    return builder.add_conditional_edges(START, lambda _: [Send("outer", {})] * 2)


@pytest.mark.parametrize("lasting", [None, True])
@pytest.mark.parametrize("outer", [as_node, after_another, in_a_task, in_a_tool, sent_to])
def test_a_missing_node_in_a_subgraph(pause, check, outer, lasting):
    calls = AIMessage("", tool_calls=[{"name": "delegate", "args": {}, "id": "1"}])
    pause(outer(chain(Log, ask=ask).compile(lasting)), {"messages": [calls], "log": []})
    assert check(outer(chain(Log, ask=never).compile(lasting))) == []
    assert check(outer(chain(Log, new=never).compile(lasting))) == ["missing_node outer"]
    assert check(outer(chain(Log, new=never).compile(lasting, renamed={"ask": "new"}))) == []


def test_subgraphs_are_followed_to_any_depth_and_past_a_renamed_node(pause, check):
    def nest(name, **nodes):
        return chain(Log, **{name: chain(Log, middle=chain(Log, **nodes).compile()).compile()})

    pause(nest("old", ask=ask))
    assert check(nest("new", x=never), renamed={"old": "new"}) == ["missing_node new > middle"]


def test_a_subgraph_call_that_is_over_does_not_count(pause, check):
    pause(chain(Log, outer=chain(Log, a=say(1)).compile(version="2"), ask=ask))
    assert check(chain(Log, outer=chain(Log, b=never).compile(version="1"), ask=never)) == []


def test_a_subgraph_that_cannot_be_seen_is_named(pause, command):
    hidden = {"graph": chain(Log, ask=ask).compile()}
    builder = chain(Log, outer=lambda state: hidden["graph"].invoke(state))
    pause(builder)
    done = command(builder.compile(name="g"))
    assert (done.code, "Not checked: a graph that outer calls" in done.out) == (0, True)


def test_versions_and_migrations(pause, check):
    pause(chain(Log, ask=ask), version="2")
    new = chain(Log, ask=never)
    assert check(new, version="1") == ["newer_version"]
    assert check(new, version="3", migrations={"2": lambda values: values["x"]}) == ["migration"]
    assert check(new, version="3", migrations={"2": lambda values: None}) == ["migration"]
    assert check(new, version="3", migrations={"2": lambda values: values}) == []


def test_a_state_that_the_new_schema_rejects(pause, check):
    class Stricter(BaseModel):
        value: int

    @dataclass
    class Wider:
        value: Any
        region: str

    pause(chain(Slot, ask=ask), {"value": "ten"}, version="1")
    assert check(chain(Stricter, ask=never)) == check(chain(Wider, ask=never)) == ["values"]
    mend = {"1": lambda _: {"value": 10}}
    assert check(chain(Stricter, ask=never), version="2", migrations=mend) == []


def declare(monkeypatch, kind):
    """Makes `kind` this module's class Order, as a deploy would."""
    kind.__name__ = kind.__qualname__ = "Order"
    monkeypatch.setattr(sys.modules[__name__], "Order", kind, raising=False)
    return kind


def test_objects_that_their_new_classes_reject(pause, check, monkeypatch):
    class Old(BaseModel):
        id: str
        cents: int

    class Required(Old):
        region: str

    class Retyped(Old):
        id: int

    class Bounded(Old):
        cents: int = Field(gt=100)

    class Harmless(Old):
        region: str = None

        @field_validator("cents", mode="before")
        @classmethod
        def parse(cls, text):
            return text.lstrip("$")

    @dataclass
    class Plain:
        id: str
        region: str

    pause(chain(Slot, ask=ask), {"value": {"a": [declare(monkeypatch, Old)(id="A", cents=5)]}})
    for kind in (Old, Required, Retyped, Bounded, Harmless, Plain):
        declare(monkeypatch, kind)
        assert check(chain(Slot, ask=never)) == ["values"] * (kind not in (Old, Harmless))


@pytest.mark.parametrize("place", ["state", "send", "result", "context", "signal", "dropped key"])
def test_a_lost_enum_member_wherever_it_is_stored(saver, check, monkeypatch, place):
    value = declare(monkeypatch, Enum("Order", {"OLD": 1}, module=__name__)).OLD

    def node(_):
        task(lambda: value if place == "result" else None)().result()
        interrupt("?")

    def build(schema, node):
        builder = chain(schema, first=lambda _: None).add_node("node", node)
        return builder.add_conditional_edges("first", lambda _: [Send("node", sent)])

    sent, given = value if place == "send" else 0, value if place in ("state", "dropped key") else 0
    graph = build(Slot, node).compile(saver, name="g")
    graph.invoke({"value": given}, THREAD, context=value if place == "context" else None)
    graph.signal(THREAD, "s", value if place == "signal" else None)
    assert check(build(Slot, never)) == []
    declare(monkeypatch, Enum("Order", {"NEW": 2}, module=__name__))
    drops = place == "dropped key"
    assert check(build(Log if drops else Slot, never)) == ([] if drops else ["values"])


def test_a_context_that_the_new_schema_rejects(saver, check):
    @dataclass
    class Context:
        tenant: str

    chain(Log, ask=ask).compile(saver, name="g").invoke({}, THREAD, context={"region": "eu"})
    new = chain(Log, ask=never)
    new.context_schema = Context
    assert check(new) == ["values"]


def test_an_unnamed_graph_that_has_changed_strands_its_threads(pause, check, saver):
    def nap(_):
        sleep(60)

    class Wider(Log, TypedDict):
        more: int

    pause(chain(Log, nap=nap), name=None)
    assert check(chain(Log, nap=nap).compile()) == []
    assert check(chain(Log, nap=never).compile()) == ["fingerprint"]
    assert check(chain(Log, doze=never).compile(renamed={"nap": "doze"})) == []
    assert check(chain(Log, unrelated=never).compile(name="g")) == []
    assert check(chain(Log, doze=never).compile()) == ["fingerprint", "missing_node"]
    assert check(chain(Log, nap=nap).compile(name="g")) == []
    new = chain(Wider, nap=nap).compile(saver)
    assert check(new) == ["fingerprint"]
    new.invoke(None, THREAD)
    assert check(new) == []


def test_a_renamed_entrypoint(saver, check):
    entrypoint(saver, name="g")(ask).invoke(1, THREAD)
    assert (check(entrypoint(name="g")(ask)), check(entrypoint(name="g")(never))) == (
        [],
        ["missing_node"],
    )


def test_only_unfinished_threads_of_its_graphs_count(pause, command):
    pause(chain(Log, ask=ask), thread={"thread_id": "theirs"}, name="other")
    pause(chain(Log, a=say(1)), thread={"thread_id": "done"})
    with pytest.raises(ZeroDivisionError):
        pause(chain(Log, a=lambda _: 1 / 0), thread={"thread_id": "failed"})
    report = command(chain(Log, b=never).compile(name="g"), "--json").json
    assert [thread["thread_id"] for thread in report["threads"]] == ["failed"]
    assert (report["checked"], report["skipped"]) == (1, 1)


def test_it_leaves_the_database_as_it_was(command, folder):
    with connect("app.db") as saver:
        chain(Log, ask=ask).compile(saver, name="g", version="1").invoke({"log": [1]}, THREAD)
    before = (folder / "app.db").read_bytes()
    wipe = {"1": lambda values: values["log"].clear() or values}
    new = chain(Log, new=never).compile(name="g", version="2", migrations=wipe)
    assert command(new, "--db", "app.db").code == 1
    assert (folder / "app.db").read_bytes() == before
    assert not any(path.stat().st_size for path in folder.glob("app.db-wal"))


def test_a_database_that_is_not_there_does_not_pass(command):
    assert command(chain(Log, a=never))[:2] == (2, "")


def test_an_imported_thread_needs_no_label_to_resume(pause, check):
    pause(chain(Log, ask=ask))
    sql(".perdure/perdure.db", "UPDATE perdure_threads SET graph = ''")
    assert check(chain(Log, ask=never).compile()) == []
    assert check(chain(Log, other=never).compile()) == ["missing_node"]
