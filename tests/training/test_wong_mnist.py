"""The recipe wong2020-mnist takes the very steps of a plain script, given the same batches and noise."""

from copy import deepcopy

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import robustbench_nas as rb
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.grids.recipes import recipe_keys
from robustbench_nas.plugins.components import resolve
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.trainer import Trainer
from tests.training.helpers import CPU, IMAGES


def test_the_trainer_follows_a_plain_script():
    keys = recipe_keys("wong2020-mnist")
    settings = TrainSettings(**keys["train"] | {"epoch_images": 500})
    ours = rb.create_model("wong-mnist", dataset="digits")
    plain, defense = deepcopy(ours), resolve("defenses", keys["defenses"][0])
    trainer = Trainer(
        ours, Examples.of(IMAGES), defense, rb.ThreatModel.parse(0.3), settings, epochs=2, seed=0, device=CPU
    )
    adam = torch.optim.Adam(plain.parameters())
    for epoch in range(2):
        trainer.run_epoch(epoch)
        seeds = torch.randint(2**62, (5,), generator=trainer.batches.generator("attack", epoch))
        for step, ((x, y, ids), _) in enumerate(trainer.batches.epoch(epoch)):
            adam.param_groups[0]["lr"] = np.interp(epoch + (step + 0.5) / 5, [0, 0.8, 2], [0, 0.005, 0])
            noise = 0.3 * (2 * ImageGenerator(seeds[step], ids).uniform(1, 8, 8) - 1)
            (gradient,) = torch.autograd.grad(cross_entropy(plain(x + noise.requires_grad_()), y), noise)
            change = (noise.detach() + 0.375 * gradient.sign()).clamp(-0.3, 0.3)
            adam.zero_grad()
            cross_entropy(plain((x + change).clamp(0, 1)), y).backward()
            adam.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)
