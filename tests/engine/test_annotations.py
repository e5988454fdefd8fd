"""Annotations that name what is imported only under `TYPE_CHECKING`."""

import sys
import textwrap
from importlib import import_module

import pytest

HEAD = """
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict

from perdure.durable import effect
from perdure.checkpoint.memory import InMemorySaver
from perdure.func import entrypoint, task
from perdure.graph import START, StateGraph

if TYPE_CHECKING:
    import decimal
    from operator import add

    from absent import Absent
    from aliases import Notes
    from langchain_core.runnables import RunnableConfig
    from perdure.prebuilt import ToolRuntime
    from perdure.runtime import Runtime

class Text(TypedDict):
    text: str

def run(schema, node, input):
    return StateGraph(schema).add_node("n", node).add_edge(START, "n").compile().invoke(input)
"""
ALIASES = "import operator, typing\nNotes = typing.Annotated[list, operator.add]"
LAZY = pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from 3.14 on.")


@pytest.fixture(params=["from __future__ import annotations", pytest.param("", marks=LAZY)])
def program(request, tmp_path, monkeypatch):
    def load(body):
        (tmp_path / "aliases.py").write_text(ALIASES)
        (tmp_path / "annotated.py").write_text(request.param + HEAD + textwrap.dedent(body))
        monkeypatch.syspath_prepend(tmp_path)
        return import_module("annotated")

    yield load
    for name in ("aliases", "annotated"):
        sys.modules.pop(name, None)


def test_nodes_routers_and_reducers_need_none_of_their_types(program):
    module = program("""
        def joined(old: Absent, new: Absent) -> Absent:
            return old + new

        class State(TypedDict):
            text: Annotated[str, joined]

        def greet(state: Absent, runtime: Runtime, config: RunnableConfig | None = None) -> Absent:
            return {"text": f" {runtime.context} at {config['metadata']['langgraph_node']}"}

        def route(state: Absent) -> Literal["greet"]:
            return "greet"

        graph = StateGraph(State).add_node(greet).add_conditional_edges(START, route).compile()
    """)
    assert module.graph.invoke({"text": "Hi"}, context="Ann") == {"text": "Hi Ann at greet"}
    assert ("__start__", "greet") in [edge[:2] for edge in module.graph.get_graph().edges]
    assert not hasattr(module, "Runtime")


def test_entrypoints_tasks_and_effects_need_none_of_their_types(program):
    module = program("""
        @effect
        def pay(amount: Absent) -> Absent:
            return amount + 1

        @task
        def double(amount: Absent) -> Absent:
            return 2 * amount

        @entrypoint(checkpointer=InMemorySaver())
        def flow(amount: Absent, *, previous: Absent = None) -> Absent:
            return pay(double(amount).result())
    """)
    assert module.flow.invoke(2, {"configurable": {"thread_id": "t"}}) == 5


@pytest.mark.parametrize("kind", ["class Base(TypedDict)", "@dataclass\nclass Base"])
def test_a_state_keeps_the_reducers_that_such_names_stand_for(program, kind):
    fields = "\n notes: Notes\n count: Annotated[int, add]\n price: decimal.Decimal"
    module = program(f"{kind}:{fields}\nclass State(Base): pass")
    first, update = {"notes": ["a"], "count": 1, "price": 1}, {"notes": ["b"], "count": 2}
    result = module.run(module.State, lambda state: update, first)
    assert result == {"notes": ["a", "b"], "count": 3, "price": 1}


@pytest.mark.parametrize(
    ("name", "told"), [("Absent", "'Absent', whose import fails"), ("Typo", "Define or import")]
)
def test_a_state_whose_type_cannot_be_found_is_refused(program, name, told):
    module = program(f"class State(TypedDict):\n notes: {name}")
    with pytest.raises(NameError, match=f"annotations of State.*{told}"):
        module.run(module.State, lambda state: None, {})


@pytest.mark.parametrize("form", ["price", "partial(rated, 3)"])
def test_a_tool_gets_its_arguments_in_their_types(program, form):
    from perdure.agents import Agent
    from perdure.testing import ScriptedModel

    module = program(f"""
        def price(amount: decimal.Decimal, runtime: ToolRuntime) -> str:
            return f"{{amount!r}} {{type(runtime).__name__}}"

        def rated(rate: Absent, amount: decimal.Decimal, runtime: ToolRuntime) -> str:
            return price(amount, runtime)

        rated.__name__, tool = "price", {form}
    """)
    model = ScriptedModel([{"name": "price", "args": {"amount": "1.10"}}, "Done."])
    Agent(model=model, tools=[module.tool]).run_sync("Price?")
    assert "Decimal('1.10') ToolRuntime" in str(model.calls)


def test_factories_and_auth_handlers_need_none_of_their_types(program):
    from perdure._project.graphs import Served
    from perdure.server.auth import wanted_arguments

    module = program("""
        from langgraph_sdk import Auth

        auth = Auth()

        async def identify(headers: Absent) -> Absent: ...

        def make(config: RunnableConfig) -> Absent: ...

        auth._authenticate_handler = identify
    """)
    assert wanted_arguments(module.auth) == ("headers",)
    assert Served.of("graph", module.make, "annotated:make").factory is module.make
