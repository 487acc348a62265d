"""What reports need to know of the images that a model is tested on."""

from robustbench_nas.core.component import Component
from robustbench_nas.core.manifest import ImageSet
from robustbench_nas.core.values import digest
from robustbench_nas.data.datasets import CheckedDataset
from robustbench_nas.data.files import FileImages
from robustbench_nas.data.images import Images
from robustbench_nas.data.traits import UNEQUAL

_CIFAR = ("cifar10", "cifar100")
_IMAGENET_NAMES = "5fbbb36ece3b48ce"
"""The digest of the sorted names of RobustBench's 5,000 images of ImageNet, without their suffixes."""


def describe_test_images(component: Component, dataset: CheckedDataset, used: int) -> ImageSet:
    """Describes the first `used` images. Classes are counted in all, since a few differ by chance."""
    images = dataset.load("test")
    sizes = images.labels.bincount()
    leaderboard = (
        component.name if component.name in _CIFAR else "imagenet" if dataset.reading.is_imagenet else None
    )
    return ImageSet(
        class_names=dataset.info.class_names or (),
        is_unequal=bool(sizes.max() > UNEQUAL * sizes[sizes > 0].min()) and leaderboard is None,
        leaderboard=leaderboard,
        is_official=used == len(images)
        and (leaderboard in _CIFAR or (bool(leaderboard) and _has_their_names(images))),
    )


def _has_their_names(images: Images) -> bool:
    return (
        isinstance(images, FileImages)
        and digest(sorted(path.stem for path in images.paths)) == _IMAGENET_NAMES
    )
