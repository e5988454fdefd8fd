"""The scenarios of @modelcontextprotocol/conformance that apply to a server with only tools."""

import re
import subprocess

import pytest

from tests.clients.conforming import TOOLS
from tests.clients.conftest import JS
from tests.server.servers import Server

SCENARIOS = """
    server-initialize ping tools-list tools-call-simple-text tools-call-image tools-call-audio
    tools-call-embedded-resource tools-call-mixed-content tools-call-error tools-call-with-progress
    tools-call-elicitation elicitation-sep1034-defaults elicitation-sep1330-enums
    json-schema-2020-12 server-sse-polling server-sse-multiple-streams dns-rebinding-protection
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    db, targets = tmp_path_factory.mktemp("served") / "db", [f"conforming.py:{n}" for n in TOOLS]
    with Server(db, *targets, cwd=JS.parent) as started:
        yield started


@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_it_passes(served, scenario, tmp_path):
    programs = [JS / "node_modules/.bin" / name for name in ("node", "conformance")]  # Node.js 22
    command = [*programs, "server", "--url", f"{served.url}/mcp", "--scenario", scenario]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"Passed: [1-9]\d*/\d+, 0 failed, 0 warnings", ran.stdout), (
        ran.stdout + ran.stderr
    )
