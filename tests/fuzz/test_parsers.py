"""What `make fuzz` starts from still runs, and what it has found stays refused."""

import numpy
import pytest

from perdure._model.records import Question, TaskRecord
from perdure._storage import bodies
from perdure._storage.codec.freeze import Freezer
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MALFORMED
from perdure._storage.delta import INSERT, LIST, patch
from perdure._threads.data import to_data
from perdure.types import Interrupt
from tests.fuzz.parsers import PARSERS


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_reads_its_seeds(name, tmp_path):
    parser = PARSERS[name](tmp_path)
    assert len(parser.seeds) > 2
    for seed in parser.seeds[:3]:
        parser.read(seed)


@pytest.mark.parametrize("items", ["text", b"bytes", {"key": 1}])
def test_a_delta_inserts_only_a_list(items):
    with pytest.raises(MALFORMED):
        patch([], [LIST, [INSERT, items]])


def test_an_empty_array_of_any_shape_is_shown_at_no_cost():
    assert to_data(numpy.empty((2**40, 0))) == []


def test_a_question_has_text_for_its_id():
    record = TaskRecord("key", "node", questions=[Question(Interrupt("?", ["id"]), "?")])
    with pytest.raises(MALFORMED):
        bodies.record_from(bodies.record_tree(record, Freezer({})), Thawer({}))
