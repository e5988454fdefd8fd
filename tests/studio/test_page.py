"""Studio in real Chromium, against a real server."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from perdure.checkpoint import connect
from tests.server.servers import PROJECT, Server, until
from tests.studio import graphs
from tests.studio.conftest import Script, Studio
from tests.studio.pages import REFUND, button, got, question, rows, status

POLL = 1500  # milliseconds, which a test skips and need not wait for
HTML = '<img src="x" onerror="alert(1)"><script>alert(2)</script><b id="planted">bold</b>'


def test_a_run_starts_from_a_form_and_its_reply_streams(page, studio, tmp_path):
    (hold := tmp_path / "hold").touch()
    page.goto(studio.url)
    button(page, "New run").click()
    page.get_by_label("messages").fill("Where is my parcel?")
    page.get_by_label("hold").fill(str(hold))
    button(page, "Start").click()

    reply = page.locator("[data-role=assistant] .said")
    expect(reply).to_have_text("I am sorry about the kettle.")
    expect(page.locator("[data-role=user] .said")).to_have_text("Where is my parcel?")
    expect(status(page)).to_have_text("running")
    expect(page.locator(".node.active.live title")).to_have_text("agent")

    hold.unlink()
    expect(status(page)).to_have_text("done")
    expect(reply).to_have_text(graphs.REPLY)
    expect(page.locator(".edge.taken")).to_have_count(3)
    page.keyboard.press("1")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d+ in · \d+ out.*\$0\.000\d"))


@pytest.mark.slow
def test_it_works_under_a_prefix(page, script, tmp_path):
    project = {"graphs": {"support": "graphs:support"}, "http": {"mount_prefix": "/my/api"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(project))
    thread, config = script.run("support", REFUND), ("--config", tmp_path / "langgraph.json")
    with Server(script.saver._log.tables.where, *config, cwd=Path(__file__).parent) as server:
        page.goto(f"{server.url}/my/api#/inbox")
        question(page, thread).get_by_role("link", name=thread).click()
        button(page, "Approve").click()
        expect(status(page)).to_have_text("done")


def test_tool_calls_are_approved_edited_and_refused_from_the_inbox(page, studio, script):
    approved, edited, refused = (script.run("support", REFUND) for _ in range(3))
    page.goto(f"{studio.url}/#/inbox")
    expect(question(page, approved)).to_contain_text(re.compile("refund.*expires in 4 h.*A-1042"))
    button(question(page, approved), "Approve").click()
    expect(question(page, approved)).to_have_count(0)

    button(question(page, edited), "Edit…").click()
    page.get_by_label("Arguments of refund").fill('{"order": "A-1042", "amount": 2')
    button(page, "Approve as edited").click()
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    page.get_by_label("Arguments of refund").fill('{"order": "A-1042", "amount": 20}')
    page.keyboard.press("Control+Enter")
    expect(question(page, edited)).to_have_count(0)

    button(question(page, refused), "Refuse…").click()
    page.get_by_label("Reason").fill("Too late")
    page.keyboard.press("Enter")

    def texts(thread):
        return [one.text for one in script.state("support", thread).values["messages"]]

    until(lambda: all(texts(one)[-1] == graphs.REPLY for one in (approved, edited, refused)))
    results = [texts(one)[-2] for one in (approved, edited, refused)]
    assert results == ["Refunded 49.0", "Refunded 20", "Refused: Too late"]


def test_an_agents_tool_call_is_edited_beside_its_chat(page, studio):
    page.goto(studio.url)
    button(page, "New run").click()
    page.get_by_role("dialog").get_by_label("Graph").select_option("teller")
    expect(page.get_by_label("prompt")).to_be_visible()
    page.get_by_label("messages").fill("Pay the rent.")
    button(page, "Start").click()
    button(page, "Edit…").click()
    page.get_by_label("Arguments of wire").fill('{"amount": 7}')
    button(page, "Approve as edited").click()
    expect(page.locator(".call .result")).to_contain_text("Wired 7")
    expect(status(page)).to_have_text("done")


def test_an_answer_that_the_graph_refuses_stays_in_its_form(page, studio, script):
    thread = script.run("waits", {"kind": "form"})
    page.goto(f"{studio.url}/#/inbox")
    card = question(page, thread)
    card.get_by_label("decision").select_option("revise")
    card.get_by_label("copies").fill("3")
    card.get_by_label("note").fill("rubbish")
    button(card, "Send answer").click()
    expect(card.get_by_role("alert")).to_contain_text("be polite")
    card.get_by_label("note").fill("Shorter, please")
    button(card, "Send answer").click()
    assert got(script, thread) == {"decision": "revise", "copies": 3, "note": "Shorter, please"}


def test_text_for_a_question_that_may_want_yes_or_no_is_confirmed(page, studio, script):
    thread = script.run("waits", {"kind": "question", "given": "Refund?"})
    page.goto(f"{studio.url}/#/inbox")
    button(card := question(page, thread), "Write an answer").click()
    card.get_by_label("Answer").fill("no")
    button(card, "Send answer").click()
    expect(card.get_by_role("alert")).to_contain_text("takes any text for yes")
    assert script.state("waits", thread).interrupts
    button(card, "Send answer").click()
    assert got(script, thread) == "no"


def test_an_answer_spares_the_threads_other_forms_and_is_not_offered_twice(
    page, studio, script, tmp_path
):
    (hold := tmp_path / "hold").touch()
    thread = script.run("deed", {"hold": str(hold)})
    page.goto(f"{studio.url}/#/inbox")
    ann, ben = (question(page, thread).filter(has_text=who) for who in ("Ann", "Ben"))
    for card in (ann, ben):
        card.get_by_label("role").select_option("witness")
        card.get_by_label("share").fill("0.5")
    ben.get_by_label("remark").fill("Gladly")
    button(ben, "Write JSON").click()
    button(ben, "Use the form").click()

    with page.expect_response(lambda got: "api/inbox" in got.url and thread not in got.text()):
        button(ann, "Send answer").click()
    hold.unlink()
    expect(ann).to_have_count(0)
    button(ben, "Send answer").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("was taken.*registry is closed"))
    expect(ben).to_have_count(0)
    signed = script.state("deed", thread).values["signed"]
    assert [one["remark"] for one in signed] == [None, "Gladly"]


def test_a_review_offers_only_what_is_allowed_and_an_edit_keeps_floats(page, studio, script):
    request = {"name": "pay", "args": {"amount": 2.0}, "description": "It cannot be undone"}
    given = {"action_requests": [request], "review_configs": [{"allowed_decisions": ["edit"]}]}
    thread = script.run("waits", {"kind": "question", "given": given})
    page.goto(f"{studio.url}/#/threads/{thread}")
    expect(page.locator(".question")).to_contain_text("It cannot be undone")
    expect(page.locator(".question button")).to_have_text(["Edit…"])
    button(page, "Edit…").click()
    button(page, "Approve as edited").click()
    [decision] = got(script, thread)["decisions"]
    assert repr(decision["edited_action"]["args"]) == "{'amount': 2.0}"


@pytest.mark.slow
def test_a_guest_answers_the_question_that_names_them(page, tmp_path):
    served = {"waits": f"{graphs.__file__}:waits"}
    config = {"graphs": served, "auth": {"path": f"{PROJECT / 'security.py'}:bare"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    with connect(tmp_path / "t.db") as saver, Server(tmp_path / "t.db", cwd=tmp_path) as server:
        thread = Script(saver).run("waits", {"kind": "reserved"}, user_id="ada")
        page.goto(f"{server.url}/#/inbox")
        page.get_by_label("API key").fill("bob")
        page.keyboard.press("Enter")
        button(page, "Approve").click()
        assert got(Script(saver), thread) is True


def test_a_thread_that_no_address_can_name_is_not_mistaken_for_another(page, studio, script):
    script.run("waits", {"kind": "question", "given": "Go?"}, "..")
    page.goto(f"{studio.url}/#/threads/..")
    button(page, "Approve").click()
    expect(page.get_by_role("alert")).to_contain_text('No address can hold the id ".."')


def test_what_was_typed_outlasts_an_outage(page, studio, script):
    page.clock.install()
    page.goto(f"{studio.url}/#/threads/{script.run('waits', {'kind': 'form'})}")
    page.get_by_label("note").fill("Half a thought")
    page.route("**/api/thread?*", lambda route: route.fulfill(status=503))
    page.clock.fast_forward(POLL)
    expect(page.get_by_role("alert")).to_contain_text("503")
    expect(page.get_by_label("note")).to_have_value("Half a thought")


def test_unknown_outcomes_and_spent_budgets_are_settled_in_the_inbox(page, studio, script):
    unknown = script.run("waits", None, script.run("waits", {"kind": "effect"}))
    spent = script.run("budgeted", {"n": 0, "until": 100})
    page.goto(f"{studio.url}/#/inbox")
    question(page, unknown).get_by_label("Its result").fill('{"id": 12345678901234567891}')
    button(question(page, unknown), "It took place").click()
    assert got(script, unknown) == {"id": 12345678901234567891}

    question(page, spent).get_by_label("New limit of steps").fill("7")
    button(question(page, spent), "Raise and continue").click()
    expect(question(page, spent).filter(has_text="Used so far: 7")).to_be_visible()
    assert script.state("budgeted", spent).values["n"] == 7


def test_an_answer_keeps_the_config_of_the_run_that_asked(page, studio, script):
    thread = script.run("waits", {"kind": "config"}, config={"configurable": {"region": "eu"}})
    page.goto(f"{studio.url}/#/threads/{thread}")
    button(page, "Refuse").click()
    assert got(script, thread) == [False, "eu"]


@pytest.mark.slow
def test_a_fork_from_an_earlier_step_is_a_branch_to_compare(page, studio, script):
    thread = script.run("research", {"topic": "tides"})
    page.goto(f"{studio.url}/#/threads/{thread}")
    rows(page).filter(has_text="start").click()
    expect(page.locator(".inspector h2")).to_have_text("Step 0 start")
    button(page, "Fork").click()
    page.get_by_label("topic").fill("winds")
    button(page, "Fork and run").click()
    expect(page.locator(".timeline header")).to_contain_text("9 steps2 branches")
    expect(page.locator(".inspector h2")).to_have_text("Step 4 write")
    expect(status(page)).to_have_text("done")
    assert script.state("research", thread).values["draft"] == "Notes on winds."

    button(page, "Compare").click()
    draft = page.get_by_role("dialog").locator(".change", has_text="draft")
    expect(draft.locator("del")).to_have_text("Notes on tides.")
    expect(draft.locator("ins")).to_have_text("Notes on winds.")
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Open subgraph").click()
    expect(rows(page).locator(".name")).to_have_text(["Input", "start", "outline", "polish"])
    page.locator(".crumbs a").click()
    expect(page.locator(".inspector h2")).to_have_text("Step 4 write")

    rows(page).filter(has_text="search").first.click()
    expect(page.locator(".inspector h2")).to_have_text("Step 2 search ×2")  # noqa: RUF001
    page.keyboard.press("f")
    button(page, "Fork and run").click()
    expect(page.locator(".timeline header")).to_contain_text("3 branches")
    until(lambda: script.state("research", thread).values.get("draft") == "Notes on tides.")


def test_a_fork_waits_for_the_step_that_was_selected(page, studio, script):
    page.goto(f"{studio.url}/#/threads/{script.run('counter', {'n': 0, 'until': 9})}")
    expect(page.locator(".inspector h2")).to_have_text("Step 9 count")
    expect(rows(page)).to_have_count(11)
    held, holding = [], True
    page.route("**/api/step?*", lambda route: held.append(route) if holding else route.continue_())
    page.keyboard.type("kkkf")
    expect(page.locator(".rows [aria-current=true] .number")).to_have_text("6")
    expect(page.get_by_role("dialog")).to_have_count(0)
    holding = False
    assert len(held) <= 1
    for route in held:
        route.continue_()
    expect(page.get_by_role("dialog").locator("h2")).to_have_text("Fork after step 6")


def test_a_timeline_that_was_scrolled_back_stays_as_the_thread_grows(page, studio, script):
    thread = script.run("counter", {"n": 0, "until": 30})
    page.clock.install()
    page.goto(f"{studio.url}/#/threads/{thread}")
    expect(rows(page).last).to_be_in_viewport()
    page.locator(".rows").evaluate("box => box.scrollTo(0, 0)")
    script.run("counter", {"until": 31}, thread)
    page.clock.fast_forward(POLL)
    expect(rows(page)).to_have_count(35)
    expect(rows(page).first).to_be_in_viewport()
    page.keyboard.press("G")
    expect(rows(page).last).to_be_in_viewport()


def test_a_failed_thread_shows_its_traceback_and_retries(page, studio, script):
    thread = script.run("research", {"topic": "outage"})
    page.goto(studio.url)
    page.get_by_role("link", name="Failed").click()
    page.get_by_role("link", name=thread).click()
    expect(status(page)).to_have_text("failed")
    expect(page.locator(".node.active.bad title")).to_have_text("search")
    expect(page.locator(".task .status")).to_have_text(["done", "failed"])
    failed = page.locator(".task").last
    expect(failed).to_contain_text("2 retries")
    expect(failed.locator(".bad pre")).to_contain_text('raise ConnectionError("the archive')
    expect(failed.locator(".bad pre")).not_to_contain_text("attempt.py")
    button(page, "Retry").click()
    expect(failed).to_contain_text("4 retries")


def test_state_is_edited_signals_are_sent_and_a_sleep_is_cancelled(page, studio, script):
    sleeping = script.run("waits", {"kind": "sleep", "given": 86_400})
    page.goto(f"{studio.url}/#/threads/{sleeping}")
    expect(status(page)).to_have_text("sleeping")
    button(page, "Cancel").click()
    expect(status(page)).to_have_text("cancelled")

    button(page, "Edit state").click()
    page.get_by_label("kind").fill("signal")
    button(page, "Save").click()
    button(page, "Continue").click()
    expect(status(page)).to_have_text("waiting")

    button(page, "Signal").click()
    page.get_by_label("Payload").fill('{"cents": 500}')
    button(page, "Send").click()
    expect(status(page)).to_have_text("done")
    assert got(script, sleeping) == {"cents": 500}


def test_html_stays_text_wherever_it_is_shown(page, studio, script):
    def node(state):
        graphs.interrupt(HTML, response_schema={"properties": {HTML: {"description": HTML}}})

    builder = graphs.StateGraph(graphs.Wait).add_node(HTML, node).add_edge(graphs.START, HTML)
    messages = [{"role": HTML, "content": [HTML, {"type": "image", "url": "/planted.png"}]}]
    config = {"configurable": {"thread_id": f"{HTML}?#%2F"}, "metadata": {HTML: HTML}}
    given = {"kind": HTML, "given": {HTML: [HTML], "__proto__": HTML}, "got": messages}
    builder.compile(script.saver, name=HTML).invoke(given, config, user_id=HTML[:40])

    def shows_text(selector):
        expect(page.locator(selector).first).to_contain_text(HTML)
        expect(page.locator("#planted, body script, img:not(.brand img)")).to_have_count(0)

    page.goto(f"{studio.url}/#/inbox")
    shows_text(".question:has-text('planted') h3")
    page.keyboard.press("t")
    page.get_by_label("Thread id").fill("<IMG")
    expect(page.locator(".threads tbody tr")).to_have_count(1)
    shows_text("td.of-graph")
    page.locator(".threads a").click()
    for selector in ("h1", ".said", ".speaker", ".rows a:has-text('paused')", ".node.active"):
        shows_text(selector)
    page.keyboard.press("3")
    shows_text(".body .field:has-text('__proto__')")
    rows(page).filter(has_text="start").click()
    page.keyboard.press("1")
    shows_text(".change ins")


@pytest.mark.slow
def test_a_long_thread_is_fetched_and_drawn_a_page_at_a_time(page, studio, script):
    config = {"recursion_limit": 20_000}
    thread = script.run("counter", {"n": 0, "until": 10_000}, config=config, durability="async")
    page.goto(f"{studio.url}/#/threads/{thread}")
    selected = page.locator(".rows [aria-current=true]")
    expect(selected.locator(".number")).to_have_text("10000")
    expect(selected).to_be_in_viewport()
    assert rows(page).count() <= 180
    expect(page.locator(".node .times")).to_contain_text("10,000")

    page.locator(".rows").evaluate("box => box.scrollTo(0, 30 * 5000)")
    rows(page).filter(has_text="5005").click()
    expect(page.locator(".change ins")).to_have_text("5005")
    page.keyboard.press("k")
    expect(page.locator(".change ins")).to_have_text("5004")
    page.reload()  # the address is a link to the step
    expect(selected.locator(".number")).to_have_text("5004")
    expect(selected).to_be_in_viewport()
    page.keyboard.press("g")
    expect(selected).to_contain_text("Input")
    expect(selected).to_be_in_viewport()


@pytest.mark.slow
def test_read_only_studio_asks_for_the_key_and_offers_no_action(page, script):
    thread = script.run("support", REFUND)
    with Studio(script.saver._log.tables.where, env={"PERDURE_API_KEY": "sesame"}) as studio:
        page.goto(f"{studio.url}/#/threads/{thread}")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("did not accept")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator(".node title")).to_have_text(["__start__", "triage", "agent", "tools"])
        expect(page.locator(".call code")).to_have_text(["look_up_order", "refund"])
        expect(page.locator("main button")).to_have_text(
            ["Save as test case", "Compare", "Show plain text"]
        )

        page.goto(f"{studio.url}/#/threads/{thread}?step=gone")
        expect(page.get_by_role("alert")).to_contain_text("has no step 'gone'")
        page.goto(f"{studio.url}/#/threads/absent")
        expect(page.locator(".empty h2")).to_have_text("There is no such thread")
        page.keyboard.press("t")
        expect(page.get_by_role("link", name=thread)).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
