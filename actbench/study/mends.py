"""Corrections that change some runs' results, and where each applies. None is part of a run's ID."""

import jax.numpy as jnp
import numpy as np

from actbench.data import TrainingData
from actbench.models import Network
from actbench.models.layers import MOST_COORDINATES
from actbench.models.roles import used_as_vectors
from actbench.training.workload import Mend, Workload

FAULTS: dict[Mend, str] = {
    "batch statistics": "scored batch normalisation with running statistics that lag behind the weights",
    "coordinates": "rounded the inputs to bfloat16, which blurs or merges neighbouring coordinates",
    "decay by role": "applied weight decay to gains or biases with several axes",
}
"""What a run without the mend did."""
_MOST_ROWS = 2**16


def mends_of(workload: Workload) -> tuple[Mend, ...]:
    """The mends that change this workload's results."""
    network, train = Network(workload.model_config), workload.train
    decays = train.weight_decay and not (train.decay_all or workload.own_optimizer)
    applies: dict[Mend, object] = {
        "batch statistics": any(leaf.is_statistic for leaf in network.leaves),
        "coordinates": train.dtype == "bfloat16" and _has_coordinates(workload.data),
        "decay by role": decays and workload.model_config.model.family.source and used_as_vectors(network),
    }
    return tuple(mend for mend, does in applies.items() if does)


def _has_coordinates(data: TrainingData) -> bool:
    """A picture's do, and so do a few columns in which bfloat16 cannot tell all examples apart."""
    x = data.train.x[:_MOST_ROWS]
    if x.ndim != 2 or x.shape[1] > MOST_COORDINATES:
        return False
    rounded = x.astype(jnp.bfloat16).astype(np.float32)
    return data.task.name == "field" or len(np.unique(rounded, axis=0)) < len(np.unique(x, axis=0))
