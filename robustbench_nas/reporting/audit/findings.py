"""An audit's results for each scorer, and a verdict in words."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen
from robustbench_nas.reporting.audit import statistics
from robustbench_nas.store.samples import FEWEST_NETWORKS, TrainedSample

Truth = Literal["loss", "robust", "clean"]
BASELINES = ("parameters", "multiply-adds")
GOOD_TAU, FAIR_COST, LOW_CEILING = 0.5, 1 / 3, 0.3
_RUNAWAY_LOSS = 1000  # A few images can send a network's logits, and so its mean loss, into the millions.
_SAFE_REGRET = 0.25  # This is a fraction of a random third's regret.


class Scores(NamedTuple):
    values: Sequence[float]
    seconds: float
    """For one network."""
    hardware: tuple[str, ...]
    can_be_halved: bool
    warnings: tuple[str, ...] = ()


class ScorerFindings(Frozen):
    scorer: str
    tau: float | None
    interval: tuple[float, float] | None
    regret: float
    regret_of_top_third: float
    seconds: float
    cost_share: float | None
    """The scorer's time over a final training's, or None if the two ran on unlike hardware."""
    verdict: str = ""
    scores: tuple[float, ...]


class Audit(Frozen):
    format: Literal[1] = 1
    command: str
    dataset: str
    threat: ThreatModel
    space: str
    objective: Truth
    seeds: int
    held_out: int
    check_steps: int
    truth: tuple[float, ...]
    """Each network's mean over seeds."""
    diverged: int
    """How many networks are left out, because a training of theirs diverged."""
    ceiling: float | None
    random_regret: float
    random_regret_of_third: float
    training_seconds: float
    hardware: tuple[str, ...]
    scorers: tuple[ScorerFindings, ...]
    verdict: str
    warnings: tuple[str, ...]


def audit(sample: TrainedSample, scored: Mapping[str, Scores], objective: Truth, command: str) -> Audit:
    kept = [number for number, trained in enumerate(sample.networks) if None not in trained.seeds]
    if len(kept) < FEWEST_NETWORKS:
        raise InputError(f"Only {len(kept)} networks trained without diverging. Try a lower train.lr.")
    sign = -1 if objective == "loss" else 1
    networks = [sample.networks[number] for number in kept]
    outcomes = [[sign * getattr(seed, objective) for seed in network.seeds] for network in networks]
    runaways = sum(min(seeds) < -_RUNAWAY_LOSS for seeds in outcomes)
    worst = min((one for seeds in outcomes for one in seeds if one >= -_RUNAWAY_LOSS), default=-_RUNAWAY_LOSS)
    outcomes = [[max(one, worst) for one in seeds] for seeds in outcomes]
    runaway = f"Networks whose loss is over {_RUNAWAY_LOSS:,}, and counts as the next worst: {runaways}."
    merit, seconds = list(map(fmean, outcomes)), fmean(network.seconds for network in networks)
    rows, third = [], math.ceil(len(kept) / 3)
    for name, scores in scored.items():
        values = [scores.values[number] for number in kept]
        tau = statistics.rank_correlation(values, merit)
        rows.append(
            ScorerFindings(
                scorer=name,
                tau=tau,
                interval=None if tau is None else statistics.correlation_interval(tau, len(kept)),
                regret=statistics.regret(values, merit, 1),
                regret_of_top_third=statistics.regret(values, merit, third),
                seconds=scores.seconds,
                cost_share=scores.seconds / seconds if scores.hardware == sample.hardware else None,
                scores=tuple(values),
            )
        )
    random_regret, ceiling = max(merit) - fmean(merit), statistics.noise_ceiling(outcomes)
    of_random_third = statistics.regret([0] * len(kept), merit, third)
    verdicts = [_verdict(row, rows, scored[row.scorer].can_be_halved, of_random_third) for row in rows]
    overall = _overall(rows, ceiling)
    if len(set(merit)) == 1:
        verdicts = ["nothing to rank"] * len(rows)
        overall = (
            "Every network ended alike, so no scorer can be evaluated. Train for longer, or rank by loss."
        )
    warned = Counter(code for network in networks for code in network.warnings)
    return Audit(
        command=command,
        dataset=sample.dataset,
        threat=sample.threat,
        space=sample.space,
        objective=objective,
        seeds=min(map(len, outcomes)),
        held_out=sample.held_out,
        check_steps=sample.check_steps,
        truth=tuple(sign * value for value in merit),
        diverged=len(sample.networks) - len(kept),
        ceiling=ceiling,
        random_regret=random_regret,
        random_regret_of_third=of_random_third,
        training_seconds=seconds,
        hardware=tuple(
            sorted({*sample.hardware, *(name for one in scored.values() for name in one.hardware)})
        ),
        scorers=tuple(
            row.model_copy(update={"verdict": text}) for row, text in zip(rows, verdicts, strict=True)
        ),
        verdict=overall,
        warnings=(
            *([runaway] if runaways else []),
            *(f"Networks whose training warned of {code}: {count}." for code, count in warned.items()),
            *(f"{name} warned of {code}." for name, scores in scored.items() for code in scores.warnings),
        ),
    )


def _has_signal(row: ScorerFindings) -> bool:
    return row.interval is not None and row.interval[0] > 0


def _is_costly(row: ScorerFindings) -> bool:
    return row.cost_share is not None and row.cost_share > FAIR_COST


def _verdict(row: ScorerFindings, rows: Sequence[ScorerFindings], halves: bool, random_third: float) -> str:
    if row.tau is None or row.interval is None:
        return "tells no networks apart"
    if not _has_signal(row):
        return "prefers worse networks" if row.interval[1] < 0 else "no signal shown"
    rivals = [other for other in rows if other.scorer in BASELINES and (other.tau or 0) >= row.tau]
    if rivals and row.scorer not in BASELINES:
        return f"no better than counting {rivals[0].scorer}"
    verdict = "ranks well" if row.tau >= GOOD_TAU else "weak signal"
    if row.cost_share is None or _is_costly(row):
        verdict += ", at a cost not compared" if row.cost_share is None else ", but is costly"
    is_safe = row.regret_of_top_third <= _SAFE_REGRET * random_third
    return f"{verdict}; supports halving" if halves and is_safe else verdict


def _overall(rows: Sequence[ScorerFindings], ceiling: float | None) -> str:
    if telling := list(filter(_has_signal, rows)):
        cheap = [row for row in telling if not _is_costly(row)]
        best = max(cheap or telling, key=lambda row: (row.tau, row.scorer in BASELINES))
        if best.cost_share is None:
            return (
                f"{best.scorer} leads. It ran on other hardware than the sample, so its cost is not compared."
            )
        if not cheap:
            return f"{best.scorer} has a signal, but costs over a third of a final training."
        strength = "is worth searching with" if (best.tau or 0) >= GOOD_TAU else "has only a weak signal"
        return f"Of the scorers that cost at most a third of a training, {best.scorer} leads. It {strength}."
    if ceiling is not None and ceiling < LOW_CEILING:
        return "Seeds differ about as much as networks do, so no scorer could show a signal. Use more seeds."
    return (
        "No scorer is shown to rank these networks better than chance, so a search with one may gain nothing."
    )
