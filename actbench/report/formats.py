"""Renders the document in each output format. Users' text stays text in all of them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from actbench.analysis.across import Pooled
from actbench.errors import unknown
from actbench.report import latex, overall
from actbench.report.charts import Chart
from actbench.report.document import BRIEF, SECTIONS, Document
from actbench.report.findings import Block
from actbench.report.rows import Row, flat
from actbench.report.table import Heading, Score, Strong, Table, as_text, paragraph, printable

if TYPE_CHECKING:
    import jinja2

_MARKUP = re.compile(r"[\\`*_\[\]|~$#]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render(document: Document, format: str, width: int = 80) -> str:
    """Render the document. `width` is the number of columns that the `text` format may take."""
    renderers: dict[str, Callable[[], str]] = {
        "csv": lambda: as_csv(_arms(document)),
        "html": lambda: _page(document),
        "json": lambda: as_json(document.summary()),
        "latex": lambda: latex.render(document),
        "md": lambda: _markdown(document),
        "text": lambda: _text(document, width),
    }
    return _rendered(format, renderers)


def _arms(document: Document) -> list[Row]:
    """Return the rows of the CSV format. Those of a user's table also have the figures of its overall table."""
    arms = document.data("arms")
    return arms if document.results.study else overall.beside(arms, document.data("overall"))


def render_table(table: Table, summary: Row, rows: Sequence[Row], format: str, width: int) -> str:
    """Render a result that is a single table. JSON gives its `summary`, and CSV its `rows`."""
    renderers: dict[str, Callable[[], str]] = {
        "text": lambda: as_text(table, width) + "\n",
        "md": lambda: _markdown_table(table) + "\n",
        "csv": lambda: as_csv(rows),
        "json": lambda: as_json(summary),
        "latex": lambda: latex.render_table(table),
    }
    return _rendered(format, renderers)


def render_overall(
    found: Pooled,
    format: str,
    width: int = 80,
    title: str = "",
    links: Mapping[str, str] | None = None,
    notes: Sequence[str] = (),
    ranks: bool = False,
) -> str:
    """Render the main table as a report of its own.

    Args:
        found: The table's data.
        format: One of `report.FORMATS`.
        width: The number of columns that the `text` format may take.
        title: The heading of the text, the Markdown and the page.
        links: The relative address of each task's own report, for the Markdown and the page.
        notes: Further paragraphs under the table.
        ranks: Whether text and LaTeX also have the table of the ranks' intervals, as Markdown and the page always do.
    """
    main = overall.table(found)
    tables = [replace(main, notes=[*main.notes, *notes])]
    tables += [own] if (own := overall.standings(found)).rows and (ranks or format in ("md", "html")) else []
    addresses = {name: quote(address) for name, address in (links or {}).items()}
    heading = [title] * bool(title)

    def markdown() -> str:
        listed = "\n".join(f"- [{_inline(name)}]({address})" for name, address in addresses.items())
        parts = [*(f"# {_escape(text)}" for text in heading), *map(_markdown_table, tables)]
        return "\n\n".join(parts + ["### Each task's report", listed] * bool(listed)) + "\n"

    def text() -> str:
        parts = [*(paragraph(line, width) for line in heading), *(as_text(table, width) for table in tables)]
        return "\n\n".join(parts) + "\n"

    renderers: dict[str, Callable[[], str]] = {
        "csv": lambda: as_csv(overall.wide_rows(found)),
        "html": lambda: (
            _templates()
            .get_template("overall.html")
            .render(title=title or "Activations across tasks", tables=tables, links=addresses)
        ),
        "json": lambda: as_json(overall.summary(found)),
        "latex": lambda: latex.render_table(*tables),
        "md": markdown,
        "text": text,
    }
    return _rendered(format, renderers)


def _rendered(format: str, renderers: Mapping[str, Callable[[], str]]) -> str:
    if format not in renderers:
        raise unknown("format", format, renderers)
    return renderers[format]()


def as_json(summary: Row) -> str:
    """An estimate becomes an object with its mean, low and high."""
    return json.dumps(summary, indent=2, allow_nan=False, default=vars) + "\n"


def as_csv(nested: Iterable[Row]) -> str:
    """Flatten the rows and return them as CSV. A missing value is an empty cell."""
    rows, stream = list(map(flat, nested)), io.StringIO()
    header = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows([map(_inert, header), *([_inert(row.get(name)) for name in header] for row in rows)])
    return stream.getvalue()


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _text(document: Document, width: int) -> str:
    """Render the short report that ends a run. A command is never wrapped, so that it can be pasted."""
    parts = [paragraph(document.title, width)]
    for block in document.findings:
        parts += [paragraph(f"In {block.title}:", width)] * (len(document.findings) > 1)
        parts += [paragraph(remark, width) for remark in block.remarks]
        for found in block.statements:
            lines = [paragraph(found.opening, width, "  ")]
            lines += [paragraph(f"  - {reason}", width, "    ") for reason in found.reasons]
            parts.append("\n".join([*lines, *([f"  Next: {printable(found.next)}"] if found.next else [])]))
    parts += [as_text(table, width) for tables in document.tables(BRIEF).values() for table in tables]
    parts += [paragraph(block.scope, width) for block in document.findings]
    for lines in (document.names, [f"Warning: {warning}" for warning in document.warnings]):
        parts += ["\n".join(paragraph(line, width, "  ") for line in lines)] * bool(lines)
    return "\n\n".join(parts) + "\n"


def markdown_opening(document: Document) -> str:
    """Render the title, the findings and the warnings as Markdown."""
    parts = [f"# {_escape(document.title)}", "## Findings", *_markdown_findings(document.findings)]
    return "\n\n".join(parts + ["## Warnings", _bullets(document.warnings)] * bool(document.warnings))


def _markdown(document: Document) -> str:
    """Render the full report without its figures, as GitHub-flavoured Markdown."""
    parts = [markdown_opening(document), *["## Formulas"] * bool(document.formulas)]
    for shown in document.formulas:
        parts += [_escape(shown.caption), f"```math\n{shown.latex}\n```"]
    for section, tables in document.tables().items():
        parts += [f"## {section}", *map(_markdown_table, tables)]
    if document.findings_by_rung:
        parts += ["## Findings by rung", *_markdown_findings(document.findings_by_rung)]
    return "\n\n".join([*parts, "## Methods", _escape(document.methods)]) + "\n"


def _markdown_findings(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        yield from [f"### {_escape(block.title)}"] * (len(blocks) > 1)
        yield from map(_escape, block.remarks)
        for found in block.statements:
            yield f"**{_inline(found.name)}: {_inline(found.headline)}.** {_inline(found.result)}".rstrip()
            yield from [_bullets(found.reasons)] * bool(found.reasons)
            yield from [f"Next:\n\n    {printable(found.next)}"] if found.next else []
        yield _escape(block.scope)


def _markdown_table(found: Table) -> str:
    rule = [":--" if column < found.labels else "--:" for column in range(len(found.header))]
    header, *body = (list(map(_markdown_entry, row)) for row in (found.header, *found.rows))
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
    summary = [_bullets(found.summary)] * bool(found.summary)
    return "\n\n".join([f"### {_escape(found.title)}", grid, *summary, *map(_escape, found.notes)])


def _markdown_entry(entry: str) -> str:
    if isinstance(entry, Score):
        mean = f"**{_inline(entry.mean)}**" if entry.is_bold else _inline(entry.mean)
        return f"{mean}{_inline(entry.spread)} {entry.finding}".strip()
    return f"**{_inline(entry)}**" if isinstance(entry, Strong) else _inline(entry)


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {_escape(item)}" for item in items)


def _escape(text: str) -> str:
    """Escape text that starts a line, where a leading sign or number could otherwise begin a Markdown list."""
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+=]))", r"\1\\", _inline(text))


def _inline(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text).strip()).translate(_ENTITIES)


def _page(document: Document) -> str:
    """Render the full report as one HTML page, with no scripts and no network requests."""
    tables, figures = document.tables(), document.figures
    sections = [(name, figures.get(name, []), tables.get(name, [])) for name in SECTIONS if name in tables | figures]
    page = _templates().get_template("page.html")
    return page.render(document=document, colours=document.colours, sections=sections, svg=_svg)


def notebook(document: Document) -> str:
    """Render the short report as a fragment of HTML."""
    tables = [table for found in document.tables(BRIEF).values() for table in found]
    return _templates().get_template("notebook.html").render(document=document, tables=tables)


@cache
def _templates() -> "jinja2.Environment":
    """Load the HTML templates, which escape every value that is not marked as safe."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("actbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    for kind in (Strong, Score, Heading):
        environment.tests[kind.__name__.lower()] = lambda entry, kind=kind: isinstance(entry, kind)
    return environment


def _svg(chart: Chart) -> str:
    """Render a chart as inline SVG that scales with its container.

    Group IDs and style sheets are removed, because they would clash between the charts of one page.
    """
    from markupsafe import Markup, escape

    from actbench.report.drawing import draw

    image = draw(chart, "svg", live_text=True).decode()
    box = re.findall(r'viewBox="[^"]*"', image)[0]
    body = re.sub(r'(?<=<g) id="[^"]*"|<style.*?</style>', "", image.partition("</metadata>")[2], flags=re.DOTALL)
    body = re.sub(r"\s*\n\s*", " ", body)
    return Markup(f'<svg {box} role="img" aria-label="{escape(chart.title)}">{body}')
