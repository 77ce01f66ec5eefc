"""Orbax checkpoints of runs in progress."""

import contextlib
import itertools
import logging
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from actbench.errors import brief
from actbench.store import CannotWrite

logger = logging.getLogger("actbench")

# Orbax's checkpointers share state within a process, so they are used synchronously and one at a time.
_orbax = threading.Lock()


class Checkpoints:
    """The last two checkpoints of runs that train together. Nothing is written, or imported, until the first save.

    Orbax spends milliseconds on each array whatever its size, so a tree is saved as one array of bytes.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def save(self, step: int, tree: Any) -> None:
        kept = {str(number) for number in (*self._steps()[-1:], step)}
        packed = {"bytes": np.concatenate([array.ravel().view(np.uint8) for array in _arrays(tree)])}
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(self._folder / str(step), packed, force=True)
        except (OSError, ValueError) as error:
            # TensorStore reports a full disk as a ValueError with RESOURCE_EXHAUSTED, as XLA does a full device.
            named = re.search("No space left on device|Disk quota exceeded", str(error))
            raise CannotWrite(self._folder.parent, named[0] if named else brief(error)) from None
        for entry in self._folder.iterdir():
            if entry.name not in kept:
                shutil.rmtree(entry, ignore_errors=True)

    def restore(self, template: Any) -> tuple[int, Any] | None:
        """The latest readable step and its tree, as host arrays. Later steps that cannot be read are deleted."""
        for step in reversed(self._steps()):
            try:
                leaves = _read(self._folder / str(step), _arrays(template))
                return step, jax.tree.unflatten(jax.tree.structure(template), leaves)
            except Exception:  # What Orbax raises depends on which file is missing or cut short.
                logger.warning("The checkpoint at step %d is incomplete. Continuing from before it.", step)
                shutil.rmtree(self._folder / str(step))
        return None

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _steps(self) -> list[int]:
        """Orbax gives a folder its name only when it is complete."""
        return sorted(int(entry.name) for entry in self._folder.glob("*") if entry.name.isdecimal())


def _read(path: Path, like: list[np.ndarray]) -> list[np.ndarray]:
    with _checkpointer() as checkpointer:
        if (path / "default").is_dir():  # A released layout, with one array per leaf.
            saved = checkpointer.restore(path / "default", {str(number): array for number, array in enumerate(like)})
            return [np.array(saved[str(number)]) for number in range(len(like))]
        *ends, size = itertools.accumulate(array.nbytes for array in like)
        packed = checkpointer.restore(path, {"bytes": np.empty(size, np.uint8)})["bytes"]
    pieces = zip(np.split(packed, ends), like, strict=True)
    return [piece.copy().view(array.dtype).reshape(array.shape) for piece, array in pieces]


def _arrays(tree: Any) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    import orbax.checkpoint as ocp

    with _orbax:
        # Orbax logs each fault at length before it raises it.
        noise = logging.getLogger("absl")
        was_disabled, noise.disabled = noise.disabled, True
        try:
            with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
                yield checkpointer
        finally:
            noise.disabled = was_disabled
