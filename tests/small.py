"""A study that is small enough to train many times. Tests that keep its sizes share its compiled programs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import actbench
from actbench.config import load_config
from actbench.study.plan import make_plan

CONFIG = """import actbench

def get_config():
    c = actbench.default_config()
    c.data.source = "data.npz"
    c.models = ["mlp(width=24, depth=2)"]
    c.activations = ["relu", "tanh"]
    c.train.steps = 40
    c.train.batch_size = 16
    c.train.eval_every = 10
    c.train.clip = None
    c.train.weight_decay = 0.0
    c.tune.learning_rates = [3e-3, 3e-2]
    c.tune.seeds = [0]
    c.tune.extend = 0
    c.tune.max_seeds = None
    c.seeds = [5, 6]
    c.profile.enabled = False
    c.probes.enabled = False
    return c
"""
ONE_ARM = ("activations=relu", "tune.learning_rates=")


def arrays():
    """Three overlapping Gaussian classes."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(3, 6))
    found = {}
    for split, size in (("train", 96), ("val", 45), ("test", 50)):
        found[f"y_{split}"] = labels = rng.permutation(np.arange(size) % 3)
        found[f"x_{split}"] = (centres[labels] + rng.normal(size=(size, 6))).astype(np.float32)
    return found


class SmallStudy:
    def __init__(self, root):
        self.root, self.config, self.out = root, root / "study.py", root / "out"
        self.config.write_text(CONFIG)
        self.write_data()

    def write_data(self, **changes):
        np.savez(self.root / "data.npz", **(arrays() | changes))

    def plan(self, *overrides):
        return make_plan(load_config(self.config, overrides))

    def run(self, *overrides, test=False, out=None):
        return actbench.run(self.config, self.root / out if out else self.out, test, overrides=overrides)

    def report(self, out=None):
        return json.loads(actbench.load(self.root / out if out else self.out).report("json"))

    def command(self, name, *overrides):
        """The command line of `run` or `plan`."""
        return [name, str(self.config), "--out", str(self.out), *(part for o in overrides for part in ("--set", o))]

    def snapshot(self):
        return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in self.out.rglob("*") if file.is_file()}


STEADY = f"""import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from actbench.cli import main
from actbench.training import timing
from tests.clocks import Ticking
timing.CLOCK = Ticking()
main()"""


def start(*arguments, steady=False, **options):
    """With `steady`, the command's profile reads a clock that other tests cannot disturb."""
    command = [sys.executable, *(("-c", STEADY) if steady else ("-m", "actbench")), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def results_of(study):
    """Each run's record without what describes the machine."""
    return {run_id: record.model_dump(exclude={"environment"}) for run_id, record in study.runs.items()}
