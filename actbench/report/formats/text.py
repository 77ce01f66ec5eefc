"""The short report that ends a run: each candidate's finding, the main tables, and the warnings."""

from collections.abc import Iterator

from actbench.analysis.across import across_models
from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.report import across, deployment, ladder, outline, recipes, wording
from actbench.report.findings import Block
from actbench.report.formulas import formulas, spellings
from actbench.report.table import printable
from actbench.report.terminal import paragraph, table


def render(results: Analysis, width: int) -> str:
    blocks, opening = [paragraph(wording.title(results), width)], outline.blocks(results)
    for block in opening:
        blocks += [paragraph(f"In {block.title}:", width)] * (len(opening) > 1)
        blocks += _statements(block, width)
    makers = (ladder.speedups, ladder.trends, ladder.rung_findings, ladder.scores)
    found = [make(results, own) for own in results.ladders for make in makers]
    for group in () if results.ladders else results.written:
        found += [outline.scores(results, group, compact=True), recipes.table(results, group)]
        found.append(deployment.summary(results, group, compact=True))
    blocks += [table(each, width) for each in found if each.rows]
    blocks += [paragraph(block.footing, width) for block in opening]
    manifest = results.study.manifest
    if named := [shown.line for shown in formulas(manifest) if shown.formula.name] + spellings(manifest):
        blocks.append("\n".join(paragraph(line, width, "  ") for line in named))
    blocks += [table(each, width) for each in across.ablations(results) if each.rows]
    if pooled := across_models(results):
        blocks.append(table(across.pooled(pooled), width))
    if warnings := cautions(results):
        blocks.append("\n".join(paragraph(f"Warning: {warning}", width, "  ") for warning in warnings))
    return "\n\n".join(blocks) + "\n"


def _statements(block: Block, width: int) -> Iterator[str]:
    """A command is never wrapped, so that it can be pasted."""
    yield from (paragraph(remark, width) for remark in block.remarks)
    for found in block.statements:
        lines = [paragraph(found.opening, width, "  ")]
        lines += [paragraph(f"  - {reason}", width, "    ") for reason in found.reasons]
        yield "\n".join([*lines, *([f"  Next: {printable(found.next)}"] if found.next else [])])
