"""Libraries whose own tests cannot be run here."""

from tests.ecosystem.running import on_both


def test_each_gives_what_it_gives_on_langgraph():
    theirs, ours = on_both("using.py")
    assert all(theirs.values())
    assert ours == theirs
