"""The schedule of successive halving. Each round, or rung, trains fewer candidates for more steps."""

import math

from actbench.config import Config, Settings
from actbench.config.settings import TuneSettings
from actbench.errors import InputError
from actbench.models import resolve_model
from actbench.records.search import Rung
from actbench.study import length
from actbench.study.arms import stretched
from actbench.study.plan import Plan
from actbench.study.proposals import plan_proposals

_EVALUATIONS = 4
"""Validation evaluations per run. A study's default of twenty would take longer than a short run's training."""


def in_steps(config: Config) -> Config:
    """The config with `train.steps` in place of another length, which takes a plan of its data and first model."""
    settings = config.settings
    if settings.train.has_steps:
        return config
    first = settings.model_copy(update={"models": settings.models[:1], "ablations": {}, "ladder": {}})
    (arm,) = plan_proposals(Config(first, config.root)).arms
    train = length.in_steps(settings.train, resolve_model(settings.models[0], root=config.root), arm.dataset.training)
    return Config(settings.model_copy(update={"train": train}), config.root)


def schedule(settings: Settings) -> list[Rung]:
    """Return the rungs with the most candidates whose runs fit one strategy's share of `search.runs`.

    The last rung trains for `train.steps` on all of `search.seeds`. Earlier ones are shorter and use the first seed.
    """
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


def plan_rung(config: Config, rung: Rung) -> Plan:
    """Plan a rung's training on the first model. `with_candidates` adds the candidates later."""
    settings = config.settings
    train = stretched(settings.train, rung.steps).model_copy(update={"eval_every": -(-rung.steps // _EVALUATIONS)})
    changes = {
        "models": settings.models[:1],
        "ablations": {},
        "ladder": {},
        "train": train,
        "tune": TuneSettings(learning_rates=(), seeds=rung.seeds),
        "probes": settings.probes.model_copy(update={"enabled": False}),
    }
    return plan_proposals(Config(settings.model_copy(update=changes), config.root))
