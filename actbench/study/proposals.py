"""Plans the training of a batch of activations that a search has proposed.

The plan has one arm, whose activation can compute any formula of the grammar. Each candidate is a trial of that arm,
with knobs (its genes) that select the operations. So its runs are ordinary tuning runs: they keep no weights, are
reused by their IDs, and can go to any executor.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from actbench.config import Config
from actbench.config.settings import SearchSettings
from actbench.errors import InputError
from actbench.formulas.grammar import Grammar
from actbench.records import Trial, digest
from actbench.store import StudyFolder
from actbench.study.arms import PlannedArm
from actbench.study.plan import Plan, in_folder, make_plan
from actbench.study.sweep import Candidate


def grammar_of(search: SearchSettings) -> Grammar:
    return Grammar.of(search.units, search.unary, search.binary)


def replan(folder: StudyFolder, config: Config) -> Plan:
    """Rebuild, on a cluster's worker, the plan of the batch that the folder's manifest describes."""
    return with_candidates(
        in_folder(plan_proposals(config), folder), [trial.knobs for trial in folder.manifest().arms[0].trials]
    )


def with_candidates(plan: Plan, candidates: Iterable[Mapping[str, float]]) -> Plan:
    """Return the plan with one trial for each candidate's genes. All trials share one compiled program."""
    (arm,) = plan.arms
    swap = arm.record.swap
    workload, _ = arm.setups[swap.key]
    setups, trials = dict(arm.setups), []
    for genes in candidates:
        trials.append(Trial(key=digest([swap.key, genes]), learning_rate=swap.learning_rate, knobs=dict(genes)))
        activation = dataclasses.replace(workload.model_config.activation, knobs=genes)
        setups[trials[-1].key] = (workload, workload.model_config.hyperparameters(activation))
    record = arm.record.model_copy(update={"trials": tuple(trials)})
    return Plan(
        plan.manifest.model_copy(update={"arms": (record,)}),
        (PlannedArm(record, arm.dataset, setups),),
        plan.target,
        plan.root,
    )


def plan_proposals(config: Config) -> Plan:
    """Plan the one arm that all candidates share, with no trials yet. The test data is removed from the plan."""
    shared = Candidate("a candidate", grammar_of(config.settings.search).activation(), baseline=False, ranges={})
    sized = config.settings.model_copy(update={"budget": config.settings.budget.sizes})
    plan = make_plan(dataclasses.replace(config, settings=sized), [shared])
    (arm,) = plan.arms
    if arm.record.reference:
        raise InputError(f"a search trains the first of `models`, and {arm.record.model} has no activation")
    if arm.dataset.training.val is None:
        raise InputError("a search selects on validation data. Set data.val_fraction above 0.")
    data = plan.manifest.data.model_copy(update={"n_test": 0, "test_fingerprint": None})
    blind = dataclasses.replace(arm, dataset=dataclasses.replace(arm.dataset, test=None, test_fingerprint=None))
    return Plan(plan.manifest.model_copy(update={"data": data, "is_rung": True}), (blind,), plan.target, plan.root)
