"""The document: a report's findings, tables, figures and rows as data, under one outline. Every format renders it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from actbench.analysis.across import Pooled, across_models
from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.analysis.scores import ScoreTable
from actbench.config.defaults import departures
from actbench.records import Study
from actbench.records.manifest import Formula
from actbench.report import findings, overall, wording
from actbench.report.figures import Figure, Figures, styles
from actbench.report.findings import Block
from actbench.report.forecast import forecast_rows
from actbench.report.methods import methods
from actbench.report.rows import Row, Rows
from actbench.report.table import Table
from actbench.report.tables import Tables


class Detail(IntEnum):
    """How much a format shows. Each level has the tables of those before it."""

    BRIEF = 1
    PAPER = 2
    FULL = 3


BRIEF, PAPER, FULL = Detail


@dataclass(frozen=True)
class _Part:
    """A figure and some tables, which are made for each subject of one kind."""

    section: str
    subjects: str
    """The kind, as `Document._subjects` names it."""
    tables: Mapping[Callable[[Tables, Any], Table], Detail] = field(default_factory=dict)
    """Each table, with the least detail at which it is shown."""
    figure: Callable[[Figures, Any], Figure] | None = None


_OUTLINE = (
    _Part("Across models", "pooled", {Tables.main: BRIEF, Tables.standings: FULL}),
    _Part(
        "Speed-ups",
        "ladders",
        {
            Tables.speedups: BRIEF,
            Tables.trends: BRIEF,
            Tables.findings_by_rung: BRIEF,
            Tables.scores_by_rung: BRIEF,
            Tables.fits: PAPER,
        },
        Figures.ladder,
    ),
    _Part("Scores", "models", {Tables.scores: BRIEF, Tables.units: PAPER}),
    _Part("Paired differences", "models", {Tables.comparisons: PAPER}, Figures.differences),
    _Part("Tuning", "models", {Tables.recipes: BRIEF, Tables.settings: BRIEF}, Figures.tuning),
    _Part("Learning", "models", {Tables.reaching: FULL}, Figures.learning),
    _Part("Loss differences", "models", figure=Figures.loss_differences),
    _Part("Stability", "models", {Tables.stability: FULL}),
    _Part("Deployment", "models", {Tables.hidden: BRIEF, Tables.sites: PAPER}),
    _Part("Sparsity", "models", figure=Figures.thresholds),
    _Part("Largest activations", "models", figure=Figures.peaks),
    _Part("Loads on experts", "models", {Tables.loads: PAPER}, Figures.loads),
    _Part("Cost", "models", {Tables.costs: FULL, Tables.estimated_costs: BRIEF, Tables.budgets: FULL}, Figures.cost),
    _Part("Probes", "models", figure=Figures.probes),
    _Part("Learned knobs", "models", figure=Figures.knobs),
    _Part("Shapes", "models", figure=Figures.shapes),
    _Part("Ablations", "ablations", {Tables.effects: BRIEF, Tables.survivals: BRIEF}, Figures.effects),
    _Part("Ablations", "ablations with candidates", {Tables.scores: PAPER, Tables.comparisons: PAPER}),
)
SECTIONS = tuple(dict.fromkeys(part.section for part in _OUTLINE))
DATA = (
    *("runs", "arms", "comparisons", "decisions", "curves", "effects"),
    *("sites", "thresholds", "peaks", "loads"),
    *("scores", "recipes", "speedups", "trends", "fits", "settings", "overall"),
)
"""The kinds of rows that are DataFrames in Python and CSV files in an export."""


class NamedFormula(NamedTuple):
    """An arm's formula, under the name that the tables give the arm."""

    name: str
    formula: Formula
    site: str = ""
    """Where the formula is, in an arm of several functions."""

    @property
    def remark(self) -> str:
        role = "the gate of a gated unit" if self.formula.inputs == "z" else "g and u are the unit's two projections"
        return "; ".join(
            filter(None, [self.site and f"at the site {self.site}", self.formula.knobs, role * self.formula.gated])
        )

    @property
    def caption(self) -> str:
        return self.name + f" ({self.remark})" * bool(self.remark)

    @property
    def latex(self) -> str:
        return f"f({self.formula.inputs}) = {self.formula.latex}"

    @property
    def line(self) -> str:
        return f"{self.name}: f({self.formula.inputs}) = {self.formula.text}" + f" ({self.remark})" * bool(self.remark)


class Document:
    """The report of a study or of a score table. Each part is computed on first use, and shared between formats."""

    def __init__(self, source: Study | ScoreTable) -> None:
        self.results = Analysis(source)
        self.styled_with = [self.results]
        """The studies in whose figures an activation looks the same. A suite puts all its tasks here."""
        self.title = f"Activations on {wording.source(self.results)}"
        self.title += " (incomplete)" * (not self.results.table.is_complete)
        self._rows, self._tables = Rows(self.results), dict[Detail, dict[str, list[Table]]]()

    @cached_property
    def findings(self) -> list[Block]:
        """The findings that a report opens with: one block for each model, over all its rungs."""
        if ladders := [ladder for ladder in self.results.ladders if ladder.ablation is None]:
            return [findings.ladder_block(self.results, ladder) for ladder in ladders]
        return [findings.block(self.results, group) for group in self.results.written]

    @cached_property
    def findings_by_rung(self) -> list[Block]:
        """Each rung's own findings, without the commands that the opening has already."""
        found = [findings.block(self.results, group) for group in self.results.written if self.results.ladders]
        return [replace(each, statements=[replace(one, next=None) for one in each.statements]) for each in found]

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        return cautions(self.results)

    @cached_property
    def methods(self) -> str:
        return methods(self.results)

    @cached_property
    def formulas(self) -> list[NamedFormula]:
        arms = self.results.study.manifest.arms if self.results.study else ()
        named = {(arm.name, ""): arm.formula for arm in arms}
        named |= {(arm.name, part.site): part.formula for arm in arms for part in arm.parts}
        return [NamedFormula(name, formula, site) for (name, site), formula in named.items() if formula]

    @property
    def names(self) -> list[str]:
        """A line for each arm that was given a name, which says what the name stands for."""
        return [shown.line for shown in self.formulas if shown.formula.name] + wording.spellings(self.results)

    @property
    def colours(self) -> dict[str, str]:
        return {name: style.colour for name, style in styles(self.styled_with).items()}

    def tables(self, detail: Detail = FULL) -> dict[str, list[Table]]:
        """Return the tables by section. Those with no rows, and sections with no tables, are left out."""
        if detail in self._tables:
            return self._tables[detail]
        maker, found = Tables(self._rows, brief=detail is BRIEF), dict[str, list[Table]]()
        for part in _OUTLINE:
            makers = [make for make, least in part.tables.items() if least <= detail]
            # A ladder's own tables stand in for those of each rung, where there is little room.
            is_left_out = not makers or (detail is BRIEF and part.subjects == "models" and self.results.ladders)
            for subject in () if is_left_out else self._subjects(part.subjects):
                for table in (table for make in makers if (table := make(maker, subject)).rows):
                    found.setdefault(part.section, []).append(table)
        return self._tables.setdefault(detail, found)

    @cached_property
    def figures(self) -> dict[str, list[Figure]]:
        """The figures by section. Those with no charts, and sections with no figures, are left out."""
        maker, found = Figures(self.results, styles(self.styled_with)), dict[str, list[Figure]]()
        for part in _OUTLINE:
            for subject in self._subjects(part.subjects):
                if part.figure and (figure := part.figure(maker, subject)).charts:
                    found.setdefault(part.section, []).append(figure)
        return found

    def _subjects(self, kind: str) -> Sequence[Any]:
        results = self.results
        if kind == "pooled":
            return [self._pooled] if self._pooled else []
        subjects: dict[str, Sequence[Any]] = {
            "ladders": results.ladders,
            "models": results.written,
            "ablations": results.ablated,
            "ablations with candidates": [group for group in results.ablated if not group.arm.reference],
        }
        return subjects[kind]

    @cached_property
    def _pooled(self) -> Pooled | None:
        return across_models(self.results)

    def data(self, kind: str) -> list[Row]:
        """Return all rows of one kind, such as those of `DATA`, at full precision."""
        return list(overall.rows(self._pooled)) if kind == "overall" else self._rows.all(kind)

    def summary(self) -> dict[str, Any]:
        """Return what the JSON report holds.

        Fields:
            complete: Whether every run has finished.
            metric, higher_is_better, margin, alpha: The rules that decide.
            test_looks, missing_looks: The number of looks at the test set, and of those that the folder's ledger lacks.
            looks_elsewhere: Your earlier looks at the same test set from other folders.
            decisions, arms, comparisons, runs, recipes, settings: The rows of these kinds.
            speedups, trends, fits: The rows of these kinds, on a ladder.
            sites, thresholds, peaks, loads: The rows of these kinds, on hidden activations.
            ablation_effects, ablation_verdicts: The rows of the kinds `effects` and `survivals`.
            across_models: The main table, if there are several models.
            formulas: The text and the LaTeX of each formula.
            searched: The cost of the search that found the candidates, or null.
            forecast: After `profile --on`, the estimates for those GPUs, as in `plan --json`.
            warnings: The report's warnings.
        """
        results, study, state = self.results, self.results.study, self.results.state
        look, searched = state.shown_look if state else None, study.manifest.settings.searched if study else None
        directions = list({group.metric.higher_is_better for group in results.groups})
        return {
            "complete": results.table.is_complete,
            "metric": results.metric.name,
            "higher_is_better": None if directions[1:] else directions[0],
            "margin": results.rules.decision.margin,
            "alpha": results.alpha,
            "test_looks": study.look_count if study else None,
            "missing_looks": study.missing_looks if study else 0,
            "looks_elsewhere": [other.model_dump() for other in look.elsewhere] if look else [],
            **{kind: self.data(kind) for kind in ("decisions", "speedups", "trends", "fits", "recipes", "settings")},
            "formulas": [shown.formula.model_dump(exclude={"mathml"}) for shown in self.formulas],
            "searched": searched.model_dump() if searched and searched.candidates else None,
            "warnings": self.warnings,
            "arms": self.data("arms"),
            "comparisons": self.data("comparisons"),
            "ablation_effects": self.data("effects"),
            "ablation_verdicts": self.data("survivals"),
            "across_models": overall.summary(self._pooled) if self._pooled else None,
            **{kind: self.data(kind) for kind in ("sites", "thresholds", "peaks", "loads", "runs")},
            **self._forecast(),
        }

    def _forecast(self) -> dict[str, list[Row]]:
        """Return the estimates for other cards, as `plan --on` gives them, if the folder has any."""
        if not ((study := self.results.study) and study.forecast):
            return {}
        return {"forecast": forecast_rows(study.manifest, study.forecast, study.manifest.arms)}

    @property
    def machines(self) -> Table:
        """The hardware and the library versions that trained and profiled the runs."""
        profile = self.results.study.profile if self.results.study else None
        work = [("training", found) for found in self.results.environments]
        work += [("profile", profile.environment)] if profile else []
        rows = [
            [
                name,
                f"{found.device} ({found.backend})",
                f"{found.dtype}, {found.packing}, stack size {found.stack_size}, {found.threads} threads",
                ", ".join(f"{library} {version}" for library, version in found.versions.items()),
            ]
            for name, found in work
        ]
        return Table("Hardware and versions", ["work", "device", "execution", "versions"], rows, labels=4)

    @property
    def config(self) -> Table | None:
        """A study's settings. Most `data` keys apply to only one kind of file, so they are listed only if set."""
        if self.results.study is None:
            return None
        settings = self.results.study.manifest.settings
        always = {"source", "val_fraction", "test_fraction", "split_seed"}
        shown = always | set(departures(settings.data.model_dump(mode="json"), "data."))
        unused = {"search"} if settings.searched.candidates else {"search", "searched"}
        values = settings.model_dump(exclude=unused) | {"data": settings.data.model_dump(include=shown)}
        return Table("Config", ["key", "value"], list(_dotted(values)), labels=2)


def _dotted(section: dict[str, object], prefix: str = "") -> Iterator[list[str]]:
    for key, value in section.items():
        if isinstance(value, dict) and not prefix and key not in ("ablations", "ladder"):
            yield from _dotted(value, f"{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            yield [prefix + key, text]
