"""Counts a study's finished and pending work."""

from collections import Counter
from dataclasses import dataclass

from actbench.analysis.selection import Stage, current_look, select, stage_runs
from actbench.records import Study

STATUSES = ("done", "diverged", "crashed", "pending")


@dataclass(frozen=True)
class Completion:
    stages: dict[Stage, Counter[str]]
    """The number of runs with each status, by stage.

    A run that serves two stages counts in both. The tuned runs of an arm that is still being tuned count as pending.
    """
    profiled: int
    """The number of arms whose cost has been measured."""
    tested: int
    untested: int
    """The numbers of reported runs with and without a test score. Both are 0 until the latest config is tested."""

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
