"""Which tables a full report holds, and in which order."""

from actbench.analysis.pooled import across_models
from actbench.analysis.results import Results
from actbench.report import across
from actbench.report import tables as build
from actbench.report.table import Table


def tables(results: Results) -> dict[str, list[Table]]:
    """By section. Empty tables and sections are left out."""
    written, ablated = results.written, results.ablated
    sections = {
        "Scores": [build.scores(results, panel) for panel in written],
        "Paired differences": [build.comparisons(results, panel) for panel in written],
        "Across models": [across.pooled(pooled)] if (pooled := across_models(results)) else [],
        "Learning": [build.speed(results, panel) for panel in written],
        "Stability": [build.stability(results, panel) for panel in written],
        "Cost": [table(results, panel) for panel in written for table in (build.costs, build.budgets)],
        "Ablations": [
            *across.ablations(results),
            *(
                table(results, panel)
                for panel in ablated
                if not panel.reference
                for table in (build.scores, build.comparisons)
            ),
        ],
    }
    filled = {name: [table for table in found if table.rows] for name, found in sections.items()}
    return {name: found for name, found in filled.items() if found}
