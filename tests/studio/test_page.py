"""Studio in real Chromium, against a real server."""

import re

from playwright.sync_api import expect

from tests.server.servers import until
from tests.studio import graphs
from tests.studio.conftest import Studio

REFUND = {"messages": [("user", "I want a refund.")]}
HTML = '<img src="x" onerror="alert(1)"><script>alert(2)</script><b id="planted">bold</b>'


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def status(page):
    return page.locator("h1 .status")


def rows(page):
    return page.locator(".rows a")


def question(page, thread):
    return page.locator(".question").filter(has=page.get_by_role("link", name=thread, exact=True))


def got(script, thread):
    return until(lambda: script.state("waits", thread).values.get("got"))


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


def test_unknown_outcomes_and_spent_budgets_are_settled_in_the_inbox(page, studio, script):
    unknown = script.run("waits", None, script.run("waits", {"kind": "effect"}))
    spent = script.run("budgeted", {"n": 0, "until": 100})
    page.goto(f"{studio.url}/#/inbox")
    question(page, unknown).get_by_label("Its result").fill('{"id": 12345678901234567891}')
    button(page, "It took place").click()
    assert got(script, unknown) == {"id": 12345678901234567891}

    question(page, spent).get_by_label("New limit of steps").fill("7")
    button(page, "Raise and continue").click()
    expect(question(page, spent)).to_contain_text("Used so far: 7")
    assert script.state("budgeted", spent).values["n"] == 7


def test_an_answer_keeps_the_config_of_the_run_that_asked(page, studio, script):
    thread = script.run("waits", {"kind": "config"}, config={"configurable": {"region": "eu"}})
    page.goto(f"{studio.url}/#/threads/{thread}")
    button(page, "Refuse").click()
    assert got(script, thread) == [False, "eu"]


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
        expect(page.locator("main button")).to_have_text(["Compare"])

        page.goto(f"{studio.url}/#/threads/{thread}?step=gone")
        expect(page.get_by_role("alert")).to_contain_text("has no step 'gone'")
        page.goto(f"{studio.url}/#/threads/absent")
        expect(page.locator(".empty h2")).to_have_text("There is no such thread")
        page.keyboard.press("t")
        expect(page.get_by_role("link", name=thread)).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
