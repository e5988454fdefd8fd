import io
import os
import re

import pytest

from perdure.cli.demo import ledger
from perdure.cli.demo.story import DemoFailed, Story
from perdure.cli.terminal import Screen
from tests.cli.conftest import Terminal


def test_the_demo_is_killed_refunds_once_and_leaves_nothing(perdure, folder):
    (folder / "tmp").mkdir()
    before = set(folder.rglob("*"))
    done = perdure("demo", env={**os.environ, "TMPDIR": str(folder / "tmp"), "PERDURE_DB": "x.db"})
    assert (done.code, done.err) == (0, "")
    first, _, third = re.findall(r"Process (\d+) starts", done.out)
    assert f"kill -9 {first}" in done.out
    assert re.findall(r"the thread is (\w+)", done.out) == ["crashed", "paused", "done"]
    assert re.findall(r"(\w+)\(.* by process (\d+)", done.out) == [
        ("look_up_order", first),
        ("refund", third),
    ]
    assert "The model is scripted" in done.out
    assert "the demo gave this approval itself" in done.out
    assert set(folder.rglob("*")) == before


def test_a_person_at_a_terminal_can_decline_the_refund(start):
    terminal = Terminal(start, "demo")
    terminal.expect("Refund $49.00 for order A-1042? [y/N]")
    terminal.type("n\n")
    terminal.expect("Lookups: 1. Refunds: 0.")
    assert terminal.wait() == 0


def test_the_demo_fails_if_the_ledger_shows_a_repeated_call(folder):
    for name in ("look_up_order", "look_up_order", "refund"):
        ledger.append(folder, {"tool": name, "arguments": {}, "pid": 1})
    with pytest.raises(DemoFailed, match="Lookups: 2"):
        Story(Screen(io.StringIO()), folder)._audit(approved=True)
