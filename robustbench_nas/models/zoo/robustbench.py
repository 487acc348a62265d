"""The models of RobustBench's zoo, with their published weights."""

import re
import tempfile
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.robustbench import Entry, entries
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.models.io.checkpoints import read_checkpoint, split_key
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.zoo.robustbench_layouts import network
from robustbench_nas.plugins.options import PluginRef, unquoted

NAME = "robustbench"
DOWNLOAD = "https://drive.usercontent.google.com/download?id={}&export=download&confirm=t"
_DATASETS = {10: "cifar10", 100: "cifar100"}
_UNUSED = ("sub_block1.", "model_preact_hl1.")  # Its files have these layers, which no forward pass reads.


def robustbench_model(
    info: DataInfo, *, name: str, norm: Literal["linf", "l2"] | None = None, pretrained: bool = False
) -> nn.Module:
    """A CIFAR model of RobustBench's zoo. `norm` says which, if one name has a model for each."""
    entry = find_entry(name, norm, info)
    return published_model(entry, None) if pretrained else _untrained(entry)


def find_entry(name: str, norm: str | None, info: DataInfo) -> Entry:
    dataset = _DATASETS.get(info.classes)
    if dataset is None or (info.channels, info.height, info.width) != (3, 32, 32):
        raise InputError(
            f"RobustBench's models here take 3x32x32 images of 10 or 100 classes, which {info.name} lacks."
        )
    listed = [entry for entry in entries() if entry.dataset == dataset and norm in (None, entry.norm)]
    if not (named := [entry for entry in listed if entry.name.lower() == name.lower()]):
        known = {entry.name for entry in listed if entry.layout}
        raise InputError(
            f"RobustBench has no model {name!r} for {dataset}{f' in {norm}' if norm else ''}. "
            f"{suggest(name, known)}"
        )
    entry = max(named, key=lambda entry: entry.norm == "linf")
    if not entry.layout:
        raise InputError(
            f"rbnas lacks the network of {entry.name}. Build it in a file, and name that as file.py:factory."
        )
    return entry


def refuse_ambiguous(text: str, threat: ThreatModel) -> None:
    """In L2, a name that has two models could mean the one that was trained for L2, or the usual one."""
    if (named := PluginRef.parse(text)).name != NAME or threat.norm != "l2" or "norm" in named.options:
        return
    name = unquoted(named.options.get("name", "")).lower()
    if {entry.norm for entry in entries() if entry.name.lower() == name} == {"linf", "l2"}:
        raise InputError(
            f"RobustBench has a model of that name for each norm. Write {text},norm=l2 or {text},norm=linf."
        )


def published_model(entry: Entry, weights: Path | None) -> Normalized:
    """From `weights`, or else from RobustBench's own folder, our cache or a download."""
    model, place = _untrained(entry), Path(entry.dataset, entry.norm.capitalize(), f"{entry.name}.pt")
    cached = Path(torch.hub.get_dir(), NAME, place)
    if file := weights or next(filter(Path.is_file, (Path("models", place), cached)), None):
        _fill(model, file, entry)
    else:
        _download(model, entry, cached)
    return model


class _Standardised(Normalized):
    """Each image by its own mean and deviation (Ding et al. 2020)."""

    def forward(self, x: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(x, (1, 2, 3), keepdim=True)
        return super().forward((x - mean) / deviation.clamp_min(x.shape[1:].numel() ** -0.5))


def _untrained(entry: Entry) -> Normalized:
    layers = network(entry.layout, 100 if entry.dataset == "cifar100" else 10)
    if entry.normalisation == "each image":
        return _Standardised(layers, None, None)
    mean, std = (
        [float(value) for value in part.split()] for part in (entry.normalisation or "0/1").split("/")
    )
    return Normalized(layers, mean, std)


def _fill(model: Normalized, weights: Path, entry: Entry) -> None:
    file, named = split_key(weights)
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    with file.open("rb") as opened:
        if opened.read(512).lstrip().startswith(b"<"):
            raise InputError(f"{file} is a web page that was saved in place of the weights. Delete it.")
    content = read_checkpoint(file)
    for key in named.split(".") if named else ("last", "state_dict"):
        content = content.get(key, content) if isinstance(content, Mapping) else content
    saved = {
        re.sub(r"^(module\.|model\.)+", "", key): value
        for key, value in (content.items() if isinstance(content, Mapping) else ())
    }
    # As in RobustBench, a normalisation in the file wins over the class's.
    if {"mu", "sigma"} <= saved.keys():
        model.mean, model.std = (saved.pop(key).float().reshape(-1, 1, 1) for key in ("mu", "sigma"))
    try:
        model.model.load_state_dict(
            {key: value for key, value in saved.items() if not key.startswith(_UNUSED)}
        )
    except RuntimeError as error:
        reason = " ".join(str(error).split()[6:])[:200]
        raise InputError(
            f"The weights in {file} are not those of {entry.name}, a {entry.layout}: {reason}"
        ) from None


def _download(model: Normalized, entry: Entry, cached: Path) -> None:
    """Only a file that fits the network is kept. A drive that is over its quota answers with a page."""
    url = DOWNLOAD.format(entry.drive_id)
    hint = f"Fetch {url} in a browser, and give that file as --weights."
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        try:
            torch.hub.download_url_to_file(url, str(file := Path(folder, cached.name)), progress=False)
            _fill(model, file, entry)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"The weights of {entry.name} could not be downloaded ({error}). {hint}"
            ) from None
        except InputError:
            raise InputError(
                f"The download of {entry.name} gave something else than its weights. {hint}"
            ) from None
        file.replace(cached)
