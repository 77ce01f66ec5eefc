"""The description of a data set that `data` prints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from actbench.report.table import headed, paragraph

_MOST_ROWS = 100
_WIDEST_CELL = 28


def data_text(found: Mapping[str, Any], width: int) -> str:
    """Format the description that `actbench.data.dataset.describe` returns, or one for each of a suite's `tasks`."""
    if "tasks" in found:
        return headed({task: data_text(own, width) for task, own in found["tasks"].items()})
    return "\n\n".join(_sections(found, width))


def _sections(found: Mapping[str, Any], width: int) -> Iterator[str]:
    is_text = found["in_shape"] is None
    head = f" ({found['head']} head)" if found["head"] else ""
    inputs = found["unit"] if is_text else f"{' × '.join(map(str, found['in_shape']))} {found['dtype']}"
    yield paragraph(
        f"{found['source']}: {found['task']}{head}. Inputs: {inputs}. Outputs: {found['out_dim']:,}. "
        f"Metrics: {', '.join(found['metrics'])}. Fingerprint: {found['fingerprint']}.",
        width,
    )
    splits = [(each["name"], f"{each['examples']:,}", each["origin"]) for each in found["splits"]]
    yield _columns(("split", found["unit"], "origin"), splits, "<><", width)
    if found["split"]:
        yield paragraph(found["split"], width)
    if found["tokenizer"]:
        yield f"Tokenizer: {found['tokenizer']}"
    elif found["unit"] == "characters":
        yield paragraph(f"Vocabulary: {''.join(each['label'] for each in found['classes'])!r}", width, "  ")
    elif found["classes"]:
        names = [name for name in found["classes"][0] if name != "label"]
        classes = [(each["label"], *(f"{each[name]:,}" for name in names)) for each in found["classes"]]
        yield _columns(("class", *names), classes, "<" + ">" * len(names), width)
        if found["task"] == "binary":
            yield paragraph(f"The positive class is {classes[1][0]!r}.", width)
    if found["targets"]:
        targets = [(str(n), *(f"{value:.6g}" for value in each.values())) for n, each in enumerate(found["targets"], 1)]
        yield _columns(("training target", *found["targets"][0]), targets, "<>>>", width)
    if found["columns"]:
        columns = [(each["name"] or "(no name)", each["kind"], each["detail"]) for each in found["columns"]]
        yield _columns(("column", "read as", "in the training rows"), columns, "<<<", width)
    if found["warnings"]:
        yield "\n".join(paragraph(f"warning: {warning}", width, "  ") for warning in found["warnings"])


def _columns(header: Sequence[str], rows: Sequence[Sequence[str]], alignments: str, width: int) -> str:
    """Lay out a table. The last column may be long text, whose wrapped lines are indented to that column."""
    grid = [header, *rows[:_MOST_ROWS]]
    sizes = [min(max(map(len, column)), _WIDEST_CELL) for column in zip(*grid, strict=True)]
    indent = " " * (sum(sizes[:-1]) + 2 * len(sizes[:-1]))
    lines = []
    for row in (header, ["-" * size for size in sizes], *grid[1:]):
        cells = (f"{cell:{side}{size}}" for cell, side, size in zip(row, alignments, sizes, strict=True))
        lines.append(paragraph("  ".join(cells), width, indent))
    if rest := len(rows[_MOST_ROWS:]):
        lines.append(f"and {rest:,} more, which --json lists")
    return "\n".join(lines)
