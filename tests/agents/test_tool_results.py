"""What the model is shown of a tool: its name, its result and its errors."""

import json
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from types import MappingProxyType

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel

from perdure.agents import Agent, Permissions, tool
from tests.agents.provider_mock import Provider
from tests.agents.scripts import asked, call, scripted, tool_replies


class Order(BaseModel):
    item: str
    due: date


@dataclass
class Price:
    amount: Decimal


class Size(Enum):
    SMALL = "small"


DUE = date(2031, 1, 2)
IMAGE = [
    {"type": "text", "text": "See:"},
    {"type": "image", "base64": "cG5n", "mime_type": "image/png"},
]
ROWS = [
    [],
    [{"type": "file", "name": "a.txt"}],
    [{"type": "text", "text": "Hi", "from": "Ada"}],
    [{"type": "text", "text": "Hi", "id": 7}],
    [{"type": "image", "url": "/a.png", "width": 3}],
    [{"type": "document", "source": "wiki", "title": "Tea"}],
    [{"type": "json"}, {"type": ["a"]}],
    ["Zürich", "Oslo"],
]
CONTENTS = [
    *((rows, json.dumps(rows, ensure_ascii=False)) for rows in ROWS),
    (IMAGE, IMAGE),
    ("plain", "plain"),
    (None, "null"),
    ((), "[]"),
    (Order(item="tea", due=DUE), '{"item": "tea", "due": "2031-01-02"}'),
    ([Price(Decimal("1.50"))], '[{"amount": "1.50"}]'),
    ({DUE: {Size.SMALL}}, '{"2031-01-02": ["small"]}'),
    (MappingProxyType({"rate": float("nan")}), '{"rate": "NaN"}'),
    (DUE, "2031-01-02"),
    ("Grüße".encode(), "Grüße"),
    ({"file": b"\x89PNG"}, '{"file": "iVBORw=="}'),
]


def returning(value):
    """A tool of each kind."""

    def plain():
        """Give it."""
        return value

    async def awaited():
        return value

    class Own(BaseTool):
        name: str = "own"
        description: str = "Give it."

        def _run(self, run_manager):
            return value

    pair = {"name": "pair", "description": "-", "response_format": "content_and_artifact"}
    paired = StructuredTool.from_function(lambda: (value, 1), **pair)
    return [plain, awaited, langchain_tool("theirs")(plain), Own(), paired]


@pytest.mark.parametrize(("value", "content"), CONTENTS, ids=range(len(CONTENTS)))
def test_a_result_is_text_content_blocks_or_json(value, content, way):
    calls = [call(name) for name in ("plain", "awaited", "theirs", "own", "pair")]
    result = way.run(scripted(calls, "Done.", tools=returning(value)), "Go")
    assert tool_replies(result) == [content] * 5 and result.messages[-2].artifact == 1


def test_a_result_that_json_cannot_hold_is_still_a_result():
    def loop():
        circle = []
        circle.append(circle)
        return circle

    def message(runtime):
        return ToolMessage([], tool_call_id=runtime.tool_call_id)

    agent = scripted([call("loop"), call("message")], "Done.", tools=[loop, message])
    assert tool_replies(agent.run_sync("Go")) == ["[[...]]", "[]"]


def test_only_an_error_that_is_meant_for_the_model_is_quoted(way, caplog):
    def weather():
        raise ConnectionError("No reply from /weather?api_key=k-55501")

    def parse():
        return Order(item="tea", due="k-55501")

    def book():
        raise ToolException("No seat is left.")

    agent = scripted(
        [call("weather"), call("parse"), call("book")], "Sorry.", tools=[weather, parse, book]
    )
    failed, _, meant = tool_replies(way.run(agent, "Go"))
    assert "ConnectionError" in failed and meant == "Error: No seat is left."
    assert "k-55501" not in asked(agent) and "k-55501" in caplog.text


NAMES = ["files.read", "files read", "files_read", "db.drop", "天气", "时间", "x" * 70, "x" * 71]


def named(name, **options):
    return tool(lambda: name, name=name, **options)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_every_tool_is_offered_under_a_name_of_its_own_that_providers_take(provider):
    def offered(request):
        return [one.get("function", one)["name"] for one in request["tools"]]

    with Provider() as mock:
        mock.script = [*(lambda asked, n=n: call(offered(asked)[n]) for n in range(8)), "Done."]
        result = Agent(model=mock.chat(provider), tools=map(named, NAMES)).run_sync("Go")
        mock.shutdown()
    names = offered(mock.requests[0])
    assert tool_replies(result) == NAMES and names[2:4] == ["files_read", "db_drop"]
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)


@pytest.mark.parametrize("listed", ["db.drop", "db.*", "db_drop"])
def test_permissions_hold_for_a_tool_that_is_offered_under_another_name(listed):
    def run(**rule):
        options = {"tools": [named("db.drop")], "permissions": Permissions(**rule)}
        return scripted(call("db_drop"), "Done.", **options).run_sync("Go")

    assert "denied" in tool_replies(run(deny=[listed]))[0]
    assert run(ask=[listed]).pending[0].value["tool"] == "db.drop"


def test_an_approval_does_not_pass_to_a_new_tool_that_takes_the_name(tmp_path):
    script, options = (call("db_drop"), "Done."), {"db": tmp_path / "a.db", "name": "admin"}
    tools = [named(name, destructive=True) for name in ("db.drop", "db_drop")]
    with scripted(*script, tools=tools[:1], **options) as agent:
        agent.run_sync("Go", session_id="s")
    with scripted(*script, tools=tools, **options) as agent:
        assert agent.resume_sync("s", True).pending[0].value["tool"] == "db_drop"
