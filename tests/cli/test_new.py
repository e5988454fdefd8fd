import runpy
import shlex
import sys

import pytest


@pytest.fixture
def project(here, folder, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    made = here("new", "my shop")
    assert made.code == 0 and "cd 'my shop'" in made.out
    monkeypatch.chdir(folder / "my shop")
    return folder / "my shop"


def test_the_commands_of_its_readme_refund_an_order(project, here):
    lines = (project / "README.md").read_text().splitlines()
    commands = [line for line in lines if line.startswith(("perdure run", "perdure show"))]
    asked, paid, calls = (here(*shlex.split(line, comments=True)[1:]) for line in commands)
    assert "approval" in asked.out + asked.err and "is refunded" not in asked.out
    assert "Order A-1042 is refunded." in paid.out
    assert "Help our customers." in calls.out


def test_its_tests_pass_until_the_agent_is_broken(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load_tests():
        try:
            names = runpy.run_path("test_app.py")
        finally:
            sys.modules.pop("app", None)
        return [test for name, test in names.items() if name.startswith("test_")]

    for test in load_tests():
        test()
    app = project / "app.py"
    app.write_text(app.read_text().replace("effect_key(),", "len(payments),").replace("our", "a"))
    crashes, replays = load_tests()
    with pytest.raises(AssertionError, match=r"\[4900, 4900\]"):
        crashes()
    with pytest.raises(AssertionError, match="Help a customers"):
        replays()


@pytest.mark.parametrize(("name", "cause"), [(".", "already has app.py"), ("app.py", "is a file")])
def test_it_overwrites_nothing(here, folder, name, cause):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = here("new", name)
    assert result.code == 2 and cause in result.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
