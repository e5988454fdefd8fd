import json
import socket
from itertools import islice

import pytest

from tests.server.servers import until

HI = {"messages": [{"role": "user", "content": "hi"}]}


def names(parts):
    return [part.event for part in parts]


def test_a_stream_opens_with_metadata_and_closes_with_end(client, thread):
    made = []
    modes = ["values", "updates"]
    parts = list(
        client.runs.stream(thread, "steps", input={}, stream_mode=modes, on_run_created=made.append)
    )
    assert names(parts) == ["metadata", "updates", "values", "updates", "values", "end"]
    assert made == [{"run_id": parts[0].data["run_id"], "thread_id": thread}]
    assert parts[-2].data == {"log": ["first", "act"]}


def test_a_failed_stream_closes_with_error(client):
    *_, last = client.runs.stream(None, "steps", input={"do": {"fail": "a\n\nevent: end"}})
    assert (last.event, last.data["message"]) == ("error", "a\n\nevent: end")


def test_tokens_come_as_chunks_and_as_growing_messages(client, thread):
    modes = ["messages-tuple", "messages"]
    parts = list(client.runs.stream(thread, "chat", input=HI, stream_mode=modes))
    chunks = [part.data for part in parts if part.event == "messages"]
    assert len(chunks) > 1
    assert "".join(chunk["content"] for chunk, _ in chunks) == "Hello there, friend"
    assert chunks[0][1]["langgraph_node"] == "reply"
    whole = [part.data[0] for part in parts if part.event == "messages/partial"][-1]
    assert (whole["type"], whole["content"]) == ("ai", "Hello there, friend")
    assert names(parts).count("messages/metadata") == 1
    asked, answered = client.threads.get_state(thread)["values"]["messages"]
    assert (asked["type"], bool(asked["id"]), answered["id"]) == ("human", True, whole["id"])


def test_subgraph_events_carry_their_namespace(client):
    parts = client.runs.stream(
        None, "nested", input={}, stream_mode="updates", stream_subgraphs=True
    )
    assert [name.partition(":")[0] for name in names(parts)[1:-1]] == [
        *["updates|inner"] * 2,
        "updates",
    ]


def test_the_events_mode_gives_langchains_events(client):
    parts = list(client.runs.stream(None, "chat", input=HI, stream_mode=["events", "values"]))
    events = [part.data for part in parts if part.event == "events"]
    assert (events[0]["event"], events[0]["parent_ids"]) == ("on_chain_start", [])
    tokens = [e["data"]["chunk"]["content"] for e in events if e["event"] == "on_chat_model_stream"]
    assert "".join(tokens) == "Hello there, friend"
    assert "values" in names(parts)


def test_a_stream_resumes_after_its_last_event(client, thread, gate):
    do = {"emit": 3, "gate": gate.path}
    run = client.runs.create(thread, "steps", input={"do": do}, stream_mode=["custom", "updates"])
    seen = []
    for part in client.runs.join_stream(thread, run["run_id"]):
        seen.append(part)
        if part.data == "waiting":
            break
    gate.open()
    rest = list(client.runs.join_stream(thread, run["run_id"], last_event_id=seen[-1].id))
    assert names(rest) == ["updates", "end"]
    assert list(client.runs.join_stream(thread, run["run_id"], last_event_id="-1")) == seen + rest
    picked = client.runs.join_stream(thread, run["run_id"], stream_mode="updates")
    assert names(picked) == ["metadata", "updates", "updates", "end"]
    assert names(client.runs.join_stream(thread, run["run_id"], last_event_id="?"))[0] == "gap"


@pytest.mark.parametrize(("choice", "status"), [("cancel", "interrupted"), ("continue", "success")])
def test_a_client_chooses_what_its_leaving_does(client, http, thread, gate, choice, status):
    body = {"assistant_id": "steps", "input": {"do": {"gate": gate.path}}, "on_disconnect": choice}
    with http.stream("POST", f"/threads/{thread}/runs/stream", json=body) as response:
        gate.reached()
    if choice == "continue":
        gate.open()
    http.get(response.headers["content-location"] + "/join")
    assert client.runs.list(thread)[0]["status"] == status


def test_a_client_that_reads_nothing_stalls_no_run_and_misses_nothing(server, client, thread, gate):
    client.runs.create(thread, "steps", input={"do": {"gate": gate.path}})
    do = {"emit": 300, "pad": 50_000}
    run = client.runs.create(thread, "steps", input={"do": do}, stream_mode="custom")["run_id"]
    with socket.create_connection(("127.0.0.1", server.port)) as slow:
        path = f"/threads/{thread}/runs/{run}/stream"
        slow.sendall(f"GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
        slow.recv(1)
        gate.open()
        until(lambda: client.runs.get(thread, run)["status"] == "success")
        ids = [int(line[4:]) for line in slow.makefile("rb") if line.startswith(b"id: ")]
    assert ids == list(range(301))


def test_a_threads_stream_follows_one_run_after_another(client, thread, gate):
    client.runs.wait(thread, "steps", input={})
    inputs = ({"do": {"gate": gate.path}}, {"do": {}})
    runs = [client.runs.create(thread, "steps", input=given) for given in inputs]

    def told(count, **options):
        parts = client.threads.join_stream(thread, **options)
        first = next(parts)
        gate.open()  # only now, since a stream leaves out the runs that are over
        return [first, *islice(parts, count - 1)]

    parts = told(10)
    assert [p.data["run_id"] for p in parts if p.data.get("status") == "run_done"] == [
        run["run_id"] for run in runs
    ]
    assert told(5, last_event_id=parts[4].id) == parts[5:]


def test_a_threads_stream_has_each_edit_in_its_place(client, thread):
    def edit(word):
        client.threads.update_state(thread, {"log": [word]}, as_node="act")

    def told(count, last_id):
        modes = ["lifecycle", "state_update"]
        parts = client.threads.join_stream(thread, last_event_id=last_id, stream_mode=modes)
        return list(islice(parts, count))

    for words in (["one", "two"], ["three"]):
        client.runs.wait(thread, "steps", input={})
        for word in words:
            edit(word)
    parts, run = told(7, "-"), ["metadata"] * 2
    assert names(parts) == [*run, "state_update", "state_update", *run, "state_update"]
    edits = [part.data["state"]["values"]["log"][-1] for part in parts if "state" in part.data]
    assert edits == ["one", "two", "three"]
    for seen in range(1, 7):
        assert told(7 - seen, parts[seen - 1].id) == parts[seen:]


def test_an_edit_reaches_those_who_follow_the_thread(client, http, thread):
    client.runs.wait(thread, "steps", input={})
    client.threads.update_state(thread, {"log": ["earlier"]}, as_node="act")
    with http.stream("GET", f"/threads/{thread}/stream?stream_modes=state_update") as stream:
        data = (line[5:] for line in stream.iter_lines() if line.startswith("data:"))
        for word in ("one", "two"):
            client.threads.update_state(thread, {"log": [word]}, as_node="act")
            heard = json.loads(next(data))
            assert (heard["thread_id"], heard["state"]["values"]["log"][-1]) == (thread, word)


def test_an_empty_list_of_modes_means_values(client):
    parts = client.runs.stream(None, "steps", input={}, stream_mode=[])
    assert set(names(parts)) == {"metadata", "values", "end"}


def test_a_threads_stream_goes_on_after_a_run_that_was_deleted(client, thread):
    client.runs.wait(thread, "steps", input={})
    parts = client.threads.join_stream(thread, last_event_id="-", stream_mode="lifecycle")
    _, done = islice(parts, 2)
    client.runs.delete(thread, done.data["run_id"])
    later = client.runs.create(thread, "steps", input={})
    parts = client.threads.join_stream(thread, last_event_id=done.id, stream_mode="lifecycle")
    assert next(parts).data["run_id"] == later["run_id"]
