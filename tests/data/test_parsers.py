"""The parsers that we wrote give back what was written, and meet anything else with a clear error."""

import argparse
import io
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robustbench_nas as rb
from robustbench_nas import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.reading.image_names import ImageNames
from robustbench_nas.data.reading.label_files import TextFile, read_label_file
from robustbench_nas.data.reading.pickles import read_saved
from robustbench_nas.grids.reading import read_overrides
from robustbench_nas.models.genotype_files import read_genotype
from robustbench_nas.plugins.options import Options
from robustbench_nas.searching.spaces.darts import DartsSpace
from tests.data.test_folders import opened
from tests.data.test_label_files import shaded
from tests.models.test_darts import CIFAR

IMAGES = [Path(f"images/{name}.png") for name in ("a", "b", "c")]
NAMES = ImageNames(IMAGES, Path("images"))
PUNCTUATION = st.text("[](){},;:=./'\"-\\ \n\t01ae", max_size=40)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file.txt"


def settled(written):
    return Options(lambda **options: None).settle(written, with_defaults=True)


@given(
    st.dictionaries(
        st.sampled_from("abc"), st.integers() | st.booleans() | st.lists(st.integers()), min_size=1
    )
)
def test_options_come_back(options):
    assert settled(",".join(f"{key}={value}" for key, value in options.items())) == options


@given(PUNCTUATION)
def test_any_typed_text_is_read_or_refused(file, text):
    file.write_text(f"Genotype(normal={text})")
    readers = [
        lambda: settled(f"key={text}"),
        lambda: read_overrides([f"train.epochs={text}"]),
        lambda: ThreatModel.parse(text),
        lambda: read_genotype(file),
        lambda: read_label_file(TextFile(file, NAMES), None),
    ]
    for read in readers:
        with suppress(InputError):
            assert read() is not None


@given(
    st.lists(st.integers(0, 999), min_size=3, max_size=3),
    st.sampled_from(",;\t|"),
    st.permutations(["file", "label", "predicted_label", "confidence"]),
    st.permutations(range(3)),
    st.sampled_from(["\n", "\r\n"]),
)
def test_labels_come_back_from_any_layout_beside_predictions(file, labels, delimiter, columns, order, ending):
    cells = [
        {"file": IMAGES[i].name, "label": labels[i], "predicted_label": 7, "confidence": 0.5} for i in order
    ]
    lines = [columns, *([str(row[column]) for column in columns] for row in cells)]
    file.write_bytes(ending.join(map(delimiter.join, lines)).encode())
    assert read_label_file(TextFile(file, NAMES), None).label_of == dict(
        zip(IMAGES, map(str, labels), strict=True)
    )


@pytest.mark.parametrize("heading", ["label,class", "answer,predicted_label"])
def test_a_doubtful_column_is_asked_for(file, heading):
    file.write_text(f"file,{heading}\na.png,0,1\nb.png,1,2\nc.png,2,0\n")
    with pytest.raises(InputError, match="label_column"):
        read_label_file(TextFile(file, NAMES), None)


def test_images_of_one_name_in_many_folders_get_their_own_labels(file):
    images = [Path(f"case{number}/image.png") for number in range(5000)]
    file.write_text("".join(f"{image},{number % 7}\n" for number, image in enumerate(images)))
    assert read_label_file(TextFile(file, ImageNames(images, Path())), None).label_of == {
        image: str(n % 7) for n, image in enumerate(images)
    }


@given(st.integers(0, 10**6))
def test_a_genotype_reads_the_same_when_it_is_grouped_by_node(file, seed):
    genotype = DartsSpace(CIFAR).drawn(seed)
    normal, reduce = (
        [list(pair) for pair in zip(edges[::2], edges[1::2], strict=True)]
        for edges in (genotype.normal, genotype.reduce)
    )
    file.write_text(
        f"Genotype(normal={normal}, normal_concat=range(2, 6), reduce={reduce}, reduce_concat=range(2, 6))"
    )
    assert read_genotype(file) == genotype


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_a_checkpoint_with_a_wrong_byte_is_refused_or_unharmed(file, place, change, has_objects):
    weights, buffer = torch.arange(300.0), io.BytesIO()
    torch.save({"weights": weights, "args": argparse.Namespace() if has_objects else 0}, buffer)
    content = bytearray(buffer.getvalue())
    content[int(place * len(content))] ^= change
    file.write_bytes(content)
    with suppress(InputError):
        assert torch.equal(read_saved(file)["weights"], weights)


@pytest.mark.slow
def test_absurd_values_are_refused(tmp_path):
    shaded(tmp_path)
    (tmp_path / "labels.csv").write_text(f"0.png,0\n1.png,1\n2.png,{10**20}\n")
    for absurd in (
        lambda: opened(tmp_path).load("test"),
        lambda: settled("key=" + "[" * 5000 + "]" * 5000),
        lambda: rb.create_model("wrn:depth=6000004", dataset="digits"),
    ):
        with pytest.raises(InputError):
            absurd()
