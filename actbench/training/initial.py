"""The compiled function that gives runs their state before the first step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from actbench.models import Network
from actbench.training.optimizers import Optimizer
from actbench.training.placement import Placement
from actbench.training.step import TrainState, init_state
from actbench.training.workload import Job


class Initializer:
    """Each method takes one job for each lane. Pretrained weights are an argument that all lanes share."""

    def __init__(self, network: Network, optimizer: Optimizer, placement: Placement) -> None:
        self._function = placement.function(functools.partial(init_state, network, optimizer), 4, minor=True)
        self._pretrained = pretrained = network.model_config.model.pretrained
        self._tensors = pretrained and pretrained.abstract

    def __call__(self, jobs: Sequence[Job]) -> TrainState:
        return self._function(*_per_run(jobs), self._pretrained and self._pretrained.read())

    def results(self, jobs: Sequence[Job]) -> TrainState:
        """The state's shapes, types and shardings."""
        return self._function.results(*_per_run(jobs), self._tensors)

    def compile(self, jobs: Sequence[Job]) -> None:
        self._function.compile(*_per_run(jobs), self._tensors)


def _per_run(jobs: Sequence[Job]) -> tuple[Any, ...]:
    reals = jax.tree.map(
        lambda *values: np.array(values, np.float32),
        *[(job.learning_rate, job.hyperparameters, job.recipe) for job in jobs],
    )
    return np.array([job.seed for job in jobs], np.int32), *reals
