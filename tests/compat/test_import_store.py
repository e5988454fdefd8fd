"""Imports of stores that the real LangGraph writes here."""

from datetime import timedelta
from importlib import import_module

import pytest
from langgraph.store.postgres import PostgresStore as TheirPostgresStore
from langgraph.store.sqlite import SqliteStore as TheirSqliteStore
from sqlite_vec import serialize_float32

from perdure.checkpoint import connect
from perdure.compat.importer import import_database
from tests.storage.kit import sql


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "langgraph.db")
    return request.getfixturevalue("postgres_server").database()


def embed(texts):
    return [[text.count("cat") + 0.0, text.count("dog") + 0.0, 0.1] for text in texts]


def test_store_items_keep_their_times_expiry_and_vectors(source, tmp_path):
    on_postgres = source.startswith("postgresql://")
    index = {"dims": 3, "embed": embed}
    kind = TheirPostgresStore if on_postgres else TheirSqliteStore
    with kind.from_conn_string(source, index=index if on_postgres else None) as store:
        store.setup()
        store.put(("users", "é"), "cat", {"text": "cat", "n": [1, 2.5, None]}, ttl=60)
        store.put(("users", "é"), "dog", {"text": "dog"})
        store.put(("users",), "expired", {"text": "gone"}, ttl=-1)
        first = store.get(("users", "é"), "cat", refresh_ttl=False)
    if not on_postgres:  # LangGraph indexes only on a Python that can load SQLite extensions
        sql(source, TheirSqliteStore.VECTOR_MIGRATIONS[0])
        for word in ("cat", "dog"):
            put = "INSERT INTO store_vectors (prefix, key, field_name, embedding) VALUES (?,?,?,?)"
            sql(source, put, "users.é", word, "$", serialize_float32(embed([word])[0]))
    with connect(source) as saver:
        assert import_database(source, saver).items == 2
        package, name = ("postgres", "PostgresStore") if on_postgres else ("sqlite", "SqliteStore")
        with getattr(import_module(f"perdure.store.{package}"), name)(source, index=index) as store:
            found = store.get(("users", "é"), "cat", refresh_ttl=False)
            assert found.value == first.value
            assert found.created_at.replace(tzinfo=None) == first.created_at.replace(tzinfo=None)
            assert [item.key for item in store.search(("users",), query="dog")] == ["dog", "cat"]
            [(left,)] = saver._database.query(
                "SELECT expires_at - updated_at FROM perdure_items WHERE key = 'cat'"
            )
            assert timedelta(minutes=59) < timedelta(microseconds=left) < timedelta(minutes=61)
            store.put(("users", "é"), "dog", {"text": "newer"})
            assert import_database(source, saver).items == 0
            assert store.get(("users", "é"), "dog").value == {"text": "newer"}


@pytest.mark.parametrize(
    "harm",
    [
        "prefix = x'ff'",
        "key = x'ff'",
        "updated_at = x'ff'",
        "updated_at = 7",
        "updated_at = NULL",
        "ttl_minutes = 1e999",
        "ttl_minutes = 1e15",
        "value = '7'",
    ],
)
def test_a_damaged_item_is_named_and_the_others_are_copied(tmp_path, harm):
    with TheirSqliteStore.from_conn_string(source := str(tmp_path / "langgraph.db")) as store:
        store.setup()
        for key in ("bad", "good"):
            store.put(("users",), key, {"n": 1})
    sql(source, f"UPDATE store SET {harm} WHERE key = 'bad'")
    with connect(":memory:") as saver:
        report = import_database(source, saver)
    assert (report.items, len(report.failed_items)) == (1, 1)
