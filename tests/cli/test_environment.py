"""`.env`, and the `env` of a langgraph.json."""

import json
import os
from unittest import mock

import pytest

from perdure._project import environment
from perdure._project.errors import UsageError


@pytest.fixture(autouse=True)
def own_variables(folder):
    with mock.patch.dict(os.environ):
        yield


def test_every_command_finds_the_database_that_env_names(here, folder):
    (folder / ".env").write_text("PERDURE_DB=named.db\nset oops\n")
    assert ".env, line 2" in here("run", "app:builder", "--thread", "t", "--input", "{}").err
    del os.environ["PERDURE_DB"]
    assert [thread["thread_id"] for thread in here("threads", "--json").json] == ["t"]
    assert (folder / "named.db").exists() and not (folder / ".perdure").exists()


def test_tracing_is_asked_for_there_too(here, folder):
    (folder / ".env").write_text("PERDURE_TRACING=maybe")
    assert "PERDURE_TRACING is on, content or off" in here("worker", "app:builder", "--once").err


@pytest.mark.parametrize(
    ("env", "arguments", "word"),
    [
        (None, [], "usual"),
        (".\\other.env", [], "other"),
        ({"WORD": 1}, [], "1"),
        ("other.env", ["--config", "sub/p.json"], "beside"),
        ("other.env", ["--config=sub/p.json"], "beside"),
    ],
)
def test_the_projects_file_chooses_and_the_process_wins(folder, env, arguments, word):
    (folder / "sub").mkdir()
    (folder / "sub/p.json").write_text("{}")
    (folder / "langgraph.json").write_text(json.dumps({"env": env}))
    for name, text in {".env": "usual", "other.env": "other", "sub/.env": "beside"}.items():
        (folder / name).write_text(f"WORD={text}\nKEPT=no")
    os.environ["KEPT"] = "yes"
    assert environment.load(["serve", *arguments]) == []
    assert (os.environ["WORD"], os.environ["KEPT"]) == (word, "yes")


def test_only_a_file_that_was_named_is_missed(folder):
    (folder / ".env").mkdir()  # a virtual environment
    assert environment.load([]) == []
    (folder / "langgraph.json").write_text('{"env": "gone.env"}')
    assert "no variables are read" in environment.load([])[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_env_reads_the_same_however_it_was_saved(folder, encoding):
    (folder / ".env").write_text('export WORD="grüß" # hi\n', encoding, newline="\r\n")
    assert (environment.load([]), os.environ["WORD"]) == ([], "grüß")


def test_env_in_another_encoding_is_refused(folder):
    (folder / ".env").write_text("WORD=one\n", "utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        environment.load([])


def test_a_line_of_env_that_would_be_misread_is_named_without_its_value(folder):
    cases = {
        "set KEY=s3cret": "write NAME=value",
        '$env:KEY="s3cret"': "write NAME=value",
        "KEY: s3cret": "write NAME=value",
        'KEY="s3cret': "write NAME=value",
        "\ufeffKEY=s3cret": "write NAME=value",
        r'KEY="C:\Users\new\s3cret"': "a backslash in KEY",
        "KEY=\u201cs3cret\u201d": "curly quotes are part of KEY",
        r"KEY=C:\Users\new": None,
        r'KEY="-----BEGIN\nkey"': None,
    }
    for line, said in cases.items():
        (folder / ".env").write_text(f"# keys\nA=1\n\n{line}\n", "utf-8", newline="\r\n")
        notes = environment.load([])
        assert os.environ.pop("A") == "1"
        assert len(notes) == bool(said), line
        for note in notes:
            assert ".env, line 4: " in note and said in note and "s3cret" not in note
