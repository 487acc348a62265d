from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import TensorImages
from robustbench_nas.plugins.objects import named
from robustbench_nas.training.loop.batches import even_batches
from robustbench_nas.training.settings import LoopSettings
from robustbench_nas.training.step.weight_perturbation import worsened
from robustbench_nas.training.validation.held_out import HeldOutCheck
from tests.training.helpers import after_each_step, small_network, stop, trained, trainer_of


def assert_same(first, second):
    assert first[1] == second[1]
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"defense": "rnn-trades:steps=2", "optimizer": "adam", "schedule": "linear", "eps_warmup": 0.5},
        {"defense": "fgsm-rs", "pad": 1, "flip": True, "cutout": 2},
        {"defense": "l2lda:steps=2,width=2", "average": 0.9, "awp": 0.01},
    ],
)
def test_an_interrupted_training_resumes_bit_for_bit(tmp_path, settings):
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "a", progress=stop, **settings)
    shares = []
    resumed = trained(tmp_path / "a", progress=shares.append, **settings)
    assert shares == [2 / 3, 1]
    assert_same(resumed, trained(tmp_path / "b", **settings))


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:9000] + bytes(99) + b[9099:]]
)
def test_a_damaged_checkpoint_is_never_resumed_from(tmp_path, damage):
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "a", progress=stop)
    file = tmp_path / "a" / "checkpoint.pt"
    file.write_bytes(damage(file.read_bytes()))
    assert_same(trained(tmp_path / "a"), trained(tmp_path / "b"))


def test_divergence_is_an_error_and_learning_nothing_a_warning(tmp_path):
    with pytest.raises(DivergedError, match="epoch 1"):
        trained(tmp_path / "a", lr=1e30, clip=0)
    assert [warning.code for warning in trained(tmp_path / "b", lr=1e-9)[1].warnings] == [
        "training-near-chance"
    ]


def test_the_cosine_schedule_is_torchs_and_one_cycle_peaks_once():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.025)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(10):
        assert LoopSettings().learning_rate(step / 10) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    cycle = LoopSettings(schedule="linear", warmup=0.3, lr=1, eps_warmup=0.3)
    assert [cycle.learning_rate(done) for done in (0, 0.15, 0.3, 0.65, 1)] == pytest.approx(
        [0, 0.5, 1, 0.5, 0]
    )
    assert [cycle.eps_fraction(done) for done in (0, 0.15, 0.9)] == [0, 0.5, 1]


@given(st.integers(2, 500), st.integers(2, 100))
def test_batches_cover_every_image_and_none_is_alone(images, batch_size):
    batches = even_batches(torch.arange(images), batch_size)
    assert torch.cat(batches).tolist() == list(range(images))
    assert all(2 <= len(batch) <= max(batch_size, 3) for batch in batches)


@pytest.mark.parametrize(
    ("device", "switch", "tolerance"),
    [
        ("cpu", {"precision": "bf16"}, 0.05),
        pytest.param("cuda", {"precision": "bf16"}, 0.05, marks=pytest.mark.cuda),
        pytest.param("cuda", {"fused": True}, 0.005, marks=pytest.mark.cuda),
        pytest.param("cuda", {"compile": True}, 0.005, marks=pytest.mark.cuda),
    ],
)
def test_a_speed_switch_trains_like_the_plain_path(tmp_path, device, switch, tolerance):
    plain = trained(tmp_path / "a", device=device, dropout=0)[1]
    quick = trained(tmp_path / "b", device=device, dropout=0, **switch)[1]
    assert plain.epochs[-1].loss < plain.epochs[0].loss
    assert [e.loss for e in quick.epochs] == pytest.approx([e.loss for e in plain.epochs], rel=tolerance)


def test_bf16_trains_in_bf16_and_checks_in_float32(tmp_path):
    seen = set()

    def watch(module, _, output):
        if isinstance(module, nn.Conv2d):
            seen.add((module.training, output.dtype))

    with nn.modules.module.register_module_forward_hook(watch):
        trained(tmp_path, "standard", precision="bf16")
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}


def test_the_kept_weights_are_the_moving_average_of_every_step(tmp_path):
    model, steps = small_network(), []
    with after_each_step(lambda: steps.append(model[0].weight.detach().clone())):
        trained(tmp_path, model=model, average=0.75, keep="last")
    assert len(steps) == 12
    torch.testing.assert_close(model[0].weight, reduce(lambda old, new: 0.75 * old + 0.25 * new, steps))


def test_weight_perturbation_moves_each_layer_uphill_by_its_share_and_back():
    layer, x = nn.Linear(3, 1), torch.tensor([3.0, 0, -4])
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    layer(x).sum().backward()
    with worsened([*layer.parameters(), nn.Parameter(torch.ones(2, 2))], 0.1):
        torch.testing.assert_close(layer.weight.detach(), weight + 0.1 * weight.norm() * x / 5)
        assert torch.equal(layer.bias, bias)
    assert torch.equal(layer.weight, weight)


def test_weight_perturbation_trains_on_a_higher_loss(tmp_path):
    plain, perturbed = (trained(tmp_path / str(awp), "standard", awp=awp, dropout=0)[1] for awp in (0, 0.05))
    assert plain.epochs[0].loss + 0.1 < perturbed.epochs[0].loss > perturbed.epochs[-1].loss


def test_gradients_that_a_defenses_attack_leaves_behind_stay_out_of_the_update(tmp_path, install_plugin):
    source = """
from torch.nn.functional import cross_entropy
def make(*, untidy: bool):
    def loss(model, x, y, *_):
        extra = cross_entropy(model(1 - x), y)
        if untidy:
            extra.backward()
        return cross_entropy(model(x), y)
    return loss
"""
    install_plugin("untidy", source, defenses={"mine": "make"})
    assert_same(*(trained(tmp_path / flag, f"mine:untidy={flag}") for flag in ("true", "false")))


def test_chance_is_the_share_of_the_commonest_class():
    images = TensorImages(torch.zeros(10, 1, 2, 2), torch.tensor([0] * 6 + [1, 2, 3, 4]))
    check = HeldOutCheck(images, ThreatModel.parse(0.1), batch_size=4, seed=0, device=torch.device("cpu"))
    assert [check.near_chance(accuracy) for accuracy in (0.6, 0.7)] == [True, False]


def test_eps_scale_widens_the_training_attack_after_the_warm_up_too():
    budgets = []

    def recording(model, x, y, threat, generator):
        budgets.append(threat.eps)
        return nn.functional.cross_entropy(model(x), y)

    trainer_of(named("defenses", recording), eps_scale=1.5, eps_warmup=0.5, epochs=1).run_epoch(0)
    assert {type(eps) for eps in budgets} == {float}
    assert budgets == pytest.approx([0.0375, 0.1125, 0.15, 0.15])
