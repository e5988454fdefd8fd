"""Each parser, with real inputs to start from.

`read` takes a tree, and returns if that is read or gets a clear error. Whatever it raises is a
finding.
"""

import json
import shutil
import sqlite3
import warnings
from contextlib import closing, suppress
from dataclasses import replace
from itertools import repeat
from pathlib import Path

from msgspec.msgpack import Ext

from perdure._storage import copies
from perdure._storage.blobs import unseal
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.trees import MALFORMED, MAX_DEPTH, pack, same, unpack
from perdure._storage.dedup import expand, share
from perdure._storage.delta import SET, diff, patch
from perdure._storage.tables import SEALED
from perdure._threads import inspection
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.compat.importer import export_thread, import_archive, import_database
from perdure.errors import PerdureError
from tests.formats.threads import graphs, thread
from tests.fuzz.mutations import checksummed
from tests.storage.samples import GROUPS

THREADS = ("nested", "tools", "waiting", "budget", "failed")
VALUES = [Freezer({}).freeze(value) for group in GROUPS.values() for value in group]


def stored_threads(folder):
    return connect(shutil.copy(Path(__file__).parents[1] / "formats/format-1.db", folder))


def read_thread(saver, name, graph=None):
    """In every way that a stored thread is read."""
    log, config = saver._log, thread(name)
    readers = [
        lambda: inspection.detail(log, log.thread(name), inspection.newest(log, name)),
        lambda: list(inspection.history(log, name)),
        lambda: list(saver.list(config)),
        lambda: json.dumps(export_thread(saver, name), allow_nan=False),
    ]
    if graph is not None:
        graph = graph.copy({"checkpointer": saver})
        readers += [
            lambda: graph.get_state(config, subgraphs=True),
            lambda: list(graph.get_state_history(config)),
            lambda: graph.get_answers(config),
        ]
    for read in readers:
        with suppress(PerdureError):
            read()


def is_pair(tree, first):
    return type(tree) is list and len(tree) == 2 and type(tree[0]) is first


class Bodies:
    """[n, body]: the nth record of some threads, replaced under a valid checksum."""

    def __init__(self, folder):
        with stored_threads(folder) as saver:
            threads = [copies.read(saver._log, name) for name in THREADS]
        self.graphs = graphs(None)
        self.places, self.seeds = [], []
        for copy in threads:
            blobs = {("thread", name): getattr(copy.thread, name) for name in SEALED}
            for table in ("checkpoints", "tasks"):
                blobs |= {(table, n): row.body for n, row in enumerate(getattr(copy, table))}
            for place, blob in blobs.items():
                if blob:
                    self.seeds += [[len(self.places), body] for body in (unseal(blob), blob)]
                    self.places.append((copy, *place))
        n, first = self.seeds[2 * [p[1] for p in self.places].index("checkpoints")]
        state = patch({}, first["state"])
        self.seeds += [[n, first | {"state": [SET, state | {"value": one}]}] for one in VALUES]

    def read(self, tree):
        if not is_pair(tree, int):
            return
        copy, table, at = self.places[tree[0] % len(self.places)]
        blob = tree[1] if type(tree[1]) is bytes and tree[1] else bytes(5) + pack(tree[1])
        blob = checksummed(blob[5:], blob[0])
        if table == "thread":
            changed = copy.thread._replace(**{at: blob})
        else:
            changed = getattr(copy, table).copy()
            changed[at] = changed[at]._replace(body=blob)
        saver, name = InMemorySaver(), copy.thread.thread_id
        copies.write(saver._log, replace(copy, **{table: changed}))
        read_thread(saver, name, self.graphs[name])


class Deltas:
    """[old, new, delta]: any delta is applied or refused, and that of two trees is exact."""

    def __init__(self, folder):
        rows = [{"id": n, "text": f"{n} words " * 12} for n in range(5)]
        old = {"rows": rows, "text": "ab" * 210, "bytes": bytes(60)}
        news = [
            old | {"rows": [*rows[::-1], 1], "text": "ab" * 100 + "é" + "ab" * 100},
            {"bytes": bytes(70), "rows": [rows[0] | {"id": 1.0}, *rows[2:]], "again": old["text"]},
            old | {"twice": [rows, [*rows, None]]},
        ]
        self.seeds = [[old, new, share(diff(old, new), old)] for new in news]
        self.seeds += [[a, b, diff(a, b)] for a, b in zip(VALUES[::5], VALUES[1::5], strict=False)]

    def read(self, tree):
        if type(tree) is not list or len(tree) != 3:
            return
        old, new, delta = tree
        with suppress(*MALFORMED):
            assert len(pack(patch(old, delta))) <= len(pack(old)) + len(pack(delta)) + 16
        with suppress(*MALFORMED):
            pack(patch(old, expand(delta, old)))
        if could_be_frozen([old, new]):
            assert same(patch(old, unpack(pack(diff(old, new)))), new)


def could_be_frozen(tree, room=2 * MAX_DEPTH):
    if type(tree) is dict:
        return {*map(type, tree)} <= {str} and could_be_frozen([*tree.values()], room - 1)
    return type(tree) is not list or (
        room > 0 and all(map(could_be_frozen, tree, repeat(room - 1)))
    )


class Archives:
    """The JSON data of an export. What is imported can be read."""

    def __init__(self, folder):
        with stored_threads(folder) as saver:
            self.seeds = [export_thread(saver, name) for name in THREADS]
        self.graphs = graphs(None)

    def read(self, tree):
        try:
            document = json.loads(json.dumps(tree))
        except (TypeError, RecursionError):
            return
        with connect(":memory:") as saver:
            try:
                import_archive(document, saver)
            except ValueError:
                assert saver._log.tables.thread_ids() == []
                return
            (name,) = saver._log.tables.thread_ids()
            read_thread(saver, name, self.graphs.get(name))


class Importer:
    """{table: rows} of a LangGraph database. What is imported can be read."""

    TABLES = ("checkpoints", "writes", "store")

    def __init__(self, folder):
        from langgraph.store.sqlite import SqliteStore

        from tests.compat.test_import import SHAPES, theirs
        from tests.support.driving import Driver

        self.path, self.seeds = str(Path(folder, "langgraph.db")), []
        with SqliteStore.from_conn_string(self.path) as store:
            store.setup()
            store.put(("users", "ann"), "tea", {"likes": ["green", 2]})
        self.source = sqlite3.connect(self.path)
        self.source.execute("PRAGMA synchronous = OFF")
        with theirs(self.path) as saver:
            for shape in SHAPES.values():
                saver.delete_thread("t")
                driver = Driver("langgraph", shape, saver)
                for _ in range(2):
                    driver.proceed()
                    self.seeds.append(self.dumped())
            for values in GROUPS.values():
                saver.delete_thread("t")
                self.put(saver, values)
                self.seeds.append(self.dumped())

    def put(self, saver, values):
        from langgraph.checkpoint.base import empty_checkpoint

        checkpoint = empty_checkpoint() | {"v": 4}
        for n, value in enumerate(values):
            with suppress(Exception):  # LangGraph stores fewer types
                saver.serde.dumps_typed([value])
                checkpoint["channel_values"][f"key{n}"] = value
        config = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
        saver.put(config, checkpoint, {"source": "loop", "step": 0}, {})

    def dumped(self):
        found = {name: self.source.execute(f"SELECT * FROM {name}") for name in self.TABLES}
        return {name: [[*map(opened, row)] for row in rows] for name, rows in found.items()}

    def read(self, tree):
        try:
            with self.source:
                for name in self.TABLES:
                    self.source.execute(f"DELETE FROM {name}")
                    for row in tree[name]:
                        slots = ", ".join("?" * len(row))
                        self.source.execute(
                            f"INSERT INTO {name} VALUES ({slots})", [*map(closed, row)]
                        )
        except (sqlite3.Error, OverflowError, *MALFORMED):
            return
        with closing(connect(":memory:")) as saver, warnings.catch_warnings(action="ignore"):
            with suppress(PerdureError):
                import_database(self.path, saver)
            for name in saver._log.tables.thread_ids():
                read_thread(saver, name)


def opened(part):
    """A column of LangGraph's, with the JSON and MessagePack in it spelt out for mutation."""
    if type(part) is not bytes:
        return part
    with suppress(ValueError):
        if part.startswith(b'{"'):
            return {"$json": json.loads(part)}
        return {"$msgpack": walked(unpack(part), _opened_extension)}
    return part


def closed(part):
    if type(part) is not dict:
        return part
    if "$json" in part:
        return json.dumps(part["$json"]).encode()
    return pack(walked(part["$msgpack"], _closed_extension))


def _opened_extension(part):
    if type(part) is not Ext:
        return part
    return {"$code": part.code, "$parts": unpack(part.data)}


def _closed_extension(part):
    if type(part) is not dict or "$code" not in part:
        return part
    return Ext(part["$code"], pack(walked(part["$parts"], _closed_extension)))


def walked(tree, change):
    tree = change(tree)
    if type(tree) is dict:
        return {key: walked(item, change) for key, item in tree.items()}
    return [walked(item, change) for item in tree] if type(tree) is list else tree


PARSERS = {"bodies": Bodies, "deltas": Deltas, "archives": Archives, "importer": Importer}
