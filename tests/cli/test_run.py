import json
import os
import runpy
import signal

import pytest

from perdure.checkpoint import connect
from tests.cli.conftest import REFUND, finish

NEW = ("--thread", "t", "--input", "{}")


def test_the_example_pauses_is_killed_and_resumes_in_separate_processes(
    perdure, start, here, folder
):
    run = ("run", REFUND, "--thread", "t")
    paused = perdure(*run, "--input", "-", "--json", stdin='{"order": "B-7"}'.encode("utf-16"))
    assert (paused.code, paused.json["status"]) == (0, "paused")
    assert paused.json["interrupts"][0]["value"] == "Refund $12.50 for order B-7?"

    doomed = start(*run, "--resume", "true", env={**os.environ, "REFUND_MAIL_SECONDS": "600"})
    assert b"kill -9" in doomed.stdout.readline()
    assert here("show", "t", "--json").json["status"] == "running"
    rival = perdure(*run, "--json")
    assert rival.code == 1
    assert rival.json["error"]["summary"].startswith("ThreadBusyError")
    doomed.kill()
    doomed.wait()
    crashed = here("show", "t", "--json").json
    assert (crashed["status"], crashed["next"]) == ("crashed", ["notify"])

    done = perdure(*run, "--json")
    assert (done.code, done.json["status"], done.json["values"]["notified"]) == (0, "done", True)
    assert (folder / "refund-ledger.txt").read_text() == "look_up B-7\npay B-7 12.50\nnotify B-7\n"


@pytest.mark.parametrize("target", ["app.py:builder", "app:builder", "./app.py:own_saver"])
def test_a_target_runs_on_the_database(here, target):
    done = here("run", target, *NEW)
    assert (done.code, done.out) == (0, 'Thread t: done\n  log: ["hello"]\n')
    assert '✓ greet  {log: ["hello"]}' in done.err
    assert here("show", "t", "--json").json["values"] == {"log": ["hello"]}


def test_an_entrypoint_pauses_and_returns_its_result(here):
    here("run", "app:flow", "--thread", "t", "--input", "21")
    tasks = here("show", "t", "--json").json["tasks"]
    assert [(t["name"], t["status"], t["result"]) for t in tasks] == [
        ("flow", "paused", None),
        ("double", "done", 42),
    ]
    done = here("run", "app:flow", "--thread", "t", "--resume", "null", "--json")
    assert done.json["values"] == here("show", "t", "--json").json["values"] == [42, None]
    assert "double" not in done.err


def test_an_async_node_in_a_subgraph_picks_the_async_driver(here):
    assert here("run", "app:nested_async", *NEW, "--json").json["status"] == "paused"
    done = here("run", "app:nested_async", "--thread", "t", "--resume", "1", "--json")
    assert done.json["values"]["log"][-1] == 1
    assert "it is async" in here("run", "app:nested_async", *NEW, "--sync").err


@pytest.mark.parametrize("node", ["RunnableLambda(work) | dict", "ToolNode([tool(work)])"])
def test_a_runnable_with_no_sync_form_picks_the_async_driver(here, folder, node):
    (folder / "wrapped.py").write_text(f"""
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from perdure.graph import MessagesState, StateGraph
from perdure.prebuilt import ToolNode

async def work(messages: str):
    "Work."
    return {{"messages": "worked"}}

graph = StateGraph(MessagesState).add_node("work", {node}).set_entry_point("work")
""")
    call = {"name": "work", "args": {"messages": ""}, "id": "1"}
    given = {"messages": [{"role": "ai", "content": "", "tool_calls": [call]}]}
    done = here("run", "wrapped.py:graph", "--input", json.dumps(given), "--json")
    assert done.code == 0, done.err
    assert "worked" in done.json["values"]["messages"][-1]["content"]


def test_a_breakpoint_continues_and_a_sync_node_stays_on_the_main_thread(here):
    paused = here("run", "app:stopping", *NEW, "--db", "my runs.db")
    assert "To continue: perdure run app:stopping --thread t --db 'my runs.db'\n" in paused.err
    done = here("run", "app:stopping", "--thread", "t", "--db", "my runs.db", "--json")
    assert done.json["values"]["value"] == 7


def test_values_follow_the_output_schema(here):
    done = here("run", "app:filtered", "--input", '{"value": 1, "valeu": 2}', "--json", "-q")
    assert done.json["values"] == {"log": ["hello"]}
    assert done.err == "Warning: the graph takes no input 'valeu'. Did you mean 'value'?\n"


def test_progress_leaves_out_the_bookkeeping_of_workflows_and_agents(here, folder):
    (folder / "ours.py").write_text("""
from perdure.agents import START, Agent, Workflow
from perdure.testing import ScriptedModel

flow = Workflow("loud").add_node("shout", str.upper).add_edge(START, "shout")
agent = Agent(model=ScriptedModel(["Hi."]))
""")
    assert here("run", "ours:flow", "--input", '"a"').err.endswith(' "A"\n')
    said = here("run", "ours:agent", "--input", '{"prompt": "Hello"}').err
    assert "ai: Hi." in said and "model_usage" not in said and "run_context" not in said


def test_context_reaches_the_nodes(here):
    done = here("run", "app:with_context", *NEW, "--context", '{"id": "A"}', "--json")
    assert done.json["values"]["value"] == "A"


def test_several_questions_are_answered_by_id(here):
    run = ("run", "app:two_questions", "--thread", "t", "--json")
    first, second = (one["id"] for one in here(*run, "--input", "{}").json["interrupts"])
    for answer, cause in [
        ("true", "Say which each answer is for"),
        (json.dumps({"0" * 32: 1}), "No open question has the id"),
        (json.dumps({second: 5}), "The answer does not fit"),
    ]:
        refused = here(*run, "--resume", answer)
        assert (refused.code, refused.out) == (2, "")
        assert cause in refused.err
    done = here(*run, "--resume", json.dumps({first: 1, second: "b"}))
    assert done.json["values"]["log"] == [1, "b", "hello"]
    assert "greet  recorded earlier" in done.err
    assert "the answer is not used" in here(*run, "--resume", "1").err


def test_a_failed_run_exits_1_with_the_users_frames_and_can_continue(here, folder):
    failed = here("run", "app:failing", *NEW, "--json")
    assert (failed.code, failed.json["status"], failed.json["next"]) == (1, "error", ["fail"])
    assert failed.json["error"]["summary"].startswith("ValueError: not yet")
    assert "in fail\n" in failed.err
    assert "_drive" not in failed.err
    (folder / "fixed").touch()
    done = here("run", "app:failing", "--thread", "t", "--json")
    assert (done.code, done.json["values"]) == (0, {"log": ["hello"]})


def test_another_graphs_thread_is_pointed_out_and_not_reported_as_failed(here):
    here("run", "mine=app:make_asking", *NEW)
    refused = here("run", "app:builder", "--thread", "t", "--resume", "1")
    assert (refused.code, refused.out) == (1, "")
    assert "another graph, 'mine'" in refused.err and "\nGraphChangedError: " in refused.err


def test_a_node_that_exits_is_a_failure(here):
    failed = here("run", "app:exiting", *NEW, "--json")
    assert (failed.code, failed.json["status"]) == (1, "error")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["app:builder"], "Give --input"),
        (["app:builder", "--resume", "1"], "--thread"),
        (["app:builder", *NEW, "--resume", "1"], "not both"),
        (["app:builder", "--input", "null"], "--input is null"),
        (["app:builder", "--input", '{"a": }'], "line 1, column 7"),
        (["app:builder", "--input", "@absent.json"], "No such file"),
        (["app:builder", "--input", "{}", "--thread", ""], "--thread is empty"),
        (["app:builder", "--input", "{}", "--thread", "x" * 600], "the limit is 512"),
        (["app:builder", "--thread", "t"], "no database"),
        (["app:builder", *NEW, "--db", "app.py"], "not an SQLite file"),
        (["app:builder", *NEW, "--db", "."], "is a folder"),
        (["app:builder", *NEW, "--db", "ftp://x"], "ftp://"),
        (["app:builder", *NEW, "--jsno"], "--json"),
        (["app.py", *NEW], "Its graphs: flow, builder"),
        (["app.py:biulder", *NEW], "has no 'biulder'"),
        (["app.py:NASTY", *NEW], "of type str"),
        (["app.py:State", *NEW], "is a class"),
        (["app:builder", *NEW, "--db", "host=h password=sesame"], "no URL"),
        (["app:builder", *NEW, "--db", "postgresql:/u:sesame@h/d"], "no URL"),
        (["app:builder", *NEW, "--db", "u:sesame@h/d"], "no URL"),
        (["app.py:unfinished", *NEW], "does not compile"),
        (["apq.py:builder", *NEW], "Did you mean 'app.py'?"),
        (["apq:builder", *NEW], "No module named 'apq'"),
        ([":builder", *NEW], "names no file or module"),
    ],
)
def test_wrong_usage_exits_2_with_the_cause_and_stores_nothing(here, folder, arguments, cause):
    refused = here("run", *arguments)
    assert (refused.code, refused.out) == (2, "")
    assert cause in refused.err
    assert "Traceback" not in refused.err and "sesame" not in refused.err
    assert not (folder / ".perdure").exists()


def test_input_that_the_graph_refuses_and_an_unknown_thread_exit_2(here):
    refused = here("run", "app:builder", "--thread", "t", "--input", "[1]")
    assert refused.code == 2
    assert "The input is a list" in refused.err
    unknown = here("run", "app:builder", "--thread", "t", "--resume", "1")
    assert unknown.code == 2
    assert "no thread 't'" in unknown.err


@pytest.mark.parametrize("source", ["\n1 / 0", "\ndef (", "\nimport absent", "\nraise SystemExit"])
def test_a_target_that_fails_to_import_names_the_line(here, folder, source):
    (folder / "broken.py").write_text(source)
    refused = here("run", "broken.py:graph", *NEW)
    assert refused.code == 2
    assert refused.err.endswith("broken.py, line 2)\n")


@pytest.mark.parametrize("path", ["json.py", "my-graph.v2.py", "a b/g.py", "src/shop/flows/g.py"])
def test_a_file_loads_whatever_its_name_and_place(here, folder, path):
    file = folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    (file.parent / "sibling.py").write_text("from app import builder")
    if packaged := "shop" in path:
        (file.parent / "__init__.py").touch()
        (file.parent.parent / "__init__.py").touch()
    file.write_text(f"from {'.' * packaged}sibling import builder")
    assert here("run", f"{path}:builder", *NEW).code == 0


def test_json_is_alone_on_stdout_whatever_the_graph_holds_or_prints(perdure):
    done = perdure("run", "app:noisy", *NEW, "--json")
    assert done.json["values"]["value"][:5] == [
        "NaN",
        {"__type__": "bytes", "base64": "/w=="},
        [1, 2],
        {"[1, 2]": "\\ud800"},
        {"__type__": "app:Order", "id": "A"},
    ]
    assert done.err.count("from ") == 4
    assert perdure("show", "t", "--json").json["values"] == done.json["values"]


@pytest.mark.parametrize("target", ["slow_alone", "slow_parallel", "slow_on_loop", "slow_off_loop"])
def test_ctrl_c_leaves_a_resumable_thread(start, here, folder, target):
    process = interrupted(start, target)
    if target in ("slow_parallel", "slow_off_loop"):  # a node on a thread is waited for
        (folder / "released").touch()
    stopped = finish(process)
    (folder / "released").touch()
    assert (stopped.code, stopped.json["status"]) == (130, "paused")
    assert "Traceback" not in stopped.err
    assert here("threads", "--status", "paused", "--json").json[0]["thread_id"] == "t"
    done = here("run", f"app:{target}", "--thread", "t")
    assert done.out.endswith('Thread t: done\n  log: ["hello", "slow"]\n')


def test_a_second_ctrl_c_does_not_wait_for_running_tasks(start, here):
    process = interrupted(start, "slow_parallel")
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
    assert here("show", "t", "--json").json["status"] == "crashed"


def interrupted(start, target):
    process = start("run", f"app:{target}", *NEW, "--json")
    said = b""
    while not (b"held" in said and b"greet" in said):  # only the slow node is left
        said += (line := process.stderr.readline())
        assert line, said
    process.send_signal(signal.SIGINT)
    assert any(b"Stopping" in line for line in process.stderr)
    return process


def test_a_thread_goes_on_under_the_max_concurrency_of_its_last_call(here, folder):
    (folder / "limited.py").write_text(
        "from perdure.graph import StateGraph\n"
        "def limit(_, config):\n"
        "    return {'limit': config['max_concurrency']}\n"
        "builder = StateGraph(dict).add_node(limit).set_entry_point('limit')\n"
    )
    with connect("t.db") as saver:
        graph = runpy.run_path("limited.py")["builder"].compile(saver)
        graph.invoke({}, {"thread_id": "t", "max_concurrency": 3}, interrupt_before=["limit"])
    done = here("run", "limited.py:builder", "--thread", "t", "--db", "t.db", "--json")
    assert done.json["values"] == {"limit": 3}
