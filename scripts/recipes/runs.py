"""Trains single runs with actbench's own planner and loop, and keeps their validation scores in scores.json.

Every setting that a run does not name has its frozen value, so a change of today's defaults changes no measurement.
"""

import ast
import dataclasses
import functools
import json
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from actbench.config import default_config, load_config
from actbench.config.defaults import FROZEN

if TYPE_CHECKING:
    from actbench.training.loop import Pack, TrainedRun

FILE = Path(__file__).with_name("scores.json")
Settings = Mapping[str, Any]
"""Values by config key, where a key of `train` goes without that prefix."""

_FROZEN = {key.removeprefix("train."): value for key, value in FROZEN["all"].items()} | {"warmup_fraction": 0.05}
_ARGUMENTS = ("warmup_fraction", "weight_decay", "beta1", "beta2", "clip")
"""The settings that are passed to the compiled program, so that varying them compiles nothing new."""
_NO_CLIP = 1e30


class Run(NamedTuple):
    data: str
    model: str
    activation: str
    settings: str
    rate: float
    seed: int


class NotMeasured(Exception):
    """A run is not in the file, and training was not asked for."""


def filled(settings: Settings) -> Settings:
    return {**_FROZEN, **settings}


def spelled(settings: Settings) -> str:
    """Return the settings that differ from the frozen ones, as one line."""
    return " ".join(f"{key}={value}" for key, value in sorted(settings.items()) if value != _FROZEN[key])


def parsed(line: str) -> Settings:
    """Return the settings that `spelled` wrote."""
    pairs = (each.split("=", 1) for each in line.split())
    return {key: ast.literal_eval(value) if value[0].isdigit() else value for key, value in pairs}


class Runs:
    """The scores in a file. With `trains`, a run that the file lacks is trained and added.

    A score is in the task's main metric, or in bits per byte for a text. A diverged run has the constant predictor's.
    """

    def __init__(self, trains: bool, file: Path = FILE) -> None:
        self.trains, self._file = trains, file
        lines = json.loads(file.read_text()) if file.exists() else []
        self.known = {
            Run._make([*names, float(rate), int(seed)]): score
            for *names, by_rate in lines
            for rate, by_seed in by_rate.items()
            for seed, score in by_seed.items()
        }

    def score(self, data: str, model: str, activation: str, settings: Settings, rate: float, seed: int) -> float:
        run = Run(data, model, activation, spelled(settings), rate, seed)
        if run not in self.known:
            if not self.trains:
                raise NotMeasured(run)
            pack, result = trained(run)
            assert result.record.val
            metrics = result.record.val.metrics
            score = metrics.get("bits_per_byte", metrics[pack.program.workload.scorer.names[0]])
            self.known[run] = float(f"{score:.5g}")
            self.save()
        return self.known[run]

    def save(self) -> None:
        """Write one line for each arm and its settings, with the scores by rate and seed."""
        lines: dict[tuple[Any, ...], dict[float, dict[int, float]]] = {}
        for run, score in sorted(self.known.items()):
            lines.setdefault(run[:4], {}).setdefault(run.rate, {})[run.seed] = score
        text = ",\n".join(json.dumps([*names, by_rate], separators=(",", ":")) for names, by_rate in lines.items())
        unfinished = self._file.with_suffix(".unfinished")
        unfinished.write_text(f"[\n{text}\n]\n")
        unfinished.replace(self._file)


def trained(run: Run, keeps_weights: bool = False) -> "tuple[Pack, TrainedRun]":
    from actbench.runtime import fixed_settings
    from actbench.training.checkpoints import Checkpoints
    from actbench.training.loop import train

    settings = filled(parsed(run.settings))
    constants = spelled({key: value for key, value in settings.items() if key not in _ARGUMENTS})
    numbers = {key: settings[key] for key in _ARGUMENTS}
    numbers["warmup_steps"] = round(numbers.pop("warmup_fraction") * settings["steps"])
    numbers["clip"] = numbers["clip"] or _NO_CLIP
    with fixed_settings(), tempfile.TemporaryDirectory() as folder:
        pack = _planned(run.data, run.model, run.activation, constants)
        changes = {"seed": run.seed, "learning_rate": run.rate, "recipe": numbers, "reported": keeps_weights}
        pack = dataclasses.replace(pack, jobs=[dataclasses.replace(pack.jobs[0], **changes)])
        results = train(pack, Checkpoints(Path(folder)), threading.Event(), lambda step: None)
    assert results
    return pack, results[0]


@functools.lru_cache(maxsize=32)
def _planned(data: str, model: str, activation: str, constants: str) -> "Pack":
    from sources import source

    from actbench.study.plan import make_plan
    from actbench.training.loop import Pack
    from actbench.training.program import Program

    config = default_config()
    config.data.source, config.models, config.activations = source(data), [model], [activation]
    config.tune.learning_rates = []
    config.train.checkpoint_seconds = 1e9
    config.train.clip = config.train.weight_decay = 1.0  # This keeps both in the program. The job has their values.
    given = [each if each.split("=")[0] in FROZEN["all"] else f"train.{each}" for each in constants.split()]
    plan = make_plan(load_config(config, given, FROZEN))
    (arm,) = plan.arms
    workload, job = arm.job(arm.record.swap, seed=0)
    if workload.model_config.model.pretrained:
        # The sample only shows divergence. At its usual size it would cost more than the few steps of training.
        vars(workload.data)["sample"] = workload.data.sample.take(np.arange(4))
    return Pack(Program(workload, single_threaded=True), [job], plan.manifest.data.constant_val)
