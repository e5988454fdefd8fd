"""The routes that the page acts through, on a real server."""

from datetime import date

import pytest

from perdure.agents import Agent
from tests.server.servers import until
from tests.studio.graphs import Customer, Desk, Model
from tests.studio.pages import REFUND


@pytest.fixture(scope="module")
def http(studio):
    with studio.http() as client:
        yield client


def get(http, name, /, **query):
    return http.get(f"/studio/api/{name}", params=query).raise_for_status().json()


def post(http, name, body, **query):
    return http.post(f"/studio/api/{name}", params=query, json=body)


def queue(http, thread, graph, **order):
    return http.post(f"/threads/{thread}/runs", json={"assistant_id": graph, **order})


def at_rest(http, thread):
    return until(lambda: not (found := get(http, "thread", id=thread))["runs"] and found)


def test_whoever_answers_second_learns_the_first_answer_at_once(http, script, tmp_path):
    (hold := tmp_path / "hold").touch()
    thread = script.run("waits", {"kind": "slow", "given": str(hold)})
    shown = get(http, "thread", id=thread)
    asked = {"id": thread, "head": shown["head"], "question": shown["waits"][0]["id"]}
    assert get(http, "question", **asked) == {"open": True, "moved": False, "answer": None}
    won, lost = (
        queue(http, thread, "waits", command={"resume": {asked["question"]: answer}})
        for answer in (True, False)
    )
    assert lost.status_code == 409
    verdict = get(http, "question", **asked, run=won.json()["run_id"])
    assert (verdict["open"], verdict["over"], verdict["answer"]["answer"]) == (False, False, True)
    assert get(http, "thread", id=thread)["waits"] == []
    hold.unlink()
    assert at_rest(http, thread)["refused"] is None
    verdict = get(http, "question", **asked, run=won.json()["run_id"])
    assert (verdict["moved"], verdict["error"], verdict["answer"]["answer"]) == (True, None, True)


def test_an_action_on_a_thread_that_has_moved_on_is_refused(http, script):
    thread = script.run("budgeted", {"n": 0, "until": 100})
    seen = {"id": thread, "seen": get(http, "thread", id=thread)["updated_at"]}
    get(http, "options", **seen)
    raises = [post(http, "budget", {"limit": "steps", "amount": n}, **seen) for n in (5, 50)]
    assert [response.status_code for response in raises] == [204, 409]
    assert http.get("/studio/api/options", params=seen).status_code == 409


def test_a_cancel_drops_no_run_that_was_not_shown(http, script):
    thread = script.run("support", {"messages": "Hello"})
    queue(http, thread, "support", input=REFUND, after_seconds=3600).raise_for_status()
    assert post(http, "cancel", {"runs": []}, id=thread).status_code == 409
    [run] = get(http, "thread", id=thread)["runs"]
    assert run["says"] == "I want a refund."
    assert post(http, "cancel", {"runs": [run["id"]]}, id=thread).status_code == 204


def test_an_edit_changes_what_the_form_changed_and_keeps_every_type(http, script):
    ada = Customer(name="Ada", credit=5, since=date(2020, 1, 2))
    extras = {"due": date(2030, 1, 1), "pair": (1, 2), 7: "seven", "size": 1}
    thread = script.run("account", {"customer": ada, "extras": extras})
    step = get(http, "step", id=thread)["id"]
    shown = get(http, "state", id=thread, step=step)["values"]

    def edit(**changed):
        return post(http, "edit", {"step": step, "changed": changed}, id=thread)

    assert "Did you mean 'notes'" in edit(ntoes=[]).json()["detail"]
    assert edit(customer={"credit": -1}).json()["detail"].startswith("customer.credit\n")
    edit(
        customer={**shown["customer"], "tier": "gold"},
        extras={**shown["extras"], "size": 2, "due": "2031-01-01"},
        notes=[*shown["notes"], "edited"],
    ).raise_for_status()
    values = script.state("account", thread).values
    assert values["customer"] == ada.model_copy(update={"tier": "gold"})
    assert values["extras"] == {**extras, "size": 2, "due": date(2031, 1, 1)}
    assert values["notes"] == ["served", "edited"]


def test_the_options_have_the_context_that_a_script_gave(http, script):
    thread = script.run("account", {}, context=Desk("eu", "Bo"))
    assert get(http, "options", id=thread)["context"] == {"region": "eu", "clerk": "Bo"}


def test_a_paused_steps_state_has_the_work_that_is_finished(http, script):
    step = get(http, "step", id=script.run("mixed", {"given": ["asks", "finishes"]}))
    assert (step["values"]["got"], step["unmerged"]) == ("early", [])


def test_a_message_leads_to_its_turn_and_the_calls_since(http, script):
    thread = script.run("support", {"messages": "Hello"})
    script.run("support", REFUND, thread)
    step = get(http, "step", id=thread)
    first, second = (
        get(http, "turn", id=thread, step=step["id"], index=n, message=message["id"])
        for n, message in list(enumerate(step["values"]["messages"]))[1:3]
    )
    assert ("Hello" in str(first["input"]), "a refund" in str(second["input"])) == (True, True)
    assert second["calls"] == ["look_up_order"]


def test_the_children_that_failed_come_first(http, script, tmp_path):
    (broken := tmp_path / "broken").touch()
    thread = script.run("job", {"size": 4, "broken": str(broken)})
    until(lambda: get(http, "thread", id=thread)["status"] == "error")
    found = get(http, "children", id=thread, limit=2)
    assert ([one["status"] for one in found["items"]], found["more"]) == (["error", "done"], True)


def test_a_limit_shows_its_use_and_whom_it_has_paused(http, script):
    paused = next(
        thread
        for thread in (script.run("rationed", {"n": 0}) for _ in range(3))
        if script.state("rationed", thread).next
    )
    found = get(http, "limits")
    [limit] = found["limits"]
    assert (limit["name"], limit["amounts"]) == ("quota", [{"kind": "rate", "most": 2, "used": 2}])
    assert paused in [one["thread_id"] for one in found["paused"] if one["limit"] == "quota"]


def test_two_experiments_are_paired_with_what_got_worse_first(http, script):
    script.experiments("api")
    assert {"api-old", "api-new"} <= {one["name"] for one in get(http, "experiments")}
    alone = get(http, "experiment", name="api-new", offset=1)
    assert [case["now"]["scores"] for case in alone["cases"]] == [{"exact": 1}, {"exact": 0}]
    paired = get(http, "experiment", name="api-new", against="api-old")
    assert [case["number"] for case in paired["cases"]] == [2, 0, 1]
    assert [paired["differences"]["exact"][key] for key in ("worse", "better")] == [[2], [0]]


def test_a_thread_is_replayed_on_the_served_code(http, script):
    same = script.run("teller", {"prompt": "Pay."})
    with Agent("Hinder.", model=Model(["No."]), name="teller", db=script.saver) as old:
        other = old.run_sync("Pay.").session_id
    assert post(http, "replay", {}, id=same).json() == {"divergence": None}
    assert "- Hinder.\n+ Help." in post(http, "replay", {}, id=other).json()["divergence"]
    unrecorded = post(http, "replay", {}, id=script.run("counter", {"n": 0, "until": 1}))
    assert (unrecorded.status_code, "was not recorded" in unrecorded.text) == (409, True)
