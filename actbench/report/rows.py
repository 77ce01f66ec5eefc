"""A report as plain rows, with full precision: the JSON that other programs read."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from actbench.analysis.cells import Cell, ComparisonGroup, SplitName
from actbench.analysis.comparisons import Comparison
from actbench.analysis.curves import reach
from actbench.analysis.decisions import cost_ratios
from actbench.analysis.deployment import measurement, run_figures, site_figures
from actbench.analysis.progress import run_status
from actbench.analysis.results import Analysis
from actbench.analysis.selection import StageRun, finished, stage_runs
from actbench.analysis.tuning import edge, expected_best, luck
from actbench.records import Arm, Cost, Scores
from actbench.report import deployment, wording

Row = dict[str, Any]
_RUN_FIELDS = ("initial_loss", "final_loss", "selected_step", "diverged_step", "max_grad_norm", "spikes", "error")
_ARM_FIELDS = ("baseline", "reference", "width", "params", "flops", "mismatch", "steps", "init", "notes")


def runs(results: Analysis) -> Iterator[Row]:
    study, look = results.study, results.look
    for run in stage_runs(study):
        record, result = study.runs.get(run.id), finished(study, run.id)
        test = study.tests.get((look.test_fingerprint, run.id)) if look and result and run.stage != "tune" else None
        yield {
            **_run(run),
            "knobs": run.trial.knobs,
            "status": run_status(study, run.id),
            "val": _scores(result.val if result else None),
            "test": _scores(test.scores if test else None),
            **{name: getattr(record, name, None) for name in _RUN_FIELDS},
            **vars(run_figures(measurement(result))),
        }


def curves(results: Analysis) -> Iterator[Row]:
    """One row per run and evaluation."""
    for run in stage_runs(results.study):
        if record := finished(results.study, run.id):
            found, names = record.curves, _run(run)
            series = {"step": found.step, "train_loss": found.train_loss}
            series |= {f"val_{name}": values for name, values in found.val.items()}
            series |= {f"knob_{path}": values for path, values in found.knobs.items()}
            for index in range(len(found.step)):
                yield names | {name: values[index] for name, values in series.items() if index < len(values)}


def arms(results: Analysis) -> Iterator[Row]:
    return (_arm(results, group, cell) for group in results.groups for cell in group.cells)


def sites(results: Analysis) -> Iterator[Row]:
    """One row per arm, reported stage and site whose outputs were measured."""
    for cell in (cell for group in results.groups for cell in group.cells):
        yield from ({"stage": cell.stage, **_names(cell.arm), **vars(site)} for site in site_figures(cell))


def comparisons(results: Analysis) -> Iterator[Row]:
    for found in results.comparisons:
        joint, decides = found.joint, found.candidate.stage == "tuned"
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
            **_names(found.ablated.candidate.arm),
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
        yield {
            **_names(decision.cell.arm),
            "earned": decision.earned,
            "outcome": decision.outcome,
            "standing": decision.standing,
            "changes": decision.changes,
            "split": decision.split,
            "reasons": wording.reasons(decision),
            "sentence": wording.sentence(decision),
            "scope": scopes[decision.cell],
        }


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


def _names(arm: Arm) -> Row:
    named = {"name": arm.name} if arm.name != arm.activation else {}
    return {"model": arm.model, "activation": arm.activation, **named, "ablation": arm.ablation}


def _run(run: StageRun) -> Row:
    return {
        "id": run.id,
        "stage": run.stage,
        **_names(run.arm),
        "seed": run.seed,
        "learning_rate": run.trial.learning_rate,
    }


def _scores(scores: Scores | None) -> Row | None:
    return {**scores.metrics, "n": scores.n} if scores else None


def _estimates(results: Analysis, cell: Cell, split: SplitName) -> Row | None:
    found = {metric: cell.estimate(split, metric, results.alpha) for metric in results.study.manifest.data.metrics}
    return {metric: asdict(score) for metric, score in found.items() if score} or None


def _arm(results: Analysis, group: ComparisonGroup, cell: Cell) -> Row:
    first, tuned = next(iter(group.baselines), None), cell.stage == "tuned"
    time, memory = cost_ratios(cell, first) if first else (None, None)
    reached = reach(cell, first, results.metric_definition) if first else None
    stability = results.stability(cell)
    return {
        "stage": cell.stage,
        **_names(cell.arm),
        "learning_rate": cell.trial.learning_rate if cell.trial else None,
        "knobs": cell.trial.knobs if cell.trial else {},
        "seeds": len(cell.runs),
        "diverged": cell.diverged,
        "val": _estimates(results, cell, "val"),
        "test": _estimates(results, cell, "test"),
        **{name: getattr(cell.cost, name, None) for name in Cost.model_fields},
        "time_ratio": time,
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
    }


def _paired(results: Analysis, found: Comparison) -> Row:
    fields = ("difference", "low", "high", "p", "p_holm", "p_equivalent_holm", "verdict", "pairs", "family")
    return {
        "stage": found.candidate.stage,
        "split": found.split,
        **_names(found.candidate.arm),
        "metric": results.metric,
        **{name: getattr(found.test, name) for name in (*fields, "seeds_needed")},
    }
