"""Making a plugin of the user's and trying it on a few images, to see what it does now."""

import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import SpaceGenotype
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.trace import OUTPUTS, Part, Sketch, Trace
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import in_turns
from robustbench_nas.defenses.method import introduce
from robustbench_nas.models.borrowing import set_eval_mode
from robustbench_nas.models.classifier import as_classifier
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.plugins.components import create, named_by, own_run, target_of
from robustbench_nas.plugins.fingerprints import State
from robustbench_nas.plugins.objects import is_object
from robustbench_nas.plugins.registry import Kind
from robustbench_nas.plugins.user_files import is_library_module
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.searching.spaces.opening import as_search_space

FAILED = "the failure"
"""A trace has this part if its replay ended in an error."""
_MOST_IMAGES, _MOST_PIXELS = 64, 2**15
_MOMENTS = (*(tenth / 10 for tenth in range(10)), 0.999)
_CHANNELS, _CHOICES, _TRIALS = 8, (3,) * 4, 24
# Other kernels move a deep network's outputs by about 1e-6 of their size, and a tensor that is made by less.
_STATE_ROUNDING, _OUTPUT_ROUNDING, _SMALLEST_OUTPUT = 1e-5, 1e-4, 1e-2
_CHUNK, _PROJECTIONS = 2**16, 3


@dataclass
class Replay:
    kind: Kind
    component: Component
    info: DataInfo
    images: Images
    threat: ThreatModel | None
    given: Callable[[], nn.Module] | None = None
    """Opens the model, if it comes with its weights."""

    def trace(self, name: str) -> Trace:
        state, outputs, parts = State(), State(), dict[str, Part]()
        with (
            seeded_globals(0),
            torch.enable_grad(),
            redirect_stdout(sys.stderr),
            own_run(self.kind, self.component) as imported,
        ):
            try:
                if self.kind != "datasets":  # Its images have a fingerprint.
                    state.add((target_of(self.kind, self.component), self.component.options), "")
                state.add(plugin := self._made(), "")
                # A defense may change its tensors as it runs.
                parts = _parts(state)
                for output in self._outputs(plugin):
                    outputs.add(output, OUTPUTS)
            except (Exception, SystemExit):  # A broken plugin fails its own stages, and not the whole plan.
                parts = (parts or _parts(state)) | {FAILED: ("", ())}
            named = named_by(state, imported())
        parts[OUTPUTS] = _joined(outputs)
        return Trace(plugin=name, parts=dict(parts), named=named)

    def _made(self) -> Any:
        if self.given or self.kind == "datasets":
            return self.given() if self.given else self.info.model_dump()
        arguments = {"ops": (_CHANNELS, 1), "strategies": (_CHOICES, _TRIALS, 0)}.get(self.kind, (self.info,))
        plugin = create(self.kind, self.component, *arguments)
        if self.kind in ("attacks", "scorers", "measurements", "spaces") and is_object(self.component.name):
            with suppress(Exception):  # The stages will use the caller's own object.
                plugin = deepcopy(plugin)
        if self.kind == "defenses":
            introduce(plugin, len(self._batch[0]), self.info.classes, self._batch[1].shape[1:])
        return plugin.cpu() if isinstance(plugin, nn.Module) else plugin

    @cached_property
    def _batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """The classes take turns, so that as many as possible are there."""
        count = _MOST_PIXELS // (self.info.channels * self.info.height * self.info.width)
        rows = in_turns(self.images.labels)[: max(2, min(count, _MOST_IMAGES))]
        return rows, self.images.batch(rows, "cpu"), self.images.labels[rows]

    def _outputs(self, plugin: Any) -> Iterator[Any]:
        rows, x, y = self._batch
        if self.given:
            with as_classifier(plugin, x[:1], self.info.classes) as classifier, torch.no_grad():
                yield torch.cat([classifier(image) for image in x.split(1)])
        elif self.kind == "models":
            yield from _answers(self._normalised(plugin), x)
        elif self.kind == "ops":
            for op in (plugin, create("ops", self.component, _CHANNELS, 2)):
                yield from _answers(op, torch.rand(2, _CHANNELS, 8, 8) - 0.5)
        elif self.kind == "spaces":
            space = as_search_space(plugin, self.component)
            for place in (0, 0.5, 0.999):
                genotype = space.genotype([int(place * options) for options in space.choices], 0)
                assert isinstance(genotype, SpaceGenotype)
                yield genotype.values, (network := plugin.network(genotype.model_dump()["values"]))
                yield from _answers(self._normalised(network), x[:2])
        elif self.kind == "strategies":
            for _ in range(min(plugin.trials, _TRIALS)):
                yield (choice := tuple(map(int, plugin.ask())))
                plugin.tell(choice, derive_seed(0, *choice) / 2**63)
            yield tuple(map(int, plugin.recommend())), list(getattr(plugin, "scores", list)())
        elif self.kind == "threats":
            eps, generator = self.threat.eps if self.threat else 0, ImageGenerator(0, rows)
            noise, sample = generator.uniform(*x.shape[1:]), plugin.sample(x, eps, generator)
            points = [
                sample,
                plugin.project(noise, x, eps),
                plugin.step(sample, noise - 0.5, eps / 2, x, eps),
            ]
            yield points, [plugin.allows(point, x, eps) for point in (*points, noise)]
        elif self.kind == "defenses":
            yield from self._training(plugin)
        elif callable(plugin):
            # An attack may skip the images that are wrong already, or treat some classes apart.
            model = self._small_network().eval()
            rows, x, y = rows.repeat(2), torch.cat([x, x]), torch.cat([y, model(x).argmax(1)])
            found = plugin(model, x.clone(), y, self.threat, ImageGenerator(0, rows))
            if self.kind == "attacks":
                # Rounding decides among iterates that are about as good, so directions count less than sizes.
                change = (found - x).flatten(1)
                found = torch.cat([change.norm(dim=1, keepdim=True), change / 100], 1)
            yield found

    def _training(self, defense: Any) -> Iterator[Any]:
        (_, x, y), model = self._batch, self._small_network()
        rows = torch.arange(len(x))  # These images are its whole training set.
        # TRADES subtracts two nearly equal answers, which without this noise would leave mostly rounding.
        model.register_forward_hook(lambda _model, _x, logits: logits + 2 * torch.rand(logits.shape))
        model = defense.wrap(model) if hasattr(defense, "wrap") else model
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for step, done in enumerate(_MOMENTS):
            if hasattr(defense, "set_progress"):
                defense.set_progress(done)
            loss = defense(model.train(), x.clone(), y.clone(), self.threat, ImageGenerator(step, rows))
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            yield loss, nn.utils.parameters_to_vector(gradient.contiguous() for gradient in gradients)
        yield model.eval()(x)

    def _small_network(self) -> nn.Module:
        """It is smooth and has few units, so that rounding seldom turns the sign of a gradient."""
        first = nn.AdaptiveAvgPool2d(2), nn.Conv2d(self.info.channels, 4, 1), nn.BatchNorm2d(4), nn.Softplus()
        last = nn.ReLU(), nn.Flatten(), nn.Linear(16, self.info.classes)  # A plugin may look for a ReLU.
        return self._normalised(nn.Sequential(*first, *last))

    def _normalised(self, model: nn.Module) -> nn.Module:
        return model if isinstance(model, Normalized) else Normalized(model, self.info.mean, self.info.std)


@torch.no_grad()
def _answers(model: nn.Module, x: Tensor) -> Iterator[Any]:
    """Torch's layers stay in eval mode. Batch norm would magnify rounding, and dropout differs by machine."""
    set_eval_mode(model.float())
    yield model(x.clone())
    if own := [part for part in model.modules() if not is_library_module(type(part).__module__)]:
        for part in own:
            part.training = True
        yield model(x[:2].clone())


def _parts(state: State) -> dict[str, Part]:
    return {
        name or "the state": (
            f"{state.hashes[name].hexdigest()[:16]} {len(state.floats[name])}",
            tuple(_sketch(_flat(values), _STATE_ROUNDING) for values in state.floats[name]),
        )
        for name in sorted({*state.hashes, *state.floats})
    }


def _joined(outputs: State) -> Part:
    """Large values are squashed, so that a class that is masked with -1e9 hides nothing."""
    floats = [_flat(values).double().asinh() for part in outputs.floats.values() for values in part]
    hashes = " ".join(part.hexdigest() for part in outputs.hashes.values())
    sketches = tuple(_sketch(values, _OUTPUT_ROUNDING, _SMALLEST_OUTPUT) for values in floats)
    return f"{derive_seed(len(floats), hashes):x}", sketches


def _flat(values: Any) -> Tensor:
    return (values.cpu() if isinstance(values, Tensor) else torch.tensor(np.array(values, float))).flatten()


def _sketch(values: Tensor, rounding: float, smallest: float = 0) -> Sketch:
    squares, sums = smallest**2 * len(values), torch.zeros(_PROJECTIONS, dtype=torch.float64)
    for number, chunk in enumerate(values.split(_CHUNK)):
        chunk = chunk.double().nan_to_num(0.5, 1, -1).clamp(-1e100, 1e100)
        squares += float(chunk @ chunk)
        sums += chunk @ _directions()[number % _CHUNK :][: len(chunk)]
    return rounding * squares**0.5, *sums.tolist()[: len(values)]


@cache
def _directions() -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).standard_normal((2 * _CHUNK, _PROJECTIONS)))
