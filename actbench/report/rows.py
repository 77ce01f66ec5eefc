"""A report as plain rows, with full precision: the JSON that other programs read."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName, StageRun, finished
from actbench.analysis.comparisons import Comparison
from actbench.analysis.course import run_status
from actbench.analysis.curves import measurement, reach, run_figures, site_figures
from actbench.analysis.decisions import memory_ratio, time_ratio
from actbench.analysis.results import Analysis
from actbench.analysis.tuning import edge, expected_best, luck
from actbench.records import Cost, Scores
from actbench.report import deployment, findings, wording

Row = dict[str, Any]
_RUN_FIELDS = ("initial_loss", "final_loss", "selected_step", "diverged_step", "max_grad_norm", "spikes", "error")
_IMPORTED_FIELDS = {"stage", "model", "activation", "ablation", "rung", "seed", "status", "test", "seeds", "diverged"}
_IMPORTED_FIELDS |= {
    "baseline",
    "reference",
    "spread",
    "step_seconds",
    "time_ratio",
    "time_ratio_low",
    "time_ratio_high",
}
_ARM_FIELDS = ("baseline", "reference", "width", "params", "flops", "mismatch", "steps", "init", "notes")


def runs(results: Analysis) -> Iterator[Row]:
    study, look = results.study, results.look
    for run in results.runs:
        record, result = study.runs.get(run.id), finished(study, run.id)
        test = study.tests.get((look.test_fingerprint, run.id)) if look and result and run.stage != "tune" else None
        yield _known(
            results,
            {
                **_run(run),
                "knobs": run.trial.knobs,
                "recipe": run.trial.recipe,
                "status": run_status(study, run.id),
                "val": _scores(result.val if result else None),
                "test": _scores(test.scores if test else None),
                **{name: getattr(record, name, None) for name in _RUN_FIELDS},
                **vars(run_figures(measurement(result))),
            },
        )


def curves(results: Analysis) -> Iterator[Row]:
    """One row per run and evaluation."""
    for run in results.runs:
        if record := finished(results.study, run.id):
            found, names = record.curves, _run(run)
            series = {"step": found.step, "train_loss": found.train_loss}
            series |= {f"val_{name}": values for name, values in found.val.items()}
            series |= {f"knob_{path}": values for path, values in found.knobs.items()}
            for index in range(len(found.step)):
                yield names | {name: values[index] for name, values in series.items() if index < len(values)}


def arms(results: Analysis) -> Iterator[Row]:
    return (_known(results, _arm(results, group, cell)) for group in results.groups for cell in group.cells)


def sites(results: Analysis) -> Iterator[Row]:
    """One row per arm, reported stage and site whose outputs were measured."""
    for cell in (cell for group in results.groups for cell in group.cells):
        yield from ({"stage": cell.stage, **wording.names(cell.arm), **vars(site)} for site in site_figures(cell))


def comparisons(results: Analysis) -> Iterator[Row]:
    for found in results.comparisons:
        joint, decides = found.joint, found.candidate.stage == "tuned" and not results.is_imported
        yield {
            **_paired(results, found),
            "baseline": found.baseline.arm.activation,
            "joint_low": joint.low if joint else None,
            "joint_high": joint.high if joint else None,
            "luck": luck(results.study, found) if decides else None,
        }


def effects(results: Analysis) -> Iterator[Row]:
    return (_paired(results, effect) for effect in results.effects)


def survivals(results: Analysis) -> Iterator[Row]:
    for found in results.survivals:
        yield {
            "stage": found.ablated.candidate.stage,
            "split": found.ablated.split,
            **wording.names(found.ablated.candidate.arm),
            "baseline": found.ablated.baseline.arm.activation,
            "verdict_as_written": found.written.test.verdict,
            "verdict": found.ablated.test.verdict,
            "survives": found.survives,
        }


def decisions(results: Analysis) -> Iterator[Row]:
    scopes = {
        cell: scope
        for group in results.last_groups
        for scope in [wording.scope(results, group)]
        for cell in group.cells
    }
    for decision in results.decisions:
        statement = findings.statement(results, decision)
        yield {
            **wording.names(decision.cell.arm),
            "finding": decision.finding,
            "standing": decision.standing,
            "changes": decision.changes,
            "split": decision.split,
            "seeds": len(decision.cell.scores[decision.split]),
            "stop": decision.stop,
            "reasons": list(filter(None, [statement.result, *statement.reasons, wording.standing(decision)])),
            "sentence": statement.paragraph,
            "next": statement.next,
            "scope": scopes[decision.cell],
        }


def scores(results: Analysis) -> Iterator[Row]:
    """The scores that decide, in the table that `judge` reads."""
    models = results.study.manifest.settings.models
    for cell in (
        cell for group in results.last_groups if not (group.reference or group.is_faulty) for cell in group.cells
    ):
        arm, values = cell.arm, cell.values(results.split, results.metric)
        for seed in filter(values.__contains__, cell.seeds):
            test = (
                results.study.tests.get((results.look.test_fingerprint, cell.runs[seed].id)) if results.look else None
            )
            yield {
                "model": arm.model_copy(update={"rung": None, "model": models[arm.model_index]}).setting,
                **({"rung": arm.rung} if arm.rung else {}),
                "activation": arm.name,
                "seed": seed,
                "score": values[seed],
                "diverged": cell.runs[seed].status == "diverged" or bool(test and test.diverged),
                "flops": arm.total_flops,
                "steps": arm.steps,
                **({"step_seconds": cell.cost.step_seconds} if cell.cost else {}),
            }


def _known(results: Analysis, row: Row) -> Row:
    """What an imported table does not hold is null."""
    if not results.is_imported:
        return row
    return {name: value if name in _IMPORTED_FIELDS else None for name, value in row.items()}


def flat(row: Mapping[str, Any], prefix: str = "") -> Row:
    """Flatten a nested row into columns, such as `val_accuracy` for a mean and `val_accuracy_low` for its bound."""
    columns: Row = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            columns |= flat(value, f"{prefix}{name}_")
        elif isinstance(value, list | tuple):
            columns[prefix + name] = "; ".join(map(str, value))
        elif name not in ("val", "test"):
            columns[prefix.rstrip("_") if name == "mean" else prefix + name] = value
    return columns


def _run(run: StageRun) -> Row:
    return {
        "id": run.id,
        "stage": run.stage,
        **wording.names(run.arm),
        "seed": run.seed,
        "learning_rate": run.trial.learning_rate,
    }


def _scores(scores: Scores | None) -> Row | None:
    return {**scores.metrics, "n": scores.n} if scores else None


def _estimates(results: Analysis, cell: Cell, split: SplitName) -> Row | None:
    found = {
        metric: cell.estimate(split, metric, results.level(cell)) for metric in results.study.manifest.data.metrics
    }
    return {metric: asdict(score) for metric, score in found.items() if score} or None


def _arm(results: Analysis, group: ComparisonGroup, cell: Cell) -> Row:
    first, tuned = next(iter(group.baselines), None), cell.stage == "tuned"
    time, memory = (time_ratio(cell.cost, first.cost), memory_ratio(cell.cost, first.cost)) if first else (None, None)
    reached = reach(cell, first, results.metric_definition) if first else None
    stability = results.stability(cell)
    return {
        "stage": cell.stage,
        **wording.names(cell.arm),
        "learning_rate": cell.trial.learning_rate if cell.trial else None,
        "knobs": cell.trial.knobs if cell.trial else {},
        "recipe": cell.trial.recipe if cell.trial else {},
        "trials": len(cell.selection.ranking) if tuned else 0,
        "tuning_seeds": cell.selection.seeds if tuned else 0,
        "seeds": len(cell.runs),
        "diverged": cell.diverged,
        "val": _estimates(results, cell, "val"),
        "test": _estimates(results, cell, "test"),
        **{name: getattr(cell.cost, name, None) for name in Cost.model_fields if name != "rounds"},
        "time_ratio": time and time.mean,
        "time_ratio_low": time and time.low,
        "time_ratio_high": time and time.high,
        "memory_ratio": memory,
        **{name: getattr(cell.arm, name) for name in _ARM_FIELDS},
        **{name: value for name, value in vars(stability).items() if name != "sensitivity"},
        "rate_sensitivity": stability.sensitivity.value if stability.sensitivity else None,
        "best_loss": stability.sensitivity.best_loss if stability.sensitivity else None,
        "no_valid_setting": cell.no_valid_setting,
        "edge": edge(cell.selection) if tuned else None,
        "expected_best": expected_best(cell.selection) if tuned else (),
        "seeds_reaching_baseline": reached.reached if reached else None,
        "steps_to_baseline": reached.steps if reached else None,
        "seconds_to_baseline": reached.seconds if reached else None,
        **deployment.arm_fields(results, cell),
        **({"fault": cell.arm.fault} if cell.arm.fault else {}),
    }


def _paired(results: Analysis, found: Comparison) -> Row:
    fields = ("difference", "low", "high", "p", "p_holm", "p_equivalent_holm", "verdict", "pairs", "family")
    return {
        "stage": found.candidate.stage,
        "split": found.split,
        **wording.names(found.candidate.arm),
        "metric": results.metric,
        **{name: getattr(found.test, name) for name in (*fields, "seeds_needed", "margin")},
        "level": found.test.level or found.test.alpha,
        "method": "welch" if found.test.unpaired else "paired",
    }
