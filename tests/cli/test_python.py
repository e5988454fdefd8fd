import os
import subprocess
import sys

import pytest

from perdure.cli.commands.python import _blocking_flag

REPORT = """
import sys, __main__
print(sys.argv, __name__, __main__.__dict__ is globals(), sys.path, globals().get("__file__"))
print(__spec__ and __spec__.name, sys.stdin.read())
raise SystemExit(7) if "--help" in sys.argv else ValueError("broken")
"""

WHOSE = "from langgraph.graph import StateGraph; print(StateGraph.__module__)"


@pytest.mark.parametrize(
    "arguments",
    [
        ["report.py", "--help", "--", "-c", ""],
        ["-m", "report", "--help"],
        ["-u", "-c", REPORT, "x"],
        ["absent.py"],
    ],
    ids=["script", "module", "code", "absent"],
)
def test_a_program_sees_and_gives_what_it_does_under_python(perdure, folder, arguments):
    (folder / "report.py").write_text(REPORT)
    plain = subprocess.run([sys.executable, *arguments], input="in", capture_output=True, text=True)
    assert perdure("python", *arguments, stdin=b"in") == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_the_alias_holds_in_child_interpreters_beside_a_sitecustomize(perdure, folder):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("print('theirs')")
    code = f"import subprocess, sys; {WHOSE}; subprocess.run([sys.executable, '-c', {WHOSE!r}])"
    done = perdure("python", "-c", code, env={**os.environ, "PYTHONPATH": str(folder / "site")})
    assert (done.code, done.err) == (0, "")
    assert done.out.endswith("theirs\nperdure._api.builder\n" * 2)


def test_run_takes_a_program_written_for_langgraph(perdure, folder):
    (folder / "theirs.py").write_text(
        (folder / "app.py").read_text().replace("perdure", "langgraph")
    )
    assert perdure("run", "theirs.py:asking", "--input", "{}", "--json").json["status"] == "paused"


def test_an_option_that_would_skip_the_alias_is_refused(perdure):
    refused = perdure("python", "-I", "-c", WHOSE)
    assert (refused.code, refused.out) == (2, "")


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("-uE x.py", "E"),
        ("-W error -S x.py", "S"),
        ("-Wignore::ImportWarning x.py -I", None),
        ("-m pytest -S", None),
        ("-cprint(1) -E", None),
        ("- -E", None),
    ],
)
def test_only_the_interpreters_own_options_count(arguments, flag):
    assert _blocking_flag(arguments.split()) == flag
