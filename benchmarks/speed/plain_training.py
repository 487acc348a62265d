"""Adversarial training as it is usually written: a DataLoader, per-image transforms and a PGD loop."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from robustbench_nas.training.settings import LoopSettings


class PlainImages(Dataset):
    """Serves images as torchvision's MNIST and CIFAR10 do: from an array, through PIL and transforms."""

    def __init__(self, pixels: Tensor, labels: Tensor, recipe: LoopSettings) -> None:
        self.pixels = np.ascontiguousarray(pixels.permute(0, 2, 3, 1).squeeze(3).numpy())
        self.labels = labels.tolist()
        steps = [transforms.RandomCrop(pixels.shape[2:], recipe.pad)] if recipe.pad else []
        steps += [transforms.RandomHorizontalFlip()] if recipe.flip else []
        self.transform, self.cutout = transforms.Compose([*steps, transforms.ToTensor()]), recipe.cutout

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        x = self.transform(Image.fromarray(self.pixels[index]))
        if self.cutout:
            top, left = (int(torch.randint(length, ())) - self.cutout // 2 for length in x.shape[1:])
            x[:, max(top, 0) : top + self.cutout, max(left, 0) : left + self.cutout] = 0
        return x, self.labels[index]


def loader(
    pixels: Tensor, labels: Tensor, recipe: LoopSettings, device: torch.device, shuffle: bool
) -> DataLoader:
    on_gpu = device.type == "cuda"
    return DataLoader(
        PlainImages(pixels, labels, recipe),
        recipe.batch_size,
        shuffle,
        num_workers=4 if on_gpu else 0,
        pin_memory=on_gpu,
        persistent_workers=on_gpu,
    )


class PlainTrainer:
    """One step is FGSM-RS, and more are PGD."""

    def __init__(
        self, model: nn.Module, recipe: LoopSettings, *, eps: float, steps: int, step: float
    ) -> None:
        self.model, self.clip = model, recipe.clip
        self.eps, self.steps, self.step = eps, steps, step
        self.optimizer = torch.optim.SGD(
            model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay
        )

    def run_epoch(self, batches: DataLoader, device: torch.device) -> None:
        for x, y in batches:
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            start = (x + torch.empty_like(x).uniform_(-self.eps, self.eps)).clamp(0, 1)
            self.learn(self.attack(x, y, start, self.steps), y)

    def attack(self, x: Tensor, y: Tensor, x_adv: Tensor, steps: int) -> Tensor:
        self.model.train()
        for _ in range(steps):
            x_adv.requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(self.model(x_adv), y), x_adv)
            moved = x_adv.detach() + self.step * gradient.sign()
            x_adv = (x + (moved - x).clamp(-self.eps, self.eps)).clamp(0, 1)
        return x_adv

    def learn(self, x_adv: Tensor, y: Tensor) -> None:
        self.optimizer.zero_grad()
        F.cross_entropy(self.model.train()(x_adv), y).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.optimizer.step()


@torch.no_grad()
def count_correct(model: nn.Module, x: Tensor, y: Tensor) -> int:
    return int((model.eval()(x).argmax(1) == y).sum())
