"""The state of a study's tuning and sequential design, replayed from its records, and the work that remains."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from actbench.analysis.cells import Cell, ComparisonGroup, ReportedStage, Selection, Stage, StageRun, cell_of, group_of
from actbench.analysis.comparisons import Asked, compare_group
from actbench.analysis.decisions import Decision, Settlement, decide, settle, stop_of
from actbench.analysis.tuning import Tuning, tune
from actbench.config.settings import LEADING_TRIALS
from actbench.records import Arm, Look, Manifest, Place, Study, TestedArm


@dataclass(frozen=True, eq=False)
class Course:
    """Each part is computed on first use."""

    study: Study

    @cached_property
    def tunings(self) -> dict[Place, Tuning]:
        found: dict[Place, Tuning] = {}
        below: dict[Place, Tuning] = {}
        for place, arms in self.study.manifest.places().items():
            ladder = place._replace(rung=None)
            found[place] = below[ladder] = tune(self.study, arms, below.get(ladder))
        return found

    def selection(self, arm: Arm) -> Selection:
        tuning = self.tunings[arm.place]
        return next(found for other, found in zip(tuning.arms, tuning.selections, strict=True) if other is arm)

    @cached_property
    def current_look(self) -> Look | None:
        """The look that the latest config calls for, whether or not it has been taken. None with no test split."""
        manifest, decision = self.study.manifest, self.study.manifest.settings.decision
        if manifest.data.test_fingerprint is None:
            return None
        arms, named = [], set(TestedArm.model_fields)
        for arm in manifest.arms:
            seeds, counts = manifest.seeds(arm), manifest.seed_counts(arm)
            stops = tuple(tuple(sorted(seeds[:count])) for count in counts if arm.rung or len(counts) > 1)
            for stage, trial in (("swap", arm.swap), ("tuned", self.selection(arm).winner)):
                if trial:
                    runs = {seed: trial.run_id(seed) for seed in seeds}
                    arms.append(TestedArm(stage=stage, runs=runs, stops=stops, **arm.model_dump(include=named)))
        return Look(
            test_fingerprint=manifest.data.test_fingerprint,
            metric=manifest.metric,
            margin=decision.margin,
            alpha=decision.alpha,
            arms=tuple(arms),
        ).frozen(manifest)

    @cached_property
    def asked(self) -> Asked | None:
        """The recorded look that matches the latest config. None means that no test score may be shown.

        The look may have frozen other rules or grids, as long as it scored the same runs.
        """
        now = self.current_look if self.study.looks else None
        if now is None:
            return None
        key = now.key
        alike = [look for look in self.study.looks if look.key == key]
        return Asked(next(filter(now.repeats, alike), alike[-1]), now) if alike else None

    @cached_property
    def settlements(self) -> dict[Place, Settlement]:
        """Of each place's last stage."""
        return {place: self._settled(place) for place in self.tunings}

    @property
    def is_settling(self) -> bool:
        """Whether a sequential look has begun and not ended. Its interim scores are never shown."""
        return any(settlement.waiting for settlement in self.settlements.values())

    @cached_property
    def runs(self) -> tuple[StageRun, ...]:
        """Each run that the study is known to need, once for each stage that it serves."""
        return tuple(run for place in self.tunings for run in self._runs(place))

    def first_group(self, place: Place, stage: ReportedStage, look: Look | None) -> ComparisonGroup:
        """The place's arms on the first count of seeds."""
        count = self.study.manifest.seed_counts(self.tunings[place].arms[0])[0]
        return group_of(self.study, self._cells(place, stage, look, count))

    def last_stage(self, place: Place) -> ReportedStage:
        return "tuned" if self.tunings[place].arms[0].trials else "swap"

    def _cells(self, place: Place, stage: ReportedStage, look: Look | None, count: int) -> list[Cell]:
        arms = zip(self.tunings[place].arms, self.tunings[place].selections, strict=True)
        return [cell_of(self.study, look, arm, stage, selection, count) for arm, selection in arms]

    def _settled(self, place: Place) -> Settlement:
        study, asked, stage = self.study, self.asked, self.last_stage(place)
        counts = study.manifest.seed_counts(self.tunings[place].arms[0])
        if asked is None or len(counts) == 1:
            return Settlement(self.first_group(place, stage, asked.look if asked else None))

        def decided(group: ComparisonGroup) -> Iterator[Decision]:
            return decide(study, group, "test", compare_group(study, group, "test", asked), ())

        cells_at = functools.partial(self._cells, place, stage, asked.look)
        return settle(study, counts, cells_at, decided, functools.partial(stop_of, study))

    def _runs(self, place: Place) -> Iterator[StageRun]:
        manifest = self.study.manifest
        for cell in self.settlements[place].group.cells:
            arm = cell.arm
            if arm.timing == "pending":
                continue
            swapped = cell.seeds if cell.stage == "swap" else cell.seeds[: manifest.seed_counts(arm)[0]]
            yield from (StageRun("swap", arm, arm.swap, seed) for seed in swapped)
            winner = cell.trial if cell.stage == "tuned" else None
            for run in self.tunings[place].runs:
                if run.arm is arm and not (winner and run.trial.key == winner.key and run.seed in cell.seeds):
                    yield run
            yield from (StageRun("tuned", arm, winner, seed) for seed in cell.seeds if winner)


def stage_runs(study: Study) -> tuple[StageRun, ...]:
    return Course(study).runs


def current_look(study: Study) -> Look | None:
    return Course(study).current_look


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


@dataclass(frozen=True)
class Extent:
    runs: int
    steps: int
    flops: int


def extents(manifest: Manifest, arms: Iterable[Arm]) -> tuple[Extent, Extent]:
    """Bounds for these arms, whatever their folder holds already. Runs that two arms share count twice."""
    counted = [(arm, run_bounds(manifest, arm)) for arm in arms]
    least, most = (
        Extent(
            sum(runs[end] for _, runs in counted),
            sum(runs[end] * arm.steps for arm, runs in counted),
            sum(runs[end] * arm.steps * arm.flops for arm, runs in counted),
        )
        for end in (0, 1)
    )
    return least, most


def run_bounds(manifest: Manifest, arm: Arm) -> tuple[int, int]:
    tune, counts = manifest.settings.tune, manifest.seed_counts(arm)
    first, cap = counts[0], _most_seeds(manifest, arm)
    if not arm.trials:
        return first, cap
    trials, grid = len({trial.key for trial in arm.trials}), len({t.key for t in arm.trials if not t.spare})
    follows = tune.from_rung_below and arm.rung not in (None, next(iter(manifest.settings.ladder), None))
    start = min(grid, 2) if follows else grid
    levels = tune.seed_counts
    # A trial that joins the grid late may lead too, and each addition of seeds may give another winner.
    leading = min(trials, LEADING_TRIALS + trials - start)
    added = leading * (levels[-1] - levels[0]) + first * min(len(levels) - 1, trials - 1)
    is_swap_tried = any(trial.key == arm.swap.key for trial in arm.trials)
    return first + start * levels[0] + first * (not is_swap_tried), first + trials * levels[0] + added + cap


def _most_seeds(manifest: Manifest, arm: Arm) -> int:
    """The most reported seeds of an arm. With no candidate beside it, or no test split, that is the first count."""
    has_candidate = any(not (other.baseline or other.reference) for other in manifest.places()[arm.place])
    return manifest.seed_counts(arm)[-1 if has_candidate and manifest.data.test_fingerprint else 0]
