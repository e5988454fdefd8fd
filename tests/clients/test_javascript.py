"""`useStream` in Chromium, and `threads.stream` in Node.js."""

import json
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.clients.conftest import JS
from tests.server.protocols.conftest import PROJECT
from tests.server.servers import Server

# @langchain/react brings an older SDK of its own.
SDKS = {"pinned": [], "newest": ["--alias:@langchain/langgraph-sdk=@langchain/langgraph-sdk"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for sdk, options in SDKS.items():
        bundle = ["--bundle", "--jsx=automatic", f"--outfile={folder}/{sdk}.js", *options]
        subprocess.run(["node_modules/.bin/esbuild", "page.jsx", *bundle], cwd=JS, check=True)
        html = f'<meta charset="utf-8"><div id="root"></div><script src="{sdk}.js"></script>'
        (folder / f"{sdk}.html").write_text(html)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


@pytest.fixture(scope="module")
def served(site, tmp_path_factory):
    db = tmp_path_factory.mktemp("served") / "perdure.db"
    with Server(db, "--allow-origin", site, cwd=PROJECT) as started:
        yield started


class Chat:
    def __init__(self, page, url):
        self.page, self._url = page, url

    def open(self, assistant):
        self.page.goto(f"{self._url}&assistant={assistant}")

    def press(self, button, text=None, nth=0):
        if text is not None:
            self.page.fill("input", text if isinstance(text, str) else json.dumps(text))
        self.page.get_by_role("button", name=button).nth(nth).click()

    def shows(self, messages=None, **texts):
        if messages is not None:
            expect(self.page.locator("li span")).to_have_text(messages)
        for id, text in {**texts, "status": texts.get("status", "idle")}.items():
            expect(self.page.locator(f"#{id}")).to_have_text(text)


@pytest.fixture(params=SDKS)
def chat(request, page, site, served):
    return Chat(page, f"{site}/{request.param}.html?api={served.url}")


def test_a_conversation_with_a_tool_is_there_after_a_reload(chat):
    chat.open("chat")
    chat.press("Send", "weather Oslo")
    first = ["weather Oslo", "", "sunny in Oslo", "The tool says: sunny in Oslo"]
    chat.shows(first, calls="weather finished")
    chat.page.reload()
    chat.shows(first)
    chat.press("Send", "thanks")
    chat.shows([*first, "thanks", "You said thanks in turn 2"])


@pytest.mark.parametrize("chat", ["newest"], indirect=True)
def test_an_edit_makes_a_branch(chat):
    """The pinned SDK gives every message the newest checkpoint's parent."""
    chat.open("chat")
    chat.press("Send", "one")
    chat.shows(first := ["one", "You said one in turn 1"])
    chat.press("Send", "two")
    chat.shows([*first, "two", "You said two in turn 2"])
    chat.press("Edit", "three", nth=2)
    chat.shows(edited := [*first, "three", "You said three in turn 2"])
    chat.page.reload()
    chat.shows(edited)


def test_a_tool_call_is_approved_after_a_reload(chat):
    chat.open("chat")
    chat.press("Send", "close 17")
    for _ in range(2):
        expect(chat.page.locator("#question")).to_contain_text('"account":"17"')
        chat.page.reload()
    chat.page.wait_for_timeout(500)  # `respond` finds the question's id in the events
    chat.press("Approve")
    chat.shows(first := ["close 17", "", "closed 17", "The tool says: closed 17"], question="")
    chat.page.reload()
    chat.shows(first)
    chat.press("Send", "thanks")
    chat.shows([*first, "thanks", "You said thanks in turn 2"], question="")


def test_the_page_sees_its_run_through_a_kill(chat, served, ledger, gate):
    chat.open("nested")
    chat.press("Start", {"asks": ["Sure?"], "ledger": str(ledger), "gate": gate.path})
    chat.shows(question='"Sure?"')
    chat.press("Approve")
    gate.reached()
    chat.shows(status="busy")
    served.restart()
    gate.open()
    chat.shows(paid="true", question="", subgraphs="inner complete")
    assert ledger.read_text() == "paid\n"


def test_a_reload_joins_the_run_that_is_under_way(chat, gate):
    chat.open("chat")
    chat.press("Send", f"hold {gate.path}")
    gate.reached()
    chat.page.reload()
    chat.shows([f"hold {gate.path}", ""], status="busy")
    gate.open()
    chat.shows([f"hold {gate.path}", "", "released", "The tool says: released"])


def test_stop_cancels_the_run(chat, served, gate):
    chat.open("refund")
    chat.press("Start", {"gate": gate.path})
    gate.reached()
    chat.shows(status="busy")
    chat.press("Stop")
    chat.shows()
    gate.open()
    client, thread = served.sdk("ann"), chat.page.url.rpartition("thread=")[2]
    client.runs.join(thread, client.runs.list(thread)[0]["run_id"])
    assert client.runs.list(thread)[0]["status"] == "interrupted"


def test_a_failure_is_shown(chat):
    chat.open("refund")
    chat.press("Start", {"fail": True})
    expect(chat.page.locator("#status")).to_contain_text("An internal error occurred.")


def test_the_sdk_streams_a_thread(served):
    ran = subprocess.run(
        ["node", JS / "quickstart.js", served.url], capture_output=True, timeout=60
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == {
        "tokens": ["The ", "tool ", "says: ", "sunny ", "in ", "Oslo"],
        "calls": {"weather": [{"city": "Oslo"}, "sunny in Oslo"]},
        "output": "The tool says: sunny in Oslo",
    }
