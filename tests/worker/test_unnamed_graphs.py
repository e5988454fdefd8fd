"""A worker goes on with a thread of a graph without a name only if it is surely that graph's."""

import subprocess
import sys
import threading
from functools import partial

import pytest
from langchain_openai import ChatOpenAI

from perdure._plan.identity import identity_of
from perdure.agents import Agent, Workflow
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Retention, sleep, wait_for
from perdure.prebuilt import create_react_agent
from perdure.testing import FakeClock, ScriptedModel
from perdure.worker import Worker
from tests.support.graphs import THREAD, Log, chain


def waiting(word, _state):
    return {"log": [wait_for("go"), str(word)]}


class Clerk:
    def __init__(self, word):
        self.word = word

    def __call__(self, state):
        return waiting(self.word, state)


NODES = {
    "closure": lambda word: lambda state: waiting(word, state),
    "settings": lambda word: lambda state, given={"word": word}: waiting(given["word"], state),
    "partial": lambda word: partial(waiting, word),
    "object": Clerk,
    "secret": lambda api_key: lambda state: waiting(api_key, state),
    "client": lambda word: partial(waiting, threading.Thread(name=word)),
    "code": lambda word: eval(f"lambda state: waiting({word!r}, state)"),
}


def due(saver, node, **options):
    graph = chain(Log, work=node).compile(saver, **options)
    graph.invoke({"log": []}, THREAD)
    graph.signal(THREAD, "go", "went")
    return graph


@pytest.mark.parametrize("kind", NODES)
def test_a_graph_of_the_same_shape_leaves_the_thread_and_asks_for_a_name(kind):
    support = due(saver := InMemorySaver(), NODES[kind]("support"))
    admin = chain(Log, work=NODES[kind]("admin")).compile(saver)
    with pytest.raises(ValueError, match="Give each graph a name"):
        Worker(admin).run_once()
    with pytest.raises(ValueError, match="Give each graph a name"), Worker(admin):
        pass
    assert Worker(support).run_once() == 1
    assert "support" in support.get_state(THREAD).values["log"][1]


def test_one_worker_serves_two_graphs_that_it_can_tell_apart():
    due(saver := InMemorySaver(), Clerk("support"))
    admin, support = (chain(Log, work=Clerk(word)).compile(saver) for word in ("admin", "support"))
    assert Worker(admin, support).run_once() == 1
    assert support.get_state(THREAD).values["log"] == ["went", "support"]


@pytest.mark.parametrize(("word", "runs"), [("support", 1), ("admin", 0)])
def test_a_graph_that_is_given_a_name_keeps_its_threads_and_takes_no_others(word, runs):
    due(saver := InMemorySaver(), Clerk("support"))
    assert Worker(chain(Log, work=Clerk(word)).compile(saver, name=word)).run_once() == runs


def test_retention_spares_the_threads_of_another_graph_of_the_same_shape():
    with FakeClock() as clock:
        support = due(saver := InMemorySaver(), Clerk("support"))
        support.invoke(None, THREAD)
        clock.advance(days=2)
        for word, kept in (("admin", True), ("support", False)):
            graph = chain(Log, work=Clerk(word)).compile(saver)
            Worker(graph, retention=Retention(max_age=86400)).run_once()
            assert bool(support.get_state(THREAD).values) == kept


def remind() -> str:
    """Wait a day."""
    sleep(86400)
    return "A day has passed."


def script():
    return ScriptedModel([{"name": "remind", "args": {}}, "Hi."])


MAKERS = {
    "prebuilt": lambda text, db: create_react_agent(
        script(), [remind], prompt=text, checkpointer=db
    ),
    "agent": lambda text, db: Agent(text, model=script(), tools=[remind], db=db),
    "workflow": lambda text, db: (
        Workflow(db=db)
        .add_node("a", lambda _: remind() + text)
        .add_edge("__start__", "a")
        .add_edge("a", "__end__")
    ),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_other_instructions_neither_take_a_session_nor_strand_it_in_silence(kind):
    make = partial(MAKERS[kind], db=InMemorySaver())
    with FakeClock() as clock:
        if kind == "prebuilt":
            make("Support.").invoke({"messages": "Remind me."}, THREAD)
        else:
            make("Support.").run_sync("Remind me.")
        clock.advance(days=2)
        with pytest.raises(ValueError, match="Give each graph a name"):
            Worker(make("Operations.")).run_once()
        assert Worker(make("Support.")).run_once() == 1


def with_a_real_client(name="gpt-4o"):
    model = ChatOpenAI(model=name, api_key="none", base_url="http://127.0.0.1:9/v1")
    graphs = (
        create_react_agent(model, [remind], prompt="Hi"),
        Agent(model=model, tools=[remind]).graph,
    )
    return [identity_of(graph._plan)[0:3:2] for graph in graphs]


def test_an_agent_is_known_again_in_another_process():
    code = "from tests.worker.test_unnamed_graphs import *; print(with_a_real_client())"
    there = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert there.stdout.strip() == str(here := with_a_real_client()), there.stderr
    assert all(whole for _, whole in here)
    assert not set(here) & set(with_a_real_client("gpt-4.1"))


APP = """
import sys
from perdure.checkpoint import connect
from perdure.durable import wait_for
from perdure.graph import StateGraph
from perdure.worker import Worker

def work(state):
    return {"said": [wait_for("go"), WORD]}

graph = StateGraph(dict).add_node(work).set_entry_point("work").compile(connect("app.db"))
if __name__ == "__main__" and sys.argv[1] == "begin":
    graph.invoke({}, thread := {"configurable": {"thread_id": "t"}})
    graph.signal(thread, "go")
elif __name__ == "__main__":
    print(Worker(graph).run_once())
"""


@pytest.mark.parametrize(("file", "printed"), [("app.py", "1"), ("other.py", "")])
def test_an_edit_of_a_function_keeps_the_threads_of_its_file(tmp_path, file, printed):
    for name, word, command in (("app.py", "'old'", "begin"), (file, "'new'", "work")):
        (tmp_path / name).write_text(APP.replace("WORD", word))
        run = [sys.executable, name, command]
        done = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == printed
    assert ("Give each graph a name" in done.stderr) == (not printed)
