"""Time a training step with XLA's own convolutions beside patches and a matrix product, on this backend.

    .venv/bin/python scripts/benchmarks/convolutions.py

About a minute on two cores. Each step runs inside a loop, alone and in a stack, as it does in a study.
"""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np
import optax

from actbench.models import ModelConfig, Network, Tree, Weights, resolve_model
from actbench.resolve import resolve
from actbench.training.cpu import TO_PATCHES

CASES = [
    ("cnn(width=16, depth=2)", (28, 28, 1), 64, 1),
    ("cnn(width=16, depth=2)", (28, 28, 1), 64, 4),
    ("cnn(width=25, depth=3, growth=1)", (40,), 100, 1),
    ("resnet(width=16, depth=3)", (16, 16, 3), 16, 1),
]
STEPS, ROUNDS = 4, 5


def trainer(model: str, in_shape: tuple[int, ...], batch: int, stack: int, patches: bool) -> Callable[[], np.ndarray]:
    """A compiled function that trains for some steps and returns their losses."""
    model_config = ModelConfig(resolve_model(model), resolve("relu"), "matched", in_shape, 10)
    network, optimizer, rng = Network(model_config), optax.adam(1e-3), np.random.default_rng(0)
    data = rng.normal(size=(STEPS, batch, *in_shape)).astype(np.float32), rng.integers(10, size=(STEPS, batch))

    apply = functools.partial(network.apply, train=True)
    apply = functools.partial(TO_PATCHES.call, apply) if patches else apply

    def step(carry: tuple, batch: tuple) -> tuple[tuple, jax.Array]:
        (params, state), moments = carry

        def loss_of(params: Tree) -> tuple[jax.Array, Tree]:
            outputs, after = apply(Weights(params, state), batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(outputs, batch[1]).mean(), after

        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, moments = optimizer.update(grads, moments)
        return (Weights(optax.apply_updates(params, updates), state), moments), loss

    def run(weights: Weights, data: tuple) -> jax.Array:
        return jax.lax.scan(step, (weights, optimizer.init(weights.params)), data)[1]

    weights = jax.jit(network.init)(jax.random.key(0), model_config.hyperparameters())
    if stack > 1:
        weights = jax.tree.map(lambda array: np.stack([array] * stack), weights)
    compiled = jax.jit(jax.vmap(run, (0, None)) if stack > 1 else run).lower(weights, data).compile()
    return lambda: np.asarray(compiled(weights, data))


def main() -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds per run-step: the median of {ROUNDS}.")
    for model, in_shape, batch, stack in CASES:
        pair = [trainer(model, in_shape, batch, stack, patches) for patches in (False, True)]
        np.testing.assert_allclose(pair[0](), pair[1](), rtol=1e-2)
        seconds = np.empty((ROUNDS, 2))
        for index in np.ndindex(seconds.shape):
            start = time.perf_counter()
            pair[index[1]]()
            seconds[index] = time.perf_counter() - start
        native, patches = np.median(seconds, axis=0) * 1000 / STEPS / stack
        case = f"{model} on {in_shape}, batch {batch}, stack {stack}"
        print(f"{case:66} native {native:7.2f}  patches {patches:6.2f}  ratio {native / patches:5.1f}", flush=True)


if __name__ == "__main__":
    main()
