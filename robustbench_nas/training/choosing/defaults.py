"""Choosing the settings that a user leaves out, from the network, the data and the threat model.

Each function gives the keys that it chose.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import Any

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.traits import UNEQUAL, DataTraits
from robustbench_nas.models.traits import NetworkTraits
from robustbench_nas.training.settings import LoopSettings, TrainSettings

Keys = dict[str, Any]

_EPOCHS, _FEWEST_EPOCHS, _MOST_EPOCHS = 30, 3, 100
_FEWEST_IMAGES, _MOST_IMAGES = 40_000, 1_500_000
_DEEP = 8  # With more layers than this and no norm, a network depends on the scale of its weights.
_USUAL_TRIALS = 50
_FEW_STEPS = 200
_ADAMS_RATE = 0.005


def is_large(threat: ThreatModel) -> bool:
    """Whether the ball is so wide that a network can learn to tell a training attack's images from others."""
    return threat.kind.is_large(threat.eps)


def attack_options(threat: ThreatModel, steps: int) -> Keys:
    """For each built-in defense that has such an option. Under a small eps, its authors' values are good."""
    if not is_large(threat):
        return {}
    # Noise and a step that are not projected back must together stay short of half the pixel range.
    noise_ratio = round(min(2.0, max(0.25, 0.4 / threat.eps - 1)), 2)
    # Steps that together cross the whole ball end in its corners, and a network learns to beat those alone.
    step = _rounded(threat.eps * min(1.4, max(0.25, 1.6 / steps)))
    return {"start": "mixed", "clip_start": False, "mode": "batch", "step": step, "noise_ratio": noise_ratio}


def for_data(written: LoopSettings, data: DataTraits) -> Keys:
    return _left_out(written, {"balance": data.imbalance > UNEQUAL})


def for_training(
    written: TrainSettings,
    data: DataTraits,
    network: NetworkTraits,
    threat: ThreatModel,
    *,
    in_grid: bool = False,
) -> Keys:
    held_out = written.held_out_images(data.images)
    available = data.images - held_out
    per_epoch = written.images_per_epoch(available)
    keys = _left_out(written, {"epochs": _epochs(per_epoch, network)})
    images = keys.get("epochs", written.epochs) * per_epoch
    keys |= _left_out(written, {"batch_size": _batch_size(images, data)})
    batch_size = keys.get("batch_size", written.batch_size)
    steps, passes = images / batch_size, images / available
    keys |= _optimizer(written, network, batch_size, steps) | for_data(written, data)
    rest = {
        "schedule": "linear",
        "warmup": 0.05,
        # A new network must first learn the classes. A trained one knows them, and has more to lose.
        "eps_warmup": 0.1 if network.is_trained else round(min(0.5, max(0.15, _FEW_STEPS / steps)), 2),
        "eps_scale": 1.0 if network.is_trained and not is_large(threat) else 1.15,
        "average": round(min(0.999, 1 - 30 / steps), 3) if steps >= 100 else 0.0,
        "flip": data.is_symmetric,
        # Crops cost a short training more than they gain.
        "pad": data.side // 8 if passes >= 25 and data.side >= 16 else data.side // 16 if passes >= 10 else 0,
        "held_out": held_out,
    }
    # A grid's column must mean its defense, while the user of a lone training wants a good model.
    rest |= {"keep": "best", "on_escape": "warn"} if in_grid else {"keep": "auto", "recover": True}
    if written.model_fields_set & {"milestones", "step_factor"}:
        rest["schedule"] = "step"
    keys |= _left_out(written, rest)
    if keys.get("average", written.average):
        keys |= _left_out(written, {"average_warmup": True})
    if keys.get("pad"):
        keys |= _left_out(written, {"pad_mode": "reflect"})
    return keys


def typical_of(compared: Sequence[TrainSettings]) -> TrainSettings:
    """Settings whose optimiser suits all that a sweep or candidates compare, so that they share one."""
    picks: dict[str, Callable[..., Any]] = {
        "lr": median_low,
        "batch_size": median_low,
        "weight_decay": max,
        "nesterov": max,
        "cycle_momentum": max,
    }
    written = [key for key in picks if key in compared[0].model_fields_set]
    return compared[0].model_copy(
        update={key: picks[key](getattr(one, key) for one in compared) for key in written}
    )


def for_shared_weights(written: LoopSettings, data: DataTraits) -> Keys:
    """A trial trains few ops for few steps, so they must learn quickly and meet eps slowly."""
    batch_size = _batch_size(_USUAL_TRIALS * written.images_per_epoch(data.images), data)
    keys: Keys = {"batch_size": batch_size, "eps_warmup": 0.5, "flip": data.is_symmetric}
    optimizer = _taking(written, "adam", _ADAMS_RATE)
    if optimizer == "adam":
        keys |= {"lr": _ADAMS_RATE, "weight_decay": 0.0}
    return _left_out(written, {"optimizer": optimizer} | keys) | for_data(written, data)


def _left_out(written: LoopSettings, keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if key not in written.model_fields_set}


def _epochs(per_epoch: int, network: NetworkTraits) -> int:
    images = min(max(_EPOCHS * per_epoch, _FEWEST_IMAGES), _MOST_IMAGES)
    epochs = min(images / per_epoch, _MOST_EPOCHS) / (3 if network.is_trained else 1)
    return max(_FEWEST_EPOCHS, round(epochs))


def _batch_size(images: int, data: DataTraits) -> int:
    """A short training needs its steps more than it needs exact gradients. Large images need the memory."""
    size = 32 if images < 48_000 else 64 if images < 200_000 else 128
    return min(size, 64) if data.side > 128 else size


def _optimizer(written: LoopSettings, network: NetworkTraits, batch_size: int, steps: float) -> Keys:
    is_deep = network.kernels + network.matrices > _DEEP
    suits_muon = (
        network.kernels >= max(1, network.matrices - 1)
        and network.has_plain_kernels
        and (network.has_norms or not is_deep)
    )
    # With Muon, Adam trains the other layers at an eighth of the rate, which must be lower if they are large.
    muon = 0.1 * math.sqrt(batch_size / 128) * (1 if network.kernel_fraction > 0.5 else 0.7)
    adam = min(0.01, 2 / math.sqrt(network.parameters)) / (2 if is_deep else 1)
    if network.is_trained:
        # Few steps must be long to buy any robustness. Many long ones would undo what the network knows.
        care = min(1, math.sqrt(_FEW_STEPS / steps))
        muon, adam = care * muon / 8, care * min(0.002, adam * (7 if suits_muon else 2))
    # Muon's kernels have no decay, so a user who wants some gets another optimiser.
    decays = "weight_decay" in written.model_fields_set and written.weight_decay
    takes_muon = suits_muon and not (network.is_trained or decays)
    optimizer = _taking(written, "muon", muon) if takes_muon else _taking(written, "adam", adam)
    keys: dict[str, Keys] = {
        "muon": {"lr": _rounded(muon), "momentum": 0.8, "clip": 0.0, "weight_decay": 0.0},
        "adam": {"lr": _rounded(adam), "weight_decay": 0.0},
        "sgd": {},
    }
    return _left_out(written, {"optimizer": optimizer} | keys[optimizer])


def _taking(written: LoopSettings, best: str, its_rate: float) -> str:
    """The user's optimiser; or else `best`, unless the user's keys are plainly meant for another."""
    if "optimizer" in written.model_fields_set:
        return written.optimizer
    if written.nesterov or written.cycle_momentum:
        return "sgd"
    if "lr" in written.model_fields_set:
        if written.lr <= _ADAMS_RATE:
            return "adam"
        if written.lr > 4 * its_rate:
            return "sgd"
    return best


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
