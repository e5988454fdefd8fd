"""Runs other projects' own tests on LangGraph and under the alias, and compares the results.

    python -m tests.ecosystem.suites [SUITE ...] [--lost]

The tests come from source archives on PyPI, and stay in this environment's folder with the results
on LangGraph, which are made once. `--lost` runs only what the last run lost, and shows why.
Exits 1 on a loss that docs/from-langgraph.md does not list.
"""

import argparse
import ast
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

CACHE = Path(sys.prefix, "suites")
PAGE = Path(__file__).parents[2] / "docs" / "from-langgraph.md"
QUIET = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
MODEL_URLS = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL")
# Private in LangGraph, but their values show in results such as `PregelTask.path`.
VISIBLE = ("INTERRUPT", "PULL", "PUSH")
# Its model never stops, and doubles its reply in each turn. It counts as lost without being run.
ENDLESS = "test_post_model_hook_with_structured_output"


class Suite(NamedTuple):
    paths: str = "."  # under its folder of tests
    replaced: dict[str, str] | None = None  # files there that get another text
    is_langgraphs: bool = False  # then the tests of its private parts are left out


OUR_FIXTURES = {"conftest.py": "from stand_ins import *"}
SUITES = {
    "langgraph": Suite(
        """
        test_pregel.py test_pregel_async.py test_large_cases.py test_time_travel.py
        test_subgraph_persistence.py test_interruption.py test_interrupt_state.py
        test_messages_state.py test_parent_command.py test_pydantic.py test_runtime.py
        test_retry.py test_state.py test_stream_namespaces.py
        """,
        OUR_FIXTURES,
        is_langgraphs=True,
    ),
    "langgraph-prebuilt": Suite(
        "test_react_agent.py test_tool_node.py test_on_tool_call.py",
        OUR_FIXTURES,
        is_langgraphs=True,
    ),
    "langchain": Suite(
        "unit_tests/agents unit_tests/tools",
        {  # its own saver is made of `PersistentDict`
            "unit_tests/agents/memory_assert.py": "from langgraph.checkpoint.memory "
            "import InMemorySaver as MemorySaverAssertImmutable"
        },
    ),
    "langgraph-supervisor": Suite(),
    "langgraph-swarm": Suite(),
    "langchain-anthropic": Suite("unit_tests/middleware"),
    "deepagents-acp": Suite(),
    "ag-ui-langgraph": Suite(),
}


def unpacked(name):
    """The source of the version that is installed."""
    folder = CACHE / f"{name}=={version(name)}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch]
            subprocess.run([*pip, "--no-binary", name, folder.name], check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
    return next(folder.glob("*/tests")).parent


class StandIns(ast.NodeTransformer):
    """Makes `from langgraph... import` succeed whatever it names, and notes what is private."""

    def __init__(self):
        self.private = set()

    def visit_ImportFrom(self, node):
        if node.level or node.module.partition(".")[0] != "langgraph":
            return node
        lines = []
        for alias in node.names:
            name, local = alias.name, alias.asname or alias.name
            if ("._" in f"{node.module}.{name}" and name not in VISIBLE) or name == "NodeBuilder":
                self.private.add(local)
            lines.append(f"{local} = __import__('stand_ins').load({node.module!r}, {name!r})")
        return ast.parse("\n".join(lines)).body


def without(private, statements):
    """Leaves out the functions and classes that use a private name, or one that does."""
    for node in statements:
        names = {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}
        defines = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        if defines and (names & private or re.search(r"patch\(\s*'langgraph\.", ast.unparse(node))):
            private.add(node.name)
        else:
            yield node


def stage(name, root):
    suite, source = SUITES[name], unpacked(name)
    shutil.copytree(source / "tests", root / "tests")
    shutil.copy(Path(__file__).with_name("stand_ins.py"), root)
    for path, text in (suite.replaced or {}).items():
        (root / "tests" / path).write_text(text)
    for file in (root / "tests").rglob("*.py"):
        if "from langgraph" in (text := file.read_text()):
            tree = (rewriter := StandIns()).visit(ast.parse(text))
            if suite.is_langgraphs:
                tree.body = list(without(rewriter.private, tree.body))
            file.write_text(ast.unparse(tree))
    loop = "-p no:asyncio" if suite.is_langgraphs else "--asyncio-mode=auto"  # or anyio runs them
    settings = ["junit_family = xunit1", "asyncio_default_fixture_loop_scope = function"]
    (root / "pytest.ini").write_text("\n".join(["[pytest]", *settings, f"addopts = {loop}"]))


def run(root, tests, aliased, shown=False):
    """Each test function's first failure, or None if all its cases passed."""
    report = root / "report.xml"
    report.unlink(missing_ok=True)
    python = [sys.executable, *(["-m", "perdure", "python"] if aliased else [])]
    options = ["-q", "--tb=short", "--timeout=60", "--continue-on-collection-errors"]
    options += ["-k", f"not {ENDLESS}"] if aliased else []
    options += ["--allow-hosts=127.0.0.1,::1", "--allow-unix-socket"]
    with socket.socket() as deaf:  # where a model client that is not mocked is refused
        deaf.bind(("127.0.0.1", 0))
        urls = dict.fromkeys(MODEL_URLS, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        subprocess.run(
            [*python, "-m", "pytest", *options, f"--junitxml={report}", *tests],
            cwd=root,
            env=os.environ | QUIET | urls,
            stdout=None if shown else subprocess.DEVNULL,
        )
    results = {}
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("skipped") is None:
            file = case.attrib["file"]
            classes = case.attrib["classname"].split(".")[file.count("/") + 1 :]
            test = "::".join([file, *classes, case.attrib["name"].partition("[")[0]])
            failure = next((one for one in case if one.tag in ("failure", "error")), None)
            why = None if failure is None else failure.get("message", "").partition("\n")[0][:160]
            results[test] = results.get(test) or (why if why != "" else "failed")
    return results


def compare(name, only_lost):
    """The tests that pass on LangGraph, and the failure of each that does not under the alias."""
    source = unpacked(name)
    control, last = source / "on-langgraph.json", source / "lost.json"
    paths = [f"tests/{path}" for path in SUITES[name].paths.split()]
    with tempfile.TemporaryDirectory() as scratch:
        stage(name, root := Path(scratch))
        if not control.exists():
            results = run(root, paths, aliased=False)
            if not (passing := [test for test, why in results.items() if why is None]):
                sys.exit(f"No test of {name} passes on LangGraph: {results}")
            control.write_text(json.dumps(passing))
        passing = json.loads(control.read_text())
        wanted = json.loads(last.read_text()) if only_lost else passing
        results = run(root, wanted if only_lost else paths, True, only_lost) if wanted else {}
    lost = {test: why for test in wanted if (why := results.get(test, "did not run"))}
    last.write_text(json.dumps(list(lost)))
    return passing, lost


def listed():
    section = PAGE.read_text().partition("## Outside tests that fail")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return [pattern for row in rows for pattern in re.findall("`(.+?)`", row)]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--lost", action="store_true")
    arguments, unlisted = parser.parse_args(), 0
    for name in arguments.suites:
        passing, lost = compare(name, arguments.lost)
        for test, why in lost.items():
            parts = re.split("/|::", test)
            if not any(fnmatchcase(part, pattern) for part in parts for pattern in listed()):
                unlisted += 1
                print(f"LOST {test}: {why}")
        kept = len(passing) - len(lost)
        print(f"{name} {version(name)}: {kept} of {len(passing)} pass under the alias", flush=True)
    return int(unlisted > 0)


if __name__ == "__main__":
    sys.exit(main())
