"""actbench on one GPU, beside compiled PyTorch and beside its own forecast, in under ten minutes.

    ACTBENCH_EXTRAS=cuda,bench scripts/setup
    .venv/bin/python scripts/benchmarks/gpu.py [85M] [120M] [10M] [resnet] [mlp] [quickstart]
    .venv/bin/python scripts/benchmarks/gpu.py --tiny   # the same code on a CPU; its figures mean nothing

Both sides train the same runs from the same weights on the same batches, each in a process of its own. PyTorch uses
torch.compile, fused AdamW and CUDA graphs. They start one after the other, so that each tunes its kernels on an idle
card, and then take turns. actbench's time includes initialisation, shuffling, validation and records, and its memory
includes the best weights so far; PyTorch only trains.

The results are saved after every sweep. A side that fails or hangs is recorded, and the others go on. Workloads for
which no time is left are skipped. It exits 1 if a side fails, a limit is missed, or a transformer is skipped.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sides import quickstart, workloads
from sides.processes import Side, SideFailed
from sides.workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
GOAL, TRANSFORMERS = 1.1, ("85M", "120M", "10M")
"""These workloads should reach that multiple of PyTorch's rate, in no more memory."""
ORDER = (*TRANSFORMERS, "resnet", "mlp", "quickstart")
ROUNDS = 3
LOSS_TOLERANCE = 0.05
MOST_OVERHEAD, MOST_QUICKSTART_SECONDS = 1.25, 60
LIBRARIES = ("jax", "jaxlib", "jax-cuda13-plugin", "flax", "optax", "torch", "triton", "nvidia-cudnn-cu13")

_RECIPE = ("train.optimizer=adamw", "data.val_fraction=0.01", "train.select=best")
_RESNET = (*_RECIPE, "train.dtype=bfloat16", "train.eval_every=100")
_GPT = (*_RESNET, "activations=gelu", "init=gpt2", "train.learning_rate=3e-4", "train.weight_decay=0.1", "train.clip=1")
CASES = {
    "mlp": (
        Workload("mlp(width=100, depth=2)", (40,), 100, 256, 10_000, 1.0, 5_000),
        (*_RECIPE, "data.val_fraction=0.1", "train.eval_every=500"),
    ),
    "resnet": (Workload("resnet(width=16, depth=9)", (32, 32, 3), 128, 1, 1_500, 0.8, 40_000), _RESNET),
    "10M": (
        Workload(
            "transformer(width=384, depth=6, heads=6, context=256, dropout=0.2, bias=False)",
            None,
            64,
            1,
            600,
            GOAL,
            200_000,
        ),
        _GPT,
    ),
    "85M": (
        Workload(
            "transformer(width=768, depth=12, heads=12, context=1024, bias=False)", None, 16, 1, 300, GOAL, 200_000
        ),
        _GPT,
    ),
    "120M": (
        Workload(
            "llama(width=768, depth=12, heads=12, kv_heads=6, hidden=2176, context=1024)",
            None,
            16,
            1,
            300,
            GOAL,
            200_000,
            vocabulary=50_304,
        ),
        (*_GPT, "activations=swiglu"),
    ),
}
"""Each workload, whose sweep takes several seconds on an H100, and its changes to the config."""
TINY_MODELS = {
    "mlp": "mlp(width=16, depth=2)",
    "resnet": "resnet(width=4, depth=2)",
    "10M": "transformer(width=16, depth=1, heads=2, context=8, dropout=0.2, bias=False)",
    "85M": "transformer(width=16, depth=2, heads=2, context=8, bias=False)",
    "120M": "llama(width=16, depth=1, heads=4, kv_heads=2, hidden=32, context=8)",
}
TINY_QUICKSTART = ("activations=relu", "baselines=", "seeds=5,6", "tune.learning_rates=", "train.steps=20")


def tiny(name: str) -> tuple[Workload, tuple[str, ...]]:
    workload, overrides = CASES[name]
    in_shape = (8, 8, 3) if name == "resnet" else workload.in_shape
    sizes = {"batch_size": 16, "runs": min(workload.runs, 3), "steps": 300, "examples": 500}
    sizes["vocabulary"] = workload.vocabulary and 256
    packing = "stacked" if workload.runs > 1 else "solo"
    changes = (
        "train.eval_every=50",
        "train.learning_rate=1e-2",
        "execution.cpu_optimizations=false",
        f"execution.packing={packing}",
    )
    if name == "resnet":  # One run this narrow and this fast drifts by several percent on rounding alone.
        changes += ("train.dtype=float32", "train.learning_rate=3e-3")
    return dataclasses.replace(workload, model=TINY_MODELS[name], in_shape=in_shape, **sizes), (*overrides, *changes)


Figures = dict[str, Any]


class Budget:
    """The time that is left. No wait gets over a third of the whole, so one that hangs leaves time for the others."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._began = seconds, time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def timeout(self) -> float:
        return max(0, min(self._seconds - self.spent, self._seconds / 3))

    @property
    def is_nearly_spent(self) -> bool:
        return self.spent > 0.85 * self._seconds


@contextlib.contextmanager
def recording_failure(errors: dict[str, str], side: str) -> Iterator[None]:
    try:
        yield
    except SideFailed as error:
        errors[side] = str(error)
    except subprocess.TimeoutExpired as error:
        errors[side] = f"it was stopped after {error.timeout:.0f} s"
    except subprocess.CalledProcessError as error:
        sys.stderr.write(text := error.stderr.decode(errors="replace"))
        errors[side] = text.strip().rpartition("\n")[2][:500] or f"it ended with exit code {error.returncode}"


def forecast(folder: Path, overrides: tuple[str, ...], card: str, timeout: float) -> Figures:
    """Ask the command line, as a user without the card would. Its step time is one run's share of a stack's."""
    command = [sys.executable, "-m", "actbench", "plan", folder / "config.py", "--out", folder / "planned"]
    command += ["--on", card, "--json", *(part for override in overrides for part in ("--set", override))]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "ACTBENCH_CACHE": str(folder)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True, timeout=timeout)
    (row,) = json.loads(done.stdout)["forecast"]
    return row


def compare(name: str, is_tiny: bool, card: str | None, budget: Budget, save: Callable[[Figures], None]) -> None:
    """Measure one workload, and pass all that is known of it to `save` whenever that grows."""
    workload, overrides = tiny(name) if is_tiny else CASES[name]
    found: Figures = {"model": workload.model, "runs": workload.runs, "steps": workload.steps, "errors": {}}
    errors, sides, sweeps = found["errors"], {}, {"actbench": [], "pytorch": []}

    def update() -> None:
        found.update({label: summary(side, sweeps[label], workload.steps) for label, side in sides.items()})
        found["ratios"] = ratios(found)
        save(found | {"missed": list(misses(name, found, is_tiny))})

    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        workloads.write(workload, folder := Path(temporary))
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        # The forecast needs only the CPU. It ends before the rounds begin.
        forecasting = card and pool.submit(forecast, folder, overrides, card, budget.timeout)
        for label, function, arguments in (
            ("actbench", "gpu_runner.runner", overrides),
            ("pytorch", "gpu_torch.peer", ()),
        ):
            with recording_failure(errors, label):
                sides[label] = Side(function, folder, *arguments, checkout=ROOT, timeout=budget.timeout)
                stack.callback(sides[label].kill)
            update()
        with recording_failure(errors, "forecast"):
            found["forecast"] = forecasting and forecasting.result()
        for _ in range(1 if is_tiny else ROUNDS):
            for label in [label for label in sides if label not in errors]:
                with recording_failure(errors, label):
                    sweeps[label].append(sides[label].sweep(budget.timeout))
                update()
        update()


def summary(side: Side, sweeps: list[Figures], steps: int) -> Figures:
    """Return a side's latest figures, with the median time of one step of all its runs. The cold sweep is not timed."""
    figures = {**[side.cold_figures, *sweeps][-1], "cold_seconds": side.cold_seconds}
    for total, key in (("seconds", "step_seconds"), ("compiled_seconds", "compiled_step_seconds")):
        if figures.pop(total, None) and sweeps:
            figures[key] = statistics.median(sweep[total] for sweep in sweeps) / steps
    figures["rounds_step_seconds"] = [sweep["seconds"] / steps for sweep in sweeps]
    figures["loss"] = figures["loss"] if math.isfinite(figures["loss"]) else None
    return figures


def ratios(found: Figures) -> Figures:
    """Return the ratios between the sides. One is None if either of its figures is missing."""
    ours, theirs, expected = (found.get(side) or {} for side in ("actbench", "pytorch", "forecast"))
    step, compiled, peak = map(ours.get, ("step_seconds", "compiled_step_seconds", "peak_bytes"))
    pairs = {
        "rate_over_pytorch": (theirs.get("step_seconds"), step),
        "compiled_rate_over_pytorch": (theirs.get("step_seconds"), compiled),
        "memory_over_pytorch": (peak, theirs.get("peak_bytes")),
        "loss_over_pytorch": (ours.get("loss"), theirs.get("loss")),
        "time_over_compiled": (step, compiled),
        "forecast_time_over_measured": (found["runs"] * expected.get("step_seconds", 0), compiled),
        "forecast_memory_over_measured": (expected.get("memory_bytes"), peak and peak + ours["data_bytes"]),
    }
    return {key: above / below if above and below else None for key, (above, below) in pairs.items()}


def misses(name: str, found: Figures, is_tiny: bool) -> Iterator[str]:
    """Yield each limit that a workload is not shown to meet."""
    limits = {"loss_over_pytorch": (1 - LOSS_TOLERANCE, 1 + LOSS_TOLERANCE)}
    if not is_tiny:
        limits |= {"rate_over_pytorch": (CASES[name][0].floor, math.inf), "time_over_compiled": (0, MOST_OVERHEAD)}
        limits |= {"memory_over_pytorch": (0, 1)} if name in TRANSFORMERS else {}
    for key, (least, most) in limits.items():
        if (ratio := found["ratios"][key]) is None:
            yield f"{key} is not measured"
        elif not least <= ratio <= most:
            yield f"{key} is {ratio:.3f}, " + (f"below {least:g}" if ratio < least else f"above {most:g}")


def time_quickstart(is_tiny: bool, budget: Budget) -> Figures:
    found: Figures = {"errors": {}, "missed": []}
    with recording_failure(found["errors"], "actbench"):
        overrides = (*quickstart.FIXED_DESIGN, *(TINY_QUICKSTART if is_tiny else ()))
        found["cold_seconds"] = seconds = quickstart.cold_seconds(ROOT, *overrides, timeout=budget.timeout)
        if seconds > MOST_QUICKSTART_SECONDS and not is_tiny:
            found["missed"].append(f"cold_seconds is {seconds:.0f}, above {MOST_QUICKSTART_SECONDS}")
    return found


def open_device(is_tiny: bool, budget: Budget) -> Figures:
    """Show the sides one card, or with `is_tiny` none, and describe what JAX then opens."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(JAX_PLATFORMS="cpu" if is_tiny else "cuda,cpu", CUDA_VISIBLE_DEVICES="" if is_tiny else first)
    if is_tiny:
        os.environ["OMP_NUM_THREADS"] = "1"  # On such small arrays, PyTorch's threads only wait for each other.
    try:
        with tempfile.TemporaryDirectory() as temporary:
            (side := Side("gpu_runner.device", Path(temporary), checkout=ROOT, timeout=budget.timeout)).kill()
    except SideFailed as error:
        sys.exit(f"error: actbench cannot start here: {error}")
    if side.cold_figures["platform"] == "cpu" and not is_tiny:
        sys.exit("error: JAX finds no GPU. Install the cuda extra, or give --tiny to try the benchmark on a CPU.")
    return side.cold_figures


def commit() -> str | None:
    with contextlib.suppress(OSError):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
    return None


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


def table(results: dict[str, Figures]) -> Iterator[str]:
    """Yield the main figures as a Markdown table, and then all that went wrong."""
    columns = {
        "ms a step": ("actbench", "step_seconds", 1e3, ".3f"),
        "PyTorch's ms": ("pytorch", "step_seconds", 1e3, ".3f"),
        "rate ratio": ("ratios", "rate_over_pytorch", 1, ".2f"),
        "of compiled steps": ("ratios", "compiled_rate_over_pytorch", 1, ".2f"),
        "MiB": ("actbench", "peak_bytes", 2**-20, ",.0f"),
        "PyTorch's MiB": ("pytorch", "peak_bytes", 2**-20, ",.0f"),
        "loss ratio": ("ratios", "loss_over_pytorch", 1, ".3f"),
        "forecast over measured time": ("ratios", "forecast_time_over_measured", 1, ".2f"),
        "and memory": ("ratios", "forecast_memory_over_measured", 1, ".2f"),
    }
    yield f"| workload | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
    for name, found in results.items():
        values = ((found.get(part, {}).get(key), scale, form) for part, key, scale, form in columns.values())
        cells = ["n/a" if value is None else format(value * scale, form) for value, scale, form in values]
        yield from [f"| {name} | {' | '.join(cells)} |"] * ("ratios" in found)
    for name, found in results.items():
        if "cold_seconds" in found:
            yield f"{name}: it takes {found['cold_seconds']:.0f} s from empty caches."
        yield from (f"{name}: {side} failed: {error}" for side, error in found["errors"].items())
        yield from (f"{name}: {miss}." for miss in found["missed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=ORDER)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-benchmark.json"), help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=560, help="the time for all of it (default: %(default)s)")
    parser.add_argument("--on", metavar="CARD", help="the card to forecast for, by default this one if it is known")
    parser.add_argument("--commit", help="the commit to record, for a copy of the files without git's history")
    parser.add_argument(
        "--tiny", action="store_true", help="tiny models on a CPU, with a forecast only if --on is given"
    )
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(ORDER):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}. The workloads are {', '.join(ORDER)}.")
    budget, names, measured = Budget(args.seconds), list(dict.fromkeys(args.workloads)), {}
    device = open_device(args.tiny, budget)
    card = args.on or device["on"]
    results = {"device": device, "commit": args.commit or commit(), "versions": versions(), "tiny": args.tiny}
    results |= {"date": str(datetime.date.today()), "goal": {"rate_over_pytorch": GOAL, "memory_over_pytorch": 1}}

    def save(changes: dict[str, Figures]) -> None:
        measured.update(changes)
        left = [name for name in names if name not in measured]
        results.update(seconds=round(budget.spent), workloads=measured, skipped=left)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        partial = args.out.with_name(f"{args.out.name}.partial")
        partial.write_text(json.dumps(results, indent=1) + "\n")
        partial.replace(args.out)

    save({})
    for name in names:
        if budget.is_nearly_spent:
            break
        print(f"{name} on {device['name']}, {budget.spent:.0f} s after the start", flush=True)
        if name == "quickstart":
            save({name: time_quickstart(args.tiny, budget)})
        else:
            compare(name, args.tiny, card, budget, lambda found, name=name: save({name: found}))
    print(*table(measured), sep="\n")
    if not card:
        print(f"There is no forecast for {device['name']}. --on names a card to forecast for.")
    if skipped := results["skipped"]:
        print(f"No time was left for {' '.join(skipped)}. Name them as arguments, with another --out.")
    print(f"All this took {budget.spent:.0f} s. The results are in {args.out}.")
    failed = any(found["errors"] or found["missed"] for found in measured.values())
    sys.exit(1 if failed or set(skipped) & set(ORDER if args.tiny else TRANSFORMERS) else 0)


if __name__ == "__main__":
    main()
