"""Finds which of a plan's runs a folder already holds, and which are still to train."""

from dataclasses import dataclass

from actbench.analysis.cells import StageRun
from actbench.analysis.state import StudyState, awaiting
from actbench.records import Manifest, RunRecord, Study
from actbench.store import StudyFolder


@dataclass(frozen=True)
class Backlog:
    state: StudyState
    due: list[StageRun]
    """The runs that still need training. Each is listed once, even if it serves two stages or two arms."""
    reused: int
    unknown_runs: int
    unknown_steps: int
    """The runs and steps that have no IDs yet, because their arms are still being timed or tuned.

    The selected trial may turn out to have been run already. What settling may add is not counted.
    """

    @property
    def study(self) -> Study:
        return self.state.study

    @property
    def runs(self) -> int:
        return len(self.due) + self.unknown_runs

    @property
    def steps(self) -> int:
        return sum(run.arm.steps for run in self.due) + self.unknown_steps


def backlog(folder: StudyFolder, manifest: Manifest) -> Backlog:
    state = StudyState(folder.read(manifest))
    runs: dict[str, StageRun] = {}
    # The candidates of a search are the trials of one arm, and none of them is reported.
    for run in (run for run in state.runs if run.stage == "tune" or not manifest.is_rung):
        # A run that is reported for one arm and tunes another keeps its weights.
        if run.id not in runs or (runs[run.id].stage == "tune" and run.stage != "tune"):
            runs[run.id] = run
    due = [run for run in runs.values() if not is_kept(folder, run, state.study.runs.get(run.id))]
    unknown = []
    for arm in () if manifest.is_rung else awaiting(state):
        count, tuning = manifest.seed_counts(arm)[0], state.tunings[arm.group_key]
        tuned = count * any(trial.key != arm.swap.key for trial in arm.trials)
        trials = 0 if tuning.runs else sum(not trial.spare for trial in arm.trials) * len(manifest.settings.tune.seeds)
        unknown.append((count * (arm.timing == "pending") + trials + tuned, arm.steps))
    counted = sum(count for count, _ in unknown), sum(count * steps for count, steps in unknown)
    return Backlog(state, due, len(runs) - len(due), *counted)


def is_kept(folder: StudyFolder, run: StageRun, record: RunRecord | None) -> bool:
    """Whether the folder holds all that this run's stage needs.

    A reported run needs its weights unless it diverged, and a run that was trained for tuning saved none.
    """
    if record is None or record.status == "crashed":
        return False
    return run.stage == "tune" or record.status == "diverged" or folder.has_weights(run.id)
