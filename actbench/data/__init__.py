"""This package reads a data source, splits and scales it, and gives it a fingerprint.

`loading.load_dataset` is the way in, and `dataset.Dataset` is the result. The names below are imported on first use, so
that `judge` can read a table without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actbench.data.dataset import Dataset, Split, TrainingData
    from actbench.data.loading import all_sources, load_dataset, prepare_dataset
    from actbench.tasks.heads import Task

__all__ = ["Dataset", "Split", "Task", "TrainingData", "all_sources", "load_dataset", "prepare_dataset"]

_HOMES = {
    **dict.fromkeys(("Dataset", "Split", "TrainingData"), "data.dataset"),
    **dict.fromkeys(("all_sources", "load_dataset", "prepare_dataset"), "data.loading"),
    "Task": "tasks.heads",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'actbench.data' has no attribute {name!r}")
    return getattr(importlib.import_module(f"actbench.{_HOMES[name]}"), name)
