import json

from robustbench_nas.core.results import Outcome
from tests.command import rbnas
from tests.reporting.runs import span


def autoattack(mask, family="suite"):
    return Outcome(attack="autoattack", family=family, images=100, correct=f"{mask:x}")


def exported(run, *flags):
    run.save(reduced="One epoch.")
    return rbnas("export", run.folder.root, *flags)


def test_only_the_white_box_original_fills_the_autoattack_field(run):
    run.table(
        run.row("real", {"clean": span(90), "AA": autoattack(span(60)), "cascade": span(1, 70)}, eps=8 / 255),
        run.row("named so", {"autoattack": span(50), "black": autoattack(span(55), "transfer")}, eps=8 / 255),
    )
    real = json.loads(exported(run, "--row", 1).out)
    figures = ("eps", "clean_acc", "reported", "autoattack_acc")
    assert [real[name] for name in figures] == ["8/255", "90.00", "59.00", "60.00"]
    assert exported(run, "--row", 2).code == 2
    assert "100 test images" in real["footnote"]
    assert "One epoch." in real["footnote"]


def test_a_seed_is_one_model_and_an_unfinished_one_is_refused(run):
    run.table(run.row("net", {"A": autoattack(span(10))}, {"A": autoattack(span(30))}, {"A": None}))
    assert json.loads(exported(run, "--row", "Net+PGD", "--seed", 1).out)["reported"] == "30.00"
    for flags, hint in [
        (["--row=other"], "1  net + pgd"),
        (["--row=1", "--seed=2"], "again"),
        (["--row=1", "--seed=3"], "0 to 2"),
    ]:
        result = exported(run, *flags)
        assert (result.code, hint in result.err) == (2, True)
