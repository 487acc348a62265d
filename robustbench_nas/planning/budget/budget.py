"""A run's time budget, and what it has been turned into. Each choice is made once, and stored."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from robustbench_nas.grids.grid import Grid
from robustbench_nas.grids.schema import Block
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.stages.kinds.training import TrainSpec
from robustbench_nas.store.run_folder import RunFolder, read_choices
from robustbench_nas.training.choosing.defaults import Keys

Found = TypeVar("Found")
_START_AND_END = 6.0  # So many seconds go to importing torch and to writing the report.
_FIRST_GUESS, _FEWEST_IMAGES, _REFINEMENTS = 20_000, 256, 3
_MOST_EPOCHS = 2000  # With very few images, a training ends early.
_FEWEST_TRIALS, _TRAINED_FOR_EACH_JUDGED = 6, 12


class Budget:
    """Only a run that starts stores anything, so a dry run binds no later one."""

    def __init__(self, grid: Grid, run: RunFolder, yardstick: Yardstick, workers: int) -> None:
        self.yardstick, self.workers, self._run = yardstick, workers, run
        self._file = run.budget_file(grid.digest) if grid.time_budget else run.lengths_file
        self.seconds, self._unit = grid.time_budget or 0, grid.shortest_training
        """That of the whole run, or 0 if only some trainings have a time."""
        self._stored = read_choices(self._file)
        self.is_new = not self._stored
        self._start = time.monotonic() - self._stored.get("spent", 0) - _START_AND_END
        self.is_draft = False
        """Whether trainings have a length only so that the rest can be counted."""
        self.search_seconds = self.typical_seconds = self.training_seconds = self._unit or self.seconds
        """The time of each search or race, and that of each training: roughly, and then as it is known."""
        self.test_images: int | None = None
        self.open_stages: set[str] = set()
        """The stages that take `training_seconds`."""
        self.waits_for: dict[str, None] = {}
        """The searches and candidates whose results the plan must know before it is final."""

    @property
    def left(self) -> float:
        """Time that was spent on stages that a kill cut short does not count."""
        return self.seconds - (time.monotonic() - self._start)

    def weight(self, block: Block) -> float:
        """Returns how many times `training_seconds` each of the block's trainings takes."""
        return block.training_time / self._unit if block.training_time and self._unit else 1

    def known(self, name: str) -> Any:
        return self._stored.get(name)

    def once(self, name: str, choose: Callable[[], Found]) -> Found:
        if name not in self._stored:
            self._stored[name] = choose()
        return self._stored[name]

    def save(self) -> None:
        self.is_new, spent = False, {"format": 1, "spent": self.seconds - self.left}
        self._run.add_choices(self._file, self._stored | spent)

    def length(
        self, training: Callable[[Keys], TrainSpec], available: int, block: Block, seconds: float | None
    ) -> Keys:
        """Returns the keys with which `training` takes `seconds`, or by default the time of its `block`."""

        def keys_for(images: float) -> Keys:
            if own := training({}).settings.epoch_images:
                return {"epochs": max(1, round(images / min(own, available)))}
            epochs = math.ceil(images / available)
            return {"epochs": epochs, "epoch_images": int(images / epochs)}

        def fitted() -> Keys:
            images = float(_FIRST_GUESS)
            for _ in range(_REFINEMENTS):
                # A broken plugin has no time, and fails its own stage.
                if math.isnan(taken := self.yardstick.seconds(training(keys_for(images)))):
                    break
                images = max(_FEWEST_IMAGES, min(images * wanted / taken, _MOST_EPOCHS * available))
            return keys_for(images)

        wanted = seconds or self.training_seconds * self.weight(block)
        if self.is_draft and seconds is None:
            return fitted()
        return self.once(f"{training({}).key} in {wanted:.1f} s", fitted)

    def search_length(self, search: Callable[[Keys], SearchSpec], trials: int, images: int) -> Keys:
        """Scales the number of trials and their length alike, from `trials` of so many `images`."""

        def fitted() -> Keys:
            ratio = self.search_seconds / self.yardstick.seconds(search({}))
            if math.isnan(ratio):
                return {}
            count, size = max(_FEWEST_TRIALS, round(trials * math.sqrt(ratio))), float(images)
            for _ in range(_REFINEMENTS + 1):
                keys = {"trials": count, "epoch_images": int(size)}
                if size < images:
                    keys["held_out"] = max(32, int(size / _TRAINED_FOR_EACH_JUDGED))
                ratio = self.search_seconds / self.yardstick.seconds(search(keys))
                size = max(_FEWEST_IMAGES, size * ratio)
            # A user's keys may have fixed the length, and then the number must make up for it.
            return keys | {"trials": max(2, round(count * ratio))}

        return self.once(search({}).key, fitted)
