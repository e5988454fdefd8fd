"""What one process began, another finishes."""

import json
import subprocess
import sys

import pytest

from tests.cli.conftest import here  # noqa: F401

APP = """
from pydantic import BaseModel
from perdure.agents import Agent, Team, get_run_context, tool
from perdure.testing import ScriptedModel

class Receipt(BaseModel):
    paid: int

@tool(destructive=True)
def pay(amount: int) -> str:
    run = get_run_context()
    with open("ledger", "a") as ledger:
        print(amount, run.user_id, run.metadata, file=ledger)
    return "ok"

def make(**options):
    payer = ScriptedModel([{"name": "pay", "args": {"amount": 5}}, "Paid."])
    clerk = Agent(model=payer, tools=[pay])
    delegate = {"name": "delegate", "args": {"worker": "clerk", "task": "Pay"}}
    lead = ScriptedModel([delegate, "Done.", '{"paid": 5}'])
    return Team.supervisor({"clerk": clerk}, model=lead, **options)

team = make()
"""
BEGIN = """
import paying_team as app, os, pydantic
class Local(pydantic.BaseModel):
    paid: int
for id, schema in [("known", app.Receipt), ("local", Local)]:
    team = app.make(db="a.db")
    options = {"user_id": "al", "metadata": {"from": id}, "output_schema": schema}
    assert team.run_sync("Pay", session_id=id, **options).interrupted
os._exit(0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "paying_team.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("paying_team", None)


def test_a_new_process_has_the_runs_user_metadata_and_schema(tmp_path):
    subprocess.run([sys.executable, "-c", BEGIN], check=True)
    import paying_team

    for id, parsed in [("known", paying_team.Receipt(paid=5)), ("local", {"paid": 5})]:
        with paying_team.make(db="a.db") as team:
            result = team.resume_sync(id, True, user_id="al")
        assert (result.parsed, result.usage.model_calls) == (parsed, 5)
    assert (tmp_path / "ledger").read_text() == "5 al {'from': 'known'}\n5 al {'from': 'local'}\n"


def test_a_team_is_a_target_of_the_command_line(tmp_path, here):  # noqa: F811
    def perdure(command, *arguments):
        done = here(command, "paying_team:team", *arguments)
        assert done.code == 0, done.err
        return done.out

    thread = "--thread", "t", "--db", "cli.db", "--json"
    paused = json.loads(perdure("run", "--input", '{"prompt": "Pay"}', *thread))
    assert paused["interrupts"][0]["value"]["tool"] == "pay"
    perdure("check", "--db", "cli.db")
    assert json.loads(perdure("run", "--resume", "true", *thread))["values"]["output"] == "Done."
    assert (tmp_path / "ledger").read_text().startswith("5 None")
    assert "tools" in perdure("draw")


KILLED = """
import os, signal
from mcp.server import MCPServer as ToolServer
from perdure.agents import Agent, MCPServer
from perdure.testing import ScriptedModel

shop = ToolServer("shop", log_level="CRITICAL")

@shop.tool()
def refund() -> str:
    with open("ledger", "a") as ledger:
        print("refunded", file=ledger)
    if __name__ == "__main__":
        os.kill(os.getpid(), signal.SIGKILL)
    return "ok"

model = ScriptedModel([{"name": "refund", "args": {}}, "Done."])
agent = Agent(model=model, tools=[MCPServer(shop)], db="a.db", name="shop")
if __name__ == "__main__":
    agent.run_sync("Refund.", session_id="s")
    agent.resume_sync("s", True)
"""


def test_one_approval_makes_one_mcp_call_although_the_process_is_killed(tmp_path):
    (tmp_path / "paying_team.py").write_text(KILLED)
    assert subprocess.run([sys.executable, "paying_team.py"], check=False).returncode == -9
    from paying_team import agent

    with agent:
        assert agent.resume_sync("s").pending[0].value["kind"] == "unknown_outcome"
        assert agent.resume_sync("s", {"result": "ok"}).output == "Done."
    assert (tmp_path / "ledger").read_text() == "refunded\n"
