"""`perdure check` on sessions that wait for approval of a tool call."""

import pytest
from mcp.server import MCPServer as ToolServer

from perdure.agents import START, MCPServer, Team, Workflow, tool
from perdure.checkpoint import connect
from tests.agents.scripts import call, model, scripted

NEW = None
DB = ".perdure/perdure.db"


def refund(order: str, note: str = ""):
    return "Refunded."


def without_note(order: str):
    pass


def with_reason(order: str, reason: str, note: str = ""):
    pass


def numbered(order: int, note: str = ""):
    pass


def clerk(tools, **options):
    return scripted(call("refund", order="A1", note="late"), "Done.", tools=tools, **options)


def alone(tools, **options):
    return clerk(tools, name="support", **options)


def in_team(tools, **options):
    lead = model(call("delegate", worker="clerk", task="Refund."), "Done.")
    return Team.supervisor({"clerk": clerk(tools)}, model=lead, name="support", **options)


def as_tool(tools, **options):
    inner = clerk(tools, name="clerk").as_tool()
    return scripted(call("clerk", task="Refund."), tools=[inner], name="support", **options)


def in_workflow(tools, **options):
    return Workflow("support", **options).add_node("clerk", clerk(tools)).add_edge(START, "clerk")


def local(function, name):
    return tool(function, name=name, destructive=True)


def remote(function, name):
    server = ToolServer("shop", log_level="CRITICAL")
    server.add_tool(function, name=name)
    return MCPServer(server)


@pytest.fixture
def problems(here, monkeypatch):
    def problems(old, new):
        assert old.run_sync("Refund A1.", session_id="s").interrupted
        monkeypatch.setitem(globals(), "NEW", new)
        done = here("check", f"{__name__}:NEW", "--json")
        found = [problem for thread in done.json["threads"] for problem in thread["problems"]]
        assert (done.code, done.json["checked"]) == (bool(found), 1)
        return " ".join(f"{one['kind']}: {one['message']}" for one in found)

    return problems


@pytest.fixture
def saver(here):
    with connect(DB) as saver:
        yield saver


@pytest.mark.parametrize(
    ("make", "offer"),
    [(alone, local), (in_team, local), (as_tool, local), (in_workflow, local), (alone, remote)],
)
@pytest.mark.parametrize(
    ("function", "name", "told"),
    [
        (refund, "refund", None),
        (refund, "issue_refund", "no such tool"),
        (without_note, "refund", "note is unknown"),
        (with_reason, "refund", "reason"),
        (numbered, "refund", "integer"),
    ],
)
def test_a_waiting_call_must_still_fit_a_tool(problems, saver, make, offer, function, name, told):
    found = problems(make([offer(refund, "refund")], db=saver), make([offer(function, name)]))
    assert found == "" if told is None else found.startswith("approval: ") and told in found


@pytest.mark.parametrize("make", [alone, in_team, in_workflow])
def test_a_session_of_a_newer_version_is_found(problems, saver, make):
    tools = [local(refund, "refund")]
    found = problems(make(tools, db=saver, version="2"), make(tools, version="1"))
    assert found.startswith("newer_version")
