"""What planning reads of the user's data and networks. Each is read once."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import CheckedDataset, Split, any_test_images, load_split, open_dataset
from robustbench_nas.data.images import Images
from robustbench_nas.data.overlap import rows_not_in
from robustbench_nas.data.traits import DataTraits, data_traits
from robustbench_nas.evaluation.measurements.protocol import Job, open_measurement
from robustbench_nas.planning.rows.networks import Examined, Network
from robustbench_nas.stages.specs import DataRef

Found = TypeVar("Found")
log = logging.getLogger("robustbench_nas")


class Inputs:
    def __init__(self, data_dir: Path | None, *, is_tested: bool = True) -> None:
        """`is_tested` is false for a lone search or training, whose dataset needs no test images."""
        self.data_dir, self.is_tested = data_dir, is_tested
        self._known: dict[Hashable, Any] = {}

    def dataset(self, component: Component) -> CheckedDataset:
        return self._once(lambda: open_dataset(component, self.data_dir, afresh=True), "dataset", component)

    def test_images(self, dataset: Component, limit: int | None) -> DataRef:
        split: Split = "test" if self.is_tested else "train"

        def read() -> DataRef:
            images = load_split(self.dataset(dataset), split, limit)
            size = None if limit is None else len(images)
            return DataRef(dataset=dataset, split=split, limit=size, fingerprint=images.fingerprint())

        return self._once(read, "test", dataset, limit)

    def training_images(self, dataset: Component) -> tuple[DataRef, Images]:
        """A training image that is a test image too is left out."""
        return self._once(lambda: self._without_test_images(dataset), "train", dataset)

    def traits(self, dataset: Component) -> DataTraits:
        return self._once(lambda: data_traits(self.training_images(dataset)[1]), "traits", dataset)

    def fingerprint(self, measurement: Component, dataset: Component) -> str:
        job = Job(dataset, self.dataset(dataset).info)
        return self._once(lambda: open_measurement(measurement).fingerprint(job), measurement, dataset)

    def examined(self, network: Network, dataset: Component) -> Examined:
        images = self.training_images(dataset)[1]
        return self._once(lambda: _tolerantly(lambda: network.examine(images), Examined()), network, dataset)

    def is_masked(
        self, network: Network, dataset: Component, defense: Component, threat: ThreatModel
    ) -> bool:
        fine_tuning, images = self.examined(network, dataset).fine_tuning, self.training_images(dataset)[1]
        probe = partial(network.is_masked, fine_tuning, defense, images, threat)
        return self._once(lambda: _tolerantly(probe, False), network, dataset, defense, threat)

    def _once(self, read: Callable[[], Found], *key: object) -> Found:
        # A plugin's `repr` leaves out the files that it uses, which follow from the rest within one plan.
        if (name := repr(key)) not in self._known:
            self._known[name] = read()
        return self._known[name]

    def _without_test_images(self, component: Component) -> tuple[DataRef, Images]:
        dataset = self.dataset(component)
        images, name = load_split(dataset, "train", None), dataset.info.name
        test = any_test_images(dataset)
        rows = range(len(images)) if test is None else rows_not_in(test, images)
        leaked, all_leaked = len(images) - len(rows), f"Every training image of {name} is a test image too"
        if not len(rows) and self.is_tested:
            raise InputError(
                f"{all_leaked}, so its test results would mean nothing. Give it other test images."
            )
        if not len(rows):
            log.warning("%s. Evaluate the model on other images.", all_leaked)
        elif leaked and not isinstance(rows, range):
            log.warning(
                "%d training images of %s are test images too. They are left out of the training.",
                leaked,
                name,
            )
            images = images.subset(rows)
        return DataRef(
            dataset=component,
            split="train",
            fingerprint=images.fingerprint(),
            without_test_images=bool(leaked and len(rows)),
        ), images


def _tolerantly(look: Callable[[], Found], otherwise: Found) -> Found:
    try:
        return look()
    except InputError:
        raise
    except (Exception, SystemExit):  # A broken plugin fails its own stages, and not the whole plan.
        return otherwise
