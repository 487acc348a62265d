"""Turning the names in a block into configured plugins, so that a wrong one is caught before any work."""

from dataclasses import dataclass
from pathlib import Path

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import resolve_dataset
from robustbench_nas.evaluation.attacker_files import LEARNED
from robustbench_nas.evaluation.evaluator import setting_caveats
from robustbench_nas.evaluation.learned_attack import new_attacker
from robustbench_nas.grids.schema import BLACK_BOX, COPY, Block
from robustbench_nas.models.building import Architecture, resolve_model
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.registry import Kind, available, singular
from robustbench_nas.stages.specs import GivenModel
from robustbench_nas.strategies.driver import start_strategy


@dataclass(frozen=True)
class ResolvedBlock:
    """Each mapping's keys are the names that tables show."""

    block: Block
    dataset: Component
    threat: ThreatModel
    test_threat: ThreatModel
    strategies: dict[str, Component]
    search_defense: Component
    search_ops: tuple[Component, ...]
    models: dict[str, Architecture]
    given: dict[str, GivenModel]
    defenses: dict[str, Component]
    attacks: dict[str, Component]
    attackers: dict[str, Component | None]
    """For each column of a learned attack, the defense that trains its attacker; None is the row's own."""
    source: Architecture | None
    """The model behind black-box columns, unless that is a copy."""

    @property
    def has_black_box(self) -> bool:
        return any(column.endswith(BLACK_BOX) for column in self.attacks)


def resolve_block(block: Block, folder: Path) -> ResolvedBlock:
    _check_combination(block)
    columns = [name for name in block.attacks if name != block.ranking_attack]
    columns += [block.ranking_attack] if block.ranking_attack else []
    source = None if block.transfer_from == COPY else _model(block, block.transfer_from, folder)
    attacks = {name: _plugin(block, "attacks", name.removesuffix(BLACK_BOX)) for name in columns}
    resolved = ResolvedBlock(
        block=block,
        dataset=resolve_dataset(block.dataset, folder),
        threat=ThreatModel.parse(block.eps, block.norm),
        test_threat=ThreatModel.parse(block.eps if block.test_eps is None else block.test_eps, block.norm),
        strategies={name: _plugin(block, "strategies", name) for name in block.strategies},
        search_defense=_plugin(block, "defenses", block.search.defense),
        search_ops=tuple(resolve("ops", name) for name in block.search.ops) if block.strategies else (),
        models={name: _model(block, name, folder) for name in block.models if not block.is_given},
        given={name: _given(block, name, folder) for name in block.models if block.is_given},
        defenses={name: _plugin(block, "defenses", name) for name in block.defenses},
        attacks=attacks,
        attackers={
            name: _teacher(block, attack) for name, attack in attacks.items() if attack.name == LEARNED
        },
        source=source,
    )
    if block.is_given and resolved.has_black_box and source is None:
        raise InputError("A model that comes with weights has no copy. Name a model in transfer_from.")
    # Some options can only be judged by the plugin itself.
    for attack in resolved.attacks.values():
        setting_caveats(create("attacks", attack), resolved.test_threat)
    for strategy in resolved.strategies.values():
        start_strategy(strategy, [2], block.search.trials, 0)
    return resolved


def ops_of(network: object) -> tuple[Component, ...]:
    if not isinstance(network, GenotypeNetwork):
        return ()
    return tuple(resolve("ops", name) for name in network.genotype.ops)


def _check_combination(block: Block) -> None:
    networks = len(block.strategies) + len(block.models)
    if networks == 0:
        raise InputError('There is nothing to run. Add strategies = ["abandit"] or models = ["lenet"].')
    if not block.defenses:
        raise InputError('defenses is empty. For plain training, write defenses = ["standard"].')
    if (block.label is not None or block.weights is not None) and networks > 1:
        raise InputError("label and weights describe one network. Give it rows of its own.")
    if block.is_given and block.strategies:
        raise InputError("A searched network cannot come with weights. Set strategies = [] for these rows.")
    if not block.is_given and (block.mean or block.std):
        raise InputError("mean and std describe a model that comes with weights; rbnas normalises its own.")


def _plugin(block: Block, kind: Kind, name: str) -> Component:
    aliases = getattr(block.aliases, kind)
    known = [*aliases, *available(kind)]
    if name not in aliases and name.partition(":")[0].strip() not in known:
        raise InputError(
            f"{kind}: unknown {singular(kind)} {name!r}. {suggest(name.partition(':')[0], known)}"
        )
    return resolve(kind, aliases.get(name, name))


def _teacher(block: Block, attack: Component) -> Component | None:
    if attack.options["file"] or block.is_given:
        raise InputError(
            "In a grid, the attack 'learned' takes its attacker from a network that the grid trains. "
            "For a file, use rbnas evaluate."
        )
    named = attack.options["defense"]
    for name in [named] if named else block.defenses:
        new_attacker(_plugin(block, "defenses", name))
    return _plugin(block, "defenses", named) if named else None


def _model(block: Block, name: str, folder: Path) -> Architecture:
    return resolve_model(block.aliases.models.get(name, name), block.network, folder)


def _given(block: Block, name: str, folder: Path) -> GivenModel:
    text = block.aliases.models.get(name, name)
    is_file = ".py:" in text or user_path(text, folder).is_file()
    return GivenModel(
        name=str(user_path(text, folder)) if is_file else text,
        weights=str(user_path(block.weights, folder)) if block.weights else None,
        mean=block.mean,
        std=block.std,
        size=block.network,
    )
