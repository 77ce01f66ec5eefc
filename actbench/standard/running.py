"""`actbench.bench`, which checks a user's activations and runs the standard suite on them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from actbench import suites
from actbench.config import ExecutionSettings
from actbench.errors import InputError, local_path
from actbench.report.table import listing
from actbench.specs import split_list
from actbench.standard.tasks import SUITE, Task
from actbench.store.suite import About, SuiteFolder
from actbench.studies import Location
from actbench.study.progress import Progress

if TYPE_CHECKING:
    from actbench.standard.candidates import Candidates

Absences = dict[str, dict[str, str]]
"""Why an activation is not in a task, by the task and then by the activation's spelling."""


def bench(
    activations: str | Iterable[str],
    out: Location | None = None,
    test: bool = False,
    *,
    tasks: str | Iterable[str] | None = None,
    plugins: Location | Iterable[Location] = (),
    progress: Progress | None = None,
) -> suites.SuiteResults:
    """Check activations, and compare them with ReLU, GELU, SiLU and SwiGLU on the standard suite.

    The baselines train once on a machine, and serve every later call.

    Args:
        activations: One activation or several, as a config spells them, or as `from_torch` returns them.
        out: The suite's folder. By default it is in `runs/`, and is named after the activations.
        test: Whether to score on the test sets too. Every such look is counted.
        tasks: The names of the tasks to run, among mlp, cnn, regression, field and llama. By default all are run.
        plugins: Files that define activations.
        progress: Receives the stages, the counts of runs and warnings.

    Returns:
        The main table, with the results of each task.

    Raises:
        InputError: An activation fails `check`, or can enter no task. Nothing has been trained or written.
    """
    spellings = _several(activations)
    if not spellings or not all(isinstance(spelling, str) for spelling in spellings):
        raise InputError(
            'give an activation as a config spells it, such as "mish". Register a function first, with '
            "actbench.activation or actbench.from_torch"
        )
    chosen = SUITE.chosen(split_list(tasks) if isinstance(tasks, str) else tasks)
    files = list(map(local_path, _several(plugins)))
    if out is not None:
        SuiteFolder(out).check_usable(chosen)
    from actbench.runtime import configure_jax
    from actbench.standard.candidates import Candidates

    configure_jax(ExecutionSettings.model_validate({}))  # The checks start JAX, which then takes no more settings.
    progress = progress or Progress()
    candidates = Candidates.checked(spellings, files, progress)
    folder = SuiteFolder(candidates.folder if out is None else out)
    try:
        _run(candidates, chosen, {}, folder, test, progress)
    except InputError:
        # Most activations enter every task, so they are planned one by one only if the suite is refused.
        if not any((refused := {name: candidates.refusals(name, task) for name, task in chosen.items()}).values()):
            raise
        _require_a_task(candidates, refused)
        _run(candidates, chosen, refused, folder, test, progress)
    return _with_gpu_cost(candidates, folder, progress)


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _run(
    candidates: "Candidates",
    tasks: Mapping[str, Task],
    refused: Absences,
    folder: SuiteFolder,
    test: bool,
    progress: Progress,
) -> None:
    configs, absent = {}, {}
    for name, task in tasks.items():
        entering = [text for text in candidates.spellings if text not in refused.get(name, ())]
        configs[name] = candidates.config(task, entering)
        others = {each for other in tasks.values() for each in other.baselines} - {*task.baselines, *entering}
        absent[name] = dict.fromkeys(sorted(others), "it is a baseline only in a gated model") | refused.get(name, {})
    about = About(title=SUITE.title, notes=tuple(_notes(tasks)), absent=absent, shares_baselines=True)
    suites.run(configs, folder.path, test, progress=_OfFixedDesign(progress), about=about)


def _notes(tasks: Mapping[str, Task]) -> Iterator[str]:
    yield " ".join(f"{name}: {task.description}" for name, task in tasks.items())
    if left_out := [name for name in SUITE.tasks if name not in tasks]:
        yield f"This is a part of the standard suite, without {listing(left_out)}."


def _require_a_task(candidates: "Candidates", refused: Absences) -> None:
    for text in candidates.spellings:
        if all(text in reasons for reasons in refused.values()):
            reasons = "".join(f"\n  {name}: {reasons[text]}." for name, reasons in refused.items())
            raise InputError(f"{text} can enter none of the tasks, so nothing was trained:{reasons}")


def _with_gpu_cost(candidates: "Candidates", folder: SuiteFolder, progress: Progress) -> suites.SuiteResults:
    """Add the estimate for a GPU to the suite's reports, if the compiler is installed."""
    from actbench.standard.gpu_cost import estimate

    if note := estimate(candidates, progress):
        with folder.lock():
            suite = folder.suite()
            about = suite.about.model_copy(update={"notes": (*suite.about.notes, note)})
            folder.write(suite.model_copy(update={"about": about}))
            return suites.conclude(folder)
    return suites.SuiteResults(folder)


class _OfFixedDesign(Progress):
    """Passes events on, apart from those that help a user to choose a design.

    Nothing is announced, since each task's estimate would first time its arms. A look needs no confirmation, since no
    setting can be changed before it.
    """

    def __init__(self, shown: Progress) -> None:
        self._shown = shown

    def stage(self, description: str) -> None:
        self._shown.stage(description)

    def expect(self, runs: int, steps: int) -> None:
        self._shown.expect(runs, steps)

    def advance(self, runs: int, steps: int) -> None:
        self._shown.advance(runs, steps)

    def warn(self, message: str) -> None:
        self._shown.warn(message)

    def confirm(self, message: str, question: str) -> bool:
        return True
