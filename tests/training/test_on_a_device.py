"""What a step asks of a GPU, counted on the simulated one."""

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from robustbench_nas.core.errors import DeviceError
from robustbench_nas.searching.settings import SearchSettings
from tests.device.faults import wrong_kernel
from tests.device.simulated import simulated
from tests.search.shared import shared_search
from tests.training.helpers import after_each_step, small_network, trained, trainer_of

# Eleven images make three batches of 4.
SHORT = {"epoch_images": 11, "batch_size": 4, "held_out": 4, "pad": 1, "flip": True, "cutout": 2}
FULL = {"mixup": 1, "cutmix": 1, "label_smoothing": 0.1, "awp": 0.01, "awp_from": 0, "average": 0.9}


def searched(folder, **settings):
    size = {"cells": 1, "nodes": 1, "reductions": (), "channels": 2, "trials": 1}
    return shared_search(
        folder, "random", SearchSettings(**SHORT | size | settings), torch.device("cuda"), interval=2
    )


def assert_steps_stay_on_the_device(run):
    """From the end of the first step to that of the last, so the making of batches counts too."""
    counts, sizes = [], set()

    def note():
        counts.append(device.copies + device.waits + device.host_draws)
        device.reset()

    def see(layer, given):
        if len(counts) in (1, 2) and isinstance(layer, nn.Conv2d):
            sizes.add((len(given[0]), torch.backends.cudnn.benchmark))

    with simulated() as device, after_each_step(note), register_module_forward_pre_hook(see):
        run()
    assert counts[1:] == [{}] * 2
    assert sizes == {(4, True)}
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("defense", "settings"),
    [
        ("pgd:steps=7", {}),
        ("fgsm-rs", {"optimizer": "adam"}),
        ("trades:steps=2", {}),
        ("rnn-adv:steps=2", {}),
        ("mart:steps=1", FULL),
    ],
)
def test_a_training_step_has_one_shape_and_no_copy_draw_or_wait(tmp_path, defense, settings):
    assert_steps_stay_on_the_device(lambda: trained(tmp_path, defense, "cuda", epochs=1, **SHORT, **settings))


def test_so_has_a_search_step(tmp_path):
    assert_steps_stay_on_the_device(lambda: searched(tmp_path, ops=("gabor", "denoise")))


def test_an_epochs_copies_and_draws_do_not_grow_with_its_steps():
    def counted(images):
        with simulated() as device:
            trainer = trainer_of("standard", device="cuda", **SHORT | {"epoch_images": images})
            device.reset()
            trainer.run_epoch(0)
            return device.copies.total(), device.host_draws.total(), device.waits.total()

    assert counted(4) == counted(12)


@pytest.mark.parametrize(
    ("images", "batch_size", "size"), [(1400, 128, 128), (11, 4, 4), (5, 2, 3), (3, 9, 3)]
)
def test_batches_are_equal_and_cover_every_image(images, batch_size, size):
    ids = [batch.ids for batch, _ in trainer_of(epoch_images=images, batch_size=batch_size).batches.epoch(0)]
    assert set(map(len, ids)) == {size}
    assert len(torch.cat(ids).unique()) == images


def test_a_training_stops_on_a_device_that_computes_wrongly(tmp_path):
    with simulated(faults=[wrong_kernel("convolution_backward")]), pytest.raises(DeviceError):
        trained(tmp_path, device="cuda")


@pytest.mark.parametrize("ops", [("skip", "max3"), ("max3", "skip")])
def test_a_search_checks_every_op_before_its_first_trial(tmp_path, ops):
    with simulated(faults=[wrong_kernel("max_pool2d_with_indices_backward")]), pytest.raises(DeviceError):
        searched(tmp_path, ops=ops)


@pytest.mark.parametrize("fused", [False, True])
def test_fused_decides_which_kernel_updates_the_weights(fused):
    with simulated() as device:
        trainer_of("standard", device="cuda", optimizer="adam", fused=fused, **SHORT).run_epoch(0)
    assert device.launches["_fused_adam_"] == (3 if fused else 0)


def test_the_autotuner_is_off_while_an_attack_may_change_its_batches(tmp_path):
    tuned, model = set(), small_network()
    model.register_forward_pre_hook(
        lambda _, given: tuned.add((len(given[0]), torch.backends.cudnn.benchmark))
    )
    with simulated():
        trained(tmp_path, "fgsm-rs", "cuda", model=model, epochs=1, epoch_images=640, optimizer="adam")
    assert {size for size, is_tuned in tuned if is_tuned} == {32, 20, 16} < {size for size, _ in tuned}


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_compile_decides_whether_the_steps_run_a_compiled_graph(tmp_path, compiled):
    modes, model = [], nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def backend(graph, _):
        return lambda *inputs: modes.append(model.training) or graph(*inputs)

    with torch.compiler.set_stance(force_backend=backend):
        trained(tmp_path, "standard", model=model, epochs=1, compile=compiled)
    assert sum(modes) == (4 if compiled else 0)
