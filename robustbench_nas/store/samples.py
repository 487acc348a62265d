"""An audit's trained sample: networks, and how each did after proper trainings. Later audits can reuse it."""

from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue, ValidationError

from robustbench_nas.core.component import StoredComponent
from robustbench_nas.core.errors import InputError, first_reason
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import Measures
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Count, Frozen, Positive
from robustbench_nas.store.versions import refuse_newer

FEWEST_NETWORKS, MOST_NETWORKS = 5, 2000
_MOST_BYTES = 10**8


class TrainedNetwork(Frozen):
    network: GenotypeNetwork
    seeds: tuple[Measures | None, ...] = Field(min_length=1)
    """The measures of each seed, with None for a training that diverged."""
    seconds: Positive
    """The mean time of one training."""
    warnings: tuple[str, ...] = ()
    """The codes of its trainings' warnings."""


class TrainedSample(Frozen):
    format: Literal[1] = 1
    dataset: str
    fingerprint: str
    threat: ThreatModel
    space: str
    defense: StoredComponent
    train: dict[str, JsonValue]
    held_out: Count
    check_steps: Count
    hardware: tuple[str, ...]
    networks: tuple[TrainedNetwork, ...] = Field(min_length=FEWEST_NETWORKS, max_length=MOST_NETWORKS)


def read_sample(path: Path) -> TrainedSample:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(
                f"{path} is too large for a sample, which has at most {_MOST_BYTES // 10**6} MB."
            )
        return TrainedSample.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the sample {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The sample {path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        refuse_newer(path, TrainedSample)
        place = ".".join(map(str, error.errors()[0]["loc"])) or "the top"
        raise InputError(
            f"{path} is not the sample.json of an audit. At {place}: {first_reason(error)}."
        ) from None
