"""Checks a plan's passes over its data and its work of validating, and scores the constant predictor."""

from collections.abc import Iterator, Sequence

import numpy as np

from actbench.data import Dataset, Split, TrainingData
from actbench.data.cache import cached
from actbench.data.repeated_text import size_of
from actbench.data.tokens.dataset import TokenDataset
from actbench.errors import InputError
from actbench.records import Scores, digest
from actbench.study.arms import PlannedArm
from actbench.study.evaluation_share import STEP_PASSES
from actbench.tasks.scoring import Scorer
from actbench.training.evaluation import constant_columns, scored_examples, scores_of, validated_examples
from actbench.training.workload import Workload

MANY_PASSES = 4
"""More passes than this over a text draw a warning. Classifiers are usually trained for many more, and draw none."""
_LARGE_BYTES = 2**24
_SLOW_VALIDATION_FLOPS = 1e12


def data_warnings(arms: Sequence[PlannedArm]) -> Iterator[str]:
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
    steps = validation_batches(workload) / STEP_PASSES
    return steps / workload.train.steps if steps * workload.counts.flops > _SLOW_VALIDATION_FLOPS else 0


def check_validation(arm: PlannedArm) -> None:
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
