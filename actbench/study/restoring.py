"""A reported run's selected weights, as a Flax module. It needs the study's plugins, and not its data."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from flax import nnx

from actbench.analysis.course import stage_runs
from actbench.analysis.selection import StageRun, finished
from actbench.errors import InputError
from actbench.models import PLAIN, ModelConfig, ModelSpec, Network, resolve_model
from actbench.plugins import load_plugins
from actbench.records import Study
from actbench.store import StudyFolder
from actbench.study.arms import model_key
from actbench.study.behaviour import forward_behaviour, tracer
from actbench.study.candidates import resolve_candidates
from actbench.study.variants import Variant, variants
from actbench.training.fixed_settings import fixed_settings


def run_with_weights(folder: StudyFolder, study: Study, run_id: str) -> StageRun:
    """The reported run with this ID, or an error that says why it has no weights."""
    run = next((run for run in stage_runs(study) if run.id == run_id), None)
    record = finished(study, run_id)
    if run is None:
        raise InputError(f"{folder.path} has no run {run_id!r} in its latest config")
    if run.stage == "tune" or record is None or record.status != "done":
        raise InputError(f"run {run_id} has no weights: only finished runs of the swap and tuned stages keep theirs")
    return run


@fixed_settings()
def restore_model(folder: StudyFolder, study: Study, run_id: str) -> nnx.Module:
    run = run_with_weights(folder, study, run_id)
    settings, arm = study.manifest.settings, run.arm
    plugins = [Path(name).expanduser() for name in settings.plugins]
    roots = folder.roots()
    root = next((root for root in roots if all((root / plugin).is_file() for plugin in plugins)), roots[0])
    load_plugins(root / plugin for plugin in plugins)

    variant = next(variant for variant in variants(settings) if (variant.name, variant.rung) == arm.place[:2])
    model = _resolved(arm.model, variant, roots)
    candidate = next((c for c in resolve_candidates(settings) if c.text == arm.activation), None)
    sized = model if arm.width is None else model.with_width(arm.layer_widths or arm.width)
    config = ModelConfig(sized, candidate.activation if candidate else PLAIN, arm.init, arm.in_shape, arm.out_dim)
    if arm.forward and arm.forward[0] == tracer():
        is_same = forward_behaviour(config) == arm.forward[1]
    else:
        is_same = model_key(model) == arm.model_key and (candidate is None or candidate.key == arm.activation_key)
    if not is_same:
        raise InputError(f"the code of {arm.label} has changed since run {run_id} was trained")
    network = Network(dataclasses.replace(config, activation=config.activation.with_knobs(run.trial.knobs)))
    return network.module(network.from_named(folder.weights(run_id)))


def _resolved(text: str, variant: Variant, roots: Sequence[Path]) -> ModelSpec:
    """A folder of pretrained weights may lie under any of the places where the config may be."""
    for root in roots[:-1]:
        with contextlib.suppress(InputError):
            return resolve_model(text, variant.model_changes, root)
    return resolve_model(text, variant.model_changes, roots[-1])
