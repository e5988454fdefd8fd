"""Libraries built on LangGraph, paused in one process and resumed in another."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("alias_programs.py")
EFFECTS_OF_RESUMING = {
    "approved": ["refund 7"],
    "edited": ["refund 8"],
    "rejected": [],
    "summarized": ["refund 7"],
    "guarded": ["refund 7, yes"],
    "structured": ["refund 7, yes"],
    "deep": ["refund 7"],
    "supervised": ["refund 7, yes"],
    "deep_in_parallel": ["refund 7, yes"],
    "swarm": ["refund 7, yes"],
}

pytestmark = [pytest.mark.xdist_group("alias"), pytest.mark.timeout(300)]


def report(folder, *arguments):
    command = [sys.executable, PROGRAMS, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perdure")
    return {phase: report(folder, "perdure", phase) for phase in ("start", "resume")}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return report(tmp_path_factory.mktemp("langgraph"), "langgraph", "start", "resume")


@pytest.mark.parametrize("driver", ["sync", "async"])
@pytest.mark.parametrize("name", EFFECTS_OF_RESUMING)
def test_a_library_pauses_and_resumes_as_on_langgraph(ours, theirs, name, driver):
    paused, done = (ours[phase][f"{name} {driver} {phase}"] for phase in ("start", "resume"))
    assert (len(paused["questions"]), done["questions"]) == (1, [])
    assert done["effects"] == EFFECTS_OF_RESUMING[name]
    assert paused == theirs[f"{name} {driver} start"]
    assert done == theirs[f"{name} {driver} resume"]


@pytest.mark.parametrize("driver", ["sync", "async"])
@pytest.mark.parametrize("name", ["swarm_of_two", "supervised_two"])
def test_two_hand_offs_in_one_reply_both_take_place(ours, name, driver):
    done = ours["resume"][f"{name} {driver} resume"]
    assert done["effects"] == ["refund 7, yes"]
    assert {"ai: Refunded.", "ai: Carried."} <= set(done["messages"])
    if name == "swarm_of_two":
        replies = [f"tool: Successfully transferred to {to}" for to in ("clerk", "porter")]
        assert (done["messages"][2:4], done["state"]) == (replies, {"active_agent": "'porter'"})


def test_no_module_of_the_real_langgraph_is_loaded(ours, theirs):
    assert "langgraph.pregel.main" in theirs["real"]
    assert ours["start"]["real"] == ours["resume"]["real"] == []
