"""Every number of a report, as rows of typed fields at full precision.

JSON, CSV and the DataFrames give the rows as they are, and the tables of the other formats show some of their fields.
A field whose name starts with an underscore serves those tables only. A field is None if it is unknown, as are all
fields for whose evidence the score table has no column.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from operator import attrgetter
from typing import Any

from actbench.analysis import hidden
from actbench.analysis.checks import outcome, widened
from actbench.analysis.comparisons import Comparison, Survival
from actbench.analysis.curves import reach, stability
from actbench.analysis.decisions import memory_ratio, time_ratio
from actbench.analysis.ladder import Ladder
from actbench.analysis.luck import luck
from actbench.analysis.paired import Estimate
from actbench.analysis.results import Analysis
from actbench.analysis.scores import (
    Cell,
    ComparisonGroup,
    Evidence,
    RunTimes,
    ScoredArm,
    Selection,
    SplitName,
    bracketed,
)
from actbench.analysis.scores import Row as RunRow
from actbench.analysis.tuning import dependence, expected_best, sensitivity
from actbench.records import Cost, Scores
from actbench.report import findings, sentences, sweeps, wording

Row = dict[str, Any]
_RUN_FIELDS = ("initial_loss", "final_loss", "selected_step", "diverged_step", "max_grad_norm", "spikes", "error")
_SIZE_FIELDS = ("width", "params", "flops", "mismatch", "steps", "init", "notes")
_COST_FIELDS = tuple(name for name in Cost.model_fields if name not in ("step_seconds", "rounds"))
_TEST_FIELDS = ("difference", "low", "high", "p", "p_holm", "p_equivalent_holm", "verdict", "pairs", "family")
_SUBJECTS = {
    **dict.fromkeys(("runs", "curves"), "table.rows"),
    **dict.fromkeys(("arms", "sites", "thresholds", "peaks", "loads"), "groups"),
    **dict.fromkeys(("scores", "decisions", "recipes", "settings"), "last_groups"),
    **dict.fromkeys(("speedups", "trends", "fits"), "ladders"),
    **{kind: kind for kind in ("comparisons", "effects", "survivals")},
}
"""For each kind of rows, the attribute of `Analysis` that holds its subjects."""


class Rows:
    """Makes the rows of one analysis. Each method gives those of one subject, such as a run, a group or a ladder."""

    def __init__(self, results: Analysis) -> None:
        self.results = results
        self._arms: dict[ComparisonGroup, list[Row]] = {}

    def all(self, kind: str) -> list[Row]:
        """Return the public fields of all rows of one kind, which is the name of the method that makes them."""
        make, subjects = getattr(self, kind), attrgetter(_SUBJECTS[kind])(self.results)
        return [public(row) for subject in subjects for row in make(subject)]

    def runs(self, run: RunRow) -> Iterator[Row]:
        reached = hidden.tolerated(measured := hidden.measurement(run.record), self.results.table.constant.get("val"))
        yield {
            **_run(run),
            "seed": self.results.table.seed_names.get(run.seed, run.seed),
            **_fields(run.trial, "knobs", "recipe"),
            "status": run.status,
            "val": _scores(run.val),
            "test": _scores(run.test),
            **_fields(run.record, *_RUN_FIELDS),
            **hidden.run_figures(measured),
            "sparsity_at_1pct": reached and reached.sparsity,
        }

    def curves(self, run: RunRow) -> Iterator[Row]:
        if run.record and run.status != "crashed":
            found, names = run.record.curves, _run(run)
            series = {"step": found.step, "train_loss": found.train_loss}
            series |= {f"val_{name}": values for name, values in found.val.items()}
            series |= {f"knob_{path}": values for path, values in found.knobs.items()}
            peaks = hidden.peaks_of(run.record)
            for index, step in enumerate(found.step):
                row = names | {name: values[index] for name, values in series.items() if index < len(values)}
                if peaks and step in peaks.step:
                    row |= {f"largest_{site}": values[peaks.step.index(step)] for site, values in peaks.largest.items()}
                yield row

    def scores(self, group: ComparisonGroup) -> Iterator[Row]:
        """Yield the scores that decide, as the table that `judge` reads."""
        for cell in () if group.arm.reference or group.is_faulty else group.cells:
            arm, values = cell.arm, cell.values(self.results.split)
            for seed in filter(values.__contains__, cell.seeds):
                yield {
                    "model": bracketed(arm.written_model, arm.ablation),
                    **({"rung": arm.rung} if arm.rung else {}),
                    "activation": arm.name,
                    "seed": self.results.table.seed_names.get(seed, seed),
                    "score": values[seed],
                    "diverged": cell.rows[seed].diverged,
                    "flops": arm.total_flops or None,
                    "steps": arm.steps if arm.steps > 1 or cell.plan else None,
                    **({"params": arm.params} if arm.params else {}),
                    **({"step_seconds": _step_seconds(cell.cost, seed)} if cell.cost else {}),
                }

    def arms(self, group: ComparisonGroup) -> list[Row]:
        if group not in self._arms:
            self._arms[group] = [self._arm(group, cell) for cell in group.cells]
        return self._arms[group]

    def _arm(self, group: ComparisonGroup, cell: Cell) -> Row:
        results, first = self.results, next(iter(group.baselines), None)
        selection = cell.selection if cell.stage == "tuned" else Selection()
        time = time_ratio(cell.cost, first.cost) if first else None
        reached = reach(cell, first, results.metric) if first else None
        rates = sensitivity(results.study, selection) if results.study else None
        return {
            "stage": cell.stage,
            **_names(cell.arm),
            **self._held(
                "tuning",
                learning_rate=cell.trial.learning_rate if cell.trial else None,
                knobs=cell.trial.knobs if cell.trial else {},
                recipe=cell.trial.recipe if cell.trial else {},
                trials=len(selection.ranking),
                tuning_seeds=selection.seeds,
            ),
            "seeds": len(cell.rows),
            "diverged": cell.diverged,
            "val": self._estimates(cell, "val"),
            "test": self._estimates(cell, "test"),
            **_fields(cell.cost, "step_seconds"),
            **self._held("costs", **_fields(cell.cost, *_COST_FIELDS)),
            "time_ratio": time and time.mean,
            "time_ratio_low": time and time.low,
            "time_ratio_high": time and time.high,
            "memory_ratio": memory_ratio(cell.cost, first.cost) if first else None,
            **_fields(cell.arm, "baseline", "reference"),
            **_fields(cell.plan, *_SIZE_FIELDS),
            **stability(cell, results.split, results.constant),
            "rate_sensitivity": rates and rates[0],
            "best_loss": rates and rates[1],
            **self._held(
                "tuning",
                no_valid_setting=cell.no_valid_setting,
                edge=selection.edge,
                expected_best=expected_best(selection),
            ),
            "seeds_reaching_baseline": reached and reached.reached,
            "steps_to_baseline": reached and reached.steps,
            "seconds_to_baseline": reached and reached.seconds,
            **hidden.arm_figures(cell, results.alpha, results.table.constant.get("val")),
            **({"fault": cell.arm.fault} if cell.arm.fault else {}),
            "_cell": cell,
            "_time": time,
            "_reach": reached,
        }

    def _estimates(self, cell: Cell, split: SplitName) -> dict[str, Estimate] | None:
        found = {metric: cell.estimate(split, metric) for metric in self.results.table.metrics}
        return {metric: score for metric, score in found.items() if score} or None

    def _held(self, evidence: Evidence, **fields: Any) -> Row:
        return fields if evidence in self.results.holds else dict.fromkeys(fields)

    def sites(self, group: ComparisonGroup) -> Iterator[Row]:
        return _by_arm(group, hidden.site_figures)

    def thresholds(self, group: ComparisonGroup) -> Iterator[Row]:
        return _by_arm(group, lambda cell: hidden.threshold_figures(cell, self.results.alpha))

    def peaks(self, group: ComparisonGroup) -> Iterator[Row]:
        return _by_arm(group, lambda cell: hidden.peak_figures(cell, self.results.alpha))

    def loads(self, group: ComparisonGroup) -> Iterator[Row]:
        return _by_arm(group, lambda cell: hidden.load_figures(cell, self.results.alpha))

    def comparisons(self, found: Comparison) -> Iterator[Row]:
        (row,), joint, widest = self.effects(found), found.joint, widened(found)
        ours, theirs = sentences.means(found)
        yield row | {
            **_baseline(found.baseline.arm),
            "joint_low": joint and joint.low,
            "joint_high": joint and joint.high,
            "luck": luck(found),
            "score": ours,
            "baseline_score": theirs,
            "widened_low": widest and widest.low,
            "widened_high": widest and widest.high,
            "result": outcome(found),
            "stopped_by": sentences.stopped_by(found),
            "_joint": joint,
            "_widened": widest,
        }

    def effects(self, found: Comparison) -> Iterator[Row]:
        yield {
            **_compared(found),
            "metric": self.results.metric.name,
            **_fields(found.test, *_TEST_FIELDS, "seeds_needed", "margin"),
            "level": found.test.level or found.test.alpha,
            "method": "welch" if found.test.unpaired else "paired",
            "_comparison": found,
            "_difference": found.test.estimate,
        }

    def survivals(self, found: Survival) -> Iterator[Row]:
        yield {
            **_compared(found.ablated),
            **_baseline(found.ablated.baseline.arm),
            "verdict_as_written": found.written.test.verdict,
            "verdict": found.ablated.test.verdict,
            "survives": found.survives,
        }

    def decisions(self, group: ComparisonGroup) -> Iterator[Row]:
        scope = wording.scope(self.results, group)
        for decision in self.results.decisions_of(group):
            statement = findings.statement(self.results, decision)
            yield {
                **_names(decision.cell.arm),
                **_fields(decision, "finding", "standing", "changes", "split"),
                "seeds": len(decision.cell.scores[decision.split]),
                "stop": decision.stop,
                "reasons": list(filter(None, [statement.result, *statement.reasons, wording.standing(decision)])),
                "sentence": statement.paragraph,
                "next": statement.next,
                "scope": scope,
            }

    def recipes(self, group: ComparisonGroup) -> Iterator[Row]:
        if (found := dependence(self.results.study, group)) is None:
            return
        for under in found.recipes:
            for rank, (cell, best) in enumerate(under.best.items(), 1):
                yield {
                    **_names(cell.arm),
                    "recipe": under.recipe,
                    "learning_rate": best.trial.learning_rate,
                    **_fields(best, "score", "diverged"),
                    "rank": rank,
                    "ranking_depends_on_recipe": None if group.is_faulty else bool(found.reversals),
                }

    def settings(self, group: ComparisonGroup) -> Iterator[Row]:
        return sweeps.rows(group)

    def speedups(self, ladder: Ladder) -> Iterator[Row]:
        for each in ladder.scaling.speedups:
            fields = _fields(each, "rung", "flops", "compute", "time", "extrapolated", "reason", "note")
            yield _ladder_names(ladder, each.activation, each.baseline) | fields

    def trends(self, ladder: Ladder) -> Iterator[Row]:
        for each in ladder.scaling.trends:
            yield {
                **_ladder_names(ladder, each.activation, each.baseline),
                **_fields(each, "slope", "trend", "p_holm", "family", "rungs", "extrapolated", "reason"),
                "finding": ladder.deciding(each.activation).finding if ladder.decisions_of(each.activation) else None,
                "sentence": findings.ladder_sentence(ladder, each.activation),
                "_per_tenfold": each.per_tenfold,
            }

    def fits(self, ladder: Ladder) -> Iterator[Row]:
        for name, fit in ladder.scaling.fits.items():
            holds_one = ladder.left_out[name]
            yield {
                **_ladder_names(ladder, name),
                **_fields(fit, "rungs", "exponent", "floor"),
                **_fields(fit.curve, "r_squared", "misfit"),
                "reason": fit.reason,
                "left_out": len(holds_one),
                "left_out_holding_one": sum(holds_one),
            }


def public(row: Row) -> Row:
    """Drop the fields that serve only the tables."""
    return {name: value for name, value in row.items() if name[0] != "_"}


def flat(row: Mapping[str, Any], prefix: str = "") -> Row:
    """Flatten a nested row into columns, such as `val_accuracy` for a mean and `val_accuracy_low` for its bound."""
    columns: Row = {}
    for name, value in row.items():
        if isinstance(value, Estimate | dict):
            columns |= flat(asdict(value) if isinstance(value, Estimate) else value, f"{prefix}{name}_")
        elif isinstance(value, list | tuple):
            columns[prefix + name] = "; ".join(map(str, value))
        elif name not in ("val", "test"):
            columns[prefix.rstrip("_") if name == "mean" else prefix + name] = value
    return columns


def _fields(source: object, *names: str) -> Row:
    return dict.fromkeys(names) if source is None else {name: getattr(source, name) for name in names}


def _names(arm: ScoredArm) -> Row:
    named = {"name": arm.name} if arm.name != arm.activation else {}
    where = {"ablation": arm.ablation, "rung": arm.rung}
    return {"model": arm.model, "activation": arm.activation, **named, **where, "_name": arm.name}


def _by_arm(group: ComparisonGroup, figures: Callable[[Cell], Iterable[Row]]) -> Iterator[Row]:
    return ({"stage": cell.stage, **_names(cell.arm), **row} for cell in group.cells for row in figures(cell))


def _compared(found: Comparison) -> Row:
    return {"stage": found.candidate.stage, "split": found.split, **_names(found.candidate.arm)}


def _baseline(arm: ScoredArm) -> Row:
    return {"baseline": arm.activation, "_baseline": arm.name}


def _ladder_names(ladder: Ladder, name: str, baseline: str | None = None) -> Row:
    found = _names(ladder.cells(name)[0].arm) | {"model": ladder.model, "rung": None}
    where = {key: found.pop(key) for key in ("ablation", "rung")}
    return found | (_baseline(ladder.cells(baseline)[0].arm) if baseline else {}) | where


def _run(run: RunRow) -> Row:
    rate = run.trial.learning_rate if run.trial else None
    return {"id": run.id, "stage": run.stage, **_names(run.arm), "seed": run.seed, "learning_rate": rate}


def _step_seconds(cost: Cost, seed: int) -> float | None:
    return cost.by_seed.get(seed) if isinstance(cost, RunTimes) else cost.step_seconds


def _scores(found: Scores | None) -> Row | None:
    return {**found.metrics, "n": found.n} if found else None
