"""The runner's throughput, beside a jitted Flax step in a Python loop.

    .venv/bin/python scripts/benchmark_runner.py              # eight runs of 10,000 steps
    .venv/bin/python scripts/benchmark_runner.py --runs 256   # on a GPU or TPU: one full stack

Both sides train the MLP 40-100-100-10 with ReLU on MNIST-1D: Adam at a constant 1e-3, batches of 100, float32. The
runner is `actbench.run`. Its time includes twenty evaluations per run, probes, checkpoints and records; the loop does
none of that. Rounds are interleaved. Exits 1 if the median ratio is below the target.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import actbench
from actbench.config import DataSettings
from actbench.data import load_dataset
from actbench.study.progress import Progress
from actbench.training import checkpoints, device
from actbench.training.compiling import configure_jax

TARGET = 2.5
BATCH, RATE = 100, 1e-3
CONFIG = f"""import actbench

def get_config():
    c = actbench.default_config()
    c.activations = ["relu"]
    c.train.optimizer, c.train.schedule = "adam", "constant"
    c.train.batch_size, c.train.learning_rate = {BATCH}, {RATE}
    c.tune.learning_rates = []
    c.profile.enabled = False
    return c
"""


def python_loop() -> Callable[[int], tuple[float, float]]:
    """A function from a number of steps to run-steps per second and the last epoch's loss.

    The step is `jax.jit` over a split model, which avoids the per-call cost of `nnx.jit`, with donated buffers and no
    wait inside the loop.
    """
    train = load_dataset(DataSettings(), Path()).training.train
    rngs, sizes = nnx.Rngs(0), (40, 100, 100, 10)
    first, second, head = (nnx.Linear(*sizes[layer : layer + 2], rngs=rngs) for layer in range(3))
    graph, params = nnx.split(nnx.Sequential(first, nnx.relu, second, nnx.relu, head))
    adam = optax.adam(RATE)
    start = (params, adam.init(params))

    def update(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        loss, grads = jax.value_and_grad(
            lambda params: optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(x), y).mean()
        )(params)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    step, per_epoch = jax.jit(update, donate_argnums=0), len(train) // BATCH

    def run(steps: int) -> tuple[float, float]:
        state = jax.tree.map(lambda leaf: leaf.copy(), start)
        losses, shuffler = [], np.random.default_rng(0)
        began = time.perf_counter()
        for index in range(steps):
            if index % per_epoch == 0:
                epoch = shuffler.permutation(len(train))[: per_epoch * BATCH].reshape(per_epoch, BATCH)
            rows = epoch[index % per_epoch]
            state, loss = step(state, train.x[rows], train.y[rows])
            losses.append(loss)
        jax.block_until_ready(state)
        return steps / (time.perf_counter() - began), float(np.mean(losses[-per_epoch:]))

    run(2)
    return run


def loop_in_own_process(steps: int) -> tuple[float, float]:
    """The loop keeps JAX's default settings, which the runner changes for its own process."""
    command = [sys.executable, __file__, "--steps", str(steps), "--loop"]
    rate, loss = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return float(rate), float(loss)


class Stopwatch(Progress):
    """Times training from the end of the first chunk, when all is compiled, to the last record."""

    def __init__(self) -> None:
        self.ticks: list[tuple[float, int]] = []

    def advance(self, runs: int, steps: int) -> None:
        self.ticks.append((time.perf_counter(), steps))

    @property
    def rate(self) -> float:
        return sum(steps for _, steps in self.ticks[1:]) / (self.ticks[-1][0] - self.ticks[0][0])


def runner(config: Path, runs: int, steps: int, *overrides: str) -> tuple[float, float]:
    """Run-steps per second, and the mean final training loss."""
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        settings = [f"seeds=range({runs})", f"train.steps={steps}", *overrides]
        results = actbench.run(config, out, overrides=settings, progress=stopwatch)
    return stopwatch.rate, statistics.mean(run.final_loss for run in results.study.runs.values())


def start_up(config: Path) -> list[float]:
    """Seconds for the whole command on one run of one step: with empty caches, and then with full ones."""
    environment, seconds = os.environ | {"ACTBENCH_CACHE": str(config.parent / "cache")}, []
    for name in ("cold", "warm"):
        command = ["run", config, "--out", config.parent / name, "--set", "seeds=0", "--set", "train.steps=1"]
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "actbench", *command], env=environment, capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
    return seconds


def count_saves() -> list[int]:
    saves, save = [], checkpoints.Checkpoints.save

    def counted(self: checkpoints.Checkpoints, step: int, tree: object) -> None:
        saves.append(step)
        save(self, step, tree)

    checkpoints.Checkpoints.save = counted
    return saves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--checkpoint-seconds", type=float, default=1, help="far below the default, so that runs save")
    parser.add_argument("--loop", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.loop:
        return print(*python_loop()(args.steps))
    configure_jax()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "small_mlp.py")
        config.write_text(CONFIG)
        cold, warm = start_up(config)
        saves, saving = count_saves(), f"train.checkpoint_seconds={args.checkpoint_seconds}"
        sides = {
            "jitted step in a Python loop": lambda: loop_in_own_process(args.steps),
            "runner": lambda: runner(config, args.runs, args.steps, saving),
        }
        if not device.on_cpu():
            sides["runner, one run at a time"] = lambda: runner(config, 2, args.steps, "execution.packing=solo")
        sides["runner"]()  # Fills the compilation cache.
        saves.clear()
        rounds = np.array([[side() for side in sides.values()] for _ in range(args.rounds)])

    print(f"{device.device_name()}, {device.cores()} cores, JAX {jax.__version__}")
    print(f"{args.runs} runs of {args.steps:,} steps; {len(saves) / args.rounds:.0f} checkpoints per round")
    print(f"{'':30}{'run-steps/s':>12}{'ratio':>8}  {f'range over {args.rounds} rounds':22}final loss")
    ratios = rounds[:, :, 0] / rounds[:, :1, 0]
    for index, name in enumerate(sides):
        rate, loss = np.median(rounds[:, index], axis=0)
        spread = f"{ratios[:, index].min():.2f} to {ratios[:, index].max():.2f}"
        print(f"{name:30}{rate:12,.0f}{np.median(ratios[:, index]):8.2f}  {spread:22}{loss:.2g}")
    print(f"Start-up and reporting: {warm:.1f} s. Compiling and generating the data, once: {cold - warm:.1f} s more.")
    sys.exit(int(np.median(ratios[:, 1]) < TARGET))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    main()
