"""The order in which a run sees its examples."""

import numpy as np


class BatchOrder:
    """A function of the seed and the step alone: it is the same for every arm, and needs no checkpoint.

    Epochs follow each other without a gap, so every batch is full and every example is seen equally often.
    """

    def __init__(self, examples: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._latest = (-1, np.empty(0, np.int32))

    def indices(self, start: int, steps: int) -> np.ndarray:
        """The rows of `steps` batches, from step `start` on."""
        n, first, end = self._examples, start * self._batch_size, (start + steps) * self._batch_size
        pieces = [self._epoch(e)[max(first - e * n, 0) : end - e * n] for e in range(first // n, -(-end // n))]
        return np.concatenate(pieces).reshape(steps, self._batch_size)

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._latest[0] != epoch:
            rows = np.arange(self._examples)
            if self._shuffle:
                np.random.default_rng([self._seed, epoch]).shuffle(rows)
            self._latest = (epoch, rows.astype(np.int32))
        return self._latest[1]
