"""`Analysis`, which gathers one study's scores, comparisons and decisions. Each is computed on first use."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName, StageRun
from actbench.analysis.changes import ModelKey, changes
from actbench.analysis.comparisons import Comparison, Survival, compare_group, effects, stops_of, survivals
from actbench.analysis.course import Completion, Course, progress
from actbench.analysis.decisions import Decision, decide
from actbench.analysis.ladder import Ladder, ladders
from actbench.analysis.paired import Estimate, nominal_level
from actbench.analysis.tuning import Stability, stability
from actbench.records import Environment, Look, OtherLook, Scores, Study
from actbench.tasks.metrics import Metric


@dataclass(frozen=True, eq=False)
class Analysis:
    study: Study
    is_imported: ClassVar[bool] = False
    """Whether the scores were trained elsewhere, so that nothing is known of them but what their table holds."""

    @property
    def metric(self) -> str:
        return self.study.manifest.metric

    @property
    def metric_definition(self) -> Metric:
        return self.study.manifest.metric_definition

    @property
    def alpha(self) -> float:
        return self.study.manifest.settings.decision.alpha

    @cached_property
    def course(self) -> Course:
        return Course(self.study)

    @cached_property
    def look(self) -> Look | None:
        """The look whose scores may be shown: that of the latest config, once its design has run to its end."""
        course = self.course
        return course.asked.look if course.asked and not course.is_settling else None

    @property
    def looks_elsewhere(self) -> tuple[OtherLook, ...]:
        """The user's earlier looks at this test split from other folders, as this config's look recorded them."""
        return self.look.elsewhere if self.look else ()

    @property
    def split(self) -> SplitName:
        """The split that decisions use: test once the latest config has been tested, and validation until then."""
        return "test" if self.look else "val"

    @property
    def splits(self) -> tuple[SplitName, ...]:
        """The splits whose scores may be shown."""
        val: tuple[SplitName, ...] = ("val",) if self.study.manifest.data.n_val else ()
        return (*val, "test") if self.look else val

    @property
    def constant(self) -> Scores | None:
        """The constant predictor's scores on the deciding split."""
        return self.look.constant if self.look else self.study.manifest.data.constant_val

    @property
    def runs(self) -> tuple[StageRun, ...]:
        return self.course.runs

    @cached_property
    def ladders(self) -> tuple[Ladder, ...]:
        """One for each model and ablation, if the study has rungs."""
        return tuple(ladders(self.study, self.last_groups, self.split, self.decisions))

    @cached_property
    def progress(self) -> Completion:
        return progress(self.course)

    @cached_property
    def environments(self) -> tuple[Environment, ...]:
        """The distinct environments (device, execution settings and library versions) of the finished runs."""
        runs = (run for run in self.study.runs.values() if run.status != "crashed")
        return tuple({run.environment.model_dump_json(): run.environment for run in runs}.values())

    @cached_property
    def groups(self) -> tuple[ComparisonGroup, ...]:
        """In the config's order, with a model's swap stage before its tuned stage."""
        course, found = self.course, []
        for place, settlement in course.settlements.items():
            stage = course.last_stage(place)
            found += [course.first_group(place, "swap", self.look)] if stage == "tuned" else []
            found += [course.first_group(place, stage, None) if course.is_settling else settlement.group]
        return tuple(found)

    @cached_property
    def last_groups(self) -> tuple[ComparisonGroup, ...]:
        """The last stage's group for each model, rung and ablation: tuned, or swap if nothing is tuned."""
        return tuple({group.place: group for group in self.groups}.values())

    @property
    def written(self) -> tuple[ComparisonGroup, ...]:
        """The last stage's group for each model, without ablations.

        Models with no activation are left out, unless the study has no others.
        """
        groups = tuple(group for group in self.last_groups if group.ablation is None)
        return tuple(group for group in groups if not group.reference) or groups

    @property
    def ablated(self) -> tuple[ComparisonGroup, ...]:
        return tuple(group for group in self.last_groups if group.ablation is not None)

    def stages(self, group: ComparisonGroup) -> tuple[ComparisonGroup, ...]:
        """Return the swap and tuned groups of this group's model and ablation. Their arms are in the same order."""
        return tuple(other for other in self.groups if other.place == group.place)

    def score(self, cell: Cell) -> Estimate | None:
        """Return the cell's mean score and its interval, in the metric and on the split that decisions use."""
        return cell.estimate(self.split, self.metric, self.level(cell))

    def level(self, cell: Cell) -> float:
        """The significance level of the cell's intervals: alpha, or the nominal level of the count that it reached."""
        return nominal_level(stops_of(self.study, cell), len(cell.seeds), self.alpha)

    def margin(self, group: ComparisonGroup) -> float:
        """The margin in the metric's units. One that is relative is taken of the first baseline's score."""
        score = self.score((group.baselines or group.cells)[0])
        return self.study.manifest.settings.decision.margin_at(score.mean if score else 0)

    def stability(self, cell: Cell) -> Stability:
        return stability(self.study, cell, self.split, self.constant)

    def compared(self, group: ComparisonGroup, split: SplitName | None = None) -> tuple[Comparison, ...]:
        key = group, split or self.split
        if group.is_faulty:
            return ()
        if key[1] == "test" and (settled := self._settled(group)) is not None:
            return tuple(comparison for decision in settled for comparison in decision.comparisons)
        if key not in self._compared:
            self._compared[key] = compare_group(self.study, *key, self.course.asked) if key[1] in self.splits else ()
        return self._compared[key]

    def changes(self, group: ComparisonGroup) -> tuple[str, ...]:
        """Why the group's decisions are exploratory. It is empty if they are not, and before this config's look."""
        if self.look is None:
            return ()
        missing = ("lines have gone missing from the ledger",) if self.study.missing_looks else ()
        return *missing, *self.changes_by_model[group.ablation, group.rung, group.cells[0].arm.model_key]

    @cached_property
    def changes_by_model(self) -> dict[ModelKey, tuple[str, ...]]:
        """How the latest config differs from the folder's looks."""
        now = self.course.current_look if self.study.looks else None
        return changes(self.study.looks, now) if now else {}

    def wins(self, group: ComparisonGroup, cell: Cell) -> bool:
        """Whether the statistics support calling this arm better than every baseline."""
        own = [comparison for comparison in self.compared(group) if comparison.candidate is cell]
        return len(own) == len(group.baselines) > 0 and all(comparison.supported for comparison in own)

    @cached_property
    def comparisons(self) -> tuple[Comparison, ...]:
        return tuple(found for group in self.groups for split in self.splits for found in self.compared(group, split))

    @cached_property
    def decisions(self) -> tuple[Decision, ...]:
        return tuple(decision for group in self.last_groups if not group.is_faulty for decision in self._decided(group))

    def decisions_of(self, group: ComparisonGroup) -> list[Decision]:
        return [decision for decision in self.decisions if decision.cell in group.cells]

    @cached_property
    def effects(self) -> tuple[Comparison, ...]:
        sound = [group for group in self.groups if not group.is_faulty]
        return tuple(effect for split in self.splits for effect in effects(self.study, sound, split))

    @cached_property
    def survivals(self) -> tuple[Survival, ...]:
        return tuple(survivals(self.comparisons))

    def _decided(self, group: ComparisonGroup) -> Iterable[Decision]:
        changed = self.changes(group)
        if (settled := self._settled(group)) is None:
            return decide(self.study, group, self.split, self.compared(group), changed)
        return [replace(found, standing="exploratory", changes=changed) if changed else found for found in settled]

    def _settled(self, group: ComparisonGroup) -> tuple[Decision, ...] | None:
        """The decisions at which a sequential design stopped, if this group had one."""
        settlement = self.course.settlements[group.place]
        return settlement.decisions if settlement.group is group else None

    @cached_property
    def _compared(self) -> dict[tuple[ComparisonGroup, SplitName], tuple[Comparison, ...]]:
        return {}
