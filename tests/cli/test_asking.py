import pytest

from tests.cli.conftest import REFUND, Terminal

NEW = ("--thread", "t", "--input")


def test_a_question_is_asked_again_until_the_answer_fits(start, folder):
    terminal = Terminal(start, "run", REFUND, *NEW, '{"order": "A-1042"}')
    terminal.expect("Refund $49.00 for order A-1042?")
    for typed, reply in [
        ("{oops", "Type yes or no"),
        ('"no"', "Type yes or no"),
        ("hm", "Type yes"),
    ]:
        terminal.expect("> ")
        terminal.type(f"{typed}\n")
        terminal.expect(reply)
    terminal.expect("> ")
    terminal.type("yes\n")
    assert terminal.wait() == 0
    assert (folder / "refund-ledger.txt").read_text().count("pay A-1042") == 1
    assert b"\x1b[?25l" not in terminal.shown  # the cursor is never hidden


SHOP = """
from typing import Literal
from perdure.graph import StateGraph
from perdure.types import interrupt

ask = lambda state: {{"answer": interrupt("Refund?", response_schema={})}}
graph = StateGraph(dict).add_node("ask", ask).set_entry_point("ask")
"""
UNCLEAR = ["no", "No", "n", "nope", "False", "cancel", "non", "flase", "yes", "do not pay"]


@pytest.mark.parametrize(
    ("schema", "refused", "typed", "answer"),
    [
        ("None", UNCLEAR, "false", False),
        ("None", ["Paris"], '"Paris"', "Paris"),
        ("bool | str", ["no"], "false", False),
        ("{'type': 'boolean'}", ["nope", '"no"', "1"], "No", False),
        ("str | None", [], "42 it is", "42 it is"),
        ("Literal['pay', 'no']", ["nope"], "no", "no"),
    ],
)
def test_words_are_sent_as_text_only_where_text_is_asked_for(
    start, here, folder, schema, refused, typed, answer
):
    (folder / "shop.py").write_text(SHOP.format(schema))
    terminal = Terminal(start, "run", "shop.py:graph", *NEW, "{}")
    for line in (*refused, typed):
        terminal.expect("> ")
        terminal.type(f"{line}\n")
    assert terminal.wait() == 0
    assert here("show", "t", "--json").json["values"] == {"answer": answer}


def test_resume_takes_no_bare_word(here, folder):
    (folder / "shop.py").write_text(SHOP.format("None"))
    here("run", "shop.py:graph", *NEW, "{}")
    for word in (*UNCLEAR, ""):
        assert here("run", "shop.py:graph", "--thread", "t", "--resume", word).code == 2
    assert here("show", "t", "--json").json["status"] == "paused"


def test_questions_can_be_left_open_one_by_one(start, here):
    terminal = Terminal(start, "run", "app:two_questions", *NEW, "{}")
    for question, typed in [("First?", "\n"), ("Second?", "42\n"), ("First?", "\x04")]:
        terminal.expect(question)
        terminal.expect("> ")
        terminal.type(typed)
    assert terminal.wait() == 0
    tasks = here("show", "t", "--json").json["tasks"]
    assert [task["result"] for task in tasks] == [None, {"log": ["42"]}, {"log": ["hello"]}]


def test_ctrl_c_at_the_prompt_leaves_the_question_open(start, here):
    terminal = Terminal(start, "run", "app:hostile", *NEW, "{}")
    terminal.expect("> ")
    terminal.press_ctrl_c()
    assert terminal.wait() == 130
    assert len(here("show", "t", "--json").json["interrupts"]) == 1
    assert b"\x1b[2J" not in terminal.shown
    assert b"\x1b]" not in terminal.shown


def test_a_breakpoint_asks_whether_to_continue(start, here):
    terminal = Terminal(start, "run", "app:stopping", *NEW, "{}")
    terminal.expect("Continue?")
    terminal.type("y\n")
    assert terminal.wait() == 0
    assert here("show", "t", "--json").json["status"] == "done"
