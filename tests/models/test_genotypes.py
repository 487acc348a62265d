import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import Genotype
from robustbench_nas.models.cells.genotypes import with_depth
from robustbench_nas.models.genotype_files import read_genotype, trusted_genotype
from robustbench_nas.models.zoo.published import SIX_CELLS

TEXT = SIX_CELLS.model_dump_json(indent=1)


def order(genotype):
    return [SIX_CELLS.cells.index(cell) for cell in genotype.cells]


def test_a_deeper_network_worked_by_hand():
    deeper = with_depth(SIX_CELLS, 10)
    assert order(deeper) == [0, 0, 1, 1, 2, 3, 3, 4, 5, 5]
    assert deeper.denoise_after == (3, 6, 7)


@given(st.integers(2, 40))
def test_any_depth_keeps_order_and_reductions_and_is_even(cells):
    indices = order(with_depth(SIX_CELLS, cells))
    copies = Counter(indices)
    assert (len(indices), indices, copies[2], copies[4]) == (cells, sorted(indices), 1, 1)
    assert max(copies[i] for i in (0, 1, 3, 5)) - min(copies[i] for i in (0, 1, 3, 5)) <= 1


def test_impossible_depths_are_refused():
    with pytest.raises(InputError, match="2 reducing cells"):
        with_depth(SIX_CELLS, 1)
    with pytest.raises(InputError, match="Every cell"):
        with_depth(Genotype(cells=SIX_CELLS.cells[2:3]), 2)


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "g.json").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert read_genotype(tmp_path / "g.json") == SIX_CELLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[:50].encode(), "Invalid JSON"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (TEXT.replace("gabor", "gabbor").encode(), "Did you mean 'gabor'"),
        (TEXT.replace('"source": 3', '"source": 4').encode(), "cells.2: node 4"),
        (TEXT.replace('"format": 1', '"format": 2').encode(), "At format"),
        (json.dumps(json.loads(TEXT) | {"denoise_after": [6]}).encode(), "from 0 to 5"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "g.json").write_bytes(content)
    with pytest.raises(InputError, match=f"g.json.*{message}"):
        read_genotype(tmp_path / "g.json")


@pytest.mark.parametrize("place", ["../outside.py", "{root}/outside.py"])
def test_a_genotype_cannot_run_code_outside_its_folder(tmp_path, place):
    (tmp_path / "outside.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edge = {"op": place.format(root=tmp_path) + ":op", "source": 0}
    (tmp_path / "inner").mkdir()
    (file := tmp_path / "inner" / "genotype.json").write_text(
        json.dumps({"format": 1, "cells": [{"reduction": False, "nodes": [[edge]]}]})
    )
    with pytest.raises(InputError, match="outside"):
        trusted_genotype(read_genotype(file), file.parent)
    assert not (tmp_path / "ran").exists()
