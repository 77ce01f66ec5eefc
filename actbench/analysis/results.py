"""`Analysis`, which draws the comparisons, findings and speed-ups from one score table."""

from functools import cached_property

from actbench.analysis.comparisons import Comparison, Survival, compare_group, effects, survivals
from actbench.analysis.decisions import Decision, decide
from actbench.analysis.ladder import Ladder, ladders
from actbench.analysis.paired import Estimate
from actbench.analysis.scores import Cell, ComparisonGroup, ScoreTable, SplitName, grouped
from actbench.analysis.state import StudyState
from actbench.records import Environment, Scores, Study


class Analysis:
    """All that follows from a score table. Each part is computed on first use.

    A faulty comparison group keeps its scores, and gets no comparison, decision, effect or speed-up.

    Args:
        source: A score table, or a study (or its state) whose table is meant. A study also gives methods and warnings.
    """

    def __init__(self, source: Study | StudyState | ScoreTable) -> None:
        self.study: Study | None = None
        self.state: StudyState | None = None
        if not isinstance(source, ScoreTable):
            self.state = source if isinstance(source, StudyState) else StudyState(source)
            self.study, source = self.state.study, self.state.table
        self.table, self.groups, self.splits = source, source.groups, source.splits
        self.rules, self.holds = source.rules, source.rules.holds
        self.metric, self.alpha = source.rules.metric, source.rules.decision.alpha
        self.split: SplitName = "test" if "test" in source.splits else "val"
        """The split that decides: test once the latest config has been tested, and validation until then."""
        self._stages = grouped(source.groups, lambda group: group.arm.group_key)
        self.last_groups = tuple(stages[-1] for stages in self._stages.values())
        """The last stage of each model, rung and ablation: tuned, or swap if nothing is tuned."""
        self._compared: dict[tuple[ComparisonGroup, SplitName], tuple[Comparison, ...]] = {}

    @property
    def constant(self) -> Scores | None:
        """The constant predictor's scores on the deciding split."""
        return self.table.constant.get(self.split)

    @cached_property
    def written(self) -> tuple[ComparisonGroup, ...]:
        """The last stage of each model and rung, without ablations.

        Models with no activation are left out, unless the study has no others.
        """
        groups = tuple(group for group in self.last_groups if group.arm.ablation is None)
        return tuple(group for group in groups if not group.arm.reference) or groups

    @property
    def ablated(self) -> tuple[ComparisonGroup, ...]:
        return tuple(group for group in self.last_groups if group.arm.ablation is not None)

    def stages(self, group: ComparisonGroup) -> tuple[ComparisonGroup, ...]:
        """Return the swap and tuned stages of this group's model, rung and ablation. Their arms are in one order."""
        return tuple(self._stages[group.arm.group_key])

    def score(self, cell: Cell) -> Estimate | None:
        """Return the cell's mean score and its interval, in the metric and on the split that decide."""
        return cell.estimate(self.split)

    def margin(self, group: ComparisonGroup) -> float:
        """Return the margin in the metric's units. One that is relative is taken of the first baseline's score."""
        return (group.baselines or group.cells)[0].margin(self.split)

    def compared(self, group: ComparisonGroup, split: SplitName | None = None) -> tuple[Comparison, ...]:
        """Return the group's comparisons on a split, which is the deciding one unless another is named."""
        split = split or self.split
        if group.is_faulty or split not in self.splits:
            return ()
        if split == self.split and group in self._decisions:
            return tuple(comparison for decision in self._decisions[group] for comparison in decision.comparisons)
        if (group, split) not in self._compared:
            self._compared[group, split] = compare_group(group, split)
        return self._compared[group, split]

    def decisions_of(self, group: ComparisonGroup) -> list[Decision]:
        return self._decisions.get(group, [])

    @cached_property
    def comparisons(self) -> tuple[Comparison, ...]:
        return tuple(found for group in self.groups for split in self.splits for found in self.compared(group, split))

    @cached_property
    def decisions(self) -> tuple[Decision, ...]:
        return tuple(decision for decisions in self._decisions.values() for decision in decisions)

    @cached_property
    def effects(self) -> tuple[Comparison, ...]:
        """Each ablated arm compared with itself without the ablation."""
        sound = [group for group in self.groups if not group.is_faulty]
        return tuple(effect for split in self.splits for effect in effects(sound, split))

    @cached_property
    def survivals(self) -> tuple[Survival, ...]:
        return tuple(survivals(self.comparisons)) if self.ablated else ()

    @cached_property
    def ladders(self) -> tuple[Ladder, ...]:
        """The speed-ups and trends of each model and ablation that has rungs."""
        return tuple(ladders(self.last_groups, self.split, self.decisions))

    @cached_property
    def environments(self) -> tuple[Environment, ...]:
        """The distinct environments (device, execution settings and library versions) of the finished runs."""
        runs = (run for run in self.study.runs.values() if run.status != "crashed") if self.study else ()
        found: list[Environment] = []
        for run in runs:
            if run.environment not in found:
                found.append(run.environment)
        return tuple(found)

    @cached_property
    def _decisions(self) -> dict[ComparisonGroup, list[Decision]]:
        return {group: decide(group, self.split) for group in self.last_groups if not group.is_faulty}
