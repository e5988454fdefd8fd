"""Assistants, threads, state and the store, through the SDK."""

import operator
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from langgraph_sdk.errors import ConflictError, NotFoundError, UnprocessableEntityError

from perdure.checkpoint import connect
from perdure.graph import START, StateGraph
from perdure.types import interrupt
from tests.server.servers import for_secrets, until


def test_each_graph_has_an_assistant_that_describes_it(client):
    [chat] = client.assistants.search(graph_id="chat", metadata={"created_by": "system"})
    assert (chat["name"], chat["description"]) == ("chat", "Says hello.")
    drawn = client.assistants.get_graph(chat["assistant_id"])
    assert [node["id"] for node in drawn["nodes"]] == ["__start__", "reply", "__end__"]
    assert "inner:act" in str(client.assistants.get_graph("nested", xray=True))
    schemas = client.assistants.get_schemas("steps")
    assert set(schemas["state_schema"]["properties"]) == {"log", "do"}
    assert schemas["context_schema"]["properties"]["tone"]["default"] == "plain"
    assert list(client.assistants.get_subgraphs("nested")) == ["inner"]
    assert list(client.assistants.get_subgraphs("nested", "inner")) == ["inner"]
    with pytest.raises(ConflictError):
        client.assistants.delete("chat")


def test_an_assistant_has_versions_and_runs_use_the_chosen_one(client, thread):
    tag, config = {"tag": str(uuid4())}, {"configurable": {"model": "big"}}
    made = client.assistants.create("steps", config, context={"tone": "warm"}, metadata=tag)
    id = made["assistant_id"]
    assert client.assistants.create("chat", assistant_id=id, if_exists="do_nothing") == made
    with pytest.raises(ConflictError):
        client.assistants.create("chat", assistant_id=id)

    def told():
        said = client.runs.wait(thread, id, input={"do": {"tell": ["model"]}})["log"][-1]
        return said["model"], said["tone"]

    changed = client.assistants.update(id, context={"tone": "dry"}, name="Dry", metadata={"n": 2})
    assert (changed["version"], changed["metadata"], told()) == (2, tag | {"n": 2}, ("big", "dry"))
    assert (client.assistants.set_latest(id, 1)["version"], told()) == (1, ("big", "warm"))
    assert client.assistants.update(id, name="Third")["version"] == 3
    assert [one["version"] for one in client.assistants.get_versions(id)] == [3, 2, 1]
    assert client.assistants.count(metadata=tag, name="thi") == 1
    assert client.assistants.search(limit=1, response_format="object")["next"] == "1"
    client.assistants.delete(id, delete_threads=True)
    for get, gone in ((client.assistants.get, id), (client.threads.get, thread)):
        with pytest.raises(NotFoundError):
            get(gone)


def test_threads_are_found_by_metadata_status_and_values(client):
    tag = {"tag": str(uuid4())}
    extras = [{"n": 1, "deep": {"list": ["a", "b"], "k": "\0"}}, {"n": True}, {"n": "1"}]
    ids = [client.threads.create(metadata=tag | extra)["thread_id"] for extra in extras]
    client.runs.wait(ids[1], "steps", input={"log": ["x"], "do": {"ask": ["?"]}})

    def found(extra=(), **options):
        listed = client.threads.search(metadata=tag | dict(extra), **options)
        return [ids.index(one["thread_id"]) for one in listed]

    assert (found(), found(sort_order="asc", limit=1, offset=1)) == ([2, 1, 0], [1])
    assert [found(extra) for extra in extras] == [[0], [1], [2]]
    assert (found({"deep": {"list": ["b"]}}), found({"deep": {"list": "b"}})) == ([0], [])
    assert found(status="interrupted") == found(values={"log": ["x"]}) == [1]
    assert found(sort_by="updated_at")[0] == 1
    assert client.threads.count(metadata=tag, status="idle") == 2
    extract = {"last": "values.log[-1]"}
    assert client.threads.search(ids=[ids[1]], select=["status"], extract=extract) == [
        {"status": "interrupted", "extracted": {"last": "first"}}
    ]
    assert client.threads.update(ids[0], metadata={"n": 5})["metadata"]["tag"] == tag["tag"]
    assert (found({"n": 1}), found({"n": 5.0})) == ([], [0])


def test_a_thread_is_created_once(client, thread):
    with pytest.raises(ConflictError):
        client.threads.create(thread_id=thread)
    assert client.threads.create(thread_id=thread, if_exists="do_nothing")["thread_id"] == thread
    assert client.threads.get_state(thread)["values"] == {}


def test_state_can_be_seeded_edited_paged_copied_and_pruned(client):
    seed = [{"updates": [{"values": {"log": ["seed"]}, "as_node": "first"}]}]
    thread = client.threads.create(graph_id="steps", supersteps=seed)["thread_id"]
    assert client.runs.wait(thread, "steps")["log"] == ["seed", "act"]
    edit = client.threads.update_state(thread, {"log": ["edit"]}, as_node="act")["checkpoint"]
    newest, *older = client.threads.get_history(thread)
    assert (newest["checkpoint"], newest["parent_checkpoint"]) == (edit, older[0]["checkpoint"])
    assert client.threads.get_history(thread, before=edit) == older
    assert client.threads.get_history(thread, metadata={"source": "loop"}) == older[:1]
    at = older[0]["checkpoint"]
    assert client.threads.get_state(thread, at)["values"] == {"log": ["seed", "act"]}
    by_id = client.threads.get_state(thread, checkpoint_id=at["checkpoint_id"], select=["next"])
    assert by_id == {"next": []}
    with pytest.raises(UnprocessableEntityError, match="nobody"):
        client.threads.update_state(thread, {}, as_node="nobody")
    copy = client.threads.copy(thread)["thread_id"]
    assert client.threads.prune([thread], strategy="keep_latest") == {"pruned_count": 1}
    assert [len(client.threads.get_history(one)) for one in (thread, copy)] == [1, 3]
    assert client.threads.prune([thread, copy, "none"]) == {"pruned_count": 2}


def test_a_subgraphs_state_shows_in_its_task(client, thread):
    client.runs.wait(thread, "nested", input={"do": {"ask": ["?"]}})
    [task] = client.threads.get_state(thread, subgraphs=True)["tasks"]
    assert task["state"]["next"] == ["act"]
    [task] = client.threads.get_state(thread)["tasks"]
    assert client.threads.get_state(thread, task["checkpoint"])["values"]["log"] == ["first"]


@pytest.mark.slow("temporal", "postgres")
def test_a_thread_goes_when_its_time_is_up(client):
    id = client.threads.create(ttl=0.001)["thread_id"]
    until(lambda: not client.threads.search(ids=[id]))


class State(TypedDict):
    log: Annotated[list, operator.add]
    do: dict


@pytest.mark.parametrize("served", [True, False])
def test_a_thread_that_a_script_wrote_shows_too(server, client, served, monkeypatch):
    for name, value in for_secrets(server.db).items():
        monkeypatch.setenv(name, value)
    builder = StateGraph(State).add_node("first", lambda _: {"log": ["script"]})
    builder.add_node("act", lambda _: interrupt("?")).add_edge(START, "first")
    id = f"order/{uuid4()}"
    with connect(server.db) as saver:
        graph = builder.add_edge("first", "act").compile(saver, name=None if served else "other")
        graph.invoke({"do": {"ask": ["?"]}}, {"configurable": {"thread_id": id}})
    [found] = client.threads.search(ids=[id], status="interrupted")
    assert (found["values"]["log"], found["graph_id"]) == (
        ["script"],
        "steps" if served else "other",
    )
    assert [one["next"] for one in client.threads.get_history(id, limit=2)] == [["act"], ["first"]]
    assert client.threads.update(id, metadata={"seen": True})["metadata"] == {"seen": True}
    if served:
        assert client.runs.wait(id, "steps", command={"resume": "ok"})["log"] == ["script", "ok"]
    else:
        with pytest.raises(ConflictError, match="no graph"):
            client.threads.update_state(id, {})


def test_the_store_is_the_one_that_graphs_use(client):
    store, top = client.store, str(uuid4())
    for n in range(3):
        store.put_item([top, f"user{n % 2}"], f"key{n}", {"n": n})
    assert store.get_item([top, "user1"], "key1")["value"] == {"n": 1}
    found = store.search_items([top], filter={"n": {"$gt": 1}})["items"]
    assert [(item["namespace"], item["key"]) for item in found] == [([top, "user0"], "key2")]
    assert store.list_namespaces([top])["namespaces"] == [[top, "user0"], [top, "user1"]]
    store.delete_item([top, "user1"], "key1")
    assert store.get_item([top, "user1"], "key1") is None
    client.runs.wait(None, "steps", input={"do": {"remember": top}})
    assert store.get_item(["notes"], top)["value"] == {"by": "graph"}
    with pytest.raises(UnprocessableEntityError, match="empty"):
        store.put_item([""], "key", {})


def test_health_and_metrics(client, http):
    client.runs.wait(None, "steps", input={})
    assert http.get("/ok?check_db=1").json() == {"ok": True}
    assert http.get("/info").json()["name"] == "perdure"
    counted = 'perdure_runs_ended_total{status="success"} '
    until(lambda: counted in http.get("/metrics").text)  # just after the run's end is stored


def test_a_cron_can_be_made_found_changed_and_deleted(client, http, thread):
    cron = client.crons.create_for_thread(
        thread, "steps", schedule="0 9 1 7 *", timezone="Asia/Kolkata", input={"log": ["a"]}
    )
    assert "-07-01T03:30:00" in cron["next_run_date"]
    changed = client.crons.update(cron["cron_id"], timezone="UTC", metadata={"n": 1})
    assert "-07-01T09:00:00" in changed["next_run_date"]
    assert changed["payload"]["input"] == {"log": ["a"]}
    older = http.patch(f"/runs/crons/{cron['cron_id']}", json={"checkpoint_during": False})
    assert older.json()["payload"]["durability"] == "exit"
    assert client.crons.update(cron["cron_id"], enabled=False)["next_run_date"] is None
    [found] = client.crons.search(thread_id=thread, metadata={"n": 1}, enabled=False)
    client.crons.delete(found["cron_id"])
    assert client.crons.count(thread_id=thread) == 0
    for wrong in ({"schedule": "0 0 30 2 *"}, {"schedule": "soon"}, {"timezone": "../Mars"}):
        with pytest.raises(UnprocessableEntityError):
            client.crons.create("steps", **{"schedule": "* * * * *", **wrong})
