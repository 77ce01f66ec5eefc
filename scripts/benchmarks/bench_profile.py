"""Profile `actbench bench` from cold: a first candidate, which also trains the baselines, and then a further one.

    .venv/bin/python scripts/benchmarks/bench_profile.py [--test] [--tasks mlp,cnn]

Each command runs in a process of its own, with a new cache and a new record of looks. A Python thread's CPU time goes
to the kind of work that it does. XLA runs programs on a pool with a thread for each core, whose CPU time is divided
every 20 ms among the threads that wait for a program. No more threads may do so than the pool has, because an
evaluation that queues behind a chunk of steps would be charged for that chunk. The time of all other threads counts as
compiling, since XLA compiles on threads of its own. On a machine that does nothing else, the rest of the cores' time is
idle, and the share of the wall time that is not training follows. It needs Linux.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

CANDIDATES = {"first": 'formula("z * tanh(softplus(z))")', "further": "elu"}
CORES = len(os.sched_getaffinity(0))
COMPILING = "tracing and compiling"
spent: list[tuple[str, float]] = []
"""Each piece of CPU time with its kind of work."""
running: dict[int, str | None] = {}
"""The kind of work of each thread that waits for a program."""
turns = threading.Semaphore(CORES)


class _ThisThread(threading.local):
    kind: str | None = None
    since = 0.0


this = _ThisThread()


def switch(kind: str | None) -> None:
    """Charge this thread's CPU time so far to its present kind of work, and begin another."""
    now = time.thread_time()
    if this.kind:
        spent.append((this.kind, now - this.since))
    this.kind, this.since = kind, now
    running[threading.get_ident()] = kind if kind in ("timing", "scoring the test sets") else None


def counted(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a thread with a kind of work while it is in this function."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The steps and evaluations that are timed, or that score the test set, count as that.
        if (outer := this.kind) in ("timing", "scoring the test sets") and kind != COMPILING:
            return function(*args, **kwargs)
        switch(kind)
        try:
            return function(*args, **kwargs)
        finally:
            switch(outer)

    return call


def in_turn(program: Any, *args: Any) -> Any:
    """Run a compiled function to its end, once the pool has a thread for it."""
    compiled, thread = program._compiled or program.compile(*args), threading.get_ident()
    if this.kind not in ("training", "evaluating", "the rest of a run"):
        return compiled(*args)
    with turns:
        running[thread] = this.kind
        try:
            return jax.block_until_ready(compiled(*args))
        finally:
            running[thread] = None


def pool_threads() -> Iterator[Path]:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread may have ended.
            if (thread / "comm").read_text().startswith("tf_XLAEigen"):
                yield thread


def sample() -> None:
    while len(pool := list(pool_threads())) < CORES:
        time.sleep(0.2)
    last = 0.0
    while True:
        time.sleep(0.02)
        now = sum(int((thread / "schedstat").read_text().split()[0]) for thread in pool) / 1e9
        kinds = list(filter(None, list(running.values()))) or ["the rest of a run"]
        spent.extend((kind, (now - last) / len(kinds)) for kind in kinds)
        last = now
        switch("this profile")


def profile(result: Path, arguments: list[str]) -> None:
    """Run the command in this process, and write the CPU time of each kind of work."""
    from actbench import cli, studies, suites
    from actbench.executors import local
    from actbench.standard import candidates, gpu_cost
    from actbench.store import StudyFolder
    from actbench.study import plan
    from actbench.training import compiling, evaluation, program

    for kind, home, names in [
        ("training", program.Program, ["chunk"]),
        (COMPILING, compiling.LaneFunction, ["compile", "_trace"]),
        ("evaluating", evaluation.Evaluator, ["__call__", "on_device"]),
        ("evaluating", evaluation.Validator, ["__call__"]),
        ("the rest of a run", local, ["train"]),
        ("the rest of a run", StudyFolder, ["write_run"]),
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
    compiling.LaneFunction.__call__ = in_turn  # type: ignore[method-assign,assignment]
    sys.argv = ["actbench", "bench", *arguments]
    spent.append(("start-up", time.process_time()))
    threading.Thread(target=sample, daemon=True).start()
    try:
        counted("deciding what to train next", cli.main)()
    finally:
        seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        for kind, piece in list(spent):
            seconds[kind] += piece
        seconds[COMPILING] += time.process_time() - sum(seconds.values())
        result.write_text(json.dumps(seconds))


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
            columns[name] = column = {kind: f"{value:.0f}" for kind, value in seconds.most_common()}
            column["idle cores"] = f"{CORES * wall - seconds.total():.0f}"
            column["wall time in minutes"] = f"{wall / 60:.1f}"
            column["not training, of the wall time"] = f"{1 - seconds['training'] / CORES / wall:.0%}"
    print(f"| CPU-seconds | {' | '.join(columns)} |\n|---|--:|--:|")
    for kind in columns["first"]:
        print(f"| {kind} | {' | '.join(column.get(kind, '0') for column in columns.values())} |")


if __name__ == "__main__":
    main()
