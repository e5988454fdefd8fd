"""`perdure worker TARGET` beside `perdure serve TARGET`, and scripts beside both."""

import asyncio
from typing import TypedDict

import pytest

from perdure._project.graphs import Served
from perdure._project.project import Project
from perdure._threads.submitting import submit
from perdure.checkpoint import connect
from perdure.durable import wait_for
from perdure.graph import START, StateGraph
from perdure.server import views
from perdure.server.backend import Backend
from perdure.server.tables.assistants import id_of_graph
from perdure.types import interrupt
from perdure.worker import Worker
from tests.cli.conftest import folder, here  # noqa: F401
from tests.server.servers import Process, Server, until
from tests.server.test_crash_points import work

# ruff: noqa: F811 (the fixture `here`)


class State(TypedDict, total=False):
    answer: str
    sent: str


def ask(_):
    return {"answer": interrupt("?")}


def listen(_):
    return {"sent": wait_for("go")}


graph = StateGraph(State).add_sequence([ask, listen]).add_edge(START, "ask").compile()
other = StateGraph(State).add_node(listen).add_edge(START, "listen").compile()
GRAPH, OTHER = f"{__name__}:graph", f"{__name__}:other"
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def backend(tmp_path):
    with connect(tmp_path / "t.db") as saver:
        yield Backend(saver, Project({"graph": Served("graph", graph)}))


def queue(backend, **order):
    backend.catalog.create(backend.new_thread("t", None, {}))
    draft = backend.draft(backend.assistants.get(id_of_graph("graph")), order, "t")
    submit(backend.log, [draft])


def statuses(backend):
    return [run.status for run in backend.queue.after("t", 0)]


@pytest.mark.parametrize("db", ["temporal"], indirect=True)
@pytest.mark.slow
def test_a_worker_takes_the_runs_and_crons_of_a_server_that_starts_later(db):
    targets = ("shop=agents.py:steps", "agents.py:made")
    with Process("worker", *targets, "--db", db), Server(db, *targets, "--no-worker") as api:
        client = api.sdk()
        assert client.runs.wait(None, "shop", input={})["log"] == ["first", "act"]
        assert client.runs.wait(None, "made", input={})["log"]
        thread = client.threads.create()["thread_id"]
        client.crons.create_for_thread(thread, "shop", schedule="* * * * * *", input={})
        until(lambda: client.runs.list(thread, status="success"))


@pytest.mark.parametrize(
    ("targets", "offered", "taken"),
    [
        ([GRAPH], True, True),
        ([GRAPH, f"graph={OTHER}"], True, True),
        ([f"graph={OTHER}"], True, False),
        ([GRAPH], False, False),
    ],
)
def test_it_takes_only_runs_of_the_very_graph(backend, here, tmp_path, targets, offered, taken):
    backend.offer_runs(offered)
    queue(backend, input={})
    said = here("worker", *targets, "--once", "--db", str(tmp_path / "t.db")).err
    assert statuses(backend) == ["success" if taken else "pending"]
    assert ("left to others" in said) != taken


def test_without_a_server_it_adds_none_of_the_servers_tables(here, tmp_path):
    assert here("worker", GRAPH, "--once", "--db", str(tmp_path / "t.db")).code == 0
    with connect(tmp_path / "t.db") as saver:
        assert not saver._database.tables() & {"perdure_runs", "perdure_graphs"}


@pytest.mark.parametrize("woken_by", ["plain worker", "server"])
def test_a_scripts_thread_that_the_server_answered_is_woken_by_either(backend, woken_by):
    own = graph.copy({"checkpointer": backend.saver})
    own.invoke({}, THREAD)
    queue(backend, command={"resume": "yes"})
    asyncio.run(work(backend))
    own.signal(THREAD, "go", "sent")
    assert (backend.worker() if woken_by == "server" else Worker(own)).run_once() == 1
    assert own.get_state(THREAD).values == {"answer": "yes", "sent": "sent"}
    assert statuses(backend) == ["success"] * (2 if woken_by == "server" else 1)


@pytest.mark.anyio
async def test_an_edit_through_the_server_keeps_a_scripts_label(backend):
    await graph.copy({"checkpointer": backend.saver}).ainvoke({}, THREAD)
    async with views.opened(backend, backend.catalog.get("t"), None, "threads.update", {}) as view:
        await view.graph.aupdate_state(THREAD, {"answer": "edited"}, "ask")
    assert backend.log.thread("t").graph == graph._plan.label != "graph"


def test_check_sees_the_threads_that_the_server_began(backend, here, tmp_path):
    queue(backend, input={})
    asyncio.run(work(backend))
    flags = ("--db", str(tmp_path / "t.db"))
    assert "Checked 1 unfinished" in here("check", GRAPH, *flags).out
    assert here("check", f"graph={OTHER}", *flags).code == 1
