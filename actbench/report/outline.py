"""Which findings and tables a full report holds, and in which order."""

from dataclasses import replace

from actbench.analysis.across import across_models
from actbench.analysis.cells import ComparisonGroup
from actbench.analysis.results import Analysis
from actbench.report import across, deployment, findings, imported, ladder, language, recipes
from actbench.report import tables as build
from actbench.report.table import Table


def blocks(results: Analysis) -> list[findings.Block]:
    """The findings that a report opens with: one block for each model, over all its rungs."""
    if own := [found for found in results.ladders if found.ablation is None]:
        return [ladder.block(results, found) for found in own]
    return [findings.block(results, group) for group in results.written]


def rung_blocks(results: Analysis) -> list[findings.Block]:
    """Each rung's own findings, which the full report gives further down. The opening has the commands."""
    found = [findings.block(results, group) for group in results.written if results.ladders]
    return [replace(each, statements=[replace(one, next=None) for one in each.statements]) for each in found]


def scores(results: Analysis, group: ComparisonGroup, compact: bool = False) -> Table:
    return imported.scores(results, group) if results.is_imported else build.scores(results, group, compact)


def tables(results: Analysis) -> dict[str, list[Table]]:
    """Return the report's tables by section title. Empty tables and sections are left out."""
    written, ablated = results.written, results.ablated
    sections = {
        "Speed-ups": [table for found in results.ladders for table in ladder.tables(results, found)],
        "Scores": [table(results, group) for group in written for table in (scores, language.units)],
        "Paired differences": [build.comparisons(results, group) for group in written],
        "Across models": [across.pooled(pooled)] if (pooled := across_models(results)) else [],
        "Tuning": [recipes.table(results, group) for group in written],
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
    if results.is_imported:
        sections = {name: sections[name] for name in ("Speed-ups", "Scores", "Paired differences", "Across models")}
    filled = {name: [table for table in found if table.rows] for name, found in sections.items()}
    return {name: found for name, found in filled.items() if found}
