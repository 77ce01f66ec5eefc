"""The result of `check` as text."""

from typing import get_args

from actbench.records.lab import CheckReport, Level
from actbench.report import terminal
from actbench.report.commands.lab import number
from actbench.report.table import Table

_LEVELS = get_args(Level)


def check_text(report: CheckReport, width: int) -> str:
    levels = [finding.level for finding in report.findings]
    counts = [f"{n} {level}{'s' * (n > 1)}" for level in _LEVELS[:2] if (n := levels.count(level))]
    verdict = f"{report.label} {'passes' if report.passed else 'FAILS'}" + f": {', '.join(counts)}" * bool(counts)
    results = [[name, _result({f.level for f in report.findings if f.check == name})] for name in report.checks]
    parts = [terminal.table(Table(f"Checks of {report.label}", ["check", "result"], results, labels=2), width)]
    if report.accuracy:
        rows = [[a.dtype, number(a.value, 2), number(a.slope, 2), number(a.tolerance)] for a in report.accuracy]
        header = ["type", "value", "slope", "allowed"]
        parts.append(terminal.table(Table("Largest relative error against float64", header, rows), width))
    for finding in sorted(report.findings, key=lambda finding: _LEVELS.index(finding.level)):
        parts.append(terminal.paragraph(f"{finding.level}: {finding.what}. {finding.cause}", width, "  "))
    return "\n\n".join([*parts, terminal.paragraph(f"{verdict}. {report.scope}", width)])


def _result(levels: set[str]) -> str:
    return "FAULT" if "fault" in levels else "warning" if "warning" in levels else "ok"
