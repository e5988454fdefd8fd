import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from tests.server.servers import Server, until


def log_of(client, thread):
    return client.threads.get_state(thread)["values"].get("log")


def held(client, thread, gate, **options):
    """A run that has finished its first node, and waits in its second."""
    given = {"log": ["held"], "do": {"gate": gate.path}}
    run = client.runs.create(thread, "steps", input=given, **options)
    gate.reached()
    return run["run_id"]


def turn(word):
    return {"log": [word], "do": {}}


def test_wait_returns_the_output_and_the_thread_keeps_it(client, thread):
    assert client.runs.wait(thread, "steps", input=turn("a"))["log"] == ["a", "first", "act"]
    found = client.threads.get(thread)
    assert (found["status"], found["values"]["log"]) == ("idle", ["a", "first", "act"])
    assert found["metadata"]["graph_id"] == "steps"


def test_a_background_run_can_be_joined_listed_and_deleted(client, thread):
    run = client.runs.create(thread, "steps", input=turn("a"), metadata={"why": "test"})
    assert run["status"] == "pending"
    assert client.runs.join(thread, run["run_id"])["log"] == ["a", "first", "act"]
    [listed] = client.runs.list(thread, status="success")
    assert (listed["run_id"], listed["metadata"]) == (run["run_id"], {"why": "test"})
    assert client.runs.list(thread, select=["status"]) == [{"status": "success"}]
    assert client.threads.get_state(thread)["metadata"]["run_id"] == run["run_id"]
    client.runs.delete(thread, run["run_id"])
    with pytest.raises(NotFoundError):
        client.runs.get(thread, run["run_id"])


@pytest.mark.parametrize("answer", ["yes", False, {"ok": None}])
def test_a_pause_is_a_success_and_a_command_answers_it(client, thread, answer):
    paused = client.runs.wait(thread, "steps", input={"do": {"ask": ["Sure?"]}})
    [asked] = paused["__interrupt__"]
    assert asked == {"value": "Sure?", "id": asked["id"]}
    assert client.runs.list(thread)[0]["status"] == "success"
    found = client.threads.get(thread)
    assert (found["status"], list(found["interrupts"].values())) == ("interrupted", [[asked]])
    assert client.runs.wait(thread, "steps", command={"resume": answer})["log"] == ["first", answer]


def test_an_answer_to_no_question_is_refused_and_leaves_the_thread(client, thread):
    client.runs.wait(thread, "steps", input={"do": {"ask": ["Sure?"]}})
    with pytest.raises(Exception, match="UnknownInterruptError"):
        client.runs.wait(thread, "steps", command={"resume": {"0" * 32: "yes"}})
    assert client.threads.get(thread)["status"] == "interrupted"


def queued_together(client, thread, *runs):
    batch = [{"thread_id": thread, "assistant_id": "steps", **run} for run in runs]
    ids = [run["run_id"] for run in client.runs.create_batch(batch)]
    return [client.runs.join(thread, id) for id in ids]


def test_a_second_click_does_not_answer_the_next_question(client, thread):
    client.runs.wait(thread, "steps", input={"do": {"ask": ["Pay 1?", "Pay 1000?"]}})
    _, *repeats = queued_together(client, thread, *[{"command": {"resume": "yes"}}] * 3)
    assert [one["__error__"]["error"] for one in repeats] == ["UnknownInterruptError"] * 2
    assert client.threads.get(thread)["status"] == "interrupted"
    assert client.runs.wait(thread, "steps", command={"resume": "no"})["log"][1:] == ["yes", "no"]


@pytest.mark.parametrize("names", ["nothing", "the question", "the checkpoint"])
def test_a_second_answer_is_refused_while_the_first_runs(client, http, thread, gate, names):
    do = {"ask": ["Pay?"], "gate_after": gate.path}
    (asked,) = client.runs.wait(thread, "steps", input={"do": do})["__interrupt__"]
    click = {"assistant_id": "steps", "command": {"resume": "yes"}}
    if names == "the question":
        click["command"] = {"resume": {asked["id"]: "yes"}}
    elif names == "the checkpoint":
        click["checkpoint"] = client.threads.get_state(thread)["checkpoint"]
    first = http.post(f"/threads/{thread}/runs", json=click).json()
    gate.reached()
    assert http.post(f"/threads/{thread}/runs", json=click).status_code == 409
    gate.open()
    assert client.runs.join(thread, first["run_id"])["log"] == ["first", "yes"]


def test_a_continuation_can_name_the_checkpoint_that_it_saw(client, http, thread):
    stops = {"assistant_id": "steps", "interrupt_before": ["first", "act"]}
    client.runs.wait(thread, input={}, **stops)
    seen = {**stops, "checkpoint_seen": client.threads.get_state(thread)["checkpoint_id"]}
    presses = [http.post(f"/threads/{thread}/runs/wait", json=seen) for _ in range(2)]
    assert [one.status_code for one in presses] == [200, 409]
    assert client.threads.get_state(thread)["next"] == ["act"]


def test_answers_may_be_queued_behind_their_input(client, thread):
    runs = {"input": {"do": {"ask": ["A?", "B?"]}}}, *[{"command": {"resume": "yes"}}] * 2
    assert queued_together(client, thread, *runs)[-1]["log"] == ["first", "yes", "yes"]


def test_a_misnamed_answer_or_payload_is_refused(http, thread):
    run = {"assistant_id": "steps", "command": {"answer": True}}
    for path, body, named in [
        ("runs", run, "resume"),
        ("signals", {"name": "a", "data": 1}, "data"),
    ]:
        refused = http.post(f"/threads/{thread}/{path}", json=body)
        assert refused.status_code == 422 and named in refused.json()["detail"]


def test_a_failure_reaches_the_waiter_the_run_and_the_thread(client, thread):
    failed = client.runs.wait(thread, "steps", input={"do": {"fail": "no"}}, raise_error=False)
    assert failed == {"__error__": {"error": "ValueError", "message": "no"}}
    assert client.runs.list(thread)[0]["status"] == client.threads.get(thread)["status"] == "error"


def test_breakpoints_commands_and_forks(client, thread):
    client.runs.wait(thread, "steps", input=turn("a"), interrupt_before=["act"])
    stopped = client.threads.get_state(thread)
    assert stopped["next"] == ["act"]
    done = client.runs.wait(thread, "steps", command={"update": {"log": ["b"]}})
    assert done["log"] == ["a", "first", "b", "act"]
    sent = {"goto": {"node": "act", "input": {"do": {}}}}
    assert client.runs.wait(thread, "steps", command=sent)["log"][-2:] == ["act", "act"]
    first = client.threads.get_history(thread)[-2]["checkpoint"]
    assert client.runs.wait(thread, "steps", checkpoint=first)["log"] == ["a", "first", "act"]


def test_enqueued_runs_go_in_order(client, thread, gate):
    held(client, thread, gate)
    runs = [client.runs.create(thread, "steps", input=turn(word)) for word in "abc"]
    assert client.threads.get(thread)["status"] == "busy"
    gate.open()
    assert client.runs.join(thread, runs[0]["run_id"])["log"][::3] == ["held", "a"]
    assert client.runs.join(thread, runs[2]["run_id"])["log"][::3] == ["held", "a", "b", "c"]


def test_reject_and_edits_are_refused_while_a_run_is_live(client, thread, gate):
    run_id = held(client, thread, gate)
    with pytest.raises(ConflictError):
        client.runs.create(thread, "steps", input=turn("a"), multitask_strategy="reject")
    with pytest.raises(ConflictError):
        client.threads.update_state(thread, {"log": ["x"]})
    with pytest.raises(ConflictError):
        client.runs.delete(thread, run_id)
    assert len(client.runs.list(thread)) == 1


@pytest.mark.parametrize(
    ("strategy", "kept", "statuses"),
    [("interrupt", ["held", "first"], ["interrupted"] * 2), ("rollback", [], [])],
)
def test_a_new_run_can_replace_the_live_one(client, thread, gate, strategy, kept, statuses):
    client.runs.wait(thread, "steps", input=turn("a"))
    held(client, thread, gate)
    client.runs.create(thread, "steps", input=turn("queued"))
    output = client.runs.wait(thread, "steps", input=turn("b"), multitask_strategy=strategy)
    assert output["log"] == ["a", "first", "act", *kept, "b", "first", "act"]
    assert [run["status"] for run in client.runs.list(thread)][1:-1] == statuses


def test_a_cancelled_run_keeps_its_progress_and_can_be_continued(client, thread, gate):
    run_id = held(client, thread, gate)
    client.runs.cancel(thread, run_id, wait=True)
    assert client.runs.get(thread, run_id)["status"] == "interrupted"
    assert client.runs.join(thread, run_id)["log"] == ["held", "first"]
    with pytest.raises(ConflictError):
        client.runs.cancel(thread, run_id)
    gate.open()
    assert client.runs.wait(thread, "steps")["log"] == ["held", "first", "act"]


def test_rolling_back_a_first_run_leaves_an_empty_thread(client, thread, gate):
    client.runs.cancel(thread, held(client, thread, gate), wait=True, action="rollback")
    assert (client.threads.get_history(thread), client.runs.list(thread)) == ([], [])
    assert client.threads.get(thread)["status"] == "idle"


def test_a_delayed_run_lets_others_pass_and_can_be_cancelled(client, http, thread):
    never = client.runs.create(thread, "steps", input=turn("never"), after_seconds=3600)
    soon = client.runs.create(thread, "steps", input=turn("soon"), after_seconds=0.3)
    assert client.runs.join(thread, soon["run_id"])["log"] == ["soon", "first", "act"]
    assert client.threads.get(thread)["status"] == "idle"
    http.post("/runs/cancel", json={"thread_id": thread, "run_ids": []}).raise_for_status()
    assert client.runs.get(thread, never["run_id"])["status"] == "pending"
    client.runs.cancel_many(thread_id=thread, status="pending")
    assert client.runs.get(thread, never["run_id"])["status"] == "interrupted"


def test_a_run_without_a_thread_leaves_none_unless_asked(client):
    made = []
    for keep in ("delete", "keep"):
        output = client.runs.wait(
            None, "steps", input=turn("a"), on_completion=keep, on_run_created=made.append
        )
        assert output["log"] == ["a", "first", "act"]
    ids = [run["thread_id"] for run in made]
    assert [found["thread_id"] for found in client.threads.search(ids=ids)] == ids[1:]
    assert client.runs.join(ids[0], made[0]["run_id"])["log"] == ["a", "first", "act"]


def test_a_batch_is_accepted_whole_or_not_at_all(client, thread):
    one = {"assistant_id": "steps", "input": turn("a"), "thread_id": thread}
    with pytest.raises(ConflictError):
        client.runs.create_batch([one, {**one, "multitask_strategy": "reject"}])
    assert client.runs.list(thread) == []
    runs = client.runs.create_batch([one, {"assistant_id": "steps", "input": turn("b")}])
    assert [client.runs.join(r["thread_id"], r["run_id"])["log"][0] for r in runs] == ["a", "b"]


def test_a_missing_thread_is_made_only_on_request(client, tmp_path):
    id = f"{tmp_path}/50%2F ü"
    with pytest.raises(NotFoundError):
        client.runs.create(id, "steps", input={})
    assert client.runs.wait(id, "steps", input={}, if_not_exists="create")["log"] == [
        "first",
        "act",
    ]
    assert client.threads.get(id)["thread_id"] == id


def test_a_client_cannot_set_where_a_run_is_or_who_it_is_for(client, thread):
    forged = dict.fromkeys(["thread_id", "run_id", "__pregel_checkpointer", "graph_id"], "x")
    forged |= {"langgraph_auth_user": {"identity": "root"}, "model": "small"}
    told = client.runs.wait(
        thread,
        "steps",
        input={"do": {"tell": ["thread_id", "graph_id", "model"]}},
        config={"configurable": forged, "callbacks": ["x"], **forged},
        context=forged,
        metadata=forged,
    )["log"][-1]
    assert (told["thread_id"], told["graph_id"], told["model"]) == (thread, "steps", "small")
    assert told["user"] is None
    assert client.threads.get_state(thread)["metadata"]["run_id"] != "x"


def test_a_secret_in_the_config_reaches_the_graph_and_no_reader(client, http, thread):
    listed = {"replicas": ["postgres://u:sk-hush@h/d"], "headers": [["Authorization", "sk-hush"]]}
    config, modes = {"configurable": {"openai_api_key": "sk-hush", **listed}}, ["debug", "events"]
    parts = client.runs.stream(thread, "steps", input={}, config=config, stream_mode=modes)
    assert "sk-hush" not in str(list(parts))
    for path in ("", "/runs", "/history"):
        assert "sk-hush" not in http.get(f"/threads/{thread}{path}").text
    asking = {"do": {"tell": ["openai_api_key"]}}
    told = client.runs.wait(thread, "steps", input=asking, config=config)["log"][-1]
    assert told["openai_api_key"] == "sk-hush"


def test_sleeps_and_signals_wake_in_a_run_of_their_own(client, http, thread):
    do = {"sleep": 0.2, "signal": "paid", "tell": ["api_key"]}
    client.runs.wait(thread, "steps", input={"do": do}, config={"configurable": {"api_key": "k"}})
    until(lambda: "signal" in str(client.threads.get(thread)["interrupts"]))
    sent = http.post(f"/threads/{thread}/signals", json={"name": "paid", "payload": {"sum": 7}})
    assert sent.status_code == 204
    until(lambda: client.threads.get(thread)["status"] == "idle")
    _, payload, told = log_of(client, thread)
    assert (payload, told["api_key"]) == ({"sum": 7}, "k")
    until(lambda: {run["status"] for run in client.runs.list(thread)} == {"success"})


def test_a_factory_makes_the_graph_from_the_config(client, thread):
    output = client.runs.wait(thread, "made", input={}, config={"configurable": {"word": "hi"}})
    assert output["log"] == log_of(client, thread) == ["hi"]


def test_deleting_a_thread_stops_its_run(client, thread, gate):
    held(client, thread, gate)
    client.threads.delete(thread)
    with pytest.raises(NotFoundError):
        client.threads.get(thread)


def test_a_thread_queues_a_hundred_runs(client, http, thread):
    one = {"assistant_id": "steps", "thread_id": thread, "after_seconds": 3600}
    client.runs.create_batch([one] * 100)
    refused = http.post(f"/threads/{thread}/runs", json=one)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    client.threads.delete(thread)


def test_wrong_requests_say_what_is_wrong(client, thread, hooks):
    with pytest.raises(NotFoundError, match="steps, nested"):
        client.runs.create(thread, "nobody")
    with pytest.raises(UnprocessableEntityError, match="multitask_strategy"):
        client.runs.create(thread, "steps", multitask_strategy="both")
    with pytest.raises(UnprocessableEntityError, match="--allow-url"):
        client.runs.create(thread, "steps", webhook=f"{hooks.url}/other")


@pytest.mark.slow("temporal", "postgres")
def test_a_run_ends_at_the_time_limit_which_counts_no_waiting(db, gate):
    with Server(db, env={"BG_JOB_TIMEOUT_SECS": "2"}) as server, server.sdk() as client:
        held, asleep = (client.threads.create()["thread_id"] for _ in range(2))
        client.runs.create(asleep, "steps", input={"do": {"sleep": 2.5}})
        late = client.runs.create(held, "steps", input={"do": {"gate": gate.path}})["run_id"]
        behind = client.runs.create(held, "steps", input={"do": {}})["run_id"]
        assert client.runs.join(held, late)["__error__"]["error"] == "RunTimeoutError"
        assert client.runs.get(held, late)["status"] == "timeout"
        assert client.runs.join(held, behind)["log"] == ["first", "first", "act"]
        until(lambda: client.threads.get(asleep)["values"]["log"] == ["first", "act"])
        assert "timeout" not in [run["status"] for run in client.runs.list(asleep)]


def test_a_sync_node_that_hangs_does_not_keep_its_run_from_timing_out(tmp_path, gate):
    env = {"BG_JOB_TIMEOUT_SECS": "1"}
    with Server(tmp_path / "db", "agents.py:stuck", env=env) as server, server.sdk() as client:
        thread = client.threads.create()["thread_id"]
        run = client.runs.create(thread, "stuck", input={"do": {"gate": gate.path}})["run_id"]
        assert "limit of 1 seconds" in client.runs.join(thread, run)["__error__"]["message"]
        gate.open()
        until(lambda: client.threads.get(thread)["log_status"] != "running")
        stopped = client.threads.get(thread)
        assert stopped["wake_at"] is None and "first" not in stopped["values"]["log"]
        assert client.runs.wait(thread, "stuck")["log"] == ["hang", "first"]
