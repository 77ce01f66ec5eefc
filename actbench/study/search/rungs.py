"""The rungs of successive halving, as plans.

A rung is one arm, the grammar's shared function, with a trial for each candidate. Its runs are tuning runs like any
others: they keep no weights, are reused by their IDs, and go to any executor.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from actbench.activations.formulas.grammar import Grammar
from actbench.config import Config, Settings
from actbench.config.search import SearchSettings
from actbench.config.settings import TuneSettings
from actbench.errors import InputError
from actbench.records import Trial, digest
from actbench.records.search import Rung
from actbench.store import StudyFolder
from actbench.study.arms import PlannedArm, stretched
from actbench.study.contenders import Contender
from actbench.study.plan import Plan, make_plan

_EVALUATIONS = 4
"""Of a run. The usual twenty would take longer than a short run's training."""


def schedule(settings: Settings) -> list[Rung]:
    """The largest rungs whose runs fit each strategy's share. The last has the study's steps, and all the seeds."""
    search = settings.search
    share = search.runs // len(search.strategies)

    def starting_with(size: int) -> list[Rung]:
        return [
            Rung(
                steps=math.ceil(settings.train.steps / search.reduction ** (search.rungs - 1 - index)),
                seeds=search.seeds if index == search.rungs - 1 else search.seeds[:1],
                size=math.ceil(size / search.reduction**index),
            )
            for index in range(search.rungs)
        ]

    def cost(size: int) -> int:
        return sum(rung.size * len(rung.seeds) for rung in starting_with(size))

    if cost(1) > share:
        least = cost(1) * len(search.strategies)
        raise InputError(f"search.runs is {search.runs}, and these rungs, seeds and strategies need at least {least}")
    return starting_with(next(size for size in range(share, 0, -1) if cost(size) <= share))


def grammar_of(search: SearchSettings) -> Grammar:
    return Grammar.of(search.units, search.unary, search.binary)


def plan_rung(config: Config, rung: Rung) -> Plan:
    """Without candidates yet."""
    settings = config.settings
    train = stretched(settings.train, rung.steps).model_copy(update={"eval_every": -(-rung.steps // _EVALUATIONS)})
    changes = {
        "models": settings.models[:1],
        "ablations": {},
        "train": train,
        "tune": TuneSettings(learning_rates=(), seeds=rung.seeds),
        "probes": settings.probes.model_copy(update={"enabled": False}),
    }
    return _plan(Config(settings.model_copy(update=changes), config.root))


def replan(folder: StudyFolder, config: Config) -> Plan:
    """The plan of the batch in the folder, for a worker."""
    return with_candidates(_plan(config), [trial.knobs for trial in folder.manifest().arms[0].trials])


def with_candidates(plan: Plan, candidates: Iterable[Mapping[str, float]]) -> Plan:
    """The rung with a trial for each candidate's genes. All have one workload, and so one program."""
    (arm,) = plan.arms
    swap = arm.record.swap
    workload, _ = arm.setups[swap.key]
    setups, trials = dict(arm.setups), []
    for genes in candidates:
        trials.append(Trial(key=digest([swap.key, genes]), learning_rate=swap.learning_rate, knobs=dict(genes)))
        activation = dataclasses.replace(workload.blueprint.activation, knobs=genes)
        setups[trials[-1].key] = (workload, workload.blueprint.numbers(activation))
    record = arm.record.model_copy(update={"trials": tuple(trials)})
    return Plan(
        plan.manifest.model_copy(update={"arms": (record,)}), (PlannedArm(record, arm.dataset, setups),), plan.root
    )


def _plan(config: Config) -> Plan:
    """It holds no test data, nor any trace of them."""
    shared = Contender("a candidate", grammar_of(config.settings.search).activation(), baseline=False, ranges={})
    plan = make_plan(config, [shared])
    (arm,) = plan.arms
    if arm.record.reference:
        raise InputError(f"a search trains the first of `models`, and {arm.record.model} has no activation")
    if arm.dataset.training.val is None:
        raise InputError("a search selects on validation data. Set data.val_fraction above 0.")
    data = plan.manifest.data.model_copy(update={"n_test": 0, "test_fingerprint": None})
    blind = dataclasses.replace(arm, dataset=dataclasses.replace(arm.dataset, test=None, test_fingerprint=None))
    return Plan(plan.manifest.model_copy(update={"data": data, "is_rung": True}), (blind,), plan.root)
