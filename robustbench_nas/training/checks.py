"""What a training measures of its network. The leader orders a check, and each process takes some images."""

import traceback
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from robustbench_nas.data.images import Images
from robustbench_nas.runtime.team import ElsewhereError
from robustbench_nas.training.held_out import Answers
from robustbench_nas.training.review import Review, Reviewer
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer

_FEWEST_REVIEWED = 100  # Fewer held-out images could mislead a review, so it then reads training images.
Found = TypeVar("Found")


class Checks:
    """They judge the weights that the trainer's model has now. All but `review` need held-out images."""

    def __init__(
        self, trainer: Trainer, images: Images, held: Images | None, settings: TrainSettings
    ) -> None:
        self._trainer, self._settings = trainer, settings
        if held is not None:
            self._check = trainer.check_on(held, balanced=settings.balance)
        self._reviewed = held if held is not None and len(held) >= _FEWEST_REVIEWED else images

    def lead(self, check: Callable[..., Found], *arguments: int) -> Found:
        """Make one of these checks with the team."""
        self._trainer.team.tell({"check": check.__name__, "arguments": arguments})
        with self._trainer.team.together():
            return check(*arguments)

    def follow(self, order: dict[str, Any]) -> None:
        """The leader learns of an error here, and warns of it."""
        try:
            with self._trainer.team.together():
                getattr(self, order["check"])(*order["arguments"])
        except ElsewhereError:
            pass
        except Exception:
            traceback.print_exc()

    def answers(self) -> Answers:
        return self._check.answers(self._trainer.network)

    def robust(self) -> float:
        steps, is_thorough = self._settings.check_steps, self._settings.check == "thorough"
        return self._check.accuracy(self._trainer.network, pgd_steps=steps, small_steps=is_thorough)

    def loss(self) -> float:
        return self._check.measures(self._trainer.network, pgd_steps=self._settings.check_steps).loss

    def by_mode(self) -> tuple[float, float]:
        return self._check.accuracy_by_mode(self._trainer.network, pgd_steps=self._settings.check_steps)

    def review(self, thorough: bool) -> Review:
        return self._reviewer.review(self._trainer.network, thorough=thorough)

    @cached_property
    def _reviewer(self) -> Reviewer:
        return Reviewer(self._trainer, self._reviewed)
