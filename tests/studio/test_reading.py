"""What Studio makes of a log, without a server or the graph's code."""

from contextlib import suppress

import pytest

from perdure import agents
from perdure._model.errors import UnknownCheckpointError
from perdure._threads.changes import changes_in
from perdure.checkpoint import connect
from perdure.durable import Budget
from perdure.func import entrypoint, task
from perdure.graph import START, MessagesState, StateGraph
from perdure.server.failures import OPERATOR, ErrorMask
from perdure.server.studio import overview, steps, threads, waterfall
from perdure.server.studio.overview import Overview
from perdure.server.studio.step_summaries import StepSummaries
from perdure.server.studio.threads import Card, Filter, ThreadRows
from perdure.server.studio.timeline import Timeline
from perdure.testing import FakeClock
from perdure.types import Command
from tests.studio import graphs
from tests.studio.conftest import Script

REFUND = {"messages": [("user", "I want a refund.")]}
ACCEPT = Command(resume=[{"type": "accept", "args": None}])
TELLER = ErrorMask.of_run(OPERATOR, "run")


@pytest.fixture(autouse=True)
def whole_pages(monkeypatch):
    monkeypatch.setattr(threads, "_SEARCH", 600)  # or a slow machine would cut one short


@pytest.fixture
def script():
    with connect(":memory:") as saver:
        yield Script(saver)


def timeline(script, thread, ns=""):
    return Timeline(script.saver._log, StepSummaries(script.saver._log), thread, ns)


def rows(script, thread):
    return timeline(script, thread).page(0, 100, None)["rows"]


def listed(script, after=None, **wanted):
    return ThreadRows(script.saver._log).page(
        lambda _: Card({}), lambda _: TELLER, Filter(**wanted), after
    )


def ids(page):
    return [one["thread_id"] for one in page["items"]]


def test_a_step_has_its_calls_answers_and_changes(saver):
    script = Script(saver)
    thread = script.run("support", REFUND)
    waiting = rows(script, thread)[-1]
    assert (waiting["source"], waiting["step"], waiting["nodes"]) == ("open", 5, [["tools", 1]])

    script.run("support", ACCEPT, thread)
    step = steps.step(
        timeline(script, thread), waiting["id"], TELLER
    )  # the link outlasts the pause
    assert (step["source"], step["step"], step["waited"]) == ("loop", 5, True)
    [tools] = step["tasks"]
    assert {(c["name"], c["kind"]) for c in tools["children"]} == {
        ("refund", "tool"),
        ("pay", "effect"),
    }
    assert [answer["answer"] for answer in tools["answers"]] == [ACCEPT.resume]
    [change] = step["changes"]
    assert (change["path"], change["after"]["content"]) == (["messages", 4], "Refunded 49.0")


def test_tokens_are_those_of_the_messages_and_cost_follows_a_budgets_prices(script):
    thread = script.run("support", REFUND, budget=Budget(prices={"gpt-4o": (1e6, 2e6)}))
    messages = script.state("support", thread).values["messages"]
    used = [message.usage_metadata for message in messages if message.type == "ai"]
    read, written = (sum(one[key] for one in used) for key in ("input_tokens", "output_tokens"))
    assert timeline(script, thread).path(None)["usage"] == {
        "calls": 2,
        "input": read,
        "output": written,
        "cost": read + 2 * written,
        "models": ["gpt-4o"],
    }


def test_the_path_has_only_the_edges_that_were_taken(script):
    path = timeline(script, script.run("research", {"topic": "tides"})).path(None)
    assert dict(path["visits"]) == {"__start__": 1, "plan": 1, "search": 2, "write": 1}
    assert path["edges"] == [
        ["__start__", "plan"],
        ["plan", "search"],
        ["search", "write"],
        ["write", "__end__"],
    ]


def test_sent_tasks_are_told_apart_by_the_start_of_their_argument(script):
    thread = script.run("deed", {"hold": "x" * 10_000})
    ann, ben = (
        task["sent"] for task in steps.step(timeline(script, thread), None, TELLER)["tasks"]
    )
    assert ("'who': 'Ann'" in ann, "'who': 'Ben'" in ben, len(ann) < 200) == (True, True, True)


def test_branches_leave_where_they_were_forked_and_get_lanes_of_their_own(script):
    thread = script.run("counter", {"n": 0, "until": 3})
    first = rows(script, thread)
    for row in (first[2], first[1]):
        script.run("counter", None, thread, {"configurable": {"checkpoint_id": row["id"]}})
    branches = timeline(script, thread).page(0, 1, None)["branches"]
    assert [(one["parent"], one["leaves_at"]) for one in branches] == [(None, 0), (0, 2), (0, 1)]
    assert {one["lane"] for one in branches} == {0, 1, 2}
    compared = steps.compare(timeline(script, thread), first[3]["id"], branches[1]["tip"])
    assert compared["parted"]["id"] == first[2]["id"]
    assert compared["changes"] == [{"path": ["n"], "change": "changed", "before": 2, "after": 3}]


def test_a_finished_thread_has_no_open_step_under_any_durability(script, durability):
    thread = script.run("support", REFUND, durability=durability)
    script.run("support", ACCEPT, thread, durability=durability)
    for row in rows(script, thread):
        step = steps.step(timeline(script, thread), row["id"], TELLER)
        assert step["source"] != "open"
        assert [(t["name"], t["status"]) for t in step["tasks"]] in (
            [],
            [(name, "done") for name, _ in row["nodes"]],
        )


def test_an_entrypoints_tasks_are_its_children(script):
    @task
    def double(n):
        return 2 * n

    @entrypoint(checkpointer=script.saver)
    def main(n):
        return double(n).result() + 1

    main.invoke(3, {"configurable": {"thread_id": "t"}})
    step = steps.step(timeline(script, "t"), None, TELLER)
    assert step["values"] == 7
    assert [(c["name"], c["result"]) for c in step["tasks"][0]["children"]] == [("double", 6)]
    assert timeline(script, "t").path(None)["edges"] == [["__start__", "main"], ["main", "__end__"]]
    with pytest.raises(UnknownCheckpointError, match="no steps here"):
        steps.step(timeline(script, "t", "elsewhere"), None, TELLER)


def test_a_damaged_row_spoils_neither_the_list_nor_the_timeline(tmp_path):
    with connect(tmp_path / "t.db") as saver:
        thread = Script(saver).run("counter", {"n": 0, "until": 2})
        saver.conn.execute(
            "UPDATE perdure_checkpoints SET body = x'00' "
            "WHERE id = (SELECT max(id) FROM perdure_checkpoints)"
        )
    with connect(tmp_path / "t.db") as saver:
        script = Script(saver)
        [row] = listed(script)["items"]
        assert row["stuck"] == "damaged"
        assert str(tmp_path) not in row["damage"]
        *sound, damaged = rows(script, thread)
        assert damaged["source"] == "damaged"
        assert steps.step(timeline(script, thread), sound[-1]["id"], TELLER)["values"]["n"] == 1


def test_threads_are_filtered(script):
    done = script.run("counter", {"n": 0, "until": 1}, config={"metadata": {"tier": 2}})
    failed = script.run("research", {"topic": "outage"}, user_id="ada")
    with FakeClock() as clock:
        overdue = script.run("waits", {"kind": "sleep", "given": 60})
        assert ids(listed(script, status="stuck")) == []
        clock.advance(3600)
        assert ids(listed(script, status="stuck")) == [overdue]
    assert ids(listed(script, status="error")) == ids(listed(script, user="ada")) == [failed]
    assert ids(listed(script, graph="counter")) == ids(listed(script, text="COUNT")) == [done]
    for metadata, found in [("tier=2", [done]), ("tier", [done]), ("tier=3", [])]:
        assert ids(listed(script, metadata=metadata)) == found


@pytest.mark.parametrize("patience", [60, -1])
def test_pages_hold_every_thread_once_however_slow_the_search(script, monkeypatch, patience):
    monkeypatch.setattr(threads, "PAGE", 3)
    monkeypatch.setattr(threads, "_SEARCH", patience)
    made = [script.run("counter", {"n": 0, "until": 1}) for _ in range(8)]
    page = listed(script)
    found = ids(page)
    while page["after"]:
        found += ids(page := listed(script, page["after"]))
    assert found == made[::-1]


def usage(script, thread):
    return timeline(script, thread).path(None)["usage"]


def priced(price):
    return Budget(prices={"gpt-4o": (price, price)})


@pytest.mark.parametrize("checkpointer", [None, False])
def test_an_agent_in_a_subgraph_counts_once_at_its_own_prices(script, checkpointer):
    agent, results = agents.Agent(model=graphs.Model(["Hi."]), budget=priced(1e6)), []
    inner = StateGraph(MessagesState).add_edge(START, "ask")
    inner.add_node("ask", lambda state: results.append(agent.run_sync("Hello?")))
    outer = StateGraph(MessagesState).add_node("inner", inner.compile(checkpointer=checkpointer))
    config = {"configurable": {"thread_id": "t"}}
    outer.add_edge(START, "inner").compile(script.saver).invoke({"messages": []}, config)
    found, told = usage(script, "t"), results[0].usage
    assert (found["calls"], found["cost"]) == (1, told.input_tokens + told.output_tokens)


def test_a_later_turns_prices_leave_the_cost_of_an_earlier_alone(script):
    thread = script.run("support", {"messages": "Hello"}, budget=priced(1e6))
    first = usage(script, thread)
    script.run("support", {"messages": "Hello"}, thread, budget=priced(0))
    assert (usage(script, thread)["calls"], usage(script, thread)["cost"]) == (2, first["cost"])
    assert first["cost"] == first["input"] + first["output"]


@pytest.mark.parametrize("ends", [graphs.register, lambda state: graphs.interrupt("?")])
def test_the_calls_of_a_step_that_never_closed_count_once_even_after_an_edit(script, ends):
    def ask(state):
        graphs.Model(["Hi."]).invoke("Hello?")

    builder = StateGraph(graphs.Wait).add_node(ask).add_node("stop", lambda s: ask(s) or ends(s))
    graph = builder.add_edge(START, "ask").add_edge(START, "stop").compile(script.saver)
    config = {"configurable": {"thread_id": "t"}}
    with suppress(ConnectionError):
        graph.invoke({}, config)
    assert usage(script, "t")["calls"] == rows(script, "t")[-1]["usage"]["calls"] == 2
    graph.update_state(config, {"kind": "edited"}, START)
    with suppress(ConnectionError):
        graph.invoke(None, config)
    assert usage(script, "t")["calls"] == 3


def test_the_list_has_the_step_and_the_node_that_the_timeline_ends_on(script):
    thread = script.run("mixed", {"given": ["asks", "falls", "finishes"]})
    [row] = listed(script)["items"]
    assert (row["step"], row["halted_in"]) == (rows(script, thread)[-1]["step"], ["falls"])


def test_metadata_is_found_wherever_a_run_left_it(script):
    given = {"city": "Paris, France", "vip": True}
    paused = script.run("waits", {"kind": "twice"}, config={"metadata": given})
    script.run("waits", Command(resume=1), paused)
    script.graph("waits").update_state({"configurable": {"thread_id": paused}}, {"got": 1})
    agent = agents.Agent(model=graphs.Model(["Hi."]), db=script.saver, name="greeter")
    session = agent.run_sync("Hello?", metadata={"city": "Paris"}).session_id
    for metadata, found in [
        ("city=Paris, France", [paused]),
        ("vip=true, city=Paris, France,", [paused]),
        ("city=Paris", [session]),
        ("city", [session, paused]),
        ("city=Paris, vip", []),
    ]:
        assert (metadata, ids(listed(script, metadata=metadata))) == (metadata, found)


@pytest.mark.parametrize("items", [["same"] * 300, [n % 3 for n in range(3000)]])
def test_an_item_put_into_a_long_list_is_one_change(items):
    for at in (0, 150):
        [change] = changes_in([], items, [*items[:at], "new", *items[at:]])
        assert change == {"path": [at], "change": "added", "after": "new"}


def test_the_overview_counts_runs_failures_and_cost_by_graph_and_time(saver, monkeypatch):
    if saver._log.tables.database is None:
        pytest.skip("Studio opens databases")
    monkeypatch.setattr(overview, "_READING", 600)
    script = Script(saver)
    with FakeClock() as clock:
        chat = script.run("support", {"messages": "Hello"}, budget=priced(1e6))
        script.run("research", {"topic": "outage"})
        waiting = script.run("waits", {"kind": "question", "given": "Go?"})
        clock.advance(2 * 3600)
        script.run("support", REFUND, chat, budget=priced(1e6))
        script.run("waits", Command(resume=True), waiting)
        found = Overview(saver._log).of("day", 0, None)
    series = {graph["name"]: graph for graph in found["graphs"]}
    assert [bar["runs"] for bar in series["support"]["bars"]][-4:] == [0, 1, 0, 1]
    assert [bar["failures"] for bar in found["all"]["bars"]][-4:] == [0, 1, 0, 0]
    assert series["support"]["total"]["cost"] == usage(script, chat)["cost"]
    assert series["waits"]["total"]["p95"] < 3600  # its pause is no latency
    assert (series["research"]["total"]["median"], found["all"]["total"]["runs"]) == (None, 4)


@pytest.mark.parametrize("reading", [600, -1])
def test_a_sample_stands_for_all_of_a_graphs_threads(script, monkeypatch, reading):
    monkeypatch.setattr(overview, "SAMPLE", 10)
    monkeypatch.setattr(overview, "_READING", reading)
    for _ in range(40):
        script.run("counter", {"n": 0, "until": 1})
    found = Overview(script.saver._log).of("month", 0, None)
    assert (found["all"]["total"]["runs"], found["reading"]) == (40, reading < 0)
    assert found["read"] in (range(1) if reading < 0 else range(5, 16))


def test_a_runs_waterfall_has_its_steps_and_calls_with_what_each_was_sent(saver):
    script = Script(saver)
    thread = script.run("teller", {"prompt": "Pay the rent."})
    first = rows(script, thread)[1]["id"]
    for given in (Command(resume=True), {"prompt": "Again."}):
        script.run("teller", given, thread)
    found = waterfall.of_run(timeline(script, thread), first)
    calls = [span for span in found["spans"] if span["kind"] != "step"]
    assert [(span["kind"], span["name"]) for span in calls] == [
        ("model", "gpt-4o"),
        ("tool", "wire"),
        ("model", "gpt-4o"),
    ]
    assert (found["recorded"], found["cut"]) == (True, False)
    assert sorted(calls, key=lambda span: span["at"]) == calls
    last = waterfall.call(timeline(script, thread), calls[-1]["checkpoint"], calls[-1]["number"])
    assert [one["content"] for one in last["messages"]] == ["Help.", "Pay the rent.", "", "Wired 5"]
    assert last["reply"]["content"] == "Done."


def test_a_waterfall_has_the_steps_of_subgraphs_as_far_as_there_is_room(script, monkeypatch):
    thread = script.run("research", {"topic": "tides"})
    found = waterfall.of_run(timeline(script, thread), None)
    assert [(span["nodes"][0][0], span["depth"]) for span in found["spans"]] == [
        *((node, 0) for node in (START, "plan", "search", "write")),
        *((node, 1) for node in (START, "outline", "polish")),
    ]
    monkeypatch.setattr(waterfall, "MAX_STEPS", 5)
    cut = waterfall.of_run(timeline(script, thread), None)
    assert (len(cut["spans"]), cut["cut"], found["cut"], cut["recorded"]) == (5, True, False, False)


def test_an_agents_tool_that_raised_has_failed(script):
    def explode() -> str:
        """Fail."""
        raise ValueError("the fuse blew")

    model = graphs.ScriptedModel([{"name": "explode"}, "Sorry."])
    thread = agents.Agent(model=model, tools=[explode], db=script.saver).run_sync("Go").session_id
    [row] = (row for row in rows(script, thread) if row["nodes"] == [["tools", 1]])
    [call] = steps.step(timeline(script, thread), row["id"], TELLER)["tasks"][0]["children"]
    assert (call["status"], "ValueError" in call["error"]["summary"]) == ("error", True)
