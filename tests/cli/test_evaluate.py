import json

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image

from benchmarks import reference_models
from robustbench_nas.core.threat import ThreatModel
from tests.attacks.linear import best_margins, linear_problem
from tests.command import rbnas

FACTORY = """
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))
"""
MASKED = """
def masked():
    model = build()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    return model
"""
MODEL, X, Y = linear_problem(3)
ROBUST = best_margins(MODEL, X, Y, ThreatModel.parse(0.05)) <= 0


def run(*arguments):
    result = rbnas("evaluate", *arguments)
    return result.code, result.out, result.err


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """The command, on a user's own factory, checkpoint and images."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(FACTORY)
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in MODEL.state_dict().items()}}, "net.pt"
    )
    np.savez("[red]mine.npz", x=X.numpy(), y=Y.numpy())
    own = {"--weights": "net.pt", "--dataset": "[red]mine.npz", "--eps": "0.05"}

    def evaluate(*arguments, model="net.py:build"):
        return run(
            model, *(f"{flag}={value}" for flag, value in own.items() if flag not in arguments), *arguments
        )

    return evaluate


def test_json_is_alone_on_standard_output_and_holds_the_closed_form_verdict(evaluate):
    code, out, err = evaluate("--json")
    result = json.loads(out)
    assert (code, result["robust"], result["warnings"]) == (0, ROBUST.tolist(), [])
    assert result["attack_accuracy"] == {"cascade": result["robust_accuracy"]}
    assert result["robust_interval"][0] < int(ROBUST.sum()) / len(X) < result["robust_interval"][1]
    assert "building" in err


def test_the_text_gives_each_attack_and_each_warning(evaluate):
    _, out, _ = evaluate("--attack", "bim:steps=2,step=0.01", "--attack", "apgd-t:steps=5", "--limit", 20)
    assert "20 images of [red]mine.npz, linf eps 0.05" in out
    assert f"{ROBUST[:20].float().mean():.2%}  (worst case" in out
    assert "Warning (short-reach): bim:steps=2,step=0.01:" in out


@pytest.mark.parametrize(("threshold", "code"), [("0.99", 3), ("99", 3), ("99%", 3), ("1%", 0), ("10", 0)])
def test_fail_under_sets_the_exit_code_and_still_gives_the_result(evaluate, threshold, code):
    ended, out, _ = evaluate("--attack", "fgsm", "--json", "--fail-under", threshold)
    assert (ended, json.loads(out)["images"]) == (code, len(X))


@pytest.mark.parametrize(
    ("flags", "is_right"),
    [((), True), (("--no-see-through",), False), (("--stand-in", "net.py:build"), True)],
)
def test_see_through_can_be_turned_off_or_replaced(evaluate, tmp_path, flags, is_right):
    (tmp_path / "net.py").write_text(FACTORY + MASKED)
    _, out, _ = evaluate("--attack", "apgd-t:steps=5", "--json", *flags, model="net.py:masked")
    assert (json.loads(out)["robust"] == ROBUST.tolist()) == is_right
    assert ("seen-through" in out) == is_right


def test_mean_and_std_reach_the_model(evaluate):
    _, out, _ = evaluate("--attack", "fgsm", "--json", "--mean", "0.5", "--std", "1/4")
    expected = (MODEL((X - 0.5) * 4).argmax(1) == Y).float().mean()
    assert json.loads(out)["clean_accuracy"] == pytest.approx(expected)
    assert expected < 1


def test_saved_images_are_allowed_misclassified_and_readable_as_a_dataset(evaluate, tmp_path):
    evaluate("--attack", "apgd-t:steps=5", "--attack", "fgsm", "--save-images", "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["adversarial.npz", "examples.png"]
    with np.load("out/adversarial.npz") as saved, Image.open("out/examples.png") as picture:
        assert ThreatModel.parse(0.05).allows(torch.tensor(saved["images"]), X).all()
        assert saved["broken"].tolist() == (~ROBUST).tolist()
        assert picture.width > picture.height
    _, out, _ = evaluate("--dataset", "out/adversarial.npz", "--eps", "0", "--json")
    assert json.loads(out)["robust"] == ROBUST.tolist()


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (("--eps", "8"), "8/255"),
        (("--attack", "pdg"), "Unknown attack"),
        (("--fail-under", "high"), "0.8 or 80%"),
        (("--fail-under", "nan"), "0.8 or 80%"),
        (("--mean", "grey"), "0.49,0.48,0.45"),
        (("--weights", "missing.pt"), "missing.pt"),
        (("--save-images", "net.py"), "writable folder"),
    ],
)
def test_bad_input_exits_with_2_before_any_attack(evaluate, arguments, hint):
    code, out, err = evaluate(*arguments)
    assert (code, out) == (2, "")
    assert hint in err
    assert "Running" not in err


@pytest.mark.slow
def test_a_published_checkpoint_is_evaluated_in_one_command(data_dir):
    weights = data_dir / "checkpoints" / reference_models.CHECKPOINTS["fast"]
    options = (
        "--dataset",
        "mnist",
        "--eps",
        0.3,
        "--limit",
        1000,
        "--attack",
        "fgsm",
        "--data-dir",
        data_dir,
    )
    _, out, _ = run(f"{reference_models.__file__}:small_mnist", "--weights", weights, *options, "--json")
    assert json.loads(out)["robust_accuracy"] == 0.937


@pytest.mark.slow
def test_a_pretrained_timm_model_knows_the_imagenet_samples_classes(data_dir, monkeypatch):
    if not try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"):
        pytest.skip("needs resnet18.a1_in1k in the Hugging Face cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    options = ["--dataset", data_dir / "imagenet-sample", "--eps", "4/255", "--attack", "fgsm", "--json"]
    result = json.loads(run("timm:resnet18.a1_in1k", *options)[1])
    assert result["images"] == 47
    assert result["robust_accuracy"] < 0.3 < 0.7 < result["clean_accuracy"]
