"""A suite of ten activations on six tasks with different metrics, made from given scores."""

from dataclasses import replace

import numpy as np

from actbench.records.study import ArmForecast, Forecast
from scripts.support.synthetic import Fake, make_study

BASELINES = ("relu", "gelu", "silu", "swiglu")
LEADS = {"relu": 0, "gelu": 2, "silu": 1, "swiglu": 9, "mish": 1.5, "elu": -1, "leaky_relu": 0, "tanh": -9}
LEADS |= {"identity": -60, "xielu": 14}
"""Each activation's true lead, in standard deviations."""
TASKS = {"mlp": 0.64, "cnn": 0.85, "regression": 0.55, "field": 0.7, "digits": 0.9, "llama": 0.45}
BY_LOSS = ("regression", "field", "llama")
SEEDS, SD = 5, 0.004
ABSENT = {task: {"swiglu": "the model has no gated unit"} for task in TASKS if task != "llama"}


def fakes_of(task):
    rng = np.random.default_rng(list(TASKS).index(task))
    return [
        Fake(
            name,
            tuple((TASKS[task] + SD * (lead + rng.normal(size=SEEDS))).round(3)),
            baseline=name in BASELINES,
            model=task,
            step_seconds=1e-3 * (1 + index / 10) * (2 if (name, task) == ("mish", "cnn") else 1),
        )
        for index, (name, lead) in enumerate(LEADS.items())
        if name not in ABSENT.get(task, ())
    ]


def study_of(task, fakes=None, tested=True, **settings):
    decision = {"metric": "loss" if task in BY_LOSS else "accuracy", "max_time_ratio": None}
    return make_study(*(fakes or fakes_of(task)), tested=tested, decision=decision, **settings)


def with_forecast(study, device="NVIDIA H100"):
    """The n-th arm's estimated step takes 1 + n / 100 times as long as the first's."""
    common = {"packing": "solo", "devices": 1, "stack_size": 1, "packs_at_once": 1, "memory_bytes": 1, "fits": True}
    arms = {
        arm.cost_key: ArmForecast(step_seconds=1, communication_seconds=0, compared_seconds=1 + n / 100, **common)
        for n, arm in enumerate(study.manifest.arms)
    }
    return replace(study, forecast=Forecast(on="h100", device=device, devices=1, memory_limit_bytes=2, arms=arms))
