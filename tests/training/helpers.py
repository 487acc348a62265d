from contextlib import contextmanager

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.plugins.components import resolve
from robustbench_nas.training.loop.checkpoints import Checkpoints
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.loop.final import train
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer

DIGITS = open_dataset(resolve_dataset("digits"), None)
IMAGES, THREAT, CPU = DIGITS.load("train"), ThreatModel.parse(0.1), torch.device("cpu")
QUICK = {"epochs": 3, "epoch_images": 128, "batch_size": 32, "held_out": 40, "check_steps": 1, "lr": 0.01}


def small_network(dropout=0.0):
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(288, 10))


def trained(
    folder,
    defense="pgd:steps=2",
    device="cpu",
    progress=lambda _: None,
    dropout=0.1,
    model=None,
    images=IMAGES,
    finer=1,
    **settings,
):
    model = model or small_network(dropout)
    result = train(
        model,
        Examples.of(images),
        resolve("defenses", defense),
        THREAT,
        TrainSettings(**QUICK | settings),
        seed=0,
        device=torch.device(device),
        checkpoints=Checkpoints(folder / "checkpoint.pt", interval=0),
        progress=progress,
        finer=finer,
    )
    return model, result.result


def trainer_of(defense="pgd:steps=2", model=None, device="cpu", threat=THREAT, **settings):
    settings = TrainSettings(**QUICK | settings)
    component, device = resolve("defenses", defense), torch.device(device)
    return Trainer(
        model or small_network(),
        Examples.of(IMAGES),
        component,
        threat,
        settings,
        epochs=settings.epochs,
        seed=0,
        device=device,
    )


@contextmanager
def after_each_step(note):
    """The attacker of a learned defense has an optimiser too, which maximises."""
    with register_optimizer_step_post_hook(lambda own, *_: None if own.defaults.get("maximize") else note()):
        yield


def stop(_):
    raise KeyboardInterrupt


def codes(result):
    return [warning.code for warning in result.warnings]
