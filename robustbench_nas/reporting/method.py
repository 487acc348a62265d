"""A run's method in words, from the specs of its stages: all that is needed to repeat a row."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from robustbench_nas.core.genotype import GenotypeNetwork, SpaceGenotype
from robustbench_nas.core.manifest import Manifest, Row, SeedRun
from robustbench_nas.core.results import ModelResult
from robustbench_nas.core.text import counted
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.plugins.objects import label
from robustbench_nas.reporting.genotypes import in_words
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.versions import todays_spec
from robustbench_nas.training.settings import TrainSettings

Spec = dict[str, Any]
Facts = dict[str, str]
"""Sentences, by their topics."""
_MOST_ROWS = 200
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "muon": "Muon"}
_IN_WORDS = ("optimizer", "lr", "schedule", "epochs", "epoch_images", "batch_size", "eps_scale")
_DEFAULTS = 'A key that is not named has the value that it has with defaults = "fixed".'


class Paragraph(NamedTuple):
    """What all rows on one dataset share, and then what each has of its own."""

    text: str
    rows: list[str]


def method_of(manifest: Manifest, run: RunFolder) -> list[Paragraph]:
    specs, rows = _Specs(run), [row for table in manifest.tables for row in table.rows]
    by_data: dict[str, list[tuple[Row, SeedRun]]] = {}
    attacks: dict[str, dict[str, None]] = {}
    for row, seed in ((one, seed) for one in rows[:_MOST_ROWS] for seed in one.runs):
        if clean := specs[seed.clean]:
            data, limit = _plugin(clean["data"]["dataset"] | {"name": row.dataset}), clean["data"]["limit"]
            images = f"the first {counted(limit, 'test image')}" if limit else "all test images"
            by_data.setdefault(where := f"On {data}, models were attacked on {images}", []).append(
                (row, seed)
            )
            attacks.setdefault(where, {}).update(dict.fromkeys(_attacks(row, seed, specs)))
    found = [
        _paragraph(f"{where}, with {'; '.join(attacks[where]) or 'no attack'}.", models, specs)
        for where, models in by_data.items()
    ]
    rest = f" The rows after the first {_MOST_ROWS} are described in their stages' spec.json."
    return [*found, Paragraph(_DEFAULTS + rest * (len(rows) > _MOST_ROWS), [])] if found else []


class _Specs(dict[str, Spec]):
    """A spec that is missing or damaged is empty."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def __missing__(self, key: str) -> Spec:
        self[key] = {}
        with suppress(OSError, ValueError):
            self[key] = todays_spec(json.loads(self.run.stage(key).spec_file.read_bytes()))
        return self[key]


def _paragraph(opening: str, runs: list[tuple[Row, SeedRun]], specs: _Specs) -> Paragraph:
    firsts = {seed.model: (row, seed) for row, seed in reversed(runs)}
    models = [firsts[key] for key in dict.fromkeys(seed.model for _, seed in runs)]
    facts = [_facts(seed.model, specs) for _, seed in models]
    shared = {topic: text for topic, text in facts[0].items() if all(one.get(topic) == text for one in facts)}
    seeds: dict[tuple[str, str], list[str]] = {}
    for (row, seed), own in zip(models, facts, strict=True):
        name = f"{row.network} + {row.defense}" + (f" ({row.sweep})" if row.sweep else "")
        text = _sentences({topic: text for topic, text in own.items() if topic not in shared})
        seeds.setdefault((name, text), []).append(str(seed.seed))
    lines = [
        f"{name}, seed{'s' * (len(numbers) > 1)} {', '.join(numbers)}. {text}".strip()
        for (name, text), numbers in seeds.items()
    ]
    return Paragraph(
        f"{opening} {_sentences(shared)}".strip(), [*lines, *dict.fromkeys(_helpers(runs, specs))]
    )


def _sentences(facts: Facts) -> str:
    """A topic with a dot is one key, and the keys of a section share a sentence."""
    sentences = [text for topic, text in facts.items() if "." not in topic]
    for section, words in (("search", "Search keys"), ("train", "Training keys")):
        if keys := [text for topic, text in facts.items() if topic.startswith(f"{section}.")]:
            sentences.append(f"{words}: {', '.join(keys)}.")
    return " ".join(sentences)


def _attacks(row: Row, seed: SeedRun, specs: _Specs) -> Iterator[str]:
    for column, key in seed.attacks.items():
        if spec := specs[key]:
            own = {name: spec.get(name) for name in ("target", "averaged_passes")}
            own["see_through"] = False if spec.get("see_through") is False else None
            attack = _plugin(spec["attack"] | {"options": spec["attack"]["options"] | own})
            name = column.partition(":")[0].partition(" (")[0]
            named = attack if name == attack.partition(" ")[0] else f"{name}, which is {attack},"
            yield f"{named} at {row.threat}" + ", as a black-box attack" * bool(spec.get("source"))


def _helpers(models: list[tuple[Row, SeedRun]], specs: _Specs) -> Iterator[str]:
    """Describes the other models that attacks used."""
    roles = {"source": "The source of black-box images", "stand_in": "The surrogate for gradients"}
    for (row, seed), (field, role) in product(models, roles.items()):
        for key in dict.fromkeys(filter(None, (specs[one].get(field) for one in seed.attacks.values()))):
            facts, own = _facts(key, specs), _facts(seed.model, specs)
            other = _sentences({topic: text for topic, text in facts.items() if own.get(topic) != text})
            alike = " It was trained like that model, from another seed." * (
                "length" in facts and "length" in own
            )
            yield f"{role} for {row.network} + {row.defense}, seed {seed.seed}.{alike} {other}".strip()


def _facts(key: str, specs: _Specs) -> Facts:
    spec, record = specs[key], specs.run.stage(key).record()
    result = record.result if record and isinstance(record.result, ModelResult) else ModelResult(parameters=0)
    state = {} if record else {"state": "This was the plan, and the model is not finished."}
    match spec.get("kind"):
        case "load":
            given = {name: spec["path"].get(name) for name in ("weights", "mean", "std")}
            model = _plugin({"name": spec["path"]["name"], "options": given})
            return {"network": f"The model {model} came trained."}
        case "epoch":
            return _facts(spec["training"], specs) | {"epoch": f"The {spec['epoch']} epoch was evaluated."}
        case "chosen" if result.selection:
            training = spec["trainings"][spec["labels"].index(result.selection.winner)]
            choice = f"It was the best of {counted(len(spec['labels']), 'candidate')} on held-out images."
            return dict(_training(training, result, specs)) | {"choice": choice}
        case "train":
            return dict(_training(spec, result, specs)) | state
    return state


def _training(spec: Spec, result: ModelResult, specs: _Specs) -> Iterator[tuple[str, str]]:
    yield from _network(spec["network"], specs)
    if start := spec.get("start_from"):
        yield "start", f"Training started from the weights in {_name(start['name'])}."
    if extra := spec.get("extra_images"):
        yield "extra", f"Extra images came from {_name(extra['name'])}."
    if tuning := _written(spec.get("fine_tuning") or {}, skips_false=True):
        yield "tuning", f"It was set up with {tuning}."
    keys, threat = TrainSettings().model_dump(mode="json") | spec["settings"], ThreatModel(**spec["threat"])
    yield "defense", f"The defense was {_plugin(spec['defense'])}."
    scale = keys["eps_scale"]
    scaled = f"{scale:g} times {threat}, which is {scale * threat.eps:.3g}" if scale != 1 else threat
    if spec["defense"]["name"] != "standard":
        yield "eps", f"The training's budget was {scaled}."
    optimizer = f"{_OPTIMIZERS[keys['optimizer']]}, with a {keys['schedule']} schedule"
    yield "optimizer", f"The optimiser was {optimizer} and a highest rate of {keys['lr']:g}."
    images = f" of at most {keys['epoch_images']:,} images" if keys["epoch_images"] else ""
    yield (
        "length",
        f"Training took {counted(keys['epochs'], 'epoch')}{images}, in batches of {keys['batch_size']}.",
    )
    if result.kept_epoch and result.kept_epoch != keys["epochs"]:
        yield "epoch", f"Epoch {result.kept_epoch} was kept."
    yield from _changed("train", keys, TrainSettings(), _IN_WORDS)


def _network(network: Spec, specs: _Specs) -> Iterator[tuple[str, str]]:
    if "name" in network:
        yield "network", f"The network was {_plugin(network)}."
    elif "genotype" in network:
        given = GenotypeNetwork.model_validate(network)
        size = "" if isinstance(given.genotype, SpaceGenotype) else f"; {_written(network['size'])}"
        yield "network", f"The network had {'; '.join(in_words(given.genotype))}{size}."
    elif search := specs[network["search"]]:
        plugins = {kind: _plugin(search[kind]) for kind in ("space", "scorer") if search.get(kind)}
        keys = search["settings"] | plugins | {"defense": _plugin(search["defense"])}
        yield "network", f"The network was found by {_plugin(search['strategy'])}."
        if network["size"] != {"channels": 16, "cells": None, "stem_stride": 1}:
            yield "size", f"It was built with {_written(network['size'])}."
        yield from _changed("search", keys, SearchSettings(), ())


def _changed(section: str, keys: Spec, fixed: BaseModel, said: Collection[str]) -> Iterator[tuple[str, str]]:
    for key, default in fixed.model_dump(mode="json").items():
        if key not in said and keys.get(key, default) not in (default, None):
            yield f"{section}.{key}", _written({key: keys[key]})


def _name(text: str) -> str:
    """A file's folders say more about the user's machine than about the method."""
    return label(Path(text).name if Path(text).is_absolute() else text)


def _plugin(component: Spec) -> str:
    name, options = _name(component["name"]), _written(component["options"])
    return f"{name} ({options})" if options else name


def _written(keys: Spec, *, skips_false: bool = False) -> str:
    return ", ".join(
        f"{key}={_name(value) if isinstance(value, str) else json.dumps(value)}"
        for key, value in keys.items()
        if value is not None and (value or not skips_false)
    )
