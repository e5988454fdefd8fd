"""What `run` and `show` say of a thread that waits, and that the commands they offer work."""

import re
import shlex
import sqlite3
from contextlib import closing

import pytest

from perdure.checkpoint import connect
from perdure.testing import FakeClock
from perdure.worker import Worker
from tests.cli import durable_samples
from tests.cli.conftest import HERE, Terminal
from tests.cli.samples import NASTY
from tests.support.graphs import THREAD, Log, chain
from tests.worker.test_worker import advance_once, crash, die

NEW = ("--thread", "t", "--input", "{}")


def target(name):
    return f"tests.cli.durable_samples:{name}"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent.parent))


@pytest.fixture
def clock():
    with FakeClock() as clock:
        yield clock


@pytest.fixture
def saver():
    with connect(".perdure/perdure.db") as saver:
        yield saver


def follow(here, purpose, name, *more, thread="t", **blanks):
    """Run the command that `show` offers, with its blanks filled in."""
    [line] = re.findall(f"^{purpose}: perdure (.*)", here("show", "--", thread).out, re.MULTILINE)
    words = shlex.split(line)
    for blank, text in {**blanks, "TARGET": target(name)}.items():
        words = [word.replace(blank, text) for word in words]
    done = here(*words, *more)
    assert done.code == 0, done.err
    return here("show", "--json", "--", thread).json


def test_a_sleep_is_shown_as_overdue_until_a_worker_comes(here, clock):
    assert "perdure worker" in here("run", target("napping"), *NEW).err
    assert re.search(r"Sleeps until .* \(in 60 minutes\)", here("show", "t").out)
    clock.advance(3601)
    shown = here("show", "t", "--json").json
    assert (shown["due"], shown["overdue"], shown["waits"][0]["kind"]) == (True, False, "sleep")
    clock.advance(days=3)
    assert "Overdue" in here("show", "t").out
    assert follow(here, "To have it go on by itself", "napping", "--once")["status"] == "done"


def test_a_sleep_to_the_last_day_can_be_shown(here):
    assert here("run", target("for_ever"), *NEW).code == 0
    assert "Sleeps until 9999-12-3" in here("show", "t").out


def test_an_approval_names_who_may_answer_and_then_who_did(here, clock):
    asked_at = clock.now()
    here("run", target("approving"), *NEW, "--user", "alice")
    text, shown = here("show", "t").out, here("show", "t", "--json").json
    for part in ("approving version 3", "Owner: alice", "Only carol may", "(in 60 minutes)"):
        assert part in text
    assert shown["waits"][0]["since"] == asked_at.isoformat(timespec="microseconds")
    for who in (["--user", "mallory"], ["--user", "alice"], []):
        refused = here("run", target("approving"), "--thread", "t", "--resume", "true", *who)
        assert (refused.code, refused.out, "--user" in refused.err) == (2, "", True)
    assert here("run", target("approving"), "--thread", "t", "--user", "carol")[:2] == (2, "")
    clock.advance(60)
    follow(here, "To answer", "approving", JSON="true")
    assert "Its owner alice may answer" in here("show", "t").out
    answers = follow(here, "To answer", "approving", JSON='"late"')["answers"]
    assert {(a["question"], a["answer"], a["by"]) for a in answers} == {
        ("Refund?", True, "carol"),
        ("Why?", "late", None),
    }
    assert {a["at"] for a in answers} == {clock.now().isoformat(timespec="microseconds")}
    assert "carol answered true" in here("show", "t").out


def test_an_expired_question_takes_its_default_and_no_answer(here, clock):
    here("run", target("approving"), *NEW)
    clock.advance(hours=2)
    late = here("run", target("approving"), "--thread", "t", "--resume", "1", "--user", "carol")
    assert (late.code, "expired" in late.err) == (2, True)
    assert "To answer" not in here("show", "t").out
    assert follow(here, "To continue", "approving")["values"] == {"log": ["no"]}
    assert 'nobody answered, so it took "no"' in here("show", "t").out


@pytest.mark.parametrize(("thread", "name"), [("t", "paid"), ("-a b", "--json")])
def test_a_signal_is_shown_while_it_is_awaited_and_while_it_is_queued(here, thread, name):
    here("run", target("listening"), f"--thread={thread}", "--input", f'{{"value": "{name}"}}')
    assert f"Waits for signal {name}" in here("show", "--", thread).out
    shown = follow(here, "To signal", "listening", thread=thread, JSON="[1]")
    assert (shown["signals"], shown["due"]) == ([{"name": name, "payload": [1]}], True)
    shown = follow(here, "To continue", "listening", thread=thread)
    assert (shown["values"]["log"], shown["signals"]) == ([[1]], [])


@pytest.mark.parametrize(
    ("purpose", "result", "calls"), [("If it took place", 7, 1), ("To call it again", "receipt", 2)]
)
def test_an_unknown_outcome_offers_both_answers(here, folder, purpose, result, calls):
    assert here("run", target("paying"), *NEW).code == 1
    assert "Effect wire(amount: 40) was begun" in here("run", target("paying"), "--thread", "t").out
    assert follow(here, purpose, "paying", JSON="7")["values"] == {"log": [result]}
    assert (folder / "wires").read_text().count("sent") == calls


def test_a_question_that_looks_like_an_unknown_outcome_is_a_question(here):
    assert here("run", target("lookalike"), *NEW, "--json").json["waits"][0]["kind"] == "answer"


def test_raising_one_limit_keeps_the_others(here):
    run = ("run", target("looping"), "--thread", "t", "--json")
    assert here(*run, "--input", "{}", "--max-seconds", "99").json["values"] == {"log": [1, 1]}
    assert "Budget spent: steps, with 2 used" in here("show", "t").out
    shown = follow(here, "To go on", "looping", MORE="5")
    assert (len(shown["values"]["log"]), shown["budget"]["seconds"]) == (5, 99)
    assert "Used: steps 5 of 5" in here("show", "t").out
    assert len(here(*run, "--max-tokens", "9").json["values"]["log"]) == 5


@pytest.mark.parametrize(
    "flags",
    [["--max-cost", "nan"], ["--max-steps", "-1"], ["--user", ""], ["--user", "u" * 513]]
    + [["--price", price] for price in ("m", "m=1", "=1,2", "m=1,2,3", "m=-1,2")],
)
def test_a_wrong_flag_starts_nothing(here, folder, flags):
    assert here("run", target("looping"), *NEW, *flags)[:2] == (2, "")
    assert not (folder / ".perdure").exists()


@pytest.mark.parametrize(
    ("name", "instead"), [("napping", "worker"), ("listening", "signal"), ("looping", "--max")]
)
def test_an_answer_to_a_wait_is_refused_with_what_to_do_instead(here, name, instead):
    here("run", target(name), *NEW)
    refused = here("run", target(name), "--thread", "t", "--resume", "1")
    assert (refused.code, instead in refused.err) == (2, True)


def test_show_names_the_models(here):
    here("run", target("thinking"), *NEW)
    assert "Models: tiny\n" in here("show", "t").out


def test_show_gives_the_users_part_of_a_traceback(here):
    here("run", target("failing"), *NEW)
    here("signal", "t", "paid")
    here("run", target("failing"), "--thread", "t")
    text = here("show", "t").out
    assert "in fail\n" in text
    assert ("_drive" in text, "\x1b" in text, "To continue" in text) == (False, False, True)
    assert "_drive" in here("show", "t", "--json").json["error"]["traceback"]


def test_show_says_what_a_worker_cannot_restore(here, saver):
    config = {"thread_id": "t", "token": "old"}
    durable_samples.keyed.compile(saver).invoke({}, config, context={"api_key": "old"})
    here("signal", "t", "go")
    assert "context, config.token" in here("show", "t").out
    assert "factory" in here("worker", target("keyed"), "--once").err
    assert "--config-factory MODULE:NAME --context-factory" in here("show", "t").out
    factories = [f"--{part}-factory={target(f'{part}_for')}" for part in ("context", "config")]
    here("worker", target("keyed"), "--once", *factories)
    assert here("show", "t", "--json").json["values"] == {"log": ["key of t", "fresh"]}


def test_show_tells_a_crashed_thread_from_a_parked_one(here, saver):
    graph = chain(Log, deadly=lambda _: die(saver)).compile(saver)
    crash(graph, {})
    assert "Its process died" in here("show", "t").out
    for _ in range(4):
        advance_once(graph)
    assert "died 3 times" in (text := here("show", "t").out)
    assert "It is parked" in text


def test_paused_includes_stopped_threads(here, saver):
    graph = durable_samples.thinking.compile(saver)
    graph.invoke({}, {"thread_id": "a"})
    with closing(graph.stream({}, THREAD)) as stream:
        next(stream)
    graph.invoke({}, {"thread_id": "b"})
    listed = here("threads", "--status", "paused", "--json").json
    assert [thread["thread_id"] for thread in listed] == ["b", "t", "a"]
    assert "It was stopped" in here("show", "t").out


def test_show_outlives_damage_to_an_earlier_checkpoint(here, saver):
    durable_samples.thinking.compile(saver).invoke({}, THREAD)
    with closing(sqlite3.connect(".perdure/perdure.db")) as connection, connection:
        connection.execute(
            "INSERT INTO perdure_checkpoints SELECT thread, ns, '0', NULL, '0', source, long_ns, "
            "x'00' FROM perdure_checkpoints LIMIT 1"
        )
    shown = here("show", "t")
    assert (shown.code, "Some may be missing" in shown.out) == (0, True)


def test_names_and_payloads_stay_text(here, saver):
    durable_samples.listening.copy({"checkpointer": saver}).invoke(
        {"value": NASTY}, THREAD, user_id=NASTY
    )
    said = here("signal", "t", f"{NASTY}!", '"\\u001b[2J"'), here("show", "t")
    assert "\x1b" not in "".join(part for result in said for part in result[1:])


def test_a_terminal_is_asked_questions_and_nothing_else(start, saver):
    terminal = Terminal(start, "run", target("mixed"), *NEW)
    terminal.expect("> ")
    terminal.type('"because"\n')
    assert terminal.wait() == 0
    assert terminal.shown.count(b"An empty line") == 1
    graph = durable_samples.mixed.compile(saver)
    assert graph.get_state(THREAD).next == ("nap", "listen")
    graph.signal(THREAD, "paid")
    assert Worker(graph).run_once() == 1


def test_a_terminal_is_not_asked_for_someone_elses_answer(start):
    terminal = Terminal(start, "run", target("approving"), *NEW, "--user", "alice")
    terminal.expect("--user carol --resume JSON")
    assert terminal.wait() == 0


def test_a_terminal_settles_an_unknown_outcome(start, here):
    here("run", target("paying"), *NEW)
    terminal = Terminal(start, "run", target("paying"), "--thread", "t")
    terminal.expect("Find out whether it took place")
    for typed in ("yes", "done {", 'done {"id": 7}'):
        terminal.expect("> ")
        terminal.type(f"{typed}\n")
    assert terminal.wait() == 0
    assert here("show", "t", "--json").json["values"] == {"log": [{"id": 7}]}
