"""This module describes a data set in plain values."""

from dataclasses import asdict
from typing import Any

import numpy as np

from actbench.data.dataset import Dataset
from actbench.tasks.heads import Regression


def describe(dataset: Dataset, source: str) -> dict[str, Any]:
    """Return what `actbench data` shows, as JSON values. Of the test split it gives only the size."""
    training, task = dataset.training, dataset.training.task
    seen = {name: split for name, split in dataset.splits.items() if name != "test"}
    counts = {}
    if dataset.classes:
        labels = {name: task.labels(each.y) for name, each in seen.items()}
        counts = {name: np.bincount(y[y >= 0], minlength=len(dataset.classes)) for name, y in labels.items()}
    targets = []
    if isinstance(task, Regression):
        in_units = training.train.y * np.array(task.unit) + np.array(task.offset)
        targets = [{"min": float(y.min()), "mean": float(y.mean()), "max": float(y.max())} for y in in_units.T]
    return {
        "source": source,
        "task": task.name,
        "head": task.head if isinstance(task, Regression) else None,
        "metrics": list(task.metrics),
        "in_shape": None if task.name == "language" else list(training.in_shape),
        "dtype": training.train.x.dtype.name,
        "unit": dataset.unit,
        "tokenizer": dataset.tokenizer,
        "out_dim": task.out_dim,
        "fingerprint": training.fingerprint,
        "splits": [
            {"name": name, "examples": len(split), "origin": dataset.origins.get(name, "")}
            for name, split in dataset.splits.items()
        ],
        "classes": [
            {"label": label} | {name: int(each[index]) for name, each in counts.items()}
            for index, label in enumerate(dataset.classes)
        ],
        "targets": targets,
        "columns": [asdict(column) for column in dataset.columns],
        "warnings": list(dataset.warnings),
    }
