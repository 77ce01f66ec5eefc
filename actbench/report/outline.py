"""Which tables a full report holds, and in which order."""

from actbench.analysis.pooled import across_models
from actbench.analysis.results import Analysis
from actbench.report import across, deployment, language
from actbench.report import tables as build
from actbench.report.table import Table


def tables(results: Analysis) -> dict[str, list[Table]]:
    """Return the report's tables by section title. Empty tables and sections are left out."""
    written, ablated = results.written, results.ablated
    sections = {
        "Scores": [table(results, group) for group in written for table in (build.scores, language.units)],
        "Paired differences": [build.comparisons(results, group) for group in written],
        "Across models": [across.pooled(pooled)] if (pooled := across_models(results)) else [],
        "Learning": [build.speed(results, group) for group in written],
        "Stability": [build.stability(results, group) for group in written],
        "Deployment": [
            table(results, group) for group in written for table in (deployment.summary, deployment.by_site)
        ],
        "Cost": [table(results, group) for group in written for table in (build.costs, build.budgets)],
        "Ablations": [
            *across.ablations(results),
            *(
                table(results, group)
                for group in ablated
                if not group.reference
                for table in (build.scores, build.comparisons)
            ),
        ],
    }
    filled = {name: [table for table in found if table.rows] for name, found in sections.items()}
    return {name: found for name, found in filled.items() if found}
