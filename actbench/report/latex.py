"""LaTeX: a report's findings, methods and main tables as a fragment for `\\input`, and the escaping of text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from actbench.records import digest
from actbench.report.document import PAPER, Document
from actbench.report.table import Heading, Score, Strong, Table, printable

_PREAMBLE = r"""% Needs \usepackage{booktabs}. A wide table is set smaller, and with graphicx it is then scaled to fit.
\providecommand{\actbenchfit}[1]{\sbox0{#1}\ifdim\wd0>\linewidth\sbox0{\scriptsize#1}\fi
  \ifdim\wd0>\linewidth\ifdefined\resizebox
  \resizebox{\linewidth}{!}{\usebox0}\else\makebox[\linewidth]{\usebox0}\fi\else\usebox0\fi}"""
_ROWS_PER_PAGE, _FLOATS_PER_FLUSH, _LONGEST_NAME, _HEADING_WIDTH = 30, 16, 20, 8
_SYMBOLS = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"$<$",
    ">": r"$>$",
    "|": r"$|$",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "†": r"$^\dagger$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def render(document: Document) -> str:
    found = list(_labelled(table for tables in document.tables(PAPER).values() for table in tables))
    # LaTeX can queue only a limited number of floats, so flush them regularly.
    found = [text + "\n\\clearpage" * (index % _FLOATS_PER_FLUSH == 0) for index, text in enumerate(found, 1)]
    paragraphs = {
        "Findings": [text for block in document.findings for text in block.paragraphs],
        "Methods": [document.methods],
        "Warnings": [" ".join(document.warnings)] if document.warnings else [],
    }
    # Names such as mlp(width=100, depth=2) do not hyphenate, and would run into the margin.
    prose = [
        f"\\paragraph{{{name}.}} " + "\n\n".join(f"{{\\sloppy {escape(text)}\\par}}" for text in texts)
        for name, texts in paragraphs.items()
        if texts
    ]
    for index, shown in enumerate(document.formulas):
        prose.append("\\paragraph{Formulas.} " * (index == 0) + f"{escape(shown.caption)}:\n\\[ {shown.latex} \\]")
    return "\n\n".join([_PREAMBLE, *prose, *found]) + "\n"


def render_table(*tables: Table) -> str:
    """Render one table, or a few, as a file of its own."""
    return "\n\n".join([_PREAMBLE, *_labelled(tables)]) + "\n"


def _labelled(tables: Iterable[Table]) -> Iterator[str]:
    """Yield the floats of these tables. The main one's label is `tab:actbench-main`, and others follow titles."""
    seen: Counter[str] = Counter()
    for table in tables:
        name = "main" if table.is_main else re.sub("[^a-z0-9]+", "-", table.title.lower()).strip("-")
        seen[name := name or digest(table.title)] += 1
        yield from _floats(table, f"tab:actbench-{name}" + f"-{seen[name]}" * (seen[name] > 1))


def _floats(table: Table, label: str) -> Iterator[str]:
    """Yield one `table` environment for each page of rows."""
    columns = "l" * table.labels + ("c" if table.is_main else "r") * (len(table.header) - table.labels)
    header = [escape(name) if index < table.labels else _heading(name) for index, name in enumerate(table.header)]
    environment, placement, gap = ("table*", "tp", 3) if table.is_main else ("table", "htbp", 4)
    notes = [" ".join(table.summary), " ".join([table.marks, *table.notes])] if table.is_main else table.notes
    for start in range(0, len(table.rows) or table.is_main, _ROWS_PER_PAGE):
        rows, is_last = table.rows[start : start + _ROWS_PER_PAGE], start + _ROWS_PER_PAGE >= len(table.rows)
        yield "\n".join(
            [
                f"\\begin{{{environment}}}[{placement}]",
                f"\\caption{{{escape(table.title)}{' (continued)' if start else ''}.}}",
                *[f"\\label{{{label}}}"] * (not start),
                f"\\centering\\footnotesize\\setlength{{\\tabcolsep}}{{{gap}pt}}\\smallskip",
                f"\\actbenchfit{{\\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
                r"\toprule",
                _row(header),
                r"\midrule",
                *(_row([_entry(entry, index < table.labels) for index, entry in enumerate(row)]) for row in rows),
                r"\bottomrule",
                r"\end{tabular}}",
                r"\par\smallskip\raggedright",
                *(escape(note.strip()) + r"\par" + r"\smallskip" * table.is_main for note in notes if note and is_last),
                f"\\end{{{environment}}}",
            ]
        )


def _heading(name: str) -> str:
    if isinstance(name, Heading):
        lines = map(escape, name.lines(_HEADING_WIDTH))
        return r"\begin{tabular}[b]{@{}c@{}}" + r"\\".join(lines) + r"\end{tabular}"
    return "\\shortstack[r]{" + r"\\".join(map(escape, name.split(" ", 1))) + "}" if " " in name else escape(name)


def escape(text: str) -> str:
    """Escape text as ASCII that pdfLaTeX can typeset without packages. Unsupported characters show their code point."""
    escaped = "".join(map(_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"(?<![^ (=])-(?=\d)", "$-$", escaped)


def _character(char: str) -> str:
    if char in _SYMBOLS or char.isascii():
        return _SYMBOLS.get(char, char)
    base, *marks = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    greek = re.fullmatch(r"GREEK SMALL LETTER ([A-Z]+)", unicodedata.name(char, ""))
    if greek and ord(char) <= 0x3C9 and greek[1] != "OMICRON":
        return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"
    return f"{{[U+{ord(char):04X}]}}"


def _entry(entry: str, is_name: bool) -> str:
    if isinstance(entry, Score):
        # A bold digit is wider than a plain one, so the mean takes the plain one's room and the columns stay aligned.
        mean = escape(entry.mean)
        mean = rf"\hphantom{{{mean}}}\llap{{\textbf{{{mean}}}}}" if entry.is_bold else mean
        return rf"{mean}{{\tiny {escape(entry.spread)}}}\makebox[0.95em][l]{{\raisebox{{0.6ex}}{{\tiny {entry.mark}}}}}"
    text = f"\\textbf{{{escape(entry)}}}" if isinstance(entry, Strong) else escape(entry)
    if is_name and len(entry) > _LONGEST_NAME:
        return r"\parbox[t]{9em}{\raggedright\hangindent1em " + text.replace("(", r"(\allowbreak{}") + r"\strut}"
    return text


def _row(entries: Sequence[str]) -> str:
    return " & ".join(entries) + r" \\"
