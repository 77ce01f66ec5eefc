"""What can be done to a study or a suite, for Python and for the command line. It tells the two apart."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actbench import studies, suites
from actbench.cards import parse_cards
from actbench.config import Config
from actbench.config.loading import Source, load_configs
from actbench.config.suite import for_each_task
from actbench.errors import InputError, LookRefused, RunsCrashed
from actbench.records import Manifest
from actbench.records.study import Outlook
from actbench.report.export import write_export
from actbench.report.frames import Frames
from actbench.store import StudyFolder
from actbench.store.suite import SuiteFolder
from actbench.studies import Location, Results
from actbench.study.backlog import Backlog, backlog
from actbench.study.progress import Progress
from actbench.suites import SuiteResults

if TYPE_CHECKING:
    import pandas as pd


def load(out: Location) -> Results | SuiteResults:
    """Open a study or a suite, which may be unfinished, read-only or of an earlier release. Nothing is written.

    Args:
        out: The folder of the study or the suite.
    """
    return SuiteResults(suite) if (suite := SuiteFolder(out)).exists() else Results(StudyFolder(out))


def run(
    config: Source,
    out: Location,
    test: bool = False,
    *,
    executor: str = "local",
    overrides: Iterable[str] = (),
    progress: Progress | None = None,
) -> Results | SuiteResults:
    """Run a study or a suite in the folder `out`, reusing every run that is there.

    Args:
        config: What `default_config` returned, a dictionary of those by task name for a suite, a config file, or the
            folder of a study or a suite, which stands for its latest config.
        out: The folder for the results. It is made if it does not exist.
        test: Whether to look at the test set too. The folder's ledger counts the look.
        executor: `local`, `ray` or `slurm`. The last two ask for what the config's `cluster` keys say.
        overrides: Changes of the form `KEY=VALUE`, or `TASK:KEY=VALUE` for one task of a suite, as `--set` takes them.
        progress: Receives the main settings, an estimate of the time, the stages, the counts of runs and warnings.

    Returns:
        The study's tables and trained models. For a suite, its main table, with each task's results under `tasks`.
    """
    from actbench.executors import driving

    with driving(executor):
        loaded = configs(config, overrides, out)
        if not isinstance(loaded, Config):
            return suites.run(loaded, out, test, executor, progress)
        with _updating_suite(folder := StudyFolder(out)):
            return studies.run(loaded, folder, test, executor, progress or Progress())


def judge(
    frame: "pd.DataFrame | Location",
    baselines: str | Iterable[str],
    margin: float | str,
    higher_is_better: bool | None = None,
    *,
    alpha: float = 0.05,
    max_time_ratio: float | None = None,
    diverged: float | None = None,
    settle_at: Iterable[int] = (),
    columns: Mapping[str, str | None] | None = None,
    where: Mapping[str, object] | None = None,
    without: Mapping[str, object] | None = None,
    select_on: str | None = None,
    over: str | Iterable[str] = (),
    select_by: str | None = None,
    ignore: str | Iterable[str] = (),
    keep_latest: bool = False,
    diverged_state: str | Iterable[str] = (),
    missing_at_random: bool = False,
    unequal_budgets: bool = False,
    delimiter: str | None = None,
    decimal: str = ".",
    encoding: str = "utf-8",
) -> Frames:
    """Give a study's verdicts for scores that were trained elsewhere, in a DataFrame or a file. It loads no JAX.

    Args:
        frame: One row for each run. The columns are `activation`, `seed` and `score`, and optionally `model`,
            `dataset`, `rung`, `flops` (of a whole run), `steps`, `params`, `step_seconds`, `state` and `diverged`. An
            export of W&B, MLflow or Optuna is read as it comes.
        baselines: The activations that the others must beat.
        margin: The smallest difference that matters, in the units of the scores or as a percentage such as "1%".
        higher_is_better: Required. False for a loss or an error.
        alpha: The significance level.
        max_time_ratio: A limit on `step_seconds`, against each baseline.
        diverged: The score of a run that has no finite one. Without it, such a run is refused.
        settle_at: The counts of a sequential design, with the cap last.
        columns: The table's own name for any of the usual columns, as in `{"score": "val/loss"}`.
        where: Keeps only the rows in which each of these columns has this value, or one of these values.
        without: Leaves out the rows in which any of these columns has this value, or one of these values.
        select_on: A validation column, whose mean over seeds chooses each arm's setting.
        over: The columns that tell those settings apart.
        select_by: "lowest" or "highest". By default the validation column's name and values say which is best.
        ignore: Columns that vary between runs and change no result.
        keep_latest: Of the runs that repeat a seed, judges the one that started last. Without it they are refused.
        diverged_state: The states, such as "FAIL", whose runs diverged.
        missing_at_random: Says that the seeds which an arm lacks were never run, or were lost whatever their scores.
        unequal_budgets: Says that the runs are meant to differ in steps, FLOPs or parameters.
        delimiter: The character between the cells of a CSV file. It is found by default.
        decimal: The decimal mark of numbers that are text.
        encoding: A file's encoding.
    """
    from actbench.judging import judged

    rules = {"margin": margin, "alpha": alpha, "max_time_ratio": max_time_ratio, "settle_at": list(settle_at)}
    reading = {"delimiter": delimiter, "decimal": decimal, "encoding": encoding}
    table = judged(
        frame,
        baselines,
        higher_is_better,
        diverged,
        rules,
        reading,
        columns=columns,
        where=where,
        without=without,
        select_on=select_on,
        over=over,
        select_by=select_by,
        ignore=ignore,
        keep_latest=keep_latest,
        diverged_state=diverged_state,
        missing_at_random=missing_at_random,
        unequal_budgets=unequal_budgets,
    )
    return Frames(table)


def plan(config: Source, out: Location, overrides: Iterable[str] = ()) -> tuple[Manifest, Backlog]:
    """Return the manifest that `run` would write for one study, and the runs that it would train."""
    if not isinstance(loaded := configs(config, overrides, out), Config):
        raise InputError("this takes one study, and the config is a suite. actbench.plan takes either.")
    from actbench.study.plan import make_plan

    manifest = make_plan(loaded, folder := StudyFolder(out)).manifest
    return manifest, backlog(folder, manifest)


def outlook(
    config: Source, out: Location, overrides: Iterable[str] = (), on: str | None = None
) -> Outlook | dict[str, Outlook]:
    """Return what `run` would do here or on the cards that `on` names, for a study or for each task of a suite."""
    if on is not None:
        parse_cards(on)
    if isinstance(loaded := configs(config, overrides, out), Config):
        return studies.outlook(loaded, StudyFolder(out), on)
    suites.check(loaded, folder := SuiteFolder(out))
    return suites.in_turn(loaded, lambda task: studies.outlook(loaded[task], folder.task(task), on))


def data(config: Source, overrides: Iterable[str] = (), prepare: bool = False) -> dict[str, Any]:
    """Describe the data as `run` would read it. A suite has the description of each task's data under `tasks`."""
    if isinstance(loaded := configs(config, overrides), Config):
        return studies.data(loaded, prepare)
    return {"tasks": suites.in_turn(loaded, lambda task: studies.data(loaded[task], prepare))}


def profile(out: Location, progress: Progress | None = None, on: str | None = None) -> Results | SuiteResults:
    """Measure every arm's step time and peak memory afresh, or estimate them for the cards that `on` names."""
    if (suite := SuiteFolder(out)).exists():
        return suites.profile(suite, progress, on)
    with _updating_suite(folder := StudyFolder(out), is_finishing=False):
        return studies.profile(folder, progress or Progress(), on)


def look(out: Location, progress: Progress | None = None, executor: str = "local") -> Results | SuiteResults:
    """Score a finished study or suite on the test set. A sequential design trains further seeds as it needs them."""
    if (suite := SuiteFolder(out)).exists():
        return suites.look(suite, executor, progress)
    with _updating_suite(folder := StudyFolder(out)):
        return studies.look(folder, executor, progress or Progress())


def tensorboard(source: Location, out: Path, keep_names: bool = False) -> str:
    """Write TensorBoard's files into `out`, with a subfolder for each task of a suite. Returns a message."""
    from actbench.tracking.to_tensorboard import export

    if not (suite := SuiteFolder(source)).exists():
        return write_export(export(StudyFolder(source), keep_names), out)
    tasks = map(suite.task, suite.suite().tasks)
    return "".join(write_export(export(task, keep_names), out / task.path.name) for task in tasks)


def configs(source: Source, overrides: Iterable[str], out: Location | None = None) -> Config | dict[str, Config]:
    """Return the config of a study, or those of a suite by task, under the defaults of the folder `out`.

    A `source` that is a folder gives its latest config. No JAX is imported, so that a mistake shows at once.
    """
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        if not (suite := SuiteFolder(source)).exists():
            return studies.stored_config(StudyFolder(source)).overridden(overrides)
        return for_each_task(
            suite.suite().tasks, overrides, lambda task, own: studies.stored_config(suite.task(task)).overridden(own)
        )
    if out is None:
        return load_configs(source, overrides)
    study, suite = StudyFolder(out), SuiteFolder(out)
    return load_configs(source, overrides, lambda task: (study if task is None else suite.task(task)).defaults())


@contextlib.contextmanager
def _updating_suite(folder: StudyFolder, is_finishing: bool = True) -> Iterator[None]:
    """Keep a suite's report current when a command works on one of its tasks.

    `is_finishing` says that the task is complete if the command succeeds, so that an earlier failure no longer holds.
    """
    try:
        yield
    except (RunsCrashed, LookRefused):
        suites.update_around(folder, is_finished=False)
        raise
    suites.update_around(folder, is_finishing)
