import json
import os
import subprocess

import pytest

from perdure import __version__
from perdure.cli import render
from tests.cli.samples import NASTY


def test_version(here):
    assert here("--version") == (0, f"perdure {__version__}\n", "")


@pytest.mark.parametrize("target", ["app:hostile", "app:failing"])
def test_users_text_is_neither_markup_nor_control_codes(here, target):
    given = json.dumps({"value": {NASTY: [NASTY, f"{NASTY}\n\r{NASTY}"] * 3}, NASTY: 1})
    for arguments in [
        ("run", target, "--thread", NASTY, "--input", given),
        ("threads",),
        ("show", NASTY),
        ("show", NASTY, "--json"),
        ("history", NASTY),
        ("show", "absent", NASTY),
        ("run", f"{NASTY}:graph", "--input", "{}"),
    ]:
        _, out, err = here(*arguments)
        assert "[bold]x[/nope] :smile:" in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize("word", ["plain", "a b", "it's $(x) `y`", NASTY, "two\nlines"])
def test_a_suggested_command_is_safe_to_paste(word):
    script = f'perdure() {{ printf %s "$1"; }}; {render.command(word)}'
    assert script.isprintable()
    assert subprocess.check_output(["bash", "-c", script]).decode() == word


def test_a_closed_pipe_neither_stops_a_run_nor_shows_a_traceback(perdure, here):
    reader, closed = os.pipe()
    os.close(reader)
    run = ("run", "app:builder", "--thread", "t", "--input", "{}")
    assert perdure(*run, stdout=closed, stderr=closed).code == 0
    assert here("show", "t", "--json").json["status"] == "done"
    for arguments in [("history", "t"), ("threads", "--json")]:
        assert perdure(*arguments, stdout=closed) == (0, "", "")
    os.close(closed)


def test_output_survives_an_ascii_locale(perdure):
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = perdure("run", "app:builder", "--input", '{"value": "é"}', env=ascii_only)
    assert done.code == 0
    assert 'value: "\\xe9"' in done.out
