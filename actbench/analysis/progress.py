"""How far a study has come."""

from collections import Counter
from dataclasses import dataclass

from actbench.analysis.selection import Stage, current_look, select, stage_runs
from actbench.records import Study

STATUSES = ("done", "diverged", "crashed", "pending")


@dataclass(frozen=True)
class Completion:
    stages: dict[Stage, Counter[str]]
    """Runs by status. A run that serves two stages counts in each, and so do those of winners not yet chosen."""
    profiled: int
    """Arms with a measured cost."""
    tested: int
    untested: int
    """Reported runs with and without a test score. Both are 0 until the latest config has had its look."""

    def count(self, *statuses: str) -> int:
        return sum(counts[status] for counts in self.stages.values() for status in statuses)

    @property
    def complete(self) -> bool:
        return not (self.count("crashed", "pending") or self.untested)


def run_status(study: Study, run_id: str) -> str:
    return study.runs[run_id].status if run_id in study.runs else "pending"


def progress(study: Study) -> Completion:
    manifest = study.manifest
    stages: dict[Stage, Counter[str]] = {}
    for run in stage_runs(study):
        stages.setdefault(run.stage, Counter())[run_status(study, run.id)] += 1
    if unchosen := sum(1 for arm in manifest.arms if arm.trials and not select(study, arm).ranking):
        stages.setdefault("tuned", Counter())["pending"] += unchosen * len(manifest.settings.seeds)
    look = current_look(study) if study.looks else None
    asked = set()
    if look and look.key in {earlier.key for earlier in study.looks}:
        asked = {(look.test_fingerprint, run) for arm in look.arms for run in arm.runs.values()}
    tested = sum(key in study.tests for key in asked)
    profiled = sum(arm.cost_key in study.profile.costs for arm in manifest.arms) if study.profile else 0
    return Completion(stages, profiled, tested, len(asked) - tested)
