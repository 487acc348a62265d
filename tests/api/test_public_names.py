import doctest
from pathlib import Path

import pytest
from torch import nn

import robustbench_nas as rb
from benchmarks.reference_models import first_test_images

STORED = Path(__file__).parents[1] / "formats/v1/run"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "audit_search")) for name in rb.__all__]
)
def test_a_public_name_has_an_example_that_works(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = first_test_images("digits", None, 40)
    names = {
        "rb": rb,
        "images": images,
        "labels": labels,
        "run_folder": STORED,
        "report": rb.load_report(STORED),
    }
    names |= {"model": nn.Sequential(nn.Flatten(), nn.Linear(64, 10))}
    names |= {"model_file": next(STORED.glob("stages/*/model.safetensors"))}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(rb, name), name, globs=names):
        runner.run(example)
    assert runner.tries and not runner.failures
