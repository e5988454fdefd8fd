"""The npm clients, which `make test-clients` installs in js/."""

from pathlib import Path

import pytest

from tests.server.conftest import gate
from tests.server.protocols.conftest import ledger, served
from tests.studio.conftest import browser

__all__ = ["browser", "gate", "ledger", "served"]

JS = Path(__file__).with_name("js")


@pytest.fixture
def page(browser):
    """It fails its test on a script error."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.message))
        yield page
    assert faults == []
