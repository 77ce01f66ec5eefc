"""A copy of a finished study or suite that is fit to commit or to attach to a paper."""

from pathlib import Path

from actbench.analysis.jackknife import by_passage
from actbench.analysis.state import StudyState
from actbench.errors import InputError
from actbench.report import numbers, render
from actbench.report.privacy import Redactor, legend
from actbench.report.suite import SuiteDocument, public
from actbench.store import StudyFolder, writing_to
from actbench.store.suite import SuiteFolder
from actbench.store.written import write_keeping_edits


def publish(source: Path, out: Path, keep_names: bool = False) -> str:
    """Copy a study or a suite, and return a message for the user. The copy has the whole ledger and the same findings.

    No file is copied as it is: each record goes through a `Redactor`, which takes `keep_names`.
    """
    redactor, suite, copy = Redactor(keep_names), SuiteFolder(source), SuiteFolder(out)
    tasks = suite.suite().tasks if suite.exists() else ()
    places = [(suite.task(name), copy.task(name)) for name in tasks] or [(StudyFolder(source), StudyFolder(out))]
    for folder, _ in places:
        if not StudyState(study := folder.read()).progress.complete or study.damaged:
            raise InputError(
                f"{folder.path} is incomplete, as `actbench status` shows. Run its config to the end first."
            )
    if copy.path.exists() and (copy.path.is_file() or any(copy.path.iterdir())):
        raise InputError(f"{out} is not empty. Delete it, or choose another folder.")
    runs = sum(_copy(folder, place, redactor) for folder, place in places)
    if tasks:
        copy.write(public(suite.suite(), redactor))
        with writing_to(copy.path):
            write_keeping_edits(copy.path, {"report.md": SuiteDocument(copy.read()).render("md").encode()})
    return f"Wrote {numbers.count(runs, 'run')} to {out}\n{legend(redactor)}"


def _copy(folder: StudyFolder, copy: StudyFolder, redactor: Redactor) -> int:
    """Write the public copy of one study, and return its number of runs."""
    study = redactor.study(folder.read())
    records = [run for name in sorted(folder.run_ids()) if (run := folder.run(name)) and run.status != "crashed"]
    for record in records:
        copy.write_run(redactor.inner(record))
    for (fingerprint, run_id), test in study.tests.items():
        examples = study.test_examples(fingerprint, run_id)
        if examples and study.manifest.data.task == "language" and "count" in examples and "block" not in examples:
            examples = by_passage(examples)
        copy.write_test(fingerprint, run_id, test, examples or {})
    if study.profile:
        copy.write_profile(study.profile)
    if study.forecast:
        copy.write_forecast(study.forecast)
    folder.copy_design(copy, study.manifest, redactor.inner)  # This is last, so that half a copy is no study.
    with writing_to(copy.path):
        write_keeping_edits(copy.path, {"report.md": render(copy.read(), "md").encode()})
    return len(records)
