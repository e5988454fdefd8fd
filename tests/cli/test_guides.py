"""The commands of three guides, as a user would type them: migrating, evals and operating."""

import os
import re
import shlex
from pathlib import Path

import pytest
from langgraph.types import Command as TheirCommand

from perdure.checkpoint import connect
from perdure.testing import CrashUnsafeError, crash_everywhere
from perdure.types import Command
from tests.compat.test_import import theirs

DOCS = Path(__file__).parents[2] / "docs"

SHOP = """
import os
from typing import TypedDict
from langgraph.graph import StateGraph
from langgraph.types import interrupt

class Refund(TypedDict):
    approved: bool

def pay():
    with open("ledger", "a") as ledger:
        ledger.write("paid\\n")

def review(state):
    return {"approved": interrupt("Refund?")}

def refund(state):
    pay()

def mail(state):
    if os.environ.get("MAIL") == "kills":
        os._exit(9)
    if os.environ.get("MAIL") == "down":
        raise ConnectionError("The mail server is down.")

builder = StateGraph(Refund).add_sequence([review, refund, mail]).set_entry_point("review")
"""
MOVED = (
    "from perdure.checkpoint import connect\nfrom perdure.durable import effect\n"
    + SHOP.replace("langgraph", "perdure").replace("def pay", "@effect(on_unknown='ask')\ndef pay")
    + "graph = builder.compile(connect('app.db'), name='refunds')"
)
EVALS = """
import os
from perdure.agents import Agent
from perdure.evals import trial_graph
from perdure.testing import ScriptedModel

PROMPT = "Name the team: billing for refunds."

def pretend(messages):
    if messages[-1].text == "invoice" and os.path.exists("dies"):
        os.remove("dies")
        os._exit(9)
    return "billing" if messages[-1].text in messages[0].text else "support"

def correct(outputs, reference_outputs):
    return outputs["output"] == reference_outputs["team"]

new = Agent(PROMPT, model=ScriptedModel([pretend] * 9))
trials = trial_graph(new, [correct], name="shared")
"""


def commands(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^perdure (.*)", text)]


def at(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def defined(source):
    exec(source, program := {})
    return program


def fail_at_mail(graph, thread_id, monkeypatch, command=Command):
    graph.invoke({"approved": False}, at(thread_id))
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setenv("MAIL", "down")
        graph.invoke(command(resume=True), at(thread_id))


def statuses(here, *db):
    return {one["thread_id"]: one["status"] for one in here("threads", "--json", *db).json}


@pytest.fixture
def left_behind(folder, monkeypatch):
    """LangGraph has paused one thread and failed another."""
    with theirs("checkpoints.sqlite") as saver:
        old = defined(SHOP)["builder"].compile(saver)
        old.invoke({"approved": False}, at("order-7"))
        fail_at_mail(old, "order-9", monkeypatch, TheirCommand)
    (folder / "app.py").write_text(MOVED)
    return old


def test_a_langgraph_app_moves_over_and_survives_a_crash(left_behind, here, perdure, folder):
    imports, works = commands("migrating.md")
    assert here(*imports, "--json").json["imported"] == 2
    answer = ("run", "app.py:graph", "--thread", "order-7", "--resume", "true", "--db", "app.db")
    assert perdure(*answer, env={**os.environ, "MAIL": "kills"}).code == 9
    assert here("retry", "order-9", "--db", "app.db").code == 0
    assert "Took up 2 runs." in here(*works, "--once").err
    assert statuses(here, "--db", "app.db") == {"order-7": "done", "order-9": "done"}
    assert (folder / "ledger").read_text() == "paid\n" * 2

    def check(source):
        builder, ledger = defined(source)["builder"], folder / "ledger"
        afresh = lambda: (ledger.write_text(""), builder)[1]  # noqa: E731
        return crash_everywhere(afresh, {"approved": False}, [True], observe=ledger.read_text)

    assert check(MOVED)
    with pytest.raises(CrashUnsafeError):
        check(SHOP.replace("langgraph", "perdure"))


def test_threads_that_came_without_their_graph_get_it_from_another_import(left_behind, here):
    source = ("--from", "checkpoints.sqlite", "--json")
    here("import", *source)
    refused = here("retry", "order-9")
    assert (refused.code, "Import it again" in refused.err) == (1, True)
    assert here("import", "app.py:graph", *source).json["updated"] == 2
    assert here("import", "app.py:graph", *source).json["unchanged"] == 2
    with theirs("checkpoints.sqlite") as saver:
        left_behind.builder.compile(saver).invoke(TheirCommand(resume=False), at("order-7"))
    assert here("import", *source).json["updated"] == 1
    assert [one["graph"] for one in here("threads", "--json").json] == ["refunds"] * 2


def test_a_worker_does_the_trials_of_its_own_edition_only(here, perdure, folder):
    (folder / "cases.csv").write_text(
        "inputs,outputs.team\nrefund,billing\ninvoice,billing\ncrash,support\n"
    )
    (program := folder / "evals.py").write_text(EVALS)
    named, work = ("--name", "shared", "--db", "evals.db"), commands("evals.md")[0]
    run = ("eval", "evals.py:new", "cases.csv", "-e", "evals.py:correct", "--concurrency", "1")
    (folder / "dies").touch()
    assert perdure(*run, *named).code == 9

    program.write_text(EVALS.replace("refunds", "refunds and invoices"))
    assert "Took up 0 runs." in here(*work, "--once").err
    refused = here(*run, *named)
    assert (refused.code, "a change in its target" in refused.err) == (2, True)

    program.write_text(EVALS)
    assert "Took up 2 runs." in here(*work, "--once").err
    shown = here("eval", *named, "--json").json
    assert (shown["ended"], shown["scores"]) == (3, {"correct": pytest.approx(2 / 3)})


def test_the_commands_of_the_on_call_guide(here, folder, monkeypatch):
    (folder / "app.py").write_text(MOVED)
    monkeypatch.setenv("PERDURE_DB", "app.db")
    with connect("app.db") as saver:
        graph = defined(MOVED)["builder"].compile(saver, name="refunds")
        for thread_id in ("order-7", "order-8", "order-9"):
            fail_at_mail(graph, thread_id, monkeypatch)
    listed, shown, *retries = (here(*words) for words in commands("operating.md"))
    assert listed.out.count("error") == 3
    assert "mail server is down" in shown.out and ": perdure retry order-7\n" in shown.out
    assert [done.out.split()[1] for done in retries] == ["1", "2", "2"]

    monkeypatch.setenv("MAIL", "down")
    here("worker", "app.py:graph", "--once", "--retry-errors", "5")
    assert "is tried again at" in here("show", "order-8").out
    assert here("cancel", "order-8", "--json").json["cancelled"]
    monkeypatch.delenv("MAIL")
    here("retry", "order-7", "order-9")
    here("worker", "app.py:graph", "--once")
    assert statuses(here) == {"order-7": "done", "order-8": "paused", "order-9": "done"}
    assert (folder / "ledger").read_text() == "paid\n" * 3
