"""Data sources, splits and tasks."""

from actbench.data.dataset import Dataset, Split, TrainingData
from actbench.data.describe import describe
from actbench.data.loading import load_dataset, prepare_dataset
from actbench.data.sources import all_sources
from actbench.tasks.heads import Task

__all__ = ["Dataset", "Split", "Task", "TrainingData", "all_sources", "describe", "load_dataset", "prepare_dataset"]
