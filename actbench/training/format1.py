"""Reading the checkpoints of format 1, so that a run which that release stopped continues where it was.

Such a checkpoint has no names. It holds the arrays of the state, the history and the selected weights, in the order of
their fields, either joined into one array of bytes or numbered under `default`. The parameters are one vector, with the
decayed arrays first, and so is each of the optimiser's moments. The model's other arrays follow the order of its graph.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from actbench.models import Network, Weights
from actbench.models.network import Leaf
from actbench.training.history import History
from actbench.training.step import TrainState


def is_format1(checkpointer: Any, path: Path) -> bool:
    return (path / "default").is_dir() or "bytes" in checkpointer.metadata(path).item_metadata.tree


def read(
    checkpointer: Any, path: Path, state: TrainState, history: History, network: Network
) -> tuple[TrainState, History, Weights]:
    """The checkpoint's state, history and selected weights. The given ones supply the shapes and types."""
    trained = sorted((leaf for leaf in network.leaves if leaf.trained), key=lambda leaf: not _decayed(leaf))
    untrained = [leaf.path for leaf in network.leaves if not leaf.trained]
    lanes = len(state.learning_rate)
    params: Any = jax.tree.structure(state.params)

    def is_whole(node: Any) -> bool:
        """Whether format 1 stored this subtree in another form than leaf by leaf."""
        return isinstance(node, Weights) or (isinstance(node, dict) and jax.tree.structure(node) == params)

    def stored_like(node: Any) -> list[np.ndarray]:
        if not is_whole(node):
            return [np.asarray(node)]
        others = [np.asarray(network.named(node)[name]) for name in untrained] if isinstance(node, Weights) else []
        return [np.empty((lanes, network.size), np.float32), *others]

    def rebuilt(node: Any, arrays: Iterator[np.ndarray]) -> Any:
        if not is_whole(node):
            return next(arrays)
        pieces = np.split(next(arrays), list(itertools.accumulate(leaf.size for leaf in trained))[:-1], axis=1)
        named = {leaf.path: piece.reshape(lanes, *leaf.shape) for leaf, piece in zip(trained, pieces, strict=True)}
        if isinstance(node, Weights):
            return network.from_named(named | {name: next(arrays) for name in untrained})
        return network.map_params(lambda leaf: named[leaf.path])

    of_state = state.weights, state.opt_state, state.learning_rate, state.augment_key, state.statistics
    fields = *of_state, history, state.weights
    like = [array for node in jax.tree.leaves(fields, is_leaf=is_whole) for array in stored_like(node)]
    arrays = iter(_arrays(checkpointer, path, like))
    weights, *rest, history, selected = jax.tree.map(lambda node: rebuilt(node, arrays), fields, is_leaf=is_whole)
    return TrainState(*weights, *rest), history, selected


def _decayed(leaf: Leaf) -> bool:
    """Format 1's rule, which fixes the order of its vectors whatever the rule is today."""
    return len(leaf.shape) > 1 and not leaf.is_knob and re.split("[/.]", leaf.path)[-1] not in ("bias", "scale")


def _arrays(checkpointer: Any, path: Path, like: list[np.ndarray]) -> list[np.ndarray]:
    if (path / "default").is_dir():
        saved = checkpointer.restore(path / "default", {str(number): array for number, array in enumerate(like)})
        return [np.array(saved[str(number)]) for number in range(len(like))]
    *ends, size = itertools.accumulate(array.nbytes for array in like)
    packed = checkpointer.restore(path, {"bytes": np.empty(size, np.uint8)})["bytes"]
    pieces = zip(np.split(packed, ends), like, strict=True)
    return [piece.copy().view(array.dtype).reshape(array.shape) for piece, array in pieces]
