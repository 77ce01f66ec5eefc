"""A report in Python: its rows as pandas DataFrames, its figures, and its export."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from actbench.analysis.scores import ScoreTable
from actbench.errors import InputError, unknown
from actbench.records import Study
from actbench.report import formats
from actbench.report.charts import in_rows
from actbench.report.document import Document
from actbench.report.export import Export, paper, write_export
from actbench.report.figure_options import FigureOptions, Size
from actbench.report.rows import flat
from actbench.report.shown import Picture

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

    def __init__(self, source: Study | ScoreTable, export_to: Path | None = None) -> None:
        self._source, self._export_to = source, export_to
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
    thresholds = _frame(
        "thresholds",
        "arm, reported stage and level of the threshold under which hidden activations are zeroed",
        *("stage", *_NAMES, "level", "seeds"),
        estimates=("sparsity", "loss", "increase"),
    )
    peaks = _frame(
        "peaks",
        "arm, reported stage, site and step at which the largest activation was measured",
        *("stage", *_NAMES, "site", "step", "seeds"),
        estimates=("largest_activation",),
    )
    loads = _frame(
        "loads",
        "arm, reported stage, layer of experts and rank of an expert by its load",
        *("stage", *_NAMES, "site", "rank", "seeds", "unused"),
        estimates=("load",),
    )
    scores = _frame("scores", "arm and seed, as `actbench.judge` takes them", "model", "activation", "seed", "score")
    recipes = _frame("recipes", "arm and tuned recipe", *_NAMES, "score", "rank")
    settings = _frame("settings", "arm and setting among which `judge` chose", "model", "activation", "chosen")
    overall = _frame("overall", "activation and task, if there are several tasks", "activation", "task", "mean_rank")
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
        """The report's warnings."""
        return self._document.warnings

    def report(self, format: str = "text", width: int = 80) -> str:
        """Return the report, as `actbench report` prints it.

        Args:
            format: text, md, csv, json, latex or html.
            width: The number of columns that text may take.
        """
        return formats.render(self._document, format, width)

    @property
    def figures(self) -> tuple[str, ...]:
        """The names that `figure` takes, which are the headings of the report's sections that have figures."""
        return tuple(section.lower() for section in self._document.figures)

    def figure(
        self, name: str | None = None, model: str | None = None, *, size: Size | None = None, titles: bool = True
    ) -> Picture:
        """Return the charts of one section of the report. A notebook displays them, and `save` writes them to a file.

        Args:
            name: One of `figures`, or a word of it, such as "learning" or "differences". The default is the first.
            model: Keeps only the charts of the models whose names contain this text.
            size: The size of the whole picture, as `export` takes it. Charts that do not fit side by side are stacked.
            titles: Whether each chart has its title above it.
        """
        options = FigureOptions.of(size=size, titles=titles)
        sections = dict(zip(self.figures, self._document.figures.values(), strict=True))
        wanted = (name or "").lower()
        section = next((each for each in sections if wanted in ("", each, *each.split())), None)
        if section is None:
            raise unknown("figure", wanted, sections)
        figures = [figure for figure in sections[section] if (model or "") in figure.subject]
        if not figures:
            subjects = ", ".join(figure.subject for figure in sections[section])
            raise InputError(f"the figure {section!r} shows no model that contains {model!r}. It shows: {subjects}")
        rows = in_rows([(figure.subject * (len(figures) > 1), figure.charts) for figure in figures], options)
        return Picture(rows, " ".join(dict.fromkeys(figure.caption for figure in figures)))

    def export(
        self,
        out: str | os.PathLike[str] | None = None,
        keep_names: bool = False,
        *,
        format: str | Iterable[str] | None = None,
        size: Size | None = None,
        titles: bool = True,
    ) -> str:
        """Write every table and figure as a file for a paper, and return what `actbench export` prints.

        Args:
            out: Where to write. For a study, the default is `export` in its folder.
            keep_names: Whether to keep the names of files, and text arguments that are not paths.
            format: The figures' formats, any of "pdf", "svg" and "png" (300 dpi). The default is the first two.
            size: Each figure's size: "column" (3.25 inches wide), "page" (6.75), a width such as 3 or "8cm", or a width
                and a height such as (3.25, 2). Text keeps its size, so a figure whose rows or legend need more height
                gets it. The default is 3.5 inches wide.
            titles: Whether each figure has its title above it. `figures/captions.txt` has the titles in any case.
        """
        options = FigureOptions.of(format, size, titles)
        if not (out := out or self._export_to):
            raise InputError('scores from elsewhere have no study folder, so say where to write, as in export("paper")')
        return write_export(self._paper(keep_names, options), Path(out))

    def _paper(self, keep_names: bool, options: FigureOptions) -> Export:
        return paper(self._document, keep_names, options)

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        return formats.notebook(self._document)
