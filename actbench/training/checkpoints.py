"""Checkpoints of runs in progress, as named trees that Orbax alone can restore. docs/study-folder.md lists the keys.

Damage is judged from the CRC-32 of each file in checksums.json, and never from the error that a restore raises. A
checkpoint without that list is damaged if its metadata or an array is missing or cut short. Orbax reads a path as a
glob pattern, so a folder with a name such as lr[0.1] is reached through a link in the temporary folder.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shutil
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from actbench.errors import ActbenchError, brief
from actbench.models import Network, Weights
from actbench.store import CannotWrite, migrate
from actbench.training.step import TrainState


class Background:
    """Does one job at a time on a thread of its own. A caller waits for the last job, which bounds their memory."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._latest: concurrent.futures.Future[None] | None = None

    def submit(self, job: Callable[[], None]) -> None:
        """Start the job once the one before it has ended. If that one failed, its error is raised instead."""
        with self._lock:
            self.wait()
            self._latest = self._pool.submit(job)

    def wait(self) -> None:
        """Wait for the latest job, and raise its error if it failed."""
        if self._latest:
            self._latest.result()


CHECKSUMS = "checksums.json"
_INDEX = "manifest.ocdbt"
_WRITTEN = "ocdbt.process_0"
"""Orbax writes the arrays into a database in this folder, and then merges that into one in the checkpoint's root."""
_DAMAGE_STATUSES = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND")
"""TensorStore's statuses for a file that is corrupt, cut short or missing."""
_PLAIN = re.compile(r"(?!/(gs|s3|az|hf)/|.*\.__lock)[\w/.-]+", re.ASCII)
"""Paths that Orbax takes as they are. It reads those four root folders as cloud storage, and reserves that suffix."""


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """Yield the folder's path, or a temporary link to it if Orbax might misread the path.

    Orbax uses a path as a glob pattern, so under `lr[0.1]` it would not find the files that it has just written.
    """
    folder = folder.resolve()
    with contextlib.ExitStack() as exits:
        if not _PLAIN.fullmatch(str(folder)):
            with contextlib.suppress(OSError):  # Where no link can be made, most names still work as they are.
                parent = None if _PLAIN.fullmatch(tempfile.gettempdir()) else "/tmp"
                link = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="actbench-", dir=parent)), "link")
                link.symlink_to(folder, target_is_directory=True)
                folder = link
        yield folder


def write_checksums(checkpoint: Path) -> None:
    """Write a checksum of each file. Orbax keeps none for the arrays, and would restore a changed byte silently."""
    files = sorted(file for file in checkpoint.rglob("*") if file.is_file())
    checksums = {file.relative_to(checkpoint).as_posix(): _checksum(file) for file in files}
    (checkpoint / CHECKSUMS).write_text(json.dumps(checksums))


def damage(checkpoint: Path) -> str | None:
    """Return what is wrong with the checkpoint's files, or None if they are whole.

    An error that says nothing about their content, such as a refused permission or a lack of memory, is raised.
    """
    checksums = _json(checkpoint / CHECKSUMS)
    if not checksums:
        return _damage_without_checksums(checkpoint)
    for name, checksum in checksums.items():
        try:
            if _checksum(checkpoint / name) != checksum:
                return f"{name} has changed since it was written"
        except FileNotFoundError:
            return f"{name} is missing"
    return None


def _damage_without_checksums(checkpoint: Path) -> str | None:
    """Read every file that a restore needs, since the checkpoint has no list of checksums to compare with."""
    root = migrate.tree_folder(checkpoint)
    for file in (checkpoint / "_CHECKPOINT_METADATA", root / "_METADATA"):
        if not _json(file):
            return f"{file.name} is missing or cut short"
    try:
        database = _database(root if (root / _INDEX).exists() else root / _WRITTEN)
        keys = database.list().result()
        # A value whose file is gone reads as empty.
        if keys and all(database.read(key).result().value for key in keys):
            return None
    except ValueError as error:
        if not str(error).startswith(_DAMAGE_STATUSES):
            raise
    return "arrays are missing or cut short"


def _database(folder: Path) -> Any:
    import tensorstore

    return tensorstore.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}).result()


def _json(file: Path) -> dict[str, Any] | None:
    """Return the file's JSON object, or None if the file is missing or holds something else."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError, UnicodeDecodeError):
        return None
    return content if isinstance(content, dict) else None


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


logger = logging.getLogger("actbench")

# Orbax's checkpointers share state within a process, so they are used synchronously and one at a time.
_orbax = threading.Lock()
_UNFINISHED = ".unfinished"
_LEFT_BY_A_KILL = re.compile(r"\d+\.(unfinished|orbax-checkpoint-tmp).*")


class CannotRestore(ActbenchError):
    """A checkpoint failed to restore, and nothing shows that it is damaged. Its runs crash, and it stays as it is."""


class Snapshot(NamedTuple):
    """All that a pack of runs needs to continue."""

    state: TrainState
    history: Any
    """The loop's `History`: a dataclass of host arrays, whose fields are stored by name."""
    selected: Weights
    stacked: bool


class Checkpoints:
    """The last two checkpoints of runs that train together. Nothing is written, or imported, until the first save."""

    def __init__(self, folder: Path, damaged: Path | None = None) -> None:
        """A damaged checkpoint is moved into the folder `damaged`, or else beside `folder`."""
        self._folder = folder.absolute()
        self._damaged = damaged or self._folder.parent
        self._writer = Background()

    def exist(self) -> bool:
        return bool(self._steps())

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
        """Write a checkpoint. It gets its name when it is complete, and only then are older ones deleted."""
        unfinished, finished = self._folder / f"{step}{_UNFINISHED}", self._folder / str(step)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with plainly_named(self._folder) as folder, _checkpointer(saving=True) as checkpointer:
                checkpointer.save(folder / unfinished.name, tree, force=True, custom_metadata={"runs": list(run_ids)})
            write_checksums(unfinished)
            shutil.rmtree(finished, ignore_errors=True)
            unfinished.rename(finished)
        except (OSError, ValueError) as error:
            # TensorStore reports a full disk as a ValueError with RESOURCE_EXHAUSTED, as XLA does a full device.
            named = re.search("No space left on device|Disk quota exceeded", str(error))
            raise CannotWrite(self._folder.parent, named[0] if named else brief(error)) from None
        outdated = [str(earlier) for earlier in self._steps() if earlier < step][:-1]
        for entry in self._folder.iterdir():
            if entry.name in outdated or _LEFT_BY_A_KILL.fullmatch(entry.name):
                shutil.rmtree(entry, ignore_errors=True)

    def restore(self, template: Snapshot, network: Network) -> tuple[int, Snapshot] | None:
        """Return the latest undamaged step and its snapshot as host arrays, and set aside any later, damaged ones.

        Damage is judged from the files, and never from an error in restoring them, which raises CannotRestore.
        """
        for step in reversed(self._steps()):
            try:
                with plainly_named(self._folder) as folder:
                    if not (fault := damage(folder / str(step))):
                        migrate.finish_merge(folder / str(step), _database)
                        saved, recipe = _read(folder / str(step), template, network), template.state.recipe
                        return step, saved._replace(state=saved.state._replace(recipe=jax.device_get(recipe)))
                self._set_aside(step, fault)
            except Exception as error:
                raise CannotRestore(
                    f"the checkpoint at step {step} is kept, but restoring it raised {brief(error).rstrip('.')}. "
                    f"If that lasts, remove {self._folder} to start from step 0"
                ) from error
        return None

    def delete(self) -> None:
        """Delete the checkpoints, once the records of their runs are written."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _set_aside(self, step: int, damage: str) -> None:
        self._damaged.mkdir(parents=True, exist_ok=True)
        names = (self._damaged / f"{self._folder.name}.{step}.{number}" for number in itertools.count(1))
        moved = (self._folder / str(step)).rename(next(name for name in names if not name.exists()))
        message = "The checkpoint at step %d is incomplete. Continuing from before it. Its %s, and it is now in %s."
        logger.warning(message, step, damage, moved)

    def _steps(self) -> list[int]:
        """List the saved steps. An error in listing is raised, since taking it for none would start the runs again."""
        try:
            return sorted(int(entry.name) for entry in self._folder.iterdir() if entry.name.isdecimal())
        except (FileNotFoundError, NotADirectoryError):
            return []


def _tree(snapshot: Snapshot) -> dict[str, Any]:
    """Return the tree that is stored. It lacks the recipe, which follows from the run's ID."""
    return {
        **snapshot.state._replace(recipe=None)._asdict(),
        "history": {**vars(snapshot.history), "weights": snapshot.selected},
    }


def _names(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _is_key(leaf: Any) -> bool:
    """Whether the leaf is a PRNG key, as an optimiser's state may hold. It is stored as its integers."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored(snapshot: Snapshot) -> dict[tuple[str, ...], np.ndarray]:
    """Copy the arrays to the host, by path. A single run's lose the axis for lanes. Orbax refuses empty arrays."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(_tree(snapshot)):
        names, array = _names(path), np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        has_lanes = names[0] != "history" or names[1] == "weights"
        if array.size:
            arrays[names] = array[0, ...] if has_lanes and not snapshot.stacked else array
    return arrays


def _read(path: Path, template: Snapshot, network: Network) -> Snapshot:
    with _checkpointer() as checkpointer:
        is_unnamed = migrate.is_unnamed(checkpointer, path)
        # Only a probed run has its largest activations, and probes may be switched on or off before a run continues.
        largest = None if is_unnamed else checkpointer.metadata(path).item_metadata.tree["history"].get("largest")
        history = dataclasses.replace(template.history, largest=np.zeros(largest.shape if largest else 0))
        template = template._replace(history=history)
        wanted = _stored(template._replace(stacked=template.stacked or is_unnamed))
        if is_unnamed:
            saved = migrate.named_arrays(checkpointer, path, wanted, network.leaves)
        else:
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
    return Snapshot(TrainState(**tree), type(template.history)(**history), selected, template.stacked)


@contextlib.contextmanager
def _checkpointer(saving: bool = False) -> Iterator[Any]:
    """Yield Orbax's checkpointer. Saves are not compressed: weights hardly shrink, and trying takes much time."""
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
