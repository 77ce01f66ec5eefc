"""Decides how often a run validates, and on how many examples, where the config leaves that to `train.eval_share`.

A forward pass counts as a third of a step. All arms get the first of these that fits the share: 20 evaluations of the
whole validation split; 10 of as many fixed examples as fit; or 5, 4, 2 or 1, so that each still has 1,024 examples and
about 30 of the rarest class, or 128 windows and 8,192 tokens. The last pass, which scores the selected weights, gets
half the share. The test split is always scored whole.
"""

import math

import numpy as np

from actbench.config import TrainSettings
from actbench.data import Split, TrainingData
from actbench.tasks.heads import Language, Regression
from actbench.training.evaluation import statistics_rows

STEP_PASSES = 3
"""A training step counts as this many forward passes over its batch."""
_FEWEST_EXAMPLES, _FEWEST_TOKENS, _FEWEST_OF_A_CLASS = 1024, 8192, 30


def within_share(
    train: TrainSettings, data: TrainingData, study: TrainSettings | None, has_statistics: bool
) -> TrainSettings:
    """Resolve `train.eval_share` into `eval_every`, `eval_examples` and `score_examples`, so that no run ID has it.

    The evaluations during training may take that share of training's work, and the last pass, which scores the
    selected weights, half as much. The evaluations first fall from 20 to 10, then score fewer examples, down to the
    fewest on which weights can be selected, and then become rarer still. Nothing depends on the activation.

    Args:
        train: The settings of a comparison group, with their length in steps.
        data: The data, cut to the model's context.
        study: The settings without any ablation, which size the last pass so that all scores are of the same examples.
            None keeps the whole split, as the rungs of a ladder need.
        has_statistics: Whether the model has batch statistics, which are measured afresh before each evaluation.
    """
    changes: dict[str, int | None] = {"eval_share": None}
    if data.val is None:
        return train.model_copy(update=changes)
    scored = min(len(data.val), train.score_examples or len(data.val))
    if study and (allowed := _allowance(study)) is not None and allowed // 2 < scored and not train.score_examples:
        scored = min(scored, max(allowed // 2, _fewest_examples(data, data.val)))
        changes["score_examples"] = scored if scored < len(data.val) else None
    # An evaluation is padded to a batch that can hold the sample of training examples, so fewer save nothing.
    padded = len(data.sample)
    measured = statistics_rows(data.n_train, train.micro_batch).size if has_statistics else 0
    usual = (1 + min(20, train.steps)) * (max(scored, padded) + measured)
    if (allowed := _allowance(train)) is not None and allowed < usual:
        fewest = min(scored, _fewest_examples(data, data.val))
        count = next((count for count in (10, 5, 4, 2) if allowed // (1 + count) - measured >= max(fewest, padded)), 1)
        examples = max(fewest, allowed // (1 + count) - measured)
        changes |= {"eval_every": -(-train.steps // count), "eval_examples": examples if examples < scored else None}
    return train.model_copy(update=changes)


def _allowance(train: TrainSettings) -> int | None:
    """Return the examples whose forward passes make `eval_share` of a run's work, or None if it does not apply."""
    if train.eval_share is None or train.eval_every or train.eval_examples:
        return None
    return int(min(train.eval_share * STEP_PASSES * train.steps * train.batch_size, 2.0**62))


def _fewest_examples(data: TrainingData, val: Split) -> int:
    """Return the size of the smallest random part of the validation split that can select weights or a rate."""
    if isinstance(data.task, Language):
        return max(len(data.sample), -(-_FEWEST_TOKENS // data.in_shape[0]))
    if isinstance(data.task, Regression):
        return _FEWEST_EXAMPLES
    rarest = np.unique(data.task.labels(val.y[:]), return_counts=True)[1].min()
    return max(_FEWEST_EXAMPLES, math.ceil(_FEWEST_OF_A_CLASS * len(val) / rarest))
