"""Run folders with chosen outcomes, made without training anything."""

import io
import random

from rich.console import Console

from robustbench_nas.core.genotype import Cell, Edge, Genotype
from robustbench_nas.core.manifest import Manifest, PlannedStage, Row, SeedRun, Table
from robustbench_nas.core.records import Environment, Failure, Record
from robustbench_nas.core.results import ModelResult, Outcome, ResultWarning, SearchResult
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import digest
from robustbench_nas.reporting.report import load_report, write_report
from robustbench_nas.reporting.terminal import print_leaderboard, print_tables
from robustbench_nas.store.run_folder import RunFolder

CPU = Environment(device="cpu", hardware="Abacus 9", threads=2, versions={"torch": "2.11"})
GENOTYPE = Genotype(cells=[Cell(reduction=False, nodes=[[Edge(op="skip", source=0)]])])
COLUMNS = {
    "table1": ["FGSM", "PGD-40", "PGD-100", "cascade"],
    "table2": [
        "MI-FGSM",
        "BIM",
        "PGD",
        "MI-FGSM (black-box)",
        "BIM (black-box)",
        "PGD (black-box)",
        "cascade",
    ],
    "table3": ["MI-FGSM", "PGD-7", "PGD-20", "cascade"],
}


def span(start, stop=None):
    """The mask of images range(start, stop)."""
    return sum(1 << image for image in (range(start) if stop is None else range(start, stop)))


class FakeRun:
    def __init__(self, root, images=100):
        self.folder = RunFolder(root)
        self.images = images
        self.stages = {}
        self.tables = []
        self.test_sets = {}

    def stage(self, kind, identity, result, parents=(), seconds=90, environment=CPU):
        """`result` is a stage's result, a Failure, or None for a stage that hasn't run."""
        key = f"{kind}-{digest(identity)}"
        if key not in self.stages:
            self.stages[key] = PlannedStage(key=key, label=f"{kind} {identity[0]}", parents=parents)
            folder = self.folder.stage(key)
            folder.path.mkdir(parents=True)
            if isinstance(result, Failure):
                folder.failure_file.write_text(result.model_dump_json())
            elif result:
                record = Record(key=key, result=result, seconds=seconds, environment=environment)
                folder.record_file.write_text(record.model_dump_json())
        return key

    def outcome(self, mask, family="other", warnings=()):
        return Outcome(
            attack=family, family=family, images=self.images, correct=f"{mask:x}", warnings=warnings
        )

    def row(self, network, *seeds, defense="pgd", dataset="digits", eps=0.3, test_set="all", **options):
        """Each seed maps columns to masks or results; "clean", "model" and "search" are optional."""
        strategy = options.get("strategy")
        runs = [
            self._seed(dict(given), (network, dataset, eps, seed), defense, test_set, strategy)
            for seed, given in zip(options.get("seeds", range(len(seeds))), seeds, strict=True)
        ]
        return Row(
            network=network,
            defense=defense,
            strategy=strategy,
            dataset=dataset,
            test_set=test_set,
            threat=ThreatModel(norm="linf", eps=eps),
            transfer_source=options.get("transfer_source"),
            runs=runs,
        )

    def _seed(self, given, identity, defense, test_set, strategy):
        found = given.pop("search", SearchResult(genotype=GENOTYPE, trials=(), distinct_networks=1))
        search = self.stage("search", identity, found, **given.pop("cost", {})) if strategy else None
        trained = given.pop("model", ModelResult(parameters=89_000))
        model = self.stage("train", (*identity, defense), trained, [search] if search else [])
        keys = {}
        for column, result in {"clean": span(self.images), **given}.items():
            if isinstance(result, int):
                result = self.outcome(result, "clean" if column == "clean" else "other")
            keys[column] = self.stage("evaluate", (column, model, test_set), result, [model])
        return SeedRun(seed=identity[-1], search=search, model=model, clean=keys.pop("clean"), attacks=keys)

    def table(self, *rows, name="main", title="Results", **options):
        columns = list(dict.fromkeys(column for row in rows for run in row.runs for column in run.attacks))
        self.tables.append(Table(name=name, title=title, columns=columns, rows=rows, **options))

    def save(self, reduced=None, command="rbnas bench --grid mine"):
        self.folder.write_manifest(
            Manifest(
                grid="mine",
                profile="demo",
                grid_digest="0",
                command=command,
                reduced=reduced,
                tables=self.tables,
                test_sets=self.test_sets,
                stages=list(self.stages.values()),
            )
        )

    def report(self, **about):
        self.save(**about)
        return load_report(self.folder)

    def files(self, **about):
        write_report(self.report(**about), self.folder)
        return {file.name: file.read_text(encoding="utf-8") for file in self.folder.report_folder.glob("*.*")}

    def screen(self, width=80, **about):
        return on_screen(self.report(**about), width)


def on_screen(report, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_tables(report, console)
    print_leaderboard(report, console)
    return console.file.getvalue()


def paper_like(root, seeds):
    """The built-in grid's four tables, with arbitrary outcomes."""
    run = FakeRun(root, images=360)
    stream = random.Random(0)
    short = [ResultWarning(code="short-reach", message="10 steps of 0.01 can't reach ε 0.3.")]

    def seed(columns, level):
        return {
            column: run.outcome(
                span(level + stream.randrange(9)),
                "transfer" if "black" in column else "other",
                short * ("BIM" in column),
            )
            for column in columns
        }

    def row(network, columns, **options):
        level = stream.randrange(100, 340)
        strategy = None if network == "lenet" else network
        return run.row(network, *(seed(columns, level) for _ in range(seeds)), strategy=strategy, **options)

    networks = ["lenet", "abandit", "ucbnas-pruning"]
    for name, columns in COLUMNS.items():
        source = "copy" if name == "table2" else None
        rows = [row(network, columns, transfer_source=source) for network in networks]
        run.table(*rows, name=name, published=f"abanditnas-{name}", show_cost=not source)
    defenses = ["standard", "fgsm-rs", "pgd", "trades", "rnn-adv", "rnn-trades"]
    cross = [row(network, ["cascade"], defense=defense) for network in networks for defense in defenses]
    run.table(*cross, name="table4", layout="cross")
    return run
