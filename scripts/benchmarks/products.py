"""Time a weight's gradient on the CPU as JAX writes it, beside the form that a run gives it.

    taskset --cpu-list 0 .venv/bin/python scripts/benchmarks/products.py

One core is what a run has while others train beside it. About half a minute.
"""

import functools
import time

import jax
import numpy as np

from actbench.target import Target, local_cores
from actbench.training.cpu import TRANSPOSING

CASES = {
    "small": [(100, 100, 100), (100, 40, 100)],
    "rows 2 KiB apart": [(768, 128, 512), (768, 512, 128), (128, 512, 512), (768, 1024, 256)],
    "few columns": [(128, 256, 10), (64, 1568, 10), (3136, 144, 32), (768, 341, 128)],
    "left alone": [(768, 128, 341), (128, 784, 256)],
}
"""Rows, inputs and outputs."""
LAYERS, STEPS, ROUNDS = 4, 4, 15


def descend(weights: list[jax.Array], factors: list[tuple[jax.Array, jax.Array]]) -> list[jax.Array]:
    """Several layers and steps in one call, so that neither Python's dispatch nor a warm cache decides the time."""

    def step(index: jax.Array, weights: list[jax.Array]) -> list[jax.Array]:
        def loss(matrix: jax.Array, x: jax.Array, upstream: jax.Array) -> jax.Array:
            return (x[index] @ matrix * upstream[index]).sum()

        return [matrix - jax.grad(loss)(matrix, *pair) for matrix, pair in zip(weights, factors, strict=True)]

    return jax.lax.fori_loop(0, STEPS, step, weights)


def gigaflops(rows: int, n_in: int, n_out: int) -> np.ndarray:
    """The median rates without and with the rewrite, which take turns."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    factors = [(normal((STEPS, rows, n_in)), normal((STEPS, rows, n_out))) for _ in range(LAYERS)]
    arguments = jax.device_put(([normal((n_in, n_out))] * LAYERS, factors))
    sides = [jax.jit(descend), jax.jit(functools.partial(TRANSPOSING.call, descend))]
    np.testing.assert_allclose(*(side(*arguments) for side in sides), atol=1e-2)
    seconds = np.empty((ROUNDS, 2))
    for index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        jax.block_until_ready(sides[index[1]](*arguments))
        seconds[index] = time.perf_counter() - start
    return 2e-9 * LAYERS * STEPS * rows * n_in * n_out / np.median(seconds, axis=0)


def main() -> None:
    print(f"{Target.local().name}, cores: {local_cores()}. GFLOP/s, with the time to fetch the factors.")
    print("| kind | rows, inputs, outputs | as written | rewritten | ratio |")
    for kind, shapes in CASES.items():
        for shape in shapes:
            plain, rewritten = gigaflops(*shape)
            print(f"| {kind} | {shape} | {plain:.0f} | {rewritten:.0f} | {rewritten / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
