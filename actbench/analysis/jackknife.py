"""The uncertainty that the choice of test examples adds to a difference between two arms.

All seeds and both arms are scored on the same test examples, so this sampling noise does not average out over seeds.
Leaving the same block of examples out of every run, one block at a time, shows how far the differences of all seeds
move together.

A block is one example, a group, or a stretch of time, of which n rows make n^(1/3) and at least 5. AUC has 20 to 100
fixed random blocks, and text about sqrt(n) passages of neighbouring windows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actbench.tasks.metrics import Columns, Metric, joined

_FEWEST_BLOCKS, _MOST_BLOCKS = 20, 100
_WORK = 200_000  # Sets the number of blocks for a metric such as AUC: about this many examples are rescored per run.


@dataclass(frozen=True)
class SampleNoise:
    """The variance that the choice of test examples adds to a mean difference, whatever the number of seeds."""

    variance: float
    blocks: int


def leave_out(metric: Metric, columns: Columns, text: bool) -> np.ndarray:
    """Compute one run's metric with each block of examples left out in turn.

    All runs share the blocks. A column `block` gives them where examples are not independent, as the rows of a group
    or of a stretch of time are not. Otherwise they depend only on the number of examples.

    Args:
        metric: The metric to compute.
        columns: The per-example scores that the metric reads, each of shape (examples,).
        text: Whether the examples are consecutive windows of a text, which are left out in contiguous blocks.

    Returns:
        The metric without each block, of shape (blocks,).
    """
    entries = columns[metric.reads[0]].shape[-1]
    with np.errstate(all="ignore"):
        if "block" in columns:
            blocks = np.unique(columns["block"], return_inverse=True)[1]
        else:
            blocks = _passages_of(columns, entries) if text else np.arange(entries)
        if metric.of_means:
            return _from_sums(metric, columns, blocks)
        if not text:
            blocks = _joined_at_random(blocks)
        kept = (blocks != block for block in range(blocks.max() + 1))
        return np.array([metric.compute({name: values[keep] for name, values in columns.items()}) for keep in kept])


def by_passage(columns: Columns) -> Columns:
    """Join a text's scores into one entry for each block of the jackknife. `leave_out` gives the same for both."""
    blocks, starts = np.unique(_passages_of(columns, len(columns["count"])), return_index=True)
    return {**joined(columns, starts), "passage": blocks}


def sample_noise(candidate: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> SampleNoise | None:
    """Estimate the sampling variance from the `leave_out` results of two arms' runs, paired by seed.

    The estimate is the mean covariance between the differences of two distinct seeds. Noise that a seed does not share
    with the others is already in the variance over seeds, and is not counted twice. Returns None if there are too
    few seeds or blocks, or if a value is not finite.
    """
    if len(candidate) < 2 or len({len(run) for run in (*candidate, *baseline)}) > 1:
        return None
    with np.errstate(all="ignore"):
        moves = np.array(candidate) - np.array(baseline)
    seeds, blocks = moves.shape
    if blocks < 2 or not np.isfinite(moves).all():
        return None
    moves -= moves.mean(axis=1, keepdims=True)
    covariance = (np.square(moves.sum(axis=0)).sum() - np.square(moves).sum()) / (seeds * (seeds - 1))
    return SampleNoise(max(0.0, float(covariance) * (blocks - 1) / blocks), blocks)


def _from_sums(metric: Metric, columns: Columns, blocks: np.ndarray) -> np.ndarray:
    """A fast `leave_out` for a metric that depends only on column means: subtract each block's sum from the total."""
    counts = np.asarray(columns["count"], np.float64) if "count" in columns else np.ones(len(blocks))

    def rest(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(blocks, values)
        return sums.sum() - sums

    sizes = rest(counts)
    return metric.compute(
        {name: (rest(values * counts) / sizes)[:, None] for name, values in columns.items() if name != "count"}
    )


def _passages_of(columns: Columns, entries: int) -> np.ndarray:
    return columns["passage"] if "passage" in columns else _passages(entries)


def _passages(windows: int) -> np.ndarray:
    """Assign n windows of text to about sqrt(n) contiguous blocks, since neighbouring windows are correlated."""
    return np.arange(windows) * min(windows, max(_FEWEST_BLOCKS, math.isqrt(windows))) // windows


def _joined_at_random(blocks: np.ndarray) -> np.ndarray:
    """Join whole blocks into few enough to score a metric again without each."""
    count = min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, _WORK // len(blocks)))
    return (np.random.default_rng(0).permutation(blocks.max() + 1) % count)[blocks]
