"""Fuzz one parser with atheris, under a memory cap. Exits with 1 if anything is found.

    python -m tests.fuzz bodies --seconds 600
    python -m tests.fuzz bodies --replay .fuzz/bodies/found/*

The corpus and the findings stay in `.fuzz`, and the next run starts from them.
"""

import argparse
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

MEMORY = 4 * 2**30  # of address space
MOST_GROWTH = 200 * 2**10  # kilobytes that one input may add to the peak
MOST_SECONDS = 10  # of CPU time, for one input


class TooCostly(BaseException):
    """No parser catches it."""


def too_slow(*_):
    raise TooCostly(f"it took over {MOST_SECONDS} seconds")


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def tree_of(data):
    try:
        return unseal(checksummed(data))
    except Damaged:
        return None


def changed_leaf(rng, part):
    if type(part) is int:
        return max(-(2**63), min(part + rng.choice([-2, -1, 1, 2]), 2**63))
    if type(part) is bytes:
        return atheris.Mutate(part or b"x", len(part) + 16)
    if type(part) is str:
        return changed_leaf(rng, part.encode()).decode(errors="ignore")
    return rng.choice(JUNK[:10])


def mutate(data, most, seed):
    rng, tree = random.Random(seed), tree_of(data)
    if tree is None or rng.random() < 0.1:
        return atheris.Mutate(data, most)
    try:
        return pack(mutated(rng, tree, lambda part: changed_leaf(rng, part)))[:most]
    except RecursionError:
        return data


class Session:
    """Goes on after a finding, and keeps the first input for each place that fails."""

    def __init__(self, parser, folder, seconds):
        self.parser, self.folder, self.deadline = parser, folder, time.monotonic() + seconds
        self.executions, self.found = 0, set()

    def run(self, data):
        if time.monotonic() > self.deadline:
            self.end()
        self.executions += 1
        before = peak()
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            self.parser.read(tree_of(data))
            if peak() - before > MOST_GROWTH:
                raise TooCostly(f"it took {(peak() - before) >> 10} MB")
        except (Exception, TooCostly) as error:
            self.keep(data, error)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def keep(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        last = ([one for one in frames if "/perdure/" in one.filename] or frames)[-1]
        name = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if name not in self.found:
            self.found.add(name)
            (self.folder / name).write_bytes(data)
            print(f"Found {name}", *traceback.format_exception(error, limit=-4), sep="\n")

    def end(self):
        cpu = time.process_time()
        print(f"{self.executions:,} executions in {cpu:.0f} s of CPU; {len(self.found)} findings.")
        sys.stdout.flush()
        os._exit(bool(self.found))  # libFuzzer itself never returns


def main(name, seconds, replay):
    home = Path(".fuzz", name)
    for part in ("corpus", "found", "work"):
        (home / part).mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=home / "work") as scratch:
        parser = PARSERS[name](scratch)
        session = Session(parser, home / "found", seconds)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        signal.signal(signal.SIGVTALRM, too_slow)
        for file in replay or ():
            session.run(file.read_bytes())
        if replay:
            session.end()
        for n, seed in enumerate(parser.seeds):
            (home / "corpus" / f"seed-{n}").write_bytes(pack(seed))
        options = ["-max_len=65536", "-verbosity=0", f"-artifact_prefix={home / 'found'}/"]
        atheris.Setup([name, str(home / "corpus"), *options], session.run, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    with atheris.instrument_imports(include=["perdure"], enable_loader_override=False):
        from perdure._storage.blobs import Damaged, unseal
        from perdure._storage.codec.trees import pack
        from tests.fuzz.mutations import JUNK, checksummed, mutated
        from tests.fuzz.parsers import PARSERS

    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("name", choices=PARSERS)
    arguments.add_argument("--seconds", type=float, default=600)
    arguments.add_argument("--replay", nargs="+", type=Path, metavar="FILE")
    warnings.simplefilter("ignore")  # NumPy and re remark on some of the inputs
    main(**vars(arguments.parse_args()))
