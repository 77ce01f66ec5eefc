"""Runs a study's stages in order (timing, swap and tune, tuned, profile, test), on this machine or on a cluster."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Protocol

from actbench.analysis.blocks import repairs
from actbench.analysis.cells import StageRun
from actbench.analysis.results import Analysis
from actbench.analysis.state import StudyState
from actbench.config.defaults import REPAIRED
from actbench.errors import RunsCrashed
from actbench.records import Manifest, Study
from actbench.store import StudyFolder
from actbench.store.ledger import remember
from actbench.study.backlog import backlog
from actbench.study.plan import Plan, make_plan
from actbench.study.profiling import is_profiled
from actbench.study.progress import Progress
from actbench.study.testing import has_looked, require_complete, require_test_split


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

    def time_arms(self) -> None:
        """Measure the step times from which the arms' steps are set, where time is matched."""

    def profile(self) -> None:
        """Measure every arm's step time and peak memory."""

    def look(self) -> None:
        """Score the reported runs that have been trained on the test split."""


Gate = Callable[[Study], bool]
"""A function that is asked before a new look at the test set, and says whether to take it. It may also raise."""


def run_stages(
    plan: Plan,
    folder: StudyFolder,
    test: Gate | None,
    progress: Progress,
    machines: Machines,
    announce: Callable[[], None] = lambda: None,
) -> None:
    """Run every part of the plan whose results the folder does not hold yet. Without `test`, it takes no look.

    `announce` is called before any of the work, once the folder is locked and holds the plan.
    """
    if test:
        require_test_split(plan)
    with folder.lock(), machines.working():
        folder.write_plan(plan.manifest, plan.specs, plan.config)
        announce()
        for warning in plan.manifest.warnings:
            progress.warn(warning)
        if any(arm.timing == "pending" for arm in plan.manifest.arms):
            machines.time_arms()
            plan = make_plan(plan.config, folder, target=plan.target)
            switch_to(plan, folder, machines)
        train_backlog(machines, plan, folder, progress)
        if plan.manifest.settings.profile.enabled and not is_profiled(plan, folder):
            machines.profile()
        if test:
            _look(machines, plan, folder, progress, test)
        remember(folder.looks(), folder.path)  # A cluster's worker may have taken them.


def run_test_stage(plan: Plan, folder: StudyFolder, gate: Gate, progress: Progress, machines: Machines) -> None:
    """Take the look of a finished study, or go on with one that was interrupted. The caller holds the folder's lock."""
    require_testable(plan, folder)
    with machines.working():
        folder.write_plan(plan.manifest, plan.specs, plan.config)  # The test data may be new.
        _look(machines, plan, folder, progress, gate)
        remember(folder.looks(), folder.path)


def require_testable(plan: Plan, folder: StudyFolder) -> None:
    """Refuse a study that has no test split, or that has not been trained to its end."""
    require_test_split(plan)
    left = backlog(folder, plan.manifest)
    if not (left.state.is_settling or REPAIRED in plan.config.defaults):  # Either may have been interrupted.
        require_complete(left, folder)


def _look(machines: Machines, plan: Plan, folder: StudyFolder, progress: Progress, gate: Gate) -> None:
    """Score the seeds that are trained, train those that the design then asks for, and so on to its end."""
    if not _is_on_record(plan, folder):
        plan = _repaired(machines, plan, folder, progress)
        if not (_is_on_record(plan, folder) or gate(folder.read(plan.manifest))):
            return
    for _ in range(1 + max(len(plan.manifest.seed_counts(arm)) for arm in plan.manifest.arms)):
        if has_looked(plan, folder):
            return
        train_backlog(machines, plan, folder, progress)
        machines.look()


def _is_on_record(plan: Plan, folder: StudyFolder) -> bool:
    """Whether the ledger holds the plan's look already, finished or not."""
    return StudyState(folder.read(plan.manifest)).is_look_on_record


def _repaired(machines: Machines, plan: Plan, folder: StudyFolder, progress: Progress) -> Plan:
    """Get what validation shows that a finding lacks, and return the plan as it then stands.

    The raised limits go into the folder's defaults, so the same config plans the same study from then on.
    """
    tried: list[object] = []
    while True:
        train_backlog(machines, plan, folder, progress)
        results = Analysis(folder.read(plan.manifest))
        if not (changes := repairs(results)) or changes in tried:
            break
        tried.append(changes)
        raised = " and ".join(f"{key} to {value}" for key, value in changes.items())
        progress.warn(f"Validation shows that tuning would leave a finding unsettled, so this folder raises {raised}.")
        folder.repair_defaults(changes)
        plan = make_plan(plan.config, folder, target=plan.target)
        switch_to(plan, folder, machines)
    lacks_cost = any("unmeasured" in decision.kinds for decision in results.decisions)
    if lacks_cost and plan.manifest.settings.profile.enabled and not is_profiled(plan, folder):
        machines.profile()
    return plan


def switch_to(plan: Plan, folder: StudyFolder, machines: Machines) -> None:
    """Make another plan the folder's latest while the machines are at work, as matched time and a search do."""
    folder.write_plan(plan.manifest, plan.specs, plan.config)
    machines.follow(plan)


def train_backlog(machines: Machines, plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    """Train the runs that the folder lacks, and those that their results then call for, until none is left.

    The swap and tune stages train together, since they are independent, and then each arm's best trial. A ladder's
    rungs are finished from small to large.
    """
    tried: set[str] = set()
    given_up: dict[str, str] = {}
    while True:
        left = backlog(folder, plan.manifest)
        due = [run for run in left.due if run.id not in tried]
        if not due:
            break
        rung = min((run.arm.rung for run in due), key=[None, *plan.manifest.settings.ladder].index)
        due = [run for run in due if run.arm.rung == rung]
        stages = [name for name in ("swap", "tune", "tuned") if any(run.stage == name for run in due)]
        details = [f"rung {rung}"] * bool(rung) + _additions(due, plan.manifest)
        progress.stage(", ".join([f"{', '.join(stages)} on {machines.name}", *details]))
        progress.expect(left.runs, left.steps)
        given_up |= machines.train(due)
        tried.update(run.id for run in due)
    if left.due:
        raise _crashed(left.study, left.due, given_up)
    folder.discard_finished_checkpoints()


def _additions(due: list[StageRun], manifest: Manifest) -> list[str]:
    """Name what tuning has added to the config's rates, ranges and seeds."""
    tuning, seeds = [run for run in due if run.stage == "tune"], manifest.settings.tune.seeds
    added = [run.trial for run in tuning if run.trial.spare and run.seed in seeds]
    names = [f"rate {rate:g}" for rate in sorted({trial.learning_rate for trial in added if not trial.widens})]
    names += dict.fromkeys(f"{trial.widens} {trial.recipe[trial.widens]}" for trial in added if trial.widens)
    return names + ["more tuning seeds"] * any(run.seed not in seeds for run in tuning)


def _crashed(study: Study, runs: list[StageRun], given_up: Mapping[str, str]) -> RunsCrashed:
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
