"""A crash, a stale writer, a stop or a cancel at every storage write, and Ctrl-C between them.

PERDURE_SEEDS=300 tries more random graphs, and PERDURE_STRIDE=1 a Ctrl-C at every function entry.
A failure's note says how to replay it.
"""

import os
from dataclasses import replace

import pytest
from msgspec import structs

from perdure._core import outcome
from perdure._drive.effect_records import EffectRecords
from perdure._storage import writer
from perdure._storage.codec.watch import Watch
from perdure._storage.memory import MemoryTables
from tests.support.backends import SHARED, open_tables  # noqa: F401
from tests.support.family_simulation import FamilySimulation
from tests.support.interrupting import STRIDE
from tests.support.random_graphs import Graph, Node
from tests.support.simulation import Scenario, Simulation, random_scenario

# An interrupt inside a finalizer is reported and dropped, as a real one is.
pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = int(os.environ.get("PERDURE_SEEDS", 0))

ASKS = Graph((Node("a", asks=1),))
FAN_OUT = Graph(
    (Node("a", edges=("b",), sends=("c", "c")), Node("b", asks=1), Node("c")), in_place=True
)
CHILDREN = Graph((Node("a", children=(0, 1), flaky=True),))
SUBGRAPH = Graph((Node("a", graph=Graph((Node("aa", edges=("ab",)), Node("ab", asks=1)))),))
LASTING = Graph((Node("a", graph=Graph((Node("aa"),), checkpointer=True), wraps=True),))
EDITS = Graph((Node("a", back="a", edits=True),), after=("a",), in_place=True)
SHOP = Graph((Node("a", graph=Graph((Node("aa"),))),))
SCENARIOS = {
    "fan-out": Scenario(FAN_OUT),
    "children": Scenario(CHILDREN),
    "subgraph": Scenario(SUBGRAPH),
    "lasting subgraph": Scenario(LASTING, turns=2),
    "edits in place": Scenario(EDITS),
    "signals and failing effects": Scenario(SHOP, shops=True),
    "a breakpoint in a subgraph": Scenario(
        Graph((Node("f", graph=Graph((Node("fc"),), before=("fc",))), Node("g")), entries=("g",))
    ),
}
DURABILITIES = ["sync", "async", "exit"]


def survives(scenario, tables, thoroughly=True):
    simulation = Simulation(scenario, tables)
    assert simulation.crash_everywhere() >= 4
    assert simulation.stall_everywhere() >= 2
    if thoroughly:
        assert simulation.stop_everywhere() >= 4
        assert simulation.interrupt_everywhere(STRIDE or 997) >= 1


def varied(name, durability):
    """The drivers take turns, which spares the cost of the full product."""
    turn = list(SCENARIOS).index(name) + DURABILITIES.index(durability)
    return replace(SCENARIOS[name], durability=durability, is_async=turn % 2 == 1)


@pytest.mark.timeout(0 if STRIDE else 120)
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow("async-", "exit-signals", "exit-lasting", "exit-a breakpoint")
def test_every_fault_is_survived_under_every_durability(name, durability):
    tables = MemoryTables()
    survives(varied(name, durability), lambda: tables)


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("open_tables", SHARED, indirect=True)
@pytest.mark.slow("postgres")
def test_every_fault_is_survived_on_every_database(name, open_tables):  # noqa: F811
    scenario = varied(name, DURABILITIES[list(SCENARIOS).index(name) % 3])
    survives(scenario, open_tables, thoroughly=False)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("seed", range(SEEDS) or [4, 8, 21])
@pytest.mark.slow("postgres")
def test_a_random_graph_survives_every_fault(seed, open_tables):  # noqa: F811
    survives(random_scenario(seed, DURABILITIES[seed % 3]), open_tables)


@pytest.mark.timeout(0 if SEEDS else 120)
@pytest.mark.parametrize("seed", range(SEEDS or 2))
@pytest.mark.parametrize("open_tables", SHARED, indirect=True)
@pytest.mark.slow("-1")
def test_children_and_limits_outlive_their_workers(seed, open_tables):  # noqa: F811
    assert FamilySimulation(seed, open_tables).run() >= 2


# The checks can fail


def simulate(graph, tables):
    return Simulation(Scenario(graph, is_async=True), lambda: tables)


class Unfenced(MemoryTables):
    def write(self, batch):
        row = self.thread(batch.thread_id)
        held = batch.claim is None and row.status == "running"
        super().write(structs.replace(batch, run=row.run) if held else batch)


class SavesTasksAtTheEnd(MemoryTables):
    def __init__(self):
        super().__init__()
        self.late = {}

    def write(self, batch):
        self.late.setdefault(batch.run, []).extend(batch.tasks)
        super().write(
            structs.replace(batch, tasks=self.late.pop(batch.run) if batch.release else [])
        )


class BlindToTasks(MemoryTables):
    def tasks(self, *where):
        return [row for row in super().tasks(*where) if "child" not in row.key]


def test_a_backend_without_a_fence_is_caught():
    with pytest.raises(AssertionError, match="A stale writer changed the thread"):
        simulate(FAN_OUT, Unfenced()).stall_everywhere()


@pytest.mark.parametrize(
    ("graph", "complaint"),
    [(Graph((Node("a", children=(0,)),)), "Work was used"), (ASKS, "An answer was acted on")],
)
def test_a_backend_that_acknowledges_too_early_is_caught(graph, complaint):
    with pytest.raises(AssertionError, match=complaint):
        simulate(graph, SavesTasksAtTheEnd()).crash_everywhere()


def test_a_backend_that_loses_finished_work_at_a_pause_is_caught():
    with pytest.raises(AssertionError, match="Finished work ran again after a pause"):
        simulate(CHILDREN, BlindToTasks())


def test_an_engine_that_ignores_its_records_is_caught(monkeypatch):
    simulation = simulate(Graph((Node("a"), Node("b")), entries=("b",)), MemoryTables())
    load = writer.RowWriter._load

    def without_records(*args):
        saved = load(*args)
        return saved and type(saved)(saved.checkpoint, {})

    monkeypatch.setattr(writer.RowWriter, "_load", without_records)
    with pytest.raises(AssertionError, match="Recorded work ran again"):
        simulation.crash_everywhere()


def test_a_log_that_misses_edits_in_place_is_caught(monkeypatch):
    monkeypatch.setattr(Watch, "intact", lambda _: True)
    with pytest.raises(
        AssertionError, match=r"Decoded state is not live|output is not what was stored"
    ):
        simulate(replace(EDITS, after=()), MemoryTables())


def shop():
    tables = MemoryTables()
    return Simulation(Scenario(SHOP, is_async=True, shops=True), lambda: tables)


def test_an_engine_that_forgets_a_caught_failure_is_caught(monkeypatch):
    monkeypatch.setattr(EffectRecords, "next_raised", lambda *_: None)
    with pytest.raises(AssertionError, match="charged twice"):
        shop()


def test_a_worker_that_strands_a_thread_as_it_stops_is_caught(monkeypatch):
    due_at = outcome.due_at
    monkeypatch.setattr(outcome, "due_at", lambda status, tasks, _: due_at(status, tasks, False))
    with pytest.raises(AssertionError, match="stranded"):
        shop().stop_everywhere()
