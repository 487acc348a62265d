"""Turning the names in a block into configured plugins, so that a wrong one is caught before any work."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork, SpaceGenotype
from robustbench_nas.core.manifest import CERTIFY
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import resolve_dataset
from robustbench_nas.evaluation.attacker_files import LEARNED
from robustbench_nas.evaluation.evaluator import setting_warnings
from robustbench_nas.evaluation.learned_attack import new_attacker
from robustbench_nas.evaluation.measurements.protocol import by_table_name
from robustbench_nas.grids.schema import COPY, AttackColumn, Block
from robustbench_nas.models.building import LIBRARIES, Architecture, resolve_model
from robustbench_nas.models.io.files import Header, read_header
from robustbench_nas.models.io.onnx_names import names_onnx
from robustbench_nas.models.zoo.robustbench import refuse_ambiguous
from robustbench_nas.planning.resolving.plugins import resolve_defense, resolve_plugin
from robustbench_nas.planning.rows.searches import ResolvedSearch, resolve_search
from robustbench_nas.plugins.components import (
    create,
    in_a_file,
    is_built_in,
    is_users_code,
    locate,
    names_a_plugin,
    resolve,
    target_of,
    trusted,
)
from robustbench_nas.plugins.objects import is_object, label
from robustbench_nas.plugins.options import PluginRef, quoted
from robustbench_nas.plugins.registry import Kind
from robustbench_nas.stages.specs import GivenModel
from robustbench_nas.strategies.driver import start_strategy
from robustbench_nas.training.step.objective import check_defense


@dataclass(frozen=True)
class ResolvedBlock:
    """Each mapping's keys are the names that tables show."""

    block: Block
    folder: Path
    dataset: Component
    threat: ThreatModel
    test_threat: ThreatModel
    strategies: dict[str, Component]
    search: ResolvedSearch | None
    models: dict[str, Architecture]
    given: dict[str, GivenModel]
    defenses: dict[str, Component]
    attacks: dict[AttackColumn, Component]
    measurements: dict[str, Component]
    attackers: dict[AttackColumn, Component | None]
    """For each column of a learned attack, the defense that trains its attacker; None is the row's own."""
    source: Architecture | None
    """The model behind black-box columns, unless that is a copy."""
    stand_in: GivenModel | None


def resolve_block(block: Block, folder: Path) -> ResolvedBlock:
    block = _from_a_model_file(block, folder)
    _check_combination(block)
    plugin = partial(resolve_plugin, block, folder)
    trains_with = partial(resolve_defense, block, folder)
    trains_with(block.search.defense)  # A wrong name is refused even where nothing is searched.
    source = None if block.transfer_from == COPY else _model(block, block.transfer_from, folder)
    attacks = {column: _with_path(plugin("attacks", column.attack), folder) for column in block.columns}
    resolved = ResolvedBlock(
        block=block,
        folder=folder,
        dataset=resolve_dataset(block.dataset, folder),
        threat=ThreatModel.parse(block.eps, block.norm, folder),
        test_threat=ThreatModel.parse(
            block.eps if block.test_eps is None else block.test_eps, block.test_norm or block.norm, folder
        ).smoothed(block.sigma),
        strategies={label(name): plugin("strategies", name) for name in block.strategies},
        search=resolve_search(block, block.search, folder) if block.strategies else None,
        models={label(name): _model(block, name, folder) for name in block.models if not block.is_given},
        given={label(name): _given(block, name, folder) for name in block.models if block.is_given},
        defenses={label(name): trains_with(name) for name in block.defenses},
        attacks=attacks,
        measurements=by_table_name(_measurements(block, folder)),
        attackers={
            name: _teacher(block, folder, attack)
            for name, attack in attacks.items()
            if attack.name == LEARNED and not (attack.options["file"] or block.is_given)
        },
        source=source,
        stand_in=_given(block, block.stand_in, folder) if block.stand_in else None,
    )
    for name in block.models:
        refuse_ambiguous(block.aliases.models.get(name, name), resolved.threat)
    if block.is_given and block.has_black_box and source is None:
        raise InputError("A model that comes with weights has no copy. Name a model in transfer_from.")
    # Some options can only be judged by the plugin itself.
    for attack in resolved.attacks.values():
        setting_warnings(create("attacks", attack), resolved.test_threat, attack.name)
    _check_threats(resolved)
    for strategy in resolved.strategies.values():
        start_strategy(strategy, [2], block.search.trials, 0)
    if block.train.label_smoothing or block.train.mixes_images or block.train.awp_from is not None:
        for defense in resolved.defenses.values():
            check_defense(create("defenses", defense), defense.name, block.train)
    return resolved


def with_checkpoints_told_apart(blocks: Mapping[str, ResolvedBlock]) -> dict[str, ResolvedBlock]:
    """Where one architecture comes with several files of weights, each row's name says which it has."""
    files: dict[str, set[Path]] = {}
    for resolved in blocks.values():
        for name, given in resolved.given.items():
            if given.weights and not resolved.block.label:
                files.setdefault(name, set()).add(Path(given.weights))

    def told_apart(name: str, given: GivenModel) -> str:
        if not given.weights or len(others := files.get(name, ())) < 2:
            return name
        ends = (slice(-length, None) for length in count(1))
        end = next(end for end in ends if len({file.parts[end] for file in others}) == len(others))
        return f"{name} ({'/'.join(Path(given.weights).parts[end])})"

    return {
        place: replace(resolved, given={told_apart(*item): item[1] for item in resolved.given.items()})
        for place, resolved in blocks.items()
    }


def ops_of(network: object) -> tuple[Component, ...]:
    if not isinstance(network, GenotypeNetwork):
        return ()
    return tuple(trusted("ops", name) for name in network.ops)


def space_of(network: object) -> Component | None:
    """The space that builds the network, as it is today if it is the user's."""
    if not (isinstance(network, GenotypeNetwork) and isinstance(network.genotype, SpaceGenotype)):
        return None
    if is_built_in("spaces", (space := network.genotype.space).name):
        return space
    today = (
        trusted("spaces", space.name)
        if is_users_code("spaces", space.name)
        else locate("spaces", space.name)[0]
    )
    return today.model_copy(update={"options": space.options})


def _check_threats(resolved: ResolvedBlock) -> None:
    uses: list[tuple[Kind, str, Component, ThreatModel]] = [
        ("measurements", "measurement", one, resolved.test_threat) for one in resolved.measurements.values()
    ]
    if not resolved.block.is_given:
        uses += [("defenses", "defense", one, resolved.threat) for one in resolved.defenses.values()]
    if resolved.search:
        uses.append(("defenses", "search.defense", resolved.search.defense, resolved.threat))
    for kind, role, plugin, threat in uses:
        threat.refuse_unless_served(target_of(kind, plugin), f"The {role} {label(plugin.name)}")


def _check_combination(block: Block) -> None:
    networks = len(block.strategies) + len(block.models)
    if block.has_a_race and (block.candidates.count or block.judge_epochs or block.has_black_box):
        raise InputError("candidates, judge_epochs and black-box attacks need a network that you name.")
    if block.has_a_race and block.train.held_out == 0:
        raise InputError("train.held_out = 0 leaves no images to choose the network on. Raise it.")
    if not block.defenses:
        raise InputError('defenses is empty. For plain training, write defenses = ["standard"].')
    if (block.label is not None or block.weights is not None) and networks > 1:
        raise InputError("label and weights describe one network. Give it rows of its own.")
    if block.is_given and block.strategies:
        raise InputError("A searched network cannot come with weights. Set strategies = [] for these rows.")
    if block.judge_epochs and block.is_given:
        raise InputError("judge_epochs is for models that the grid trains. Give those rows of their own.")
    if "best" in block.judge_epochs and block.train.held_out == 0:
        raise InputError("train.held_out = 0 leaves no images to choose the best epoch by. Raise it.")
    if block.test_norm and block.test_eps is None:
        raise InputError("test_norm needs test_eps, the budget in that norm.")
    if block.stand_in and not (block.is_given and block.see_through):
        raise InputError("stand_in is for a model that comes with weights, and needs see_through left on.")
    if block.strategies and (block.mean or block.std):
        raise InputError("mean and std describe a model that comes with weights; rbnas normalises its own.")


def _measurements(block: Block, folder: Path) -> Iterator[Component]:
    if block.certify or block.sigma:
        yield resolve("measurements", CERTIFY)
    if block.distances:
        yield resolve("measurements", "distances")
    if block.corruptions:
        yield _with_path(resolve("measurements", f"corruptions:folder={quoted(block.corruptions)}"), folder)
    for name in block.measurements:
        yield _with_path(resolve("measurements", name, folder), folder)


def _with_path(plugin: Component, folder: Path) -> Component:
    """The path that one of our own plugins takes starts from the grid's folder, as all others do."""
    option = {LEARNED: "file", "corruptions": "folder"}.get(plugin.name)
    if not (option and (written := plugin.options[option])):
        return plugin
    return plugin.model_copy(
        update={"options": plugin.options | {option: str(user_path(written, folder).resolve())}}
    )


def _teacher(block: Block, folder: Path, attack: Component) -> Component | None:
    named = attack.options["defense"]
    for name in [named] if named else block.defenses:
        new_attacker(resolve_plugin(block, folder, "defenses", name))
    return resolve_defense(block, folder, named) if named else None


def _header(text: str, folder: Path) -> Header | None:
    """That of the model file which `text` names, if it names one."""
    if names_a_plugin("models", text) or not text.lower().endswith(".safetensors"):
        return None
    header = read_header(user_path(text, folder))
    if header is None or (
        isinstance(own := header.architecture, Component) and is_users_code("models", own.name)
    ):
        raise InputError(
            f"{text} lacks its network's code. Name the network, and give this as train.start_from."
        )
    return header


def _from_a_model_file(block: Block, folder: Path) -> Block:
    """A model file that is trained is its network, and the weights to start from."""
    texts = [block.aliases.models.get(name, name) for name in block.models]
    if block.is_given or not any(_header(text, folder) for text in texts):
        return block
    if len(texts) + len(block.strategies) > 1 or block.train.start_from:
        raise InputError(
            "A model file starts from its own weights. Give it rows of its own, without start_from."
        )
    return block.model_copy(update={"train": block.train.model_copy(update={"start_from": texts[0]})})


def _model(block: Block, name: str, folder: Path) -> Architecture:
    text = block.aliases.models.get(name, name)
    if header := _header(text, folder):
        return header.architecture
    model = resolve_model(text, block.network, folder)
    if (
        not (block.chooses and isinstance(model, Component) and model.name in LIBRARIES)
        or block.train.start_from
    ):
        return model
    names_weights = model.name in ("hf", "robustbench") or "." in model.options["name"]
    if names_weights and "pretrained" not in PluginRef.parse(text).options:
        return model.model_copy(update={"options": model.options | {"pretrained": True}})
    return model


def _given(block: Block, name: str, folder: Path) -> GivenModel:
    text = block.aliases.models.get(name, name)
    if parts := in_a_file("models", text):
        text = f"{user_path(parts['file'], folder)}{parts.string[parts.end('file') :]}"
    elif names_onnx(text) or (not is_object(text) and user_path(text, folder).is_file()):
        text = str(user_path(text, folder))
    return GivenModel(
        name=text,
        weights=str(user_path(block.weights, folder)) if block.weights else None,
        mean=block.mean,
        std=block.std,
        size=block.network,
    )
