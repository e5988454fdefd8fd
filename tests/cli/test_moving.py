"""`export` and `import`."""

import json
import os
from pathlib import Path

import pytest

from perdure.checkpoint import connect
from perdure.durable import Encryption, wait_for
from perdure.types import Command, interrupt
from tests.compat.test_import import TheirEncryption, say_there, theirs
from tests.compat.test_import_values import VALUES
from tests.storage.kit import encoded, sql
from tests.support.graphs import THREAD, Slot, beside, chain

DB = ".perdure/perdure.db"
AWKWARD = [1.0, -0.0, float("nan"), 2**60, 2**70, (1,), "\ud800\r\n", {"b": 1, "10": 2, "2": 3}]
AWKWARD += [{"$tag": "x"}, {"$order": [], "$$": 1}, *VALUES]

DELTAS = """
from typing import Annotated, TypedDict
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph

class State(TypedDict):
    log: Annotated[list, DeltaChannel(lambda old, writes: old + sum(writes, []))]

print("loading")
builder = StateGraph(State).add_node("a", lambda _: {"log": ["a"]}).add_edge(START, "a")
"""


def asking(saver):
    inner = chain(Slot, ask=lambda state, runtime: {"value": [interrupt("?"), runtime.context]})
    return beside(Slot, inner=inner.compile(), idle=lambda _: None).compile(saver)


@pytest.fixture
def exported(here):
    with connect(DB) as saver:
        asking(saver).invoke({"value": AWKWARD}, THREAD, context={"who": "me"})
    assert here("export", "t", "-o", "t.json").code == 0
    return Path("t.json")


def test_a_thread_that_waits_for_a_signal_moves_with_those_that_have_come(here):
    builder = chain(Slot, wait=lambda _: {"value": [wait_for("paid"), wait_for("sent")]})
    with connect(DB) as saver:
        builder.compile(saver).invoke({}, THREAD)
    assert here("export", "t", "-o", "t.json")[:3] == (0, "", "")
    assert here("import", "--from", "t.json", "--db", "new.db").code == 0
    here("signal", "t", "paid", "9")
    assert here("export", "t", "-o", "t.json")[:3] == (0, "", "")
    assert here("import", "--from", "t.json", "--db", "new.db", "--json").json["updated"] == 1
    assert here("show", "t", "--json", "--db", "new.db") == here("show", "t", "--json")


def as_javascript_would(text):
    def number(digits):
        return int(float(digits)) if float(digits).is_integer() else float(digits)

    return json.dumps(json.loads(text, parse_int=number, parse_float=number), sort_keys=True)


@pytest.mark.parametrize(
    "resave",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: as_javascript_would(text).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    ],
    ids=["as it is", "notepad", "powershell", "reformatted", "all floats"],
)
def test_an_export_comes_back_exactly_and_goes_on(here, exported, resave):
    exported.write_bytes(resave(exported.read_text()))
    assert here("import", "--from", "t.json", "--db", "new.db", "--json").json["imported"] == 1
    for command in ("history", "show"):
        assert here(command, "t", "--json", "--db", "new.db") == here(command, "t", "--json")
    with connect("new.db") as saver:
        assert encoded(asking(saver).get_state(THREAD).values["value"]) == encoded(AWKWARD)
        assert asking(saver).invoke(Command(resume="yes"), THREAD)["value"] == [
            "yes",
            {"who": "me"},
        ]
    assert here("import", "--from", "t.json", "--db", "new.db", "--json").json["kept"] == ["t"]


def test_an_export_is_private_readable_and_never_replaces_a_database(here, exported):
    assert here("export", "t").json == json.loads(exported.read_text())
    assert here("export", "t").json["interrupts"][0]["value"] == "?"
    assert os.name == "nt" or exported.stat().st_mode & 0o777 == 0o600
    for output in (DB, "no/such/folder.json", "."):
        assert here("export", "t", "-o", output)[:2] == (2, "")
    assert here("show", "t").code == 0


def test_the_deepest_value_that_can_be_stored_can_be_moved(here):
    value = None
    for _ in range(195):
        value = {1: value}
    with connect(DB) as saver:
        chain(Slot, a=lambda _: {"value": value}).compile(saver).invoke({}, THREAD)
    assert here("export", "t", "-o", "t.json").code == 0
    assert here("import", "--from", "t.json", "--db", "new.db").code == 0
    with connect("new.db") as saver:
        assert chain(Slot, a=print).compile(saver).get_state(THREAD).values == {"value": value}


def test_an_import_is_encrypted_with_the_targets_key(here, exported, monkeypatch, postgres_url):
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", Encryption.new_key())
    assert here("import", "--from", "t.json", "--db", postgres_url).code == 0
    assert here("export", "t", "--db", postgres_url).json == json.loads(exported.read_text())
    monkeypatch.delenv("PERDURE_ENCRYPTION_KEY")
    assert "encrypted" in here("export", "t", "--db", postgres_url).err


@pytest.mark.parametrize(
    "spoil",
    [
        lambda d: d.update(kind="other"),
        lambda d: d.update(version=3),
        lambda d: d.update(status="running"),
        lambda d: d.update(thread_id=7),
        lambda d: d.update(updated_at=1e300),
        lambda d: d.pop("tasks"),
        lambda d: d.pop("signals"),
        lambda d: d.update(signals=[{"name": "", "payload": 1}]),
        lambda d: d.update(signals=[{"name": "paid", "payload": [{"$tag": "model"}]}]),
        lambda d: d.update(settings=7),
        lambda d: d.update(error=["a", 7]),
        lambda d: d.update(spending={"steps": "many"}),
        lambda d: d["checkpoints"].pop(0),
        lambda d: d["checkpoints"][1].update(body={"check": {"$tag": "unknown"}}),
        lambda d: d["checkpoints"][1]["body"].update(next=7),
        lambda d: d["tasks"][0].update(body=None),
    ],
)
def test_a_spoilt_export_is_refused_and_creates_nothing(here, exported, spoil):
    document = json.loads(exported.read_text())
    spoil(document)
    exported.write_text(json.dumps(document))
    refused = here("import", "--from", "t.json", "--db", "new.db")
    assert (refused.code, "Cannot import t.json" in refused.err) == (2, True)
    assert not os.path.exists("new.db")


@pytest.mark.parametrize("source", ["missing.db", "app.py", ".", "mysql://u:hunter2@h/d", "own.db"])
def test_a_wrong_source_is_refused_and_creates_nothing(here, source):
    connect("own.db").close()
    refused = here("import", "--from", source)
    assert (refused.code, refused.out, "hunter2" in refused.err) == (2, "", False)
    assert not os.path.exists(".perdure")
    assert not os.path.exists("missing.db")


def test_import_shows_progress_and_names_each_thread_that_fails(here):
    for name in ("good", "bad\x1b", "other"):
        say_there("lg.db", name, 1)
    sql("lg.db", "UPDATE checkpoints SET type = 'pickle' WHERE thread_id LIKE 'bad%'")
    assert here("import", "--from", "lg.db", "--thread", "other").code == 0
    done = here("import", "--from", "sqlite:///lg.db")
    assert done[:2] == (1, "Imported 1 thread and 0 store items, 1 unchanged, 1 failed.\n")
    assert "3 of 3 threads" in done.err
    assert "thread 'bad\\x1b': This value is a pickle" in done.err
    assert here("show", "good", "--json").json["values"] == {"log": [1, "reply"]}


def test_import_from_postgres_shows_no_password(here, postgres_server):
    url = postgres_server.database()
    say_there(url, "t", 1)
    assert here("import", "--from", url, "--json").json["imported"] == 1
    refused = here("import", "--from", f"{url}_absent?password=hunter2")
    assert (refused.code, "hunter2" in refused.err) == (2, False)


def test_import_loads_a_target_written_for_langgraph_into_the_same_file(perdure, folder):
    (folder / "deltas.py").write_text(DELTAS)
    exec(DELTAS, program := {})
    with theirs("lg.db") as saver:
        program["builder"].compile(saver).invoke({"log": [1]}, THREAD)
    done = perdure("import", "deltas.py:builder", "--from", "lg.db", "--db", "lg.db", "--json")
    assert (done.code, done.json["imported"], "Warning" in done.err) == (0, 1, False)
    assert perdure("show", "t", "--db", "lg.db", "--json").json["values"] == {"log": [1, "a"]}


def test_import_decrypts_a_source_only_on_request(here, monkeypatch):
    say_there("lg.db", "t", 1, serde=TheirEncryption.from_pycryptodome_aes(key=b"k" * 16))
    monkeypatch.setenv("LANGGRAPH_AES_KEY", "k" * 16)
    refused = here("import", "--from", "lg.db")
    assert (refused.code, "PERDURE_ENCRYPTION_KEY" in refused.err) == (1, True)
    assert here("import", "--from", "lg.db", "--decrypt", "--json").json["imported"] == 1
