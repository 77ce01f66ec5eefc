"""What can be done to a study, for Python and for the command line. JAX is imported only by what needs it."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actbench import report
from actbench.cards import parse_cards
from actbench.config import Config, load_config
from actbench.errors import LookRefused, RunsCrashed, local_path
from actbench.records import Manifest
from actbench.records.study import Outlook, Resolved
from actbench.report.advice import may_look, refuse_moved_defaults
from actbench.report.frames import Frames
from actbench.store import StudyFolder, writing_to
from actbench.study.backlog import Backlog, backlog
from actbench.study.progress import Progress
from actbench.tracking.driver import tracked

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from flax import nnx
    from ml_collections import ConfigDict

    from actbench.study.plan import Plan
    from actbench.study.stages import Machines
    from actbench.study.trained import Predictions

Location = str | os.PathLike[str]


class Results(Frames):
    """A study's tables, as DataFrames, and its trained models. `load` and `run` return it."""

    def __init__(self, folder: StudyFolder) -> None:
        self._folder = folder
        super().__init__(folder.read(), folder.path / "export")

    def model(self, run_id: str) -> "nnx.Module":
        """Return the selected weights of a run as a Flax module in evaluation mode.

        Args:
            run_id: The ID of a finished run of the swap or the tuned stage, as `runs.id` has it.

        Returns:
            A module that maps inputs of shape (batch, *in_shape), scaled as in training, to (batch, out_dim).
        """
        from actbench.study.trained import restore_model

        return restore_model(self._folder, self.study, run_id)

    def predictions(self, run_id: str, split: str = "val") -> "Predictions":
        """Return a run's outputs and the targets on a whole split. This needs the study's data and plugins.

        Args:
            run_id: The ID of a finished run of the swap or the tuned stage.
            split: `train`, `val` or, once the ledger has a look that scored the run, `test`.

        Returns:
            The `outputs` with shape (examples, outputs), and the `targets`, in the order of the split.
        """
        from actbench.study.trained import predictions

        return predictions(self._plan, self._folder, run_id, split)

    def to_torch(self, run_id: str) -> "dict[str, torch.nn.Module]":
        """Return a run's activations as PyTorch modules, with the parameters that it learned. This needs PyTorch.

        Args:
            run_id: The ID of a finished run of the swap or the tuned stage.

        Returns:
            One module for each site, by the site's name, such as `hidden/0`.
        """
        from actbench.torch_export.modules import modules_of_run

        return modules_of_run(self._folder, self.study, run_id)

    def save_pretrained(self, run_id: str, folder: Location, *, tokenizer: bool = True) -> None:
        """Write a trained `llama` as a folder that `transformers` loads and lm-eval scores.

        Args:
            run_id: The ID of a finished run of the swap or the tuned stage.
            folder: A new or empty folder.
            tokenizer: Whether to write the tokenizer too, which needs the study's data.
        """
        from actbench.torch_export.llama import save_pretrained

        plan = (lambda: self._plan) if tokenizer else None
        save_pretrained(self._folder, self.study, run_id, local_path(folder, "folder"), plan)

    @functools.cached_property
    def _plan(self) -> "Plan":
        """The study's plan. Planning loads the data, so it is done once for all runs."""
        from actbench.study.plan import reopen

        return reopen(self._folder)


def load(out: Location) -> Results:
    """Open the study folder `out`, which may be unfinished, read-only or of an earlier release. Nothing is written."""
    return Results(StudyFolder(out))


def run(
    config: "Location | ConfigDict",
    out: Location,
    test: bool = False,
    *,
    executor: str = "local",
    overrides: Iterable[str] = (),
    progress: Progress | None = None,
) -> Results:
    """Run a study in the folder `out`, reusing every run that is there.

    Args:
        config: What `default_config` returned, a config file, or a study folder, which stands for its latest config.
        out: The study folder. It is made if it does not exist.
        test: Whether to look at the test set too. The folder's ledger counts the look.
        executor: `local`, `ray` or `slurm`. The last two ask for what the config's `cluster` keys say.
        overrides: Changes of the form `KEY=VALUE`, as `--set` takes them.
        progress: Receives the main settings, an estimate of the time, the stages, the counts of runs and warnings.

    Returns:
        The study's tables and trained models.
    """
    from actbench.executors import driving, machines_for

    with driving(executor):
        folder, planned = _planned(config, out, overrides)
        from actbench.study.stages import run_stages

        if test and folder.looks():
            refuse_moved_defaults(folder.read(planned.manifest))
        progress = progress or Progress()
        gate = functools.partial(may_look, progress) if test else None
        machines = machines_for(executor, planned, folder, progress)
        announce = functools.partial(progress.announce, _preamble(planned, folder, machines, test))
        with _reporting_failure(folder), tracked(machines, planned.manifest, folder, progress) as followed:
            run_stages(planned, folder, gate, progress, followed, announce)
    return _conclude(folder)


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


def plan(config: "Location | ConfigDict", out: Location, overrides: Iterable[str] = ()) -> tuple[Manifest, Backlog]:
    """Return the manifest that `run` would write and the runs that it would train. Nothing is trained or written."""
    folder, planned = _planned(config, out, overrides)
    return planned.manifest, backlog(folder, planned.manifest)


def outlook(
    config: "Location | ConfigDict", out: Location, overrides: Iterable[str] = (), on: str | None = None
) -> Outlook:
    """Return what `run` would do, with an estimate of its time. The folder is not written to.

    The estimate comes from a few timed steps here, or from programs that are compiled for the cards that `on` names.
    """
    if on is not None:
        parse_cards(on)
        loaded = _loaded(config, overrides, StudyFolder(out))
        from actbench.forecast.study import outlook_on

        return outlook_on(loaded, StudyFolder(out), on)
    began = time.perf_counter()
    folder, planned = _planned(config, out, overrides)
    from actbench.study.estimate import time_left
    from actbench.training.programs import Programs

    left = backlog(folder, planned.manifest)
    estimate = time_left(planned, folder, left, Programs(planned.manifest), time.perf_counter() - began, by_rung=True)
    return Outlook(_resolved(planned), left.runs, left.reused, left.unknown_runs, estimate)


def data(config: "Location | ConfigDict", overrides: Iterable[str] = (), prepare: bool = False) -> dict[str, Any]:
    """Describe the data as `run` would read it. With `prepare`, a TFDS data set is first downloaded and converted."""
    loaded = _loaded(config, overrides, None)
    from actbench.data import prepare_dataset
    from actbench.data.dataset import describe
    from actbench.study.facts import with_data, with_defaults
    from actbench.target import Target

    loaded = with_defaults(loaded, None)
    if prepare:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
            prepare_dataset(loaded.settings.data, loaded.root)
    return describe(with_data(loaded, Target.local())[1], loaded.settings.data.source)


def profile(out: Location, progress: Progress | None = None, on: str | None = None) -> Results:
    """Measure every arm's step time and peak memory afresh, or estimate them for the cards that `on` names."""
    folder = _existing(out)
    if on is not None:
        from actbench.forecast.study import store_forecast

        store_forecast(folder, on)
        return _conclude(folder)
    from actbench.study import profiling
    from actbench.study.plan import reopen
    from actbench.training.programs import Programs

    with folder.lock():
        reopened = reopen(folder)
        profiling.profile(reopened, folder, progress or Progress(), Programs(reopened.manifest))
    return _conclude(folder)


def look(out: Location, progress: Progress | None = None, executor: str = "local") -> Results:
    """Score a finished study on the test set. With `decision.settle_at`, it trains further seeds as they are needed."""
    folder = _existing(out)
    from actbench.executors import driving, machines_for
    from actbench.study.plan import reopen
    from actbench.study.stages import run_test_stage

    with driving(executor), _reporting_failure(folder), folder.lock():
        reopened, progress = reopen(folder), progress or Progress()
        refuse_moved_defaults(folder.read(reopened.manifest))
        machines = machines_for(executor, reopened, folder, progress)
        if not backlog(folder, reopened.manifest).runs:
            progress.announce(_preamble(reopened, folder, machines, test=True))
        with tracked(machines, reopened.manifest, folder, progress) as followed:
            run_test_stage(reopened, folder, functools.partial(may_look, progress), progress, followed)
    return _conclude(folder)


def _preamble(planned: "Plan", folder: StudyFolder, machines: "Machines", test: bool) -> Iterator[str]:
    """Yield what the defaults chose, and then an estimate of the time. A study with nothing to train yields nothing."""
    from actbench.executors.local import ThisMachine
    from actbench.report.commands.choices import choices
    from actbench.report.commands.plan import estimate_text
    from actbench.study.estimate import time_left, work_left

    left = backlog(folder, planned.manifest)
    if left.runs:
        yield from (choice.line for choice in choices(_resolved(planned)))
    elif not (test and any(arm.runs for arm in work_left(planned, folder, left).most.arms)):
        return
    if isinstance(machines, ThisMachine):
        yield estimate_text(time_left(planned, folder, left, machines.programs), test)
    else:
        yield f"The time is not estimated, since it depends on the workers and the queue of {machines.name}."


def _resolved(planned: "Plan") -> Resolved:
    return Resolved(planned.manifest, planned.arms[0].workload.train)


def _planned(source: "Location | ConfigDict", out: Location, overrides: Iterable[str]) -> tuple[StudyFolder, "Plan"]:
    """Plan a config for a folder. The config is validated before JAX is imported, so that a mistake shows at once."""
    folder = StudyFolder(out)
    config = _loaded(source, overrides, folder)
    from actbench.study.plan import make_plan

    return folder, make_plan(config, folder)


def _loaded(source: "Location | ConfigDict", overrides: Iterable[str], folder: StudyFolder | None) -> Config:
    """Return a config under a folder's defaults. A `source` that is a study folder gives its latest config."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        return _stored_config(StudyFolder(source)).overridden(overrides)
    return load_config(source, overrides, folder.defaults() if folder else None)


def _stored_config(folder: StudyFolder) -> Config:
    """Return a folder's latest config, whose paths start from the first of the folder's roots that has its files."""
    settings = folder.manifest().settings
    files = [Path(name).expanduser() for name in (*settings.plugins, settings.data.source)]
    return folder.config(max(folder.roots(), key=lambda root: (root.is_dir(), sum((root / f).exists() for f in files))))


def _existing(out: Location) -> StudyFolder:
    folder = StudyFolder(out)
    folder.manifest()
    return folder


@contextlib.contextmanager
def _reporting_failure(folder: StudyFolder) -> Iterator[None]:
    """Write the reports before an error that leaves new results in the folder."""
    try:
        yield
    except (RunsCrashed, LookRefused):
        _conclude(folder)
        raise


def _conclude(folder: StudyFolder) -> Results:
    results = Results(folder)
    with writing_to(folder.path):
        report.leave_reports(results.study, folder.path)
    return results
