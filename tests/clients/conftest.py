"""The npm clients, which `make test-clients` installs in js/."""

from pathlib import Path

from tests.server.conftest import gate
from tests.server.protocols.conftest import ledger
from tests.studio.conftest import browser, page

__all__ = ["browser", "gate", "ledger", "page"]

JS = Path(__file__).with_name("js")
