"""What `make fuzz` starts from still runs, and what it has found stays refused."""

import pytest

from perdure._storage.codec.trees import MALFORMED
from perdure._storage.delta import INSERT, LIST, patch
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
