"""This package reads a data source, splits and scales it, and gives it a fingerprint.

`loading.load_dataset` is the way in, and `dataset.Dataset` is the result. The names below are imported on first use, so
that `judge` can read a table without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actbench.data.dataset import Dataset, Split, TrainingData
    from actbench.data.loading import all_sources, load_dataset, prepare_dataset

__all__ = ["Dataset", "Split", "TrainingData", "all_sources", "load_dataset", "prepare_dataset"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'actbench.data' has no attribute {name!r}")
    home = "dataset" if name in ("Dataset", "Split", "TrainingData") else "loading"
    return getattr(importlib.import_module(f"actbench.data.{home}"), name)
