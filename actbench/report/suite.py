"""A suite's report: the main table, with what a reader must know about its tasks. Each task has its own report too."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from actbench.analysis import across
from actbench.analysis.cautions import ASKED_BEFORE
from actbench.config.suite import folder_name
from actbench.report import formats, overall
from actbench.report.document import DATA, Document
from actbench.report.export import Export, File, files_of
from actbench.report.figure_options import FigureOptions
from actbench.report.figures import Figure
from actbench.report.frames import Frames
from actbench.report.privacy import Redactor
from actbench.report.rows import Row
from actbench.report.shown import as_html
from actbench.report.table import listing, paragraph, printable
from actbench.store.suite import StoredSuite, Suite


class SuiteDocument:
    """The report of a suite, in parts that are computed on first use."""

    def __init__(self, stored: StoredSuite) -> None:
        self._suite = stored.suite
        self.tasks = {name: Document(study) for name, study in stored.studies.items()}
        for document in self.tasks.values():
            document.styled_with = [each.results for each in self.tasks.values()]

    @cached_property
    def main(self) -> across.Pooled:
        tasks = self.tasks
        found = {n: tasks[n].results if n in tasks else "its folder cannot be read" for n in self._suite.tasks}
        return across.of_suite(found, self._suite.about.absent, self._suite.is_changed_since_look)

    @property
    def notes(self) -> list[str]:
        """What belongs with the table wherever it goes, a paper included."""
        suite, notes = self._suite, list(self._suite.about.notes)
        if suite.is_changed_since_look:
            notes.append(f"At the first look at a test set, the suite's tasks were {listing(suite.first_tested)}.")
        if suite.dropped:
            notes.append(f"Taken out of the suite after training, and so not shown: {listing(suite.dropped)}.")
        states = [state for document in self.tasks.values() if (state := document.results.state)]
        looks = [(state.study.look_count, len(look.elsewhere)) for state in states if (look := state.shown_look)]
        if sum(most := max(looks, key=sum, default=(0, 0))) > 1:
            notes.append(
                f"A task's test set has had up to {sum(most)} looks, with this one"
                + f". The findings are not corrected for the {most[1]} in this user's other folders" * bool(most[1])
                + "."
            )
        return notes

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Why tasks failed, and then the tasks' own warnings. One that several tasks share is given once."""
        tasks_with: dict[str, list[str]] = {}
        for name, document in self.tasks.items():
            for warning in document.warnings:
                if not warning.startswith(ASKED_BEFORE):  # One of the notes counts those looks for all tasks.
                    tasks_with.setdefault(warning, []).append(name)
        failures = (f"The work on {name} failed: {reason}" for name, reason in self._suite.failures.items())
        return *failures, *(f"In {listing(names)}: {warning}" for warning, names in tasks_with.items())

    @cached_property
    def figures(self) -> dict[str, list[Figure]]:
        """The tasks' figures by section, each with its task before its subject."""
        found: dict[str, list[Figure]] = {}
        for name, document in self.tasks.items():
            for section, own in document.figures.items():
                found.setdefault(section, []).extend(replace(f, subject=f"{name}: {f.subject}") for f in own)
        return found

    def data(self, kind: str) -> list[Row]:
        """Return the rows of the main table, or all tasks' rows of another kind."""
        if kind == "overall":
            return list(overall.rows(self.main))
        return [{"task": name, **row} for name, document in self.tasks.items() for row in document.data(kind)]

    def render(self, format: str, width: int = 80) -> str:
        """Render the report in one of `report.FORMATS`. `width` is the number of columns that text may take."""
        if format == "json":
            return formats.as_json(self._summary())
        title = self._suite.about.title or f"Activations on {listing(self._suite.tasks)}"
        warnings = [f"Warning: {warning}" for warning in self.warnings] if format != "latex" else []
        links = {name: f"{folder_name(name)}/report.{format}" for name in self.tasks}
        if format != "text":
            return formats.render_overall(self.main, format, width, title, links, [*self.notes, *warnings])
        lines = [paragraph(warning, width, "  ") for warning in warnings]
        parts = [formats.render_overall(self.main, format, width, title, notes=self.notes).rstrip("\n")]
        return "\n\n".join(parts + ["\n".join(block) for block in (lines, list(self._next())) if block]) + "\n"

    def _summary(self) -> Row:
        """Return what the JSON report holds.

        Fields:
            table, standings: The main table, whose other fields are here too.
            tasks: Each task's own report by name, or null if its folder cannot be read.
            complete: Whether every run of every task has finished.
            failures, dropped: Why some tasks failed, and the tasks that were taken out of the suite after training.
            notes, warnings: The notes under the main table, and the warnings of all tasks.
        """
        suite, reports = self._suite, {name: document.summary() for name, document in self.tasks.items()}
        return {
            **overall.summary(self.main),
            "complete": len(reports) == len(suite.tasks) and all(own["complete"] for own in reports.values()),
            "tasks": {name: reports.get(name) for name in suite.tasks},
            "failures": suite.failures,
            "dropped": suite.dropped,
            "notes": self.notes,
            "warnings": self.warnings,
        }

    def _next(self) -> Iterator[str]:
        """Yield the commands that the tasks' reports suggest. Where all would look or all would go on, one does.

        A second look at one task would make the table exploratory, so only that task's own report offers it.
        """
        unfinished = [own for own in self.tasks.values() if not own.results.table.is_complete]
        ahead = unfinished or [own for own in self.tasks.values() if own.results.split == "val"]
        blocks = (block for document in ahead for block in document.findings)
        lines = dict.fromkeys(statement.next for block in blocks for statement in block.statements)
        commands = [shlex.split(line) for line in lines if line]
        commands = [words for words in commands if words[1] != "test"] or commands  # A look waits for all tasks.
        if commands[1:] and len({(name, *rest) for _, name, _, *rest in commands}) == 1 and "--set" not in commands[0]:
            program, name, folder, *rest = commands[0]
            commands = [[program, name, os.path.dirname(folder) or ".", *rest]]  # noqa: PTH120 (It keeps a "./".)
        yield from (f"  Next: {printable(shlex.join(words))}" for words in commands)


class SuiteFrames(Frames):
    """A suite's report in Python. Its DataFrames have the rows of all tasks, and a `task` column."""

    def __init__(self, stored: StoredSuite, export_to: Path) -> None:
        self._stored, self._export_to = stored, export_to

    @cached_property
    def _document(self) -> SuiteDocument:  # type: ignore[override]
        return SuiteDocument(self._stored)

    def report(self, format: str = "text", width: int = 80) -> str:
        """Return the main table as a report.

        Args:
            format: text, md, csv, json, latex or html. JSON also has each task's own report.
            width: The number of columns that text may take.
        """
        return self._document.render(format, width)

    def _paper(self, keep_names: bool, options: FigureOptions) -> Export:
        redactor = Redactor(keep_names)
        studies = {name: redactor.study(study) for name, study in self._stored.studies.items()}
        document = SuiteDocument(StoredSuite(public(self._stored.suite, redactor), studies))
        return Export("export", _paper(document, options), redactor)

    def _repr_html_(self) -> str:
        return as_html(self.report(width=110))


def public(suite: Suite, redactor: Redactor) -> Suite:
    """Return the list of tasks as others may see it. The message of a failure may hold paths, so it is withheld."""
    absent = {task: redactor.by_spelling(reasons) for task, reasons in suite.about.absent.items()}
    about = suite.about.model_copy(update={"absent": absent})
    return suite.model_copy(
        update={"failures": dict.fromkeys(suite.failures, "its error is withheld."), "about": about}
    )


def _paper(document: SuiteDocument, options: FigureOptions) -> Iterator[File]:
    """Yield the suite's report in each format and all tasks' rows, and then each task's own export in its folder."""
    for format in ("html", "md", "json", "csv", "latex"):
        yield f"report.{'tex' if format == 'latex' else format}", document.render(format).encode()
    for kind in DATA:
        if rows := document.data(kind):
            yield f"data/{kind}.csv", formats.as_csv(rows).encode()
    for task, own in document.tasks.items():
        yield from ((f"{folder_name(task)}/{name}", content) for name, content in files_of(own, options))
