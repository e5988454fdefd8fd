import gc
import os
import shutil
import signal

import pytest
from hypothesis.internal.conjecture import providers

from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from tests.support.postgres import postgres_server, postgres_url  # noqa: F401

# Inherited by the processes that tests start.
for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
    os.environ[name] = "false"
# A shell ignores it for a job in the background, and the processes that tests start would too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Hypothesis also draws constants from whichever of our modules are loaded. Then a seeded test's
# examples would change with the order of the tests.
assert providers._get_local_constants
providers._get_local_constants = lambda: providers._local_constants

needs_dot = pytest.mark.skipif(
    not shutil.which("dot") and not os.environ.get("CI"), reason="Graphviz is not installed"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`slow("postgres")` marks only the cases with that word in their id.

    The server's repeats under Temporal are all slow. CI tests that scheduler in tests/worker.
    """
    for item in items:
        slow = item.get_closest_marker("slow")
        if slow and slow.args and not any(word in item.callspec.id for word in slow.args):
            item.own_markers.remove(slow)
        if item.nodeid.startswith("tests/server/") and "temporal" in item.name.partition("[")[2]:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every library and test


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def saver(request, tmp_path):
    where = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    with (
        InMemorySaver()
        if request.param == "memory"
        else connect(where or tmp_path / "t.db") as opened
    ):
        yield opened


@pytest.fixture(params=["sync", "async", "exit"])
def durability(request):
    return request.param
