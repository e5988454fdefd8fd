"""What errors and docs tell people to install."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from perdure._model.extras import EXTRAS, install_command

ROOT = Path(__file__).parent.parent


def test_an_error_names_the_packages_of_its_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = {extra: shlex.split(install_command(extra))[2:] for extra in EXTRAS}
    assert named == extras["optional-dependencies"]


def test_create_app_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "perdure.server.embedding", raising=False)
    monkeypatch.setitem(sys.modules, "starlette.requests", None)
    with pytest.raises(ImportError, match=r'pip install .*"fastapi>='):
        from perdure.server import create_app  # noqa: F401


def test_nothing_sends_people_to_an_index_for_perdure():
    """It is on none, so that finds nothing or a stranger's package."""
    by_name = re.compile(
        r"""(?:install|uv add|poetry add|uvx) (?:-\S+ )*["'`]?perdure\b(?!\S* @)"""
        r"""|["'`]perdure\[[\w,{}]+\]["'`]"""
    )
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    files += [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    assert [file.name for file in files if by_name.search(file.read_text("utf-8"))] == []
