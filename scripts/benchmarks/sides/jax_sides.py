"""A jitted Flax step in a Python loop, and the start that all sides share."""

import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx

from actbench.config import load_config
from actbench.study.plan import make_plan
from actbench.training.batches import BatchOrder
from actbench.training.program import Program
from sides import Sweep
from sides.workloads import RATE


def export(folder: Path) -> int:
    """Write the data, initial weights and batches that the runner uses, for the peers. Returns a step's FLOPs."""
    plan = make_plan(load_config(folder / "config.py"))
    (arm,) = plan.arms
    workloads, jobs = zip(*(arm.job(arm.record.swap, seed) for seed in plan.manifest.settings.seeds), strict=True)
    program, data, train = Program(workloads[0]), workloads[0].data, workloads[0].train
    starts = [program.network.named(jax.tree.map(lambda a: np.array(a[0]), program.init([j]).weights)) for j in jobs]
    np.savez(folder / "weights.npz", **{name: np.stack([start[name] for start in starts]) for name in starts[0]})
    x, y = data.gather(*jax.device_put((data.train.x, data.train.y)), np.arange(data.n_train, dtype="i4"))
    rows = [BatchOrder(data.n_train, train.batch_size, job.seed, True).indices(0, train.steps) for job in jobs]
    sample = {"sample_x": data.inputs(data.sample.x), "sample_y": data.sample.y}
    np.savez(folder / "batches.npz", x=data.inputs(x), y=y, rows=np.stack(rows), **sample)
    return arm.record.flops


def flax_loop(folder: Path) -> Sweep:
    """`jax.jit` over a split model, which spares the cost of `nnx.jit`, with donated buffers and no waiting."""
    with mock.patch("actbench.study.plan.configure_jax"):  # The loop keeps JAX's default settings.
        (arm,) = make_plan(load_config(folder / "config.py")).arms
    network = Program(arm.job(arm.record.swap, 0)[0]).network
    weights, data = dict(np.load(folder / "weights.npz")), dict(np.load(folder / "batches.npz"))
    modules = [
        network.module(network.from_named({name: array[run] for name, array in weights.items()}))
        for run in range(len(data["rows"]))
    ]
    graph, _, rest = nnx.split(modules[0], nnx.Param, ...)
    adam = optax.adam(RATE)

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params, rest)(x), y).mean()

    def update(state: Any, x: jax.Array, y: jax.Array) -> Any:
        params, moments = state
        updates, moments = adam.update(jax.grad(loss)(params, x, y), moments)
        return optax.apply_updates(params, updates), moments

    step, final_loss = jax.jit(update, donate_argnums=0), jax.jit(loss)

    def sweep() -> tuple[float, float]:
        began, trained = time.perf_counter(), []
        for module, batches in zip(modules, data["rows"], strict=True):
            params = jax.tree.map(lambda array: array.copy(), nnx.state(module, nnx.Param))
            state = params, adam.init(params)
            for rows in batches:
                state = step(state, data["x"][rows], data["y"][rows])
            trained.append(jax.block_until_ready(state[0]))
        seconds = time.perf_counter() - began
        return seconds, statistics.mean(float(final_loss(p, data["sample_x"], data["sample_y"])) for p in trained)

    return sweep


def matrix_rate() -> float:
    """FLOPs per second of a large float32 matrix product, on all cores."""
    a, product, seconds = jax.random.normal(jax.random.key(0), (2048, 2048)), jax.jit(jax.numpy.matmul), []
    for _ in range(8):
        began = time.perf_counter()
        product(a, a).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)
