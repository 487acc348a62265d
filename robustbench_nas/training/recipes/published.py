"""The recipes that papers use as baselines, with their authors' settings.

An attack without `step` takes 10 steps of eps / 4, which is the authors' 2/255 and follows a change of eps.
"""

from typing import Any

Recipe = dict[str, Any]

_WONG = "Wong, Rice and Kolter, Fast is better than free: Revisiting adversarial training, ICLR 2020"
# Whatever rbnas would otherwise choose for itself. The authors' trainings have none of it.
_AS_PUBLISHED = {
    "warmup": 0,
    "eps_warmup": 0,
    "eps_scale": 1,
    "average": 0,
    "pad": 0,
    "flip": False,
    "balance": False,
    "recover": False,
}


def _on_cifar10(source: str, model: str, defense: str, *, eps: float = 8 / 255, **train: Any) -> Recipe:
    usual = {
        "optimizer": "sgd",
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "clip": 0,
        "batch_size": 128,
        "pad": 4,
        "flip": True,
        "on_escape": "warn",
        "keep": "last" if train.get("held_out") == 0 else "best",
    }
    keys = {"dataset": "cifar10", "eps": eps, "models": [model], "defenses": [defense]}
    return {"source": source, **keys, "train": _AS_PUBLISHED | usual | train}


def _tenths(lr: float, *, epochs: int, at: list[int]) -> dict[str, Any]:
    """A rate that is divided by 10 after each of the epochs `at`.

    Code that counts epochs from 1 and lowers the rate as epoch 75 begins does so after 74.
    """
    return {"schedule": "step", "lr": lr, "epochs": epochs, "milestones": [epoch / epochs for epoch in at]}


def wong2020() -> Recipe:
    """FGSM from a random start on PreActResNet-18, for 15 epochs."""
    return _on_cifar10(
        _WONG,
        "preact-resnet18",
        "fgsm-rs:step_ratio=1.25",
        epochs=15,
        schedule="linear",
        lr=0.2,
        warmup=0.5,
        held_out=0,
    )


def wong2020_mnist() -> Recipe:
    """FGSM from a random start on a small MNIST network, for 10 epochs."""
    return {
        "source": _WONG,
        "dataset": "mnist",
        "eps": 0.3,
        "models": ["wong-mnist"],
        "defenses": ["fgsm-rs:step_ratio=1.25,clip_start=false,mode=train"],
        "train": _AS_PUBLISHED
        | {
            "optimizer": "adam",
            "epochs": 10,
            "batch_size": 100,
            "schedule": "linear",
            "lr": 0.005,
            "warmup": 0.4,
            "weight_decay": 0,
            "clip": 0,
            "held_out": 0,
        },
    }


def rice2020() -> Recipe:
    """PGD on PreActResNet-18 for 200 epochs, keeping the best."""
    return _on_cifar10(
        "Rice, Wong and Kolter, Overfitting in adversarially robust deep learning, ICML 2020",
        "preact-resnet18:shortcut=activated",
        "pgd:steps=10,mode=train",
        pad_mode="reflect",
        **_tenths(0.1, epochs=200, at=[100, 150]),
    )


def pang2021() -> Recipe:
    """PGD, attacking in eval mode, on WRN-34-10 for 110 epochs."""
    return _on_cifar10(
        "Pang et al., Bag of Tricks for Adversarial Training, ICLR 2021",
        "wrn-34-10",
        "pgd:steps=10,mode=eval",
        pad_mode="reflect",
        **_tenths(0.1, epochs=110, at=[100, 105]),
    )


def zhang2019() -> Recipe:
    """TRADES on WRN-34-10, stopped after 76 epochs."""
    return _on_cifar10(
        "Zhang et al., Theoretically Principled Trade-off between Robustness and Accuracy, ICML 2019",
        "wrn-34-10",
        "trades:steps=10,step=0.007,beta=6,mode=eval",
        eps=0.031,
        weight_decay=2e-4,
        held_out=0,
        **_tenths(0.1, epochs=76, at=[74]),
    )


def wang2020() -> Recipe:
    """MART on ResNet-18 for 120 epochs."""
    return _on_cifar10(
        "Wang et al., Improving Adversarial Robustness Requires Revisiting Misclassified Examples, ICLR 2020",
        "resnet18",
        "mart:steps=10,step=0.007,beta=5,mode=eval",
        eps=0.031,
        weight_decay=3.5e-3,
        **_tenths(0.01, epochs=120, at=[74, 89, 99]),
    )


def wu2020() -> Recipe:
    """TRADES with adversarial weight perturbation on WRN-34-10, for 200 epochs."""
    return _on_cifar10(
        "Wu, Xia and Wang, Adversarial Weight Perturbation Helps Robust Generalization, NeurIPS 2020",
        "wrn-34-10",
        "trades:steps=10,beta=6,mode=eval",
        awp=0.005,
        awp_from=9 / 200,
        **_tenths(0.1, epochs=200, at=[99, 149]),
    )


def wang2023() -> Recipe:
    """TRADES on WRN-28-10 for 400 epochs, with generated images that train.extra_images must name."""
    return _on_cifar10(
        "Wang et al., Better Diffusion Models Further Improve Adversarial Training, ICML 2023",
        "wrn-28-10:activation=silu",
        "trades:steps=10,beta=5,mode=batch,start=uniform",
        epochs=400,
        batch_size=512,
        extra_share=0.7,
        label_smoothing=0.1,
        nesterov=True,
        schedule="cosine",
        lr=0.2,
        warmup=0.025,
        decay_batch_norm=False,
        batch_norm_momentum=0.01,
        cycle_momentum=True,
        average=0.995,
        average_warmup=True,
        average_statistics=False,
    )


def abanditnas_mnist() -> Recipe:
    """The ABanditNAS paper's search and training on MNIST, with FGSM from an unclipped random start."""
    return _abanditnas("mnist", 0.3, "fgsm-rs", {"fgsm-rs": "fgsm-rs:clip_start=false"}, {"lr": 0.025})


def abanditnas_cifar10() -> Recipe:
    """The ABanditNAS paper's search and training on CIFAR-10, with PGD-7."""
    loop = {"lr": 0.1, "pad": 4, "flip": True, "cutout": 16}
    return _abanditnas("cifar10", 0.031, "pgd", {"pgd": "pgd:steps=7,step=0.0078"}, loop)


def _abanditnas(
    dataset: str, eps: float, defense: str, aliases: dict[str, str], loop: dict[str, Any]
) -> Recipe:
    """The fixed defaults are that paper's: SGD with a cosine schedule, for 200 epochs, and its cells."""
    return {
        "source": "Chen et al., Anti-Bandit Neural Architecture Search for Model Defense, ECCV 2020",
        "defaults": "fixed",
        "dataset": dataset,
        "eps": eps,
        "defenses": [aliases[defense]],
        "aliases": {"defenses": aliases},
        "search": loop,
        "train": loop,
    }
