"""Which of a plan's runs a folder already holds, and which are still to train."""

from dataclasses import dataclass

from actbench.analysis.selection import StageRun, finished, select, stage_runs
from actbench.records import Manifest, Study
from actbench.store import StudyFolder


@dataclass(frozen=True)
class Backlog:
    study: Study
    due: list[StageRun]
    """Each run once, even if it serves two stages or two arms."""
    reused: int
    unknown_runs: int
    unknown_steps: int
    """Tuned runs whose setting is not chosen yet. Some may turn out to be runs that exist."""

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
    """A reported run needs its weights too, which it lacks if it was trained for tuning."""
    record = finished(study, run.id)
    return record is not None and (run.stage == "tune" or record.status == "diverged" or folder.has_weights(run.id))
