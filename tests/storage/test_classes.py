"""Which class a stored name means, and what happens when it has changed or gone."""

import copy
import enum
import gc
import sys
import types
from dataclasses import dataclass
from typing import TypedDict

import pydantic
import pytest
from langchain_core.documents import Document
from langchain_core.messages import AIMessage

from perdure._storage.codec import classes, trees
from perdure._storage.codec.thaw import Thawer
from perdure.checkpoint import connect, register
from perdure.errors import UnstorableValueError
from tests.storage.kit import encoded, in_new_process, load, round_trip, store
from tests.storage.samples import Page
from tests.support.graphs import THREAD, Slot, chain

PRELUDE = """
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple
from pydantic import BaseModel, Field, PrivateAttr
"""


@pytest.fixture
def deploy(monkeypatch):
    """Replaces the module `shop`, as a new release of an application would."""

    def define(source):
        module = types.ModuleType("shop")
        monkeypatch.setitem(sys.modules, "shop", module)
        monkeypatch.setattr(classes, "_stored_here", {})
        exec(PRELUDE + source, vars(module))
        return module

    return define


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(classes, "registered", {})


@pytest.fixture
def db(tmp_path):
    return tmp_path / "t.db"


HEADS = {
    "model": "class Item(BaseModel):",
    "dataclass": "@dataclass\nclass Item:",
    "slots": "@dataclass(slots=True, frozen=True)\nclass Item:",
    "named tuple": "class Item(NamedTuple):",
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize(
    "fields, expected",
    [
        ("a: int; b: int; c: int = 3", {"a": 1, "b": 2}),
        ("b: int", {"b": 2}),
        ("b: int; a: int", {"a": 1, "b": 2}),
    ],
    ids=["added", "removed", "reordered"],
)
def test_value_follows_the_fields_of_its_class(db, deploy, head, fields, expected):
    store(db, deploy(f"{head} a: int; b: int").Item(a=1, b=2))
    fresh = deploy(f"{head} {fields}").Item(**expected)
    assert (type(load(db)), load(db)) == (type(fresh), fresh)


def test_model_gains_private_attributes_and_extras(db, deploy):
    store(db, deploy("class Item(BaseModel): a: int; gone: int").Item(a=1, gone=2))
    deploy(
        "class Item(BaseModel, extra='allow'): a: int; b: list = Field(default_factory=list);"
        "_seen: set = PrivateAttr(default_factory=set); _n: int = 4"
    )
    item = load(db)
    item.more = 5
    assert (item.model_dump(), item._seen, item._n) == ({"a": 1, "b": [], "more": 5}, set(), 4)
    assert item.gone == 2  # for a migration to use


@pytest.mark.parametrize("old, new", [("model", "dataclass"), ("dataclass", "model")])
def test_class_may_change_between_dataclass_and_model(db, deploy, old, new):
    store(db, deploy(f"{HEADS[old]} a: int").Item(a=1))
    fresh = deploy(f"{HEADS[new]} a: int").Item(a=1)
    assert load(db) == fresh


@pytest.mark.parametrize(
    "now",
    [
        "",
        "Item = print",
        "class Item(Enum): A = 1",
        "class Item(str): pass",
        "class Item(OSError): 0",
    ],
)
@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_value_whose_class_is_gone_reads_as_data_and_loses_nothing(db, deploy, head, now):
    source = f"{head} a: int"
    store(db, deploy(source).Item(a=1))
    deploy(now)
    found = load(db)
    assert found["__type__"] == "shop:Item"
    assert found.get("value", found)["a"] == 1
    store(db, [copy.deepcopy(found)])
    fresh = deploy(source).Item(a=1)
    assert load(db) == [fresh]


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_edit_inside_a_value_whose_class_is_gone_is_stored(db, deploy, head):
    def edit(state):
        state["value"].get("value", state["value"])["a"].append(2)

    source = f"{head} a: list"
    store(db, deploy(source).Item(a=[1]))
    deploy("")
    with connect(db) as saver:
        chain(Slot, write=lambda state: {"value": state["value"]}, edit=edit).compile(saver).invoke(
            {}, THREAD
        )
    edited = deploy(source).Item(a=[1, 2])
    assert load(db) == edited


def test_value_whose_class_is_gone_says_so_when_used(db, deploy):
    store(db, deploy("class Item(BaseModel): a: int").Item(a=1))
    deploy("")
    with pytest.raises(AttributeError, match=r"shop:Item.*class was not found"):
        _ = load(db).a
    with pytest.raises(TypeError, match="shop:Item cannot be edited"):
        load(db)["a"] = 2


def test_enum_member_is_found_by_name_then_by_value(db, deploy):
    store(db, list(deploy("class Size(Enum): S = 1; M = 2; L = 3").Size))
    size = deploy("class Size(Enum): S = 10; MEDIUM = 2").Size
    assert load(db) == [size.S, size.MEDIUM, {"__type__": "shop:Size", "name": "L", "value": 3}]


def local_schema():
    class Mood(enum.Enum):
        CALM = 1

    @dataclass
    class Entry:
        mood: Mood

    class Diary(pydantic.BaseModel):
        entries: list[Entry]

    class State(TypedDict):
        value: Diary

    return State, Diary(entries=[Entry(Mood.CALM)])


def test_local_classes_are_found_through_the_schema_of_the_graph_that_reads(db):
    (first, value), (second, twin) = local_schema(), local_schema()
    store(db, twin, second)
    assert load(db, first) == value != twin


def test_local_class_needs_no_declaration_in_the_process_that_stored_it():
    value = local_schema()[1]
    assert round_trip(value) == value


def test_generic_model_keeps_its_type_after_a_garbage_collection(db):
    store(db, Page[complex](rows=[]))
    gc.collect()
    assert type(load(db)).__name__ == "Page[complex]"


def test_messages_are_read_by_a_process_that_never_made_one(db):
    value = [AIMessage("a", id="1"), Document("b")]
    store(db, value)
    code = "import sys; from tests.storage.kit import load; print(load(sys.argv[1]))"
    assert in_new_process(code, db).strip() == repr(value)


class Money:
    def __init__(self, cents):
        self.cents = cents


def test_plain_class_is_stored_once_declared_or_registered(db):
    class State(TypedDict):
        value: list[Money] | None

    with pytest.raises(UnstorableValueError, match="Money"):
        store(db, [Money(1)])
    store(db, [Money(2)], State)
    assert load(db, State)[0].cents == 2
    assert load(db) == [{"__type__": f"{__name__}:Money", "cents": 2}]
    assert register(Money) is Money
    assert load(db)[0].cents == 2


def test_registered_functions_store_a_class_with_hidden_state(db):
    with pytest.raises(TypeError, match="needs encode and decode"):
        register(memoryview)
    with pytest.raises(TypeError, match="both encode and decode"):
        register(memoryview, encode=bytes)
    register(memoryview, encode=bytes, decode=memoryview)
    store(db, memoryview(b"ab"))
    assert (type(load(db)), bytes(load(db))) == (memoryview, b"ab")


def test_failing_encoder_is_reported_with_node_and_key(db):
    register(Money, encode=lambda money: 1 / money.cents, decode=Money)
    with pytest.raises(UnstorableValueError, match=r"'value' from node 'write'.*Money.*ZeroDiv"):
        store(db, Money(0))


def test_edit_of_a_registered_object_is_stored(db):
    register(Money, encode=lambda money: money.cents, decode=Money)
    with connect(db) as saver:
        builder = chain(Slot, earn=lambda state: setattr(state["value"], "cents", 2))
        builder.compile(saver).invoke({"value": Money(1)}, THREAD)
    assert load(db).cents == 2


def test_reading_runs_no_constructor_validator_or_hook(deploy):
    shop = deploy(
        """
from pydantic import model_validator
calls = []
class Hooks:
    def __new__(cls, *given, **named): calls.append("new"); return super().__new__(cls)
    def __setattr__(self, *given): calls.append("setattr"); super().__setattr__(*given)
    def __setstate__(self, state): calls.append("setstate")
@dataclass
class Record(Hooks):
    a: int
    def __post_init__(self): calls.append("post_init")
class Model(BaseModel):
    def model_post_init(self, _): calls.append("post_init")
    @model_validator(mode="after")
    def check(self): calls.append("validator"); return self
class Table(Hooks, dict):
    def __setitem__(self, *given): calls.append("setitem")
class Failed(Hooks, Exception):
    def __init__(self): calls.append("init")
"""
    )
    values = [shop.Record(1), shop.Model(), shop.Table(a=1), shop.Failed()]
    stored = encoded(values)
    shop.calls.clear()
    back = Thawer({}).thaw(trees.unpack(stored))
    assert (list(map(type, back)), shop.calls) == (list(map(type, values)), [])


@pytest.mark.parametrize(
    "name", ["trap:Thing", "trap.inner:Thing", "shop:called", "shop:Resource", "shop:lazy.Thing"]
)
def test_reading_imports_and_calls_nothing_that_the_data_names(tmp_path, monkeypatch, deploy, name):
    (tmp_path / "trap.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    shop = deploy(
        """
calls = []
def called(*given): calls.append("function")
def __getattr__(name): calls.append(name); raise AttributeError(name)
class Resource:
    def __del__(self): calls.append("del")
"""
    )
    for tree in (
        [trees.OBJECT, name, {}],
        [trees.MODEL, name, {}, [], None, None],
        [trees.ENUM, name, "A", 1],
        [trees.CUSTOM, name, 1],
        [trees.VALUE, name, 1],
        [trees.FOREIGN, name, b""],
    ):
        assert Thawer({}).thaw(tree)["__type__"] == name
    assert shop.calls == []
    assert "trap" not in sys.modules
