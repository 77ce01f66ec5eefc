"""Counts a study's finished and pending work."""

from collections import Counter
from dataclasses import dataclass

from actbench.analysis.course import Course
from actbench.analysis.selection import Stage
from actbench.records import Arm, Study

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


def awaiting(course: Course) -> list[Arm]:
    """The arms whose reported runs have no IDs yet, because their tuning or their timing has not finished."""
    arms = course.study.manifest.arms
    return [arm for arm in arms if arm.timing == "pending" or (arm.trials and not course.selection(arm).ranking)]


def progress(course: Course) -> Completion:
    study, manifest = course.study, course.study.manifest
    stages: dict[Stage, Counter[str]] = {}
    for run in course.runs:
        stages.setdefault(run.stage, Counter())[run_status(study, run.id)] += 1
    for arm in awaiting(course):
        stages.setdefault(course.last_stage(arm.place), Counter())["pending"] += manifest.seed_counts(arm)[0]
    asked = set()
    if course.asked:
        asked = {(course.asked.look.test_fingerprint, run.id) for run in course.runs if run.stage != "tune"}
    tested = sum(key in study.tests for key in asked)
    profiled = sum(arm.cost_key in study.profile.costs for arm in manifest.arms) if study.profile else 0
    return Completion(stages, profiled, tested, len(asked) - tested)
