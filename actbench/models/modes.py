"""The usual ways in which a Flax module is told whether it is training."""

import inspect
from collections.abc import Iterable
from typing import Any

_IN_TRAINING = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def mode_keywords(names: Iterable[str], train: bool) -> dict[str, Any]:
    """The value of each of these names that is a mode."""
    return {name: _IN_TRAINING[name] == train for name in names if name in _IN_TRAINING}


def call_parameters(module: Any) -> list[str]:
    return list(inspect.signature(module.__call__).parameters)
