"""How long Studio's overview takes on many threads: `python -m benchmarks.overview [THREADS]`."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter, time

from perdure.checkpoint import connect
from perdure.graph import START, StateGraph
from perdure.server.studio.overview import Overview
from perdure.testing import FakeClock

GRAPHS = 5
DAYS = 29


def main(count: int) -> None:
    builder = StateGraph(dict).add_node("work", lambda state: state).add_edge(START, "work")
    with tempfile.TemporaryDirectory() as folder, connect(Path(folder) / "many.db") as saver:
        graphs = [builder.compile(saver, name=f"graph-{n}") for n in range(GRAPHS)]
        with FakeClock(time() - DAYS * 86_400) as clock:
            for n in range(count):
                config = {"configurable": {"thread_id": f"thread-{n}"}}
                graphs[n % GRAPHS].invoke({"n": n}, config, durability="async")
                clock.advance(DAYS * 86_400 / count)
        overview, times, found = Overview(saver._log), [], {"reading": True}
        while found["reading"]:
            began = perf_counter()
            found = overview.of("month", 0, None)
            times.append(perf_counter() - began)
    print(f"{found['threads']:,} threads, and {found['all']['total']['runs']:,} runs estimated")
    print(f"First answer {times[0]:.2f} s, slowest {max(times):.2f} s")
    print(f"{len(times)} requests read the sample of {found['read']:,} threads")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
