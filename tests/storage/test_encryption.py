import base64
import os
import sys
from contextlib import closing, suppress
from zlib import crc32

import pytest

from perdure._storage.blobs import unseal
from perdure.agents import Memory
from perdure.cache.sqlite import SqliteCache
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.durable import Encryption, Retention, wait_for
from perdure.errors import DamagedRecordError, StorageError, UnstorableValueError
from perdure.store.postgres import PostgresStore
from perdure.store.sqlite import SqliteStore
from perdure.types import Command, interrupt
from tests.storage.kit import sql, stored_bytes
from tests.support.backends import url  # noqa: F401
from tests.support.graphs import THREAD, Log, beside, chain, say

OLD, NEW = (base64.b64encode(bytes(range(n, n + 32))).decode() for n in (0, 1))
FAILED = {"configurable": {"thread_id": "failed"}}
WORDS = [b"INPUT", b"RESULT", b"QUESTION", b"CONTEXT", b"SETTING", b"ERROR", b"SIGNAL"]


def asking(saver):
    def ask(_, runtime):
        return {"log": [interrupt("QUESTION"), wait_for("s"), runtime.context["who"]]}

    return beside(Log, ask=ask, work=say("RESULT")).compile(saver)


def fill(where, serde):
    """Puts each of WORDS into its own kind of record."""

    def fail(_):
        raise ValueError("ERROR")

    with connect(where, serde=serde) as saver:
        config = {"configurable": {"thread_id": "t", "colour": "SETTING"}}
        asking(saver).invoke({"log": ["INPUT"]}, config, context={"who": "CONTEXT"})
        for name in ("t", "not yet begun"):
            asking(saver).signal({"configurable": {"thread_id": name}}, "s", "SIGNAL")
        with suppress(ValueError):
            chain(Log, fail=fail).compile(saver).invoke({}, FAILED)


def finish(where, serde):
    with connect(where, serde=serde) as saver:
        assert saver._log.thread("failed").error.summary == "ValueError('ERROR')"
        log = asking(saver).invoke(Command(resume="yes"), THREAD)["log"]
    assert log == ["INPUT", "yes", "SIGNAL", "CONTEXT", "RESULT"]


def rows(where):
    with connect(where) as saver:
        tables = ("threads", "checkpoints", "tasks", "signals")
        found = [saver._database.query(f"SELECT * FROM perdure_{table}") for table in tables]
    return sorted((row for table in found for row in table), key=repr)


def readable(where):
    """The words that show without a key, compressed or not."""
    cells = [cell for row in rows(where) for cell in row]
    for blob in [cell for cell in cells if isinstance(cell, bytes)]:
        with suppress(StorageError):
            cells.append(unseal(blob))
    return [word for word in WORDS if word.decode() in repr(cells)]


def test_no_content_is_stored_in_the_clear(url):  # noqa: F811
    fill(url, Encryption(NEW))
    assert readable(url) == []
    finish(url, Encryption(NEW))
    assert readable(url) == []


@pytest.mark.parametrize(("key", "said"), [(None, "no key was given"), (OLD, "Wrong key")])
def test_a_wrong_or_missing_key_is_a_clear_error_and_changes_nothing(url, key, said):  # noqa: F811
    fill(url, Encryption(NEW))
    before = rows(url)
    with connect(url, serde=key and Encryption(key)) as saver:
        graph = asking(saver)
        for call in (
            lambda: graph.get_state(THREAD),
            lambda: list(graph.get_state_history(THREAD)),
            lambda: graph.invoke({"log": ["more"]}, THREAD),
            lambda: graph.invoke(Command(resume="no"), THREAD),
            lambda: graph.update_state(THREAD, {"log": ["edit"]}, as_node="work"),
            lambda: graph.signal(THREAD, "s", "unreadable"),
            lambda: saver.prune(["t"]),
            lambda: saver.copy_thread("t", "copy"),
        ):
            with pytest.raises(StorageError, match=said) as raised:
                call()
            assert not isinstance(raised.value, DamagedRecordError)
        report = saver.apply_retention(Retention(1, include=["paused"]))
        assert sorted(report.unreadable) == ["failed", "t"]
    assert rows(url) == before


def test_old_keys_read_and_the_newest_writes(tmp_path):
    path = tmp_path / "t.db"
    fill(path, Encryption(OLD))
    finish(path, Encryption(NEW, OLD))
    with connect(path, serde=Encryption(OLD)) as saver, pytest.raises(StorageError, match="Wrong"):
        asking(saver).get_state(THREAD)


@pytest.mark.parametrize("first", [None, OLD])
def test_reencrypting_frees_every_record_from_the_old_key(url, first):  # noqa: F811
    fill(url, first and Encryption(first))
    assert readable(url) == ([] if first else WORDS)
    with connect(url, serde=Encryption(NEW, OLD, require_encrypted=True)) as saver:
        ages = [(info.updated_at, info.status) for info in saver._log.threads()]
        assert not saver.reencrypt(stop=lambda: True).complete
        report = saver.reencrypt()
        assert report.complete
        assert report.records > len(WORDS)
        assert saver.reencrypt().records == 0
        assert [(info.updated_at, info.status) for info in saver._log.threads()] == ages
    assert readable(url) == []
    finish(url, Encryption(NEW, require_encrypted=True))


def test_reencrypting_names_threads_whose_key_it_lacks_or_that_are_running(tmp_path):
    fill(tmp_path / "t.db", Encryption(OLD))
    with connect(tmp_path / "t.db", serde=Encryption(NEW)) as saver:
        graph = chain(Log, a=lambda _: {"log": [saver.reencrypt().left]}).compile(saver)
        [left] = graph.invoke({}, {"configurable": {"thread_id": "live"}})["log"]
    assert sorted(left) == ["failed", "live", "not yet begun", "t"]
    assert "Wrong key" in left["t"]
    assert "busy" in left["live"]


def test_an_altered_record_fails_authentication(tmp_path):
    path = tmp_path / "t.db"
    fill(path, Encryption(NEW))
    for rowid, body in sql(path, "SELECT rowid, body FROM perdure_checkpoints"):
        payload = body[5:-1] + bytes([body[-1] ^ 1])
        forged = body[:1] + crc32(payload, body[0]).to_bytes(4) + payload
        sql(path, "UPDATE perdure_checkpoints SET body = ? WHERE rowid = ?", forged, rowid)
    with (
        connect(path, serde=Encryption(NEW)) as saver,
        pytest.raises(StorageError, match="altered"),
    ):
        asking(saver).get_state(THREAD)


def test_plain_records_are_read_unless_encryption_is_required(tmp_path):
    path = tmp_path / "t.db"
    fill(path, None)
    with (
        connect(path, serde=Encryption(NEW, require_encrypted=True)) as saver,
        pytest.raises(StorageError, match="not encrypted"),
    ):
        asking(saver).get_state(THREAD)
    finish(path, Encryption(NEW))


def test_deltas_and_compression_still_apply(tmp_path):
    sizes = []
    for name, serde in (("plain", None), ("encrypted", Encryption(NEW))):
        with connect(tmp_path / name, serde=serde) as saver:
            graph = chain(Log, a=say("word " * 2000)).compile(saver)
            for _ in range(10):
                graph.invoke({"log": [os.urandom(1000)]}, THREAD)
        sizes.append(stored_bytes(tmp_path / name))
    assert sizes[1] < sizes[0] + 30 * 80 < 40_000


def test_an_unstorable_value_is_still_refused():
    graph = chain(Log, a=say(object())).compile(InMemorySaver(serde=Encryption(NEW)))
    with pytest.raises(UnstorableValueError, match="key 'log' from node 'a'"):
        graph.invoke({}, THREAD)


def test_a_key_may_be_bytes_base64_or_hex(monkeypatch):
    raw = b"\xfb\xff" * 16
    secret = Encryption(raw).dumps_typed({"a": (1,)})
    assert secret != Encryption(raw).dumps_typed({"a": (1,)})
    for key in (raw.hex(), base64.b64encode(raw), base64.urlsafe_b64encode(raw).decode() + "\r\n"):
        assert Encryption(key).loads_typed(secret) == {"a": (1,)}
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", f"{NEW}, {raw.hex()}")
    assert Encryption.from_env().loads_typed(secret) == {"a": (1,)}


@pytest.mark.parametrize(
    "key", ["", "hunter2", "x" * 32, "z" * 64, b"short", NEW[4:], "é", None, 7]
)
def test_a_bad_key_is_refused_without_being_shown(key):
    with pytest.raises(ValueError, match="Key 2 is not 32 bytes") as raised:
        Encryption(NEW, key)
    assert not key or str(key) not in str(raised.value)
    assert NEW not in repr(Encryption(NEW))


def test_a_missing_package_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(ImportError, match='pip install "cryptography>='):
        Encryption(NEW)


def store_at(where, serde=None):
    return (PostgresStore if "://" in str(where) else SqliteStore)(where, serde=serde)


def test_items_and_the_facts_beside_an_encrypted_saver_are_encrypted(tmp_path):
    path = tmp_path / "t.db"
    with connect(path, serde=Encryption(OLD)) as saver, store_at(path, Encryption(OLD)) as store:
        Memory(saver).remember("a", "likes", "FACT", user_id="alice")
        store.put(("n",), "k", {"text": "ITEM"})
        assert store.search(("n",), filter={"text": "ITEM"})[0].key == "k"
        assert Memory(store).recall_facts("likes", user_id="alice")[0].object == "FACT"
    assert b"FACT" not in path.read_bytes() and b"ITEM" not in path.read_bytes()
    for serde in (None, Encryption(NEW)):
        with store_at(path, serde) as store, pytest.raises(StorageError, match=r"'k'.*`serde`"):
            store.get(("n",), "k")


def test_a_rotation_covers_items(url):  # noqa: F811
    stranger = Encryption.new_key()
    for key, serde in (("plain", None), ("old", Encryption(OLD)), ("odd", Encryption(stranger))):
        with store_at(url, serde) as store:
            store.put(("n",), key, {"is": key})
    with (
        connect(url, serde=Encryption(NEW, OLD)) as saver,
        store_at(url, Encryption(NEW, require_encrypted=True)) as strict,
    ):
        report = saver.reencrypt(plain_items=False)
        assert (report.records, list(report.items_left), report.complete) == (1, ["n/odd"], False)
        assert strict.get(("n",), "old").value == {"is": "old"}
        strict.delete(("n",), "odd")
        assert saver.reencrypt().records == 1
        assert strict.get(("n",), "plain").value == {"is": "plain"}
        assert saver.reencrypt().records == 0


def embed(texts):
    return [[text.count("tea") + 0.25, text.count("rain") + 0.25, 0.5] for text in texts]


def indexed_store(where, serde, **more):
    kind = PostgresStore if "://" in where else SqliteStore
    return kind(where, serde=serde, index={"dims": 3, "embed": embed, "fields": ["text"], **more})


def nearest(store):
    return [(one.key, round(one.score, 4)) for one in store.search(("n",), query="tea")]


def clear_vectors(store):
    return [v.address[1] for page in store._rows.vectors() for v in page if len(v.numbers) == 3]


def test_vectors_are_encrypted_and_rotated(url):  # noqa: F811
    for key, serde in (("tea", None), ("rain", Encryption(OLD))):
        with indexed_store(url, serde) as store:
            store.put(("n",), key, {"text": key})
    expected = [("tea", 1.0), ("rain", 0.4667)]
    with indexed_store(url, Encryption(OLD)) as store:
        assert (clear_vectors(store), nearest(store)) == (["tea"], expected)
    with connect(url, serde=Encryption(NEW, OLD)) as saver:
        assert [saver.reencrypt().records for _ in range(2)] == [4, 0]
    with indexed_store(url, Encryption(NEW, require_encrypted=True)) as store:
        assert (clear_vectors(store), nearest(store)) == ([], expected)
    with indexed_store(url, Encryption(OLD)) as store, pytest.raises(StorageError, match="Wrong"):
        nearest(store)


def test_an_approximate_index_keeps_the_vectors_that_it_needs(postgres_url):
    with indexed_store(postgres_url, Encryption(OLD), ann_index_config={"kind": "hnsw"}) as store:
        store.setup()
        store.put(("n",), "tea", {"text": "tea"})
        with connect(postgres_url, serde=Encryption(OLD)) as saver:
            assert saver.reencrypt().records == 0
        assert (clear_vectors(store), nearest(store)) == (["tea"], [("tea", 1.0)])


def test_a_cache_takes_a_key_too(tmp_path):
    key = (("n",), "k")
    with closing(SqliteCache(path=tmp_path / "c.db", serde=Encryption(OLD))) as cache:
        cache.set({key: ("RESULT", None)})
        assert cache.get([key]) == {key: "RESULT"}
    assert b"RESULT" not in (tmp_path / "c.db").read_bytes()
