"""Looking at a network before it is trained: what it is like, and how a training must take it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork, SpaceGenotype
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.models.building import LIBRARIES, Architecture, build_network, unchecked_network
from robustbench_nas.models.defended import defended, wraps
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.probing import count_classes
from robustbench_nas.models.traits import NetworkTraits, bears_marks_of_training, network_traits
from robustbench_nas.planning.resolving.names import ops_of
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.stages.specs import FineTuning
from robustbench_nas.stages.starting import Start, starting_model
from robustbench_nas.training.choosing.normalisation import Sample
from robustbench_nas.training.step.view import find_view

_PLAIN = (0.0,), (1.0,)
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]


class Examined(NamedTuple):
    traits: NetworkTraits = NetworkTraits()
    fine_tuning: FineTuning = FineTuning()
    findings: tuple[str, ...] = ()
    """What to tell the user, as parts of a sentence."""


@dataclass(frozen=True)
class Network:
    """A network as the user has named it for a training."""

    architecture: Architecture
    info: DataInfo
    weights: UsedFile | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    _examined: list[Start] = field(default_factory=list, repr=False)
    """The model that was examined, until it is searched for a mask. Building a large one takes seconds."""

    @property
    def is_users(self) -> bool:
        architecture = self.architecture
        if isinstance(architecture, Component):
            return architecture.is_users
        genotype = architecture.genotype
        return any(op.is_users for op in ops_of(architecture)) or (
            isinstance(genotype, SpaceGenotype) and genotype.space.name != "residual"
        )

    def examine(self, images: Images) -> Examined:
        is_from_library = isinstance(self.architecture, Component) and self.architecture.name in LIBRARIES
        if self.is_users or is_from_library or self.weights:
            examined = self._with_its_weights(images)
        else:
            with seeded_globals(0), torch.device("meta"):  # Its shapes tell all, and cost no time.
                examined = Examined(network_traits(unchecked_network(self.architecture, self.info)))
        if (self.mean or self.std) and not examined.traits.is_trained:
            raise InputError(
                "mean and std describe a model that comes with weights; rbnas normalises its own."
            )
        return examined

    def is_masked(
        self, fine_tuning: FineTuning, defense: Component, images: Images, threat: ThreatModel
    ) -> bool:
        if not (self.is_users or (defense.is_users and wraps(defense))):
            return False
        start = self._examined.pop() if self._examined else self._start(fine_tuning)
        model = defended(start.model, defense)
        return find_view(model, images, threat, self.info.classes, may_mask=True).sees_through

    def _start(self, fine_tuning: FineTuning, made: torch.nn.Module | None = None) -> Start:
        return starting_model(self.architecture, self.info, self.weights, fine_tuning, 0, made)

    def _with_its_weights(self, images: Images) -> Examined:
        info, architecture = self.info, self.architecture
        built = build_network(architecture, info, seed=0, check=False)
        is_published = isinstance(architecture, Component) and architecture.options.get("pretrained") is True
        is_trained = bool(self.weights) or is_published or (self.is_users and bears_marks_of_training(built))
        fine_tuning = FineTuning(
            new_head=is_trained and count_classes(built, info) not in (info.classes, None)
        )
        may_have_weights = not is_trained and self._may_have_weights(built)
        model, loaded = start = self._start(fine_tuning, built)
        self._examined.append(start)
        if may_have_weights:
            options = (model, Normalized(model.model, *_PLAIN))
            is_trained = any(Sample(option, images, info.classes).knows_the_classes for option in options)
        traits = network_traits(model, is_trained=is_trained)
        frozen = ["its frozen layers stay in eval mode"] * bool(model.frozen)
        if not is_trained:
            return Examined(traits, findings=tuple(frozen))
        findings = ["it starts from trained weights", *frozen]
        if fine_tuning.new_head or loaded.has_new_head:
            findings.append("its last layer is new")
        wanted: Normalisation | None = None
        if self.mean or self.std:
            wanted = self.mean or _PLAIN[0], self.std or _PLAIN[1]
        elif not (isinstance(built, Normalized) or loaded.normalisation):
            if noted := loaded.noted_normalisation:
                wanted = tuple(noted.mean.flatten().tolist()), tuple(noted.std.flatten().tolist())
                findings.append(f"it gets images normalised by the checkpoint's {' and '.join(noted.keys)}")
            else:
                # An evaluation would give it plain pixels, so the dataset's normalisation must prove itself.
                plain = Sample(Normalized(model.model, *_PLAIN), images, info.classes)
                wanted = None if Sample(model, images, info.classes).beats(plain) else _PLAIN
                how = "plain pixels" if wanted else "images normalised by the dataset's mean and std"
                findings.append(f"it gets {how} (if it was trained otherwise, set mean and std)")
        if wanted:
            model.normalise_by(*wanted)  # This refuses wrong values before any work.
        mean, std = wanted or (None, None)
        fine_tuning = fine_tuning.model_copy(update={"mean": mean, "std": std})
        return Examined(traits, fine_tuning, tuple(findings))

    def _may_have_weights(self, built: torch.nn.Module) -> bool:
        """Weights were never trained if they change with the seed, or if a batch norm has seen no batch."""
        variances = (values for name, values in built.named_buffers() if name.endswith("running_var"))
        is_new = any(not is_lazy(values) and (values == 1).all() for values in variances)
        if is_new or not self.is_users or isinstance(self.architecture, GenotypeNetwork):
            return False
        other = build_network(self.architecture, self.info, seed=1, check=False)
        return all(map(torch.equal, built.parameters(), other.parameters()))
