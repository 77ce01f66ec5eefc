"""Reads study folders of formats 1 and 2. No other module knows how their files differ from today's.

Everything here converts in memory, so reporting on an old folder writes nothing. Running a config in one adds
defaults.json and specs.json and then replaces study.json. Each of those writes is atomic, so a kill does no harm.

Format 1 is that of release 0.1.0, and format 2 that of release 0.2.0. Both ran under the frozen defaults. Both had
faults that made some runs wrong, and `store.faults` marks the arms that hold such runs.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from actbench.config.defaults import KEYS, departures
from actbench.records import FORMAT_VERSION, Arm, Computation, Look, Manifest, Shape


def manifest(stored: Mapping[str, Any]) -> Manifest:
    """Return the manifest in the content of a study.json of any format up to today's."""
    found = Manifest.model_validate(stored)
    if found.format == FORMAT_VERSION:
        return found
    # Format 1 has an arm's name only for a formula, and keeps it there.
    arms = [
        arm.model_copy(update={"given_name": arm.given_name or (arm.formula and arm.formula.name)})
        for arm in found.arms
    ]
    given = tuple(key for key, value in departures(found.settings.dotted()).items() if key in KEYS)
    return found.model_copy(update={"format": FORMAT_VERSION, "arms": tuple(arms), "given": given})


def origin(stored: Any) -> dict[str, Any]:
    """Return the content of origin.json as a dictionary. Format 1 has only the list of places."""
    return stored if isinstance(stored, dict) else {"places": stored}


def computations(folder: Path, stored: Mapping[str, Any]) -> Iterator[tuple[str, Computation]]:
    """Yield each key of which format 2 noted what it stands for, in programs.json and in study.json.

    Losing those notes can cost retraining, but serves no stale run, because each record has its own signature.
    """
    notes = list(stored.get("key_uses", ()))
    with contextlib.suppress(OSError, ValueError, TypeError):
        notes += json.loads((folder / "programs.json").read_bytes())
    for note in notes:
        with contextlib.suppress(KeyError, TypeError):
            digests = note["spec"], note["source_key"], note["behaviour"]
            yield note["key"], Computation(*digests, tuple(note["mends"]), note["tracer"])


def has_other_code(before: Arm, params: int, new: Shape | None) -> bool:
    """Whether the size or the curve shows that a user's code has changed, which is all that format 1 knows of it."""
    if before.swap.signature:
        return False
    return before.params != params or bool(before.shape and new and before.shape.contradicts(new, 1e-3))


def look(found: Look, number: int, copies: Sequence[Look], stored: Mapping[str, Any]) -> Look:
    """Complete a line of the ledger. A look of format 1 recorded no settings, so it gets those of the study.json.

    The look's copy under `questions/` keeps them once study.json is replaced. If both are lost, it stays without.
    """
    if found.config is not None:
        return found
    for copy in copies:
        if copy.assumed and (copy.key, copy.time) == (found.key, found.time):
            return copy
    found = found.model_copy(update={"number": number})
    with contextlib.suppress(ValueError):
        if stored and "looks" not in stored:
            return found.model_copy(update={"assumed": True}).frozen(manifest(stored))
    return found


def tree_folder(checkpoint: Path) -> Path:
    """Return the folder of a checkpoint that holds its arrays. One layout of format 1 has a subfolder for them."""
    return checkpoint / "default" if (checkpoint / "default").is_dir() else checkpoint


def finish_merge(checkpoint: Path, database: Callable[[Path], Any]) -> None:
    """Complete a checkpoint of format 1 in a folder with a name like `lr[0.1]`, where Orbax skipped its last step."""
    import tensorstore

    root = tree_folder(checkpoint)
    if not (root / "manifest.ocdbt").exists():
        written, merged = database(root / "ocdbt.process_0"), database(root)
        with tensorstore.Transaction(atomic=True) as transaction:
            for key in written.list().result():
                merged.with_transaction(transaction)[key] = written[key]


Arrays = dict[tuple[str, ...], np.ndarray]
_FIELDS = (
    *("params", "model_state", "opt_state", "learning_rate", "augment_key"),
    *(
        f"statistics/{name}"
        for name in ("good_steps", "max_grad_norm", "spikes", "first_loss", "running_loss", "loss_sum")
    ),
    *(f"history/{name}" for name in ("steps", "n_val", "train_loss", "val", "knobs", "initial_loss", "diverged_step")),
    *("history/selected", "history/weights/params", "history/weights/state"),
)
"""The parts of today's named checkpoint, in the order in which format 1 stored them without names."""


def is_unnamed(checkpointer: Any, path: Path) -> bool:
    """Whether the checkpoint has format 1, whose arrays have no names."""
    return tree_folder(path) != path or "bytes" in checkpointer.metadata(path).item_metadata.tree


def named_arrays(checkpointer: Any, path: Path, like: Arrays, leaves: Sequence[Any]) -> Arrays:
    """Read a checkpoint of format 1 as today's named arrays.

    Such a checkpoint is a list of arrays, either joined into one array of bytes or numbered. The parameters are one
    vector for each run, with the decayed arrays first, and so is each of the optimiser's moments.

    Args:
        checkpointer: An Orbax checkpointer with the standard handler.
        path: The checkpoint's folder.
        like: Arrays with the wanted shapes and types, by their path in today's checkpoint, in the order of its tree.
            Those of the state have a first axis with one entry for each run.
        leaves: The model's arrays in the order of its graph, each with `path`, `shape`, `trained` and `is_knob`.
    """
    root = tree_folder(path)
    groups = list(_stored_groups({"/".join(names): names for names in like}, leaves))
    sizes = [sum(like[names].size for names in group) for group in groups]
    types, lanes = [like[group[0]].dtype for group in groups], len(like[("learning_rate",)])
    if root == path:
        *ends, total = itertools.accumulate(size * dtype.itemsize for size, dtype in zip(sizes, types, strict=True))
        packed = checkpointer.restore(path, {"bytes": np.empty(total, np.uint8)})["bytes"]
        stored = [piece.copy().view(dtype) for piece, dtype in zip(np.split(packed, ends), types, strict=True)]
    else:
        shapes = [
            like[g[0]].shape if len(g) == 1 else (lanes, size // lanes) for g, size in zip(groups, sizes, strict=True)
        ]
        template = {str(number): np.empty(*each) for number, each in enumerate(zip(shapes, types, strict=True))}
        saved = checkpointer.restore(root, template)
        stored = [np.array(saved[name]) for name in template]
    found: Arrays = {}
    for group, array in zip(groups, stored, strict=True):
        rows = lanes if len(group) > 1 else 1
        *ends, _ = itertools.accumulate(like[names].size // rows for names in group)
        pieces = np.split(array.reshape(rows, -1), ends, axis=1)
        found |= {names: piece.reshape(like[names].shape) for names, piece in zip(group, pieces, strict=True)}
    return found


def _stored_groups(paths: Mapping[str, tuple[str, ...]], leaves: Sequence[Any]) -> Iterator[list[tuple[str, ...]]]:
    """Yield, for each array of a format 1 checkpoint in order, the paths of the named arrays that it holds."""

    def is_decayed(leaf: Any) -> bool:
        return len(leaf.shape) > 1 and not leaf.is_knob and re.split("[/.]", leaf.path)[-1] not in ("bias", "scale")

    trained = [leaf.path for leaf in sorted(leaves, key=lambda leaf: not is_decayed(leaf)) if leaf.trained]
    for field in _FIELDS:
        if field in ("model_state", "history/weights/state"):
            yield from ([paths[f"{field}/{leaf.path}"]] for leaf in leaves if not leaf.trained)
            continue
        own = [path for path in paths if f"{path}/".startswith(f"{field}/")]
        holders = {path.removesuffix(trained[0]) for path in own if path.endswith(f"/{trained[0]}")}
        holders = {holder for holder in holders if all(holder + name in paths for name in trained)}
        for path in own:
            if (holder := next((holder for holder in holders if path.startswith(holder)), None)) is None:
                yield [paths[path]]
            elif path == holder + trained[0]:
                yield [paths[holder + name] for name in trained]
