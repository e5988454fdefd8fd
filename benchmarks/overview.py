"""How long Studio's overview takes on many threads: `python -m benchmarks.overview [THREADS]`."""

import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import perf_counter

from perdure.checkpoint import connect
from perdure.graph import START, StateGraph
from perdure.server.studio.overview import Overview
from perdure.testing import FakeClock

GRAPHS = 5
DAYS = 29
ORIGINALS = 1000  # threads that are run. The others are copies of their rows
COPY = (
    "INSERT INTO perdure_threads (key, thread_id, token, status, graph, created_at, updated_at, "
    "crashes) SELECT key + n, 'copy-' || (key + n), token, status, graph, created_at, updated_at, "
    "0 FROM perdure_threads, (SELECT ? AS n) WHERE key <= ?",
    "INSERT INTO perdure_checkpoints SELECT thread + ?, ns, id, parent, base, source, long_ns, "
    "body FROM perdure_checkpoints WHERE thread <= ?",
)


def main(count: int) -> None:
    builder = StateGraph(dict).add_node("work", lambda state: state).add_edge(START, "work")
    with tempfile.TemporaryDirectory() as folder, connect(Path(folder) / "many.db") as saver:
        graphs = [builder.compile(saver, name=f"graph-{n}") for n in range(GRAPHS)]
        with FakeClock(datetime.now(UTC) - timedelta(DAYS - 0.5)) as clock:
            for n in range(ORIGINALS):
                graphs[n % GRAPHS].invoke({"n": n}, {"configurable": {"thread_id": str(n)}})
                clock.advance((DAYS - 1) * 86_400 / ORIGINALS)
        for shift in range(ORIGINALS, count, ORIGINALS):
            saver._log.rows.together([(sql, shift, ORIGINALS) for sql in COPY])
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
