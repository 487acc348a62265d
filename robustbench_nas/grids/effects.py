"""Finding the keys that a user wrote, and that change nothing in any row that they apply to."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from robustbench_nas.grids.reading import Layer, flattened
from robustbench_nas.grids.schema import BLACK_BOX, Block
from robustbench_nas.models.building import names_a_genotype
from robustbench_nas.plugins.components import resolve
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import available
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.settings import CELL_SPACES
from robustbench_nas.training.settings import LoopSettings

LoneStage = Literal["search", "train", "audit"]

_ABOUT_EVALUATING = {
    "attacks",
    "ranking_attack",
    "see_through",
    "test_eps",
    "test_norm",
    "test_images",
    "test_batch_size",
    "stand_in",
    "averaged_passes",
    "target",
    "measurements",
    "certify",
    "sigma",
    "distances",
    "corruptions",
    "per_class",
    "compare_attacks",
    "keep_images",
    "transfer_from",
    "judge_epochs",
    "label",
    "seeds_per_search",
    "candidates",
}
_UNUSED_ALONE: dict[LoneStage, set[str]] = {
    "search": _ABOUT_EVALUATING
    | {"train", "defenses", "models", "recipe", "weights", "processes", "training_time"},
    "train": _ABOUT_EVALUATING | {"search", "strategies", "pretrained"},
    "audit": _ABOUT_EVALUATING | {"models", "weights", "pretrained", "processes", "training_time"},
}
_CALLED: dict[LoneStage, str] = {"search": "a search", "train": "a training", "audit": "an audit"}
_DESCRIBE_A_ROW = ("network", "defenses", "train", "candidates")


class IdleKey(NamedTuple):
    layer: int
    key: str
    reason: str

    @property
    def misleads(self) -> bool:
        """Whether the rows are something else than the key says, and not just without a use for it."""
        return self.key.partition(".")[0] in _DESCRIBE_A_ROW

    def __str__(self) -> str:
        return f"{self.key} would have no effect: {self.reason}"


class KeyEffects:
    def __init__(self, lone: LoneStage | None) -> None:
        self._lone = lone
        self._reasons: dict[tuple[int, int, str], str | None] = {}

    def note(self, block: Block, layers: Sequence[Sequence[Layer]]) -> None:
        """Notes which keys affect `block`. `layers` has each layer's parts that apply to it."""
        for number, parts in enumerate(layers):
            for part in parts:
                for key in flattened({key: part[key] for key in part if key in Block.model_fields}):
                    if self._reasons.get(place := (number, id(part), key), "") is not None:
                        self._reasons[place] = self._why_unused(block, key)

    def idle(self) -> Iterator[IdleKey]:
        return (IdleKey(layer, key, reason) for (layer, _, key), reason in self._reasons.items() if reason)

    def _why_unused(self, block: Block, whole_key: str) -> str | None:
        key, _, inner = whole_key.partition(".")
        if self._lone and key in _UNUSED_ALONE[self._lone]:
            return f"this is {_CALLED[self._lone]} alone. Leave it out."
        models = [block.aliases.models.get(name, name) for name in (*block.models, block.transfer_from)]
        space = PluginRef.parse(block.search.space).name
        finds_cells = block.strategies and space in (*CELL_SPACES, "darts")
        if key == "network" and not (finds_cells or any(map(names_a_genotype, models))):
            return (
                "it sizes searched cells and genotype files alone. Leave it out; a named model takes "
                "options, as in abanditnas-6:channels=8."
            )
        if key in ("defenses", "train", "training_time") and block.is_given and not block.has_black_box:
            return (
                "a model that comes with weights is evaluated as it is. Leave it out or, to train from those "
                "weights, give them as train.start_from."
            )
        if key == "candidates" and block.is_given:
            return "a model that comes with weights is not trained. Leave it out."
        if key == "train" and inner in block.candidates.train:
            return f"candidates.train.{inner} takes its place. Leave one out."
        if whole_key == "search.trials" and block.has_a_race:
            return None
        if key == "training_time" and block.has_a_length:
            return "train.epochs sets the length. Leave one out."
        if key in ("search", "seeds_per_search") and not block.strategies:
            return "nothing is searched. Leave it out, or add strategies."
        # An audit has several scorers, and asks this of each.
        if (
            key == "search"
            and self._lone != "audit"
            and (reason := why_no_search_uses(inner, space, block.search.scorer_name))
        ):
            return reason
        if key == "transfer_from" and not block.has_black_box:
            return f'no attack is black-box. Leave it out, or add one such as "pgd{BLACK_BOX}".'
        return None


def why_no_search_uses(key: str, space: str, scorer: str) -> str | None:
    scorer = PluginRef.parse(scorer).name
    sizes = () if space == "darts" else ("channels", "cells", "stem_stride")
    if key in ("ops", "nodes", "reductions", *sizes) and space not in CELL_SPACES:
        return "it describes the paper's cells. Leave it out; other spaces take options, as in darts:nodes=3."
    trains = key in ("defense", "check_steps", *LoopSettings.model_fields) and key != "held_out"
    if trains and scorer in available("scorers") and not open_scorer(resolve("scorers", scorer)).trains:
        return "this scorer trains nothing. Leave it out."
    return None
