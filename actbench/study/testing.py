"""The test stage. No model sees a test example until this module has recorded a look in the ledger."""

import datetime
from collections.abc import Iterator

import numpy as np

from actbench import activity
from actbench.analysis.state import StudyState
from actbench.data import Dataset
from actbench.errors import InputError
from actbench.records import Look, TestRecord
from actbench.runtime import fixed_settings
from actbench.store import StudyFolder
from actbench.store.ledger import looks_elsewhere, remember, state_folder
from actbench.study.arms import PlannedArm
from actbench.study.backlog import Backlog, backlog
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.tasks.heads import Tokens
from actbench.tasks.metrics import Columns, joined, pooled
from actbench.training.evaluation import constant_columns, scores_of
from actbench.training.program import Program
from actbench.training.programs import Programs
from actbench.training.workload import Workload

_MOST_PASSAGES = 2**14


def require_test_split(plan: Plan) -> None:
    if plan.manifest.data.test_fingerprint is None:
        raise InputError("this study has no test split. Give the data one, or set data.test_fraction above 0.")


def require_complete(left: Backlog, folder: StudyFolder) -> None:
    if left.runs:
        raise InputError(
            f"{folder.path} is incomplete: up to {left.runs} runs are still to train. "
            "Run its config to the end before you look at the test set."
        )


def has_looked(plan: Plan, folder: StudyFolder) -> bool:
    """Whether the ledger holds the plan's look, and the folder all of its scores."""
    state = StudyState(folder.read(plan.manifest))
    look = state.current_look
    if look is None or not state.is_look_on_record:
        return False
    return all(
        _is_scored(folder, plan, look, run_id) for run_id in {run.id for run in state.runs if run.stage != "tune"}
    )


def _is_scored(folder: StudyFolder, plan: Plan, look: Look, run_id: str) -> bool:
    """Whether the folder has the run's test scores, per example too. A published copy has those for one metric."""
    examples = plan.manifest.metric_definition.needed(folder.test_examples(look.test_fingerprint, run_id))
    return bool(examples and folder.test(look.test_fingerprint, run_id))


@fixed_settings()
def take_look(plan: Plan, folder: StudyFolder, progress: Progress, programs: Programs) -> None:
    """Score the selected weights of the reported runs. The ledger is written first, so that no look goes uncounted."""
    require_test_split(plan)
    left = backlog(folder, plan.manifest)
    if not left.state.is_settling:
        require_complete(left, folder)
    progress.stage("test")
    study, look = left.study, left.state.current_look
    assert look is not None
    scorer = plan.arms[0].scorer
    constant = {id(arm.dataset): arm.dataset for arm in plan.arms}
    constants = {
        key: _kept(dataset, constant_columns(scorer, dataset.test)) for key, dataset in constant.items() if dataset.test
    }
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    floor = scores_of(scorer, next(iter(constants.values())), "the constant predictor on the test split")
    others = looks_elsewhere(look, study.looks)
    folder.add_look(look.model_copy(update={"time": now, "constant": floor, "elsewhere": others}))
    if not remember(folder.looks(), folder.path):
        progress.warn(
            f"{state_folder()} cannot be written, so your other study folders will not learn of this look. "
            "ACTBENCH_STATE moves that folder."
        )

    due: dict[Workload, tuple[PlannedArm, dict[str, bool]]] = {}
    untrained = {run.id for run in left.due}  # A design that was interrupted may already ask for more.
    for run in left.state.runs:
        if run.stage != "tune" and run.id not in untrained and not _is_scored(folder, plan, look, run.id):
            arm = plan.arm_of(run)
            _, is_done = due.setdefault(arm.job(run.trial, run.seed)[0], (arm, {}))
            is_done[run.id] = study.runs[run.id].status == "done"
    for workload, (arm, is_done) in activity.counted("scoring the arms", list(due.items())):
        found = dict(_scored(programs.of(workload), folder, list(filter(is_done.get, is_done)), arm.dataset))
        for run_id in is_done:
            columns = found.get(run_id, constants[id(arm.dataset)])
            scores = scores_of(scorer, columns, f"run {run_id} on the test split")
            folder.write_test(
                look.test_fingerprint, run_id, TestRecord(scores=scores, diverged=run_id not in found), columns
            )


def _scored(
    program: Program, folder: StudyFolder, run_ids: list[str], dataset: Dataset
) -> Iterator[tuple[str, Columns]]:
    """Yield the ID and the per-example scores of each run whose outputs are finite."""
    assert dataset.test is not None
    for start in range(0, len(run_ids), program.lanes):
        pack = run_ids[start : start + program.lanes]
        evaluation = program.evaluate(program.loaded([folder.weights(run_id) for run_id in pack]), dataset.test)
        for lane, run_id in enumerate(pack):
            if evaluation.finite[lane]:
                columns = {name: column[lane] for name, column in evaluation.columns.items()}
                yield run_id, _kept(dataset, columns)


def _kept(dataset: Dataset, columns: Columns) -> Columns:
    """Return the per-example scores to store, with each example's block if the examples are not independent.

    A long stream of tokens keeps its scores by passage or by block, which is fine enough.
    """
    blocks, is_tokens = dataset.test_blocks, isinstance(dataset.training.task, Tokens)
    if blocks is None:
        return pooled(columns, _MOST_PASSAGES) if is_tokens else columns
    if not is_tokens:
        return {**columns, "block": blocks}
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    return {**joined(columns, starts), "block": blocks[starts]}
