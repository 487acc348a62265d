"""The refusal of a library's weights that give features, and no classes."""

from robustbench_nas.core.errors import InputError


def no_classifier(name: str, missing: str | None = None) -> InputError:
    detail = f" (no trained weights for {missing})" if missing else ""
    return InputError(
        f"{name} has no trained classifier{detail}. Name a model that was trained to classify, give your "
        "own weights with --weights, or train a head on it with rbnas train."
    )
