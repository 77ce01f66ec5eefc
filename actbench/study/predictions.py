"""A reported run's outputs on a whole split. It needs the study's data and plugins, as they were."""

from typing import NamedTuple

import numpy as np

from actbench.analysis.course import Course
from actbench.data import Dataset, Split
from actbench.data.memory import check_host
from actbench.data.windows import TextData
from actbench.errors import InputError, unknown
from actbench.store import StudyFolder
from actbench.study.plan import Plan
from actbench.study.restoring import run_with_weights
from actbench.tasks.heads import UNSCORED
from actbench.training.fixed_settings import fixed_settings
from actbench.training.program import Program

SPLITS = ("train", "val", "test")


class Predictions(NamedTuple):
    """One row per example, in the order of the split. On text, an example is one predicted token."""

    outputs: np.ndarray
    """Logits, or a regression's predictions in the target's own units."""
    targets: np.ndarray
    """Class indices, soft labels, or a regression's targets in their own units."""


@fixed_settings()
def predictions(plan: Plan, folder: StudyFolder, run_id: str, split: str) -> Predictions:
    study = folder.read(plan.manifest)
    run = run_with_weights(folder, study, run_id)
    arm = next(arm for arm in plan.arms if arm.record is run.arm)
    examples = _examples(arm.dataset, split)
    looks = [look for look in study.looks if look.test_fingerprint == arm.dataset.test_fingerprint]
    has_look = any(run_id in tested.runs.values() for look in looks for tested in look.arms)
    if split == "test" and (not has_look or Course(study).is_settling):
        raise InputError(
            f"run {run_id} has had no look at the test split, so its test predictions are held back. "
            f"`actbench test {folder.path}` takes that look, and the ledger counts it."
        )
    workload, _ = arm.setups[run.trial.key]
    check_host(f"the outputs of run {run_id}", 3 * workload.data.task.constant_outputs(examples.y).nbytes)
    program = Program(workload, execution=plan.manifest.settings.execution)
    outputs, targets = (
        array[0] for array in program.evaluate.predictions(program.loaded([folder.weights(run_id)]), examples)
    )
    if isinstance(workload.data, TextData):
        return Predictions(outputs[targets != UNSCORED], targets[targets != UNSCORED])
    return Predictions(outputs, targets)


def _examples(dataset: Dataset, split: str) -> Split:
    if split not in SPLITS:
        raise unknown("split", str(split), SPLITS)
    if split not in dataset.splits:
        raise InputError(f"this study has no {split} split")
    if split == "train" and isinstance(dataset.training, TextData):
        return dataset.training.train_windows()
    return dataset.splits[split]
