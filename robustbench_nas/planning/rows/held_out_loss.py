"""A table may show held-out losses only if they were measured alike."""

from collections.abc import Sequence

from robustbench_nas.core.errors import InputError
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.resolving.names import ResolvedBlock
from robustbench_nas.training.validation.amounts import checked_images


def check_losses_compare(blocks: Sequence[ResolvedBlock], data: Inputs) -> None:
    """A training measures its loss under its own threat and check, whatever heading its row stands under."""
    checks: dict[tuple[str, str], tuple[int, int]] = {}
    for resolved in blocks:
        train = resolved.block.train
        if resolved.block.is_given or train.held_out == 0:
            continue
        if resolved.threat != resolved.test_threat:
            raise InputError(
                f"show_loss would put a loss at {resolved.threat} beside accuracies at "
                f"{resolved.test_threat}. Leave it out, or judge at the training's threat."
            )
        held_out = train.held_out_images(images := len(data.training_images(resolved.dataset)[1]))
        pool = images if train.balance else images - held_out
        check = checked_images(train, held_out, train.images_per_epoch(pool)), train.check_steps
        if checks.setdefault((resolved.dataset.model_dump_json(), str(resolved.threat)), check) != check:
            raise InputError(
                "show_loss needs one train.held_out and one train.check_steps for the rows that it compares. "
                'Set both for the whole table, and leave train.keep = "auto" out.'
            )
