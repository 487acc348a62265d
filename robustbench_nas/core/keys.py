"""What a stage's key is made of.

A key leaves out a value that was implied before its setting existed, so that adding a setting keeps stored
results. The two tables below hold those values. They are not the defaults that users get, and an entry never
changes once it is released.
"""

from typing import Any

from pydantic import BaseModel

NOT_KEYED = "not keyed"
"""Marks a setting that keys always leave out: a file's path, or a choice that changes no number."""

_LOOP = {
    "warmup": 0.0,
    "milestones": (0.5, 0.75),
    "step_factor": 0.1,
    "nesterov": False,
    "decay_batch_norm": True,
    "eps_scale": 1.0,
    "mixup": 0.0,
    "cutmix": 0.0,
    "label_smoothing": 0.0,
    "awp": 0.0,
    "awp_from": None,
    "cycle_momentum": False,
    "batch_norm_momentum": None,
    "pad_mode": "zeros",
    "balance": False,
}
LEFT_OUT_FIELDS: dict[str, dict[str, Any]] = {
    "Component": {"uses": ()},
    "NetworkSize": {"max_multiply_adds": None},
    "ThreatModel": {"plugin": None, "smoothing": None},
    "DataRef": {"without_test_images": False},
    "SearchSettings": _LOOP | {"scorer": None},
    "TrainSettings": _LOOP
    | {
        "check": "quick",
        "on_escape": "switch",
        "average": 0.0,
        "average_warmup": False,
        "average_statistics": True,
        "threshold_stem": False,
        "extra_share": 0.0,
        "recover": False,
        "batch_parts": 1,
        "sync_batch_norm": False,
    },
    "SearchSpec": {"version": 1, "space": None, "scorer": None},
    "TrialTraining": {"scorer": None},
    "TrialSpec": {"version": 1},
    "ScoresSpec": {"version": 1},
    "TrainSpec": {"version": 1, "space": None, "start_from": None, "extra_images": None, "fine_tuning": None}
    | {"keeps_defense": False},
    "EpochSpec": {"version": 1},
    "LoadSpec": {"version": 1},
    "EvaluateSpec": dict.fromkeys(("see_through", "stand_in", "averaged_passes", "batch_size"))
    | {"version": 1, "attacker": None, "target": None, "counts_passes": False, "keeps_images": False},
}
"""By the name of the class."""

_RETIRED_FIELDS: dict[str, dict[str, Any]] = {
    "SearchSettings": {"robust_weight": 0.0},
    "FineTuning": {"frozen": []},
}
"""Fields that are gone stay in the keys, so that removing one keeps stored results too."""

_EARLIER_NAMES = {"fine_tuning": "intake"}
"""A field that is renamed keeps its first name in the keys."""

_READING = {"label_file": None, "first_label": 0, "bits": None, "background": None}
LEFT_OUT_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("attacks", "autoattack"): {"rand": False},
    **{
        ("attacks", name): {"precision": "auto"}
        for name in ("bim", "mi-fgsm", "pgd", "cw", "apgd-ce", "apgd-t", "cascade")
    },
    ("datasets", "npz"): _READING,
    ("datasets", "folder"): _READING
    | {"label_column": None, "class_names": None, "orientation": "auto", "interpolation": "bilinear"},
    ("defenses", "fgsm-rs"): {"clip_start": True, "gce": 0.0, "mode": "train"},
    ("defenses", "n-fgsm"): {"clip_start": True, "mode": "train"},
    **{
        ("defenses", name): {"start": "authors"}
        for name in ("pgd", "trades", "mart", "rnn-adv", "rnn-trades", "me-net")
    },
    ("spaces", "residual"): {"denoise": True, "plain": False},
    ("models", "hf"): {"template": None, "class_names": None},
    ("models", "preact-resnet18"): {"shortcut": "raw"},
}
"""By a built-in plugin's kind and name. Model files leave these out too."""


def identity(value: Any) -> Any:
    """`value` as JSON, without what changes no result, such as the `path` at which a file lies."""
    if isinstance(value, BaseModel):
        left_out = LEFT_OUT_FIELDS.get(type(value).__name__, {}) | {"traces": ()}
        return _RETIRED_FIELDS.get(type(value).__name__, {}) | {
            _EARLIER_NAMES.get(name, name): identity(getattr(value, name))
            for name, field in type(value).model_fields.items()
            if name != "path"
            and NOT_KEYED not in field.metadata
            and not (name in left_out and getattr(value, name) == left_out[name])
        }
    return [identity(item) for item in value] if isinstance(value, tuple) else value
