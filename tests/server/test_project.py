"""Reading langgraph.json."""

import json
import subprocess
import sys

import pytest

from tests.server.servers import Server, until

GRAPH = """
import os
from langgraph.graph import START, StateGraph
from helpers import WORD

graph = StateGraph(dict).add_node("say", lambda _: {"said": [WORD, os.environ.get("GREETING")]})
graph.add_edge(START, "say")

def embed(texts):
    return [[text.count("a"), text.count("b")] for text in texts]
"""
APP = """
from contextlib import asynccontextmanager
from fastapi import FastAPI, Request

@asynccontextmanager
async def lifespan(app):
    yield {"word": "started"}

app = FastAPI(lifespan=lifespan)

@app.get("/own")
def own(request: Request):
    return request.state.word
"""
BASE = {"dependencies": [".", "./lib", "requests"], "graphs": {"agent": "./my agent.py:graph"}}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "helpers.py").write_text("WORD = 'one'\n")
    (tmp_path / "my agent.py").write_text(GRAPH)
    (tmp_path / "web.py").write_text(APP)
    (tmp_path / "langgraph.json").write_text(json.dumps(BASE))
    return tmp_path


def read_each(folder, files):
    """What reading each file gives, in a process that cannot import FastAPI."""
    script = """
import sys
sys.modules["fastapi"] = sys.modules["starlette"] = None
from perdure._project.errors import UsageError
from perdure._project import project
from perdure.server import hosting, backend, webhooks, expiry, schedules
for file in sys.argv[1:]:
    try:
        print(project.read(file).notes)
    except UsageError as error:
        print(error)
"""
    command = [sys.executable, "-X", "utf8", "-c", script, *files]
    ran = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert not ran.returncode, ran.stderr
    return ran.stdout.splitlines()


def test_the_file_reads_the_same_however_it_was_saved(folder):
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]
    for name in encodings:
        config = {**BASE, "graphs": {"agent": ".\\my agent.py:graph"}}
        (folder / f"{name}.json").write_text(json.dumps(config, indent=2), name, newline="\r\n")
    assert read_each(folder, [f"{name}.json" for name in encodings]) == ["[]"] * 4


def test_what_cannot_be_honoured_is_said(folder):
    (folder / "half.py").write_text("from langgraph_sdk import Auth\nauth = Auth()\n")
    cases = [
        ({"auth": {"path": "./missing.py:auth"}}, "nothing is served: There is no file"),
        ({"auth": {"path": "./half.py:auth"}}, "no @auth.authenticate"),
        ({"auth": {"path": "./my agent.py:graph"}}, "not a langgraph_sdk.Auth"),
        ({"auth": {}}, 'no "path"'),
        ({"auth": "./half.py:auth"}, "Expected `object`, got `str` - at `$.auth`"),
        ({"Auth": {"path": "./half.py:auth"}}, "bears on security"),
        ({"http": {"disable_store": True}}, "bears on security"),
        ({"http": {"configurable_headers": {"exludes": ["x-*"]}}}, "bears on security"),
        ({"http": {"mount_prefix": "api"}}, "must be a path such as"),
        ({"http": {"mount_prefix": "/a/../{b}"}}, "must be a path such as"),
        ({"http": {"mount_prefix": "/", "configurable_headers": {"includes": ["x-*"]}}}, "[]"),
        ({"ui": {"agent": "ui.tsx"}}, "does not honour 'ui'"),
        ({"graphs": {"agent": "./agent.ts:graph"}}, "only Python"),
        ({"graphs": {"agent": "./my agent.py:WORD"}}, "neither a graph nor a function"),
        ({"graphs": {}}, "names no graph"),
        ({"store": {"ttl": {"default_ttl": "1h"}}}, "got `str` - at `$.store.ttl.default_ttl`"),
        ({"checkpointer": {"ttl": {"default_ttl": -1}}}, ">= 0.0 - at `$.checkpointer.ttl.def"),
        ({"store": {"ttl": {"sweep_interval_minutes": -1}}}, ">= 0.0 - at `$.store.ttl.sweep"),
        ({"http": {"cors": {"allow_origin_regex": "*.a.com"}}}, "is no regular expression"),
        ({"auth": {"path": "./my agent.py:auth"}}, "has no 'auth'. Known names"),
        ({"checkpointer": {"ttl": {"strategy": "keep"}}}, "`$.checkpointer.ttl.strategy`"),
        ({"checkpointer": {"path": "./saver.py:make"}}, "Remove the key, and name"),
        ({"checkpointer": {"backend": "mongo"}}, "'checkpointer.backend' asks for storage"),
        ({"store": {"path": "./store.py:make"}}, "'store.path' asks for storage"),
        ({"checkpointer": {"backend": "default"}}, "[]"),
        ({"python_version": "3.12", "env": {"GREETING": 1}, "store": None}, "[]"),
    ]
    for n, (change, _) in enumerate(cases):
        (folder / f"{n}.json").write_text(json.dumps(BASE | change))
    said = read_each(folder, [f"{n}.json" for n in range(len(cases))])
    assert [line for line, (_, part) in zip(said, cases, strict=True) if part not in line] == []


SAYING = """
from langgraph.graph import START, StateGraph
def saying(value):
    return StateGraph(dict).add_node("say", lambda _: {"said": value}).add_edge(START, "say")
"""


def what_each_says(folder, files, graphs, dependencies=(".",)):
    for name, text in {**files, "saying.py": SAYING}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("from saying import saying\n" * (name != "saying.py") + text)
    project = {"dependencies": dependencies, "graphs": {graph: graph for graph in graphs}}
    (folder / "langgraph.json").write_text(json.dumps(project))
    script = """
import asyncio
from perdure._project import project
async def main():
    for served in project.read("langgraph.json").graphs.values():
        config = {"configurable": {"tier": "gold"}}
        async with served.opened(None, None, config, "threads.read") as graph:
            print(graph.invoke({})["said"])
asyncio.run(main())
"""
    command = [sys.executable, "-P", "-c", script]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not ran.returncode, ran.stderr
    return ran.stdout.splitlines()


def test_imports_find_libraries_then_the_project_then_dependencies_then_neighbours(tmp_path):
    modules = {
        "wave": ["wave.py", "graphs/wave.py"],  # of the standard library
        "utils": ["utils/__init__.py", "one/utils.py", "graphs/utils.py"],
        "bare.part": ["bare/part.py", "graphs/bare.py"],
        "settings": ["one/settings.py", "two/settings.py", "graphs/settings.py"],
        "near": ["graphs/near.py"],
    }
    files = {path: f"AT = {path!r}" for paths in modules.values() for path in paths}
    places = ", ".join(f"getattr({name}, 'AT', None)" for name in modules)
    files["graphs/chat.py"] = f"import {', '.join(modules)}\ngraph = saying([{places}])"
    files["agent/tools.py"] = ""
    files["agent/agent.py"] = "from . import tools\nimport agent.tools\ngraph = saying(__name__)"
    graphs = ["./graphs/chat.py:graph", "./agent/agent.py:graph"]
    assert what_each_says(tmp_path, files, graphs, ["./one", "./two"]) == [
        str([None, "utils/__init__.py", "bare/part.py", "one/settings.py", "graphs/near.py"]),
        "agent.agent",
    ]


def test_a_factory_gets_the_config_under_any_name_and_keeps_its_other_defaults(tmp_path):
    given = str({"configurable": {"tier": "gold"}})
    cases = {
        "x": given,
        "x=None": given,
        "*, x: 'RunnableConfig' = None": given,
        "x: dict | None = None": given,
        "model='small', x: 'RunnableConfig' = None": given,
        "x='small'": "small",
        "x: str | None = None": "None",
        "x=None, config=None": "None",
    }
    source = "".join(f"def f{n}({one}): return saying(x)\n" for n, one in enumerate(cases))
    graphs = [f"./app.py:f{n}" for n in range(len(cases))]
    assert what_each_says(tmp_path, {"app.py": source}, graphs) == list(cases.values())


@pytest.mark.slow
def test_a_project_is_served_as_it_is_and_reloaded_when_it_changes(folder):
    more = {
        "store": {"index": {"embed": "./my agent.py:embed", "dims": 2, "fields": ["text"]}},
        "checkpointer": {"ttl": {"strategy": "delete", "default_ttl": 60}},
        "http": {"app": "./web.py:app"},
    }
    (folder / "langgraph.json").write_text(json.dumps(BASE | more))
    (folder / "unwatched").write_text("GREETING=hi")
    (folder / ".env").symlink_to("unwatched")
    with Server(None, "--reload", cwd=folder) as server:
        try:
            client = server.sdk()
            assert client.runs.wait(None, "agent", input={}) == {"said": ["one", "hi"]}
            assert server.http().get("/own").json() == "started"
            assert client.threads.create()["ttl"]["ttl_minutes"] == 60
            for text in ("aaa", "bbb"):
                client.store.put_item(["n"], text, {"text": text})
            assert client.store.search_items(["n"], query="b")["items"][0]["key"] == "bbb"
            (folder / "unwatched").write_text("GREETING=bye")
            (folder / "next").write_text("WORD = 'another'\n")
            (folder / "next").replace(folder / "lib" / "helpers.py")  # one change, so one restart
            until(lambda: server.log.count("Serving") == 2)
            server.locate()
            assert server.sdk().runs.wait(None, "agent", input={})["said"] == ["another", "bye"]
            assert server.sdk().threads.count() == 1
        finally:
            server.process.terminate()  # which ends its child too
            server.process.wait()
