"""Plans the training of a batch of activations that a search has proposed.

The plan has one arm, whose activation can compute any formula of the grammar. Each candidate is a trial of that arm,
with knobs (its genes) that select the operations. So its runs are ordinary tuning runs: they keep no weights, are
reused by their IDs, and can go to any executor.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from actbench.config import Config
from actbench.config.settings import SearchSettings
from actbench.errors import InputError
from actbench.formulas.grammar import Grammar
from actbench.records import digest
from actbench.store import StudyFolder
from actbench.study.plan import Plan, make_plan
from actbench.study.specs import PlannedTrial
from actbench.study.sweep import Candidate


def grammar_of(search: SearchSettings) -> Grammar:
    return Grammar.of(search.units, search.unary, search.binary)


def plan_proposals(config: Config, folder: StudyFolder) -> Plan:
    """Plan the one arm that all candidates share, with no trials yet. The test data is removed from the plan."""
    shared = Candidate("a candidate", grammar_of(config.settings.search).activation(), baseline=False, ranges={})
    plan = make_plan(config.fixed(budget=config.settings.budget.sizes), folder, candidates=[shared])
    (arm,) = plan.arms
    if arm.record.reference:
        raise InputError(f"a search trains the first of `models`, and {arm.record.model} has no activation")
    if arm.dataset.training.val is None:
        raise InputError("a search selects on validation data. Set data.val_fraction above 0.")
    data = plan.manifest.data.model_copy(update={"n_test": 0, "test_fingerprint": None})
    blind = replace(arm, dataset=replace(arm.dataset, test=None, test_fingerprint=None))
    return replace(plan, manifest=plan.manifest.model_copy(update={"data": data, "is_rung": True}), arms=(blind,))


def with_candidates(plan: Plan, candidates: Iterable[Mapping[str, float]]) -> Plan:
    """Return the plan with one trial for each candidate's genes. All trials share one compiled program."""
    (arm,) = plan.arms
    swap, config = arm.record.swap, arm.workload.model_config
    planned, trials = dict(arm.trials), []
    for genes in candidates:
        trials.append(swap.model_copy(update={"key": digest([swap.key, genes]), "knobs": dict(genes)}))
        activation = replace(config.assignment.hidden[0], knobs=genes)
        spec = arm.trials[swap.key].spec.model_copy(update={"activation": activation.identity})
        planned[trials[-1].key] = PlannedTrial(spec, arm.workload, config.hyperparameters(activation))
    record = arm.record.model_copy(update={"trials": tuple(trials)})
    manifest = plan.manifest.model_copy(update={"arms": (record,)})
    return replace(plan, manifest=manifest, arms=(replace(arm, record=record, trials=planned),))


def replan(config: Config, folder: StudyFolder) -> Plan:
    """Rebuild, on a cluster's worker, the plan of the batch that the folder's manifest describes."""
    return with_candidates(plan_proposals(config, folder), [trial.knobs for trial in folder.manifest().arms[0].trials])
