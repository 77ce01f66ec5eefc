"""All that can be said about one study. Each part is computed when it is first asked for."""

from dataclasses import dataclass
from functools import cached_property

from actbench.analysis import ablations
from actbench.analysis.cells import Cell, Panel, Split, asked_look, gather
from actbench.analysis.comparisons import Comparison, compare_panel
from actbench.analysis.decisions import Decision, decide
from actbench.analysis.paired import Estimate
from actbench.analysis.progress import Progress, progress
from actbench.analysis.stability import Stability, stability
from actbench.records import Environment, Look, Scores, Study


@dataclass(frozen=True, eq=False)
class Results:
    study: Study

    @property
    def metric(self) -> str:
        return self.study.manifest.metric

    @property
    def alpha(self) -> float:
        return self.study.manifest.settings.decision.alpha

    @cached_property
    def look(self) -> Look | None:
        return asked_look(self.study)

    @property
    def split(self) -> Split:
        """The split that decides: test once the latest config has had its look, and until then validation."""
        return "test" if self.look else "val"

    @property
    def splits(self) -> tuple[Split, ...]:
        """The splits whose scores may be shown."""
        val: tuple[Split, ...] = ("val",) if self.study.manifest.data.n_val else ()
        return (*val, "test") if self.look else val

    @property
    def constant(self) -> Scores | None:
        """The constant predictor's scores on the deciding split."""
        return self.look.constant if self.look else self.study.manifest.data.constant_val

    @cached_property
    def progress(self) -> Progress:
        return progress(self.study)

    @cached_property
    def environments(self) -> tuple[Environment, ...]:
        """Each distinct place where a run finished."""
        runs = (run for run in self.study.runs.values() if run.status != "crashed")
        return tuple({run.environment.model_dump_json(): run.environment for run in runs}.values())

    @cached_property
    def panels(self) -> tuple[Panel, ...]:
        return gather(self.study, self.look)

    @cached_property
    def last_panels(self) -> tuple[Panel, ...]:
        """For each model and ablation, the tuned stage, or the swap stage if nothing is tuned."""
        return tuple({(panel.ablation, panel.model_index): panel for panel in self.panels}.values())

    @property
    def written(self) -> tuple[Panel, ...]:
        """The last panels of the study as written, one per model. Reference models count only if there is no other."""
        panels = tuple(panel for panel in self.last_panels if panel.ablation is None)
        return tuple(panel for panel in panels if not panel.reference) or panels

    @property
    def ablated(self) -> tuple[Panel, ...]:
        return tuple(panel for panel in self.last_panels if panel.ablation is not None)

    def stages(self, panel: Panel) -> tuple[Panel, ...]:
        """The panels of the same model and ablation, which hold the same arms in the same order."""
        return tuple(p for p in self.panels if (p.ablation, p.model_index) == (panel.ablation, panel.model_index))

    def score(self, cell: Cell) -> Estimate | None:
        """The deciding metric on the deciding split."""
        return cell.estimate(self.split, self.metric, self.alpha)

    def stability(self, cell: Cell) -> Stability:
        return stability(self.study, cell, self.split, self.constant)

    def compared(self, panel: Panel, split: Split | None = None) -> tuple[Comparison, ...]:
        key = panel, split or self.split
        if key not in self._compared:
            self._compared[key] = compare_panel(self.study, *key, self.look) if key[1] in self.splits else ()
        return self._compared[key]

    def wins(self, panel: Panel, cell: Cell) -> bool:
        """Whether the statistics support calling this arm better than every baseline."""
        own = [comparison for comparison in self.compared(panel) if comparison.candidate is cell]
        return len(own) == len(panel.baselines) > 0 and all(comparison.supported for comparison in own)

    @cached_property
    def comparisons(self) -> tuple[Comparison, ...]:
        return tuple(found for panel in self.panels for split in self.splits for found in self.compared(panel, split))

    @cached_property
    def decisions(self) -> tuple[Decision, ...]:
        return tuple(
            decision
            for panel in self.last_panels
            for decision in decide(self.study, panel, self.split, self.compared(panel))
        )

    @cached_property
    def effects(self) -> tuple[Comparison, ...]:
        return tuple(effect for split in self.splits for effect in ablations.effects(self.study, self.panels, split))

    @cached_property
    def survivals(self) -> tuple[ablations.Survival, ...]:
        return tuple(ablations.survivals(self.comparisons))

    @cached_property
    def _compared(self) -> dict[tuple[Panel, Split], tuple[Comparison, ...]]:
        return {}
