"""The state of a study's tuning and sequential design, replayed from its records, and the score table that results.

A study keeps no other state, so it continues after any interruption, and a report and a run agree about every stop.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean

from actbench.analysis.cells import Reader, StageRun
from actbench.analysis.changes import ModelKey, changes, model_key, models_of
from actbench.analysis.comparisons import paired_scores
from actbench.analysis.decisions import decide_some
from actbench.analysis.paired import Paired
from actbench.analysis.scores import (
    Cell,
    ComparisonGroup,
    Question,
    ReportedStage,
    ScoreTable,
    Selection,
    SplitName,
    Stage,
)
from actbench.analysis.stopping import stop_for_a_win, stop_of
from actbench.analysis.tuning import Tuning, tune
from actbench.records import Arm, GroupKey, Look, Scores, Study, TestedArm

STATUSES = ("done", "diverged", "crashed", "pending")


@dataclass(frozen=True)
class Completion:
    """How much of a study's work is done."""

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


@dataclass(frozen=True, eq=False)
class StudyState:
    """How far a study has come, and which runs it needs next. Each part is computed on first use."""

    study: Study

    @cached_property
    def tunings(self) -> dict[GroupKey, Tuning]:
        """The state of tuning in each comparison group."""
        found: dict[GroupKey, Tuning] = {}
        below: dict[GroupKey, Tuning] = {}
        for key, arms in self.study.manifest.groups().items():
            ladder = key._replace(rung=None)
            found[key] = below[ladder] = tune(self.study, arms, below.get(ladder))
        return found

    def selection(self, arm: Arm) -> Selection:
        tuning = self.tunings[arm.group_key]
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
            until_found=True,
        ).frozen(manifest)

    @cached_property
    def asked(self) -> Look | None:
        """The recorded look that matches the latest config. None means that no test score may be read.

        The look may have frozen other rules or grids, as long as it scored the same runs.
        """
        now = self.current_look if self.study.looks else None
        if now is None:
            return None
        key = now.key
        alike = [look for look in self.study.looks if look.key == key]
        return next(filter(now.repeats, alike), alike[-1]) if alike else None

    @property
    def is_look_on_record(self) -> bool:
        """Whether the ledger already holds the look that the latest config calls for, finished or not."""
        look = self.current_look
        return look is not None and any(map(look.repeats, self.study.looks))

    @property
    def is_settling(self) -> bool:
        """Whether a sequential look has begun and not ended. Its interim scores are never shown."""
        return any(is_waiting for _, is_waiting in self._reached.values())

    @property
    def shown_look(self) -> Look | None:
        """The look whose scores may be shown: that of the latest config, once its design has run to its end."""
        return None if self.is_settling else self.asked

    @cached_property
    def changes(self) -> dict[ModelKey, tuple[str, ...]]:
        """For each model, the ways in which the latest config differs from the folder's looks."""
        now = self.current_look if self.study.looks else None
        return changes(self.study.looks, now) if now else {}

    @cached_property
    def runs(self) -> tuple[StageRun, ...]:
        """Each run that the study is known to need, once for each stage that it serves."""
        return tuple(run for key in self.tunings for run in self._runs(key))

    @cached_property
    def progress(self) -> Completion:
        study, manifest = self.study, self.study.manifest
        stages: dict[Stage, Counter[str]] = {}
        for run in self.runs:
            record = study.runs.get(run.id)
            stages.setdefault(run.stage, Counter())[record.status if record else "pending"] += 1
        for arm in awaiting(self):
            stages.setdefault(_last_stage(arm), Counter())["pending"] += manifest.seed_counts(arm)[0]
        look = self.asked
        asked = {(look.test_fingerprint, run.id) for run in self.runs if run.stage != "tune"} if look else set()
        tested = sum(key in study.tests for key in asked)
        profiled = sum(study.profile.has_timed(arm.cost_key) for arm in manifest.arms) if study.profile else 0
        return Completion(stages, profiled, tested, len(asked) - tested)

    @cached_property
    def table(self) -> ScoreTable:
        """The study's score table."""
        look, manifest = self.shown_look, self.study.manifest
        reader = self._reader if look is self.asked else Reader(self.study)
        groups = []
        for key, (reached, _) in self._reached.items():
            groups += [self._group(reader, key, "swap")] if reached.stage == "tuned" else []
            groups += [reached if reader is self._reader else self._group(reader, key, reached.stage)]
        if look:
            lost = ("lines have gone missing from the ledger",) if self.study.missing_looks else ()
            groups = [replace(group, changes=(*lost, *self.changes[model_key(group.arm)])) for group in groups]
        shown: dict[SplitName, object] = {"val": manifest.data.n_val, "test": look}
        return ScoreTable(
            source=manifest.data.source,
            rules=reader.rules,
            metrics=manifest.data.metrics,
            rows=tuple(map(reader.row, self.runs)),
            groups=tuple(groups),
            splits=tuple(split for split, is_shown in shown.items() if is_shown),
            constant={"val": manifest.data.constant_val, "test": look.constant if look else None},
            is_complete=self.progress.complete,
            warnings=manifest.warnings,
        )

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.study, self.asked)

    @cached_property
    def _reached(self) -> dict[GroupKey, tuple[ComparisonGroup, bool]]:
        """Each group's last stage on the seeds that it has reached, and whether it waits for test scores."""
        return {key: self._replay(key) for key in self.tunings}

    def _replay(self, key: GroupKey) -> tuple[ComparisonGroup, bool]:
        """Go from count to count until every candidate has stopped. Baselines go on while any candidate does."""
        arm = self.tunings[key].arms[0]
        stage, counts = _last_stage(arm), self.study.manifest.seed_counts(arm)
        if self.asked is None or len(counts) == 1:
            return self._group(self._reader, key, stage), False
        stopped: dict[int, Cell] = {}

        def as_stopped(cell: Cell) -> Cell:
            return stopped.get(id(cell.plan), cell)

        for count in counts:
            group = self._group(self._reader, key, stage, count).mapped(as_stopped)
            if any(cell.trial and len(cell.scores["test"]) < len(cell.seeds) for cell in group.cells):
                return group, True
            decisions = decide_some(group, "test", [cell for cell in group.candidates if not cell.stop])
            # Without the per-example scores, which scoring again restores, it is unknown whether the design goes on.
            if self.asked.until_found and not all(found.has_examples for d in decisions for found in d.comparisons):
                return group, True
            for decision in decisions:
                if stop := stop_of(decision) if self.asked.until_found else stop_for_a_win(group, decision):
                    stopped[id(decision.cell.plan)] = replace(decision.cell, stop=stop)
            if len(stopped) == len(group.candidates):
                break
        return group.mapped(as_stopped), False

    def _group(self, reader: Reader, key: GroupKey, stage: ReportedStage, count: int | None = None) -> ComparisonGroup:
        """Read a group's results on `count` seeds, or on as many as it starts with."""
        tuning = self.tunings[key]
        count = count or self.study.manifest.seed_counts(tuning.arms[0])[0]
        group = reader.group(tuning.arms, tuning.selections, stage, count)
        return replace(group, earlier=dict(self._earlier(group))) if len(self.study.looks) > 1 else group

    def _earlier(self, group: ComparisonGroup) -> Iterator[tuple[Question, Paired]]:
        """Yield the tests that other looks made for this model, or for a model that is no longer in the config."""
        study, asked = self.study, self.asked
        if asked is None or self.current_look is None:
            return
        others = models_of(self.current_look)
        own = others.pop(model_key(group.arm))

        def scores(look: Look, arm: TestedArm) -> dict[int, Scores]:
            tests = {seed: study.tests.get((look.test_fingerprint, run)) for seed, run in arm.runs.items()}
            return {seed: test.scores for seed, test in tests.items() if test}

        def margin(look: Look, arm: TestedArm) -> float:
            tests = filter(None, (study.tests.get((look.test_fingerprint, run)) for run in arm.runs.values()))
            sound = [test.scores.metrics.get(look.metric, 0) for test in tests if not test.diverged]
            return study.manifest.settings.decision.margin_at(fmean(sound or [0]))

        for look in (look for look in study.looks if look is not asked):
            data = look.test_fingerprint, look.metric
            other_data = None if data == (asked.test_fingerprint, asked.metric) else data
            arms = [
                arm
                for model in models_of(look).values()
                if model.continues(own) or not any(map(model.continues, others.values()))
                for arm in model.arms
                if (arm.stage, arm.ablation) == (group.stage, group.arm.ablation) and not arm.reference
            ]
            for ours, theirs in product(arms, arms):
                if model_key(ours) == model_key(theirs) and theirs.baseline and not ours.baseline:
                    stops = tuple(map(len, ours.stops)) or (len(ours.runs),)
                    both = scores(look, ours), scores(look, theirs)
                    candidate, baseline = ((arm.trial_key, frozenset(arm.runs)) for arm in (ours, theirs))
                    _, test = paired_scores(self._reader.rules, look.metric, *both, stops, margin(look, theirs))
                    yield (other_data, candidate, baseline), test

    def _runs(self, key: GroupKey) -> Iterator[StageRun]:
        """Yield a group's runs. Its scores are read only if a sequential look may have added seeds."""
        tuning, manifest = self.tunings[key], self.study.manifest
        counts = manifest.seed_counts(tuning.arms[0])
        first = manifest.settings.seeds[: counts[0]]
        for index, (arm, selection) in enumerate(zip(tuning.arms, tuning.selections, strict=True)):
            if arm.timing == "pending":
                continue
            seeds = self._reached[key][0].cells[index].seeds if len(counts) > 1 and self.asked else first
            winner = selection.winner
            yield from (StageRun("swap", arm, arm.swap, seed) for seed in (first if arm.trials else seeds))
            for run in tuning.runs:
                if run.arm is arm and not (winner and run.trial.key == winner.key and run.seed in seeds):
                    yield run
            yield from (StageRun("tuned", arm, winner, seed) for seed in seeds if winner)


def _last_stage(arm: Arm) -> ReportedStage:
    return "tuned" if arm.trials else "swap"


def stage_runs(study: Study) -> tuple[StageRun, ...]:
    """Return each run that the study is known to need, once for each stage that it serves."""
    return StudyState(study).runs


def awaiting(state: StudyState) -> list[Arm]:
    """Return the arms whose reported runs have no IDs yet, because their tuning or their timing has not finished."""
    arms = state.study.manifest.arms
    return [arm for arm in arms if arm.timing == "pending" or (arm.trials and not state.selection(arm).ranking)]
