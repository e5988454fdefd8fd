"""The contract that every set of tables keeps."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from perdure._model.errors import StaleRunError, ThreadBusyError, UnknownCheckpointError
from perdure._storage.memory import MemoryTables
from perdure._storage.tables import (
    LAST,
    Batch,
    CheckpointRef,
    Claim,
    Release,
    Row,
    TaskRow,
    ThreadRow,
    Upkeep,
)
from tests.support.backends import open_tables  # noqa: F401

NEW = Claim(None, "g", None, 1.0)
DONE = Release("done", None, 2.0)
AWKWARD = [
    "",
    "a\0b",
    "a",
    "\x1b0000",
    "\ud800",
    "é",
    "'; --",
    '"',
    "\\",
    "{a,b}",
    "?",
    "$1",
    "NULL",
]


@pytest.fixture
def tables(open_tables):  # noqa: F811
    with closing(open_tables()) as opened:
        yield opened


def row(id, parent=None, ns="", source="loop", body=b"body!"):
    return Row(ns, id, parent, id, source, body)


def task(checkpoint, key="k", body=b"task!", ns=""):
    return TaskRow(ns, checkpoint, key, body)


def begin(tables, thread="t", claim=NEW, **parts):
    run = tables.new_run()
    tables.write(Batch(thread, run, claim, **parts))
    return run


def everything(tables, thread="t"):
    rows = [
        (tables.span(thread, ns, "", LAST), sorted(tables.tasks(thread, ns, "", LAST)))
        for ns in sorted(tables.namespaces(thread))
    ]
    return tables.thread(thread), rows, tables.signals(thread, None, 100)


def noise(length, low=0x10000, high=0x10FFFF):
    """Text that does not compress."""
    generator = random.Random(length)
    return "".join(chr(generator.randint(low, high)) for _ in range(length))


def test_a_missing_thread_reads_as_nothing(tables):
    assert everything(tables) == (None, [], [])
    assert tables.newest("t", "", None, 5) == tables.outline("t") == []
    assert tables.successor("t", "", "a") is None


def test_a_claim_and_a_release_set_the_threads_columns(tables):
    first = begin(tables, claim=Claim(None, "g", b"\0context", 1.1, "ann", b"settings", 2))
    expected = ThreadRow(
        "t", first, "running", "g", 1.1, 1.1, b"\0context", None, "ann", b"settings", crashes=2
    )
    assert tables.thread("t") == expected
    tables.write(Batch("t", first, spending=b"$", release=Release("error", b"why", 2.2, 9.9)))
    changes = {"status": "error", "error": b"why", "updated_at": 2.2, "wake_at": 9.9}
    assert tables.thread("t") == expected._replace(spending=b"$", **changes)
    second = begin(tables, claim=Claim(first, "h", None, 3.3))
    assert tables.thread("t") == ThreadRow(
        "t", second, "running", "h", 1.1, 3.3, None, None, spending=b"$"
    )


def test_progress_clears_the_crashes_and_empty_spending_clears_that(tables):
    run = begin(tables, claim=NEW._replace(crashes=3), spending=b"$")
    tables.write(Batch("t", run, spending=b"", progressed=True))
    assert (tables.thread("t").crashes, tables.thread("t").spending) == (0, None)


@pytest.mark.parametrize("after", [None, 12345])
def test_a_claim_that_comes_too_late_changes_nothing(tables, after):
    begin(tables, checkpoints=[row("a")], release=DONE)
    before = everything(tables)
    with pytest.raises(ThreadBusyError):
        begin(tables, claim=NEW._replace(after=after), checkpoints=[row("b")], release=DONE)
    assert everything(tables) == before


def test_a_run_may_repeat_its_claim(tables):
    first = begin(tables)
    tables.write(Batch("t", first, NEW, release=DONE))
    second = begin(tables, claim=NEW._replace(after=first))
    tables.write(Batch("t", second, NEW._replace(after=first), [row("a")]))
    assert tables.newest("t", "", None, 1) == [row("a")]


@pytest.mark.parametrize("loss", ["taken over", "released", "deleted"])
def test_a_run_that_has_lost_its_thread_can_change_no_part_of_it(tables, loss):
    run = begin(tables, claim=NEW._replace(crashes=1), checkpoints=[row("a")], tasks=[task("a")])
    if loss == "taken over":
        begin(tables, claim=NEW._replace(after=run, crashes=1))
    elif loss == "released":
        tables.write(Batch("t", run, release=DONE))
    else:
        tables.delete("t", run)
    tables.send("t", "s", b"signal")
    before = everything(tables)
    parts = {
        "checkpoints": [row("b", "a")],
        "tasks": [task("a", body=b"other")],
        "closed": [("", "a")],
        "taken": [before[2][0].number],
        "spending": b"$",
        "progressed": True,
        "release": Release("error", b"why", 5.0),
    }
    for some in [parts, {"removed": [("", "a")]}, *({k: v} for k, v in parts.items())]:
        with pytest.raises(StaleRunError):
            tables.write(Batch("t", run, **some))
    assert everything(tables) == before


def test_checkpoints_are_found_by_bytewise_order_in_their_namespace(tables):
    ids = ["1", "B", "Z-", "Za", "_", "a", "b"]
    begin(tables, checkpoints=[*map(row, ids[::-1]), row("c", ns="sub")])
    begin(tables, "other", checkpoints=[row("d")])
    assert tables.newest("t", "", None, 9) == [*map(row, ids[::-1])]
    assert tables.newest("t", "", "a", 2) == [row("_"), row("Za")]
    assert sorted(tables.span("t", "", "B", "_")) == [*map(row, ids[1:5])]
    assert sorted(tables.namespaces("t")) == ["", "sub"]
    assert tables.outline("t") == [
        *(CheckpointRef("", id, None, id, 5) for id in ids),
        CheckpointRef("sub", "c", None, "c", 5),
    ]


def test_the_successor_is_the_first_child_that_a_step_made(tables):
    children = [row("b", "a", source="update"), row("c", "b"), row("d", "a"), row("e", "a")]
    begin(tables, checkpoints=[row("a"), *children])
    assert tables.successor("t", "", "a") == row("d", "a")
    assert tables.successor("t", "", "e") is None
    assert tables.later_successors("t", "", "a", "c")[0] == row("d", "a")
    assert tables.later_successors("t", "", "a", "e") == []


def test_rows_are_replaced_closed_and_removed(tables):
    run = begin(tables, checkpoints=[*map(row, "abc")], tasks=[*map(task, "abc")])
    tables.write(Batch("t", run, None, [row("c", body=b"new")], [task("c", body=b"new")]))
    tables.write(Batch("t", run, closed=[("", "a")]))
    tables.write(Batch("t", run, removed=[("", "b")]))
    assert everything(tables)[1] == [([row("a"), row("c", body=b"new")], [task("c", body=b"new")])]


def test_a_batch_that_needs_a_pruned_checkpoint_changes_nothing(tables):
    run = begin(tables, checkpoints=[row("a")], release=DONE)
    before, again = everything(tables), NEW._replace(after=run)
    with pytest.raises(UnknownCheckpointError):
        begin(tables, claim=again, checkpoints=[row("c", "b")], needs=[("", "b")])
    assert everything(tables) == before
    begin(tables, claim=again, checkpoints=[row("c", "a")], needs=[("", "a")])
    assert tables.newest("t", "", None, 1) == [row("c", "a")]


def test_upkeep_changes_only_rows_that_are_as_they_were_read(tables):
    run = begin(tables, checkpoints=[row("a"), row("b")], tasks=[task("b")], release=DONE)
    before, fresh = everything(tables), row("b", body=b"fresh")
    for late in (
        Upkeep("t", run + 1, removed=[("", "a")]),
        Upkeep("t", run, [(row("b"), fresh)], [(task("b", body=b"other"), task("b"))]),
    ):
        with pytest.raises(ThreadBusyError):
            tables.upkeep(late)
    assert everything(tables) == before
    tables.upkeep(Upkeep("t", run, [(row("b"), fresh)], removed=[("", "a")]))
    assert everything(tables) == (before[0], [([fresh], [task("b")])], [])


def test_threads_are_paged_by_status_and_recency(tables):
    for name, at in [("a", 1.0), ("B", 2.0), ("b", 2.0), ("_", 2.0), ("c", 3.0)]:
        begin(tables, name, release=Release("done", None, at))
    begin(tables, "live")

    def page(status, after, limit):
        return [found.thread_id for found in tables.threads(status, after, limit)]

    assert page("done", None, 2) == ["c", "b"]
    assert page("done", (2.0, "b"), 9) == ["_", "B", "a"]
    assert page("running", None, 9) == ["live"]


def test_due_threads_are_those_of_the_graph_that_nobody_holds(tables):
    for name, graph, wake_at in [("b", "g", 5), ("a", "g", 7), ("late", "g", 8), ("x", "h", 1)]:
        begin(tables, name, NEW._replace(graph=graph), release=Release("paused", None, 1, wake_at))
    begin(tables, "never", release=Release("paused", None, 1.0, float("inf")))
    begin(tables, "held")
    tables.send("held", "s", b"")
    assert [found.thread_id for found in tables.due("g", 7.0, 9)] == ["b", "a"]
    assert len(tables.due("g", 7.0, 1)) == 1
    assert tables.thread("never").wake_at == float("inf")


def test_signals_queue_by_name_until_they_are_taken(tables):
    for name, body in [("x", b"1"), ("y", b"2"), ("x", b"3")]:
        tables.send("t", name, body)
    assert (tables.thread("t"), tables.signalled()) == (None, ["t"])
    (first,) = tables.signals("t", "x", 1)
    assert first[1:] == ("x", b"1")
    begin(tables, tasks=[task("a")], taken=[first.number])
    assert [signal[1:] for signal in tables.signals("t", None, 9)] == [("y", b"2"), ("x", b"3")]


def test_a_signal_wakes_a_thread_that_waits_or_is_about_to(tables):
    waiting = Release("paused", None, 2.0, 99.0)
    begin(tables, "waits", release=waiting)
    begin(tables, "asks", release=Release("paused", None, 2.0))
    runs = {name: begin(tables, name) for name in ("will wait", "will end")}
    for name in ("waits", "asks", *runs):
        tables.send(name, "s", b"")
    tables.write(Batch("will wait", runs["will wait"], release=waiting))
    tables.write(Batch("will end", runs["will end"], release=DONE))
    assert [tables.thread(name).wake_at for name in ("waits", "asks", *runs)] == [0, None, 0, None]


def test_no_claim_clears_a_cancel_that_has_yet_to_stop_the_thread(tables):
    dead, heir = begin(tables, "t"), tables.new_run()
    assert tables.cancel("t", dead)
    claim = Claim(dead, "g", None, 2.0)
    for release in (None, DONE, Release("stopped", None, 2.0, wake_at=0.0)):
        with pytest.raises(ThreadBusyError):
            tables.write(Batch("t", heir, claim, release=release))
    tables.write(Batch("t", dead, claim))  # as a run does that never learnt of its first claim
    assert tables.cancelling() == [dead]
    tables.write(Batch("t", heir, claim, release=Release("stopped", None, 2.0)))
    assert (tables.thread("t").status, tables.cancelling()) == ("stopped", [])


def test_a_cancel_reaches_only_the_run_that_it_names_and_keeps_the_thread_asleep(tables):
    run = begin(tables)
    assert not tables.cancel("t", run + 1)
    assert tables.cancelling() == []
    assert tables.cancel("t", run)
    assert (tables.thread("t").cancelling, tables.cancelling()) == (True, [run])
    tables.write(Batch("t", run, release=Release("paused", None, 2.0, 99.0)))
    assert (tables.thread("t").wake_at, tables.cancelling()) == (None, [])
    assert not tables.cancel("t", run)
    begin(tables, claim=NEW._replace(after=run))
    assert tables.thread("t").cancelling is False


def test_a_delete_takes_all_of_one_thread_unless_it_has_moved_on(tables):
    runs = [begin(tables, name, checkpoints=[row("a")], tasks=[task("a")]) for name in "tu"]
    for name in "tu":
        tables.send(name, "s", b"")
    before = [everything(tables, name) for name in "tu"]
    for late in (runs[0] + 1, None):
        with pytest.raises(ThreadBusyError):
            tables.delete("t", late)
    assert [everything(tables, name) for name in "tu"] == before
    tables.delete("t", runs[0])
    assert [everything(tables, name) for name in "tu"] == [(None, [], []), before[1]]
    begin(tables)
    assert everything(tables)[1:] == ([], [])


def test_any_text_is_a_name(tables):
    longest = [noise(512), noise(512, 0xD800, 0xDBFF)]
    for name in [*AWKWARD, *longest]:
        claim = Claim(None, name, None, 1.0, name)
        for part in (name, name + noise(3000) + "a", name + noise(3000) + "b"):
            checkpoint, record = row("a", ns=part), task("a", part, ns=part)
            run = begin(tables, name, claim, checkpoints=[checkpoint], tasks=[record], release=DONE)
            tables.send(name, part, b"1")
            assert tables.span(name, part, "a", "a") == [checkpoint]
            assert tables.tasks(name, part, "a", "a") == [record]
            assert [signal.name for signal in tables.signals(name, part, 9)] == [part]
            assert part in tables.namespaces(name)
            assert part in [link.ns for link in tables.outline(name)]
            claim = claim._replace(after=run)
        found = tables.thread(name)
        assert (found.thread_id, found.graph, found.owner) == (name, name, name)
    assert len(tables.threads("done", None, 99)) == len(AWKWARD) + len(longest)


def test_any_text_is_a_checkpoints_id(tables):
    for id in AWKWARD[1:]:
        child = Row("", id + "z", id, id, "loop", b"child")
        run = begin(tables, id, checkpoints=[row(id, source=id), child], tasks=[task(id)])
        assert tables.span(id, "", id, id) == [row(id, source=id)]
        assert tables.successor(id, "", id) == child
        assert tables.tasks(id, "", id, id) == [task(id)]
        assert tables.outline(id)[1] == CheckpointRef(*child[:4], 5)
        tables.write(Batch(id, run, needs=[("", id)], closed=[("", id)], removed=[("", child.id)]))
        assert everything(tables, id)[1] == [([row(id, source=id)], [])]


def test_of_many_claims_at_once_one_wins_and_other_threads_are_unharmed(tables):
    def claim(number):
        with suppress(ThreadBusyError):
            return begin(tables, f"t{number % 8}", checkpoints=[row(str(number))])

    with ThreadPoolExecutor(16) as threads:
        winners = {run: number for number, run in enumerate(threads.map(claim, range(64))) if run}
    assert len(winners) == 8
    for run, number in winners.items():
        found, rows, _ = everything(tables, f"t{number % 8}")
        assert (found.run, rows) == (run, [([row(str(number))], [])])


def test_a_run_is_alive_to_others_from_hold_to_drop(tables, open_tables):  # noqa: F811
    run, unheld = tables.new_run(), begin(tables, "u")
    tables.hold(run)
    tables.write(Batch("t", run, NEW))
    with closing(open_tables()) as other:
        assert other.alive(run) == (not isinstance(tables, MemoryTables))
        assert not other.alive(unheld)
        tables.drop(run)
        assert not other.alive(run)


def test_thread_ids_are_listed_whatever_their_status(tables):
    for n, name in enumerate(AWKWARD):
        begin(tables, name, release=DONE if n % 2 else None)
    assert tables.thread_ids() == AWKWARD
