"""A study as pandas DataFrames."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.records import Study
from actbench.report import render_results, rows, tables, wording

if TYPE_CHECKING:
    import pandas as pd

_NAMES = ("model", "activation", "ablation")
_PAIRED = ("stage", "split", *_NAMES, "difference", "low", "high", "p", "p_holm", "verdict")


class Frames:
    """The rows of the JSON report, with nested fields as columns such as `val_accuracy` and `val_accuracy_low`."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self._results = Analysis(study)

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
        return _frame(rows.decisions(self._results), (*_NAMES, "earned", "reasons"))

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
        parts = [(tables.scores(results, group), wording.conclusion(results, group)) for group in results.written]
        return fill("notebook.html", title=wording.title(results), parts=parts, warnings=cautions(results))


def _frame(nested: Iterable[rows.Row], columns_if_empty: tuple[str, ...]) -> "pd.DataFrame":
    import pandas as pd

    flat = [rows.flat(row) for row in nested]
    return pd.DataFrame(flat) if flat else pd.DataFrame(columns=list(columns_if_empty))
