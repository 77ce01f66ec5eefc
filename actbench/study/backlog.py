"""Which of a plan's runs a folder already holds, and which are still to train."""

from dataclasses import dataclass

from actbench.analysis.selection import StageRun, finished, select, stage_runs
from actbench.records import Manifest, Study
from actbench.store import StudyFolder


@dataclass(frozen=True)
class Backlog:
    study: Study
    due: list[StageRun]
    """The runs that still need training. Each is listed once, even if it serves two stages or two arms."""
    reused: int
    unknown_runs: int
    unknown_steps: int
    """The tuned-stage runs and steps of arms that are still being tuned.

    These are upper bounds, because the selected trial may turn out to have been run already.
    """

    @property
    def runs(self) -> int:
        return len(self.due) + self.unknown_runs

    @property
    def steps(self) -> int:
        return sum(run.arm.steps for run in self.due) + self.unknown_steps


def backlog(folder: StudyFolder, manifest: Manifest) -> Backlog:
    study, seeds = folder.read(manifest), len(manifest.settings.seeds)
    runs = {run.id: run for run in reversed(list(stage_runs(study)))}
    due = [run for run in reversed(runs.values()) if not _is_kept(folder, study, run)]
    undecided = [
        arm
        for arm in manifest.arms
        if any(trial.key != arm.swap.key for trial in arm.trials) and not select(study, arm).ranking
    ]
    return Backlog(study, due, len(runs) - len(due), seeds * len(undecided), seeds * sum(a.steps for a in undecided))


def _is_kept(folder: StudyFolder, study: Study, run: StageRun) -> bool:
    """Whether the folder holds all that this run's stage needs.

    A reported run needs its weights unless it diverged, and a run that was trained for tuning saved none.
    """
    record = finished(study, run.id)
    return record is not None and (run.stage == "tune" or record.status == "diverged" or folder.has_weights(run.id))
