"""A call runs with exactly the arguments that the model gave, or not at all."""

from dataclasses import dataclass
from functools import partial, wraps
from typing import Annotated, Any, Literal, TypedDict

import pytest
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel, ConfigDict, Field

from perdure._model.unknown_keys import unknown_keys
from perdure.agents import Workflow, tool
from perdure.prebuilt import InjectedState, ToolNode
from tests.agents.scripts import call, scripted, tool_replies


def purge(folder: str, dry_run: bool = False) -> str:
    """Delete a folder."""
    return "Listed." if dry_run else "Purged."


class Purge(BaseTool):
    name: str = "purge"
    description: str = "Delete a folder."

    def _run(self, folder: str, dry_run: bool = False):
        return purge(folder, dry_run)


def with_json_schema(function):
    schema = {"type": "object", "properties": {"folder": {}, "dry_run": {}}}
    run = lambda **given: function(given["folder"], given.get("dry_run"))  # noqa: E731
    return StructuredTool(name="purge", description="Purge.", func=run, args_schema=schema)


@pytest.mark.parametrize(
    "made", [purge, tool(purge), langchain_tool(purge), Purge(), with_json_schema(purge)]
)
def test_an_unknown_argument_is_an_error_that_the_model_can_mend(made, way):
    tries = [call("purge", folder="logs", **{name: True}) for name in ("dryRun", "dry_run")]
    wrong, right = tool_replies(way.run(scripted(*tries, "Done.", tools=[made]), "Go"))
    assert "dryRun is unknown. Did you mean 'dry_run'?" in wrong and right == "Listed."


class Aliased(BaseModel):
    model_config = ConfigDict(alias_generator=str.upper)
    folder: str = ""
    dry_run: bool = False


def aliased(folder: str, dry_run: Annotated[bool, Field(alias="dryRun")] = False):
    return purge(folder, dry_run)


@pytest.mark.parametrize(
    "made", [tool(aliased, name="purge"), StructuredTool.from_function(purge, args_schema=Aliased)]
)
def test_a_parameter_with_an_alias_arrives_under_the_name_that_the_model_is_shown(made):
    assert "dry_run" in made.tool_call_schema.model_json_schema()["properties"]
    agent = scripted(call("purge", folder="logs", dry_run=True), "Done.", tools=[made])
    assert tool_replies(agent.run_sync("Go")) == ["Listed."]


@pytest.mark.parametrize("wrap", [lambda one: partial(one, dry_run=False), langchain_tool("purge")])
def test_a_destructive_tool_keeps_its_guard_inside_another(wrap):
    wrapped = wrap(tool(purge, destructive=True))
    agent = scripted(call("purge", folder="logs"), "Done.", tools=[wrapped])
    assert agent.run_sync("Go", session_id="s").interrupted
    assert tool_replies(agent.resume_sync("s", True)) == ["Purged."]
    with pytest.raises(TypeError, match="is destructive"):
        ToolNode(agent.toolbox.local)
    with pytest.raises(TypeError, match="is destructive"):
        Workflow().add_node("purge", wrapped)


def test_a_decorator_above_a_tool_is_refused():
    made = tool(purge, destructive=True)
    with pytest.raises(TypeError, match="Put @tool above"):
        scripted(tools=[wraps(made)(lambda **given: made(**given))])


def test_nobody_is_asked_to_approve_an_unknown_argument():
    made = tool(purge, destructive=True)
    result = scripted(call("purge", folder="logs", dryRun=True), "No.", tools=[made]).run_sync("Go")
    assert (result.interrupted, result.messages[-2].status) == (False, "error")


def test_a_tool_without_parameters_and_hidden_parameters_take_nothing():
    def wipe(state: Annotated[dict, InjectedState], **rest):
        pytest.fail("It ran.")

    calls = [call("wipe", dry_run=True), call("wipe", state={})]
    replies = tool_replies(scripted(calls, "Done.", tools=[wipe]).run_sync("Go"))
    assert [reply.splitlines()[1].split()[0] for reply in replies] == ["dry_run", "state"]


class Options(BaseModel):
    dry_run: bool = False
    inner: "Options | None" = None


@dataclass
class Plain:
    dry_run: bool = False


class Keyed(TypedDict, total=False):
    dry_run: bool


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    dry_run: bool = False


class Aliased(BaseModel):
    dry_run: bool = Field(False, alias="dryRun")


class Delete(BaseModel):
    kind: Literal["delete"]


class Move(BaseModel):
    kind: Literal["move"]
    dryRun: bool = False


BAD = {"dryRun": True}


@pytest.mark.parametrize(
    ("kind", "value", "path"),
    [
        (Options, BAD, "dryRun"),
        (Plain | None, BAD, "dryRun"),
        (Keyed, BAD, "dryRun"),
        (list[Options], [{}, BAD], "1.dryRun"),
        (tuple[int, Options], [1, BAD], "1.dryRun"),
        (dict[str, Options], {"a": BAD}, "a.dryRun"),
        (Options, {"inner": {"inner": BAD}}, "inner.inner.dryRun"),
        (Delete | Move, {"kind": "delete", **BAD}, "dryRun"),
        (Delete | Move, {"kind": "move", **BAD}, None),
        (Open, BAD, None),
        (Aliased, BAD, None),
        (dict, BAD, None),
        (Any, {"a": [BAD]}, None),
    ],
)
def test_unknown_keys_are_found_at_any_depth(kind, value, path):
    def run(options: kind):
        return "Ran."

    agent = scripted(call("run", options=value), "Done.", tools=[run])
    (reply,) = tool_replies(agent.run_sync("Go"))
    assert reply == "Ran." if path is None else f"options.{path} is unknown" in reply


@pytest.mark.parametrize(
    ("schema", "unknown"),
    [
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, []),
        ({"properties": {"a": {}}, "then": {"properties": {"b": {}}}}, []),
        ({"properties": {"a": {}}, "patternProperties": {"^b": {}}}, []),
        ({"properties": {"a": {}}, "additionalProperties": {"type": "integer"}}, []),
        ({"$ref": "#/definitions/missing"}, []),
        ({"$ref": "#", "properties": {"a": {}}}, ["b"]),
        ({"properties": {"a": {"required": True}}, "required": True, "type": None}, ["b"]),
        ({"type": "object"}, ["a", "b"]),
    ],
)
def test_a_json_schema_describes_keys_in_many_ways(schema, unknown):
    assert [line.split()[0] for line in unknown_keys(schema, {"a": {}, "b": 2})] == unknown


def test_tools_that_take_any_name_still_do():
    echo = Tool("echo", lambda text: text, "Echo.")
    loose = StructuredTool(
        name="loose", description="-", func=lambda **given: given, args_schema=Open
    )
    agent = scripted([call("echo", __arg1="Hi"), call("loose", a=1)], "Done.", tools=[echo, loose])
    assert tool_replies(agent.run_sync("Go")) == ["Hi", '{"dry_run": false, "a": 1}']


def test_a_parameter_that_would_not_arrive_is_refused_at_once():
    def train(model_config: str = "large"):
        """Train."""

    def deploy(config: str = "production"):
        """Deploy."""

    with pytest.raises(TypeError, match="'model_config'"):
        scripted(tools=[train])
    with pytest.raises(TypeError, match="'model_config'"):
        scripted(tools=[StructuredTool(name="t", description="-", func=train, args_schema=Options)])
    with pytest.raises(TypeError, match="'config'"):
        scripted(tools=[langchain_tool(deploy)])
