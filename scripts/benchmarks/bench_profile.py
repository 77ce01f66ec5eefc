"""Profile `actbench bench` from cold: a first candidate, which also trains the baselines, and then a further one.

    .venv/bin/python scripts/benchmarks/bench_profile.py [--test] [--tasks mlp,cnn] [--shorten 10]

Each command runs in a process of its own, with a new cache and a new record of looks. Its CPU time is divided among the
kinds of work. On a machine that does nothing else, the rest of the cores' time is idle, and the share of the wall time
that is not training follows. `--shorten` divides the steps, to measure the other work quickly. Training's CPU time is
then multiplied back, and is an estimate.
"""

import argparse
import collections
import dataclasses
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

CANDIDATES = {"first": 'formula("z * tanh(softplus(z))")', "further": "elu"}
spent: collections.Counter[str] = collections.Counter()
this_thread = threading.local()


def counted(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Add a function's CPU time on its own thread to a kind of work, without that of the counted calls within it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        outer, began = getattr(this_thread, "call", None), time.thread_time()
        # The steps and evaluations that are timed, or that score the test set, count as that.
        inherits = outer and outer["kind"] != "the rest of a run" and kind in ("training", "evaluating")
        this_thread.call = own = {"kind": outer["kind"] if inherits else kind, "within": 0.0}
        try:
            return function(*args, **kwargs)
        finally:
            seconds, this_thread.call = time.thread_time() - began, outer
            spent[own["kind"]] += seconds - own["within"]
            if outer:
                outer["within"] += seconds

    return call


def profile(result: Path, shorten: int, arguments: list[str]) -> None:
    """Run the command in this process, and write the CPU time of each kind of work."""
    from actbench import cli, studies, suites
    from actbench.executors import local
    from actbench.standard import candidates, gpu_cost, tasks
    from actbench.study import plan
    from actbench.training import compiling, evaluation, program

    for kind, home, names in [
        ("training", program.Program, ["chunk"]),
        ("tracing and compiling", compiling.LaneFunction, ["compile", "_trace"]),
        ("evaluating", evaluation.Evaluator, ["__call__", "on_device"]),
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
    for name, task in tasks.SUITE.tasks.items():
        tasks.SUITE.tasks[name] = dataclasses.replace(task, steps=task.steps // shorten)
    spent["start-up"], sys.argv = time.process_time(), ["actbench", "bench", *arguments]
    try:
        counted("deciding what to train next", cli.main)()
    finally:
        spent["the compiler's threads, and others"] = time.process_time() - spent.total()
        result.write_text(json.dumps(spent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shorten", type=int, default=1, metavar="FACTOR")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args, passed_on = parser.parse_known_args()
    if args.result:
        return profile(args.result, args.shorten, passed_on)
    columns: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"ACTBENCH_CACHE": f"{folder}/cache", "ACTBENCH_STATE": f"{folder}/state"}
        for name, candidate in CANDIDATES.items():
            result, began = Path(folder, f"{name}.json"), time.perf_counter()
            command = [sys.executable, __file__, "--result", str(result), "--shorten", str(args.shorten)]
            subprocess.run([*command, candidate, "--out", f"{folder}/{name}", *passed_on], env=variables, check=True)
            wall, seconds = time.perf_counter() - began, collections.Counter(json.loads(result.read_text()))
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            seconds["training"] *= args.shorten
            columns[name] = column = {kind: f"{value:.0f}" for kind, value in seconds.most_common()}
            column["not training, of the CPU time"] = f"{1 - seconds['training'] / seconds.total():.0%}"
            if args.shorten == 1:
                column["idle cores"] = f"{cores * wall - seconds.total():.0f}"
                column["wall time in minutes"] = f"{wall / 60:.1f}"
                column["not training, of the wall time"] = f"{1 - seconds['training'] / cores / wall:.0%}"
    print(f"| CPU-seconds | {' | '.join(columns)} |\n|---|--:|--:|")
    for kind in columns["first"]:
        print(f"| {kind} | {' | '.join(column.get(kind, '0') for column in columns.values())} |")


if __name__ == "__main__":
    main()
