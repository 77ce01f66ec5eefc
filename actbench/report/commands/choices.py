"""The settings that shape a study, in a few sentences that tell the user's own values from the defaults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from actbench.config import TrainSettings
from actbench.config.defaults import LENGTHS, Row, layered
from actbench.config.recipe import is_range
from actbench.config.section import flattened
from actbench.config.settings import LEADING_TRIALS
from actbench.records import Arm, Manifest
from actbench.records.study import Resolved
from actbench.report import numbers
from actbench.report.numbers import count
from actbench.report.table import listing

_Topic = tuple[str, str, Sequence[str], Sequence[str]]
"""A title, its sentences, the keys that are always named, and the keys that are named only if the user set them."""

_TASKS = {
    "binary": "binary classification",
    "language": "predicting the next token",
    "field": "predicting a picture's pixels from their coordinates",
}
_OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD", "muon": "Muon"}


@dataclass(frozen=True)
class Choice:
    """What a study does about one topic.

    Attributes:
        topic: One word, such as "split".
        text: The sentences that describe it.
        given: The values that the user set, by config key.
        defaults: The values of the main keys that the user left alone.
    """

    topic: str
    text: str
    given: dict[str, Any]
    defaults: dict[str, Any]

    @property
    def line(self) -> str:
        keys = [
            f"{whose}: {', '.join(keys)}" for whose, keys in (("yours", self.given), ("default", self.defaults)) if keys
        ]
        return f"{self.topic.capitalize()}: {self.text} [{'; '.join(keys)}]"


def choices(resolved: Resolved) -> list[Choice]:
    """Describe the study as it is written, on the first rung if it has a ladder."""
    manifest, train = resolved.manifest, resolved.train
    settings, arms = manifest.settings, next(iter(manifest.groups().values()))
    rungs = [flattened(changes) for changes in settings.ladder.values()]
    first = rungs[0] if rungs else {}
    values, given = layered(settings.dotted(), first), {*manifest.given, *first}
    topics = [
        *_data(manifest),
        _length(arms, train, values),
        _optimizer(manifest, train),
        _schedule(manifest, train),
        _tuning(manifest, arms[0]),
        _evaluation(manifest, train),
        _seeds(manifest, arms[0]),
    ]
    found = []
    for topic, text, main, minor in topics:
        if len(rungs) > 1 and any(key in rung for key in (*main, *minor) for rung in rungs):
            text += f" That is rung {arms[0].rung}, and the others have their own values."
        own = {key: values[key] for key in dict.fromkeys((*main, *minor)) if key in given}
        found.append(Choice(topic, text, own, {key: values[key] for key in main if key not in given}))
    return found


def _data(manifest: Manifest) -> Iterator[_Topic]:
    data, settings = manifest.data, manifest.settings
    yield (
        "split",
        f"{data.source} has {data.sizes}. {data.split}".rstrip(),
        ("data.split", "data.val_fraction", "data.test_fraction"),
        ("data.group", "data.time", "data.max_held_out", "data.split_seed"),
    )
    classes = f" into {manifest.arms[0].out_dim:,} classes" * (data.task == "classification")
    target = f", with the target {settings.data.target!r}" if settings.data.target else ""
    yield (
        "task",
        f"{_TASKS.get(data.task, data.task)}{classes}{target}.",
        ("data.task",),
        ("data.target", "data.counts"),
    )
    if data.task == "language":
        tokenizer = settings.data.tokenizer or "the source's own symbols"
        vocabulary = f"{tokenizer}, with a vocabulary of {manifest.arms[0].out_dim:,}."
        yield "tokenizer", vocabulary, ("data.tokenizer",), ("data.vocab_size",)
    margin, direction = settings.decision.margin, "higher" if manifest.metric_definition.sign > 0 else "lower"
    size = f"{margin} of the baseline's score" if isinstance(margin, str) else f"{margin:g}"
    yield (
        "metric",
        f"{numbers.metric_name(manifest.metric)}, where {direction} is better, with a margin of {size}.",
        ("decision.metric", "decision.margin"),
        (),
    )


def _length(arms: Sequence[Arm], train: TrainSettings, values: Row) -> _Topic:
    batch = (
        f"{arms[0].tokens_per_step:,} tokens in {count(train.batch_size, 'window')}"
        if arms[0].tokens_per_step
        else count(train.batch_size, "example")
    )
    text = f"{numbers.span((arm.steps for arm in arms), 'step')}, each of {batch}."
    if passes := sorted(arm.passes for arm in arms if arm.passes):
        ends = dict.fromkeys(map(numbers.figure, (passes[0], passes[-1])))
        text += f" A run makes {' to '.join(ends)} passes over the training split."
    return "length", text, (next(key for key in LENGTHS if values[key] is not None), "train.batch_size"), ()


def _optimizer(manifest: Manifest, train: TrainSettings) -> _Topic:
    name = train.optimizer if manifest.own_optimizer else _OPTIMIZERS[train.optimizer]
    parts = {
        "train.weight_decay": f"weight decay {train.weight_decay:g}" if train.weight_decay else "no weight decay",
        "train.clip": f"gradients clipped to norm {train.clip:g}" if train.clip else "no clipping",
    }
    if manifest.own_optimizer:
        # A plugin has its own default for a weight decay that the config leaves at 0.
        parts = {key: text for key, text in parts.items() if train.weight_decay or key == "train.clip"}
    elif train.optimizer == "sgd":
        parts = {"train.momentum": f"momentum {train.momentum:g}", **parts}
    else:
        parts = {"train.beta2": f"betas ({train.beta1:g}, {train.beta2:g})", **parts}
    keys = ("train.optimizer", *parts)
    return "optimiser", f"{name} with {listing(parts.values())}.{_if_tuned(manifest, keys)}", keys, ("train.beta1",)


def _schedule(manifest: Manifest, train: TrainSettings) -> _Topic:
    warmup = f"{count(train.warmup, 'step')} of warm-up" if train.warmup else "no warm-up"
    then = {
        "cosine": "a cosine decay",
        "constant": "a constant rate",
        "wsd": f"a constant rate that falls linearly in the last {count(train.decay_steps, 'step')}",
        "step": f"a rate that falls to a tenth after {listing(f'{step:,}' for step in train.milestone_steps)} steps",
    }[train.schedule]
    warmups = ("train.warmup_fraction", "train.warmup_steps")
    keys = (warmups[train.warmup_steps is not None], "train.schedule")
    text = f"{warmup}, then {then}.{_if_tuned(manifest, (*keys, *warmups))}"
    return "schedule", text, keys, ("train.decay_fraction", "train.milestones", "train.final_rate_fraction")


def _if_tuned(manifest: Manifest, keys: Sequence[str]) -> str:
    tuned = [key for key in manifest.settings.tune.recipe if key in keys]
    return f" Tuned runs choose their own {listing(tuned)}." if tuned else ""


def _tuning(manifest: Manifest, arm: Arm) -> _Topic:
    tune, trials = manifest.settings.tune, [trial for trial in arm.trials if not trial.spare]
    rate, minor = numbers.setting(arm.swap.learning_rate), ("tune.trials", "tune.knobs", "tune.from_rung_below")
    if not trials:
        return "tuning", f"none. Every run has the rate {rate}.", ("tune.learning_rates", "train.learning_rate"), ()
    rates = [numbers.setting(rate) for rate in sorted({trial.learning_rate for trial in trials})]
    varied = [
        f"the rates {rates[0]} to {rates[-1]}"
        if len(rates) > 6
        else f"the rate{'s' * (len(rates) > 1)} {listing(rates)}"
    ]
    for key, values in tune.recipe.items():
        varied += [
            f"{key} from {values[0]:g} to {values[1]:g}"
            if is_range(values)
            else f"{key} as {listing(map(str, values), 'or')}"
        ]
    varied += [f"{listing(ranges)} of {name}" for name, ranges in tune.knobs.items()]
    text = f"each arm gets {count(len(trials), 'trial')} on {count(len(tune.seeds), 'seed')}"
    text += f", over {', and '.join(varied)}."
    ranges = " and of each tuned range" * (tune.revision > 1 and any(map(is_range, tune.recipe.values())))
    more = [f"up to {count(tune.extend, 'more value')} beyond each end of the grid{ranges}"] * bool(tune.extend)
    more += [f"up to {tune.max_seeds} seeds for their {LEADING_TRIALS} best trials"] * (len(tune.seed_counts) > 1)
    if more:
        text += f" If needed, all arms get {', and '.join(more)}."
    text += f" Untuned runs have the rate {rate}."
    main = ("tune.learning_rates", *["tune.recipe"] * bool(tune.recipe), "tune.seeds", "tune.extend", "tune.max_seeds")
    return "tuning", text, (*main, "train.learning_rate"), (*minor, "tune.recipe")


def _evaluation(manifest: Manifest, train: TrainSettings) -> _Topic:
    whole, unit = manifest.data.n_val, "window" if manifest.data.task == "language" else "example"
    minor = ("train.eval_examples", "train.score_examples", "train.select_metric")
    if not whole:
        return "evaluation", "none, since there is no validation split.", ("data.val_fraction",), ()

    def part(most: int | None) -> str:
        return (
            f"{most:,} of the {count(whole, f'validation {unit}')}"
            if most and most < whole
            else "the whole validation split"
        )

    metric = numbers.metric_name(train.select_metric or manifest.data.metrics[0])
    kept = f"weights with the best {metric}" if train.select == "best" else "last weights"
    during, last = part(train.eval_examples), part(train.score_examples)
    text = f"every {count(train.eval_interval, 'step')}, on {during}. The {kept} are kept"
    text += "." if last == during else f", and scored on {last}."
    if train.patience:
        text += f" A run stops after {count(train.patience, 'evaluation')} without a better {metric}."
    written = manifest.settings.train
    by_share = ["train.eval_share"] * (not (written.eval_every or written.eval_examples))
    return "evaluation", text, (*by_share, "train.eval_every", "train.select"), minor


def _seeds(manifest: Manifest, arm: Arm) -> _Topic:
    first, *later = manifest.seed_counts(arm)
    text = f"{first:,} for each arm."
    if later:
        text += f" --test goes on to {listing(map(numbers.whole, later), 'or')} while a finding is unsettled."
    return "seeds", text, ("seeds", *["decision.settle_at"] * bool(later)), ("decision.settle_at",)
