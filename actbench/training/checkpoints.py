"""Orbax checkpoints of runs in progress."""

import contextlib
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

# Orbax's managers share state within a process, so they are used synchronously and one at a time.
_orbax = threading.Lock()


class Checkpoints:
    """The checkpoints of runs that train together. Nothing is written, or imported, until the first save."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def save(self, step: int, tree: Any) -> None:
        import orbax.checkpoint as ocp

        arrays = _numbered(tree)
        try:
            with self._manager() as manager:
                manager.save(step, args=ocp.args.StandardSave(arrays))
        except (OSError, ValueError) as error:
            # TensorStore reports a full disk as a ValueError with RESOURCE_EXHAUSTED, as XLA does a full device.
            named = re.search("No space left on device|Disk quota exceeded", str(error))
            raise CannotWrite(self._folder.parent, named[0] if named else brief(error)) from None

    def restore(self, template: Any) -> tuple[int, Any] | None:
        """The latest readable step and its tree, as host arrays. Later steps that cannot be read are deleted."""
        steps = sorted(int(entry.name) for entry in self._folder.glob("*") if entry.name.isdecimal())
        for step in reversed(steps):
            import orbax.checkpoint as ocp

            try:
                with self._manager() as manager:
                    saved = manager.restore(step, args=ocp.args.StandardRestore(_numbered(template)))
                leaves = [np.array(saved[str(number)]) for number in range(len(saved))]
                return step, jax.tree.unflatten(jax.tree.structure(template), leaves)
            except Exception:  # What Orbax raises depends on which file is missing or cut short.
                logger.warning("The checkpoint at step %d is incomplete. Continuing from before it.", step)
                # Orbax would silently refuse to save at or below it.
                shutil.rmtree(self._folder / str(step))
        return None

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextlib.contextmanager
    def _manager(self) -> Iterator[Any]:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
        )
        with _orbax:
            # Orbax logs each fault at length before it raises it.
            noise = logging.getLogger("absl")
            was_disabled, noise.disabled = noise.disabled, True
            try:
                with ocp.CheckpointManager(self._folder, options=options) as manager:
                    yield manager
            finally:
                noise.disabled = was_disabled


def _numbered(tree: Any) -> dict[str, np.ndarray]:
    return {str(number): np.asarray(leaf) for number, leaf in enumerate(jax.tree.leaves(tree))}
