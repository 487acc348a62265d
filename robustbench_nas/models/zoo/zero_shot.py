"""An image-text model of transformers as a classifier: each class is a sentence with its name."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import AfterValidator, BeforeValidator
from torch import Tensor, nn
from torch.nn.functional import normalize

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.reading.class_names import in_words
from robustbench_nas.data.reading.label_files import WORDNET_ID, read_lines

FAMILIES = ("clip", "siglip")
TEMPLATE = "This is a photo of {}."
"""It is that of transformers' pipeline."""
_PROMPTS_A_BATCH = 64


def _with_a_place(template: str) -> str:
    if "{}" not in template:
        raise ValueError("it needs {} in the place of the class's name")
    return template


def _listed(names: Any) -> Any:
    """Reads a file of names now, so that keys and model files hold the names themselves."""
    return [line.strip() for line in read_lines(user_path(names))] if isinstance(names, str) else names


Template = Annotated[str, AfterValidator(_with_a_place)]
ClassNames = Annotated[tuple[str, ...] | None, BeforeValidator(_listed)]


def prompts_for(info: DataInfo, template: str, given: Sequence[str] | None) -> tuple[str, ...]:
    names = [in_words(name) for name in given or info.class_names or ()]
    named = [name for name in names if name and not WORDNET_ID.fullmatch(name)]
    if not len(named) == len(names) == info.classes:
        raise InputError(
            f"An image-text model classifies by the names of the classes. {info.name} has {info.classes} "
            f"classes, but there are names for {len(named)}. Give them in the order of the labels, as "
            "hf:REPO,class_names=FILE with one on each line."
        )
    return tuple(template.replace("{}", name) for name in names)


class Texts(NamedTuple):
    embeddings: Tensor
    digest: Tensor
    """That of the prompts' tokens and the text encoder's weights."""


@torch.no_grad()
def encoded(network: Any, tokenizer: Any, prompts: Sequence[str]) -> Texts:
    # SigLIP reads the last position, so it needs the padding that it was trained with.
    padding = "max_length" if network.config.model_type == "siglip" else "longest"
    length = network.config.text_config.max_position_embeddings
    tokens = tokenizer(
        list(prompts), padding=padding, max_length=length, truncation=True, return_tensors="pt"
    )
    encoder, projection = network.text_model, getattr(network, "text_projection", nn.Identity())
    embeddings = [
        projection(encoder(**dict(zip(tokens, batch, strict=True))).pooler_output)
        for batch in zip(*(values.split(_PROMPTS_A_BATCH) for values in tokens.values()), strict=True)
    ]
    hasher = hashlib.sha256()
    for tensor in (tokens["input_ids"], *encoder.parameters(), *projection.parameters()):
        hasher.update(tensor.detach().contiguous().numpy().data)
    return Texts(normalize(torch.cat(embeddings), dim=1), torch.tensor(list(hasher.digest())))


class ZeroShot(nn.Module):
    """Only the image encoder is left, with the names that the library gives its weights."""

    rbnas_computed = ("embeddings",)
    """The last bits of these buffers depend on the machine, so a key has `digest` in their place."""
    embeddings: Tensor

    def __init__(self, network: Any, texts: Texts) -> None:
        super().__init__()
        self.config, self.vision_model = network.config.vision_config, network.vision_model
        self.visual_projection = getattr(network, "visual_projection", nn.Identity())
        self.logit_scale, self.logit_bias = network.logit_scale, getattr(network, "logit_bias", 0.0)
        for name, tensor in deepcopy(texts)._asdict().items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        features = self.visual_projection(self.vision_model(pixel_values=x).pooler_output)
        return self.logit_scale.exp() * normalize(features, dim=1) @ self.embeddings.T + self.logit_bias
