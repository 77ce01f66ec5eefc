"""Batch normalisation's statistics, measured afresh for the weights that are to be scored.

A running average lags behind the weights, by more for some activations and momenta than for others. So it decides
nothing: every score comes from the mean statistics of fixed training batches under the weights as they are.
"""

import jax
import jax.numpy as jnp
import numpy as np

from actbench.models import Network, Tree, Weights
from actbench.training.workload import Workload

_EXAMPLES = 2048
_MOST_BATCHES = 32
_HUGE = 2.0**100


def measured_state(workload: Workload, network: Network, weights: Weights, x: jax.Array, y: jax.Array) -> Tree:
    """The model's state with new statistics. `x` and `y` are the whole training split, or its `streamed_batches`.

    A layer's momentum m is not known, but a step from s leaves m s + (1 - m) b for a batch's statistic b. A step from 0
    and one from a huge s give both m and b. The statistics do not affect a step's outputs, so XLA takes one pass.
    """
    data, named = workload.data, network.named(weights)
    paths = [leaf.path for leaf in network.leaves if leaf.is_statistic]

    def after_step(start: float, inputs: jax.Array) -> dict[str, jax.Array]:
        before = network.from_named(named | {path: jnp.full_like(named[path], start) for path in paths})
        with workload.precision():
            after = network.named(before._replace(state=network.apply(before, inputs, train=True)[1]))
        return {path: after[path] for path in paths}

    def of_batch(batch: jax.Array) -> dict[str, jax.Array]:
        inputs = data.inputs(batch if data.streamed else data.gather(x, y, batch)[0])
        from_zero, from_huge = after_step(0, inputs), after_step(_HUGE, inputs)
        shares = {path: 1 - (from_huge[path] - from_zero[path]) / _HUGE for path in paths}
        # A layer that is frozen, or never called, keeps what it has.
        return {path: jnp.where(shares[path] <= 0, named[path], from_zero[path] / shares[path]) for path in paths}

    by_batch = jax.lax.map(
        of_batch, x if data.streamed else jnp.asarray(_rows(data.n_train, workload.train.micro_batch))
    )
    return network.from_named(named | {path: by_batch[path].mean(axis=0) for path in paths}).state


def streamed_batches(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """The batches that statistics are measured on, for data that the device does not hold."""
    return workload.data.read(_rows(workload.data.n_train, workload.train.micro_batch))


def _rows(examples: int, batch_size: int) -> np.ndarray:
    """The same batches for every arm and seed, of the size that training normalises over."""
    batches = max(1, min(_MOST_BATCHES, _EXAMPLES // batch_size, examples // batch_size))
    chosen = np.random.default_rng(0).choice(examples, min(examples, batches * batch_size), replace=False)
    return np.resize(chosen.astype(np.int32 if examples <= 2**31 else np.int64), (batches, batch_size))
