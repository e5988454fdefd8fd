import importlib
import operator
import typing
from dataclasses import dataclass, field
from typing import Annotated, NotRequired, Required

import pytest
from langchain_core.messages import AnyMessage
from pydantic import BaseModel, Field, ValidationError
from typing_extensions import TypedDict

from perdure.graph import START, StateGraph


class Place(BaseModel):
    city: str = Field("Oslo", description="Where")


class Typed(TypedDict):
    """What the graph knows."""

    name: str
    place: NotRequired[Place]
    log: Annotated[list[int], operator.add]
    maybe: int | None


class Loose(TypedDict, total=False):
    name: Required[str]
    _hidden: int
    schema: str


class Tree(TypedDict):
    children: list["Tree"]


class Chat(TypedDict):
    messages: Annotated[list[AnyMessage], operator.add]


@dataclass
class Data:
    name: str
    maybe: int | None
    count: int = 3
    log: Annotated[list[int], operator.add] = field(default_factory=list)


class Plain:
    name: str
    maybe: int | None


def compiled(package, schema, **options):
    builder = importlib.import_module(f"{package}.graph").StateGraph(schema, **options)
    return builder.add_node("a", lambda _: None).add_edge(START, "a").compile(name="G")


def described(graph):
    return [graph.get_input_jsonschema(), graph.get_output_jsonschema(), graph.InputType]


@pytest.mark.parametrize(
    "schema", [Typed, Loose, Tree, Chat, Data, Place, Annotated[list[int], operator.add]], ids=str
)
def test_a_state_has_langgraphs_schemas(schema):
    ours, theirs = compiled("perdure", schema), compiled("langgraph", schema)
    assert described(ours) == described(theirs)
    for model in ("input_schema", "output_schema"):
        assert (
            getattr(ours, model).model_json_schema() == getattr(theirs, model).model_json_schema()
        )


def test_input_and_output_schemas_are_their_own():
    options = {"input_schema": Place, "output_schema": Plain}
    ours, theirs = (compiled(package, Typed, **options) for package in ("perdure", "langgraph"))
    assert described(ours) == described(theirs)
    assert ours.get_input_schema() is Place


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("context", [None, Typed, Tree, Data, Place])
def test_a_context_has_langgraphs_schemas(context):
    ours, theirs = (compiled(p, Place, context_schema=context) for p in ("perdure", "langgraph"))
    assert ours.get_context_jsonschema() == theirs.get_context_jsonschema()
    for include in (None, ["tags", "configurable"]):
        expected = theirs.get_config_jsonschema(include=include)
        assert ours.get_config_jsonschema(include=include) == expected


def test_the_old_config_schema_warns_at_its_caller():
    with pytest.warns(DeprecationWarning, match="get_context_jsonschema") as caught:
        model = compiled("perdure", Place, context_schema=Data).config_schema()
    assert [warning.filename for warning in caught] == [__file__]
    assert list(model.model_fields) == ["configurable"]


def test_an_entrypoint_is_described_by_its_annotations():
    def bare(value): ...

    def typed(value: Typed) -> list[Place]: ...

    def modelled(value: Place) -> Place: ...

    for function in (bare, typed, modelled):
        ours, theirs = (
            importlib.import_module(f"{package}.func").entrypoint()(function)
            for package in ("perdure", "langgraph")
        )
        assert [*described(ours), ours.OutputType] == [*described(theirs), theirs.OutputType]


class Part(typing.TypedDict):
    parts: NotRequired[list["Part"]]
    size: Annotated[int, Field(gt=0)]


class Standard(typing.TypedDict, total=False):
    part: Required[Part | None]
    by_name: dict[str, Part]


@dataclass
class Holder:
    part: Part


def test_the_standard_librarys_typeddict_is_described_on_every_python():
    graph = compiled("perdure", Standard, context_schema=Standard)
    schema = graph.get_input_jsonschema()
    assert schema == graph.get_context_jsonschema() == graph.get_output_jsonschema()
    assert (schema["required"], schema["$defs"]["Part"]["required"]) == (["part"], ["size"])
    graph.get_input_schema().model_validate({"part": {"size": 1, "parts": [{"size": 2}]}})
    with pytest.raises(ValidationError, match="greater than 0"):
        graph.get_output_schema().model_validate({"by_name": {"a": {"size": 0}}})
    assert "Part" in compiled("perdure", Holder).get_input_jsonschema()["$defs"]


def test_an_object_that_json_cannot_describe_reads_as_anything():
    class State(TypedDict):
        client: Plain

    @dataclass
    class Context:
        client: Plain

    graph = compiled("perdure", State, context_schema=Context)
    for schema in (graph.get_input_jsonschema(), graph.get_context_jsonschema()):
        assert schema["properties"] == {"client": {"title": "Client"}}


def test_a_context_without_fields_to_describe_is_refused():
    builder = StateGraph(Place, context_schema=int).add_node("a", lambda _: None)
    with pytest.raises(ValueError, match="TypedDict, a dataclass or a pydantic model"):
        builder.add_edge(START, "a").compile().get_context_jsonschema()
