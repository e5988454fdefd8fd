"""Damaged records give a clear error, in bounded time and memory."""

import random
from contextlib import suppress

import pytest
import zstandard
from langgraph.checkpoint.memory import InMemorySaver as PeerSaver

from perdure._storage import copies
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec import trees
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED, REF, VALUE, pack, unpack
from perdure._storage.delta import COPY, DICT, EDIT, LIST, SET, SPLICE, patch
from perdure.checkpoint import connect
from perdure.checkpoint.memory import InMemorySaver
from perdure.checkpoint.serde.jsonplus import JsonPlusSerializer
from perdure.compat.importer import export_thread, import_archive
from perdure.errors import DamagedRecordError, StorageError
from perdure.types import Command, Send, interrupt
from tests.fuzz.mutations import JUNK, VAST, checksummed
from tests.storage.kit import encoded, load, sql, store
from tests.storage.samples import GROUPS, Point
from tests.support.graphs import THREAD, Log, Slot, chain, say

OTHER = {"configurable": {"thread_id": "other"}}


def mutated_bytes(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.choice([1, 1, 2, 10**9]) :]


def mutated_tree(rng, tree):
    if type(tree) not in (list, dict) or not tree or rng.random() < 0.1:
        return rng.choice(JUNK)
    tree = tree.copy()
    at = rng.choice(list(tree) if type(tree) is dict else range(len(tree)))
    if rng.random() < 0.15:
        del tree[at]
    else:
        tree[at] = mutated_tree(rng, tree[at])
    return tree


def mutated(rng, payload):
    if rng.random() < 0.3:
        return mutated_bytes(rng, payload)
    return pack(mutated_tree(rng, unpack(payload)))


@pytest.mark.parametrize("size", [10, 2000])
def test_any_changed_byte_or_cut_is_noticed(size):
    blob = seal({"text": "ab" * size})
    for at in range(len(blob)):
        for damaged in (blob[:at], blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :]):
            with pytest.raises(Damaged):
                unseal(damaged)


@pytest.mark.filterwarnings("ignore")  # NumPy and re remark on some of the junk
@pytest.mark.parametrize("group", GROUPS)
def test_damaged_value_under_a_valid_checksum_is_refused_or_read(group, little_memory):
    rng, refused = random.Random(group), 0
    for payload in list(map(encoded, GROUPS[group])) * 40:
        try:
            Thawer({}).thaw(unseal(checksummed(mutated(rng, payload))))
        except (Damaged, *MALFORMED):
            refused += 1
    assert refused


def zeros(size, **options):
    return zstandard.ZstdCompressor(**options).compress(b"\xdd" + size.to_bytes(4) + bytes(size))


@pytest.mark.parametrize(
    "payload, packing",
    [
        (zeros(30 * 2**20), 1),
        (zeros(30 * 2**20, write_content_size=False), 1),
        (b"\xdd\xff\xff\xff\xff", 0),
        (b"\xdf\xff\xff\xff\xff", 0),
        (b"\xc6\xff\xff\xff\xff", 0),
        (b"\xdc\xff\xff" * 30_000, 0),
        (b"\x91" * 100_000, 0),
        (b"\xc1", 2),
        (b"\x00", 2),
        (b"\x00", 128),
    ],
    ids=lambda value: value if type(value) is int else value[:5].hex(),
)
def test_record_that_claims_to_be_vast_is_refused(payload, packing, little_memory):
    with pytest.raises(Damaged):
        unseal(checksummed(payload, packing))


def test_record_that_compresses_very_well_is_still_read():
    assert unseal(seal("x" * 20 * 2**20)) == "x" * 20 * 2**20


@pytest.mark.parametrize(
    "tree",
    [
        [VALUE, "bytearray", 10**9],
        [VALUE, "deque", VAST, None],
        [VALUE, "Counter", VAST],
        [VALUE, "array", "q", VAST],
        [VALUE, "Fraction", "1e999999999"],
        [VALUE, "numpy.bytes_", 10**9],
        [VALUE, "numpy.ndarray", "V1000000000", [trees.TUPLE, 1], [0]],
        [trees.MAP, VAST],
        [trees.MODEL, "tests.storage.samples:Open", VAST, [], {}, None],
        [trees.MODEL, "tests.storage.samples:Parcel", {}, [], None, VAST],
    ],
)
def test_small_tree_cannot_ask_for_a_vast_value(tree, little_memory):
    with pytest.raises(MALFORMED):
        Thawer({}).thaw(tree)


@pytest.mark.parametrize(
    "old, delta",
    [
        ([1, 2], [LIST, [COPY, 0, 2], [COPY, 0, 2]]),
        ([1, 2], [LIST, [COPY, 0, 2], [EDIT, 1, None]]),
        ([1, 2], [LIST, [COPY, 1, 2]]),
        ([1, 2], [LIST, [COPY, -1, 1]]),
        ("ab", [SPLICE, 2, "", 2]),
        ("ab", [LIST, [COPY, 0, 2]]),
        ([1], [9]),
    ],
)
def test_delta_that_does_not_fit_or_multiplies_its_value_is_refused(old, delta):
    with pytest.raises(ValueError, match="a delta"):
        patch(old, delta)


ITSELF = [REF, ["value"], None]


def rewritten(start, change, **newest):
    """A thread whose every checkpoint, from the third on, makes `change` to its value."""
    saver, graph = InMemorySaver(), chain(Slot, a=lambda _: None).compile(source := InMemorySaver())
    for given in [{"value": start}, *[{}] * 20]:
        graph.invoke(given, THREAD)
    copy = copies.read(source._log, "t")
    last = copy.checkpoints[-1]
    for n, row in list(enumerate(copy.checkpoints))[2:]:
        body = unseal(row.body) | {"state": [DICT, {"value": change}, [], None], "refers": True}
        copy.checkpoints[n] = row._replace(body=seal(body | newest if row is last else body))
    copies.write(saver._log, copy)
    return saver


def test_references_that_double_the_state_are_refused(little_memory):
    saver = rewritten([1], [SET, [ITSELF, ITSELF]])
    with pytest.raises(DamagedRecordError, match="references expand"):
        saver.get_tuple(THREAD)


@pytest.mark.parametrize(
    "start, change, newest",
    [
        ([1], [SET, [ITSELF, ITSELF]], {}),
        ([[]] * 2000, None, {"sends": [["a", ITSELF]] * 2000}),
    ],
    ids=["doubling", "sends"],
)
def test_small_export_cannot_ask_for_a_vast_state(start, change, newest):
    document = export_thread(rewritten(start, change, **newest), "t")
    with pytest.raises(ValueError, match="references expand"):
        import_archive(document, InMemorySaver())


@pytest.mark.parametrize("field", ["error", "settings"])
@pytest.mark.parametrize("tree", [7, ["a", "b", "c"], [trees.MAP, 1], VAST])
def test_thread_with_a_damaged_field_is_still_listed(field, tree, little_memory):
    copy = copies.read(rewritten(1, None)._log, "t")
    copy.thread = copy.thread._replace(**{field: seal(tree)})
    copies.write(log := InMemorySaver()._log, copy)
    assert [info.thread_id for info in log.threads()] == ["t"]


def test_damaged_pending_write_is_named():
    saver = rewritten(1, None)
    saver.put_writes(saver.get_tuple(THREAD).config, [("value", 1)], "task")
    copy = copies.read(saver._log, "t")
    copy.tasks[0] = copy.tasks[0]._replace(body=seal({"name": "task"}))
    copies.write((saver := InMemorySaver())._log, copy)
    with pytest.raises(DamagedRecordError):
        saver.get_tuple(THREAD)


def test_damaged_record_in_another_saver_is_named():
    graph = chain(Slot, ask=lambda _: interrupt("?")).compile(saver := PeerSaver())
    graph.invoke({}, THREAD)
    found = saver.get_tuple(THREAD)
    task, channel, record = next(one for one in found.pending_writes if type(one[2]) is bytes)
    saver.put_writes(found.config, [(channel, record[:-1])], task)
    with pytest.raises(DamagedRecordError, match="thread 't' is damaged in its saver"):
        graph.get_state(THREAD)


@pytest.mark.parametrize("content", [b"", b"\xdc\xff\xff" * 900, pack([trees.MODEL])], ids=len)
def test_serializer_refuses_damaged_bytes(content, little_memory):
    with pytest.raises(ValueError, match="cannot be read"):
        JsonPlusSerializer().loads_typed(("perdure", content))


def paused_graph(saver):
    inner = chain(Log, ask=lambda _: {"log": [interrupt("?")]}).compile()
    builder = chain(Log, a=say(Point("a" * 500)), b=lambda s: Command(goto=Send("inner", s)))
    return builder.add_node("inner", inner).compile(saver)


def read_all(graph):
    return graph.get_state(THREAD, subgraphs=True), list(graph.get_state_history(THREAD))


@pytest.mark.parametrize("table", ["perdure_checkpoints", "perdure_tasks"])
def test_damaged_row_under_a_valid_checksum_is_refused_or_read(table):
    rng, refused = random.Random(table), 0
    with connect(":memory:") as saver:
        paused_graph(saver).invoke({"log": [1]}, THREAD)
        saver._log.recent.forget("t")
        graph, put = paused_graph(saver), f"UPDATE {table} SET body = ? WHERE rowid = ?"
        rows = saver.conn.execute(f"SELECT rowid, body FROM {table}").fetchall()
        for rowid, body in rng.choices(rows, k=400):
            saver.conn.execute(put, (checksummed(mutated(rng, pack(unseal(body)))), rowid))
            try:
                read_all(graph)
            except DamagedRecordError:
                refused += 1
            saver.conn.execute(put, (body, rowid))
    assert refused > 100


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE perdure_checkpoints SET body = substr(body, 1, 20)",
        "UPDATE perdure_checkpoints SET body = 'text'",
        "UPDATE perdure_checkpoints SET parent = id",
        "UPDATE perdure_checkpoints SET base = id",
        "UPDATE perdure_checkpoints SET body = (SELECT body FROM perdure_checkpoints)",
        "DELETE FROM perdure_checkpoints",
    ],
)
def test_damaged_checkpoint_is_named_and_the_rest_stays_usable(tmp_path, harm):
    path, builder = tmp_path / "t.db", chain(Log, a=say("a"), b=say("b"), c=say("c"))
    with connect(path) as saver:
        for config in (THREAD, OTHER):
            builder.compile(saver).invoke({"log": []}, config)
        # The checkpoint just before has its tasks' results in the damaged row.
        _, hit, _, earlier, _ = builder.compile(saver).get_state_history(THREAD)
    hit_id = hit.config["configurable"]["checkpoint_id"]
    sql(path, f"{harm} WHERE id = ?", hit_id)
    rows = sql(path, "SELECT * FROM perdure_checkpoints")
    with connect(path) as saver:
        graph = builder.compile(saver)
        with pytest.raises(DamagedRecordError, match=hit_id):
            graph.get_state(THREAD)
        with pytest.raises(DamagedRecordError, match=r"thread 't' in .*t\.db"):
            graph.invoke({"log": []}, THREAD)
        assert sql(path, "SELECT * FROM perdure_checkpoints") == rows
        assert graph.get_state(OTHER).values == {"log": ["a", "b", "c"]}
        # What the error advises.
        assert graph.invoke(None, earlier.config) == {"log": ["a", "b", "c"]}
        assert graph.get_state(THREAD).values == {"log": ["a", "b", "c"]}


def test_overwritten_pages_give_a_storage_error_or_the_right_value(tmp_path):
    path, value, refused = tmp_path / "t.db", random.Random(0).randbytes(9000), 0
    store(path, value)
    whole = path.read_bytes()
    for start in range(0, len(whole), 4096):
        path.write_bytes(whole[:start] + b"\xa5" * 4096 + whole[start + 4096 :])
        refused += 1
        with suppress(StorageError):
            assert load(path) == value
            refused -= 1
    assert refused > 4


class Reversing:
    def __init__(self, name):
        self.name = name

    def dumps_typed(self, data):
        return self.name, data[::-1]

    def loads_typed(self, typed):
        if typed[0] != self.name:
            raise ValueError("not mine")
        return typed[1][::-1]


@pytest.mark.parametrize("wrong", [None, Reversing("other")])
def test_wrong_serializer_is_not_taken_for_damage(tmp_path, wrong):
    builder = chain(Log, a=say("a"))
    with connect(tmp_path / "t.db", serde=Reversing("mine")) as saver:
        builder.compile(saver).invoke({"log": []}, THREAD)
    with connect(tmp_path / "t.db", serde=Reversing("mine")) as saver:
        assert builder.compile(saver).get_state(THREAD).values == {"log": ["a"]}
    with (
        connect(tmp_path / "t.db", serde=wrong) as saver,
        pytest.raises(StorageError, match="the `serde` that wrote it"),
    ):
        builder.compile(saver).get_state(THREAD)
