"""The test stage. No model sees a test example until this module has recorded a look in the ledger."""

import datetime

import jax

from actbench.analysis.selection import current_look, stage_runs
from actbench.errors import InputError
from actbench.models import Network
from actbench.records import Look, TestRecord
from actbench.store import StudyFolder
from actbench.study.backlog import backlog
from actbench.study.plan import Plan
from actbench.study.progress import Progress
from actbench.training.compiling import backend_for
from actbench.training.evaluation import Evaluator, constant_columns, scores_of
from actbench.training.workload import Workload


def require_test_split(plan: Plan) -> None:
    if plan.manifest.data.test_fingerprint is None:
        raise InputError("this study has no test split. Give the data one, or set data.test_fraction above 0.")


def has_looked(plan: Plan, folder: StudyFolder) -> bool:
    """Whether the ledger holds the plan's look, and the folder all of its scores."""
    study = folder.read(plan.manifest)
    look = current_look(study)
    if look is None or all(earlier.key != look.key for earlier in study.looks):
        return False
    return all(_is_scored(folder, plan, look, run_id) for arm in look.arms for run_id in arm.runs.values())


def _is_scored(folder: StudyFolder, plan: Plan, look: Look, run_id: str) -> bool:
    """A published folder keeps per-example scores for one metric only."""
    examples = plan.manifest.metric_definition.needed(folder.test_examples(look.test_fingerprint, run_id))
    return bool(examples and folder.test(look.test_fingerprint, run_id))


def take_look(plan: Plan, folder: StudyFolder, progress: Progress) -> None:
    """Score the selected weights of every reported run. The ledger is written first, so that no look goes uncounted."""
    require_test_split(plan)
    left = backlog(folder, plan.manifest)
    if left.runs:
        raise InputError(
            f"{folder.path} is incomplete: up to {left.runs} runs are still to train. "
            "Run its config to the end before you look at the test set."
        )
    progress.stage("test")
    study, look = left.study, current_look(left.study)
    assert look is not None
    planned = {id(arm.record): arm for arm in plan.arms}
    scorer, backend = plan.arms[0].scorer, backend_for(plan.manifest.settings.execution)
    constant = {id(arm.dataset): arm.dataset for arm in plan.arms}
    constants = {key: constant_columns(scorer, dataset.test) for key, dataset in constant.items() if dataset.test}
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    floor = scores_of(scorer, next(iter(constants.values())), "the constant predictor on the test split")
    folder.add_look(look.model_copy(update={"time": now, "constant": floor}))

    fingerprint = look.test_fingerprint
    evaluators: dict[Workload, tuple[Network, Evaluator]] = {}
    for run in stage_runs(study):
        if run.stage == "tune" or _is_scored(folder, plan, look, run.id):
            continue
        arm = planned[id(run.arm)]
        columns, diverged = constants[id(arm.dataset)], True
        if study.runs[run.id].status == "done" and arm.dataset.test:
            workload, _ = arm.setups[run.trial.key]
            if workload not in evaluators:
                network = Network(workload.model_config)
                evaluators[workload] = (network, Evaluator(workload, network, False, backend))
            network, evaluate = evaluators[workload]
            weights = jax.tree.map(lambda array: array[None], network.from_named(folder.weights(run.id)))
            evaluation = evaluate(weights, arm.dataset.test)
            if evaluation.finite[0]:
                columns, diverged = {name: column[0] for name, column in evaluation.columns.items()}, False
        scores = scores_of(scorer, columns, f"run {run.id} on the test split")
        folder.write_test(fingerprint, run.id, TestRecord(scores=scores, diverged=diverged), columns)
