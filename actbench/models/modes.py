"""The usual ways in which a Flax module is told whether it is training."""

import inspect
from collections.abc import Iterable
from typing import Any

from flax import nnx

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
    """`nnx.Sequential` hands `rngs` to its layers, though newer Flax does not name that argument."""
    handed_on = ["rngs"] if type(module).__call__ is nnx.Sequential.__call__ else []
    return [*inspect.signature(module.__call__).parameters, *handed_on]
