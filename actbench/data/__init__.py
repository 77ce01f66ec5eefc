"""Data sources, splits and tasks."""

from actbench.data.dataset import Dataset, Split, TrainingData
from actbench.data.loading import load_dataset
from actbench.data.tasks import Task

__all__ = ["Dataset", "Split", "Task", "TrainingData", "load_dataset"]
