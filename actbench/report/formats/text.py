"""The short report that ends a run: the main table, a sentence per candidate, and the warnings."""

from actbench.analysis.cautions import cautions
from actbench.analysis.pooled import across_models
from actbench.analysis.results import Analysis
from actbench.report import across, deployment, tables, wording
from actbench.report.formulas import formulas, spellings
from actbench.report.terminal import paragraph, table


def render(results: Analysis, width: int) -> str:
    blocks = [paragraph(wording.title(results), width)]
    for group in results.written:
        blocks.append(table(tables.scores(results, group, compact=True), width))
        if (hidden := deployment.summary(results, group, compact=True)).rows:
            blocks.append(table(hidden, width))
        *sentences, footing = wording.conclusion(results, group)
        blocks += ["\n".join(paragraph(sentence, width, "  ") for sentence in sentences), paragraph(footing, width)]
    manifest = results.study.manifest
    if named := [shown.line for shown in formulas(manifest) if shown.formula.name] + spellings(manifest):
        blocks.append("\n".join(paragraph(line, width, "  ") for line in named))
    blocks += [table(found, width) for found in across.ablations(results) if found.rows]
    if pooled := across_models(results):
        blocks.append(table(across.pooled(pooled), width))
    if warnings := cautions(results):
        blocks.append("\n".join(paragraph(f"Warning: {warning}", width, "  ") for warning in warnings))
    return "\n\n".join(blocks) + "\n"
