"""The text that `status`, `list` and `search` print."""

import json
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from actbench.analysis.cells import StageRun, finished
from actbench.analysis.scores import grouped
from actbench.analysis.state import STATUSES, StudyState
from actbench.records import Study
from actbench.records.search import Removal, Search, StrategyResult
from actbench.report import numbers
from actbench.report.table import Table, as_text, headed, paragraph
from actbench.store import StudyFolder
from actbench.store.curves import CurveLog
from actbench.store.suite import SuiteFolder

_MOST_LISTED, _MOST_IN_PROGRESS = 5, 20


def status(study: Study, width: int = 80) -> str:
    """Count a study's runs, list what is wrong with any, and show their current scores. None is a test score."""
    state = StudyState(study)
    scores = [table for table in (_finished_scores(state), _in_progress(state)) if table.rows]
    return "\n\n".join(as_text(table, width) for table in (_counts(state), *scores)) + "\n"


def folder_status(path: Path, width: int) -> str:
    """Show how far a study has come, or each task of a suite with the reason why it failed, if it did."""
    if not (folder := SuiteFolder(path)).exists():
        return status(StudyFolder(path).read(), width)
    (suite, studies), texts = folder.read(), {}
    for name in suite.tasks:
        parts = [paragraph(f"Failed: {suite.failures[name]}", width, "  ")] if name in suite.failures else []
        texts[name] = "\n\n".join(parts + ([status(studies[name], width)] if name in studies else []))
    return headed(texts) + "\n"


def _counts(state: StudyState) -> Table:
    study, found, manifest = state.study, state.progress, state.study.manifest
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
        *(
            f"An earlier version of actbench {fault}. `actbench run` trains the runs that this affects again."
            for fault in dict.fromkeys(arm.fault for arm in manifest.arms if arm.fault)
        ),
        *problems[:_MOST_LISTED],
        *([f"... and {len(problems) - _MOST_LISTED:,} more."] if len(problems) > _MOST_LISTED else []),
    ]
    title = f"{manifest.data.source}: {'complete' if found.complete else 'incomplete'}"
    return Table(title, ["stage", *STATUSES], rows, notes)


def _finished_scores(state: StudyState) -> Table:
    """Tabulate each arm's validation score over the runs that have finished, by stage."""
    study, metric = state.study, state.study.manifest.metric
    best = max if study.manifest.metric_definition.higher_is_better else min
    headers = {"swap": "swap", "tune": "best tuning run", "tuned": "tuned"}
    stages = [stage for stage in headers if stage in state.progress.stages]

    def entry(runs: Sequence[StageRun], stage: str) -> str:
        # The runs of the selected trial tuned the arm too, though those that are reported have left that stage.
        tuning = state.tunings[runs[0].arm.group_key].runs
        own = [run for run in (tuning if stage == "tune" else runs) if run.arm is runs[0].arm and run.stage == stage]
        records = filter(None, (finished(study, run.id) for run in own))
        scores = [record.val.metrics[metric] for record in records if record.val]
        if not scores:
            return numbers.MISSING
        return f"{numbers.figure((best if stage == 'tune' else fmean)(scores), 4)} ({len(scores):,})"

    rows = [
        [_arm_name(state, runs[0]), *(entry(runs, stage) for stage in stages)]
        for runs in grouped(state.runs, lambda run: id(run.arm)).values()
        if any((record := finished(study, run.id)) and record.val for run in runs)
    ]
    note = "A score is the mean of the finished runs, or the best one in tuning, with their number. It is no finding."
    title = f"Validation {numbers.metric_name(metric)} so far"
    return Table(title, ["arm", *map(headers.__getitem__, stages)], rows, [note])


def _in_progress(state: StudyState) -> Table:
    """Tabulate the latest evaluation of each run that has begun and not ended, the most recent first."""
    study, metric, latest = state.study, state.study.manifest.metric, []
    for run in {run.id: run for run in reversed(state.runs)}.values() if study.folder else ():
        log = CurveLog(StudyFolder(study.folder or ""), run.id)
        if not finished(study, run.id) and log.is_in_progress() and (logged := log.read()):
            latest.append((logged.times[-1] or logged.began, run, logged.curves))
    rows = [
        [
            _arm_name(state, run),
            run.stage,
            numbers.setting(run.trial.learning_rate),
            str(run.seed),
            f"{curves.step[-1]:,} of {run.arm.steps:,}",
            numbers.figure(curves.train_loss[-1], 4),
            numbers.figure(curves.val[metric][-1] if metric in curves.val else None, 4),
            numbers.duration(max(time.time() - moment, 0)),
        ]
        for moment, run, curves in sorted(latest, key=lambda found: -found[0])[:_MOST_IN_PROGRESS]
    ]
    header = ["arm", "stage", "rate", "seed", "step", "train loss", f"val {numbers.metric_name(metric)}", "age"]
    more = [f"... and {len(latest) - len(rows):,} more."] * (len(latest) > len(rows))
    return Table("Unfinished runs, at their latest evaluation", header, rows, more, labels=2)


def _arm_name(state: StudyState, run: StageRun) -> str:
    return run.arm.label if len(state.tunings) > 1 else run.arm.name


def _last_line(error: str | None) -> str:
    return (error or "no message").strip().rpartition("\n")[2]


Names = Mapping[str, Mapping[str, str]]
"""Maps each kind, such as activations or models, to its names and their one-line descriptions."""


def names_json(names: Names) -> str:
    return json.dumps(names, indent=2)


def names_text(names: Names, width: int) -> str:
    sections = []
    for kind, entries in names.items():
        if not entries:
            continue
        column = max(map(len, entries)) + 4
        lines = [paragraph(f"  {name}".ljust(column) + about, width, " " * column) for name, about in entries.items()]
        sections.append("\n".join([kind.capitalize(), *lines]))
    return "\n\n".join(sections)


_REMOVALS: dict[Removal, str] = {
    "fault": "failed the checker",
    "affine": "affine",
    "baseline": "a baseline",
    "repeat": "already tried",
}


def search_text(found: Search, config: Path, width: int) -> str:
    """Describe a search, and give the command that judges its finalists with the study in `config`."""
    cost, metric = found.cost, f"validation {numbers.metric_name(found.metric)}"
    effort = (
        f"Tried {numbers.count(cost.candidates, 'candidate')} in {numbers.count(cost.runs, 'run')} and "
        f"{cost.seconds / 60:.1f} minutes, which is {60 * cost.candidates / max(cost.seconds, 0.1):.1f} a minute. "
        f"Screening took {found.screening_seconds:.0f} s, and compiling {found.compile_seconds:.0f} s."
    )
    caveat = (
        "These scores chose the finalists, so they flatter them and are no verdict. "
        "For one, run the study that pits them against the baselines on fresh seeds:"
    )
    finalists = [
        f"{one.name} ({numbers.figure(one.candidate.scores[-1], 4)}): {one.candidate.formula}"
        for one in found.finalists
    ]
    parts = [
        as_text(_strategies(found, metric), width),
        "\n".join(paragraph(line, width, "  ") for line in [f"Finalists, with their {metric}", *finalists]),
        *(paragraph(f"Warning: {warning}", width, "  ") for warning in found.warnings),
        paragraph(effort, width),
        paragraph(caveat, width),
        "    " + shlex.join(["actbench", "run", str(config), "--out", str(config.with_suffix("")), "--test"]),
    ]
    return "\n\n".join(parts)


def _strategies(found: Search, metric: str) -> Table:
    columns = [_column(found, tried) for tried in found.strands]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    header = ["", *(tried.strategy for tried in found.strands)]
    return Table(f"Search in {found.model} on {found.source}, by {metric}", header, rows)


def _column(found: Search, tried: StrategyResult) -> dict[str, str]:
    removed = sum(tried.removed.values())
    column = {
        "proposed": f"{tried.proposed:,}",
        "removed by screening": f"{removed:,} ({removed / tried.proposed:.0%})",
        **{f"- {label}": f"{tried.removed.get(reason, 0):,}" for reason, label in _REMOVALS.items()},
        "training runs": f"{tried.runs:,}",
        "training steps": f"{tried.steps:,}",
    }
    for index, rung in enumerate(found.rungs):
        scores = [candidate.scores[index] for candidate in tried.candidates if len(candidate.scores) > index]
        best, median = (numbers.figure(score, 4) for score in tried.standing(index, found.metric_is_gain))
        column[f"rung {index + 1}: {rung.steps:,} steps, {numbers.count(len(rung.seeds), 'seed')}"] = f"{len(scores):,}"
        column[f"- best and median at rung {index + 1}"] = f"{best}, {median}"
    return column
