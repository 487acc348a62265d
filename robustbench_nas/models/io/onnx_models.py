"""An ONNX file as a torch module, which attacks can differentiate and proofs can trace."""

import warnings
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError, first_sentence
from robustbench_nas.models.io.agreement import same_logits, trial_images
from robustbench_nas.models.io.onnx_graphs import image_input, open_batch, read_graph, simplified
from robustbench_nas.models.io.onnx_names import OnnxName
from robustbench_nas.models.io.onnx_runtime import open_session, require_extra
from robustbench_nas.ops.strided import make_safe_for_channels_last
from robustbench_nas.runtime.batches import filled
from robustbench_nas.runtime.contiguous import avoid_known_faults
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.runtime.seeding import seeded_globals

Outputs = dict[str, Tensor]


class OnnxModel(nn.Module):
    """It takes any number of images as (N, C, H, W), and lays them out as the file's input of `sizes`."""

    precision: Tensor

    def __init__(
        self, network: Any, name: OnnxName, sizes: tuple[int, ...], dtype: torch.dtype, batch: int | None
    ) -> None:
        super().__init__()
        self.network, self.name, self.sizes = network, name, sizes
        self.fixed_batch = batch
        """The only size of batch that the file works with, if there is one. Others are cut or padded."""
        self.register_buffer("precision", torch.zeros((), dtype=dtype))  # It is cast with the weights.

    def forward(self, images: Tensor) -> Tensor | Outputs:
        outputs = self.outputs(self._laid_out(images).to(self.precision.dtype))
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def outputs(self, x: Tensor) -> Outputs:
        return _in_batches(self._call, x, self.fixed_batch)

    def _call(self, x: Tensor) -> Outputs:
        found = self.network(x)
        return dict(
            zip(self.network.output_names, found if isinstance(found, list) else [found], strict=True)
        )

    def _laid_out(self, images: Tensor) -> Tensor:
        channels, height, width = images.shape[1:]
        wanted = _squeezed(self.sizes)
        layouts = {"chw": (channels, height, width), "hwc": (height, width, channels)}
        is_flat = wanted == (channels * height * width,)
        fitting = [order for order, sizes in layouts.items() if is_flat or _squeezed(sizes) == wanted]
        if self.name.order:
            fitting = [order for order in fitting if order == self.name.order]
        if not fitting:
            raise InputError(
                f"{self.name.file} takes inputs of {_text(self.sizes)}, but the images are "
                f"{_text(layouts[self.name.order or 'chw'])}. Give it images of its own size."
            )
        if is_flat and len(fitting) > 1 and 1 not in (channels, height * width):
            raise InputError(
                f"{self.name.file} takes a flat row of {prod(wanted)} values, and does not say in which "
                "order. Add :order=chw to its name if each channel is whole, as in torch, or :order=hwc if "
                "each pixel is, as in TensorFlow."
            )
        return (images.permute(0, 2, 3, 1) if fitting[0] == "hwc" else images).reshape(-1, *self.sizes)


def read_onnx(name: OnnxName, image_shape: tuple[int, int, int] | None = None) -> OnnxModel:
    """The file's model, if it answers as onnxruntime does. `image_shape` fills in any open sizes."""
    require_extra("onnx2pytorch", "onnxruntime", "onnxscript")
    # Making layers draws their first weights, and the libraries warn of what is checked here anyway.
    with seeded_globals(0), full_precision(torch.device("cpu")), warnings.catch_warnings(action="ignore"):
        graph = read_graph(name.file)
        key, batch, sizes, dtype = image_input(graph, name, name.shape or image_shape)
        # Files take pixels in [0, 1], or pixels that have been normalised.
        trials = [trial_images(count, sizes, seed=count) for count in (1, 7)]
        trials = [x.to(dtype) for x in (*trials, 5 * trial_images(4, sizes, seed=0) - 2.5)]
        try:
            run = _runtime(graph, key)
            wanted = [_in_batches(run, x, batch) for x in trials]
        except Exception as error:
            raise InputError(
                f"onnxruntime cannot run {name.file} ({first_sentence(error)}) Export the model again."
            ) from error
        # Most files that are made for one size of batch hold for any, which is many times faster.
        for fixed in dict.fromkeys([None, batch]):
            try:
                network = _converted(graph, None if fixed else batch)
                model = OnnxModel(network, name, sizes, dtype, fixed).eval()
                with torch.no_grad():
                    if all(map(_agree, (model.outputs(x.clone()) for x in trials), wanted)):
                        return model
                fault = "its logits differ from those of onnxruntime."
            except Exception as error:
                fault = f"it fails with {type(error).__name__}: {first_sentence(error)}"
    raise InputError(
        f"{name.file} cannot be evaluated: once onnx2pytorch has converted it, {fault} Write the network in "
        "torch, and name it as file.py:factory."
    )


def _converted(graph: Any, batch_to_open: int | None) -> nn.Module:
    from onnx2pytorch import ConvertModel

    graph = simplified(graph)
    if batch_to_open:
        open_batch(graph, batch_to_open)
    network = ConvertModel(graph)
    make_safe_for_channels_last(network)
    avoid_known_faults(network)
    return network


def _runtime(graph: Any, key: str) -> Callable[[Tensor], Outputs]:
    session = open_session(graph.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(
        zip(names, map(torch.from_numpy, session.run(names, {key: x.numpy()})), strict=True)
    )


def _in_batches(call: Callable[[Tensor], Outputs], x: Tensor, batch: int | None) -> Outputs:
    """Each output of `call` with one row for each image. With `batch`, each call gets just so many."""
    if batch is None or len(x) == batch:
        return {name: output.reshape(len(x), -1) for name, output in call(x).items()}
    parts = [
        _in_batches(call, part if len(part) == batch else filled(part, batch), batch)
        for part in x.split(batch)
    ]
    return {name: torch.cat([part[name] for part in parts])[: len(x)] for name in parts[0]}


def _agree(found: Outputs, wanted: Outputs) -> bool:
    return all(same_logits(found[name], output) for name, output in wanted.items())


def _squeezed(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in sizes if size != 1)


def _text(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))
