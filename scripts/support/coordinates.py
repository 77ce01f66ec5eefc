"""muP's coordinate check: the size of every layer's outputs after a few steps of the product's trainer."""

from unittest import mock

import jax
import numpy as np
from flax import nnx

from actbench.models.layers import Attend, Dense, Embedding
from actbench.training.batches import BatchOrder
from actbench.training.program import Program


def layer_outputs(network, weights, x):
    """Return the outputs of each projection and table by its path, the scores of each attention, and the logits."""
    module, found = network.module(weights), {}
    paths = {id(layer): "/".join(map(str, path)) for path, layer in nnx.iter_modules(module)}

    def recording(kind):
        call = kind.__call__

        def recorded(layer, *args, **keywords):
            found[paths[id(layer)]] = y = call(layer, *args, **keywords)
            if kind is Attend:  # Each position's score for itself, in the first head.
                products = (args[0][:, :, 0] * args[1][:, :, 0]).sum(-1)
                found[paths[id(layer)]] = products * layer.multiplier * layer.head_width**-0.5
            return y

        return mock.patch.object(kind, "__call__", recorded)

    with recording(Dense), recording(Embedding), recording(Attend):
        found["logits"] = network.call(module, x)
    return found


def coordinates(arm, seeds):
    """Train a planned arm for all its steps, and measure each layer's outputs on its first batch.

    Returns:
        By the layer's path, their root mean square after training, and that of their change in it.
    """
    workload, _ = arm.job(arm.record.swap, 0)
    program, data, train, squares = Program(workload), workload.data, workload.train, []

    @jax.jit
    def measured(before, after, x):
        first, last = (
            layer_outputs(program.network, jax.tree.map(lambda lanes: lanes[0], each), data.inputs(x))
            for each in (before, after)
        )
        return {path: ((last[path] ** 2).mean(), ((last[path] - first[path]) ** 2).mean()) for path in last}

    for seed in seeds:
        _, job = arm.job(arm.record.swap, seed)
        rows = BatchOrder(data.n_train, train.batch_size, seed, train.shuffle, data.computed_order).indices(
            0, train.steps
        )
        state = program.init([job])
        for start in range(0, train.steps, program.chunk_steps):
            part = rows[start : start + program.chunk_steps]
            state, _ = program.chunk(state, program.padded(part[None]), start, len(part))
        squares.append(jax.device_get(measured(program.init([job]).weights, state.weights, data.read(rows[0])[0])))
    return {path: np.sqrt(np.mean([each[path] for each in squares], axis=0)) for path in squares[0]}
