"""What `actbench status` prints."""

from actbench.analysis.course import STATUSES, Course, progress
from actbench.records import Study
from actbench.report.table import Table
from actbench.report.terminal import table

_MOST_LISTED = 5


def status(study: Study, width: int = 80) -> str:
    found, manifest = progress(Course(study)), study.manifest
    stages = [stage for stage in ("swap", "tune", "tuned") if stage in found.stages]
    rows = [[stage, *(f"{found.stages[stage][name]:,}" for name in STATUSES)] for stage in stages]
    tested = f"{found.tested:,} of {found.tested + found.untested:,} runs scored"
    if not found.tested + found.untested:
        tested = "not run on this config" if manifest.data.test_fingerprint else "there is no test split"
    problems = [f"Crashed: {run.id}: {_last_line(run.error)}" for run in study.runs.values() if run.status == "crashed"]
    problems += [f"Damaged: {file}" for file in study.damaged]
    notes = [
        f"Profile: {found.profiled} of {len(manifest.arms)} arms measured.",
        f"Test: {tested}. Looks at the test set: {study.look_count}.",
        *([f"Missing from the ledger: {study.missing_looks} of them, or more."] if study.missing_looks else []),
        *problems[:_MOST_LISTED],
        *([f"... and {len(problems) - _MOST_LISTED:,} more."] if len(problems) > _MOST_LISTED else []),
    ]
    title = f"{manifest.data.source}: {'complete' if found.complete else 'incomplete'}"
    return table(Table(title, ["stage", *STATUSES], rows, notes), width) + "\n"


def _last_line(error: str | None) -> str:
    return (error or "no message").strip().rpartition("\n")[2]
