"""A study as pandas DataFrames."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.records import Study
from actbench.report import ladder, ladder_rows, outline, recipes, render_results, rows, wording

if TYPE_CHECKING:
    import pandas as pd

_NAMES = ("model", "activation", "ablation", "rung")
_RATIOS = ("compute", "time")
_PAIRED = ("stage", "split", *_NAMES, "difference", "low", "high", "p", "p_holm", "verdict")


class Frames:
    """The rows of the JSON report, with nested fields as columns such as `val_accuracy` and `val_accuracy_low`."""

    def __init__(self, study: Study | Analysis) -> None:
        self._results = study if isinstance(study, Analysis) else Analysis(study)
        self.study = self._results.study

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """One row per run and stage."""
        return _frame(rows.runs(self._results), ())

    @cached_property
    def arms(self) -> "pd.DataFrame":
        """One row per arm and reported stage."""
        return _frame(rows.arms(self._results), ())

    @cached_property
    def comparisons(self) -> "pd.DataFrame":
        """One row per candidate, baseline, stage and split."""
        return _frame(rows.comparisons(self._results), (*_PAIRED, "baseline"))

    @cached_property
    def decisions(self) -> "pd.DataFrame":
        """One row per candidate and model."""
        return _frame(rows.decisions(self._results), (*_NAMES, "finding", "reasons"))

    @cached_property
    def curves(self) -> "pd.DataFrame":
        """One row per run, stage and evaluation."""
        return _frame(rows.curves(self._results), ("id", "stage", *_NAMES, "seed", "step", "train_loss"))

    @cached_property
    def effects(self) -> "pd.DataFrame":
        """One row per ablated arm, stage and split, with its paired difference from the arm without the ablation."""
        return _frame(rows.effects(self._results), _PAIRED)

    @cached_property
    def sites(self) -> "pd.DataFrame":
        """One row per arm, reported stage and site, with the sparsity, largest value and kurtosis of its outputs."""
        columns = ("stage", *_NAMES, "site", "seeds", "sparsity", "largest_activation", "kurtosis")
        return _frame(rows.sites(self._results), columns)

    @cached_property
    def scores(self) -> "pd.DataFrame":
        """One row per arm and seed, with the score that decides, as `actbench.judge` takes them."""
        return _frame(rows.scores(self._results), ("model", "activation", "seed", "score"))

    @cached_property
    def recipes(self) -> "pd.DataFrame":
        """One row per arm and tuned recipe, with its best validation score and its rank."""
        return _frame(recipes.rows(self._results), (*_NAMES, "score", "rank"))

    @cached_property
    def speedups(self) -> "pd.DataFrame":
        """One row per candidate, baseline and rung."""
        return _frame(ladder_rows.speedups(self._results), (*_NAMES, "baseline", "extrapolated", "reason"), _RATIOS)

    @cached_property
    def trends(self) -> "pd.DataFrame":
        """One row per candidate and baseline of a ladder."""
        return _frame(ladder_rows.trends(self._results), (*_NAMES, "baseline", "trend"), ("slope",))

    @cached_property
    def fits(self) -> "pd.DataFrame":
        """One row per baseline of a ladder, with its fitted curve."""
        return _frame(ladder_rows.fits(self._results), (*_NAMES, "exponent", "floor"))

    @property
    def warnings(self) -> tuple[str, ...]:
        return cautions(self._results)

    def report(self, format: str = "text") -> str:
        return render_results(self._results, format)

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        from actbench.report.markup import fill

        results = self._results
        tables = [make(results, own) for own in results.ladders for make in (ladder.speedups, ladder.rung_findings)]
        tables += [outline.scores(results, group) for group in results.written]
        title, blocks = wording.title(results), outline.blocks(results)
        return fill("notebook.html", title=title, blocks=blocks, tables=tables, warnings=cautions(results))


def _frame(
    nested: Iterable[rows.Row], columns_if_empty: tuple[str, ...], estimates: tuple[str, ...] = ()
) -> "pd.DataFrame":
    """`estimates` get their three columns even if no row has a figure."""
    import pandas as pd

    flat = [rows.flat(row) for row in nested]
    frame = pd.DataFrame(flat) if flat else pd.DataFrame(columns=list(columns_if_empty))
    bounds = [name + end for name in estimates for end in ("", "_low", "_high")]
    return frame.reindex(columns=list(dict.fromkeys([*frame.columns, *bounds]))).astype(dict.fromkeys(bounds, float))
