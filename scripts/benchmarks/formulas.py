"""What the careful formulas cost in a training step, beside their usual forms and beside ReLU.

    .venv/bin/python scripts/benchmarks/formulas.py [--width 100] [NAME...]

The step is Adam on an MLP 40-W-W-10 at batch 100, scanned. All programs take turns, and each figure is the median over
rounds of a ratio within one round. Memory is the compiler's temporary buffers.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from actbench import get_activation

USUAL: dict[str, Callable[[jax.Array], jax.Array]] = {
    "leaky_relu": jax.nn.leaky_relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "softplus": jax.nn.softplus,
    "gelu": lambda z: jax.nn.gelu(z, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "smooth_leaky": lambda z: 0.1 * z + 0.9 * (jax.nn.softplus(z) - math.log(2)),
    "hard_swish": jax.nn.hard_swish,
    "snake": lambda z: z + jnp.sin(z) ** 2,
}
STEPS, ROUNDS = 40, 31


def compile_steps(function: Callable[[jax.Array], jax.Array], width: int) -> tuple[Callable[[], Any], int]:
    """A call that trains for STEPS steps, and its temporary bytes."""
    generator = np.random.default_rng(0)
    shapes = [(40, width), (width, width), (width, 10)]
    layers = [(generator.normal(0, n**-0.5, (n, m)).astype("f"), np.zeros(m, "f")) for n, m in shapes]
    batches = (
        jnp.asarray(generator.normal(size=(STEPS, 100, 40))),
        jnp.asarray(generator.integers(10, size=(STEPS, 100))),
    )
    params, unravel = ravel_pytree(layers)
    adam = optax.adam(1e-3)

    def loss(params: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        *hidden, head = unravel(params)
        for weights, bias in hidden:
            x = function(x @ weights + bias)
        return optax.softmax_cross_entropy_with_integer_labels(x @ head[0] + head[1], y).mean()

    def step(state: Any, batch: Any) -> tuple[Any, None]:
        updates, moments = adam.update(jax.grad(loss)(state[0], *batch), state[1])
        return (state[0] + updates, moments), None

    start = params, adam.init(params)
    program = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches)[0]).lower(start, batches).compile()
    return lambda: jax.block_until_ready(program(start, batches)), program.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(USUAL), metavar="NAME", help=", ".join(USUAL))
    parser.add_argument("--width", type=int, default=100)
    arguments = parser.parse_args()
    functions = {"relu": jax.nn.relu}
    for name in arguments.names:
        functions |= {name: get_activation(name), f"usual {name}": USUAL[name]}
    programs = {name: compile_steps(function, arguments.width) for name, function in functions.items()}
    seconds = {name: np.zeros(ROUNDS) for name in programs}
    for turn in range(ROUNDS):
        for name, (train, _) in programs.items():
            start = time.perf_counter()
            train()
            seconds[name][turn] = time.perf_counter() - start
    print(f"ReLU: {np.median(seconds['relu']) / STEPS * 1e6:.0f} microseconds a step, JAX {jax.__version__}\n")
    print("| Activation | Time / usual form | Time / ReLU | Memory / usual form |\n|---|---|---|---|")
    for name in arguments.names:
        usual, relu = (np.median(seconds[name] / seconds[other]) for other in (f"usual {name}", "relu"))
        print(f"| `{name}` | {usual:.2f} | {relu:.2f} | {programs[name][1] / programs[f'usual {name}'][1]:.2f} |")


if __name__ == "__main__":
    main()
