"""The tasks of the standard suite, and the design that they share. It imports no JAX.

scripts/benchmarks/bench_tasks.py has the measurements by which the tasks were chosen. Scores compare only within one
version, so any change to a task's runs or rules needs a new one. tests/standard holds the digest of each task.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from actbench.config import Config, default_config, load_config
from actbench.errors import InputError, unknown

BASELINES = ("relu", "gelu", "silu")


@dataclass(frozen=True)
class Task:
    """One model on one data set.

    Attributes:
        description: A sentence for the table's notes, with the credit for the data.
        source: The `data.source`.
        model: The model, as a config spells it.
        steps: The length of a run.
        rate: A rate at which the baselines do well. The grid starts with that, its half and its double.
        settings: Further config keys.
        baselines: The activations that a candidate is compared with.
    """

    description: str
    source: str
    model: str
    steps: int
    rate: float
    settings: Mapping[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] = BASELINES


@dataclass(frozen=True)
class Suite:
    """A version of the standard suite. `design` has the config keys that all its tasks share."""

    version: int
    tasks: Mapping[str, Task]
    design: Mapping[str, Any]

    @property
    def title(self) -> str:
        return f"The standard suite of actbench, version {self.version}"

    @property
    def names(self) -> set[str]:
        """The names of the sources, models, activations, optimiser and metrics, which no plugin may hide."""
        used = {name for task in self.tasks.values() for name in (task.source, task.model, *task.baselines)}
        used |= {task.settings["decision.metric"] for task in self.tasks.values()} | {self.design["train.optimizer"]}
        return {re.sub(r"\(.*", "", name) for name in used}

    def chosen(self, names: Iterable[str] | None) -> dict[str, Task]:
        """Return these tasks in the suite's order, or all of them for None."""
        wanted = list(self.tasks) if names is None else [str(name).strip().lower() for name in names]
        for name in wanted:
            if name not in self.tasks:
                raise unknown("task", name, self.tasks)
        if not wanted:
            raise InputError(f"no task is named. Choose from: {', '.join(self.tasks)}.")
        return {name: task for name, task in self.tasks.items() if name in wanted}

    def config(self, task: Task, candidates: Sequence[str] = (), plugins: Sequence[str] = ()) -> Config:
        """Return the config that compares these activations with a task's baselines."""
        values = {
            "data.source": task.source,
            "models": [task.model],
            "activations": list(dict.fromkeys([*task.baselines, *candidates])),
            "baselines": list(task.baselines),
            "plugins": list(plugins),
            "train.steps": task.steps,
            "train.eval_every": task.steps // _EVALUATIONS,
            "train.learning_rate": task.rate,
            "tune.learning_rates": [task.rate * factor for factor in (0.5, 1, 2)],
        }
        config = default_config()
        for key, value in {**self.design, **values, **task.settings}.items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
        return load_config(config)


_EVALUATIONS = 10
SUITE = Suite(
    version=1,
    tasks={
        "mlp": Task(
            "an MLP tells a letter from its six neighbours, in the State of the Union addresses (the American "
            "Presidency Project).",
            "bench_letters",
            "mlp(width=64, depth=3)",
            steps=6000,
            rate=0.016,
            settings={"train.batch_size": 128, "decision.metric": "loss"},
        ),
        "cnn": Task(
            "a CNN removes noise from two photographs (danielbuechele and vultilion, CC BY 2.0).",
            "bench_patches",
            "cnn(width=12, depth=3, stride=1, padding=0)",
            steps=3000,
            rate=0.008,
            settings={"decision.metric": "rmse"},
        ),
        "regression": Task(
            "an autoencoder restores handwritten digits (Alpaydin and Kaynak, CC BY 4.0) from 8 numbers.",
            "bench_digits",
            "mlp(width=(64, 32, 8, 32, 64), depth=5)",
            steps=1500,
            rate=0.016,
            settings={
                **{"train.batch_size": 128, "decision.metric": "rmse"},
                # Its runs are the shortest and the noisiest, so it has more of them.
                **{"tune.seeds": list(range(6)), "tune.max_seeds": 24},
                **{"seeds": list(range(100, 140)), "decision.settle_at": [10, 20]},
            },
        ),
        "field": Task(
            "a neural field with a positional encoding fits the first photograph.",
            "bench_photograph",
            "mlp(width=64, depth=3)",
            steps=4000,
            rate=0.016,
            settings={"train.batch_size": 512, "decision.metric": "psnr", "decision.margin": 0.1},
        ),
        "llama": Task(
            "a Llama predicts the addresses' next character.",
            "bench_speeches",
            "llama(width=32, depth=2, heads=2, context=32)",
            steps=2000,
            rate=0.016,
            settings={
                **{"data.val_fraction": 0.05, "data.test_fraction": 0.05, "data.max_held_out": 2**16},
                **{"train.batch_size": 16, "train.warmup_fraction": 0.2, "train.eval_examples": 128},
                **{"decision.metric": "loss", "decision.margin": "0.5%"},
            },
            baselines=(*BASELINES, "swiglu"),
        ),
    },
    design={
        "init": "matched",
        "train.optimizer": "adamw",
        "train.batch_size": 64,
        "train.beta2": 0.95,
        "train.weight_decay": 0.1,
        "train.clip": 1.0,
        "train.warmup_fraction": 0.05,
        "train.select": "last",
        "train.eval_examples": 1024,
        "tune.recipe": {},
        "tune.seeds": [0, 1],
        # With both limits given, a folder never raises them, and the design is the same for every candidate.
        "tune.extend": 6,
        "tune.max_seeds": 8,
        "seeds": list(range(100, 120)),
        "decision.settle_at": [6, 12],
        "decision.margin": "1%",
        "probes.enabled": False,
    },
)
