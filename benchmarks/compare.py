"""Run the workloads on Perdure and LangGraph in turns, and hold the ratios against the targets.

    python -m benchmarks.compare                  # all; starts a Postgres of its own
    python -m benchmarks.compare loop chat-sqlite
    python -m benchmarks.compare --full --chart docs/performance.svg

Speed is the ratio of the best round of each package, since shared machines are noisy.
"""

import argparse
import json
import math
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

Figures = dict[str, float]


class Case(NamedTuple):
    workload: str
    figure: str
    target: float  # how many times better than LangGraph
    unit: str
    most_bytes: float = 0  # stored per byte of message text
    floor: str = ""


CASES = [
    Case("import", "min_wall_ms", 10, "ms"),
    Case("loop", "min_wall_us", 20, "µs/step", floor="bare-loop"),
    Case("loop-async", "min_wall_us", 10, "µs/step"),
    Case("invoke", "min_wall_us", 20, "µs/call"),
    Case("fanout", "min_wall_us", 12, "µs/Send"),
    Case("loop-memory", "min_wall_us", 12, "µs/step"),
    Case("loop-sqlite", "min_wall_us", 4, "µs/step", floor="insert-sqlite"),
    Case("loop-postgres", "min_wall_us", 3, "µs/step", floor="insert-postgres"),
    Case("chat-sqlite", "last20_wall_ms", 5, "ms/turn", most_bytes=3),
    Case("chat-postgres", "last20_wall_ms", 5, "ms/turn", most_bytes=4),
    Case("conversation", "min_wall_us", 2, "µs", most_bytes=5, floor="bare-conversation"),
    Case("concurrent", "steps_per_s", 6, "steps/s"),
]
MOST_ROWS = 18  # per conversation
MOST_FANOUT_GROWTH = 12  # the cost of 10,000 Sends over that of 1,000


class Bench:
    def __init__(self, postgres: str | None, rounds: int) -> None:
        self.options = ["--postgres", postgres] if postgres else []
        self.rounds = rounds
        self.short: list[str] = []
        self.ratios: dict[str, float] = {}

    def measure(self, workload: str, *options: object, package: str = "perdure") -> Figures:
        script = Path(__file__).with_name("workloads.py")
        command = [sys.executable, script, workload, "--package", package, *self.options]
        output = subprocess.check_output([*map(str, command), *map(str, options)])
        return json.loads(output.splitlines()[-1])

    def hold(self, holds: bool, what: str) -> None:
        self.short += [] if holds else [what]

    def row(self, *cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def compare(self, case: Case, *options: object, label: str = "", rounds: int = 0) -> Figures:
        """Print the case's row, and return our best figures."""
        pick = max if case.unit.endswith("/s") else min
        turns = [
            [self.measure(case.workload, *options, package=p) for p in ("perdure", "langgraph")]
            for _ in range(rounds or self.rounds)
        ]
        ours, peer = (
            pick(runs, key=lambda run: run[case.figure]) for runs in zip(*turns, strict=True)
        )
        mine, theirs = ours[case.figure], peer[case.figure]
        ratio, name = mine / theirs if pick is max else theirs / mine, case.workload + label
        notes = []
        if case.most_bytes:
            notes.append(f"bytes per byte of text: {_stored(ours):.2f} and {_stored(peer):.0f}")
            self.hold(_stored(ours) <= case.most_bytes, f"{name} stores {_stored(ours):.1f}x")
        if case.workload == "conversation":
            notes.append(f"rows: {ours['rows']:.0f} and {peer['rows']:.0f}")
            self.hold(ours["rows"] <= MOST_ROWS, f"{name} has {ours['rows']} rows")
        if case.floor and not label:
            notes.append(f"floor: {_number(self.best(case.floor))}")
        self.hold(ratio >= case.target, f"{name} is {ratio:.1f}x, not {case.target}x")
        self.ratios |= {} if label else {name: ratio}
        memory = f"{ours['peak_mb']} and {peer['peak_mb']}" if name != "import" else ""
        times = (_number(mine), _number(theirs), f"**{ratio:.1f}x**", f"{case.target}x")
        self.row(name, case.unit, *times, memory, "; ".join(notes))
        return ours

    def best(self, workload: str) -> float:
        return min(self.measure(workload)["min_wall_us"] for _ in range(self.rounds))

    def larger(self, case: Case) -> None:
        """The case at ten times its size, and beside its other rivals."""
        kind = case.workload.partition("-")[2]
        if case.workload.startswith("chat"):
            self.long_chats(case, kind)
        elif case.workload != "import":
            self.compare(case, "--scale", 10, "--repeats", 1, label=", 10 times the size", rounds=1)
        if case.floor.startswith("insert"):
            self.row(
                f"DBOS step, {kind}",
                case.unit,
                *[""] * 5,
                _number(self.measure(f"dbos-{kind}")["min_wall_us"]),
            )
        if case.workload == "fanout":
            figures = self.measure("growth-fanout")
            growth, large = figures["growth"], figures["min_wall_us"]
            self.hold(growth <= MOST_FANOUT_GROWTH, f"10,000 Sends cost {growth:.1f} times 1,000")
            note = f"{growth:.1f} times the cost of 1,000"
            self.row(
                "fanout, 10,000, constant-time reducer", case.unit, _number(large), *[""] * 4, note
            )

    def long_chats(self, case: Case, kind: str) -> None:
        delta = case._replace(workload=f"delta-{kind}", target=1)
        self.compare(delta, label=" (DeltaChannel)", rounds=1)
        for turns in (1000, 2000):
            ours = self.measure(case.workload, "--turns", turns)
            growth = self.measure(f"growth-{kind}", "--turns", turns)["growth"]
            self.hold(_stored(ours) <= case.most_bytes, f"{turns} turns store {_stored(ours):.1f}x")
            note = (
                f"bytes per byte of text: {_stored(ours):.2f}; {growth:.1f} times turn 10; "
                f"first read {_number(ours['read_final_ms'])} ms"
            )
            cells = (_number(ours["last20_wall_ms"]), "", "", "", ours["peak_mb"], note)
            self.row(f"{case.workload}, {turns:,} turns", case.unit, *cells)


def _stored(figures: Figures) -> float:
    return figures["bytes"] / figures["raw_bytes"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def chart(ratios: dict[str, float]) -> str:
    """Bars on a logarithmic scale, which start where the two packages are equal."""

    def x(ratio: float) -> int:
        return round(120 + 220 * math.log10(max(ratio, 1)))

    height = 24 * len(ratios) + 60
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="120" y="20" font-weight="bold">Times faster than LangGraph (log scale)</text>',
    ]
    for tick in (1, 3, 10, 30, 100):
        parts.append(f'<path d="M{x(tick)} 30V{height - 24}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{height - 8}" text-anchor="middle">{tick}x</text>')
    for n, (name, ratio) in enumerate(ratios.items()):
        y = 34 + 24 * n
        parts.append(f'<text x="112" y="{y + 13}" text-anchor="end">{name}</text>')
        parts.append(f'<rect x="120" y="{y}" width="{x(ratio) - 120}" height="17" fill="#2f6f9f"/>')
        parts.append(f'<text x="{x(ratio) + 6}" y="{y + 13}">{ratio:.1f}x</text>')
    return "\n".join([*parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=[case.workload for case in CASES])
    parser.add_argument("--postgres", metavar="URL", help="a server where databases may be created")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--full", action="store_true", help="also the larger sizes, and DBOS")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    cases = [case for case in CASES if case.workload in args.workloads]
    if unknown := set(args.workloads) - {case.workload for case in cases}:
        parser.error(f"no workload {unknown.pop()!r}; choose from {[c.workload for c in CASES]}")
    with ExitStack() as stack:
        names = ("postgres", "conversation", "concurrent")
        if not args.postgres and any(case.workload.endswith(names) for case in cases):
            from tests.support.postgres import Server

            args.postgres = stack.enter_context(Server(fsync=True)).url
        bench = Bench(args.postgres, args.rounds)
        bench.row("Workload", "Unit", "Perdure", "LangGraph", "Ratio", "Target", "Peak MB", "Also")
        bench.row(*["---"] * 8)
        for case in cases:
            bench.compare(case)
        for case in cases if args.full else ():
            bench.larger(case)
    if args.chart:
        args.chart.write_text(chart(bench.ratios))
    print("Short: " + "; ".join(bench.short) if bench.short else "All targets hold.")
    return bool(bench.short)


if __name__ == "__main__":
    sys.exit(main())
