"""Profile `actbench bench` from cold: a first candidate, which also trains the baselines, and then a further one.

    .venv/bin/python scripts/benchmarks/bench_profile.py [--test] [--tasks mlp,cnn]

Each command runs in a process of its own, with a new cache and a new record of looks. Every 20 ms, the CPU time since
the last sample is divided equally among the threads that are at work, by their kind of work. A thread's own CPU time
would not do, because XLA runs its programs on other threads while it waits. On a machine that does nothing else, the
rest of the cores' time is idle, and the share of the wall time that is not training follows.
"""

import argparse
import collections
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

CANDIDATES = {"first": 'formula("z * tanh(softplus(z))")', "further": "elu"}
DECIDING = "deciding what to train next"
spent: collections.defaultdict[str, float] = collections.defaultdict(float)
doing: dict[int, str | None] = {}
"""Each thread's kind of work."""


def counted(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a thread with a kind of work while it is in this function, and until XLA has computed the result."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        outer = doing.get(thread := threading.get_ident())
        # The steps and evaluations that are timed, or that score the test set, count as that.
        inherits = outer in ("timing", "scoring the test sets") and kind in ("training", "evaluating")
        doing[thread] = outer if inherits else kind
        try:
            result = function(*args, **kwargs)
            return jax.block_until_ready(result) if kind in ("training", "evaluating") else result
        finally:
            doing[thread] = outer

    return call


def sample() -> None:
    spent["start-up"] = last = time.process_time()
    while True:
        time.sleep(0.02)
        # The main thread only waits while others work.
        kinds = [kind for kind in list(doing.values()) if kind and kind != DECIDING] or [DECIDING]
        seconds, last = (now := time.process_time()) - last, now
        for kind in kinds:
            spent[kind] += seconds / len(kinds)


def profile(result: Path, arguments: list[str]) -> None:
    """Run the command in this process, and write the CPU time of each kind of work."""
    from actbench import cli, studies, suites
    from actbench.executors import local
    from actbench.standard import candidates, gpu_cost
    from actbench.study import plan
    from actbench.training import compiling, evaluation, program

    for kind, home, names in [
        ("training", program.Program, ["chunk"]),
        ("tracing and compiling", compiling.LaneFunction, ["compile", "_trace"]),
        ("evaluating", evaluation.Evaluator, ["__call__", "on_device"]),
        ("evaluating", evaluation.Validator, ["__call__"]),
        ("the rest of a run", local, ["train"]),
        ("timing", local, ["profile"]),
        ("scoring the test sets", local, ["take_look"]),
        ("checking", candidates, ["_check"]),
        ("loading data and planning", plan, ["make_plan"]),
        ("reports", studies, ["conclude"]),
        ("reports", suites, ["conclude"]),
        ("the estimate for a GPU", gpu_cost, ["estimate"]),
    ]:
        for name in names:
            setattr(home, name, counted(kind, getattr(home, name)))
    sys.argv = ["actbench", "bench", *arguments]
    threading.Thread(target=sample, daemon=True).start()
    try:
        counted(DECIDING, cli.main)()
    finally:
        result.write_text(json.dumps(dict(spent)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args, passed_on = parser.parse_known_args()
    if args.result:
        return profile(args.result, passed_on)
    columns: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"ACTBENCH_CACHE": f"{folder}/cache", "ACTBENCH_STATE": f"{folder}/state"}
        for name, candidate in CANDIDATES.items():
            result, began = Path(folder, f"{name}.json"), time.perf_counter()
            command = [sys.executable, __file__, "--result", str(result)]
            subprocess.run([*command, candidate, "--out", f"{folder}/{name}", *passed_on], env=variables, check=True)
            wall, seconds = time.perf_counter() - began, collections.Counter(json.loads(result.read_text()))
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            columns[name] = column = {kind: f"{value:.0f}" for kind, value in seconds.most_common()}
            column["idle cores"] = f"{cores * wall - seconds.total():.0f}"
            column["wall time in minutes"] = f"{wall / 60:.1f}"
            column["not training, of the wall time"] = f"{1 - seconds['training'] / cores / wall:.0%}"
    print(f"| CPU-seconds | {' | '.join(columns)} |\n|---|--:|--:|")
    for kind in columns["first"]:
        print(f"| {kind} | {' | '.join(column.get(kind, '0') for column in columns.values())} |")


if __name__ == "__main__":
    main()
