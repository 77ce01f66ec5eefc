"""A report's rows as pandas DataFrames."""

from functools import cached_property
from typing import TYPE_CHECKING

from actbench.analysis.scores import ScoreTable
from actbench.records import Study
from actbench.report import formats
from actbench.report.document import Document
from actbench.report.rows import flat

if TYPE_CHECKING:
    import pandas as pd

_NAMES = ("model", "activation", "ablation", "rung")
_PAIRED = ("stage", "split", *_NAMES, "difference", "low", "high", "p", "p_holm", "verdict")


def _frame(kind: str, doc: str, *columns: str, estimates: tuple[str, ...] = ()) -> "cached_property[pd.DataFrame]":
    """Define a DataFrame of the document's rows. It has `columns` even if it is empty, and always has `estimates`."""

    def frame(self: "Frames") -> "pd.DataFrame":
        import pandas as pd

        rows = list(map(flat, self._document.data(kind)))
        found = pd.DataFrame(rows) if rows else pd.DataFrame(columns=list(columns))
        bounds = [name + end for name in estimates for end in ("", "_low", "_high")]
        found = found.reindex(columns=list(dict.fromkeys([*found.columns, *bounds])))
        return found.astype(dict.fromkeys(bounds, float))

    frame.__doc__ = f"One row for each {doc}."
    return cached_property(frame)


class Frames:
    """The rows of the JSON report, with nested fields as columns such as `val_accuracy` and `val_accuracy_low`."""

    def __init__(self, source: Study | ScoreTable) -> None:
        self._source = source
        if isinstance(source, Study):
            self.study = source

    runs = _frame("runs", "run and stage")
    arms = _frame("arms", "arm and reported stage")
    comparisons = _frame("comparisons", "candidate, baseline, stage and split", *_PAIRED, "baseline")
    decisions = _frame("decisions", "candidate and model", *_NAMES, "finding", "reasons")
    curves = _frame("curves", "run, stage and evaluation", "id", "stage", *_NAMES, "seed", "step", "train_loss")
    effects = _frame("effects", "ablated arm, stage and split, against the arm without the ablation", *_PAIRED)
    sites = _frame(
        "sites",
        "arm, reported stage and site whose outputs were measured",
        *("stage", *_NAMES, "site", "seeds", "sparsity", "largest_activation", "kurtosis"),
    )
    scores = _frame("scores", "arm and seed, as `actbench.judge` takes them", "model", "activation", "seed", "score")
    recipes = _frame("recipes", "arm and tuned recipe", *_NAMES, "score", "rank")
    speedups = _frame(
        "speedups",
        "candidate, baseline and rung",
        *(*_NAMES, "baseline", "extrapolated", "reason"),
        estimates=("compute", "time"),
    )
    trends = _frame("trends", "candidate and baseline of a ladder", *_NAMES, "baseline", "trend", estimates=("slope",))
    fits = _frame("fits", "baseline of a ladder, with its fitted curve", *_NAMES, "exponent", "floor")

    @cached_property
    def _document(self) -> Document:
        return Document(self._source)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._document.warnings

    def report(self, format: str = "text") -> str:
        """Return the report as text, md, csv, json, latex or html."""
        return formats.render(self._document, format)

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        return formats.notebook(self._document)
