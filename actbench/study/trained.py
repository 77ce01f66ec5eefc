"""Gives a reported run's selected weights as a Flax module, and its outputs on a whole split."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from actbench.analysis.cells import StageRun, finished
from actbench.analysis.state import StudyState, stage_runs
from actbench.config.defaults import DEFAULTS, Defaults
from actbench.data import Dataset, Split
from actbench.data.memory import check_host
from actbench.data.splits import SPLITS
from actbench.data.text import TextData
from actbench.errors import InputError, unknown
from actbench.models import PLAIN, ModelConfig, ModelSpec, Network, Weights
from actbench.plugins import load_plugins
from actbench.records import Arm, Study
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.study.arms import model_key
from actbench.study.models import model_in
from actbench.study.plan import Plan
from actbench.study.specs import forward_behaviour, tracer
from actbench.study.sweep import Variant, resolve_candidates, variants
from actbench.tasks.heads import UNSCORED
from actbench.training.program import Program
from actbench.translation import Imports


def run_with_weights(folder: StudyFolder, study: Study, run_id: str) -> StageRun:
    """Return the reported run with this ID, or raise an InputError that says why it has no weights."""
    run = next((run for run in stage_runs(study) if run.id == run_id), None)
    record = finished(study, run_id)
    if run is None:
        raise InputError(f"{folder.path} has no run {run_id!r} in its latest config")
    if run.stage == "tune" or record is None or record.status != "done":
        raise InputError(f"run {run_id} has no weights: only finished runs of the swap and tuned stages keep theirs")
    return run


@fixed_settings()
def restore_model(folder: StudyFolder, study: Study, run_id: str) -> nnx.Module:
    network, weights = restore_network(folder, study, run_id)
    return network.module(weights)


def restore_network(folder: StudyFolder, study: Study, run_id: str) -> tuple[Network, Weights]:
    """Return a run's network at its tuned knobs, and its selected weights. This needs plugins, but not the data."""
    run = run_with_weights(folder, study, run_id)
    settings, arm = study.manifest.settings, run.arm
    plugins = [Path(name).expanduser() for name in settings.plugins]
    roots = folder.roots()
    root = next((root for root in roots if all((root / plugin).is_file() for plugin in plugins)), roots[0])
    load_plugins(root / plugin for plugin in plugins)

    model = _resolved(arm, variants(settings), roots, folder.defaults() or DEFAULTS, study.manifest.data.task)
    candidates = resolve_candidates(settings, Imports(None, study.manifest.imports))
    candidate = next((c for c in candidates if c.text == arm.activation), None)
    sized = model if arm.width is None else model.with_width(arm.layer_widths or arm.width)
    config = ModelConfig(sized, candidate.activation if candidate else PLAIN, arm.init, arm.in_shape, arm.out_dim)
    # Other versions may trace the same code differently, and then unchanged source text has to vouch for it.
    is_same = arm.forward is not None and forward_behaviour(config) == arm.forward[1]
    if not (is_same or (arm.forward and arm.forward[0] == tracer())):
        is_same = model_key(model) == arm.model_key and (candidate is None or candidate.key == arm.activation_key)
    if not is_same:
        raise InputError(f"the code of {arm.label} has changed since run {run_id} was trained")
    network = Network(dataclasses.replace(config, activation=config.activation.with_knobs(run.trial.knobs)))
    return network, network.from_named(folder.weights(run_id))


def _resolved(arm: Arm, every: list[Variant], roots: Sequence[Path], defaults: Defaults, task: str) -> ModelSpec:
    """Resolve a model, whose folder of pretrained weights may lie under any of the places where the config may be."""
    variant = next(variant for variant in every if (variant.name, variant.rung) == arm.group_key[:2])
    for root in roots[:-1]:
        with contextlib.suppress(InputError):
            return model_in(variant, arm.model_index, every, root, defaults, task)
    return model_in(variant, arm.model_index, every, roots[-1], defaults, task)


class Predictions(NamedTuple):
    """A model's outputs and the targets, with one row per example in the split's order. On text, a row is one token."""

    outputs: np.ndarray
    """Logits, or a regression's predictions in the target's own units, with shape (examples, outputs)."""
    targets: np.ndarray
    """Class indices with shape (examples,), or soft labels or a regression's targets with shape (examples, outputs)."""


@fixed_settings()
def predictions(plan: Plan, folder: StudyFolder, run_id: str, split: str) -> Predictions:
    study = folder.read(plan.manifest)
    run = run_with_weights(folder, study, run_id)
    arm = plan.arm_of(run)
    examples = _examples(arm.dataset, split, arm.workload.train.score_examples)
    looks = [look for look in study.looks if look.test_fingerprint == arm.dataset.test_fingerprint]
    has_look = any(run_id in tested.runs.values() for look in looks for tested in look.arms)
    if split == "test" and (not has_look or StudyState(study).is_settling):
        raise InputError(
            f"run {run_id} has had no look at the test split, so its test predictions are held back. "
            f"`actbench test {folder.path}` takes that look, and the ledger counts it."
        )
    workload = arm.trials[run.trial.key].workload
    check_host(f"the outputs of run {run_id}", 3 * workload.data.task.constant_outputs(examples.y).nbytes)
    program = Program(workload, execution=plan.manifest.settings.execution)
    outputs, targets = (
        array[0] for array in program.evaluate.predictions(program.loaded([folder.weights(run_id)]), examples)
    )
    if isinstance(workload.data, TextData):
        return Predictions(outputs[targets != UNSCORED], targets[targets != UNSCORED])
    return Predictions(outputs, targets)


def _examples(dataset: Dataset, split: str, score_examples: int | None) -> Split:
    """Return the examples of a split that a run's scores are of."""
    if split not in SPLITS:
        raise unknown("split", str(split), SPLITS)
    if split not in dataset.splits:
        raise InputError(f"this study has no {split} split")
    if split == "train" and isinstance(dataset.training, TextData):
        return dataset.training.train_windows()
    return (dataset.training.val_subset(score_examples) if split == "val" else None) or dataset.splits[split]
