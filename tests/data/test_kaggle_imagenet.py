import pytest
from PIL import Image

from tests.data.test_folders import codes, opened

IDS = {"n01440764": 0, "n02123045": 281, "n15075141": 999}
VAL = {f"ILSVRC2012_val_{number:08}": name for number, name in enumerate([*IDS, *reversed(IDS)], 1)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("kaggle")
    train = {f"{name}_{number}": name for name in IDS for number in (1, 2)}
    files = [
        *(f"train/{name}/{stem}" for stem, name in train.items()),
        *(f"val/{stem}" for stem in VAL),
        *(f"test/ILSVRC2012_test_0000000{number}" for number in (1, 2)),
    ]
    for file in (root / "ILSVRC/Data/CLS-LOC" / f"{file}.JPEG" for file in files):
        file.parent.mkdir(parents=True, exist_ok=True)
        # One of ImageNet's files is a PNG with an alpha channel.
        Image.new("RGBA", (4, 4), (200, 0, 0, 0)).save(file, "PNG")
    (root / "ILSVRC/Annotations/CLS-LOC/val").mkdir(parents=True)
    tables = {
        "LOC_val_solution": VAL,
        "LOC_train_solution": dict(list(train.items())[::2]),
        "LOC_sample_submission": {
            "ILSVRC2012_test_00000001": "n01440764",
            "ILSVRC2012_test_00000002": "n02123045",
        },
    }
    for table, rows in tables.items():
        lines = (
            f"{stem},{f'{name} 1 2 30 40 ' * (1 + n % 2)}\n" for n, (stem, name) in enumerate(rows.items())
        )
        (root / f"{table}.csv").write_text("ImageId,PredictionString\n" + "".join(lines))
    (root / "LOC_synset_mapping.txt").write_text("".join(f"{name} tench, Tinca tinca\n" for name in IDS))
    (root.parent / "ids.txt").write_text("".join(f"{VAL[stem]}/{stem}.JPEG\n" for stem in list(VAL)[1:3]))
    return root


def labelled(dataset):
    images = dataset.load("test")
    return dict(zip((path.stem for path in images.paths), images.labels.tolist(), strict=True))


@pytest.mark.parametrize(
    "place", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val", "LOC_val_solution.csv"]
)
def test_any_of_its_folders_gives_the_validation_images(root, place):
    dataset = opened(root / place)
    assert (labelled(dataset), codes(dataset)) == ({stem: IDS[name] for stem, name in VAL.items()}, [])
    assert place.endswith("val") or dataset.load("train").labels.tolist() == [0, 281, 999] * 2


@pytest.mark.parametrize("place", ["", "ILSVRC/Data/CLS-LOC/val"])
def test_a_list_like_robustbenchs_selects_from_the_flat_folder(root, place):
    dataset = opened(root / place, f":label_file={root.parent / 'ids.txt'}")
    assert labelled(dataset) == {"ILSVRC2012_val_00000002": 281, "ILSVRC2012_val_00000003": 999}
    assert place or len(dataset.load("train")) == 6


def test_without_a_table_the_lists_folders_are_the_labels(root, tmp_path):
    for stem in VAL:
        Image.new("RGB", (4, 4)).save(tmp_path / f"{stem}.JPEG")
    dataset = opened(tmp_path, f":label_file={root.parent / 'ids.txt'}")
    assert labelled(dataset) == {"ILSVRC2012_val_00000002": 281, "ILSVRC2012_val_00000003": 999}
