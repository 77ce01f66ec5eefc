"""`Analysis`, which gathers one study's scores, comparisons and decisions. Each is computed on first use."""

from dataclasses import dataclass
from functools import cached_property

from actbench.analysis import ablations
from actbench.analysis.cells import Cell, ComparisonGroup, SplitName, asked_look, gather
from actbench.analysis.changes import changes
from actbench.analysis.comparisons import Comparison, compare_group
from actbench.analysis.decisions import Decision, decide
from actbench.analysis.paired import Estimate
from actbench.analysis.progress import Completion, progress
from actbench.analysis.selection import current_look
from actbench.analysis.stability import Stability, stability
from actbench.records import Environment, Look, OtherLook, Scores, Study
from actbench.tasks.metrics import Metric


@dataclass(frozen=True, eq=False)
class Analysis:
    study: Study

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
    def look(self) -> Look | None:
        return asked_look(self.study)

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

    @cached_property
    def progress(self) -> Completion:
        return progress(self.study)

    @cached_property
    def environments(self) -> tuple[Environment, ...]:
        """The distinct environments (device, execution settings and library versions) of the finished runs."""
        runs = (run for run in self.study.runs.values() if run.status != "crashed")
        return tuple({run.environment.model_dump_json(): run.environment for run in runs}.values())

    @cached_property
    def groups(self) -> tuple[ComparisonGroup, ...]:
        return gather(self.study, self.look)

    @cached_property
    def last_groups(self) -> tuple[ComparisonGroup, ...]:
        """The last stage's group for each model and ablation: tuned, or swap if nothing is tuned."""
        return tuple({(group.ablation, group.model_index): group for group in self.groups}.values())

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
        return tuple(p for p in self.groups if (p.ablation, p.model_index) == (group.ablation, group.model_index))

    def score(self, cell: Cell) -> Estimate | None:
        """Return the cell's mean score and its interval, in the metric and on the split that decisions use."""
        return cell.estimate(self.split, self.metric, self.alpha)

    def stability(self, cell: Cell) -> Stability:
        return stability(self.study, cell, self.split, self.constant)

    def compared(self, group: ComparisonGroup, split: SplitName | None = None) -> tuple[Comparison, ...]:
        key = group, split or self.split
        if key not in self._compared:
            self._compared[key] = compare_group(self.study, *key, self.look) if key[1] in self.splits else ()
        return self._compared[key]

    def changes(self, group: ComparisonGroup) -> tuple[str, ...]:
        """Why the group's decisions are exploratory. It is empty if they are not, and before this config's look."""
        if self.look is None:
            return ()
        missing = ("lines have gone missing from the ledger",) if self.study.missing_looks else ()
        return *missing, *self.changes_by_model[group.ablation, group.cells[0].arm.model_key]

    @cached_property
    def changes_by_model(self) -> dict[tuple[str | None, str], tuple[str, ...]]:
        """How the latest config differs from the folder's looks, by ablation and model key."""
        now = current_look(self.study) if self.study.looks else None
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
        return tuple(
            decision
            for group in self.last_groups
            for decision in decide(self.study, group, self.split, self.compared(group), self.changes(group))
        )

    @cached_property
    def effects(self) -> tuple[Comparison, ...]:
        return tuple(effect for split in self.splits for effect in ablations.effects(self.study, self.groups, split))

    @cached_property
    def survivals(self) -> tuple[ablations.Survival, ...]:
        return tuple(ablations.survivals(self.comparisons))

    @cached_property
    def _compared(self) -> dict[tuple[ComparisonGroup, SplitName], tuple[Comparison, ...]]:
        return {}
