"""Which image of a folder a name in a text file means."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path

SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
ALL_SPLIT_NAMES = {*SPLIT_NAMES["train"], *SPLIT_NAMES["test"]}


class ImageNames:
    """Finds an image by as much of its path as a file gives, with or without its suffix.

    A path that names another split, subfolder or file means another image. Any other folder in it is passed
    over, since it may be a class, or lie on another machine.
    """

    def __init__(self, images: Sequence[Path], folder: Path, starts: Iterable[Path] = ()) -> None:
        """The `images` are those below `folder`. A relative path may begin in any of `starts`."""
        self.images, self._folder, self._starts = images, folder, set(starts)
        self._by_depth: dict[int, dict[tuple[str, ...], list[Path]]] = {}

    def matches(self, text: str) -> list[Path]:
        parts = _parts_of(text)
        found = self._ending_in(1).get((parts[-1],), [])
        for depth in range(2, len(parts) + 1):
            if len(found) < 2:
                break
            found = self._ending_in(depth).get(tuple(parts[-depth:]), [])
        return [image for image in found if len(parts) == 1 or self._may_lead_to(image, parts[:-1])]

    def find(self, text: str) -> Path | None:
        return found[0] if len(found := self.matches(text)) == 1 else None

    def alone(self, line: str) -> list[Path]:
        """The images that a whole line can mean. Each delimiter in it must belong to the image's path."""

        def is_one_cell(image: Path) -> bool:
            pairs = zip(reversed(_parts_of(line)), chain(reversed(image.parts), repeat("")), strict=False)
            return all(part in (own, image.stem) or not re.search(r"[\t;,| ]", part) for part, own in pairs)

        return list(filter(is_one_cell, self.matches(line)))

    def count(self, cells: Iterable[str]) -> tuple[int, int]:
        """Counts the images that `cells` name with their suffix, and those that they name at all."""
        found = {image: cell for cell in cells if (image := self.find(cell))}
        return sum(cell.endswith(image.name) for image, cell in found.items()), len(found)

    def is_of_another_split(self, row: Sequence[str]) -> bool:
        paths = [cell for cell in row if len(_parts_of(cell)) > 1]
        is_other = any(_are_other_splits(_parts_of(path)[:-1], self._folder.parts) for path in paths)
        return is_other and not any(map(self.matches, paths))

    def _may_lead_to(self, image: Path, folders: list[str]) -> bool:
        if image.parts[-1 - len(folders) : -1] == tuple(folders):
            return True
        # What stands before the folder's own name says where the dataset once lay.
        first = max((place for place, name in enumerate(folders) if name == self._folder.name), default=0)
        strangers = [
            name for name in folders[first:] if name not in image.parts[len(self._folder.parts) : -1]
        ]
        if _are_other_splits(strangers, self._folder.parts) or self._subfolders.intersection(strangers):
            return False
        return not any(_is_another(start.joinpath(*folders, image.name), image) for start in self._starts)

    @cached_property
    def _subfolders(self) -> set[str]:
        depth = len(self._folder.parts)
        return {name for image in self.images for name in image.parts[depth:-1]} - {self._folder.name}

    def _ending_in(self, depth: int) -> dict[tuple[str, ...], list[Path]]:
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict[tuple[str, ...], list[Path]](list)
            for image in self.images:
                for name in (image.name, image.stem):
                    index[(*image.parts[-depth:-1], name)].append(image)
        return self._by_depth[depth]


def _parts_of(text: str) -> list[str]:
    return text.replace("\\", "/").split("/")


def _is_another(file: Path, image: Path) -> bool:
    with suppress(OSError, ValueError):
        return not file.samefile(image)
    return False


def _are_other_splits(*paths: Sequence[str]) -> bool:
    """By the innermost split of each. Three letters tell splits apart, and equate val with validation."""
    splits = [[name[:3] for name in map(str.lower, path) if name in ALL_SPLIT_NAMES] for path in paths]
    return len({names[-1] for names in splits if names}) > 1
