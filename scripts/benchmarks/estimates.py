"""Checks the time that `plan` estimates against the time that `run --test` then takes.

    .venv/bin/python scripts/benchmarks/estimates.py configs/quickstart.py configs/cnn.py [--set KEY=VALUE]...

`default` stands for `default_config()` untouched. The estimate and the real command each get a fresh process, an empty
cache and a new folder. Beside the least and the most, it prints the estimate for the runs that the study really
trained, which is the test of the model. It exits 1 if that is off by more than a factor of two.

The share of evaluation, with the test look, is given in two ways. One follows from the timed steps and evaluations. The
other comes from looking at the real command's stacks 50 times a second. That errs high where runs share a CPU, since
evaluation's short calls wait for a core more often, and is exact with `--set execution.workers=1`. An accelerator works
while the host goes on, so the stacks tell nothing there.
"""

import argparse
import concurrent.futures
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType

MOST_FACTOR = 2.0
DEFAULT_CONFIG = "import actbench\n\ndef get_config():\n    return actbench.default_config()\n"
PARTS = {
    "training/compiling.py:compile": "compiling",
    "training/compiling.py:_trace": "compiling",
    "training/pace.py:": "estimate",
    "training/cost.py:": "profile",
    "training/timing.py:": "profile",
    "study/testing.py:_scored": "test",
    "training/probes.py:": "probes",
    "training/evaluation.py:": "evaluation",
    "training/program.py:to_score": "evaluation",
    "training/program.py:": "training",
    "training/batches.py:": "training",
    "training/loop.py:": "records",
    "store/folder.py:write_run": "records",
    "study/testing.py:": "test",
    "actbench/report/": "report",
    "study/backlog.py:": "records",
}
"""A thread's work is named by the first of these places that is on its stack. A place is a file and a function."""


def part_of(frame: FrameType | None) -> str | None:
    if frame and frame.f_code.co_filename == threading.__file__:
        return None  # It waits for another thread.
    places = []
    while frame:
        places.append(f"{Path(frame.f_code.co_filename).as_posix()}:{frame.f_code.co_name}")
        frame = frame.f_back
    stack = " ".join(places)
    if "actbench/api.py:configs" in stack or "actbench/study/plan.py:make_plan" in stack:
        return "start-up"
    return next((part for place, part in PARTS.items() if place in stack), None)


def watched_command(file: str, arguments: list[str]) -> None:
    """Run the command line in this process, and write the wall seconds of each part of its work into `file`."""
    seconds: Counter[str] = Counter()
    ended = threading.Event()

    def watch() -> None:
        last = time.perf_counter()
        while not ended.wait(0.02):
            parts, now = list(filter(None, map(part_of, sys._current_frames().values()))), time.perf_counter()
            for part in parts:
                seconds[part] += (now - last) / len(parts)
            last = now

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        from actbench.cli import main

        sys.argv = ["actbench", *arguments]
        main()
    finally:
        ended.set()
        watcher.join()
        Path(file).write_text(json.dumps(seconds))


def really_run(config: str, overrides: list[str], folder: Path) -> tuple[float, Counter[str], int]:
    """Return the wall seconds of `run --test`, its parts, and the number of rounds in which it trained."""
    options = [part for override in overrides for part in ("--set", override)]
    command = [sys.executable, __file__, "--watch", str(folder / "parts.json")]
    command += ["run", config, "--out", str(folder / "study"), "--test", *options]
    own = {"ACTBENCH_CACHE": str(folder / "run-cache"), "ACTBENCH_STATE": str(folder / "state")}
    began = time.perf_counter()
    done = subprocess.run(command, env=os.environ | own, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        print(f"{config} exited {done.returncode}: {done.stderr.splitlines()[-1]}")
    stages = [line for line in done.stderr.splitlines() if line.startswith(("swap", "tune")) and " on " in line]
    return seconds, Counter(json.loads((folder / "parts.json").read_text())), len(stages)


def check(config: str, overrides: list[str]) -> bool:
    """Estimate one config, run it, and print both. Returns whether the estimate holds."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, name = Path(temporary), config
        os.environ["ACTBENCH_CACHE"] = str(folder / "plan-cache")
        if config == "default":
            Path(config := str(folder / "default.py")).write_text(DEFAULT_CONFIG)

        began = time.perf_counter()
        import actbench
        from actbench.analysis.state import StudyState
        from actbench.config import load_config
        from actbench.store import StudyFolder
        from actbench.study.backlog import backlog
        from actbench.study.estimate import ArmWork, Estimator, Work, work_left
        from actbench.study.plan import make_plan
        from actbench.training.programs import Programs
        from actbench.training.timing import ROUNDS

        new = StudyFolder(folder / "study")
        plan = make_plan(load_config(config, overrides), new)
        startup = time.perf_counter() - began
        bounds = work_left(plan, new, backlog(new, plan.manifest))
        estimator = Estimator(plan, Programs(plan.manifest))
        estimator.time_programs(bounds)
        estimate = estimator.estimate(bounds, startup)
        timing = time.perf_counter() - began - startup

        real, real_parts, rounds = really_run(config, overrides, folder)
        results = actbench.load(folder / "study")
        study, runs = results.study, StudyState(results.study).runs
        rungs, arms = max(1, len(study.manifest.settings.ladder)), []
        for arm in study.manifest.arms:
            trained = [record for run_id, record in study.runs.items() if arm.owns(run_id)]
            reported = len({run.id for run in runs if run.arm is arm and run.stage != "tune"})
            arms.append(ArmWork(len(trained), reported, reported * bool(study.looks), math.ceil(rounds / rungs)))
        timed = max(len(cost.rounds) for cost in study.profile.costs.values()) if study.profile else 0
        parts = Counter(estimator.parts(Work(arms, math.ceil(timed / ROUNDS)), afresh=True))
        parts["start-up"] += startup
        findings = json.loads(results.report("json"))["decisions"]

    fewest, most = (sum(arm.runs for arm in work.arms) for work in (bounds.least, bounds.most))
    factor = parts.total() / real
    print(f"{name} {' '.join(overrides)}".rstrip() + f", on {estimate.device} with {plan.target.cores} cores")
    print(f"  least {estimate.least_seconds:.0f} s ({fewest} runs), most {estimate.most_seconds:.0f} s ({most} runs)")
    print(f"  for the {len(study.runs)} runs trained {parts.total():.0f} s, real {real:.0f} s, ratio {factor:.2f}")
    by_pace, by_stacks = (each["evaluation"] + each["test"] for each in (parts, real_parts))
    print(f"  evaluation's share: {by_pace / parts.total():.0%} by timed steps, {by_stacks / real:.0%} by the stacks")
    print(f"  estimating added {timing:.1f} s to plan")
    shown = (f"{part} {parts[part]:.1f}/{real_parts[part]:.1f}" for part, _ in (parts | real_parts).most_common())
    print(f"  estimated/real seconds: {', '.join(shown)}")
    for found in findings:
        where = " ".join(filter(None, (found.get(key) for key in ("model", "rung", "ablation"))))
        print(f"  {found['activation']} in {where}: {found['finding']}", flush=True)
    return 1 / MOST_FACTOR <= factor <= MOST_FACTOR


def main() -> None:
    if sys.argv[1:2] == ["--watch"]:
        return watched_command(sys.argv[2], sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="a config file, or `default`")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="applies to every config")
    options, holds = parser.parse_args(), []
    for config in options.configs:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            holds.append(process.submit(check, config, options.set).result())
    sys.exit(0 if all(holds) else 1)


if __name__ == "__main__":
    main()
