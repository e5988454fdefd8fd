"""The thread protocol on the wire. `make test-clients` has the real `useStream`."""

import json
from contextlib import closing
from uuid import uuid4

import pytest

from perdure._storage.queue.events import KEEP_EVENTS
from perdure.checkpoint import connect
from perdure.server.protocols.thread.messages import Messages
from perdure.testing import FakeClock
from tests.server.protocols.conftest import DEEP

CHANNELS = ["values", "updates", "messages", "tools", "lifecycle", "input", "checkpoints", "custom"]


class Thread:
    def __init__(self, http, id=None):
        self.http, self.id = http, id or str(uuid4())

    def send(self, method, **params):
        body = {"id": 7, "method": method, "params": params}
        return self.http.post(f"/threads/{self.id}/commands", json=body).json()

    def start(self, assistant, input, **params):
        return self.send("run.start", assistant_id=assistant, input=input, **params)["result"]

    def say(self, text, **params):
        return self.start("chat", {"messages": [{"type": "human", "content": text}]}, **params)

    def respond(self, id, response):
        return self.send("input.respond", namespace=[], interrupt_id=id, response=response)

    def lines(self, **wanted):
        path, body = f"/threads/{self.id}/stream/events", {"channels": CHANNELS, **wanted}
        with self.http.stream("POST", path, json=body) as response:
            yield from response.iter_lines()

    def events(self, runs=1, **wanted):
        """Until that many runs have ended."""
        found = []
        with closing(self.lines(**wanted)) as lines:
            while len(endings(found)) < runs:
                if (line := next(lines)).startswith("data:"):
                    found.append(json.loads(line[5:]))
        return found

    def question(self, runs=1):
        return data(self.events(runs), "input.requested")[-1]["interrupt_id"]


def data(events, method, namespace=()):
    ours = (one["params"] for one in events if one["method"] == method)
    return [one["data"] for one in ours if one["namespace"] == list(namespace)]


def endings(events):
    return [one["event"] for one in data(events, "lifecycle") if one["event"] != "running"]


@pytest.fixture
def thread(ann):
    return Thread(ann)


def test_tokens_and_tool_calls_come_as_blocks(thread):
    run_id = thread.say("weather Oslo")["run_id"]
    events = thread.events()
    told = data(events, "messages")
    deltas = [one["delta"] for one in told if "delta" in one]
    assert [one.get("text") for one in deltas][:4] == [None, "The ", "tool ", "says: "]
    call, text = (one["content"] for one in told if one["event"] == "content-block-finish")
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
    assert text["text"] == "The tool says: sunny in Oslo"
    assert [one["event"] for one in data(events, "tools")] == ["tool-started", "tool-finished"]
    started = [one["id"] for one in told if one["event"] == "message-start"]
    assert started == [one["id"] for one in data(events, "values")[-1]["messages"][1::2]]
    assert events[-1]["event_id"] == f"synth:{run_id}:lc||completed"
    assert thread.events() == events
    assert thread.events(since=events[5]["seq"]) == events[6:]


def test_each_state_follows_its_checkpoint_from_which_a_run_can_branch(thread):
    thread.say("one")
    thread.events()
    thread.say("two")
    events = [one for one in thread.events(2) if one["method"] in ("checkpoints", "values")]
    pairs = [
        (events[n - 1]["params"]["data"], one["params"]["data"])
        for n, one in enumerate(events)
        if one["method"] == "values"
    ]
    before = next(at["parent_id"] for at, state in pairs if len(state["messages"]) == 3)
    thread.say("edited", config={"configurable": {"checkpoint_id": before}})
    messages = data(thread.events(3), "values")[-1]["messages"]
    assert [one["content"] for one in messages[::2]] == ["one", "edited"]
    state = thread.send("state.get", namespace=[], keys=["output"])["result"]
    assert state["values"] == {"output": "You said edited in turn 2"}
    listed = thread.send("state.listCheckpoints", limit=2)["result"]["checkpoints"]
    assert [one["id"] == state["checkpoint"]["id"] for one in listed] == [True, False]
    thread.send("state.fork", checkpoint_id=before, input={"prompt": "forked"})
    assert data(thread.events(4), "values")[-1]["output"] == "You said forked in turn 2"
    assert thread.send("state.fork", checkpoint_id="none")["error"] == "no_such_checkpoint"


def test_a_subgraph_has_a_namespace_and_a_life(thread):
    thread.start("nested", {"asks": ["Sure?"]})
    (asked,) = (one for one in thread.events() if one["method"] == "input.requested")
    inner, id = asked["params"]["namespace"], asked["params"]["data"]["interrupt_id"]
    thread.respond(id, True)
    events = thread.events(2)
    life = [one["event"] for one in data(events, "lifecycle", inner)]
    assert life == ["started", "interrupted", "started", "completed"]
    assert data(events, "input.answered") == [{"interrupt_ids": [id]}]
    assert data(events, "custom", inner) == [{"payload": "Paying"}]
    shallow = thread.events(2, namespaces=[[]], depth=0)
    assert shallow == [one for one in events if not one["params"]["namespace"]]
    with closing(thread.lines(namespaces=[["inner"]], channels=["custom"])) as lines:
        assert "Paying" in next(line for line in lines if line.startswith("data:"))


def test_a_run_survives_a_kill_and_its_approval_counts_once(served, thread, ledger, gate):
    thread.start("refund", {"asks": ["Sure?"], "ledger": str(ledger), "gate": gate.path})
    before, id = thread.events(), thread.question()
    assert thread.respond(id, True)["type"] == "success"
    gate.reached()
    served.restart()
    assert thread.respond(id, True)["error"] == "no_such_interrupt"
    gate.open()
    events = thread.events(2)
    assert events[: len(before)] == before
    assert endings(events) == ["interrupted", "completed"]
    assert len({one["event_id"] for one in events}) == len(events)
    assert (data(events, "values")[-1]["paid"], ledger.read_text()) == (True, "paid\n")


def test_only_a_fitting_answer_to_its_id_approves(thread, ledger):
    thread.start("refund", {"asks": ["Sure?"], "ledger": str(ledger)})
    id = thread.question()
    assert thread.respond("mistyped", True)["error"] == "no_such_interrupt"
    thread.respond(id, "perhaps")
    refusal = data(thread.events(2), "lifecycle")[-1]
    assert (refusal["event"], refusal["pending_ids"]) == ("failed", [id])
    thread.start("refund", {"asks": ["Really?"]})
    assert data(thread.events(3), "input.requested")[-1]["payload"] == "Really?"
    assert ledger.read_text() == ""


def test_a_question_outlasts_its_events(served, thread):
    thread.start("refund", {"asks": ["Sure?"]})
    id = thread.question()
    with connect(served.db) as saver, FakeClock() as clock:
        clock.advance(KEEP_EVENTS + 60)
        saver._log.queue.forget_old()
    events = thread.events()
    assert [one["method"] for one in events] == ["lifecycle", "input.requested", "lifecycle"]
    assert (thread.question(), endings(events)) == (id, ["interrupted"])


def test_a_cancel_a_breakpoint_and_a_failure_end_a_run(thread, ann, gate):
    run_id = thread.start("refund", {"first_gate": gate.path})["run_id"]
    gate.reached()
    ann.post(f"/threads/{thread.id}/runs/{run_id}/cancel").raise_for_status()
    gate.open()
    assert endings(thread.events()) == ["interrupted"]
    (paused := Thread(ann)).start("careful", {})
    assert endings(paused.events()) == ["interrupted"]
    (failing := Thread(ann)).start("nested", {"fail": True})
    events = failing.events(channels=[*CHANNELS, "tasks"])
    assert "internal error" in data(events, "lifecycle")[-1]["error"]
    assert "hunter2" not in json.dumps(events)


def test_another_user_reaches_nothing(thread, eve, served):
    thread.start("refund", {"asks": ["Sure?"]})
    id, theirs = thread.question(), Thread(eve, thread.id)
    replies = [
        theirs.respond(id, True),
        theirs.send("run.start", assistant_id="refund", input={}),
        theirs.send("state.get"),
        theirs.send("state.listCheckpoints"),
        theirs.send("state.fork", checkpoint_id="any"),
    ]
    assert {one["message"] for one in replies} == {f"Thread {thread.id!r} not found."}
    with closing(theirs.lines()) as lines:  # silent until she has a thread of that name herself
        assert next(lines) == ": heartbeat"
        thread.respond(id, False)
        thread.events(2)
        thread.http.delete(f"/threads/{thread.id}").raise_for_status()
        own = theirs.start("shout", "a")["run_id"]
        assert own in next(line for line in lines if line.startswith("data:"))
    assert served.http().post(f"/threads/{thread.id}/commands", json={}).status_code == 401


def test_an_approver_answers_on_anothers_thread(thread, eve):
    thread.start("refund", {"asks": ["Sure?"], "approver": "eve"})
    id = thread.question()
    assert thread.respond(id, True)["error"] == "permission_denied"
    assert Thread(eve, thread.id).respond(id, True)["type"] == "success"
    assert data(thread.events(2), "values")[-1]["paid"] is True


@pytest.mark.parametrize(
    ("route", "body", "status", "code"),
    [
        ("commands", "{", 400, "invalid_argument"),
        ("commands", '{"id": true, "method": "run.start"}', 400, "invalid_argument"),
        ("commands", f'{{"id": 1, "method": "x", "params": {DEEP}}}', 400, "invalid_argument"),
        ("commands", '{"id": 1, "method": "run.start"}', 200, "invalid_argument"),
        ("commands", '{"id": 1, "method": "input.respond"}', 200, "invalid_argument"),
        ("commands", '{"id": 1, "method": "run.fly"}', 200, "unknown_command"),
        ("commands", '{"id": 1, "method": "input.inject"}', 200, "not_supported"),
        ("stream/events", '{"channels": ["all"]}', 400, "invalid_argument"),
    ],
)
def test_a_malformed_message_gets_the_protocols_error(ann, route, body, status, code):
    headers = {"content-type": "application/json"}
    response = ann.post(f"/threads/t/{route}", content=body, headers=headers)
    assert (response.status_code, response.json()["error"]) == (status, code)


def test_the_servers_limits_apply(ann, full_queue):
    body = {"id": 1, "method": "run.start", "params": {"assistant_id": "shout", "input": "a"}}
    response = ann.post(f"/threads/{uuid4()}/commands", json=body)
    assert (response.status_code, response.json()["type"]) == (429, "error")
    assert ann.post("/threads/t/commands", json={"pad": "x" * 2**20}).status_code == 413


def test_chunks_that_the_provider_did_not_name_belong_to_the_message_that_it_did():
    def chunk(id, text, **more):
        return {"type": "AIMessageChunk", "id": id, "content": text, **more}

    thought = [{"type": "reasoning", "reasoning": "Hm", "index": 0}]
    chunks = [
        chunk("resp", thought),
        chunk("lc_run--1", "Yes"),
        chunk("lc_run--1", "", chunk_position="last"),
        chunk("lc_run--1", ""),
    ]
    messages = Messages()
    events = [event for one in chunks for event in messages.of(one, {})]
    assert {one["run_id"] for one in events} == {"resp"}
    finished = [one["content"] for one in events if one["event"] == "content-block-finish"]
    assert finished == [*thought, {"type": "text", "text": "Yes"}]
    assert events[-1]["event"] == "message-finish"
