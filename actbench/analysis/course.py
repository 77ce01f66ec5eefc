"""The course of a study, from its records: what tuning selected, which look it has had, and which runs it needs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from actbench.analysis.cells import Cell, ComparisonGroup, ReportedStage, cell_of, group_of
from actbench.analysis.comparisons import Asked, compare_group
from actbench.analysis.decisions import Decision, decide
from actbench.analysis.selection import Selection, StageRun
from actbench.analysis.settling import Settlement, settle, stop_of
from actbench.analysis.tuner import Tuning, tune
from actbench.records import Arm, Look, Place, Study, TestedArm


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
