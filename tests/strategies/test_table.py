from itertools import product

import pytest

from robustbench_nas.core.errors import InputError
from robustbench_nas.strategies.comparison import table_file
from robustbench_nas.strategies.comparison.table import load_table

HEADER = "edge0,edge1,pgd\n"
ROWS = ["conv,2,10.5\n", "conv,10,20\n", "skip,2,30\n", "skip,10,0.5\n"]
CLEAN = HEADER + "".join(ROWS)


def load(tmp_path, content, decisions="edge*", columns=(), unit=None):
    path = tmp_path / "cells.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_table(path, decisions, columns, unit)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", " , ").replace("edge", "Edge"), {}),
        ("Edges of our cells,,\n\n" + CLEAN.replace("\n", ",,\n") + ",,\n", {}),
        (HEADER + "".join(reversed(ROWS)).replace("\n", "%\n"), {}),
        ("," + HEADER + "".join(f"{index},{row}" for index, row in enumerate(ROWS)), {}),
        (CLEAN.replace("edge0,edge1", "op[0],stride"), {"decisions": "op[0], stride"}),
        (CLEAN.replace("\n", ",note\n"), {}),
        (CLEAN.replace("\n", ",run 1\n"), {"columns": ["pgd"]}),
        ("pgd,edge1,edge0\n10.5,2,a b\n20,10,a\u00a0b\n30,2,skip\n0.5,10,skip\n", {}),
        (HEADER + "conv,2,.105\nconv,10,.2\nskip,2,.3\nskip,10,5e-3", {"unit": "fraction"}),
    ],
)
def test_tables_as_people_save_them_read_alike(tmp_path, content, options):
    (problem,) = load(tmp_path, content, **options)
    instance = problem.draw(0)
    assert (problem.name, problem.choices) == ("pgd", (2, 2))
    assert [instance.value(choice) for choice in product((0, 1), repeat=2)] == pytest.approx(
        [0.105, 0.2, 0.3, 0.005]
    )
    assert (instance.best, instance.average) == pytest.approx((0.3, 0.1525))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no header"),
        (HEADER, {}, "no rows"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
        (HEADER + "".join(ROWS[:3]), {}, "none for {'edge0': 'skip', 'edge1': '10'}"),
        (CLEAN + ROWS[0], {}, "lines 2 and 6"),
        (CLEAN + "Total,,61\n", {}, "line 6 has no 'edge1'"),
        (CLEAN.replace("10.5", "10,5"), {}, "line 2 has 4 cells"),
        (CLEAN.replace("30", "nan"), {}, "line 4 has 'nan'"),
        (CLEAN.replace(",30", ""), {}, "line 4 has ''"),
        (CLEAN.replace("30", "300"), {}, "from 0 to 100"),
        (CLEAN, {"unit": "fraction"}, "from 0 to 1"),
        (CLEAN.replace("edge1", "edge0"), {}, "2 columns are called 'edge0'"),
        (CLEAN, {"columns": ["pdg"]}, "Did you mean 'pgd'"),
        (CLEAN, {"decisions": "*"}, "no column of accuracies is left"),
        (CLEAN, {"decisions": "edge*,depth"}, "no column matches 'depth'"),
        ("edge0,pgd\na,0.2\nb,0.9\n", {}, "--unit"),
        ("edge0,pgd\na,20\nb,20\n", {}, "the same 'pgd'"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, content, options, message):
    with pytest.raises(InputError, match=rf"cells\.csv: .*{message}"):
        load(tmp_path, content, **options)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_MEGABYTES", 1)
    with pytest.raises(InputError, match="limit of 1 MB"):
        load(tmp_path, CLEAN + "\n" * 2**20)
