"""More of Studio in Chromium than CI has time for. `make test-studio` runs it."""

import json
import re
from datetime import date

import pytest
from langchain_core.messages import AIMessage
from playwright.sync_api import expect

from perdure import agents
from perdure.checkpoint import connect
from perdure.durable import Budget
from perdure.evals import read_cases
from perdure.types import Command
from tests.server.servers import PROJECT, Server, until
from tests.studio import graphs
from tests.studio.conftest import Script, Studio
from tests.studio.graphs import Customer, Desk
from tests.studio.pages import REFUND, button, got, question, rows, said, say, status


def visit(page, studio, thread, query=""):
    page.goto(f"{studio.url}/#/threads/{thread}{query}")
    expect(page.locator("h1 .id")).to_have_text(thread)


def alert(within):
    return within.get_by_role("alert")


def click_at(page, target):
    """As a hand does, whatever is there by now."""
    page.mouse.click(target["x"] + 8, target["y"] + 8)


def asking(script, given):
    return script.run("waits", {"kind": "question", "given": given})


# An action does what the person meant


@pytest.mark.parametrize("is_slow", [True, False])
def test_a_losing_answer_is_told_so_and_keeps_its_text(tabs, studio, script, tmp_path, is_slow):
    if is_slow:
        (tmp_path / "hold").touch()
    thread = script.run("waits", {"kind": "slow", "given": str(tmp_path / "hold")})
    winner, loser = tabs(), tabs()
    for page in (winner, loser):
        visit(page, studio, thread)
    button(loser, "Write an answer").click()
    loser.get_by_label("Answer").fill("Not this one")
    button(loser, "Send answer").click()
    expect(alert(loser)).to_contain_text("Not sent yet")
    stale = loser.request.get(f"{studio.url}/studio/api/thread?id={thread}").text()
    loser.route("**/api/thread?*", lambda route: route.fulfill(body=stale))

    button(winner, "Approve").click()
    expect(winner.locator(".notice.live" if is_slow else ".toasts .ok")).to_be_visible()
    button(loser, "Send answer").click()
    expect(alert(loser)).to_contain_text("Someone else answered true")
    loser.unroute("**/api/thread?*")
    (tmp_path / "hold").unlink(missing_ok=True)
    for page in (winner, loser):
        expect(status(page)).to_have_text("done")
        expect(page.locator(".notices .bad")).to_have_count(0)
    expect(winner.locator(".question")).to_have_count(0)
    expect(loser.get_by_label("Answer")).to_have_value("Not this one")
    assert got(script, thread) is True


def test_a_background_runs_question_is_shown_as_paused_and_answered(page, studio, script):
    config = {"configurable": {"thread_id": "in-the-background"}}
    script.graph("waits").start({"kind": "question", "given": "Go?"}, config)
    visit(page, studio, "in-the-background")
    expect(status(page)).to_have_text("paused")
    button(page, "Approve").click()
    expect(page.locator(".toasts .ok")).to_contain_text("was taken")
    expect(status(page)).to_have_text("done")


def test_an_answer_is_seen_to_be_taken_where_no_steps_are_stored(page, studio, script):
    visit(page, studio, script.run("support", REFUND, durability="exit"))
    button(page, "Approve").click()
    expect(page.locator(".toasts .ok")).to_contain_text("was taken")


def test_whoever_is_still_typing_is_told_who_answered(page, studio, script):
    thread = script.run("waits", {"kind": "form"})
    page.goto(f"{studio.url}/#/inbox")
    (card := question(page, thread)).get_by_label("note").fill("Half a thought")
    script.run("waits", Command(resume={"decision": "publish"}), thread, user_id="bob")
    expect(alert(card)).to_contain_text('bob answered {decision: "publish"}')
    expect(card.get_by_label("note")).to_have_value("Half a thought")
    expect(button(card, "Send answer")).to_have_count(0)
    button(card, "Dismiss").click()
    expect(card).to_have_count(0)


def test_a_slow_double_click_answers_only_the_question_that_was_seen(tabs, studio, script):
    thread = script.run("waits", {"kind": "twice"})
    (page := tabs(guarded=True)).clock.install()
    visit(page, studio, thread)
    expect(button(page, "Approve")).to_be_enabled()
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 10)
    page.route("**/api/question?*", lambda r: until(lambda: is_asked("Second?")) and r.continue_())

    def is_asked(text):
        return [one.value for one in script.state("waits", thread).interrupts] == [text]

    click_at(page, place := button(page, "Approve").bounding_box())
    until(
        lambda: (
            page.clock.run_for(20) or page.locator(".question h3").all_inner_texts() == ["Second?"]
        )
    )
    assert button(page, "Approve").bounding_box() == place
    click_at(page, place)
    page.clock.resume()
    button(page, "Refuse").click()
    assert got(script, thread) == [True, False]


def test_a_button_that_has_moved_in_the_inbox_takes_no_click(tabs, studio, script):
    thread = asking(script, "Stay?")
    (page := tabs(guarded=True)).clock.install()
    page.goto(f"{studio.url}/#/inbox")
    expect(approve := button(question(page, thread), "Approve")).to_be_enabled()
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 10)
    urgent = script.run("waits", {"kind": "expiring", "given": 600})
    until(lambda: page.clock.run_for(100) or question(page, urgent).count())
    approve.scroll_into_view_if_needed()
    click_at(page, approve.bounding_box())
    page.clock.resume()
    button(question(page, thread), "Refuse").click()
    until(lambda: script.state("waits", thread).values.get("got") is False)


@pytest.mark.parametrize(
    ("graph", "label"), [("stepper", "Continue"), ("budgeted", "Raise and continue")]
)
def test_a_second_press_passes_nothing_that_nobody_saw(page, studio, script, graph, label):
    thread = script.run(graph, {"n": 0, "until": 100})
    stale = page.request.get(f"{studio.url}/studio/api/thread?id={thread}").text()
    visit(page, studio, thread)
    before = script.state(graph, thread).values["n"]
    page.route("**/api/thread?*", lambda route: route.fulfill(body=stale))
    button(page, label).click()
    url = f"{studio.url}/studio/api/thread?id={thread}"
    until(lambda: (now := page.request.get(url).json())["step"] > before + 1 and not now["runs"])
    after = script.state(graph, thread).values["n"]
    button(page, label).click()
    expect(alert(page).first).to_contain_text("moved on")
    assert script.state(graph, thread).values["n"] == after


@pytest.mark.parametrize(("opens", "sends"), [("Edit state", "Save"), ("Fork", "Fork and run")])
def test_editing_a_nested_field_keeps_its_siblings(page, studio, script, opens, sends):
    ada = Customer(name="Ada", credit=5, since=date(2020, 1, 2))
    visit(page, studio, thread := script.run("account", {"customer": ada, "notes": ["new"]}))
    button(page, opens).click()
    expect(page.get_by_label("name")).to_have_value("Ada")
    page.get_by_label("tier").select_option("gold")
    page.get_by_label("since").fill("yesterday")
    button(page, sends).click()
    expect(page.get_by_label("since")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("since").fill("2020-01-02")
    button(page, sends).click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    values = script.state("account", thread).values
    assert values["customer"] == ada.model_copy(update={"tier": "gold"})
    assert values["notes"] == ["new", "served"]


def test_new_input_shows_the_context_that_it_runs_with(page, studio, script):
    visit(page, studio, thread := script.run("account", {}, context=Desk("eu", "Bo")))
    for field, text, used in [("clerk", "Cy", ["eu", "Cy"]), ("region", "uk", ["uk", "Cy"])]:
        button(page, "New input").click()
        expect(page.get_by_label("region")).to_have_value("eu")
        page.get_by_label(field).fill(text)
        button(page, "Start").click()
        until(lambda used=used: script.state("account", thread).values["served_by"] == used)
        page.reload()
        expect(status(page)).to_have_text("done")


def test_new_input_and_a_message_warn_of_the_approval_that_they_drop(page, studio, script):
    visit(page, studio, thread := script.run("support", REFUND))
    button(page, "New input").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("drops.*Approve refund"))
    page.keyboard.press("Escape")
    button(page, "Regenerate").click()
    say(page, "Never mind")
    expect(alert(page)).to_contain_text([re.compile("drops.*Approve refund")] * 2)
    assert script.state("support", thread).interrupts
    page.keyboard.press("Enter")
    expect(status(page)).to_have_text("done")


def test_cancel_names_the_queued_message_and_can_spare_it(page, studio, script, tmp_path):
    (hold := tmp_path / "hold").touch()
    thread = script.run("support", {"messages": "Hello"})
    for given in ({"messages": "First", "hold": str(hold)}, {"messages": [("user", "Second")]}):
        studio.sdk().runs.create(thread, "support", input=given, stream_mode="messages-tuple")
    visit(page, studio, thread)
    expect(page.locator(".said.partial")).to_be_visible()
    button(page, "Cancel run").click()
    expect(page.get_by_role("dialog").locator(".notice")).to_have_text("Second")
    button(page, "Stop only the run under way").click()
    hold.unlink()
    expect(said(page, "user").last).to_have_text("Second")


def test_each_of_two_calls_is_decided_by_itself(page, studio, script):
    requests = [{"name": name, "args": {"n": 1}} for name in ("pay", "mail", "ask")]
    allowed = [["approve", "edit"], ["approve", "edit"], ["respond"]]
    configs = [{"allowed_decisions": decisions} for decisions in allowed]
    visit(
        page,
        studio,
        thread := asking(script, {"action_requests": requests, "review_configs": configs}),
    )
    expect(page.locator(".question button")).to_have_text(["Decide each…"])
    button(page, "Decide each…").click()
    for label, choice in [("1. pay", "edit"), ("2. mail", "edit"), ("3. ask", "respond")]:
        page.get_by_label(label).select_option(choice)
    page.get_by_label("Arguments of pay").fill('{"n": 2}')
    page.get_by_label("Response").fill("Blue")
    button(page, "Send decisions").click()
    assert got(script, thread)["decisions"] == [
        {"type": "edit", "edited_action": {"name": "pay", "args": {"n": 2}}},
        {"type": "approve"},
        {"type": "respond", "message": "Blue"},
    ]


def test_a_question_that_allows_only_a_response_takes_one(page, studio, script):
    given = {
        "action_requests": [{"name": "ask"}],
        "review_configs": [{"allowed_decisions": ["respond"]}],
    }
    visit(page, studio, thread := asking(script, given))
    button(page, "Respond…").click()
    page.get_by_label("Response").fill("Blue")
    button(page, "Respond").click()
    assert got(script, thread) == {"decisions": [{"type": "respond", "message": "Blue"}]}


@pytest.mark.parametrize("screen", ["inbox", "threads/{}"])
def test_a_result_that_is_missing_or_makes_the_node_raise_keeps_its_form(
    page, studio, script, screen
):
    thread = script.run("waits", None, script.run("waits", {"kind": "receipt"}))
    page.goto(f"{studio.url}/#/{screen.format(thread)}")
    card = question(page, thread) if screen == "inbox" else page.locator(".question")
    result = card.get_by_label("Its result")
    for text, told in [("", "Give what"), ("{", "not valid JSON"), ('{"di": 7}', "'id'")]:
        result.fill(text)
        button(card, "It took place").click()
        expect(alert(card)).to_contain_text(told)
        expect(result).to_have_value(text)
    result.fill('{"id": 7}')
    button(card, "It took place").click()
    assert got(script, thread) == 7


def test_a_misspelt_signal_or_key_is_questioned(page, studio, script):
    visit(page, studio, script.run("waits", {"kind": "signal"}))
    button(page, "Signal").click()
    page.get_by_label("Name").fill("payed")
    button(page, "Send").click()
    expect(alert(page)).to_contain_text("does not wait for “payed”, but for “paid”")
    page.keyboard.press("Escape")
    button(page, "New input").click()
    button(page, "Write JSON").click()
    page.get_by_role("textbox", name="Input").fill('{"knid": "sleep"}')
    button(page, "Start anyway").click()
    expect(alert(page)).to_contain_text("no key knid")


def test_edits_outlast_switching_and_a_refusal_marks_its_field(page, studio, script):
    visit(page, studio, thread := script.run("waits", {"kind": "form"}))
    button(page, "Write JSON").click()
    page.get_by_label("Answer").fill('{"decision": "revise", "note": "rubbish"')
    button(page, "Use the form").click()
    expect(alert(page)).to_contain_text("not valid JSON")
    page.get_by_label("Answer").fill('{"decision": "revise", "note": "rubbish"}')
    button(page, "Use the form").click()
    page.get_by_label("copies").fill("2")
    button(page, "Send answer").click()
    expect(page.locator("[aria-invalid]")).to_have_attribute("data-path", "note")
    page.get_by_label("note").fill("Fine")
    button(page, "Write JSON").click()
    button(page, "Send answer").click()
    assert got(script, thread) == {"decision": "revise", "copies": 2, "note": "Fine"}


def test_signing_out_forgets_the_key(page, tmp_path):
    served = {"waits": f"{graphs.__file__}:waits"}
    config = {"graphs": served, "auth": {"path": f"{PROJECT / 'security.py'}:bare"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    with connect(tmp_path / "t.db") as saver, Server(tmp_path / "t.db", cwd=tmp_path) as server:
        thread = Script(saver).run("waits", {"kind": "form"}, user_id="ada")
        page.goto(f"{server.url}/#/threads/{thread}")
        page.get_by_label("API key").fill("ada")
        page.keyboard.press("Enter")
        button(page, "Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert (page.evaluate("sessionStorage.length"), thread in page.url) == (0, False)


# What it shows is true


def test_the_cost_is_by_the_runs_own_prices_and_has_the_paused_step(page, studio, script):
    budget = Budget(prices={"gpt-4o": (1000, 1000)})
    agent = agents.Agent(
        model=graphs.teller.model.chat, tools=[graphs.wire], db=script.saver, budget=budget
    )
    result = agent.run_sync("Pay the rent.")
    visit(page, studio, result.session_id)
    expect(page.locator(".heading .facts")).to_contain_text(f"${result.cost:.4f}")


def test_the_list_says_where_each_thread_stands(page, studio, script):
    script.run("research", {"topic": "outage"}, "stands-failed", {"metadata": {"to": "a, b"}})
    script.run("waits", {"kind": "form"}, "stands-paused")
    script.run("counter", {"n": 0, "until": 1}, "stands-queued")
    script.run("account", {}, "stands-unstarted")
    runs = studio.sdk().runs
    runs.create("stands-queued", "counter", input={"n": 0}, after_seconds=3600)
    runs.create("stands-unstarted", "account", input=["no state"])
    page.goto(f"{studio.url}/#/threads?text=stands-")
    for thread, cells in {
        "failed": "failed.*At search: ConnectionError.*research2",
        "paused": "paused.*At wait: Publish the report",
        "queued": "queued.*1 run queued",
        "unstarted": "failed.*Before its first step",
    }.items():
        expect(page.locator("tr", has_text=f"stands-{thread}")).to_contain_text(re.compile(cells))
    page.get_by_label("Metadata").fill("to=a, b")
    expect(page.locator(".threads a")).to_have_text(["stands-failed"])

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator("td.of-latest").evaluate("cell => cell.scrollWidth <= cell.clientWidth")


def test_a_subgraph_has_its_own_status(page, studio, script):
    thread = script.run("mixed", {"given": ["asks", "falls"]})
    for node, word in [("asks", "paused"), ("falls", "failed")]:
        visit(page, studio, thread)
        page.locator(".task", has_text=node).get_by_role("link", name="Open subgraph").click()
        expect(page.locator(".crumbs b")).to_have_text(node)
        expect(rows(page).last.locator(".word")).to_have_text(word)


def test_a_tool_that_raised_and_one_failed_send_stand_out(page, studio, script):
    call = AIMessage("", tool_calls=[{"name": "explode", "args": {}, "id": "1"}])
    visit(page, studio, script.run("clumsy", {"messages": [call]}), "?tab=step")
    expect(page.locator(".task .task .status")).to_have_text("failed")
    expect(page.locator(".task .task .bad").last).to_contain_text("the fuse blew")
    visit(page, studio, script.run("fan", {"size": 200, "broken": __file__}))
    expect(page.locator(".task").first).to_contain_text("the last is corrupt")


def test_a_subgraph_that_keeps_its_state_opens_at_the_turn_that_was_shown(page, studio, script):
    thread = script.run("diary", {"draft": "Monday"})
    script.run("diary", {"draft": "Tuesday"}, thread)
    visit(page, studio, thread)
    rows(page).filter(has_text="keep").first.click()
    expect(page.locator(".inspector h2")).to_have_text("Step 1 keep")
    page.get_by_role("link", name="Open subgraph").click()
    expect(page.locator(".inspector h2")).to_have_text("Step 1 polish")
    expect(page.locator(".change ins")).to_have_text("Monday.")


def test_a_paused_steps_state_has_finished_work_with_or_without_the_graph(page, studio, script):
    thread = script.run("mixed", {"given": ["asks", "finishes"]})
    with Studio(script.saver._log.tables.where) as read_only:
        for server in (studio, read_only):
            visit(page, server, thread, "?tab=state")
            expect(page.locator(".body .field", has_text="got")).to_contain_text("early")


def test_a_cancelled_question_that_has_expired_leaves_the_inbox(page, studio, script):
    thread = script.run("waits", {"kind": "expiring", "given": 3})
    script.saver._log.cancel(thread)
    other = asking(script, "Still here?")
    visit(page, studio, thread)
    expect(page.locator(".question")).to_contain_text("was cancelled, so it stays here")
    page.keyboard.press("i")
    expect(question(page, other)).to_be_visible()
    expect(question(page, thread)).to_have_count(0)


def test_the_chat_drops_no_message(page, studio, script):
    function = {"name": "find", "arguments": '{"q": "tea"}'}
    blocks = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    use = {"type": "tool_use", "id": "b", "name": "brew", "input": {"cups": 2}}
    invalid = [{"name": "pour", "args": "{oops", "id": "c", "error": None}]
    messages = [
        ("user", "A tuple"),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "Found"},
        {"role": "assistant", "content": [*blocks, use]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "b", "content": "Brewed"}],
        },
        AIMessage("", invalid_tool_calls=invalid),
        {"odd": "thing"},
        {"role": "user", "content": "Bye"},
    ]
    visit(page, studio, script.run("parrot", {"messages": messages}))
    expect(said(page, "user")).to_have_text(["A tuple", "Bye"])
    expect(said(page, "assistant").first.locator("p")).to_have_text(["One.", "Two."])
    calls = ["find.*tea.*Found", "brew.*cups.*Brewed", "pourinvalid.*{oops"]
    expect(page.locator(".call")).to_have_text([re.compile(call) for call in calls])
    expect(page.locator(".turn", has_text="not a message")).to_contain_text("thing")


def test_earlier_messages_come_above_the_readers_place(page, studio, script):
    messages = [{"role": "user", "content": f"Line {n}."} for n in range(400)]
    visit(page, studio, script.run("parrot", {"messages": messages}))
    (earlier := page.get_by_role("button", name="Show earlier")).scroll_into_view_if_needed()
    place = page.get_by_text("Line 301.").bounding_box()["y"]
    earlier.click()
    expect(page.get_by_text("Line 200.")).to_be_attached()
    assert page.get_by_text("Line 301.").bounding_box()["y"] == pytest.approx(place, abs=2)


def test_a_link_to_a_comparison_outlasts_a_third_branch(page, studio, script):
    thread = script.run("counter", {"n": 0, "until": 1})
    first = script.state("counter", thread).parent_config

    def branch(n):
        script.graph("counter").update_state(first, {"n": n}, "count")

    branch(20)
    visit(page, studio, thread)
    expect(page.locator(".inspector h2")).to_contain_text("Edit")
    button(page, "Compare").click()
    expect(page.get_by_role("dialog").locator(".change")).to_have_text("n120")
    branch(30)
    page.reload()
    expect(page.get_by_role("dialog").locator("option")).to_have_count(3)
    expect(page.get_by_role("dialog").locator(".change")).to_have_text("n120")


def test_an_item_put_before_300_is_one_change(page, studio, script):
    thread = script.run("waits", {"kind": "question", "given": "?", "got": [0] * 300})
    script.run("waits", Command(resume=[1] + [0] * 300), thread)
    visit(page, studio, thread)
    expect(page.locator(".change")).to_have_text(["got[0]1"])


def test_the_list_keeps_its_place_and_pages_both_ways(page, studio, script):
    for n in range(120):
        script.run("counter", {"n": 0, "until": 1}, f"paged-{n:03}")
    page.goto(f"{studio.url}/#/threads?text=paged-")
    for label, first in [("Older", "069"), ("Older", "019"), ("Newer", "069")]:
        page.get_by_role("link", name=label).click()
        expect(page.locator(".threads a").first).to_have_text(f"paged-{first}")
    page.get_by_role("link", name="paged-021").click()
    expect(status(page)).to_have_text("done")
    page.go_back()
    expect(page.get_by_role("link", name="paged-021")).to_be_in_viewport()


# Chat


def test_an_agents_prompt_is_text(page, studio):
    page.goto(studio.url)
    button(page, "New run").click()
    page.get_by_role("dialog").get_by_label("Graph").select_option("teller")
    page.get_by_label("prompt").fill("hello there")
    button(page, "Start").click()
    expect(said(page, "user")).to_have_text("hello there")


def test_a_chat_with_an_agent_is_approved_in_place_and_regenerated(page, studio):
    page.goto(studio.url)
    button(page, "New run").click()
    page.get_by_role("dialog").get_by_label("Graph").select_option("teller")
    expect(page.get_by_label("prompt")).to_be_visible()
    button(page, "Open an empty chat").click()
    expect(page.get_by_label("Say something")).to_be_focused()
    say(page, "Pay the rent.")
    button(page.locator(".inspector"), "Approve").click()
    expect(said(page, "assistant")).to_have_text("Done.")
    button(page, "Regenerate").click()
    expect(alert(page)).to_contain_text("does not undo wire, which")
    button(page, "Regenerate").click()
    expect(page.locator(".timeline header")).to_contain_text("2 branches")
    expect(page.locator(".question h3")).to_have_text("Approve wire?")


@pytest.mark.parametrize("graph", ["support", "parrot"])
def test_an_edited_message_is_a_branch(page, studio, script, graph):
    visit(page, studio, script.run(graph, {"messages": [{"role": "user", "content": "One"}]}))
    for count, text in enumerate(["Two", "Three"], 2):
        expect(button(page, "Regenerate")).to_be_visible()
        say(page, text)
        expect(said(page, "assistant")).to_have_count(count)
    for place, texts in [(1, ["One", "Deux"]), (0, ["Un"])]:
        button(page, "Edit message").nth(place).click()
        page.get_by_label("Edited message").fill(texts[-1])
        button(page, "Send on a new branch").click()
        expect(said(page, "user")).to_have_text(texts)
        expect(said(page, "assistant")).to_have_count(len(texts))
    expect(page.locator(".timeline header")).to_contain_text("3 branches")


def test_a_reply_streams_and_is_stopped(page, studio, script, tmp_path):
    thread = script.run("support", {"messages": "Hello", "hold": str(hold := tmp_path / "hold")})
    hold.touch()
    visit(page, studio, thread)
    say(page, "Where is it?")
    expect(page.locator(".said.partial")).to_have_text("I am sorry about the kettle.")
    button(page, "Stop").click()
    until(
        lambda: script.saver._log.thread(thread).cancelling or not page.locator(".partial").count()
    )
    hold.unlink()
    expect(button(page, "Send")).to_be_visible()
    assert studio.sdk().runs.list(thread)[0]["status"] == "interrupted"


def test_markdown_is_drawn_and_nothing_in_it_is_markup_or_fetched(page, studio, script):
    text = (
        "**Bold** &amp; `code`\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```\n<b>kept</b>\n```\n\n"
        '<img src="x" onerror="alert(1)"> ![cat](http://127.0.0.1:1/cat.png)\n'
        "[bad](javascript:alert(1)) [local](#/inbox)"
    )
    visit(page, studio, script.run("parrot", {"messages": [{"role": "user", "content": text}]}))
    reply = said(page, "assistant")
    expect(reply.locator("p").first).to_have_text("Bold & code")
    expect(reply.locator("strong, td, pre")).to_have_text(["Bold", "1", "2", "<b>kept</b>"])
    expect(reply.locator("a")).to_have_text(["[image: cat]"])
    expect(reply.locator("img, b")).to_have_count(0)
    button(page, "Show plain text").click()
    page.reload()
    expect(reply).to_have_text(text)


def test_a_model_call_opens_to_what_it_was_sent(page, studio, script):
    thread = script.run("teller", Command(resume=True), script.run("teller", {"prompt": "Pay."}))
    visit(page, studio, thread, "?tab=calls")
    calls = page.locator("summary.span")
    expect(calls).to_contain_text(["model gpt-4o", "tool wire", "model gpt-4o"])
    lefts = [call.locator("i").bounding_box()["x"] for call in calls.all()]
    assert lefts == sorted(set(lefts))
    calls.last.click()
    expect(page.locator(".recorded .said")).to_have_text(["Help.", "Pay.", "Wired 5", "Done."])


# Jobs and figures


def test_a_jobs_failed_child_comes_first_and_is_retried(page, studio, script, tmp_path):
    (broken := tmp_path / "broken").touch()
    visit(page, studio, script.run("job", {"size": 15, "broken": str(broken)}))
    children = page.get_by_role("region", name="Children")
    expect(children).to_contain_text("14 done · 1 failed · 0 to go")
    expect(children.get_by_role("link").first).to_contain_text("the last is corrupt")
    broken.unlink()
    button(page, "Retry 1 failed").click()
    expect(status(page)).to_have_text("done")
    expect(children).to_contain_text("15 done · 0 failed")
    children.get_by_role("link").first.click()
    expect(page.get_by_role("link", name="Its parent")).to_be_visible()


def test_a_limit_shows_its_use_and_its_waiters(page, studio, script):
    thread = [script.run("rationed", {"n": 0}) for _ in range(3)][-1]
    page.goto(f"{studio.url}/#/limits")
    expect(page.get_by_role("region", name="quota")).to_contain_text("2 of 2 calls in 60 min")
    expect(page.get_by_role("link", name=thread)).to_be_visible()


def test_the_overview_plots_a_graph_and_leads_to_its_failures(page, studio, script):
    thread = script.run("deed", {"hold": ""})
    script.graph("deed").update_state({"configurable": {"thread_id": thread}}, {}, "sign")
    script.run("deed", None, thread)
    page.goto(f"{studio.url}/#/overview?period=month&graph=deed")
    (plot := page.get_by_role("figure", name="Failed threads")).focus()
    page.keyboard.press("ArrowLeft")
    expect(plot.locator("figcaption span")).to_have_text(re.compile(r"\d+: +[1-9]$"))
    failures = page.locator("tr", has_text="deed").get_by_role("link").last
    count = int(failures.inner_text())
    failures.click()
    expect(page.locator(".threads a")).to_have_count(count)
    expect(page.get_by_role("link", name=thread)).to_be_visible()


# Experiments


def test_experiments_are_compared_and_a_trial_is_a_click_away(page, studio, script):
    script.experiments("page")
    page.goto(f"{studio.url}/#/experiments")
    page.get_by_role("link", name="page-new").click()
    expect(page.locator(".cases td.right")).to_have_text(["1", "1", "0"])
    page.get_by_label("Compare with").select_option("page-old")
    expect(page.locator(".cases td.right")).to_have_text(["1 → 0", "0 → 1", "1"])
    expect(page.locator(".figures")).to_contain_text("1 worse · 1 better")
    page.locator(".cases tbody tr").first.get_by_role("link").last.click()
    expect(rows(page).locator(".name")).to_contain_text(["target", "score"])


def test_a_turn_is_saved_as_a_case_that_an_experiment_reads(page, studio, script, tmp_path):
    thread = script.run("support", {"messages": "First"})
    visit(page, studio, script.run("support", {"messages": "Second"}, thread))
    button(page, "Save as test case").click()
    page.get_by_role("combobox", name="Turn").select_option(label="1")
    expect(page.get_by_label("The case")).to_have_value(re.compile('"turn": 0'))
    with page.expect_download() as saved:
        button(page, "Download").click()
    saved.value.save_as(tmp_path / "cases.jsonl")
    [case] = read_cases(tmp_path / "cases.jsonl")
    assert case["inputs"]["messages"] == ["First"]


def test_a_replay_shows_its_divergence(page, studio, script):
    with agents.Agent(
        "Hinder.", model=graphs.Model(["No."]), name="teller", db=script.saver
    ) as old:
        visit(page, studio, old.run_sync("Pay.").session_id)
    button(page, "Replay on this code").click()
    button(page, "Replay").click()
    expect(page.get_by_role("dialog").get_by_role("status")).to_contain_text("call of the model")
    expect(page.locator(".diff .bad").first).to_have_text("- Hinder.")
