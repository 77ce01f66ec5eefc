"""Runs a study's stages in order (swap and tune, tuned, profile, test), on this machine or on a cluster."""

import contextlib
from collections.abc import Mapping
from typing import Protocol

from actbench.analysis.selection import StageRun
from actbench.errors import RunsCrashed
from actbench.records import Study
from actbench.store import StudyFolder
from actbench.store.user_looks import remember
from actbench.study.backlog import backlog
from actbench.study.plan import Plan
from actbench.study.profiling import is_profiled
from actbench.study.progress import Progress
from actbench.study.testing import has_looked, require_test_split


class Machines(Protocol):
    """Where a study's work is done: in this process, or on a cluster. `executors` has the implementations."""

    @property
    def name(self) -> str:
        """The name that progress messages show: the device's, "Ray" or "Slurm"."""

    def working(self) -> contextlib.AbstractContextManager[None]:
        """A context in which no other process trains runs of the folder."""

    def follow(self, plan: Plan) -> None:
        """Switch to another plan with the same data and execution settings, as a search does for each batch."""

    def train(self, due: list[StageRun]) -> Mapping[str, str]:
        """Train these runs. Returns, by run ID, the reason for each one that was given up without a record."""

    def profile(self) -> None:
        """Measure every arm's step time and peak memory."""

    def look(self) -> None:
        """Score the reported runs on the test split."""


def run_stages(plan: Plan, folder: StudyFolder, test: bool, progress: Progress, machines: Machines) -> None:
    """Run every part of the plan whose results the folder does not hold yet."""
    if test:
        require_test_split(plan)
    with folder.lock(), machines.working():
        folder.write_manifest(plan.manifest, plan.root)
        for warning in plan.manifest.warnings:
            progress.warn(warning)
        _train_all(machines, plan, folder, progress)
        if plan.manifest.settings.profile.enabled and not is_profiled(plan, folder):
            machines.profile()
        if test and not has_looked(plan, folder):
            machines.look()
        remember(folder.looks(), folder.path)  # A cluster's worker, or an earlier version, may have taken them.


def _train_all(machines: Machines, plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    """Train the swap and tune stages together, since they are independent, and then each arm's best trial."""
    tried: set[str] = set()
    given_up: dict[str, str] = {}
    while True:
        left = backlog(folder, plan.manifest)
        due = [run for run in left.due if run.id not in tried]
        if not due:
            break
        stages = [name for name in ("swap", "tune", "tuned") if any(run.stage == name for run in due)]
        progress.stage(f"{', '.join(stages)} on {machines.name}")
        progress.expect(left.runs, left.steps)
        given_up |= machines.train(due)
        tried.update(run.id for run in due)
    if left.due:
        raise crashed(left.study, left.due, given_up)
    folder.discard_finished_checkpoints()


def crashed(study: Study, runs: list[StageRun], given_up: Mapping[str, str]) -> RunsCrashed:
    first = runs[0]
    record = study.runs.get(first.id)
    if first.id in given_up:
        cause = f"because {given_up[first.id]}"
    else:
        cause = f"with {record.error}" if record and record.error else "because its record cannot be read back"
    return RunsCrashed(
        f"{len(runs)} of the runs crashed, first {first.arm.label} {cause}. "
        "All others are saved, and the same command tries these again."
    )
