"""Real Studio processes, a script that writes to their database, and real Chromium."""

import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from perdure.checkpoint import connect
from perdure.evals import evaluate
from perdure.graph import StateGraph
from tests.server.servers import Server
from tests.studio import graphs

TARGETS = [f"{name}=graphs.py:{name}" for name in graphs.NAMES]

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_numbers = count()

expect.set_options(timeout=30_000)


class Studio(Server):
    """`perdure studio`. Without targets it is read-only."""

    def __init__(self, db, *arguments, **options):
        super().__init__(db, *arguments, cwd=Path(__file__).parent, **options)

    def command(self):
        return ["studio", *super().command()[1:]]


def exact(outputs, reference_outputs):
    return outputs["n"] == reference_outputs["n"]


class Script:
    """A plain program that knows nothing of any server."""

    def __init__(self, saver):
        self.saver = saver

    def graph(self, name):
        graph = getattr(graphs, name)
        if isinstance(graph, StateGraph):
            return graph.compile(self.saver, name=name)
        return getattr(graph, "graph", graph).copy({"checkpointer": self.saver})

    def run(self, name, input, thread=None, config=(), **options):
        """Returns the thread's id, however the run ends."""
        thread, config = thread or f"{name}-{next(_numbers)}", dict(config)
        config["configurable"] = {**config.get("configurable", {}), "thread_id": thread}
        with suppress(ConnectionError, TimeoutError):
            self.graph(name).invoke(input, config, **options)
        return thread

    def experiments(self, prefix):
        """Two, of which the second does better on the first case and worse on the last."""
        cases = [{"inputs": {"n": 0, "until": n}, "outputs": {"n": n}} for n in (1, 2, 3)]
        for name, wrong in (("old", 1), ("new", 3)):
            builder = StateGraph(graphs.Count).add_edge(graphs.START, "guess")
            builder.add_node(
                "guess", lambda s, wrong=wrong: {"n": s["until"] * (s["until"] != wrong)}
            )
            evaluate(builder.compile(), cases, [exact], name=f"{prefix}-{name}", db=self.saver)

    def state(self, name, thread):
        return self.graph(name).get_state({"configurable": {"thread_id": thread}})


@pytest.fixture(scope="package")
def script(tmp_path_factory):
    with connect(tmp_path_factory.mktemp("studio") / "perdure.db") as saver:
        yield Script(saver)


@pytest.fixture(scope="package")
def studio(script):
    with Studio(script.saver._log.tables.where, *TARGETS) as started:
        yield started


# Playwright keeps an event loop on this thread, which other modules' tests must not find there.
@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if found is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=_QUIET)


@pytest.fixture
def tabs(browser):
    """Opens pages. A script error, a breach of the policy or a request to elsewhere fails the test.

    Unless a page is `guarded`, it cannot tell that a button is new, so no click has to wait.
    """
    context = browser.new_context(viewport={"width": 1400, "height": 900}, reduced_motion="reduce")
    faults, requested = [], set()

    def tab(guarded=False):
        page = context.new_page()
        if not guarded:
            page.add_init_script("window.MutationObserver = class { observe() {} }")
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda s: re.search("Policy|Trusted", s.text) and faults.append(s))
        page.on("request", lambda request: requested.add(request.url.split("/")[2].split(":")[0]))
        return page

    yield tab
    context.close()
    assert (faults, requested) == ([], {"127.0.0.1"})


@pytest.fixture
def page(tabs):
    return tabs()
