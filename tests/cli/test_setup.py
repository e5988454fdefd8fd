"""What a newcomer is told when an extra or the right database is missing."""

import sys

import pytest

AGENTS = """
from perdure.agents import Agent
from perdure.testing import ScriptedModel

named = Agent(model="gpt-4.1-mini")
stored = Agent(model=ScriptedModel(["Hi."]), db="own.db")
"""
HELLO = ("--input", '{"prompt": "Hello"}')


@pytest.fixture(autouse=True)
def agents(folder):
    (folder / "assistants.py").write_text(AGENTS)


def test_a_missing_extra_is_named_without_a_traceback(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_openai", None)
    result = here("run", "assistants.py:named", *HELLO)
    assert result.code == 1
    assert 'pip install "langchain-openai>=' in result.err
    assert "Traceback" not in result.err and "ModuleNotFoundError" not in result.err


def test_run_says_when_it_leaves_the_targets_own_database_aside(here):
    assert "own.db, but this uses" in here("run", "assistants.py:stored", *HELLO).err
    assert "Warning" not in here("run", "assistants.py:stored", *HELLO, "--db", "other.db").err


def test_serve_says_when_it_leaves_the_targets_own_database_aside(start):
    server = start("serve", "assistants.py:stored", "--port", "0")
    assert b"own.db, but this uses" in server.stderr.readline()
