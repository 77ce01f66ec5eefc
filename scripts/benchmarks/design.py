"""Formulas, `design` and the search's shared program, measured.

    .venv/bin/python -m scripts.benchmarks.design steps     # formulas against the built-ins that they spell
    .venv/bin/python -m scripts.benchmarks.design slopes    # ten slopes: the command's time, and its error
    .venv/bin/python -m scripts.benchmarks.design sharing   # one program for all candidates, against one each

Steps are those of configs/search.py, timed as a study's profile times them. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from actbench import get_activation
from actbench.config import load_config
from actbench.records import Cost
from actbench.records.search import Rung
from actbench.search.proposing import Proposal, Screen
from actbench.search.searching import plan_rung
from actbench.store import StudyFolder
from actbench.study.plan import make_plan
from actbench.study.proposals import grammar_of, with_candidates
from actbench.training.cost import measure
from actbench.training.program import Program
from scripts.support.exact import exact, integral
from scripts.support.slopes import SIZES, SLOPES

CONFIG = Path(__file__).parents[2] / "configs" / "search.py"
SPELLINGS = {
    "z / (1 + exp(-z))": "silu",
    "z * tanh(log(1 + exp(z)))": "mish",
    "log(1 + exp(z))": "softplus",
    "0.1 * z + 0.9 * (softplus(z) - log(2))": "smooth_leaky",
    "integral(0.1 + 0.9 * sigmoid(z))": "smooth_leaky",
}
CANDIDATES = 4


def costs(activations: list[str]) -> list[Cost]:
    plan = make_plan(
        load_config(CONFIG, [f"activations={','.join(activations)}", "baselines=", "tune.learning_rates="])
    )
    return measure([(Program(workload), job) for workload, job in (arm.job(arm.record.swap, 0) for arm in plan.arms)])


def steps() -> None:
    texts = [*(f'formula("{text}")' for text in SPELLINGS), *dict.fromkeys(SPELLINGS.values())]
    found = dict(zip(texts, costs(texts), strict=True))
    print("| Formula | Built-in | Step time / built-in's |\n|---|---|---|")
    for text, name in SPELLINGS.items():
        ratio = found[f'formula("{text}")'].step_seconds / found[name].step_seconds
        print(f"| `{text}` | `{name}` | {ratio:.2f} |")


def slopes() -> None:
    print("| Slope | Form | Compared out to | Largest relative error | Seconds |\n|---|---|---|---|---|")
    for slope, (breaks, step, reach) in SLOPES.items():
        with tempfile.TemporaryDirectory() as cache:
            command, start = [sys.executable, "-m", "actbench", "design", "--slope", slope, "--json"], time.monotonic()
            found = json.loads(subprocess.check_output(command, env=os.environ | {"ACTBENCH_CACHE": cache}))
            seconds = time.monotonic() - start
        z = np.array([side * size for size in SIZES if size <= reach for side in (-1, 1)], np.float32)
        got = np.asarray(jax.jit(get_activation(found["activation"]))(z))
        error = np.abs(got / integral(exact(slope), z.tolist(), breaks, step) - 1).max()
        form = "closed" if found["closed_form"] else "numerical"
        print(f"| `{slope}` | {form} | {reach:g} | {error:.1e} | {seconds:.1f} |", flush=True)


def sharing() -> None:
    """The first candidates that random draws give and screening passes."""
    config, random = load_config(CONFIG), np.random.default_rng(0)
    grammar = grammar_of(config.settings.search)
    screen, functions = Screen(grammar, ()), []
    while len(functions) < CANDIDATES:
        outcome = screen.judge(tuple(random.integers(grammar.choices).tolist()))
        functions += [outcome] * (isinstance(outcome, Proposal) and outcome not in functions)
    with tempfile.TemporaryDirectory() as out:
        first = Rung(steps=config.settings.train.steps, seeds=(0,), size=CANDIDATES)
        rung = plan_rung(config, first, StudyFolder(Path(out)))
    (arm,) = with_candidates(rung, [grammar.knobs(function.genes) for function in functions]).arms
    program = Program(arm.workload)
    shared = measure([(program, arm.job(trial, 0)[1]) for trial in arm.record.trials])
    own = costs([f'formula("{function.formula}")' for function in functions])
    print("| Candidate | Compile, own | Compile, shared | Step, own | Step, shared |\n|---|---|---|---|---|")
    for function, *pair in zip(functions, own, shared, strict=True):
        figures = [f"{cost.compile_seconds:.1f} s" for cost in pair] + [
            f"{cost.step_seconds * 1e3:.2f} ms" for cost in pair
        ]
        print(f"| `{function.formula}` | {' | '.join(figures)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["steps", "slopes", "sharing"])
    {"steps": steps, "slopes": slopes, "sharing": sharing}[parser.parse_args().table]()
