"""A training that fails goes back to its last good state, and one that ends useless is an error."""

import numpy as np
import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.core.results import Epoch
from robustbench_nas.training.loop import final
from robustbench_nas.training.loop.history import History
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation import amounts
from robustbench_nas.training.validation.diagnosis import overfitting
from robustbench_nas.training.validation.held_out import Answers, HeldOutCheck
from robustbench_nas.training.validation.review import Review, Reviewer, Robustness
from tests.command import rbnas
from tests.training.helpers import IMAGES, codes, trained

LEARNING = Answers(accuracy=0.9, class_mean=0.9, chance=0.1, is_constant=False)
SOUND, FOOLED = Review(LEARNING, Robustness(0.7, 0.6, 0.6)), Review(LEARNING, Robustness(0.9, 0.0, 0.0))
CONSTANT = Review(Answers(accuracy=0.1, class_mean=0.1, chance=0.1, is_constant=True), None)
KEYS = {"recover": True, "keep": "last", "held_out": 0, "epoch_images": 64, "average": 0.5}


@pytest.fixture
def reviews(monkeypatch):
    """The verdicts to come. Each epoch is reviewed, however short."""
    waiting = []
    monkeypatch.setattr(Reviewer, "review", lambda *_, **__: waiting.pop(0) if waiting else SOUND)
    monkeypatch.setattr(final, "FEWEST_IMAGES", 0)
    monkeypatch.setattr(amounts, "_FEWEST_IMAGES_BETWEEN", 1)
    return waiting


@pytest.fixture
def starts(monkeypatch):
    """For each epoch that is run: its number, the weights that it starts from, and the adjustment."""
    seen, run_epoch = [], Trainer.run_epoch

    def watched(trainer, epoch):
        seen.append((epoch + 1, trainer.model[0].weight.sum().item(), trainer.adjustment))
        return run_epoch(trainer, epoch)

    monkeypatch.setattr(Trainer, "run_epoch", watched)
    return seen


def test_a_fooled_training_repeats_its_epoch_from_the_same_weights_with_more_steps(tmp_path, reviews, starts):
    reviews += [SOUND, FOOLED, FOOLED]
    _, result = trained(tmp_path, "fgsm-rs", **KEYS)
    numbers, weights, adjustments = zip(*starts, strict=True)
    assert numbers == (1, 2, 2, 2, 3)
    assert weights[0] != weights[1] == weights[2] == weights[3]
    assert [adjustment.added_steps for adjustment in adjustments] == [0, 0, 3, 7, 7]
    assert codes(result) == ["training-recovered"] * 2
    assert len(result.epochs) == len((tmp_path / "curves.csv").read_text().splitlines()) - 1 == 3


def test_a_constant_network_starts_again_more_gently(tmp_path, reviews, starts):
    reviews += [CONSTANT]
    trained(tmp_path, "fgsm-rs", **KEYS)
    assert starts[1] == (1, starts[0][1], (0, 0.5, (0, 0.5)))


@pytest.mark.parametrize("stopped_after", [1, 2, 3])
def test_a_training_that_went_back_resumes_exactly(tmp_path, reviews, stopped_after):
    reviews += [SOUND, FOOLED]
    whole, expected = trained(tmp_path / "a", "rnn-adv:steps=1", **KEYS)
    reviews += [SOUND, FOOLED]
    calls = iter(range(1, 9))

    def stop(_):
        if next(calls) == stopped_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "b", "rnn-adv:steps=1", progress=stop, **KEYS)
    resumed, result = trained(tmp_path / "b", "rnn-adv:steps=1", **KEYS)
    assert result == expected
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_reviews_that_find_nothing_change_no_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(final, "FEWEST_IMAGES", 0)
    monkeypatch.setattr(amounts, "_FEWEST_IMAGES_BETWEEN", 1)
    keys = KEYS | {"optimizer": "adam", "epoch_images": 512, "epochs": 2}
    models = [
        trained(tmp_path / str(on), "rnn-adv:steps=2", **keys | {"recover": on})[0] for on in (False, True)
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.slow
def test_a_feeble_attack_is_found_out_and_the_stronger_one_gives_robustness():
    def robustness(recover):
        keys = {"train.epochs": 4, "train.recover": recover}
        defense = "pgd:steps=1,step=0.0001,start=uniform"
        with pytest.warns(UserWarning) as said:
            model = rb.train(
                "lenet:width=0.25", dataset="digits", eps=0.2, defense=defense, set=keys, progress=False
            )
        assert any("training-recovered" in str(one.message) for one in said) == recover
        return rb.evaluate(
            model, IMAGES.pixels[:200], IMAGES.labels[:200], eps=0.2, attacks=["pgd"]
        ).robust_accuracy

    assert robustness(True) > robustness(False) + 0.1


def command(folder, *flags):
    return rbnas("train", "lenet:width=0.1", "--eps=0.1", "--out", folder, *flags)


def test_a_training_that_stays_fooled_fails(tmp_path, reviews):
    reviews += [FOOLED] * 9
    done = command(tmp_path, "--dataset=digits", "--set=train.epochs=1", "--set=train.epoch_images=32")
    assert (done.code, done.out) == (1, "")


def row_of(tmp_path, **keys):
    grid = {"dataset": "digits", "eps": 0.1, "test_images": 20, "ranking_attack": "fgsm"}
    grid |= {"models": ["lenet:width=0.1"], "defenses": ["fgsm-rs"]}
    report = rb.bench(grid, out=tmp_path, set={"train.epochs": 2} | keys, workers=1, progress=False)
    return report.leaderboard[0].rows[0]


@pytest.mark.parametrize("keys", [{}, {"train.recover": True}])
@pytest.mark.slow
def test_a_grid_keeps_its_defense_and_shows_catastrophic_overfitting_as_a_result(tmp_path, reviews, keys):
    reviews += [FOOLED] * 9
    row = row_of(tmp_path, **keys)
    said = {warning.code: warning.message for warning in row.warnings}
    assert row.worst_case.mean is not None and "training-recovered" not in said
    assert said["training-check-fooled"].startswith("Catastrophic overfitting")


def test_a_grid_shows_a_model_that_only_guesses(tmp_path):
    row = row_of(tmp_path, **{"train.lr": 1e-12})
    assert row.clean.mean < 0.3 and "training-near-chance" in [warning.code for warning in row.warnings]


@pytest.mark.parametrize("held_out", [0, 140])
def test_a_training_that_ends_at_chance_fails_keeps_its_weights_and_is_not_run_again(tmp_path, held_out):
    flags = ["--dataset=digits", "--defense=standard", "--set=train.epochs=2", "--set=train.lr=1e-12"]
    flags += [f"--set=train.held_out={held_out}", "--set=train.recover=false"]
    assert [command(tmp_path, *flags).code for _ in range(2)] == [1, 1]
    (file,) = tmp_path.glob("stages/*/model.safetensors")
    assert file.with_name("log.txt").read_text().count("Epoch 2 of 2") == 1


def test_naming_the_commonest_class_is_no_success(tmp_path):
    labels = (np.arange(1400) % 20 == 0).astype(int)
    np.savez(tmp_path / "rare.npz", x_train=np.full((1400, 8, 8), 0.5, np.float32), y_train=labels)
    flags = ["--defense=standard", "--set=train.epochs=2", "--set=defaults=fixed"]
    assert command(tmp_path, "--dataset", tmp_path / "rare.npz", *flags).code == 1


def history_of(*robust, at_chance=()):
    epochs = [Epoch(loss=1, clean=0.9, robust=value) for value in robust]
    return History(True, epochs, list(at_chance))


def test_an_epoch_that_only_guesses_is_never_the_best():
    assert history_of(0.9, 0.4, 0.3, at_chance=[1]).best == 2


def test_the_last_epoch_is_kept_unless_the_best_leads_by_more_than_noise():
    assert [history_of(0.5, last).last_unless_worse(1000) for last in (0.48, 0.45)] == [2, 1]
    assert history_of(0.1, 0.5, at_chance=[2]).last_unless_worse(1000) == 1


@pytest.mark.parametrize("check", ["accuracy", "answers", "measures", "accuracy_by_mode"])
def test_a_check_that_fails_ends_no_training(tmp_path, monkeypatch, check):
    monkeypatch.setattr(HeldOutCheck, check, lambda *_, **__: 1 / 0)
    _, result = trained(tmp_path, "trades:steps=1", optimizer="adam")
    assert len(result.epochs) == 3
    assert "training-unchecked" in codes(result)


def test_a_model_that_cannot_be_loaded_again_fails_before_its_first_epoch():
    class Unsaved(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(8, 8), nn.Flatten(), nn.Linear(64, 10))
            self.shift = torch.randn(10)

        def forward(self, x):
            return super().forward(x) + self.shift

    starts_of_epochs = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="saved model"):
        patch.setattr(
            Trainer, "run_epoch", lambda trainer, _: starts_of_epochs.append(trainer.batches.images) or 1.0
        )
        rb.train(Unsaved, dataset="digits", eps=0.1, progress=False)
    assert not starts_of_epochs


def test_a_training_that_diverges_goes_back_with_half_the_rate(tmp_path, reviews, monkeypatch):
    run_epoch = Trainer.run_epoch

    def diverging(trainer, epoch):
        if epoch == 1 and trainer.adjustment.lr_factor == 1:
            trainer.model[0].weight.data.fill_(torch.nan)
        return run_epoch(trainer, epoch)

    monkeypatch.setattr(Trainer, "run_epoch", diverging)
    model, result = trained(tmp_path, "fgsm-rs", **KEYS)
    assert (codes(result), len(result.epochs)) == (["training-recovered"], 3)
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize(
    ("eps", "own", "strong", "is_fooled"),
    [(0.3, 0.7, 0.15, True), (0.3, 0.85, 0.65, False), (0.01, 0.7, 0.15, False), (0.01, 0.88, 0.0, True)],
)
def test_what_counts_as_fooled(eps, own, strong, is_fooled):
    review = Review(LEARNING, Robustness(own, strong, strong))
    assert bool(overfitting(review, rb.ThreatModel.parse(eps))) == is_fooled


@pytest.mark.parametrize(
    ("strong", "went_back"),
    [([0.4, 0.6, 0.8], False), ([0.6, 0.5], True), ([0.8, 0.75, 0.72], False), ([0.4, 0.5, 0.6], True)],
)
def test_a_gap_passes_only_while_it_closes_and_has_time_to(tmp_path, reviews, strong, went_back):
    reviews += [Review(LEARNING, Robustness(0.9, 0.9, accuracy)) for accuracy in strong]
    assert ("training-recovered" in codes(trained(tmp_path, "fgsm-rs", epochs=3, **KEYS)[1])) == went_back
