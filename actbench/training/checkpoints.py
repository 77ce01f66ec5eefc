"""Checkpoints of runs in progress, as named trees that Orbax alone can restore. docs/study-folder.md lists the keys."""

import contextlib
import logging
import re
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from actbench.errors import brief
from actbench.models import Network, Weights
from actbench.store import CannotWrite
from actbench.training import device, format1
from actbench.training.background import Background
from actbench.training.history import History
from actbench.training.step import TrainState

logger = logging.getLogger("actbench")

# Orbax's checkpointers share state within a process, so they are used synchronously and one at a time.
_orbax = threading.Lock()


class Snapshot(NamedTuple):
    """All that a pack of runs needs to continue."""

    state: TrainState
    history: History
    selected: Weights
    stacked: bool


class Checkpoints:
    """The last two checkpoints of runs that train together. Nothing is written, or imported, until the first save."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._writer = Background()

    def save(self, step: int, snapshot: Snapshot, run_ids: Sequence[str]) -> None:
        """Copy the snapshot to the host, and write it in the background.

        `run_ids` has the run of each lane. It goes into Orbax's metadata, for whoever reads a stack.
        """
        self._writer.wait()
        tree = traverse_util.unflatten_dict(_stored(snapshot))
        self._writer.submit(lambda: self._write(step, tree, run_ids))

    def wait(self) -> None:
        """Wait until the last save is on disk, and raise its error if it failed."""
        self._writer.wait()

    def _write(self, step: int, tree: dict[str, Any], run_ids: Sequence[str]) -> None:
        kept = {str(number) for number in (*self._steps()[-1:], step)}
        try:
            with _checkpointer(saving=True) as checkpointer:
                checkpointer.save(self._folder / str(step), tree, force=True, custom_metadata={"runs": list(run_ids)})
        except (OSError, ValueError) as error:
            # TensorStore reports a full disk as a ValueError with RESOURCE_EXHAUSTED, as XLA does a full device.
            named = re.search("No space left on device|Disk quota exceeded", str(error))
            raise CannotWrite(self._folder.parent, named[0] if named else brief(error)) from None
        for entry in self._folder.iterdir():
            if entry.name not in kept:
                shutil.rmtree(entry, ignore_errors=True)

    def restore(self, template: Snapshot, network: Network) -> tuple[int, Snapshot] | None:
        """The latest readable step and its snapshot, as host arrays. Later steps that cannot be read are deleted."""
        for step in reversed(self._steps()):
            try:
                return step, _read(self._folder / str(step), template, network)
            except Exception as error:  # What Orbax raises depends on which file is missing or cut short.
                if device.is_out_of_memory(error):
                    raise
                logger.warning("The checkpoint at step %d is incomplete. Continuing from before it.", step)
                shutil.rmtree(self._folder / str(step))
        return None

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _steps(self) -> list[int]:
        """Orbax gives a folder its name only when it is complete."""
        return sorted(int(entry.name) for entry in self._folder.glob("*") if entry.name.isdecimal())


def _tree(snapshot: Snapshot) -> dict[str, Any]:
    return {**snapshot.state._asdict(), "history": {**vars(snapshot.history), "weights": snapshot.selected}}


def _names(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _is_key(leaf: Any) -> bool:
    """An optimiser's state may hold a PRNG key, which is stored as its integers."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored(snapshot: Snapshot) -> dict[tuple[str, ...], np.ndarray]:
    """Copies of the arrays, by path. A single run's have no axis for lanes. Orbax refuses empty arrays."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(_tree(snapshot)):
        names, array = _names(path), np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        has_lanes = names[0] != "history" or names[1] == "weights"
        if array.size:
            arrays[names] = array[0, ...] if has_lanes and not snapshot.stacked else array
    return arrays


def _read(path: Path, template: Snapshot, network: Network) -> Snapshot:
    with _checkpointer() as checkpointer:
        if format1.is_format1(checkpointer, path):
            return Snapshot(
                *format1.read(checkpointer, path, template.state, template.history, network), template.stacked
            )
        wanted = _stored(template)
        saved = traverse_util.flatten_dict(checkpointer.restore(path, traverse_util.unflatten_dict(wanted)))

    def restored(path: Sequence[Any], like: Any) -> Any:
        if not like.size:
            return like
        if saved[_names(path)].shape != wanted[_names(path)].shape:
            raise ValueError(f"{'/'.join(_names(path))} has another shape")
        array: Any = np.array(saved[_names(path)])
        if _is_key(like):
            return jax.random.wrap_key_data(array.reshape(*like.shape, -1), impl=jax.random.key_impl(like))
        return array.reshape(like.shape)

    tree = jax.tree.map_with_path(restored, _tree(template))
    history = tree.pop("history")
    selected = history.pop("weights")
    return Snapshot(TrainState(**tree), History(**history), selected, template.stacked)


@contextlib.contextmanager
def _checkpointer(saving: bool = False) -> Iterator[Any]:
    """Both handlers use one format. Weights hardly compress, and trying takes a quarter of a small save's time."""
    import orbax.checkpoint as ocp

    with _orbax:
        # Orbax logs each fault at length before it raises it.
        noise = logging.getLogger("absl")
        was_disabled, noise.disabled = noise.disabled, True
        try:
            handler = ocp.PyTreeCheckpointHandler(use_compression=False) if saving else ocp.StandardCheckpointHandler()
            with ocp.Checkpointer(handler) as checkpointer:
                yield checkpointer
        finally:
            noise.disabled = was_disabled
