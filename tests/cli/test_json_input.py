import pytest

from perdure._project import json_text
from perdure._project.errors import UsageError
from perdure.cli import json_input


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("text", "value"),
    [('{\r\n\t"name": "Zoë 日本"\r\n}\r\n', {"name": "Zoë 日本"}), ('"日"', "日"), ("1", 1)],
)
def test_a_file_is_read_as_people_save_it(folder, mark, encoding, text, value):
    (folder / "input.json").write_bytes((mark + text).encode(encoding))
    assert json_input.read("--input", "@input.json") == value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \r\n", "is empty"),
        (b'{\r\n"a": 1 "b"}', "line 2, column 8"),
        (b'{"a": 1}\n{"a": 2}', "Extra data"),
        ('"Zoë"'.encode("cp1252"), "Save it as UTF-8"),
        (b'{"a": 1,\n}', "Remove the comma"),
        (b"[1, ]", "Remove the comma"),
        (b'{"a": 1 // one\n}', "no comments"),
        (b"[NaN]", "NaN is not a finite number"),
        (b"1e999", "1e999 is not a finite number"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_broken_json_names_the_cause(content, cause):
    with pytest.raises(UsageError, match=cause):
        json_text.parse(content, "--input")


@pytest.mark.parametrize(
    ("given", "advice"),
    [("yes", "Quote text"), ("app.py", "@app.py"), ("{a: 1}", "@FILE"), ("'{a:", "@FILE")],
)
def test_a_likely_slip_gets_advice(given, advice):
    with pytest.raises(UsageError, match=advice):
        json_input.read("--resume", given)
