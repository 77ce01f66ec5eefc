"""The full report without its figures, as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterator, Sequence

from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.report import outline, wording
from actbench.report.findings import Block
from actbench.report.formulas import formulas
from actbench.report.methods import methods
from actbench.report.table import Strong, Table, printable

_MARKUP = re.compile(r"[\\`*_\[\]|~$#]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render(results: Analysis, width: int) -> str:
    blocks = [f"# {escape(wording.title(results))}", "## Findings", *_findings(outline.blocks(results))]
    if warnings := cautions(results):
        blocks += ["## Warnings", _bullets(warnings)]
    for index, shown in enumerate(formulas(results.study.manifest)):
        caption = escape(shown.name + (f" ({shown.remark})" if shown.remark else ""))
        blocks += ["## Formulas"] * (index == 0) + [
            caption,
            f"```math\n{shown.latex}\n```",
        ]
    for section, found in outline.tables(results).items():
        blocks += [f"## {section}", *map(table, found)]
    if by_rung := outline.rung_blocks(results):
        blocks += ["## Findings by rung", *_findings(by_rung)]
    return "\n\n".join([*blocks, "## Methods", escape(methods(results))]) + "\n"


def _findings(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        yield from [f"### {escape(block.title)}"] * (len(blocks) > 1)
        yield from map(escape, block.remarks)
        for found in block.statements:
            yield f"**{_inline(found.name)}: {_inline(found.headline)}.** {_inline(found.result)}".rstrip()
            yield from [_bullets(found.reasons)] * bool(found.reasons)
            yield from [f"Next:\n\n    {printable(found.next)}"] if found.next else []
        yield escape(block.footing)


def table(found: Table) -> str:
    rule = [":--" if column < found.labels else "--:" for column in range(len(found.header))]
    header, *body = ([_entry(entry) for entry in row] for row in (found.header, *found.rows))
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
    return "\n\n".join([f"### {escape(found.title)}", grid, *map(escape, found.notes)])


def escape(text: str) -> str:
    """Escape text that starts a line, where a leading sign or number could otherwise begin a Markdown list."""
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+=]))", r"\1\\", _inline(text))


def _inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text).strip()).translate(_ENTITIES)


def _entry(entry: str) -> str:
    return f"**{_inline(entry)}**" if isinstance(entry, Strong) else _inline(entry)


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)
