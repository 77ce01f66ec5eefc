"""The defaults of every setting and of every built-in model's arguments, as a table of data.

A table has rows, and a row maps dotted config keys to JSON values. A key such as `models.width` is an argument of a
model. The row's name lists the conditions on the study's `Facts` under which it applies, such as `task=language`,
`family=cnn,vit`, `examples<2000` or `source=text pretrained`. A later row replaces the values of an earlier one, and
a value such as `$pretrained` stands for that fact.

There are two tables. `DEFAULTS` is what a new study gets, and may change in any release. A study folder stores the
table that it began with, and keeps to it. `FROZEN` never changes, because a run ID leaves out the values that equal it.
"""

import re
from collections.abc import Mapping
from typing import Any

from actbench.config.fields import none_if_blank

Row = Mapping[str, Any]
Defaults = Mapping[str, Row]
Facts = Mapping[str, str | int | frozenset[str] | None]
"""What is known about a study, by name. A condition on a fact that is missing or None does not hold.

- From the config: `given`, the keys that the user set, and `optimizer`, if all runs share it.
- From the models: `family` if all share one, and the name of their `pretrained` weights, with its `vocabulary`.
  `own_tokenizer` holds if those weights come with a tokenizer, and the config names no other.
- From the data: `source`, which is `text` or `tokens` for those; `task`; `examples`, in all splits; `metric`, the one
  that decides, or `own` for a plugin's; and `other_metric`, its name if it may prefer other weights than the main one.
"""

LENGTHS = ("train.steps", "train.epochs", "train.tokens_per_param")
"""The keys that give the length of a run. One of them has a value, and the others are None."""
WARMUPS = ("train.warmup_steps", "train.warmup_fraction")
"""The keys that give the length of the warm-up. At most one of them has a value."""
REPAIRED = "repaired"
"""The last row of a folder's table, if a repair before a look has raised some of its limits. It always applies."""
_ARGUMENT = "models."


def _arguments(**values: Any) -> Row:
    return {_ARGUMENT + name: value for name, value in values.items()}


def _rates(*grid: float, swap: float) -> dict[str, Any]:
    return {"train.learning_rate": swap, "tune.learning_rates": list(grid)}


FROZEN: Defaults = {
    "all": {
        "data.source": "mnist1d",
        "data.task": None,
        "data.target": None,
        "data.head": "identity",
        "data.val_fraction": 0.2,
        "data.test_fraction": 0.2,
        "data.max_held_out": None,
        "data.split": "random",
        "data.group": None,
        "data.time": None,
        "data.split_seed": 0,
        "data.scale": True,
        "data.pixel_mean": [],
        "data.pixel_std": [],
        "data.image_size": None,
        "data.layout": None,
        "data.ignore": [],
        "data.keep": ["*"],
        "data.counts": "classes",
        "data.date_order": None,
        "data.categorical": [],
        "data.max_categories": 100,
        "data.missing": ["NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?"],
        "data.drop_unlabelled": False,
        "data.delimiter": None,
        "data.decimal": ".",
        "data.encoding": "utf-8",
        "data.tfds_dir": None,
        "data.metrics": [],
        "data.tokenizer": None,
        "data.vocab_size": None,
        "data.padding": "auto",
        "data.text_field": "text",
        "models": ["mlp(width=100, depth=2)"],
        "activations": ["relu", "gelu"],
        "baselines": [],
        "plugins": [],
        "init": "matched",
        "budget.match": "params",
        "budget.adjust": "width",
        "budget.tolerance": 0.05,
        "budget.multiple_of": 1,
        "train.steps": 1000,
        "train.epochs": None,
        "train.tokens_per_param": None,
        "train.batch_size": 100,
        "train.accumulate": 1,
        "train.remat": False,
        "train.learning_rate": 0.01,
        "train.optimizer": "adamw",
        "train.momentum": 0.9,
        "train.beta1": 0.9,
        "train.beta2": 0.999,
        "train.schedule": "cosine",
        "train.warmup_steps": None,
        "train.warmup_fraction": None,
        "train.decay_fraction": 0.2,
        "train.milestones": [0.5, 0.75],
        "train.final_rate_fraction": 0.0,
        "train.weight_decay": 0.0,
        "train.decay_all": False,
        "train.clip": None,
        "train.loss": None,
        "train.label_smoothing": 0.0,
        "train.dtype": "float32",
        "train.precision": "default",
        "train.shuffle": True,
        "train.augment": [],
        "train.eval_every": None,
        "train.eval_examples": None,
        "train.score_examples": None,
        "train.eval_share": None,
        "train.patience": None,
        "train.select": "best",
        "train.select_metric": None,
        "train.checkpoint_seconds": 60.0,
        "tune.learning_rates": [0.001, 0.003, 0.01, 0.03, 0.1],
        "tune.seeds": [0, 1],
        "tune.knobs": {},
        "tune.trials": None,
        "tune.recipe": {},
        "tune.extend": 0,
        "tune.max_seeds": None,
        "tune.from_rung_below": False,
        "tune.revision": 1,
        "seeds": list(range(100, 110)),
        "ablations": {},
        "ladder": {},
        "decision.metric": None,
        "decision.margin": 0.005,
        "decision.alpha": 0.05,
        "decision.max_time_ratio": 1.25,
        "decision.max_memory_ratio": 1.25,
        "decision.settle_at": [],
        "profile.enabled": True,
        "probes.enabled": True,
        "execution.packing": "auto",
        "execution.stack_size": None,
        "execution.workers": None,
        "execution.deterministic": False,
        "execution.cpu_optimizations": True,
        "cluster.workers": 16,
        "cluster.cpus": 1,
        "cluster.gpus": 0,
        "cluster.memory_gb": None,
        "cluster.runs_per_task": None,
        "cluster.retries": 3,
        "cluster.address": None,
        "cluster.resources": {},
        "cluster.minutes": 60,
        "cluster.partition": None,
        "cluster.sbatch": {},
        "track.to": [],
        "search.runs": 600,
        "search.strategies": ["evolution", "random"],
        "search.seed": 0,
        "search.seeds": [1000, 1001, 1002],
        "search.rungs": 3,
        "search.reduction": 3,
        "search.finalists": 4,
        "search.population": 40,
        "search.tournament": 8,
        "search.brood": 16,
        "search.units": 2,
        "search.unary": [
            *("-z", "0.5 * z", "1", "abs(z)", "z^2", "z^3", "relu(z)", "min(z, 0)", "exp(z)", "exp(-z^2)"),
            *("log1p(abs(z))", "sigmoid(z)", "softplus(z)", "tanh(z)", "erf(z)", "sin(z)"),
        ],
        "search.binary": ["z + y", "z - y", "z * y", "z / y", "max(z, y)", "min(z, y)", "z * sigmoid(y)"],
        "searched.proposed": 0,
        "searched.candidates": 0,
        "searched.runs": 0,
        "searched.steps": 0,
        "searched.seconds": 0.0,
        "searched.seeds": [],
    },
    "family=cnn": _arguments(
        width=16,
        depth=2,
        kernel=3,
        stride=2,
        padding=None,
        growth=2,
        pool="flatten",
        norm="none",
        dropout=0.0,
        bias=True,
        head=[],
    ),
    "family=resnet": _arguments(
        width=16, depth=3, hidden=None, stages=3, kernel=3, norm="batch", dropout=0.0, bias=True
    ),
    "family=convnext": _arguments(
        width=16,
        depth=3,
        hidden=None,
        stages=3,
        kernel=7,
        patch=None,
        layer_scale=1e-06,
        drop_path=0.0,
        norm="layer",
        dropout=0.0,
        bias=True,
    ),
    "family=linear": _arguments(norm="none", dropout=0.0, bias=True),
    "family=mlp": _arguments(width=100, depth=2, dropout=0.0, norm="none", bias=True, skip=False),
    "family=resmlp": _arguments(width=64, depth=2, hidden=None, norm="layer", dropout=0.0, bias=True),
    "family=llama": _arguments(
        width=128,
        depth=4,
        heads=4,
        kv_heads=None,
        hidden=None,
        context=64,
        qk_norm=False,
        tied=True,
        head_width=None,
        rope_base=10000.0,
        rope_frequencies=[],
        norm="rms",
        norm_epsilon=1e-05,
        dropout=0.0,
        bias=False,
        pretrained=None,
        experts=None,
        active=None,
        balance=None,
    ),
    "family=transformer": _arguments(
        width=128,
        depth=4,
        heads=4,
        hidden=None,
        context=64,
        tied=True,
        norm="layer",
        dropout=0.0,
        bias=True,
        attention_dropout=0.0,
    ),
    "family=vit": _arguments(width=64, depth=4, heads=4, hidden=None, patch=None, norm="layer", dropout=0.0, bias=True),
}
"""The defaults of release 0.2.0, and the meaning of a key that a stored study lacks.

Add a new key here with the value that behaves as its absence did, and give it a better default in `DEFAULTS`.
"""

DEFAULTS: dict[str, dict[str, Any]] = {
    "all": {
        **FROZEN["all"],
        "data.split": "auto",
        "data.keep": [],
        "data.counts": "ask",
        "data.max_held_out": 20_000,
        "budget.multiple_of": None,
        "train.clip": 1.0,
        "train.eval_share": 0.1,
        "tune.learning_rates": [0.003, 0.01, 0.03, 0.1],
        "tune.extend": 4,
        "tune.max_seeds": 8,
        "tune.revision": 2,
        "seeds": list(range(100, 140)),
        "decision.settle_at": [5, 10, 20],
        "decision.margin": "1%",
        "decision.max_time_ratio": None,
        "decision.max_memory_ratio": None,
    },
    "optimizer=adamw": {"tune.recipe": {"train.weight_decay": [0.0, 0.2]}},
    "optimizer=adamw family=mlp,resmlp": {"tune.recipe": {"train.weight_decay": [0.1, 1.0]}},
    "family=cnn": {"train.batch_size": 64, **_rates(0.01, 0.03, 0.1, 0.3, swap=0.03)},
    "family=resnet,convnext,vit": {"train.batch_size": 32},
    "task=field": {
        "data.max_held_out": 10_000,
        "train.batch_size": 256,
        "train.beta2": 0.95,
        "tune.recipe": {},
        **_rates(0.001, 0.003, 0.01, 0.03, swap=0.001),
    },
    "task=language": {
        "data.val_fraction": 0.05,
        "data.test_fraction": 0.05,
        "data.max_held_out": 2**17,
        "train.batch_size": 16,
        "train.eval_share": 0.05,  # Scoring a vocabulary costs more than its FLOPs suggest.
        "train.warmup_fraction": 0.2,
        "train.beta2": 0.95,
        "tune.recipe": {},
        **_rates(0.002, 0.004, 0.008, 0.016, swap=0.008),
    },
    "task=language optimizer=adamw": {"train.weight_decay": 0.1},
    "optimizer=sgd": _rates(0.03, 0.1, 0.3, 1.0, swap=0.1),
    "pretrained": _rates(3e-5, 1e-4, 3e-4, 1e-3, swap=1e-4),
    "source=text": {"data.tokenizer": "bpe(vocab=2048)"},
    "source=text examples<300000": {"data.tokenizer": "bytes"},  # A run would pass over its tokens too often.
    "source=text pretrained": {"data.tokenizer": "$pretrained", "data.vocab_size": "$vocabulary"},
    "metric=accuracy,auc,macro_f1": {"decision.margin": 0.005},
    "metric=psnr": {"decision.margin": 0.1},
    "metric=loss,bits_per_byte task=language": {"decision.margin": "0.5%"},
    "other_metric": {"train.select_metric": "$other_metric"},
    # What the user writes is obeyed, so these rows come last and withdraw the defaults that would work against it.
    "given=data.tokenizer": {"data.vocab_size": None},
    "source own_tokenizer": {"data.tokenizer": "$pretrained", "data.vocab_size": "$vocabulary"},
    "given=seeds": {"decision.settle_at": []},
    "given=data.val_fraction": {"data.max_held_out": None},
    "given=data.test_fraction": {"data.max_held_out": None},
}
"""The defaults of a new study folder, on top of `FROZEN`. docs/recipes.md has the measurements behind them."""

KEYS = tuple(FROZEN["all"])
"""Every dotted key that a config can set."""


def default_settings(table: Defaults, facts: Facts | None = None) -> Row:
    """Return the default of every config key for a study with these facts."""
    return {key: value for key, value in _applying(table, facts or {}).items() if key in KEYS}


def default_arguments(table: Defaults, family: str, task: str | None = None) -> Row:
    """Return the default of every argument of a built-in model family, by the argument's name."""
    values = _applying(table, {"family": family, "task": task})
    return {key.removeprefix(_ARGUMENT): value for key, value in values.items() if key.startswith(_ARGUMENT)}


def _applying(table: Defaults, facts: Facts) -> Row:
    """Merge the rows that apply. `FROZEN` supplies the keys that were added after a folder stored its table."""
    rows = (row for each in (FROZEN, table) for name, row in each.items() if _applies(name, facts))
    return {
        key: facts[value[1:]] if isinstance(value, str) and value.startswith("$") else value
        for key, value in layered(*rows).items()
    }


def _applies(name: str, facts: Facts) -> bool:
    def holds(subject: str, relation: str, value: str) -> bool:
        fact = facts.get(subject)
        if fact is None or not relation:
            return fact is not None
        if isinstance(fact, int):
            return fact < int(value) if relation == "<" else fact > int(value)
        return value in fact if isinstance(fact, frozenset) else fact in value.split(",")

    return name in ("all", REPAIRED) or all(holds(*condition) for condition in re.findall(r"(\w+)([=<>]?)(\S*)", name))


def layered(*rows: Row) -> dict[str, Any]:
    """Merge rows, with the later ones on top. A run's length and its warm-up are replaced whichever key gave them."""
    values: dict[str, Any] = {}
    for row in rows:
        if any(none_if_blank(row.get(key)) is not None for key in WARMUPS):
            values |= dict.fromkeys(values.keys() & set(WARMUPS))
        if any(none_if_blank(row.get(key)) is not None for key in LENGTHS):
            values |= dict.fromkeys(LENGTHS) | dict(row)
        else:
            values |= {key: value for key, value in row.items() if key not in LENGTHS}
    return values


def departures(values: Row, prefix: str = "") -> dict[str, Any]:
    """Return the JSON values that differ from `FROZEN`. A digest of these stays the same when a key is added."""
    return {key: value for key, value in values.items() if value != FROZEN["all"][prefix + key]}
