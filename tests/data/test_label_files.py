import pytest
from PIL import Image

from robustbench_nas.core.errors import InputError
from tests.data.test_folders import codes, opened


def shaded(folder, suffix=".png"):
    """Three images, which their shades tell apart."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(3):
        Image.new("L", (2, 2), 100 + number).save(folder / f"{number}{suffix}")


def labels(dataset, split="test"):
    images = dataset.load(split).to("cpu")
    return images.labels[images.pixels[:, 0, 0, 0].argsort()].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0.png,2\n1.png,0\n2.png,1\n",
        "images/2.png   1\nimages/0.png 2\nimages\\1.png 0",
        "\ufeffMy labels;\r\n\r\nLabel;File\r\n2,0;0.png\r\n0,0;1.png\r\n;\r\n1,0;2.png\r\n",
        "id,label\n0,2\n1,0\n2,1\n",
        "0,2\n1,0\n2,1\n",
        "0.png 2.0e+00\n1.png 0.0e+00\n2.png 1.0e+00\n",
        "Image,Label and size,\nid,width,class\n0,32,2\n1,30,0\n2,31,1\n",
        ",id,label\n0,2,1\n1,1,0\n2,0,2\n",
        'file,class\n0.png,"dog, wild"\n1.png,ant\n2.png,cat\n',
        "0.png\tn00000003\t0\t1\n1.png\tn00000001\t5\t5\n2.png\tn00000002\t7\t9\n",
        "ImageId,x1,TargetClass,TrueLabel\n0,0.5,1,2\n1,0.1,1,0\n2,0.3,0,1\n",
        "2 images/0.png\n0 images/1.png\n1 images/2.png\n",
        "My own labels\n0.png, 2\n1.png, 0\n2.png, 1\n",
    ],
)
@pytest.mark.parametrize("place", ["", "images"])
def test_tables_as_people_write_them(tmp_path, text, place):
    shaded(tmp_path / place)
    (tmp_path / "labels.csv").write_bytes(text.encode())
    (tmp_path / "README.txt").write_text("Three images of something.\n")
    for dataset in (opened(tmp_path), opened(tmp_path / "labels.csv")):
        assert (labels(dataset), codes(dataset)) == ([2, 0, 1], [])


def test_each_split_has_its_table(tmp_path):
    for split, text in {"train": "0.png,0\n1.png,1\n2.png,1", "test": "0.png,2\n1.png,0\n2.png,1"}.items():
        shaded(tmp_path / split)
        (tmp_path / f"{split}.csv").write_text(text)
    assert (labels(opened(tmp_path), "train"), labels(opened(tmp_path))) == ([0, 1, 1], [2, 0, 1])


@pytest.mark.parametrize("options", ["", ":label_file=labels.csv"])
def test_a_row_labels_only_an_image_of_the_split_that_it_names(tmp_path, options):
    def table(**splits):
        rows = (f"{start}{n}.png,{label}\n" for start, own in splits.items() for n, label in enumerate(own))
        (tmp_path / "labels.csv").write_text("".join(rows))
        return opened(tmp_path, options)

    shaded(tmp_path / "train"), shaded(tmp_path / "test")
    both = table(**{"/home/test/set/train/": [0, 1, 1], "test/": [2, 0, 1], "val/": [1, 1, 0]})
    assert (labels(both, "train"), labels(both), codes(both)) == ([0, 1, 1], [2, 0, 1], [])
    with pytest.raises(InputError, match="no images to test on"):
        table(**{"train/": [0, 1, 1]}).load("test")
    with pytest.raises(InputError, match="a training image or a test image"):
        table(**{"": [0, 1, 1]})


def test_a_row_that_names_another_file_labels_no_image_of_its_name(tmp_path):
    shaded(tmp_path / "clean"), shaded(tmp_path / "foggy")
    rows = [f"clean/{n}.png,{n}\nfoggy/{n}.png,{2 - n}\n" for n in range(3)]
    (tmp_path / "labels.csv").write_text("".join(rows))
    assert labels(opened(tmp_path / "foggy", ":label_file=labels.csv")) == [2, 1, 0]


def test_a_list_selects_from_the_split_that_it_names(tmp_path):
    in_two_folders(tmp_path / "test"), in_two_folders(tmp_path / "val")
    (tmp_path / "chosen.txt").write_text("val/ant/1.png\nval/bee/2.png")
    paths = opened(tmp_path / "chosen.txt").load("test").paths
    assert list(paths) == [tmp_path / "val/ant/1.png", tmp_path / "val/bee/2.png"]


def test_tiny_imagenets_layout(tmp_path):
    for folder in ("train/ant/images", "train/bee/images", "val/images", "test/images"):
        shaded(tmp_path / folder)
    (tmp_path / "val/val_annotations.txt").write_text("0.png\tbee\n1.png\tant\n2.png\tbee\n")
    assert labels(opened(tmp_path)) == [1, 0, 1]


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("0.png,1,2\n1.png,1,0\n2.png,0,1", "label_column=COLUMN.*2, 3", ":label_column=3"),
        ("f,fine_label,coarse_label\n0,2,1\n1,0,1\n2,1,0", "fine_label, coarse", ":label_column=fine_label"),
        ("0.png,2\n1.png,0\n2.png,", r"no label for 1 .*2\.png", None),
        ("0.png,2\n1.png,0\n2.png,1\n0.png,1", "both '2' and '1'", None),
        ("0.png,2\n1.png,-1\n2.png,1", "one is '-1'", None),
        ("id,width,class\n0,3,\n1,4,0\n2,5,1", r"no label for 1 .*0\.png", None),
        ("0.png,cat\n1.png,Cat\n2.png,dog", "both 'Cat' and 'cat'", None),
        ("0.png,1\n1.png,01\n2.png,2", "'01' and '1' are one number", None),
        ("0.png,1.1\n1.png,1.10\n2.png,2", "one is '1.1'.*labels=sorted", None),
        ("row,id,label\n0,2,1\n1,1,0\n2,0,2", "row, id could name the images", None),
        ("id,boxes\n0,n00000001 1 1 2 2 n00000002 1 1 2 2", "n00000001 and n00000002", None),
        ("2\n0\n1\n", "does not pair images with labels", None),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(tmp_path, text, message, hint):
    shaded(tmp_path / "images")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)
    assert not hint or labels(opened(tmp_path, hint)) == [2, 0, 1]


def test_two_tables_that_disagree(tmp_path):
    shaded(tmp_path)
    (tmp_path / "guesses.csv").write_text("0.png,1\n1.png,0\n2.png,1")
    (tmp_path / "truth.csv").write_text("gone.png,1\n0.png,3\n1.png,1\n2.png,2\nlost.png,1")
    with pytest.raises(InputError, match="label_file=FILE"):
        opened(tmp_path)
    dataset = opened(tmp_path, ":label_file=truth.csv,first_label=1")
    assert (labels(dataset), codes(dataset)) == ([2, 0, 1], ["missing-images"])


@pytest.mark.parametrize("names", [("1.1", "1.10", "1.100"), ("01", "1", "1.0"), ("1e+01", "10", "10.0")])
def test_labels_that_differ_as_text_stay_apart(tmp_path, names):
    shaded(tmp_path)
    (tmp_path / "labels.csv").write_text("".join(f"{n}.png,{name}\n" for n, name in enumerate(names)))
    dataset = opened(tmp_path, ":labels=sorted")
    assert [dataset.info.class_names[label] for label in labels(dataset)] == list(names)


def test_a_lone_subfolder_gets_a_warning(tmp_path):
    shaded(tmp_path / "images")
    assert codes(opened(tmp_path, ":classes=10")) == ["one-class"]


def in_two_folders(root):
    shaded(root / "ant")
    (root / "bee").mkdir()
    (root / "ant/2.png").rename(root / "bee/2.png")


@pytest.mark.parametrize("file", ["test/labels.txt", "test.csv"])
@pytest.mark.parametrize("given", [[1, 0, 1], [1, 1, 0]])
def test_a_table_that_contradicts_the_folders_needs_a_decision(tmp_path, file, given):
    in_two_folders(tmp_path / "test")
    (tmp_path / file).write_text("".join(f"{n}.png {label}\n" for n, label in enumerate(given)))
    with pytest.raises(InputError, match=f":label_file={file} .*:label_file=folders"):
        opened(tmp_path)
    assert labels(opened(tmp_path, f":label_file={file}")) == given
    assert labels(opened(tmp_path, ":label_file=folders")) == [0, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"file,shard,digit\n0.png,ant,1\n1.png,ant,0\n2.png,bee,1", "column digit"),
        (b"file,label\n0.png,1", "column label"),
        ("0.png,1\n1.png,0\n2.png,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_table_that_may_contradict_the_folders_needs_a_decision(tmp_path, content, cause):
    in_two_folders(tmp_path)
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"{cause}.*:label_file=folders"):
        opened(tmp_path)
    assert labels(opened(tmp_path, ":label_file=folders")) == [0, 0, 1]


@pytest.mark.parametrize("text", ["file,label\n0.png,0\n1.png,\n2.png,1", "1.png\n0.png 0\n2.png 1"])
def test_a_table_with_a_blank_label_is_no_list(tmp_path, text):
    in_two_folders(tmp_path)
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=r"no label for 1 .*1\.png"):
        opened(tmp_path / "labels.csv")


def test_a_listed_name_may_have_spaces(tmp_path):
    in_two_folders(tmp_path)
    (tmp_path / "ant/0.png").rename(tmp_path / "ant/copy of 2.png")
    (tmp_path / "chosen.txt").write_text("copy of 2.png")
    assert labels(opened(tmp_path / "chosen.txt")) == [0]


@pytest.mark.parametrize(
    "text",
    [
        "0.png,ant\n1.png,ant\n2.png,bee",
        "0.png,0\n1.png,0\n2.png,1",
        "file,width,caption\n0.png,2,an ant\n1.png,2,another\n2.png,2,a bee",
        "file,predicted\n0.png,1\n1.png,0\n2.png,1",
    ],
)
def test_a_table_that_agrees_or_is_about_something_else_is_passed_over(tmp_path, text):
    in_two_folders(tmp_path)
    (tmp_path / "table.csv").write_text(text)
    assert labels(opened(tmp_path)) == [0, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "ant/1.png\nbee/2.png",
        '\ufefffile\r\n"bee\\2.png"\r\n\r\n1.png,\r\n',
        "id\n2\n1",
        "#val/ant/0.png\n1.png\n # 0.png\n2.png",
    ],
)
def test_a_list_selects_images_and_keeps_their_labels(tmp_path, text):
    in_two_folders(tmp_path)
    (tmp_path / "chosen.txt").write_bytes(text.encode())
    dataset = opened(tmp_path / "chosen.txt")
    assert (labels(dataset), codes(dataset)) == ([0, 1], [])
    assert [path.name for path in dataset.load("test").paths] == ["1.png", "2.png"]


def test_a_list_that_does_not_fit_the_folder(tmp_path):
    in_two_folders(tmp_path)
    (file := tmp_path / "chosen.txt").write_text("bee/9.png\nbee/2.png")
    assert (labels(opened(file)), codes(opened(file))) == ([1], ["missing-images"])
    Image.new("L", (2, 2)).save(tmp_path / "bee/0.png")
    faults = {
        "bee/1.png": "names none",
        "bee/9.png": "chosen.txt",
        "0.png\n1.png": "2 images",
    }
    for text, message in faults.items():
        file.write_text(text)
        with pytest.raises(InputError, match=message):
            opened(file)
