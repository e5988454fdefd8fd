"""One user can neither read nor change what is another's, on any route."""

import json
import re

import pytest
from langgraph_sdk.errors import (
    AuthenticationError,
    ConflictError,
    NotFoundError,
    PermissionDeniedError,
)

from tests.server.servers import Server, for_secrets
from tests.support.databases import new_database

KEY = "the-operators-key"
MARK = "only-for-ada"


def _serving(request, name, kind):
    with new_database(request, kind) as db:
        env = {"PERDURE_API_KEY": KEY, **for_secrets(db)}
        with Server(db, "--config", f"{name}.json", env=env) as server:
            yield server


@pytest.fixture(scope="module")
def bare(request):
    yield from _serving(request, "bare", "sqlite")


@pytest.fixture(scope="module")
def ruled(request):
    yield from _serving(request, "ruled", "postgres")


def belongings(ada):
    marked = {"metadata": {"mark": MARK}}
    thread = ada.threads.create(**marked)["thread_id"]
    ada.runs.wait(thread, "steps", input={"log": [MARK], "do": {"ask": [MARK]}})
    ada.store.put_item(["box"], "key", {"mark": MARK})
    return {
        "thread_id": thread,
        "run_id": ada.runs.create(thread, "steps", after_seconds=3600, **marked)["run_id"],
        "checkpoint_id": ada.threads.get_state(thread)["checkpoint_id"],
        "assistant_id": ada.assistants.create("nested", **marked)["assistant_id"],
        "cron_id": ada.crons.create("steps", schedule="0 0 1 1 *", **marked)["cron_id"],
        "namespace": "inner",
    }


def everything(ada, ids):
    thread = ids["thread_id"]
    crons = [{**cron, "now": None} for cron in ada.crons.search()]
    return [
        *(ada.threads.search(), ada.threads.get_history(thread), ada.runs.list(thread), crons),
        *(ada.assistants.search(), ada.store.search_items([])),
    ]


def bodies(path, ids):
    """Requests that are valid for the route, and aim at the things with these ids."""
    thread, run = ids["thread_id"], {"assistant_id": "steps", "schedule": "0 0 1 1 *"}
    if path == "/runs/batch":
        return [[{**run, "thread_id": thread, "if_not_exists": "create"}]]
    common = {"name": "x", "version": 1, "graph_id": "steps", "schedule": "0 0 1 1 *"}
    common |= {"namespace": ["box"], "key": "key", "value": {}, "thread_ids": [thread]}
    if path.endswith(("/search", "/count", "/namespaces")):
        return [{}, {"ids": [thread], "user_id": "ada", "metadata": {"team": "ada"}}]
    if path == "/runs/cancel":
        return [{"status": "all"}, {"run_ids": [ids["run_id"]]}, {"thread_id": thread}]
    if path in ("/threads", "/assistants"):
        return [{**common, **ids, "if_exists": how} for how in ("raise", "do_nothing")]
    aimed = {"config": {"configurable": ids}, "checkpoint": {"thread_id": thread}}
    return [
        {**common, **run, **aimed, "input": {}, "if_not_exists": "create"},
        {**common, **run, "command": {"resume": "yes"}, "multitask_strategy": "rollback"},
        {**common, "assistant_id": ids["assistant_id"]},
    ]


@pytest.mark.parametrize("rules", ["bare", "ruled"])
@pytest.mark.slow("ruled")
def test_no_route_shows_or_changes_what_is_another_users(request, rules):
    server = request.getfixturevalue(rules)
    ada, eve, nobody = server.sdk("ada"), server.http("eve"), server.http()
    ids = belongings(ada)
    before, walked = everything(ada, ids), 0
    for path, methods in eve.get("/openapi.json").json()["paths"].items():
        if path.startswith("/loop"):  # it keeps nothing
            continue
        url = re.sub(r"{(\w+)(:\w+)?}", lambda match: ids.get(match[1], "x"), path)
        for method, about in methods.items():
            assert nobody.request(method, url).status_code == (200 if path == "/ok" else 401), path
            for body in bodies(path, ids) if "requestBody" in about else [None]:
                query = {"namespace": "box", "key": "key"} if "store" in path else None
                response = eve.request(method, url, json=body, params=query)
                assert MARK not in response.text, (method, path)
                theirs = re.search("{(thread|assistant|cron)_id}", path)
                expected = [404] if theirs else [200, 204, 404, 409]
                if not path.startswith("/studio"):  # whose bodies this test does not know
                    assert response.status_code in expected, (method, path, response.text)
                walked += 1
    assert walked > 80
    assert everything(ada, ids) == before
    assert MARK in json.dumps(before)
    assert eve.post("/threads/count", json={"ids": [ids["thread_id"]]}).json() == 0


def test_a_run_is_not_reached_through_another_thread(bare):
    ids, eve = belongings(bare.sdk("bo")), bare.sdk("eve")
    with pytest.raises(NotFoundError):
        eve.runs.get(eve.threads.create()["thread_id"], ids["run_id"])


def test_the_graph_knows_its_caller_and_the_caller_cannot_lie(bare):
    cy, forged = bare.sdk("cy@red"), {"user_id": "root", "langgraph_auth_user_id": "root"}
    thread = cy.threads.create()["thread_id"]
    asking = {"do": {"tell": list(forged)}}
    told = cy.runs.wait(thread, "steps", input=asking, config={"configurable": forged})["log"][-1]
    assert [told[key] for key in (*forged, "owner")] == ["cy@red"] * 3
    assert told["user"] == ["cy@red", "red"]
    parts = list(cy.runs.stream(thread, "steps", input={}, stream_mode=["debug", "events"]))
    assert "t0ps3cret" not in str([parts, cy.runs.list(thread), cy.threads.get_history(thread)])
    assert bare.sdk(KEY).threads.get(thread)["user_id"] == "cy@red"


@pytest.mark.parametrize("graph", ["steps", "personal"])
def test_an_answer_keeps_the_context_of_its_run_beside_what_the_server_adds(bare, graph):
    hal, usual = bare.sdk("hal"), {"tone": "live"} if graph == "steps" else {}
    assistant = hal.assistants.create(graph, context=usual)["assistant_id"]
    thread, asking = hal.threads.create()["thread_id"], {"do": {"ask": ["1?", "2?"], "tell": []}}
    hal.runs.wait(thread, assistant, input=asking, context={"tone": "dry run"})
    hal.runs.wait(thread, assistant, command={"resume": "a"})
    assert hal.runs.wait(thread, assistant, command={"resume": "b"})["log"][-1]["tone"] == "dry run"
    fresh = hal.runs.wait(thread, assistant, input={"do": {"tell": []}})
    assert fresh["log"][-1]["tone"] == usual.get("tone", "plain")


def test_an_answer_does_not_go_on_with_half_of_a_context_that_held_a_secret(bare):
    hal, context = bare.sdk("hal"), {"tone": "smtp://hal:pw@dry-run"}
    thread, asking = hal.threads.create()["thread_id"], {"do": {"ask": ["1?"], "tell": []}}
    hal.runs.wait(thread, "steps", input=asking, context=context)
    with pytest.raises(Exception, match="reads the context"):
        hal.runs.wait(thread, "steps", command={"resume": "a"})
    assert hal.runs.wait(thread, "steps", context=context)["log"][-1]["tone"] == context["tone"]


def test_users_run_with_the_operators_secrets_and_do_not_read_them(bare):
    operator, ivy = bare.sdk(KEY), bare.sdk("ivy")
    operator.assistants.update("made", config={"configurable": {"word": "hi", "api_key": "k-55"}})
    assert ivy.runs.wait(None, "made", input={})["log"] == ["hi"]
    assert ivy.assistants.get("made")["config"] == {"configurable": {"word": "hi"}}
    assert "k-55" not in str([ivy.assistants.search(), ivy.assistants.get_versions("made")])
    assert "k-55" in str(operator.assistants.get("made"))


def test_each_user_has_a_store_of_their_own(bare):
    bare.sdk("d.e").store.put_item(["mine"], "key", {"n": 1})
    assert bare.sdk("d.e").store.list_namespaces(max_depth=1)["namespaces"] == [["mine"]]
    for other in ("*", "d%2Ee", "d"):
        assert bare.sdk(other).store.list_namespaces()["namespaces"] == []
    assert bare.sdk(KEY).store.get_item(["users", "d%2Ee", "mine"], "key")["value"] == {"n": 1}


def test_a_named_approver_may_answer_and_learns_nothing(bare):
    fay, boss = bare.sdk("fay"), bare.sdk("boss")
    thread = fay.threads.create()["thread_id"]
    fay.runs.wait(thread, "steps", input={"do": {"ask": ["Pay?"], "allowed": ["boss"]}})
    with pytest.raises(Exception, match="PermissionError"):
        fay.runs.wait(thread, "steps", command={"resume": "self"})
    assert boss.runs.wait(thread, "chat", command={"resume": "ok", "update": {"log": ["x"]}}) == {}
    assert fay.threads.get(thread)["values"]["log"] == ["first", "ok"]
    with pytest.raises(NotFoundError):
        boss.threads.get(thread)


def test_an_approver_streams_nothing_and_hears_when_they_are_late(bare):
    fay, boss = bare.sdk("fay"), bare.sdk("boss")
    thread = fay.threads.create()["thread_id"]
    fay.runs.wait(thread, "steps", input={"do": {"ask": ["Pay?"], "allowed": ["boss"]}})
    answer = {"command": {"resume": "ok"}}
    parts = boss.runs.stream(thread, "steps", **answer, stream_mode=["values", "debug", "events"])
    assert [part.event for part in parts] == ["metadata", "end"]
    with pytest.raises(ConflictError, match="has its answer"):
        boss.runs.create(thread, "steps", **answer)
    with pytest.raises(NotFoundError):
        bare.sdk("eve").runs.create(thread, "steps", **answer)


def test_an_approver_hears_of_an_unfit_answer_and_not_of_the_runs_error(bare):
    fay, boss = bare.sdk("fay"), bare.sdk("boss")
    thread = fay.threads.create()["thread_id"]
    do = {"ask": ["How much?"], "allowed": ["boss"], "number": True, "block": "asthma"}
    fay.runs.wait(thread, "steps", input={"do": do})
    with pytest.raises(Exception, match="valid integer"):
        boss.runs.wait(thread, "steps", command={"resume": "much"})
    with pytest.raises(Exception, match="TypeError: An internal error occurred"):
        boss.runs.wait(thread, "steps", command={"resume": 5})


def test_handlers_can_share_a_thread_and_forbid_an_action(ruled):
    gus, intern = ruled.sdk("gus@blue"), ruled.sdk("intern@blue")
    thread = gus.threads.create(metadata={"team": "red"})
    assert thread["metadata"] == {"team": "blue"}
    gus.runs.wait(id := thread["thread_id"], "steps", input={})
    told = intern.runs.wait(id, "steps", input={"do": {"tell": []}})["log"][-1]
    assert (told["owner"], told["user"][0]) == ("gus@blue", "intern@blue")
    with pytest.raises(PermissionDeniedError):
        intern.threads.delete(id)
    assert [part.event for part in intern.runs.stream(None, "steps", input={})][-1] == "end"
    gus.threads.delete(id)


def test_a_failing_handler_lets_nobody_in(bare):
    with pytest.raises(AuthenticationError, match="Who are you"):
        bare.sdk().threads.search()
    failed = bare.http("crash").get("/info")
    assert (failed.status_code, "hunter2" in failed.text) == (500, False)
    assert bare.http().get("/info", headers={"X-Api-Key": KEY}).json()["user_id"] is None
