"""What can be done to one study, given its config or its folder. JAX is imported only by what needs it."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actbench import report
from actbench.config import Config
from actbench.errors import LookRefused, RunsCrashed, local_path
from actbench.records.study import Outlook, Resolved, TimeEstimate
from actbench.report.advice import may_look, refuse_moved_defaults
from actbench.report.frames import Frames
from actbench.store import StudyFolder, writing_to
from actbench.study.backlog import backlog
from actbench.study.progress import Progress
from actbench.tracking.driver import tracked

if TYPE_CHECKING:
    import torch
    from flax import nnx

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


def run(config: Config, folder: StudyFolder, test: bool, executor: str, progress: Progress) -> Results:
    """Train what the folder lacks, and look at the test set if asked to. The caller is within `executors.driving`."""
    from actbench.executors import machines_for
    from actbench.study.plan import make_plan
    from actbench.study.stages import run_stages

    planned = make_plan(config, folder)
    if test and folder.looks():
        refuse_moved_defaults(folder.read(planned.manifest))
    gate = functools.partial(may_look, progress) if test else None
    machines = machines_for(executor, planned, folder, progress)
    announce = functools.partial(progress.announce, preamble(planned, folder, machines, test))
    with _reporting_failure(folder), tracked(machines, planned.manifest, folder, progress) as followed:
        run_stages(planned, folder, gate, progress, followed, announce)
    return conclude(folder)


def look(folder: StudyFolder, executor: str, progress: Progress) -> Results:
    """Score a finished study on the test set. With `decision.settle_at`, it trains further seeds as they are needed."""
    folder.manifest()
    from actbench.executors import driving, machines_for
    from actbench.study.plan import reopen
    from actbench.study.stages import run_test_stage

    with driving(executor), _reporting_failure(folder), folder.lock():
        reopened = reopen(folder)
        refuse_moved_defaults(folder.read(reopened.manifest))
        machines = machines_for(executor, reopened, folder, progress)
        if not backlog(folder, reopened.manifest).runs:
            progress.announce(preamble(reopened, folder, machines, test=True))
        with tracked(machines, reopened.manifest, folder, progress) as followed:
            run_test_stage(reopened, folder, functools.partial(may_look, progress), progress, followed)
    return conclude(folder)


def profile(folder: StudyFolder, progress: Progress, on: str | None) -> Results:
    """Measure every arm's step time and peak memory afresh, or estimate them for the cards that `on` names."""
    folder.manifest()
    if on is not None:
        from actbench.forecast.study import store_forecast

        store_forecast(folder, on)
        return conclude(folder)
    from actbench.study import profiling
    from actbench.study.plan import reopen
    from actbench.training.programs import Programs

    with folder.lock():
        reopened = reopen(folder)
        profiling.profile(reopened, folder, progress, Programs(reopened.manifest))
    return conclude(folder)


def outlook(config: Config, folder: StudyFolder, on: str | None) -> Outlook:
    """Return what `run` would do, with an estimate of its time. The folder is not written to.

    The estimate comes from a few timed steps here, or from programs that are compiled for the cards that `on` names.
    """
    if on is not None:
        from actbench.forecast.study import outlook_on

        return outlook_on(config, folder, on)
    began = time.perf_counter()
    from actbench.study.estimate import time_left
    from actbench.study.plan import make_plan
    from actbench.training.programs import Programs

    planned = make_plan(config, folder)
    left = backlog(folder, planned.manifest)
    estimate = time_left(planned, folder, left, Programs(planned.manifest), time.perf_counter() - began, by_rung=True)
    return Outlook(_resolved(planned), left.runs, left.reused, left.unknown_runs, estimate)


def data(config: Config, prepare: bool) -> dict[str, Any]:
    """Describe the data as `run` would read it. With `prepare`, a TFDS data set is first downloaded and converted."""
    from actbench.data import prepare_dataset
    from actbench.data.dataset import describe
    from actbench.study.facts import with_data, with_defaults
    from actbench.target import Target

    loaded = with_defaults(config, None)
    if prepare:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
            prepare_dataset(loaded.settings.data, loaded.root)
    return describe(with_data(loaded, Target.local())[1], loaded.settings.data.source)


def preamble(
    planned: "Plan", folder: StudyFolder, machines: "Machines", test: bool
) -> Generator[str, None, TimeEstimate | None]:
    """Yield what the defaults chose, and then an estimate of the time, which is also returned if there is one.

    A study with nothing to train yields nothing.
    """
    from actbench.executors.local import ThisMachine
    from actbench.report.commands.choices import choices
    from actbench.report.commands.plan import estimate_text
    from actbench.study.estimate import time_left, work_left

    left = backlog(folder, planned.manifest)
    if left.runs:
        yield from (choice.line for choice in choices(_resolved(planned)))
    elif not (test and any(arm.runs for arm in work_left(planned, folder, left).most.arms)):
        return None
    if not isinstance(machines, ThisMachine):
        yield f"The time is not estimated, since it depends on the workers and the queue of {machines.name}."
        return None
    yield estimate_text(estimate := time_left(planned, folder, left, machines.programs), test)
    return estimate


def _resolved(planned: "Plan") -> Resolved:
    return Resolved(planned.manifest, planned.arms[0].workload.train)


def stored_config(folder: StudyFolder) -> Config:
    """Return a folder's latest config, whose paths start from the first of the folder's roots that has its files."""
    settings = folder.manifest().settings
    files = [Path(name).expanduser() for name in (*settings.plugins, settings.data.source)]
    return folder.config(max(folder.roots(), key=lambda root: (root.is_dir(), sum((root / f).exists() for f in files))))


@contextlib.contextmanager
def _reporting_failure(folder: StudyFolder) -> Iterator[None]:
    """Write the reports before an error that leaves new results in the folder."""
    try:
        yield
    except (RunsCrashed, LookRefused):
        conclude(folder)
        raise


def conclude(folder: StudyFolder) -> Results:
    """Write the reports into the folder, and return its results."""
    results = Results(folder)
    with writing_to(folder.path):
        report.leave_reports(results.study, folder.path)
    return results
