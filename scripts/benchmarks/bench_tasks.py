"""Measure how well each contender for a task of `actbench bench` tells known activations apart, for its time.

    .venv/bin/python scripts/benchmarks/bench_tasks.py            # prints the stored figures
    .venv/bin/python scripts/benchmarks/bench_tasks.py --train    # first measures the contenders that have none

Each activation climbs to its best rate on one seed, and then trains on four others. Only validation data is scored.
The signal is the median distance between two activations' means, so it does not matter which of them is ahead. It is
divided by the standard deviation of such a difference over seeds, and by its standard error over validation examples.
The seeds that a finding needs fall with the square of the first ratio, so that square for each CPU-second is the merit.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

import actbench
from actbench.config import Config, default_config, load_config
from actbench.data import bundled
from actbench.standard.tasks import SUITE
from actbench.tasks.metrics import METRICS

Arrays = dict[str, np.ndarray]
FILE = Path(__file__).with_suffix(".json")
KNOWN = ("gelu", "relu", "silu", "elu", "tanh")
SEEDS = (1, 2, 3, 4)
SHARED = {"train.weight_decay": 0.1, "train.beta2": 0.95, "train.select": "last", "train.eval_every": 10**6}
LLAMA = {"train.batch_size": 16, "train.warmup_fraction": 0.2}
FIELD = {"train.batch_size": 256, "train.weight_decay": 0.0, "train.steps": 1500}
LONGER = {"train.steps": 4000}
CONTENDERS: dict[str, tuple[str, str, str, float, dict[str, Any]]] = {
    "mlp: letters": ("try_letters", "mlp(width=64, depth=3)", "loss", 0.016, {"train.batch_size": 128}),
    "field: terrain": ("try_terrain", "mlp(width=48, depth=3)", "rmse", 0.016, FIELD),
    "field: terrain, encoded": ("try_terrain(octaves=6)", "mlp(width=48, depth=3)", "rmse", 0.016, FIELD),
    "regression: autoencoder": ("try_autoencoder", "mlp(width=(64, 32, 8, 32, 64), depth=5)", "rmse", 0.008, {}),
    "regression: autoencoder, wider": ("bench_digits", "mlp(width=(96, 12, 96), depth=3)", "rmse", 0.008, LONGER),
    "cnn: denoising": ("try_denoising", "cnn(width=12, depth=3, stride=1, padding=0)", "rmse", 0.016, {}),
    "llama: 32 wide": ("speeches.txt", "llama(width=32, depth=2, heads=2, context=32)", "loss", 0.016, LLAMA),
    "cnn: words": ("try_words", "cnn(width=24, depth=3, stride=1, padding=0)", "loss", 0.016, {}),
    "regression: inpainting": ("try_inpainting", "mlp(width=64, depth=3)", "rmse", 0.008, {"train.batch_size": 128}),
    "field: photograph, encoded": ("try_photograph(octaves=6)", "mlp(width=48, depth=3)", "rmse", 0.016, FIELD),
    "mlp: digits": ("digits", "mlp(width=64, depth=2)", "accuracy", 0.016, {"train.steps": 500}),
    "mlp: mnist1d": ("mnist1d", "mlp(width=100, depth=2)", "accuracy", 0.032, {}),
    "cnn: digits": ("digits", "cnn(width=16, depth=2)", "accuracy", 0.032, {"train.steps": 500}),
    "cnn: mnist1d": ("mnist1d", "cnn(width=25, depth=3, kernel=(5, 3, 3), padding=1, growth=1)", "accuracy", 0.032, {}),
    "regression: diabetes": ("diabetes", "mlp(width=64, depth=2)", "rmse", 0.001, {"train.steps": 250}),
}
"""The source, model, metric, first rate and further settings of each contender."""
NAMES = (*CONTENDERS, *(f"suite: {name}" for name in SUITE.tasks))


def split(x: np.ndarray, y: np.ndarray, held_out: int) -> Arrays:
    """Keep the last rows out altogether, since a suite would test on them, and validate on those before."""
    x, y = x[:-held_out].astype(np.float32), y[:-held_out]
    return {"x_train": x[:-held_out], "y_train": y[:-held_out], "x_val": x[-held_out:], "y_val": y[-held_out:]}


@actbench.source
def try_letters() -> Arrays:
    windows = bundled.read_letters().astype(int)[: 7 * 160_000].reshape(-1, 7)
    return split(np.eye(27, dtype=np.float32)[np.delete(windows, 3, axis=1)], windows[:, 3], 16_000)


@actbench.source
def try_words() -> Arrays:
    codes = bundled.read_letters().astype(int)
    kept = np.flatnonzero(codes[:-1])[: 10 * 96_000].reshape(-1, 10)
    return split(np.eye(26, dtype=np.float32)[codes[kept] - 1], (codes[kept[:, 4] + 1] == 0).astype(int), 16_000)


def pixels(picture: np.ndarray, octaves: int) -> Arrays:
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in picture.shape), indexing="ij"), -1).reshape(-1, 2)
    angles = (grid[:, :, None] * np.pi * 2.0 ** np.arange(octaves)).reshape(len(grid), -1)
    grid = np.concatenate([grid, np.sin(angles), np.cos(angles)], axis=1)
    order = np.random.RandomState(0).permutation(len(grid))
    return split(grid[order], picture.reshape(-1, 1)[order] + 0.5, 16_000)


@actbench.source
def try_terrain(octaves: int = 0) -> Arrays:
    """Heights around the Jacksboro fault in Tennessee, which come with Matplotlib."""
    with np.load(bundled.installed("matplotlib", "mpl-data", "sample_data", "jacksboro_fault_dem.npz")) as file:
        return pixels(file["elevation"], octaves)


@actbench.source
def try_photograph(octaves: int = 0) -> Arrays:
    return pixels(bundled.read_photographs()[0], octaves)


@actbench.source
def try_autoencoder() -> Arrays:
    x = np.random.RandomState(0).permutation(bundled.read_digits() / 16 - 0.5)
    x = x[:, x.std(axis=0) > 0.05]  # The corners are nearly always blank.
    return split(x, x, 400)


def patches(side: int, held_out: int) -> np.ndarray:
    """Return the training patches in all their symmetries, and then the held-out ones."""
    train, others = np.split(bundled.read_patches(side) / 255 - 0.5, [-2 * held_out])
    return np.concatenate([bundled.symmetries(train), others])


@actbench.source
def try_denoising() -> Arrays:
    clean = patches(8, 2000)
    noisy = clean + np.random.RandomState(1).normal(0, 0.1, clean.shape)
    return split(noisy[..., None], clean[:, 3:5, 3:5].reshape(-1, 4), 2000)


@actbench.source
def try_inpainting() -> Arrays:
    flat = patches(5, 5000).reshape(-1, 25)
    x = np.delete(flat, 12, axis=1)
    return split(x - x.mean(1, keepdims=True), flat[:, 12:13] - x.mean(1, keepdims=True), 5000)


def config_of(name: str, folder: Path) -> Config:
    """Return the config of a contender, or of a task of the suite as it stands, whose name starts with `suite: `."""
    activations = [*KNOWN, "identity"]
    if name.startswith("suite: "):
        task = dataclasses.replace(SUITE.tasks[name.removeprefix("suite: ")], baselines=("gelu",))
        return SUITE.config(task, activations)
    source, model, metric, rate, settings = CONTENDERS[name]
    if source.endswith(".txt"):
        source = str(folder / source)
        Path(source).write_text(bundled.read_speeches())
        settings = {**settings, "data.tokenizer": None, "data.max_held_out": 2**16}
    elif source.startswith("try_"):
        settings = {**settings, "data.test_fraction": 0, "data.split": "random", "data.scale": False}
        settings |= {"data.task": "regression" if metric == "rmse" else "classification", "data.keep": ["*"]}
    config = default_config()
    config.data.source, config.models, config.activations = source, [model], activations
    config.tune.learning_rates, config.train.learning_rate, config.decision.metric = [], rate, metric
    config.update_from_flattened_dict({"train.batch_size": 64, **SHARED, **settings})
    return load_config(config)


def measured(name: str, folder: Path) -> dict[str, Any]:
    """Train one contender, and return each activation's rate and scores, and what a run and the examples cost."""
    from actbench.runtime import fixed_settings
    from actbench.study.plan import make_plan
    from actbench.training.checkpoints import Checkpoints
    from actbench.training.loop import Pack, train
    from actbench.training.program import Program

    plan, seconds, arms, examples = make_plan(config_of(name, folder)), [], {}, {}
    metric, metric_name = plan.manifest.metric_definition, plan.manifest.metric
    rate = plan.manifest.settings.train.learning_rate
    for arm in plan.arms:
        workload, job = arm.job(arm.record.swap, seed=0)
        program = Program(workload, single_threaded=True)

        @functools.cache
        def run(rate: float, seed: int, program: Program = program, job: Any = job) -> Any:
            jobs, began = [dataclasses.replace(job, seed=seed, learning_rate=rate)], time.process_time()
            pack = Pack(program, jobs, plan.manifest.data.constant_val)
            with fixed_settings():
                (done,) = train(pack, Checkpoints(folder / "checkpoints"), threading.Event(), lambda step: None)
            seconds.append(time.process_time() - began)
            return done

        def score(rate: float, seed: int = 0, run: Any = run) -> float:
            return run(rate, seed).record.val.metrics[metric_name]

        for _ in range(6):
            before, rate = rate, max((rate, rate / 2, rate * 2), key=lambda each: metric.sign * score(each))
            if rate == before:
                break
        activation, seeds = arm.record.activation, SEEDS[: 1 if arm.record.activation == "identity" else None]
        arms[activation] = {"rate": rate, "scores": [float(f"{score(rate, seed):.5g}") for seed in seeds]}
        with fixed_settings():
            weights = (program.loaded([run(rate, seed).weights]) for seed in seeds if run(rate, seed).weights)
            columns = [program.evaluate(each, workload.data.val).columns[metric.reads[0]][0] for each in weights]
        column = np.mean(columns, 0, dtype=np.float64)
        # Each example's share of the score, to first order.
        slopes = {"rmse": 0.5 / column.mean() ** 0.5, "psnr": 10 / np.log(10) / column.mean()}
        examples[activation] = column * slopes.get(metric_name, 1)
        print(name, activation, arms[activation], f"{np.median(seconds):.2f} s", flush=True)
    errors = [np.std(examples[a] - examples[b]) / len(examples[a]) ** 0.5 for a, b in itertools.combinations(KNOWN, 2)]
    error, run_seconds = (float(f"{np.median(each):.3g}") for each in (errors, seconds))
    return {"metric": metric_name, "seconds": run_seconds, "sample_error": error, "arms": arms}


def row(name: str, found: dict[str, Any]) -> str:
    """Return a contender's figures, each of which is a median over the pairs of known activations."""
    sign = METRICS[found["metric"]].sign
    scores = {activation: sign * np.array(arm["scores"]) for activation, arm in found["arms"].items()}
    differences = np.array([scores[a] - scores[b] for a, b in itertools.combinations(KNOWN, 2)])
    signals, noises = abs(differences.mean(axis=1)), differences.std(axis=1, ddof=1)
    over_seeds, over_examples = np.median(signals / noises), np.median(signals) / found["sample_error"]
    identity = np.median([scores[activation].mean() - scores["identity"][0] for activation in KNOWN]) / np.median(
        noises
    )
    figures = f"{found['seconds']:.2f} | {over_seeds:.1f} | {over_examples:.1f} | {identity:.0f}"
    return f"| {name} | {found['metric']} | {figures} | {over_seeds**2 / found['seconds']:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", nargs="*", metavar="CONTENDER", help="Measure these, or all that have no figures.")
    asked, stored = parser.parse_args().train, json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in [] if asked is None else asked or [name for name in NAMES if name not in stored]:
        with tempfile.TemporaryDirectory() as folder:
            stored[name] = measured(name, Path(folder))
        stored = (json.loads(FILE.read_text()) if FILE.exists() else {}) | {name: stored[name]}
        FILE.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(stored[key])}' for key in sorted(stored)) + "\n}\n")
    print("| Contender | Metric | CPU-seconds a run | Signal / seed noise | Signal / sample noise ", end="")
    print("| Lead over identity / seed noise | Merit |\n|---|---|--:|--:|--:|--:|--:|")
    print("\n".join(row(name, found) for name, found in sorted(stored.items())))


if __name__ == "__main__":
    main()
