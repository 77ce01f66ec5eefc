"""What can be done to a study, for Python and for the command line. JAX is imported only by what needs it."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from actbench import report
from actbench.config import Config, load_config
from actbench.errors import RunsCrashed
from actbench.records import Manifest, Study
from actbench.records.study import RungCost
from actbench.report.frames import Frames
from actbench.store import StudyFolder, writing_to
from actbench.study.backlog import Backlog, backlog
from actbench.study.progress import Progress

if TYPE_CHECKING:
    import pandas as pd
    from flax import nnx
    from ml_collections import ConfigDict

    from actbench.study.plan import Plan
    from actbench.study.trained import Predictions

Place = str | os.PathLike[str]


class Results(Frames):
    """A study's tables, as DataFrames, and its trained models."""

    def __init__(self, folder: StudyFolder) -> None:
        self._folder = folder
        super().__init__(folder.read())

    def model(self, run_id: str) -> "nnx.Module":
        """The selected weights of a swap or tuned run, as a Flax module in evaluation mode."""
        from actbench.study.trained import restore_model

        return restore_model(self._folder, self.study, run_id)

    def predictions(self, run_id: str, split: str = "val") -> "Predictions":
        """The outputs of those weights and the targets, on `train`, `val` or, once the run has had its look, `test`."""
        from actbench.study.trained import predictions

        return predictions(self._plan, self._folder, run_id, split)

    @functools.cached_property
    def _plan(self) -> "Plan":
        """Planning loads the data, so it is done once for all runs."""
        from actbench.study.plan import reopen

        return reopen(self._folder)


def load(out: Place) -> Results:
    """Open a study folder."""
    return Results(StudyFolder(out))


def run(
    config: "Place | ConfigDict",
    out: Place,
    test: bool = False,
    *,
    executor: str = "local",
    overrides: Iterable[str] = (),
    progress: Progress | None = None,
    before_peaks: Callable[[StudyFolder], None] | None = None,
) -> Results:
    """Run the study of a ConfigDict or a config file in the folder `out`, reusing every run that is there.

    A study folder may stand for the config that it last ran.
    `test` also looks at the test set, which the folder's ledger counts. `overrides` are as for `--set`.
    `executor` is local, ray or slurm. The last two take what they ask for from the config's `cluster` keys.
    `before_peaks` is accepted and never called, since measuring memory takes no other process.
    """
    loaded, folder = _config(config, overrides), StudyFolder(out)
    from actbench.executors.choice import machines_for
    from actbench.study.plan import plan_for
    from actbench.study.stages import run_stages

    planned, progress = plan_for(folder, loaded), progress or Progress()
    gate = functools.partial(_may_look, progress) if test else None
    try:
        run_stages(planned, folder, gate, progress, machines_for(executor, planned, folder, progress))
    except RunsCrashed:
        _conclude(folder)
        raise
    return _conclude(folder)


def judge(
    frame: "pd.DataFrame | Place",
    baselines: str | Iterable[str],
    margin: float | str,
    higher_is_better: bool = True,
    *,
    alpha: float = 0.05,
    max_time_ratio: float = 1.25,
    diverged: float | None = None,
    settle_at: Iterable[int] = (),
) -> Frames:
    """Give a study's verdicts for scores that were trained elsewhere, in a DataFrame or a file. It loads no JAX.

    The columns are `activation`, `seed` and `score`, and optionally `model`, `rung`, `flops` (of a whole run), `steps`,
    `step_seconds` and `diverged`. A score that is not finite is refused, unless `diverged` gives one for such runs.
    If seeds were added in a sequential design, `settle_at` has its counts, with the cap last.
    """
    from actbench.judging import judged

    rules = {"margin": margin, "alpha": alpha, "max_time_ratio": max_time_ratio, "settle_at": list(settle_at)}
    return Frames(judged(frame, baselines, higher_is_better, diverged, rules, {}))


def plan(config: "Place | ConfigDict", out: Place, overrides: Iterable[str] = ()) -> tuple[Manifest, Backlog]:
    """What `run` would do. Nothing is trained or written."""
    loaded, folder = _config(config, overrides), StudyFolder(out)
    from actbench.study.plan import plan_for

    manifest = plan_for(folder, loaded).manifest
    return manifest, backlog(folder, manifest)


def outlook(config: "Place | ConfigDict", out: Place, overrides: Iterable[str] = ()) -> tuple[Backlog, list[RungCost]]:
    """The same, with what each rung of a ladder would cost on this machine. That takes a few steps of each."""
    loaded, folder = _config(config, overrides), StudyFolder(out)
    from actbench.study.plan import plan_for
    from actbench.study.profiling import rung_costs

    planned = plan_for(folder, loaded)
    return backlog(folder, planned.manifest), rung_costs(planned)


def profile(
    out: Place, progress: Progress | None = None, before_peaks: Callable[[StudyFolder], None] | None = None
) -> Results:
    """Measure every arm's time and memory afresh. `before_peaks` is accepted and never called."""
    folder = _existing(out)
    from actbench.study import profiling
    from actbench.study.plan import reopen
    from actbench.training.programs import Programs

    with folder.lock():
        reopened = reopen(folder)
        profiling.profile(reopened, folder, progress or Progress(), Programs(reopened.manifest))
    return _conclude(folder)


def measure_peaks(
    out: Place, progress: Progress | None = None, before: Callable[[StudyFolder], None] | None = None
) -> Results:
    """Profile a study again if its profile lacks some arm's peak memory. `before` is accepted and never called."""
    folder = _existing(out)
    stored = folder.profile()
    lacks_peaks = stored is not None and not all(cost.peak_bytes for cost in stored.costs.values())
    return profile(out, progress) if lacks_peaks else _conclude(folder)


def look(out: Place, progress: Progress | None = None, executor: str = "local") -> Results:
    """Score a finished study on the test set. With `decision.settle_at`, it trains further seeds as they are needed."""
    folder = _existing(out)
    from actbench.executors.choice import machines_for
    from actbench.study.plan import reopen
    from actbench.study.stages import run_test_stage

    with folder.lock():
        reopened, progress = reopen(folder), progress or Progress()
        machines = machines_for(executor, reopened, folder, progress)
        run_test_stage(reopened, folder, functools.partial(_may_look, progress), progress, machines)
    return _conclude(folder)


def _may_look(progress: Progress, study: Study) -> bool:
    """Before a look is spent on a study that cannot be decided, say so."""
    from actbench.report.advice import before_look

    doubts = before_look(study)
    return doubts is None or progress.confirm(doubts, "Look at the test set all the same?")


def _config(source: "Place | ConfigDict", overrides: Iterable[str]) -> Config:
    """A study folder's paths start from the first of its roots that has its files."""
    if not (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
        return load_config(source, overrides)
    folder = StudyFolder(source)
    settings, roots = folder.manifest().settings, folder.roots()
    files = [Path(name).expanduser() for name in (*settings.plugins, settings.data.source)]
    root = max(roots, key=lambda root: (root.is_dir(), sum((root / file).exists() for file in files)))
    return Config(settings, root, folder.script(root)).with_script_run().overridden(overrides)


def _existing(out: Place) -> StudyFolder:
    folder = StudyFolder(out)
    folder.manifest()
    return folder


def _conclude(folder: StudyFolder) -> Results:
    results = Results(folder)
    with writing_to(folder.path):
        report.leave_reports(results.study, folder.path)
    return results
