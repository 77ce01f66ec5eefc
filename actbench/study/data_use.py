"""Decides how much a run validates, checks a plan's passes over its data, and scores the constant predictor."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from actbench.config import TrainSettings
from actbench.data import Dataset, Split, TrainingData
from actbench.data.cache import cached
from actbench.data.repeated_text import size_of
from actbench.data.tokens.dataset import TokenDataset
from actbench.errors import InputError
from actbench.records import Scores, digest
from actbench.tasks.heads import Language, Regression
from actbench.tasks.scoring import Scorer
from actbench.training.evaluation import constant_columns, scored_examples, scores_of, validated_examples
from actbench.training.workload import Workload

if TYPE_CHECKING:
    from actbench.study.arms import PlannedArm

MANY_PASSES = 4
"""More passes than this over a text draw a warning. Classifiers are usually trained for many more, and draw none."""
_LARGE_BYTES = 2**24
_SLOW_VALIDATION_FLOPS = 1e12
_STEP_PASSES = 3
"""A training step counts as this many forward passes over its batch."""
_FEWEST_EXAMPLES, _FEWEST_TOKENS, _FEWEST_OF_A_CLASS = 1024, 8192, 30


def within_share(train: TrainSettings, data: TrainingData, study: TrainSettings | None) -> TrainSettings:
    """Resolve `train.eval_share` into `eval_every`, `eval_examples` and `score_examples`, so that no run ID has it.

    The evaluations during training may take that share of training's work, and so may the last pass, which scores the
    selected weights. The evaluations first fall from 20 to 10, then score fewer examples, down to the fewest on which
    weights can be selected, and then become rarer still. Nothing depends on the activation or on the model's size.

    Args:
        train: The settings of a comparison group, with their length in steps.
        data: The data, cut to the model's context.
        study: The settings without any ablation, which size the last pass so that all scores are of the same examples.
            None keeps the whole split, as the rungs of a ladder need.
    """
    changes: dict[str, int | None] = {"eval_share": None}
    if data.val is None:
        return train.model_copy(update=changes)
    scored = min(len(data.val), train.score_examples or len(data.val))
    if study and (allowed := _allowance(study)) is not None and allowed < scored and not train.score_examples:
        scored = min(scored, max(allowed, _fewest_examples(data, data.val)))
        changes["score_examples"] = scored if scored < len(data.val) else None
    # An evaluation is padded to a batch that can hold the sample of training examples, so fewer save nothing.
    padded = len(data.sample)
    if (allowed := _allowance(train)) is not None and allowed < (1 + min(20, train.steps)) * max(scored, padded):
        fewest = min(scored, _fewest_examples(data, data.val))
        count = next((count for count in (10, 5, 4, 2) if allowed // (1 + count) >= max(fewest, padded)), 1)
        examples = max(fewest, allowed // (1 + count))
        changes |= {"eval_every": -(-train.steps // count), "eval_examples": examples if examples < scored else None}
    return train.model_copy(update=changes)


def _allowance(train: TrainSettings) -> int | None:
    """Return the examples whose forward passes make `eval_share` of a run's work, or None if it does not apply."""
    if train.eval_share is None or train.eval_every or train.eval_examples:
        return None
    return int(train.eval_share * _STEP_PASSES * train.steps * train.batch_size)


def _fewest_examples(data: TrainingData, val: Split) -> int:
    """Return the size of the smallest random part of the validation split that can select weights or a rate."""
    if isinstance(data.task, Language):
        return max(len(data.sample), -(-_FEWEST_TOKENS // data.in_shape[0]))
    if isinstance(data.task, Regression):
        return _FEWEST_EXAMPLES
    rarest = np.unique(data.task.labels(val.y[:]), return_counts=True)[1].min()
    return max(_FEWEST_EXAMPLES, math.ceil(_FEWEST_OF_A_CLASS * len(val) / rarest))


def data_warnings(arms: Sequence["PlannedArm"]) -> Iterator[str]:
    passes = max(arm.record.passes or 0 for arm in arms)
    if arms[0].dataset.training.task.name == "language" and passes > MANY_PASSES:
        yield (
            f"A run makes up to {passes:,.1f} passes over the training text. With more than {MANY_PASSES}, "
            "the study also measures how each arm overfits, which says little about training on fresh text. "
            "Give more text, or fewer steps."
        )
    ratio = max(_validation_ratio(arm.workload) for arm in arms)
    if ratio > 1 and arms[0].dataset.training.streamed:
        yield (
            f"Validation takes about {ratio:,.1f} times the work of training. train.eval_examples limits it during "
            "training, and train.score_examples also limits the last evaluation."
        )


def validation_batches(workload: Workload) -> float:
    """Return the number of examples that a run validates on over all its evaluations, in units of a training batch."""
    train = workload.train
    evaluations = 1 + -(-train.steps // train.eval_interval)
    return (validated_examples(workload) * evaluations + scored_examples(workload)) / train.batch_size


def _validation_ratio(workload: Workload) -> float:
    """Return the work of validating over that of training, or 0 if validating is quick anyway."""
    steps = validation_batches(workload) / _STEP_PASSES
    return steps / workload.train.steps if steps * workload.counts.flops > _SLOW_VALIDATION_FLOPS else 0


def check_validation(arm: "PlannedArm") -> None:
    """Refuse validation examples on which training could not compute its metrics."""
    workload = arm.workload
    data, most = workload.data, validated_examples(workload)
    if data.val is None:
        return
    if most * (data.in_shape[0] if data.task.name == "language" else 1) >= 2**31:
        raise InputError(
            "the validation split has over 2**31 tokens, which is too many to score during training. "
            "Set train.eval_examples, or lower data.val_fraction."
        )
    if (part := data.val_subset(most)) is not None and part is not data.val:
        for name, value in arm.scorer.summarise(constant_columns(arm.scorer, part)).items():
            if not np.isfinite(value) and name not in arm.scorer.plugins:
                key = "eval_examples" if most == workload.train.eval_examples else "score_examples"
                raise InputError(f"train.{key}={most} leaves too few examples to measure {name}. Raise it.")


def constant_val(scorer: Scorer, data: TrainingData, most: int | None = None) -> Scores | None:
    """Return the constant predictor's scores on `most` validation examples. Those of many are kept in the cache."""
    subject = "the constant predictor on the validation split, whose scores a diverged run gets"

    def scores(val: Split) -> Scores:
        return scores_of(scorer, constant_columns(scorer, val), subject)

    if (val := data.val_subset(most)) is None:
        return None
    if not data.streamed or val.y.nbytes < _LARGE_BYTES or scorer.plugins:
        return scores(val)
    key = f"constant-{digest([data.fingerprint, data.in_shape, scorer.names, len(val)])}"
    return Scores.model_validate_json(
        str(cached(key, lambda: {"json": np.array(scores(val).model_dump_json())})["json"])
    )


def token_counts(dataset: Dataset) -> dict[str, int]:
    """Return the number of tokens in each split, without unscored repeats, or nothing if the data is not tokens."""
    parts = dataset.parts if isinstance(dataset, TokenDataset) else {}
    return {name: len(part.tokens) - size_of(part.repeats) for name, part in parts.items()}
