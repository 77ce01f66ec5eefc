"""Every row of the report, for other programs."""

import json
from dataclasses import asdict

from actbench.analysis.across import across_models
from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.report import ladder_rows, recipes, rows
from actbench.report.formulas import formulas


def render(results: Analysis, width: int) -> str:
    study = results.study
    report = {
        "complete": results.progress.complete,
        "metric": results.metric,
        "margin": study.manifest.settings.decision.margin,
        "alpha": results.alpha,
        "test_looks": None if results.is_imported else study.look_count,
        "missing_looks": study.missing_looks,
        "looks_elsewhere": [other.model_dump() for other in results.looks_elsewhere],
        "decisions": list(rows.decisions(results)),
        "speedups": list(ladder_rows.speedups(results)),
        "trends": list(ladder_rows.trends(results)),
        "fits": list(ladder_rows.fits(results)),
        "recipes": list(recipes.rows(results)),
        "formulas": [shown.formula.model_dump(exclude={"mathml"}) for shown in formulas(study.manifest)],
        "searched": searched.model_dump() if (searched := study.manifest.settings.searched).candidates else None,
        "warnings": cautions(results),
        "arms": list(rows.arms(results)),
        "comparisons": list(rows.comparisons(results)),
        "ablation_effects": list(rows.effects(results)),
        "ablation_verdicts": list(rows.survivals(results)),
        "across_models": asdict(pooled) if (pooled := across_models(results)) else None,
        "sites": list(rows.sites(results)),
        "runs": list(rows.runs(results)),
    }
    return json.dumps(report, indent=2, allow_nan=False) + "\n"
