from tests.ecosystem.running import on_both


def test_a_front_end_gets_the_same_events_under_the_alias():
    theirs, (asking, answered) = on_both("ag_ui_app.py")
    assert ["CUSTOM", "Sure?"] in asking
    tokens = [delta for kind, delta in answered if kind == "TEXT_MESSAGE_CONTENT"]
    assert "".join(tokens) == "You said yes"
    assert [asking, answered] == theirs
