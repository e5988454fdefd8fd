"""Takes a random graph through a conversation, with one fault: a crash, a stall, a graceful stop
or a cancel at a storage write, or a Ctrl-C as a function is entered.

A seed fixes the graph, the clocks, the answers and how long each task dawdles. That replays an
async run in memory exactly. Where threads take part, the system's scheduler has a say as well.
"""

import asyncio
import itertools
import random
import re
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import Context
from dataclasses import dataclass
from zlib import crc32

from perdure._io.driver import CLOCK
from perdure._io.sync import SYNC, drive
from perdure._storage import live
from perdure._storage.log import RowLog
from perdure._storage.savers import Saver
from perdure.config import get_config
from perdure.durable import effect, effect_key, wait_for
from perdure.errors import GraphDrained, StaleRunError, ThreadBusyError
from perdure.runtime import RunControl
from perdure.types import Command
from perdure.worker import Worker
from tests.support.interrupting import interrupted_at
from tests.support.random_graphs import Builder, Described, Watcher, random_graph

MOST_CALLS = 500
PATIENCE = 60  # seconds, after which a wait counts as a deadlock


@dataclass(frozen=True, repr=False)
class Scenario(Described):
    graph: object
    durability: str = "sync"
    is_async: bool = False
    seed: int = 0
    turns: int = 1
    shops: bool = False  # its nodes take signals, pay with failing cards, and edit what they get


def random_scenario(seed, durability):
    rng = random.Random(seed)
    graph = random_graph(rng, most=3, extras=True)
    is_async, turns = rng.random() < 0.5, rng.choice([1, 1, 2])
    return Scenario(graph, durability, is_async, seed, turns, shops=seed % 4 > 1)


class Killed(Exception):
    pass


class Declined(Exception):
    pass


class Bank:
    """Honours keys. It declines a gift card once, and loses its first reply for any other card."""

    def __init__(self):
        self.charges, self._asked = {}, set()  # by key

    def charge(self, word, card, key):
        is_first = key not in self._asked
        self._asked.add(key)
        if is_first and card == "gift card":
            raise Declined
        self.charges[key] = word
        if is_first:
            raise TimeoutError
        return {"words": ["paid"]}


class SkewedClock:
    """Starts anywhere within an hour, so a successor's time may be before its predecessor's."""

    def __init__(self, rng):
        self.random = random.Random(rng.random()).random
        self.time_ns = itertools.count(int((1.8e9 + rng.random() * 3600) * 1e9), 1000).__next__


class Intercepted:
    """Tables whose writes go through a function."""

    submit = None  # it would go round `write`

    def __init__(self, tables, write):
        self._tables, self.write = tables, write

    def __getattr__(self, name):
        return getattr(self._tables, name)


def words_in(value):
    return set(re.findall(r"[\w.>?!]+", repr(value)))


def exact(values):
    """Tells 1 from True and 1.0, and one order of a nested dict from another."""
    return repr(sorted(values.items()))


class Process(Watcher):
    """A saver, a graph and a client, sharing nothing with other processes but the database.

    `fault(process, number, side, batch)` is called before and after each write. Once `gone`, what
    the process still does while it unwinds is not counted.
    """

    def __init__(self, trial, fault=None, has_worker=False):
        scenario = trial.scenario
        self.has_worker, self.stop = has_worker, None  # `stop` drains what runs at the moment
        self.trial, self.fault, self.gone, self.writes = trial, fault, False, 0
        self.rng = random.Random(f"{scenario.seed}/{trial.name}/{fault is None}")
        self.done = []  # (word, task)
        self.seen = set()  # results that other work has built on
        self.heard = set()  # questions whose answers have reached a node
        self.asked = set()  # questions that the client has answered
        self.attempts = Counter()
        self.tables = trial.open_tables()
        self.saver = Saver(Intercepted(self.tables, self._write), None)
        self._watch_staging(self.saver._log)
        builder = Builder("perdure", scenario.is_async, self)
        # The name keeps its workers off the threads of other trials.
        self.graph = builder.compile(scenario.graph, self.saver, name=trial.thread_id)

    def _write(self, batch):
        self.writes = number = self.writes + 1
        if self.fault:
            self.fault(self, number, "before", batch)
        self.tables.write(batch)
        if self.fault:
            self.fault(self, number, "after", batch)

    def _watch_staging(self, log):
        """Note the live values of each checkpoint at the moment when it is encoded."""
        open_writer = log.writer

        async def watched(*args):
            writer = await open_writer(*args)
            stage = writer.stage_checkpoint

            def noting(checkpoint, *rest, **options):
                with self.trial.editing:
                    self.trial.live[checkpoint.id] = exact(checkpoint.values)
                    stage(checkpoint, *rest, **options)

            writer.stage_checkpoint = noting
            return writer

        log.writer = watched

    # What nodes report

    async def dawdle(self):
        for _ in range(self.rng.choice([0, 0, 1, 3, 9])):
            if self.trial.scenario.is_async:
                await asyncio.sleep(0)
            else:
                time.sleep(0)

    def read(self, node_name, words):
        if not self.gone and node_name not in self.trial.unsaved:
            self.seen.update(words_in(words))

    async def reach_out(self, node_name, word):
        if not self.trial.scenario.shops:
            return []
        handed = [] if node_name in self.trial.unsaved else [wait_for(f"go.{word}")]
        try:
            handed.append(await self._pay(word, "gift card"))
        except Declined:
            handed.append(await self._pay(word, "card"))
        for one in handed:
            one["words"].append("edited")
        return ["+".join(one["words"]) for one in handed]

    async def _pay(self, word, card):
        def charge(word, card):
            if self.gone:
                raise Killed
            return self.trial.bank.charge(word, card, effect_key())

        async def acharge(word, card):
            await self.dawdle()
            return charge(word, card)

        if self.trial.scenario.is_async:
            return await effect(acharge, failures=Declined)(word, card)
        return effect(charge, failures=Declined)(word, card)

    def answered(self, question):
        if not self.gone:
            self.heard.add(question)

    def finished(self, word):
        if not self.gone:
            self.done.append((word, get_config()["metadata"]["langgraph_checkpoint_ns"]))

    def fails(self, word):
        task = get_config()["metadata"]["langgraph_checkpoint_ns"]
        self.attempts[task] += 1
        return self.attempts[task] % 2 == 1

    def edit(self, box, word):
        row, order = box["rows"][0], box["order"]
        with self.trial.editing:
            match crc32(word.encode()) % 4:
                case 0:
                    row["words"].append(word)
                case 1:
                    row["flag"] = {int: True, bool: 1.0, float: 1}[type(row["flag"])]
                case 2:
                    first = next(iter(order))
                    order[first] = order.pop(first)
                case 3:
                    box["rows"].insert(0, {"words": [word], "flag": 1})

    # The client, who knows only what the thread shows

    def converse(self):
        def in_own_context():
            CLOCK.set(SkewedClock(self.rng))
            shot = self.graph.get_state(self.trial.config)
            for _ in range(MOST_CALLS):
                if (shot := self._call_once(shot)) is None:
                    return
            raise AssertionError("The thread never finishes.")

        with closing(self.tables):
            Context().run(in_own_context)

    def _call_once(self, shot):
        """Returns the thread's new state, or None if the conversation is over."""
        trial, scenario = self.trial, self.trial.scenario
        status = getattr(self.saver._log.thread(trial.thread_id), "status", None)
        assert status != "running", "The thread is busy."
        if status == "paused":
            trial.pauses.add((shot.metadata["step"], bool(shot.interrupts)))
        questions = [one for one in shot.interrupts if isinstance(one.value, str)]
        if signals := {one.value["name"] for one in shot.interrupts if one not in questions}:
            self._signal(signals)
            if self.has_worker and status == "paused" and not questions:
                return self._leave_to_workers()
        only_goes_on = status == "error" or (status == "crashed" and self.rng.random() < 0.5)
        if questions and not only_goes_on:
            given = self._answer(questions)
        elif shot.next or (status in ("crashed", "stopped") and shot.metadata):
            given = None
        elif (turn := shot.values.get("turn", 0) + 1) <= scenario.turns:
            given = {"log": [f"turn{turn}"], "turn": turn, "fuel0": 1}
        else:
            return None
        config = {**trial.config, "max_concurrency": self.rng.choice([None, None, 1, 2])}
        options = {"durability": scenario.durability, "control": RunControl()}
        self.stop = options["control"].request_drain
        try:
            if scenario.is_async:
                output = asyncio.run(self.graph.ainvoke(given, config, **options))
            else:
                output = self.graph.invoke(given, config, **options)
        except (GraphDrained, TimeoutError):
            if self.gone:
                raise Killed from None
            return self.graph.get_state(trial.config)
        if not (after := self.graph.get_state(trial.config)).next:
            assert exact(output) == exact(after.values), "The output is not what was stored."
        return after

    def _signal(self, names):
        trial = self.trial
        for name in sorted(names - trial.queued(self.tables)):
            try:
                self.graph.signal(trial.config, name, {"words": ["signalled"]})
            except BaseException:
                trial.signals[name] += name in trial.queued(self.tables)
                raise
            trial.signals[name] += 1

    def _leave_to_workers(self):
        """Each that is stopped has a successor. Together they must leave nothing to do."""
        while True:
            worker = Worker(self.graph)
            self.stop = worker.stop
            if not worker.run_once() and not worker._stopping.is_set():
                break
        status = self.saver._log.thread(self.trial.thread_id).status
        unheard = status == "paused" and self.trial.queued(self.tables)
        assert status != "stopped" and not unheard, "The thread is stranded."
        return self.graph.get_state(self.trial.config)

    def _answer(self, pending):
        ordered = sorted(pending, key=lambda one: one.value)
        chosen = self.rng.sample(ordered, self.rng.randint(1, len(ordered)))
        self.asked.update(one.value for one in chosen)
        self.trial.questions.update((one.value, one.id) for one in chosen)
        if len(pending) == 1 and self.rng.random() < 0.5:
            return Command(resume=f"{chosen[0].value}!")
        return Command(resume={one.id: f"{one.value}!" for one in chosen})


class Trial:
    """One thread, and what has been observed of it."""

    def __init__(self, scenario, open_tables, name):
        self.scenario, self.open_tables, self.name = scenario, open_tables, name
        self.thread_id = uuid.uuid4().hex
        self.config = {"configurable": {"thread_id": self.thread_id}, "recursion_limit": 500}
        self.unsaved = scenario.graph.unsaved()
        self.editing = threading.RLock()
        self.live = {}  # by checkpoint id
        self.pauses = set()  # (step, whether it asked)
        self.questions = set()  # (question, id)
        self.bank, self.signals = Bank(), Counter()  # those sent, by name

    def queued(self, tables):
        return {row.name for row in tables.signals(self.thread_id, None, 1000)}

    def dealings(self):
        with closing(self.open_tables()) as tables:
            assert not self.queued(tables), "A signal is left over."
        return Counter(self.bank.charges.values()), +self.signals

    def stored(self):
        """Every checkpoint with its task records, decoded by a log that has cached nothing."""
        with closing(self.open_tables()) as tables:
            reader = RowLog(tables).reader(self.thread_id, None)
            spaces = sorted(tables.namespaces(self.thread_id))
            return [e.read() for ns in spaces for e in drive(reader.page(SYNC, ns, None, 10**6))]

    def outcome(self, with_edits):
        """What must not depend on faults. Checks that all that was stored is what was live."""
        saved = [one.checkpoint for one in self.stored()]
        for checkpoint in saved:
            decoded, was = exact(checkpoint.values), self.live[checkpoint.id]
            assert decoded == was, f"Decoded state is not live state:\n{decoded}\n{was}"
        if self.scenario.durability == "exit":  # which checkpoints are kept depends on the calls
            saved = saved[:1]
        # A step of several tasks may lose an edit in place, or make its edits in any order.
        keeps = ("box0",) if with_edits and self.scenario.graph.serial else ()
        steps = []
        for one in saved:
            values = {k: v for k, v in one.values.items() if "box" not in k or k in keeps}
            place = re.sub(r":[^|]*", "", one.ns)
            steps.append((place, one.step, one.source, tuple(one.frontier.nodes), exact(values)))
        return sorted(steps)


class Simulation:
    """Runs a scenario undisturbed, and then holds disturbed runs of it to that one."""

    def __init__(self, scenario, open_tables):
        self.scenario, self.open_tables = scenario, open_tables
        self.calm = Trial(scenario, open_tables, "calm")
        process = Process(self.calm)
        process.converse()
        self.expected = {edits: self.calm.outcome(edits) for edits in (True, False)}
        self.done = [word for word, _ in process.done]
        self._check_once(process)
        charged = self.calm.dealings()[0]
        assert charged <= Counter(self.done), f"A node was charged twice: {charged}"
        # Two tasks with the same input have the same word; the others tell one task each.
        self.unique = _once(self.done) | _once(word for word, _ in self.calm.questions)

    def _check_once(self, process):
        for (word, _), times in Counter(process.done).items():
            in_unsaved = word.split(".")[-2] in self.calm.unsaved
            assert times == 1 or in_unsaved, f"Finished work ran again after a pause: {word}"

    def crash_everywhere(self):
        """Returns how many crashes it recovered from."""
        return sum(self._at_each(self.crash, side) for side in ("before", "after"))

    def stall_everywhere(self):
        """Returns how many stale writers it fenced off."""
        return self._at_each(self.stall, "before")

    def stop_everywhere(self):
        """Returns how many graceful stops and cancels it went on from."""
        return sum(self._at_each(self.stop, how) for how in ("drain", "cancel"))

    def interrupt_everywhere(self, stride):
        """Returns how many Ctrl-Cs it recovered from."""
        first = random.Random(self.scenario.seed).randint(1, stride)
        return self._at_each(self.interrupt, first=first, stride=stride)

    def _at_each(self, disturb, *how, first=1, stride=1):
        at, times = first, 0
        try:
            while disturb(at, *how):
                at, times = at + stride, times + 1
        except Exception as error:
            replay = f"{disturb.__name__}{(at, *how)}"
            error.add_note(f"Simulation({self.scenario}, open_tables).{replay}")
            raise
        return times

    def stop(self, at, how):
        """After a write, stop the call or the worker that runs, or cancel the thread."""

        def ask_to_stop(process, *place):
            if place[:2] == (at, "after"):
                process.stop() if how == "drain" else process.graph.cancel(trial.config)

        trial = Trial(self.scenario, self.open_tables, f"{how}/{at}")
        process = Process(trial, ask_to_stop, has_worker=how == "drain")
        process.converse()
        self._check_once(process)
        self._compare(trial)
        return process.writes >= at

    def interrupt(self, at):
        """Ctrl-C at one of the places in Perdure's code where Python runs signal handlers."""
        trial = Trial(self.scenario, self.open_tables, f"interrupt/{at}")
        victim = Process(trial, lambda *_: None)  # so that its clock is not its successor's
        if not interrupted_at(at, victim.converse, KeyboardInterrupt, only_ours=True):
            return False
        victim.gone = True
        # Between a task's end and its step's, only what the task returned is kept.
        self._recover(trial, victim, Process(trial), with_edits=False)
        return True

    def crash(self, at, side):
        """Kill the process at a write. False if the conversation needs fewer writes."""

        def kill(process, *place):
            if process.gone or place[:2] == (at, side):
                process.gone = True
                raise Killed

        trial = Trial(self.scenario, self.open_tables, f"crash/{at}/{side}")
        victim = Process(trial, kill)
        with suppress(Killed):
            victim.converse()
        if victim.gone:
            self._recover(trial, victim, Process(trial))
        return victim.gone

    def stall(self, at, side):
        """Freeze the process at a write, and let it go on after another has taken its thread."""
        trial = Trial(self.scenario, self.open_tables, f"stall/{at}")
        frozen, thawed = threading.Event(), threading.Event()

        def freeze(process, number, now, batch):
            if (number, now) == (at, side):
                process.gone = True
                live.leave(process.tables, batch.run)  # as when its heartbeat lapses
                frozen.set()
                assert thawed.wait(PATIENCE)

        def thaw():
            if not thawed.is_set():
                before = repr(trial.stored())
                thawed.set()
                error = running.exception(PATIENCE)
                assert repr(trial.stored()) == before, "A stale writer changed the thread."
                assert isinstance(error, StaleRunError | ThreadBusyError | Killed), (
                    f"A stale writer ended with {error!r}."
                )

        def thaw_midway(_process, number, now, _batch):
            if (number, now) == (wakes_at, "after"):
                thaw()

        sleeper = Process(trial, freeze)
        wakes_at = sleeper.rng.choice([1, 2, 3, 5, None])
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(sleeper.converse)
            running.add_done_callback(lambda _: frozen.set())
            try:
                assert frozen.wait(PATIENCE)
                if not sleeper.gone:
                    running.result()
                    return False
                self._recover(trial, sleeper, Process(trial, thaw_midway))
                thaw()
            finally:
                thawed.set()
        return True

    def _recover(self, trial, victim, successor, with_edits=True):
        recorded = words_in(trial.stored())
        successor.converse()
        ran = {word for word, _ in successor.done} & self.unique
        assert not ran & recorded, f"Recorded work ran again: {ran & recorded}"
        if self.scenario.durability == "sync":
            assert not ran & victim.seen, f"Work was used, then lost: {ran & victim.seen}"
            again = successor.asked & victim.heard & self.unique
            assert not again, f"An answer was acted on, then lost: {again}"
        self._compare(trial, with_edits)

    def _compare(self, trial, with_edits=True):
        dealings = trial.dealings()
        assert dealings == self.calm.dealings(), f"Charges or signals differ: {dealings}"
        outcome, expected = trial.outcome(with_edits), self.expected[with_edits]
        assert outcome == expected, (
            f"The recovered run differs: it has {[s for s in outcome if s not in expected]} "
            f"and lacks {[s for s in expected if s not in outcome]}"
        )
        skipped = {s for s, asks in self.calm.pauses if not asks} - {s for s, _ in trial.pauses}
        assert not skipped, f"Nobody saw the breakpoint at step {skipped}."


def _once(items):
    return {item for item, times in Counter(items).items() if times == 1}
