from xml.etree import ElementTree

import pytest

from tests.conftest import needs_dot

TARGET = "app:nested_async"


def test_mermaid_is_the_default_and_xray_opens_subgraphs(here):
    closed, opened = here("draw", TARGET).out, here("draw", TARGET, "--xray").out
    assert "greet --> inner" in closed
    assert "ask_async" not in closed
    assert "ask_async" in opened


def test_the_files_name_picks_the_format_unless_one_is_given(here, folder):
    assert here("draw", TARGET, "-o", "g.SVG") == (0, "", "")
    assert "greet" in "".join(ElementTree.parse(folder / "g.SVG").getroot().itertext())
    here("draw", TARGET, "-o", "g.svg", "--format", "text")
    assert (folder / "g.svg").read_text() == here("draw", TARGET, "--format", "text").out


@pytest.mark.parametrize("format", ["mermaid", "text", "svg"])
def test_a_nodes_name_brings_no_control_codes(here, format):
    drawn = here("draw", "app:hostile", "--format", format)
    assert "greet" in drawn.out
    assert "\x1b" not in drawn.out


def test_what_the_target_prints_stays_out_of_the_picture(perdure, folder):
    (folder / "chatty.py").write_text("print('loading'); from app import flow")
    drawn = perdure("draw", "chatty.py:flow", "--format", "svg")
    assert "flow" in "".join(ElementTree.fromstring(drawn.out).itertext())
    assert drawn.err == "loading\n"
    assert not (folder / ".perdure").exists()


@needs_dot
def test_png(here, folder):
    assert here("draw", TARGET, "-o", "g.png").code == 0
    assert (folder / "g.png").read_bytes().startswith(b"\x89PNG")


def test_png_without_graphviz_says_what_to_install(here, folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    failed = here("draw", TARGET, "-o", "g.png")
    assert failed.code == 1
    assert "install graphviz" in failed.err
    assert not (folder / "g.png").exists()


def test_a_file_that_cannot_be_written_exits_2(here):
    refused = here("draw", TARGET, "-o", "absent/g.svg")
    assert refused.code == 2
    assert "Cannot write absent/g.svg" in refused.err
