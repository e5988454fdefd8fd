from functools import partial

import pytest

from perdure._storage.catalog import ThreadEntry
from perdure.checkpoint import connect
from perdure.server.thread_search import Search
from perdure.testing import FakeClock


@pytest.mark.parametrize("descending", [True, False])
def test_a_first_page_takes_no_more_work_among_more_threads(tmp_path, descending):
    with connect(tmp_path / "t.db") as saver, FakeClock():  # so all are equally old
        queue, connection, work = saver._log.queue, saver._database.open(), []
        for numbers in (range(100, 130), range(130, 400)):
            entries = [ThreadEntry(str(n), None, {}) for n in numbers]
            queue.rows.atomically(
                lambda run, new=entries: [queue.catalog.insert(run, e) for e in new]
            )
            work.append(steps := [])
            connection.set_progress_handler(partial(steps.append, 1), 1)
            found = Search().find(queue, "created_at", descending, 1, 1)
            connection.set_progress_handler(None, 0)
            assert [one.thread_id for one in found] == [str(numbers[-2] if descending else 101)]
    assert 0 < len(work[1]) < 1.5 * len(work[0])
