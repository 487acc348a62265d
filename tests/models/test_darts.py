import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robustbench_nas as rb
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import DartsGenotype, GenotypeNetwork, NetworkSize
from robustbench_nas.models.building import resolve_model, unchecked_network
from robustbench_nas.models.cost import count_multiply_adds, count_parameters, widest
from robustbench_nas.models.genotype_files import read_genotype
from robustbench_nas.models.genotype_networks import within_cap
from robustbench_nas.models.zoo.darts_family import GENOTYPES
from robustbench_nas.models.zoo.published import SIX_CELLS
from robustbench_nas.searching.spaces.darts import DartsSpace

CIFAR = DataInfo(name="c", channels=3, height=32, width=32, classes=10, mean=[0.5] * 3, std=[0.25] * 3)
PUBLISHED = {"darts": 3_349_342, "advrush": 4_158_046, "racl": 3_571_174, "nasnet-a": 3_830_950}
FILES = {"darts": "darts_v2", "advrush": "advrush", "racl": "racl", "nasnet-a": "nasnet_a"}
EDGES = "[('conv_7x1_1x7', 0), ('none', 1), ('max_pool_3x3', 1), ('sep_conv_7x7', 2)]"
TEXT = f"Genotype(normal={EDGES}, normal_concat=range(2, 4), reduce={EDGES}, reduce_concat=[2, 3])"
QUICK = {"train.epochs": 2, "train.epoch_images": 96, "train.batch_size": 32, "train.held_out": 0}


def outline(architecture):
    with torch.device("meta"):
        return unchecked_network(architecture, CIFAR)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "g.txt").write_text(text, encoding=encoding)
    return read_genotype(tmp_path / "g.txt")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_network_has_its_size_by_name_and_from_its_text(name, tmp_path):
    (tmp_path / "g.txt").write_text(str(GENOTYPES[name]))
    for text in (name, str(tmp_path / "g.txt")):
        assert count_parameters(outline(resolve_model(text, NetworkSize()))) == PUBLISHED[name]


@pytest.mark.parametrize("name", FILES)
def test_a_shipped_genotype_is_the_published_one(name, data_dir):
    assert read_genotype(data_dir / "genotypes" / f"{FILES[name]}.txt") == GENOTYPES[name]


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.slow
def test_every_weight_of_a_published_network_trains(name):
    small = f"{name}:channels=2,cells=4"
    model = rb.train(small, dataset="digits", eps=0.1, defense="fgsm-rs", set=QUICK, progress=False)
    model.train()(torch.rand(4, 1, 8, 8)).square().sum().backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in model.parameters())


def test_a_text_file_trains_at_the_size_asked_for_and_its_model_file_reopens(tmp_path):
    (tmp_path / "g.txt").write_text(TEXT)
    keys = QUICK | {"network.channels": 3, "network.cells": 3}
    trained = rb.train(tmp_path / "g.txt", dataset="digits", eps=0.1, set=keys, out=tmp_path, progress=False)
    (tmp_path / "g.txt").unlink()
    reopened, x = rb.load_model(next(tmp_path.glob("stages/*/model.safetensors"))), torch.rand(2, 1, 8, 8)
    assert len(reopened.model.cells) == 3
    assert torch.equal(reopened(x), trained(x))


@pytest.mark.parametrize(
    "written",
    [
        f"\ufeffMINE = {TEXT}\r\n",
        f"03/14 09:12:01 PM genotype = {TEXT}",
        f"Genotype = namedtuple('Genotype', 'a b')\n# OLD = Genotype(...)\nNEW = {TEXT}  # (the best\n",
        TEXT.replace(", ", ",\n    ").replace("'", '"').replace("range(2,\n    4)", "list(range(2, 4))"),
        f"Genotype({EDGES}, [2, 3], {EDGES}, (2, 3))",
    ],
)
def test_the_text_is_read_as_people_save_it(written, tmp_path):
    assert read(tmp_path, written) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("written", "reason"),
    [
        ("", "has 0"),
        (f"A = {TEXT}\nB = {TEXT}", "has 2"),
        (TEXT[:-9], "must be whole"),
        (TEXT.replace("'", "\u2019"), "plain quotes"),
        (TEXT.replace("range(2, 4)", "open('touched', 'w')"), "only lists"),
        (TEXT.replace("range(2, 4)", f"range(2, {10**15})"), "normal_concat must list nodes from 2 to 3"),
        (TEXT.replace(", reduce_concat=[2, 3]", ""), "each once"),
        (TEXT.replace("none", "conv_9x9"), "Unknown op 'conv_9x9'"),
        (TEXT.replace("7x7', 2", "7x7', 3"), "node 3 can read only nodes 0 to 2"),
        (TEXT.replace("('none', 1), ", ""), "two edges for each"),
    ],
)
def test_a_wrong_text_is_refused_with_its_cause_and_never_run(written, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rb.InputError, match=reason):
        read(tmp_path, written)
    assert not (tmp_path / "touched").exists()


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_any_network_of_the_space_has_two_sources_a_node_and_survives_its_text(tmp_path_factory, seed, nodes):
    genotype = DartsSpace(CIFAR, nodes=nodes).drawn(seed)
    assert all(a != b for (_, a), (_, b) in zip(genotype.normal[::2], genotype.normal[1::2], strict=True))
    assert read(tmp_path_factory.getbasetemp(), str(genotype)) == genotype


def test_multiply_adds_are_counted_as_by_hand():
    layers = torch.nn.Conv2d(3, 5, 3), torch.nn.Flatten(), torch.nn.Linear(5 * 4, 7)
    assert count_multiply_adds(torch.nn.Sequential(*layers), (3, 4, 4)) == 4 * 5 * 27 + 20 * 7


@given(st.floats(0.5, 1e7), st.floats(0, 100), st.sampled_from([1, 2, 3]))
def test_the_widest_width_is_the_last_that_fits(cap, fixed, power):
    def load(width):
        return (fixed + width**power) / cap

    assert widest(load, 500) == sum(load(width) <= 1 for width in range(1, 501))


@pytest.mark.parametrize("genotype", [SIX_CELLS, GENOTYPES["darts"]], ids=["the paper's", "darts"])
def test_a_cap_on_multiply_adds_gives_the_most_channels_within_it(genotype):
    size = NetworkSize(cells=3, max_multiply_adds=5e6).for_kind(DartsGenotype)
    fitted = within_cap(GenotypeNetwork(genotype=genotype, size=size), CIFAR)
    wider = GenotypeNetwork(genotype=genotype, size=NetworkSize(cells=3, channels=fitted.size.channels + 1))
    assert count_multiply_adds(outline(fitted), (3, 32, 32)) <= 5e6
    assert count_multiply_adds(outline(wider), (3, 32, 32)) > 5e6
