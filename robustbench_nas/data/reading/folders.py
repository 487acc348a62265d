"""A user's image folder, with a subfolder for each class or with a file of labels."""

from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.values import Count, Fraction, Whole
from robustbench_nas.data.files import FileImages
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.class_names import (
    ClassLabels,
    Labelling,
    imagenet_indices,
    label_classes,
    listed_classes,
    whole_number,
)
from robustbench_nas.data.reading.decoding import Decoder, Interpolation, choose_decoder
from robustbench_nas.data.reading.described import (
    Reading,
    darkness,
    describe,
    hints_for_counting_from_one,
)
from robustbench_nas.data.reading.folder_layout import NO_TABLE, Classes, Layout
from robustbench_nas.data.reading.pixels import BackgroundOption, BitsOption
from robustbench_nas.data.splits import hold_out, interleaved

Side = Annotated[Count, Field(le=4096)]
TestFraction = Annotated[Fraction, Field(gt=0, lt=1)]


class ImageFolder:
    """Your image folder, named by its path. Images of unlike sizes are resized and cropped to 224."""

    def __init__(
        self,
        path: Path,
        *,
        size: Side | None = None,
        crop: Annotated[Fraction, Field(ge=0.1)] | None = None,
        channels: Literal[1, 3] | None = None,
        labels: Labelling = "auto",
        classes: Count | None = None,
        test_share: TestFraction | None = None,
        label_file: str | None = None,
        label_column: str | None = None,
        class_names: str | None = None,
        first_label: Whole = 0,
        orientation: Literal["auto", "exif", "stored"] = "auto",
        bits: BitsOption = None,
        background: BackgroundOption = None,
        interpolation: Interpolation = "bilinear",
    ) -> None:
        if path.is_file():  # The user has named the file of labels, which lies beside the images.
            path, label_file = path.parent, path.name
        self._path = path
        file = _beside(path, label_file) if label_file and label_file != NO_TABLE else None
        layout = Layout(path, file, label_column, finds_tables=label_file != NO_TABLE)
        names = sorted(set().union(*layout.splits.values()))
        if class_names:
            labelled = listed_classes(names, _beside(path, class_names))
        else:
            is_numbered = first_label or (layout.has_label_file and any(map(_is_number, names)))
            labelled = label_classes(
                names, "numbers" if labels == "auto" and is_numbered else labels, first_label
            )
        layout.refuse_other_labels(labelled.label_of)
        if labelled.rule != "listed" and not (layout.has_label_file and labelled.rule == "numbers"):
            _check_classes_agree(layout.splits, path)
        found = {split: _labelled(files, labelled.label_of, path) for split, files in layout.splits.items()}
        # Every published result on ImageNet comes from its pixels as they are stored, without alpha.
        is_imagenet = labelled.rule in ("imagenet", "restricted") or imagenet_indices(names)
        decoder, warnings = choose_decoder(
            [file for split in found.values() for files in split.values() for file in files],
            size=size,
            crop=crop,
            channels=channels,
            upright=orientation == "exif" or (orientation == "auto" and not is_imagenet),
            bits=bits,
            background=background or ("ignore" if is_imagenet else None),
            interpolation=interpolation,
        )
        self._splits = {split: _images(files, labelled.label_of, decoder) for split, files in found.items()}
        if test_share:
            self._splits = _divided(self._splits, test_share, path)
        first = next(iter(self._splits.values()))
        if len(names) == 1 and labelled.warnings and not classes:
            raise InputError(
                f"The labels of {path.name} make 1 classes: every image is in {names[0]!r}. Give each class "
                "a folder, or put a labels.csv there, with rows such as cat_1.png,3. "
                f"{layout.unread}".rstrip()
            )
        self.info = describe(path.name, first, classes_found=labelled.classes, classes=classes)
        if named := labelled.names:
            self.info = self.info.model_copy(
                update={"class_names": tuple(named.get(label, "") for label in range(self.info.classes))}
            )
        self.reading = Reading(
            warnings=[*layout.warnings, *labelled.warnings, *(warnings or darkness(first))],
            hints=_hints(labelled),
            takes_classes=True,
            is_numbered_by_order=labelled.rule in ("sorted", "natural"),
            imagenet_indices=imagenet_indices(names) if labelled.rule == "sorted" else None,
            is_imagenet=len(names) == 1000 and bool(imagenet_indices(names)),
            unknown_order=labelled.unknown_order,
        )

    def load(self, split: str) -> Images:
        if split not in self._splits:
            raise InputError(
                f"{self._path} has no images to {split} on. Put class folders under {split}/ in it, "
                "or divide a single set of images with the option test_share."
            )
        return self._splits[split]


def _beside(folder: Path, written: str) -> Path:
    """A file that an option names is looked for in the folder, then next to it, then where the user is."""
    places = [user_path(written, base) for base in (folder, folder.parent, Path())]
    if file := next((place for place in places if place.is_file()), None):
        return file
    raise InputError(f"There is no file {places[0]}. Give its path from {folder}, or its whole path.")


def _is_number(name: str) -> bool:
    """Says whether it reads like 7, or like -1 and 0.5, which are then refused."""
    return whole_number(name) is not None or name.lstrip("-").replace(".", "", 1).isdecimal()


def _hints(labelled: ClassLabels) -> dict[int, str]:
    labels = labelled.label_of.values()
    if labelled.rule == "imagenet":
        hint = f"If the model knows only the data's {len(labels)} classes, add :labels=sorted to its path."
        return {len(labels): hint}
    return hints_for_counting_from_one(min(labels), max(labels)) if labelled.rule == "numbers" else {}


def _check_classes_agree(found: dict[str, Classes], root: Path) -> None:
    if len(found) == 2 and (strangers := sorted(found["test"].keys() - found["train"].keys())):
        raise InputError(
            f"In {root}, the test class {strangers[0]!r} has no folder among the training classes."
        )


def _labelled(classes: Classes, label_of: dict[str, int], root: Path) -> Classes:
    kept = {name: files for name, files in classes.items() if name in label_of}
    if not any(kept.values()):
        raise InputError(f"A split of {root} has no image of Restricted ImageNet's classes.")
    return kept


def _divided(splits: dict[str, Images], test_share: float, root: Path) -> dict[str, Images]:
    if len(splits) > 1:
        raise InputError(f"{root} has training and test images already. Leave test_share out.")
    (images,) = splits.values()
    train, test = hold_out(images, max(1, round(test_share * len(images))), seed=0)
    return {"train": train, "test": test}


def _images(classes: Classes, label_of: dict[str, int], decoder: Decoder) -> Images:
    """Makes one split's images. Classes take turns, so that the first few images stand for all."""
    paths = [path for files in classes.values() for path in files]
    labels = torch.tensor([label_of[name] for name, files in classes.items() for _ in files])
    return FileImages(paths, labels, decoder).subset(interleaved(labels))
